"""XTRA's chain: which stages are needed, where they go, whether one's output fits the next, and running them."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import atari
import clock
import files
import gyms
import terminal
import xtra
from config import FIELDS, FRAME_SETTINGS, Config, UserError, affecting, differences, preset_values, unusual, with_paths
from dataset import Dataset, is_finished
from replay import check_fits
from run_folder import RunFolder
from speed import free_memory

SHOOTERS, MAZES, DIVERSE = atari.SHOOTERS, atari.MAZES, atari.DIVERSE
NETWORK_SETTINGS = affecting("frames", "network")
DATASET_SETTINGS = affecting("dataset")
WINDOW_SETTINGS = affecting("teacher")
FINE_TUNING_SETTINGS = affecting("fine-tuning")  # the earlier stages ignore these, and so all seeds share them
COLLECTING_SETTINGS = affecting("dataset", "speed")


def resolve(cfg: Config) -> Config:
    """Fill in what follows from a run's inputs, and put them in one order however they were given."""
    cfg = with_paths(cfg, os.path.expanduser)
    typed = [name for text in cfg.sources for name in text.split(",") if name.strip()]
    sources = sorted(distinct([atari.find_game(name) for name in typed], "sources"))
    if (cfg.offline or cfg.pretrained) and RunFolder.of(cfg).result():  # it needs its inputs no longer
        there = RunFolder.of(cfg).config()
        return dataclasses.replace(cfg, game=cfg.game or there.game, sources=(*(sources or there.sources * cfg.xtra),))
    if cfg.offline:
        games = distinct([Dataset(path).game for path in cfg.offline], "datasets")
        if not cfg.game:
            return resolve(dataclasses.replace(cfg, game="+".join(sorted(games))))
        if cfg.game != "+".join(sorted(games)):
            raise UserError(f"the data is of {', '.join(games)}, not {cfg.game}: leave --game out")
        taught = distinct([RunFolder(path).config().game for path in cfg.teachers], "teachers")
        if cfg.teachers and sorted(taught) != sorted(games):
            raise UserError(f"the teachers play {', '.join(taught)}, but the datasets are of {', '.join(games)}")
        return dataclasses.replace(cfg, offline=in_order(games, cfg.offline), teachers=in_order(taught, cfg.teachers))
    if not cfg.xtra:
        return gyms.fit(cfg) if cfg.env else cfg
    if cfg.pretrained:
        student = RunFolder(cfg.pretrained).config()
        if student.method != "student":
            raise UserError(f"--pretrained needs a student, and the method of {cfg.pretrained} is {student.method}")
        if sources and sources != student.games:
            raise UserError(f"{cfg.pretrained} learned {', '.join(student.games)}, not {', '.join(sources)}")
        sources = student.games
    sources = sources or list(atari.usual_sources(cfg.game))
    if cfg.game in sources:
        raise UserError(f"{cfg.game} is the target, so it cannot be among the sources")
    return dataclasses.replace(cfg, sources=tuple(sources))


def distinct(games: list[str], among: str) -> list[str]:
    if repeated := [game for game in games if games.count(game) > 1]:
        raise UserError(f"{repeated[0]} is repeated among the {among}")
    return games


def in_order(games: list[str], paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for _, path in sorted(zip(games, paths, strict=True)))


def check_inputs(cfg: Config) -> dict[str, int]:
    """Refuse whatever would fail later, reading all the data to do so. Gives each game's dataset's checksum."""
    if cfg.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard needs the package: pip install tensorboard")
    for path in filter(None, (*cfg.teachers, cfg.pretrained)):
        if not RunFolder(path).result():
            raise UserError(f"{path} is unfinished: the command that began it carries on from there")
        shared = NETWORK_SETTINGS if cfg.pretrained else (*FRAME_SETTINGS, "discount")
        if changed := differences(RunFolder(path).config(), cfg, shared):
            raise UserError(f"{path} does not fit this run: {changed}")
        RunFolder(path).checkpoint()

    datasets = xtra.datasets_of(cfg)
    for data in datasets:
        if changed := differences(data, cfg, FRAME_SETTINGS):
            raise UserError(f"{data.path} has frames of another shape: {changed}")
    check_sizes(cfg, [xtra.slots(cfg, data) * data.shard_steps for data in datasets])
    for i, data in enumerate(datasets):
        for run in RunFolder.of(cfg), *map(RunFolder, filter(None, (*cfg.teachers[i : i + 1], cfg.pretrained))):
            if run.config_file.exists() and run.datasets().get(data.game) != data.checksum:
                raise UserError(f"{run.path} was not trained on the data that is in {data.path}")
        data.verify()
        student = RunFolder(cfg.pretrained) if cfg.pretrained else RunFolder.of(cfg)
        for labels in (student.label_file(data.game, shard) for shard in range(data.shards)):
            if cfg.pretrained or labels.exists():
                files.read_arrays(labels)
        if (seen := xtra.shards_due(cfg, data, cfg.updates - 1)) < data.shards:
            terminal.say(f"This run is too short to see more than {seen} of the {data.shards} shards of {data.path}.")
    return {data.game: data.checksum for data in datasets}


def check_sizes(cfg: Config, windows: list[int]) -> None:
    """`windows` are the steps of each source that are held at a time."""
    if len(windows) > cfg.batch_size:
        raise UserError(f"--batch-size {cfg.batch_size} is too small to share among {len(windows)} games")
    if windows and min(windows) < cfg.share(len(windows)):
        raise UserError(f"{min(windows)} steps of a dataset cannot fill its share of a batch of {cfg.batch_size}")
    check_fits(cfg, sum(windows) + (0 if cfg.offline else cfg.capacity), "--window-steps" if windows else "--steps")


