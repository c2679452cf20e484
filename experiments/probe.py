"""Do the latents keep small moving things? A linear probe from a latent to the console's RAM.

    python experiments/probe.py RUN...            # adds a line for each run to results/probe.jsonl
    python experiments/probe.py                   # prints the table of that file

Every network is shown the same games of random play, and is unrolled along their actions. Each
unrolled step has a probe of its own, fitted on some games and scored on the others. The addresses
are from AtariARI (Anand et al., 2019).
"""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
import numpy as np
import torch
from ale_py import ALEInterface
from torch import Tensor

from tcsr import Learner, flatten
from tcsr_lib.config import UserError
from tcsr_lib.envs import atari, observations
from tcsr_lib.show.tables import in_columns
from tcsr_lib.store.run_folder import Json, load_run
from tcsr_lib.system import terminal

ADDRESSES = {  # a unit is a pixel of the 160 by 210 screen
    "Breakout": {"ball x": 99, "ball y": 101, "paddle x": 72},
    "Pong": {"ball x": 49, "ball y": 54, "paddle y": 51},
    "Boxing": {"player x": 32, "player y": 34, "opponent x": 33, "opponent y": 35},
}
UNROLL = 5
STEPS = 40_000  # of play, in whole games
PENALTIES = 10.0 ** torch.arange(-2, 6)


class Moment(NamedTuple):
    screen: np.ndarray  # [210, 160] grey, the brighter of the step's last two frames
    ram: np.ndarray
    action: int  # taken next, as an index into the game's own actions


def play(game: str, seed: int) -> Iterator[Moment]:
    """One game of random actions, each held for three steps on average so that things travel."""
    random = np.random.default_rng(seed)
    console = ALEInterface()
    console.setFloat("repeat_action_probability", 0)
    console.setInt("random_seed", seed)
    console.loadROM(atari.rom_file(game))
    actions = console.getMinimalActionSet()
    action = 0
    screens = [console.getScreenGrayscale()]
    while not console.game_over():
        if random.random() < 1 / 3:
            action = int(random.integers(len(actions)))
        yield Moment(np.max(screens[-2:], 0), console.getRAM(), action)
        screens = []
        for _ in range(atari.FRAME_SKIP):
            console.act(actions[action])
            screens.append(console.getScreenGrayscale())


def positions(game: str, ram: np.ndarray) -> dict[str, float]:
    """Where each thing is. A ball that is off the screen keeps an address, and is NaN here."""
    found = {name: float(ram[address]) for name, address in ADDRESSES[game].items()}
    if "ball x" in found:
        x = found["ball x"]
        y = found["ball y"]
        on_screen = {"Breakout": 0 < y < 186, "Pong": y > 0 and 48 < x < 205}
        if not on_screen[game]:
            found["ball x"] = found["ball y"] = np.nan
    return found


class Game(NamedTuple):
    frames: Tensor  # [T, H, W] uint8
    actions: Tensor  # [T]
    positions: Tensor  # [T, things]


@functools.lru_cache(1)
def record(game: str, size: int, steps: int) -> list[Game]:
    games: list[Game] = []
    down = observations.shrink(210, size)
    across = observations.shrink(160, size).T
    while sum(len(each.frames) for each in games) < steps or len(games) < 5:
        moments = list(play(game, seed=len(games) + 1))
        frames = np.array([(down @ each.screen @ across).round() for each in moments], np.uint8)
        actions = [each.action for each in moments]
        places = [list(positions(game, each.ram).values()) for each in moments]
        games.append(Game(*map(torch.tensor, (frames, actions, places))))
    return games


@torch.no_grad()
def unrolled(learner: Learner, games: list[Game]) -> tuple[Tensor, Tensor]:
    """ŝ_0..ŝ_K from every step [K + 1, B, features], and where things were [K + 1, B, things]."""
    stack = learner.sizes.stack
    latents = []
    places = []
    for game in games:
        now = torch.arange(stack - 1, len(game.frames) - UNROLL)
        ahead = now + torch.arange(UNROLL + 1)[:, None]
        observations = game.frames[now[:, None] + torch.arange(1 - stack, 1)] / 255
        imagined = learner.unroll(observations, game.actions[ahead[:-1]])
        latents.append(torch.stack([flatten(latent) for latent in imagined]))
        places.append(game.positions[ahead])
    return torch.cat(latents, 1), torch.cat(places, 1)


