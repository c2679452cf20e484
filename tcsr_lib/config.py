"""Every setting, and the schedules that follow from them. presets.py has sets of their values."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from tcsr import LEAST_UNIT, Architecture, Objective, unsquash
from tcsr_lib.presets import PRESETS, preset_settings

VERSION = "0.3.0"
MOST = 10_000_000  # steps or updates
ENCODERS = "residual", "strided", "pooled"
VALUE_TARGETS = "network", "search", "improved"
Names = tuple[str, ...]


class UserError(Exception):
    """Something the user can put right. It is shown as one line, without a traceback."""


def setting(default: Any, help: str, *allowed: Any) -> Any:
    """A setting is also a flag. `allowed` are a number's limits, or a word's choices."""
    return dataclasses.field(default=default, metadata={"help": help, "allowed": allowed})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    # The run.
    game: str = setting("Breakout", "the Atari game")
    env: str = setting("", "in place of --game: a Gymnasium environment, as ID or MODULE:ID")
    env_options: Names = setting((), "keywords for gymnasium.make, such as is_slippery=False")
    tcsr: bool = setting(False, "add the loss on the change between latents")
    xtra: bool = setting(False, "pretrain on other games, then fine-tune")
    preset: str = setting("paper", "where the other settings start from", *PRESETS)
    seed: int = setting(0, "decides every random draw", 0, 2**32 - 1)
    steps: int = setting(100_000, "agent steps, over all environments", 2, MOST)
    updates: int = setting(120_000, "gradient updates", 1, MOST)
    start_from: str = setting("", "begin a new run from this run's weights")

    # Where and how fast.
    out: str = setting("", "the run's folder, if not runs/<game>-<method>-<preset>-s<seed>")
    experiment: str = setting("", "put the run in runs/NAME/, named for its settings")
    device: str = setting("cpu", "where to compute", "cpu", "cuda")
    time_limit: float = setting(0.0, "save and stop after this many seconds; 0: never", 0, 10**8)
    compile: bool = setting(True, "fold BN, fuse the optimiser; on a GPU compile and capture too")
    precision: str = setting("auto", "auto: bf16 where it is fast", "auto", "bf16", "fp32")
    search: str = setting("auto", "auto: the Triton kernel on a GPU", "auto", "plain", "triton")
    sweep_batch: int = setting(0, "positions reanalysed at once; 0: to suit the device", 0, 65_536)
    checkpoint_every: int = setting(5000, "updates between checkpoints", 1, MOST)

    # The environment.
    envs: int = setting(4, "games played side by side", 1, 256)
    max_frames: int = setting(12_000, "frames at which a training game is cut", 0, 1_000_000)
    frame_size: int = setting(96, "height and width of a frame, a multiple of 16", 16, 256)
    grey: bool = setting(False, "grey frames in place of RGB")
    stack: int = setting(4, "frames in an observation", 1, 16)
    sticky_actions: float = setting(0.0, "the chance that a frame repeats the action before", 0, 1)
    all_actions: bool = setting(False, "give the networks all 18 actions, as XTRA always does")
    keep_final: bool = setting(False, "with --env: store a cut episode's final observation")
    scale_rewards: bool = setting(False, "learn in units of the largest reward so far")

    # These have no flags, as they follow from `env`.
    module: str = ""  # that registered it
    masked: bool = False  # whether it says which actions are allowed
    colours: int = 0  # the channels of its pictures
    features: int = 0  # or the numbers in each cell of its boards. A vector has one cell
    rows: int = 1
    columns: int = 1

    # The networks.
    encoder: str = setting("residual", "the paper's, or a cheap one", *ENCODERS)
    planes: int = setting(64, "channels of a latent", 2, 512)
    blocks: int = setting(1, "residual blocks in each stage of the encoder", 1, 16)
    head_block: bool = setting(True, "a residual block before the value and policy heads")
    head_width: int = setting(32, "width of the heads' hidden layers", 1, 4096)
    head_max: bool = setting(False, "the heads also see each plane's maximum")
    one_hot_actions: bool = setting(False, "a plane for each action, not one holding action / A")
    light_dynamics: bool = setting(False, "two convolutions in the dynamics, not three")
    lstm_size: int = setting(
        512, "width of the value prefix's LSTM; 0: predict plain rewards", 0, 4096
    )
    support: int = setting(300, "bins on each side of 0 that values are learned in", 1, 1000)
    resolution: int = setting(1, "bins to a unit of squashed value", 1, 100)
    projector_width: int = setting(256, "width of the SimSiam projectors", 1, 4096)
    predictor_width: int = setting(64, "bottleneck of the SimSiam predictors", 1, 4096)

    # The search.
    simulations: int = setting(50, "in a search; 0: with --gumbel, its first round alone", 0, 500)
    discount: float = setting(0.997**4, "discount for each agent step", 0, 1)
    horizon: int = setting(5, "steps after which the value prefix starts again", 1, 32)
    noise_concentration: float = setting(0.3, "of the root's Dirichlet noise", 0.01, 100)
    noise_share: float = setting(0.25, "share of that noise in the root's prior", 0, 1)
    gumbel: bool = setting(False, "Gumbel search in place of pUCT: it needs far fewer simulations")
    considered: int = setting(4, "actions that it considers at the root", 1, 256)
    gumbel_scale: float = setting(0.05, "how far it lets q move the policy", 0, 10)
    gumbel_floor: float = setting(0.1, "differences in q below this move the policy less", 1e-8, 10)
    prior_weight: float = setting(1.0, "share of the prior's logits that it keeps", 0.01, 1)
    uniform_share: float = setting(0.0, "share of a uniform policy in its root's prior", 0, 1)
    value_visits: float = setting(1.0, "weight of a node's value in an untried action's q", 0, 100)

    # Exploring.
    first_temperature: float = setting(1.0, "of acting, which falls to 0.25", 0.25, 10)
    detours: float = setting(0.0, "the chance, at first, of holding a random action a while", 0, 1)

    # Replay and targets.
    random_share: float = setting(0.02, "share of the steps played before learning", 0, 1)
    random_hold: int = setting(1, "steps for which a random action is held", 1, 100)
    collect_share: float = setting(5 / 6, "share of the updates with new steps", 0.01, 1)
    acting_every: int = setting(100, "updates between refreshes of the acting network", 1, MOST)
    target_every: int = setting(200, "updates between target refreshes and their sweeps", 1, MOST)
    first_target_every: int = setting(0, "if not 0, that gap grows from this", 0, MOST)
    target_lag: bool = setting(True, "give the target network the weights of the refresh before")
    value_target: str = setting("network", "whose value ends a return", *VALUE_TARGETS)
    first_discount: float = setting(0.0, "if not 0, the returns' discount grows from this", 0, 1)
    first_td_steps: int = setting(0, "if not 0, returns shorten from this, and not with age", 0, 32)
    on_policy: bool = setting(False, "stop a return at an action that the policy now disfavours")
    absorbing: bool = setting(False, "learn that nothing is earned after an end, whatever is done")
    stored_latents: bool = setting(False, "reuse the searches' latents as the consistency targets")
    reanalysed_share: float = setting(0.99, "share of policy targets from the last sweep", 0, 1)
    unroll: int = setting(5, "steps that the model is unrolled for in learning", 1, 32)
    td_steps: int = setting(5, "rewards in the return of fresh data", 1, 32)
    priority_exponent: float = setting(0.6, "how far priorities count; 0: not at all", 0, 1)
    priority_correction: float = setting(1.0, "importance weights' last beta", 0, 1)
    replacement: bool = setting(False, "draw a batch with replacement, which is quicker")

    # Learning.
    batch_size: int = setting(256, "positions in an update", 2, 4096)
    shift: int = setting(4, "greatest shift of the augmentation, in pixels", 0, 32)
    value_weight: float = setting(0.25, "weight of the value loss", 0, 100)
    reward_weight: float = setting(1.0, "weight of the value prefix's loss", 0, 100)
    consistency_weight: float = setting(2.0, "weight of the consistency loss", 0, 100)
    tcsr_weight: float = setting(0.2, "weight of the TCSR loss", 0, 100)
    gradient_scale: float = setting(1.0, "scales the gradient entering each unrolled latent", 0, 1)
    batch_norm: str = setting("per_step", "BN of each unrolled step apart", "per_step", "pooled")
    batch_norm_share: float = setting(1.0, "share of the updates before BN is frozen", 0.01, 1)
    optimiser: str = setting("sgd", "SGD has momentum 0.9", "sgd", "adamw")
    learning_rate: float = setting(0.2, "at its peak; a tenth of it once collection ends", 0, 10)
    anneal: bool = setting(False, "lower the rate in a line over the second half, not in one drop")
    weight_decay: float = setting(0.0001, "on all weights", 0, 1)
    max_gradient_norm: float = setting(5.0, "where gradients are clipped", 0.001, 10**6)

    # Watching.
    eval_episodes: int = setting(32, "whole games in an evaluation", 1, 256)
    eval_max_frames: int = setting(108_000, "frames at which the final games are cut", 0, 1_000_000)
    eval_every: int = setting(0, "updates between evaluations in training; 0: none", 0, MOST)
    log_every: int = setting(100, "updates between log lines", 1, 100_000)
    tensorboard: bool = setting(False, "mirror the log for TensorBoard")
    decoder: bool = setting(False, "also train a decoder, for eval.py --dream")
    decoder_batch: int = setting(64, "samples that the decoder learns from", 2, 4096)

    # XTRA.
    sources: Names = setting((), "the games to pretrain on, if not the XTRA paper's")
    as_source: bool = setting(False, "name this a source run, which keeps it out of reports")
    snapshots: int = setting(12, "networks kept to collect data with", 0, 100)
    dataset_steps: int = setting(1_000_000, "steps in a collected dataset", 1, MOST)
    dataset_games: int = setting(64, "games that each snapshot plays, a shard each", 1, 256)
    offline: Names = setting((), "learn from these datasets, and play nothing")
    window_steps: int = setting(20_000, "steps of each dataset on the device at a time", 1, MOST)
    dataset_passes: int = setting(3, "times that each shard enters that window", 1, 1000)
    imitation: float = setting(0.0, "a teacher's lean to the data's actions that paid off", 0, 1)
    teachers: Names = setting((), "learn --offline from these runs' labels, one for each dataset")
    whole_batches: bool = setting(False, "a student takes a whole batch from each game")
    pretrained: str = setting("", "the student to fine-tune, in place of making one")
    load: str = setting("all", "how much of it to load", "representation", "dynamics", "all")
    warm_start: bool = setting(False, "fine-tune at the last discount and return; halve detours")
    mix_sources: bool = setting(True, "keep learning the source games while fine-tuning")
    task_weights: bool = setting(True, "weight a source by how its gradient agrees with ours")

    def __post_init__(self) -> None:
        for name in FIELDS:
            check(name, getattr(self, name), flag(name))
        if self.frame_size % 16:
            raise UserError(f"--frame-size must be a multiple of 16, not {self.frame_size}")
        if self.random_steps > self.capacity and not self.offline:
            raise UserError(
                f"--steps {self.steps} is too few: learning needs a batch of {self.batch_size},"
                f" which takes {self.whole_rows(self.batch_size)} steps in {self.envs} environments"
            )
        for name in "sources", "pretrained", "load", "mix_sources", "task_weights":
            default = FIELDS[name].default
            usual = PRESETS[self.preset].get(name, default)
            if getattr(self, name) not in (default, usual) and not self.xtra:
                raise UserError(f"{flag(name)} is only for use with --xtra")
        if self.teachers and not self.offline:
            raise UserError("--teachers is only for use with --offline")
        if self.experiment.startswith("/") or ".." in self.experiment.strip().split("/"):
            raise UserError(f"--experiment names a folder inside runs/, not {self.experiment!r}")
        if self.xtra + self.as_source + bool(self.offline) > 1:
            raise UserError("--xtra, --as-source and --offline are different stages: choose one")
        if self.env and self.shares_actions:
            raise UserError("XTRA and --all-actions use Atari's actions, so cannot go with --env")
        if not self.simulations and not self.gumbel:
            raise UserError("without --gumbel, give --simulations a number above 0")
        if self.env_options and not self.env:
            raise UserError("--env-options is only for use with --env")
        if not self.env and min(self.max_frames, self.eval_max_frames) < 4:
            raise UserError("--max-frames and --eval-max-frames must be at least 4 for a game")
        if self.features and self.decoder:
            raise UserError(f"--decoder draws images, and the observations of {self.env} are not")

    def replace(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, **changes)

    # What follows from the settings.

    @property
    def architecture(self) -> Architecture:
        return Architecture._make(getattr(self, name) for name in Architecture._fields)

    @property
    def objective(self) -> Objective:
        return Objective._make(getattr(self, name) for name in Objective._fields)

    @property
    def method(self) -> str:
        if self.teachers:
            return "student"
        if self.offline:
            return "teacher" if len(self.offline) == 1 else "multigame"
        if self.as_source:
            return "source"
        if self.xtra:
            return "xtra+tcsr" if self.tcsr else "xtra"
        return "tcsr" if self.tcsr else "efficientzero"

    @property
    def games(self) -> list[str]:
        """A run on several datasets has a `game` such as `Phoenix+Pooyan`."""
        return self.game.split("+")

    @property
    def shares_actions(self) -> bool:
        return self.all_actions or self.xtra or self.as_source or bool(self.offline)

    @property
    def prefix_steps(self) -> int:
        """The rewards that a value prefix sums. Without an LSTM it cannot remember any."""
        return self.horizon if self.lstm_size else 1

    @property
    def reuses_latents(self) -> bool:
        """XTRA's student and its fine-tuning learn from data that they never search."""
        has_labels = self.teachers or (self.pretrained and self.mix_sources)
        return self.stored_latents and not has_labels

    @property
    def inputs(self) -> list[str]:
        """The folders that the run reads."""
        return [*filter(None, [*self.offline, *self.teachers, self.pretrained, self.start_from])]

    @property
    def size(self) -> str:
        if self.offline:
            return f"{self.updates:,} updates"
        return f"{self.capacity:,} steps and {self.updates:,} updates"

    @property
    def channels(self) -> int:
        return self.features or self.colours or (1 if self.grey else 3)

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        if self.features:
            return self.features, self.rows, self.columns
        return self.channels, self.frame_size, self.frame_size

    @property
    def largest_value(self) -> float:
        """That the support holds."""
        return unsquash(torch.tensor(self.support / self.resolution)).item()

    def unit_for(self, largest_reward: float) -> float:
        """With `scale_rewards`: a unit in which no reward exceeds 1, and no return the support.

        It is a power of 2, so that it seldom changes.
        """
        room = min(1, self.largest_value * max(1 - self.discount, 1e-4))
        return 2.0 ** math.ceil(math.log2(max(largest_reward / room, LEAST_UNIT)))

    @property
    def sweep_size(self) -> int:
        """The positions reanalysed at once: enough to fill a GPU, or what a CPU's caches hold."""
        suited = 2048
        if self.device != "cuda":
            latent = self.planes * self.architecture.cells
            at_once = self.considered if self.gumbel else 1
            suited = min(768, max(32, 2**19 // latent), 3072 // at_once)
        stored = self.window_steps if self.offline else self.capacity
        return min(self.sweep_batch or suited, stored)

    # Schedules. `update` counts the updates already made. The figures are `paper`'s.

    def whole_rows(self, steps: int) -> int:
        """Round up, because the environments step together."""
        return math.ceil(steps / self.envs) * self.envs

    @property
    def capacity(self) -> int:
        """The steps that a run takes: 100,000."""
        return self.steps // self.envs * self.envs

    @property
    def random_steps(self) -> int:
        """The steps before the first update: 2,000."""
        return self.whole_rows(max(round(self.random_share * self.capacity), self.batch_size))

    @property
    def unsearched_steps(self) -> int:
        """The steps that are played at random. An agent that has been trained needs none."""
        if self.xtra or self.offline or self.start_from:
            return 0
        return self.random_steps

    @property
    def collect_updates(self) -> int:
        """The updates during which steps are collected: 100,000."""
        return max(1, round(self.collect_share * self.updates))

    @property
    def off_policy_steps(self) -> int:
        """A return loses one reward each time that it ages by this much: 30,000."""
        return max(1, round(0.3 * self.steps))

    def steps_due(self, update: int) -> int:
        """The steps to be in the replay before this update. They keep pace with the updates."""
        if self.offline:
            return 0
        progress = min(update + 1, self.collect_updates)
        paced = (self.capacity - self.random_steps) * progress // self.collect_updates
        return self.random_steps + paced // self.envs * self.envs

    def learning_rate_at(self, update: int) -> float:
        """It rises to 0.2 over 1,000 updates, and drops to 0.02 after 100,000."""
        if self.anneal and update >= self.updates / 2:
            return self.learning_rate * 2 * (1 - update / self.updates)
        if update >= self.collect_updates and not self.anneal:
            return self.learning_rate / 10
        return self.learning_rate * min(1, (update + 1) / (0.01 * self.collect_updates))

    def temperature_at(self, update: int) -> float:
        """The lower it is, the more often the search's favourite action is played."""
        progress = update / self.collect_updates
        if progress < 0.5:
            return self.first_temperature
        if progress < 0.75:
            return max(self.first_temperature / 2, 0.25)
        return 0.25

    def detours_at(self, update: int) -> float:
        """ε falls in a line, to 0 at 60% of the updates."""
        first = self.detours / 2 if self.starts_warm else self.detours
        return first * max(0, 1 - update / (0.6 * self.updates))

    def glide(self, first: float, last: float, update: int) -> float:
        """From `first` to `last` over half the updates, by the same factor in each."""
        if self.starts_warm:  # XTRA's student begins where this schedule ends
            return last
        progress = min(1, 2 * update / self.updates)
        return first ** (1 - progress) * last**progress

    def discount_at(self, update: int) -> float:
        """Near rewards are quick to learn, and far ones matter in the end (as in BBF)."""
        if not self.first_discount:
            return self.discount
        return 1 - self.glide(1 - self.first_discount, 1 - self.discount, update)

    def td_steps_at(self, update: int) -> int:
        """Long returns spread values quickly, and short ones depend less on old play."""
        return round(self.glide(self.first_td_steps or self.td_steps, self.td_steps, update))

    def on_policy_at(self, update: int) -> bool:
        """Not in the first fifth, when lucky play is all there is to learn from."""
        return self.on_policy and update >= self.updates / 5

    @functools.cached_property
    def refreshes(self) -> Collection[int]:
        """The updates that begin with a new target network: 0, 200, 400 ...

        With `first_target_every` the gaps follow the replay's size, and so what a sweep costs.
        """
        if self.offline or not self.first_target_every:
            return range(0, self.updates, self.target_every)
        updates = set()
        update = 0
        while update < self.updates:
            updates.add(update)
            in_proportion = self.target_every * self.steps_due(update) // self.capacity
            update += max(min(self.first_target_every, self.target_every), in_proportion)
        return updates

    def beta_at(self, update: int) -> float:
        """How much of the bias of sampling by priority is undone: from 0.4 to 1."""
        return self.priority_correction * (0.4 + 0.6 * update / max(1, self.updates - 1))

    def seed_for(self, purpose: str, *count: int) -> int:
        """A seed for each piece of a run, such as update 7, so that none disturbs another."""
        key = zlib.crc32(purpose.encode()), *count
        sequence = np.random.SeedSequence(self.seed, spawn_key=key)
        return int(sequence.generate_state(1)[0]) >> 1  # the emulator takes 31 bits

    # XTRA's schedules.

    @property
    def starts_warm(self) -> bool:
        """Whether to leave out what the schedules do for a model that knows nothing."""
        return self.xtra and self.warm_start

    @property
    def snapshot_updates(self) -> list[int]:
        """The updates after which the model is kept: 10,000, 20,000 ... 120,000."""
        if self.offline or self.env:
            return []
        count = min(self.snapshots, self.updates)
        return [self.updates * (i + 1) // count for i in range(count)]

    @property
    def shards(self) -> int:
        """In a dataset: 768."""
        return len(self.snapshot_updates) * self.dataset_games

    @property
    def shard_steps(self) -> int:
        """In each shard: 1,302."""
        if not 0 < self.shards <= self.dataset_steps:
            raise UserError(
                f"cannot share {self.dataset_steps:,} steps among {self.shards} shards:"
                " see --snapshots"
            )
        return self.dataset_steps // self.shards

    def share(self, games: int) -> int:
        """The samples that an update takes from each of so many offline games."""
        if self.teachers and self.whole_batches:
            return self.batch_size
        return self.batch_size // games

    def measurement_at(self, update: int) -> tuple[int, int]:
        """(n, N) in the nth of N updates that measure the task weights, and otherwise (0, N).

        N is 500, and a measurement begins every 5,000 updates from update 10,000.
        """
        cycle = max(1, round(0.05 * self.collect_updates))
        N = math.ceil(cycle / 10)
        n = update % cycle + 1
        if update < 2 * cycle or n > N:
            return 0, N
        return n, N


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
FROM_ENV = [name for name in FIELDS if not FIELDS[name].metadata]


def preset(name: str, **changes: Any) -> Config:
    return Config(preset=name, **preset_settings(name, changes.get("env", "")) | changes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def limits(name: str) -> str:
    allowed = FIELDS[name].metadata["allowed"]
    if FIELDS[name].type is str:
        return "one of " + ", ".join(allowed)
    return "from {:,} to {:,}".format(*allowed)


def check(name: str, value: Any, called: str) -> None:
    """Refuse a value that the setting `name` cannot have."""
    kind = type(FIELDS[name].default)
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise UserError(f"{called} must be of type {kind.__name__}, not {value!r}")
    allowed = FIELDS[name].metadata.get("allowed")
    if allowed and not (value in allowed if kind is str else allowed[0] <= value <= allowed[1]):
        raise UserError(f"{called} must be {limits(name)}, not {value!r}")
