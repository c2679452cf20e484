"""Programs written against the release keep working: tests/interface.py describes what is frozen."""

import dataclasses
import json
import pkgutil
from pathlib import Path

import interface
import pytest

import config

RELEASED = json.loads((Path(__file__).parent / "data/interface-5b3eb3f.json").read_bytes())


def plain(data):
    return json.loads(json.dumps(data))


def takes_the_same_calls(then, now):
    """Whether the old arguments are all there, in their places and with their defaults, and new ones are optional."""
    if then[0][0] == "self":  # a method's first argument may have any name
        then, now = then[1:], now[1:]
    placed = [argument for argument in then if argument[1] != "KEYWORD_ONLY"]
    required = [argument for argument in now if argument[2] is None and not argument[1].startswith("VAR_")]
    return now[: len(placed)] == placed and all(a in now for a in then) and all(a in then for a in required)


def test_every_name_is_where_it_was_and_takes_the_same_calls():
    now = {name: interface.arguments(pkgutil.resolve_name(name)) for name in RELEASED["names"]}
    assert [
        name for name, then in RELEASED["names"].items() if then and not takes_the_same_calls(then, now[name])
    ] == []


@pytest.mark.parametrize("changed", [lambda b, a=1: 0, lambda a, b=2: 0, lambda a, c=0, b=1: 0, lambda a, b=1, *, c: 0])
def test_a_changed_signature_would_be_noticed(changed):
    then = interface.arguments(lambda a, b=1: 0)
    assert takes_the_same_calls(then, interface.arguments(lambda a, b=1, c=2: 0))
    assert not takes_the_same_calls(then, interface.arguments(changed))


def test_objects_keep_their_attributes():
    for kind, names in interface.attributes().items():
        assert set(RELEASED["attributes"][kind]) - set(names) == set()


def test_commands_keep_their_flags():
    for command, flags in interface.flags().items():
        assert RELEASED["flags"][command].items() - flags.items() == set()


def test_settings_keep_their_values_and_allow_what_they_did():
    for name, then in RELEASED["presets"].items():
        now = plain(dataclasses.asdict(config.preset(name)))
        assert {setting: now[setting] for setting in then} == then
    for name, allowed in RELEASED["limits"].items():
        for value in allowed:
            config.check(config.FIELDS[name], value)


def test_stage_folders_keep_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert interface.stage_folders(RELEASED["stage_folders"]) == RELEASED["stage_folders"]


@pytest.mark.parametrize("run", RELEASED["outputs"])
def test_stored_networks_give_the_same_outputs(run):
    for now, then in zip(interface.outputs(run), RELEASED["outputs"][run], strict=True):
        assert now == pytest.approx(then, rel=1e-4, abs=1e-6)
