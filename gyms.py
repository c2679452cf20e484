"""Any Gymnasium environment with discrete actions, made to look like atari.py's games. `start` starts either."""

import dataclasses
import sys
import zlib
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import atari
from config import Config, UserError


def make(name: str, **options: Any) -> gym.Env[Any, Any]:
    try:
        env = gym.make(name, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        raise UserError(f"cannot make {name}: {error} (Name an environment of your own as --env MODULE:ID)") from None
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise UserError(f"{name} has the actions {env.action_space}: the search needs Discrete ones")
    try:
        gym.spaces.flatdim(env.observation_space)
    except (ValueError, NotImplementedError):
        raise UserError(f"{name} has the observations {env.observation_space}, which cannot be flattened") from None
    return env


def fit(cfg: Config) -> Config:
    """Fill in what follows from `cfg.env`. Only this imports the module that it may name, which no run keeps."""
    sys.path.append("")  # the current folder: last, so that no file there stands in for one of ours
    with make(cfg.env.strip()) as env:
        space, name = env.observation_space, cfg.env.strip().rpartition(":")[2]
    cfg = dataclasses.replace(cfg, env=name, game=name.replace("/", "_"))
    if isinstance(space, gym.spaces.Box) and space.is_bounded() and len(space.shape) in (2, 3):
        C, H, W = planes(space.low).shape
        if min(H, W) >= 4:  # an image
            return dataclasses.replace(cfg, colours=1 if cfg.grey and C == 3 else C)
    return dataclasses.replace(cfg, features=gym.spaces.flatdim(space))


def planes(image: np.ndarray) -> np.ndarray:
    """[H, W], [H, W, C] or [C, H, W] as the last of those."""
    image = np.atleast_3d(image)
    return image if image.shape[0] < image.shape[2] else image.transpose(2, 0, 1)


def shrink(old: int, new: int) -> np.ndarray:
    """[new, old]: the share of each new pixel that each old one covers, which is how the emulator resizes."""
    return np.diff((np.arange(old + 1) * (new / old) - np.arange(new)[:, None]).clip(0, 1))


def frame(cfg: Config, space: Any, observation: Any) -> np.ndarray:
    """An observation as the networks take it: an image as [C, H, W] in 0..255, and anything else as [C, 1, 1]."""
    numbers = np.asarray(gym.spaces.flatten(space, observation), np.float32)
    if not np.isfinite(numbers).all():
        raise UserError(f"{cfg.game} gave an observation with NaN or infinity in it")
    if cfg.features:
        return numbers.reshape(cfg.frame_shape)
    low, high = float(space.low.min()), float(space.high.max())
    image = planes((numbers.reshape(space.shape) - low) * (255 / (high - low)))
    image = image if len(image) == cfg.channels else np.average(image, 0, [0.299, 0.587, 0.114], keepdims=True)  # grey
    image = shrink(image.shape[1], cfg.frame_size) @ image @ shrink(image.shape[2], cfg.frame_size).T
    return image.round().clip(0, 255).astype(np.float32)


class Games:
    """As atari.Games. Truncation is a cut, and so is the frame cap, which counts steps."""

    def __init__(self, cfg: Config, seeds: list[int], max_frames: int, screen: Any = None) -> None:
        def one() -> gym.Env[Any, Any]:
            env = make(cfg.env.rpartition(":")[2], **({"render_mode": "rgb_array"} if screen else {}))
            space, frames = env.observation_space, gym.spaces.Box(-np.inf, np.inf, cfg.frame_shape)
            env = gym.wrappers.TransformObservation(env, lambda seen: frame(cfg, space, seen), frames)
            return gym.wrappers.TimeLimit(env, max_frames)

        self.game, self.dtype = cfg.game, torch.float32 if cfg.features else torch.uint8
        self.emulator = gym.vector.SyncVectorEnv([one] * len(seeds), autoreset_mode="SameStep")
        self.ids = self.minimal = list(actions(cfg, self.emulator.envs[0]).values())
        self.legal = torch.ones(len(self.ids), dtype=torch.bool, device=cfg.device)
        frames, self.score = self.emulator.reset(seed=[*seeds])[0], np.zeros(len(seeds))
        self.first_frame, self.checksum = torch.tensor(frames, dtype=self.dtype), zlib.crc32(frames)

    def step(self, action: torch.Tensor) -> atari.Step:
        frames, reward, over, cut, _ = self.emulator.step(np.array(self.ids)[action.tolist()])
        if not np.isfinite(reward).all():
            raise UserError(f"{self.game} gave a reward that is NaN or infinite")
        self.checksum = zlib.crc32(frames.tobytes() + reward.tobytes() + over.tobytes() + cut.tobytes(), self.checksum)
        self.score += reward
        scores = {int(env): float(self.score[env]) for env in np.flatnonzero(over | cut)}
        self.score[over | cut] = 0
        ends = torch.tensor(over), torch.tensor(cut & ~over)
        return atari.Step(torch.tensor(frames, dtype=self.dtype), torch.tensor(reward).float(), *ends, scores)


def actions(cfg: Config, env: Any) -> dict[int, int]:
    """What `env` calls each of an agent's legal actions. An Atari one may have the game's own actions, or all 18."""
    if env.spec and atari.spelling(env.spec.id) not in map(atari.spelling, [cfg.env] if cfg.env else cfg.games):
        raise UserError(f"the agent learned {cfg.game}, not {env.spec.id}")
    if cfg.env:
        return dict(enumerate(range(env.action_space.start, env.action_space.start + env.action_space.n)))
    minimal, names = env.unwrapped.ale.getMinimalActionSet(), env.unwrapped.get_action_meanings()
    return {each.value if cfg.shares_actions else i: names.index(each.name) for i, each in enumerate(minimal)}


def start(cfg: Config, which: range, cap: int, *purpose: Any, screen: Any = None) -> Games | atari.Games:
    """Copies of the run's game, cut at `cap` frames. Each has its seed from its number in `which` and the `purpose`."""
    return (Games if cfg.env else atari.Games)(cfg, [cfg.seed_for(*purpose, i) for i in which], cap, screen)
