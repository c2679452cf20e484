"""Finding runs, and sorting them into those that can be averaged together."""

import contextlib
import json
import math
import os
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tcsr_lib.config import FIELDS, UserError
from tcsr_lib.envs import atari, published
from tcsr_lib.store import compare
from tcsr_lib.store.run_folder import RunFolder, changes
from tcsr_lib.system import files, terminal

STAGES = "source", "teacher", "multigame", "student"  # XTRA's, which are not counted
NOT_SETTINGS = (
    "format",
    "chosen",
    "relative_paths",
    "datasets",
    "code",
    "env_code",
    "versions",
    "machine",
)

# These leave what a run learns as it is: the first always, and the second without XTRA.
WATCHING = "decoder", "decoder_batch", "log_every", "eval_episodes", "eval_max_frames", "eval_every"
COLLECTING = "snapshots", "dataset_steps", "dataset_games"


class Protocol(NamedTuple):
    preset: str
    env_steps: int
    updates: int
    max_frames: int

    def __str__(self) -> str:
        size = f"{self.env_steps:,} steps, {self.updates:,} updates"
        return f"preset {self.preset}, {size}, games {terminal.cut_at(self.max_frames)}"


class Run(NamedTuple):
    folder: RunFolder
    protocol: Protocol
    method: str
    game: str
    seed: int
    mean: float
    cut: tuple[bool, ...]  # for each of its final games: did the frame cap end it?
    variant: tuple[str, ...]  # its differences from the preset, in words


Seeds = dict[int, Run]
Games = dict[str, Seeds]
Table = dict[str, Games]  # by the variant's name
Tables = dict[Protocol, Table]


class Survey(NamedTuple):
    """What must be known of all the runs to sort any one."""

    origins: dict[str, list[tuple[str, str]]]  # the game and seed of each that began from a path
    codes: set[str]  # that they were made by


class NotCounted(Exception):
    """Why a folder is left out."""


def find_runs(paths: list[str]) -> list[RunFolder]:
    """Every run in or below `paths`, once however often it is reached."""
    found = []
    seen = set()
    for path in map(os.path.expanduser, paths):
        if not os.path.isdir(path):
            raise UserError(f"{path} is not a folder")
        for place, folders, names in os.walk(path, followlinks=True):
            folders.sort()
            if os.path.realpath(place) in seen:
                folders.clear()
            elif "result.json" in names or "config.json" in names:
                found.append(RunFolder(place))
            seen.add(os.path.realpath(place))
    return found


def is_foreign(folder: RunFolder) -> bool:
    """Whether its files are some other program's. A config.json of a newer format is refused."""
    if not folder.config_file.exists():  # a result alone counts, if it says what it is of
        try:
            result = json.loads(folder.result_file.read_bytes())
        except ValueError:
            return True
        return not (isinstance(result, dict) and result.keys() >= {"game", "method", "preset"})
    try:
        stored = json.loads(folder.config_file.read_bytes())
    except ValueError:
        return not folder.result_file.exists()  # beside a result it is damaged, and is named so
    ours = isinstance(stored, dict) and isinstance(stored.get("format"), int)
    return not (ours and folder.description())


def variant(folder: RunFolder, survey: Survey) -> tuple[str, ...]:
    """How the settings that decide a run's learning differ from its preset's."""
    if not folder.config_file.exists():
        return ()
    stored = folder.description()
    cfg = folder.settings()
    ignored = ["steps", "updates", *WATCHING]  # the protocol has the first two
    if not cfg.xtra:
        ignored += COLLECTING
    if re.search(rf"-student-{cfg.preset}-s0(-\w{{8}})?$", cfg.pretrained):
        ignored.append("pretrained")  # it is the student that the other settings give

    # A setting that we do not know is a fork's own.
    found = {name: stored[name] for name in sorted(stored.keys() - {*FIELDS, *NOT_SETTINGS})}
    for name, value in changes(cfg).items():
        if name in ("pretrained", "start_from"):  # each game and seed may have its own, or share
            value = os.path.normpath(value)
            games, seeds = map(set, zip(*survey.origins[value], strict=True))
            if len(seeds) == 1:
                value = re.sub(rf"-s{cfg.seed}\b", "-sSEED", value)
            if len(games) == 1:
                value = value.replace(cfg.game, "GAME")
        if name not in ignored and not compare.why_idle(cfg, name):
            found[name] = value
    if "code" in stored and len(survey.codes) > 1:
        found["code"] = stored["code"]
    return tuple(compare.as_typed(*change) for change in found.items())


