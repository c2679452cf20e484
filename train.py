"""Train an agent: one loop that acts, reanalyses and learns. session.py puts a log and checkpoints around it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

import atari
import eval as evaluation
import gyms
import session
import stages
import terminal
import xtra
from clock import Clock
from config import Config, Names
from planner import Plan, Planner, choose, snapshot
from replay import Batch, Replay, join
from speed import Speed, Weights, tune_process
from tcsr import Learner


class Trainer:
    next_target: Weights  # what the target network will get at its next refresh, if it lags

    def algorithm(self) -> Iterator[bool]:
        """EfficientZero. After each small piece it says whether that was an update, and can be stopped there."""
        cfg = self.cfg
        while True:
            while self.steps < cfg.steps_due(self.update):
                self.act()
                yield False
            while self.sources.behind(self.update):  # XTRA
                self.clock.enter("learning")
                self.sources.swap(self.update)
                yield False
            if self.update % cfg.target_every == 0:  # the target network is new
                for replay in self.reanalysed:
                    while replay.swept < replay.size:
                        self.reanalyse(replay)
                        yield False
            self.learn()
            yield True

    def act(self) -> None:
        """Take one step in every environment."""
        cfg, replay = self.cfg, self.replay
        if self.steps < cfg.unsearched_steps:  # the same seed draws the same action again
            self.begin("acting", cfg.seed_for("act", self.steps - self.steps % (cfg.random_hold * cfg.envs)))
            plan = Plan.at_random(cfg.envs, replay.legal)
        else:
            self.begin("acting", cfg.seed_for("act", self.steps))
            plan = self.acting(replay.observations(self.steps, cfg.envs), replay.legal)
        replay.label(self.steps, *plan, acted=True)
        action = choose(plan.policy, cfg.temperature_at(self.update))
        self.store(action, self.games.step(action))

    def store(self, action: Tensor, step: atari.Step) -> None:
        self.replay.add(action, step.reward, step.terminal, step.cut, step.frame)
        self.scores += step.scores.values()
        self.steps += self.cfg.envs

    def reanalyse(self, replay: Replay) -> None:
        """Search a replay's next slice with the target network. One sweep serves all updates until its refresh."""
        cfg = self.cfg
        self.begin("sweeps", cfg.seed_for("sweep", self.update, sum(each.swept for each in self.reanalysed)))
        plan = self.target(replay.observations(replay.swept, cfg.sweep_size), replay.legal)
        stored = min(cfg.sweep_size, replay.size - replay.swept)
        replay.label(replay.swept, *(part[:stored] for part in plan))
        replay.swept += stored

    def learn(self) -> None:
        """Make one update, and refresh the frozen networks when they are due."""
        cfg = self.cfg
        self.follow_schedules()
        self.weigh_sources()  # XTRA
        self.begin("learning", cfg.seed_for("learn", self.update))
        self.figures += self.fast_update()  # `gradient_step`
        self.update += 1

        if self.update % cfg.acting_every == 0:
            self.acting.load(snapshot(self.model))
        if self.update % cfg.target_every == 0:
            before, self.next_target = self.next_target, snapshot(self.model)
            self.target.load(before if cfg.target_lag else self.next_target)
            for replay in self.reanalysed:
                replay.swept = 0

    def gradient_step(self) -> tuple[Tensor]:
        """All of an update that runs on the device. It reads nothing back, so it can be a CUDA graph."""
        batch = self.sample()
        with self.speed.autocast(self.cfg.device):
            loss, error, figures = self.losses(batch)
        (loss * batch["task_weight"]).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(self.learner.agent_parameters(), self.cfg.max_gradient_norm)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()
        self.prioritise(batch, error)
        self.figure_names = [*figures, "gradient_norm"]
        return (torch.stack([*figures.values(), norm]),)

    def sample(self) -> Batch:
        return join([replay.sample(count, self.beta) for replay, count in zip(self.replays, self.counts, strict=True)])

    def prioritise(self, batch: Batch, error: Tensor) -> None:
        error = torch.where(batch["value_known"][0], error, torch.nan)  # with no target, the priority stays as it is
        parts = batch["position"].split(self.counts), error.split(self.counts)
        for replay, position, its_error in zip(self.replays, *parts, strict=True):
            replay.prioritise(position, its_error)

    def follow_schedules(self) -> None:
        """They reach the update as tensors, because a CUDA graph would freeze a host number."""
        rate = self.cfg.learning_rate_at(self.update)
        self.learning_rate.fill_(rate)  # an unfused optimiser would read this back for every parameter
        self.optimisers[0].param_groups[0]["lr"] = self.learning_rate if self.speed.fused else rate
        self.beta.fill_(self.cfg.beta_at(self.update))
        if self.model.training and self.update >= self.cfg.batch_norm_share * self.cfg.updates:
            self.model.eval()  # from here BN uses its running statistics, and that takes another graph
            self.speed.release(self.fast_update)

    def weigh_sources(self) -> None:
        if self.sources.measuring(self.update):
            self.begin("learning", self.cfg.seed_for("learn", self.update))  # for the batch that the update will draw
            self.speed.release(self.fast_update)  # measuring needs as much memory again as the update's graph holds
            self.sources.weigh(self.update, xtra.gradient_cosines(self.learner, self.speed, self.sample(), self.counts))

    # The state of a run.

    def __init__(self, cfg: Config, speed: Speed) -> None:
        self.cfg, self.speed = cfg, speed

        # Batches come from the run's own replay and, in XTRA, as many samples again from its source games.
        self.sources = xtra.Sources(cfg)
        self.replays: list[Replay] = [window.replay for window in self.sources.windows]
        self.counts = [cfg.share(len(self.replays)) for _ in self.replays]
        if not cfg.offline:
            self.games = gyms.start(cfg, range(cfg.envs), cfg.max_frames, "game")
            self.replay = Replay(cfg, self.games.legal, cfg.capacity, self.games.first_frame)
            self.replays, self.counts = [self.replay, *self.replays], [cfg.batch_size, *self.counts]
        self.reanalysed = [] if cfg.teachers else self.replays if cfg.offline else [self.replay]

        torch.manual_seed(cfg.seed_for("weights"))
        self.learner = speed.place(Learner(cfg, len(self.replays[0].legal)), cfg.device)
        if cfg.pretrained:
            xtra.load_student(cfg, self.learner)
        self.model = self.learner.model
        self.acting, self.target = Planner(cfg, speed, self.model), Planner(cfg, speed, self.model)
        self.next_target = snapshot(self.model)

        self.learning_rate, self.beta = torch.zeros((), device=cfg.device), torch.zeros((), device=cfg.device)
        self.optimisers: list[optim.Optimizer] = make_optimisers(cfg, speed, self.learner)
        self.losses: Learner = speed.compile(self.learner)
        self.fast_update: Callable[[], tuple[Tensor]] = speed.capture(self.gradient_step)

        self.update: int = 0  # updates made
        self.steps: int = 0  # steps taken, over all environments
        self.evaluated = 0  # the update of the last evaluation during training
        self.scores: list[float] = []  # of all finished training games
        self.figures: list[Tensor] = []  # one row per update since the last log line
        self.figure_names = []
        self.clock = Clock(cfg, sum(len(replay.frame) for replay in self.reanalysed if not replay.online))

    def begin(self, phase: str, seed: int) -> None:
        """Each piece has a seed made from its number, so a run's counters are all its random state."""
        self.clock.enter(phase)
        torch.manual_seed(seed)

    def advance(self) -> bool:
        """Do the next piece. The counters say which that is, so the algorithm can be entered afresh at any time."""
        return next(self.algorithm())

    def evaluate(self, max_frames: int, signals: list[int]) -> dict[str, evaluation.Evaluation]:
        return evaluation.evaluate_all(self.cfg, self.speed, self.model, max_frames, signals)

    # session.py's functions of a trainer, as its methods.
    pause, check_finite, position = session.pause, session.check_finite, session.position
    log_line, evaluation_line = session.log_line, session.evaluation_line
    state, restore = session.state, session.restore


