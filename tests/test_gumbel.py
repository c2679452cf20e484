"""Gumbel search, plain and as a kernel.

The cases' results are from mctx 0.0.71's `gumbel_muzero_policy`.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from fakes import make_model, tiny
from mcts_kernel import Gumbel, halving
from tables import DISCOUNT, both, flat_tables, needs_triton, random_options, random_tables, search
from tcsr_lib.planner import Planner
from tcsr_lib.system.speed import Speed

CASES = json.loads(
    Path(
        os.environ.get("GUMBEL_CASES") or Path(__file__).parent / "data/gumbel_cases.json"
    ).read_bytes()
)


def policy(tree, gumbel):
    return gumbel.policy(tree, DISCOUNT)


def options(trees, actions, simulations):
    return random_options(trees, actions, simulations) | {"noise": None}


@both
@pytest.mark.parametrize(
    "case", CASES, ids="{0[actions]} actions, {0[simulations]} simulations".format
)
def test_cases(case, kernel):
    gumbel = Gumbel(case["considered"])
    trees = len(case["roots"])
    N = case["simulations"] + 1
    ties = torch.zeros(N, case["actions"], trees)  # the lowest action wins a tie
    # The uniform draws behind them.
    ties[0] = (-(-torch.tensor(case["gumbel"], dtype=torch.float64)).exp()).exp().T
    legal = [case["legal"]] * trees
    tree = search(
        case, case["roots"], kernel, N - 1, case["horizon"], gumbel=gumbel, legal=legal, ties=ties
    )
    assert tree.root_visits.tolist() == case["visits"]
    assert gumbel.scores(tree, N, DISCOUNT, 0)[0].argmax(0).tolist() == case["action"]
    torch.testing.assert_close(
        policy(tree, gumbel), torch.tensor(case["policy"]), rtol=0, atol=1e-4
    )
    assert tree.root_value.tolist() == pytest.approx(case["root_value"], abs=1e-4)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    "actions, trees, gumbel",
    [
        (3, 1, Gumbel(1)),
        (6, 13, Gumbel(16, 0.3)),
        (18, 259, Gumbel(4, 0.05, 0.1)),
        (5, 40, Gumbel(3, 1, 2, noise=0)),
    ],
)
def test_kernel_grows_the_same_trees_as_the_plain_search(actions, trees, gumbel):
    tables = random_tables(actions)
    roots = torch.randint(20, (trees,))
    drawn = options(trees, actions, 14)
    tables["logits"][::3, 0] = -torch.inf
    plain, kernel = (
        search(tables, roots, kernel, 14, 2, gumbel=gumbel, **drawn) for kernel in (False, True)
    )
    torch.testing.assert_close(kernel._asdict(), plain._asdict())
    # Nothing forbidden was tried.
    assert plain.prior[plain.parent[1:], plain.action[1:], torch.arange(trees)].all()


@pytest.mark.gpu
@pytest.mark.parametrize("actions, trees", [(4, 4), (6, 1537), (18, 4099)])
def test_kernel_matches_the_plain_search_on_a_gpu(actions, trees):
    tables = random_tables(actions, 500)
    roots = torch.randint(500, (trees,))
    drawn = options(trees, actions, 16)
    plain, kernel = (
        search(tables, roots, k, 16, device="cuda", gumbel=Gumbel(), **drawn) for k in (False, True)
    )
    # Rounding may settle a near tie.
    assert (kernel.child == plain.child).all(0).all(0).float().mean() >= 0.99


def test_halving_by_hand():
    # The last is the winner's visits.
    one, two, three, four = halving(4, 9, torch.device("cpu")).T.tolist()
    assert (one, two) == (list(range(9)), [0, 0, 1, 1, 2, 2, 3, 3, 4])
    assert (three, four) == ([0, 0, 0, 1, 1, 2, 2, 3, 4], [0, 0, 0, 0, 1, 1, 2, 2, 3])


@both
def test_the_first_action_is_drawn_from_the_prior_or_without_noise_is_its_best(kernel):
    tables = flat_tables(3) | {"logits": torch.tensor([[0.1, 0.6, 0.3]]).log()}
    ties = torch.rand(2, 3, 2000)
    noisy, quiet = (
        search(tables, [0] * 2000, kernel, 1, gumbel=Gumbel(noise=x), ties=ties) for x in (1.0, 0.0)
    )
    assert noisy.root_visits.mean(0).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.03)
    assert quiet.root_visits.mean(0).tolist() == [0, 1, 0]


@pytest.mark.parametrize("seed", range(10))
def test_with_every_action_tried_the_policy_is_no_worse_than_the_prior(seed):
    torch.manual_seed(seed)
    tables = random_tables(4)
    roots = torch.arange(20)
    gumbel = Gumbel(4, torch.rand(()).item())
    tree = search(tables, roots, False, 4, gumbel=gumbel, ties=torch.rand(5, 4, 20))
    q = tables["reward"] + DISCOUNT * tables["value"][tables["next"]]
    assert ((policy(tree, gumbel) - tables["logits"].softmax(1)) * q).sum(1).min() >= -1e-6


def test_the_floor_keeps_tiny_differences_tiny():
    tables = flat_tables(2) | {"reward": [[0, 0.001]]}
    for floor, share in (
        (0.1, 0.5127),
        (1e-8, 0.9939),
    ):  # the sigmoid of 0.1 * 51 * 0.001 / max(0.001, floor)
        tree = search(tables, [0], False, 2, gumbel=Gumbel(floor=floor))
        assert policy(tree, Gumbel(floor=floor))[0, 1].item() == pytest.approx(share, abs=1e-4)


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_ends_the_search_and_shows_in_its_value(kernel):
    tables = random_tables(3) | {"value": [torch.nan] * 20}
    assert search(tables, [0, 1], kernel, 8, gumbel=Gumbel()).root_value.isnan().all()


@pytest.mark.parametrize("explore", [True, False])
def test_a_planner_gives_the_improved_policy_of_legal_actions_and_draws_only_to_explore(explore):
    cfg = tiny(gumbel=True, considered=2)
    model = make_model(cfg, 6).eval()
    legal = torch.tensor([True, True, False, True, True, False])
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    observation = torch.randint(256, (1, cfg.stack, 32, 32), dtype=torch.uint8).expand(
        64, -1, -1, -1
    )
    policy = Planner(cfg, Speed(), model, explore)(observation, legal).policy
    assert ((policy > 0) == legal).all()  # though it tried only two of them
    assert policy.sum(1).tolist() == pytest.approx([1] * 64)
    assert torch.allclose(policy, policy[:1], atol=1e-5) != explore
