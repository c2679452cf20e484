"""Every setting, the presets, and the schedules that follow from them. Each setting is also a flag."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

VERSION = "0.2.0"
MOST = 10_000_000  # steps or updates


class UserError(Exception):
    """Something the user can put right. It is shown as one line, without a traceback."""


def setting(
    default: Any,
    help: str,
    allowed: tuple[Any, ...] = (),  # a number's least and greatest value, or a word's choices
    free: bool = False,  # it says where and how fast a run goes, not what it is, and may change on resuming
    *,
    group: str = "other settings",  # its heading in --help
    affects: str = "source",  # the "frames", the "network", or else the first stage of XTRA that it changes
    inert: bool = False,  # it leaves what a run learns as it is, so reports pool runs that differ in it
    needs: str = "",  # it has no effect unless one of these settings is on
    unless: str = "",  # or if one of these is
    before: Any = None,  # its value in runs from before it existed, if that is not the default
) -> Any:
    """Declare a setting. XTRA's stages are "source", "dataset", "teacher" and "fine-tuning"."""
    about = dict(help=help, allowed=allowed, free=free, group=group, affects=affects, inert=inert or free)
    about |= dict(needs=needs.split(), unless=unless.split(), before=default if before is None else before)
    return dataclasses.field(default=default, metadata=about)


# The kinds of setting: each is a heading in --help, and says what its settings usually affect.
everyday = partial(setting, group="everyday")
computing = partial(setting, group="where and how fast", free=True)
playing = partial(setting, group="the environment")
network = partial(setting, group="the networks", affects="network")
searching = partial(setting, group="the search")
replaying = partial(setting, group="replay and targets")
learning = partial(setting, group="learning")
added_loss = partial(setting, group="added losses", affects="fine-tuning")
watching = partial(setting, group="evaluation and the log", inert=True)
transfer = partial(setting, group="XTRA", affects="fine-tuning")
collecting = partial(transfer, affects="dataset", needs="snapshots", unless="offline")
windowing = partial(transfer, affects="teacher", needs="xtra offline")

# Presets list only their differences from the defaults, which are the TCSR paper's Table 2.
RELEASED = dict(gradient_scale=0.5, projector_width=1024, predictor_width=512)
LARGE = RELEASED | dict(reanalysed_share=1.0, max_frames=108_000, blocks=4, envs=8)
CHEAP = dict(grey=True, encoder="strided", one_hot_actions=True, batch_norm="pooled")
CHEAP |= dict(optimiser="adamw", weight_decay=0.01, discount=0.97, decoder_batch=16)

SMALL = CHEAP | dict(updates=21_000, envs=16, eval_max_frames=12_000, checkpoint_every=1000)
SMALL |= dict(frame_size=64, planes=32, lstm_size=64, support=30, resolution=10, projector_width=128)  # networks
SMALL |= dict(simulations=16, acting_every=50, target_every=700, target_lag=False, unroll=3, horizon=3)  # targets
SMALL |= dict(batch_size=64, shift=2, value_weight=2.0, learning_rate=0.002)  # learning
SMALL |= dict(dataset_steps=96_000, dataset_games=16, imitation=0.9)  # XTRA

QUICK = SMALL | dict(updates=17_500, envs=20, eval_max_frames=108_000, collect_share=0.92, anneal=True)
QUICK |= dict(head_block=False, lstm_size=32, support=50, gumbel=True, simulations=8, target_every=700, td_steps=8)
QUICK |= dict(learning_rate=0.003, weight_decay=0.1, dataset_games=4, window_steps=96_000, whole_batches=True)

SMOKE = CHEAP | dict(steps=200, updates=40, envs=4, max_frames=240, eval_episodes=2, eval_max_frames=400)
SMOKE |= dict(frame_size=32, planes=8, lstm_size=16, support=10, projector_width=32, predictor_width=16)  # networks
SMOKE |= dict(simulations=4, acting_every=5, target_every=10)  # targets
SMOKE |= dict(batch_size=16, shift=2, value_weight=1.0, learning_rate=0.001, log_every=5, checkpoint_every=10)
SMOKE |= dict(snapshots=2, dataset_steps=240, dataset_games=3, window_steps=120)  # XTRA

