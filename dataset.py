"""A dataset is a folder of compressed shards, each an unbroken stretch of play. docs/formats.md describes it."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import atari
import files
from config import FIELDS, FRAME_SETTINGS, UserError, check

FORMAT = 1
ARRAYS = "frame", "action", "reward", "terminal", "elapsed"  # as in Replay, with ALE's action ids
DESCRIPTION = "dataset.json"


class Dataset:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        about = files.read_description(self.path / DESCRIPTION, "dataset", FORMAT)
        with files.reading(self.path / DESCRIPTION):
            if about["checksums"] is None:
                raise UserError(f"{self.path} is unfinished: the command that began it carries on from there")
            for name in FRAME_SETTINGS:
                check(FIELDS[name], about[name], f"{name} in {self.path / DESCRIPTION}")
            self.game, self.frame_size, self.grey = atari.find_game(about["game"]), about["frame_size"], about["grey"]
            self.legal = torch.tensor([id in about["actions"] for id in range(atari.ALL_ACTIONS)])
            self.shard_steps, self.checksums = int(about["shard_steps"]), list(about["checksums"])
        self.shards = len(self.checksums)
        self.checksum = zlib.crc32(json.dumps(self.checksums).encode())  # tells this data from any other

    def verify(self) -> None:
        for shard, checksum in enumerate(self.checksums):
            if files.checksum(shard_file(self.path, shard)) != checksum:
                raise UserError(f"{shard_file(self.path, shard)} is damaged: it is cut off, or has changed")

    def read(self, shard: int) -> dict[str, torch.Tensor]:
        return files.read_arrays(shard_file(self.path, shard))


def shard_file(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard}.npz"


def is_finished(folder: Path) -> bool:
    file = folder / DESCRIPTION
    return file.exists() and files.read_description(file, "dataset", FORMAT).get("checksums") is not None


@contextlib.contextmanager
def building(folder: Path, about: dict[str, Any]) -> Iterator[None]:
    """Begin or continue the dataset that `about` describes. It is finished once all its shards are there."""
    about, file = {"format": FORMAT} | about, folder / DESCRIPTION
    if folder.exists() and set(os.listdir(folder)) - {"lock", DESCRIPTION + ".part"}:
        there = files.read_description(file, "dataset", FORMAT)
        if changed := [name for name in about if there.get(name) != about[name]]:
            raise UserError(f"{folder} holds another dataset (its {', '.join(changed)} differ): choose another folder")
    with files.locked(folder / "lock"):
        if not file.exists():
            files.write_json(file, about | {"checksums": None})
        yield
        shards = [shard_file(folder, shard) for shard in range(about["shards"])]
        if all(shard.exists() for shard in shards) and not is_finished(folder):
            files.write_json(file, about | {"checksums": [files.checksum(shard) for shard in shards]})
