"""A run is a folder: its settings, log, checkpoint and result. docs/runs.md describes the format."""

import contextlib
import dataclasses
import fcntl
import importlib.metadata
import json
import os
import platform
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from config import FIELDS, Config, UserError, flag

FORMAT = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        self.config_file, self.log_file = self.path / "config.json", self.path / "metrics.jsonl"
        self.checkpoint_file, self.result_file = self.path / "checkpoint.pt", self.path / "result.json"

    @staticmethod
    def of(cfg: Config) -> "RunFolder":
        return RunFolder(cfg.out or f"runs/{cfg.game}-{cfg.method}-{cfg.preset}-s{cfg.seed}")

    def config(self) -> Config:
        if not self.config_file.exists():
            problem = "it has no config.json" if self.path.is_dir() else "there is no such folder"
            raise UserError(f"{self.path} is not a run: {problem}")
        with reading(self.config_file):
            stored = json.loads(self.config_file.read_bytes())
            if stored["format"] <= FORMAT:
                return Config(**{name: stored[name] for name in FIELDS})
        raise UserError(f"{self.path} has format {stored['format']}, and this version reads up to {FORMAT}")

    def result(self) -> dict[str, Any] | None:
        """The result of a finished run."""
        if not self.result_file.exists():
            return None
        with reading(self.result_file):
            result = json.loads(self.result_file.read_bytes())
            return result | {"mean": float(result["mean"])}

    def checkpoint(self) -> dict[str, Any]:
        with reading(self.checkpoint_file):
            with zipfile.ZipFile(self.checkpoint_file) as archive:
                if archive.testzip():  # torch.load does not check the checksums that torch.save writes
                    raise ValueError("wrong checksum")
            checkpoint = torch.load(self.checkpoint_file, map_location="cpu", weights_only=True)
            return checkpoint | {name: int(checkpoint[name]) for name in ("update", "log_bytes")}

    def check_matches(self, cfg: Config) -> None:
        """Refuse a folder that holds anything but the run that `cfg` describes. Changes nothing."""
        if not self.path.exists() or (self.path.is_dir() and self.is_unused()):
            return
        stored = self.config()
        changed = [
            f"{flag(name)} is {getattr(stored, name)} there, not {getattr(cfg, name)}"
            for name, field in FIELDS.items()
            if not field.metadata["free"] and getattr(stored, name) != getattr(cfg, name)
        ]
        if changed:
            raise UserError(f"{self.path} holds a run with other settings ({'; '.join(changed)}): choose another --out")

    def is_unused(self) -> bool:
        """Whether it holds no more than a command leaves if it is killed as it starts."""
        return all(
            file.name == "config.json.part" or (file == self.log_file and file.stat().st_size == 0)
            for file in self.path.iterdir()
        )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other commands from training here. A new folder goes again if nothing gets written to it."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with self.log_file.open("ab") as self.log_stream:
            try:
                fcntl.flock(self.log_stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another command is training in {self.path}") from None
            try:
                yield
            finally:
                if self.is_unused():
                    self.log_file.unlink()
                    with contextlib.suppress(OSError):  # another run may have moved in beside it
                        for folder in made:
                            folder.rmdir()

    def begin(self, cfg: Config, machine: dict[str, Any]) -> None:
        versions = {"python": platform.python_version(), "torch": torch.__version__}  # this names its CUDA build too
        versions |= {name: importlib.metadata.version(name) for name in ("numpy", "ale-py")}
        about = {"versions": versions, "machine": machine}
        write_json(self.config_file, {"format": FORMAT} | dataclasses.asdict(cfg) | about)

    def log(self, line: dict[str, Any]) -> None:
        self.log_stream.write(json.dumps(line).encode() + b"\n")
        self.log_stream.flush()

    def save(self, state: dict[str, Any]) -> None:
        os.fsync(self.log_stream.fileno())
        with writing(self.checkpoint_file) as file:
            torch.save(state | {"log_bytes": self.log_file.stat().st_size}, file)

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

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.result_file, result)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the blame for any failure on the file: a damaged one can make its reader raise almost anything."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (PermissionError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged: {cause}") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Replace a file all at once, so that a failure or a kill leaves the old one whole."""
    part = path.with_name(path.name + ".part")
    try:
        with part.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps an OSError in a RuntimeError
        raise UserError(f"cannot write {path}: {error.__context__ or error}") from None
    finally:
        part.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with writing(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
