"""The benchmark measures what it says it does. Nothing here is timed."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import all_games
import batch
import bench
import bench_run
import teachers
import transfer
import verdict
from fakes import Catch, labelled, tiny
from tcsr_lib import config, xtra
from tcsr_lib.agent import evaluate
from tcsr_lib.envs import published
from tcsr_lib.run import clock
from tcsr_lib.show import stats, variants
from tcsr_lib.store.dataset import Dataset
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import files
from tcsr_lib.system.speed import Speed
from train import train


@pytest.fixture(autouse=True)
def catch(emulate):
    emulate(Catch)


def test_the_ladder_runs_from_plain_pytorch_to_all_that_is_on():
    everything = Speed(*[True] * 7)
    rungs = bench.ladder(everything)
    assert rungs[0][1:] == (Speed(), False, False) and rungs[-1][1:] == (everything, True, True)
    assert len(rungs) == 3 + 7


def test_the_baseline_encodes_each_position_twice_and_searches_it_once():
    trainer = bench.filled_trainer(tiny(), Speed())
    encoded = []
    imagined = []
    trainer.target.model.representation.register_forward_hook(
        lambda _, __, latent: encoded.append(len(latent))
    )
    trainer.target.model.dynamics.register_forward_hook(
        lambda _, __, latent: imagined.append(len(latent))
    )
    bench.reanalyse_as_released(trainer, 96)
    assert sum(encoded) == 2 * 96 and imagined == [96] * trainer.cfg.simulations


def test_the_json_averages_each_phase_over_a_whole_run(monkeypatch, capsys):
    def one_second(function, warm_up=None):
        function()
        return 1.0

    monkeypatch.setattr(bench, "timed", one_second)
    monkeypatch.setattr(bench, "isolated", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(bench, "DEVICE", "cpu")
    monkeypatch.setattr("sys.argv", ["bench.py", "--preset", "smoke", "--json"])
    bench.main()
    printed = json.loads(capsys.readouterr().out)
    cfg = config.preset("smoke")
    work = clock.work(cfg, cfg.updates)
    refreshes = 1 / cfg.acting_every + 1 / cfg.target_every
    assert printed["seconds"] == pytest.approx(sum(work.values()) / cfg.updates + refreshes)
    assert printed["baseline_seconds"] == pytest.approx(
        2 + work["acting"] / cfg.updates + refreshes
    )
    assert printed["speedup"] == printed["baseline_seconds"] / printed["seconds"]


def test_random_play_scores_one_game_of_each_environment():
    scores = evaluate(tiny(eval_episodes=200), Speed(), None, 400).scores
    assert len(scores) == 200 and sum(scores) / 200 == pytest.approx(0.25, abs=0.1)


def test_a_short_run_is_projected_from_its_pace_after_warming_up(monkeypatch, capsys):
    def enter(self, phase):  # a piece of work takes a minute, and the first of each kind an hour
        if phase:
            self.seconds[phase] += 60 if self.seconds[phase] else 3600

    monkeypatch.setattr(clock.Clock, "enter", enter)
    monkeypatch.setattr(bench_run, "DEVICE", "cpu")
    monkeypatch.setattr("sys.argv", ["bench_run.py", "--preset", "smoke"])
    bench_run.main()
    cfg = config.preset("smoke")
    minutes = sum(clock.work(cfg, cfg.updates).values())
    assert f"and evaluation: {minutes:.1f} minutes" in capsys.readouterr().out


@pytest.fixture
def gpu_script(tmp_path):
    """Run gpu.sh with a `python` that echoes its arguments, and fails for the ladder."""
    (tmp_path / "benchmarks").mkdir()
    script = shutil.copy(Path(bench.__file__).with_name("gpu.sh"), tmp_path / "benchmarks")
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/bash\n[[ $1 == -c ]] && echo card || echo "$@"; [[ $1 != */bench.py ]]'
    )
    python.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    return lambda *stages: subprocess.run([script, *stages], env=environment).returncode


def test_the_gpu_stages_go_on_after_a_failure_and_add_to_one_file(gpu_script, tmp_path):
    assert gpu_script("ladr") == 2 and not (tmp_path / "gpu-report.txt").exists()
    assert (gpu_script(), gpu_script("pace")) == (1, 0)
    ends = re.findall(r"== (\w+) ended with status (\d)", (tmp_path / "gpu-report.txt").read_text())
    assert (
        " ".join(map("".join, ends))
        == "correct0 cases0 pace0 compiled0 ladder1 search0 xtra0 pace0"
    )


@pytest.mark.slow
def test_all_games_publishes_whole_pairs_and_runs_only_what_is_missing(
    tmp_path, monkeypatch, capsys
):
    def command(*flags):
        monkeypatch.setattr(
            "sys.argv", ["all_games.py", "--preset", "smoke", "--games", "pong", "Pong", *flags]
        )
        all_games.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2 runs did not finish"):
        command("--time-limit", "0.001")
    assert not Path("results").exists()
    assert "2 runs are missing" in command()
    for arm in "tcsr", "efficientzero":
        run, copy = (
            RunFolder(f"{top}/atari100k/Pong-{arm}-smoke-s0") for top in ("runs", "results")
        )
        assert copy.result() == run.result() | {"evaluation_seconds": mock.ANY}
        assert copy.lines() == run.lines()
        assert copy.result()["method"] == arm
    shutil.rmtree("runs")
    assert "0 runs are missing" in command() and not Path("runs").exists()


@pytest.mark.slow
def test_transfer_publishes_every_stage_and_runs_only_what_is_missing(
    tmp_path, monkeypatch, capsys
):
    def command(*flags):
        common = [
            "--preset",
            "smoke",
            "--games",
            "Pong",
            "--seeds",
            "1",
            "--updates",
            "8",
            "--eval-episodes",
            "1",
        ]
        monkeypatch.setattr("sys.argv", ["transfer.py", *common, "--arms", "xtra", *flags])
        transfer.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        SystemExit, match="1 runs did not finish: see runs/transfer/Pong-xtra-smoke-s1.out"
    ):
        command("--sources", "Pong")
    assert "Pong xtra, seed 1" in command("--sources", "Qbert")
    methods = [run.result()["method"] for run in variants.find_runs(["results"])]
    assert sorted(methods) == ["source", "student", "teacher", "xtra"]
    shutil.rmtree("runs")
    assert "0 runs are missing" in command() and not Path("runs").exists()


def test_transfer_is_the_mean_of_each_games_ratio_at_each_evaluation(tmp_path):
    scores = {("Assault", "scratch"): (100, 200), ("Assault", "xtra"): (300, 200)}
    scores |= {("Phoenix", "scratch"): (10, 10), ("Phoenix", "xtra"): (10, 20)}
    for ((game, arm), (early, final)), seed in itertools.product(scores.items(), (0, 1)):
        run = RunFolder(tmp_path / f"{game}-{arm}-quick-s{seed}")
        files.write_json(
            run.result_file, {"game": game, "seed": seed, "env_steps": 100_000, "mean": final}
        )
        run.log_file.write_text(f'{{"update": 1, "env_steps": 25000, "eval_score": {early}}}\n')
    last = transfer.table(transfer.read(tmp_path, "quick")).splitlines()[-1]
    assert (
        " ".join(last.split())
        == "xtra over scratch, Assault and Phoenix 2.000 [2.000, 2.000] 1.500 [1.500, 1.500]"
    )
    assert config.preset("quick").steps_due(transfer.quarter_way("quick") - 1) == 25_000


def test_a_published_log_is_thinned_but_keeps_every_evaluation(tmp_path):
    train(
        cfg := tiny(
            updates=40, log_every=1, eval_every=13, eval_episodes=1, out=str(tmp_path / "run")
        )
    )
    with mock.patch.object(batch, "LOG_LINES", 4):
        batch.publish(Path(cfg.out), tmp_path / "results")
    lines = RunFolder(tmp_path / "results/run").lines()
    assert [line["update"] for line in lines if "eval_score" in line] == [13, 26, 39]
    assert len(lines) < 10


def publish_pairs(folder, gains, seed=0):
    """Each game at a human-normalised score of its own, and with --tcsr that much more."""
    for i, (game, gain) in enumerate(zip(published.BENCHMARK, gains, strict=False)):
        for method, level in ("efficientzero", i / 10), ("tcsr", i / 10 + gain):
            random, human = (published.SCORES[game][player] for player in ("random", "human"))
            result = dict(
                game=game,
                method=method,
                seed=seed,
                mean=random + level * (human - random),
                seconds=600,
            )
            result |= dict(preset="quick", env_steps=100_000, updates=17_000, max_frames=108_000)
            files.write_json(folder / f"{game}-{method}-{seed}" / "result.json", result)


def test_the_verdict_pairs_each_games_arms_and_uses_only_whole_seeds(tmp_path, monkeypatch, capsys):
    publish_pairs(tmp_path, [0.05] * 26)
    publish_pairs(tmp_path, [-9] * 3, seed=1)
    monkeypatch.setattr("sys.argv", ["verdict.py", str(tmp_path), "--pictures", str(tmp_path)])
    verdict.main()
    whole, unseen = capsys.readouterr().out.split("tuned on")
    assert "Both arms have 26 games, 1 seed(s). TCSR wins 26, loses 0 and ties 0" in whole
    assert "Both arms have 15 games, 1 seed" in unseen
    assert "mean with, less without: 0.050 [0.050, 0.050]" in whole
    assert whole.count("10.0 (10.0 to 10.0)") == 2  # each arm's minutes
    assert {path.name for path in tmp_path.glob("*.png")} == {"benchmark.png", "gains.png"}


@pytest.mark.parametrize("paired", [0, 3])
def test_the_verdict_scores_an_arm_on_all_its_games_whatever_the_other_lacks(
    paired, tmp_path, monkeypatch, capsys
):
    publish_pairs(tmp_path, [0.05] * 26)
    for game in published.BENCHMARK[paired:]:
        shutil.rmtree(tmp_path / f"{game}-efficientzero-0")
    monkeypatch.setattr("sys.argv", ["verdict.py", str(tmp_path), "--pictures", str(tmp_path)])
    verdict.main()
    whole, _ = " ".join(capsys.readouterr().out.split()).split("tuned on")
    assert "with --tcsr: 26 games, 1 seed(s) 1.300" in whole  # the mean of 0.05 ... 2.55
    assert ("Both arms have 3 games" if paired else "No seed has both arms") in whole
    assert (tmp_path / "gains.png").exists() == bool(paired)

    figure = verdict.beside_published(verdict.read(tmp_path))
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert [name for name in names if "Ours" in name] == [
        "Ours with --tcsr: 10 minutes, one CPU core"
    ]


def test_with_one_seed_the_verdicts_interval_is_the_binomials(tmp_path):
    publish_pairs(tmp_path, [0.01, -0.01] * 13)
    pairs = verdict.shared(verdict.read(tmp_path), list(verdict.ARMS), published.BENCHMARK)
    chance = verdict.over_games(stats.improvement, verdict.normalised(pairs))
    assert chance == pytest.approx({"value": 13 / 26, "low": 8 / 26, "high": 18 / 26})


def test_a_datasets_games_are_scored_by_playing_them_again(tmp_path, emulate):
    emulate(labelled(lambda env, game: 10 + env, reward=lambda env, game, t: 7))
    train(source := tiny(as_source=True, updates=2, out=str(tmp_path / "source")))
    xtra.collect(source.out, str(tmp_path / "data"), dataset_steps=2 * 3 * 21)
    scores, others = teachers.dataset_scores(Dataset(tmp_path / "data"), source)
    assert scores == 2 * [70, 77, 84, 70] and sum(scores) + others == 7 * 2 * 3 * 21
    emulate(labelled(lambda env, game: 5))
    with pytest.raises(config.UserError, match="was not collected by"):
        teachers.dataset_scores(Dataset(tmp_path / "data"), source)
