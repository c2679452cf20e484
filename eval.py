"""Play trained agents: for their scores beside the published ones, for pictures, or for a dataset."""

import dataclasses
import os
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import atari
import flags
import gyms
import terminal
from config import FIELDS, FIXED, Config, UserError, affecting, differences, flag
from planner import Plan, Planner, choose
from run_folder import export, load_run
from speed import Speed, default_device, tune_process
from tcsr import Model
from xtra import collect

PICTURES = "dream", "tree", "video"
OUTPUTS = *PICTURES, "collect", "export"


class Evaluation(NamedTuple):
    scores: list[float]  # one per game
    cut: list[bool]  # whether that game ran into the frame cap
    max_frames: int

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


def evaluate(cfg: Config, speed: Speed, model: Model | None, max_frames: int, stop: Sequence[int] = ()) -> Evaluation:
    """Play one whole game in each environment: with no model, at random. Anything in `stop` interrupts it."""
    n, planner = cfg.eval_episodes, Planner(cfg, speed, model, explore=False) if model else None
    size = n if speed.compiled or speed.captured else 1  # these need fixed shapes. Otherwise a game leaves as it ends
    groups = [range(first, first + size) for first in range(0, n, size)]
    playing = {group: gyms.start(cfg, group, max_frames, "evaluation game") for group in groups}
    frames = [torch.cat([games.first_frame for games in playing.values()]).to(cfg.device)] * cfg.stack
    legal, finished = playing[groups[0]].legal, dict[int, tuple[float, bool]]()
    policy = Plan.at_random(n, legal).policy.clone()  # of all n, so that no game's draws depend on another's end
    torch.manual_seed(cfg.seed_for("evaluation"))
    layout = "evaluating |{bar:8}| step {n} of at most {total}, {elapsed} | {desc}"
    with terminal.bar(len(range(0, max_frames, 1 if cfg.env else atari.FRAME_SKIP)), layout, leave=False) as bar:
        while rows := [env for group in playing for env in group]:
            if stop:
                raise KeyboardInterrupt
            if planner:
                policy[rows], value, _ = planner(torch.cat(frames, 1), legal, rows if len(rows) < n else None)
                if not value.isfinite().all():
                    raise UserError("the network gives NaN values, so it cannot be evaluated")
            frames, actions = [*frames[1:], frames[-1].clone()], choose(policy, planner.temperature if planner else 1)
            for (group, games), action in zip(playing.items(), actions[rows].split(size), strict=True):
                step = games.step(action)
                frames[-1][group.start : group.stop] = step.frame
                for i, score in step.scores.items():  # only its first counts: the first to end would be short ones
                    finished.setdefault(group[i], (score, bool(step.cut[i])))
            playing = {group: games for group, games in playing.items() if not finished.keys() >= set(group)}
            bar.set_description_str(f"{len(finished)} of {n} games over", refresh=False)
            bar.update()
    return Evaluation([finished[env][0] for env in range(n)], [finished[env][1] for env in range(n)], max_frames)


def evaluate_all(cfg: Config, speed: Speed, model: Model, cap: int, stop: Sequence[int] = ()) -> dict[str, Evaluation]:
    return {game: evaluate(dataclasses.replace(cfg, game=game), speed, model, cap, stop) for game in cfg.games}


def summarise(played: dict[str, Evaluation]) -> dict[str, Any]:
    """The scores as result.json has them. Those of a run with several games follow one another."""
    scores = [score for each in played.values() for score in each.scores]
    cut = [cut for each in played.values() for cut in each.cut]
    several = {"means": {game: each.mean for game, each in played.items()}} if len(played) > 1 else {}
    return {"scores": scores, "cut": cut, "mean": statistics.fmean(scores)} | several


def describe(game: str, played: Evaluation) -> str:
    rows: dict[str, float | None] = {"this agent": played.mean}
    if reference := atari.REFERENCES.get(game):
        names = "random play", "human", "EfficientZero, published", "TCSR, published"
        rows |= zip(names, reference, strict=True)
    rows["XTRA, published"] = atari.XTRA_SCORES.get(game)
    cap = f"at {played.max_frames:,} frames" + " or by the environment" * (game not in atari.ROMS)
    lines = [
        f"{game}: {len(played.scores)} games, {sum(played.cut)} of them cut (*) {cap}",
        "scores: " + " ".join(f"{s:.0f}" + "*" * cut for s, cut in zip(played.scores, played.cut, strict=True)),
        f"median: {statistics.median(played.scores):.1f}",
        f"{'':<26}{'mean':>9}  human-normalised",
    ]
    for name, score in rows.items():
        if score is not None:
            normalised = f"{reference.normalise(score):.3f}" if reference else "no reference"
            lines.append(f"{name:<26}{score:>9.1f}{normalised:>18}")
    return "\n".join(lines)


