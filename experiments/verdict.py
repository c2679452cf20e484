"""The benchmark's score, and whether TCSR changes it: from the runs of all_games.py.

    python experiments/verdict.py [results/atari100k] [--pictures docs/pictures]

report.py's intervals redraw each game's seeds, which takes several. These redraw the games, each
with both of its arms, so one seed is enough. They are wider: they also hold how much TCSR's effect
differs from game to game.
"""

import argparse
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
from matplotlib.figure import Figure

from tcsr_lib.config import UserError
from tcsr_lib.envs import published
from tcsr_lib.show import plots, stats, tables, variants
from tcsr_lib.system import terminal

TUNED_ON = "Assault Boxing Breakout CrazyClimber Freeway Jamesbond Kangaroo Pong Qbert"
TUNED_ON += " RoadRunner UpNDown"
ARMS = {"tcsr": "with --tcsr", "efficientzero": "without --tcsr"}
STATISTICS = {
    "mean with, less without": stats.difference(stats.AGGREGATES["mean"]),
    "iqm with, less without": stats.difference(stats.AGGREGATES["iqm"]),
    "probability of improvement": stats.improvement,
}

Runs = dict[str, list[list[variants.Run]]]  # by game, arm, then seed


def read(folder: str) -> variants.Table:
    found, _ = variants.gather(variants.find_runs([folder]))
    names = set().union(*found.values())
    if len(found) != 1 or not names <= ARMS.keys():
        raise UserError(f"{folder} must hold runs that differ only in game, seed and --tcsr")
    (table,) = found.values()
    return table


def shared(table: variants.Table, arms: list[str], games: list[str]) -> Runs:
    """Those of `games` that all of `arms` have played, with the seeds that all of them have."""
    games = [game for game in games if all(game in table.get(arm, {}) for arm in arms)]
    played = [set(table[arm][game]) for arm in arms for game in games]
    seeds = sorted(set.intersection(*played)) if played else []
    if not seeds:
        return {}
    return {game: [[table[arm][game][seed] for seed in seeds] for arm in arms] for game in games}


def has_score(table: variants.Table, games: list[str]) -> bool:
    return any(shared(table, [arm], games) for arm in ARMS)


def of_runs(runs: Runs, key: str) -> np.ndarray:
    """[arm, game, seed] of a figure in the runs' results."""
    figures = [
        [[run.folder.result().get(key, np.nan) for run in arm] for arm in arms]
        for arms in runs.values()
    ]
    return np.swapaxes(figures, 0, 1)


def normalised(runs: Runs) -> np.ndarray:
    """[arm, game, seed]"""
    means = of_runs(runs, "mean")
    return np.stack([published.normalise(game, means[:, i]) for i, game in enumerate(runs)], 1)


def gains(pairs: Runs) -> np.ndarray:
    """[game]"""
    with_tcsr, without = normalised(pairs).mean(2)
    return with_tcsr - without


def over_games(statistic: stats.Statistic, scores: np.ndarray) -> stats.Estimate:
    """A statistic of both arms' `scores`, and its 95% interval."""
    games = scores.shape[1]
    draws = scores[:, np.random.default_rng(0).integers(games, size=(games, stats.RESAMPLES))]
    low, high = np.percentile(statistic([*draws[0], *draws[1]]), [2.5, 97.5])
    return {"value": float(statistic([*scores[0], *scores[1]])), "low": low, "high": high}


def size(runs: Runs) -> str:
    arms = next(iter(runs.values()))
    seeds = len(arms[0])
    return f"{len(runs)} games, {seeds} seed(s)"


