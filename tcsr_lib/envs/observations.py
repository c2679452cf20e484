"""How a Gymnasium observation becomes a frame. It is one of three kinds.

a picture   is resized, and rounded to bytes, as Atari's are
a board     is any other grid. It keeps its size and its numbers
a vector    is all else, flattened: a board of one cell
"""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from tcsr_lib.config import Config, UserError

LARGEST_BOARD = 32  # cells on a side, for a grid that could also be taken for a picture
MOST_NUMBERS = 100_000  # in a board or a vector
MOST_COLOURS = 256


def check_numbers(cfg: Config, space: Any) -> None:
    try:
        flattens = space.is_np_flattenable
    except NotImplementedError:
        flattens = False
    if not flattens or "Text(" in str(space):
        raise UserError(
            f"{cfg.env} has observations that are not all numbers, such as text. Register it in a"
            " wrapper that leaves those out: gymnasium.wrappers.FilterObservation, or for MiniGrid"
            " minigrid.wrappers.ImgObsWrapper"
        )


def settings_for(cfg: Config, space: Any, first: Any) -> dict[str, int]:
    """The settings that say how to read observations of `space`, of which `first` is one."""
    channels = gym.spaces.flatdim(space)
    rows = columns = 1
    is_array = isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary)
    if is_array and len(space.shape) in (2, 3):
        channels, rows, columns = planes(np.empty(space.shape), count_channels(space.shape)).shape
        if is_picture(space, channels, max(rows, columns), first) and channels <= MOST_COLOURS:
            colours = 1 if cfg.grey and channels == 3 else channels
            return dict(colours=colours, features=0, rows=1, columns=1)
    if channels * rows * columns > MOST_NUMBERS:
        most = f"{MOST_NUMBERS:,} numbers, or a picture of {MOST_COLOURS} channels"
        raise UserError(f"{cfg.env} has the observations {space}, and the most is {most}")
    return dict(colours=0, features=channels, rows=rows, columns=columns)


def count_channels(shape: tuple[int, ...]) -> int:
    """Of [H, W], [H, W, C] or [C, H, W]. Two equal sides are H and W. Otherwise C is the least."""
    if len(shape) == 2:
        return 1
    first, middle, last = shape
    if first == middle:
        return last
    if middle == last:
        return first
    return min(first, last)


def planes(grid: np.ndarray, channels: int) -> np.ndarray:
    """A grid with so many channels as [C, H, W]."""
    grid = np.atleast_3d(grid)
    if grid.shape[2] == channels:
        return grid.transpose(2, 0, 1)
    return grid


def is_picture(space: Any, channels: int, side: int, first: Any) -> bool:
    """Whether it holds brightnesses. Taking a picture for a board costs time, and loses nothing."""
    if not isinstance(space, gym.spaces.Box) or side <= LARGEST_BOARD or space.low.any():
        return False
    if space.dtype == np.uint8 and (space.high == 255).all():
        return not 0 < np.max(first) < 32  # such small numbers are codes for what is in a cell
    is_float = np.issubdtype(space.dtype, np.floating)
    return is_float and channels == 3 and np.unique(space.high).tolist() in ([1], [255])


def describe(cfg: Config) -> str:
    if cfg.colours:
        side = cfg.frame_size
        return f"a picture, resized to {side} by {side} with {cfg.colours} channel(s)"
    if cfg.rows * cfg.columns > 1:
        return f"a board of {cfg.rows} by {cfg.columns} cells with {cfg.features} channel(s)"
    return f"a vector of {cfg.features:,} number(s)"


@functools.cache
def shrink(old: int, new: int) -> np.ndarray:
    """[new, old]: the share of each new pixel that each old one covers, as the emulator resizes."""
    borders = np.arange(old + 1) * (new / old)  # of the old pixels, measured in new ones
    return np.diff((borders - np.arange(new)[:, None]).clip(0, 1))


def frame(cfg: Config, space: Any, observation: Any) -> np.ndarray:
    """An observation as [C, H, W]. A picture's numbers are whole, and in 0..255."""
    numbers = np.asarray(gym.spaces.flatten(space, observation), np.float32)
    if not np.isfinite(numbers).all():
        raise UserError(f"{cfg.game} gave an observation with NaN or infinity in it")
    if cfg.features and cfg.rows * cfg.columns == 1:
        return numbers.reshape(cfg.frame_shape)
    grid = numbers.reshape(space.shape)
    if cfg.features:
        return planes(grid, cfg.features)

    low = float(space.low.min())
    high = float(space.high.max())
    channels = cfg.channels
    if grid.ndim == 3 and channels not in grid.shape[::2]:  # grey is wanted
        channels = 3
    image = planes((grid - low) * (255 / (high - low)), channels)
    if len(image) != cfg.channels:
        image = np.average(image, 0, [0.299, 0.587, 0.114], keepdims=True)
    _, H, W = image.shape
    image = shrink(H, cfg.frame_size) @ image @ shrink(W, cfg.frame_size).T
    return image.round().clip(0, 255).astype(np.float32)
