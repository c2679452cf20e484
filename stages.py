"""XTRA's four stages as runs: which are needed, where they go, and whether one's output fits the next."""

import dataclasses
import importlib.util
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import atari
import dataset
import files
import xtra
from config import FIELDS, FRAME_SETTINGS, Config, UserError, differences, preset, with_paths
from dataset import Dataset
from replay import check_fits
from run_folder import RunFolder

# XTRA's Table 5. A shooter or a maze game pretrains on the other four, and any other game on the diverse ones.
SHOOTERS = "Assault", "Carnival", "Centipede", "DemonAttack", "Phoenix"
MAZES = "Alien", "Amidar", "BankHeist", "MsPacman", "WizardOfWor"
DIVERSE = "Carnival", "Centipede", "Phoenix", "Pooyan", "Riverraid", "VideoPinball", "WizardOfWor", "YarsRevenge"

NETWORK_SETTINGS = (
    *FRAME_SETTINGS,
    *("stack", "encoder", "planes", "blocks", "one_hot_actions", "lstm_size", "support", "resolution"),
    *("projector_width", "predictor_width"),
)
# The earlier stages ignore these, and so are shared by all seeds, by `--tcsr` and by the ablations.
FINE_TUNING_SETTINGS = (
    *("xtra", "sources", "load", "mix_sources", "task_weights", "all_actions", "seed", "tcsr", "tcsr_weight"),
    *("decoder", "decoder_batch", "log_every", "eval_every"),
)
DATASET_SETTINGS = "dataset_steps", "dataset_games"
WINDOW_SETTINGS = "window_steps", "dataset_passes"
COLLECTING_SETTINGS = *DATASET_SETTINGS, "device", "compile", "precision", "search"


def resolve(cfg: Config) -> Config:
    """Fill in what follows from a run's inputs, and put them in one order however they were given."""
    cfg = with_paths(cfg, os.path.expanduser)
    if cfg.offline:
        games = distinct([Dataset(path).game for path in cfg.offline], "datasets")
        if cfg.game not in ("", "+".join(sorted(games))):
            raise UserError(f"the data is of {', '.join(games)}, not {cfg.game}: leave --game out")
        taught = distinct([RunFolder(path).config().game for path in cfg.teachers], "teachers")
        if cfg.teachers and sorted(taught) != sorted(games):
            raise UserError(f"the teachers play {', '.join(taught)}, but the datasets are of {', '.join(games)}")
        offline, teachers = in_order(games, cfg.offline), in_order(taught, cfg.teachers)
        return dataclasses.replace(cfg, game="+".join(sorted(games)), offline=offline, teachers=teachers)
    if not cfg.xtra:
        return cfg

    typed = [name for text in cfg.sources for name in text.split(",") if name.strip()]
    sources = sorted(distinct([atari.find_game(name) for name in typed], "sources"))
    if cfg.pretrained:
        student = RunFolder(cfg.pretrained).config()
        if student.method != "student":
            raise UserError(f"--pretrained needs a student, and the method of {cfg.pretrained} is {student.method}")
        if sources and sources != student.games:
            raise UserError(f"{cfg.pretrained} learned {', '.join(student.games)}, not {', '.join(sources)}")
        sources = student.games
    group = SHOOTERS if cfg.game in SHOOTERS else MAZES if cfg.game in MAZES else DIVERSE
    sources = sources or [game for game in group if game != cfg.game]
    if cfg.game in sources:
        raise UserError(f"{cfg.game} is the target, so it cannot be among the sources")
    return dataclasses.replace(cfg, sources=tuple(sources))


def distinct(games: list[str], among: str) -> list[str]:
    for game in games:
        if games.count(game) > 1:
            raise UserError(f"{game} is repeated among the {among}")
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
            print(f"This run is too short to see more than {seen} of the {data.shards} shards of {data.path}.")
    return {data.game: data.checksum for data in datasets}


def check_sizes(cfg: Config, windows: list[int]) -> None:
    """`windows` are the steps of each source that are held at a time."""
    if len(windows) > cfg.batch_size:
        raise UserError(f"--batch-size {cfg.batch_size} is too small to share among {len(windows)} games")
    if windows and min(windows) < cfg.batch_size // len(windows):
        raise UserError(f"{min(windows)} steps of a dataset cannot fill its share of a batch of {cfg.batch_size}")
    check_fits(cfg, sum(windows) + (0 if cfg.offline else cfg.capacity), "--window-steps" if windows else "--steps")


class Stage(NamedTuple):
    """A run or, given `collect_from`, the dataset `cfg.out`."""

    cfg: Config
    collect_from: str = ""

    @property
    def finished(self) -> bool:
        return dataset.is_finished(Path(self.cfg.out)) if self.collect_from else bool(RunFolder.of(self.cfg).result())

    def describe(self) -> str:
        cfg = self.cfg
        size = f"{cfg.shard_steps * cfg.shards:,} steps in {cfg.shards} shards" if self.collect_from else cfg.size
        path = RunFolder.of(cfg).path
        return f"  {'dataset' if self.collect_from else cfg.method:<10}{path}: {size}" + ", finished" * self.finished


def plan(cfg: Config) -> list[Stage]:
    """All that `--xtra` does, in order and already checked. Stages whose product is there already are left out."""
    home, defaults = RunFolder.of(cfg).path.parent, dataclasses.asdict(preset(cfg.preset))

    def stage(game: str, kind: str, ignored: tuple[str, ...], **changes: Any) -> Config:
        """Its folder is named for its game and preset, and for any other settings by their checksum."""
        own = dataclasses.replace(cfg, **{name: defaults[name] for name in FINE_TUNING_SETTINGS + ignored})
        fixed = [name for name, field in FIELDS.items() if not field.metadata["free"] and name != "game"]
        unusual = [(name, float(v) if FIELDS[name].type is float else v) for name in fixed
                   if (v := getattr(own, name)) != defaults[name]]  # fmt: skip
        name = f"{game}-{kind}-{cfg.preset}-s0" + (f"-{zlib.crc32(repr(unusual).encode()):08x}" if unusual else "")
        return dataclasses.replace(own, game=game, out=str(home / name), **changes)

    sources, datasets, teachers = [], [], []
    for game in cfg.sources:
        sources.append(Stage(stage(game, "source", DATASET_SETTINGS + WINDOW_SETTINGS, as_source=True)))
        datasets.append(Stage(stage(game, "dataset", WINDOW_SETTINGS), collect_from=sources[-1].cfg.out))
        teachers.append(Stage(stage(game, "teacher", (), offline=(datasets[-1].cfg.out,))))
    inputs = {"offline": tuple(data.cfg.out for data in datasets), "teachers": tuple(t.cfg.out for t in teachers)}
    student = Stage(stage("+".join(cfg.sources), "student", (), **inputs))
    last = Stage(dataclasses.replace(cfg, pretrained=student.cfg.out))

    stages = []
    for source, data, teacher in zip(sources, datasets, teachers, strict=True):
        stages += [source] * (not data.finished) + [data] + [teacher] * (not student.finished)
    for each in *stages, student, last:
        if not each.collect_from:
            RunFolder.of(each.cfg).check_matches(each.cfg)
    window = min(cfg.shards, max(1, cfg.window_steps // cfg.shard_steps)) * cfg.shard_steps
    check_sizes(teachers[0].cfg, [window])
    check_sizes(cfg, [window] * len(cfg.sources))
    check_fits(cfg, cfg.shard_steps * cfg.dataset_games, "--dataset-steps")
    return [last] if last.finished else [*stages, student, last]
