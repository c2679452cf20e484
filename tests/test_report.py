"""The report's statistics against published and hand-worked values, and what it keeps apart."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from checks import refusal
from hypothesis import strategies as st
from properties import given

import atari
import plots
import report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(game, method, seed, mean, name=None, log=None, **changes):
    folder = Path("runs", name or f"{game}-{method}-{seed}")
    folder.mkdir(parents=True)
    protocol = {"preset": "paper", "env_steps": 100_000, "updates": 120_000, "max_frames": 108_000}
    result = {"game": game, "method": method, "seed": seed, "mean": mean} | protocol | changes
    (folder / "result.json").write_text(json.dumps(result))
    if log:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log) + '{"upd')
    return folder


def printed(capsys, *arguments):
    report.main(["runs", *arguments])
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in arguments else out


def test_tcsrs_table_1(capsys):
    for game in report.BENCHMARK:
        finish(game, "tcsr", 0, atari.REFERENCES[game].tcsr)
        finish(game, "efficientzero", 0, atari.REFERENCES[game].efficientzero)
    figures = printed(capsys, "--json")["tcsr"]
    assert (figures["mean"]["value"], figures["median"]["value"]) == pytest.approx((1.451, 0.602), abs=5e-4)
    assert list(figures) == ["mean", "median", "iqm", "optimality_gap"]
    assert all(figure["low"] is figure["high"] is None for figure in figures.values())  # one seed
    text = printed(capsys)
    assert f"tcsr improves on efficientzero: {19.5 / 26:.3f}, over 26" in text and "lacks" not in text  # and one tie


def test_xtras_table_3(capsys):
    for row in csv.DictReader((Path(__file__).parent / "data/xtra_scores.csv").read_text().splitlines()):
        scores = [float(row[f"seed{seed}"]) for seed in range(5)]
        assert atari.XTRA_SCORES[row["game"]] == pytest.approx(np.mean(scores), abs=0.01)
        for seed, score in enumerate(scores):
            finish(row["game"], "xtra", seed, score)
    figures = printed(capsys, "--json")["xtra"]
    assert (figures["mean"]["value"], figures["median"]["value"]) == pytest.approx((1.45, 0.36), abs=5e-3)
    assert all(figure["low"] < figure["value"] < figure["high"] for figure in figures.values())
    assert "no human score to normalise by on: Carnival" in printed(capsys)


def values(*games):
    return [float(statistic([np.array(runs, float) for runs in games])) for statistic in report.AGGREGATES.values()]


def test_a_table_that_is_not_square_by_hand():
    assert values([0, 0.2], [0.4, 3], [0.6, 0.8]) == pytest.approx([5 / 6, 0.7, 0.5, 0.5])


def test_a_game_with_more_seeds_counts_no_more():
    assert values([0], [0.5, 0.5], [1], [4] * 4) == pytest.approx(values([0], [0.5], [1], [4]))


@given(st.integers(1, 9), st.integers(1, 6), st.integers(0, 100))
def test_the_iqm_of_equal_seeds_is_the_trimmed_mean(games, seeds, seed):
    table = np.random.default_rng(seed).normal(size=(games, seeds))
    trim = table.size // 4
    assert report.interquartile_mean(list(table)) == pytest.approx(
        np.sort(table, None)[trim : table.size - trim].mean()
    )


def test_the_bootstrap_redraws_runs_and_never_games():
    mean = report.AGGREGATES["mean"]
    assert report.estimate(mean, [np.full(2, float(game)) for game in range(5)]) == {"value": 2, "low": 2, "high": 2}
    figure = report.estimate(mean, [np.array([0.0, 1.0])] * 50)  # the mean of 100 coins
    assert (figure["low"], figure["high"]) == pytest.approx((0.4, 0.6), abs=0.011)


def test_the_probability_of_improvement_by_hand():
    x, y = [np.array([1, 3, 5]), np.array([0])], [np.array([3, 4]), np.array([1, 2])]
    assert report.improvement(x + y) == pytest.approx((2.5 / 6 + 0) / 2)


@pytest.mark.parametrize(
    "other, flag",
    [
        ({"preset": "small"}, "--preset paper"),
        ({"env_steps": 50_000}, "--steps 100k"),
        ({"updates": 100_000}, "--updates 120000"),
        ({"max_frames": 12_000}, "--max-frames 108,000"),
    ],
)
def test_other_protocols_are_kept_apart(capsys, other, flag):
    finish("Breakout", "tcsr", 0, 30.5)
    finish("Breakout", "tcsr", 1, 1000, **other)
    text = printed(capsys)
    assert text.count("== preset") == 2 and "30.5 (1)" in text and "1000.0 (1)" in text
    assert "--json is for one protocol" in refusal(report.main, ["runs", "--json"], ".")
    assert printed(capsys, "--json", *flag.split())["tcsr"]["mean"]["value"] == 1


def test_what_is_left_out_is_named(capsys):
    first = finish("Pong", "tcsr", 0, 14.6)
    finish("Pong", "tcsr", 0, -21, name="deeper/again")
    finish("Qbert", "teacher", 0, 5)
    Path("runs/half").mkdir()
    Path("runs/half/config.json").write_text('{"format": 1}')
    Path("runs/loop").symlink_to(Path("runs").resolve())
    text = printed(capsys, str(first))
    assert text.count("Repeated") == 1 and "runs/deeper/again has the method, game and seed" in text
    assert "Unfinished: runs/half" in text and "A teacher run, so not counted" in text and "14.6 (1)" in text
    missing = next(line for line in text.splitlines() if "lacks" in line)
    assert missing.count(",") == 24 and "Pong" not in missing


def test_the_plot_has_curves_task_weights_and_gains(capsys, monkeypatch):
    log = [{"update": 1, "score": None, "eta_Qbert": 1}, {"update": 2, "score": 5, "eta_Qbert": 0.25}]
    finish("Pong", "xtra", 0, 14.6, log=log)
    finish("Pong", "efficientzero", 0, -20.7, log=[{"update": 2, "score": 3}])
    save, figures = plots.save, []
    monkeypatch.setattr(plots, "save", lambda figure, path: figures.append(figure) or save(figure, path))
    printed(capsys, "--plot", "plot.png")
    curves, weights, gains = figures[0].axes
    drawn = {line.get_label(): list(line.get_ydata()) for line in curves.lines[::2] + weights.lines[:]}
    assert drawn == {"efficientzero": [3], "xtra": [5], "Qbert": [1, 0.25]}
    assert gains.patches[0].get_height() == pytest.approx(1) and Path("plot.png").stat().st_size


def test_a_result_saved_by_a_windows_editor_counts(capsys):
    file = finish("Pong", "tcsr", 0, 14.6) / "result.json"
    file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert "14.6 (1)" in printed(capsys)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("result.json", '{"mean": 3', "result.json is damaged"),
        ("result.json", '{"mean": 3}', "it has no 'method'"),
        ("config.json", '{"format": 2}', "has format 2"),
    ],
)
def test_a_damaged_run_gets_one_line(name, content, message):
    (finish("Pong", "tcsr", 0, 1) / name).write_text(content)
    assert message in refusal(report.main, ["runs"], ".")


def test_bad_input_gets_one_line():
    assert "nowhere is not a folder" in refusal(report.main, ["nowhere"], ".")
    assert "found no finished run" in refusal(report.main, ["."], ".")
    finish("Pong", "tcsr", 0, 1)
    assert "nothing to plot" in refusal(report.main, ["runs", "--plot", "plot.png"], ".")
    finish("Pong", "tcsr", 1, float("nan"))
    assert "its mean is nan" in refusal(report.main, ["runs"], ".")
