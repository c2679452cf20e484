"""pUCT, plain and as a kernel, on whole trees with table-driven models."""

import json
import os
from pathlib import Path

import pytest
import torch

from tables import both, flat_tables, needs_triton, random_options, random_tables, search

CASES = json.loads(
    Path(
        os.environ.get("SEARCH_CASES") or Path(__file__).parent / "data/search_cases.json"
    ).read_bytes()
)


@both
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_cases(case, kernel):
    tree = search(
        case, case["roots"], kernel, case["simulations"], case["horizon"], noise=case["noise"]
    )
    assert tree.root_visits.tolist() == case["visits"]
    assert tree.root_value.tolist() == pytest.approx(case["root_value"], rel=1e-4, abs=1e-4)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    "actions, trees, horizon", [(3, 1, 5), (6, 13, 2), (18, 259, 5), (40, 7, 1)]
)
def test_kernel_grows_the_same_trees_as_the_plain_search(actions, trees, horizon):
    tables = random_tables(actions)
    roots = torch.randint(20, (trees,))
    options = random_options(trees, actions)
    plain, kernel = (
        search(tables, roots, kernel, horizon=horizon, **options) for kernel in (False, True)
    )
    torch.testing.assert_close(kernel._asdict(), plain._asdict())


@both
@pytest.mark.parametrize("actions", [3, 6, 18, 40])
def test_a_tree_does_not_depend_on_its_batch(actions, kernel):
    tables = random_tables(actions)
    roots = torch.randint(20, (11,))
    options = random_options(11, actions, 12)

    def visits(which):
        picked = {
            name: x[..., which] if name == "ties" else x[which] for name, x in options.items()
        }
        return search(tables, roots[which], kernel, 12, **picked).root_visits

    together = visits(torch.arange(11))
    for which in torch.randperm(11), torch.tensor([4]):
        assert torch.equal(visits(which), together[which])


@both
def test_illegal_actions_get_no_prior_and_no_visits_at_any_depth(kernel):
    tables = random_tables(6)
    options = random_options(9, 6)
    tables["reward"] += 50 * ~options["legal"][0]  # tempting for the first tree
    tree = search(tables, torch.arange(9), kernel, **options)
    assert tree.depth.max() > 2
    assert tree.legal.gather(0, tree.action[1:]).all()
    assert (tree.prior * ~tree.legal == 0).all()
    torch.testing.assert_close(tree.prior.sum(1), torch.ones(21, 9))


@both
def test_ties_are_uniform_over_legal_actions_or_go_to_the_lowest(kernel):
    trees = 1500
    legal = torch.tensor([[False, True, True, False, True]] * trees)
    roots = [0] * trees
    first = search(
        flat_tables(5), roots, kernel, 1, legal=legal, ties=torch.rand(2, 5, trees)
    ).root_visits
    assert first.mean(0).tolist() == pytest.approx([0, 1 / 3, 1 / 3, 0, 1 / 3], abs=0.04)
    assert search(flat_tables(5), roots, kernel, 1, legal=legal).root_visits.mean(0).tolist() == [
        0,
        1,
        0,
        0,
        0,
    ]


def test_noise_is_a_quarter_of_the_root_prior_over_legal_actions():
    tree = search(
        flat_tables(3), [0], False, 2, legal=[[True, True, False]], noise=[[0.1, 0.4, 0.5]]
    )
    assert tree.prior[0, :, 0].tolist() == pytest.approx([0.375 + 0.05, 0.375 + 0.2, 0])
    assert tree.prior[1, :, 0].tolist() == [0.5, 0.5, 0]


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("table", ["value", "reward"])
def test_a_nan_ends_the_search_and_shows_in_its_value(table, kernel):
    tables = random_tables(3)
    tables[table] *= torch.nan
    tree = search(tables, [0, 1], kernel, 8)
    assert tree.root_value.isnan().all()
    assert tree.root_visits.sum(1).tolist() == [8, 8]


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_is_consistent_with_its_model(seed):
    torch.manual_seed(seed)
    actions, simulations, horizon = (torch.randint(1, most + 1, ()).item() for most in (8, 15, 6))
    tables = random_tables(actions)
    tree = search(
        tables, [3], False, simulations, horizon, **random_options(1, actions, simulations)
    )
    parent = tree.parent[:, 0]
    action = tree.action[:, 0]
    states = [3]
    for node in range(1, simulations + 1):
        edge = states[parent[node]], action[node]
        states.append(tables["next"][edge])
        assert tree.child[parent[node], action[node], 0] == node
        assert tree.reward[node, 0].item() == pytest.approx(tables["reward"][edge].item(), abs=1e-5)
    for node in range(simulations + 1):
        assert tree.visits[node, 0] == 1 + tree.visits[parent == node, 0].sum()


