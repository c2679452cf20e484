"""The report's charts, and the saving of any picture."""

import math
import os
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from config import UserError
from files import writing

matplotlib.rcParams.update({"axes.titlesize": 9, "text.parse_math": False})  # a folder's name may hold dollar signs

Log = list[dict[str, Any]]
Gain = dict[str, float]  # on each game
Curve = tuple[str, Log]  # a run's variant, and its log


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


def series(log: Log, key: str) -> tuple[list[float], list[float]]:
    lines = [line for line in log if line.get(key) is not None]
    return [line["update"] for line in lines], [line[key] for line in lines]


def band(axes: Axes, logs: list[Log], key: str, colour: str, label: str, along: str, style: str = "-") -> None:
    """The mean of `key` over the runs, shaded from the least to the greatest, wherever all of them have logged it."""
    runs = [run for log in logs if (run := {line[along]: line[key] for line in log if line.get(key) is not None})]
    if places := sorted({x for run in runs for x in run if all(min(other) <= x <= max(other) for other in runs)}):
        values = np.array([np.interp(places, list(run), list(run.values())) for run in runs])
        axes.plot(places, values.mean(0), style if len(places) > 1 else "o", color=colour, markersize=3, label=label)
        axes.fill_between(places, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)


def learning_curves(axes: Axes, title: str, runs: list[Curve], metric: str, colours: dict[str, str]) -> None:
    for name in sorted({name for name, _ in runs}):
        logs = [log for its_name, log in runs if its_name == name]
        band(axes, logs, metric, colours[name], name, "env_steps")
        if metric == "score":
            band(axes, logs, "eval_score", colours[name], name, "env_steps", style="o:")
            final = np.array([log[-1]["final_score"] for log in logs if log and "final_score" in log[-1]])
            if len(final):  # side by side, just past the last step
                ends = [logs[0][-1]["env_steps"] * (1.03 + 0.02 * list(colours).index(name))] * 3
                ups = final.min(), final.mean(), final.max()
                axes.plot(ends, ups, "D-", markevery=[1], color=colours[name], label=name)
    if not any(line.get(metric) is not None for _, log in runs for line in log):
        why = "no training game ended in so few steps" if metric == "score" else f"these runs logged no {metric}"
        axes.text(0.5, 0.3, f"No curve: {why}", ha="center", fontsize=8, transform=axes.transAxes)
    axes.set_xlim(left=0)
    finish(axes, title, "training score; ◆ final evaluation" if metric == "score" else metric, "agent steps")


def chart(curves: dict[str, list[Curve]], gains: dict[str, Gain], metric: str = "score", stages: Any = None) -> Figure:
    """A panel for each title in `curves`, `gains` and `stages`, and for the task weights of runs that have them."""
    weighted: dict[str, list[Log]] = {}
    for title, runs in curves.items():
        for name, log in (run for run in runs if sources(run[1])):
            weighted.setdefault(f"{name} on {title}", []).append(log)
    count = len(curves) + len(gains) + len(weighted) + len(stages or {})
    columns = min(count, max(3, math.ceil(count**0.5)))
    rows = math.ceil(count / columns)
    figure = Figure((4.4 * columns, 3.3 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, columns, i + 1) for i in range(count))
    colours = {name: f"C{i}" for i, name in enumerate(sorted({name for runs in curves.values() for name, _ in runs}))}

    for title, runs in curves.items():
        learning_curves(next(panels), title, runs, metric, colours)
    for title, logs in weighted.items():  # XTRA's Figure 9
        axes = next(panels)
        for i, game in enumerate(sorted({game for log in logs for game in sources(log)})):
            band(axes, logs, "eta_" + game, f"C{len(colours) + i}", game, "update")
        axes.set_ylim(-0.05, 1.05)
        finish(axes, title, "task weight η")
    for title, scores in sorted((stages or {}).items()):  # XTRA's Figure 10
        axes, kinds = next(panels), [kind for kind in ("source", "teacher", "multigame", "student") if kind in scores]
        for kind in kinds:
            axes.bar(kind, np.mean(scores[kind]), color="lightgrey")
            axes.plot([kind] * len(scores[kind]), scores[kind], "k.")
        axes.set(title=title, ylabel="final score; a dot for each run")
    for title, gain in gains.items():  # TCSR's Figure 2
        axes, games = next(panels), sorted(gain, key=gain.__getitem__)
        axes.bar(games, [gain[game] for game in games], color=["C2" if gain[game] > 0 else "C3" for game in games])
        axes.axhline(0, color="black", linewidth=0.8)
        axes.tick_params("x", rotation=90 * (len(games) > 4), labelsize=7 if len(games) > 4 else 9)
        axes.set(title=title, ylabel="gain in human-normalised score", xlim=(-1, len(games)))
    return figure


def sources(log: Log) -> list[str]:
    return sorted({key.removeprefix("eta_") for line in log for key in line if key.startswith("eta_")})


def finish(axes: Axes, title: str, quantity: str, along: str = "update") -> None:
    axes.set(title=title, xlabel=along, ylabel=quantity)
    axes.locator_params("x", nbins=5)  # more would run into each other
    if lines := {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}:
        axes.legend(lines.values(), lines.keys(), fontsize=8, loc="upper left" if "score" in quantity else "best")
