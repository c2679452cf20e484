"""An agent from Python, exported agents, and the lesson."""

import re
from pathlib import Path

import gymnasium as gym
import nbclient
import nbformat
import pytest
import torch

import eval as evaluation
import train
from checks import assert_same, refusal
from fakes import tiny
from tcsr_lib import Agent
from tcsr_lib.config import UserError
from tcsr_lib.envs import foreign, gyms, observations
from tcsr_lib.store.run_folder import load_run

ROOT = Path(train.__file__).parent


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def play(agent, env, seed):
    agent.reset()
    observation = env.reset(seed=seed)[0]
    score = 0
    over = False
    while not over:
        observation, reward, *ends, _ = env.step(agent.act(observation))
        score = score + reward
        over = any(ends)
    return score


def test_it_scores_as_an_evaluation_does(monkeypatch):
    # The two would draw different numbers to break ties with.
    monkeypatch.setattr(torch, "rand", torch.zeros)
    cfg = tiny(env="CartPole-v1", eval_episodes=6, out="run")
    scores = train.train(cfg)["scores"]
    env = gym.make("CartPole-v1")
    agent = Agent("run", env)
    assert [play(agent, env, cfg.seed_for("evaluation game", i)) for i in range(6)] == scores
    assert len(set(scores)) > 1
    assert agent.visits.keys() == {0, 1}
    assert sum(agent.visits.values()) == cfg.simulations
    assert agent.value > 0


@pytest.mark.parametrize("grey", [True, False])
def test_an_atari_screen_is_shrunk_as_the_emulator_shrinks_it(grey):
    cfg = tiny(game="Qbert", grey=grey, frame_size=64)
    env = gym.make("ALE/Qbert-v5")
    small, whole = (
        gyms.start(cfg, range(1), 1000, "game", screen=screen) for screen in (None, (210, 160))
    )
    ours = observations.frame(
        cfg, env.observation_space, whole.first_frame[0].permute(1, 2, 0).numpy()
    )
    assert small.first_frame.float().std() > 20
    assert abs(ours - small.first_frame[0].numpy()).max() <= 2


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_each_atari_action_presses_the_same_button(full, shared):
    cfg = tiny(game="Breakout", all_actions=shared)
    env = gym.make("ALE/Breakout-v5", full_action_space=full)
    actions = foreign.actions(cfg, env)
    names = env.unwrapped.get_action_meanings()
    assert list(actions) == ([0, 1, 3, 4] if shared else [0, 1, 2, 3])
    assert [names[action] for action in actions.values()] == ["NOOP", "FIRE", "RIGHT", "LEFT"]


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "CartPole-v1"])
def test_it_refuses_another_game(name):
    with pytest.raises(UserError, match=f"learned Breakout, not {name}"):
        Agent(ROOT / "agents/Breakout", gym.make(name))


@pytest.mark.parametrize("run", ["scratch", "student", "unfinished"])
def test_any_run_is_exported_and_plays_as_before(run, capsys):
    run = ROOT / "tests/data/format-1" / run
    evaluation.main([str(run), "--export", "agent"])
    assert sorted(path.name for path in Path("agent").iterdir()) == ["agent.pt", "config.json"]
    assert_same(load_run("agent")[1].model.state_dict(), load_run(run)[1].model.state_dict())
    capsys.readouterr()
    evaluation.main([str(run), "agent"])
    _, first, second = re.split(r".*, preset .*\n", capsys.readouterr().out)
    assert first == second and "this agent" in first
    assert "is not empty" in refusal(evaluation.main, [run, "--export", "agent"], ".")


def test_an_exported_agent_is_not_trained_over():
    train.train(cfg := tiny(env="CartPole-v1", updates=1, out="run"))
    evaluation.main(["run", "--export", "agent"])
    flags = ["--env", "CartPole-v1", "--preset", "smoke", "--updates", "1", "--out", "agent"]
    assert "--start-from agent" in refusal(train.main, flags, ".")
    assert train.train(cfg.replace(start_from="agent", out="more"))["updates"] == 1


@pytest.mark.parametrize("kind", ["start_from", "offline"])
def test_an_exported_agent_does_not_say_where_its_inputs_were_kept(kind):
    home = Path("private").resolve()
    train.train(tiny(updates=1, out=str(home / "first")))
    inputs = {"start_from": str(home / "first")}
    if kind == "offline":
        evaluation.main([str(home / "first"), "--collect", str(home / "data")])
        inputs = {"offline": (str(home / "data"),)}
    train.train(tiny(updates=1, out="run", **inputs))
    evaluation.main(["run", "--export", "agent"])
    assert "private" in Path("run/config.json").read_text()
    assert "private" not in Path("agent/config.json").read_text()
    assert load_run("agent").cfg.method == load_run("run").cfg.method


def test_the_agents_are_small_and_open():
    folders = sorted((ROOT / "agents").iterdir())
    assert {folder.name: load_run(folder).cfg.game for folder in folders} == {
        "Boxing": "Boxing",
        "Breakout": "Breakout",
        "RoadRunner": "RoadRunner",
        "Shooters": "Carnival+Centipede+Phoenix+Pooyan",
        "Shooters-deep": "Carnival+Centipede+Phoenix+Pooyan",
    }
    assert all(sum(file.stat().st_size for file in folder.iterdir()) < 2e6 for folder in folders)


@pytest.mark.slow
def test_the_student_is_fine_tuned_as_the_readme_says(capsys):
    student = str(ROOT / "agents/Shooters")
    command = ["--game", "Assault", "--xtra", "--pretrained", student, "--preset", "quick"]
    short = "--steps 200 --updates 2 --eval-episodes 1 --eval-max-frames 100"
    train.main([*command, *short.split(), "--device", "cpu", "--out", "run"])
    assert "mixes in no source game's data" in capsys.readouterr().out

    tuned = load_run("run")
    assert tuned.cfg.reuses_latents  # or an update would cost more than one from scratch
    before = load_run(student).learner.model.dynamics.scale
    assert torch.allclose(tuned.learner.model.dynamics.scale, before, atol=0.02)


@pytest.mark.slow
def test_the_breakout_agent_plays_an_ordinary_environment():
    """Random play scores about 2."""
    env = gym.make("ALE/Breakout-v5", repeat_action_probability=0, max_episode_steps=500)
    assert play(Agent(ROOT / "agents/Breakout", env), env, seed=0) >= 7


@pytest.mark.slow
def test_the_lesson_runs(monkeypatch):
    lesson = nbformat.read(ROOT / "examples/lesson.ipynb", 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in lesson.cells)
    monkeypatch.setenv("LESSON_PRESET", "smoke")
    monkeypatch.setenv("LESSON_FOLDER", str(Path.cwd()))
    nbclient.execute(lesson, cwd=ROOT / "examples")
    shown = [
        kind
        for cell in lesson.cells
        for output in cell.get("outputs", [])
        for kind in output.get("data", {})
    ]
    assert shown.count("image/gif") == 1 and shown.count("image/png") == 3
    assert len(list(Path().glob("*/result.json"))) == 2
