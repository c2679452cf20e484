"""The evaluation protocol."""

import pytest
import torch

import mcts_kernel
from fakes import labelled, make_model, tiny
from tcsr_lib.agent import Evaluation, evaluate
from tcsr_lib.config import UserError
from tcsr_lib.planner import Plan
from tcsr_lib.run import scoring
from tcsr_lib.system.speed import Speed


@pytest.fixture
def idle(monkeypatch):
    """An agent that always takes action 0, at no cost. Gives the observations it was shown."""
    seen = []

    def plan(self, observation, legal, only):
        seen.append(observation := observation[only or slice(None)])
        B = len(observation)
        return Plan((0.9 ** torch.arange(legal.shape[1])).expand(B, -1), torch.zeros(B), 0, 0)

    monkeypatch.setattr("tcsr_lib.planner.Planner.__call__", plan)
    return seen


def play(max_frames, model=None):
    return evaluate(tiny(), Speed(), model or make_model(tiny(), 3), max_frames)


def test_short_and_long_games_count_once_each(emulate, idle):
    emulate(labelled(lambda env, game: (10 + game, 1000)[env]))
    assert play(108_000) == ([10, 1000], [False, False], 108_000)


def test_the_stack_begins_with_the_first_frame_repeated(emulate, idle):
    emulate(labelled(lambda *_: 5))
    play(100)
    steps = [observation[0, :, 0, 2].tolist() for observation in idle]
    assert steps == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 4]]


def test_an_agent_that_never_fires_is_cut_and_shows_progress(idle, capsys):
    played = play(400)
    assert played == ([0, 0], [True, True], 400) and len(idle) == 100
    assert "of at most 100" in capsys.readouterr().err
    assert "2 of them cut (*) at 400 frames" in scoring.describe("Breakout", played)


def test_there_is_no_root_noise(emulate, monkeypatch):
    emulate(labelled(lambda *_: 1))
    search = mcts_kernel.search
    priors = []

    def spy(*args, **options):
        tree = search(*args, **options)
        priors.append(tree.prior[0])
        return tree

    monkeypatch.setattr("mcts_kernel.search", spy)
    play(100)
    torch.testing.assert_close(priors, [torch.full((3, 2), 1 / 3)])


@pytest.mark.parametrize("captured", [False, True])
def test_finished_games_are_not_emulated(emulate, monkeypatch, captured):
    monkeypatch.setattr(Speed, "capture", lambda self, function: function)
    moves = []
    emulate(
        labelled(lambda env, game: (3, 30)[env], reward=lambda env, game, t: moves.append(env) or 1)
    )
    played = evaluate(tiny(), Speed(captured=captured), make_model(tiny(), 3), 1000)
    assert played.scores == [3, 30] == [moves.count(0), moves.count(1)]


@pytest.mark.parametrize("gumbel", [False, True])
def test_finished_games_are_not_searched_and_the_others_are_played_as_if_they_were(
    emulate, monkeypatch, gumbel
):
    fake = labelled(lambda env, game: (3, 30)[env % 2])
    search = mcts_kernel.search
    trees = []
    move = fake.move
    fake.move = lambda self, env, action: (
        action * 3.0 ** self.t[env] % 1000,
        move(self, env, action)[1],
    )
    emulate(fake)
    monkeypatch.setattr(
        "mcts_kernel.search",
        lambda *args, **options: trees.append(len(args[1])) or search(*args, **options),
    )
    cfg = tiny(gumbel=gumbel)
    thrifty = evaluate(cfg, Speed(), make_model(cfg, 3), 1000)
    assert trees == [2] * 3 + [1] * 27
    monkeypatch.setattr(Speed, "capture", lambda self, function: function)
    assert evaluate(cfg, Speed(captured=True), make_model(cfg, 3), 1000) == thrifty
    assert trees[-1] == 2


@pytest.mark.parametrize(
    "gumbel, mean", [(False, 0), (True, (0.9**4 + 2 * 0.9**8) / (1 + 0.9**4 + 0.9**8))]
)
def test_puct_plays_its_best_action_and_gumbel_search_draws_at_a_quarter(
    emulate, idle, gumbel, mean
):
    fake = labelled(lambda *_: 1000)
    move = fake.move
    fake.move = lambda self, env, action: (action / 1000, move(self, env, action)[1])
    emulate(fake)
    cfg = tiny(gumbel=gumbel)
    assert evaluate(cfg, Speed(), make_model(cfg, 3), 4000).mean == pytest.approx(mean, abs=0.05)


def test_a_nan_network_gets_no_score(emulate):
    emulate(labelled(lambda *_: 5))
    model = make_model(tiny(), 3)
    next(model.representation.parameters()).data.fill_(torch.nan)
    with pytest.raises(UserError, match="NaN"):
        play(100, model)


def test_scores_are_shown_beside_the_published_ones():
    played = Evaluation([10, 22.2], [False, True], 12_000)
    rows = [line.split() for line in scoring.describe("Breakout", played).splitlines()]
    assert ["this", "agent", "16.1", "0.500"] in rows
    assert ["TCSR,", "published", "300.8", "10.385"] in rows
    assert "16.1      no reference" in scoring.describe("Carnival", played)
