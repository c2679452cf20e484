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

Pairs = dict[str, list[list[variants.Run]]]  # by game, arm, then seed


def read(folder: str) -> Pairs:
    """The games that both arms have played, with the seeds that all of them have."""
    found, _ = variants.gather(variants.find_runs([folder]))
    if [sorted(table) for table in found.values()] != [sorted(ARMS)]:
        raise UserError(f"{folder} must hold runs that differ only in game, seed and --tcsr")
    (table,) = found.values()
    games = [game for game in variants.shared_games(table) if game in published.BENCHMARK]
    played = [set(table[arm][game]) for arm in ARMS for game in games]
    seeds = sorted(set.intersection(*played)) if played else []
    if not seeds:
        raise UserError(f"no seed in {folder} has both arms of every game that is there")
    return {game: [[table[arm][game][seed] for seed in seeds] for arm in ARMS] for game in games}


def of_runs(pairs: Pairs, key: str) -> np.ndarray:
    """[arm, game, seed] of a figure in the runs' results."""
    figures = [
        [[run.folder.result().get(key, np.nan) for run in arm] for arm in arms]
        for arms in pairs.values()
    ]
    return np.swapaxes(figures, 0, 1)


def normalised(pairs: Pairs) -> np.ndarray:
    """[arm, game, seed]"""
    means = of_runs(pairs, "mean")
    return np.stack([published.normalise(game, means[:, i]) for i, game in enumerate(pairs)], 1)


def gains(pairs: Pairs) -> np.ndarray:
    """[game]"""
    with_tcsr, without = normalised(pairs).mean(2)
    return with_tcsr - without


def over_games(statistic: stats.Statistic, scores: np.ndarray) -> stats.Estimate:
    """A statistic of both arms' `scores`, and its 95% interval."""
    games = scores.shape[1]
    draws = scores[:, np.random.default_rng(0).integers(games, size=(games, stats.RESAMPLES))]
    low, high = np.percentile(statistic([*draws[0], *draws[1]]), [2.5, 97.5])
    return {"value": float(statistic([*scores[0], *scores[1]])), "low": low, "high": high}


def describe(pairs: Pairs) -> str:
    scores = normalised(pairs)
    rows = [[f"{len(pairs)} games, {scores.shape[2]} seed(s)", *stats.AGGREGATES, "above human"]]
    for label, arm in zip(ARMS.values(), scores, strict=True):
        figures = [f"{statistic([*arm]):.3f}" for statistic in stats.AGGREGATES.values()]
        rows.append([label, *figures, str(sum(arm.mean(1) > 1))])
    lines = [tables.in_columns(rows)]
    for name, statistic in STATISTICS.items():
        lines.append(f"{name}: {tables.with_interval(over_games(statistic, scores))}")
    gain = gains(pairs)
    lines.append(f"TCSR wins {sum(gain > 0)}, loses {sum(gain < 0)} and ties {sum(gain == 0)}")
    for key, work in ("seconds", "training"), ("evaluation_seconds", "evaluation"):
        minutes = zip(ARMS.values(), of_runs(pairs, key) / 60, strict=True)
        ranges = [
            f"{label} {x.mean():.1f} ({x.min():.1f} to {x.max():.1f})" for label, x in minutes
        ]
        lines.append(f"Minutes of {work}: {', '.join(ranges)}")
    return "\n".join(lines)


def beside_published(pairs: Pairs) -> Figure:
    """Ours and the TCSR paper's Table 1, over the same games."""
    agents = {
        player: [published.normalise(game, published.SCORES[game][player]) for game in pairs]
        for player in published.PLAYERS
        if player not in ("random", "human", "XTRA")
    }
    agents["EfficientZero: 7 hours, four GPUs"] = agents.pop("EfficientZero")
    for i, label in enumerate(ARMS.values()):
        minutes = of_runs(pairs, "seconds")[i].mean() / 60
        agents[f"Ours {label}: {minutes:.0f} minutes, one CPU core"] = normalised(pairs)[i].mean(1)
    names = sorted(agents, key=lambda name: np.mean(agents[name]))
    colours = ["#e8590c" if name.startswith("Ours") else "#adb5bd" for name in names]

    figure = Figure((9, 3.4), layout="constrained")
    figure.suptitle(f"Atari 100k: human-normalised score over {len(pairs)} games", fontsize=11)
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("mean", "median"), strict=True):
        values = getattr(np, kind)([agents[name] for name in names], 1)
        axes.bar_label(axes.barh(names, values, color=colours), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_xlabel(f"{kind} (0 is random play, 1 is human)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", default="results/atari100k", metavar="FOLDER")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="draw two charts there")
    parser.add_argument("--tuned-on", nargs="+", default=TUNED_ON.split(), metavar="GAME")
    args = parser.parse_args()
    with terminal.plain_errors():
        pairs = read(args.results)
        terminal.say(describe(pairs))
        unseen = {game: arms for game, arms in pairs.items() if game not in args.tuned_on}
        if unseen:
            terminal.say("", "Without the games that quick was tuned on:", describe(unseen))
        if args.pictures:
            plots.save(beside_published(pairs), args.pictures / "benchmark.png")
            by_game = dict(zip(pairs, gains(pairs), strict=True))
            figure = plots.chart({"With --tcsr, less without": partial(plots.gain_bars, by_game)})
            figure.set_size_inches(8, 3.6)
            plots.save(figure, args.pictures / "gains.png")


if __name__ == "__main__":
    main()
