"""The steps and minutes that `gym` takes to reach a mark, beside Stable-Baselines3's PPO and DQN.

    pip install stable-baselines3 sb3-contrib minigrid && python experiments/gym_race.py FILE

Each run has one thread, and becomes a line of FILE. Those already there are not run again.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from checkout import ROOT

from tcsr_lib.agent import evaluate
from tcsr_lib.config import preset
from tcsr_lib.envs import gyms
from tcsr_lib.show.tables import in_columns
from tcsr_lib.system.machine import hardware, tune_process
from tcsr_lib.system.speed import Speed
from tcsr_lib.system.terminal import figure
from train import Trainer

sys.path.append(str(ROOT / "examples"))

MARKS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -120,
    "catch:Catch-v0": 9,
    "FrozenLake-v1": 0.65,
    "Taxi-v4": 7,
    "grids:Empty8x8-v0": 0.9,
}
FOR_DQN = list(MARKS)[:3]  # its settings are for these
METHODS = ["gym", "PPO", "DQN"]
TITLES = ["environment", "method", "seed", "steps to mark", "minutes", "steps", "minutes", "score"]
EVERY = 2048  # steps between evaluations
EPISODES = 32  # in each
SECONDS = 300  # of training, after which Stable-Baselines3 is given up on

# DQN's defaults are for millions of Atari frames. These are RL Baselines3 Zoo's for CartPole-v1.
DQN: dict[str, Any] = dict(
    learning_rate=0.0023,
    batch_size=64,
    buffer_size=100_000,
    learning_starts=1000,
    target_update_interval=10,
    train_freq=256,
    gradient_steps=128,
    policy_kwargs={"net_arch": [256, 256]},
)
EXPLORING_STEPS = 8000
LAST_EPSILON = 0.04

# After each stretch of training: the steps so far, and an evaluation to call.
Stretches = Iterator[tuple[int, Callable[[], float]]]


def ours(env: str, seed: int) -> Stretches:
    """The same run as `train.py --env ENV --seed SEED` makes."""
    cfg = gyms.fit(preset("gym", env=env, seed=seed))
    speed = Speed.choose(cfg)
    trainer = Trainer(cfg, speed)
    due = EVERY
    while trainer.update < cfg.updates:
        if trainer.advance() and (trainer.steps >= due or trainer.update == cfg.updates):
            yield (
                trainer.steps,
                lambda: evaluate(cfg, speed, trainer.model, cfg.eval_max_frames).mean,
            )
            due = trainer.steps // EVERY * EVERY + EVERY


def theirs(method: str, env: str, seed: int) -> Stretches:
    import stable_baselines3 as sb3
    from sb3_contrib import MaskablePPO

    cfg = gyms.fit(preset("gym", env=env))

    def make() -> Any:
        task: Any = gym.make(cfg.env)
        if cfg.rows > 1:  # a board is too small for their convolutions
            task = gym.wrappers.FlattenObservation(task)
        if cfg.masked:  # Taxi
            taxi = task.unwrapped
            task.action_masks = lambda: taxi.action_mask(taxi.s)
        return task

    policy = "CnnPolicy" if cfg.colours else "MlpPolicy"
    settings = DQN if method == "DQN" else {}
    kind = MaskablePPO if cfg.masked else getattr(sb3, method)
    model: Any = kind(policy, make(), seed=seed, device="cpu", **settings)

    def epsilon(_: float) -> float:
        return max(LAST_EPSILON, 1 - model.num_timesteps / EXPLORING_STEPS)

    def score() -> float:
        games = gym.vector.SyncVectorEnv([make] * EPISODES)
        scores = np.zeros(EPISODES)
        playing = np.ones(EPISODES, bool)
        seen: Any
        seen, info = games.reset(seed=1000 * (seed + 1))
        while playing.any():
            masks = {"action_masks": info["action_mask"]} if cfg.masked else {}
            action, _ = model.predict(seen, deterministic=True, **masks)
            seen, reward, over, cut, info = games.step(action)
            scores += reward * playing
            playing &= ~(over | cut)
        return float(scores.mean())

    model.exploration_schedule = epsilon
    while True:
        model.learn(EVERY, reset_num_timesteps=False)
        yield model.num_timesteps, score


def race(method: str, env: str, seed: int) -> dict[str, Any]:
    """When an evaluation first reaches the mark, and how the run ends. Evaluating is not timed."""
    reached = None
    seconds = 0.0
    since = time.perf_counter()
    for steps, score in ours(env, seed) if method == "gym" else theirs(method, env, seed):
        seconds += time.perf_counter() - since
        if not reached and score() >= MARKS[env]:
            reached = {"steps": steps, "seconds": round(seconds, 1)}
        if method != "gym" and (reached or seconds > SECONDS):
            break
        since = time.perf_counter()
    run = dict(method=method, env=env, seed=seed, hardware=hardware("cpu"), reached=reached)
    return run | dict(steps=steps, seconds=round(seconds, 1), score=score())


def steps_and_minutes(point: dict[str, Any] | None) -> list[str]:
    return [f"{point['steps']:,}", f"{point['seconds'] / 60:.1f}"] if point else ["never", "-"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--envs", nargs="+", default=list(MARKS), choices=MARKS)
    args = parser.parse_args()
    tune_process()
    torch.set_num_threads(1)
    args.file.touch()
    rows = map(json.loads, args.file.read_bytes().splitlines())
    done = {(row["method"], row["env"], row["seed"]): row for row in rows}
    table = [TITLES]
    for env, method, seed in itertools.product(args.envs, args.methods, range(3)):
        if method == "DQN" and env not in FOR_DQN:
            continue
        row = done.get((method, env, seed))
        if not row:
            row = race(method, env, seed)
            with args.file.open("a") as file:
                print(json.dumps(row), file=file)
        times = steps_and_minutes(row["reached"]) + steps_and_minutes(row)
        table.append([env, method, str(seed), *times, figure(row["score"])])
    print(in_columns(table))


if __name__ == "__main__":
    main()
