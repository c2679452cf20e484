"""What random play scores under `small`'s evaluation: the same 32 games, and the same frame cap."""

import argparse
import statistics

import measure  # noqa: F401
import torch

import atari
import config
import terminal


def random_scores(cfg: config.Config) -> list[float]:
    seeds = [cfg.seed_for("evaluation game", i) for i in range(cfg.eval_episodes)]
    games, finished = atari.Games(cfg, seeds, cfg.eval_max_frames), dict[int, float]()
    torch.manual_seed(cfg.seed)
    while len(finished) < len(seeds):
        finished = games.step(torch.randint(len(games.ids), (len(seeds),))).scores | finished  # only first games count
    return list(finished.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="+", metavar="GAME")
    with terminal.plain_errors():
        for game in [*map(atari.find_game, parser.parse_args().games)]:
            scores = random_scores(config.preset("small", game=game))
            error = statistics.stdev(scores) / len(scores) ** 0.5
            print(f"{game}: mean {statistics.fmean(scores):.1f}, standard error {error:.1f}", flush=True)


if __name__ == "__main__":
    main()
