"""One command's work on a run: its lock, log and signals, and what it prints."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from tcsr_lib.config import Config, Names, UserError
from tcsr_lib.envs import observations
from tcsr_lib.run import scoring, stages
from tcsr_lib.run.clock import Clock
from tcsr_lib.store import compare
from tcsr_lib.store.run_folder import Json, RunFolder
from tcsr_lib.system import files, machine, terminal
from tcsr_lib.system.speed import Speed


class Session:
    def __init__(self, asked: Config, typed: Names) -> None:
        self.folder = RunFolder.of(asked)
        self.speed = Speed.choose(asked)
        if asked.experiment:  # fix the folder, whose name came from the settings
            asked = asked.replace(out=str(self.folder.path))
        self.asked = asked
        self.cfg = self.folder.as_begun(asked, typed)
        self.folder.check_matches(self.cfg)
        self.board: Any = None  # TensorBoard's writer
        self.saturated = False

    def finished(self) -> Json:
        """The run's result, if it has one."""
        result = self.folder.result()
        if result and self.folder.is_edited(self.cfg):
            raise UserError(
                f"{self.folder.path} was finished before the code or the environment was edited:"
                " choose another --out or --experiment. eval.py and report.py still open it"
            )
        if result:
            score = terminal.figure(result["mean"])
            terminal.say(f"{self.folder.path} is already finished, with a score of {score}.")
        return result

    @contextlib.contextmanager
    def opened(self) -> Iterator[Json]:
        """Take the folder, and check the inputs. Gives the checkpoint, if the run has begun."""
        cfg = self.cfg
        if cfg.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UserError("--tensorboard needs the package: pip install tensorboard")
        with self.folder.lock():
            self.datasets = stages.check_inputs(cfg)
            checkpoint = self.folder.rewind()
            terminal.say(
                f"Preset {cfg.preset}: {cfg.method} on {cfg.game}, {cfg.size},"
                f" then {cfg.eval_episodes} games {terminal.cut_at(cfg.eval_max_frames)}."
            )
            if cfg.env:
                masks = ", with an action mask" if cfg.masked else ""
                terminal.say(f"An observation is read as {observations.describe(cfg)}{masks}.")
            if cfg.pretrained and not cfg.mix_sources:
                terminal.say(f"It fine-tunes {cfg.pretrained}, and mixes in no source game's data.")
            if checkpoint and self.folder.is_edited(cfg):
                terminal.warn("the code has changed since this run began. The run records both")
            changed = compare.differences(cfg, self.asked, compare.FIXED)
            if changed:
                terminal.say(f"The preset has changed. The run carries on as it began: {changed}.")
            old_card = cfg.device == "cuda" and not machine.has_fast_bf16(cuda=True)
            if old_card and cfg.encoder == "residual":
                terminal.warn("this GPU has no bf16, so a run may take all day. Try --preset quick")
            terminal.say(f"{'Resuming' if checkpoint else 'Writing to'} {self.folder.path}")
            yield checkpoint

    def begin(self, state: Json) -> None:
        """Make the folder of a new run."""
        about = {"hardware": machine.hardware(self.cfg.device)} | dataclasses.asdict(self.speed)
        self.folder.begin(self.cfg, self.datasets, about)
        self.folder.save(state)

    @contextlib.contextmanager
    def training(self, update: int) -> Iterator[None]:
        """Within this there is a progress bar, and a signal only makes the `deadline` pass."""
        self.folder.record_code(self.cfg)
        with contextlib.ExitStack() as stack:
            if self.cfg.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                # Its copy of the log begins afresh, so that it too forgets what `rewind` dropped.
                board = SummaryWriter(self.folder.path / "tensorboard", purge_step=0, flush_secs=10)
                self.board = stack.enter_context(board)
                for line in self.folder.lines():
                    self.mirror(line)
            self.deadline = terminal.Deadline(self.cfg.time_limit)
            stack.enter_context(self.deadline.deferring_signals())
            layout = "|{bar:8}| {n}/{total} updates {desc}"
            bar = terminal.bar(self.cfg.updates, layout, leave=True, initial=update)
            self.bar = stack.enter_context(bar)
            yield

    def log(self, line: Json) -> None:
        self.folder.log(line)
        self.mirror(line)

    def mirror(self, line: Json) -> None:
        for name, value in line.items():
            if self.board and value is not None and name != "update":
                self.board.add_scalar(name, value, line["update"])

    def show(self, line: Json, clock: Clock) -> None:
        """Put a line of the log beside the bar."""
        if line["largest_value"] > 0.9 * self.cfg.largest_value and not self.saturated:
            self.saturated = True
            most = f"{self.cfg.largest_value:.3g}, which is the most that --support holds"
            terminal.warn(f"values are nearing {most}. Larger ones are learned as that")
        left = tqdm.format_interval(clock.left(line["update"]))
        score = "-" if line["score"] is None else terminal.figure(line["score"])
        losses = [f"{name[5:]} {line[name]:.2f}" for name in line if name.startswith("loss_")]
        self.bar.desc = f"| {left} left | score {score} | {' '.join(losses)} | {clock.shares()}"

    def stopped_early(self, update: int, clock: Clock) -> bool:
        """Say how the training went. After a signal, end the command."""
        terminal.say(f"Trained for {clock.total / 60:.1f} minutes: {clock.shares()}.")
        signals = self.deadline.signals
        if update == self.cfg.updates and not signals:
            return False
        terminal.say(f"Saved at update {update:,}. The same command carries on from there.")
        if signals:
            raise SystemExit(128 + signals[0])
        return True

    def finish(self, progress: Json, played: scoring.Played) -> Json:
        cfg = self.cfg
        result = {
            "game": cfg.game,
            "method": cfg.method,
            "preset": cfg.preset,
            "seed": cfg.seed,
            "env_steps": progress["env_steps"],
            "updates": progress["update"],
            "max_frames": cfg.eval_max_frames,
            **scoring.summarise(played),
            "seconds": progress["seconds"],
        }
        if cfg.env:
            result |= {"env": cfg.env, "module": cfg.module}
        files.write_json(self.folder.result_file, result)
        scoring.show(played)
        return result
