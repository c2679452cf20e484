"""How to give an environment a wrapper: register it again, with the wrapper on.

pip install minigrid && cd examples && python ../train.py --env grids:Empty8x8-v0
"""

import gymnasium as gym
from minigrid.wrappers import ImgObsWrapper


def empty(render_mode: str | None = None) -> gym.Env:
    """MiniGrid's view of 7 by 7 cells, without its mission, which is text."""
    return ImgObsWrapper(gym.make("MiniGrid-Empty-8x8-v0", render_mode=render_mode))


gym.register("Empty8x8-v0", empty)
