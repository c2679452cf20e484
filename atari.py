"""The games: their names, their published scores, and the emulator as Atari 100k runs it."""

import csv
import difflib
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ale_py import Action, ALEInterface, AtariVectorEnv, LoggerMode, roms
from ale_py.registration import rom_id_to_name
from torch import Tensor

from config import Config, UserError

ALEInterface.setLoggerMode(LoggerMode.Error)  # or each console prints a banner
FRAME_SKIP = 4
ALL_ACTIONS = len(Action.__members__)
ROMS = {rom_id_to_name(rom): rom for rom in roms.get_all_rom_ids()}  # MsPacman: ms_pacman
NAMES = {name.lower(): name for name in ROMS}
STICKY_ID = re.compile(r"[\w/]+-v[05]\b", re.IGNORECASE)  # Gymnasium gives these sticky actions


class Reference(NamedTuple):
    random: float
    human: float
    efficientzero: float | None = None  # the released program, as the TCSR paper ran it again
    tcsr: float | None = None

    def normalise(self, score: float) -> float:
        return (score - self.random) / (self.human - self.random)


# Each game's scores by those who published one: the TCSR paper's Table 1, and the means of XTRA's Table 3.
with open(Path(__file__).parent / "published" / "scores.csv") as file:
    PUBLISHED = {row.pop("game"): {name: float(x) for name, x in row.items() if x} for row in csv.DictReader(file)}
COLUMNS = "random", "human", "EfficientZero, rerun", "TCSR"  # of a Reference
REFERENCES = {game: Reference(*(r[c] for c in COLUMNS if c in r)) for game, r in PUBLISHED.items() if "human" in r}
XTRA_SCORES = {game: row["XTRA"] for game, row in PUBLISHED.items() if "XTRA" in row}

# XTRA's Table 5. A shooter or a maze game pretrains on the other four, and any other game on the diverse ones.
SHOOTERS = "Assault", "Carnival", "Centipede", "DemonAttack", "Phoenix"
MAZES = "Alien", "Amidar", "BankHeist", "MsPacman", "WizardOfWor"
DIVERSE = "Carnival", "Centipede", "Phoenix", "Pooyan", "Riverraid", "VideoPinball", "WizardOfWor", "YarsRevenge"


def usual_sources(game: str) -> tuple[str, ...]:
    group = SHOOTERS if game in SHOOTERS else MAZES if game in MAZES else DIVERSE
    return tuple(other for other in group if other != game)


def spelling(text: str) -> str:
    """`mspacman` for any way of writing it: `ms_pacman`, `ALE/MsPacman-v5`, `MsPacmanNoFrameskip-v4`..."""
    return re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[\W_]", "", text.strip().lower())


def find_game(text: str) -> str:
    """The game's own name, such as `MsPacman`."""
    if not (name := NAMES.get(spelling(text))):
        nearest = difflib.get_close_matches(spelling(text), NAMES, n=1, cutoff=0)[0]
        hint = f". For a Gymnasium environment, use --env {text.strip()}" * bool(re.search(r"-v\d+\s*$|:", text))
        raise UserError(f"unknown game {text!r}: the nearest is {NAMES[nearest]}{hint}")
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
    """Copies of one game that step together, each beginning again as it ends. A `screen` size gives colour frames."""

    def __init__(self, cfg: Config, seeds: list[int], max_frames: int, screen: tuple[int, int] | None = None) -> None:
        height, width = screen or (cfg.frame_size, cfg.frame_size)
        rules: dict[str, Any] = dict(frameskip=FRAME_SKIP, noop_max=30, use_fire_reset=False, reward_clipping=False)
        rules |= dict(max_num_frames_per_episode=max_frames, repeat_action_probability=cfg.sticky_actions)
        rules |= dict(img_height=height, img_width=width, grayscale=cfg.grey and not screen)
        rules |= dict(stack_num=1)  # its own stacks begin with black frames
        rules |= dict(episodic_life=False)  # would restart the whole game at each lost life
        rules |= dict(autoreset_mode="SameStep")  # the default spends a dummy step after each game
        self.emulator = AtariVectorEnv(ROMS[cfg.game], num_envs=len(seeds), **rules)
        self.minimal = [action.value for action in self.emulator.ale.get_action_set()]
        self.ids = list(range(ALL_ACTIONS)) if cfg.shares_actions else self.minimal  # ALE's, of the agent's actions
        self.legal = torch.tensor([id in self.minimal for id in self.ids], device=cfg.device)  # the game's own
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
        ends = torch.tensor(over | life_lost), torch.tensor(cut & ~over)
        return Step(channels_first(frame), torch.tensor(reward, dtype=torch.float32), *ends, scores)
