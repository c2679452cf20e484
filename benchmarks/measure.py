"""Timing and memory for the benchmarks. Importing this also lets them import the project."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENOUGH_SECONDS = 1 if DEVICE == "cuda" else 12  # of timing one thing


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def timed(function: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> float:
    """The median seconds of a call, over up to 15 calls after warming up."""
    for _ in range(4 if DEVICE == "cuda" else 1):  # a GPU compiles and captures in its first calls
        seconds(warm_up or function)
    times: list[float] = []
    while len(times) < 15 and sum(times) < ENOUGH_SECONDS:
        times.append(seconds(function))
    return statistics.median_low(times)


def peak_gigabytes() -> float:
    """The most that this process has held: on a GPU, reserved by PyTorch; on a CPU, resident."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_reserved() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def isolated[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it in a new process, so that its peak memory and its settings are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