class Stage(NamedTuple):
    """A run or, given `collect_from`, the dataset `cfg.out`."""

    cfg: Config
    collect_from: str = ""

    @property
    def finished(self) -> bool:
        return is_finished(Path(self.cfg.out)) if self.collect_from else bool(RunFolder.of(self.cfg).result())

    def describe(self) -> str:
        cfg = self.cfg
        size = f"{cfg.shard_steps * cfg.shards:,} steps in {cfg.shards} shards" if self.collect_from else cfg.size
        kind = "dataset" if self.collect_from else cfg.method
        return f"  {kind:<10}{RunFolder.of(cfg).path}: {size}" + ", finished" * self.finished

    def work(self) -> dict[str, int]:
        """As clock.work. Collecting is like acting, labelling is like a sweep, and the sources double a batch."""
        cfg = self.cfg
        work = clock.work(cfg, cfg.updates, min(cfg.window_steps, cfg.dataset_steps) * (cfg.method == "teacher"))
        work["sweeps"] += len(cfg.teachers) * cfg.dataset_steps // cfg.sweep_size
        work["learning"] *= 2 if cfg.xtra and cfg.mix_sources else max(1, len(cfg.teachers) * cfg.whole_batches)
        return {"acting": cfg.shard_steps * len(cfg.snapshot_updates)} if self.collect_from else work


def earlier_stage(cfg: Config, game: str, kind: str, ignored: tuple[str, ...] = (), **inputs: Any) -> Config:
    """A stage that `cfg` is fine-tuned from. It has the preset's values for the settings that it ignores."""
    usual = preset_values(cfg.preset)
    own = dataclasses.replace(cfg, game=game, **{name: usual[name] for name in FINE_TUNING_SETTINGS + ignored})
    name = f"{game}-{kind}-{cfg.preset}-s0"
    changes = [(name, float(value) if FIELDS[name].type is float else value) for name, value in unusual(own).items()]
    if changes:  # other settings, other folder
        name += f"-{zlib.crc32(repr(changes).encode()):08x}"
    home = Path("runs") if cfg.experiment and not cfg.out else RunFolder.of(cfg).path / ".."  # shared by experiments
    return dataclasses.replace(own, out=os.path.normpath(home / name), **inputs)


def plan(cfg: Config) -> list[Stage]:
    """All that `--xtra` does, in order and already checked. Stages whose product is there already are left out."""
    sources, datasets, teachers = [], [], []
    for game in cfg.sources:
        sources.append(Stage(earlier_stage(cfg, game, "source", DATASET_SETTINGS + WINDOW_SETTINGS, as_source=True)))
        datasets.append(Stage(earlier_stage(cfg, game, "dataset", WINDOW_SETTINGS), collect_from=sources[-1].cfg.out))
        teachers.append(Stage(earlier_stage(cfg, game, "teacher", offline=(datasets[-1].cfg.out,))))
    offline, taught = (tuple(stage.cfg.out for stage in stages) for stages in (datasets, teachers))
    student = Stage(earlier_stage(cfg, "+".join(cfg.sources), "student", offline=offline, teachers=taught))
    last = Stage(dataclasses.replace(cfg, pretrained=student.cfg.out, out=str(RunFolder.of(cfg).path)))

    stages = []
    for source_run, collection, teacher in zip(sources, datasets, teachers, strict=True):
        stages += [source_run] * (not collection.finished) + [collection] + [teacher] * (not student.finished)
    for run in (stage.cfg for stage in (*stages, student, last) if not stage.collect_from):
        RunFolder.of(run).check_matches(RunFolder.of(run).as_begun(run))
    window = xtra.slots(cfg, cfg) * cfg.shard_steps
    check_sizes(teachers[0].cfg, [window])
    check_sizes(cfg, [window] * len(cfg.sources))
    check_fits(cfg, cfg.shard_steps * cfg.dataset_games, "--dataset-steps")
    return [last] if last.finished else [*stages, student, last]


def chain(cfg: Config, why: str, train: Callable[..., dict[str, Any] | None]) -> dict[str, Any] | None:
    """XTRA from nothing: each stage is an ordinary run or dataset, and is reused once it is finished."""
    todo, began, left = plan(cfg), time.monotonic(), cfg.time_limit
    title = f"Preset {cfg.preset}, {why}: {cfg.method} on {cfg.game} from {', '.join(cfg.sources)}, in these stages:"
    terminal.say(title, *(stage.describe() for stage in todo))
    settings, say_once = {name: getattr(cfg, name) for name in COLLECTING_SETTINGS}, functools.cache(terminal.say)
    while waiting := {stage.cfg.out: stage for stage in todo[:-1] if not stage.finished}:
        for stage in (each for each in waiting.values() if not waiting.keys() & {each.collect_from, *each.cfg.inputs}):
            with contextlib.suppress(files.Busy):  # another command has this stage: try the next
                if stage.collect_from:
                    xtra.collect(stage.collect_from, stage.cfg.out, left, **settings)
                else:
                    train(dataclasses.replace(stage.cfg, time_limit=left), why, among=todo)
                break
        else:
            say_once(f"Waiting for another command to finish {next(iter(waiting))}.")
            time.sleep(5)
        free_memory()
        if cfg.time_limit and (left := cfg.time_limit - (time.monotonic() - began)) <= 0:
            terminal.say("Stopped at the time limit. The same command carries on from there.")
            return None
    return train(dataclasses.replace(todo[-1].cfg, time_limit=left), why, among=todo)
