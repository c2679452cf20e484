"""How much of its data's skill does each stage of XTRA keep? A row for each dataset in a folder.

    python experiments/teachers.py runs

A dataset keeps only clipped rewards, so its actions are played again for the scores of its games.
A game that is still going when its shard ends has no score, which leaves out the longest. So the
data's mean is given twice: of the games that ended, which is too low, and with the others' points
added to theirs, which is too high.
"""

import argparse
from pathlib import Path

import checkout  # noqa: F401
import torch

from tcsr_lib.agent import evaluate
from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import gyms
from tcsr_lib.show import tables, variants
from tcsr_lib.store.dataset import DESCRIPTION, Dataset
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import terminal
from tcsr_lib.system.speed import Speed

TITLES = ["", "games", "random", "the data", "source run", "teacher", "student", "gain kept"]


def dataset_scores(data: Dataset, source: Config) -> tuple[list[float], float]:
    """Of the games that end within a shard, and the others' points. `source` collected the data."""
    scores: list[float] = []
    others = 0.0
    E = data.shards // len(source.snapshot_updates)
    for snapshot in range(len(source.snapshot_updates)):
        shards = [data.read(snapshot * E + env) for env in range(E)]
        cap = min(source.max_frames, 12_000)
        games = gyms.start(source, range(E), cap, "dataset game", snapshot)
        frame = games.first_frame
        for t in range(data.shard_steps):
            if not torch.equal(frame, torch.stack([shard["frame"][t] for shard in shards])):
                raise UserError(f"{data.path} was not collected by the source run beside it")
            step = games.step(torch.tensor([games.ids.index(x["action"][t]) for x in shards]))
            scores += step.scores.values()
            frame = step.frame
        others += games.score.sum()
    return scores, others


def row(data: Dataset, runs: list[RunFolder]) -> list[str]:
    game = data.game
    sources = [run for run in runs if (run.config().method, run.config().game) == ("source", game)]
    if len(sources) != 1:
        raise UserError(f"{data.path} needs one finished source run, and has {len(sources)}")
    results = [run.result() for run in runs if run.datasets().get(game) == data.checksum]

    def means(method: str) -> list[float]:
        return [x.get("means", {}).get(game, x["mean"]) for x in results if x["method"] == method]

    source = sources[0].config().replace(device="cpu")
    chance = evaluate(source, Speed(), None, source.eval_max_frames).mean
    played, others = dataset_scores(data, source)
    in_data = [sum(played) / len(played), (sum(played) + others) / len(played)] if played else []
    kept = [
        f"{(student - chance) / (teacher - chance):.0%}"
        for teacher in means("teacher")
        for student in means("student")
        if teacher > chance
    ]
    figures = [chance], in_data, [sources[0].result()["mean"]], means("teacher"), means("student")
    cells = [[f"{x:.1f}" for x in each] for each in figures]
    return [game, str(len(played)), *(" / ".join(cell) or "-" for cell in [*cells, kept])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where --xtra put its stages")
    folder = parser.parse_args().folder
    with terminal.plain_errors():
        runs = [run for run in variants.find_runs([str(folder)]) if run.result()]
        datasets = [Dataset(file.parent) for file in sorted(folder.glob(f"*/{DESCRIPTION}"))]
        if not datasets:
            raise UserError(f"{folder} holds no dataset")
        terminal.say(tables.in_columns([TITLES, *(row(data, runs) for data in datasets)]))


if __name__ == "__main__":
    main()
