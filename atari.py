"""The games: their names, their published scores, and the emulator as Atari 100k runs it."""

import difflib
import re
import zlib
from typing import Any, NamedTuple, cast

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


PUBLISHED = "random", "human", "SimPLe", "CURL", "DrQ", "SPR", "EfficientZero", "EfficientZero, rerun", "TCSR"
TABLE_1 = {  # of the TCSR paper, with those columns
    "Alien": (227.8, 7127.7, 616.9, 558.2, 771.2, 801.5, 808.5, 563.3, 340.4),
    "Amidar": (5.8, 1719.5, 88, 142.1, 102.8, 176.3, 148.6, 139.4, 145.6),
    "Assault": (222.4, 742, 527.2, 600.6, 452.4, 571, 1263.1, 1311, 1946.7),
    "Asterix": (210, 8503.3, 1128.3, 734.5, 603.5, 977.8, 25557.8, 9305.2, 12389.3),
    "BankHeist": (14.2, 753.1, 34.2, 131.6, 168.9, 380.9, 351, 242.9, 264.7),
    "BattleZone": (2360, 37187.5, 5184.4, 14870, 12954, 16651, 13871.2, 8432.3, 13895.8),
    "Boxing": (0.1, 12.1, 9.1, 1.2, 6, 35.8, 52.7, 21.4, 21.8),
    "Breakout": (1.7, 30.5, 16.4, 4.9, 16.1, 17.1, 414.1, 274.2, 300.8),
    "ChopperCommand": (811, 7387.8, 1246.9, 1058.5, 780.3, 974.8, 1117.3, 2312.5, 1707.3),
    "CrazyClimber": (10780.5, 35829.4, 62583.6, 12146.5, 20516.5, 42923.6, 83940.2, 72941.7, 91619.3),
    "DemonAttack": (152.1, 1971, 208.1, 817.6, 1113.4, 545.2, 13003.9, 5591.4, 6043.5),
    "Freeway": (0, 29.6, 20.3, 26.7, 9.8, 24.4, 21.8, 3.6, 3.6),
    "Frostbite": (65.2, 4334.7, 254.7, 1181.3, 331.1, 1821.5, 296.3, 258, 253.4),
    "Gopher": (257.6, 2412.5, 771, 669.3, 636.3, 715.2, 3260.3, 1568.2, 1712.1),
    "Hero": (1027, 30826.4, 2656.6, 6279.3, 3736.3, 7019.2, 9315.9, 8689.8, 10817),
    "Jamesbond": (29, 302.8, 125.3, 471, 236, 365.4, 517, 255.2, 441.7),
    "Kangaroo": (52, 3035, 323.1, 872.5, 940.6, 3276.4, 724.1, 1415.6, 1541.1),
    "Krull": (1598, 2665.5, 4539.9, 4229.6, 4018.1, 3688.9, 5663.3, 6505.9, 6684.6),
    "KungFuMaster": (258.5, 22736.3, 17257.2, 14307.8, 9111, 13192.7, 30944.8, 20949, 22663.9),
    "MsPacman": (307.3, 6951.6, 1480, 1465.5, 960.5, 1313.2, 1281.2, 1151.6, 1033.6),
    "Pong": (-20.7, 14.6, 12.8, -16.5, -8.5, -5.9, 20.1, 12.7, 17.7),
    "PrivateEye": (24.9, 69571.3, 58.3, 218.4, -13.6, 124, 96.7, 100, 17.6),
    "Qbert": (163.9, 13455, 1288.8, 1042.4, 854.4, 669.1, 13781.9, 6006.4, 7192.1),
    "RoadRunner": (11.5, 7845, 5640.6, 5661, 8895.1, 14220.5, 17751.3, 14213.5, 15862.5),
    "Seaquest": (68.4, 42054.7, 683.3, 384.5, 301.2, 583.1, 1100.2, 1017.4, 690.4),
    "UpNDown": (533.4, 11693.2, 3350.3, 2955.2, 3180.8, 28138.5, 17264.2, 5010.5, 8081.5),
}
REFERENCES = {game: Reference(*map(float, (*row[:2], *row[-2:]))) for game, row in TABLE_1.items()}
REFERENCES |= {"Centipede": Reference(2090.9, 12017.0), "Phoenix": Reference(761.4, 7242.6)}  # from Table 3
REFERENCES |= {"WizardOfWor": Reference(563.5, 4756.5)}

# The means of XTRA's Table 3, for its shooters and for its maze games.
XTRA_SCORES = dict(Assault=1294.55, Carnival=3860.94, Centipede=5681.39, DemonAttack=14140.88, Phoenix=14579.75)
XTRA_SCORES |= dict(Alien=954.75, Amidar=90.16, BankHeist=304.88, MsPacman=1459.69, WizardOfWor=985.0)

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


def action_name(id: int, env: str = "") -> str:
    return f"action {id}" if env else Action(id).name.lower()  # those of a Gymnasium `env` have no names


def screen_size(game: str) -> tuple[int, int]:
    console = ALEInterface()
    console.loadROM(cast(Any, roms.get_rom_path(ROMS[game])))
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
