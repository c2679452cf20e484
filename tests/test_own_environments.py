"""Home-made tasks of every shape: each must be read, learned and scored rightly by default."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import strategies as st

import eval as evaluation
import report
import train
from checks import refusal
from fakes import tiny, trainer_at
from properties import given
from tcsr_lib import Agent, config
from tcsr_lib.agent import evaluate
from tcsr_lib.config import UserError
from tcsr_lib.envs import gyms, observations
from tcsr_lib.run import flags
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system.speed import Speed
from tcsr_lib.system.terminal import figure

ROOT = Path(train.__file__).parent
SMOKE = ["--preset", "smoke", "--precision", "fp32", "--updates", "10"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = set(gym.registry)
    yield
    for name in gym.registry.keys() - before:
        del gym.registry[name]


class Choice(gym.Env):
    """The first action chooses one of the `prizes`, which is paid on the last step."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, prizes=(0, 1), length=1, truncates=False):
        self.prizes = prizes
        self.length = length
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.choice = 0
        return np.zeros(2, np.float32), self.info()

    def step(self, action):
        if self.t == 0:
            self.choice = action
        self.t += 1
        last = self.t == self.length
        ends = last and not self.truncates, last and self.truncates
        seen = np.array([self.t, self.choice], np.float32)
        return seen, self.prizes[self.choice] * last, *ends, self.info()

    def info(self):
        return {}


def task(kind=Choice, limit=None, **options):
    gym.register("Task-v0", kind, max_episode_steps=limit, kwargs=options)
    return "Task-v0"


def learn(env, preset="gym", updates=300, **changes):
    """A short run, with sweeps as frequent as that needs."""
    short = dict(steps=1600, updates=updates, target_every=20, acting_every=10, batch_size=32)
    short |= dict(frame_size=32, planes=16, eval_episodes=16, out="run")
    return train.train(config.preset(preset, env=env, **short | changes))


def first_look(env):
    made = gym.make(env)
    agent = Agent("run", made)
    return agent.act(*made.reset(seed=0)), agent.value


# Learning.


