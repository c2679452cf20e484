"""Train an agent: one loop that acts, reanalyses and learns.

Start at `Trainer.advance`. Lines that are marked XTRA do nothing without --xtra. The `clock` only
times the run, and `speed` and the `lane` only make it faster, so the method reads the same without
them.
"""

import contextlib
import statistics
from typing import Any

import torch
from torch import Tensor, optim

from tcsr import LEAST_UNIT, Batch, Learner
from tcsr_lib import xtra
from tcsr_lib.config import Config, Names, UserError
from tcsr_lib.envs import atari, gyms
from tcsr_lib.explore import Detours
from tcsr_lib.planner import Plan, Planner, choose, snapshot
from tcsr_lib.replay import Replay, join
from tcsr_lib.run import flags, scoring, stages
from tcsr_lib.run.clock import Clock
from tcsr_lib.run.session import Session
from tcsr_lib.store import dataset
from tcsr_lib.store.run_folder import Json
from tcsr_lib.system import files, machine, terminal
from tcsr_lib.system.speed import Lane, Speed


class Trainer:
    def __init__(self, cfg: Config, speed: Speed) -> None:
        self.cfg = cfg
        self.speed = speed

        # XTRA learns from other games' data too. Without it, these three lists start empty.
        self.sources = xtra.Sources(cfg)
        windows = self.sources.windows
        self.replays = [window.replay for window in windows]  # what batches are drawn from
        self.counts = [cfg.share(len(windows)) for _ in windows]  # the samples from each
        self.reanalysed = [window.replay for window in windows if not window.student]
        self.clock = Clock(cfg, sum(len(replay.frame) for replay in self.reanalysed))

        # The games, and all that happens in them.
        if not cfg.offline:
            self.games = gyms.start(cfg, range(cfg.envs), cfg.max_frames, "game")
            self.replay = Replay(cfg, self.games.legal, cfg.capacity, self.games.first_frame)
            self.replay.allowed[: cfg.envs] = self.games.first_allowed
            self.detours = Detours(cfg.envs, cfg.device)
            self.replays.insert(0, self.replay)
            self.counts.insert(0, cfg.batch_size)
            self.reanalysed.append(self.replay)

        # The model that learns, and two frozen copies that search: to act, and to make targets.
        torch.manual_seed(cfg.seed_for("weights"))
        learner = Learner(cfg.architecture, cfg.objective, actions=len(self.replays[0].legal))
        self.learner = speed.place(learner, cfg.device)
        self.model = self.learner.model
        searched = [window.data for window in windows] if cfg.offline else [self.games]
        fewest = min(len(game.minimal) for game in searched)  # actions
        self.acting = Planner(cfg, speed, self.model, fewest=fewest)
        self.target = Planner(cfg, speed, self.model, fewest=fewest)
        self.next_target = snapshot(self.model)  # what a target that lags will get next
        self.optimisers = make_optimisers(cfg, speed, self.learner)

        # Schedules reach an update as tensors, because a CUDA graph would freeze a Python number.
        self.learning_rate = torch.zeros((), device=cfg.device)
        self.beta = torch.zeros((), device=cfg.device)
        self.fast_sample = speed.compile(self.sample)
        self.fast_losses = speed.compile(self.learner)
        self.fast_prioritise = speed.compile(self.prioritise)
        self.fast_gradient_step = speed.capture(self.gradient_step)
        self.lane = Lane(speed, cfg.device)  # for acting

        self.steps = 0  # taken, over all the environments
        self.update = 0  # updates made
        self.evaluated = 0  # the update of the last evaluation during training
        self.scores: list[float] = []  # of all the finished training games
        self.figures: list[Tensor] = []  # a row for each update since the last line of the log

    # The loop.

    def run(self, session: Session) -> None:
        cfg = self.cfg
        try:
            while self.update < cfg.updates and not session.deadline.passed():
                if cfg.eval_every and self.update >= self.evaluated + cfg.eval_every:
                    self.evaluate(session)
                elif self.advance():
                    self.keep_records(session)
        except Exception as error:
            if terminal.is_environments(error):  # all that is ours is still in order
                session.folder.save(self.state_dict())
            raise
        session.folder.save(self.state_dict())

    def advance(self) -> bool:
        """EfficientZero: do the next small piece of it, and say whether that was an update.

        The counters say which piece is next, and each piece has a seed made from its number. So a
        run can stop between any two, and needs no random state to carry on.
        """
        if self.steps < self.cfg.steps_due(self.update):
            self.act()
            return False
        if self.sources.behind(self.update):  # XTRA
            self.clock.enter("learning")
            self.sources.swap(self.update)
            return False
        if self.update in self.cfg.refreshes:  # the target network is new
            for replay in self.reanalysed:
                if replay.swept < replay.size:
                    self.reanalyse(replay)
                    return False
        self.learn()
        return True

    def act(self) -> None:
        """Take one step in every environment."""
        self.clock.enter("acting")
        with self.lane.taken():
            plan, action = self.decide()
            step = self.games.step(action)
        self.replay.label(self.steps, *plan)
        self.replay.acted_policy[self.steps : self.steps + self.cfg.envs] = plan.policy
        self.store(action, step)
        self.lane.catch_up()

    def decide(self) -> tuple[Plan, Tensor]:
        """Search from each environment's newest frames, and choose its action."""
        cfg = self.cfg
        replay = self.replay
        legal = replay.choices(self.steps, cfg.envs)
        if self.steps < cfg.unsearched_steps:
            # A random action is held for as long as its seed stays the same.
            held_since = self.steps - self.steps % (cfg.random_hold * cfg.envs)
            torch.manual_seed(cfg.seed_for("act", held_since))
            plan = Plan.at_random(legal)
            epsilon = 1.0
        else:
            torch.manual_seed(cfg.seed_for("act", self.steps))
            plan = self.acting(replay.observations(self.steps, cfg.envs), legal)
            epsilon = cfg.detours_at(self.update)
        action = choose(plan.policy, cfg.temperature_at(self.update))
        if cfg.detours:
            action = self.detours.take(action, legal, epsilon)
        return plan, action

    def store(self, action: Tensor, step: atari.Step) -> None:
        self.replay.add(action, step)
        self.scores += step.scores.values()
        self.steps += self.cfg.envs

    def reanalyse(self, replay: Replay) -> None:
        """Search the replay's next slice again, with the target network, for fresh targets.

        That network is frozen until its next refresh, so one sweep serves all updates until then.
        """
        self.clock.enter("sweeps")
        cfg = self.cfg
        swept = sum(each.swept for each in self.reanalysed)
        torch.manual_seed(cfg.seed_for("sweep", self.update, swept))
        observation = replay.observations(replay.swept, cfg.sweep_size)
        plan = self.target(observation, replay.choices(replay.swept, cfg.sweep_size))
        stored = min(cfg.sweep_size, replay.size - replay.swept)  # the last slice has room to spare
        replay.label(replay.swept, *(part[:stored] for part in plan))
        replay.swept += stored

    def learn(self) -> None:
        """Make one update, and refresh the frozen networks when they are due."""
        self.clock.enter("learning")
        cfg = self.cfg
        self.follow_schedules()
        if cfg.scale_rewards:
            self.follow_rewards()
        if self.sources.measuring(self.update):  # XTRA
            self.weigh_sources()
        torch.manual_seed(cfg.seed_for("learn", self.update))
        self.figures += self.fast_gradient_step()
        self.update += 1

        if self.update % cfg.acting_every == 0:
            self.acting.load(snapshot(self.model))
            self.lane.catch_up()
        if self.update in cfg.refreshes:
            now = snapshot(self.model)
            self.target.load(self.next_target if cfg.target_lag else now)
            self.next_target = now
            for replay in self.reanalysed:
                replay.swept = 0

    def gradient_step(self) -> tuple[Tensor]:
        """Gives a row of figures. It reads nothing from the device, so it can be a CUDA graph."""
        batch = self.fast_sample()
        with self.speed.autocast(self.cfg.device):
            losses = self.fast_losses(batch)
        (losses.loss * batch.task_weight).mean().backward()
        weights = self.learner.agent_parameters()
        norm = torch.nn.utils.clip_grad_norm_(weights, self.cfg.max_gradient_norm)
        for optimiser in self.optimisers:
            optimiser.step()
            optimiser.zero_grad()
        self.fast_prioritise(batch, losses.error)

        self.figure_names = [*losses.figures, "gradient_norm"]
        return (torch.stack([*losses.figures.values(), norm]),)

    def sample(self) -> Batch:
        shares = zip(self.replays, self.counts, strict=True)
        return join([replay.sample(count, self.beta) for replay, count in shares])

    def prioritise(self, batch: Batch, error: Tensor) -> None:
        error = torch.where(batch.value_known[0], error, torch.nan)  # no target, so no error
        if self.cfg.scale_rewards:  # a reward far beyond the unit must not fill every batch
            error = error.clamp(max=100)
        positions = batch.position.split(self.counts)
        errors = error.split(self.counts)
        for i, replay in enumerate(self.replays):
            replay.prioritise(positions[i], errors[i])

    def follow_schedules(self) -> None:
        cfg = self.cfg
        self.beta.fill_(cfg.beta_at(self.update))
        for replay in self.reanalysed:
            replay.follow_schedules(self.update)
        rate: Any = cfg.learning_rate_at(self.update)
        if self.speed.fused:  # any other optimiser would read a tensor back for every weight
            rate = self.learning_rate.fill_(rate)
        self.optimisers[0].param_groups[0]["lr"] = rate
        if self.model.training and self.update >= cfg.batch_norm_share * cfg.updates:
            self.model.eval()  # from here on, BN uses its running averages
            self.speed.release(self.fast_gradient_step)

    def follow_rewards(self) -> None:
        """Fit the model's unit to the largest reward so far.

        That puts its values out until it has learned them again. So the unit changes just after a
        refresh, which leaves the most time before the next, or else for the very first reward.
        """
        if self.update in self.cfg.refreshes or self.model.unit == LEAST_UNIT:
            largest = max(replay.reward.abs().max().item() for replay in self.replays)
            if largest:
                self.model.unit.fill_(self.cfg.unit_for(largest))

    def weigh_sources(self) -> None:
        """XTRA: compare the games' gradients, on the batch that the update is about to draw."""
        self.speed.release(self.fast_gradient_step)  # this needs as much memory as that holds
        torch.manual_seed(self.cfg.seed_for("learn", self.update))
        cosines = xtra.gradient_cosines(self.learner, self.speed, self.fast_sample(), self.counts)
        self.sources.weigh(self.update, cosines)

    # Beginning. From here on, nothing is the method.

    def check_planners(self) -> None:
        """Make sure that speed has not changed what the frozen networks compute."""
        cfg = self.cfg
        checks = [(self.acting, cfg.envs)]
        if self.speed.fixed_shapes:  # each batch size then has code of its own
            checks.append((self.target, cfg.sweep_size))
        for planner, count in checks:
            shape = count, cfg.stack * cfg.channels, *cfg.frame_shape[1:]
            frames = torch.randint(256, shape, dtype=self.replays[0].frame.dtype, device=cfg.device)
            planner.check(self.model, frames, self.replays[0].legal)

    def inherit(self) -> None:
        """Begin from the weights of XTRA's student, or of --start-from's run, if there is one."""
        cfg = self.cfg
        for run, load in (cfg.pretrained, cfg.load), (cfg.start_from, "all"):
            if run:
                xtra.inherit(cfg, self.learner, run, load)
                self.next_target = snapshot(self.model)
                self.acting.load(self.next_target)
                self.target.load(self.next_target)

    # The log.

    def keep_records(self, session: Session) -> None:
        """Write whatever is due after an update."""
        cfg = self.cfg
        last = self.update == cfg.updates
        if self.update % cfg.log_every == 0 or last:
            line = self.log_line()
            session.log(line)
            session.show(line, self.clock)
        if self.update in cfg.snapshot_updates:
            self.pause()
            files.write_tensors(session.folder.snapshot_file(self.update), self.model.state_dict())
        if self.update % cfg.checkpoint_every == 0 and not last:
            session.folder.save(self.state_dict())
        session.bar.update()

    def pause(self) -> None:
        """Before anything is written: refuse a NaN, and stop the clock."""
        update = self.update - len(self.figures)
        finite = torch.stack(self.figures).isfinite().all(1).tolist() if self.figures else []
        weights = torch.cat([weight.flatten() for weight in self.learner.state_dict().values()])
        if not all(finite) or not weights.isfinite().all():
            update = self.update if all(finite) else update + finite.index(False) + 1
            raise UserError(f"NaN or infinity at update {update}; the last good checkpoint is kept")
        self.clock.enter("")

    def progress(self) -> Json:
        seconds = round(self.clock.total, 2)
        return {"update": self.update, "env_steps": self.steps, "seconds": seconds}

    def log_line(self) -> Json:
        self.pause()
        means = torch.stack(self.figures).mean(0).tolist()
        self.figures = []
        line: Json = dict(zip(self.figure_names, means, strict=True))
        rewarded = line.pop("rewarded")
        line["reward_error"] = line["reward_error"] / rewarded if rewarded else None
        replay = self.replays[0]
        line["search_depth"] = replay.depth[: replay.size].mean().item()
        line["largest_value"] = (replay.value.abs().max() / self.model.unit).item()
        line["rewards_in_replay"] = int(replay.reward.count_nonzero())
        line["games"] = len(self.scores)
        line["score"] = statistics.fmean(self.scores[-20:]) if self.scores else None
        return self.progress() | line | self.sources.figures()

    def evaluate(self, session: Session) -> None:
        self.pause()
        signals = session.deadline.signals
        with contextlib.suppress(KeyboardInterrupt):  # after a signal, it is done on resuming
            scores = scoring.score_so_far(self.cfg, self.speed, self.model, signals)
            session.log(self.progress() | scores)
            self.evaluated = self.update

    # Saving.

    def state_dict(self) -> Json:
        self.pause()
        state = {
            "update": self.update,
            "env_steps": self.steps,
            "evaluated": self.evaluated,
            "seconds": self.clock.seconds,
            "figures": self.figures,
            "actions": self.model.actions,
            "learner": self.learner.state_dict(),
            "acting": self.acting.weights,
            "target": self.target.weights,
            "next_target": self.next_target,
            "optimisers": [optimiser.state_dict()["state"] for optimiser in self.optimisers],
            "swept": [replay.swept for replay in self.reanalysed],
            "sources": self.sources.state_dict(),
        }
        if not self.cfg.offline:
            # Atari's frames are not saved: playing the same actions again brings them back.
            names = ["action", "acted_policy", "priority", *Plan._fields]
            if self.cfg.env:  # another environment may not be deterministic
                names += *dataset.ARRAYS, "allowed"
            state["replay"] = {name: getattr(self.replay, name) for name in names}
            state["detours"] = self.detours.action, self.detours.steps_left
            state["checksum"] = self.games.checksum
            state["scores"] = self.scores
        return state

    def load_state_dict(self, state: Json) -> None:
        if not self.cfg.offline:
            self.play_again(state)
            if self.cfg.detours:
                self.detours.action.copy_(state["detours"][0])
                self.detours.steps_left.copy_(state["detours"][1])
        self.update = state["update"]
        self.evaluated = state["evaluated"]
        self.clock.seconds = state["seconds"]
        self.figures = [row.to(self.cfg.device) for row in state["figures"]]
        self.learner.load_state_dict(state["learner"])
        self.acting.load(state["acting"])
        self.target.load(state["target"])
        self.next_target = state["next_target"]
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
        self.sources.load_state_dict(state["sources"])
        for replay, swept in zip(self.reanalysed, state["swept"], strict=True):
            replay.swept = swept

    def play_again(self, state: Json) -> None:
        """Bring the games and the replay to where they were. An emulator cannot be saved."""
        cfg = self.cfg
        saved = state["replay"]
        actions = saved["action"][: state["env_steps"]].view(-1, cfg.envs)
        stretches = actions.split(1 if cfg.env else 1 + 1000 // cfg.envs)
        for stretch in terminal.bar(stretches, f"replaying the games {terminal.TIME_LEFT}"):
            now = slice(self.steps, self.steps + cfg.envs)
            if cfg.env and not self.replay.frame[now].cpu().equal(saved["frame"][now]):
                break  # it has gone another way, where the stored actions may not be allowed
            # Play first and store afterwards, or torch's idle threads spin on the emulator's cores.
            steps = [self.games.step(action) for action in stretch]
            for action, step in zip(stretch, steps, strict=True):
                self.store(action, step)
        self.steps = state["env_steps"]
        self.replay.admit(slice(0, self.steps))
        for name, array in saved.items():
            getattr(self.replay, name).copy_(array)

        if self.games.checksum == state["checksum"]:
            return
        if not cfg.env:
            raise ValueError("its actions no longer give the same frames; has ale-py changed?")
        terminal.warn(f"{cfg.env} is not deterministic: all steps are kept, and episodes are cut")
        self.games.close()
        self.games = gyms.start(cfg, range(cfg.envs), cfg.max_frames, "game", self.steps)
        self.scores = state["scores"]
        now = slice(self.steps, self.steps + cfg.envs)
        self.replay.frame[now] = self.games.first_frame
        self.replay.allowed[now] = self.games.first_allowed
        self.replay.elapsed[now] = 0

    def close(self) -> None:
        if not self.cfg.offline:
            self.games.close()


def make_optimisers(cfg: Config, speed: Speed, learner: Learner) -> list[optim.Optimizer]:
    """The agent's optimiser and, if there is a decoder, that one's."""
    fast: Json = {"fused": speed.fused, "foreach": False}
    weights = learner.agent_parameters()
    agent: optim.Optimizer
    if cfg.optimiser == "sgd":
        agent = optim.SGD(weights, momentum=0.9, weight_decay=cfg.weight_decay, **fast)
    else:
        agent = optim.AdamW(
            weights, weight_decay=cfg.weight_decay, capturable=speed.captured, **fast
        )
    if learner.decoder is None:
        return [agent]
    weights = list(learner.decoder.parameters())
    return [agent, optim.Adam(weights, lr=0.002, capturable=speed.captured, **fast)]


def train(cfg: Config, *, typed: Names = ()) -> Json | None:
    """Start or continue `cfg`'s run. Gives its result, or None if it stops at its time limit.

    A run keeps the values that its preset had when it began, except for settings that are `typed`.
    """
    cfg = stages.resolve(cfg)
    if cfg.xtra and not cfg.pretrained:
        return train_in_stages(cfg)

    session = Session(cfg, typed)
    cfg = session.cfg
    folder = session.folder
    result = session.finished()
    if result:
        return result

    with session.opened() as checkpoint, contextlib.closing(Trainer(cfg, session.speed)) as trainer:
        trainer.check_planners()
        if checkpoint:
            with files.reading(folder.checkpoint_file):
                trainer.load_state_dict(checkpoint)
        else:
            trainer.inherit()
            session.begin(trainer.state_dict())
        with session.training(trainer.update):
            xtra.label(cfg, session.speed, session.deadline)  # XTRA
            trainer.run(session)
        if session.stopped_early(trainer.update, trainer.clock):
            return None
        played = scoring.final_scores(cfg, session.speed, trainer.model)
        return session.finish(trainer.progress(), played)


def train_in_stages(cfg: Config) -> Json | None:
    """XTRA from nothing. Each stage is an ordinary run or dataset, and is reused once finished."""
    plan = stages.plan(cfg)
    title = f"Preset {cfg.preset}: {cfg.method} on {cfg.game}, in these stages:"
    terminal.say(title, *(stage.describe() for stage in plan))
    deadline = terminal.Deadline(cfg.time_limit)
    left = cfg.time_limit
    for stage in stages.in_turn(plan[:-1]):
        with contextlib.suppress(files.Busy):  # another command is working on it
            if stage.collect_from:
                stage.collect(left)
            else:
                train(stage.cfg.replace(time_limit=left))
        if cfg.time_limit:
            left = deadline.left()
            if left <= 0:
                terminal.say("Stopped at the time limit. The same command carries on from there.")
                return None
    return train(plan[-1].cfg.replace(time_limit=left))


def main(argv: list[str] | None = None) -> None:
    sizes = "--steps, --window-steps or --frame-size (the replay), --batch-size or --sweep-batch"
    with terminal.plain_errors(sizes):
        cfg, typed = flags.read_command(argv)
        machine.tune_process()
        train(cfg, typed=typed)


if __name__ == "__main__":
    main()
