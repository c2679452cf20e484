"""What releases stored.

The samples are never made again: every later version must open these very files.

Each folder in tests/data has the commands that made it. format-1-expected.json holds what commit
3125c8d computed from them, and the names that it gave to folders.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import eval as evaluation
import report
import train
from tcsr_lib import Agent, config, xtra
from tcsr_lib.planner import Planner
from tcsr_lib.run import stages
from tcsr_lib.store.dataset import Dataset
from tcsr_lib.store.run_folder import RunFolder, load_run
from tcsr_lib.system.speed import Speed

DATA = Path(__file__).parent / "data"
EXPECTED = json.loads((DATA / "format-1-expected.json").read_bytes())


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of one set of samples."""
    return lambda samples: monkeypatch.chdir(shutil.copytree(DATA / samples, tmp_path / "old"))


def test_a_finished_run_is_reported_played_and_collected_from(enter, capsys):
    enter("format-1")
    report.main(["source", "unfinished", "scratch"])
    evaluation.main(["scratch", "--device", "cpu"])
    xtra.collect("source", "again")
    printed = capsys.readouterr().out
    assert "Unfinished: unfinished" in printed
    assert "Boxing" in printed
    assert "after 4 of 4 updates" in printed
    assert Dataset("again").read(0)["frame"][0].equal(Dataset("data").read(0)["frame"][0])


def test_a_dataset_reads_back_whole():
    data = Dataset(DATA / "format-1/data")
    data.verify()
    assert (data.game, data.shards, data.legal.nonzero()[:, 0].tolist()) == (
        "Breakout",
        2,
        [0, 1, 3, 4],
    )
    assert data.read(1)["frame"].shape == (8, 1, 16, 16)
    assert data.read(1)["elapsed"].tolist() == list(range(8))


def test_a_fine_tuning_run_resumes_from_its_student_and_data(enter):
    enter("format-1")
    folder = RunFolder("unfinished")
    before = folder.lines()
    assert len(before) == 2 and train.train(folder.config())["updates"] == 4
    assert folder.lines()[:2] == before
    assert [line["update"] for line in folder.lines()] == [1, 2, 3, 4]


def test_an_exported_agent_and_a_gymnasium_run_still_open(enter):
    enter("format-1-env")
    env = gym.make("CartPole-v1")
    agent = Agent("agent", env)
    agent.act(env.reset(seed=0)[0])
    assert agent.value == pytest.approx(json.loads(Path("value.json").read_text()), abs=1e-4)
    folder = RunFolder("unfinished")
    before = folder.lines()
    assert train.train(dataclasses.replace(folder.config(), time_limit=0))["updates"] == 40
    assert before and folder.lines()[: len(before)] == before


def test_the_command_that_began_a_quick_run_finishes_it_as_the_release_would(enter):
    enter("format-1-quick")
    flags = Path("commands.sh").read_text().split('"')[1].split()
    assert len(RunFolder("unfinished").lines()) == 4
    train.main(["--game", "Centipede", "--tcsr", "--device", "cpu", "--out", "unfinished", *flags])
    expected = [json.loads(line) for line in Path("whole.jsonl").read_text().splitlines()]
    for ours, theirs in zip(RunFolder("unfinished").lines(), expected, strict=True):
        # Another CPU's rounding can tip a ReLU, and each update adds to the difference.
        del theirs["seconds"], theirs["gradient_norm"]
        tolerance = 0.002 if ours["update"] <= 6 else 0.03
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize("run", EXPECTED["outputs"])
@torch.no_grad()
def test_stored_networks_give_the_same_outputs_and_policy(run):
    cfg, learner, _ = load_run(DATA / run)
    shape = torch.Size([2, cfg.stack * cfg.channels, *cfg.frame_shape[1:]])
    observation = (torch.arange(shape.numel()) ** 2 % 251).to(torch.uint8).view(shape)
    latent, memory, value, logits = learner.model.observe(observation)
    found = {"latent": latent, "value": value, "logits": logits}
    step = learner.model.imagine(latent, memory, torch.tensor([1, 0]))
    found |= zip(
        ["next_latent", "memory", "prefix", "next_value", "next_logits"], step, strict=True
    )
    torch.manual_seed(0)
    planner = Planner(cfg, Speed(), learner.model, explore=False)
    found["policy"] = planner(
        observation, torch.ones(learner.model.actions, dtype=torch.bool)
    ).policy
    for name, then in EXPECTED["outputs"][run].items():
        assert found[name].flatten().tolist() == pytest.approx(then, rel=1e-4, abs=1e-5), name


@pytest.mark.parametrize("then", EXPECTED["folders"], ids=lambda then: then["preset"])
def test_xtras_stages_and_experiments_keep_their_folders(then, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = config.preset(
        then["preset"], game="Alien", xtra=True, sources=("Pong",), **then["changes"]
    )
    cfg = stages.resolve(cfg)
    assert [stage.cfg.out for stage in stages.plan(cfg)[:-1]] == then["stages"]
    assert str(RunFolder.of(cfg.replace(experiment="mine")).path) == then["experiment"]
