"""What a compiled `paper` run asks of an H100, counted without one: launches, and bytes moved.

Each piece is traced on the CPU. Its graphs are then given imaginary CUDA tensors, and Inductor
schedules them as it would for the card. This leans on PyTorch's internals, as of 2.16.
"""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import measure  # noqa: F401
import torch
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

import mcts_kernel
from bench import filled_trainer
from tcsr_lib import config
from tcsr_lib.system.speed import Speed

SPEED = Speed(channels_last=True, bf16=True, folded=True)
CUDA = torch.device("cuda:0")
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65_536, 2048, 1024, 32)


def schedule(original: Any) -> list[int]:
    """The bytes that each launch of a traced graph would read and write."""
    graph = copy.deepcopy(original)
    graph.graph.output_node().meta = original.graph.output_node().meta
    for node in graph.graph.nodes:
        node.args, node.kwargs = tree_map_only(
            torch.device, lambda _: CUDA, (node.args, node.kwargs)
        )
    graph.recompile()
    traced = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with mode, V.set_fake_mode(mode), torch._guards.tracing(None), torch.no_grad():
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA) for x in traced
        ]
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph)
        lowering = GraphLowering(graph, inputs, mode.shape_env)
        with V.set_graph_handler(lowering), V.set_debug_handler(mock.Mock()):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            nodes = scheduler.Scheduler(lowering.operations).nodes
            return [size for node in nodes if (size := node.get_read_write_buffers_sizes())]


def getitem(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    if tensor.is_cuda and isinstance(index, int):
        return tensor.select(0, index)
    return torch.Tensor.__getitem__(tensor, index)


def count(title: str, call: Callable[[Any], Any], with_bytes: bool = True) -> None:
    """`call` is given a function to compile with. It is stopped before anything compiled runs."""
    sizes = []

    def note(graph: Any, *_: Any, **__: Any) -> Any:
        sizes.extend(schedule(graph))
        return mock.Mock(side_effect=InterruptedError)

    backend = functools.partial(compile_fx.compile_fx, inner_compile=note)
    with (
        # These methods of a CUDA tensor need a CUDA build of torch, and their operators do not.
        mock.patch.object(FakeTensor, "__getitem__", getitem),
        mock.patch.object(FakeTensor, "copy_", lambda *args: torch.ops.aten.copy_(*args)),
        autograd_config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        mock.patch.object(DeviceProperties, "create", return_value=H100),
        mock.patch.object(scheduler, "has_triton", return_value=True),
        contextlib.suppress(InterruptedError),
    ):
        call(functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False))
    moved = f"{sum(sizes) / 1e9:>8.2f} GB" if with_bytes else ""
    print(f"{title:<32}{len(sizes):>6} launches{moved}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    trainer = filled_trainer(config.preset("paper", tcsr=True, steps=10_000), SPEED)
    batch = trainer.sample()
    # Inductor counts a whole array where only some rows are touched, so some bytes would mislead.
    count("sampling", lambda compile: compile(trainer.sample)(), with_bytes=False)
    with SPEED.autocast("cpu"):
        count("losses and gradients", lambda compile: compile(trainer.learner)(batch))
    count("priorities", lambda compile: compile(trainer.prioritise)(batch, batch.weight), False)

    model = trainer.target.model
    root = model.observe(trainer.replay.observations(0, 1))
    roots = [x.repeat_interleave(2048, 0) for x in (root.latent, root.memory, root.logits)]
    search = functools.partial(mcts_kernel.search, simulations=50, discount=0.99, horizon=5)
    count("a simulation's `expand`", lambda c: search(model.imagine, *roots, compile=c), False)


if __name__ == "__main__":
    main()
