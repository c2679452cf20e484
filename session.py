"""A run from outside: its lock, log, checkpoints and signals, and what it prints. Nothing here is the method."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import zlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

import atari
import dataset
import files
import flags
import gyms
import stages
import terminal
import xtra
from config import FIXED, Config, Names, UserError, differences, flag, preset, why_idle
from planner import Plan, snapshot
from run_folder import RunFolder, load_run
from speed import Speed, default_device, hardware, has_fast_bf16
from tcsr import Model

if TYPE_CHECKING:
    from train import Trainer

# What a checkpoint keeps of the replay. The rest comes back by playing `action` through the emulator again.
SAVED = "action", "acted_policy", "priority", *Plan._fields
Result = dict[str, Any]  # as in result.json
Scorer = Callable[[Config, Speed, Model], tuple[Result, str]]
Chain = Collection[stages.Stage]
Stopped = Callable[[], bool]
SIZES = "--steps, --window-steps or --frame-size (the replay), --batch-size (an update) or --sweep-batch (a search)"


def read_command(argv: list[str] | None) -> tuple[Config, str, Names]:
    """What train.py's flags ask for, why it has that preset, and which were typed. Warns of surprises."""
    given = flags.parse(argv, "cuda" if torch.cuda.is_available() else "cpu")
    device = given.get("device") or default_device()
    name, why = flags.preset_for(given, device)
    game = atari.find_game(given["game"]) if "game" in given else ""
    cfg = preset(given.pop("preset", name), **given | {"game": game, "device": device})

    for name in given:
        if reason := why_idle(cfg, name):
            terminal.warn(f"{flag(name)} has no effect {reason}")
    usual = preset(cfg.preset)
    if cfg.steps != usual.steps and "updates" not in given and not cfg.offline:
        now, then = cfg.updates / cfg.steps, usual.updates / usual.steps
        remedy = f"add --updates {max(1, round(then * cfg.steps))} to keep them"
        terminal.warn(f"updates per step have changed from {then:.3g} to {now:.3g}: {remedy}")
    sticky = atari.STICKY_ID.search(" ".join([given.get("game", ""), *cfg.sources]))
    if sticky and "sticky_actions" not in given:
        terminal.warn(f"the sticky actions of {sticky[0]} are not applied: add --sticky-actions 0.25 for them")
    return cfg, why, tuple(given)


def run(asked: Config, why: str, typed: Names, make: type[Trainer], score: Scorer, among: Chain) -> Result | None:
    folder, speed = RunFolder.of(asked), Speed.choose(asked)
    asked = dataclasses.replace(asked, out=str(folder.path)) if asked.experiment else asked  # its name is now fixed
    folder.check_matches(cfg := folder.as_begun(asked, typed))
    if result := folder.result():
        terminal.say(f"{folder.path} is already finished, with a mean score of {result['mean']:.1f}.")
        return result

    with folder.lock():
        datasets, checkpoint = stages.check_inputs(cfg), folder.rewind()
        evaluation = f"{cfg.eval_episodes} games cut at {cfg.eval_max_frames:,} frames"
        terminal.say(f"Preset {cfg.preset}, {why}: {cfg.method} on {cfg.game}, {cfg.size}, then {evaluation}.")
        if changed := differences(cfg, asked, FIXED):
            terminal.say(f"The preset has changed, and the run carries on as it began: {changed}.")
        if cfg.device == "cuda" and cfg.encoder == "residual" and not has_fast_bf16(cuda=True):
            terminal.warn("this GPU has no bf16: a full run is projected at 8-10 hours on a T4. Try --preset small")
        terminal.say(f"{'Resuming' if checkpoint else 'Writing to'} {folder.path}")
        trainer = make(cfg, speed)
        if checkpoint:
            with files.reading(folder.checkpoint_file):
                trainer.restore(checkpoint)
        else:
            if cfg.start_from:
                start_from(trainer, cfg.start_from)
            folder.begin(cfg, datasets, {"hardware": hardware(cfg.device)} | dataclasses.asdict(speed))
            folder.save(state(trainer))
        if cfg.tensorboard:
            folder.open_board()

        with terminal.deferred_signals() as signals:
            stopped = terminal.stop_after(cfg.time_limit, signals)
            xtra.label(cfg, speed, stopped)
            loop(trainer, folder, signals, stopped, among)
        terminal.say(f"Trained for {trainer.clock.total / 60:.1f} minutes: {trainer.clock.shares()}.")
        if signals or trainer.update < cfg.updates:
            terminal.say(f"Saved at update {trainer.update:,}. The same command carries on from there.")
            if signals:
                raise SystemExit(128 + signals[0])
            return None

        scores, in_words = score(cfg, speed, trainer.model)
        result = {"game": cfg.game, "method": cfg.method, "preset": cfg.preset, "seed": cfg.seed}
        result |= {"env_steps": trainer.steps, "updates": trainer.update, "max_frames": cfg.eval_max_frames}
        result |= scores | {"seconds": round(trainer.clock.total, 2)} | ({"env": cfg.env} if cfg.env else {})
        files.write_json(folder.result_file, result)
    terminal.say(in_words)
    return result


