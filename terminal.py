"""What a command's user sees and does: the progress bar, one-line errors, and Ctrl-C."""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from config import UserError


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


def stop_after(seconds: float, signals: Sequence[int] = ()) -> Callable[[], bool]:
    """A function that turns true at a signal or, unless `seconds` is 0, that long from now."""
    deadline = time.monotonic() + (seconds or math.inf)
    return lambda: bool(signals) or time.monotonic() >= deadline


def bar(total: int, layout: str, **options: Any) -> "tqdm[Any]":
    """A progress bar that redraws seldom when it goes to a file."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm(total=total, bar_format=layout, mininterval=interval, miniters=0, dynamic_ncols=True, **options)


def status(line: dict[str, Any], seconds_left: float, shares: str) -> str:
    """The text beside the training bar, from the latest log line."""
    score = "-" if line["score"] is None else f"{line['score']:.1f}"
    losses = " ".join(f"{name[5:]} {value:.2f}" for name, value in line.items() if name.startswith("loss_"))
    return f"{tqdm.format_interval(seconds_left)} left | score {score} | {losses} | {shares}"
