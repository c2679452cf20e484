"""Searches of models that are tables. Without a GPU the kernel runs in Triton's interpreter."""

import importlib.util

import pytest
import torch

import mcts_kernel

DISCOUNT = 0.997**4
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
interpreted = [needs_triton, pytest.mark.slow]
both = pytest.mark.parametrize(
    "kernel", [pytest.param(False, id="plain"), pytest.param(True, id="triton", marks=interpreted)]
)


def search(
    tables,
    roots,
    kernel,
    simulations=20,
    horizon=5,
    device=None,
    gumbel=None,
    discount=DISCOUNT,
    fewest=None,
    **options,
):
    """Search a model whose latent is a state number and whose memory is the sum of its rewards."""
    device = device or (KERNEL_DEVICE if kernel else "cpu")
    following = torch.as_tensor(tables["next"], device=device)
    reward, value, logits = (
        torch.as_tensor(tables[name], dtype=torch.float32, device=device)
        for name in ("reward", "value", "logits")
    )

    def model(state, memory, action):
        after = following[state, action]
        prefix = memory[:, 0] + reward[state, action]
        return after, prefix[:, None], prefix, value[after], logits[after]

    roots = torch.as_tensor(roots, device=device)
    options = {
        name: torch.as_tensor(x, device=device) for name, x in options.items() if x is not None
    }
    memory = torch.zeros(len(roots), 1, device=device)
    options |= {"value": value[roots]} if gumbel else {}
    options |= dict(discount=discount, horizon=horizon, kernel=kernel, gumbel=gumbel)
    options |= dict(simulations=simulations, fewest=fewest)
    tree = mcts_kernel.search(model, roots, memory, logits[roots], **options)
    return mcts_kernel.Tree(*(array.cpu() for array in tree))


def random_tables(actions, states=20):
    return {
        "next": torch.randint(states, (states, actions)),
        "reward": torch.randn(states, actions) * (torch.rand(states, actions) < 0.4),
        "value": torch.randn(states),
        "logits": 2 * torch.randn(states, actions),
    }


def flat_tables(actions):
    zeros = torch.zeros(1, actions)
    return {"next": zeros.long(), "reward": zeros, "value": [0.0], "logits": zeros}


def random_options(trees, actions, simulations=20):
    legal = torch.rand(trees, actions) < 0.6
    legal[torch.arange(trees), torch.randint(actions, (trees,))] = True
    noise = torch.distributions.Dirichlet(torch.full((trees, actions), 0.3)).sample()
    return {"legal": legal, "noise": noise, "ties": torch.rand(simulations + 1, actions, trees)}
