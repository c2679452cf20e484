"""The time that `Agent.act` and a whole `eval.py` take, for each run or exported agent given."""

import argparse
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
from measure import seconds

from tcsr_lib import Agent
from tcsr_lib.store.run_folder import RunFolder

EVAL = Path(__file__).parent.parent / "eval.py"
STEPS = 300


def act_seconds(run: str) -> float:
    cfg = RunFolder(run).config()
    env = gym.make(cfg.env or f"ALE/{cfg.game}-v5")
    agent = Agent(run, env)
    observation, info = env.reset(seed=0)
    return statistics.median(seconds(partial(agent.act, observation, info)) for _ in range(STEPS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    for run in parser.parse_args().runs:
        command = [sys.executable, str(EVAL), run, "--max-frames", "2000"]
        whole = seconds(partial(subprocess.run, command, check=True, capture_output=True))
        print(f"{run}: Agent.act {1000 * act_seconds(run):.1f} ms, eval.py {whole:.1f} s")


if __name__ == "__main__":
    main()
