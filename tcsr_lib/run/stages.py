"""XTRA's plan: which stages are needed, where they go, and whether one's output fits the next."""

import functools
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tcsr_lib import xtra
from tcsr_lib.config import FIELDS, Config, Names, UserError
from tcsr_lib.envs import atari, gyms, published
from tcsr_lib.replay import check_fits
from tcsr_lib.store import compare
from tcsr_lib.store.dataset import Dataset, is_finished
from tcsr_lib.store.run_folder import RunFolder, load_run
from tcsr_lib.system import files, machine, terminal

# The settings that first matter in a stage. The stages before it ignore them, and so can be shared
# by runs that differ in them. All other settings apply to every stage.
DATASET = "dataset_steps", "dataset_games"
TEACHER = "window_steps", "dataset_passes", "imitation", "whole_batches"
FINE_TUNING = (
    "seed",
    "tcsr",
    "tcsr_weight",
    "decoder",
    "decoder_batch",
    "xtra",
    "sources",
    "pretrained",
    "start_from",
    "all_actions",
    "load",
    "warm_start",
    "mix_sources",
    "task_weights",
    "log_every",
    "eval_every",
)


def resolve(cfg: Config) -> Config:
    """Fill in what follows from a run's inputs, and sort them, however they were given."""
    cfg = compare.with_paths(cfg, os.path.expanduser)
    typed = [name for name in ",".join(cfg.sources).split(",") if name.strip()]
    sources = tuple(sorted(distinct([*map(atari.find_game, typed)], "sources")))
    if cfg.pretrained and RunFolder(cfg.pretrained).is_exported:  # it has no data to mix in
        cfg = cfg.replace(mix_sources=False)

    if (cfg.offline or cfg.pretrained) and RunFolder.of(cfg).result():  # its inputs may be gone
        there = RunFolder.of(cfg).config()
        if cfg.xtra:
            sources = sources or there.sources
        return cfg.replace(game=cfg.game or there.game, sources=sources)
    if cfg.offline:
        return resolve_offline(cfg)
    if cfg.env:
        return gyms.fit(cfg)
    if not cfg.xtra:
        return cfg

    if cfg.pretrained:
        student = RunFolder(cfg.pretrained).config()
        if student.method != "student":
            raise UserError(f"--pretrained needs a student: {cfg.pretrained} is {student.method}")
        learned = tuple(student.games)
        if sources and sources != learned:
            raise UserError(f"{cfg.pretrained} learned {listed(learned)}, not {listed(sources)}")
        sources = learned
    sources = sources or published.usual_sources(cfg.game)
    if cfg.game in sources:
        raise UserError(f"{cfg.game} is the target, so it cannot be among the sources")
    return cfg.replace(sources=sources)


def resolve_offline(cfg: Config) -> Config:
    games = distinct([Dataset(path).game for path in cfg.offline], "datasets")
    joined = "+".join(sorted(games))
    if not cfg.game:
        return resolve(cfg.replace(game=joined))  # now that it has a folder, it may be finished
    if cfg.game != joined:
        raise UserError(f"the data is of {listed(games)}, not {cfg.game}: leave --game out")
    taught = distinct([RunFolder(path).config().game for path in cfg.teachers], "teachers")
    if taught and sorted(taught) != sorted(games):
        problem = f"the teachers play {listed(taught)}, but the datasets are of {listed(games)}"
        raise UserError(problem)
    return cfg.replace(offline=by_game(games, cfg.offline), teachers=by_game(taught, cfg.teachers))


listed = ", ".join


def distinct(games: list[str], among: str) -> list[str]:
    for game in games:
        if games.count(game) > 1:
            raise UserError(f"{game} is repeated among the {among}")
    return games


def by_game(games: list[str], paths: Names) -> Names:
    return tuple(path for _, path in sorted(zip(games, paths, strict=True)))


def check_inputs(cfg: Config) -> dict[str, int]:
    """Refuse whatever would fail later, reading all the data to do so. Gives its checksums."""
    shared = compare.NETWORK if cfg.pretrained else [*compare.FRAME, "discount"]
    for path in filter(None, [*cfg.teachers, cfg.pretrained]):
        run = RunFolder(path)
        if not run.result() and not run.is_exported:
            raise UserError(f"{path} is unfinished: the command that began it carries on")
        compare.check_fit(path, run.config(), cfg, shared)
        load_run(path)

    datasets = xtra.datasets_of(cfg)
    for data in datasets:
        compare.check_fit(data.path, data, cfg, compare.FRAME)
    check_sizes(cfg, [xtra.slots(cfg, data) * data.shard_steps for data in datasets])

    student = xtra.student_of(cfg)
    for i, data in enumerate(datasets):
        # The run itself, this game's teacher and the student must all have had this very data.
        teacher = map(RunFolder, cfg.teachers[i : i + 1])
        for run in filter(None, [RunFolder.of(cfg), *teacher, student]):
            if run.config_file.exists() and run.datasets().get(data.game) != data.checksum:
                raise UserError(f"{run.path} was not trained on the data that is in {data.path}")
        data.verify()
        if student:
            for shard in range(data.shards):
                labels = student.label_file(data.game, shard)
                if cfg.pretrained or labels.exists():
                    files.read_arrays(labels)
        seen = xtra.shards_due(cfg, data, cfg.updates - 1)
        if seen < data.shards:
            terminal.say(f"This short run sees {seen} of the {data.shards} shards of {data.path}.")
    return {data.game: data.checksum for data in datasets}


