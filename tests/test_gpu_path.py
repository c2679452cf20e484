"""Whole commands on the GPU's path, with stand-ins for the card.

Each check is shown a fault that it must catch.
"""

import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils._python_dispatch import TorchDispatchMode

import eval as evaluation
import mcts_kernel
import tcsr
import train
from checks import outcome, refusal
from fakes import Catch, make_model, tiny, trainer_at
from no_gpu import Card, Graph, use_graphs
from tcsr_lib import config
from tcsr_lib.planner import Planner
from tcsr_lib.replay import Replay
from tcsr_lib.run.clock import Moment
from tcsr_lib.run.flags import read_command
from tcsr_lib.system import machine, speed
from tcsr_lib.system.speed import Captured, Speed

# The paper's networks, BN and optimiser, small. Every schedule moves, and every graph is replayed.
RUN = "--game Alien --tcsr --preset smoke --precision fp32 --encoder residual"
RUN += " --no-one-hot-actions --optimiser sgd"
RUN += " --batch-norm per_step --frame-size 16 --unroll 2 --simulations 2 --batch-size 8"
RUN += " --steps 48 --updates 8"
RUN += " --acting-every 2 --target-every 3 --sweep-batch 12 --log-every 2 --snapshots 1"
RUN += " --eval-episodes 3"
XTRA = " --xtra --sources Pong --decoder --dataset-steps 48 --dataset-games 2 --window-steps 24"
GUMBEL = " --gumbel --considered 2 --simulations 3 --eval-every 3"
GUMBEL += " --value-target improved --first-discount 0.5 --first-td-steps 8 --detours 0.3"
GUMBEL += " --stored-latents --replacement --absorbing --first-target-every 1"
GUMBEL += " --encoder pooled --head-max --lstm-size 0 --uniform-share 0.1 --on-policy"
GUMBEL += " --light-dynamics"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, emulate):
    emulate(Catch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config.Config, "measurement_at", lambda self, update: (int(update == 1), 1))


def command(flags):
    train.main(f"{RUN} {flags}".split())


def stop_at(update, monkeypatch):
    """Have the run in the folder `run` reach its time limit there, once."""
    run = train.Trainer.run

    def stopping(trainer, session):
        if session.folder.path.name == "run" and trainer.update < update:
            session.deadline.passed = lambda: trainer.update == update
        run(trainer, session)

    monkeypatch.setattr(train.Trainer, "run", stopping)


# CUDA graphs.


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["--eval-every 3", XTRA + " --optimiser adamw", "--updates 16 --batch-norm-share 0.5", GUMBEL],
    ids=["online", "xtra", "frozen BN", "Gumbel"],
)
def test_commands_through_graphs_give_the_eager_bits(flags, monkeypatch):
    command(f"{flags} --device cpu --out eager/run")
    use_graphs(monkeypatch)
    stop_at(2, monkeypatch)
    for _ in range(2):
        command(f"{flags} --device cpu --out graphs/run")
    assert Graph.replays >= 15
    for result in Path("eager").glob("*/result.json"):
        assert outcome(Path("graphs", result.parent.name)) == outcome(result.parent)


def test_a_graph_would_show_a_frozen_host_number(monkeypatch):
    command("--device cpu --out eager")
    use_graphs(monkeypatch)
    monkeypatch.setattr(
        train.Trainer,
        "sample",
        lambda t: t.replay.sample(8, torch.full((), t.cfg.beta_at(t.update))),
    )
    command("--device cpu --out graphs")
    eager = outcome("eager")["log"]
    graphs = outcome("graphs")["log"]
    # It was captured at the fourth update.
    assert eager[:2] == graphs[:2]
    assert eager[2:] != graphs[2:]


def test_live_graphs_never_share_a_stream(monkeypatch):
    use_graphs(monkeypatch)
    monkeypatch.setattr(speed.gc, "collect", bool)
    monkeypatch.setattr(Captured, "alive", type(Captured.alive)())
    lasting = [Captured(bool) for _ in range(3)]
    assert {Captured(bool).stream for _ in range(70)} == set(range(32)) - {
        graph.stream for graph in lasting
    }
    with pytest.raises(config.UserError, match="32 CUDA graphs are alive"):
        lasting += (Captured(bool) for _ in range(30))


# Devices.


@pytest.fixture
def card(monkeypatch):
    fakes = dict(
        is_available=lambda: True,
        synchronize=bool,
        get_device_name=lambda: "a stand-in",
        _lazy_init=bool,
        Event=lambda **_: Moment(),
    )
    fakes |= dict(mem_get_info=lambda: [10**10], is_bf16_supported=lambda **_: False)
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(
        torch.optim.Optimizer, "_accelerator_graph_capture_health_check", bool, raising=False
    )
    monkeypatch.setattr(Speed, "choose", lambda cfg: Speed(channels_last=True, folded=True))
    monkeypatch.setattr(torch.Tensor, "__deepcopy__", lambda tensor, memo: tensor.clone())
    # Its cache cannot tell them apart.
    monkeypatch.setattr(mcts_kernel, "halving", mcts_kernel.halving.__wrapped__)
    with Card():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", GUMBEL], ids=["paper", "Gumbel"])
def test_no_command_mixes_devices(flags, card, monkeypatch, capsys):
    stop_at(2, monkeypatch)
    for _ in range(2):
        command(XTRA + flags + " --eval-every 5 --out run")
    evaluation.main(["run", "--tree", "tree.png", "--at", "1", "--episodes", "2"])
    printed = capsys.readouterr()
    assert "after 8 of 8 updates" in printed.out
    assert '"device": "cuda"' in Path("run/config.json").read_text()
    warned = "this GPU has no bf16" in printed.err and "--preset quick" in printed.err
    assert warned == ("pooled" not in flags)


