"""The report's statistics against published and hand-worked values, and what it keeps apart."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import report
from checks import refusal
from properties import given
from tcsr_lib import config
from tcsr_lib.envs import published
from tcsr_lib.show import plots, stats
from tcsr_lib.store.run_folder import RunFolder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(game, method, seed, mean, name=None, log=None, settings=None, **changes):
    folder = Path("runs", name or f"{game}-{method}-{seed}")
    folder.mkdir(parents=True)
    protocol = {"preset": "paper", "env_steps": 100_000, "updates": 120_000, "max_frames": 108_000}
    result = {"game": game, "method": method, "seed": seed, "mean": mean} | protocol | changes
    (folder / "result.json").write_text(json.dumps(result))
    if settings is not None:
        cfg = config.preset(
            "paper", game=game, seed=seed, tcsr="tcsr" in method, xtra="xtra" in method, **settings
        )
        RunFolder(folder).begin(cfg, {}, {})
    if log:
        (folder / "metrics.jsonl").write_text(
            "".join(json.dumps(line) + "\n" for line in log) + '{"upd'
        )
    return folder


def printed(capsys, *arguments):
    report.main(["runs", *arguments])
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in arguments else out


@pytest.fixture
def figures(monkeypatch):
    save = plots.save
    saved = []
    monkeypatch.setattr(
        plots, "save", lambda figure, path: saved.append(figure) or save(figure, path)
    )
    return saved


def test_tcsrs_table_1(capsys):
    for game in published.BENCHMARK:
        finish(game, "tcsr", 0, published.SCORES[game]["TCSR"])
        finish(game, "efficientzero", 0, published.SCORES[game]["EfficientZero, rerun"])
    figures = printed(capsys, "--json")["tcsr"]
    assert (figures["mean"]["value"], figures["median"]["value"]) == pytest.approx(
        (1.451, 0.602), abs=5e-4
    )
    assert list(figures) == ["mean", "median", "iqm", "optimality_gap"]
    assert all(figure["low"] is figure["high"] is None for figure in figures.values())  # one seed
    text = printed(capsys)
    # And one tie.
    assert f"tcsr improves on efficientzero: {19.5 / 26:.3f}, over 26" in text
    assert "lacks" not in text


def test_xtras_table_3(capsys):
    for row in csv.DictReader(
        (Path(__file__).parent / "data/xtra_scores.csv").read_text().splitlines()
    ):
        scores = [float(row[f"seed{seed}"]) for seed in range(5)]
        assert published.SCORES[row["game"]]["XTRA"] == pytest.approx(np.mean(scores), abs=0.01)
        for seed, score in enumerate(scores):
            finish(row["game"], "xtra", seed, score)
    figures = printed(capsys, "--json")["xtra"]
    assert (figures["mean"]["value"], figures["median"]["value"]) == pytest.approx(
        (1.45, 0.36), abs=5e-3
    )
    assert all(figure["low"] < figure["value"] < figure["high"] for figure in figures.values())
    assert "no human score to normalise by on: Carnival" in printed(capsys)


def test_it_says_how_many_games_the_cap_cut(capsys):
    finish("Boxing", "tcsr", 0, 1, cut=[False, False])
    assert "the cap cut" not in printed(capsys)
    finish("Pong", "tcsr", 0, 1, cut=[True, False, True])
    finish("Pong", "tcsr", 1, 1, cut=[False, False, True])
    assert "their score so far: Pong 3 of 6\n" in printed(capsys)


def values(*games):
    return [
        float(statistic([np.array(runs, float) for runs in games]))
        for statistic in stats.AGGREGATES.values()
    ]


def test_a_table_that_is_not_square_by_hand():
    assert values([0, 0.2], [0.4, 3], [0.6, 0.8]) == pytest.approx([5 / 6, 0.7, 0.5, 0.5])


def test_a_game_with_more_seeds_counts_no_more():
    assert values([0], [0.5, 0.5], [1], [4] * 4) == pytest.approx(values([0], [0.5], [1], [4]))


@given(st.integers(1, 9), st.integers(1, 6), st.integers(0, 100))
def test_the_iqm_of_equal_seeds_is_the_trimmed_mean(games, seeds, seed):
    table = np.random.default_rng(seed).normal(size=(games, seeds))
    trim = table.size // 4
    assert stats.interquartile_mean(list(table)) == pytest.approx(
        np.sort(table, None)[trim : table.size - trim].mean()
    )


def test_the_bootstrap_redraws_runs_and_never_games():
    mean = stats.AGGREGATES["mean"]
    assert stats.estimate(mean, [np.full(2, float(game)) for game in range(5)]) == {
        "value": 2,
        "low": 2,
        "high": 2,
    }
    figure = stats.estimate(mean, [np.array([0.0, 1.0])] * 50)  # the mean of 100 coins
    assert (figure["low"], figure["high"]) == pytest.approx((0.4, 0.6), abs=0.011)


def test_the_probability_of_improvement_by_hand():
    x = [np.array([1, 3, 5]), np.array([0])]
    y = [np.array([3, 4]), np.array([1, 2])]
    assert stats.improvement(x + y) == pytest.approx((2.5 / 6 + 0) / 2)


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
    assert text.count("Repeated") == 1
    assert "runs/deeper/again has the settings, game and seed" in text
    assert "Unfinished: runs/half" in text
    assert "A teacher run, so not counted" in text
    assert "14.6 (1)" in text
    missing = next(line for line in text.splitlines() if "lacks" in line)
    assert missing.count(",") == 24 and "Pong" not in missing


def test_the_plot_has_curves_task_weights_and_gains(capsys, figures):
    log = [
        {"update": 1, "score": None, "eta_Qbert": 1},
        {"update": 2, "score": 5, "eta_Qbert": 0.25},
    ]
    log = [line | {"env_steps": 10 * line["update"]} for line in log]
    finish("Pong", "xtra", 0, 14.6, log=log)
    finish("Pong", "efficientzero", 0, -20.7, log=[{"update": 2, "env_steps": 20, "score": 3}])
    printed(capsys, "--plot", "plot.png")
    curves, weights, gains = figures[0].axes
    drawn = {
        line.get_label(): list(line.get_ydata()) for line in curves.lines[::2] + weights.lines[:]
    }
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
    (finish("Pong", "tcsr", 0, 1, settings={}) / name).write_text(content)
    assert message in refusal(report.main, ["runs"], ".")


def test_bad_input_gets_one_line():
    assert "nowhere is not a folder" in refusal(report.main, ["nowhere"], ".")
    assert "found no finished run" in refusal(report.main, ["."], ".")
    finish("Pong", "tcsr", 0, 1)
    assert "nothing to plot" in refusal(report.main, ["runs", "--plot", "plot.png"], ".")
    finish("Pong", "tcsr", 1, float("nan"))
    assert "its mean is nan" in refusal(report.main, ["runs"], ".")


# Variants.


def means(capsys, *arguments):
    return {
        name: figures["mean"]["value"]
        for name, figures in printed(capsys, "--json", *arguments).items()
    }


def edit(folder, remove=(), **changes):
    stored = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({name: stored[name] for name in stored if name not in remove})
    )


def test_other_settings_are_never_pooled_and_are_named_by_what_sets_them_apart(capsys):
    for seed, weight, mean in (0, 0.05, 30.5), (1, 5, 1.7), (1, 0.2, 59.3):
        finish(
            "Breakout", "tcsr", seed, mean, str(weight), settings=dict(tcsr_weight=weight, envs=8)
        )
    finish("Breakout", "efficientzero", 0, 30.5, settings=dict(sticky_actions=0.25))
    expected = {"efficientzero": 1, "tcsr": 2, "tcsr tcsr-weight=0.05": 1, "tcsr tcsr-weight=5": 0}
    assert means(capsys) == pytest.approx(expected)
    text = printed(capsys)
    assert "Repeated" not in text
    assert "efficientzero differs from the preset in: sticky-actions=0.25" in text


def test_what_only_watches_or_has_no_effect_makes_no_variant(capsys):
    harmless = dict(
        decoder=True,
        eval_every=5,
        log_every=7,
        snapshots=0,
        precision="bf16",
        tcsr_weight=3,
        experiment="a",
    )
    finish("Breakout", "efficientzero", 0, 1.7, settings=harmless)
    finish("Breakout", "efficientzero", 1, 30.5, settings={})
    finish("Breakout", "efficientzero", 2, 59.3)  # with no config.json
    assert means(capsys) == pytest.approx({"efficientzero": 1})


def test_xtras_ablations_have_columns_of_their_own_and_its_games_share_them(capsys):
    for game in "Assault", "Alien":
        sources = published.usual_sources(game)
        usual = dict(sources=sources, pretrained=f"runs/{'+'.join(sources)}-student-paper-s0")
        for i, changes in enumerate(
            [{}, {"mix_sources": False}, {"load": "dynamics"}, {"pretrained": f"my/{game}"}]
        ):
            finish(game, "xtra+tcsr", 0, 500, f"{game}{i}", settings=usual | changes)
    names = ["", " load=dynamics", " no-mix-sources", " pretrained=my/GAME"]
    assert list(means(capsys)) == ["xtra+tcsr" + name for name in names]
    assert "over the 2 game(s) that all share" in printed(capsys)


def test_a_released_run_and_a_forks_setting_are_variants(capsys):
    folders = [finish("Breakout", "tcsr", seed, 30.5, settings={}) for seed in range(4)]
    edit(folders[0], remove=("batch_norm", "sticky_actions", "experiment", "start_from", "chosen"))
    edit(folders[1], my_weight=2.0)
    edit(folders[2], preset="mine")
    assert list(means(capsys)) == ["tcsr", "tcsr batch-norm=pooled", "tcsr my-weight=2"]
    assert "its settings cannot be read: runs/Breakout-tcsr-2" in printed(capsys)


def test_aggregates_and_differences_are_over_the_games_that_all_share(capsys):
    for seed, (plain, better) in enumerate([(1.7, 30.5), (30.5, 59.3)]):
        finish("Breakout", "efficientzero", seed, plain)
        finish("Breakout", "tcsr", seed, better)
    finish("Boxing", "tcsr", 0, 100)
    assert means(capsys) == pytest.approx({"efficientzero": 0.5, "tcsr": 1.5})
    rows = [" ".join(line.split()) for line in printed(capsys).splitlines()]
    assert "tcsr minus efficientzero 1 1.000 [0.000, 2.000] 1.000 [0.000, 2.000]" in rows
    assert "Aggregates are over the 1 game(s) that all share: Breakout" in rows
    assert "efficientzero minus tcsr" in printed(capsys, "--baseline", "tcsr")
    assert "one of 'efficientzero', 'tcsr'" in refusal(
        report.main, ["runs", "--baseline", "mine"], "."
    )
    finish("Pong", "xtra", 0, 14.6)
    assert "cannot be compared" in printed(capsys) and means(capsys)["xtra"] == 1


def test_a_curve_is_the_mean_and_range_of_the_seeds_and_ends_with_the_evaluation(capsys, figures):
    for seed, final in enumerate([10, 20]):
        log = [
            {"update": i, "env_steps": 100 * i, "score": i * (1 + seed), "loss_value": 7}
            for i in (1, 2)
        ]
        finish("Pong", "tcsr", seed, final, log=log)
    printed(capsys, "--plot", "plot.png")
    curve, end = figures[0].axes[0].lines
    assert curve.get_xydata().tolist() == [[100, 1.5], [200, 3]]
    assert list(end.get_ydata()) == [10, 15, 20]
    assert {
        tuple(corner) for corner in figures[0].axes[0].collections[0].get_paths()[0].vertices
    } == {*((100, 1), (100, 2), (200, 2), (200, 4))}
    printed(capsys, "--plot", "plot.png", "--metric", "loss_value")
    assert [list(line.get_ydata()) for line in figures[1].axes[0].lines] == [[7, 7]]
    assert "loss_value" in refusal(
        report.main, ["runs", "--plot", "plot.png", "--metric", "los"], "."
    )


def test_a_panel_without_a_curve_says_why(capsys, figures):
    finish("Pong", "tcsr", 0, 1, log=[{"update": 1, "env_steps": 9, "score": None}])
    printed(capsys, "--plot", "plot.png")
    assert "no training game ended" in figures[0].axes[0].texts[0].get_text()


def test_teachers_and_the_student_are_drawn_for_each_game(capsys, figures):
    finish("Pong", "teacher", 0, 10)
    finish("Pong+Qbert", "student", 0, 54, means={"Pong": 8, "Qbert": 100})
    printed(capsys, "--plot", "plot.png")
    assert [[bar.get_height() for bar in axes.patches] for axes in figures[0].axes] == [
        [10, 8],
        [100],
    ]


def test_the_published_columns(capsys):
    finish("Pong", "tcsr", 0, 1)
    assert "Pong 1.0 (1) -20.7 14.6 12.8 -16.5 -8.5 -5.9 20.1 12.7 17.7 -" in " ".join(
        printed(capsys).split()
    )
    spr = [published.normalise(x, published.SCORES[x]["SPR"]) for x in published.BENCHMARK]
    assert np.mean(spr) == pytest.approx(0.703, abs=1e-3)


def test_the_csv_has_each_seeds_score_and_keeps_text_as_text(capsys):
    for seed, mean in (0, -20.7), (2, 14.6):
        finish("Pong", "xtra", seed, mean)
    finish("=1+1", "xtra", 1, 5)
    odd, pong = csv.DictReader(printed(capsys, "--csv").splitlines())
    assert [pong[f"seed{seed}"] for seed in range(3)] == ["-20.7", "", "14.6"]
    assert odd["game"] == "'=1+1"
    assert float(pong["normalised"]) == pytest.approx(0.5)
    assert "== preset" in printed(capsys, "--csv", "table.csv")
    assert list(csv.DictReader(Path("table.csv").read_text().splitlines())) == [odd, pong]


@pytest.mark.parametrize(
    "content", ['{"model": "gpt2"}', "[1]", '{"format": "pt"}', "// not JSON", ""]
)
def test_another_programs_config_gets_a_note(capsys, content):
    finish("breakout", "TCSR", 0, "30.5")
    Path("runs/other").mkdir()
    Path("runs/other/config.json").write_text(content)
    assert "its files are not a run's: runs/other" in printed(capsys)
    assert means(capsys) == {"tcsr": 1}


def test_a_doubtful_mean_is_named(capsys):
    finish("Pong", "tcsr", 0, 1.3, scores=[1, 1, 2])
    finish("Pong", "tcsr", 1, 9, scores=[1, 1, 2])
    assert "its mean is 9 but its scores' is 1.33333: runs/Pong-tcsr-1" in (text := printed(capsys))
    assert "1.3 (1)" in text
    for seed, mean in enumerate([None, "high", True, [1]], 2):
        folder = finish("Pong", "tcsr", seed, mean)
        assert f"its mean is {json.dumps(mean)}, which is no number" in refusal(
            report.main, [folder], "."
        )


@pytest.mark.parametrize(
    "games, apart", [(("Catch-v0", "Catch-v0"), False), (("Pong", "Boxing"), True)]
)
def test_aggregates_are_spoken_of_only_where_there_are_some(capsys, games, apart):
    finish(games[0], "efficientzero", 0, 1.0)
    finish(games[1], "tcsr", 0, 2.0)
    text = printed(capsys)
    assert ("No game is shared" in text) == ("human-normalised" in text) == apart
