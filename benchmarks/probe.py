"""Do the latents keep small moving things? A linear probe from a frozen latent to positions in the console's RAM.

    python benchmarks/probe.py RUN...            # adds a line for each run to results/probe.jsonl
    python benchmarks/probe.py                   # prints the table of that file

Every network is shown the same games of random play, and is unrolled along their actions. Each unrolled step has a
probe of its own, fitted on some games and scored on the others. The addresses are from AtariARI (Anand et al., 2019).
"""

import argparse
import dataclasses
import functools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import measure  # noqa: F401
import numpy as np
import torch
from ale_py import ALEInterface, roms
from torch import Tensor

import atari
import gyms
import terminal
from config import Config, UserError
from report import in_columns
from run_folder import load_run
from tcsr import Learner, flatten

ADDRESSES = {  # a unit is a pixel of the 160 by 210 screen
    "Breakout": {"ball x": 99, "ball y": 101, "paddle x": 72},
    "Pong": {"ball x": 49, "ball y": 54, "paddle y": 51},
    "Boxing": {"player x": 32, "player y": 34, "opponent x": 33, "opponent y": 35},
}
UNROLL = 5
STEPS = 40_000  # of play, in whole games. Of every five, three fit the probe, one picks its penalty and one scores it
PENALTIES = 10.0 ** torch.arange(-2, 6)


class Moment(NamedTuple):
    screen: np.ndarray  # [210, 160] grey, the brighter of the step's last two frames
    ram: np.ndarray
    action: int  # taken next, as an index into the game's own actions


def play(game: str, seed: int) -> Iterator[Moment]:
    """One game of random actions, each held for three steps on average so that things travel."""
    console, random = ALEInterface(), np.random.default_rng(seed)
    console.setFloat("repeat_action_probability", 0)
    console.setInt("random_seed", seed)
    console.loadROM(Path(str(roms.get_rom_path(atari.ROMS[game]))))
    actions, action, screens = console.getMinimalActionSet(), 0, [console.getScreenGrayscale()]
    while not console.game_over():
        action = int(random.integers(len(actions))) if random.random() < 1 / 3 else action
        yield Moment(np.max(screens[-2:], 0), console.getRAM(), action)
        screens = []
        for _ in range(atari.FRAME_SKIP):
            console.act(actions[action])
            screens.append(console.getScreenGrayscale())


def positions(game: str, ram: np.ndarray) -> dict[str, float]:
    """Where each thing is. A ball that is off the screen keeps an address, and is NaN here."""
    found = {name: float(ram[address]) for name, address in ADDRESSES[game].items()}
    x, y = found.get("ball x", 0), found.get("ball y", 0)
    shown = 0 < y < 186 if game == "Breakout" else y > 0 and 48 < x < 205
    return {name: place if shown or "ball" not in name else np.nan for name, place in found.items()}


class Game(NamedTuple):
    frames: Tensor  # [T, H, W] uint8
    actions: Tensor  # [T]
    positions: Tensor  # [T, things]


@functools.lru_cache(1)
def record(game: str, size: int, steps: int) -> list[Game]:
    games: list[Game] = []
    down, across = gyms.shrink(210, size), gyms.shrink(160, size)
    while sum(len(each.frames) for each in games) < steps or len(games) < 5:
        moments = list(play(game, seed=len(games) + 1))
        frames = np.array([(down @ moment.screen @ across.T).round() for moment in moments], np.uint8)
        places = [list(positions(game, moment.ram).values()) for moment in moments]
        games.append(Game(*map(torch.tensor, (frames, [moment.action for moment in moments], places))))
    return games


@torch.no_grad()
def unrolled(learner: Learner, games: list[Game]) -> tuple[Tensor, Tensor]:
    """The latents ŝ_0..ŝ_K from every step [K + 1, B, features], and where things then were [K + 1, B, things]."""
    stack, latents, places = learner.cfg.stack, [], []
    for game in games:
        now = torch.arange(stack - 1, len(game.frames) - UNROLL)
        ahead = now + torch.arange(UNROLL + 1)[:, None]
        observations = game.frames[now[:, None] + torch.arange(1 - stack, 1)] / 255
        latents.append(torch.stack([*map(flatten, learner.unroll(observations, game.actions[ahead[:-1]]))]))
        places.append(game.positions[ahead])
    return torch.cat(latents, 1), torch.cat(places, 1)