def score(cfg: Config, speed: Speed, model: Model) -> tuple[dict[str, Any], str]:
    played = evaluate_all(cfg, speed, model, cfg.eval_max_frames)
    for game, each in played.items() if cfg.as_source or cfg.offline else []:  # XTRA's next stage will build on it
        if each.mean <= (chance := evaluate(dataclasses.replace(cfg, game=game), speed, None, each.max_frames).mean):
            terminal.warn(f"this {cfg.method} run is no better than random at {game}: {each.mean:.1f} to {chance:.1f}")
    return summarise(played), "\n".join(describe(game, each) for game, each in played.items())


def parse(argv: list[str] | None) -> dict[str, Any]:
    parser = flags.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a folder made by train.py")
    parser.add_argument("--dream", metavar="FILE", help="draw real frames above those that each run imagines")
    parser.add_argument("--tree", metavar="FILE", help="draw one search of the first run")
    parser.add_argument("--video", metavar="FILE", help="write one game of the first run as a GIF")
    parser.add_argument("--collect", metavar="DATA", help="make a dataset with the run's snapshots")
    parser.add_argument("--export", metavar="FOLDER", help="keep what the run needs to play, in a small folder")
    parser.add_argument("--env", metavar="MODULE:ID", help="where the run's environment is, if it is your own")
    parser.add_argument("--at", metavar="STEP", type=int, help="where in the game --dream and --tree look [100]")
    parser.add_setting(FIELDS["game"], default="for a run with several: all, or in a picture the first")
    parser.add_setting(FIELDS["eval_episodes"], "--episodes", "the run's")
    parser.add_setting(FIELDS["eval_max_frames"], "--max-frames", "the run's")
    parser.add_setting(FIELDS["device"], default="cuda if there is one")
    parser.add_setting(FIELDS["search"], default="auto")
    for name in "seed", "sticky_actions", "precision", "compile", "dataset_steps", "dataset_games":
        parser.add_setting(FIELDS[name], default="the run's")
    given = {"search": "auto"} | parser.given(argv)
    for name, needed in ("at", ("dream", "tree")), *((name, ("collect",)) for name in affecting("dataset")):
        if name in given and given.keys().isdisjoint(needed):
            terminal.warn(f"{flag(name)} has no effect without {' or '.join(map(flag, needed))}")
    outputs = [os.path.realpath(os.path.expanduser(given[kind])) for kind in OUTPUTS if kind in given]
    if repeated := [path for path in outputs if outputs.count(path) > 1]:
        raise UserError(f"two things would be written to {repeated[0]}: give each a name of its own")
    return given | {"device": given.get("device") or default_device()}


def main(argv: list[str] | None = None) -> None:
    with terminal.plain_errors("--episodes, or for --collect --dataset-steps or --dataset-games"):
        given = parse(argv)
        paths, data, at, game = given.pop("runs"), given.pop("collect", ""), given.pop("at", 100), given.pop("game", "")
        wanted: dict[str, str] = {kind: given.pop(kind) for kind in PICTURES if kind in given}
        exported, env = given.pop("export", ""), given.pop("env", "")
        if (data or exported) and len(paths) > 1:
            raise UserError(f"{'--collect' if data else '--export'} takes one run")
        runs = []
        for path in paths:  # all are checked before any is played
            cfg, learner, updates = load_run(path, **given)
            if env and (changed := differences(cfg, gyms.fit(dataclasses.replace(cfg, env=env)), FIXED)):
                raise UserError(f"{path} did not learn {env}: {changed}")
            if game and atari.find_game(game) not in cfg.games:
                raise UserError(f"{path} did not learn {atari.find_game(game)}")
            runs.append((dataclasses.replace(cfg, game=atari.find_game(game)) if game else cfg, learner, updates))
        tune_process()

        if wanted:
            import pictures

            agents = [pictures.Agent(path, cfg, learner) for path, (cfg, learner, _) in zip(paths, runs, strict=True)]
            pictures.draw(wanted, agents, at)
        if data:
            collect(paths[0], data, **given)
        if exported:
            export(paths[0], exported)
        if "eval_episodes" in given or not (wanted or data or exported):
            for path, (cfg, learner, updates) in zip(paths, runs, strict=True):
                speed = Speed.choose(cfg)
                terminal.say(f"{path}: {cfg.method}, preset {cfg.preset}, after {updates:,} of {cfg.updates:,} updates")
                terminal.say(score(cfg, speed, speed.place(learner.model, cfg.device))[1])


if __name__ == "__main__":
    main()
