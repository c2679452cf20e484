"""Changing a setting, a preset or the code, and what becomes of the runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import eval as evaluation
import train
from checks import assert_same, contents, outcome, refusal
from fakes import Catch, tiny
from tcsr_lib import config, presets
from tcsr_lib.envs import gyms
from tcsr_lib.run import flags, stages
from tcsr_lib.store.run_folder import RunFolder

ROOT = Path(train.__file__).parent
SHORT = "--game Pong --preset smoke --device cpu --steps 40 --updates 4 --unroll 1 --simulations 2"
XTRA = "--xtra --sources Qbert --dataset-steps 60 --dataset-games 2 --window-steps 30"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(emulate):
    emulate(Catch)
    return lambda more="": train.main(f"{SHORT} {more}".split())


def edit_a_copy(section):
    """Copy the project here, and make the edits of a section of the docs."""
    shutil.copytree(ROOT / "tcsr_lib", "tcsr_lib", symlinks=True)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    edits = re.findall(r"```diff\n@@ (\S+) @@\n(.*?)```", section, re.S)
    assert edits and len(edits) == section.count("```diff")
    for name, diff in edits:
        source = Path(name).read_text()
        old, new = ("".join(re.findall(rf"^[ {sign}](.*\n)", diff, re.M)) for sign in "-+")
        assert source.count(old) == 1
        Path(name).write_text(source.replace(old, new))


def shell(script):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.check_output(["sh", "-ec", script], env=environment, text=True)


@pytest.mark.slow
def test_the_docs_encoder_learns_resumes_and_plays():
    section = (ROOT / "docs/experiments.md").read_text().split("## Your own encoder")[1]
    edit_a_copy(section.split("\n## ")[0])
    script = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    assert "carries on" in shell(script.splitlines()[0] + " --time-limit 0.5")
    printed = shell(script)
    assert "Resuming" in printed and printed.count("this agent") == 2
    (run,) = Path("runs").glob("*/*encoder=vgg*")
    first, last = (torch.load(run / f"snapshots/{n}.pt") for n in (20, 40))
    weights = [name for name in first if re.fullmatch(r"representation\.\d+\.0\.weight", name)]
    assert len(weights) == 4 and not any(first[name].equal(last[name]) for name in weights)


@pytest.mark.slow
def test_the_docs_page_from_its_edit_to_its_table():
    page = (ROOT / "docs/experiments.md").read_text()
    edit_a_copy(page.split("## Add a loss")[1].split("\n## ")[0])
    printed = shell(re.search(r"```sh\n(.*?)```", page, re.S)[1])
    assert "tcsr (runs)  tcsr tcsr2-weight=0.2 (runs)" in printed and Path("second.png").exists()
    assert re.search(r"tcsr tcsr2-weight=0.2 minus tcsr +1 +\S+ \[", printed)
    assert printed.count(" (2)") == 2
    log = RunFolder(re.search(r"`(runs/second/.*?)`", page)[1]).lines()
    assert all(-1 < line["loss_tcsr2"] < 1 for line in log)
    assert log[0]["loss_tcsr2"] != log[-1]["loss_tcsr2"]
    assert "this agent" in shell(f"python eval.py {ROOT / 'tests/data/format-1/scratch'}")


# --experiment


def test_an_experiments_folders_are_named_for_their_differences():
    def folder(**changes):
        return str(
            RunFolder.of(
                stages.resolve(config.preset("small", **{"experiment": "mine"} | changes))
            ).path
        )

    assert folder(tcsr=True, seed=2, time_limit=5.0) == "runs/mine/Breakout-tcsr-small-s2"
    assert (
        folder(tcsr_weight=5)
        == folder(tcsr_weight=5.0)
        == "runs/mine/Breakout-efficientzero-small-tcsr-weight=5-s0"
    )
    assert folder(xtra=True, mix_sources=False) == "runs/mine/Breakout-xtra-small-no-mix-sources-s0"
    assert folder(experiment="", planes=8) == "runs/Breakout-efficientzero-small-s0"
    awkward = [folder(start_from=path) for path in ("a/b", "a_b", "../a b", "x" * 300, "x" * 301)]
    assert len(set(awkward)) == 5
    assert all(len(Path(path).parts) == 3 and len(path) < 160 for path in awkward)
    assert folder(start_from="./a/b/") == awkward[0]


@pytest.mark.parametrize("name", ["../away", "/tmp/away"])
def test_an_experiment_stays_inside_runs(name):
    assert "inside runs/" in refusal(train.main, [*SHORT.split(), "--experiment", name], ".")


def test_experiments_share_xtras_stages_and_a_refusal_suggests_one(command):
    command(XTRA)
    before = contents("runs")
    assert "--experiment NAME" in refusal(
        train.main, f"{SHORT} {XTRA} --no-mix-sources".split(), "."
    )
    for _ in range(2):
        command(f"{XTRA} --no-mix-sources --experiment mine")
    assert {
        path: content for path, content in contents("runs").items() if "mine" not in path.parts
    } == before
    (run,) = Path("runs/mine").iterdir()
    assert "no-mix-sources" in run.name and RunFolder(run).result()["method"] == "xtra"


# When a preset changes.


def test_a_run_carries_on_as_it_began_when_its_preset_changes(command, monkeypatch, capsys):
    command("--out whole")
    command("--out run --time-limit 1e-9")
    monkeypatch.setitem(presets.PRESETS, "smoke", presets.SMOKE | dict(learning_rate=0.5, planes=4))
    assert "--planes is 8 there, not 4" in refusal(
        train.main, f"{SHORT} --out run --planes 4".split(), "."
    )
    assert "--unroll is 1 there" in refusal(
        train.main, f"{SHORT} --out run".replace(" --unroll 1", "").split(), "."
    )
    command("--out run")
    assert outcome("run") == outcome("whole")
    assert "carries on as it began" in capsys.readouterr().out


def test_runs_from_before_a_setting_keep_the_old_behaviour_and_their_stages_are_reused(
    command, monkeypatch
):
    command(f"{XTRA} --out runs/whole")
    command(f"{XTRA} --out runs/begun --time-limit 1e-9")
    for file in Path("runs").glob("*/config.json"):
        stored = json.loads(file.read_text())
        file.write_text(
            json.dumps(
                {name: stored[name] for name in stored if name not in ("batch_norm", "chosen")}
            )
        )
    # As `paper` has changed.
    monkeypatch.setitem(presets.PRESETS, "smoke", presets.SMOKE | dict(batch_norm="per_step"))
    folders = set(os.listdir("runs"))
    command(f"{XTRA} --out runs/begun")
    command(f"{XTRA} --out runs/new")
    assert set(os.listdir("runs")) - folders == {"new"}
    assert outcome("runs/begun") == outcome("runs/whole")
    assert [RunFolder(f"runs/{name}").config().batch_norm for name in ("begun", "new")] == [
        "pooled",
        "per_step",
    ]


# Warnings.


@pytest.mark.parametrize(
    "typed, warning",
    [
        ("--game Pong --tcsr --tcsr-weight 1 --steps 400k --updates 9", ""),
        ("--game Pong --tcsr-weight 1", "--tcsr-weight has no effect without --tcsr"),
        ("--game Pong --decoder-batch 4", "--decoder-batch has no effect without --decoder"),
        (
            "--game Pong --window-steps 9",
            "--window-steps has no effect without --xtra or --offline",
        ),
        ("--game Pong --xtra --all-actions", "--all-actions has no effect with --xtra"),
        (
            "--game Pong --preset small --noise-share 0 --noise-concentration 1",
            "has no effect without --noise-share",
        ),
        ("--game Pong --experiment a --out b", "--experiment has no effect with --out"),
        ("--offline data --steps 400k", "--steps has no effect with --offline"),
        (
            "--game Pong --steps 400k",
            "updates per step have changed from 0.175 to 0.0437: add --updates 70000",
        ),
        (
            "--game ALE/Pong-v5 --xtra --sources ALE/Qbert-v5",
            "sticky actions of ALE/Pong-v5 are not applied",
        ),
        ("--game ALE/Pong-v5 --sticky-actions 0.25", ""),
        ("--game PongNoFrameskip-v4", ""),
    ],
)
def test_what_would_surprise_gets_one_warning(capsys, typed, warning):
    flags.read_command([*typed.split(), "--device", "cpu"])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == bool(warning) and all(warning in line for line in lines)


# Sticky actions, other seeds, and training for longer.


def test_sticky_actions_change_the_game_and_repeat_from_a_seed():
    def checksum(chance):
        games = gyms.start(tiny(game="Boxing", sticky_actions=chance), range(1), 1000, "game")
        for step in range(40):
            games.step(torch.tensor([2 + step % 4]))
        return games.checksum

    assert checksum(0.25) == checksum(0.25) != checksum(0.0)


def test_another_seed_evaluates_on_other_games(command, capsys):
    command("--out run --eval-episodes 30")
    for seed in [], ["--seed", "0"], ["--seed", "1"]:
        evaluation.main(["run", "--device", "cpu", *seed])
    trained, own, same, other = re.findall("scores: .*", capsys.readouterr().out)
    assert trained == own == same != other


def test_a_run_starts_from_anothers_weights_and_then_does_without_it(command):
    command("--out first")
    longer = "--out second --start-from first --tcsr"
    assert "--planes is 8 there, not 4" in refusal(
        train.main, f"{SHORT} {longer} --planes 4".split(), "."
    )
    assert "has 3 actions, and this run 18" in refusal(
        train.main, f"{SHORT} {longer} --all-actions".split(), "."
    )
    command(f"{longer} --time-limit 1e-9")
    first, second = (RunFolder(name).checkpoint() for name in ("first", "second"))
    assert_same({name: second["learner"][name] for name in first["learner"]}, first["learner"])
    for frozen in "acting", "target", "next_target":
        assert_same(
            second[frozen]["dynamics.mix.0.weight"], first["learner"]["model.dynamics.mix.0.weight"]
        )
    shutil.rmtree("first")
    command(longer)
    # Searched, not random.
    assert (RunFolder("second").checkpoint()["replay"]["acted_policy"][:4] * 2 % 1 == 0).all()


def test_load_limits_the_student_and_not_the_run_that_is_started_from(command):
    command(f"{XTRA} --out first")
    command(f"{XTRA} --out second --start-from first --load representation --time-limit 1e-9")
    assert_same(*(RunFolder(name).checkpoint()["learner"] for name in ("first", "second")))


@pytest.mark.parametrize("game", ["Pong", "Boxing"])
def test_gumbel_search_starts_from_another_games_weights_with_a_uniform_prior(command, game):
    command("--out first --all-actions --gumbel")
    command(
        f"--out second --all-actions --gumbel --start-from first --game {game} --time-limit 1e-9"
    )
    first, second = (RunFolder(name).checkpoint()["learner"] for name in ("first", "second"))
    fresh = [name for name in first if not torch.equal(first[name], second[name])]
    assert fresh == ["model.prediction.policy.1.2.weight", "model.prediction.policy.1.2.bias"] * (
        game != "Pong"
    )
    assert not any(second[name].any() for name in fresh)
