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
from typing import Any

import torch

import atari
import files
from config import FIELDS, FIXED, Config, UserError, as_typed, differences, preset_values, unusual, why_idle, with_paths
from tcsr import Learner

FORMAT = 1
PLAYING = "model.", "decoder."  # the weights that an exported agent keeps
NOT_SETTINGS = "format", "chosen", "relative_paths", "datasets", "versions", "machine"  # in config.json


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        self.config_file, self.log_file = self.path / "config.json", self.path / "metrics.jsonl"
        self.checkpoint_file, self.result_file = self.path / "checkpoint.pt", self.path / "result.json"
        self.agent_file = self.path / "agent.pt"  # in an exported agent, in the checkpoint's place
        self.board: Any = None

    @staticmethod
    def of(cfg: Config) -> "RunFolder":
        if cfg.out or not cfg.experiment:
            return RunFolder(cfg.out or f"runs/{cfg.game}-{cfg.method}-{cfg.preset}-s{cfg.seed}")
        words = "".join("-" + as_typed(*change) for change in changes(with_paths(cfg, os.path.relpath)).items())
        if len(words) > 100 or re.search(r"[^\w.=+-]", words, re.ASCII):  # too long for a name, or holding a path
            words = re.sub(r"[^\w.=+-]", "_", words, flags=re.ASCII)[:90] + f"-{zlib.crc32(os.fsencode(words)):08x}"
        return RunFolder(f"runs/{cfg.experiment.strip()}/{cfg.game}-{cfg.method}-{cfg.preset}{words}-s{cfg.seed}")

    def snapshot_file(self, update: int) -> Path:
        return self.path / "snapshots" / f"{update}.pt"

    def label_file(self, game: str, shard: int) -> Path:
        return self.path / "labels" / f"{game}-{shard}.npz"

    def description(self) -> dict[str, Any]:
        return files.read_description(self.config_file, "run", FORMAT)

    def is_foreign(self) -> bool:
        """Whether its config.json is some other program's. One of a newer format is refused."""
        try:
            stored = json.loads(self.config_file.read_bytes()) if self.config_file.exists() else None
        except ValueError:
            return not self.result_file.exists()  # beside a result it is damaged, and will be named so
        ours = isinstance(stored, dict) and isinstance(stored.get("format"), int)
        return self.config_file.exists() and not (ours and self.description())

    def config(self, find_inputs: bool = True, expected: Collection[str] = ()) -> Config:
        """The run's settings. Its inputs are sought where they lay relative to it, and else where they were said to."""
        stored = self.description()

        def find(path: str) -> str:
            moved = os.path.normpath(self.path.resolve() / stored["relative_paths"][path])
            return moved if os.path.exists(moved) or moved in expected else path  # it may have been deleted

        with files.reading(self.config_file):  # a setting that is newer than the run has the value of the old behaviour
            settings = {name: stored.get(name, field.metadata["before"]) for name, field in FIELDS.items()}
            settings |= {name: tuple(x) for name, x in settings.items() if isinstance(x, list)}
            try:
                cfg = Config(**settings | {name: stored[name] for name in ("game", "preset")})
                return with_paths(cfg, find) if find_inputs else cfg
            except UserError as error:
                raise ValueError(error) from None

    def variant(self) -> dict[str, Any]:
        """Where all that decides the run's learning differs from its preset, apart from its game, method and size."""
        if not self.config_file.exists():
            return {}
        stored, cfg = self.description(), self.config(find_inputs=False)
        found = {name: stored[name] for name in sorted(stored.keys() - {*FIELDS, *NOT_SETTINGS})}  # a fork's settings
        for name, value in changes(cfg).items():
            about = FIELDS[name].metadata
            if not (about["inert"] or why_idle(cfg, name) or about["group"] == "XTRA" and not cfg.xtra):
                found[name] = value
        if re.search(rf"-student-{cfg.preset}-s0(-\w{{8}})?$", cfg.pretrained):  # it follows from the other settings
            del found["pretrained"]
        for name in found.keys() & {"pretrained", "start_from"}:  # each game and seed may have its own
            found[name] = re.sub(rf"-s{cfg.seed}\b", "-sSEED", os.path.normpath(found[name])).replace(cfg.game, "GAME")
        return {name: value for name, value in found.items() if name not in ("steps", "updates")}

    def datasets(self) -> dict[str, int]:
        with files.reading(self.config_file):
            return dict(self.description()["datasets"])

    def result(self) -> dict[str, Any] | None:
        if not self.result_file.exists():
            return None
        with files.reading(self.result_file):
            result = json.loads(self.result_file.read_bytes())
            with contextlib.suppress(ValueError):
                return result | {"mean": float(str(result["mean"]))}
            raise ValueError(f"its mean is {json.dumps(result['mean'])}, which is no number")

    def checkpoint(self) -> dict[str, Any]:
        checkpoint = files.read_tensors(self.checkpoint_file)
        with files.reading(self.checkpoint_file):
            return checkpoint | {name: int(checkpoint[name]) for name in ("update", "log_bytes")}

    def lines(self) -> list[dict[str, Any]]:
        """The log, without a last line that is torn or is being written."""
        with files.reading(self.log_file):
            lines = self.log_file.read_bytes().splitlines()
            return [json.loads(line) for line in lines if line.rstrip().endswith(b"}")]

    def as_begun(self, cfg: Config, typed: Collection[str] = ()) -> Config:
        """`cfg`, but where its preset has changed since the run here began, and it was not `typed`, as it was then."""
        if not self.config_file.exists() or (there := self.config()).preset != cfg.preset:
            return cfg
        stored, usual = self.description(), preset_values(cfg.preset)
        chosen = stored.get("chosen", unusual(there).keys() & stored.keys())
        left_to_preset = set(FIXED) - {"game", *chosen, *unusual(cfg), *typed}
        changed = {name: getattr(there, name) for name in left_to_preset if getattr(there, name) != usual[name]}
        return dataclasses.replace(cfg, **changed) if changed else cfg

    def check_matches(self, cfg: Config) -> None:
        """Refuse a folder that holds anything but the run that `cfg` describes. Changes nothing."""
        if not self.path.exists() or (self.path.is_dir() and self.is_unused()):
            return
        if self.agent_file.exists():
            raise UserError(f"{self.path} is an exported agent: to train on, use --start-from {self.path}")
        here = with_paths(cfg, os.path.realpath)
        if changed := differences(with_paths(self.config(expected=here.inputs), os.path.realpath), here, FIXED):
            remedy = "choose another --out, or give each setting a folder with --experiment NAME"
            raise UserError(f"{self.path} holds a run with other settings ({changed}): {remedy}")

    def is_unused(self) -> bool:
        """Whether it holds no more than a command leaves if it is killed as it starts."""
        left = (file for file in self.path.iterdir() if file.name != "config.json.part")
        return all(file == self.log_file and file.stat().st_size == 0 for file in left)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other commands out, as all writing must. A new folder goes again if nothing gets written to it."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with files.locked(self.log_file) as self.log_stream:
            try:
                yield
            finally:
                if self.board:
                    self.board.close()
                if self.is_unused():
                    self.log_file.unlink()
                    with contextlib.suppress(OSError):  # another run may have moved in beside it
                        for folder in made:
                            folder.rmdir()

    def begin(self, cfg: Config, datasets: dict[str, int], machine: dict[str, Any]) -> None:
        versions = {"python": platform.python_version(), "torch": torch.__version__}  # this names its CUDA build too
        versions |= {name: importlib.metadata.version(name) for name in ("numpy", "ale-py")}
        relative = {path: os.path.relpath(os.path.realpath(path), self.path.resolve()) for path in cfg.inputs}
        about: dict[str, Any] = {"chosen": list(unusual(cfg)), "relative_paths": relative, "datasets": datasets}
        about |= {"versions": versions, "machine": machine}
        files.write_json(self.config_file, {"format": FORMAT} | dataclasses.asdict(cfg) | about)

    def rewind(self) -> dict[str, Any] | None:
        """The checkpoint to resume from, if the run has begun. Later log lines go: they will be written again."""
        logged = self.log_file.stat().st_size
        if not logged and not self.checkpoint_file.exists():
            return None
        checkpoint = self.checkpoint()
        if logged < checkpoint["log_bytes"]:
            raise UserError(f"{self.log_file} is damaged: it is shorter than when the checkpoint was made")
        self.log_stream.truncate(checkpoint["log_bytes"])
        return checkpoint

    def log(self, line: dict[str, Any]) -> None:
        text = json.dumps(line).encode() + b"\n"
        try:
            while text:  # a disk that is filling up takes only a part
                text = text[self.log_stream.write(text) :]
        except OSError as error:
            raise UserError(f"cannot write {self.log_file}: {error}") from None
        self.mirror(line)

    def open_board(self) -> None:
        """Begin TensorBoard's copy of the log afresh, so that it too forgets what `rewind` dropped."""
        from torch.utils.tensorboard import SummaryWriter

        self.board = SummaryWriter(self.path / "tensorboard", purge_step=0, flush_secs=10)
        for line in self.lines():
            self.mirror(line)

    def mirror(self, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if self.board and value is not None and name != "update":
                self.board.add_scalar(name, value, line["update"])

    def save(self, state: dict[str, Any]) -> None:
        os.fsync(self.log_stream.fileno())
        files.write_tensors(self.checkpoint_file, state | {"log_bytes": self.log_file.stat().st_size})


def changes(cfg: Config) -> dict[str, Any]:
    """A run's differences from its preset, but for those that its game, method and seed already tell."""
    told = ["seed", "tcsr", "xtra", "as_source", "env", "features", "colours"]
    told += ["sources"] * (cfg.sources == atari.usual_sources(cfg.game))
    return {name: value for name, value in unusual(cfg).items() if name not in told}


def load_run(path: str, **changes: Any) -> tuple[Config, Learner, int]:
    """A run's settings with `changes`, its latest networks, and the number of updates they have had."""
    folder = RunFolder(path)
    cfg = folder.config()
    cfg = dataclasses.replace(cfg, game=cfg.game if cfg.env else "+".join(map(atari.find_game, cfg.games)), **changes)
    exported = folder.agent_file.exists() and not folder.checkpoint_file.exists()
    with files.reading(file := folder.agent_file if exported else folder.checkpoint_file):
        stored = files.read_tensors(file)
        learner = Learner(cfg, stored["actions"])
        heads = {name: x for name, x in learner.state_dict().items() if exported and not name.startswith(PLAYING)}
        learner.load_state_dict(heads | stored["learner"])
        return cfg, learner.eval(), int(stored["update"])


def export(run: str, out: str) -> None:
    """Make a folder that plays as the run does, without its replay, optimiser and the heads of its losses."""
    (_, learner, updates), folder = load_run(run), RunFolder(out)
    if folder.path.exists() and not folder.is_unused():
        raise UserError(f"{out} is not empty: export to a new folder")
    weights = {name: x for name, x in learner.state_dict().items() if name.startswith(PLAYING)}
    files.write_tensors(folder.agent_file, {"learner": weights, "actions": learner.model.actions, "update": updates})
    files.write_json(folder.config_file, RunFolder(run).description() | {"out": ""})
