"""What a checkout offers to other programs, as plain data.

tests/data/interface-5b3eb3f.json is this file's output for that release, and is never made again:

    PYTHONPATH=RELEASE python tests/interface.py
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import symtable
from pathlib import Path
from unittest import mock

import torch

import config
import eval as evaluation
import stages
import train
from speed import Speed

ROOT, FIXTURES = Path(config.__file__).parent, Path(__file__).parent / "data/format-1"
STAGED = [
    {},
    dict(seed=3, tcsr=True, tcsr_weight=1.0, load="dynamics", decoder=True, eval_every=7, time_limit=5),
    dict(updates=500, learning_rate=1),
    dict(dataset_steps=30_000),
    dict(window_steps=9000, planes=16, target_lag=False, value_target="search"),
]


def arguments(thing):
    def default(value):
        return None if value is inspect.Parameter.empty else repr(value)

    with contextlib.suppress(TypeError, ValueError):  # it cannot be called, or is built in
        return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(thing).parameters.values()]


def names():
    """Each public name that a module defines, and the members of its classes, with their arguments."""
    found = {}
    for path in sorted(ROOT.glob("*.py")):
        module = importlib.import_module(path.stem)
        for symbol in symtable.symtable(path.read_text(), path.name, "exec").get_symbols():
            if symbol.is_assigned() and not (name := symbol.get_name()).startswith("_"):
                thing = getattr(module, name)
                found[f"{path.stem}.{name}"] = arguments(thing) if symbol.is_namespace() else None
                for part in vars(thing) if symbol.is_namespace() and inspect.isclass(thing) else ():
                    if not part.startswith("_") or part == "__call__":
                        found[f"{path.stem}.{name}.{part}"] = arguments(getattr(thing, part))
    return found


def attributes():
    """What the objects that a program would hold have in them."""
    trainer = train.Trainer(config.preset("smoke", tcsr=True), Speed())
    things = trainer, trainer.replay, trainer.games, trainer.acting, trainer.sources, trainer.clock
    return {type(thing).__name__: [name for name in dir(thing) if name[0] != "_"] for thing in things}


def flags():
    """Each command's flags, and how many values they take."""
    found = {}
    for command in "train", "eval", "report":
        stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
        with stop as parse, contextlib.suppress(SystemExit):
            importlib.import_module(command).main([])
        actions = parse.call_args.args[0]._actions
        found[command] = {name: action.nargs for action in actions for name in action.option_strings}
    return found


def stage_folders(presets):
    def folders(name, changes):
        cfg = stages.resolve(config.preset(name, game="Alien", xtra=True, sources=("Pong", "Qbert"), **changes))
        return [stage.cfg.out for stage in stages.plan(cfg)[:-1]]

    return {name: [folders(name, changes) for changes in STAGED] for name in presets}


@torch.no_grad()
def outputs(run):
    """What a stored network makes of a fixed observation, and of an action after it."""
    cfg, learner, _ = evaluation.load_run(FIXTURES / run)
    observation = (torch.arange(2 * 4 * 16 * 16) ** 2 % 251).to(torch.uint8).view(2, 4, 16, 16)
    root = learner.model.observe(observation)
    return [x.flatten().tolist() for x in (*root, *learner.model.imagine(*root[:2], torch.tensor([1, 3])))]


if __name__ == "__main__":
    interface = {
        "names": names(),
        "attributes": attributes(),
        "flags": flags(),
        "limits": {name: field.metadata["allowed"] for name, field in config.FIELDS.items()},
        "presets": {name: dataclasses.asdict(config.preset(name)) for name in config.PRESETS},
        "stage_folders": stage_folders(config.PRESETS),
        "outputs": {run: outputs(run) for run in ("scratch", "source", "student", "unfinished")},
    }
    print(json.dumps(interface))
