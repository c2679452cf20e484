"""Where the speed comes from: wrappers around the other files' networks and functions.

They change only rounding, so the method reads the same without them.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tcsr import Dynamics, Motion, in_eights
from tcsr_lib.config import Config, UserError
from tcsr_lib.system import machine, terminal

Weights = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Speed:
    """The techniques in use. With none, it is plain float32 PyTorch."""

    channels_last: bool = False
    bf16: bool = False
    folded: bool = False  # layers that can be one are made one: see `Folded` and `MotionConv`
    fused: bool = False  # the optimiser is one kernel
    kernel: bool = False  # the search uses Triton
    compiled: bool = False
    captured: bool = False  # searches and updates replay as CUDA graphs

    @staticmethod
    def choose(cfg: Config) -> "Speed":
        cuda = cfg.device == "cuda"
        kernel = cfg.search == "triton" or (cfg.search == "auto" and cuda)
        graphs = cfg.compile and cuda  # on a CPU, compiling would need a C++ compiler
        machine.check(cuda, needs_triton=kernel or graphs)
        bf16 = cfg.precision == "bf16"
        if cfg.precision == "auto":
            bf16 = machine.has_fast_bf16(cuda) and not cfg.features
        return Speed(
            channels_last=True,
            bf16=bf16,
            folded=cfg.compile,
            fused=cfg.compile,
            kernel=kernel,
            compiled=graphs,
            captured=graphs,
        )

    @property
    def fixed_shapes(self) -> bool:
        return self.compiled or self.captured

    def place[Net: nn.Module](self, net: Net, device: str) -> Net:
        if self.folded and device == "cpu":
            for module in list(net.modules()):
                match list(module.children()):
                    case [Motion() as motion, nn.Sequential() as first, *_]:
                        if isinstance(module, nn.Sequential) and type(first[0]) is nn.Conv2d:
                            module[0] = nn.Identity()
                            first[0] = MotionConv(motion, first[0])
        if self.compiled:
            for name, module in list(net.named_modules()):
                if type(module) is nn.Conv2d and module.in_channels % 8 and module.groups == 1:
                    net.set_submodule(name, PaddedConv(module))
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return net.to(device=device, memory_format=layout)  # type: ignore[call-overload]

    def autocast(self, device: str) -> torch.autocast:
        # With its cache on, a no_grad pass can leave detached weights for one that needs gradients.
        kind = "cuda" if device == "cuda" else "cpu"
        return torch.autocast(kind, torch.bfloat16, self.bf16, cache_enabled=False)

    def freeze[Net: nn.Module](self, net: Net) -> Net:
        """A copy for inference, to be filled by `load`. With bf16 weights, no call casts them."""
        frozen = copy.deepcopy(net)
        for name, module in list(frozen.named_modules()) if self.folded else []:
            if isinstance(module, Dynamics):
                # Fast convolutions take their inputs in eights, so add planes of zeros.
                mix: Any = module.mix[0]
                idle = -mix.in_channels % 8
                module.codes = nn.Buffer(F.pad(module.codes, (0, idle)), persistent=False)
                mix.weight = nn.Parameter(F.pad(mix.weight, (0, 0, 0, 0, 0, idle)))
            match list(module) if isinstance(module, nn.Sequential) else []:
                case [
                    nn.Conv2d() | nn.Linear() as layer,
                    nn.BatchNorm2d(affine=True, track_running_stats=True) as norm,
                ]:
                    frozen.set_submodule(name, Folded(layer, norm.eps))
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        return frozen.to(dtype).eval().requires_grad_(False)

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        if not self.compiled:
            return function
        prepare_to_compile()
        # Each game's actions and each batch size need a version, and Dynamo would stop at eight.
        limits = dict(recompile_limit=10**6, accumulated_recompile_limit=10**6)
        compiled = torch.compile(function, fullgraph=True, dynamic=False)
        return cast(Function, torch._dynamo.config.patch(limits)(compiled))

    def capture[Function: Callable[..., Any]](self, function: Function) -> Function:
        return cast(Function, Captured(function)) if self.captured else function

    def release(self, function: Callable[..., Any]) -> None:
        """Free a captured function's graph. Its next calls warm up and capture anew."""
        if isinstance(function, Captured):
            function.calls = 0
            function.graph = torch.cuda.CUDAGraph()


