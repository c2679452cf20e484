"""A checkpoint at the end of a run's collection: its size, and the time to write it and to resume from it."""

import argparse
import functools
import tempfile

from measure import DEVICE, seconds, timed

import atari
import config
from run_folder import RunFolder
from speed import Speed, hardware, tune_process
from train import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper", choices=config.PRESETS)
    cfg = config.preset(parser.parse_args().preset, device=DEVICE, tcsr=True, random_share=1)
    tune_process()
    speed = Speed.choose(cfg)
    trainer = Trainer(cfg, speed)
    while trainer.steps < cfg.capacity:
        trainer.act()
    trainer.learn()  # only now has the optimiser any state
    with tempfile.TemporaryDirectory() as home, (folder := RunFolder(home)).lock():
        writing = timed(lambda: folder.save(trainer.state()))
        resuming = seconds(lambda: Trainer(cfg, speed).restore(folder.checkpoint()))
        megabytes = folder.checkpoint_file.stat().st_size / 1e6
    games = atari.Games(cfg, list(range(cfg.envs)), cfg.max_frames)
    buttons = trainer.replay.action[: trainer.steps].view(-1, cfg.envs).cpu().numpy()
    emulating = sum(seconds(functools.partial(games.emulator.step, row)) for row in buttons)
    print(f"On {hardware(DEVICE)}, a {cfg.preset} checkpoint of {trainer.steps:,} steps of {cfg.game}:")
    print(f"{megabytes:.1f} MB, written in {writing:.3f} s, resumed in {resuming:.1f} s")
    print(f"The emulator alone takes {emulating:.1f} s over as many steps")


if __name__ == "__main__":
    main()
