"""The games: their names, their published scores, and the emulator as Atari 100k runs it."""

import difflib
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ale_py import Action, ALEInterface, AtariVectorEnv, LoggerMode, roms
from ale_py.registration import rom_id_to_name
from torch import Tensor

from config import Config, UserError

FRAME_SKIP = 4
ALL_ACTIONS = len(Action.__members__)
ROMS = {rom_id_to_name(rom): rom for rom in roms.get_all_rom_ids()}  # MsPacman: ms_pacman


class Reference(NamedTuple):
    random: float
    human: float
    efficientzero: float | None = None  # the released program, as the TCSR paper ran it again
    tcsr: float | None = None

    def normalise(self, score: float) -> float:
        return (score - self.random) / (self.human - self.random)


REFERENCES = {  # Table 1 of the TCSR paper, then three games of XTRA's Table 3
    "Alien": Reference(227.8, 7127.7, 563.3, 340.4),
    "Amidar": Reference(5.8, 1719.5, 139.4, 145.6),
    "Assault": Reference(222.4, 742.0, 1311.0, 1946.7),
    "Asterix": Reference(210.0, 8503.3, 9305.2, 12389.3),
    "BankHeist": Reference(14.2, 753.1, 242.9, 264.7),
    "BattleZone": Reference(2360.0, 37187.5, 8432.3, 13895.8),
    "Boxing": Reference(0.1, 12.1, 21.4, 21.8),
    "Breakout": Reference(1.7, 30.5, 274.2, 300.8),
    "ChopperCommand": Reference(811.0, 7387.8, 2312.5, 1707.3),
    "CrazyClimber": Reference(10780.5, 35829.4, 72941.7, 91619.3),
    "DemonAttack": Reference(152.1, 1971.0, 5591.4, 6043.5),
    "Freeway": Reference(0.0, 29.6, 3.6, 3.6),
    "Frostbite": Reference(65.2, 4334.7, 258.0, 253.4),
    "Gopher": Reference(257.6, 2412.5, 1568.2, 1712.1),
    "Hero": Reference(1027.0, 30826.4, 8689.8, 10817.0),
    "Jamesbond": Reference(29.0, 302.8, 255.2, 441.7),
    "Kangaroo": Reference(52.0, 3035.0, 1415.6, 1541.1),
    "Krull": Reference(1598.0, 2665.5, 6505.9, 6684.6),
    "KungFuMaster": Reference(258.5, 22736.3, 20949.0, 22663.9),
    "MsPacman": Reference(307.3, 6951.6, 1151.6, 1033.6),
    "Pong": Reference(-20.7, 14.6, 12.7, 17.7),
    "PrivateEye": Reference(24.9, 69571.3, 100.0, 17.6),
    "Qbert": Reference(163.9, 13455.0, 6006.4, 7192.1),
    "RoadRunner": Reference(11.5, 7845.0, 14213.5, 15862.5),
    "Seaquest": Reference(68.4, 42054.7, 1017.4, 690.4),
    "UpNDown": Reference(533.4, 11693.2, 5010.5, 8081.5),
    "Centipede": Reference(2090.9, 12017.0),
    "Phoenix": Reference(761.4, 7242.6),
    "WizardOfWor": Reference(563.5, 4756.5),
}
XTRA_SCORES = {  # the means of XTRA's Table 3
    "Alien": 954.75,
    "Amidar": 90.16,
    "Assault": 1294.55,
    "BankHeist": 304.88,
    "Carnival": 3860.94,
    "Centipede": 5681.39,
    "DemonAttack": 14140.88,
    "MsPacman": 1459.69,
    "Phoenix": 14579.75,
    "WizardOfWor": 985.0,
}


def find_game(text: str) -> str:
    """`MsPacman` for any way of writing it: `ms_pacman`, `ALE/MsPacman-v5`, `MsPacmanNoFrameskip-v4`..."""
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$", "", text.strip().lower())
    key, names = re.sub(r"[\W_]", "", bare), {name.lower(): name for name in ROMS}
    if key not in names:
        nearest = difflib.get_close_matches(key, names, n=1, cutoff=0)[0]
        raise UserError(f"unknown game {text!r}: the nearest is {names[nearest]}")
    name = names[key]
    rom = roms.get_rom_path(ROMS[name])
    if rom is None or ALEInterface.isSupportedROM(rom) is None:  # loading it would end the process
        raise UserError(f"the emulator cannot play {name} with one player")
    return name


