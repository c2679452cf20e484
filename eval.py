"""Play trained agents, and print their scores beside the published ones."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

import atari
import config
import terminal
from config import Config, UserError
from planner import Planner
from run_folder import RunFolder, reading
from speed import Speed, tune_process
from tcsr import Model


class Evaluation(NamedTuple):
    scores: list[float]  # one per game
    cut: list[bool]  # whether that game ran into the frame cap
    max_frames: int

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


def evaluate(cfg: Config, speed: Speed, model: Model, max_frames: int, stop: Sequence[int] = ()) -> Evaluation:
    """Play one whole game in each environment, always taking the most visited action.

    Only an environment's first game counts: taking the first games to end would favour short ones.
    Anything that appears in `stop` interrupts it.
    """
    n = cfg.eval_episodes
    games = atari.Games(cfg, [cfg.seed_for("evaluation game", i) for i in range(n)], max_frames)
    planner = Planner(cfg, speed, model, explore=False)
    torch.manual_seed(cfg.seed_for("evaluation"))
    frames = [games.first_frame.to(cfg.device)] * cfg.stack
    finished: dict[int, tuple[float, bool]] = {}
    layout = "evaluating |{bar:8}| step {n} of at most {total}, {elapsed} | {desc}"
    with terminal.bar(math.ceil(max_frames / atari.FRAME_SKIP), layout, leave=False) as bar:
        while len(finished) < n:
            if stop:
                raise KeyboardInterrupt
            plan = planner(torch.cat(frames, 1))
            if not plan.value.isfinite().all():
                raise UserError("the network gives NaN values, so it cannot be evaluated")
            step = games.step(plan.policy.argmax(1))
            frames = [*frames[1:], step.frame.to(cfg.device)]
            for env, score in step.scores.items():
                finished.setdefault(env, (score, bool(step.cut[env])))
            bar.set_description_str(f"{len(finished)} of {n} games over", refresh=False)
            bar.update()
    return Evaluation([finished[env][0] for env in range(n)], [finished[env][1] for env in range(n)], max_frames)


def describe(game: str, played: Evaluation) -> str:
    """The scores, and a table of their mean beside the published ones."""
    rows = {"this agent": played.mean}
    reference = atari.REFERENCES.get(game)
    if reference:
        names = "random play", "human", "EfficientZero, published", "TCSR, published"
        rows |= {name: score for name, score in zip(names, reference, strict=True) if score is not None}
    lines = [
        f"{game}: {len(played.scores)} games, {sum(played.cut)} of them cut (*) at {played.max_frames:,} frames",
        "scores: " + " ".join(f"{s:.0f}" + "*" * cut for s, cut in zip(played.scores, played.cut, strict=True)),
        f"median: {statistics.median(played.scores):.1f}",
        f"{'':<26}{'mean':>9}  human-normalised",
    ]
    for name, score in rows.items():
        normalised = f"{reference.normalise(score):.3f}" if reference else "no reference"
        lines.append(f"{name:<26}{score:>9.1f}{normalised:>18}")
    return "\n".join(lines)


def load_run(path: str, **changes: object) -> tuple[Config, Model, int]:
    """A run's settings with `changes`, its latest model, and the number of updates that model has had."""
    folder = RunFolder(path)
    cfg = dataclasses.replace(folder.config(), **changes)  # type: ignore[arg-type]
    checkpoint = folder.checkpoint()
    with reading(folder.config_file):
        cfg = dataclasses.replace(cfg, game=atari.find_game(cfg.game))
    with reading(folder.checkpoint_file):
        model = Model(cfg, checkpoint["actions"])
        weights = checkpoint["learner"].items()
        model.load_state_dict({name.removeprefix("model."): w for name, w in weights if name.startswith("model.")})
        return cfg, model, checkpoint["update"]


def main(argv: list[str] | None = None) -> None:
    parser = config.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a folder made by train.py")
    parser.add_setting(config.FIELDS["eval_episodes"], "--episodes", "the run's")
    parser.add_setting(config.FIELDS["eval_max_frames"], "--max-frames", "the run's")
    parser.add_setting(config.FIELDS["device"], default="cuda if there is one")
    parser.add_setting(config.FIELDS["search"], default="auto")
    parser.add_setting(config.FIELDS["precision"], default="the run's")
    parser.add_setting(config.FIELDS["compile"], default="the run's")
    with terminal.plain_errors():
        given = {"device": "cuda" if torch.cuda.is_available() else "cpu", "search": "auto"}
        given |= vars(parser.parse_args(argv))
        paths = given.pop("runs")
        runs = [load_run(path, **given) for path in paths]  # all are checked before any is played
        tune_process()
        for path, (cfg, model, updates) in zip(paths, runs, strict=True):
            speed = Speed.choose(cfg)
            progress = f"{updates:,} of {cfg.updates:,} updates"
            print(f"{path}: {cfg.method}, preset {cfg.preset}, after {progress}", flush=True)
            print(describe(cfg.game, evaluate(cfg, speed, speed.place(model, cfg.device), cfg.eval_max_frames)))


if __name__ == "__main__":
    main()
