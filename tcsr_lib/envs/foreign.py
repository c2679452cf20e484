"""An environment that the user made for `Agent`: does it fit, and what does it call each action?"""

from typing import Any

import gymnasium as gym
import numpy as np

from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import atari, observations


def actions(cfg: Config, env: Any) -> dict[int, int]:
    """What `env` calls each of an agent's legal actions."""
    if cfg.env:
        return {i: int(env.action_space.start) + i for i in range(env.action_space.n)}

    # Both the agent and `env` may have either the game's own actions or all 18.
    names = env.unwrapped.get_action_meanings()
    minimal = env.unwrapped.ale.getMinimalActionSet()
    return {
        action.value if cfg.shares_actions else i: names.index(action.name)
        for i, action in enumerate(minimal)
    }


def check(cfg: Config, env: Any, action_count: int) -> None:
    """Refuse an environment that is not what the agent learned."""
    learned = [cfg.env] if cfg.env else cfg.games
    if env.spec and atari.spelling(env.spec.id) not in map(atari.spelling, learned):
        raise UserError(f"the agent learned {cfg.game}, not {env.spec.id}")
    space = env.observation_space
    if not cfg.env:
        check_screen(cfg, space)
        skip = frames_a_step(env)
        if skip != atari.FRAME_SKIP:
            raise UserError(f"the agent learned with 4 frames a step, and this has {skip}")
        return

    if getattr(env.action_space, "n", None) != action_count:
        raise UserError(f"the agent learned {action_count} actions, not {env.action_space}")
    fits = gym.spaces.flatdim(space) == np.prod(cfg.frame_shape)
    if cfg.colours:
        fits = len(space.shape or ()) in (2, 3)
    if not fits:
        raise UserError(f"the agent learned from {observations.describe(cfg)}, not {space}")


def check_screen(cfg: Config, space: Any) -> None:
    in_colour = len(space.shape) == 3 and space.shape[2] == 3
    in_grey = len(space.shape) == 2 or space.shape[2:] == (1,)
    is_screen = (in_colour or (in_grey and cfg.grey)) and min(space.shape[:2]) >= 32
    if not is_screen:
        wanted = "screen" if cfg.grey else "screen in colour"
        raise UserError(f"the agent needs one {wanted} at a time, not the shape {space.shape}")


def frames_a_step(env: Any) -> Any:
    """The console's frame skip, which may be a range, times that of the usual wrappers."""
    skip = env.unwrapped._frameskip
    while isinstance(env, gym.Wrapper):
        skip *= vars(env).get("frame_skip", 1) * vars(env).get("_skip", 1)
        env = env.env
    return skip
