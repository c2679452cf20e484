"""Files that survive a kill or a full disk, are never unpickled, and are named when damaged."""

import contextlib
import fcntl
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from tcsr_lib.config import UserError
from tcsr_lib.system.terminal import is_environments, is_out_of_memory


class Busy(UserError):
    """Another command holds a folder's lock."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame any failure on the file: a damaged one can make its reader raise almost anything."""
    try:
        yield
    except Exception as error:
        if is_environments(error):  # resuming plays the environment while it reads a checkpoint
            raise
        if isinstance(error, FileNotFoundError):
            raise UserError(f"{path} is missing") from None
        if isinstance(error, PermissionError | UserError) or is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        if isinstance(error, KeyError):
            cause = f"it has no {cause}"
        raise UserError(f"{path} is damaged: {cause}") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Replace a file all at once, so that a failure or a kill leaves the old one whole."""
    part = path.with_name(path.name + ".part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with part.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error}") from None
    finally:
        part.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for appending, and keep other commands out of its folder until it is closed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy(f"another command is working in {path.parent}") from None
        yield file


def checksum(path: Path) -> int:
    with reading(path):
        return zlib.crc32(path.read_bytes())


def read_description(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """The JSON file that says what its folder is. A format newer than `newest` is refused."""
    if not path.exists():
        problem = f"it has no {path.name}" if path.parent.is_dir() else "there is no such folder"
        raise UserError(f"{path.parent} is not a {kind}: {problem}")
    with reading(path):
        content = json.loads(path.read_bytes())
        if content["format"] > newest:
            raise UserError(
                f"{path.parent} has format {content['format']},"
                f" and this version reads up to {newest}"
            )
        return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    with writing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def read_tensors(path: Path) -> dict[str, Any]:
    with reading(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load does not check the checksums that torch.save writes
            raise ValueError("wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # writing to the file itself, torch.save would hide why a write failed
    torch.save(content, buffer)
    with writing(path) as file:
        file.write(buffer.getbuffer())


def read_arrays(path: Path) -> dict[str, Tensor]:
    with reading(path), path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def write_arrays(path: Path, arrays: dict[str, Tensor]) -> None:
    with writing(path) as file:
        plain: dict[str, Any] = {name: array.cpu().numpy() for name, array in arrays.items()}
        np.savez_compressed(file, **plain)
