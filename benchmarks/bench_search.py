"""The search alone: on a trivial model beside DeepMind's mctx, then with the paper's network."""

import argparse
import importlib.util
from typing import Any

import torch
from measure import DEVICE, isolated, timed
from torch import Tensor

from mcts_kernel import search
from tcsr import Model
from tcsr_lib import config
from tcsr_lib.system.machine import hardware, tune_process
from tcsr_lib.system.speed import Speed

SIMULATIONS = 50
STATES = 1000
ACTIONS = 4
DISCOUNT = 0.997**4


def tables() -> list[Tensor]:
    """The trivial model: each state's next states, rewards, value and policy logits, all random."""
    torch.manual_seed(0)
    shape = STATES, ACTIONS
    following = torch.randint(STATES, shape)
    return [following, 0.1 * torch.randn(shape), torch.randn(STATES), torch.randn(shape)]


def time_search(speed: Speed, model: Any, root: list[Tensor], horizon: int) -> float:
    def run(noise: Tensor, ties: Tensor) -> tuple[Tensor]:
        tree = search(
            model,
            *root,
            simulations=SIMULATIONS,
            discount=DISCOUNT,
            horizon=horizon,
            noise=noise,
            ties=ties,
            kernel=speed.kernel,
            compile=speed.compile,
        )
        return (tree.root_visits,)

    trees = len(root[0])
    noise = torch.distributions.Dirichlet(torch.full((trees, ACTIONS), 0.3, device=DEVICE))
    fast = speed.capture(run)
    shape = SIMULATIONS + 1, ACTIONS, trees
    return timed(lambda: fast(noise.sample(), torch.rand(shape, device=DEVICE)))


def time_trivial(trees: int, speed: Speed) -> float:
    following, reward, value, logits = (table.to(DEVICE) for table in tables())

    def model(state: Tensor, memory: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        after = following[state, action]
        return after, memory, reward[state, action], value[after], logits[after]

    roots = torch.arange(trees, device=DEVICE) % STATES
    memory = torch.zeros(trees, 1, device=DEVICE)
    return time_search(speed, model, [roots, memory, logits[roots]], horizon=1)


def time_mctx(trees: int) -> tuple[float, str]:
    """MuZero's search, jitted. It values unvisited actions otherwise, so its trees differ a bit."""
    import jax
    import mctx

    following, reward, value, logits = (jax.numpy.asarray(table.numpy()) for table in tables())

    def model(params: None, key: Any, action: Any, state: Any) -> tuple[Any, Any]:
        after = following[state, action]
        output = mctx.RecurrentFnOutput(
            reward=reward[state, action],
            discount=jax.numpy.full(trees, DISCOUNT),
            prior_logits=logits[after],
            value=value[after],
        )
        return output, after

    @jax.jit
    def run(key: Any, roots: Any) -> Any:
        root = mctx.RootFnOutput(prior_logits=logits[roots], value=value[roots], embedding=roots)
        return mctx.muzero_policy(None, key, root, model, SIMULATIONS).action_weights

    key = jax.random.key(0)
    roots = jax.numpy.arange(trees) % STATES
    return timed(lambda: run(key, roots).block_until_ready()), jax.default_backend()


def time_paper(trees: int) -> float:
    """From latents that are already encoded. The network is untrained, so its trees are shallow."""
    cfg = config.preset("paper", device=DEVICE)
    speed = Speed.choose(cfg)
    model = speed.freeze(speed.place(Model(cfg.architecture, ACTIONS), DEVICE))
    root = model.observe(torch.randint(256, (1, 12, 96, 96), dtype=torch.uint8, device=DEVICE))
    roots = [x.repeat_interleave(trees, 0) for x in (root.latent, root.memory, root.logits)]
    return time_search(speed, model.imagine, roots, cfg.horizon)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tune_process()
    ours = {"plain": Speed()}
    if DEVICE == "cuda":
        ours["Triton"] = Speed(kernel=True)
        ours["Triton, captured"] = Speed(kernel=True, captured=True)
    print(f"Milliseconds for {SIMULATIONS} simulations of {ACTIONS} actions on {hardware(DEVICE)}:")
    for trees in 4, 256, 4096:
        times = {name: time_trivial(trees, speed) for name, speed in ours.items()}
        if importlib.util.find_spec("mctx"):
            seconds, backend = isolated(time_mctx, trees)
            times[f"mctx on {backend}"] = seconds
        row = " | ".join(f"{name} {1000 * seconds:8.1f}" for name, seconds in times.items())
        print(f"{trees:>5} trees, trivial model: {row}", flush=True)
    print(f" 1536 trees, paper network: {1000 * time_paper(1536):.1f}")


if __name__ == "__main__":
    main()
