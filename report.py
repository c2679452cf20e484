"""From runs to the papers' table: scores per game, then human-normalised aggregates with their intervals."""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import config
import flags
import terminal
from atari import REFERENCES, XTRA_SCORES
from config import UserError
from files import reading
from run_folder import RunFolder

BENCHMARK = [game for game, reference in REFERENCES.items() if reference.tcsr is not None]
STAGES = "source", "teacher", "multigame", "student"
RESAMPLES = 10_000

# The statistics, as rliable (Agarwal et al., 2021) defines them. They take one array [..., runs] per game, so
# games may have unequal numbers of runs. Each game then still counts equally.
Scores = list[np.ndarray]


def game_means(scores: Scores) -> np.ndarray:
    return np.stack([runs.mean(-1) for runs in scores], -1)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs. Like rliable, it trims a quarter rounded down to whole runs."""
    pooled = np.concatenate(scores, -1)
    weight = np.concatenate([np.full(runs.shape[-1], 1 / runs.shape[-1] / len(scores)) for runs in scores])
    order, trim = pooled.argsort(-1), len(weight) // 4 / len(weight)
    kept = np.diff(weight[order].cumsum(-1).clip(trim, 1 - trim), prepend=trim)
    return (np.take_along_axis(pooled, order, -1) * kept).sum(-1) / (1 - 2 * trim)


def improvement(scores: Scores) -> np.ndarray:
    """The chance that a run of X beats a run of Y on a random game. `scores` has X's games, then Y's."""
    pairs = zip(scores[: len(scores) // 2], scores[len(scores) // 2 :], strict=True)
    return np.mean([np.sign(x[..., None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs], 0) / 2 + 0.5


AGGREGATES: dict[str, Callable[[Scores], np.ndarray]] = {
    "mean": lambda scores: game_means(scores).mean(-1),
    "median": lambda scores: np.median(game_means(scores), -1),
    "iqm": interquartile_mean,
    "optimality_gap": lambda scores: 1 - game_means([runs.clip(max=1) for runs in scores]).mean(-1),
}


def estimate(statistic: Callable[[Scores], np.ndarray], scores: Scores) -> dict[str, float | None]:
    """A statistic and its 95% interval by the stratified bootstrap, which redraws each game's runs apart."""
    low = high = None
    if max(map(len, scores)) > 1:
        random = np.random.default_rng(0)
        blocks = [
            statistic([random.choice(runs, (100, len(runs))) for runs in scores]) for _ in range(RESAMPLES // 100)
        ]
        low, high = np.percentile(blocks, [2.5, 97.5]).tolist()
    return {"value": float(statistic(scores)), "low": low, "high": high}


# Finding the runs.


class Protocol(NamedTuple):
    """Runs are compared only with others of the same protocol."""

    preset: str
    env_steps: int
    updates: int
    max_frames: int

    def __str__(self) -> str:
        return "preset {}, {:,} steps, {:,} updates, games cut at {:,} frames".format(*self)


class Run(NamedTuple):
    folder: RunFolder
    mean: float


Table = dict[str, dict[str, dict[int, Run]]]  # method, game, seed


def find_runs(paths: list[str]) -> list[RunFolder]:
    """Every run in or below `paths`, once however often it is reached."""
    found: dict[str, RunFolder] = {}
    for path in map(os.path.expanduser, paths):
        if not os.path.isdir(path):
            raise UserError(f"{path} is not a folder")
        seen = set()
        for place, folders, names in os.walk(path, followlinks=True):
            folders[:] = [] if (real := os.path.realpath(place)) in seen else sorted(folders)
            seen.add(real)
            if {"result.json", "config.json"} & set(names):
                found.setdefault(real, RunFolder(place))
    return list(found.values())


def gather(folders: list[RunFolder]) -> tuple[dict[Protocol, Table], list[str]]:
    """The benchmark's runs by protocol, and a note on each run that is left out."""
    tables: dict[Protocol, Table] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    notes = []
    for folder in folders:
        if folder.config_file.exists():
            folder.description()  # refuses a newer format
        if not (result := folder.result()):
            notes.append(f"Unfinished: {folder.path}")
            continue
        with reading(folder.result_file):
            method, game, seed = str(result["method"]), str(result["game"]), int(result["seed"])
            protocol = Protocol(str(result["preset"]), *(int(result[name]) for name in Protocol._fields[1:]))
            if not math.isfinite(result["mean"]):
                raise ValueError(f"its mean is {result['mean']}")
        if method in STAGES:
            notes.append(f"A {method} run, so not counted: {folder.path}")
        elif seed in (seeds := tables[protocol][method][game]):
            notes.append(
                f"Repeated, so not counted: {folder.path} has the method, game and seed of {seeds[seed][0].path}"
            )
        else:
            seeds[seed] = Run(folder, result["mean"])
    return tables, notes


def raw(seeds: dict[int, Run]) -> np.ndarray:
    return np.array([seeds[seed].mean for seed in sorted(seeds)])


def normalised(games: dict[str, dict[int, Run]]) -> dict[str, np.ndarray]:
    return {
        game: np.array([*map(REFERENCES[game].normalise, raw(games[game]))])
        for game in sorted(games)
        if game in REFERENCES
    }


def aggregates(table: Table) -> dict[str, dict[str, Any]]:
    scores = {method: list(normalised(table[method]).values()) for method in sorted(table)}
    return {m: {name: estimate(f, each) for name, f in AGGREGATES.items()} for m, each in scores.items() if each}


def pairs(table: Table) -> list[tuple[str, str, list[str]]]:
    """Each two methods, the plainer one second, and the games that both have played."""
    both = [(x, y, sorted(table[x].keys() & table[y].keys())) for x in sorted(table) for y in sorted(table) if x > y]
    return [pair for pair in both if pair[2]]


# Showing them.


def in_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def with_interval(figure: dict[str, Any]) -> str:
    return ("{value:.3f}" if figure["low"] is None else "{value:.3f} [{low:.3f}, {high:.3f}]").format(**figure)


def describe(table: Table) -> str:
    methods = sorted(table)
    rows = [
        ["game", *(f"{method} (runs)" for method in methods), "random", "human", "EfficientZero*", "TCSR*", "XTRA*"]
    ]
    for game in sorted({game for games in table.values() for game in games}):
        ours = [f"{raw(seeds).mean():.1f} ({len(seeds)})" if (seeds := table[m].get(game)) else "-" for m in methods]
        published = *REFERENCES.get(game, [None] * 4), XTRA_SCORES.get(game)
        rows.append([game, *ours, *("-" if score is None else f"{score:.1f}" for score in published)])
    lines = [in_columns(rows), "* as published, at full size", ""]

    rows = [["human-normalised [95%]", "games", "mean", "median", "IQM", "optimality gap"]]
    for method, figures in aggregates(table).items():
        rows.append([method, str(len(normalised(table[method]))), *map(with_interval, figures.values())])
    lines += [in_columns(rows), ""]
    for x, y, games in pairs(table):
        chance = estimate(improvement, [raw(table[method][game]) for method in (x, y) for game in games])
        lines.append(f"Probability that {x} improves on {y}: {with_interval(chance)}, over {len(games)} game(s)")
    return "\n".join(lines)


def gaps(table: Table) -> list[str]:
    """What each method's aggregates leave out."""
    notes = []
    for method, games in sorted(table.items()):
        lists = {
            "lacks these of the 26 games": [game for game in BENCHMARK if game not in games],
            "has one run, and so no spread for an interval, on": [game for game in games if len(games[game]) == 1],
            "has no human score to normalise by on": [game for game in games if game not in REFERENCES],
        }
        notes += [f"{method} {text}: {', '.join(sorted(names))}" for text, names in lists.items() if names]
    return notes


def plot(tables: dict[Protocol, Table], path: Path) -> None:
    import plots

    curves: dict[str, list[plots.Curve]] = defaultdict(list)
    gains = {}
    for protocol, table in sorted(tables.items()):
        caption = "\n{}, {:,} steps, {:,} updates, cap {:,}".format(*protocol)
        for method, games in sorted(table.items()):
            for game, seeds in games.items():
                for folder, _ in seeds.values():
                    if folder.log_file.exists():
                        curves[game + caption].append((method, folder.lines()))
        for x, y, both in pairs(table):
            a, b = normalised(table[x]), normalised(table[y])
            if gain := {game: float(a[game].mean() - b[game].mean()) for game in both if game in a}:
                gains[f"{x} minus {y}{caption}"] = gain
    if not curves and not gains:
        raise UserError("there is nothing to plot: these runs have no metrics.jsonl, and no two methods share a game")
    plots.save(plots.chart(dict(sorted(curves.items())), gains), path)


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders that hold them")
    parser.add_argument("--json", action="store_true", help="print the aggregates of one protocol as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw learning curves, gains per game and task weights")
    filters = {"preset": "--preset", "steps": "--steps", "updates": "--updates", "eval_max_frames": "--max-frames"}
    for name, flag in filters.items():
        parser.add_setting(config.FIELDS[name], flag, help="take only the runs with this")
    with terminal.plain_errors():
        given = parser.given(argv)
        tables, notes = gather(find_runs(given["runs"]))
        tables = {p: t for p, t in tables.items() if p == tuple(map(given.get, filters, p))}
        if not tables:
            raise UserError("; ".join([f"found no finished run to report in {', '.join(given['runs'])}", *notes[:3]]))
        if "json" in given and len(tables) > 1:
            choices = "; ".join(map(str, sorted(tables)))
            raise UserError(f"--json is for one protocol. Choose with {', '.join(filters.values())} among: {choices}")
        if "plot" in given:
            import plots

            plot(tables, plots.check_file(given["plot"]))
        for protocol, table in sorted(tables.items()):
            print(json.dumps(aggregates(table), indent=2) if "json" in given else f"== {protocol}\n{describe(table)}")
            print(*gaps(table), "", sep="\n", file=sys.stderr if "json" in given else sys.stdout)
        for note in notes:
            print(note, file=sys.stderr if "json" in given else sys.stdout)


if __name__ == "__main__":
    main()
