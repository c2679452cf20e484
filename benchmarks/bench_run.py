"""The start of a real run of Breakout with --tcsr: its pace, its memory, and its projected total.

It has the whole run's schedules and replay. The first target network's updates, which compile and
capture, are timed apart from those of the next two.
"""

import argparse
import time

from measure import DEVICE, peak_gigabytes

from tcsr_lib import config, presets
from tcsr_lib.run.clock import PHASES, work
from tcsr_lib.system.machine import hardware, tune_process
from tcsr_lib.system.speed import Speed
from train import Trainer


def advance_to(update: int, trainer: Trainer) -> dict[str, float]:
    """Gives each phase's seconds so far."""
    while trainer.update < update:
        trainer.advance()
    trainer.pause()
    return dict(trainer.clock.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper", choices=presets.PRESETS)
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    tune_process()
    cfg = config.preset(args.preset, tcsr=True, device=DEVICE, compile=not args.no_compile)
    speed = Speed.choose(cfg)
    print(f"Preset {cfg.preset} on {hardware(DEVICE)}, with {speed}", flush=True)

    began = time.perf_counter()
    trainer = Trainer(cfg, speed)
    trainer.check_planners()
    warm = cfg.target_every
    seconds_before = advance_to(warm, trainer)
    print(f"Start-up and {warm} updates: {time.perf_counter() - began:.0f} s", flush=True)
    seconds = advance_to(3 * warm, trainer)

    total = 0.0
    for phase in PHASES:
        pieces = work(cfg, 3 * warm)[phase] - work(cfg, warm)[phase]
        pace = (seconds[phase] - seconds_before[phase]) / pieces
        whole = trainer.clock.whole[phase]
        total += pace * whole
        print(f"{phase:<9}{1000 * pace:>9.2f} ms x {whole:>7,} = {pace * whole / 60:.1f} minutes")
    print(f"Projected, without start-up and evaluation: {total / 60:.1f} minutes")
    print(f"Peak memory: {peak_gigabytes():.2f} GB")
    print(trainer.log_line())


if __name__ == "__main__":
    main()
