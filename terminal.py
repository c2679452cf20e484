"""What a command's user sees and does: the progress bar, one-line errors, and signals."""

import contextlib
import io
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from tqdm import tqdm

from config import UserError

# Besides Ctrl-C and SIGTERM: a closed terminal, SIGQUIT, and the warnings that schedulers send.
OTHER_STOPS = signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU


class Screen:
    """A stream that never fails. A run has to save whether or not anyone is still reading."""

    def __init__(self, stream: TextIO, patient: bool = True) -> None:
        self.stream, self.patient, self.encoding, self.fileno = stream, patient, stream.encoding, stream.fileno

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a notebook's stream is no file
            if not self.patient and not select.select([], [self.fileno()], [], 0)[1]:
                return  # the terminal is paused, or the pipe is full
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:  # what is left in its buffer would fail again, as Python exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())


def say(*lines: str) -> None:
    Screen(sys.stdout).write("".join(line + "\n" for line in lines))


def warn(text: str) -> None:
    Screen(sys.stderr).write(f"warning: {text}\n")


def is_out_of_memory(error: BaseException) -> bool:
    """Most allocators, on either device, raise a plain RuntimeError."""
    signs = "out of memory|allocate memory|bad_alloc|ALLOC_FAILED|could not create a primitive$"
    return isinstance(error, MemoryError) or isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


@contextlib.contextmanager
def plain_errors(sizes: str = "the amount asked for") -> Iterator[None]:
    """End a command with one line, not a traceback, when the fault is not the program's. `sizes` take its memory."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # in any locale
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        Screen(sys.stderr).write("Interrupted.\n")
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(f"error: out of memory: lower {sizes}")
        raise


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note the signals to stop in a list in place of obeying them, so that a run can stop where it is safe."""
    received: list[int] = []
    stops = [signal.SIGINT, signal.SIGTERM]
    stops += [number for number in OTHER_STOPS if signal.getsignal(number) == signal.SIG_DFL]  # not under nohup
    ours = threading.current_thread() is threading.main_thread()  # signals reach no other
    handlers = {number: signal.signal(number, lambda n, _: received.append(n)) for number in stops if ours}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def stop_after(seconds: float, signals: Sequence[int] = ()) -> Callable[[], bool]:
    """A function that turns true at a signal or, unless `seconds` is 0, that long from now."""
    deadline = time.monotonic() + (seconds or float("inf"))
    return lambda: bool(signals) or time.monotonic() >= deadline


def bar(total: int, layout: str, **options: Any) -> "tqdm[Any]":
    interval = 0.5 if sys.stderr.isatty() else 30
    options.setdefault("file", Screen(sys.stderr, patient=False))
    return tqdm(total=total, bar_format=layout, mininterval=interval, miniters=0, dynamic_ncols=True, **options)


def status(line: dict[str, Any], seconds_left: float, shares: str) -> str:
    score = "-" if line["score"] is None else f"{line['score']:.1f}"
    losses = " ".join(f"{name[5:]} {value:.2f}" for name, value in line.items() if name.startswith("loss_"))
    return f"{tqdm.format_interval(seconds_left)} left | score {score} | {losses} | {shares}"