def check_sizes(cfg: Config, windows: list[int]) -> None:
    """`windows` are the steps of each source that are held at a time."""
    if not windows:
        return check_fits(cfg, cfg.capacity, "--steps")
    games = len(windows)
    if games > cfg.batch_size:
        raise UserError(f"--batch-size {cfg.batch_size} is too small to share among {games} games")
    if min(windows) < cfg.share(games):
        raise UserError(f"{min(windows)} steps of a dataset cannot fill its share of a batch")
    own = 0 if cfg.offline else cfg.capacity
    check_fits(cfg, own + sum(windows), "--window-steps")


class Stage(NamedTuple):
    """A run or, given `collect_from`, the dataset `cfg.out`."""

    cfg: Config
    collect_from: str = ""

    @property
    def finished(self) -> bool:
        if self.collect_from:
            return is_finished(Path(self.cfg.out))
        return bool(RunFolder.of(self.cfg).result())

    def describe(self) -> str:
        cfg = self.cfg
        text = f"  {cfg.method:<10}{cfg.out}: {cfg.size}"
        if self.collect_from:
            steps = cfg.shard_steps * cfg.shards
            text = f"  dataset   {cfg.out}: {steps:,} steps in {cfg.shards} shards"
        return f"{text}, finished" if self.finished else text

    def collect(self, time_limit: float) -> None:
        settings = {name: getattr(self.cfg, name) for name in DATASET + compare.SPEED}
        xtra.collect(self.collect_from, self.cfg.out, time_limit, **settings)


def earlier_stage(cfg: Config, game: str, kind: str, ignored: Names = (), **inputs: Any) -> Config:
    """A stage that `cfg` is fine-tuned from. What it ignores has the preset's values."""
    usual = compare.preset_values(cfg.preset)
    own = cfg.replace(game=game, **{name: usual[name] for name in FINE_TUNING + ignored})

    folder = f"{game}-{kind}-{cfg.preset}-s0"
    changes = [
        (name, float(value) if FIELDS[name].type is float else value)
        for name, value in compare.unusual(own).items()
    ]
    if changes:  # other settings get another folder
        folder += f"-{zlib.crc32(repr(changes).encode()):08x}"
    home = RunFolder.of(cfg).path / ".."
    if cfg.experiment and not cfg.out:  # experiments share their stages
        home = Path("runs")
    return own.replace(out=os.path.normpath(home / folder), **inputs)


def plan(cfg: Config) -> list[Stage]:
    """All that `--xtra` does, in order and checked. What nothing needs any more is left out."""
    sources = []
    datasets = []
    teachers = []
    for game in cfg.sources:
        source = earlier_stage(cfg, game, "source", DATASET + TEACHER, as_source=True)
        data = earlier_stage(cfg, game, "dataset", TEACHER)
        sources.append(Stage(source))
        datasets.append(Stage(data, collect_from=source.out))
        teachers.append(Stage(earlier_stage(cfg, game, "teacher", offline=(data.out,))))
    student = Stage(
        earlier_stage(
            cfg,
            "+".join(cfg.sources),
            "student",
            offline=tuple(stage.cfg.out for stage in datasets),
            teachers=tuple(stage.cfg.out for stage in teachers),
        )
    )
    last = Stage(cfg.replace(pretrained=student.cfg.out, out=str(RunFolder.of(cfg).path)))

    stages = []
    for source_run, collection, teacher in zip(sources, datasets, teachers, strict=True):
        if not collection.finished:
            stages.append(source_run)
        stages.append(collection)
        if not student.finished:
            stages.append(teacher)
    stages += student, last

    for stage in stages:
        if not stage.collect_from:
            folder = RunFolder.of(stage.cfg)
            folder.check_matches(folder.as_begun(stage.cfg))
    window = xtra.slots(cfg, cfg) * cfg.shard_steps
    check_sizes(teachers[0].cfg, [window])
    check_sizes(cfg, [window] * len(cfg.sources))
    check_fits(cfg, cfg.shard_steps * cfg.dataset_games, "--dataset-steps")
    return [last] if last.finished else stages


def in_turn(stages: list[Stage]) -> Iterator[Stage]:
    """Each stage to try next, until all are finished.

    Several commands can share the stages. One that is still unfinished after its turn is in
    another command's hands, so the next that is ready is tried, and with none there is a wait.
    """
    say_once = functools.cache(terminal.say)
    while waiting := {stage.cfg.out: stage for stage in stages if not stage.finished}:
        for stage in waiting.values():
            if waiting.keys().isdisjoint([stage.collect_from, *stage.cfg.inputs]):
                yield stage
                machine.free_memory()
                if stage.finished:
                    break
        else:
            say_once(f"Waiting for another command to finish {next(iter(waiting))}.")
            time.sleep(5)
