"""Running many runs side by side, one thread each, and keeping what they gave."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from checkout import ROOT

from tcsr_lib.config import UserError
from tcsr_lib.presets import PRESETS
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import files, terminal

LOG_LINES = 50  # about as many are kept, and every evaluation


def parser(about: str, name: str, games: list[str], seeds: list[int]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = made.add_argument
    add("--games", nargs="+", default=games, metavar="GAME")
    add("--seeds", nargs="+", default=seeds, type=int, metavar="N")
    add("--jobs", default=os.cpu_count(), type=int, metavar="N", help="runs at a time [the cores]")
    add("--preset", default="quick", choices=PRESETS)
    add("--results", default=f"results/{name}", type=Path, metavar="FOLDER")
    add("--runs", default=f"runs/{name}", type=Path, metavar="FOLDER", help="for the whole runs")
    return made


def train(out: Path, flags: list[str]) -> None:
    """What the run prints goes to a file beside its folder."""
    out.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, str(ROOT / "train.py"), *flags, "--out", str(out)]
    with open(f"{out}.out", "a") as printed:
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, stdout=printed, stderr=printed, env=one_thread, check=False)


def train_all(missing: dict[str, list[str]], args: argparse.Namespace) -> Iterator[str]:
    """Start or carry on each named run with its flags, and give its name once it is finished."""
    terminal.say(f"{len(missing)} runs are missing from {args.results}. See {args.runs} for them.")
    pool = ThreadPoolExecutor(max(1, args.jobs))
    jobs = {pool.submit(train, args.runs / name, flags): name for name, flags in missing.items()}
    failed = []
    try:
        for job in as_completed(jobs):
            job.result()
            if RunFolder(args.runs / jobs[job]).result():
                yield jobs[job]
            else:
                failed.append(jobs[job])
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, those under way save, and no more begin
    if failed:
        raise UserError(f"{len(failed)} runs did not finish: see {args.runs / failed[0]}.out")


def publish(path: Path, results: Path) -> None:
    """Keep a finished run's settings, thinned log and result."""
    run = RunFolder(path)
    copy = RunFolder(results / path.name)
    lines = run.lines()
    kept = lines[:: -max(1, len(lines) // LOG_LINES)]
    with files.writing(copy.log_file) as file:
        for line in lines:
            if line in kept or "eval_max_frames" in line:
                file.write(json.dumps(line).encode() + b"\n")
    files.write_json(copy.config_file, run.description() | {"out": ""})

    # The evaluation is all that comes between the last checkpoint and the result.
    seconds = run.result_file.stat().st_mtime - run.checkpoint_file.stat().st_mtime
    result = run.result() | {"evaluation_seconds": round(seconds)}
    files.write_json(copy.result_file, result)  # last, as it marks the copy whole
    terminal.say(f"{path.name}: {result['mean']:.1f}")
