"""Where a run's time goes, and so how much is left. The clock never affects what a run computes."""

import math
import statistics
import time

import torch

from config import Config

PHASES = "acting", "sweeps", "learning"


def work(cfg: Config, updates: int, offline: int = 0) -> dict[str, int]:
    """A run's acting searches, sweep slices and updates, up to `updates`. A sweep also covers `offline` positions."""
    sweeps = range(0, updates, cfg.target_every)  # each longer than the last, as the replay grows
    slices = sum(math.ceil((cfg.steps_due(update) + offline) / cfg.sweep_size) for update in sweeps)
    searches = (cfg.steps_due(updates - 1) - cfg.unsearched_steps) // cfg.envs
    return {"acting": searches, "sweeps": slices, "learning": updates}


class Clock:
    def __init__(self, cfg: Config, offline: int = 0) -> None:
        self.cfg, self.offline, self.whole = cfg, offline, work(cfg, cfg.updates, offline)
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.phase, self.since = "", 0.0
        self.marks: dict[str, tuple[int, float]] = {}  # each phase's work and seconds at the last estimate
        self.paces: dict[str, list[float]] = {phase: [] for phase in PHASES}

    def enter(self, phase: str) -> None:
        """Charge the time from now on to `phase`, or with "" to none."""
        if phase == self.phase:
            return
        if self.cfg.device == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        if self.phase:
            self.seconds[self.phase] += now - self.since
        self.phase, self.since = phase, now

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def left(self, update: int, *later: dict[str, int]) -> float:
        """The run's remaining work, and any `later` work, at each phase's recent pace. A median forgets compiling."""
        left = 0.0
        for phase, done in work(self.cfg, update, self.offline).items():
            done_before, seconds_before = self.marks.get(phase, (0, 0.0))
            if done > done_before:
                self.paces[phase].append((self.seconds[phase] - seconds_before) / (done - done_before))
            self.marks[phase] = done, self.seconds[phase]
            pace = statistics.median_low((self.paces[phase] or self.paces["learning"] or [0.0])[-9:])
            left += (self.whole[phase] - done + sum(more.get(phase, 0) for more in later)) * pace
        return left

    def shares(self) -> str:
        return " ".join(f"{phase} {seconds / (self.total or 1):.0%}" for phase, seconds in self.seconds.items())
