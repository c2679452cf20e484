"""The speed ladder: seconds per update and peak memory, with one more technique on each rung.

The bottom rung does the released EfficientZero's work per update, in plain float32 PyTorch. The top
rung is what train.py runs on this machine. Each is timed in a process of its own, after warming up.
"""

import argparse
import dataclasses
import json
import sys
from typing import Any, NamedTuple

import torch
from measure import DEVICE, isolated, peak_gigabytes, timed

from mcts_kernel import search
from tcsr_lib import config, presets
from tcsr_lib.planner import Plan, snapshot
from tcsr_lib.run.clock import work
from tcsr_lib.store import dataset
from tcsr_lib.system.machine import hardware, tune_process
from tcsr_lib.system.speed import Speed
from train import Trainer

TECHNIQUES = {
    "channels_last": "channels-last",
    "bf16": "bf16",
    "folded": "folded BN",
    "fused": "fused optimiser",
    "kernel": "Triton search",
    "compiled": "torch.compile",
    "captured": "CUDA graphs",
}
HEADING = "                              total  learning  reanalysis   acting  speedup  peak GB"
ROW = (
    "{name:<26}{seconds:>9.4g}{learning:>10.4g}{reanalysis:>12.4g}{acting:>9.3g}"
    "{speedup:>8.2f}x{peak_gb:>9.2f}"
)


class Rung(NamedTuple):
    name: str
    speed: Speed
    tuned: bool = True  # by `tune_process`
    sweeps: bool = True  # or else it reanalyses as the released program does


def ladder(top: Speed) -> list[Rung]:
    """Techniques that train.py would not use here are left out."""
    speed = Speed()
    rungs = [
        Rung("baseline", speed, tuned=False, sweeps=False),
        Rung("+ sweeps", speed, tuned=False),
        Rung("+ malloc and cuDNN tuning", speed),
    ]
    for name, title in TECHNIQUES.items():
        if getattr(top, name):
            speed = dataclasses.replace(speed, **{name: True})
            rungs.append(Rung(f"+ {title}", speed))
    return rungs


def filled_trainer(cfg: config.Config, speed: Speed) -> Trainer:
    """A trainer whose whole replay is written, with one batch of random play over and over."""
    trainer = Trainer(cfg, speed)
    replay = trainer.replay
    while replay.size < cfg.batch_size:
        trainer.act()
    for name in *dataset.ARRAYS, *Plan._fields, "acted_policy", "priority":
        played, *blocks = getattr(replay, name)[: cfg.capacity].split(replay.size)
        for block in blocks:
            block.copy_(played[: len(block)])
    trainer.steps = replay.size = cfg.capacity
    replay.device_size.fill_(replay.size)
    return trainer


def reanalyse_as_released(trainer: Trainer, positions: int) -> None:
    """Each position is encoded for its value target, then encoded and searched for its policy's."""
    cfg = trainer.cfg
    model = trainer.target.model
    batches = trainer.replay.observations(0, positions).split(cfg.batch_size)
    for batch in batches:
        model.observe(batch)
    latent, memory, _, logits = map(torch.cat, zip(*map(model.observe, batches), strict=True))
    rules = {name: getattr(cfg, name) for name in ("simulations", "discount", "horizon")}
    search(model.imagine, latent, memory, logits, kernel=False, **rules)


def time_rung(preset: str, rung: Rung) -> dict[str, float]:
    """Seconds per update for each phase, averaged over a whole run."""
    if rung.tuned:
        tune_process()
    cfg = config.preset(preset, tcsr=True, device=DEVICE)
    trainer = filled_trainer(cfg, rung.speed)
    replay = trainer.replay
    whole = work(cfg, cfg.updates)

    def learn() -> None:
        trainer.update = 0  # refreshes are timed apart
        trainer.learn()

    def act() -> None:
        trainer.steps = replay.size = cfg.random_steps
        trainer.act()

    def sweep() -> None:
        replay.swept = 0
        trainer.reanalyse(replay)

    refresh = timed(lambda: trainer.target.load(snapshot(trainer.model)))
    learning = timed(learn) + refresh / cfg.acting_every + refresh / cfg.target_every
    if rung.sweeps:
        reanalysis = timed(sweep) * whole["sweeps"] / cfg.updates
    else:
        reanalysis = timed(
            lambda: reanalyse_as_released(trainer, cfg.batch_size * (cfg.unroll + 1)),
            warm_up=lambda: reanalyse_as_released(trainer, 32),
        )
    acting = timed(act) * whole["acting"] / cfg.updates
    parts = {"learning": learning, "reanalysis": reanalysis, "acting": acting}
    return {"seconds": sum(parts.values()), **parts, "peak_gb": peak_gigabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper", choices=presets.PRESETS)
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to stderr")
    args = parser.parse_args()
    cfg = config.preset(args.preset, device=DEVICE)
    table = sys.stderr if args.json else sys.stdout
    print(f"Preset {cfg.preset} with --tcsr on {hardware(DEVICE)}, seconds per update:", file=table)
    print(HEADING, file=table)
    rows: list[dict[str, Any]] = []
    for rung in ladder(Speed.choose(cfg)):
        rows.append({"name": rung.name} | isolated(time_rung, cfg.preset, rung))
        top = rows[-1]
        top["speedup"] = rows[0]["seconds"] / top["seconds"]
        print(ROW.format(**top), file=table, flush=True)
    minutes = top["seconds"] * cfg.updates / 60
    print(f"Projected for a whole run, without start-up: {minutes:,.1f} minutes", file=table)
    if args.json:
        summary = {
            "baseline_seconds": rows[0]["seconds"],
            "seconds": top["seconds"],
            "speedup": top["speedup"],
            "preset": cfg.preset,
            "hardware": hardware(DEVICE),
            "ladder": rows,
        }
        print(json.dumps(summary))


if __name__ == "__main__":
    main()
