"""Any Gymnasium environment with discrete actions, made to look like atari.py's games."""

import sys
import zlib
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import atari

MOST_FEATURES = 100_000
MOST_COLOURS = 256


def start(cfg: Config, which: Iterable[int], cap: int, *purpose: Any, screen: Any = None) -> Any:
    """Copies of the run's game or environment, cut at `cap` frames.

    Each has its seed from the `purpose` and its number in `which`.
    """
    seeds = [cfg.seed_for(*purpose, number) for number in which]
    kind = Games if cfg.env else atari.Games
    return kind(cfg, seeds, cap, screen)


def make(name: str, **options: Any) -> Any:
    try:
        env = gym.make(name, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        hint = "Name an environment of your own as --env MODULE:ID"
        raise UserError(f"cannot make {name}: {error} ({hint})") from None
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise UserError(f"{name} has the actions {env.action_space}: the search needs Discrete")
    try:
        gym.spaces.flatdim(env.observation_space)
    except (ValueError, NotImplementedError):
        problem = f"{name} has the observations {env.observation_space}, which cannot be flattened"
        raise UserError(problem) from None
    return env


def fit(cfg: Config) -> Config:
    """Fill in what follows from `cfg.env`. Only this imports the module that it may name."""
    # That module, and what it imports, are sought in the current folder first. Afterwards the
    # folder comes last, so that no file there stands in for a library that we import late.
    sys.path.insert(0, "")
    try:
        with make(cfg.env.strip()) as env:
            space = env.observation_space
    finally:
        sys.path.remove("")
        sys.path.append("")

    name = cfg.env.strip().rpartition(":")[2]
    cfg = cfg.replace(env=name, game=name.replace("/", "_"))
    if is_image(space):
        colours = len(planes(space.low))
        cfg = cfg.replace(colours=1 if cfg.grey and colours == 3 else colours)
    else:
        cfg = cfg.replace(features=gym.spaces.flatdim(space))
    if cfg.features > MOST_FEATURES or cfg.colours > MOST_COLOURS:
        most = f"{MOST_FEATURES:,} numbers, or {MOST_COLOURS} channels of an image"
        raise UserError(f"{name} has the observations {space}, and the most is {most}")
    return cfg


def is_image(space: Any) -> bool:
    bounded = isinstance(space, gym.spaces.Box) and space.is_bounded()
    return bounded and len(space.shape) in (2, 3) and min(planes(space.low).shape[1:]) >= 4


def planes(image: np.ndarray) -> np.ndarray:
    """[H, W], [H, W, C] or [C, H, W] as the last of those."""
    image = np.atleast_3d(image)
    if image.shape[0] < image.shape[2]:
        return image
    return image.transpose(2, 0, 1)


def shrink(old: int, new: int) -> np.ndarray:
    """[new, old]: the share of each new pixel that each old one covers, as the emulator resizes."""
    borders = np.arange(old + 1) * (new / old)  # of the old pixels, measured in new ones
    return np.diff((borders - np.arange(new)[:, None]).clip(0, 1))


def frame(cfg: Config, space: Any, observation: Any) -> np.ndarray:
    """An image as [C, H, W] in 0..255, and any other observation as [C, 1, 1]."""
    numbers = np.asarray(gym.spaces.flatten(space, observation), np.float32)
    if not np.isfinite(numbers).all():
        raise UserError(f"{cfg.game} gave an observation with NaN or infinity in it")
    if cfg.features:
        return numbers.reshape(cfg.frame_shape)

    low = float(space.low.min())
    high = float(space.high.max())
    image = planes((numbers.reshape(space.shape) - low) * (255 / (high - low)))
    if len(image) != cfg.channels:  # grey is wanted
        image = np.average(image, 0, [0.299, 0.587, 0.114], keepdims=True)
    _, H, W = image.shape
    image = shrink(H, cfg.frame_size) @ image @ shrink(W, cfg.frame_size).T
    return image.round().clip(0, 255).astype(np.float32)


def actions(cfg: Config, env: Any) -> dict[int, int]:
    """What `env` calls each of an agent's legal actions."""
    learned = [cfg.env] if cfg.env else cfg.games
    if env.spec and atari.spelling(env.spec.id) not in map(atari.spelling, learned):
        raise UserError(f"the agent learned {cfg.game}, not {env.spec.id}")
    if cfg.env:
        return {i: int(env.action_space.start) + i for i in range(env.action_space.n)}

    # Both the agent and `env` may have either the game's own actions or all 18.
    names = env.unwrapped.get_action_meanings()
    minimal = env.unwrapped.ale.getMinimalActionSet()
    return {
        action.value if cfg.shares_actions else i: names.index(action.name)
        for i, action in enumerate(minimal)
    }


class Games:
    """As atari.Games. Truncation is a cut, and so is the frame cap, which counts steps."""

    def __init__(self, cfg: Config, seeds: list[int], max_frames: int, screen: Any = None) -> None:
        options = {"render_mode": "rgb_array"} if screen else {}
        frames = gym.spaces.Box(-np.inf, np.inf, cfg.frame_shape)

        def one() -> Any:
            env = make(cfg.env.rpartition(":")[2], **options)  # a stored run imports no module
            space = env.observation_space
            env = gym.wrappers.TransformObservation(env, lambda x: frame(cfg, space, x), frames)
            return gym.wrappers.TimeLimit(env, max_frames)

        self.game = cfg.game
        self.dtype = torch.float32 if cfg.features else torch.uint8
        self.emulator = gym.vector.SyncVectorEnv([one] * len(seeds), autoreset_mode="SameStep")
        self.ids = self.minimal = list(actions(cfg, self.emulator.envs[0]).values())
        self.legal = torch.ones(len(self.ids), dtype=torch.bool, device=cfg.device)

        first, _ = self.emulator.reset(seed=[*seeds])
        self.first_frame = torch.tensor(first, dtype=self.dtype)
        self.score = np.zeros(len(seeds))
        self.checksum = zlib.crc32(first)

    def step(self, action: torch.Tensor) -> atari.Step:
        frames, reward, over, cut, _ = self.emulator.step(np.array(self.ids)[action.tolist()])
        if not np.isfinite(reward).all():
            raise UserError(f"{self.game} gave a reward that is NaN or infinite")
        for array in frames, reward, over, cut:
            self.checksum = zlib.crc32(array.tobytes(), self.checksum)
        self.score += reward
        return atari.Step(
            torch.tensor(frames, dtype=self.dtype),
            torch.tensor(reward, dtype=torch.float32),
            torch.tensor(over),
            torch.tensor(cut & ~over),
            atari.take_scores(self.score, over | cut),
        )

    def send(self, action: torch.Tensor) -> None:
        self.sent = action

    def receive(self) -> atari.Step:
        return self.step(self.sent)
