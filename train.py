"""Train an agent: one loop that acts, reanalyses and learns."""

import contextlib
import dataclasses
import math
import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor

import atari
import config
import terminal
from clock import Clock
from config import Config, UserError
from eval import describe, evaluate
from planner import Planner, snapshot
from replay import Replay, check_fits
from run_folder import RunFolder, reading
from speed import Speed, hardware, tune_process
from tcsr import Learner


class Trainer:
    """The state of a run, and the three things it does."""

    def __init__(self, cfg: Config, speed: Speed) -> None:
        self.cfg, self.speed = cfg, speed
        self.games = atari.Games(cfg, [cfg.seed_for("game", i) for i in range(cfg.envs)], cfg.max_frames)
        self.replay = Replay(cfg, self.games.actions, self.games.first_frame)

        torch.manual_seed(cfg.seed_for("weights"))
        self.learner = speed.place(Learner(cfg, self.games.actions), cfg.device)
        self.model = self.learner.model
        self.acting, self.target = Planner(cfg, speed, self.model), Planner(cfg, speed, self.model)
        self.next_target = snapshot(self.model)

        # Schedules reach the update as tensors, because a CUDA graph would freeze a host number.
        self.learning_rate, self.beta = torch.zeros((), device=cfg.device), torch.zeros((), device=cfg.device)
        common: dict[str, Any] = {"weight_decay": cfg.weight_decay, "fused": speed.fused, "foreach": False}
        self.optimiser = (
            torch.optim.SGD(self.learner.parameters(), momentum=0.9, **common)
            if cfg.optimiser == "sgd"
            else torch.optim.AdamW(self.learner.parameters(), capturable=speed.captured, **common)
        )
        self.losses, self.fast_update = speed.compile(self.learner), speed.capture(self.gradient_step)

        self.update = 0  # updates made
        self.swept = 0  # positions reanalysed since the last update
        self.evaluated = 0  # the update of the last evaluation during training
        self.scores: list[float] = []  # of all finished training games
        self.figures: list[Tensor] = []  # one row per update since the last log line
        self.figure_names: list[str] = []
        self.clock = Clock(cfg)

    def advance(self) -> bool:
        """Do the next small piece of the run, and say whether it was an update. It can stop after any."""
        if self.replay.size < self.cfg.steps_due(self.update):
            self.act()
        elif self.update % self.cfg.target_every == 0 and self.swept < self.replay.size:
            self.reanalyse()
        else:
            self.learn()
            return True
        return False

    def act(self) -> None:
        """Take one step in every environment."""
        cfg, replay, actions = self.cfg, self.replay, self.games.actions
        self.clock.enter("acting")
        torch.manual_seed(cfg.seed_for("act", replay.size))
        if replay.size < cfg.random_steps:
            policy = torch.full((cfg.envs, actions), 1 / actions, device=cfg.device)
            value = torch.zeros(cfg.envs, device=cfg.device)
        else:
            policy, value = self.acting(replay.observations(replay.size, cfg.envs))
        replay.label(replay.size, value, policy, acted=True)
        self.play(torch.multinomial(policy ** (1 / cfg.temperature_at(self.update)), 1)[:, 0])

    def play(self, action: Tensor) -> None:
        step = self.games.step(action)
        self.replay.add(action, step.reward, step.terminal, step.cut, step.frame)
        self.scores += step.scores.values()

    def reanalyse(self) -> None:
        """Search the next slice of the replay with the target network.

        That network is frozen until its next refresh, so one sweep serves all the updates until then.
        """
        self.clock.enter("sweeps")
        torch.manual_seed(self.cfg.seed_for("sweep", self.update, self.swept))
        policy, value = self.target(self.replay.observations(self.swept, self.cfg.sweep_size))
        stored = min(self.cfg.sweep_size, self.replay.size - self.swept)
        self.replay.label(self.swept, value[:stored], policy[:stored])
        self.swept += stored

    def learn(self) -> None:
        """Make one update, and refresh the frozen networks when they are due."""
        cfg = self.cfg
        self.clock.enter("learning")
        torch.manual_seed(cfg.seed_for("learn", self.update))
        self.optimiser.param_groups[0]["lr"] = self.learning_rate.fill_(cfg.learning_rate_at(self.update))
        self.beta.fill_(cfg.beta_at(self.update))
        self.figures += self.fast_update()
        self.update, self.swept = self.update + 1, 0

        if self.update % cfg.acting_every == 0:
            self.acting.load(snapshot(self.model))
        if self.update % cfg.target_every == 0:
            before, self.next_target = self.next_target, snapshot(self.model)
            self.target.load(before if cfg.target_lag else self.next_target)

    def gradient_step(self) -> tuple[Tensor]:
        """All of an update that runs on the device. It reads nothing back, so it can be a CUDA graph."""
        batch = self.replay.sample(self.beta)
        with self.speed.autocast(self.cfg.device):
            loss, error, figures = self.losses(batch)
        loss.backward()
        figures["gradient_norm"] = torch.nn.utils.clip_grad_norm_(self.learner.parameters(), self.cfg.max_gradient_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.replay.prioritise(batch["position"], error)
        self.figure_names = list(figures)
        return (torch.stack(list(figures.values())),)

    # The log and checkpoints.

    def pause(self) -> None:
        """Before anything is written: refuse a NaN, and stop the clock."""
        self.check_finite()
        self.clock.enter("")

    def check_finite(self) -> None:
        """Stop at a NaN, naming its update. Reading the device is too slow to do this after each one."""
        finite = torch.stack(self.figures).isfinite().all(1).tolist() if self.figures else []
        if not all(finite):
            update = self.update - len(finite) + finite.index(False) + 1
        elif not torch.cat([weight.flatten() for weight in self.learner.state_dict().values()]).isfinite().all():
            update = self.update
        else:
            return
        raise UserError(f"NaN or infinity at update {update}; the last good checkpoint is kept")

    def log_line(self) -> dict[str, Any]:
        self.pause()
        means, self.figures = torch.stack(self.figures).mean(0).tolist(), []
        return self.position() | {
            **dict(zip(self.figure_names, means, strict=True)),
            "games": len(self.scores),
            "score": statistics.fmean(self.scores[-20:]) if self.scores else None,
            "rewards_in_replay": int(self.replay.reward.count_nonzero()),
        }

    def evaluation_line(self, signals: list[int]) -> dict[str, Any]:
        self.pause()
        played = evaluate(self.cfg, self.speed, self.model, min(self.cfg.eval_max_frames, 12_000), signals)
        self.evaluated = self.update
        return self.position() | {"eval_score": played.mean, "eval_max_frames": played.max_frames}

    def position(self) -> dict[str, Any]:
        return {"update": self.update, "env_steps": self.replay.size, "seconds": round(self.clock.total, 2)}

    def state(self) -> dict[str, Any]:
        self.pause()
        return {
            "update": self.update,
            "swept": self.swept,
            "evaluated": self.evaluated,
            "env_steps": self.replay.size,
            "actions": self.games.actions,
            "checksum": self.games.checksum,
            "learner": self.learner.state_dict(),
            "acting": self.acting.weights,
            "target": self.target.weights,
            "next_target": self.next_target,
            "optimiser": self.optimiser.state_dict()["state"],
            "replay": {name: getattr(self.replay, name) for name in Replay.SAVED},
            "figures": self.figures,
            "seconds": self.clock.seconds,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state`. The emulator cannot be saved, so it plays the stored actions again."""
        cfg = self.cfg
        actions = state["replay"]["action"][: state["env_steps"]].view(-1, cfg.envs)
        layout = "replaying the games |{bar:8}| {remaining} left"
        for action in terminal.bar(len(actions), layout, iterable=actions, leave=False):
            self.play(action)
        if self.games.checksum != state["checksum"]:
            raise ValueError("its actions no longer give the same frames; has ale-py's version changed?")
        for name in Replay.SAVED:
            getattr(self.replay, name).copy_(state["replay"][name])
        self.learner.load_state_dict(state["learner"])
        self.acting.load(state["acting"])
        self.target.load(state["target"])
        self.next_target = state["next_target"]
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state["optimiser"]})
        self.update, self.swept, self.evaluated = state["update"], state["swept"], state["evaluated"]
        self.clock.seconds = state["seconds"]
        self.figures = [row.to(cfg.device) for row in state["figures"]]


def loop(trainer: Trainer, folder: RunFolder, signals: list[int]) -> None:
    """Train until the last update, a signal or the time limit, and end with a checkpoint."""
    cfg, clock = trainer.cfg, trainer.clock
    deadline = time.monotonic() + (cfg.time_limit or math.inf)
    with terminal.bar(cfg.updates, "|{bar:8}| {n}/{total} {desc}", initial=trainer.update, desc="updates") as bar:
        while trainer.update < cfg.updates and not signals and time.monotonic() < deadline:
            if cfg.eval_every and trainer.update >= trainer.evaluated + cfg.eval_every:
                with contextlib.suppress(KeyboardInterrupt):  # after a signal, it is done again on resuming
                    folder.log(trainer.evaluation_line(signals))
            elif trainer.advance():
                if trainer.update % cfg.log_every == 0 or trainer.update == cfg.updates:
                    line = trainer.log_line()
                    folder.log(line)
                    bar.desc = terminal.status(line, clock.left(trainer.update), clock.shares())
                if trainer.update % cfg.checkpoint_every == 0 and trainer.update < cfg.updates:
                    folder.save(trainer.state())
                bar.update()
    folder.save(trainer.state())


def train(cfg: Config, why: str = "as asked") -> dict[str, Any] | None:
    """Start or continue the run that `cfg` describes. Gives its result, or None at the time limit."""
    folder, speed = RunFolder.of(cfg), Speed.choose(cfg)
    folder.check_matches(cfg)
    if result := folder.result():
        print(f"{folder.path} is already finished, with a mean score of {result['mean']:.1f}.")
        return result
    check_fits(cfg)

    with folder.lock():
        checkpoint = folder.rewind()
        print(
            f"Preset {cfg.preset}, {why}: {cfg.method} on {cfg.game}, {cfg.capacity:,} steps and {cfg.updates:,} "
            f"updates, then {cfg.eval_episodes} games cut at {cfg.eval_max_frames:,} frames."
        )
        print(f"{'Resuming' if checkpoint else 'Writing to'} {folder.path}", flush=True)
        trainer = Trainer(cfg, speed)
        if checkpoint:
            with reading(folder.checkpoint_file):
                trainer.restore(checkpoint)
        else:
            folder.begin(cfg, {"hardware": hardware(cfg.device)} | dataclasses.asdict(speed))
            folder.save(trainer.state())

        with terminal.deferred_signals() as signals:
            loop(trainer, folder, signals)
        print(f"Trained for {trainer.clock.total / 60:.1f} minutes: {trainer.clock.shares()}.", flush=True)
        if signals or trainer.update < cfg.updates:
            print(f"Saved at update {trainer.update:,}. The same command carries on from there.")
            if signals:
                sys.exit(128 + signals[0])
            return None

        played = evaluate(cfg, speed, trainer.model, cfg.eval_max_frames)
        result = {"game": cfg.game, "method": cfg.method, "preset": cfg.preset, "seed": cfg.seed}
        result |= {"env_steps": trainer.replay.size, "updates": trainer.update, "max_frames": played.max_frames}
        result |= {"scores": played.scores, "cut": played.cut, "mean": played.mean}
        result |= {"seconds": round(trainer.clock.total, 2)}
        folder.finish(result)
    print(describe(cfg.game, played))
    return result


def main(argv: list[str] | None = None) -> None:
    with terminal.plain_errors():
        given = config.parse(argv)
        given["game"] = atari.find_game(given["game"])
        device = given.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
        why = "as asked" if "preset" in given else f"the default on a {'GPU' if device == 'cuda' else 'CPU'}"
        cfg = config.preset(given.pop("preset", "paper" if device == "cuda" else "small"), **given)
        tune_process()
        train(cfg, why)


if __name__ == "__main__":
    main()