def forecast(trainer: Trainer, folder: RunFolder, chain: Chain) -> str:
    """What XTRA's unfinished stages need, going by this one's pace, frames and files."""
    cfg, replay, left = trainer.cfg, trainer.replays[0], [stage for stage in chain if not stage.finished]
    seconds = trainer.clock.left(trainer.update, *(stage.work() for stage in left if stage.cfg.out != cfg.out))
    frames = replay.frame[: replay.size : replay.envs][:500].cpu().numpy()  # one game's, in order, as in a shard
    data = len(zlib.compress(frames.tobytes())) / len(frames) * cfg.dataset_steps
    saved, snapshot = folder.checkpoint_file.stat().st_size, sum(w.nbytes for w in trainer.model.parameters())
    size = sum(data if stage.collect_from else saved + snapshot * len(stage.cfg.snapshot_updates) for stage in left)
    return f"The stages left need about {size / 1e6:,.0f} MB of disk, and {seconds / 60:,.0f} minutes plus evaluations."


def loop(trainer: Trainer, folder: RunFolder, signals: list[int], stopped: Stopped, among: Chain = ()) -> None:
    cfg, clock = trainer.cfg, trainer.clock
    with terminal.bar(cfg.updates, "|{bar:8}| {n}/{total} {desc}", initial=trainer.update, desc="updates") as bar:
        while trainer.update < cfg.updates and not stopped():
            if cfg.eval_every and trainer.update >= trainer.evaluated + cfg.eval_every:
                with contextlib.suppress(KeyboardInterrupt):  # after a signal, it is done again on resuming
                    folder.log(evaluation_line(trainer, signals))
            elif trainer.advance():
                if trainer.update % cfg.log_every == 0 or trainer.update == cfg.updates:
                    line = log_line(trainer)
                    folder.log(line)
                    bar.desc = terminal.status(line, clock.left(trainer.update), clock.shares())
                    if among and 1 not in map(len, clock.paces.values()):  # a phase's first timing includes its start
                        bar.clear()
                        terminal.say(forecast(trainer, folder, among))
                        among = ()
                if trainer.update in cfg.snapshot_updates:
                    pause(trainer)
                    files.write_tensors(folder.snapshot_file(trainer.update), trainer.model.state_dict())
                if trainer.update % cfg.checkpoint_every == 0 and trainer.update < cfg.updates:
                    folder.save(state(trainer))
                bar.update()
    folder.save(state(trainer))


def pause(trainer: Trainer) -> None:
    """Before anything is written: refuse a NaN, and stop the clock."""
    check_finite(trainer)
    trainer.clock.enter("")


def check_finite(trainer: Trainer) -> None:
    """Stop at a NaN, naming its update. Reading the device is too slow to do this after each one."""
    finite = torch.stack(trainer.figures).isfinite().all(1).tolist() if trainer.figures else []
    weights = torch.cat([weight.flatten() for weight in trainer.learner.state_dict().values()])
    if not (all(finite) and weights.isfinite().all()):
        update = trainer.update if all(finite) else trainer.update - len(finite) + finite.index(False) + 1
        raise UserError(f"NaN or infinity at update {update}; the last good checkpoint is kept")


def log_line(trainer: Trainer) -> dict[str, Any]:
    pause(trainer)
    line: dict[str, Any] = dict(zip(trainer.figure_names, torch.stack(trainer.figures).mean(0).tolist(), strict=True))
    trainer.figures, rewarded, first = [], line.pop("rewarded"), trainer.replays[0]
    line["reward_error"] = line["reward_error"] / rewarded if rewarded else None
    line["search_depth"] = first.depth[: first.size].mean().item()
    line["rewards_in_replay"] = int(first.reward.count_nonzero())
    line |= {"games": len(trainer.scores), "score": statistics.fmean(trainer.scores[-20:]) if trainer.scores else None}
    return position(trainer) | line | trainer.sources.figures()


