"""What random play scores under the standard evaluation: the same 32 games, and the same frame cap."""

import argparse
import statistics

import measure  # noqa: F401

import atari
import config
import terminal
from eval import evaluate
from speed import Speed


def random_scores(cfg: config.Config) -> list[float]:
    return evaluate(cfg, Speed(), None, cfg.eval_max_frames).scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="+", metavar="GAME")
    with terminal.plain_errors():
        for game in [*map(atari.find_game, parser.parse_args().games)]:
            scores = random_scores(config.preset("quick", game=game))
            error = statistics.stdev(scores) / len(scores) ** 0.5
            print(f"{game}: mean {statistics.fmean(scores):.1f}, standard error {error:.1f}", flush=True)


if __name__ == "__main__":
    main()
