"""From runs to the papers' table: scores per game, then human-normalised aggregates with their intervals."""

import csv
import io
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import files
import flags
import terminal
from atari import NAMES, PUBLISHED, REFERENCES, TABLE_1, XTRA_SCORES, spelling
from config import FIELDS, UserError, as_typed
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
    cut = len(weight) // 4
    if weight.min() == weight.max():  # the usual case, and several times quicker
        return np.sort(pooled)[..., cut : len(weight) - cut].mean(-1)
    order, trim = pooled.argsort(-1), cut / len(weight)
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


def estimates(statistics: dict[str, Callable[[Scores], np.ndarray]], scores: Scores) -> dict[str, dict[str, Any]]:
    """Statistics and their 95% intervals by the stratified bootstrap, which redraws each game's runs apart."""
    random, spread = np.random.default_rng(0), max(map(len, scores)) > 1
    values = defaultdict(list)
    for _ in range(RESAMPLES // 500 if spread else 0):
        draws = [random.choice(runs, (500, len(runs))) for runs in scores]
        for name, statistic in statistics.items():
            values[name].append(statistic(draws))
    ends = {name: np.percentile(values[name], [2.5, 97.5]).tolist() if spread else [None] * 2 for name in statistics}
    return {name: {"value": float(statistics[name](scores)), "low": a, "high": b} for name, (a, b) in ends.items()}


def estimate(statistic: Callable[[Scores], np.ndarray], scores: Scores) -> dict[str, float | None]:
    return estimates({"": statistic}, scores)[""]


def difference(statistic: Callable[[Scores], np.ndarray]) -> Callable[[Scores], np.ndarray]:
    """X's statistic less Y's, for `scores` as in `improvement`."""
    return lambda scores: statistic(scores[: len(scores) // 2]) - statistic(scores[len(scores) // 2 :])


class Protocol(NamedTuple):
    preset: str
    env_steps: int
    updates: int
    max_frames: int

    def __str__(self) -> str:
        return "preset {}, {:,} steps, {:,} updates, games cut at {:,} frames".format(*self)


class Run(NamedTuple):
    folder: RunFolder
    mean: float
    variant: tuple[str, ...] = ()  # its differences from the preset, in words


Table = dict[str, dict[str, dict[int, Run]]]  # the variant's name, game, seed
Tables = dict[Protocol, Table]


def find_runs(paths: list[str]) -> list[RunFolder]:
    """Every run in or below `paths`, once however often it is reached."""
    found, seen = [], set()
    for path in map(os.path.expanduser, paths):
        if not os.path.isdir(path):
            raise UserError(f"{path} is not a folder")
        for place, folders, names in os.walk(path, followlinks=True):
            folders[:] = [] if (real := os.path.realpath(place)) in seen else sorted(folders)
            if real not in seen and {"result.json", "config.json"} & set(names):
                found.append(RunFolder(place))
            seen.add(real)
    return found


def read(folder: RunFolder) -> tuple[Protocol, str, str, int, Run] | str:
    """A run with its protocol, method, game and seed, or else why it does not count."""
    if folder.is_foreign():
        return f"Not counted, as its config.json is not a run's: {folder.path}"
    if not (result := folder.result()):
        return f"Unfinished: {folder.path}"
    with files.reading(folder.result_file):
        method, game, seed = str(result["method"]).strip().lower(), str(result["game"]), int(result["seed"])
        if not math.isfinite(mean := result["mean"]):
            raise ValueError(f"its mean is {mean}")
        actual = float(np.mean(result.get("scores", mean)))
        protocol = Protocol(str(result["preset"]), *(int(result[name]) for name in Protocol._fields[1:]))
    if not math.isclose(actual, mean, rel_tol=1e-3, abs_tol=0.051):  # it may have been rounded
        return f"Not counted, as its mean is {mean:g} but its scores' is {actual:g}: {folder.path}"
    if method in STAGES:
        return f"A {method} run, so not counted: {folder.path}"
    try:
        run = Run(folder, mean, tuple(as_typed(*change) for change in folder.variant().items()))
    except UserError as error:  # such as a preset that this version does not have
        return f"Not counted, as its settings cannot be read: {error}"
    return protocol, method, game if "env" in result else NAMES.get(spelling(game), game), seed, run


def gather(folders: list[RunFolder]) -> tuple[Tables, list[str]]:
    pools: dict[tuple[Protocol, str], dict[tuple[str, ...], Any]] = defaultdict(lambda: defaultdict(dict))
    found = list(map(read, folders))
    notes = [each for each in found if isinstance(each, str)]
    for protocol, method, game, seed, run in (each for each in found if not isinstance(each, str)):
        first = pools[protocol, method][run.variant].setdefault(game, {}).setdefault(seed, run).folder.path
        if first != run.folder.path:
            notes.append(f"Repeated, so not counted: {run.folder.path} has the settings, game and seed of {first}")

    tables: Tables = defaultdict(dict)
    for (protocol, method), variants in pools.items():  # each is named by what sets it apart from its method's others
        common = set.intersection(*map(set, variants))
        for variant, games in variants.items():
            tables[protocol][" ".join([method, *(word for word in variant if word not in common)])] = games
    return tables, notes


def raw(seeds: dict[int, Run]) -> np.ndarray:
    return np.array([seeds[seed].mean for seed in sorted(seeds)])


def normalised(games: dict[str, dict[int, Run]]) -> dict[str, np.ndarray]:
    known = sorted(games.keys() & REFERENCES)
    return {game: np.array([*map(REFERENCES[game].normalise, raw(games[game]))]) for game in known}


def shared_games(table: Table) -> list[str]:
    """The games with a human score that every variant has played, if it has played any."""
    played = [games.keys() & REFERENCES for games in table.values()]
    return sorted(set.intersection(*filter(None, played))) if any(played) else []


def aggregates(table: Table) -> dict[str, dict[str, Any]]:
    """Each variant's, over the games that all share. If they share none, over its own."""
    shared, scores = shared_games(table), {name: normalised(table[name]) for name in sorted(table)}
    return {name: estimates(AGGREGATES, [s[game] for game in shared or s]) for name, s in scores.items() if s}


def pairs(table: Table, baseline: str = "") -> list[tuple[str, str, list[str]]]:
    """Each variant against the baseline and its plain method, and methods against each other, with their games."""
    names = sorted(table, key=lambda name: (name != baseline, " " in name, name))
    wanted = [(x, y) for i, x in enumerate(names) for y in names[:i] if " " not in x or y in (names[0], x.split()[0])]
    return [(x, y, both) for x, y in wanted if (both := sorted(table[x].keys() & table[y].keys()))]


def in_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def with_interval(figure: dict[str, Any]) -> str:
    return ("{value:.3f}" if figure["low"] is None else "{value:.3f} [{low:.3f}, {high:.3f}]").format(**figure)


def describe(table: Table, baseline: str = "") -> str:
    names, shared = sorted(table), shared_games(table)
    rows = [["game", *(f"{name} (runs)" for name in names), *(name + "*" for name in (*PUBLISHED, "XTRA"))]]
    for game in sorted({game for games in table.values() for game in games}):
        ours = [f"{raw(seeds).mean():.1f} ({len(seeds)})" if (seeds := table[m].get(game)) else "-" for m in names]
        known = TABLE_1.get(game) or (*REFERENCES.get(game, [None] * 4), *[None] * 5)
        rows.append([game, *ours, *("-" if x is None else f"{x:.1f}" for x in (*known, XTRA_SCORES.get(game)))])
    lines = [in_columns(rows), "* as published, at full size", ""]

    rows = [["human-normalised [95%]", "games", "mean", "median", "IQM", "optimality gap"]]
    for name, figures in aggregates(table).items():
        rows.append([name, str(len(shared or normalised(table[name]))), *map(with_interval, figures.values())])
    lines += [in_columns(rows), ""] * (len(rows) > 1)

    rows, chances = [["difference [95%]", "games", "mean", "IQM"]], []
    for x, y, both in pairs(table, baseline):
        chance = estimate(improvement, [raw(table[name][game]) for name in (x, y) for game in both])
        chances.append(f"Probability that {x} improves on {y}: {with_interval(chance)}, over {len(both)} game(s)")
        if games := [game for game in both if game in (shared or REFERENCES)]:
            scores = [each[game] for each in (normalised(table[x]), normalised(table[y])) for game in games]
            figures = estimates({name: difference(AGGREGATES[name]) for name in ("mean", "iqm")}, scores)
            rows.append([f"{x} minus {y}", str(len(games)), *map(with_interval, figures.values())])
    return "\n".join(lines + [in_columns(rows), ""] * (len(rows) > 1) + chances)


def as_csv(tables: Tables) -> str:
    """XTRA's Table 3: each seed's score, a row for each variant and game."""
    cells = {(p, name, game): runs for p in tables for name in tables[p] for game, runs in tables[p][name].items()}
    seeds = sorted(set().union(*cells.values()))
    rows: list[list[Any]] = [["method", "game", *(f"seed{seed}" for seed in seeds), "mean", "median", "std"]]
    rows[0] += ["random", "human", "normalised", *Protocol._fields]
    for (protocol, name, game), runs in sorted(cells.items()):
        scores, known = raw(runs), REFERENCES.get(game)
        row = [name, game, *(runs[seed].mean if seed in runs else None for seed in seeds)]
        row += [scores.mean(), np.median(scores), scores.std()]
        row += [*((*known[:2], known.normalise(scores.mean())) if known else [None] * 3), *protocol]
        rows.append(["'" + x if isinstance(x, str) and x[:1] in "=+-@" else x for x in row])  # text, not a formula
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def gaps(table: Table) -> list[str]:
    notes = []
    if len(table) > 1 and (shared := shared_games(table)):
        notes.append(f"Aggregates are over the {len(shared)} game(s) that all share: {', '.join(shared)}")
    elif sum(bool(normalised(games)) for games in table.values()) > 1:
        notes.append("No game is shared by all, so each aggregate is over its own games, and they cannot be compared")
    for name, games in sorted(table.items()):
        any_run = next(run for seeds in games.values() for run in seeds.values())
        lists = {
            "differs from the preset in": set(any_run.variant),
            "lacks these of the 26 games": {game for game in BENCHMARK if game not in games and normalised(games)},
            "has one run, and so no spread for an interval, on": {game for game in games if len(games[game]) == 1},
            "has no human score to normalise by on": {game for game in games if game not in REFERENCES},
        }
        notes += [f"{name} {text}: {', '.join(sorted(items))}" for text, items in lists.items() if items]
    return notes


def stage_scores(folders: list[RunFolder]) -> dict[str, dict[str, list[float]]]:
    """For XTRA's Figure 10: each game's scores by its teachers, students and multi-game baselines."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for folder in (folder for folder in folders if not folder.is_foreign()):
        if (result := folder.result()) and result["method"] in STAGES:
            for game, mean in result.get("means", {result["game"]: result["mean"]}).items():
                scores[f"{game}\n{result['preset']}, cap {result['max_frames']:,}"][result["method"]].append(mean)
    return scores


def plot(tables: Tables, path: Path, metric: str = "score", baseline: str = "", stages: Any = None) -> None:
    import plots

    curves: dict[str, list[plots.Curve]] = defaultdict(list)
    path, gains = plots.check_file(str(path)), {}
    for protocol, table in sorted(tables.items()):
        caption = "\n{}, {:,} steps, {:,} updates, cap {:,}".format(*protocol)
        for name, games in sorted(table.items()):
            for game, seeds in games.items():
                for run in (run for run in seeds.values() if run.folder.log_file.exists()):
                    final = {"env_steps": protocol.env_steps, "update": protocol.updates, "final_score": run.mean}
                    curves[game + caption].append((name, [*run.folder.lines(), final]))
        for x, y, both in pairs(table, baseline):
            a, b = normalised(table[x]), normalised(table[y])
            if gain := {game: float(a[game].mean() - b[game].mean()) for game in both if game in a}:
                gains[f"{x} minus {y}{caption}"] = gain
    logged = {key for runs in curves.values() for _, log in runs for line in log for key in line}
    if metric != "score" and metric not in logged:
        raise UserError(f"no run has logged {metric!r}: choose among {', '.join(sorted(logged)) or 'none'}")
    if not curves and not gains and not stages:
        raise UserError("there is nothing to plot: these runs have no metrics.jsonl, and no two methods share a game")
    plots.save(plots.chart(dict(sorted(curves.items())), gains, metric, stages), path)


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUNS", help="run folders, or folders that hold them")
    parser.add_argument("--json", action="store_true", help="print the aggregates of one protocol as JSON")
    parser.add_argument("--csv", metavar="FILE", nargs="?", const="", help="write, or else print, each seed's score")
    parser.add_argument("--plot", metavar="FILE", help="draw learning curves, gains per game, and XTRA's figures")
    parser.add_argument("--metric", metavar="KEY", help="the key of the log that --plot's curves show [score]")
    parser.add_argument("--baseline", metavar="NAME", help="the variant that others are set against [the plainest]")
    filters = {"preset": "--preset", "steps": "--steps", "updates": "--updates", "eval_max_frames": "--max-frames"}
    for name, flag in filters.items():
        parser.add_setting(FIELDS[name], flag, help="take only the runs with this")
    with terminal.plain_errors():
        given = parser.given(argv)
        tables, notes = gather(folders := find_runs(given["runs"]))
        wanted = {place: given[name] for place, name in enumerate(filters) if name in given}  # a protocol's fields
        tables = {p: table for p, table in tables.items() if all(p[place] == wanted[place] for place in wanted)}
        stages = stage_scores(folders) if "plot" in given and not wanted else {}
        baseline = given.get("baseline", "").strip()
        if not tables and not stages:
            raise UserError("; ".join([f"found no finished run to report in {', '.join(given['runs'])}", *notes[:3]]))
        if "json" in given and len(tables) > 1:
            choices = "; ".join(map(str, sorted(tables)))
            raise UserError(f"--json is for one protocol. Choose with {', '.join(filters.values())} among: {choices}")
        if baseline and baseline not in (names := {name for table in tables.values() for name in table}):
            raise UserError(f"--baseline must be one of {', '.join(map(repr, sorted(names)))}, not {baseline!r}")
        if "plot" in given:
            plot(tables, Path(given["plot"]), given.get("metric", "score").strip(), baseline, stages)
        elif "metric" in given:
            terminal.warn("--metric has no effect without --plot")
        if given.get("csv"):
            with files.writing(Path(given["csv"]).expanduser()) as file:
                file.write(as_csv(tables).encode())
        elif "csv" in given:
            print(as_csv(tables), end="")
        asides = sys.stderr if "json" in given or given.get("csv") == "" else sys.stdout  # keeps data clean
        for protocol, table in sorted(tables.items()):
            if "json" in given:
                print(json.dumps(aggregates(table), indent=2))
            elif given.get("csv") != "":
                print(f"== {protocol}\n{describe(table, baseline)}")
            print(*gaps(table), "", sep="\n", file=asides)
        asides.writelines(note + "\n" for note in notes)


if __name__ == "__main__":
    main()
