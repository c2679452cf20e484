"""The report's text: each game's scores, their aggregates and differences, and what is missing."""

import csv
import io
from typing import Any

import numpy as np

from tcsr_lib.envs import published
from tcsr_lib.show import stats
from tcsr_lib.show.variants import (
    Games,
    Protocol,
    Table,
    Tables,
    normalised,
    pairs,
    raw,
    shared_games,
)
from tcsr_lib.system.terminal import figure


def in_columns(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
    return "\n".join(lines)


def with_interval(estimate: stats.Estimate) -> str:
    if estimate["low"] is None:
        return f"{estimate['value']:.3f}"
    return "{value:.3f} [{low:.3f}, {high:.3f}]".format(**estimate)


def aggregates(table: Table) -> dict[str, dict[str, stats.Estimate]]:
    """Each variant's, over the games that all share. If they share none, over its own."""
    found = {}
    for name in sorted(table):
        scores = normalised(table[name])
        if scores:
            games = shared_games(table) or scores
            found[name] = stats.estimates(stats.AGGREGATES, [scores[game] for game in games])
    return found


def game_rows(table: Table) -> list[list[str]]:
    names = sorted(table)
    rows = [["game", *(f"{name} (runs)" for name in names), *(f"{x}*" for x in published.PLAYERS)]]
    for game in sorted(set().union(*table.values())):
        row = [game]
        for name in names:
            seeds = table[name].get(game)
            row.append(f"{figure(raw(seeds).mean())} ({len(seeds)})" if seeds else "-")
        known = published.SCORES.get(game, {})
        row += [f"{known[player]:.1f}" if player in known else "-" for player in published.PLAYERS]
        rows.append(row)
    return rows


def describe(table: Table, baseline: str) -> str:
    shared = shared_games(table)
    totals = [["human-normalised [95%]", "games", "mean", "median", "IQM", "optimality gap"]]
    for name, figures in aggregates(table).items():
        games = shared or list(normalised(table[name]))
        totals.append([name, str(len(games)), *map(with_interval, figures.values())])

    leads = {name: stats.difference(stats.AGGREGATES[name]) for name in ("mean", "iqm")}
    differences = [["difference [95%]", "games", "mean", "IQM"]]
    chances = []
    for x, y, both in pairs(table, baseline):
        scores = [raw(table[name][game]) for name in (x, y) for game in both]
        chance = with_interval(stats.estimate(stats.improvement, scores))
        chances.append(f"Probability that {x} improves on {y}: {chance}, over {len(both)} game(s)")
        games = [game for game in both if game in (shared or published.HAS_HUMAN_SCORE)]
        if games:
            sides = normalised(table[x]), normalised(table[y])
            figures = stats.estimates(leads, [side[game] for side in sides for game in games])
            cells = map(with_interval, figures.values())
            differences.append([f"{x} minus {y}", str(len(games)), *cells])

    lines = [in_columns(game_rows(table)), "* as published, at full size", ""]
    for rows in totals, differences:
        if len(rows) > 1:
            lines += in_columns(rows), ""
    return "\n".join(lines + chances)


def cuts(games: Games) -> list[str]:
    """Such as `Pong 17 of 32`."""
    found = []
    for game, seeds in games.items():
        cut = [each for run in seeds.values() for each in run.cut]
        if any(cut):
            found.append(f"{game} {sum(cut)} of {len(cut)}")
    return found


def gaps(table: Table) -> list[str]:
    """What a reader of the table must know."""
    notes = []
    shared = shared_games(table)
    if len(table) > 1 and shared:
        listed = ", ".join(shared)
        notes.append(f"Aggregates are over the {len(shared)} game(s) that all share: {listed}")
    elif sum(bool(normalised(games)) for games in table.values()) > 1:
        notes.append("No game is shared by all, so the aggregates cannot be compared")
    for name, games in sorted(table.items()):
        runs = [run for seeds in games.values() for run in seeds.values()]
        lists: dict[str, Any] = {
            "differs from the preset in": [x for x in runs[0].variant if not x.startswith("code=")],
            "lacks these of the 26 games": normalised(games) and published.BENCHMARK - games.keys(),
            "has one run, and so no interval, on": [
                game for game in games if len(games[game]) == 1
            ],
            "has no human score to normalise by on": games.keys() - published.HAS_HUMAN_SCORE,
            "has games that the cap cut, which count with their score so far": cuts(games),
        }
        for text, items in lists.items():
            if items:
                notes.append(f"{name} {text}: {', '.join(sorted(items))}")
    return notes


def as_csv(tables: Tables) -> str:
    """XTRA's Table 3: each seed's score, with a row for each variant and game."""
    rows = []
    seeds: set[int] = set()
    for protocol, table in sorted(tables.items()):
        for name, games in sorted(table.items()):
            for game, runs in sorted(games.items()):
                scores = raw(runs)
                row: dict[str, Any] = {"method": name, "game": game} | protocol._asdict()
                row |= {"mean": scores.mean(), "median": np.median(scores), "std": scores.std()}
                row |= {f"seed{seed}": runs[seed].mean for seed in runs}
                if game in published.HAS_HUMAN_SCORE:
                    row |= published.SCORES[game]
                    row["normalised"] = published.normalise(game, scores.mean())
                rows.append({column: as_text(value) for column, value in row.items()})
                seeds |= runs.keys()

    columns = ["method", "game", *(f"seed{seed}" for seed in sorted(seeds))]
    columns += "mean", "median", "std", "random", "human", "normalised", *Protocol._fields
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_text(value: Any) -> Any:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{value}" if isinstance(value, str) and value[:1] in "=+-@" else value
