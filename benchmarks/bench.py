"""The speed ladder: seconds per update and peak memory, with one more technique on each rung.

The bottom rung does the released EfficientZero's work per update, in plain float32 PyTorch. The top rung is what
train.py runs on this machine. Each rung is timed in a process of its own, after warming up.
"""

import argparse
import dataclasses
import json
import sys
from typing import Any

import torch
from measure import DEVICE, isolated, peak_gigabytes, timed  # first: it puts the project on the import path

import config
from clock import work
from mcts_kernel import search
from planner import snapshot
from speed import Speed, hardware, tune_process
from train import SAVED, Trainer

TECHNIQUES = {
    "channels_last": "channels-last",
    "bf16": "bf16",
    "folded": "folded BN",
    "fused": "fused optimiser",
    "kernel": "Triton search",
    "compiled": "torch.compile",
    "captured": "CUDA graphs",
}


def filled_trainer(cfg: config.Config, speed: Speed) -> Trainer:
    """A trainer whose whole replay is written, with one batch's worth of random play over and over."""
    trainer = Trainer(cfg, speed)
    replay = trainer.replay
    while replay.size < cfg.batch_size:
        trainer.act()
    played = replay.size
    for name in "frame", "elapsed", "reward", "terminal", *SAVED:
        for block in getattr(replay, name)[: cfg.capacity].split(played)[1:]:
            block.copy_(getattr(replay, name)[: len(block)])
    trainer.steps = replay.size = cfg.capacity
    replay.device_size.fill_(replay.size)
    return trainer


def reanalyse_as_released(trainer: Trainer, positions: int) -> None:
    """Every step of every sample is encoded for its value target, then encoded and searched for its policy target."""
    cfg, model = trainer.cfg, trainer.target.model
    batches = trainer.replay.observations(0, positions).split(cfg.batch_size)
    for batch in batches:
        model.observe(batch)
    latent, memory, _, logits = (torch.cat(parts) for parts in zip(*map(model.observe, batches), strict=True))
    options: dict[str, Any] = {"simulations": cfg.simulations, "discount": cfg.discount, "horizon": cfg.horizon}
    search(model.imagine, latent, memory, logits, kernel=False, **options)


def time_parts(trainer: Trainer, released: bool) -> dict[str, float]:
    """Seconds per update for each phase, averaged over a whole run."""
    cfg, replay, target = trainer.cfg, trainer.replay, trainer.target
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

    refreshes = 1 / cfg.acting_every + 1 / cfg.target_every
    parts = {"learning": timed(learn) + refreshes * timed(lambda: target.load(snapshot(trainer.model)))}
    if released:
        positions = cfg.batch_size * (cfg.unroll + 1)
        parts["reanalysis"] = timed(
            lambda: reanalyse_as_released(trainer, positions), lambda: reanalyse_as_released(trainer, 32)
        )
    else:
        parts["reanalysis"] = timed(sweep) * whole["sweeps"] / cfg.updates
    return parts | {"acting": timed(act) * whole["acting"] / cfg.updates}


def rung(preset: str, speed: Speed, tuned: bool, released: bool) -> dict[str, float]:
    if tuned:
        tune_process()
    parts = time_parts(filled_trainer(config.preset(preset, tcsr=True, device=DEVICE), speed), released)
    return {"seconds": sum(parts.values()), **parts, "peak_gb": peak_gigabytes()}


def ladder(top: Speed) -> list[tuple[str, Speed, bool, bool]]:
    """Each rung's name, and its arguments to `rung`. Techniques that train.py would not use here are left out."""
    speed = Speed()
    rungs = [
        ("baseline", speed, False, True),
        ("+ sweeps", speed, False, False),
        ("+ malloc and cuDNN tuning", speed, True, False),
    ]
    for name, title in TECHNIQUES.items():
        if getattr(top, name):
            speed = dataclasses.replace(speed, **{name: True})
            rungs.append((f"+ {title}", speed, True, False))
    return rungs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper", choices=config.PRESETS)
    parser.add_argument("--json", action="store_true", help="print one JSON object, and the table to stderr")
    args = parser.parse_args()
    cfg = config.preset(args.preset, device=DEVICE)
    table = sys.stderr if args.json else sys.stdout
    print(f"Preset {cfg.preset} with --tcsr on {hardware(DEVICE)}. Seconds per update:", file=table)
    print(
        f"{'':<26}{'total':>9}{'learning':>10}{'reanalysis':>12}{'acting':>9}{'speedup':>9}{'peak GB':>9}", file=table
    )
    rows: list[dict[str, Any]] = []
    for name, *arguments in ladder(Speed.choose(cfg)):
        rows.append(row := {"name": name} | isolated(rung, cfg.preset, *arguments))
        row["speedup"] = rows[0]["seconds"] / row["seconds"]
        layout = (
            "{name:<26}{seconds:>9.4g}{learning:>10.4g}{reanalysis:>12.4g}{acting:>9.3g}{speedup:>8.2f}x{peak_gb:>9.2f}"
        )
        print(layout.format(**row), file=table, flush=True)
    top = rows[-1]
    print(f"Projected for a whole run, without start-up: {top['seconds'] * cfg.updates / 60:,.1f} minutes", file=table)
    if args.json:
        summary = {"baseline_seconds": rows[0]["seconds"], "seconds": top["seconds"], "speedup": top["speedup"]}
        print(json.dumps(summary | {"preset": cfg.preset, "hardware": hardware(DEVICE), "ladder": rows}))


if __name__ == "__main__":
    main()
