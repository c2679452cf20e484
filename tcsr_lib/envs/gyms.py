"""Any Gymnasium environment with discrete actions, made to look like atari.py's games."""

import ast
import contextlib
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import atari, observations
from tcsr_lib.system import terminal

LONGEST = 10_000  # steps in an episode, if the environment states no limit
OLD_GYM = "follows the old Gym's interface: register it in shimmy.GymV21CompatibilityV0"


def start(cfg: Config, which: Iterable[int], cap: int, *purpose: Any, screen: Any = None) -> Any:
    """Copies of the run's game or environment, cut at `cap` frames. Close them after use.

    Each has its seed from the `purpose` and its number in `which`.
    """
    seeds = [cfg.seed_for(*purpose, number) for number in which]
    kind = Games if cfg.env else atari.Games
    return kind(cfg, seeds, cap, screen)


def keywords(cfg: Config) -> dict[str, Any]:
    """--env-options as a dictionary. A value is text unless it is a Python literal."""
    found = {}
    for option in cfg.env_options:
        name, equals, text = map(str.strip, option.partition("="))
        if not equals or not name.isidentifier():
            raise UserError(f"--env-options takes NAME=VALUE, not {option!r}")
        if text.lower() in ("true", "false", "none"):
            text = text.capitalize()
        found[name] = text
        with contextlib.suppress(ValueError, SyntaxError):
            found[name] = ast.literal_eval(text)
    return found


def make(name: str, **options: Any) -> Any:
    try:
        env = gym.make(name, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError, TypeError, ValueError, KeyError) as error:
        hint = "Name an environment of your own as --env MODULE:ID"
        if options.keys() - {"render_mode"}:
            hint = "See --env-options"
        raise UserError(f"cannot make {name}: {error} ({hint})") from None
    if not isinstance(env.action_space, gym.spaces.Discrete):
        env.close()
        raise UserError(f"{name} has the actions {env.action_space}: the search needs Discrete")
    return env


def fit(cfg: Config) -> Config:
    """Fill in what follows from `cfg.env`. Only this imports the module that it may name."""
    typed = cfg.env.strip()
    module, _, name = typed.rpartition(":")
    options = keywords(cfg)
    cfg = cfg.replace(
        env=name,
        game=name.replace("/", "_"),
        module=module or cfg.module,
        env_options=tuple(f"{key}={options[key]!r}" for key in sorted(options)),
    )

    # That module, and what it imports, are sought in the current folder first. Afterwards the
    # folder comes last, so that no file there stands in for a library that we import late.
    sys.path.insert(0, "")
    try:
        env = make(typed, **options)
    finally:
        sys.path.remove("")
        sys.path.append("")
    with env:
        observations.check_numbers(cfg, env.observation_space)
        first, info = reset(cfg, env, cfg.seed_for("first look"))
        reading: Any = observations.settings_for(cfg, env.observation_space, first)
        mask = mask_of(env, first, info)
        with calling(cfg):  # try a step, so that an old interface is refused before a run is made
            action = 0 if mask is None else int(mask.argmax())
            stepped = env.step(int(env.action_space.start) + action)
            _, _, _, _, _ = stepped  # the old Gym gives four values, so this raises
    return cfg.replace(masked=mask is not None, **reading)


@contextlib.contextmanager
def calling(cfg: Config) -> Iterator[None]:
    """Mark the environment's own errors as such. Those of the old Gym's interface get one line."""
    try:
        yield
    except Exception as error:
        if "(expected 5, got 4)" in str(error):
            raise UserError(f"{cfg.env} gives four values from `step`, so it {OLD_GYM}") from None
        if "reset() got an unexpected keyword argument" in str(error):
            raise UserError(f"{cfg.env} takes no seed or options, so it {OLD_GYM}") from None
        error.add_note(terminal.ENVIRONMENTS_OWN)
        raise


def reset(cfg: Config, env: Any, seed: int | None) -> tuple[Any, Any]:
    with calling(cfg):
        given = env.reset(seed=seed)
    if not (isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)):
        raise UserError(f"{cfg.env} gives no `info` from `reset`, so it {OLD_GYM}")
    return given


