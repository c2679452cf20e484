"""A run is a folder: its settings, log, checkpoint and result. docs/formats.md describes each."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tcsr import Learner
from tcsr_lib.config import FIELDS, FROM_ENV, VERSION, Config, UserError
from tcsr_lib.envs import atari, published
from tcsr_lib.store import code, compare, legacy
from tcsr_lib.system import files

FORMAT = 1
PLAYING = "model.", "decoder."  # the weights that an exported agent keeps
Json = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        self.config_file = self.path / "config.json"
        self.log_file = self.path / "metrics.jsonl"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self.result_file = self.path / "result.json"
        self.agent_file = self.path / "agent.pt"  # an exported agent has this and no checkpoint

    @staticmethod
    def of(cfg: Config) -> "RunFolder":
        name = f"{cfg.game}-{cfg.method}-{cfg.preset}"
        if cfg.out or not cfg.experiment:
            return RunFolder(cfg.out or f"runs/{name}-s{cfg.seed}")
        changed = changes(compare.with_paths(cfg, os.path.relpath))
        words = "".join("-" + compare.as_typed(*change) for change in changed.items())
        safe = re.sub(r"[^\w.=+-]", "_", words, flags=re.ASCII)
        if len(words) > 100 or safe != words:  # too long for a name, or holding a path
            words = f"{safe[:90]}-{zlib.crc32(os.fsencode(words)):08x}"
        return RunFolder(f"runs/{cfg.experiment.strip()}/{name}{words}-s{cfg.seed}")

    def snapshot_file(self, update: int) -> Path:
        return self.path / "snapshots" / f"{update}.pt"

    def label_file(self, game: str, shard: int) -> Path:
        return self.path / "labels" / f"{game}-{shard}.npz"

    # Reading.

    @property
    def is_exported(self) -> bool:
        return self.agent_file.exists() and not self.checkpoint_file.exists()

    def description(self) -> Json:
        return files.read_description(self.config_file, "run", FORMAT)

    def settings(self) -> Config:
        """The run's settings, with the paths of its inputs as they were typed."""
        stored = self.description()
        with files.reading(self.config_file):
            settings = legacy.BEFORE | {"game": stored["game"], "preset": stored["preset"]}
            for name in FIELDS.keys() & stored.keys():
                value = stored[name]
                settings[name] = tuple(value) if isinstance(value, list) else value
            try:
                return Config(**settings)
            except UserError as error:
                raise ValueError(error) from None  # so that the file is blamed

    def config(self, expected: Collection[str] = ()) -> Config:
        """The same, with each input where it now is, or is `expected` to have been.

        The folders may have been moved together, so it is first sought relative to this one.
        """
        cfg = self.settings()

        def find(path: str) -> str:
            relative = self.description()["relative_paths"][path]
            moved = os.path.normpath(self.path.resolve() / relative)
            return moved if os.path.exists(moved) or moved in expected else path

        with files.reading(self.config_file):
            return compare.with_paths(cfg, find)

    def datasets(self) -> dict[str, int]:
        """The checksum of each game's data."""
        with files.reading(self.config_file):
            return dict(self.description()["datasets"])

    def result(self) -> Json:
        """Empty until the run is finished."""
        if not self.result_file.exists():
            return {}
        with files.reading(self.result_file):
            result = json.loads(self.result_file.read_bytes())
            with contextlib.suppress(ValueError):
                return result | {"mean": float(str(result["mean"]))}
            raise ValueError(f"its mean is {json.dumps(result['mean'])}, which is no number")

    def checkpoint(self) -> Json:
        checkpoint = files.read_tensors(self.checkpoint_file)
        with files.reading(self.checkpoint_file):
            return checkpoint | {name: int(checkpoint[name]) for name in ("update", "log_bytes")}

    def lines(self) -> list[Json]:
        """The log, without a last line that is torn or is being written."""
        with files.reading(self.log_file):
            lines = self.log_file.read_bytes().splitlines()
            return [json.loads(line) for line in lines if line.rstrip().endswith(b"}")]

    # Is this the run that is being asked for?

    def as_begun(self, cfg: Config, typed: Collection[str] = ()) -> Config:
        """`cfg`, but with the values that its preset had when the run here began."""
        if not self.config_file.exists():
            return cfg
        there = self.config()
        if there.preset != cfg.preset:
            return cfg
        then = compare.unusual(there)
        chosen = {*legacy.chosen(self.description(), then), *compare.unusual(cfg), *typed}
        kept = {name: then[name] for name in then if name not in chosen and name not in FROM_ENV}
        if there.env == cfg.env:
            kept |= legacy.reading(self.description(), there)
        return cfg.replace(**kept)

    def check_matches(self, cfg: Config) -> None:
        """Refuse a folder that holds anything but the run that `cfg` describes."""
        if not self.path.exists() or (self.path.is_dir() and self.is_unused()):
            return
        if self.agent_file.exists():
            raise UserError(f"{self.path} is an exported agent: use --start-from {self.path}")
        here = compare.with_paths(cfg, os.path.realpath)
        there = compare.with_paths(self.config(expected=here.inputs), os.path.realpath)
        changed = compare.differences(there, here, compare.FIXED)
        if changed:
            raise UserError(
                f"{self.path} holds a run with other settings ({changed}):"
                " choose another --out, or give each setting a folder with --experiment NAME"
            )

    def is_edited(self, cfg: Config) -> bool:
        """Whether the run last had other code than today's. A new version is no edit."""
        stored = self.description()
        method = stored.get("code", [""])[-1]
        if not method.startswith(f"{VERSION}-"):
            return False
        return (method, stored["env_code"]) != (code.of_method(), code.of_environment(cfg))

    def is_unused(self) -> bool:
        """Whether it holds no more than a command leaves if it is killed as it starts."""
        left = [file for file in self.path.iterdir() if file.name != "config.json.part"]
        return all(file == self.log_file and file.stat().st_size == 0 for file in left)

    # Writing.

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other commands out. A new folder goes again if nothing gets written to it."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with files.locked(self.log_file) as self.log_stream:
            try:
                yield
            finally:
                if self.is_unused():
                    self.log_file.unlink()
                    with contextlib.suppress(OSError):  # another run may have moved in beside it
                        for folder in made:
                            folder.rmdir()

    def begin(self, cfg: Config, datasets: dict[str, int], machine: Json) -> None:
        here = self.path.resolve()
        about = {
            "chosen": list(compare.unusual(cfg)),
            "relative_paths": {p: os.path.relpath(os.path.realpath(p), here) for p in cfg.inputs},
            "datasets": datasets,
            "code": [code.of_method()],
            "env_code": code.of_environment(cfg),
            "versions": {
                "python": platform.python_version(),
                "torch": torch.__version__,  # this names its CUDA build too
                "numpy": importlib.metadata.version("numpy"),
                "ale-py": importlib.metadata.version("ale-py"),
            },
            "machine": machine,
        }
        files.write_json(self.config_file, {"format": FORMAT} | dataclasses.asdict(cfg) | about)

    def record_code(self, cfg: Config) -> None:
        """Add today's code to that which the run has had."""
        stored = self.description()
        versions = list(stored.get("code", ["unrecorded"]))
        if versions[-1] != code.of_method():
            versions.append(code.of_method())
        now = stored | {"code": versions, "env_code": code.of_environment(cfg)}
        if now != stored:
            files.write_json(self.config_file, now)

    def rewind(self) -> Json:
        """The checkpoint to resume from, if any. Later log lines go, to be written again."""
        logged = self.log_file.stat().st_size
        if not logged and not self.checkpoint_file.exists():
            return {}
        checkpoint = self.checkpoint()
        if logged < checkpoint["log_bytes"]:
            raise UserError(f"{self.log_file} is damaged: it is shorter than at the checkpoint")
        self.log_stream.truncate(checkpoint["log_bytes"])
        return checkpoint

    def log(self, line: Json) -> None:
        text = json.dumps(line).encode() + b"\n"
        try:
            while text:  # a disk that is filling up takes only a part
                text = text[self.log_stream.write(text) :]
        except OSError as error:
            raise UserError(f"cannot write {self.log_file}: {error}") from None

    def save(self, state: Json) -> None:
        os.fsync(self.log_stream.fileno())
        logged = self.log_file.stat().st_size
        files.write_tensors(self.checkpoint_file, state | {"log_bytes": logged})


