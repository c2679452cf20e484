"""Can XTRA's threshold of 0.1 be met? Gradient cosines at a fine-tuning run's latest checkpoint, with a control.

    python benchmarks/cosines.py RUN [--batch-sizes 64 256] [--draws 50]

The control is a second batch of the target game itself, which no source can be expected to beat. It is given once at
the size of a source's share, and once whole. For a moment in the middle of a run, stop it there or copy its folder.
"""

import argparse
import dataclasses

import measure  # noqa: F401
import torch
from torch import Tensor

import terminal
import xtra
from config import UserError
from replay import join
from report import in_columns
from run_folder import RunFolder
from speed import Speed, default_device, tune_process
from train import Trainer


def resume(path: str) -> Trainer:
    folder = RunFolder(path)
    cfg = dataclasses.replace(folder.config(), device=default_device(), search="auto")
    if not (cfg.xtra and cfg.mix_sources):
        raise UserError(f"{path} has no sources in its batches: give a run of --xtra")
    trainer = Trainer(cfg, Speed.choose(cfg))
    trainer.restore(folder.checkpoint())
    trainer.follow_schedules()
    return trainer


def cosines(trainer: Trainer, batch_size: int, draws: int) -> dict[str, Tensor]:
    """Each row's cosines [draws] with the gradient of a batch of the target game."""
    target, windows, game = trainer.replay, trainer.sources.windows, trainer.cfg.game
    share = batch_size // len(windows)
    rows = {f"{window.data.game}, {share}": (window.replay, share) for window in windows}
    rows |= {f"{game} itself, {count}": (target, count) for count in (share, batch_size)}
    parts, found = [(target, batch_size), *rows.values()], []
    if any(not 0 < count <= replay.size for replay, count in parts):
        raise UserError(f"this run's replays cannot fill a batch of {batch_size}, in shares of {share}")
    for draw in range(draws):
        torch.manual_seed(draw)
        batch = join([replay.sample(count, trainer.beta) for replay, count in parts])
        found.append(xtra.gradient_cosines(trainer.learner, trainer.speed, batch, [count for _, count in parts]))
    return dict(zip(rows, torch.stack(found).T, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--batch-sizes", nargs="+", default=[64, 256], type=int, metavar="N")
    parser.add_argument("--draws", default=50, type=int, metavar="N", help="batches of each size")
    args = parser.parse_args()
    with terminal.plain_errors():
        if args.draws < 2:
            raise UserError(f"--draws must be at least 2, not {args.draws}")
        tune_process()
        trainer = resume(args.run)
        rows = [[f"At update {trainer.update:,}: game, samples", "against", "mean cosine", "error", "above 0.1"]]
        for size in args.batch_sizes:
            for name, x in cosines(trainer, size, args.draws).items():
                error, eta = x.std() / len(x) ** 0.5, (x > 0.1).float().mean()
                rows.append([name, str(size), f"{x.mean():.3f}", f"{error:.3f}", f"{eta:.0%}"])
        terminal.say(in_columns(rows))


if __name__ == "__main__":
    main()
