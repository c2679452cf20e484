"""Where a run's time goes, and so how much is left. It never affects what a run computes."""

import itertools
import math
import statistics
import time
from typing import Any

import torch

from tcsr_lib.config import Config

PHASES = "acting", "sweeps", "learning"


def work(cfg: Config, updates: int, offline: int = 0) -> dict[str, int]:
    """The pieces of each phase up to `updates`. A sweep also covers so many `offline` positions."""
    sweeps = [cfg.steps_due(update) + offline for update in cfg.refreshes if update < updates]
    return {
        "acting": (cfg.steps_due(updates - 1) - cfg.unsearched_steps) // cfg.envs,
        "sweeps": sum(math.ceil(positions / cfg.sweep_size) for positions in sweeps),
        "learning": updates,
    }


class Moment:
    """On a CPU, what a `torch.cuda.Event` is on a GPU: the time when work reached this point."""

    def record(self) -> None:
        self.milliseconds = 1000 * time.perf_counter()

    def synchronize(self) -> None:
        """A CPU has no queue to wait for."""

    def elapsed_time(self, later: "Moment") -> float:
        return later.milliseconds - self.milliseconds


class Clock:
    def __init__(self, cfg: Config, offline: int = 0) -> None:
        self.cfg = cfg
        self.offline = offline
        self.whole = work(cfg, cfg.updates, offline)
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.phase = ""
        self.changes: list[tuple[str, Any]] = []  # each phase since the last pause, and its start
        # Each phase's pieces and seconds at the last estimate, and its seconds a piece at each.
        self.marks = dict.fromkeys(PHASES, (0, 0.0))
        self.paces: dict[str, list[float]] = {phase: [] for phase in PHASES}

    def enter(self, phase: str) -> None:
        """Charge the time from now on to `phase`, or with "" to none. That updates `seconds`.

        Only that pause waits for a GPU, so between pauses its queue can stay full.
        """
        if phase == self.phase:
            return
        self.phase = phase
        now = torch.cuda.Event(enable_timing=True) if self.cfg.device == "cuda" else Moment()
        now.record()
        self.changes.append((phase, now))
        if not phase:
            now.synchronize()
            for (spent_on, start), (_, end) in itertools.pairwise(self.changes):
                self.seconds[spent_on] += start.elapsed_time(end) / 1000
            self.changes = []

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def left(self, update: int) -> float:
        """The seconds that the remaining work needs, at each phase's recent pace."""
        left = 0.0
        for phase, done in work(self.cfg, update, self.offline).items():
            done_then, seconds_then = self.marks[phase]
            if done > done_then:
                self.paces[phase].append((self.seconds[phase] - seconds_then) / (done - done_then))
            self.marks[phase] = done, self.seconds[phase]
            recent = self.paces[phase][-9:] or [0.0]
            pace = statistics.median_low(recent)  # a median forgets the time spent compiling
            left += (self.whole[phase] - done) * pace
        return left

    def shares(self) -> str:
        total = self.total or 1
        return " ".join(f"{phase} {spent / total:.0%}" for phase, spent in self.seconds.items())
