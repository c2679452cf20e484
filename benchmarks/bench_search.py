"""The search alone: beside DeepMind's mctx (if installed) on a trivial model, then with the paper's network."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from measure import DEVICE, isolated, timed  # first: it puts the project on the import path
from torch import Tensor

import config
from mcts_kernel import search
from speed import Speed, hardware, tune_process
from tcsr import Model

SIMULATIONS, STATES, ACTIONS, DISCOUNT = 50, 1000, 4, 0.997**4


def tables() -> list[Tensor]:
    """The trivial model: each state's next states, rewards, value and policy logits, all random."""
    torch.manual_seed(0)
    shape = STATES, ACTIONS
    return [torch.randint(STATES, shape), 0.1 * torch.randn(shape), torch.randn(STATES), torch.randn(shape)]


def searcher(speed: Speed, model: Any, root: list[Tensor], horizon: int) -> Callable[[], Any]:
    options: dict[str, Any] = {"simulations": SIMULATIONS, "discount": DISCOUNT, "horizon": horizon}
    options |= {"compile": speed.compile} if speed.compiled else {}

    def run(noise: Tensor, ties: Tensor) -> tuple[Tensor]:
        return (search(model, *root, noise=noise, ties=ties, kernel=speed.kernel, **options).root_visits,)

    fast, trees = speed.capture(run), len(root[0])
    dirichlet = torch.distributions.Dirichlet(torch.full((trees, ACTIONS), 0.3, device=DEVICE))
    return lambda: fast(dirichlet.sample(), torch.rand(SIMULATIONS + 1, ACTIONS, trees, device=DEVICE))


def time_trivial(trees: int, speed: Speed) -> float:
    return timed(trivial(trees, speed))


def trivial(trees: int, speed: Speed) -> Callable[[], Any]:
    following, reward, value, logits = (table.to(DEVICE) for table in tables())

    def model(state: Tensor, memory: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        after = following[state, action]
        return after, memory, reward[state, action], value[after], logits[after]

    roots = torch.arange(trees, device=DEVICE) % STATES
    return searcher(speed, model, [roots, torch.zeros(trees, 1, device=DEVICE), logits[roots]], horizon=1)


def time_mctx(trees: int) -> tuple[float, str]:
    """MuZero's search, jitted. Its rule for unvisited actions differs from ours, and so its trees do a little."""
    import jax
    import mctx

    following, reward, value, logits = (jax.numpy.asarray(table.numpy()) for table in tables())

    def model(params: None, key: Any, action: Any, state: Any) -> tuple[Any, Any]:
        after, discount = following[state, action], jax.numpy.full(trees, DISCOUNT)
        output = {"reward": reward[state, action], "prior_logits": logits[after], "value": value[after]}
        return mctx.RecurrentFnOutput(discount=discount, **output), after

    def run(key: Any, roots: Any) -> Any:
        root = mctx.RootFnOutput(prior_logits=logits[roots], value=value[roots], embedding=roots)
        return mctx.muzero_policy(None, key, root, model, SIMULATIONS).action_weights

    fast, key, roots = jax.jit(run), jax.random.key(0), jax.numpy.arange(trees) % STATES
    return timed(lambda: fast(key, roots).block_until_ready()), jax.default_backend()


def time_paper(cfg: config.Config, trees: int) -> float:
    """From latents that are already encoded. The network is untrained, so its trees are shallow."""
    speed = Speed.choose(cfg)
    model = speed.freeze(speed.place(Model(cfg, ACTIONS), DEVICE))
    latent, memory, _, logits = model.observe(torch.randint(256, (1, 12, 96, 96), dtype=torch.uint8, device=DEVICE))
    root = [x.repeat_interleave(trees, 0) for x in (latent, memory, logits)]
    return timed(searcher(speed, model.imagine, root, horizon=cfg.horizon))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tune_process()
    ours = {"plain": Speed()}
    if DEVICE == "cuda":
        ours |= {"Triton": Speed(kernel=True), "Triton, captured": Speed(kernel=True, captured=True)}
    print(f"Milliseconds for {SIMULATIONS} simulations with {ACTIONS} actions, on {hardware(DEVICE)}:")
    for trees in 4, 256, 4096:
        times = {name: time_trivial(trees, speed) for name, speed in ours.items()}
        if importlib.util.find_spec("mctx"):
            seconds, backend = isolated(time_mctx, trees)
            times[f"mctx on {backend}"] = seconds
        row = " | ".join(f"{name} {1000 * seconds:8.1f}" for name, seconds in times.items())
        print(f"{trees:>5} trees, trivial model: {row}", flush=True)
    print(f" 1536 trees, paper network: {1000 * time_paper(config.preset('paper', device=DEVICE), 1536):.1f}")


if __name__ == "__main__":
    main()