def describe_arms(table: variants.Table, games: list[str]) -> str:
    """Each arm's score, over all of `games` that it has played."""
    rows = [["", *stats.AGGREGATES, "above human", "minutes of training", "of evaluation"]]
    for arm, label in ARMS.items():
        runs = shared(table, [arm], games)
        if not runs:
            continue
        (scores,) = normalised(runs)
        row = [f"{label}: {size(runs)}"]
        row += [f"{statistic([*scores]):.3f}" for statistic in stats.AGGREGATES.values()]
        row.append(str(sum(scores.mean(1) > 1)))
        for key in "seconds", "evaluation_seconds":
            minutes = of_runs(runs, key) / 60
            row.append(f"{minutes.mean():.1f} ({minutes.min():.1f} to {minutes.max():.1f})")
        rows.append(row)
    return tables.in_columns(rows)


def describe_effect(table: variants.Table, games: list[str]) -> str:
    """TCSR's effect, over those of `games` that both arms have played."""
    pairs = shared(table, list(ARMS), games)
    if not pairs:
        return "No seed has both arms of these games."
    scores = normalised(pairs)
    gain = gains(pairs)
    tally = f"wins {sum(gain > 0)}, loses {sum(gain < 0)} and ties {sum(gain == 0)}"
    lines = [f"Both arms have {size(pairs)}. TCSR {tally}"]
    for name, statistic in STATISTICS.items():
        lines.append(f"{name}: {tables.with_interval(over_games(statistic, scores))}")
    return "\n".join(lines)


def beside_published(table: variants.Table) -> Figure:
    """Ours and the TCSR paper's Table 1, over the same games. An arm with fewer is left out."""
    ours = {label: shared(table, [arm], published.BENCHMARK) for arm, label in ARMS.items()}
    games = max(ours.values(), key=len).keys()
    agents = {
        player: [published.normalise(game, published.SCORES[game][player]) for game in games]
        for player in published.PLAYERS
        if player not in ("random", "human", "XTRA")
    }
    agents["EfficientZero: 7 hours, four GPUs"] = agents.pop("EfficientZero")
    for label, runs in ours.items():
        if runs.keys() == games:
            minutes = of_runs(runs, "seconds").mean() / 60
            name = f"Ours {label}: {minutes:.0f} minutes, one CPU core"
            agents[name] = normalised(runs)[0].mean(1)
    names = sorted(agents, key=lambda name: np.mean(agents[name]))
    colours = ["#e8590c" if name.startswith("Ours") else "#adb5bd" for name in names]

    figure = Figure((9, 3.4), layout="constrained")
    figure.suptitle(f"Atari 100k: human-normalised score over {len(games)} games", fontsize=11)
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("mean", "median"), strict=True):
        values = getattr(np, kind)([agents[name] for name in names], 1)
        axes.bar_label(axes.barh(names, values, color=colours), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_xlabel(f"{kind} (0 is random play, 1 is human)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw(table: variants.Table, folder: Path) -> None:
    plots.save(beside_published(table), folder / "benchmark.png")
    pairs = shared(table, list(ARMS), published.BENCHMARK)
    if pairs:
        by_game = dict(zip(pairs, gains(pairs), strict=True))
        figure = plots.chart({"With --tcsr, less without": partial(plots.gain_bars, by_game)})
        figure.set_size_inches(8, 3.6)
        plots.save(figure, folder / "gains.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", default="results/atari100k", metavar="FOLDER")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="draw two charts there")
    parser.add_argument("--tuned-on", nargs="+", default=TUNED_ON.split(), metavar="GAME")
    args = parser.parse_args()
    with terminal.plain_errors():
        table = read(args.results)
        if not has_score(table, published.BENCHMARK):
            raise UserError(f"no seed in {args.results} has played all of its Atari 100k games")
        unseen = [game for game in published.BENCHMARK if game not in args.tuned_on]
        groups = {"All games": published.BENCHMARK}
        if has_score(table, unseen):
            groups["Games that quick was not tuned on"] = unseen
        for title, games in groups.items():
            terminal.say(title, describe_arms(table, games), describe_effect(table, games), "")
        if args.pictures:
            draw(table, args.pictures)


if __name__ == "__main__":
    main()