def probe_error(fit: tuple[Tensor, Tensor], pick: tuple[Tensor, Tensor], score: tuple[Tensor, Tensor]) -> float:
    """The mean absolute error of ridge regression. Each part is inputs [B, features] and their targets [B]."""
    (x, y), *held_out = ((x[y.isfinite()].double(), y[y.isfinite()].double()) for x, y in (fit, pick, score))
    mean, scale = x.mean(0), x.var(0).mean().sqrt().clamp(min=1e-12)
    x = (x - mean) / scale
    strength, basis = torch.linalg.eigh(x.T @ x)
    weights = basis @ ((basis.T @ (x.T @ (y - y.mean())))[:, None] / (strength[:, None] + PENALTIES))
    picking, scoring = ((((a - mean) / scale @ weights + y.mean()) - b[:, None]).abs().mean(0) for a, b in held_out)
    return scoring[picking.argmin()].item()


def errors(learner: Learner, steps: int = STEPS) -> dict[str, list[float]]:
    """Each thing's error at each unrolled step."""
    games = record(learner.cfg.game, learner.cfg.frame_size, steps)
    parts = [unrolled(learner, each) for each in (games[0::5] + games[1::5] + games[2::5], games[3::5], games[4::5])]
    return {
        name: [round(probe_error(*((x[k], y[k, :, i]) for x, y in parts)), 2) for k in range(UNROLL + 1)]
        for i, name in enumerate(ADDRESSES[learner.cfg.game])
    }


def untrained(cfg: Config, actions: int) -> Learner:
    """The network that the run began with."""
    torch.manual_seed(cfg.seed_for("weights"))
    return Learner(dataclasses.replace(cfg, tcsr=False), actions).eval()


def table(lines: list[dict[str, Any]]) -> str:
    """The mean over the seeds, and at the first and last steps their range."""
    rows = [["error in pixels", "network", "seeds", *(f"step {k}" for k in range(UNROLL + 1))]]
    for game, things in ADDRESSES.items():
        for thing in things:
            for network in "untrained", "efficientzero", "tcsr":
                seeds = [line["errors"][thing] for line in lines if (line["game"], line["network"]) == (game, network)]
                cells = [
                    f"{statistics.fmean(step):.1f}" + f" ({min(step):.1f}-{max(step):.1f})" * (k in (0, UNROLL))
                    for k, step in enumerate(zip(*seeds, strict=True))
                ]
                rows += [[f"{game} {thing}", network, str(len(seeds)), *cells]] * bool(seeds)
    return in_columns(rows)


def ratios(lines: list[dict[str, Any]]) -> list[str]:
    """TCSR's error over the other arm's. Each game and seed is a pair, and a pair's things are averaged first."""
    without, added = (
        {(line["game"], line["preset"], line["seed"]): line["errors"] for line in lines if line["network"] == arm}
        for arm in ("efficientzero", "tcsr")
    )
    pairs = [(added[run], without[run]) for run in added if run in without]
    said = []
    for k in (0, UNROLL) if pairs else ():
        each = [statistics.geometric_mean(on[thing][k] / off[thing][k] for thing in on) for on, off in pairs]
        spread = f"from {min(each):.2f} to {max(each):.2f}, under 1 in {sum(x < 1 for x in each)} of {len(each)} pairs"
        said.append(f"Step {k}, error with TCSR over error without: {statistics.geometric_mean(each):.2f} ({spread})")
    return said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"a run or exported agent of {', '.join(ADDRESSES)}")
    parser.add_argument("--file", type=Path, default=Path("results/probe.jsonl"), help="where the errors are kept")
    parser.add_argument("--steps", type=int, default=STEPS, help="of random play")
    args = parser.parse_args()
    with terminal.plain_errors():
        lines = [json.loads(line) for line in args.file.read_text().splitlines()] if args.file.exists() else []
        for cfg, trained, _ in [load_run(path, device="cpu") for path in args.runs]:
            if cfg.game not in ADDRESSES or not cfg.grey or cfg.shares_actions:
                raise UserError(f"the probe needs grey frames and the game's own actions, in {', '.join(ADDRESSES)}")
            for network, learner in (cfg.method, trained), ("untrained", untrained(cfg, trained.model.actions)):
                about = {"game": cfg.game, "network": network, "preset": cfg.preset, "seed": cfg.seed}
                if any(line.items() >= about.items() for line in lines):
                    terminal.say(f"{args.file} already has {cfg.game}, {network}, seed {cfg.seed}.")
                    continue
                lines.append(about | {"errors": errors(learner, args.steps)})
                with args.file.open("a") as file:
                    file.write(json.dumps(lines[-1]) + "\n")
        terminal.say(table(lines), *ratios(lines))


if __name__ == "__main__":
    main()