def test_a_tensor_left_on_the_host_would_be_caught(card, monkeypatch):
    monkeypatch.setattr(
        Replay, "policy_targets", lambda self, steps, _: torch.zeros(*steps.shape, len(self.legal))
    )
    with pytest.raises(RuntimeError, match="mixes the card's tensors"):
        command("--out run")


# Compilation.


@pytest.fixture
def versions(monkeypatch):
    """Commands compile, without generating code.

    Gives how many versions there are of each compiled function.
    """
    choose = Speed.choose
    monkeypatch.setattr(
        Speed, "choose", lambda cfg: dataclasses.replace(choose(cfg), compiled=True)
    )
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    torch.compiler.reset()
    functions = tcsr.Model.observe, mcts_kernel.expand, tcsr.Learner.forward
    yield lambda: [len(_debug_get_cache_entry_list(function.__code__)) for function in functions]
    torch.compiler.reset()


@pytest.mark.slow
def test_a_run_compiles_once_for_each_batch_size(versions):
    command("--device cpu --eval-every 3 --out run")
    evaluation.main(["run", "--device", "cpu"])
    assert versions() == [3, 3, 1]  # acting, sweeps and evaluations


@pytest.mark.slow
def test_a_changing_host_number_would_be_counted(versions, monkeypatch):
    trainer = trainer_at(0, tiny(simulations=1, frame_size=16))
    for horizon in 1, 2:
        trainer.acting.cfg = dataclasses.replace(trainer.cfg, horizon=horizon)
        trainer.acting(trainer.replay.observations(0, 4), trainer.replay.legal)
    assert versions() == [1, 2, 0]


@pytest.mark.slow
@torch._dynamo.config.patch(recompile_limit=1)
def test_more_kinds_of_game_than_dynamos_limit(versions):
    cfg = tiny(simulations=1, frame_size=16)
    for actions in 3, 4:
        planner = Planner(cfg, Speed.choose(cfg), make_model(cfg, actions))
        planner(torch.zeros(2, 4, 16, 16, dtype=torch.uint8), torch.ones(actions, dtype=torch.bool))
    assert versions() == [2, 2, 0]


# The kernel's launch.

LAUNCH = """
import sys, types, torch, triton, mcts_kernel
from triton.backends.compiler import GPUTarget

kernel, built = mcts_kernel._advance, []
if sys.argv[1:] == ["fault"]:  # the interpreter lets this pass
    kernel._unsafe_update_src(kernel.src.replace("PADDED_A)[None", "A)[None"))
def build(self, grid):
    return lambda *a, **k: built.append(self.warmup(*a, grid=grid, **k))
type(kernel).__getitem__ = build
torch.Tensor.is_cuda = True
for capability, actions, trees in (75, 4, 1), (89, 6, 4), (90, 18, 2048):
    target = GPUTarget("cuda", capability, 32)
    stub = dict(get_current_device=lambda: capability, get_current_stream=int)
    stub |= dict(get_current_target=lambda: target)
    triton.runtime.driver.set_active(types.SimpleNamespace(**stub))
    tree = mcts_kernel.plant(51, torch.ones(actions, trees, dtype=torch.bool), None)
    for rule in mcts_kernel.PUCT(), mcts_kernel.Gumbel(actions // 3):
        for leaf in 0, 1, 16:
            mcts_kernel.advance_kernel(tree, leaf, rule, 0.99, 5)
        assert built[-1].asm["cubin"].startswith(b"\\x7fELF")
        assert f".target sm_{capability}" in built[-1].asm["ptx"]
print(len(set(map(id, built))))
"""


@pytest.mark.slow
def test_the_kernels_launch_builds_once_for_each_card_and_search(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    options = dict(env=environment, cwd=Path(train.__file__).parent, capture_output=True, text=True)
    sound, faulty = (
        subprocess.run([sys.executable, "-c", LAUNCH, case], **options)
        for case in ("sound", "fault")
    )
    assert sound.stdout == "6\n", sound.stderr
    assert "power of 2" in faulty.stderr


# What the machine lacks.


@pytest.mark.parametrize("lacking", ["a C compiler", "Python.h"])
def test_what_triton_needs_is_named(monkeypatch, lacking):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CC", sys.executable if lacking == "Python.h" else "no-such-compiler")
    monkeypatch.setattr("sysconfig.get_path", lambda name: ".")
    assert f"Triton needs {lacking}" in refusal(train.main, ["--game", "Pong", "--no-compile"], ".")
    assert not Speed.choose(tiny(device="cuda", compile=False, search="plain")).kernel


@pytest.mark.parametrize(
    "build, remedy", [("13.0", "a driver for CUDA 13.0"), (None, "a CUDA build of torch")]
)
def test_a_card_that_cannot_be_used_is_named(monkeypatch, capsys, build, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(machine, "Path", lambda _: Path())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.default_device() == "cpu" and not capsys.readouterr().err
    Path("nvidia0").touch()
    assert read_command(["--game", "Pong"])[0].preset == "quick"
    assert remedy in capsys.readouterr().err
    assert remedy in refusal(train.main, ["--game", "Pong", "--device", "cuda"], ".")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not machine.unusable_card()


def test_an_unfused_update_reads_no_number_back():
    class Counting(TorchDispatchMode):
        reads = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.reads += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    trainer = trainer_at(1, tiny(optimiser="sgd", compile=False))
    with Counting() as counting:
        trainer.learn()
        trainer.beta.item()
    assert counting.reads == 1
