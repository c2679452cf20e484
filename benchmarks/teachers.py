"""How much of its data's skill does each stage of XTRA keep? A row for each dataset in a folder of stages.

    python benchmarks/teachers.py runs

A dataset keeps only clipped rewards, so its actions are played again for the scores of its games. A game that is
still going when its shard ends has no score, which leaves out the longest. So the data's mean is given twice: of the
games that ended, which is too low, and with the others' points added to theirs, which is too high.
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

import measure  # noqa: F401
import torch
from random_play import random_scores

import gyms
import report
import terminal
from config import Config, UserError
from dataset import DESCRIPTION, Dataset
from run_folder import RunFolder


def dataset_scores(data: Dataset, source: Config) -> tuple[list[float], float]:
    """Of the games that end within a shard, and the others' points. `source` is the run that collected the data."""
    scores, others, side_by_side = list[float](), 0.0, data.shards // len(source.snapshot_updates)
    for snapshot in range(len(source.snapshot_updates)):
        shards = [data.read(snapshot * side_by_side + env) for env in range(side_by_side)]
        games = gyms.start(source, range(side_by_side), min(source.max_frames, 12_000), "dataset game", snapshot)
        frame = games.first_frame
        for t in range(data.shard_steps):
            if not torch.equal(frame, torch.stack([shard["frame"][t] for shard in shards])):
                raise UserError(f"{data.path} was not collected by a run with seed {source.seed} and these settings")
            step = games.step(torch.tensor([games.ids.index(int(shard["action"][t])) for shard in shards]))
            scores, frame = [*scores, *step.scores.values()], step.frame
        others += games.score.sum()
    return scores, others


def row(data: Dataset, runs: list[RunFolder]) -> list[str]:
    offline = [run for run in runs if run.datasets().get(data.game) == data.checksum]
    sources = [run for run in runs if (run.config().method, run.config().game) == ("source", data.game)]
    if len(sources) != 1:
        raise UserError(f"{data.path} needs one finished source run of {data.game} beside it, and has {len(sources)}")

    def means(among: list[RunFolder], method: str) -> list[float]:
        results = (result for run in among if (result := run.result()) and result["method"] == method)
        return [result.get("means", {}).get(data.game, result["mean"]) for result in results]

    source = dataclasses.replace(sources[0].config(), device="cpu")
    (played, others), chance = dataset_scores(data, source), statistics.fmean(random_scores(source))
    teachers, students = means(offline, "teacher"), means(offline, "student")
    kept = [(student - chance) / (teacher - chance) for teacher in teachers for student in students if teacher > chance]
    in_data = [statistics.fmean(played), (sum(played) + others) / len(played)] if played else []
    figures = [chance], in_data, means(sources, "source"), teachers, students
    cells = [" / ".join(f"{x:.1f}" for x in each) or "-" for each in figures]
    return [data.game, str(len(played)), *cells, " / ".join(f"{share:.0%}" for share in kept) or "-"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where --xtra put its stages")
    folder = parser.parse_args().folder
    with terminal.plain_errors():
        runs = [run for run in report.find_runs([str(folder)]) if run.result()]
        if not (datasets := [Dataset(file.parent) for file in sorted(folder.glob(f"*/{DESCRIPTION}"))]):
            raise UserError(f"{folder} holds no dataset")
        titles = ["", "games in the data", "random", "the data", "source run", "teacher", "student", "gain kept"]
        terminal.say(report.in_columns([titles, *(row(data, runs) for data in datasets)]))


if __name__ == "__main__":
    main()
