"""EfficientZero with TCSR and XTRA: `from tcsr_lib import Agent, preset, train`."""

import importlib
from typing import Any

# Each is imported when it is first asked for, because train.py itself imports this package.
_HOMES = {"Agent": ".agent", "preset": ".config", "train": ".commands.train"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tcsr_lib' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