def evaluation_line(trainer: Trainer, signals: list[int]) -> dict[str, Any]:
    pause(trainer)
    cap = min(trainer.cfg.eval_max_frames, 12_000)
    played = trainer.evaluate(cap, signals)
    trainer.evaluated = trainer.update
    scores = {"eval_score" + f"_{game}" * (len(played) > 1): each.mean for game, each in played.items()}
    return position(trainer) | scores | {"eval_max_frames": cap}


def position(trainer: Trainer) -> dict[str, Any]:
    return {"update": trainer.update, "env_steps": trainer.steps, "seconds": round(trainer.clock.total, 2)}


def state(trainer: Trainer) -> dict[str, Any]:
    pause(trainer)
    state: dict[str, Any] = {"update": trainer.update, "env_steps": trainer.steps, "evaluated": trainer.evaluated}
    state |= {"swept": [replay.swept for replay in trainer.reanalysed], "sources": trainer.sources.state()}
    state |= {"learner": trainer.learner.state_dict(), "actions": trainer.model.actions}
    state |= {"acting": trainer.acting.weights, "target": trainer.target.weights, "next_target": trainer.next_target}
    state |= {"optimisers": [optimiser.state_dict()["state"] for optimiser in trainer.optimisers]}
    state |= {"figures": trainer.figures, "seconds": trainer.clock.seconds}
    if not trainer.cfg.offline:
        names = (*SAVED, *dataset.ARRAYS) if trainer.cfg.env else SAVED  # its steps may not come out the same again
        state["replay"] = {name: getattr(trainer.replay, name) for name in names}
        state |= {"checksum": trainer.games.checksum, "scores": trainer.scores}
    return state


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """Go back to a `state`. The emulator cannot be saved, so it plays the stored actions again."""
    cfg = trainer.cfg
    if not cfg.offline:
        actions = state["replay"]["action"][: state["env_steps"]].view(-1, cfg.envs)
        # Play a stretch, then store it: after each store, torch's idle threads spin on the emulator's cores.
        stretches = actions.split(1 + 1000 // cfg.envs)
        layout = "replaying the games |{bar:8}| {remaining} left"
        for stretch in terminal.bar(len(stretches), layout, iterable=stretches, leave=False):
            for action, step in [(action, trainer.games.step(action)) for action in stretch]:
                trainer.store(action, step)
        for name, array in state["replay"].items():
            getattr(trainer.replay, name).copy_(array)
        if trainer.games.checksum != state["checksum"]:
            if not cfg.env:
                raise ValueError("its actions no longer give the same frames; has ale-py's version changed?")
            terminal.warn(f"{cfg.env} is not deterministic: all steps are kept, and the episodes under way are cut")
            trainer.games = gyms.start(cfg, range(cfg.envs), cfg.max_frames, "game", trainer.steps)
            now, trainer.scores = slice(trainer.steps, trainer.steps + cfg.envs), state["scores"]
            trainer.replay.frame[now], trainer.replay.elapsed[now] = trainer.games.first_frame, 0
    trainer.sources.restore(state["sources"])
    for replay, swept in zip(trainer.reanalysed, state["swept"], strict=True):
        replay.swept = swept
    trainer.learner.load_state_dict(state["learner"])
    trainer.acting.load(state["acting"])
    trainer.target.load(state["target"])
    trainer.next_target = state["next_target"]
    for optimiser, saved in zip(trainer.optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})
    trainer.update, trainer.evaluated, trainer.clock.seconds = state["update"], state["evaluated"], state["seconds"]
    trainer.figures = [row.to(cfg.device) for row in state["figures"]]


def start_from(trainer: Trainer, path: str) -> None:
    cfg, learner, _ = load_run(path)
    if changed := differences(cfg, trainer.cfg, (*stages.NETWORK_SETTINGS, "features", "colours")):
        raise UserError(f"{path} does not fit this run: {changed}")
    if learner.model.actions != trainer.model.actions:
        raise UserError(f"{path} has {learner.model.actions} actions, and this run {trainer.model.actions}")
    xtra.load_student(dataclasses.replace(trainer.cfg, load="all"), trainer.learner, learner)
    trainer.next_target = snapshot(trainer.model)
    for planner in trainer.acting, trainer.target:
        planner.load(trainer.next_target)