def changes(cfg: Config) -> Json:
    """A run's differences from its preset, but for those that its game, method and seed tell."""
    told = ["seed", "tcsr", "xtra", "as_source", "env", *FROM_ENV]
    if cfg.sources == published.usual_sources(cfg.game):
        told.append("sources")
    return {name: value for name, value in compare.unusual(cfg).items() if name not in told}


class Trained(NamedTuple):
    cfg: Config
    learner: Learner
    updates: int  # that it has had


def load_run(path: str, **changes: Any) -> Trained:
    """The latest networks of a run or an exported agent. `changes` are to its settings."""
    folder = RunFolder(path)
    cfg = folder.config()
    if not cfg.env:
        cfg = cfg.replace(game="+".join(map(atari.find_game, cfg.games)))
    cfg = cfg.replace(**changes)

    file = folder.agent_file if folder.is_exported else folder.checkpoint_file
    with files.reading(file):
        stored = files.read_tensors(file)
        learner = Learner(cfg.architecture, cfg.objective, stored["actions"])
        weights = stored["learner"]
        if folder.is_exported:  # the heads of the losses that it lacks stay as they were made
            heads = {k: x for k, x in learner.state_dict().items() if not k.startswith(PLAYING)}
            weights = heads | weights
        learner.load_state_dict(weights)
        return Trained(cfg, learner.eval(), int(stored["update"]))


def export(run: str, out: str) -> None:
    """Make a folder that plays as the run does, without what only training needs."""
    cfg, learner, updates = load_run(run)
    folder = RunFolder(out)
    if folder.path.exists() and not folder.is_unused():
        raise UserError(f"{out} is not empty: export to a new folder")
    weights = learner.state_dict()
    if cfg.method != "student":  # a student is made to be trained further
        weights = {name: x for name, x in weights.items() if name.startswith(PLAYING)}
    agent = {"learner": weights, "actions": learner.model.actions, "update": updates}
    files.write_tensors(folder.agent_file, agent)

    # An agent is made to be shared, so it names its inputs without saying where they were kept.
    named = compare.with_paths(cfg, lambda path: Path(path).resolve().name)
    paths = {
        "out": "",
        "offline": named.offline,
        "teachers": named.teachers,
        "pretrained": named.pretrained,
        "start_from": named.start_from,
        "relative_paths": {name: f"../{name}" for name in named.inputs},
    }
    files.write_json(folder.config_file, RunFolder(run).description() | paths)
