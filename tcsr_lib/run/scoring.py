"""A model's scores on each of its run's games, beside the published ones."""

import statistics
from typing import Any

from tcsr import Model
from tcsr_lib.agent import Evaluation, evaluate
from tcsr_lib.config import Config
from tcsr_lib.envs import atari, published
from tcsr_lib.system import terminal
from tcsr_lib.system.speed import Speed

Played = dict[str, Evaluation]  # by game

# Which published scores are shown, and under what name.
SHOWN = {
    "random": "random play",
    "human": "human",
    "EfficientZero, rerun": "EfficientZero, published",
    "TCSR": "TCSR, published",
    "XTRA": "XTRA, published",
}


def score_so_far(cfg: Config, speed: Speed, model: Model, signals: list[int]) -> dict[str, Any]:
    """An evaluation during training, for the log. Its games are cut sooner than the final ones."""
    cap = min(cfg.eval_max_frames, 12_000)
    line: dict[str, Any] = {}
    for game in cfg.games:
        key = "eval_score" if game == cfg.game else f"eval_score_{game}"
        line[key] = evaluate(cfg.replace(game=game), speed, model, cap, signals).mean
    return line | {"eval_max_frames": cap}


def final_scores(cfg: Config, speed: Speed, model: Model) -> Played:
    played = {}
    for game in cfg.games:
        one = cfg.replace(game=game)
        played[game] = evaluate(one, speed, model, cfg.eval_max_frames)
        if cfg.as_source or cfg.offline:  # XTRA's next stage will build on it
            chance = evaluate(one, speed, None, cfg.eval_max_frames).mean
            if played[game].mean <= chance:
                scores = f"{played[game].mean:.1f} to {chance:.1f}"
                terminal.warn(f"this {cfg.method} run is no better than random at {game}: {scores}")
    return played


def summarise(played: Played) -> dict[str, Any]:
    """The scores as result.json has them. Those of several games follow one another."""
    scores = [score for each in played.values() for score in each.scores]
    cut = [cut for each in played.values() for cut in each.cut]
    summary: dict[str, Any] = {"scores": scores, "cut": cut, "mean": statistics.fmean(scores)}
    if len(played) > 1:
        summary["means"] = {game: each.mean for game, each in played.items()}
    return summary


def describe(game: str, played: Evaluation) -> str:
    cap = terminal.cut_at(played.max_frames).replace("cut", "cut (*)")
    if played.max_frames and game not in atari.ROMS:
        cap += " or by the environment"
    marked = zip(played.scores, played.cut, strict=True)
    lines = [
        f"{game}: {len(played.scores)} games, {sum(played.cut)} of them {cap}",
        "scores: " + " ".join(terminal.figure(score, 0) + "*" * cut for score, cut in marked),
        f"median: {terminal.figure(statistics.median(played.scores))}",
        f"{'':<26}{'mean':>9}  human-normalised",
    ]
    known = published.SCORES.get(game, {})
    rows = {"this agent": played.mean} | {SHOWN[who]: known[who] for who in SHOWN if who in known}
    for name, score in rows.items():
        normalised = "no reference"
        if game in published.HAS_HUMAN_SCORE:
            normalised = f"{published.normalise(game, score):.3f}"
        lines.append(f"{name:<26}{terminal.figure(score):>9}{normalised:>18}")
    return "\n".join(lines)


def show(played: Played) -> None:
    terminal.say(*(describe(game, each) for game, each in played.items()))