GYM = SMALL | dict(steps=32_000, updates=3300, envs=8, max_frames=1000, eval_max_frames=1000, grey=False, stack=1)
GYM |= dict(frame_size=32, planes=16, lstm_size=32, support=70, resolution=1, projector_width=64, predictor_width=32)
GYM |= dict(simulations=8, acting_every=20, target_every=100, discount=0.99, td_steps=8)
GYM |= dict(random_share=0.1, random_hold=6, shift=0, batch_norm_share=0.2)

PRESETS: dict[str, dict[str, Any]] = dict(paper={}, efficientzero=RELEASED, large=LARGE)
PRESETS |= dict(small=SMALL, smoke=SMOKE, gym=GYM, quick=QUICK)
Names = tuple[str, ...]


# fmt: off
@dataclasses.dataclass(frozen=True)
class Config:
    game: str = everyday("Breakout", "the Atari game")
    tcsr: bool = everyday(False, "add the loss on the change between latents", affects="fine-tuning")
    seed: int = everyday(0, "decides every random draw", (0, 2**32 - 1), affects="fine-tuning")
    preset: str = everyday("paper", "where the other settings start from", tuple(PRESETS))
    steps: int = everyday(100_000, "agent steps, over all environments", (2, MOST), unless="offline")
    updates: int = everyday(120_000, "gradient updates", (1, MOST))
    decoder: bool = added_loss(False, "also train a decoder, for eval.py --dream; the agent is unchanged", inert=True)

    xtra: bool = everyday(False, "pretrain on other games, then fine-tune", affects="fine-tuning")
    sources: Names = transfer((), "the games to pretrain on, if not the XTRA paper's")
    pretrained: str = transfer("", "the student to fine-tune, in place of making one")
    offline: Names = transfer((), "learn from these datasets, and play nothing", affects="teacher")
    teachers: Names = transfer((), "learn --offline from these runs' labels, one for each dataset", affects="teacher")
    as_source: bool = transfer(False, "name this a source run, which keeps it out of reports", affects="source")
    all_actions: bool = playing(False, "give the networks all 18 actions, as XTRA always does",
                                affects="fine-tuning", unless="xtra as_source offline")
    load: str = transfer("all", "how much of the student to load", ("representation", "dynamics", "all"))
    mix_sources: bool = transfer(True, "keep learning the source games while fine-tuning")
    task_weights: bool = transfer(True, "weight a source by how its gradient agrees with ours", needs="mix_sources")
    snapshots: int = transfer(12, "networks kept to collect data with", (0, 100), affects="source", unless="offline")
    dataset_steps: int = collecting(1_000_000, "steps in a collected dataset", (1, MOST))
    dataset_games: int = collecting(64, "games that each snapshot plays side by side, a shard each", (1, 256))
    window_steps: int = windowing(20_000, "steps of each dataset on the device at a time", (1, MOST))
    dataset_passes: int = windowing(3, "times that each shard enters that window", (1, 1000))

    out: str = everyday("", "the run's folder, if not runs/<game>-<method>-<preset>-s<seed>", free=True)
    device: str = computing("cpu", "where to compute", ("cpu", "cuda"), affects="speed")
    time_limit: float = computing(0.0, "save and stop after this many seconds; 0: never", (0, 10**8))
    compile: bool = computing(True, "fold BN, fuse the optimiser; on a GPU compile and capture too", affects="speed")
    precision: str = computing("auto", "auto: bf16 where it is fast", ("auto", "bf16", "fp32"), affects="speed")
    search: str = computing("auto", "auto: the Triton kernel on a GPU", ("auto", "plain", "triton"), affects="speed")
    sweep_batch: int = computing(0, "positions reanalysed at once; 0: to suit the device", (0, 65_536))
    checkpoint_every: int = computing(5000, "updates between checkpoints", (1, MOST))
    tensorboard: bool = watching(False, "mirror the log for TensorBoard", free=True)
    log_every: int = watching(100, "updates between log lines", (1, 100_000), affects="fine-tuning")

    envs: int = playing(4, "games played side by side", (1, 256), unless="offline")
    max_frames: int = playing(12_000, "frames at which a training game is cut", (4, 1_000_000), unless="offline")
    frame_size: int = playing(96, "height and width of a frame, a multiple of 16", (16, 256), affects="frames")
    grey: bool = playing(False, "grey frames in place of RGB", affects="frames")
    stack: int = playing(4, "frames in an observation", (1, 16), affects="network")

    encoder: str = network("residual", "the paper's, or a cheap one", ("residual", "strided"))
    planes: int = network(64, "channels of a latent", (2, 512))
    blocks: int = network(1, "residual blocks per stage of the encoder", (1, 16))
    one_hot_actions: bool = network(False, "one plane per action, in place of one holding action / A")
    lstm_size: int = network(512, "width of the value prefix's LSTM", (1, 4096))
    horizon: int = searching(5, "steps after which the value prefix starts again", (1, 32))
    support: int = network(300, "bins on each side of 0 that values are learned in", (1, 1000))
    resolution: int = network(1, "bins per unit of squashed value", (1, 100))
    projector_width: int = network(256, "width of the SimSiam projectors", (1, 4096))
    predictor_width: int = network(64, "bottleneck of the SimSiam predictors", (1, 4096))

    simulations: int = searching(50, "simulations per search", (1, 500))
    discount: float = searching(0.997**4, "discount per agent step", (0, 1))
    noise_concentration: float = searching(0.3, "of the root's Dirichlet noise", (0.01, 100),
                                           needs="noise_share", unless="teachers gumbel")
    noise_share: float = searching(0.25, "share of that noise in the root's prior", (0, 1), unless="teachers gumbel")

    random_share: float = replaying(0.02, "share of the steps played before learning", (0, 1), unless="offline")
    collect_share: float = replaying(5 / 6, "share of the updates during which steps are collected", (0.01, 1))
    acting_every: int = replaying(100, "updates between refreshes of the acting network", (1, MOST), unless="offline")
    target_every: int = replaying(200, "updates between target refreshes and their sweeps", (1, MOST))
    target_lag: bool = replaying(True, "give the target network the weights of the refresh before", unless="teachers")
    value_target: str = replaying("network", "what returns bootstrap from", ("network", "search"), unless="teachers")
    reanalysed_share: float = replaying(0.99, "share of policy targets from the last sweep", (0, 1), unless="teachers")
    unroll: int = replaying(5, "steps the model is unrolled in learning", (1, 32))
    td_steps: int = replaying(5, "rewards in the return of fresh data", (1, 32))
    priority_exponent: float = replaying(0.6, "0 samples uniformly", (0, 1))
    priority_correction: float = replaying(1.0, "the importance weights' last beta; the first is 0.4 of it", (0, 1),
                                           needs="priority_exponent")

    batch_size: int = learning(256, "positions per update", (2, 4096))
    shift: int = learning(4, "greatest shift of the augmentation, in pixels", (0, 32))
    value_weight: float = learning(0.25, "weight of the value loss", (0, 100))
    consistency_weight: float = learning(2.0, "weight of the consistency loss", (0, 100))
    tcsr_weight: float = added_loss(0.2, "weight of the TCSR loss", (0, 100), needs="tcsr")
    gradient_scale: float = learning(1.0, "scales the gradient entering each unrolled latent", (0, 1))
    optimiser: str = learning("sgd", "SGD has momentum 0.9", ("sgd", "adamw"))
    learning_rate: float = learning(0.2, "at its peak; a tenth of it once collection ends", (0, 10))
    weight_decay: float = learning(0.0001, "on all weights", (0, 1))
    max_gradient_norm: float = learning(5.0, "where gradients are clipped", (0.001, 10**6))
    decoder_batch: int = added_loss(64, "samples that the decoder learns from", (2, 4096), inert=True, needs="decoder")

    eval_episodes: int = watching(32, "whole games in an evaluation", (1, 256))
    eval_max_frames: int = watching(108_000, "frames at which a game of the final evaluation is cut", (4, 1_000_000))
    eval_every: int = watching(0, "updates between evaluations in training; 0: none", (0, MOST), affects="fine-tuning")

    batch_norm: str = learning("per_step", "normalise each unrolled step apart, or all as one batch",
                               ("per_step", "pooled"), before="pooled")
    sticky_actions: float = playing(0.0, "the chance that a frame repeats the action before", (0, 1))
    experiment: str = everyday("", "put the run in runs/NAME/, named for its settings", free=True, unless="out")
    start_from: str = learning("", "begin a new run from this run's weights", affects="fine-tuning")
    env: str = everyday("", "in place of --game: a Gymnasium environment, as ID or MODULE:ID")
    features: int = playing(0, "numbers in an observation that is no image; --env sets it", (0, 100_000))
    colours: int = playing(0, "channels of an image that is not Atari's; --env sets it", (0, 256))
    random_hold: int = replaying(1, "steps for which a random action is held", (1, 100), unless="offline")
    batch_norm_share: float = learning(1.0, "share of the updates after which the model's BN is frozen", (0.01, 1))
    head_block: bool = network(True, "a residual block before the value and policy heads")
    anneal: bool = learning(False, "lower the learning rate in a line over the second half, not in one drop")
    gumbel: bool = searching(False, "Gumbel search in place of pUCT: it needs far fewer simulations")
    considered: int = searching(4, "actions that it considers at the root", (1, 256), needs="gumbel")
    gumbel_scale: float = searching(0.05, "how far it lets q move the policy", (0, 10), needs="gumbel")
    imitation: float = windowing(0.0, "a teacher's lean to the data's actions that paid off", (0, 1), unless="teachers")
    whole_batches: bool = windowing(False, "a student takes a whole batch from each game", needs="xtra teachers")
    # New settings go here, last: a Config can be made by position.
    # fmt: on

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check(field, getattr(self, field.name))
        if self.frame_size % 16:
            raise UserError(f"--frame-size must be a multiple of 16, not {self.frame_size}")
        if self.random_steps > self.capacity and not self.offline:
            rows = f"which takes {self.whole_rows(self.batch_size)} steps in {self.envs} environments"
            raise UserError(f"--steps {self.steps} is too few: learning needs a batch of {self.batch_size}, {rows}")
        for name, needed in NEEDS.items():
            if getattr(self, name) != FIELDS[name].default and not getattr(self, needed):
                raise UserError(f"{flag(name)} is only for use with {flag(needed)}")
        if self.experiment.startswith("/") or ".." in self.experiment.strip().split("/"):
            raise UserError(f"--experiment names a folder inside runs/, and cannot be {self.experiment!r}: use --out")
        if self.xtra + self.as_source + bool(self.offline) > 1:
            raise UserError("--xtra, --as-source and --offline are different stages: choose one")
        if self.env and self.shares_actions:
            raise UserError("XTRA and --all-actions share Atari's actions between games, so they cannot go with --env")
        if self.features and self.decoder:
            raise UserError(f"--decoder draws images, and the observations of {self.env} are not")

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
    def inputs(self) -> list[str]:
        return [path for path in (*self.offline, *self.teachers, self.pretrained, self.start_from) if path]

    @property
    def size(self) -> str:
        return ("" if self.offline else f"{self.capacity:,} steps and ") + f"{self.updates:,} updates"

    @property
    def channels(self) -> int:
        return self.features or self.colours or (1 if self.grey else 3)

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return (self.channels, 1, 1) if self.features else (self.channels, self.frame_size, self.frame_size)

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
        return 0 if self.xtra or self.offline or self.start_from else self.random_steps

    @property
    def collect_updates(self) -> int:  # 100,000
        return max(1, round(self.collect_share * self.updates))

    @property
    def off_policy_steps(self) -> int:  # 30,000: a return loses one reward each time it ages by this much
        return max(1, round(0.3 * self.steps))

    @property
    def snapshot_updates(self) -> list[int]:  # 10,000, 20,000 ... 120,000
        count = 0 if self.offline or self.env else min(self.snapshots, self.updates)
        return [self.updates * (i + 1) // count for i in range(count)]

    @property
    def shards(self) -> int:  # 768
        return len(self.snapshot_updates) * self.dataset_games

    @property
    def shard_steps(self) -> int:  # 1,302
        if not 0 < self.shards <= self.dataset_steps:
            raise UserError(f"cannot share {self.dataset_steps:,} steps among {self.shards} shards: see --snapshots")
        return self.dataset_steps // self.shards

    def share(self, games: int) -> int:
        """The samples that an update takes from each of so many offline games."""
        return self.batch_size if self.teachers and self.whole_batches else self.batch_size // games

    def whole_rows(self, steps: int) -> int:
        return math.ceil(steps / self.envs) * self.envs

    def steps_due(self, update: int) -> int:
        """The steps to be in replay before the next update: the last step arrives with update 100,000."""
        paced = (self.capacity - self.random_steps) * min(update + 1, self.collect_updates) // self.collect_updates
        return 0 if self.offline else self.random_steps + paced // self.envs * self.envs

    def learning_rate_at(self, update: int) -> float:  # up to 0.2 over 1,000 updates; 0.02 after 100,000
        if self.anneal and update >= self.updates / 2:
            return self.learning_rate * 2 * (1 - update / self.updates)
        if update >= self.collect_updates and not self.anneal:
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
        """A seed for each piece of a run, such as update 7 or evaluation game 3: none can disturb another's draws."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(zlib.crc32(purpose.encode()), *count))
        return int(sequence.generate_state(1)[0]) >> 1  # the emulator takes 31 bits


def affecting(*what: str) -> Names:
    return tuple(field.name for field in dataclasses.fields(Config) if field.metadata["affects"] in what)


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
NEEDS = dict.fromkeys(("sources", "pretrained", "load", "mix_sources", "task_weights"), "xtra")
NEEDS |= {"teachers": "offline", "features": "env", "colours": "env"}
FIXED = [name for name, field in FIELDS.items() if not field.metadata["free"]]
FRAME_SETTINGS = affecting("frames")


def why_idle(cfg: Config, name: str) -> str:
    needs, unless = FIELDS[name].metadata["needs"], FIELDS[name].metadata["unless"]
    if needs and not any(getattr(cfg, other) for other in needs):
        return "without " + " or ".join(map(flag, needs))
    return next((f"with {flag(other)}" for other in unless if getattr(cfg, other)), "")


def preset_values(name: str) -> dict[str, Any]:
    return {setting: field.default for setting, field in FIELDS.items()} | PRESETS.get(name, {}) | {"preset": name}


def unusual(cfg: Config) -> dict[str, Any]:
    """The settings that make this another run than its preset's, whatever its game."""
    usual = preset_values(cfg.preset) | {"game": cfg.game}
    return {name: getattr(cfg, name) for name in FIXED if getattr(cfg, name) != usual[name]}


def differences(there: Any, here: Config, names: Iterable[str]) -> str:
    pairs = [(flag(name), getattr(there, name), getattr(here, name)) for name in names]
    pairs = [(name, a, b) for name, a, b in pairs if (set(a) != set(b) if isinstance(a, tuple) else a != b)]
    return "; ".join(f"{name} is {in_words(a)} there, not {in_words(b)}" for name, a, b in pairs)


def in_words(value: Any) -> str:
    return (" ".join(value) if isinstance(value, tuple) else str(value)) or "unset"


def as_typed(name: str, value: Any) -> str:
    """A setting in few words: `tcsr-weight=5`, `no-mix-sources`."""
    if isinstance(value, bool):
        return ("" if value else "no-") + flag(name)[2:]
    text = "+".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return f"{flag(name)[2:]}={text.removesuffix('.0') if isinstance(value, float) else text}"


def with_paths(cfg: Config, change: Callable[[str], str]) -> Config:
    offline, teachers = tuple(map(change, cfg.offline)), tuple(map(change, cfg.teachers))
    pretrained, start_from = (path and change(path) for path in (cfg.pretrained, cfg.start_from))
    return dataclasses.replace(cfg, offline=offline, teachers=teachers, pretrained=pretrained, start_from=start_from)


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
