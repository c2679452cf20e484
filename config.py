"""Every setting, the presets, and the schedules that follow from them. Each setting is also a flag."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


class UserError(Exception):
    """Something the user can put right. It is shown as one line, without a traceback."""


def setting(default: Any, help: str, allowed: tuple[Any, ...] = (), free: bool = False) -> Any:
    """`allowed` is a number's least and greatest value, or a word's choices.

    A `free` setting says where and how fast a run goes, not what it is, and may change when it is resumed.
    """
    return dataclasses.field(default=default, metadata={"help": help, "allowed": allowed, "free": free})


# Presets list only their differences from the defaults, which are the TCSR paper's Table 2.
RELEASED = dict(gradient_scale=0.5, projector_width=1024, predictor_width=512)
CHEAP = dict(
    grey=True,
    encoder="strided",
    one_hot_actions=True,
    optimiser="adamw",
    weight_decay=0.01,
    discount=0.97,
    decoder_batch=16,
)
SMALL = CHEAP | dict(
    updates=21_000,
    envs=16,
    frame_size=64,
    planes=32,
    lstm_size=64,
    support=30,
    resolution=10,
    projector_width=128,
    simulations=16,
    acting_every=50,
    target_every=700,
    target_lag=False,
    unroll=3,
    horizon=3,
    batch_size=64,
    shift=2,
    value_weight=2.0,
    learning_rate=0.002,
    eval_max_frames=12_000,
    checkpoint_every=1000,
    dataset_steps=96_000,
    dataset_games=16,
)
SMOKE = CHEAP | dict(
    steps=200,
    updates=40,
    envs=4,
    max_frames=240,
    frame_size=32,
    planes=8,
    lstm_size=16,
    support=10,
    projector_width=32,
    predictor_width=16,
    simulations=4,
    acting_every=5,
    target_every=10,
    batch_size=16,
    shift=2,
    value_weight=1.0,
    learning_rate=0.001,
    eval_episodes=2,
    eval_max_frames=400,
    log_every=5,
    checkpoint_every=10,
    snapshots=2,
    dataset_steps=240,
    dataset_games=3,
    window_steps=120,
)
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "efficientzero": RELEASED,
    "large": RELEASED | dict(reanalysed_share=1.0, max_frames=108_000, blocks=4, envs=8),
    "small": SMALL,
    "smoke": SMOKE,
}
Names = tuple[str, ...]


# fmt: off
@dataclasses.dataclass(frozen=True)
class Config:
    # The run
    game: str = setting("Breakout", "the Atari game")
    tcsr: bool = setting(False, "add the loss on the change between latents")
    seed: int = setting(0, "decides every random draw", (0, 2**32 - 1))
    preset: str = setting("paper", "where the other settings start from", tuple(PRESETS))
    steps: int = setting(100_000, "agent steps, over all environments", (2, 10_000_000))
    updates: int = setting(120_000, "gradient updates", (1, 10_000_000))
    decoder: bool = setting(False, "also train a decoder, for eval.py --dream; the agent is unchanged")

    # XTRA
    xtra: bool = setting(False, "pretrain on other games, then fine-tune")
    sources: Names = setting((), "the games to pretrain on, if not the XTRA paper's")
    pretrained: str = setting("", "the student to fine-tune, in place of making one")
    offline: Names = setting((), "learn from these datasets, and play nothing")
    teachers: Names = setting((), "learn --offline from these runs' labels, one run for each dataset")
    as_source: bool = setting(False, "name this a source run, which keeps it out of reports")
    all_actions: bool = setting(False, "give the networks all 18 actions, as XTRA always does")
    load: str = setting("all", "how much of the student to load", ("representation", "dynamics", "all"))
    mix_sources: bool = setting(True, "keep learning the source games while fine-tuning")
    task_weights: bool = setting(True, "weight each source by how its gradient agrees with the target's")
    snapshots: int = setting(12, "networks kept along a run, to collect a dataset with", (0, 100))
    dataset_steps: int = setting(1_000_000, "steps in a collected dataset", (1, 10_000_000))
    dataset_games: int = setting(64, "games that each snapshot plays side by side, a shard each", (1, 256))
    window_steps: int = setting(20_000, "steps of each dataset on the device at a time", (1, 10_000_000))
    dataset_passes: int = setting(3, "times that each shard enters that window", (1, 1000))

    # Where and how fast it goes
    out: str = setting("", "the run's folder, if not runs/<game>-<method>-<preset>-s<seed>", free=True)
    device: str = setting("cpu", "where to compute", ("cpu", "cuda"), free=True)
    time_limit: float = setting(0.0, "save and stop after this many seconds; 0: never", (0, 10**8), free=True)
    compile: bool = setting(True, "fold BN, fuse the optimiser; on a GPU compile and capture too", free=True)
    precision: str = setting("auto", "auto: bf16 where it is fast", ("auto", "bf16", "fp32"), free=True)
    search: str = setting("auto", "auto: the Triton kernel on a GPU", ("auto", "plain", "triton"), free=True)
    sweep_batch: int = setting(0, "positions reanalysed at once; 0: to suit the device", (0, 65_536), free=True)
    checkpoint_every: int = setting(5000, "updates between checkpoints", (1, 10_000_000), free=True)
    tensorboard: bool = setting(False, "mirror the log for TensorBoard", free=True)
    log_every: int = setting(100, "updates between log lines", (1, 100_000))

    # The environment
    envs: int = setting(4, "games played side by side", (1, 256))
    max_frames: int = setting(12_000, "frames at which a training game is cut", (4, 1_000_000))
    frame_size: int = setting(96, "height and width of a frame, a multiple of 16", (16, 256))
    grey: bool = setting(False, "grey frames in place of RGB")
    stack: int = setting(4, "frames in an observation", (1, 16))

    # The networks
    encoder: str = setting("residual", "the paper's, or a cheap one", ("residual", "strided"))
    planes: int = setting(64, "channels of a latent", (2, 512))
    blocks: int = setting(1, "residual blocks per stage of the encoder", (1, 16))
    one_hot_actions: bool = setting(False, "one plane per action, in place of one holding action / A")
    lstm_size: int = setting(512, "width of the value prefix's LSTM", (1, 4096))
    horizon: int = setting(5, "steps after which the value prefix starts again", (1, 32))
    support: int = setting(300, "bins on each side of 0 that values are learned in", (1, 1000))
    resolution: int = setting(1, "bins per unit of squashed value", (1, 100))
    projector_width: int = setting(256, "width of the SimSiam projectors", (1, 4096))
    predictor_width: int = setting(64, "bottleneck of the SimSiam predictors", (1, 4096))

    # The search
    simulations: int = setting(50, "simulations per search", (1, 500))
    discount: float = setting(0.997**4, "discount per agent step", (0, 1))
    noise_concentration: float = setting(0.3, "of the Dirichlet noise at the root", (0.01, 100))
    noise_share: float = setting(0.25, "share of that noise in the root's prior", (0, 1))

    # Replay and targets
    random_share: float = setting(0.02, "share of the steps played at random before learning", (0, 1))
    collect_share: float = setting(5 / 6, "share of the updates during which steps are collected", (0.01, 1))
    acting_every: int = setting(100, "updates between refreshes of the acting network", (1, 10_000_000))
    target_every: int = setting(200, "updates between target refreshes and their sweeps", (1, 10_000_000))
    target_lag: bool = setting(True, "give the target network the weights of the refresh before")
    value_target: str = setting("network", "the value that returns bootstrap from", ("network", "search"))
    reanalysed_share: float = setting(0.99, "share of policy targets taken from the last sweep", (0, 1))
    unroll: int = setting(5, "steps the model is unrolled in learning", (1, 32))
    td_steps: int = setting(5, "rewards in the return of fresh data", (1, 32))
    priority_exponent: float = setting(0.6, "0 samples uniformly", (0, 1))
    priority_correction: float = setting(1.0, "the last β of the importance weights; the first is 0.4 of it", (0, 1))

    # Learning
    batch_size: int = setting(256, "positions per update", (2, 4096))
    shift: int = setting(4, "greatest shift of the augmentation, in pixels", (0, 32))
    value_weight: float = setting(0.25, "weight of the value loss", (0, 100))
    consistency_weight: float = setting(2.0, "weight of the consistency loss", (0, 100))
    tcsr_weight: float = setting(0.2, "weight of the TCSR loss", (0, 100))
    gradient_scale: float = setting(1.0, "scales the gradient entering each unrolled latent", (0, 1))
    optimiser: str = setting("sgd", "SGD has momentum 0.9", ("sgd", "adamw"))
    learning_rate: float = setting(0.2, "at its peak; a tenth of it once collection ends", (0, 10))
    weight_decay: float = setting(0.0001, "on all weights", (0, 1))
    max_gradient_norm: float = setting(5.0, "where gradients are clipped", (0.001, 10**6))
    decoder_batch: int = setting(64, "positions of each batch that the decoder learns from", (2, 4096))

    # Evaluation
    eval_episodes: int = setting(32, "whole games in an evaluation", (1, 256))
    eval_max_frames: int = setting(108_000, "frames at which a game of the final evaluation is cut", (4, 1_000_000))
    eval_every: int = setting(0, "updates between evaluations during training; 0: none", (0, 10_000_000))
    # fmt: on

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check(field, getattr(self, field.name))
        if self.frame_size % 16:
            raise UserError(f"--frame-size must be a multiple of 16, not {self.frame_size}")
        if self.random_steps > self.capacity and not self.offline:
            raise UserError(
                f"--steps {self.steps} is too few: learning needs a batch of {self.batch_size}, which takes "
                f"{self.whole_rows(self.batch_size)} steps in {self.envs} environments"
            )
        for name, needed in NEEDS.items():
            if getattr(self, name) != FIELDS[name].default and not getattr(self, needed):
                raise UserError(f"{flag(name)} is only for use with {flag(needed)}")
        if self.xtra + self.as_source + bool(self.offline) > 1:
            raise UserError("--xtra, --as-source and --offline are different stages: choose one")

    @property
    def method(self) -> str:
        if self.offline:
            return "student" if self.teachers else "teacher" if len(self.offline) == 1 else "multigame"
        if self.xtra:
            return "xtra+tcsr" if self.tcsr else "xtra"
        return "source" if self.as_source else "tcsr" if self.tcsr else "efficientzero"

    @property
    def games(self) -> list[str]:
        """A run on several datasets has a `game` such as `Phoenix+Pooyan`."""
        return self.game.split("+")

    @property
    def shares_actions(self) -> bool:
        return self.all_actions or self.xtra or self.as_source or bool(self.offline)

    @property
    def size(self) -> str:
        return ("" if self.offline else f"{self.capacity:,} steps and ") + f"{self.updates:,} updates"

    @property
    def channels(self) -> int:
        return 1 if self.grey else 3

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return self.channels, self.frame_size, self.frame_size

    @property
    def latent_cells(self) -> int:
        return (self.frame_size // 16) ** 2

    @property
    def bins(self) -> int:
        return 2 * self.support + 1

    @property
    def sweep_size(self) -> int:
        """Enough to fill a GPU, or about what a CPU's caches hold."""
        suited = 2048 if self.device == "cuda" else min(768, max(32, 2**19 // (self.planes * self.latent_cells)))
        return min(self.sweep_batch or suited, self.window_steps if self.offline else self.capacity)

    # Schedules. `update` counts the updates already made. The comments give the values for `paper`.

    @property
    def capacity(self) -> int:
        """The steps a run takes: the environments step together, and never exceed the budget."""
        return self.steps // self.envs * self.envs

    @property
    def random_steps(self) -> int:  # 2,000
        return self.whole_rows(max(round(self.random_share * self.capacity), self.batch_size))

    @property
    def unsearched_steps(self) -> int:
        """A pretrained agent has something better than random play to begin with."""
        return 0 if self.xtra or self.offline else self.random_steps

    @property
    def collect_updates(self) -> int:  # 100,000
        return max(1, round(self.collect_share * self.updates))

    @property
    def off_policy_steps(self) -> int:  # 30,000: a return loses one reward each time it ages by this much
        return max(1, round(0.3 * self.steps))

    @property
    def snapshot_updates(self) -> list[int]:  # 10,000, 20,000 ... 120,000
        count = 0 if self.offline else min(self.snapshots, self.updates)
        return [self.updates * (i + 1) // count for i in range(count)]

    @property
    def shards(self) -> int:  # 768
        return len(self.snapshot_updates) * self.dataset_games

    @property
    def shard_steps(self) -> int:  # 1,302
        if not 0 < self.shards <= self.dataset_steps:
            raise UserError(f"cannot share {self.dataset_steps:,} steps among {self.shards} shards: see --snapshots")
        return self.dataset_steps // self.shards

    def whole_rows(self, steps: int) -> int:
        return math.ceil(steps / self.envs) * self.envs

    def steps_due(self, update: int) -> int:
        """The steps to be in replay before the next update: the last step arrives with update 100,000."""
        paced = (self.capacity - self.random_steps) * min(update + 1, self.collect_updates) // self.collect_updates
        return 0 if self.offline else self.random_steps + paced // self.envs * self.envs

    def learning_rate_at(self, update: int) -> float:  # up to 0.2 over 1,000 updates; 0.02 after 100,000
        if update >= self.collect_updates:
            return self.learning_rate / 10
        return self.learning_rate * min(1, (update + 1) / (0.01 * self.collect_updates))

    def temperature_at(self, update: int) -> float:
        progress = update / self.collect_updates
        return 1.0 if progress < 0.5 else 0.5 if progress < 0.75 else 0.25

    def beta_at(self, update: int) -> float:
        return self.priority_correction * (0.4 + 0.6 * update / max(1, self.updates - 1))

    def measurement_at(self, update: int) -> tuple[int, int]:
        """(n, N) in the nth of the N = 500 updates that measure task weights, every 5,000 from 10,000. Else n = 0."""
        cycle = max(1, round(0.05 * self.collect_updates))
        n, N = update % cycle + 1, math.ceil(cycle / 10)
        return n if update >= 2 * cycle and n <= N else 0, N

    def seed_for(self, purpose: str, *count: int) -> int:
        """A seed of its own for each piece of a run, such as update 7 or evaluation game 3.

        No piece can disturb another's draws, and the counters are all the random state there is to save.
        """
        sequence = np.random.SeedSequence(self.seed, spawn_key=(zlib.crc32(purpose.encode()), *count))
        return int(sequence.generate_state(1)[0]) >> 1  # the emulator takes 31 bits


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
NEEDS = dict.fromkeys(("sources", "pretrained", "load", "mix_sources", "task_weights"), "xtra")
NEEDS |= {"teachers": "offline"}
FRAME_SETTINGS = "frame_size", "grey"


def differences(there: Any, here: Config, names: Iterable[str]) -> str:
    """How two sets of settings differ in `names`, in words."""
    pairs = [(flag(name), getattr(there, name), getattr(here, name)) for name in names]
    return "; ".join(f"{name} is {in_words(a)} there, not {in_words(b)}" for name, a, b in pairs if a != b)


def in_words(value: Any) -> str:
    return (" ".join(value) if isinstance(value, tuple) else str(value)) or "unset"


def with_paths(cfg: Config, change: Callable[[str], str]) -> Config:
    """The settings with `change` made to every path that the run reads from."""
    offline, teachers = tuple(map(change, cfg.offline)), tuple(map(change, cfg.teachers))
    pretrained = cfg.pretrained and change(cfg.pretrained)
    return dataclasses.replace(cfg, offline=offline, teachers=teachers, pretrained=pretrained)


def preset(name: str, **changes: Any) -> Config:
    return Config(preset=name, **PRESETS[name] | changes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe_limits(field: dataclasses.Field[Any]) -> str:
    allowed = field.metadata["allowed"]
    return "one of " + ", ".join(allowed) if field.type is str else "from {:,} to {:,}".format(*allowed)


def check(field: dataclasses.Field[Any], value: Any, name: str = "") -> None:
    name, allowed = name or flag(field.name), field.metadata["allowed"]
    if type(value) is not type(field.default) and (type(value), field.type) != (int, float):
        raise UserError(f"{name} must be of type {type(field.default).__name__}, not {value!r}")
    if allowed and not (value in allowed if field.type is str else allowed[0] <= value <= allowed[1]):
        raise UserError(f"{name} must be {describe_limits(field)}, not {value!r}")