def make_optimisers(cfg: Config, speed: Speed, learner: Learner) -> list[optim.Optimizer]:
    fast: dict[str, Any] = {"fused": speed.fused, "foreach": False}
    kinds: Any = dict(sgd=partial(optim.SGD, momentum=0.9), adamw=partial(optim.AdamW, capturable=speed.captured))
    agent = kinds[cfg.optimiser](learner.agent_parameters(), weight_decay=cfg.weight_decay, **fast)
    if learner.decoder is None:
        return [agent]
    return [agent, optim.Adam(learner.decoder.parameters(), 0.002, capturable=speed.captured, **fast)]


def train(cfg: Config, why: str = "as asked", typed: Names = (), among: session.Chain = ()) -> dict[str, Any] | None:
    """Start or continue `cfg`'s run, which may be `among` XTRA's. Gives its result, or None at the time limit."""
    cfg = stages.resolve(cfg)
    if cfg.xtra and not cfg.pretrained:
        return chain(cfg, why)
    return session.run(cfg, why, typed, Trainer, evaluation.score, among)


chain, loop, SAVED = partial(stages.chain, train=train), session.loop, session.SAVED


def main(argv: list[str] | None = None) -> None:
    with terminal.plain_errors(session.SIZES):
        cfg, why, typed = session.read_command(argv)
        tune_process()
        train(cfg, why, typed)


if __name__ == "__main__":
    main()
