"""Time and memory at ten times the trees, and at ten times the replay."""

import argparse

from bench import filled_trainer
from bench_search import time_trivial
from measure import DEVICE, isolated, peak_gigabytes, seconds, timed

import config
from speed import Speed, hardware, tune_process


def trees(count: int) -> dict[str, float]:
    tune_process()
    before = peak_gigabytes()
    speed = Speed.choose(config.preset("paper", device=DEVICE))
    return {"search, s": time_trivial(count, speed), "added GB": peak_gigabytes() - before}


def replay(steps: int) -> dict[str, float]:
    tune_process()
    before = peak_gigabytes()
    cfg = config.preset("smoke", steps=steps, device=DEVICE)
    trainer = filled_trainer(cfg, Speed.choose(cfg))
    update = timed(trainer.learn)
    timed(
        lambda: trainer.target(trainer.replay.observations(0, cfg.sweep_size), trainer.replay.legal)
    )  # warms up the sweep

    def sweep() -> None:
        while trainer.replay.swept < trainer.replay.size:
            trainer.reanalyse(trainer.replay)

    return {"sweep, s": seconds(sweep), "update, s": update, "added GB": peak_gigabytes() - before}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"On {hardware(DEVICE)}:")
    for measure, size in (trees, 4096), (replay, 100_000):
        small, large = isolated(measure, size), isolated(measure, 10 * size)
        print(f"{measure.__name__:<12}{size:>12,}{10 * size:>12,}")
        for name in small:
            print(f"  {name:<10}{small[name]:>12.3f}{large[name]:>12.3f}{large[name] / small[name]:>8.1f}x", flush=True)


if __name__ == "__main__":
    main()