@both
def test_a_logit_of_minus_infinity_forbids_its_action_in_that_state(kernel):
    tables = random_tables(5)
    options = random_options(9, 5)
    forbidden = torch.rand(20, 5) < 0.5
    forbidden[torch.arange(20), torch.randint(5, (20,))] = False
    tables["logits"][forbidden] = -torch.inf
    tables["reward"][forbidden] = 50
    tree = search(tables, torch.arange(9), kernel, noise=options["noise"], ties=options["ties"])
    states = torch.arange(9).repeat(21, 1)
    for node in range(1, 21):
        edge = states.gather(0, tree.parent[node, None])[0], tree.action[node]
        assert not forbidden[edge].any()
        states[node] = tables["next"][edge]
    assert tree.depth.max() > 2
    torch.testing.assert_close(tree.prior.sum(1), torch.ones(21, 9))


@both
@pytest.mark.parametrize("logits", [[0, -500, 0], [-torch.inf] * 3], ids=["unlikely", "a dead end"])
def test_only_minus_infinity_forbids_and_a_dead_end_can_still_grow(kernel, logits):
    tree = search(
        flat_tables(3) | {"logits": [logits]}, [0], kernel, 3, legal=[[False, True, True]]
    )
    assert tree.action[1, 0] == 1 and tree.action[1:].all() and tree.root_value.isfinite()


def test_peeking_changes_no_tree():
    tables = random_tables(3)
    options = random_options(30, 3)
    peeking, blind = (
        search(tables, torch.arange(30) % 20, False, peek=peek, **options) for peek in (True, False)
    )
    torch.testing.assert_close(peeking, blind, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("actions, trees", [(4, 4), (6, 1537), (18, 4099), (40, 255)])
def test_kernel_matches_the_plain_search_on_a_gpu(actions, trees):
    tables = random_tables(actions, 500)
    roots = torch.randint(500, (trees,))
    options = random_options(trees, actions, 50)
    plain = search(tables, roots, False, 50, device="cuda", **options)
    kernel, again = (search(tables, roots, True, 50, **options) for _ in range(2))
    # A race would show here.
    torch.testing.assert_close(kernel._asdict(), again._asdict(), rtol=0, atol=0)
    same = (kernel.child == plain.child).all(0).all(0)
    assert same.float().mean() >= 0.99  # rounding may settle a near tie the other way
    torch.testing.assert_close(
        kernel.root_value[same], plain.root_value[same], rtol=1e-4, atol=1e-4
    )


@both
def test_the_reading_guides_three_simulations(kernel):
    tables = {
        "next": [[1, 2], [1, 1], [3, 3], [3, 3]],
        "reward": [[0, 0], [0, 0], [1, 1], [0, 0]],
        "value": [0, 0.2, 0.6, 0.8],
        "logits": torch.tensor([[0.4, 0.6]] * 4).log(),
    }
    tree = search(tables, [0], kernel, simulations=3, discount=1.0)
    assert (tree.parent[:, 0].tolist(), tree.visits[:, 0].tolist()) == ([-1, 0, 0, 2], [4, 1, 2, 1])
    assert tree.value_sum[:, 0].tolist() == pytest.approx([2.6, 0.2, 2.4, 0.8])
