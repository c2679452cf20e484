"""Checksums of the code that a run was made by, so that it is not taken for another code's."""

import contextlib
import inspect
import sys
import zlib
from pathlib import Path

import gymnasium as gym

import mcts_kernel
import tcsr
from tcsr_lib.config import VERSION, Config

PACKAGE = Path(__file__).parent.parent


def checksum(texts: list[str]) -> str:
    return f"{zlib.crc32(''.join(texts).encode()):08x}"


def of_method() -> str:
    """The version, and a checksum of the files that decide what a run learns."""
    paths = [Path(tcsr.__file__), Path(mcts_kernel.__file__), PACKAGE / "commands/train.py"]
    paths += sorted([*PACKAGE.glob("*.py"), *PACKAGE.glob("envs/*.py")])
    return f"{VERSION}-{checksum([path.read_text('utf-8') for path in paths])}"


def of_environment(cfg: Config) -> str:
    """Of the module that --env named, and the class that is registered, where they have source."""
    texts = []
    spec = gym.registry.get(cfg.env)
    for thing in sys.modules.get(cfg.module), spec and spec.entry_point:
        with contextlib.suppress(OSError, TypeError):
            texts.append(inspect.getsource(thing))  # type: ignore[arg-type]
    return checksum(texts)
