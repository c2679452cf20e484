"""The benchmark's score, and whether TCSR changes it: from the runs of all_games.py.

    python benchmarks/verdict.py [results/atari100k] [--pictures docs/pictures]

report.py's intervals redraw each game's seeds, which takes several. These redraw the games, each with both of its
arms, so one seed is enough. They are wider: they also hold how much TCSR's effect differs from game to game.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import measure  # noqa: F401
import numpy as np
from matplotlib.figure import Figure

import plots
import report
import terminal
from atari import PUBLISHED, REFERENCES, TABLE_1
from config import UserError

TUNED_ON = "Assault", "Boxing", "Breakout", "Pong", "Qbert"
ARMS = {"tcsr": "with --tcsr", "efficientzero": "without --tcsr"}
STATISTICS = {f"{name} with, less without": report.difference(report.AGGREGATES[name]) for name in ("mean", "iqm")}
STATISTICS["probability of improvement"] = report.improvement

Pairs = dict[str, list[list[report.Run]]]  # game, arm, seed


def read(folder: str) -> Pairs:
    """The games that both arms have played, with the seeds that all of them have."""
    tables, _ = report.gather(report.find_runs([folder]))
    if [sorted(table) for table in tables.values()] != [sorted(ARMS)]:
        raise UserError(f"{folder} must hold runs of one protocol, with and without --tcsr and otherwise alike")
    (table,) = tables.values()
    games = [game for game in report.shared_games(table) if game in TABLE_1]
    if not games or not (seeds := set.intersection(*(set(table[arm][game]) for arm in ARMS for game in games))):
        raise UserError(f"no seed in {folder} has both arms of every game that is there")
    return {game: [[table[arm][game][seed] for seed in sorted(seeds)] for arm in ARMS] for game in games}


def normalised(pairs: Pairs) -> np.ndarray:
    """[arm, game, seed]"""
    by_game = [[[REFERENCES[game].normalise(run.mean) for run in arm] for arm in pairs[game]] for game in pairs]
    return np.array(by_game).swapaxes(0, 1)


def gains(pairs: Pairs) -> np.ndarray:
    """[game]"""
    with_tcsr, without = normalised(pairs).mean(2)
    return with_tcsr - without


def over_games(statistic: Callable[[report.Scores], np.ndarray], scores: np.ndarray) -> dict[str, float]:
    """A statistic of both arms' `scores`, and its 95% interval."""
    games = scores.shape[1]
    draws = scores[:, np.random.default_rng(0).integers(games, size=(games, report.RESAMPLES))]
    low, high = np.percentile(statistic([*draws[0], *draws[1]]), [2.5, 97.5])
    return {"value": float(statistic([*scores[0], *scores[1]])), "low": low, "high": high}


def minutes(pairs: Pairs, key: str) -> np.ndarray:
    """[arm, runs]"""
    runs = ([run for arms in pairs.values() for run in arms[arm]] for arm in range(len(ARMS)))
    return np.array([[(run.folder.result() or {}).get(key, np.nan) / 60 for run in arm] for arm in runs])


def describe(pairs: Pairs) -> str:
    scores, gain = normalised(pairs), gains(pairs)
    rows = [[f"{len(pairs)} games, {scores.shape[2]} seed(s)", *report.AGGREGATES, "above human"]]
    for label, arm in zip(ARMS.values(), scores, strict=True):
        figures = (f"{statistic([*arm]):.3f}" for statistic in report.AGGREGATES.values())
        rows.append([label, *figures, str((arm.mean(1) > 1).sum())])
    lines = [report.in_columns(rows)]
    lines += [f"{name}: {report.with_interval(over_games(each, scores))}" for name, each in STATISTICS.items()]
    lines.append(f"TCSR wins {(gain > 0).sum()}, loses {(gain < 0).sum()} and ties {(gain == 0).sum()}")
    for key, work in ("seconds", "training"), ("evaluation_seconds", "evaluation"):
        spent = zip(ARMS.values(), minutes(pairs, key), strict=True)
        ranges = (f"{label} {each.mean():.1f} ({each.min():.1f} to {each.max():.1f})" for label, each in spent)
        lines.append(f"Minutes of {work}: {', '.join(ranges)}")
    return "\n".join(lines)


def beside_published(pairs: Pairs) -> Figure:
    """Ours and the TCSR paper's Table 1, over the same games."""
    published = np.array([[*map(REFERENCES[game].normalise, TABLE_1[game])] for game in pairs]).T
    agents = dict(zip(PUBLISHED[2:], published[2:], strict=True))
    ours = zip(ARMS.values(), normalised(pairs).mean(2), minutes(pairs, "seconds").mean(1), strict=True)
    agents |= {f"Ours {label}: {spent:.0f} minutes, one CPU core": scores for label, scores, spent in ours}
    agents["EfficientZero: 7 hours, four GPUs"] = agents.pop("EfficientZero")
    names = sorted(agents, key=lambda name: agents[name].mean())
    figure = Figure((9, 3.4), layout="constrained")
    figure.suptitle(f"Atari 100k: human-normalised score over {len(pairs)} games", fontsize=11)
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ("mean", "median"), strict=True):
        values = getattr(np, kind)([agents[name] for name in names], 1)
        colours = ["#e8590c" if name.startswith("Ours") else "#adb5bd" for name in names]
        axes.bar_label(axes.barh(names, values, color=colours), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
        axes.set_xlabel(f"{kind} (0 is random play, 1 is human)")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="?", default="results/atari100k", metavar="FOLDER")
    parser.add_argument("--pictures", type=Path, metavar="FOLDER", help="draw benchmark.png and gains.png there")
    args = parser.parse_args()
    with terminal.plain_errors():
        pairs = read(args.results)
        terminal.say(describe(pairs))
        if unseen := {game: arms for game, arms in pairs.items() if game not in TUNED_ON}:
            terminal.say("", "Without the games that quick was tuned on:", describe(unseen))
        if args.pictures:
            plots.save(beside_published(pairs), args.pictures / "benchmark.png")
            by_game = dict(zip(pairs, gains(pairs), strict=True))
            figure = plots.chart({}, {"With --tcsr, less without": by_game})  # the TCSR paper's Figure 2
            figure.set_size_inches(8, 3.6)
            plots.save(figure, args.pictures / "gains.png")


if __name__ == "__main__":
    main()