class Step(NamedTuple):
    """One step of E environments. Where a game ended or was cut, `frame` is the next game's first."""

    frame: Tensor  # [E, C, H, W] uint8
    reward: Tensor  # [E] not clipped
    terminal: Tensor  # [E] the game is over, or a life is lost
    cut: Tensor  # [E] the game reached the frame cap
    scores: dict[int, float]  # environment: the score of the whole game that it has just finished

    @property
    def learned_reward(self) -> Tensor:
        """Atari's rewards are clipped, so that one setting suits all games."""
        return self.reward.sign()


def action_name(id: int) -> str:
    return Action(id).name.lower()


def screen_size(game: str) -> tuple[int, int]:
    """The height and width of the game's own picture."""
    console = ALEInterface()
    console.loadROM(Path(str(roms.get_rom_path(ROMS[game]))))
    return console.getScreenDims()


def channels_first(frames: np.ndarray) -> Tensor:
    """The emulator's [E, 1, H, W, 3] or, in grey, [E, 1, H, W] as [E, C, H, W]."""
    pixels = frames.reshape(len(frames), *frames.shape[2:4], -1).copy()
    return torch.from_numpy(np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)))  # NumPy wakes no threads for this


class Games:
    """Copies of one game that step together, each beginning again as soon as it ends.

    An agent's actions are the game's minimal set. To be shared between games they are ALE's 18, of which only
    that set is `legal`. Given a `screen` size, frames are of that size and in colour.
    """

    def __init__(self, cfg: Config, seeds: list[int], max_frames: int, screen: tuple[int, int] | None = None) -> None:
        height, width = screen or (cfg.frame_size, cfg.frame_size)
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.emulator = AtariVectorEnv(
            ROMS[cfg.game],
            num_envs=len(seeds),
            max_num_frames_per_episode=max_frames,
            autoreset_mode="SameStep",  # the default spends a dummy step after each game
            img_height=height,
            img_width=width,
            grayscale=cfg.grey and not screen,
            frameskip=FRAME_SKIP,
            noop_max=30,
            repeat_action_probability=0.0,
            stack_num=1,  # its own stacks begin with black frames
            use_fire_reset=False,
            reward_clipping=False,
            episodic_life=False,  # would restart the whole game at each lost life
        )
        self.minimal = [action.value for action in self.emulator.ale.get_action_set()]
        self.ids = list(range(ALL_ACTIONS)) if cfg.shares_actions else self.minimal  # ALE's, of the agent's actions
        self.legal = torch.tensor([id in self.minimal for id in self.ids], device=cfg.device)
        self.buttons = {self.ids.index(id): button for button, id in enumerate(self.minimal)}
        frame, info = self.emulator.reset(seed=np.array(seeds))
        self.first_frame = channels_first(frame)
        self.lives, self.score = info["lives"], np.zeros(len(seeds))
        self.checksum = zlib.crc32(frame.tobytes())  # of all seen so far: tells whether a replayed run is the same

    def step(self, action: Tensor) -> Step:
        chosen = action.tolist()
        if not self.buttons.keys() >= set(chosen):  # the emulator would hang
            raise ValueError(f"actions must be among {list(self.buttons)}, not {chosen}")
        frame, reward, over, cut, info = self.emulator.step(np.array([self.buttons[each] for each in chosen]))
        finished = over | cut
        life_lost = (info["lives"] > 0) & (info["lives"] < self.lives) & ~finished
        self.lives = info["lives"]
        self.score += reward
        scores = {int(env): float(self.score[env]) for env in np.flatnonzero(finished)}
        self.score[finished] = 0
        self.checksum = zlib.crc32(frame.tobytes() + reward.tobytes(), self.checksum)
        return Step(
            frame=channels_first(frame),
            reward=torch.tensor(reward, dtype=torch.float32),
            terminal=torch.tensor(over | life_lost),
            cut=torch.tensor(cut & ~over),
            scores=scores,
        )


def start(cfg: Config, n: int, cap: int, purpose: str, *count: int, screen: tuple[int, int] | None = None) -> Games:
    """`n` copies of the run's game, cut at `cap` frames, each with a seed of its own for this `purpose`."""
    return Games(cfg, [cfg.seed_for(purpose, *count, i) for i in range(n)], cap, screen)
