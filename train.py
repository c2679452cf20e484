"""Train an agent: one loop that acts, reanalyses and learns."""

import contextlib
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import atari
import config
import eval as evaluation
import files
import flags
import stages
import terminal
import xtra
from clock import Clock
from config import Config, UserError
from planner import Plan, Planner, snapshot
from replay import Batch, Replay, join
from run_folder import RunFolder
from speed import Speed, free_memory, hardware, tune_process
from tcsr import Learner

# What a checkpoint keeps of the replay. The rest comes back by playing `action` through the emulator again.
SAVED = "action", "acted_policy", "priority", *Plan._fields


class Trainer:
    """The state of a run, and the three things it does."""

    def __init__(self, cfg: Config, speed: Speed) -> None:
        self.cfg, self.speed = cfg, speed

        # Batches come from the run's own replay and, in XTRA, as many samples again from its source games.
        self.sources = xtra.Sources(cfg)
        self.replays = [window.replay for window in self.sources.windows]
        self.counts = [cfg.batch_size // len(self.replays) for _ in self.replays]
        if not cfg.offline:
            self.games = atari.Games(cfg, [cfg.seed_for("game", i) for i in range(cfg.envs)], cfg.max_frames)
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

        # Schedules reach the update as tensors, because a CUDA graph would freeze a host number.
        self.learning_rate, self.beta = torch.zeros((), device=cfg.device), torch.zeros((), device=cfg.device)
        self.optimisers = make_optimisers(cfg, speed, self.learner)
        self.losses, self.fast_update = speed.compile(self.learner), speed.capture(self.gradient_step)

        self.update = self.steps = 0  # updates made, and steps taken
        self.evaluated = 0  # the update of the last evaluation during training
        self.scores: list[float] = []  # of all finished training games
        self.figures: list[Tensor] = []  # one row per update since the last log line
        self.figure_names: list[str] = []
        self.clock = Clock(cfg, sum(len(replay.frame) for replay in self.reanalysed if not replay.online))

    def advance(self) -> bool:
        """Do the next small piece of the run, and say whether it was an update. It can stop after any."""
        unswept = [replay for replay in self.reanalysed if replay.swept < replay.size]
        if self.steps < self.cfg.steps_due(self.update):
            self.act()
        elif self.sources.behind(self.update):
            self.clock.enter("learning")
            self.sources.swap(self.update)
        elif self.update % self.cfg.target_every == 0 and unswept:
            self.reanalyse(unswept[0])
        else:
            self.learn()
            return True
        return False

    def act(self) -> None:
        """Take one step in every environment."""
        cfg, replay = self.cfg, self.replay
        self.clock.enter("acting")
        torch.manual_seed(cfg.seed_for("act", self.steps))
        if self.steps < cfg.unsearched_steps:
            plan = Plan.at_random(cfg.envs, replay.legal)
        else:
            plan = self.acting(replay.observations(self.steps, cfg.envs), replay.legal)
        replay.label(self.steps, *plan, acted=True)
        action = torch.multinomial(plan.policy ** (1 / cfg.temperature_at(self.update)), 1)[:, 0]
        self.store(action, self.games.step(action))

    def store(self, action: Tensor, step: atari.Step) -> None:
        self.replay.add(action, step.reward, step.terminal, step.cut, step.frame)
        self.scores += step.scores.values()
        self.steps += self.cfg.envs

    def reanalyse(self, replay: Replay) -> None:
        """Search the next slice of a replay with the target network.

        That network is frozen until its next refresh, so one sweep serves all the updates until then.
        """
        self.clock.enter("sweeps")
        torch.manual_seed(self.cfg.seed_for("sweep", self.update, sum(each.swept for each in self.reanalysed)))
        plan = self.target(replay.observations(replay.swept, self.cfg.sweep_size), replay.legal)
        stored = min(self.cfg.sweep_size, replay.size - replay.swept)
        replay.label(replay.swept, *(part[:stored] for part in plan))
        replay.swept += stored

    def learn(self) -> None:
        """Make one update, and refresh the frozen networks when they are due."""
        cfg = self.cfg
        self.clock.enter("learning")
        rate = cfg.learning_rate_at(self.update)
        self.learning_rate.fill_(rate)  # an unfused optimiser would read this back for every parameter
        self.optimisers[0].param_groups[0]["lr"] = self.learning_rate if self.speed.fused else rate
        self.beta.fill_(cfg.beta_at(self.update))
        if self.sources.measuring(self.update):
            self.speed.release(self.fast_update)  # measuring needs as much memory again as the update's graph holds
            torch.manual_seed(cfg.seed_for("learn", self.update))  # the batch that the update is about to draw
            self.sources.weigh(self.update, xtra.gradient_cosines(self.learner, self.speed, self.sample(), self.counts))
        torch.manual_seed(cfg.seed_for("learn", self.update))
        self.figures += self.fast_update()
        self.update += 1

        if self.update % cfg.acting_every == 0:
            self.acting.load(snapshot(self.model))
        if self.update % cfg.target_every == 0:
            before, self.next_target = self.next_target, snapshot(self.model)
            self.target.load(before if cfg.target_lag else self.next_target)
            for replay in self.reanalysed:
                replay.swept = 0

    def sample(self) -> Batch:
        return join([replay.sample(count, self.beta) for replay, count in zip(self.replays, self.counts, strict=True)])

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
        error = torch.where(batch["value_known"][0], error, torch.nan)  # with no target, the priority stays as it is
        parts = batch["position"].split(self.counts), error.split(self.counts)
        for replay, position, its_error in zip(self.replays, *parts, strict=True):
            replay.prioritise(position, its_error)
        self.figure_names = [*figures, "gradient_norm"]
        return (torch.stack([*figures.values(), norm]),)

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
        line: dict[str, Any] = dict(zip(self.figure_names, torch.stack(self.figures).mean(0).tolist(), strict=True))
        self.figures, rewarded, first = [], line.pop("rewarded"), self.replays[0]
        line["reward_error"] = line["reward_error"] / rewarded if rewarded else None
        line["search_depth"] = first.depth[: first.size].mean().item()
        line["rewards_in_replay"] = int(first.reward.count_nonzero())
        line |= {"games": len(self.scores), "score": statistics.fmean(self.scores[-20:]) if self.scores else None}
        return self.position() | line | self.sources.figures()

    def evaluation_line(self, signals: list[int]) -> dict[str, Any]:
        self.pause()
        cap = min(self.cfg.eval_max_frames, 12_000)
        played = evaluation.evaluate_all(self.cfg, self.speed, self.model, cap, signals)
        self.evaluated = self.update
        scores = {"eval_score" + f"_{game}" * (len(played) > 1): each.mean for game, each in played.items()}
        return self.position() | scores | {"eval_max_frames": cap}

    def position(self) -> dict[str, Any]:
        return {"update": self.update, "env_steps": self.steps, "seconds": round(self.clock.total, 2)}

    def state(self) -> dict[str, Any]:
        self.pause()
        state = {
            "update": self.update,
            "env_steps": self.steps,
            "swept": [replay.swept for replay in self.reanalysed],
            "evaluated": self.evaluated,
            "actions": self.model.actions,
            "learner": self.learner.state_dict(),
            "acting": self.acting.weights,
            "target": self.target.weights,
            "next_target": self.next_target,
            "optimisers": [optimiser.state_dict()["state"] for optimiser in self.optimisers],
            "sources": self.sources.state(),
            "figures": self.figures,
            "seconds": self.clock.seconds,
        }
        if not self.cfg.offline:
            state |= {"replay": {name: getattr(self.replay, name) for name in SAVED}, "checksum": self.games.checksum}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state`. The emulator cannot be saved, so it plays the stored actions again."""
        cfg = self.cfg
        if not cfg.offline:
            actions = state["replay"]["action"][: state["env_steps"]].view(-1, cfg.envs)
            # Play a stretch, then store it: after each store, torch's idle threads spin on the emulator's cores.
            stretches = actions.split(1 + 1000 // cfg.envs)
            layout = "replaying the games |{bar:8}| {remaining} left"
            for stretch in terminal.bar(len(stretches), layout, iterable=stretches, leave=False):
                for action, step in [(action, self.games.step(action)) for action in stretch]:
                    self.store(action, step)
            if self.games.checksum != state["checksum"]:
                raise ValueError("its actions no longer give the same frames; has ale-py's version changed?")
            for name in SAVED:
                getattr(self.replay, name).copy_(state["replay"][name])
        self.sources.restore(state["sources"])
        for replay, swept in zip(self.reanalysed, state["swept"], strict=True):
            replay.swept = swept
        self.learner.load_state_dict(state["learner"])
        self.acting.load(state["acting"])
        self.target.load(state["target"])
        self.next_target = state["next_target"]
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
        self.update, self.evaluated, self.clock.seconds = state["update"], state["evaluated"], state["seconds"]
        self.figures = [row.to(cfg.device) for row in state["figures"]]


def make_optimisers(cfg: Config, speed: Speed, learner: Learner) -> list[torch.optim.Optimizer]:
    """The agent's, and then the decoder's if there is one."""
    fast: dict[str, Any] = {"fused": speed.fused, "foreach": False}
    weights, decay = learner.agent_parameters(), cfg.weight_decay
    agent = (
        torch.optim.SGD(weights, momentum=0.9, weight_decay=decay, **fast)
        if cfg.optimiser == "sgd"
        else torch.optim.AdamW(weights, weight_decay=decay, capturable=speed.captured, **fast)
    )
    if learner.decoder is None:
        return [agent]
    return [agent, torch.optim.Adam(learner.decoder.parameters(), 0.002, capturable=speed.captured, **fast)]


def loop(trainer: Trainer, folder: RunFolder, signals: list[int], stopped: Callable[[], bool]) -> None:
    """Train until the last update, a signal or the time limit, and end with a checkpoint."""
    cfg, clock = trainer.cfg, trainer.clock
    with terminal.bar(cfg.updates, "|{bar:8}| {n}/{total} {desc}", initial=trainer.update, desc="updates") as bar:
        while trainer.update < cfg.updates and not stopped():
            if cfg.eval_every and trainer.update >= trainer.evaluated + cfg.eval_every:
                with contextlib.suppress(KeyboardInterrupt):  # after a signal, it is done again on resuming
                    folder.log(trainer.evaluation_line(signals))
            elif trainer.advance():
                if trainer.update % cfg.log_every == 0 or trainer.update == cfg.updates:
                    line = trainer.log_line()
                    folder.log(line)
                    bar.desc = terminal.status(line, clock.left(trainer.update), clock.shares())
                if trainer.update in cfg.snapshot_updates:
                    trainer.pause()
                    files.write_tensors(folder.snapshot_file(trainer.update), trainer.model.state_dict())
                if trainer.update % cfg.checkpoint_every == 0 and trainer.update < cfg.updates:
                    folder.save(trainer.state())
                bar.update()
    folder.save(trainer.state())


def train(cfg: Config, why: str = "as asked") -> dict[str, Any] | None:
    """Start or continue the run that `cfg` describes. Gives its result, or None at the time limit."""
    cfg = stages.resolve(cfg)
    folder, speed = RunFolder.of(cfg), Speed.choose(cfg)
    if cfg.xtra and not cfg.pretrained:
        return chain(cfg, why)
    folder.check_matches(cfg)
    if result := folder.result():
        print(f"{folder.path} is already finished, with a mean score of {result['mean']:.1f}.")
        return result
    datasets = stages.check_inputs(cfg)

    with folder.lock():
        checkpoint = folder.rewind()
        print(f"Preset {cfg.preset}, {why}: {cfg.method} on {cfg.game}, {cfg.size}, ", end="")
        print(f"then {cfg.eval_episodes} games cut at {cfg.eval_max_frames:,} frames.")
        print(f"{'Resuming' if checkpoint else 'Writing to'} {folder.path}", flush=True)
        trainer = Trainer(cfg, speed)
        if checkpoint:
            with files.reading(folder.checkpoint_file):
                trainer.restore(checkpoint)
        else:
            folder.begin(cfg, datasets, {"hardware": hardware(cfg.device)} | dataclasses.asdict(speed))
            folder.save(trainer.state())
        if cfg.tensorboard:
            folder.open_board()

        with terminal.deferred_signals() as signals:
            stopped = terminal.stop_after(cfg.time_limit, signals)
            xtra.label(cfg, speed, stopped)
            loop(trainer, folder, signals, stopped)
        print(f"Trained for {trainer.clock.total / 60:.1f} minutes: {trainer.clock.shares()}.", flush=True)
        if signals or trainer.update < cfg.updates:
            print(f"Saved at update {trainer.update:,}. The same command carries on from there.")
            if signals:
                sys.exit(128 + signals[0])
            return None

        played = evaluation.evaluate_all(cfg, speed, trainer.model, cfg.eval_max_frames)
        result = {"game": cfg.game, "method": cfg.method, "preset": cfg.preset, "seed": cfg.seed}
        result |= {"env_steps": trainer.steps, "updates": trainer.update, "max_frames": cfg.eval_max_frames}
        result |= evaluation.summarise(played) | {"seconds": round(trainer.clock.total, 2)}
        files.write_json(folder.result_file, result)
    for game, each in played.items():
        print(evaluation.describe(game, each))
    return result


def chain(cfg: Config, why: str) -> dict[str, Any] | None:
    """XTRA from nothing: each stage is an ordinary run or dataset, and is reused once it is finished."""
    todo, began = stages.plan(cfg), time.monotonic()
    print(f"Preset {cfg.preset}, {why}: {cfg.method} on {cfg.game} from {', '.join(cfg.sources)}, in these stages:")
    print(*(stage.describe() for stage in todo), sep="\n", flush=True)
    left = cfg.time_limit
    for stage in (stage for stage in todo[:-1] if not stage.finished):
        if stage.collect_from:
            settings = {name: getattr(cfg, name) for name in stages.COLLECTING_SETTINGS}
            evaluation.collect(stage.collect_from, stage.cfg.out, left, **settings)
        else:
            train(dataclasses.replace(stage.cfg, time_limit=left), why)
        free_memory()
        if cfg.time_limit and (left := cfg.time_limit - (time.monotonic() - began)) <= 0:
            print("Stopped at the time limit. The same command carries on from there.")
            return None
    return train(dataclasses.replace(todo[-1].cfg, time_limit=left), why)


def main(argv: list[str] | None = None) -> None:
    with terminal.plain_errors():
        given = flags.parse(argv)
        given["game"] = atari.find_game(given["game"]) if "game" in given else ""
        device = given.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
        why = "as asked" if "preset" in given else f"the default on a {'GPU' if device == 'cuda' else 'CPU'}"
        cfg = config.preset(given.pop("preset", "paper" if device == "cuda" else "small"), **given)
        tune_process()
        train(cfg, why)


if __name__ == "__main__":
    main()