class Corridor(gym.Env):
    """Nine cells, and a sign that says which end pays. One action stays put."""

    observation_space = spaces.Box(-4, 4, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([0, self.np_random.choice([-1, 1])], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.state[0] += action - 1
        place, sign = self.state
        return self.state.copy(), float(place * sign == 4), abs(place) == 4, False, {}


@pytest.mark.slow
def test_the_evaluation_does_not_wait_where_training_walked():
    result = learn(task(Corridor, limit=50), updates=600, steps=3200)
    assert result["mean"] == 1 and not any(result["cut"])


@pytest.mark.slow
def test_a_reward_that_comes_with_truncation_is_learned():
    assert learn(task(length=8, truncates=True))["mean"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset, prizes",
    [
        ("gym", (5000, 30_000)),
        ("gym", (0.001, 0.002)),
        ("gym", (-4e6, -1e6)),
        ("small", (20, 100)),
    ],
)
def test_returns_of_any_size_are_learned_and_nothing_is_imagined_after_the_end(preset, prizes):
    assert learn(env := task(prizes=prizes), preset)["mean"] == pytest.approx(prizes[1])
    assert first_look(env) == (1, pytest.approx(prizes[1], rel=0.2))


@given(st.sampled_from(list(config.PRESETS)), st.floats(1e-9, 1e12))
def test_the_unit_keeps_every_return_within_the_support(preset, reward):
    cfg = config.preset(preset)
    most = reward / cfg.unit_for(reward) / (1 - cfg.discount)
    assert min(cfg.largest_value, 1 / (1 - cfg.discount)) / 2.01 < most <= cfg.largest_value * 1.001


def test_the_unit_follows_a_larger_reward_only_after_a_refresh():
    trainer = trainer_at(3, gyms.fit(tiny(env=task(prizes=(0.001, 0.001)), target_lag=False)))
    assert trainer.model.unit == 2**-9
    trainer.replay.reward[0] = -1e6
    units = {}
    while trainer.update < 12:
        trainer.advance()
        units[trainer.update] = trainer.model.unit.item()
    assert (units[10], units[11], trainer.target.model.unit) == (2**-9, 2**20, 2**-9)


def test_a_cut_return_goes_on_from_the_final_observation():
    cfg = gyms.fit(tiny(env=task(prizes=(1, 1), length=2, truncates=True), envs=1, discount=0.5))
    replay = trainer_at(1, cfg).replay
    assert replay.frame[:4, 0].flatten().tolist() == [0, 1, 2, 0]
    replay.value[:4] = torch.tensor([0, 0, 8.0, 100])
    batch = replay.batch(torch.tensor([0]))
    assert batch.value[:2, 0].tolist() == [0.5 + 2, 1 + 4] and batch.value_known[:2].all()
    assert batch.prefix_known[:, 0].tolist() == [True, True, False, False, False]


# Limits.


@pytest.mark.parametrize(
    "limit, typed, score",
    [(1200, {}, 1), (None, {}, 1), (1199, {}, 0), (1200, {"eval_max_frames": 1000}, 0)],
)
def test_an_episode_is_cut_only_where_the_environment_or_the_user_says(limit, typed, score):
    cfg = gyms.fit(tiny(env=task(limit=limit, prizes=(1, 1), length=1200), **typed))
    played = evaluate(cfg, Speed(), None, cfg.eval_max_frames)
    assert (played.scores, played.cut) == ([score] * 2, [not score] * 2)
    assert gyms.start(cfg, [0], cfg.max_frames, "game").cap == (limit or gyms.LONGEST)


# Observations.


def read(space, first=None):
    space.seed(0)
    first = space.sample() if first is None else first
    return (cfg := tiny(env="Task-v0")).replace(**observations.settings_for(cfg, space, first))


@pytest.mark.parametrize(
    "space, words",
    [
        (spaces.Box(0, 2**16, (4, 4), np.int32), "a board of 4 by 4 cells with 1 channel"),
        (spaces.Box(0, 1, (8, 8, 12)), "a board of 8 by 8 cells with 12 channel"),
        (spaces.Box(0, 1, (12, 8, 8)), "a board of 8 by 8 cells with 12 channel"),
        (spaces.MultiBinary((6, 7, 2)), "a board of 6 by 7 cells with 2 channel"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "a board of 7 by 7 cells with 3 channel"),
        (spaces.Box(0, 1, (100, 100)), "a board of 100 by 100 cells with 1 channel"),
        (spaces.Box(-1, 1, (50, 3)), "a board of 50 by 3 cells with 1 channel"),
        (spaces.Box(0, 255, (96, 64, 3), np.uint8), "a picture, resized to 32 by 32 with 3 chan"),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "a picture, resized to 32 by 32 with 4 chan"),
        (spaces.Box(0, 1, (3, 64, 64)), "a picture, resized to 32 by 32 with 3 chan"),
        (spaces.Discrete(9), "a vector of 9 number"),
    ],
    ids=str,
)
def test_how_each_kind_is_read(space, words):
    cfg = read(space)
    assert observations.describe(cfg).startswith(words)
    sample = space.sample()
    frame = observations.frame(cfg, space, sample)
    assert frame.shape == cfg.frame_shape
    if not cfg.colours:  # every number is kept
        assert sorted(frame.flat) == sorted(spaces.flatten(space, sample))


def test_a_large_grid_of_small_codes_is_no_picture():
    space = spaces.Box(0, 255, (40, 40), np.uint8)
    assert read(space, np.eye(40) * 3).rows == 40 and read(space, np.eye(40) * 200).colours == 1


def test_two_boards_that_differ_in_one_tile_get_other_latents(capsys):
    class Tiles(Choice):
        observation_space = spaces.Box(0, 2**16, (4, 4), np.int32)

        def reset(self, **options):
            return 2 ** self.np_random.integers(8, size=(4, 4)), super().reset(**options)[1]

        def step(self, action):
            return self.reset()[0], 0, True, False, {}

    train.main(["--env", task(Tiles), *SMOKE, "--out", "run"])
    assert "read as a board of 4 by 4" in capsys.readouterr().out.splitlines()[1]
    model = Agent("run", gym.make("Task-v0")).planner.model
    boards = torch.full((2, 1, 4, 4), 2.0)
    boards[1, 0, 2, 3] = 4
    one, other = model.observe(boards.repeat(1, 4, 1, 1)).latent
    assert (one - other).abs().max() > 1e-4


def test_a_run_that_took_a_board_for_a_picture_carries_on_and_plays():
    class Board(Choice):
        observation_space = spaces.Box(0, 1, (8, 8, 12))

        def reset(self, **options):
            return np.ones((8, 8, 12)), super().reset(**options)[1]

        def step(self, action):
            return self.reset()[0], 0, True, False, {}

    env = task(Board)
    with pytest.MonkeyPatch.context() as patch:  # as version 0.2.0 read it
        patch.setattr(observations, "settings_for", lambda *_: dict(colours=8))
        train.main(["--env", env, *SMOKE, "--out", "run", "--time-limit", "1e-9"])
    stored = json.loads(Path("run/config.json").read_text())
    del stored["rows"], stored["columns"], stored["code"], stored["env_code"]
    Path("run/config.json").write_text(json.dumps(stored))
    train.main(["--env", env, *SMOKE, "--out", "run"])
    evaluation.main(["run", "--env", env])
    assert RunFolder("run").result() and RunFolder("run").config().channels == 8


# Masks.


class Masked(Choice):
    """Allows some of its five actions, and says which in its `style`."""

    action_space = spaces.Discrete(5, start=1)

    def __init__(self, style):
        super().__init__(prizes=range(6), length=4)
        self.style = style
        if style == "method":
            self.action_masks = lambda: self.mask
        if style == "observation":
            parts = dict(observation=Choice.observation_space, action_mask=spaces.MultiBinary(5))
            self.observation_space = spaces.Dict(parts)

    def show(self, seen):
        self.mask = (self.np_random.permutation(5) < 2).astype(np.int8)
        if self.style == "observation":
            seen = dict(observation=seen, action_mask=self.mask)
        return seen, {"action_mask": self.mask} if self.style == "info" else {}

    def reset(self, *, seed=None, options=None):
        return self.show(super().reset(seed=seed)[0])

    def step(self, action):
        assert self.mask[action - 1], "a forbidden action"
        seen, *rest, _ = super().step(action)
        seen, info = self.show(seen)
        return seen, *rest, info


@pytest.mark.parametrize(
    "style, flags",
    [
        ("info", ""),
        ("method", "--gumbel --simulations 0 --detours 0.3"),
        ("observation", "--sticky-actions 0.5"),
    ],
)
def test_masks_hold_in_acting_reanalysis_evaluation_and_for_an_agent(style, flags):
    env = task(Masked, style=style)
    train.main(["--env", env, *SMOKE, "--target-every", "9", "--out", "run", *flags.split()])
    replay = RunFolder("run").checkpoint()["replay"]
    assert (replay["allowed"][:200].sum(1) == 2).all()
    assert not replay["policy"][~replay["allowed"]].any()
    evaluation.main(["run", "--tree", "tree.png", "--at", "2"])

    made = gym.make(env)
    agent = Agent("run", made)
    for seed in range(10):
        seen, info = made.reset(seed=seed)
        made.step(agent.act(seen, info) if style == "info" else agent.act(seen))


def test_an_agent_that_is_not_shown_the_mask_asks_for_it():
    train.train(tiny(env=task(Masked, style="info"), updates=1, out="run"))
    made = gym.make("Task-v0")
    with pytest.raises(UserError, match=r"act\(observation, info\)"):
        Agent("run", made).act(made.reset()[0])


# Scores and identity.


@pytest.mark.parametrize(
    "x, shown", [(0.04, "0.0400"), (0.00123, "0.00123"), (0, "0.0"), (499.96, "500.0"), (7, "7.0")]
)
def test_a_figure_has_enough_digits(x, shown):
    assert figure(x) == shown


def test_all_three_commands_show_a_small_score(capsys):
    for command, words in [
        (train.main, ["--env", task(prizes=(0.04, 0.04)), *SMOKE]),
        (train.main, ["--env", "Task-v0", *SMOKE]),
        (evaluation.main, ["runs/Task-v0-efficientzero-smoke-s0"]),
        (report.main, ["runs"]),
    ]:
        command(words)
        assert "0.04" in capsys.readouterr().out


MODULE = """
import gymnasium as gym
gym.register("Maze-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps={})
"""


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_a_run_is_not_passed_off_as_another_modules_or_an_edited_ones(capsys):
    for name, limit in ("easy", 5), ("hard", 6):
        Path(f"{name}.py").write_text(MODULE.format(limit))
    train.main(["--env", "easy:Maze-v0", *SMOKE])
    assert "module is easy there, not hard" in refusal(
        train.main, ["--env", "hard:Maze-v0", *SMOKE], "runs"
    )
    train.main(["--env", "hard:Maze-v0", *SMOKE, "--out", "runs/other"])
    capsys.readouterr()
    report.main(["runs"])
    printed = capsys.readouterr().out
    assert "easy:Maze-v0" in printed and "hard:Maze-v0" in printed and "Repeated" not in printed

    Path("easy.py").write_text(MODULE.format(500))
    assert "was edited" in refusal(train.main, ["--env", "easy:Maze-v0", *SMOKE], "runs")
    del sys.modules["easy"], sys.modules["hard"]


@pytest.mark.slow
def test_nor_as_that_of_an_edited_loss():
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    shutil.copytree(ROOT / "tcsr_lib", "tcsr_lib", symlinks=True)
    words = ["--env", "CartPole-v1", *SMOKE]
    train.main(words)
    Path("tcsr.py").write_text(Path("tcsr.py").read_text().replace("Term(1.0,", "Term(2.0,"))
    again = subprocess.run([sys.executable, "train.py", *words], capture_output=True, text=True)
    assert "was finished before the code or the environment was edited" in again.stderr

    subprocess.run([sys.executable, "train.py", *words, "--out", "runs/edited"], check=True)
    table = subprocess.check_output([sys.executable, "report.py", "runs"], text=True)
    assert table.splitlines()[1].count("efficientzero code=") == 2


def test_a_run_that_carries_on_with_other_code_records_both(monkeypatch, capsys):
    words = ["--env", "CartPole-v1", *SMOKE, "--out", "run"]
    train.main([*words, "--time-limit", "1e-9"])
    (first,) = RunFolder("run").description()["code"]
    monkeypatch.setattr("tcsr_lib.store.code.of_method", lambda: first + "x")
    train.main(words)
    assert RunFolder("run").description()["code"] == [first, first + "x"]
    assert "the code has changed" in capsys.readouterr().err
    train.main(words)
    assert "already finished" in capsys.readouterr().out


def test_seeds_that_start_from_one_run_are_one_variant_and_one_run_has_no_interval(capsys):
    words = ["--env", task(), *SMOKE, "--updates", "1"]
    train.main(words)
    start = ["--start-from", "runs/Task-v0-efficientzero-smoke-s0", "--experiment", "more"]
    for seed in "012":
        train.main([*words, *start, "--seed", seed])
    capsys.readouterr()
    report.main(["runs"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].count("start-from") == 1 and "(3)" in lines[2]
    (chance,) = (line for line in lines if line.startswith("Probability"))
    assert "[" not in chance


# Settings are applied, or refused.


def test_actions_stick():
    played = []

    class Watched(Choice):
        def step(self, action):
            played.append(action)
            return super().step(action)

    cfg = gyms.fit(tiny(env=task(Watched, length=2000), sticky_actions=0.25))
    games = gyms.start(cfg, [0], 0, "game")
    played.clear()
    for t in range(1000):
        games.step(torch.tensor([t % 2]))
    assert np.mean(played != np.arange(1000) % 2) == pytest.approx(0.2, abs=0.04)


def test_an_agent_draws_from_its_seed_and_leaves_ours_alone():
    train.train(tiny(env=task(), updates=1, gumbel=True, learning_rate=0.0, out="run"))
    state = torch.get_rng_state()

    def actions(seed):
        agent = Agent("run", gym.make("Task-v0"), seed=seed)
        torch.set_rng_state(state)
        return [agent.act(np.zeros(2)) for _ in range(20)]

    assert actions(1) == actions(1) != actions(2)
    assert torch.get_rng_state().equal(state)
    with pytest.raises(UserError, match="sticky_actions would have no effect"):
        Agent("run", gym.make("Task-v0"), sticky_actions=0.25)


@pytest.mark.parametrize(
    "options, words",
    [
        (dict(obs_type="ram"), "needs one screen"),
        (dict(frameskip=1), "4 frames a step, and this has 1"),
        (dict(frameskip=(2, 5)), "4 frames a step"),
    ],
)
def test_an_atari_agent_refuses_what_it_never_saw(options, words):
    with pytest.raises(UserError, match=words):
        Agent(ROOT / "agents/Breakout", gym.make("ALE/Breakout-v5", **options))


def test_it_takes_frames_that_a_wrapper_skips():
    env = gym.wrappers.MaxAndSkipObservation(gym.make("ALE/Breakout-v5", frameskip=1))
    assert Agent(ROOT / "agents/Breakout", env).act(env.reset(seed=0)[0]) in env.action_space


def test_keywords_reach_the_environment_however_they_are_typed():
    typed = "is_slippery=false", " map_name = 8x8", "max_episode_steps=7"
    cfg, _ = flags.read_command(["--env", "FrozenLake-v1", "--env-options", *typed])
    assert cfg.env_options == ("is_slippery=False", "map_name='8x8'", "max_episode_steps=7")
    games = gyms.start(gyms.fit(cfg), [0], 0, "game")
    assert (cfg.features, games.cap, len(games.envs[0].unwrapped.P[0][0])) == (64, 7, 1)
    train.train(tiny(env="FrozenLake-v1", env_options=typed, updates=1, out="run"))
    with pytest.raises(UserError, match="learned from a vector of 64"):
        Agent("run", gym.make("FrozenLake-v1"))


@pytest.mark.parametrize("option, words", [("slippery", "NAME=VALUE"), ("icy=1", "'icy'")])
def test_a_wrong_keyword_gets_one_line(option, words):
    assert words in refusal(train.main, ["--env", "FrozenLake-v1", "--env-options", option], ".")


def test_a_file_of_flags_is_split_as_a_shell_splits_it():
    text = "--out runs/a#1 \\\n --experiment 'two\nlines' # why\n--game \"Ms Pac\"\\\nman 'x # y'"
    Path("flags").write_text(text)
    shell = subprocess.check_output(["bash", "-c", "printf '%s\\0' " + text.replace("# why\n", "")])
    assert flags.with_files(["@flags"]) == shell.decode().split("\0")[:-1]


# Crashes and leaks.


def test_info_may_hold_anything():
    class Chatty(Choice):
        def info(self):
            return {"path": np.zeros(self.np_random.integers(9))}

    assert train.train(tiny(env=task(Chatty, length=3), updates=5))["updates"] == 5


@pytest.mark.parametrize("error", [KeyError, FileNotFoundError])
def test_when_step_raises_the_run_is_saved_and_the_error_is_its_own(error):
    class Flaky(Choice):
        steps_left = 102  # two go on finding out what the environment is

        def step(self, action):
            Flaky.steps_left -= 1
            if Flaky.steps_left < 0:
                raise error("the simulator is gone")
            return super().step(action)

    words = ["--env", task(Flaky), *SMOKE, "--out", "run"]
    for _ in range(2):
        with pytest.raises(error, match="the simulator is gone"):
            train.main(words)
        assert RunFolder("run").checkpoint()["env_steps"] == 100
        Flaky.steps_left = 50  # so that it fails as the run is played again
    Flaky.steps_left = 10_000
    train.main(words)
    assert RunFolder("run").result()["env_steps"] == 200


@pytest.mark.parametrize("fails", [False, True])
def test_every_environment_is_closed(fails):
    made = []

    class Counted(Choice):
        def __init__(self):
            super().__init__(length=3)
            self.closed = 0
            made.append(self)

        def reset(self, **options):
            assert not (fails and self is made[-1] and len(made) == 6)
            return super().reset(**options)

        def close(self):
            self.closed += 1

    words = ["--env", task(Counted), *SMOKE, "--eval-every", "5", "--out", "run"]
    if fails:
        with pytest.raises(AssertionError):
            train.main(words)
    else:
        train.main(words)
        evaluation.main(["run", "--episodes", "2", "--tree", "tree.png", "--at", "1"])
    assert len(made) >= 6 and {env.closed for env in made} == {1}


@pytest.mark.parametrize("text", ['{"loss": 0.3}', "[1, 2]", '{"a": 1}\n{"a": 2}\n', ""])
def test_another_programs_result_gets_a_note(text, capsys):
    train.train(tiny(env=task(), updates=1))
    Path("runs/ray").mkdir()
    Path("runs/ray/result.json").write_text(text)
    report.main(["runs"])
    assert "its files are not a run's: runs/ray" in capsys.readouterr().out


class FourValues(Choice):
    def step(self, action):
        return np.zeros(2), 0, False, {}


class NoInfo(Choice):
    def reset(self, **options):
        return np.zeros(2)


class NoSeed(Choice):
    def reset(self):
        return np.zeros(2)


class Mission(Choice):
    observation_space = spaces.Dict(image=spaces.Box(0, 1), mission=spaces.Text(9))


@pytest.mark.parametrize(
    "kind, limit, words",
    [
        (FourValues, None, "GymV21CompatibilityV0"),
        (FourValues, 9, "GymV21CompatibilityV0"),
        (NoInfo, None, "GymV21CompatibilityV0"),
        (NoSeed, None, "GymV21CompatibilityV0"),
        (Mission, None, "ImgObsWrapper"),
    ],
)
def test_what_needs_a_wrapper_is_told_which(kind, limit, words):
    assert words in refusal(train.main, ["--env", task(kind, limit), *SMOKE], ".")
