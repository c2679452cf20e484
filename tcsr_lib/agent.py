"""Playing with a trained model: a step at a time from Python, or whole games for a score."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tcsr import Model
from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import foreign, gyms, observations
from tcsr_lib.planner import Plan, Planner, choose
from tcsr_lib.store import compare, legacy
from tcsr_lib.store.run_folder import load_run
from tcsr_lib.system import terminal
from tcsr_lib.system.speed import Speed

# The settings that can change how a trained model plays.
PLAYING = (
    *compare.SPEED,
    "seed",
    "simulations",
    "discount",
    "horizon",
    "value_target",
    "gumbel",
    "considered",
    "gumbel_scale",
    "gumbel_floor",
    "prior_weight",
    "uniform_share",
    "value_visits",
)


class Agent:
    """A run's model, playing an ordinary Gymnasium `env`. `changes` are to the run's settings."""

    def __init__(self, run: str, env: Any, **changes: Any) -> None:
        for name in changes.keys() - PLAYING:
            raise UserError(f"{name} would have no effect: an Agent takes {', '.join(PLAYING)}")
        cfg, learner, _ = load_run(run, **{"device": "cpu", "search": "auto"} | changes)
        value_target = changes.get("value_target", legacy.agents_value(cfg))
        self.cfg = cfg.replace(value_target=value_target)
        foreign.check(cfg, env, learner.model.actions)
        self.env = env
        self.actions = foreign.actions(cfg, env)
        legal = [action in self.actions for action in range(learner.model.actions)]
        self.legal = torch.tensor(legal, device=cfg.device)
        speed = Speed.choose(cfg)
        model = speed.place(learner.model, cfg.device)
        self.planner = Planner(self.cfg, speed, model, explore=False, fewest=sum(legal))
        self.steps = 0
        self.reset()

    def reset(self) -> None:
        """Forget the frames so far. Call it when an episode begins."""
        self.frames: list[Tensor] = []

    def act(self, observation: Any, info: Any = None) -> int:
        """The action for the episode's next observation. It also sets `visits` and `value`."""
        cfg = self.cfg
        frame = observations.frame(cfg, self.env.observation_space, observation)
        newest = torch.tensor(frame, device=cfg.device)
        earlier = self.frames or [newest] * cfg.stack
        self.frames = [*earlier[1:], newest]

        mask = gyms.mask_of(self.env, observation, info) if cfg.env else None
        if mask is None and cfg.masked:
            raise UserError(f"{cfg.env} has an action mask: call act(observation, info)")
        legal = self.legal if mask is None else torch.tensor(mask, device=cfg.device)

        # Its draws come from its own seed, and leave the caller's random numbers alone.
        with torch.random.fork_rng([0] if cfg.device == "cuda" else []):
            torch.manual_seed(cfg.seed_for("agent", self.steps))
            plan = self.planner(torch.cat(self.frames)[None], legal)
            action = int(choose(plan.policy, self.planner.temperature))
        self.steps += 1

        visits = (plan.policy[0] * self.planner.simulations).tolist()
        self.visits = {name: round(visits[action]) for action, name in self.actions.items()}
        self.value = plan.value.item()
        return self.actions[action]


class Evaluation(NamedTuple):
    scores: list[float]  # one for each game
    cut: list[bool]  # whether that game ran into the frame cap
    max_frames: int

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


def evaluate(
    cfg: Config, speed: Speed, model: Model | None, max_frames: int, signals: Sequence[int] = ()
) -> Evaluation:
    """Play `eval_episodes` whole games side by side: with no model, at random."""
    with contextlib.ExitStack() as opened:
        games = []  # each has an emulator of its own, so that it can leave when it ends
        for i in range(cfg.eval_episodes):
            games.append(gyms.start(cfg, [i], max_frames, "evaluation game"))
            opened.callback(games[i].close)
        planner = None
        if model:
            planner = Planner(cfg, speed, model, explore=False, fewest=len(games[0].minimal))
        return Evaluation(*play_out(cfg, planner, games, signals), max_frames)


def play_out(
    cfg: Config, planner: Planner | None, games: list[Any], signals: Sequence[int]
) -> tuple[list[float], list[bool]]:
    """Each game's score, and whether it was cut."""
    count = len(games)
    scores = [0.0] * count
    cut = [False] * count
    playing = dict(enumerate(games))
    newest = torch.cat([game.first_frame for game in games])
    frames = [newest.to(cfg.device, copy=True)] * cfg.stack
    allowed = torch.cat([game.first_allowed for game in games])
    temperature = planner.temperature if planner else 1

    torch.manual_seed(cfg.seed_for("evaluation"))
    layout = "evaluating |{bar:8}| step {n} of at most {total}, {elapsed} | {desc}"
    with terminal.bar(games[0].cap + cfg.keep_final, layout) as bar:
        while playing:
            if signals:
                raise KeyboardInterrupt
            rows = list(playing)
            legal = allowed.to(cfg.device)
            policy = Plan.at_random(legal).policy
            if planner:
                plan = planner(torch.cat(frames, 1), legal, rows)
                if not plan.value.isfinite().all():
                    raise UserError("the network gives NaN values, so it cannot be evaluated")
                policy[rows] = plan.policy

            # Finished games draw an action too, so that no game's draws depend on another's end.
            actions = choose(policy, temperature).cpu()
            for i in rows:
                playing[i].send(actions[i, None])
            for i in rows:
                step = playing[i].receive()
                newest[i] = step.frame[0]
                if step.allowed is not None:
                    allowed[i] = step.allowed[0]
                if step.scores:
                    scores[i] = step.scores[0]
                    cut[i] = bool(step.cut)
                    del playing[i]
            frames = [*frames[1:], newest.to(cfg.device, copy=True)]
            bar.desc = f"{count - len(playing)} of {count} games over"
            bar.update()
    return scores, cut