def mask_of(env: Any, observation: Any, info: Any) -> np.ndarray | None:
    """The actions allowed now [A], if the environment says so in one of the usual ways."""
    mask = None
    for holder in info, observation:
        if isinstance(holder, Mapping):
            mask = holder.get("action_mask", holder.get("action_masks", mask))
    if mask is None and isinstance(observation, Mapping):  # Tianshou's name for it
        mask = observation["mask"] if observation.keys() >= {"obs", "mask"} else None
    if mask is None and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    if mask is None:
        return None
    mask = np.asarray(mask).astype(bool).ravel()
    if len(mask) != env.action_space.n:
        raise UserError(f"an action mask has {len(mask)} entries, for {env.action_space.n} actions")
    return mask if mask.any() else ~mask  # a last state may allow nothing, but is still searched


class Games:
    """As atari.Games. Truncation is a cut, and so is the frame cap, which counts steps.

    A return that is cut goes on from the value of the episode's final observation. So with
    `keep_final` that observation gets a step of its own, whose action is not played.
    """

    def __init__(self, cfg: Config, seeds: list[int], max_frames: int, screen: Any = None) -> None:
        self.cfg = cfg
        options = keywords(cfg) | ({"render_mode": "rgb_array"} if screen else {})
        name = cfg.env.rpartition(":")[2]  # a stored run imports no module
        E = len(seeds)
        with contextlib.ExitStack() as opened:
            self.envs = [opened.enter_context(make(name, **options)) for _ in seeds]
            space = self.envs[0].action_space
            self.ids = self.minimal = [int(space.start) + i for i in range(space.n)]
            self.legal = torch.ones(len(self.ids), dtype=torch.bool, device=cfg.device)
            self.cap = max_frames or self.envs[0].spec.max_episode_steps or LONGEST

            self.frames = np.zeros((E, *cfg.frame_shape), np.float32)
            self.allowed = np.ones((E, len(self.ids)), bool)
            self.elapsed = np.zeros(E, int)
            self.showing_final = np.zeros(E, bool)
            self.previous = np.zeros(E, int)  # action
            self.stickiness = np.random.default_rng(seeds)
            for i, seed in enumerate(seeds):
                self.begin(i, seed)
            self.close = opened.pop_all().close

        self.dtype = torch.float32 if cfg.features else torch.uint8
        self.first_frame = torch.tensor(self.frames, dtype=self.dtype)
        self.first_allowed = torch.tensor(self.allowed)
        self.score = np.zeros(E)
        self.checksum = zlib.crc32(self.frames.tobytes())

    def begin(self, i: int, seed: int | None = None) -> None:
        self.elapsed[i] = 0
        self.showing_final[i] = False
        self.see(i, *reset(self.cfg, self.envs[i], seed))

    def see(self, i: int, observation: Any, info: Any) -> None:
        env = self.envs[i]
        with calling(self.cfg):
            self.frames[i] = observations.frame(self.cfg, env.observation_space, observation)
            mask = mask_of(env, observation, info)
        self.allowed[i] = True if mask is None else mask

    def play(self, i: int, action: int) -> tuple[float, bool, bool]:
        """One environment's reward, and whether its episode is over, and whether it is cut."""
        if self.showing_final[i]:
            self.begin(i)
            return 0.0, False, True

        sticks = self.stickiness.random() < self.cfg.sticky_actions
        if sticks and self.elapsed[i] and self.allowed[i, self.previous[i]]:
            action = self.previous[i]
        self.previous[i] = action
        with calling(self.cfg):
            observation, reward, over, cut, info = self.envs[i].step(self.ids[action])
            reward = np.asarray(reward, float).item()
            if not abs(reward) < 1e30:
                raise UserError(f"{self.cfg.game} gave a reward that is NaN or infinite")
        self.elapsed[i] += 1
        cut = cut or self.elapsed[i] >= self.cap

        if cut and not over and self.cfg.keep_final:
            self.showing_final[i] = True
            cut = False
        if over or cut:
            self.begin(i)
        else:
            self.see(i, observation, info)
        return reward, bool(over), bool(cut)

    def step(self, action: torch.Tensor) -> atari.Step:
        played = [self.play(i, chosen) for i, chosen in enumerate(action.tolist())]
        reward, over, cut = map(np.array, zip(*played, strict=True))
        for array in self.frames, reward, over, cut:
            self.checksum = zlib.crc32(array.tobytes(), self.checksum)
        self.score += reward
        return atari.Step(
            torch.tensor(self.frames, dtype=self.dtype),
            torch.tensor(reward, dtype=torch.float32),
            torch.tensor(over),
            torch.tensor(cut & ~over),
            atari.take_scores(self.score, over | cut),
            torch.tensor(self.allowed),
        )

    def send(self, action: torch.Tensor) -> None:
        self.sent = action

    def receive(self) -> atari.Step:
        return self.step(self.sent)
