"""Real processes that are killed, interrupted, short of disk or doubled. They are forked, so they start at once."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ale_py import AtariVectorEnv
from checks import outcome
from fakes import Catch

import config
import train
from run_folder import RunFolder

FORK = multiprocessing.get_context("fork")
SHORT = "--game Pong --preset smoke --device cpu --steps 40 --updates 6 --target-every 2 --checkpoint-every 2"
SHORT += " --log-every 1 --unroll 1 --simulations 2 --dataset-steps 60 --dataset-games 2 --window-steps 30"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, emulate):
    emulate(Catch)
    monkeypatch.chdir(tmp_path)


def start(arguments, prepare=bool):
    def child():
        sys.stderr = sys.stdout
        prepare()
        try:
            train.main(f"{SHORT} {arguments}".split())
        except SystemExit as stop:
            ending.put(stop.code)
        else:
            ending.put(0)

    ending, process = FORK.SimpleQueue(), FORK.Process(target=child)
    gc.freeze()  # a child that freed an inherited emulator would abort, because its threads are not forked
    process.start()
    gc.unfreeze()
    return lambda: process.join() or (process.exitcode if ending.empty() else ending.get())


def command(arguments, prepare=bool):
    """How the process ends: with 0, a status, a message, or minus the signal that killed it."""
    return start(arguments, prepare)()


def at_calls(owner, name, action, *numbers):
    """Have `action` happen just before some calls of a function, counted from 1."""
    original, count = getattr(owner, name), itertools.count(1)

    def watched(*args, **options):
        if next(count) in numbers:
            action(*args)
        return original(*args, **options)

    setattr(owner, name, watched)


def assert_ends_like_an_unbroken_run(arguments=""):
    train.main(f"{SHORT} {arguments} --out whole/run".split())
    assert command(f"{arguments} --out run") == 0
    assert outcome("run") == outcome("whole/run")


def test_a_child_leaves_alone_the_emulators_of_earlier_tests(request):
    def collect():
        with ThreadPoolExecutor() as pool:  # its thread takes over the stack of one of the emulator's
            pool.submit(int)
        gc.collect()

    gc.disable()
    request.addfinalizer(gc.enable)
    garbage = [AtariVectorEnv("pong", num_envs=2)]
    garbage.append(garbage)
    del garbage
    assert command("--out run", collect) == 0


@pytest.mark.slow
@pytest.mark.parametrize("arguments, least", [("", 4), ("--xtra --sources Qbert", 12)])
def test_sigkill_in_and_between_the_writes_of_every_stage(arguments, least):
    def kill(descriptor):
        if kills % 2 and os.readlink(f"/proc/self/fd/{descriptor}").endswith(".part"):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)  # as if it had come in the middle
        signal.raise_signal(signal.SIGKILL)

    train.main(f"{SHORT} --out warm".split())  # so that the children need import nothing
    kills = 0
    while status := command(f"{arguments} --out run", lambda: at_calls(os, "fsync", kill, 1 + kills % 5)):  # noqa: B023
        assert status == -signal.SIGKILL and kills < 200
        kills += 1
    assert kills >= least
    assert_ends_like_an_unbroken_run(arguments)


@pytest.mark.parametrize("writes", [(2,), (3, 4)])  # the first checkpoint; a later one, and that of the stop
def test_ctrl_c_inside_a_write(writes):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    assert command("--out run", lambda: at_calls(Path, "replace", interrupt, *writes)) == 130
    assert not list(Path().rglob("*.part")) and (writes == (2,) or RunFolder("run").checkpoint()["update"] == 2)
    assert_ends_like_an_unbroken_run()


@pytest.mark.parametrize("name, kept", [("checkpoint.pt", 2), ("snapshots/3.pt", 2), ("result.json", 6)])
def test_a_full_disk_gets_one_line_and_keeps_the_last_checkpoint(name, kept):
    def fill(_):
        Path("run/snapshots").mkdir()
        Path(f"run/{name}.part").symlink_to("/dev/full")

    message = command("--out run", lambda: at_calls(train.Trainer, "learn", fill, 3))
    assert message == f"error: cannot write run/{name}: [Errno 28] No space left on device"
    assert RunFolder("run").checkpoint()["update"] == kept
    assert_ends_like_an_unbroken_run()


def test_a_log_line_torn_by_a_full_disk_is_written_again():
    def fill(_):
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run/metrics.jsonl") + 30,) * 2)

    assert "cannot write run/metrics.jsonl" in command("--out run", lambda: at_calls(train.Trainer, "learn", fill, 3))
    assert not Path("run/metrics.jsonl").read_text().endswith("\n") and len(RunFolder("run").lines()) == 2
    assert_ends_like_an_unbroken_run()


def test_the_second_of_two_commands_is_refused():
    running, refused = FORK.Event(), FORK.Event()
    first = start("--out run", lambda: at_calls(train.Trainer, "learn", lambda _: running.set() or refused.wait(60), 4))
    assert running.wait(60)
    second = command("--out run")
    refused.set()
    assert (first(), second) == (0, "error: another command is working in run")
    assert_ends_like_an_unbroken_run()


def test_a_paper_checkpoint_is_under_150_megabytes(monkeypatch):
    """With 18 actions, every option, a full replay and the optimisers' state."""
    cfg = config.preset("paper", tcsr=True, decoder=True, all_actions=True)
    monkeypatch.setattr(config.Config, "frame_shape", (3, 96, 1))  # frames are not saved, so spare their memory
    monkeypatch.setattr("atari.channels_first", lambda frames: torch.zeros(4, 3, 96, 1, dtype=torch.uint8))
    trainer = train.Trainer(cfg, train.Speed())
    for weight in trainer.learner.parameters():
        weight.grad = torch.ones_like(weight)
    for optimiser in trainer.optimisers:
        optimiser.step()
    torch.save(trainer.state(), "checkpoint.pt")
    assert 80e6 < os.path.getsize("checkpoint.pt") < 150e6
