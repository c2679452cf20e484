"""A small pixel game, and all that an environment of your own needs.

cd examples && python ../train.py --env catch:Catch-v0
"""

from typing import Any

import gymnasium as gym
import numpy as np

CELLS, PIXELS, APPLES = 7, 6, 10  # cells on a side, pixels to a cell, and apples in a game


class Catch(gym.Env[np.ndarray, np.int64]):
    """Move a basket left (0), nowhere (1) or right (2) to catch apples.

    All are within reach: the best score is 10.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(3)
        self.observation_space = gym.spaces.Box(
            0, 255, (CELLS * PIXELS, CELLS * PIXELS, 3), np.uint8
        )

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # draw all chance from self.np_random, and a run resumes exactly
        self.basket, self.column = self.np_random.integers(CELLS, size=2).tolist()
        self.row, self.left = 0, APPLES
        return self.render(), {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.basket = min(max(self.basket + int(action) - 1, 0), CELLS - 1)
        self.row += 1
        landed = self.row == CELLS - 1
        reward = float(landed and self.column == self.basket)
        if landed:
            self.row, self.column, self.left = 0, int(self.np_random.integers(CELLS)), self.left - 1
        return self.render(), reward, self.left == 0, False, {}

    def render(self) -> Any:
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[self.row, self.column], cells[-1, self.basket] = (230, 50, 50), (240, 200, 90)
        return cells.repeat(PIXELS, 0).repeat(PIXELS, 1)


gym.register("Catch-v0", Catch)