def survey_of(folders: list[RunFolder]) -> Survey:
    survey = Survey(defaultdict(list), set())
    for folder in folders:
        with contextlib.suppress(UserError):  # `read` says what is wrong
            stored = folder.description()
            for path in filter(None, [stored.get("pretrained"), stored.get("start_from")]):
                run = str(stored.get("game")), str(stored.get("seed"))
                survey.origins[os.path.normpath(str(path))].append(run)
            if "code" in stored:
                survey.codes.add(str(stored["code"]))
    return survey


def read(folder: RunFolder, survey: Survey) -> Run:
    if is_foreign(folder):
        raise NotCounted(f"Not counted, as its files are not a run's: {folder.path}")
    result = folder.result()
    if not result:
        raise NotCounted(f"Unfinished: {folder.path}")
    with files.reading(folder.result_file):
        method = str(result["method"]).strip().lower()
        game = str(result["game"])
        seed = int(result["seed"])
        mean = result["mean"]
        if not math.isfinite(mean):
            raise ValueError(f"its mean is {mean}")
        actual = float(np.mean(result.get("scores") or [mean]))
        cut = tuple(map(bool, result.get("cut") or []))
        protocol = Protocol(str(result["preset"]), *(int(result[x]) for x in Protocol._fields[1:]))

    if not math.isclose(actual, mean, rel_tol=1e-3, abs_tol=0.051):  # it may have been rounded
        problem = f"its mean is {mean:g} but its scores' is {actual:g}"
        raise NotCounted(f"Not counted, as {problem}: {folder.path}")
    if method in STAGES:
        raise NotCounted(f"A {method} run, so not counted: {folder.path}")
    if result.get("module"):  # two modules may register the same name
        game = f"{result['module']}:{game}"
    if "env" not in result:
        game = atari.NAMES.get(atari.spelling(game), game)
    try:
        return Run(folder, protocol, method, game, seed, mean, cut, variant(folder, survey))
    except UserError as error:  # such as a preset that this version does not have
        raise NotCounted(f"Not counted, as its settings cannot be read: {error}") from None


def gather(folders: list[RunFolder]) -> tuple[Tables, list[str]]:
    """A table for each protocol, and a note on each folder that is in none."""
    pools: dict[tuple[Protocol, str], dict[Any, Games]] = defaultdict(lambda: defaultdict(dict))
    notes = []
    survey = survey_of(folders)
    for folder in folders:
        try:
            run = read(folder, survey)
        except NotCounted as reason:
            notes.append(str(reason))
            continue
        games = pools[run.protocol, run.method][run.variant]
        first = games.setdefault(run.game, {}).setdefault(run.seed, run)
        if first is not run:
            same = f"the settings, game and seed of {first.folder.path}"
            notes.append(f"Repeated, so not counted: {folder.path} has {same}")

    # A variant is named by what sets it apart from its method's others.
    tables: Tables = defaultdict(dict)
    for (protocol, method), pool in pools.items():
        common = set.intersection(*map(set, pool))
        for words, games in pool.items():
            name = " ".join([method, *(word for word in words if word not in common)])
            tables[protocol][name] = games
    return tables, notes


def raw(seeds: Seeds) -> np.ndarray:
    return np.array([seeds[seed].mean for seed in sorted(seeds)])


def normalised(games: Games) -> dict[str, np.ndarray]:
    """Of the games that have a human score."""
    known = sorted(games.keys() & published.HAS_HUMAN_SCORE)
    return {game: published.normalise(game, raw(games[game])) for game in known}


def shared_games(table: Table) -> list[str]:
    """The games with a human score that every variant has played, if it has played any."""
    played = [games.keys() & published.HAS_HUMAN_SCORE for games in table.values()]
    return sorted(set.intersection(*filter(None, played))) if any(played) else []


def pairs(table: Table, baseline: str) -> list[tuple[str, str, list[str]]]:
    """The variants to compare, with the games that both have played.

    Plain methods are set against each other, and others against the baseline and their method.
    """
    names = sorted(table, key=lambda name: (name != baseline, " " in name, name))
    found = []
    for i, x in enumerate(names):
        method = x.split()[0]
        for y in names[:i]:
            both = sorted(table[x].keys() & table[y].keys())
            if both and (x == method or y in (names[0], method)):
                found.append((x, y, both))
    return found
