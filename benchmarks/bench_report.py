"""The report on 3,000 made-up runs: 25 games, 6 seeds, and 20 weights of the TCSR loss."""

import argparse
import dataclasses
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import seconds  # first: it puts the project on the import path

import config
import report
from atari import REFERENCES
from speed import hardware


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    random, protocol = np.random.default_rng(0), {"env_steps": 100_000, "max_frames": 108_000}
    with tempfile.TemporaryDirectory() as home:
        for i, (game, seed, weight) in enumerate(itertools.product(report.BENCHMARK[:25], range(6), range(20))):
            cfg = config.preset("paper", game=game, seed=seed, tcsr=True, tcsr_weight=weight / 10)
            settings, scores = dataclasses.asdict(cfg), REFERENCES[game].human * random.random(32)
            result = settings | protocol | {"method": cfg.method, "scores": scores.tolist(), "mean": scores.mean()}
            Path(home, str(i)).mkdir()
            Path(home, str(i), "config.json").write_text(json.dumps({"format": 1} | settings))
            Path(home, str(i), "result.json").write_text(json.dumps(result))
        command = [sys.executable, report.__file__, home]
        taken = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    print(f"On {hardware('cpu')}: {i + 1:,} runs reported in {taken:.1f} s, start-up included")


if __name__ == "__main__":
    main()
