"""The report's charts, and the saving of any picture."""

import math
import os
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from config import UserError
from files import writing

matplotlib.rcParams["text.parse_math"] = False  # a folder's name may hold dollar signs

Curve = tuple[str, list[dict[str, Any]]]  # a run's method, and its log


def check_file(name: str, kinds: list[str] | None = None) -> Path:
    """Refuse a file that could not be written, before any time is spent on its picture."""
    path, kinds = Path(os.path.expanduser(name)), kinds or ["png", "jpg", "jpeg", "svg", "pdf"]
    if path.suffix[1:].lower() not in kinds:
        raise UserError(f"{name} must end in {' or '.join('.' + kind for kind in kinds)}")
    if path.is_dir():
        raise UserError(f"{name} is a folder")
    return path


def save(figure: Figure, path: Path) -> None:
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def series(log: list[dict[str, Any]], key: str) -> tuple[list[float], list[float]]:
    lines = [line for line in log if line.get(key) is not None]
    return [line["update"] for line in lines], [line[key] for line in lines]


def chart(curves: dict[str, list[Curve]], gains: dict[str, dict[str, float]]) -> Figure:
    """A panel for each title in `curves` and in `gains`, and for the task weights of runs that have them."""
    weighted = {title: [log for _, log in runs if log and sources(log)] for title, runs in curves.items()}
    weighted = {title: logs for title, logs in weighted.items() if logs}
    count = len(curves) + len(gains) + len(weighted)
    columns = min(count, max(3, math.ceil(count**0.5)))
    rows = math.ceil(count / columns)
    figure = Figure((4.4 * columns, 3.3 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, columns, i + 1) for i in range(count))
    methods = sorted({method for runs in curves.values() for method, _ in runs})

    for title, runs in curves.items():
        axes = next(panels)
        for method, log in runs:
            colour = f"C{methods.index(method)}"
            axes.plot(*series(log, "score"), color=colour, linewidth=1.2, label=method)
            axes.plot(*series(log, "eval_score"), "o", color=colour, markersize=3)
        finish(axes, title, "score of the last 20 training games")
    for title, logs in weighted.items():
        axes, games = next(panels), sorted({game for log in logs for game in sources(log)})
        for log in logs:
            for game in sources(log):
                colour = f"C{len(methods) + games.index(game)}"
                axes.step(*series(log, "eta_" + game), color=colour, linewidth=1.2, alpha=0.8, label=game)
        axes.set_ylim(-0.05, 1.05)
        finish(axes, title, "task weight η")
    for title, gain in gains.items():  # TCSR's Figure 2
        axes, games = next(panels), sorted(gain, key=gain.__getitem__)
        axes.bar(games, [gain[game] for game in games], color=["C2" if gain[game] > 0 else "C3" for game in games])
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xlim(-1, len(games))
        axes.tick_params("x", rotation=90 * (len(games) > 4), labelsize=7 if len(games) > 4 else 9)
        axes.set_title(title, fontsize=9)
        axes.set_ylabel("gain in human-normalised score")
    return figure


def sources(log: list[dict[str, Any]]) -> list[str]:
    return sorted({key.removeprefix("eta_") for line in log for key in line if key.startswith("eta_")})


def finish(axes: Axes, title: str, quantity: str) -> None:
    """Label a panel of curves: one line per run, and one entry in the legend for all the seeds."""
    axes.set_title(title, fontsize=9)
    axes.set(xlabel="update", ylabel=quantity)
    axes.locator_params("x", nbins=5)  # more would run into each other
    lines = {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    axes.legend(lines.values(), lines.keys(), fontsize=8)
