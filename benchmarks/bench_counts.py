"""What a compiled `paper` run asks of a device, counted without running it: launches, and bytes read and written.

The counts are of Inductor's schedule in bf16, made for the CPU. A GPU's schedule fuses and splits somewhat differently.
"""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from bench import filled_trainer  # first: it puts the project on the import path
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.output_code import CompiledFxGraph

import config
import mcts_kernel
from planner import Planner
from speed import Speed

SPEED = Speed(channels_last=True, bf16=True, folded=True, compiled=True)


def count(title: str, call: Callable[[], Any], with_bytes: bool = True) -> None:
    """Compile what `call` compiles, forwards and backwards, and stop before any of it runs."""
    sizes: list[int] = []

    def note(nodes: list[Any]) -> list[Any]:
        sizes.extend(size for node in nodes if (size := node.get_read_write_buffers_sizes()))
        return nodes

    with (
        inductor_config.patch(_post_fusion_custom_pass=note, force_disable_caches=True),
        autograd_config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(AsyncCompile, "cpp_pybinding"),
        mock.patch.object(CompiledFxGraph, "__call__", side_effect=InterruptedError),
        contextlib.suppress(InterruptedError),
    ):
        call()
    print(f"{title:<44}{len(sizes):>6} launches" + f"{sum(sizes) / 1e9:>8.2f} GB" * with_bytes, flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    paper = config.preset("paper", tcsr=True, steps=256)
    pooled = [dataclasses.replace(paper, batch_norm="pooled")] if hasattr(paper, "batch_norm") else []
    for cfg in *pooled, paper:
        trainer = filled_trainer(cfg, SPEED)
        batch = trainer.sample()
        with SPEED.autocast("cpu"):
            count(f"losses and gradients, BN {getattr(cfg, 'batch_norm', 'pooled')}", lambda: trainer.losses(batch))  # noqa: B023

    planner = Planner(paper, dataclasses.replace(SPEED, compiled=False), trainer.model)
    latent, memory, _, logits = planner.observe(trainer.replay.observations(0, 1))
    root = [x.repeat_interleave(2048, 0) for x in (latent, memory, logits)]
    model, action = SPEED.compile(planner.model.imagine), torch.arange(2048) % 4
    count("the model alone, for 2,048 trees", lambda: model(root[0], root[1], action))
    if hasattr(mcts_kernel, "expand"):
        options: dict[str, Any] = dict(simulations=50, discount=0.99, horizon=5, compile=SPEED.compile)
        # Inductor counts a whole array where one row of it is written, so these bytes would mislead.
        count("a simulation's whole `expand`", lambda: mcts_kernel.search(planner.imagine, *root, **options), False)


if __name__ == "__main__":
    main()
