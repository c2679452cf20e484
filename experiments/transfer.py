"""Does XTRA help? Three games that its student has never seen, against runs from scratch.

    python experiments/transfer.py [--games Assault] [--seeds 0] [--arms scratch xtra] [--jobs 2]

The arm `pretrained` fine-tunes agents/Shooters. The arm `xtra` makes such a student first, and
mixes in its data. Its two ablations are run on the first game.

It runs whatever results/transfer lacks, a thread to each run, and prints the table of all that is
there. Run it from the top of the checkout. Other flags go to train.py.
"""

import itertools
from collections import defaultdict
from pathlib import Path

import checkout  # noqa: F401
import numpy as np

import batch
from tcsr_lib.config import preset
from tcsr_lib.envs import atari
from tcsr_lib.show import stats, tables
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import terminal

TARGETS = ["Assault", "DemonAttack", "Seaquest"]
SOURCES = ["Carnival", "Centipede", "Phoenix", "Pooyan"]
ABLATIONS = {
    "no-mix-sources": ["--xtra", "--no-mix-sources"],
    "no-task-weights": ["--xtra", "--mix-sources", "--no-task-weights"],
}
ARMS = {
    "scratch": ["--all-actions"],
    "pretrained": ["--xtra", "--pretrained", "agents/Shooters"],
    "xtra": ["--xtra", "--mix-sources"],
    **ABLATIONS,
}
Scores = dict[tuple[str, str], dict[int, dict[int, float]]]  # by game and arm, seed, then steps


def quarter_way(name: str) -> int:
    """The update by which a preset has taken a quarter of its steps."""
    cfg = preset(name)
    return next(u + 1 for u in range(cfg.updates) if cfg.steps_due(u) >= cfg.steps / 4)


def read(results: Path, name: str) -> Scores:
    scores: Scores = defaultdict(dict)
    for arm in ARMS:
        for run in map(RunFolder, sorted(results.glob(f"*-{arm}-{name}-s*"))):
            result = run.result()
            if result:
                early = {x["env_steps"]: x["eval_score"] for x in run.lines() if "eval_score" in x}
                final = {result["env_steps"]: result["mean"]}
                scores[result["game"], arm][result["seed"]] = early | final
    return scores


def ratio(scores: stats.Scores) -> np.ndarray:
    """The mean over games of one arm's mean score over another's."""
    means = stats.game_means(scores)
    games = len(scores) // 2
    return (means[..., :games] / means[..., games:]).mean(-1)


def table(scores: Scores) -> str:
    """Every seed at every evaluation, and each arm over the runs from scratch."""
    points = sorted({steps for seeds in scores.values() for run in seeds.values() for steps in run})

    def at(steps: int, game: str, arm: str) -> np.ndarray:
        return np.array([run[steps] for run in scores[game, arm].values()])

    rows = [["steps", *(f"{steps:,}" for steps in points)]]
    for game, arm in sorted(scores, key=lambda key: key[0]):
        for seed, run in sorted(scores[game, arm].items()):
            rows.append([f"{game} {arm}, seed {seed}", *(f"{run[x]:.1f}" for x in points)])
        rows.append(["  mean", *(f"{at(x, game, arm).mean():.1f}" for x in points)])

    for arm in list(ARMS)[1:]:
        games = [game for game, its in scores if its == arm and (game, "scratch") in scores]
        groups = [[game] for game in games]
        if len(games) > 1:
            groups.append(games)
        for group in groups:
            row = [f"{arm} over scratch, {' and '.join(group)}"]
            for steps in points:
                sides = [at(steps, game, side) for side in (arm, "scratch") for game in group]
                row.append(tables.with_interval(stats.estimate(ratio, sides)))
            rows.append(row)
    return tables.in_columns(rows)


def main() -> None:
    parser = batch.parser(__doc__, "transfer", TARGETS, [0, 1, 2])
    parser.add_argument("--arms", nargs="+", default=["scratch", "pretrained"], choices=ARMS)
    parser.add_argument("--sources", nargs="+", default=SOURCES, metavar="GAME")
    args, flags = parser.parse_known_args()
    flags += ["--preset", args.preset, "--eval-every", str(quarter_way(args.preset))]
    with terminal.plain_errors():
        games = [atari.find_game(game) for game in args.games]
        missing = {}
        for arm, game, seed in itertools.product(args.arms, games, args.seeds):
            name = f"{game}-{arm}-{args.preset}-s{seed}"
            wanted = arm not in ABLATIONS or game == games[0]
            if wanted and not RunFolder(args.results / name).result():
                missing[name] = ["--game", game, "--seed", str(seed), *ARMS[arm], *flags]
                if arm != "scratch":
                    missing[name] += "--sources", *args.sources
        for _ in batch.train_all(missing, args):
            for file in args.runs.glob("*/result.json"):  # XTRA's earlier stages too
                if not RunFolder(args.results / file.parent.name).result():
                    batch.publish(file.parent, args.results)
        terminal.say(table(read(args.results, args.preset)))


if __name__ == "__main__":
    main()
