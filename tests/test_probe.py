"""The probe reads the right addresses, shows the networks their own kind of frame, and scores on
held-out data.
"""

import copy
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import mechanism
import probe
from fakes import labelled
from tcsr_lib import config
from tcsr_lib.envs import atari, observations

# Each thing's rows and columns, its shade of grey, and its pixel less its place in the RAM.
SCREEN = {
    ("Breakout", "ball"): (slice(94, 188), slice(8, 152), 110, {"x": -48.5, "y": 10.5}),
    ("Breakout", "paddle"): (slice(190, 191), slice(8, 152), 110, {"x": -39.5}),
    ("Pong", "ball"): (slice(34, 194), slice(0, 160), 236, {"x": -48.5, "y": -12.5}),
    ("Pong", "paddle"): (slice(34, 194), slice(140, 144), 147, {"y": -5.5}),
    ("Boxing", "player"): (slice(35, 178), slice(0, 160), 214, {"x": 12, "y": 61}),
    ("Boxing", "opponent"): (slice(35, 178), slice(8, 160), 0, {"x": 12, "y": 61}),
}


@pytest.mark.parametrize("game", probe.ADDRESSES)
def test_the_addresses_hold_what_the_screen_shows(game):
    moments = [
        moment for seed in (1, 2) for moment in itertools.islice(probe.play(game, seed), 600)
    ]
    for name in probe.ADDRESSES[game]:
        thing, axis = name.split()
        rows, columns, shade, offset = SCREEN[game, thing]
        pairs = []
        for moment in moments:
            y, x = np.nonzero(moment.screen[rows, columns] == shade)
            if len(y) and np.isfinite(place := probe.positions(game, moment.ram)[name]):
                pairs.append(
                    (place, np.median(x + columns.start if axis == "x" else y + rows.start))
                )
        ram, seen = np.array(pairs).T
        assert len(ram) > 100 and ram.std() > 8 and np.corrcoef(ram, seen)[0, 1] > 0.95, name
        # Pong's paddle moves that far in a frame.
        assert np.median(abs(seen - ram - offset[axis])) < 6, name


def test_its_frames_are_those_of_training():
    games = atari.Games(config.preset("small", game="Breakout"), [1], 1000)
    theirs = [games.step(torch.tensor([0])).frame[0, 0] for _ in range(3)][-1]
    screen = list(itertools.islice(probe.play("Breakout", 1), 2))[-1].screen
    ours = torch.tensor(
        (observations.shrink(210, 64) @ screen @ observations.shrink(160, 64).T).round()
    )
    assert (ours - theirs)[:40].abs().max() <= 1  # below that are the ball and the paddle


def test_it_finds_what_is_linear_and_cannot_learn_noise_by_heart():
    torch.manual_seed(0)
    x = torch.randn(3, 300, 200)
    weights = torch.randn(200)
    y = x @ weights
    y[:, ::10] = torch.nan
    assert probe.probe_error(*zip(x, y, strict=True)) < 0.1
    assert probe.probe_error(*zip(x, torch.randn(3, 300), strict=True)) == pytest.approx(
        0.8, abs=0.1
    )


@pytest.mark.slow
def test_a_trained_agent_knows_where_the_ball_is_and_will_be(tmp_path, monkeypatch, capsys):
    agent = str(Path(__file__).parent.parent / "agents/Breakout")
    file = tmp_path / "probe.jsonl"
    monkeypatch.setattr(
        "sys.argv", ["probe.py", agent, agent, "--file", str(file), "--steps", "8000"]
    )
    probe.main()
    trained, untrained = (
        json.loads(line)["errors"]["ball x"] for line in file.read_text().splitlines()
    )
    assert all(a < 0.7 * b for a, b in zip(trained, untrained, strict=True))
    assert "Breakout ball x" in capsys.readouterr().out


def test_the_arms_are_compared_in_pairs():
    def line(network, seed, **errors):
        errors = {thing: [first, 0, 0, 0, 0, last] for thing, (first, last) in errors.items()}
        return {
            "game": "Pong",
            "network": network,
            "preset": "quick",
            "seed": seed,
            "errors": errors,
        }

    lines = [line("tcsr", 0, x=(1, 4), y=(4, 4)), line("efficientzero", 0, x=(4, 1), y=(4, 4))]
    lines += [
        line("tcsr", 1, x=(8, 2)),
        line("efficientzero", 1, x=(1, 1)),
        line("tcsr", 2, x=(99, 99)),
    ]
    first, last = probe.ratios(lines)
    assert first.endswith(": 2.00 (from 0.50 to 8.00, under 1 in 1 of 2 pairs)")
    assert last.endswith(": 2.00 (from 2.00 to 2.00, under 1 in 0 of 2 pairs)")
    assert probe.ratios(lines[:1]) == []


def test_the_rewards_error_is_0_if_they_are_known_and_1_for_their_mean(emulate):
    emulate(labelled(lambda *_: 50))
    replay = mechanism.random_play("Assault", 2000, 0)
    learner = mechanism.train_alone(replay.cfg.replace(updates=1), replay, "changes")
    imagine = learner.model.imagine
    replay = copy.deepcopy(replay)
    replay.reward[:] = replay.action == 1

    learner.model.imagine = lambda *x: imagine(*x)._replace(prefix=(x[2] == 1).float())
    assert mechanism.reward_errors(learner, replay) == [0] * 5
    mean = replay.reward.mean()
    learner.model.imagine = lambda *x: imagine(*x)._replace(prefix=mean.expand(len(x[2])))
    assert mechanism.reward_errors(learner, replay) == pytest.approx([1] * 5, abs=0.01)


@pytest.mark.slow
def test_each_arm_trains_another_model_and_is_measured_once(tmp_path, monkeypatch, capsys):
    file = tmp_path / "errors.jsonl"
    flags = f"--games Breakout --seeds 0 --steps 1600 --updates 3 --file {file}"
    monkeypatch.setattr("sys.argv", ["mechanism.py", *flags.split()])
    monkeypatch.setattr(mechanism, "WEIGHTS", [0.0, 2.0])
    mechanism.main()
    mechanism.main()
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert len({str(line["errors"]["ball x"]) for line in lines}) == len(lines) == 4
    assert capsys.readouterr().out.count("Breakout reward") == 8
