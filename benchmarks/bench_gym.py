"""The steps and minutes that the `gym` preset takes to reach a mark, beside Stable-Baselines3's PPO and DQN.

    pip install stable-baselines3 && python benchmarks/bench_gym.py FILE

Each run has one thread, and becomes a line of FILE. Those already there are not run again.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from measure import isolated  # first: it puts the project on the import path

import config
import gyms
from report import in_columns
from speed import Speed, hardware, tune_process
from train import Trainer

sys.path.append(os.path.join(os.path.dirname(gyms.__file__), "examples"))

MARKS = {"CartPole-v1": 475, "Acrobot-v1": -120, "catch:Catch-v0": 9}
EVERY, EPISODES = 2048, 32  # steps between evaluations, and the games in each
SECONDS = 300  # of training, after which Stable-Baselines3 is given up on
# DQN's defaults are for millions of Atari frames. These are RL Baselines3 Zoo's, tuned for CartPole-v1.
DQN: dict[str, Any] = dict(learning_rate=0.0023, batch_size=64, buffer_size=100_000, learning_starts=1000)
DQN |= dict(target_update_interval=10, train_freq=256, gradient_steps=128, policy_kwargs={"net_arch": [256, 256]})
EXPLORING_STEPS, LAST_EPSILON = 8000, 0.04

Stretches = Iterator[tuple[int, Callable[[], float]]]  # after each: the steps so far, and an evaluation to call


def ours(env: str, seed: int) -> Stretches:
    """The same run as `train.py --env ENV --seed SEED` makes."""
    cfg = gyms.fit(config.preset("gym", env=env, seed=seed))
    trainer, due = Trainer(cfg, Speed.choose(cfg)), EVERY
    while trainer.update < cfg.updates:
        if trainer.advance() and (trainer.steps >= due or trainer.update == cfg.updates):
            yield trainer.steps, lambda: trainer.evaluate(cfg.eval_max_frames, [])[cfg.game].mean
            due = trainer.steps // EVERY * EVERY + EVERY


def theirs(method: str, env: str, seed: int) -> Stretches:
    import stable_baselines3 as sb3

    policy = "CnnPolicy" if len(gym.make(env).observation_space.shape or ()) == 3 else "MlpPolicy"
    model = getattr(sb3, method)(policy, gym.make(env), seed=seed, device="cpu", **DQN if method == "DQN" else {})
    model.exploration_schedule = lambda _: max(LAST_EPSILON, 1 - model.num_timesteps / EXPLORING_STEPS)  # DQN's

    def evaluate() -> float:
        games, scores, playing = gym.make_vec(env, EPISODES, "sync"), np.zeros(EPISODES), np.ones(EPISODES, bool)
        seen: Any = games.reset(seed=1000 * (seed + 1))[0]
        while playing.any():
            seen, reward, over, cut, _ = games.step(model.predict(seen, deterministic=True)[0])
            scores, playing = scores + reward * playing, playing & ~(over | cut)
        return float(scores.mean())

    while True:
        model.learn(EVERY, reset_num_timesteps=False)
        yield model.num_timesteps, evaluate


def race(method: str, env: str, seed: int) -> dict[str, Any]:
    """When an evaluation first reaches the mark, and how the run ends. Evaluations are not on the clock."""
    tune_process()
    torch.set_num_threads(1)
    row: dict[str, Any] = {"method": method, "env": env, "seed": seed, "hardware": hardware("cpu"), "reached": None}
    seconds, since, score = 0.0, time.perf_counter(), -math.inf
    for steps, evaluate in ours(env, seed) if method == "gym" else theirs(method, env, seed):
        seconds += time.perf_counter() - since
        if not row["reached"] and (score := evaluate()) >= MARKS[env]:
            row["reached"] = {"steps": steps, "seconds": round(seconds, 1)}
        if method != "gym" and (row["reached"] or seconds > SECONDS):
            break
        since = time.perf_counter()
    score = evaluate() if method == "gym" else score
    return row | {"steps": steps, "seconds": round(seconds, 1), "score": score}


def in_words(row: dict[str, Any]) -> list[str]:
    reached = row["reached"]
    first = [f"{reached['steps']:,}", f"{reached['seconds'] / 60:.1f}"] if reached else ["never", "-"]
    last = [f"{row['steps']:,}", f"{row['seconds'] / 60:.1f}", f"{row['score']:.1f}"]
    return [row["env"], row["method"], str(row["seed"]), *first, *last]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--methods", nargs="+", default=["gym", "PPO", "DQN"], choices=["gym", "PPO", "DQN"])
    args = parser.parse_args()
    args.file.touch()
    table = [["environment", "method", "seed", "steps to the mark", "minutes", "steps in all", "minutes", "score"]]
    for run in ((method, env, seed) for env in MARKS for method in args.methods for seed in range(3)):
        rows = map(json.loads, args.file.read_bytes().splitlines())
        if not (row := next((row for row in rows if (row["method"], row["env"], row["seed"]) == run), None)):
            row = isolated(race, *run)
            with args.file.open("a") as file:
                print(json.dumps(row), file=file)
        table.append(in_words(row))
    print(in_columns(table))


if __name__ == "__main__":
    main()
