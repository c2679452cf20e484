"""Game names, and the real emulator as the protocol sets it up."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fakes import tiny
from tcsr_lib.config import UserError
from tcsr_lib.envs import atari, published


@pytest.mark.parametrize(
    "text",
    [
        "MsPacman",
        "mspacman",
        "ms_pacman",
        "ALE/MsPacman-v5",
        "MsPacmanNoFrameskip-v4",
        " Ms. Pac-Man\r",
        "MsPacman-v0",
    ],
)
def test_a_game_can_be_written_many_ways(text):
    assert atari.find_game(text) == "MsPacman"


def test_every_game_with_published_scores_is_playable():
    assert [atari.find_game(name) for name in published.SCORES] == list(published.SCORES)


@pytest.mark.parametrize(
    "text, message", [("Brekout", "nearest is Breakout"), ("", "unknown"), ("combat", "one player")]
)
def test_a_wrong_game_is_named(text, message):
    with pytest.raises(UserError, match=message):
        atari.find_game(text)


def test_the_published_scores_give_the_papers_aggregates():
    scores = [published.normalise(x, published.SCORES[x]["TCSR"]) for x in published.BENCHMARK]
    assert len(scores) == 26
    assert (np.mean(scores), np.median(scores)) == pytest.approx((1.451, 0.602), abs=1e-3)


def play(game, actions, max_frames=12_000, seeds=(1,), **settings):
    games = atari.Games(tiny(game=game, **settings), list(seeds), max_frames)
    return games, [games.step(torch.full((len(seeds),), action)) for action in actions]


def test_a_lost_life_is_terminal_while_the_game_goes_on():
    _, steps = play("Breakout", [1] * 200)  # serve, and stand still
    over = next(i for i, step in enumerate(steps) if step.scores)
    assert sum(step.terminal.item() for step in steps[: over + 1]) == 5
    assert steps[over].terminal and not steps[over + 1].terminal
    assert not any(step.cut for step in steps)


def test_nothing_presses_fire_and_the_cap_is_a_cut():
    _, steps = play("Breakout", [0] * 150, max_frames=400)
    assert [i for i, step in enumerate(steps) if step.cut] == [99]
    assert steps[99].scores == {0: 0.0}
    assert not any(step.terminal for step in steps)


def test_scores_are_raw_and_for_whole_games():
    _, steps = play("MsPacman", [3] * 150, max_frames=600)
    assert max(step.reward.item() for step in steps) == 10
    assert steps[-1].scores == {0: sum(step.reward.item() for step in steps)}


def test_frames_are_in_colour_and_actions_minimal():
    games, steps = play("Breakout", [0], frame_size=96, grey=False)
    assert games.ids == [0, 1, 3, 4]
    assert games.legal.all()
    assert steps[0].frame.shape == (1, 3, 96, 96)
    assert steps[0].frame[0, :, 27, 48].tolist() == [200, 72, 72]  # the top row of bricks
    assert games.first_frame.any()


def test_each_environment_follows_its_own_seed():
    def frames(*seeds):
        return torch.stack([step.frame for step in play("Assault", [2] * 30, seeds=seeds)[1]])

    pair = frames(5, 900)
    assert torch.equal(pair[:, 1:], frames(900)) and not torch.equal(pair[:, 0], pair[:, 1])


@pytest.mark.parametrize("action", [-1, 4])
def test_an_action_out_of_range_never_reaches_the_emulator(action):
    with pytest.raises(ValueError, match=r"among \[0, 1, 2, 3\]"):
        play("Breakout", [action])


def test_shared_actions_are_ales_and_only_the_games_own_are_legal():
    games, shared = play("Breakout", [1, 3, 3, 4, 0], all_actions=True)
    assert games.legal.nonzero()[:, 0].tolist() == [0, 1, 3, 4] and len(games.legal) == 18
    minimal = play("Breakout", [1, 2, 2, 3, 0])[1]
    assert all(torch.equal(a.frame, b.frame) for a, b in zip(shared, minimal, strict=True))
    with pytest.raises(ValueError, match="among"):
        games.step(torch.tensor([2]))


def test_the_first_console_of_a_process_prints_no_banner():
    command = [
        sys.executable,
        "-c",
        "from tcsr_lib.envs import atari; print(atari.screen_size('Breakout'))",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(210, 160)\n", "")
