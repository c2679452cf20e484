"""XTRA with eight sources: what a fine-tuning update costs, and memory at ten times the offline data.

The data is one real shard of random play, repeated under every game's name, and its labels are constants.
"""

import argparse
import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from bench import filled_trainer
from measure import DEVICE, isolated, peak_gigabytes, timed

import config
import dataset
import files
import xtra
from planner import Plan
from run_folder import RunFolder
from speed import Speed, hardware, tune_process
from stages import DIVERSE
from train import Trainer

SHARD_STEPS = config.preset("paper").shard_steps


def make_student(cfg: config.Config, shards: int) -> config.Config:
    """Datasets and their labels in the working folder, and the settings of a student of them."""
    player = dataclasses.replace(cfg, envs=1, steps=SHARD_STEPS, random_share=1, all_actions=True)
    trainer = Trainer(player, Speed())
    while trainer.steps < SHARD_STEPS:
        trainer.act()
    for file, names in ("shard.npz", dataset.ARRAYS), ("labels.npz", Plan._fields):
        files.write_arrays(Path(file), {name: getattr(trainer.replay, name)[:SHARD_STEPS] for name in names})
    about = {name: getattr(cfg, name) for name in config.FRAME_SETTINGS}
    about |= {"shards": shards, "shard_steps": SHARD_STEPS, "actions": trainer.games.minimal}
    Path("student/labels").mkdir(parents=True)
    for game in DIVERSE:
        with dataset.building(Path(game), about | {"game": game}):
            for shard in range(shards):
                os.link("shard.npz", dataset.shard_file(Path(game), shard))
                os.link("labels.npz", RunFolder("student").label_file(game, shard))
    return dataclasses.replace(cfg, game="+".join(DIVERSE), offline=DIVERSE, teachers=DIVERSE, out="student")


def update_costs(preset: str) -> dict[str, float]:
    """Seconds of learning: online, fine-tuning, and the extra of an update that measures the task weights."""
    tune_process()
    cfg = config.preset(preset, device=DEVICE, tcsr=True, window_steps=SHARD_STEPS, steps=4096)
    speed = Speed.choose(cfg)
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        student, folder = make_student(cfg, shards=2), RunFolder("student")
        with folder.lock():
            folder.begin(student, {}, {})
            folder.save(Trainer(student, Speed()).state())
        online = timed(filled_trainer(cfg, speed).fast_update)
        tuner = filled_trainer(dataclasses.replace(cfg, xtra=True, pretrained="student"), speed)
        tuner.sources.swap(0)
        measuring = timed(lambda: xtra.gradient_cosines(tuner.learner, speed, tuner.sample(), tuner.counts))
        return {"online": online, "fine-tuning": timed(tuner.fast_update), "measuring": measuring}


def scale(steps: int) -> dict[str, float]:
    """A student with `paper`'s frames, batch and windows but a tiny network, until every shard has had its turn."""
    tune_process()
    paper, shards = config.preset("paper"), round(steps / SHARD_STEPS)
    sizes: dict[str, Any] = {
        name: getattr(paper, name) for name in ("frame_size", "grey", "batch_size", "window_steps")
    }
    updates = 6 * (2 + shards // (paper.window_steps // SHARD_STEPS))
    sizes |= {"steps": paper.steps, "updates": updates, "target_every": 6, "dataset_passes": 1, "unroll": 1}
    cfg = config.preset("smoke", device=DEVICE, **sizes)
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        trainer, sampled = Trainer(make_student(cfg, shards), Speed(True)), set()

        def note(_: Any, inputs: tuple[dict[str, torch.Tensor]]) -> None:
            for window, positions in zip(
                trainer.sources.windows, inputs[0]["position"].split(trainer.counts), strict=True
            ):
                for slot in (positions // SHARD_STEPS).tolist():
                    sampled.add((window.data.game, window.order[range(slot, window.loaded, window.slots)[-1] % shards]))

        trainer.learner.register_forward_pre_hook(note)
        while trainer.update < updates:
            trainer.advance()
    return {"shards": shards * len(DIVERSE), "sampled": len(sampled), "peak GB": peak_gigabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper", choices=config.PRESETS, help="for the cost of an update")
    parser.add_argument("--only", choices=["cost", "memory"])
    args = parser.parse_args()
    print(f"On {hardware(DEVICE)}, with {len(DIVERSE)} sources:")
    if args.only != "memory":
        costs, cfg = isolated(update_costs, args.preset), config.preset(args.preset)
        share = sum(cfg.measurement_at(update)[0] > 0 for update in range(cfg.updates)) / cfg.updates
        costs["fine-tuning, with measuring"] = costs["fine-tuning"] + share * costs.pop("measuring")
        for name, seconds in costs.items():
            print(f"{cfg.preset} update, {name:<28}{seconds:>9.4g} s{seconds / costs['online']:>7.2f}x", flush=True)
    for steps in (100_000, 1_000_000) if args.only != "cost" else ():
        layout = "{:>9,} steps a game: {sampled:,} of {shards:,} shards sampled, peak {peak GB:.2f} GB"
        print(layout.format(steps, **isolated(scale, steps)), flush=True)


if __name__ == "__main__":
    main()
