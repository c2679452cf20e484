"""What a command's user sees and does: the progress bar, one-line errors, and stopping it."""

import contextlib
import io
import math
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

from tcsr_lib.config import UserError

TIME_LEFT = "|{bar:8}| {remaining} left"  # a layout for `bar`
ENVIRONMENTS_OWN = "This error was raised by the environment."  # a note on an exception

# Besides Ctrl-C and SIGTERM: a closed terminal, SIGQUIT, and the warnings that schedulers send.
OTHER_STOPS = signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU


class Screen:
    """A stream that never fails. A run has to save whether or not anyone is still reading."""

    def __init__(self, stream: TextIO, patient: bool = True) -> None:
        self.stream = stream
        self.patient = patient  # whether to wait for a paused terminal or a full pipe
        self.encoding = stream.encoding
        self.fileno = stream.fileno

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a notebook's stream is no file
            if not self.patient and not select.select([], [self.fileno()], [], 0)[1]:
                return
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:  # what is left in its buffer would fail again, as Python exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())


def say(*lines: str) -> None:
    Screen(sys.stdout).write("".join(line + "\n" for line in lines))


def warn(text: str) -> None:
    Screen(sys.stderr).write(f"warning: {text}\n")


def figure(x: float, decimals: int = 1) -> str:
    """With so many decimals, or as many more as show three digits of a small number."""
    if x and math.isfinite(x) and x != round(x, decimals):
        decimals = max(decimals, min(12, 2 - math.floor(math.log10(abs(x)))))
    return f"{x:.{decimals}f}"


def cut_at(frames: int) -> str:
    return f"cut at {frames:,} frames" if frames else "cut at the environment's limit"


def bar(work: Any, layout: str, leave: bool = False, initial: int = 0) -> "tqdm[Any]":
    """A progress bar over `work`, which is a number of steps or the things to go through."""
    return tqdm(
        range(work) if isinstance(work, int) else work,
        bar_format=layout,
        leave=leave,
        initial=initial,
        file=Screen(sys.stderr, patient=False),
        mininterval=0.5 if sys.stderr.isatty() else 30,
        miniters=0,
        dynamic_ncols=True,
    )


def is_environments(error: BaseException) -> bool:
    return ENVIRONMENTS_OWN in getattr(error, "__notes__", [])


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):  # which is what most allocators raise, on either device
        signs = "out of memory|allocate memory|bad_alloc|ALLOC_FAILED|could not create a primitive$"
        return bool(re.search(signs, str(error)))
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def plain_errors(sizes: str = "the amount asked for") -> Iterator[None]:
    """End with one line, and no traceback, when the fault is not the program's.

    `sizes` names the flags that take the command's memory.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # so that any locale can show any name
    try:
        yield
    except (UserError, OSError) as error:
        if is_environments(error) and not isinstance(error, UserError):
            raise  # its author needs the traceback
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        Screen(sys.stderr).write("Interrupted.\n")
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(f"error: out of memory: lower {sizes}")
        raise


class Deadline:
    """It passes so many seconds from now, or with 0 never. It also passes at a deferred signal."""

    def __init__(self, seconds: float) -> None:
        self.end = time.monotonic() + (seconds or math.inf)
        self.signals: list[int] = []

    def left(self) -> float:
        return self.end - time.monotonic()

    def passed(self) -> bool:
        return bool(self.signals) or self.left() <= 0

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Only note the signals to stop, so that a run can stop where it is safe."""
        stops = []
        if threading.current_thread() is threading.main_thread():  # signals reach no other
            stops = [signal.SIGINT, signal.SIGTERM]
            # One that is ignored stays so, as SIGHUP is under nohup.
            stops += [stop for stop in OTHER_STOPS if signal.getsignal(stop) == signal.SIG_DFL]
        before = {stop: signal.signal(stop, lambda n, _: self.signals.append(n)) for stop in stops}
        try:
            yield
        finally:
            for stop, handler in before.items():
                signal.signal(stop, handler)
