"""Real processes that are killed, interrupted, short of disk or doubled.

They are forked, so they start at once.
"""

import gc
import io
import itertools
import multiprocessing
import os
import resource
import select
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ale_py import AtariVectorEnv

import train
from checks import outcome
from fakes import Catch
from tcsr_lib import config
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import files, terminal

FORK = multiprocessing.get_context("fork")
SHORT = "--game Pong --preset smoke --device cpu --steps 40 --updates 6 --target-every 2"
SHORT += " --checkpoint-every 2"
SHORT += " --log-every 1 --unroll 1 --simulations 2 --dataset-steps 60 --dataset-games 2"
SHORT += " --window-steps 30"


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

    ending = FORK.SimpleQueue()
    process = FORK.Process(target=child)
    # A child that freed an inherited emulator would abort, because its threads are not forked.
    gc.freeze()
    process.start()
    gc.unfreeze()
    return lambda: process.join() or (process.exitcode if ending.empty() else ending.get())


def command(arguments, prepare=bool):
    """How the process ends: with 0, a status, a message, or minus the signal that killed it."""
    return start(arguments, prepare)()


def at_calls(owner, name, action, *numbers):
    """Have `action` happen just before some calls of a function, counted from 1."""
    original = getattr(owner, name)
    count = itertools.count(1)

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
        with (
            ThreadPoolExecutor() as pool
        ):  # its thread takes over the stack of one of the emulator's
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
            half = os.fstat(descriptor).st_size // 2
            os.ftruncate(descriptor, half)  # as if the kill had come in the middle
        signal.raise_signal(signal.SIGKILL)

    train.main(f"{SHORT} --out warm".split())  # so that the children need import nothing
    kills = 0

    def prepare():
        at_calls(os, "fsync", kill, 1 + kills % 5)

    while status := command(f"{arguments} --out run", prepare):
        assert status == -signal.SIGKILL and kills < 200
        kills += 1
    assert kills >= least
    assert_ends_like_an_unbroken_run(arguments)


@pytest.mark.parametrize(
    "writes", [(2,), (3, 4)]
)  # the first checkpoint; a later one, and that of the stop
def test_ctrl_c_inside_a_write(writes):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    assert command("--out run", lambda: at_calls(Path, "replace", interrupt, *writes)) == 130
    assert not list(Path().rglob("*.part"))
    assert writes == (2,) or RunFolder("run").checkpoint()["update"] == 2
    assert_ends_like_an_unbroken_run()


@pytest.mark.parametrize(
    "name, kept", [("checkpoint.pt", 2), ("snapshots/3.pt", 2), ("result.json", 6)]
)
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

    assert "cannot write run/metrics.jsonl" in command(
        "--out run", lambda: at_calls(train.Trainer, "learn", fill, 3)
    )
    assert not Path("run/metrics.jsonl").read_text().endswith("\n")
    assert len(RunFolder("run").lines()) == 2
    assert_ends_like_an_unbroken_run()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1])
@pytest.mark.parametrize("output", ["closed pipe", "closed terminal"])
def test_a_run_saves_at_any_signal_whatever_has_become_of_its_output(stop, output):
    def prepare():
        signal.signal(stop, signal.SIG_DFL)
        reader, writer = os.pipe() if output == "closed pipe" else os.openpty()
        sys.stdout = sys.stderr = open(writer, "w")  # noqa: SIM115
        at_calls(train.Trainer, "learn", lambda _: os.close(reader) or signal.raise_signal(stop), 3)

    assert command("--out run", prepare) == 128 + stop
    assert RunFolder("run").checkpoint()["update"] == 3


def test_under_nohup_a_closed_terminal_stops_nothing():
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        at_calls(train.Trainer, "learn", lambda _: signal.raise_signal(signal.SIGHUP), 3)

    assert command("--out run", prepare) == 0 and RunFolder("run").result()


def test_the_bar_does_not_wait_for_a_full_pipe(monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)  # so that waiting would fail, and not hang
    while select.select([], [writer], [], 0)[1]:
        os.write(writer, bytes(4096))
    with open(reader), open(writer, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with terminal.bar(1, "{n}") as bar:
            bar.update()
        assert stat.S_ISFIFO(os.fstat(writer).st_mode)  # a failed write would have replaced it


def test_a_thread_can_train():
    with ThreadPoolExecutor() as pool:
        pool.submit(train.main, f"{SHORT} --out run".split()).result()
    assert RunFolder("run").result()


def test_any_locale_can_show_the_help_and_a_folders_name(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help"])
    train.main(f"{SHORT} --out größe".split())
    assert all(
        text in sys.stdout.buffer.getvalue() for text in (b"--tcsr", b"Writing to gr\\xf6\\xdfe")
    )


@pytest.mark.parametrize(
    "large",
    ["--steps 100000 --frame-size 256", "--planes 512 --projector-width 4096 --frame-size 256"],
)
def test_whatever_does_not_fit_in_memory_gets_one_line(large):
    def limit():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 10**9,) * 2)

    message = command(f"{large} --out run", limit)
    assert message.startswith("error: out of memory: lower --steps") and not Path("run").exists()


def test_a_file_too_large_for_memory_is_not_called_damaged():
    with pytest.raises(RuntimeError, match="allocate"), files.reading(Path("checkpoint.pt")):
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.slow
def test_seeds_of_one_chain_can_start_together():
    seeds = [start(f"--xtra --sources Alien Qbert --seed {seed}") for seed in range(3)]
    assert [ending() for ending in seeds] == [0, 0, 0]
    train.main(f"{SHORT} --xtra --sources Alien Qbert --seed 2 --out alone/run".split())
    assert outcome("runs/Pong-xtra-smoke-s2") == outcome("alone/run")


def test_the_second_of_two_commands_is_refused():
    running = FORK.Event()
    refused = FORK.Event()
    first = start(
        "--out run",
        lambda: at_calls(train.Trainer, "learn", lambda _: running.set() or refused.wait(60), 4),
    )
    assert running.wait(60)
    second = command("--out run")
    refused.set()
    assert (first(), second) == (0, "error: another command is working in run")
    assert_ends_like_an_unbroken_run()


def test_a_paper_checkpoint_is_under_150_megabytes(monkeypatch):
    """With 18 actions, every option, a full replay and the optimisers' state."""
    cfg = config.preset("paper", tcsr=True, decoder=True, all_actions=True)
    # Frames are not saved, so spare their memory.
    monkeypatch.setattr(config.Config, "frame_shape", (3, 96, 1))
    monkeypatch.setattr(
        "tcsr_lib.envs.atari.channels_first",
        lambda frames: torch.zeros(4, 3, 96, 1, dtype=torch.uint8),
    )
    trainer = train.Trainer(cfg, train.Speed())
    for weight in trainer.learner.parameters():
        weight.grad = torch.ones_like(weight)
    for optimiser in trainer.optimisers:
        optimiser.step()
    torch.save(trainer.state_dict(), "checkpoint.pt")
    assert 80e6 < os.path.getsize("checkpoint.pt") < 150e6
