"""The CPU's path on one thread, beside an earlier release's: a preset with --tcsr, and the search alone.

    mkdir old && git archive 5b3eb3f | tar -x -C old && python benchmarks/bench_cpu.py old

The checkouts take turns, call by call, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import bench
import bench_search
import torch
from measure import seconds  # first: it puts the project on the import path

import atari
import config
import eval as evaluation
from speed import Speed, hardware, tune_process

CALLS = {
    "small": {"update": 60, "acting step": 60, "sweep's slice": 8, "evaluation": 3, "4 trees": 20, "256 trees": 20},
    "paper": {"update": 3, "update, BN pooled": 3, "acting step": 10, "sweep's slice": 2},
}


@functools.cache
def pieces(preset: str) -> dict[str, Callable[[], Any]]:
    tune_process()
    torch.set_num_threads(1)
    cfg = config.preset(preset, tcsr=True)
    trainer = bench.filled_trainer(cfg, speed := Speed.choose(cfg))
    replay = trainer.replay

    def learn() -> None:
        trainer.update = 1
        trainer.learn()

    def pooled() -> None:
        """A release that has no such setting always pools."""
        with contextlib.ExitStack() as stack:
            for part in cfg, trainer.learner.consistency, trainer.learner.change:
                stack.enter_context(mock.patch.dict(vars(part), batch_norm="pooled"))
            learn()

    def act() -> None:
        trainer.steps = replay.size = cfg.random_steps
        trainer.act()
        replay.size = cfg.capacity

    def sweep() -> None:
        replay.swept = 0
        trainer.reanalyse(replay)

    @functools.cache
    def started(seeds: tuple[int, ...], make: type[atari.Games] = atari.Games) -> atari.Games:
        return make(cfg, list(seeds), cfg.eval_max_frames)

    def uneven(_: config.Config, seeds: list[int], *__: Any) -> SimpleNamespace:
        """Four of the 32 games last 100 steps, and the rest are called over after 10. Their start-up is not counted."""
        games, steps = started(tuple(seeds)), itertools.count(1)
        long = [cfg.seed_for("evaluation game", i) for i in range(4)]

        def step(action: torch.Tensor) -> atari.Step:
            t = next(steps)
            over = [i for i, seed in enumerate(seeds) if t == (100 if seed in long else 10)]
            return games.step(action)._replace(scores=dict.fromkeys(over, 0.0))

        return SimpleNamespace(first_frame=games.first_frame, legal=games.legal, step=step)

    def evaluate() -> None:
        with mock.patch.object(atari, "Games", uneven), contextlib.redirect_stderr(io.StringIO()):
            evaluation.evaluate(cfg, speed, trainer.model, cfg.eval_max_frames)

    searches = {f"{trees} trees": bench_search.trivial(trees, Speed()) for trees in (4, 256)}
    parts = {"update": learn, "update, BN pooled": pooled, "acting step": act, "sweep's slice": sweep}
    return parts | {"evaluation": evaluate} | searches


def once(preset: str, name: str) -> float:
    return seconds(pieces(preset)[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path, help="a folder with the release")
    parser.add_argument("--preset", default="small", choices=CALLS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        workers = []
        for checkout in args.old, Path(__file__).parent.parent:
            os.environ["CHECKOUT"] = str(checkout.resolve())
            workers.append(stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))))
            workers[-1].submit(once, args.preset, "update").result()
        print(f"Median milliseconds on {hardware('cpu')}:\n{'':<20}{'old':>9}{'this':>9}  speedup")
        for name, calls in CALLS[args.preset].items():
            turns = [[worker.submit(once, args.preset, name).result() for worker in workers] for _ in range(calls)]
            old, new = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
            print(f"{name:<20}{old:>9.1f}{new:>9.1f}{old / new:>8.2f}x", flush=True)


if __name__ == "__main__":
    main()
