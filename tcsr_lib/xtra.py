"""What XTRA adds to the loop: other games' data, their teachers' labels, and their task weights.

Its four stages are in docs/xtra.md, and run/stages.py puts them in order.
"""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tcsr import Batch, Learner
from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import gyms
from tcsr_lib.planner import Plan, Planner, choose
from tcsr_lib.replay import LABELS, Replay, check_fits
from tcsr_lib.store import compare, dataset
from tcsr_lib.store.dataset import Dataset
from tcsr_lib.store.run_folder import RunFolder, load_run
from tcsr_lib.system import files, terminal
from tcsr_lib.system.speed import Speed

# Collecting a dataset.


def collect(run: str, out: str, time_limit: float = 0, **changes: Any) -> None:
    """Play as in training with each of a run's snapshots, so that the data is of mixed quality."""
    cfg, learner, updates = load_run(run, **changes)
    if not cfg.snapshot_updates:
        raise UserError(f"{run} kept no snapshots: cannot collect")
    if updates < cfg.updates:
        raise UserError(f"{run} is unfinished: cannot collect")
    snapshots = [files.read_tensors(RunFolder(run).snapshot_file(u)) for u in cfg.snapshot_updates]
    E = cfg.dataset_games
    T = cfg.shard_steps
    check_fits(cfg, T * E, "--dataset-steps")
    actions = gyms.start(cfg, [0], cfg.max_frames, "game").minimal
    speed = Speed.choose(cfg)
    planner = Planner(cfg, speed, speed.place(learner.model, cfg.device), fewest=len(actions))

    about = {name: getattr(cfg, name) for name in ("game", *compare.FRAME, "shards", "shard_steps")}
    about["actions"] = actions
    about["agent"] = zlib.crc32(b"".join(x.numpy().tobytes() for x in snapshots[-1].values()))

    folder = Path(out).expanduser()
    deadline = terminal.Deadline(time_limit)
    layout = f"collecting {cfg.game} {terminal.TIME_LEFT}"
    with dataset.building(folder, about), terminal.bar(len(snapshots) * T, layout) as bar:
        for i, snapshot in enumerate(snapshots):
            shards = [dataset.shard_file(folder, i * E + env) for env in range(E)]
            if all(shard.exists() for shard in shards) or deadline.passed():
                bar.update(T)
                continue
            planner.load(snapshot)
            games = gyms.start(cfg, range(E), min(cfg.max_frames, 12_000), "dataset game", i)
            replay = Replay(cfg, games.legal, T * E, games.first_frame)
            torch.manual_seed(cfg.seed_for("dataset", i))
            for _ in range(T):
                plan = planner(replay.observations(replay.size, E), games.legal)
                action = choose(plan.policy, temperature=1)
                replay.add(action, games.step(action))
                bar.update()
            replay.action = torch.tensor(games.ids)[replay.action.cpu()]  # a dataset has ALE's ids
            for env, shard in enumerate(shards):
                arrays = {name: getattr(replay, name)[env : T * E : E] for name in dataset.ARRAYS}
                files.write_arrays(shard, arrays)
    if dataset.is_finished(folder):
        Dataset(folder).verify()
        size = f"{cfg.shards * T:,} steps of {cfg.game} in {cfg.shards} shards"
        terminal.say(f"{folder} holds {size}.")


# Labelling it, for the student.


def label(cfg: Config, speed: Speed, deadline: terminal.Deadline) -> None:
    """Have each teacher search its game's positions once, and keep what it finds."""
    folder = RunFolder.of(cfg)
    for path, data in zip(cfg.teachers, datasets_of(cfg), strict=False):
        shards = [i for i in range(data.shards) if not folder.label_file(data.game, i).exists()]
        if not shards:
            continue
        teacher_cfg, teacher, _ = load_run(path, device=cfg.device)
        model = speed.place(teacher.model, cfg.device)
        planner = Planner(teacher_cfg, speed, model, fewest=len(data.minimal))
        T = data.shard_steps
        replay = Replay(teacher_cfg, data.legal.to(cfg.device), T)
        count = min(cfg.sweep_size, T)
        for shard in terminal.bar(shards, f"labelling {data.game} {terminal.TIME_LEFT}"):
            if deadline.passed():
                return
            torch.manual_seed(cfg.seed_for("labels of " + data.game, shard))
            replay.put(0, data.read(shard))
            for start in range(0, T, count):
                plan = planner(replay.observations(start, count), replay.legal)
                replay.label(start, *(part[: T - start] for part in plan))
            labels = {name: getattr(replay, name)[:T] for name in LABELS}
            files.write_arrays(folder.label_file(data.game, shard), labels)


# Learning from it.


def datasets_of(cfg: Config) -> list[Dataset]:
    """The offline data that a run learns from. In fine-tuning, it is the student's."""
    if cfg.pretrained and cfg.mix_sources:
        cfg = RunFolder(cfg.pretrained).config()
    return [Dataset(path) for path in cfg.offline]


