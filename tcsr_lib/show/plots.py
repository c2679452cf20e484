"""The report's charts, and the saving of any picture."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tcsr_lib.config import UserError
from tcsr_lib.show import variants
from tcsr_lib.show.variants import Run
from tcsr_lib.store.run_folder import Json, RunFolder
from tcsr_lib.system import files

matplotlib.rcParams["axes.titlesize"] = 9
matplotlib.rcParams["text.parse_math"] = False  # a folder's name may hold dollar signs

STILLS = ".png .jpg .jpeg .svg .pdf"

Log = list[Json]
Panels = dict[str, Callable[[Axes], None]]  # what draws each, by its title


def check_file(name: str, kinds: str = STILLS) -> None:
    """Refuse a file that could not be written, before any time is spent on its picture."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in kinds.split():
        raise UserError(f"{name} must end in {kinds.replace(' ', ' or ')}")
    if path.is_dir():
        raise UserError(f"{name} is a folder")


def save(figure: Figure, name: str | Path) -> None:
    path = Path(name).expanduser()
    with files.writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def chart(panels: Panels) -> Figure:
    if not panels:
        raise UserError("there is nothing to plot: no run has a log, and no two share a game")
    columns = min(len(panels), max(3, math.ceil(len(panels) ** 0.5)))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((4.4 * columns, 3.3 * rows), layout="constrained")
    for i, (title, draw) in enumerate(panels.items(), 1):
        draw(figure.add_subplot(rows, columns, i, title=title))
    return figure


def run_panels(tables: variants.Tables, metric: str, baseline: str) -> Panels:
    """Each game's curves, any task weights, and the gains of one variant over another."""
    curves: dict[str, dict[str, dict[Run, Log]]] = defaultdict(dict)  # by title, then variant
    weights: Panels = {}
    gains: Panels = {}
    logged: set[str] = set()
    for protocol, table in sorted(tables.items()):
        caption = "\n{}, {:,} steps, {:,} updates".format(*protocol)
        if protocol.max_frames:
            caption += f", cap {protocol.max_frames:,}"
        for name, games in sorted(table.items()):
            for game, seeds in games.items():
                logs = {r: r.folder.lines() for r in seeds.values() if r.folder.log_file.exists()}
                keys = {key for log in logs.values() for line in log for key in line}
                etas = sorted(key for key in keys if key.startswith("eta_"))
                logged |= keys
                if logs:
                    curves[game + caption][name] = logs
                if etas:
                    weights[f"{name} on {game}{caption}"] = partial(task_weights, logs, etas)
        for x, y, both in variants.pairs(table, baseline):
            a = variants.normalised(table[x])
            b = variants.normalised(table[y])
            gain = {game: a[game].mean() - b[game].mean() for game in both if game in a}
            if gain:
                gains[f"{x} minus {y}{caption}"] = partial(gain_bars, gain)

    if metric != "score" and metric not in logged:
        raise UserError(f"no run has logged {metric!r}: choose among {sorted(logged)}")
    names = sorted(set().union(*curves.values()))
    panels: Panels = {
        title: partial(learning_curves, curves[title], metric, names) for title in sorted(curves)
    }
    return panels | weights | gains


def stage_panels(folders: list[RunFolder]) -> Panels:
    """XTRA's Figure 10: each game's scores by its source runs, teachers and students."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for folder in folders:
        result = {} if variants.is_foreign(folder) else folder.result()
        if result.get("method") in variants.STAGES:
            for game, mean in result.get("means", {result["game"]: result["mean"]}).items():
                title = f"{game}\n{result['preset']}, cap {result['max_frames']:,}"
                scores[title][result["method"]].append(mean)
    return {title: partial(stage_bars, scores[title]) for title in sorted(scores)}


def band(axes: Axes, logs: dict[Run, Log], x: str, y: str, style: str = "-", **look: Any) -> None:
    """The runs' mean of `y`, shaded from the least to the greatest, where all have logged it."""
    runs = [{line[x]: line[y] for line in log if line.get(y) is not None} for log in logs.values()]
    runs = [run for run in runs if run]
    first = max(map(min, runs), default=0)
    last = min(map(max, runs), default=0)
    places = sorted({place for run in runs for place in run if first <= place <= last})
    if places:
        values = np.array([np.interp(places, list(run), list(run.values())) for run in runs])
        style = style if len(places) > 1 else "o"
        (line,) = axes.plot(places, values.mean(0), style, markersize=3, **look)
        shade = line.get_color()
        axes.fill_between(places, values.min(0), values.max(0), color=shade, alpha=0.2, linewidth=0)


def learning_curves(
    curves: dict[str, dict[Run, Log]], metric: str, names: list[str], axes: Axes
) -> None:
    """`names` are all the variants in the chart, so that each has one colour throughout."""
    for name, logs in curves.items():
        number = names.index(name)
        look: Json = {"color": f"C{number}", "label": name}
        band(axes, logs, "env_steps", metric, **look)
        if metric == "score":
            band(axes, logs, "env_steps", "eval_score", "o:", **look)
            # The final scores stand side by side, just past the last step.
            final = [run.mean for run in logs]
            place = next(iter(logs)).protocol.env_steps * (1.03 + 0.02 * number)
            spread = [min(final), float(np.mean(final)), max(final)]
            axes.plot([place] * 3, spread, "D-", markevery=[1], **look)
    if not axes.collections:
        why = "no training game ended" if metric == "score" else f"these runs logged no {metric}"
        axes.text(0.5, 0.3, f"No curve: {why}", ha="center", fontsize=8, transform=axes.transAxes)
    axes.set_xlim(left=0)
    quantity = "training score; ◆ final evaluation" if metric == "score" else metric
    finish(axes, "agent steps", quantity)


def task_weights(logs: dict[Run, Log], etas: list[str], axes: Axes) -> None:
    """XTRA's Figure 9."""
    for eta in etas:
        band(axes, logs, "update", eta, label=eta.removeprefix("eta_"))
    axes.set_ylim(-0.05, 1.05)
    finish(axes, "update", "task weight η")


def finish(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up)
    axes.locator_params("x", nbins=5)  # more would run into each other
    lines = {line.get_label(): line for line in axes.lines}  # one for each label
    if lines:
        axes.legend(handles=lines.values(), fontsize=8, loc="upper left" if "◆" in up else "best")


def stage_bars(scores: dict[str, list[float]], axes: Axes) -> None:
    for stage in sorted(scores, key=variants.STAGES.index):
        axes.bar(stage, np.mean(scores[stage]), color="lightgrey")
        axes.plot([stage] * len(scores[stage]), scores[stage], "k.")
    axes.set_ylabel("final score; a dot for each run")


def gain_bars(gain: dict[str, float], axes: Axes) -> None:
    """TCSR's Figure 2."""
    games = sorted(gain, key=gain.__getitem__)
    colours = ["C2" if gain[game] > 0 else "C3" for game in games]
    axes.bar(games, [gain[game] for game in games], color=colours)
    axes.axhline(0, color="black", linewidth=0.8)
    if len(games) > 4:
        axes.tick_params("x", rotation=90, labelsize=7)
    axes.set(ylabel="gain in human-normalised score", xlim=(-1, len(games)))
