"""Playing with a trained model: a step at a time from Python, or whole games for a score."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tcsr import Model
from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import atari, gyms
from tcsr_lib.planner import Plan, Planner, choose
from tcsr_lib.store.run_folder import load_run
from tcsr_lib.system import terminal
from tcsr_lib.system.speed import Speed


class Agent:
    """A run's model, playing an ordinary Gymnasium `env`. `changes` are to the run's settings."""

    def __init__(self, run: str, env: Any, **changes: Any) -> None:
        usual = {"device": "cpu", "search": "auto", "value_target": "search"}
        self.cfg, learner, _ = load_run(run, **usual | changes)
        self.space = env.observation_space
        self.actions = gyms.actions(self.cfg, env)
        legal = [action in self.actions for action in range(learner.model.actions)]
        self.legal = torch.tensor(legal, device=self.cfg.device)
        speed = Speed.choose(self.cfg)
        model = speed.place(learner.model, self.cfg.device)
        self.planner = Planner(self.cfg, speed, model, explore=False, fewest=sum(legal))
        self.reset()

    def reset(self) -> None:
        """Forget the frames so far. Call it when an episode begins."""
        self.frames: list[Tensor] = []

    def act(self, observation: Any) -> int:
        """The action for the episode's next observation. It also sets `visits` and `value`."""
        cfg = self.cfg
        frame = torch.tensor(gyms.frame(cfg, self.space, observation), device=cfg.device)
        earlier = self.frames or [frame] * cfg.stack
        self.frames = [*earlier[1:], frame]
        plan = self.planner(torch.cat(self.frames)[None], self.legal)

        visits = (plan.policy[0] * cfg.simulations).tolist()
        self.visits = {name: round(visits[action]) for action, name in self.actions.items()}
        self.value = plan.value.item()
        return self.actions[int(choose(plan.policy, self.planner.temperature))]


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
    count = cfg.eval_episodes
    played = Evaluation([0.0] * count, [False] * count, max_frames)

    # Each game has an emulator of its own, so that it can leave when it ends.
    playing = {i: gyms.start(cfg, [i], max_frames, "evaluation game") for i in range(count)}
    legal = playing[0].legal
    planner = Planner(cfg, speed, model, explore=False, fewest=int(legal.sum())) if model else None
    temperature = planner.temperature if planner else 1
    newest = torch.cat([game.first_frame for game in playing.values()])
    frames = [newest.to(cfg.device, copy=True)] * cfg.stack
    policy = Plan.at_random(count, legal).policy.clone()

    torch.manual_seed(cfg.seed_for("evaluation"))
    most = max_frames if cfg.env else max_frames // atari.FRAME_SKIP
    layout = "evaluating |{bar:8}| step {n} of at most {total}, {elapsed} | {desc}"
    with terminal.bar(most, layout) as bar:
        while playing:
            if signals:
                raise KeyboardInterrupt
            rows = list(playing)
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
                if step.scores:
                    played.scores[i] = step.scores[0]
                    played.cut[i] = bool(step.cut)
                    del playing[i]
            frames = [*frames[1:], newest.to(cfg.device, copy=True)]
            bar.desc = f"{count - len(playing)} of {count} games over"
            bar.update()
    return played
