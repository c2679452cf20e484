"""Does XTRA help? Two shooters, each fine-tuned from the other four, against the same network from scratch.

    python benchmarks/transfer.py [--games Assault] [--seeds 0] [--arms scratch xtra] [--jobs 2]

It starts or carries on whatever results/transfer lacks, a thread to each run, and prints the table of all that is
there. The ablations are run on the first game. Run it from the top of the checkout. Other flags go to train.py.
"""

import argparse
import os
import statistics
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import all_games
import numpy as np

import atari
import report
import terminal
from config import PRESETS, UserError, preset
from run_folder import RunFolder

ARMS = {"scratch": ["--all-actions"], "xtra": ["--xtra"]}
ABLATIONS = {"no-mix-sources": ["--xtra", "--no-mix-sources"], "no-task-weights": ["--xtra", "--no-task-weights"]}
Scores = dict[tuple[str, str], dict[int, dict[int, float]]]  # by game and arm, then seed, then steps


def quarter_way(name: str) -> int:
    """The update by which a preset has taken a quarter of its steps."""
    cfg = preset(name)
    return next(update + 1 for update in range(cfg.updates) if cfg.steps_due(update) >= cfg.steps / 4)


def read(results: Path, name: str) -> Scores:
    scores: Scores = defaultdict(dict)
    for arm in ARMS | ABLATIONS:
        for run in map(RunFolder, sorted(results.glob(f"*-{arm}-{name}-s*"))):
            if result := run.result():
                early = {line["env_steps"]: line["eval_score"] for line in run.lines() if "eval_score" in line}
                scores[result["game"], arm][result["seed"]] = early | {result["env_steps"]: result["mean"]}
    return scores


def ratio(scores: report.Scores) -> np.ndarray:
    """The mean over games of one arm's mean score over another's. `scores` are as in report.improvement."""
    means = report.game_means(scores)
    return (means[..., : len(scores) // 2] / means[..., len(scores) // 2 :]).mean(-1)


def table(scores: Scores) -> str:
    """Every seed at every evaluation, and each arm over the runs from scratch."""
    points = sorted({steps for seeds in scores.values() for run in seeds.values() for steps in run})
    rows = [["steps", *(f"{steps:,}" for steps in points)]]
    for game, arm in sorted(scores, key=lambda key: key[0]):
        seeds = dict(sorted(scores[game, arm].items()))
        rows += [[f"{game} {arm}, seed {seed}", *(f"{seeds[seed][x]:.1f}" for x in points)] for seed in seeds]
        rows.append(["  mean", *(f"{statistics.fmean(run[x] for run in seeds.values()):.1f}" for x in points)])
    for arm in "xtra", *ABLATIONS:
        games = [game for game, its_arm in scores if its_arm == arm and (game, "scratch") in scores]
        for among in [[game] for game in games] + [games] * (len(games) > 1):
            groups = [scores[game, each].values() for each in (arm, "scratch") for game in among]
            figures = (report.estimate(ratio, [np.array([run[x] for run in runs]) for runs in groups]) for x in points)
            rows.append([f"{arm} over scratch, {' and '.join(among)}", *map(report.with_interval, figures)])
    return report.in_columns(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.allow_abbrev, arms = False, ARMS | ABLATIONS
    parser.add_argument("--games", nargs="+", default=["Assault", "DemonAttack"], metavar="GAME")
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int, metavar="N")
    parser.add_argument("--arms", nargs="+", default=[*arms], choices=arms)
    parser.add_argument("--jobs", default=os.cpu_count(), type=int, metavar="N", help="runs at a time [the cores]")
    parser.add_argument("--preset", default="quick", choices=PRESETS)
    parser.add_argument("--results", default="results/transfer", type=Path, metavar="FOLDER")
    parser.add_argument("--runs", default="runs/transfer", type=Path, metavar="FOLDER", help="for whole runs")
    args, flags = parser.parse_known_args()
    flags += ["--preset", args.preset, "--eval-every", str(quarter_way(args.preset))]
    with terminal.plain_errors(), ThreadPoolExecutor(max(1, args.jobs)) as pool:
        games, missing, failed = [*map(atari.find_game, args.games)], {}, []
        for arm, game, seed in ((arm, game, seed) for arm in args.arms for game in games for seed in args.seeds):
            run = args.runs / f"{game}-{arm}-{args.preset}-s{seed}"
            if (arm in ARMS or game == games[0]) and not RunFolder(args.results / run.name).result():
                missing[run] = ["--game", game, "--seed", str(seed), *arms[arm], *flags]
        terminal.say(f"{len(missing)} runs are missing from {args.results}. Their output is in {args.runs}.")
        jobs = {pool.submit(all_games.train, run, its_flags): run for run, its_flags in missing.items()}
        try:
            for job in as_completed(jobs):
                failed += [] if job.result() else [jobs[job]]
                for done in (file.parent for file in args.runs.glob("*/result.json")):  # the earlier stages too
                    if not RunFolder(args.results / done.name).result():
                        all_games.publish(done, args.results)
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, the runs under way save and no other begins
        if failed:
            raise UserError(f"{len(failed)} runs did not finish: see {failed[0]}.out")
        terminal.say(table(read(args.results, args.preset)))


if __name__ == "__main__":
    main()