@functools.cache
def prepare_to_compile() -> None:
    """PyTorch would keep compiled code in the temporary folder, which a reboot or a job loses."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == os.path.abspath(default_cache_dir()):  # the user has chosen no other
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "tcsr")
    warnings.filterwarnings("ignore", r"\s*Online softmax")  # a note for PyTorch's developers
    terminal.say(
        "Compiling. The first time, expect 3 to 5 minutes with no progress shown."
        f" The code is kept in {cache_dir()}, so later starts are quick."
    )


class MotionConv(nn.Conv2d):
    """`Motion` and the convolution after it, as one layer.

    Both are linear, so the changes can be taken of the few weights, and not of the many pixels.
    """

    def __init__(self, motion: Motion, layer: nn.Conv2d) -> None:
        vars(self).update(vars(layer))  # its weights, stride and padding
        self.motion = motion

    @torch.autocast("cpu", enabled=False)  # in bf16, a still background would not cancel
    def forward(self, stack: Tensor) -> Tensor:
        matrix = self.motion(torch.eye(self.in_channels).to(stack.device))
        weight = torch.einsum("ochw,ic->oihw", self.weight.float(), matrix)
        bias = None if self.bias is None else self.bias.float()
        # With so few channels, a convolution is quicker if it is not channels-last.
        planes = self._conv_forward(stack.float(), weight.contiguous(), bias)
        return planes.to(stack.dtype, memory_format=torch.channels_last)


class PaddedConv(nn.Conv2d):
    """A convolution that pads its own input, which compiled code does while making that input.

    Left to cuDNN, the padding would be another copy of it.
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        vars(self).update(vars(layer))  # its weights, stride and padding

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(in_eights(x), in_eights(self.weight), self.bias)


class Folded(nn.Sequential):
    """A frozen layer that does its BN's work too. Out of training, BN only scales and shifts."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, eps: float) -> None:
        layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))
        super().__init__(layer)
        self.eps = eps


def load(frozen: nn.Module, weights: Weights) -> None:
    """Copy an ordinary network's weights into a frozen one: in place, for its CUDA graph."""
    weights = dict(weights)
    for name, module in frozen.named_modules():
        if isinstance(module, Folded):
            layer = f"{name}.0."
            norm = f"{name}.1."
            scale = weights[norm + "weight"] * (weights[norm + "running_var"] + module.eps).rsqrt()
            centred = weights.get(layer + "bias", 0) - weights[norm + "running_mean"]
            scaled = weights[layer + "weight"].movedim(0, -1) * scale
            weights[layer + "weight"] = scaled.movedim(-1, 0)
            weights[layer + "bias"] = centred * scale + weights[norm + "bias"]
    for name, tensor in frozen.state_dict().items():
        used = tuple(map(slice, weights[name].shape))  # all but the dynamics' planes of zeros
        tensor[used] = weights[name]


class Captured:
    """A function from tensors to a tuple of tensors that, once warm, replays as one CUDA graph."""

    WARM_UP = 3  # calls. They are the caller's own, so no update is made unasked
    alive: "weakref.WeakSet[Captured]" = weakref.WeakSet()

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()

        # PyTorch hands out 32 streams in rotation. A graph that is destroyed frees its stream's
        # cuBLAS workspace, even if another graph uses it (pytorch/pytorch#193402).
        gc.collect()
        taken = [other.stream for other in self.alive]
        for _ in range(32):
            self.stream: torch.cuda.Stream = torch.cuda.Stream()
            if self.stream not in taken:
                self.alive.add(self)
                return
        raise UserError(f"{len(taken)} CUDA graphs are alive, and no stream is left: drop some")

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.calls += 1
        if self.calls <= self.WARM_UP:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*inputs)
            torch.cuda.synchronize()
        else:
            if self.calls == self.WARM_UP + 1:
                gc.collect()  # an old graph that was freed during a capture would spoil it
                self.inputs = [tensor.clone() for tensor in inputs]
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.outputs = self.function(*self.inputs)
            for fixed, tensor in zip(self.inputs, inputs, strict=True):
                fixed.copy_(tensor)
            self.graph.replay()
        return tuple(tensor.clone() for tensor in self.outputs)  # the next replay overwrites them


class Lane:
    """A second queue of work for a GPU, which goes on beside whatever waits in the first.

    Acting is thousands of tiny operations in a row, which leave a GPU almost idle. It reads nothing
    that an update writes, so in a lane it can share the GPU with the updates before it.
    """

    def __init__(self, speed: Speed, device: str) -> None:
        self.used = False
        self.stream = None
        if speed.captured and device == "cuda":
            self.stream = torch.cuda.Stream(priority=-1)  # its operations go first

    def catch_up(self) -> None:
        """Make the lane wait for all that is queued so far, because it will read the results."""
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """What is queued within this goes into the lane. What is queued later waits for it."""
        if not self.stream:
            yield
            return
        if not self.used:  # the first frames and weights may still be in the other queue
            self.catch_up()
            self.used = True
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)
