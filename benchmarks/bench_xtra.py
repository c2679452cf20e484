"""What a fine-tuning update costs with eight sources.

The data is one real shard of random play under every game's name, and its labels are constants.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

from measure import DEVICE, timed

from bench import filled_trainer
from tcsr_lib import config, xtra
from tcsr_lib.envs.published import DIVERSE
from tcsr_lib.presets import PRESETS
from tcsr_lib.replay import LABELS
from tcsr_lib.store import compare, dataset
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import files
from tcsr_lib.system.machine import hardware, tune_process
from tcsr_lib.system.speed import Speed
from train import Trainer

STEPS = 512  # in that shard


def make_student(cfg: config.Config) -> None:
    """Put datasets in the working folder, and as much of a student as fine-tuning reads."""
    trainer = Trainer(cfg.replace(envs=1, steps=STEPS, random_share=1, all_actions=True), Speed())
    while trainer.steps < STEPS:
        trainer.act()
    shard = {name: getattr(trainer.replay, name)[:STEPS] for name in dataset.ARRAYS}
    labels = {name: getattr(trainer.replay, name)[:STEPS] for name in LABELS}
    about = {name: getattr(cfg, name) for name in compare.FRAME}
    about |= {"shards": 1, "shard_steps": STEPS, "actions": trainer.games.minimal}

    student = RunFolder("student")
    student.begin(cfg.replace(offline=DIVERSE), {}, {})
    for game in DIVERSE:
        with dataset.building(Path(game), about | {"game": game}):
            files.write_arrays(dataset.shard_file(Path(game), 0), shard)
        files.write_arrays(student.label_file(game, 0), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper", choices=PRESETS)
    cfg = config.preset(parser.parse_args().preset, device=DEVICE, tcsr=True, steps=4096)
    tune_process()
    speed = Speed.choose(cfg)
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        make_student(cfg)
        online = timed(filled_trainer(cfg, speed).fast_gradient_step)
        tuner = filled_trainer(cfg.replace(xtra=True, pretrained="student"), speed)
        tuner.sources.swap(0)
        batch = tuner.sample()
        measuring = timed(lambda: xtra.gradient_cosines(tuner.learner, speed, batch, tuner.counts))
        tuning = timed(tuner.fast_gradient_step)

    share = sum(cfg.measurement_at(update)[0] > 0 for update in range(cfg.updates)) / cfg.updates
    costs = {"online": online, "fine-tuning": tuning, "and measuring": tuning + share * measuring}
    print(f"A {cfg.preset} update on {hardware(DEVICE)}, with {len(DIVERSE)} sources:")
    for name, seconds in costs.items():
        print(f"{name:<16}{seconds:>9.4g} s{seconds / online:>7.2f}x")


if __name__ == "__main__":
    main()
