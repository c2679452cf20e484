"""Gymnasium's environments, and a user's own, through the same commands as Atari."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import strategies as st
from PIL import Image

import eval as evaluation
import report
import train
from checks import outcome, refusal
from fakes import tiny, trainer_at
from properties import given
from tcsr import Standardise
from tcsr_lib import config
from tcsr_lib.envs import gyms, observations
from tcsr_lib.run import flags
from tcsr_lib.store.run_folder import RunFolder

EXAMPLE = Path(train.__file__).parent / "examples/catch.py"
SMOKE = ["--preset", "smoke", "--precision", "fp32", "--updates", "10"]


class Steps(gym.Env):
    """Pays 7 times its action, which is 1 or 2, and ends after five steps.

    It shows samples of `space`.
    """

    def __init__(self, space=None, truncates=False, seeded=True, spoil=""):
        self.observation_space = space or spaces.Box(-1, 1, (3,))
        self.action_space = spaces.Discrete(2, start=1)
        self.truncates = truncates
        self.seeded = seeded
        self.spoil = spoil

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed if self.seeded else None)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        seen = (
            np.full(3, np.nan) if self.spoil == "observation" else self.observation_space.sample()
        )
        ends = self.t == 5 and not self.truncates, self.t == 5 and self.truncates
        return seen, np.inf if self.spoil == "reward" else 7.0 * action, *ends, {}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty working directory.

    What a test imports from it or registers is forgotten afterwards.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = set(gym.registry)
    yield
    sys.modules.pop("catch", None)
    for name in gym.registry.keys() - before:
        del gym.registry[name]


def steps(**options):
    gym.register("Steps-v0", Steps, kwargs=options)
    return gyms.fit(tiny(env="Steps-v0", grey=False))


@pytest.mark.parametrize(
    "space, shape",
    [
        (spaces.Box(-1e6, 1e6, (3,)), (3, 1, 1)),
        (spaces.Discrete(5), (5, 1, 1)),
        (
            spaces.Dict(
                a=spaces.MultiBinary(2), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1)])
            ),
            (6, 1, 1),
        ),
        (spaces.Box(-np.inf, np.inf, (5, 5)), (1, 5, 5)),
        (spaces.Box(0, 255, (50, 7, 3), np.uint8), (3, 32, 32)),
        (spaces.Box(0, 1, (4, 10, 10)), (4, 10, 10)),
        (spaces.Box(0, 1, (9, 70)), (1, 9, 70)),
    ],
    ids=str,
)
def test_any_observation_is_learned_from(space, shape):
    trainer = trainer_at(2, steps(space=space))
    assert trainer.replay.frame.shape[1:] == shape and trainer.replay.frame[:8].float().std() > 0
    assert torch.stack(trainer.figures).isfinite().all()


@pytest.mark.parametrize("truncates", [False, True])
def test_rewards_are_whole_and_truncation_is_no_terminal(truncates):
    trainer = trainer_at(10, steps(truncates=truncates).replace(keep_final=False))
    # Ten steps of the first environment.
    replay = trainer.replay
    first = slice(0, 40, 4)
    assert replay.reward[first].equal(7.0 * (replay.action[first] + 1))
    assert replay.elapsed[first].tolist() == [0, 1, 2, 3, 4] * 2
    assert replay.terminal[first].tolist() == [False, False, False, False, not truncates] * 2
    assert trainer.scores[0] == replay.reward[:20:4].sum()


def test_frozen_statistics_stay_while_the_weights_learn():
    cfg = gyms.fit(tiny(env="CartPole-v1", updates=12, batch_norm_share=0.5))
    before, at, after = (trainer_at(update, cfg).model for update in (5, 6, 12))
    assert not torch.equal(before.dynamics.mix[1].running_mean, at.dynamics.mix[1].running_mean)
    assert all(map(torch.equal, at.buffers(), after.buffers()))
    assert not torch.equal(at.dynamics.mix[0].weight, after.dynamics.mix[0].weight)


def test_a_random_action_is_held_and_a_searched_one_is_not():
    trainer = trainer_at(40, gyms.fit(tiny(env="CartPole-v1", random_hold=5, random_share=0.5)))
    # [stretches, steps, environments].
    random, searched = trainer.replay.action[:200].view(2, 5, 5, 4).float()
    assert not random.std(1).any() and random.std(0).any() and searched.std(1).any()


@given(st.integers(1, 300), st.integers(1, 300))
def test_resizing_averages_and_drops_no_pixel(old, new):
    shares = observations.shrink(old, new)
    assert shares.sum(1) == pytest.approx(1) and shares.sum(0) == pytest.approx(new / old)


@given(st.integers(-6, 6), st.integers(-50, 50))
def test_a_vectors_scale_and_offset_make_no_difference(power, offset):
    x = torch.randn(64, 3, 1, 1, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        Standardise(3)((x + offset) * 10.0**power), Standardise(3)(x), atol=1e-3, rtol=0
    )


def test_a_state_that_is_first_met_after_the_statistics_froze_stands_out():
    states = torch.eye(4)[:, :, None, None] / 255
    standardise = Standardise(4)
    standardise(states[:2])
    new, newer = standardise.eval()(states[2:])
    assert (new - newer).flatten().tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize(
    "typed, words",
    [
        ("--env Pendulum-v1", "the search needs Discrete"),
        ("--env CartPol-v1", "Did you mean: `CartPole`"),
        ("--env nowhere:Thing-v0", "No module named 'nowhere'"),
        ("--env CartPole-v1 --xtra", "cannot go with --env"),
        ("--env CartPole-v1 --as-source", "cannot go with --env"),
        ("--env CartPole-v1 --decoder", "--decoder draws images"),
        ("--env CartPole-v1 --game Pong", "or else an environment"),
        ("--game CartPole-v1", "use --env CartPole-v1"),
    ],
)
def test_what_cannot_be_learned_gets_one_line(typed, words):
    assert words in refusal(train.main, typed.split(), ".")


@pytest.mark.parametrize(
    "part", [spaces.Sequence(spaces.Discrete(2)), spaces.Space()], ids=["sequence", "custom"]
)
def test_so_do_observations_that_cannot_be_flattened(part):
    gym.register("Steps-v0", Steps, kwargs={"space": spaces.Dict(part=part)})
    assert "not all numbers" in refusal(train.main, ["--env", "Steps-v0"], ".")


@pytest.mark.parametrize("shape", [(100_001,), (300, 400, 400)])
def test_so_do_observations_that_are_too_large(shape):
    gym.register("Steps-v0", Steps, kwargs={"space": spaces.Box(0, 1, shape, np.uint8)})
    assert "the most is 100,000 numbers" in refusal(train.main, ["--env", "Steps-v0"], ".")


@pytest.mark.parametrize("spoil", ["observation", "reward"])
def test_a_nan_is_blamed_on_the_environment(spoil):
    steps(spoil=spoil)
    with pytest.raises(SystemExit, match=f"^error: Steps-v0 gave an? {spoil} .*NaN"):
        train.main(["--env", "Steps-v0", *SMOKE])


def test_it_has_a_preset_of_its_own():
    assert flags.read_command(["--env", "CartPole-v1"])[0].preset == "gym"


def stop_at(update, cfg, monkeypatch):
    """Begin a run, and leave it as a time limit would."""
    trainers = []
    advance = train.Trainer.advance
    with monkeypatch.context() as patch:
        patch.setattr(
            train.Trainer, "advance", lambda self: (trainers.append(self), advance(self))[1]
        )
        patch.setattr(
            "tcsr_lib.system.terminal.Deadline.passed",
            lambda _: bool(trainers) and trainers[0].update == update,
        )
        assert train.train(cfg) is None
    return trainers[0]


def test_a_deterministic_environment_resumes_to_the_same_bits(monkeypatch, capsys):
    settings = dict(tcsr=True, updates=12, batch_norm_share=0.2)
    whole, broken = (tiny(env="CartPole-v1", out=out, **settings) for out in ("whole", "broken"))
    stop_at(5, broken, monkeypatch)
    assert train.train(whole)["env"] == train.train(broken)["env"] == "CartPole-v1"
    assert outcome("whole") == outcome("broken")
    assert "not deterministic" not in capsys.readouterr().err


def test_any_other_loses_no_experience(monkeypatch, capsys):
    cfg = steps(seeded=False)
    before = stop_at(7, cfg, monkeypatch)
    after = stop_at(12, cfg, monkeypatch)
    n = before.steps
    assert "Steps-v0 is not deterministic" in capsys.readouterr().err and after.steps > n
    for name in "frame", "action", "reward", "terminal", "elapsed":
        assert getattr(after.replay, name)[:n].equal(getattr(before.replay, name)[:n])
    # Cut, not joined.
    assert before.replay.elapsed[n : n + 4].all()
    assert not after.replay.elapsed[n : n + 4].any()
    assert before.scores and after.scores[: len(before.scores)] == before.scores


def test_a_module_of_ones_own_is_trained_on_and_never_imported_unasked(capsys):
    shutil.copy(EXAMPLE, ".")
    train.main(["--env", "catch:Catch-v0", "--tcsr", *SMOKE])
    folder = RunFolder("runs/Catch-v0-tcsr-smoke-s0")
    assert "loss_tcsr" in folder.lines()[-1]
    del sys.modules["catch"], gym.registry["Catch-v0"]

    honest = folder.config_file.read_text()
    folder.config_file.write_text(json.dumps(json.loads(honest) | {"env": "catch:Catch-v0"}))
    report.main(["runs"])
    assert "--env MODULE:ID" in refusal(evaluation.main, [folder.path], ".")
    assert "catch" not in sys.modules
    folder.config_file.write_text(honest)

    assert "did not learn CartPole-v1" in refusal(
        evaluation.main, [folder.path, "--env", "CartPole-v1"], "."
    )
    capsys.readouterr()
    evaluation.main(
        f"{folder.path} --env catch:Catch-v0 --episodes 2 --video a.gif --tree a.png --at 3".split()
    )
    assert "scores: {:.0f} {:.0f}\n".format(*folder.result()["scores"]) in capsys.readouterr().out
    assert Image.open("a.gif").n_frames > 30 and Path("a.png").exists()


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_one_that_does_not_render_is_not_filmed():
    train.train(config.preset("smoke", env=steps().env, updates=1, out="run"))
    assert "Steps-v0" in refusal(evaluation.main, ["run", "--video", "a.gif"], ".")


def test_a_run_that_named_no_module_is_evaluated_through_one(capsys):
    shutil.copy(EXAMPLE, ".")
    gyms.fit(tiny(env="catch:Catch-v0"))
    train.train(tiny(env="Catch-v0", updates=1, out="run"))
    evaluation.main(["run", "--env", "catch:Catch-v0"])
    assert capsys.readouterr().out.count("this agent") == 2


def test_the_example_can_be_won():
    shutil.copy(EXAMPLE, ".")
    sys.path.append(".")
    env = gym.make("catch:Catch-v0")
    score = 0
    env.reset(seed=0)
    for _ in range(60):
        _, reward, over, _, _ = env.step(1 + np.sign(env.unwrapped.column - env.unwrapped.basket))
        score += reward
    assert (score, over) == (10, True)
