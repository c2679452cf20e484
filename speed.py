"""Where the speed comes from: wrappers around the other files' networks and functions. They change only rounding."""

import copy
import ctypes
import dataclasses
import functools
import gc
import importlib.util
import os
import platform
import shutil
import sysconfig
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import terminal
from config import Config, UserError
from tcsr import Dynamics, Motion

Net = TypeVar("Net", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])
Weights = dict[str, Tensor]
BN_EPSILON = 1e-5  # PyTorch's default


@dataclasses.dataclass(frozen=True)
class Speed:
    """The techniques in use. With none, it is plain float32 PyTorch. benchmarks/bench.py adds them one by one."""

    channels_last: bool = False
    bf16: bool = False
    folded: bool = False  # a frozen network's BN is folded into the layer before, and `Motion` into the layer after
    fused: bool = False  # the optimiser is one kernel
    kernel: bool = False  # the search uses Triton
    compiled: bool = False
    captured: bool = False  # searches and updates replay as CUDA graphs

    @staticmethod
    def choose(cfg: Config) -> "Speed":
        cuda = cfg.device == "cuda"
        kernel = cfg.search == "triton" or (cfg.search == "auto" and cuda)
        if cuda and not torch.cuda.is_available():
            raise UserError(f"--device cuda was asked for, but {unusable_card() or 'PyTorch finds no GPU'}")
        if (kernel or (cfg.compile and cuda)) and (lacking := triton_lacks(cuda)):
            raise UserError(f"{lacking}: install it, or pass --search plain --no-compile")
        if kernel and not cuda and os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("--search triton needs a GPU, or TRITON_INTERPRET=1 in the environment")
        bf16 = has_fast_bf16(cuda) and not cfg.features if cfg.precision == "auto" else cfg.precision == "bf16"
        fast, graphs = cfg.compile, cfg.compile and cuda  # on a CPU, compiling would need a C++ compiler
        return Speed(True, bf16, folded=fast, fused=fast, kernel=kernel, compiled=graphs, captured=graphs)

    def place(self, net: Net, device: str) -> Net:
        for encoder in net.modules() if self.folded and device == "cpu" else []:
            if isinstance(encoder, nn.Sequential) and isinstance(motion := encoder[0], Motion):
                layer = encoder.get_submodule("1.0")
                encoder[0], layer.forward = nn.Identity(), functools.partial(convolve_motion, layer, motion)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return net.to(device=device, memory_format=layout)  # type: ignore[call-overload]

    def autocast(self, device: str) -> torch.autocast:
        # With its cache on, a no_grad pass can leave detached weights for the pass that needs gradients.
        return torch.autocast("cuda" if device == "cuda" else "cpu", torch.bfloat16, self.bf16, cache_enabled=False)

    def freeze(self, net: Net) -> Net:
        """A copy for inference, to be filled by `load`. It holds bf16 weights, so no call has to cast them."""
        frozen = copy.deepcopy(net)
        for name, module in list(frozen.named_modules()):
            match list(module.children()) if self.folded and isinstance(module, nn.Sequential) else []:
                case [nn.Conv2d() | nn.Linear() as layer, nn.BatchNorm2d() | nn.BatchNorm1d()]:
                    layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))
                    frozen.set_submodule(name, nn.Sequential(layer))
        for dynamics in (module for module in frozen.modules() if self.folded and isinstance(module, Dynamics)):
            mix = cast(nn.Conv2d, dynamics.mix[0])
            idle = -mix.in_channels % 8  # planes of zeros: fast convolutions take their inputs in eights
            dynamics.codes = nn.Buffer(F.pad(dynamics.codes, (0, idle)), persistent=False)
            mix.weight = nn.Parameter(F.pad(mix.weight, (0, 0, 0, 0, 0, idle)))
        return frozen.to(torch.bfloat16 if self.bf16 else torch.float32).eval().requires_grad_(False)

    def compile(self, function: Function) -> Function:
        if not self.compiled:
            return function
        # Each game's actions and each batch size need a version of their own, and Dynamo would stop at eight.
        any_number = torch._dynamo.config.patch(recompile_limit=10**6, accumulated_recompile_limit=10**6)
        return cast(Function, any_number(torch.compile(function, fullgraph=True, dynamic=False)))

    def capture(self, function: Function) -> Function:
        return cast(Function, Captured(function)) if self.captured else function

    def release(self, function: Callable[..., Any]) -> None:
        """Drop a captured function's graph, and so free its memory. Its next calls warm up and capture anew."""
        if isinstance(function, Captured):
            function.calls, function.graph = 0, torch.cuda.CUDAGraph()


