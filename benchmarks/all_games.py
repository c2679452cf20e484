"""The 26 games with `quick`, with and without --tcsr: start or carry on whatever results/atari100k lacks.

    python benchmarks/all_games.py [--seeds 0 1] [--games Pong Qbert] [--jobs 2]

Each run has one thread. A game's two arms are published together, so both are from one machine and precision.
Run it from the top of the checkout. Other flags go to train.py.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measure  # noqa: F401

import atari
import files
import terminal
from config import UserError
from report import BENCHMARK
from run_folder import RunFolder

TRAIN = Path(__file__).resolve().parent.parent / "train.py"
ARMS = {"tcsr": ["--tcsr"], "efficientzero": []}
LOG_LINES = 50  # about as many are kept, and every evaluation


def train(out: Path, flags: Sequence[str]) -> bool:
    """Whether the run is finished. What it prints goes to a file beside its folder."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{out}.out", "a") as printed:
        command = [sys.executable, str(TRAIN), *flags, "--out", str(out)]
        subprocess.run(command, stdout=printed, stderr=printed, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False)
    return bool(RunFolder(out).result())


def publish(run: Path, results: Path) -> None:
    """Keep a finished run's settings, thinned log and result. The result goes last, as it marks the copy whole."""
    run_folder, copy = RunFolder(run), RunFolder(results / run.name)
    lines = run_folder.lines()
    kept = lines[:: -max(1, len(lines) // LOG_LINES)] + [line for line in lines if "eval_max_frames" in line]
    with files.writing(copy.log_file) as file:
        file.writelines(json.dumps(line).encode() + b"\n" for line in lines if line in kept)
    files.write_json(copy.config_file, run_folder.description() | {"out": ""})
    evaluating = run_folder.result_file.stat().st_mtime - run_folder.checkpoint_file.stat().st_mtime  # all between
    files.write_json(copy.result_file, (run_folder.result() or {}) | {"evaluation_seconds": round(evaluating)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.allow_abbrev = False
    parser.add_argument("--games", nargs="+", default=BENCHMARK, metavar="GAME")
    parser.add_argument("--seeds", nargs="+", default=[0], type=int, metavar="N")
    parser.add_argument("--jobs", default=os.cpu_count(), type=int, metavar="N", help="runs at a time [the cores]")
    parser.add_argument("--preset", default="quick", metavar="NAME")
    parser.add_argument("--results", default="results/atari100k", type=Path, metavar="FOLDER")
    parser.add_argument("--runs", default="runs/atari100k", type=Path, metavar="FOLDER", help="for whole runs")
    args, flags = parser.parse_known_args()
    with terminal.plain_errors(), ThreadPoolExecutor(max(1, args.jobs)) as pool:
        games, pairs, failed = [*dict.fromkeys(map(atari.find_game, args.games))], [], []
        for seed, game in ((seed, game) for seed in dict.fromkeys(args.seeds) for game in games):
            arms = {args.runs / f"{game}-{arm}-{args.preset}-s{seed}": more for arm, more in ARMS.items()}
            if not all(RunFolder(args.results / run.name).result() for run in arms):
                common = ["--game", game, "--seed", str(seed), "--preset", args.preset, *flags]
                pairs.append({run: pool.submit(train, run, common + more) for run, more in arms.items()})
        terminal.say(f"{2 * len(pairs)} runs are missing from {args.results}. Their output is in {args.runs}.")
        try:
            for pair in pairs:
                failed += (unfinished := [f"{run}.out" for run, job in pair.items() if not job.result()])
                for run in [] if unfinished else pair:
                    publish(run, args.results)
                    terminal.say(f"{run.name}: {(RunFolder(run).result() or {})['mean']:.1f}")
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, the runs under way save and no other begins
        if failed:
            raise UserError(f"{len(failed)} runs did not finish: see {failed[0]}")


if __name__ == "__main__":
    main()
