import gc
import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

# The tests' tensors are tiny, so a second core is better spent on a second test.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell's background job starts with Ctrl-C ignored, and would pass that on to the commands that
# the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each stage of XTRA collects garbage.

    That need not look through all of PyTorch, nor what earlier tests keep.
    """
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def emulate(monkeypatch):
    """Put a fake from fakes.py in the emulator's place."""
    return lambda fake: monkeypatch.setattr("tcsr_lib.envs.atari.AtariVectorEnv", fake)
