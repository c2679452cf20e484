"""What a command's user sees and does: the progress bar, one-line errors, and Ctrl-C."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from config import Config, UserError


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """End a command with one line, not a traceback, when the fault is not the program's."""
    try:
        yield
    except (UserError, OSError, torch.OutOfMemoryError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list in place of obeying them, so that a run can stop where it is safe."""
    received: list[int] = []
    handlers = {n: signal.signal(n, lambda n, _: received.append(n)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def bar(total: int, layout: str, **options: Any) -> "tqdm[Any]":
    """A progress bar that redraws seldom when it goes to a file."""
    return tqdm(total=total, bar_format=layout, mininterval=0.5 if sys.stderr.isatty() else 30, miniters=0, **options)


class Clock:
    """Where a run's time goes, and so how much is left. It never affects what the run does."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.seconds = {"acting": 0.0, "sweeps": 0.0, "learning": 0.0}
        self.phase, self.since = "", 0.0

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

    def left(self, update: int) -> float:
        """Each phase at its pace so far. Sweeps go by the positions they search, which grow with the replay."""
        done, whole = self.cfg.work(update), self.cfg.work(self.cfg.updates)
        return sum(seconds * (whole[name] / done[name] - 1) for name, seconds in self.seconds.items() if done[name])

    def shares(self) -> str:
        return " ".join(f"{name} {seconds / self.total:.0%}" for name, seconds in self.seconds.items())


def status(line: dict[str, Any], score: float | None, clock: Clock) -> str:
    """The text beside the training bar, from the latest log line."""
    losses = " ".join(f"{name[5:8]} {value:.2f}" for name, value in line.items() if name.startswith("loss_"))
    left = tqdm.format_interval(clock.left(line["update"]))
    return f"{left} left | score {'-' if score is None else f'{score:.1f}'} | {losses} | {clock.shares()}"
