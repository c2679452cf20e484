"""What XTRA adds to the loop: windows onto offline data and their task weights; collecting it, and labelling it."""

import math
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import files
import gyms
import terminal
from config import FRAME_SETTINGS, Config, UserError
from dataset import ARRAYS, Dataset, building, is_finished, shard_file
from planner import Plan, Planner, choose
from replay import Batch, Replay, check_fits
from run_folder import RunFolder, load_run
from speed import Speed
from tcsr import Learner


def datasets_of(cfg: Config) -> list[Dataset]:
    """The offline data that a run learns from. In fine-tuning, it is the student's."""
    paths = RunFolder(cfg.pretrained).config().offline if cfg.pretrained and cfg.mix_sources else cfg.offline
    return [Dataset(path) for path in paths]


def slots(cfg: Config, data: Dataset | Config) -> int:
    """How many of a dataset's shards are on the device at a time. For one still to be made, give its settings."""
    return min(data.shards, max(1, cfg.window_steps // data.shard_steps))


def shards_due(cfg: Config, data: Dataset, update: int) -> int:
    """The shards to have been loaded before this update: a window full, then an even share at each refresh."""
    held, refreshes = slots(cfg, data), (cfg.updates - 1) // cfg.target_every
    swaps = 0 if held == data.shards else min(cfg.dataset_passes * data.shards - held, held * refreshes)
    return held + math.ceil(swaps * (update // cfg.target_every) / max(1, refreshes))


class Window:
    """A replay of fixed size, through which one dataset's shards pass in a shuffled order."""

    def __init__(self, cfg: Config, data: Dataset) -> None:
        self.data, self.slots, self.loaded = data, slots(cfg, data), 0
        self.order = np.random.default_rng(cfg.seed_for("shards of " + data.game)).permutation(data.shards).tolist()
        self.replay = Replay(cfg, data.legal.to(cfg.device), self.slots * data.shard_steps)
        # A student's folder holds its teachers' labels. Without them, the data is reanalysed like any other.
        self.student = RunFolder(cfg.pretrained) if cfg.pretrained else RunFolder.of(cfg) if cfg.teachers else None
        self.saved = ("task_weight", "priority") + (() if self.student else Plan._fields)

    def load_next(self) -> None:
        shard = self.order[self.loaded % len(self.order)]
        arrays = self.data.read(shard)
        if self.student:
            arrays |= files.read_arrays(self.student.label_file(self.data.game, shard))
            arrays["acted_policy"] = arrays["policy"]
        else:  # each action was drawn from a search's visits, and stands in for them
            arrays["acted_policy"] = F.one_hot(arrays["action"].long(), len(self.replay.legal))
        self.replay.put(self.loaded % self.slots * self.data.shard_steps, arrays)
        self.loaded += 1


class Sources:
    """A run's offline games, if it has any, and how much each counts."""

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.windows = cfg, [Window(cfg, data) for data in datasets_of(cfg)]
        self.cosines: list[Tensor] = []  # [sources] for each update of the latest measurement

    def behind(self, update: int) -> list[Window]:
        return [window for window in self.windows if window.loaded < shards_due(self.cfg, window.data, update)]

    def swap(self, update: int) -> None:
        """Load one more shard of each game that is due one. Most of that is unzipping, which threads share."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(Window.load_next, self.behind(update)))

    def measuring(self, update: int) -> bool:
        return bool(self.cfg.xtra and self.cfg.task_weights and self.windows and self.cfg.measurement_at(update)[0])

    def weigh(self, update: int, cosines: Tensor) -> None:
        """XTRA's appendix B: η is the share of a measurement's updates in which the cosine exceeded 0.1."""
        n, N = self.cfg.measurement_at(update)
        self.cosines = [*self.cosines[: n - 1], cosines]
        if n == N:
            for window, eta in zip(self.windows, (torch.stack(self.cosines) > 0.1).float().mean(0), strict=True):
                window.replay.task_weight.copy_(eta)

    def figures(self) -> dict[str, float | None]:
        figures: dict[str, float | None] = {}
        for i, window in enumerate(self.windows if self.cfg.xtra else []):
            game, cosine = window.data.game, torch.stack(self.cosines)[:, i].mean().item() if self.cosines else None
            figures |= {f"eta_{game}": window.replay.task_weight.item(), f"cosine_{game}": cosine}
        return figures

    def state(self) -> dict[str, Any]:
        windows = [{name: getattr(window.replay, name) for name in window.saved} for window in self.windows]
        return {"windows": windows, "loaded": [window.loaded for window in self.windows], "cosines": self.cosines}

    def restore(self, state: dict[str, Any]) -> None:
        for window, loaded, arrays in zip(self.windows, state["loaded"], state["windows"], strict=True):
            window.loaded = max(0, loaded - window.slots)
            while window.loaded < loaded:
                window.load_next()
            for name, array in arrays.items():
                getattr(window.replay, name).copy_(array)
        self.cosines = [row.to(self.cfg.device) for row in state["cosines"]]


def gradient_cosines(learner: Learner, speed: Speed, batch: Batch, counts: list[int]) -> Tensor:
    """How each source's gradient agrees with the target game's, which has the batch's first `counts[0]` samples."""
    statistics = {name: buffer.clone() for name, buffer in learner.named_buffers()}  # so that BN moves only copies
    with speed.autocast(learner.cfg.device):
        losses = torch.func.functional_call(learner, statistics, batch).loss  # before η, or an η of 0 would stay 0

    def gradient(loss: Tensor) -> Tensor:
        parts = torch.autograd.grad(loss.mean(), learner.agent_parameters(), retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    target, *sources = map(gradient, losses.split(counts))
    return F.cosine_similarity(torch.stack(sources), target[None])


def collect(run: str, out: str, time_limit: float = 0, **changes: Any) -> None:
    """The first stage: play as in training with each of a run's snapshots."""
    cfg, learner, updates = load_run(run, **changes)
    if not cfg.snapshot_updates or updates < cfg.updates:
        raise UserError(f"{run} {'is unfinished' if cfg.snapshot_updates else 'kept no snapshots'}: cannot collect")
    snapshots = [files.read_tensors(RunFolder(run).snapshot_file(update)) for update in cfg.snapshot_updates]
    E, T, folder, speed = cfg.dataset_games, cfg.shard_steps, Path(os.path.expanduser(out)), Speed.choose(cfg)
    check_fits(cfg, T * E, "--dataset-steps")
    planner = Planner(cfg, speed, speed.place(learner.model, cfg.device))
    about = {name: getattr(cfg, name) for name in ("game", *FRAME_SETTINGS, "shards", "shard_steps")}
    about["actions"] = gyms.start(cfg, range(1), cfg.max_frames, "game").minimal
    about["agent"] = zlib.crc32(b"".join(weight.numpy().tobytes() for weight in snapshots[-1].values()))

    layout, stopped = f"collecting {cfg.game} |{{bar:8}}| {{remaining}} left", terminal.stop_after(time_limit)
    with building(folder, about), terminal.bar(len(snapshots) * T, layout, leave=False) as bar:
        for i, snapshot in enumerate(snapshots):
            shards = [shard_file(folder, i * E + env) for env in range(E)]
            if all(shard.exists() for shard in shards) or stopped():
                bar.update(T)
                continue
            planner.load(snapshot)
            games = gyms.start(cfg, range(E), min(cfg.max_frames, 12_000), "dataset game", i)
            replay = Replay(cfg, games.legal, T * E, games.first_frame)
            torch.manual_seed(cfg.seed_for("dataset", i))
            for _ in range(T):
                action = choose(planner(replay.observations(replay.size, E), games.legal).policy, temperature=1)
                step = games.step(action)
                replay.add(action, step.reward, step.terminal, step.cut, step.frame)
                bar.update()
            replay.action = torch.tensor(games.ids)[replay.action.cpu()]
            for env, shard in enumerate(shards):
                files.write_arrays(shard, {name: getattr(replay, name)[env : T * E : E] for name in ARRAYS})
    if is_finished(folder):
        Dataset(folder).verify()
        terminal.say(f"{folder} holds {cfg.shards * T:,} steps of {cfg.game} in {cfg.shards} shards.")


def label(cfg: Config, speed: Speed, stopped: Callable[[], bool]) -> None:
    """Have each teacher search its game's positions once, and keep its visits and values in the student's folder."""
    folder = RunFolder.of(cfg)
    for path, data in zip(cfg.teachers, datasets_of(cfg), strict=False):
        shards = [shard for shard in range(data.shards) if not folder.label_file(data.game, shard).exists()]
        if not shards:
            continue
        teacher_cfg, teacher, _ = load_run(path, device=cfg.device)
        planner = Planner(teacher_cfg, speed, speed.place(teacher.model, cfg.device))
        replay, size = Replay(teacher_cfg, data.legal.to(cfg.device), data.shard_steps), data.shard_steps
        step = min(cfg.sweep_size, size)
        layout = f"labelling {data.game} |{{bar:8}}| {{remaining}} left"
        for shard in terminal.bar(len(shards), layout, iterable=shards, leave=False):
            if stopped():
                return
            torch.manual_seed(cfg.seed_for("labels of " + data.game, shard))
            replay.put(0, data.read(shard))
            plans = [planner(replay.observations(start, step), replay.legal) for start in range(0, size, step)]
            labels = {name: torch.cat([getattr(plan, name) for plan in plans])[:size] for name in Plan._fields}
            files.write_arrays(folder.label_file(data.game, shard), labels)


def load_student(cfg: Config, learner: Learner, student: Learner | None = None) -> None:
    """Start from the weights of `student`, by default `cfg.pretrained`. A head that only one has stays as it is."""
    student = student or load_run(cfg.pretrained)[1]
    weights = student.state_dict()
    if cfg.gumbel and cfg.game != student.cfg.game:  # it would never try an action that the old prior rules out
        del weights["model.prediction.policy.1.2.weight"], weights["model.prediction.policy.1.2.bias"]
    parts = {"representation": ("model.representation.",), "dynamics": ("model.representation.", "model.dynamics.")}
    learner.load_state_dict({k: w for k, w in weights.items() if k.startswith(parts.get(cfg.load, ""))}, strict=False)
