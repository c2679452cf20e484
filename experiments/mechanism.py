"""Does TCSR make a better model? Train the model alone on one fixed replay, and see what it knows.

    python experiments/mechanism.py [--games Breakout] [--seeds 0] [--inputs plain]

`quick`'s encoder is handed the changes between frames, and finding those is TCSR's job. So the
model is trained both from that input and from plain frames, as in the paper. It learns rewards and
consistency from random play, with no search. Each missing line is added to results/mechanism.jsonl,
and the table of that file is printed.
"""

import argparse
import contextlib
import functools
import itertools
import json
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import torch
from torch import nn

import probe
from tcsr import Learner
from tcsr_lib.config import Config, preset
from tcsr_lib.replay import Replay
from tcsr_lib.show.tables import in_columns
from tcsr_lib.store.run_folder import Json
from tcsr_lib.system import machine, terminal
from tcsr_lib.system.speed import Speed
from train import Trainer

GAMES = ["Breakout", "Assault"]
INPUTS = ["plain", "changes"]
WEIGHTS = [0.0, 0.2, 2.0]  # of TCSR. At 0 it is left out
TRAINING_PLAY = 1000  # the seeds of the two replays
HELD_OUT_PLAY = 1001


def settings(game: str, steps: int) -> Config:
    return preset(
        "quick",
        game=game,
        steps=steps,
        random_share=1.0,
        unroll=probe.UNROLL,
        stored_latents=False,  # there are no searches to take them from
        value_weight=0.0,
        priority_exponent=0.0,
    )


@functools.lru_cache(2)
def random_play(game: str, steps: int, seed: int) -> Replay:
    with contextlib.closing(Trainer(settings(game, steps).replace(seed=seed), Speed())) as trainer:
        while trainer.steps < trainer.cfg.capacity:
            trainer.act()
    return trainer.replay


def train_alone(cfg: Config, replay: Replay, inputs: str) -> Learner:
    """A run's updates, without its acting and its sweeps."""
    with contextlib.closing(Trainer(cfg, Speed.choose(cfg))) as trainer:
        if inputs == "plain":
            trainer.model.representation[0] = nn.Identity()
        trainer.replays = [replay]
        while trainer.update < cfg.updates:
            trainer.learn()
    return trainer.learner.eval()


@torch.no_grad()
def reward_errors(learner: Learner, replay: Replay) -> list[float]:
    """At steps 1..K: the squared error, over that of always guessing the mean reward."""
    torch.manual_seed(0)
    guesses = []
    batches = [replay.batch(part) for part in torch.arange(replay.size).split(256)]
    for batch in batches:
        latent, memory, *_ = learner.model.observe(batch.frames[:, : learner.sizes.stack])
        rewards = []
        for action in batch.action:
            latent, memory, reward, *_ = learner.model.imagine(latent, memory, action)
            rewards.append(reward)
        guesses.append(torch.stack(rewards))

    guess = torch.cat(guesses, 1)  # [K, positions]
    truth = torch.cat([batch.prefix for batch in batches], 1)
    played = torch.cat([batch.alive[:-1] for batch in batches], 1)
    errors = []
    for k in range(len(guess)):
        real = truth[k, played[k]]
        error = (guess[k, played[k]] - real).square().mean() / real.var(correction=0)
        errors.append(round(error.item(), 3))
    return errors


def measure(about: Json) -> Json:
    """Each thing's error at steps 0..K, in pixels, and the reward's at steps 1..K."""
    game = about["game"]
    steps = about["steps"]
    cfg = settings(game, steps).replace(
        seed=about["seed"],
        updates=about["updates"],
        tcsr=about["weight"] > 0,
        tcsr_weight=about["weight"],
    )
    learner = train_alone(cfg, random_play(game, steps, TRAINING_PLAY), about["inputs"])
    errors = {"reward": reward_errors(learner, random_play(game, steps // 2, HELD_OUT_PLAY))}
    if game in probe.ADDRESSES:
        errors |= probe.errors(learner, game, steps)
    return errors


def table(lines: list[Json]) -> str:
    """The mean over the seeds, and at the last step their range."""
    groups: dict[tuple[str, str, str, float], list[list[float]]] = {}
    for line in lines:
        for thing, errors in line["errors"].items():
            key = line["game"], thing, line["inputs"], line["weight"]
            groups.setdefault(key, []).append(errors)

    rows = [["error", "input", "TCSR", "seeds", *(f"step {k}" for k in range(probe.UNROLL + 1))]]
    for (game, thing, inputs, weight), seeds in sorted(groups.items()):
        steps = np.transpose(seeds)
        cells = [f"{step.mean():.2f}" for step in steps]
        cells[-1] += f" ({min(steps[-1]):.2f}-{max(steps[-1]):.2f})"
        if thing == "reward":
            cells.insert(0, "")
        rows.append([f"{game} {thing}", inputs, f"{weight:g}", str(len(seeds)), *cells])
    return in_columns(rows)


def read(file: Path, wanted: Json) -> list[Json]:
    """The lines that have all that is `wanted`."""
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return [line for line in lines if line.items() >= wanted.items()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--games", nargs="+", default=GAMES, choices=GAMES)
    add("--inputs", nargs="+", default=INPUTS, choices=INPUTS)
    add("--seeds", nargs="+", default=[0, 1, 2], type=int, metavar="N")
    add("--steps", default=40_000, type=int, metavar="N", help="of random play")
    add("--updates", default=3000, type=int, metavar="N")
    add("--file", default="results/mechanism.jsonl", type=Path, help="of the errors")
    args = parser.parse_args()
    size = {"steps": args.steps, "updates": args.updates}

    with terminal.plain_errors():
        machine.tune_process()
        args.file.parent.mkdir(parents=True, exist_ok=True)
        for game, seed, inputs, weight in itertools.product(
            args.games, args.seeds, args.inputs, WEIGHTS
        ):
            about = {"game": game, "inputs": inputs, "weight": weight, "seed": seed} | size
            if not read(args.file, about):
                line = about | {"hardware": machine.hardware("cpu"), "errors": measure(about)}
                with args.file.open("a") as file:
                    file.write(json.dumps(line) + "\n")
        terminal.say(table(read(args.file, size)))


if __name__ == "__main__":
    main()
