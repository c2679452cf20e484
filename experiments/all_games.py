"""The 26 games with `quick`, with and without --tcsr: run whatever results/atari100k lacks.

    python experiments/all_games.py [--seeds 0 1] [--games Pong Qbert] [--jobs 2]

Each run has one thread. A game's two arms are published together, so both are from one machine and
precision. Run it from the top of the checkout. Other flags go to train.py.
"""

import itertools

import checkout  # noqa: F401

import batch
from tcsr_lib.envs import atari, published
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import terminal

ARMS = {"tcsr": ["--tcsr"], "efficientzero": []}


def main() -> None:
    args, flags = batch.parser(__doc__, "atari100k", published.BENCHMARK, [0]).parse_known_args()
    with terminal.plain_errors():
        missing: dict[str, list[str]] = {}
        pairs: dict[str, dict[str, list[str]]] = {}
        for seed, game in itertools.product(args.seeds, map(atari.find_game, args.games)):
            common = ["--game", game, "--seed", str(seed), "--preset", args.preset, *flags]
            pair = {f"{game}-{arm}-{args.preset}-s{seed}": common + ARMS[arm] for arm in ARMS}
            if not all(RunFolder(args.results / name).result() for name in pair):
                missing |= pair
                pairs |= dict.fromkeys(pair, pair)

        finished = set()
        for name in batch.train_all(missing, args):
            finished.add(name)
            if finished.issuperset(pairs[name]):
                for arm in pairs[name]:
                    batch.publish(args.runs / arm, args.results)


if __name__ == "__main__":
    main()
