"""What this machine has, and what it lacks."""

import ctypes
import gc
import importlib.util
import os
import platform
import shutil
import sysconfig
from pathlib import Path

import torch

from tcsr_lib.config import UserError
from tcsr_lib.system import terminal


def check(cuda: bool, needs_triton: bool) -> None:
    if cuda and not torch.cuda.is_available():
        problem = unusable_card() or "PyTorch finds no GPU"
        raise UserError(f"--device cuda was asked for, but {problem}")
    if not needs_triton:
        return
    remedy = "install it, or pass --search plain --no-compile"
    if not importlib.util.find_spec("triton"):
        raise UserError(f"Triton is not installed: {remedy}")
    if not cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("--search triton needs a GPU, or TRITON_INTERPRET=1 in the environment")

    # On a GPU, Triton builds a small C module to launch each kernel with.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if cuda and not any(map(shutil.which, compilers)):
        raise UserError(f"Triton needs a C compiler, such as gcc: {remedy}")
    if cuda and not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UserError(f"Triton needs Python.h, from a package such as python3-dev: {remedy}")


def unusable_card() -> str:
    """What to install, if PyTorch finds no GPU in a machine that has one."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(Path("/dev").glob("nvidia[0-9]*")):
        return ""
    remedy = "a CUDA build of torch"
    if torch.version.cuda:
        remedy = f"a driver for CUDA {torch.version.cuda}, or a torch for the CUDA of nvidia-smi"
    return f"this machine has a GPU that PyTorch cannot use: install {remedy}"


def default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if unusable_card():
        terminal.warn(f"computing on the CPU, because {unusable_card()}")
    return "cpu"


def has_fast_bf16(cuda: bool) -> bool:
    if cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s)"


def tune_process() -> None:
    """Settings for the whole process, so only a command's `main` should call this."""
    torch.backends.cudnn.benchmark = True  # shapes are fixed: find each one's best convolution once
    if platform.libc_ver()[0] == "glibc":
        # Have malloc keep freed memory, or each large tensor would cost page faults.
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX


def free_memory() -> None:
    """Give back what a finished run holds. Its objects refer to each other, so they linger."""
    gc.collect()
    torch.cuda.empty_cache()
