"""The games' names, and the emulator as Atari 100k runs it."""

import difflib
import re
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from ale_py import Action, ALEInterface, AtariVectorEnv, LoggerMode, roms
from ale_py.registration import rom_id_to_name
from torch import Tensor

from tcsr_lib.config import Config, UserError

ALEInterface.setLoggerMode(LoggerMode.Error)  # or each console prints a banner
FRAME_SKIP = 4
ALL_ACTIONS = len(Action.__members__)
ROMS = {rom_id_to_name(rom): rom for rom in roms.get_all_rom_ids()}  # MsPacman: ms_pacman
NAMES = {name.lower(): name for name in ROMS}


def spelling(text: str) -> str:
    """`mspacman` for any way of writing it, such as `ms_pacman` or `ALE/MsPacman-v5`."""
    return re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[\W_]", "", text.strip().lower())


def find_game(text: str) -> str:
    name = NAMES.get(spelling(text))
    if not name:
        (nearest,) = difflib.get_close_matches(spelling(text), NAMES, n=1, cutoff=0)
        problem = f"unknown game {text!r}: the nearest is {NAMES[nearest]}"
        if re.search(r"-v\d+\s*$|:", text):
            problem += f". For a Gymnasium environment, use --env {text.strip()}"
        raise UserError(problem)
    if ALEInterface.isSupportedROM(rom_file(name)) is None:  # loading it would end the process
        raise UserError(f"the emulator cannot play {name} with one player")
    return name


def rom_file(game: str) -> Any:
    return roms.get_rom_path(ROMS[game])


def screen_size(game: str) -> tuple[int, int]:
    console = ALEInterface()
    console.loadROM(rom_file(game))
    return console.getScreenDims()


def channels_first(frames: np.ndarray) -> Tensor:
    """The emulator's [E, 1, H, W, 3] or, in grey, [E, 1, H, W] as [E, C, H, W]."""
    pixels = frames.reshape(len(frames), *frames.shape[2:4], -1)
    return torch.from_numpy(pixels.transpose(0, 3, 1, 2).copy())  # NumPy wakes no threads for this


class Step(NamedTuple):
    """One step of E environments. Where a game ended or was cut, `frame` is the next's first."""

    frame: Tensor  # [E, C, H, W]
    reward: Tensor  # [E] not clipped
    terminal: Tensor  # [E] the game is over, or a life is lost
    cut: Tensor  # [E] the game reached the frame cap
    scores: dict[int, float]  # of the whole games that have just ended, by environment
    allowed: Tensor | None = None  # [E, A] the next actions, where they depend on the state


def take_scores(score: np.ndarray, ended: np.ndarray) -> dict[int, float]:
    """Take the scores of the games that `ended` out of the running totals."""
    scores = {int(env): float(score[env]) for env in np.flatnonzero(ended)}
    score[ended] = 0
    return scores


class Games:
    """Copies of one game that step together, each beginning again as it ends.

    Given a `screen` size, the frames have that size and are in colour.
    """

    def __init__(self, cfg: Config, seeds: list[int], max_frames: int, screen: Any = None) -> None:
        height, width = screen or (cfg.frame_size, cfg.frame_size)
        self.emulator = AtariVectorEnv(
            ROMS[cfg.game],
            num_envs=len(seeds),
            max_num_frames_per_episode=max_frames,
            repeat_action_probability=cfg.sticky_actions,
            img_height=height,
            img_width=width,
            grayscale=cfg.grey and not screen,
            frameskip=FRAME_SKIP,
            noop_max=30,
            use_fire_reset=False,
            reward_clipping=False,
            stack_num=1,  # its own stacks begin with black frames
            episodic_life=False,  # that would restart the whole game at each lost life
            autoreset_mode="SameStep",  # the default spends a dummy step after each game
        )
        # ALE's ids of the game's own actions, and of the agent's.
        self.minimal = [action.value for action in self.emulator.ale.get_action_set()]
        self.ids = list(range(ALL_ACTIONS)) if cfg.shares_actions else self.minimal
        self.first_allowed = torch.tensor([[id in self.minimal for id in self.ids]] * len(seeds))
        self.legal = self.first_allowed[0].to(cfg.device)
        self.buttons = {self.ids.index(id): button for button, id in enumerate(self.minimal)}

        frame, info = self.emulator.reset(seed=np.array(seeds))
        self.first_frame = channels_first(frame)
        self.cap = max_frames // FRAME_SKIP  # in steps
        self.lives = info["lives"]
        self.score = np.zeros(len(seeds))
        self.checksum = zlib.crc32(frame.tobytes())  # of all that was seen, to check a resumed run

    def close(self) -> None:
        self.emulator.close()

    def step(self, action: Tensor) -> Step:
        self.send(action)
        return self.receive()

    def send(self, action: Tensor) -> None:
        """Begin a step. The emulator takes it on threads of its own."""
        chosen = action.tolist()
        if not self.buttons.keys() >= set(chosen):  # the emulator would hang
            raise ValueError(f"actions must be among {list(self.buttons)}, not {chosen}")
        self.emulator.send(np.array([self.buttons[each] for each in chosen]))

    def receive(self) -> Step:
        frame, reward, over, cut, info = self.emulator.recv()
        ended = over | cut
        life_lost = (info["lives"] > 0) & (info["lives"] < self.lives) & ~ended
        self.lives = info["lives"]
        self.score += reward
        self.checksum = zlib.crc32(frame.tobytes() + reward.tobytes(), self.checksum)
        return Step(
            channels_first(frame),
            torch.tensor(reward, dtype=torch.float32),
            torch.tensor(over | life_lost),
            torch.tensor(cut & ~over),
            take_scores(self.score, ended),
        )
