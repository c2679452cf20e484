"""A dataset is a folder of compressed shards, each an unbroken stretch of play.

docs/formats.md describes it.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tcsr_lib.config import UserError, check
from tcsr_lib.envs import atari
from tcsr_lib.store import compare
from tcsr_lib.system import files

FORMAT = 1
ARRAYS = "frame", "action", "reward", "terminal", "elapsed"  # as in Replay, with ALE's action ids
DESCRIPTION = "dataset.json"


class Dataset:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        about = describe(self.path)
        with files.reading(self.path / DESCRIPTION):
            if about["checksums"] is None:
                raise UserError(f"{self.path} is unfinished: the command that began it carries on")
            for name in compare.FRAME:
                check(name, about[name], f"{name} in {self.path / DESCRIPTION}")
            self.game = atari.find_game(about["game"])
            self.frame_size = about["frame_size"]
            self.grey = about["grey"]
            self.minimal = list(about["actions"])
            self.legal = torch.tensor([id in self.minimal for id in range(atari.ALL_ACTIONS)])
            self.shard_steps = int(about["shard_steps"])
            self.checksums = list(about["checksums"])
        self.shards = len(self.checksums)
        self.checksum = zlib.crc32(json.dumps(self.checksums).encode())  # tells it from other data

    def verify(self) -> None:
        for shard, checksum in enumerate(self.checksums):
            file = shard_file(self.path, shard)
            if files.checksum(file) != checksum:
                raise UserError(f"{file} is damaged: it is cut off, or has changed")

    def read(self, shard: int) -> dict[str, torch.Tensor]:
        return files.read_arrays(shard_file(self.path, shard))


def describe(folder: Path) -> dict[str, Any]:
    return files.read_description(folder / DESCRIPTION, "dataset", FORMAT)


def shard_file(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard}.npz"


def is_finished(folder: Path) -> bool:
    return (folder / DESCRIPTION).exists() and describe(folder).get("checksums") is not None


@contextlib.contextmanager
def building(folder: Path, about: dict[str, Any]) -> Iterator[None]:
    """Begin or continue the dataset that `about` describes. With all its shards, it is finished."""
    about = {"format": FORMAT} | about
    file = folder / DESCRIPTION
    if folder.exists() and set(os.listdir(folder)) - {"lock", DESCRIPTION + ".part"}:
        there = describe(folder)
        changed = ", ".join(name for name in about if there.get(name) != about[name])
        if changed:
            raise UserError(
                f"{folder} holds another dataset (its {changed} differ): choose another"
            )
    with files.locked(folder / "lock"):
        if not file.exists():
            files.write_json(file, about | {"checksums": None})
        yield
        shards = [shard_file(folder, shard) for shard in range(about["shards"])]
        if all(shard.exists() for shard in shards) and not is_finished(folder):
            files.write_json(file, about | {"checksums": [*map(files.checksum, shards)]})
