"""Play trained agents: for scores beside the published ones, for pictures, or for a dataset."""

import os
from typing import Any

from tcsr_lib import xtra
from tcsr_lib.config import UserError, flag
from tcsr_lib.envs import atari, gyms
from tcsr_lib.run import flags, scoring, stages
from tcsr_lib.store import compare, legacy
from tcsr_lib.store.run_folder import RunFolder, Trained, export, load_run
from tcsr_lib.system import machine, terminal
from tcsr_lib.system.speed import Speed

PICTURES = {
    "dream": "draw real frames above those that each run imagines",
    "tree": "draw one search of the first run",
    "video": "write one game of the first run as a GIF",
}
FOLDERS = {
    "collect": "make a dataset with the run's snapshots",
    "export": "keep what the run needs to play, in a small folder",
}


def parse(argv: list[str] | None) -> dict[str, Any]:
    parser = flags.Parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a folder made by train.py")
    for name, help in (PICTURES | FOLDERS).items():
        parser.add_argument(flag(name), metavar="PATH", help=help)
    parser.add_argument("--env", metavar="MODULE:ID", help="where your own environment is")
    parser.add_argument("--at", metavar="STEP", type=int, help="for --dream and --tree [100]")
    parser.add_setting("game", "for a run with several: all, or in a picture the first")
    parser.add_setting("device", "cuda if there is one")
    parser.add_setting("search", "auto")
    parser.add_setting("eval_episodes", "the run's", called="--episodes")
    parser.add_setting("eval_max_frames", "the run's", called="--max-frames")
    for name in "seed", "sticky_actions", "precision", "compile", *stages.DATASET:
        parser.add_setting(name, "the run's")
    given = parser.given(argv)

    if "at" in given and "dream" not in given and "tree" not in given:
        terminal.warn("--at has no effect without --dream or --tree")
    for name in stages.DATASET:
        if name in given and "collect" not in given:
            terminal.warn(f"{flag(name)} has no effect without --collect")
    for name in FOLDERS:
        if name in given and len(given["runs"]) > 1:
            raise UserError(f"{flag(name)} takes one run")
    outputs = [given[name] for name in PICTURES | FOLDERS if name in given]
    outputs = [os.path.realpath(os.path.expanduser(path)) for path in outputs]
    for path in outputs:
        if outputs.count(path) > 1:
            raise UserError(f"two things would be written to {path}: give each a name of its own")
    return {"search": "auto", "device": given.get("device") or machine.default_device()} | given


def load(path: str, game: str, env: str, changes: dict[str, Any]) -> Trained:
    """A run, which must have learned the `game` or `env` if one is named."""
    run = load_run(path, **changes)
    if env:
        named = gyms.fit(run.cfg.replace(env=env))
        named = named.replace(**legacy.reading(RunFolder(path).description(), run.cfg))
        named = named.replace(module=run.cfg.module and named.module)  # it may have named none
        changed = compare.differences(run.cfg, named, compare.FIXED)
        if changed:
            raise UserError(f"{path} did not learn {env}: {changed}")
    if game:
        game = atari.find_game(game)
        if game not in run.cfg.games:
            raise UserError(f"{path} did not learn {game}")
        run = run._replace(cfg=run.cfg.replace(game=game))
    return run


def main(argv: list[str] | None = None) -> None:
    with terminal.plain_errors("--episodes, or for --collect --dataset-steps or --dataset-games"):
        given = parse(argv)
        paths = given.pop("runs")
        game = given.pop("game", "")
        env = given.pop("env", "")
        at = given.pop("at", 100)
        wanted = {name: given.pop(name) for name in PICTURES | FOLDERS if name in given}
        runs = {path: load(path, game, env, given) for path in paths}  # check all before playing
        machine.tune_process()

        if wanted.keys() & PICTURES:
            from tcsr_lib.show import pictures

            pictures.draw({name: wanted[name] for name in wanted.keys() & PICTURES}, runs, at)
        if "collect" in wanted:
            xtra.collect(paths[0], wanted["collect"], **given)
        if "export" in wanted:
            export(paths[0], wanted["export"])
        if "eval_episodes" in given or not wanted:
            for path, (cfg, learner, updates) in runs.items():
                progress = f"after {updates:,} of {cfg.updates:,} updates"
                terminal.say(f"{path}: {cfg.method}, preset {cfg.preset}, {progress}")
                speed = Speed.choose(cfg)
                model = speed.place(learner.model, cfg.device)
                scoring.show(scoring.final_scores(cfg, speed, model))


if __name__ == "__main__":
    main()