def slots(cfg: Config, data: Dataset | Config) -> int:
    """The shards that a window holds. For a dataset that is still to be made, give its settings."""
    return min(data.shards, max(1, cfg.window_steps // data.shard_steps))


def shards_due(cfg: Config, data: Dataset, update: int) -> int:
    """The shards to have been loaded by now: a window full, then an even share at each refresh."""
    held = slots(cfg, data)
    refreshes = (cfg.updates - 1) // cfg.target_every
    if held == data.shards or refreshes == 0:
        return held
    swaps = min(cfg.dataset_passes * data.shards - held, held * refreshes)
    return held + math.ceil(swaps * (update // cfg.target_every) / refreshes)


class Window:
    """A replay of fixed size, through which one dataset's shards pass in a shuffled order."""

    def __init__(self, cfg: Config, data: Dataset) -> None:
        self.data = data
        self.slots = slots(cfg, data)
        self.loaded = 0  # shards so far
        random = np.random.default_rng(cfg.seed_for("shards of " + data.game))
        self.order = random.permutation(data.shards).tolist()
        self.replay = Replay(cfg, data.legal.to(cfg.device), self.slots * data.shard_steps)
        self.student = student_of(cfg)
        self.saved = ["task_weight", "priority"]
        if not self.student:  # the data has no labels, so it is reanalysed like any other
            self.saved += Plan._fields

    def load_next(self) -> None:
        shard = self.order[self.loaded % len(self.order)]
        arrays = self.data.read(shard)
        if self.student:
            arrays |= files.read_arrays(self.student.label_file(self.data.game, shard))
            arrays["acted_policy"] = arrays["policy"]
        else:  # each action was drawn from a search's policy, and stands in for it
            arrays["acted_policy"] = F.one_hot(arrays["action"].long(), len(self.replay.legal))
        self.replay.put(self.loaded % self.slots * self.data.shard_steps, arrays)
        self.loaded += 1


def student_of(cfg: Config) -> RunFolder | None:
    """The folder that has the teachers' labels, if the run learns from any."""
    if cfg.pretrained:
        return RunFolder(cfg.pretrained)
    return RunFolder.of(cfg) if cfg.teachers else None


class Sources:
    """A run's offline games, if it has any, and how much each counts."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.windows = [Window(cfg, data) for data in datasets_of(cfg)]
        self.cosines: list[Tensor] = []  # [sources] for each update of the latest measurement

    def behind(self, update: int) -> list[Window]:
        """The windows that are due another shard."""
        return [w for w in self.windows if w.loaded < shards_due(self.cfg, w.data, update)]

    def swap(self, update: int) -> None:
        with ThreadPoolExecutor() as pool:  # most of the work is unzipping, which threads can share
            list(pool.map(Window.load_next, self.behind(update)))

    def measuring(self, update: int) -> bool:
        weighted = self.cfg.xtra and self.cfg.task_weights and bool(self.windows)
        return weighted and self.cfg.measurement_at(update)[0] > 0

    def weigh(self, update: int, cosines: Tensor) -> None:
        """XTRA's appendix B: η is the share of a measurement's cosines that exceed 0.1."""
        n, N = self.cfg.measurement_at(update)
        self.cosines = [*self.cosines[: n - 1], cosines]
        if n == N:
            etas = (torch.stack(self.cosines) > 0.1).float().mean(0)
            for window, eta in zip(self.windows, etas, strict=True):
                window.replay.task_weight.copy_(eta)

    def figures(self) -> dict[str, float | None]:
        """For the log of a fine-tuning."""
        figures: dict[str, float | None] = {}
        for i, window in enumerate(self.windows if self.cfg.xtra else []):
            cosine = torch.stack(self.cosines)[:, i].mean().item() if self.cosines else None
            figures[f"eta_{window.data.game}"] = window.replay.task_weight.item()
            figures[f"cosine_{window.data.game}"] = cosine
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {
            "windows": [{name: getattr(w.replay, name) for name in w.saved} for w in self.windows],
            "loaded": [window.loaded for window in self.windows],
            "cosines": self.cosines,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = zip(self.windows, state["loaded"], state["windows"], strict=True)
        for window, loaded, arrays in saved:
            window.loaded = max(0, loaded - window.slots)
            while window.loaded < loaded:
                window.load_next()
            for name, array in arrays.items():
                getattr(window.replay, name).copy_(array)
        self.cosines = [row.to(self.cfg.device) for row in state["cosines"]]


def gradient_cosines(learner: Learner, speed: Speed, batch: Batch, counts: list[int]) -> Tensor:
    """How each source's gradient agrees with that of the target game, whose samples come first."""
    # BN gets copies of its statistics, so that measuring changes nothing.
    copies = {name: buffer.clone() for name, buffer in learner.named_buffers()}
    with speed.autocast(batch.frames.device.type):
        # These losses are from before η is applied, or an η of 0 would stay 0.
        losses = torch.func.functional_call(learner, copies, (batch,)).loss

    def gradient(loss: Tensor) -> Tensor:
        parts = torch.autograd.grad(loss.mean(), learner.agent_parameters(), retain_graph=True)
        return torch.cat([part.flatten() for part in parts]).clamp(-5, 5)  # as XTRA's program does

    target, *sources = map(gradient, losses.split(counts))
    return F.cosine_similarity(torch.stack(sources), target[None])


# Fine-tuning from the student, or from any other run.


def inherit(cfg: Config, learner: Learner, run: str, load: str) -> None:
    """Give `learner` as much of another run's weights as `load` says."""
    its_cfg, other, _ = load_run(run)
    compare.check_fit(run, its_cfg, cfg, compare.NETWORK)
    model = learner.model
    if other.model.actions != model.actions:
        raise UserError(f"{run} has {other.model.actions} actions, and this run {model.actions}")

    model.representation.load_state_dict(other.model.representation.state_dict())
    if load == "dynamics":
        model.dynamics.load_state_dict(other.model.dynamics.state_dict())
    if load == "all":
        learner.load_state_dict(other.state_dict(), strict=False)  # either may lack a head
    if cfg.gumbel and cfg.game != its_cfg.game:
        # Gumbel search draws its actions from the prior, so it would never try one that the other
        # game had no use for.
        model.prediction.policy[-1].forget()