def probe_error(*parts: tuple[Tensor, Tensor]) -> float:
    """The mean absolute error of ridge regression, from inputs [B, features] to targets [B].

    The first part fits it, the second picks its penalty, and the third scores it.
    """
    (x, y), *held_out = ((x[y.isfinite()].double(), y[y.isfinite()].double()) for x, y in parts)
    mean = x.mean(0)
    scale = x.var(0).mean().sqrt().clamp(min=1e-12)
    x = (x - mean) / scale
    strength, basis = torch.linalg.eigh(x.T @ x)
    projected = basis.T @ (x.T @ (y - y.mean()))
    weights = basis @ (projected[:, None] / (strength[:, None] + PENALTIES))

    def error(inputs: Tensor, targets: Tensor) -> Tensor:
        predicted = (inputs - mean) / scale @ weights + y.mean()
        return (predicted - targets[:, None]).abs().mean(0)

    picking, scoring = itertools.starmap(error, held_out)
    return scoring[picking.argmin()].item()


def errors(learner: Learner, game: str, steps: int) -> dict[str, list[float]]:
    """Each thing's error at each unrolled step."""
    games = record(game, learner.sizes.frame_size, steps)
    fitted = games[0::5] + games[1::5] + games[2::5]
    parts = [unrolled(learner, each) for each in (fitted, games[3::5], games[4::5])]
    found: dict[str, list[float]] = {name: [] for name in ADDRESSES[game]}
    for (i, name), k in itertools.product(enumerate(found), range(UNROLL + 1)):
        found[name].append(round(probe_error(*((x[k], y[k, :, i]) for x, y in parts)), 2))
    return found


def table(lines: list[Json]) -> str:
    """The mean over the seeds, and at the first and last steps their range."""
    rows = [["error in pixels", "network", "seeds", *(f"step {k}" for k in range(UNROLL + 1))]]
    for game, things in ADDRESSES.items():
        for thing, network in itertools.product(things, ["untrained", "efficientzero", "tcsr"]):
            seeds = [
                x["errors"][thing] for x in lines if (x["game"], x["network"]) == (game, network)
            ]
            if seeds:
                steps = np.transpose(seeds)
                cells = [f"{step.mean():.1f}" for step in steps]
                for k in 0, UNROLL:
                    cells[k] += f" ({min(steps[k]):.1f}-{max(steps[k]):.1f})"
                rows.append([f"{game} {thing}", network, str(len(seeds)), *cells])
    return in_columns(rows)


def ratios(lines: list[Json]) -> list[str]:
    """TCSR's error over the other arm's. Each game and seed is a pair, with its things averaged."""
    found: dict[Any, Any] = {
        (x["network"], x["game"], x["preset"], x["seed"]): x["errors"] for x in lines
    }
    pairs = [
        (found["tcsr", *run], without)
        for (network, *run), without in found.items()
        if network == "efficientzero" and ("tcsr", *run) in found
    ]
    said = []
    for k in (0, UNROLL) if pairs else ():
        each = [statistics.geometric_mean(on[x][k] / off[x][k] for x in on) for on, off in pairs]
        said.append(
            f"Step {k}, error with TCSR over error without: {statistics.geometric_mean(each):.2f}"
            f" (from {min(each):.2f} to {max(each):.2f},"
            f" under 1 in {sum(x < 1 for x in each)} of {len(each)} pairs)"
        )
    return said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(ADDRESSES)}")
    parser.add_argument("--file", type=Path, default="results/probe.jsonl", help="of the errors")
    parser.add_argument("--steps", type=int, default=STEPS, help="of random play")
    args = parser.parse_args()
    with terminal.plain_errors():
        lines = []
        if args.file.exists():
            lines = [json.loads(line) for line in args.file.read_text().splitlines()]
        for cfg, trained, _ in [load_run(path, device="cpu") for path in args.runs]:
            if cfg.game not in ADDRESSES or not cfg.grey or cfg.shares_actions:
                games = ", ".join(ADDRESSES)
                raise UserError(f"the probe needs grey frames and the game's actions, in {games}")
            torch.manual_seed(cfg.seed_for("weights"))  # for the network that the run began with
            untrained = Learner(cfg.architecture, cfg.objective, trained.model.actions).eval()
            for network, learner in (cfg.method, trained), ("untrained", untrained):
                about = dict(game=cfg.game, network=network, preset=cfg.preset, seed=cfg.seed)
                if any(line.items() >= about.items() for line in lines):
                    terminal.say(f"{args.file} already has {cfg.game}, {network}, seed {cfg.seed}.")
                    continue
                lines.append(about | {"errors": errors(learner, cfg.game, args.steps)})
                with args.file.open("a") as file:
                    file.write(json.dumps(lines[-1]) + "\n")
        terminal.say(table(lines), *ratios(lines))


if __name__ == "__main__":
    main()
