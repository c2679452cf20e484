"""Small runs, and stand-ins for ale-py's vector environment whose every frame and reward a test can
predict.
"""

import itertools
import signal
from types import SimpleNamespace

import numpy as np
import torch
from ale_py import Action

from tcsr import Batch, Learner, Model
from tcsr_lib import config, presets
from tcsr_lib.run import scoring
from tcsr_lib.system.speed import Speed
from train import Trainer, train


def tiny(**changes):
    """The smoke preset in float32, so that tests mean the same on every CPU."""
    return config.preset("smoke", **{"precision": "fp32"} | changes)


# What `quick` adds to the papers' method.
RECIPE = """
    gumbel considered gumbel_floor prior_weight value_visits value_target first_discount
    first_td_steps td_steps first_temperature stored_latents replacement absorbing encoder head_max
    lstm_size reward_weight target_lag light_dynamics
"""
RECIPE = {name: presets.QUICK[name] for name in RECIPE.split()}
RECIPE |= dict(detours=0.3, first_target_every=2)


def make_model(cfg, actions):
    return Model(cfg.architecture, actions)


def make_learner(cfg, actions):
    return Learner(cfg.architecture, cfg.objective, actions)


def trainer_at(update, cfg, speed=None):
    trainer = Trainer(cfg, speed or Speed.choose(cfg))
    trainer.inherit()
    while trainer.update < update:
        trainer.advance()
    return trainer


def random_batch(cfg, B=8):
    K = cfg.unroll
    shape = B, (cfg.stack + K) * cfg.channels, *cfg.frame_shape[1:]
    return Batch(
        position=torch.arange(B),
        frames=torch.randint(256, shape, dtype=torch.uint8),
        action=torch.randint(3, (K, B)),
        prefix=torch.randint(3, (K, B)).float(),
        prefix_known=torch.ones(K, B, dtype=torch.bool),
        latents=torch.zeros(K + 1, B, 0),
        rewarded=torch.rand(K, B) < 0.3,
        policy=torch.randn(K + 1, B, 3).softmax(-1),
        value=3 * torch.randn(K + 1, B),
        value_known=torch.ones(K + 1, B, dtype=torch.bool),
        alive=torch.ones(K + 1, B, dtype=torch.bool),
        weight=torch.rand(B),
        task_weight=torch.ones(B),
    )


class Emulator:
    """Restarts a game in the step that ends it. Subclasses give `start`, `move` and `draw`."""

    # Ids 4, 0 and 3.
    ale = SimpleNamespace(get_action_set=lambda: [Action.LEFT, Action.NOOP, Action.RIGHT])

    def __init__(self, game, num_envs, max_num_frames_per_episode, img_height, grayscale, **_):
        self.n = num_envs
        self.cap = max_num_frames_per_episode // 4
        self.shape = (num_envs, 1, img_height, img_height) + (() if grayscale else (3,))
        self.game = np.zeros(num_envs, int)
        self.t = np.zeros(num_envs, int)

    def reset(self, seed):
        self.random = [np.random.default_rng(s) for s in seed]
        for env in range(self.n):
            self.start(env)
        return self.screens(), {"lives": np.ones(self.n, int)}

    def step(self, actions):
        reward, over = (
            np.array(x) for x in zip(*map(self.move, range(self.n), actions), strict=True)
        )
        self.t += 1
        cut = self.t >= self.cap
        for env in np.flatnonzero(over | cut):
            self.game[env] = self.game[env] + 1
            self.t[env] = 0
            self.start(env)
        return self.screens(), reward, over, cut, {"lives": np.ones(self.n, int)}

    def close(self):
        pass

    def send(self, actions):
        self.sent = actions

    def recv(self):
        return self.step(self.sent)

    def screens(self):
        screens = np.zeros(self.shape, np.uint8)
        for env in range(self.n):
            self.draw(env, screens[env, 0])
        return screens

    def start(self, env):
        pass


def labelled(length, reward=lambda env, game, t: 1):
    """A game that lasts `length(env, game)` steps, and writes (env, game, t) into its first three
    pixels.

    An emulator of one game takes its number from those made before it, as an evaluation makes one
    for each game.
    """
    made = itertools.count()

    class Labelled(Emulator):
        def reset(self, seed):
            self.first = next(made) if self.n == 1 else 0
            return super().reset(seed)

        def move(self, env, action):
            game = self.game[env]
            t = self.t[env]
            return reward(self.first + env, game, t), t + 1 == length(self.first + env, game)

        def draw(self, env, screen):
            for i, number in enumerate((env, self.game[env], self.t[env])):
                screen[0, i] = number % 256

    return Labelled


class Catch(Emulator):
    """A ball falls for four steps down one of four columns.

    Being under it then scores 1, else 0.

    Chance scores a quarter. Only the last step is rewarded, but the moves that earn it come
    earlier.
    """

    def start(self, env):
        self.__dict__.setdefault("places", {})[env] = list(self.random[env].integers(4, size=2))

    def move(self, env, action):
        ball, paddle = self.places[env]
        self.places[env][1] = paddle = min(max(paddle + action - 1, 0), 3)
        over = self.t[env] == 3
        return int(over and ball == paddle), over

    def draw(self, env, screen):
        (ball, paddle) = self.places[env]
        cell = len(screen) // 4
        top = self.t[env] * cell // 2
        screen[top : top + cell // 2, ball * cell : (ball + 1) * cell] = 255
        screen[-cell // 2 :, paddle * cell : (paddle + 1) * cell] = 255


class LateCatch(Catch):
    """The landed ball lies still for three more steps before it is scored, so no small search sees
    that far.
    """

    def move(self, env, action):
        ball, paddle = self.places[env]
        if self.t[env] < 4:
            super().move(env, action)
        return int(self.t[env] == 6 and ball == paddle), self.t[env] == 6


def stopping_often(cfg, monkeypatch):
    """Finish a run in many commands.

    SIGTERM comes at every third piece of the loop, and in some evaluations.
    """
    calls = []
    stops = 0
    for owner, name in (Trainer, "advance"), (scoring, "evaluate"):

        def stopping(*args, original=getattr(owner, name), name=name):  # noqa: B008
            calls.append(name)
            if calls.count(name) % 3 == 1 and (name == "advance" or isinstance(args[-1], list)):
                signal.raise_signal(signal.SIGTERM)
            return original(*args)

        monkeypatch.setattr(owner, name, stopping)
    while True:
        try:
            train(cfg)
            return stops
        except SystemExit:
            stops += 1