@torch.autocast("cpu", enabled=False)  # in bf16, a still background would not cancel
def convolve_motion(layer: Any, motion: Motion, stack: Tensor) -> Tensor:
    """`layer(motion(stack))`. Both are linear, so the changes can be taken of the few weights, not the many pixels."""
    weight = torch.einsum("ochw,ic->oihw", layer.weight.float(), motion(torch.eye(stack.shape[1]).to(stack.device)))
    bias = None if layer.bias is None else layer.bias.float()
    planes = F.conv2d(stack.float(), weight.contiguous(), bias, layer.stride)  # channels-last is slow for so few
    return planes.to(stack.dtype, memory_format=torch.channels_last)


def load(frozen: nn.Module, weights: Weights) -> None:
    """Copy an ordinary network's weights into a frozen one: in place, so that its CUDA graph sees them."""
    weights, wanted = dict(weights), frozen.state_dict()
    for name in weights.keys() - wanted.keys():
        if name.endswith(".1.running_var"):  # of a folded BN, which is a scale and a shift of the layer before
            at = name.removesuffix("1.running_var")
            scale = weights[at + "1.weight"] * (weights[name] + BN_EPSILON).rsqrt()
            bias = weights.get(at + "0.bias", 0) - weights[at + "1.running_mean"]
            weights[at + "0.weight"] = (weights[at + "0.weight"].movedim(0, -1) * scale).movedim(-1, 0)
            weights[at + "0.bias"] = bias * scale + weights[at + "1.bias"]
    for name, tensor in wanted.items():  # the dynamics' idle planes stay as they are
        tensor[tuple(map(slice, weights[name].shape))] = weights[name]


class Captured:
    """A function from tensors to a tuple of tensors that, once warm, replays as one CUDA graph."""

    WARM_UP = 3  # calls. They are the caller's own, and capturing runs nothing, so no update is made unasked
    alive: "weakref.WeakSet[Captured]" = weakref.WeakSet()

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function, self.calls = function, 0
        # PyTorch hands out 32 streams in rotation, and a graph that is destroyed frees its stream's cuBLAS workspace,
        # from under any other graph that has the stream (pytorch/pytorch#193402).
        gc.collect()
        taken = [other.stream for other in self.alive]
        free = (stream for stream in (torch.cuda.Stream() for _ in range(32)) if stream not in taken)
        if (stream := next(free, None)) is None:
            raise UserError(f"{len(taken)} CUDA graphs are alive, and each needs a stream of its own: drop some")
        self.stream: torch.cuda.Stream = stream
        self.graph = torch.cuda.CUDAGraph()
        self.alive.add(self)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self.calls += 1
        if self.calls <= self.WARM_UP:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*inputs)
            torch.cuda.synchronize()
        else:
            if self.calls == self.WARM_UP + 1:
                gc.collect()  # an old graph freed in the middle of a capture would spoil it
                self.inputs = [tensor.clone() for tensor in inputs]
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.outputs = self.function(*self.inputs)
            for fixed, tensor in zip(self.inputs, inputs, strict=True):
                fixed.copy_(tensor)
            self.graph.replay()
        return tuple(tensor.clone() for tensor in self.outputs)  # the next replay overwrites them


def triton_lacks(cuda: bool) -> str:
    """On a GPU, Triton builds a small C module to launch each kernel with."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if cuda and not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, such as gcc"
    missing = cuda and not Path(sysconfig.get_path("include"), "Python.h").exists()
    return "Triton needs Python.h, from a package such as python3-dev" if missing else ""


def unusable_card() -> str:
    """What to install, if PyTorch finds no GPU in a machine that has one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(Path("/dev").glob("nvidia[0-9]*")):
        return ""
    cuda = torch.version.cuda
    remedy = f"a driver for CUDA {cuda}, or a torch built for the CUDA that nvidia-smi shows"
    return f"this machine has a GPU that PyTorch cannot use: install {remedy if cuda else 'a CUDA build of torch'}"


def default_device() -> str:
    if not torch.cuda.is_available() and (problem := unusable_card()):
        terminal.warn(f"computing on the CPU, because {problem}")
    return "cuda" if torch.cuda.is_available() else "cpu"


def has_fast_bf16(cuda: bool) -> bool:
    if cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def tune_process() -> None:
    """Settings for the whole process, so only a command's `main` should call this."""
    torch.backends.cudnn.benchmark = True  # shapes are fixed: find the best convolution for each, once
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD: malloc keeps the memory that is freed
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: or each large tensor would be mapped afresh, with page faults


def free_memory() -> None:
    """Give back what a finished run holds. Its objects refer to each other, so they linger until they are collected."""
    gc.collect()
    torch.cuda.empty_cache()  # or the card would still count it as used


def hardware(device: str) -> str:
    cpu, threads = torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads()
    return torch.cuda.get_device_name() if device == "cuda" else f"{cpu}, {threads} thread{'s' * (threads > 1)}"
