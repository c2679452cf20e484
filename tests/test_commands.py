"""train.py and eval.py as users run them, on the real emulator."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import eval as evaluation
import train
from checks import contents, outcome, refusal, run, start
from tcsr_lib.run import stages
from tcsr_lib.run.flags import read_command
from tcsr_lib.store.run_folder import RunFolder

# Centipede answers to the joystick, and scores, from its first steps.
SMOKE = ["--game", "centipede", "--tcsr", "--preset", "smoke", "--device", "cpu"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    assert run(*SMOKE, cwd=home).startswith("Preset smoke: tcsr on Centipede")
    return home / "runs" / "Centipede-tcsr-smoke-s0"


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_the_run_folder(finished):
    assert sorted(os.listdir(finished)) == [
        "checkpoint.pt",
        "config.json",
        "metrics.jsonl",
        "result.json",
        "snapshots",
    ]
    assert sorted(os.listdir(finished / "snapshots")) == ["20.pt", "40.pt"]
    settings = json.loads((finished / "config.json").read_text())
    made = outcome(finished)
    assert (settings["format"], settings["device"], settings["versions"]["torch"]) == (
        1,
        "cpu",
        torch.__version__,
    )
    assert [line["update"] for line in made["log"]] == list(range(5, settings["updates"] + 1, 5))
    assert {
        "env_steps",
        "loss_value",
        "loss_policy",
        "loss_prefix",
        "loss_consistency",
        "loss_tcsr",
    } < set(made["log"][0])
    expected = {
        "game": "Centipede",
        "method": "tcsr",
        "preset": "smoke",
        "seed": 0,
        "max_frames": 400,
    }
    assert (
        expected | {"env_steps": settings["steps"], "updates": settings["updates"]}
    ).items() < made["result"].items()
    assert made["result"]["mean"] == sum(made["result"]["scores"]) / 2


def test_eval_repeats_the_reported_scores(finished, capsys):
    scores = RunFolder(finished).result()["scores"]
    evaluation.main([str(finished), "--device", "cpu"])
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("scores:"))
    assert [float(word.rstrip("*")) for word in line.split()[1:]] == scores and any(scores)


def test_a_finished_run_is_left_alone(copy, capsys):
    before = contents(copy)
    train.main([*SMOKE, "--out", str(copy)])
    assert contents(copy) == before and "already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_signals_kills_and_time_limits_change_nothing(finished, tmp_path):
    command = [*SMOKE, "--out", tmp_path / "run"]
    folder = RunFolder(tmp_path / "run")
    assert "carries on" in run(*command, "--time-limit", 0.01)
    for number, lines, status in (
        (signal.SIGINT, 1, 130),
        (signal.SIGTERM, 2, 143),
        (signal.SIGKILL, 4, -9),
    ):
        lines = max(lines, folder.log_file.read_text().count("\n") + 1)
        process = start(*command)
        while folder.log_file.read_text().count("\n") < lines and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[0] and process.returncode == status
        assert number == signal.SIGKILL or folder.checkpoint()["update"] >= 5 * lines
    with folder.log_file.open("a") as log:
        log.write('{"update": 9')  # torn by the kill
    assert "Resuming" in run(*command)
    assert outcome(folder.path) == outcome(finished)


@pytest.mark.slow
def test_a_whole_run_through_the_kernel_is_the_plain_run(tmp_path):
    pytest.importorskip("triton")
    command = [*SMOKE, "--steps", 32, "--updates", 4, "--eval-max-frames", 16]
    run(
        *command,
        "--search",
        "triton",
        "--out",
        tmp_path / "triton",
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    run(*command, "--search", "plain", "--out", tmp_path / "plain")
    assert json.loads((tmp_path / "triton" / "config.json").read_text())["machine"]["kernel"]
    assert outcome(tmp_path / "triton") == outcome(tmp_path / "plain")


@pytest.mark.slow
def test_the_paper_preset_makes_real_updates(tmp_path):
    cut_down = [
        "--steps",
        36,
        "--batch-size",
        32,
        "--updates",
        2,
        "--eval-episodes",
        1,
        "--eval-max-frames",
        8,
    ]
    run(
        "--game",
        "Breakout",
        "--tcsr",
        "--preset",
        "paper",
        "--device",
        "cpu",
        *cut_down,
        "--out",
        tmp_path,
    )
    folder = RunFolder(tmp_path)
    checkpoint = folder.checkpoint()
    assert (folder.result()["updates"], folder.result()["env_steps"]) == (2, 36)
    name = "representation.0.0.weight"
    assert not torch.equal(checkpoint["learner"]["model." + name], checkpoint["target"][name])


def test_a_cpu_run_needs_no_triton(tmp_path):
    code = "import sys; sys.modules['triton'] = None; import train; train.main()"
    command = [
        sys.executable,
        "-c",
        code,
        *SMOKE,
        "--steps",
        "20",
        "--updates",
        "1",
        "--out",
        tmp_path,
    ]
    subprocess.run(command, check=True, cwd=Path(train.__file__).parent)
    assert RunFolder(tmp_path).result()["updates"] == 1


@pytest.mark.parametrize("gpu, preset", [(False, "quick"), (True, "paper")])
def test_the_default_preset_suits_the_device(monkeypatch, gpu, preset):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(train, "train", lambda cfg, typed: calls.append(cfg.preset))
    train.main(["--game", "Pong"])
    assert calls == [preset]


@pytest.mark.parametrize(
    "flags, begun, finished, preset",
    [
        ("", ["small"], False, "small"),
        ("--out mine", ["small"], False, "small"),
        ("--experiment mine --planes 8", ["small"], False, "small"),
        ("--xtra --sources Qbert", ["small"], False, "small"),  # only its first stage has begun
        ("--out mine", ["small"], True, "small"),
        ("", ["small"], True, "quick"),
        ("", ["small", "quick"], False, "quick"),
        ("", ["smoke"], False, "quick"),
        ("--out mine", ["quick"], False, "quick"),
    ],
)
def test_a_run_begun_with_small_as_the_default_is_carried_on(
    flags, begun, finished, preset, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    command = ["--game", "Pong", "--device", "cpu", *flags.split()]
    for name in begun:
        cfg = stages.resolve(read_command([*command, "--preset", name])[0])
        cfg = stages.plan(cfg)[0].cfg if cfg.xtra else cfg
        RunFolder.of(cfg).begin(cfg, {}, {})
        if finished:
            RunFolder.of(cfg).result_file.write_text('{"mean": 1}')
    assert read_command(command)[0].preset == preset
    assert ("begun with --preset small" in capsys.readouterr().out) == (preset == "small")
    assert read_command([*command, "--preset", "quick"])[0].preset == "quick"


@pytest.mark.parametrize("preset", ["paper", "efficientzero", "large", "small", "quick"])
def test_atari_presets_have_the_standard_evaluation(preset):
    cfg = read_command(["--game", "Pong", "--preset", preset])[0]
    assert (cfg.eval_episodes, cfg.eval_max_frames) == (32, 108_000)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "name a game"),
        ("--game Brekout", "nearest is Breakout"),
        ("--game combat", "cannot play Combat"),
        ("--game Pong --steps -5", "--steps must be from 2 to 10,000,000"),
        ("--game Pong --updates 1e12", "--updates must be from 1 to 10,000,000"),
        ("--game Pong --envs 0", "--envs must be from 1 to 256"),
        ("--game Pong --steps 10", "learning needs a batch"),
        ("--game Pong --frame-size 50", "multiple of 16"),
        ("--game Pong --seed -1", "--seed must be from 0"),
        ("--game Pong --seed 1.5", "--seed must be a whole number"),
        ("--game Pong --preset huge", "one of paper, efficientzero, large, small, smoke, gym"),
        ("--game Pong --device cuda", "no GPU"),
        ("--game Pong --search triton", "Triton|TRITON_INTERPRET"),
        ("--game Pong --preset paper --steps 1e7 --frame-size 256", "replay needs 1,966.1 GB"),
        ("--env CartPole-v1 --features 3", "unrecognized arguments: --features"),
        ("--game Pong --tscr", "unrecognized arguments: --tscr"),
        ("--game Pong --out notes.txt", "notes.txt is not a run"),
        ("--game Pong --out notes.txt/run", "Not a directory"),
        ("--game Pong --out .", "no config.json"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    Path("notes.txt").write_text("mine")
    line = refusal(train.main, arguments.split(), tmp_path)
    assert any(part in line for part in message.split("|"))


def test_a_failure_before_the_first_checkpoint_leaves_no_folder(tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(train, "Replay", too_large)
    assert "out of memory" in refusal(train.main, [*SMOKE, "--out", tmp_path / "a" / "b"], tmp_path)


def test_other_settings_on_an_existing_folder_are_named(copy):
    line = refusal(
        train.main, [*SMOKE, "--out", copy, "--seed", 3, "--no-tcsr", "--time-limit", 5], copy
    )
    assert "(--tcsr is True there, not False; --seed is 0 there, not 3)" in line


def flip_a_weight(data):
    at = len(data) // 2
    return data[:at] + bytes(byte ^ 1 for byte in data[at : at + 2000]) + data[at + 2000 :]


@pytest.mark.parametrize("command", ["train", "eval"])
@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("config.json", lambda data: data[:40], "config.json is damaged"),
        ("config.json", lambda data: b"[]", "config.json is damaged"),
        (
            "config.json",
            lambda data: data.replace(b'"envs": 4', b'"envs": "4"'),
            "--envs must be of type int",
        ),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2"),
        ("config.json", None, "no config.json"),
        ("checkpoint.pt", lambda data: data[:-100], "checkpoint.pt is damaged"),
        ("checkpoint.pt", flip_a_weight, "checkpoint.pt is damaged"),
        ("checkpoint.pt", None, "checkpoint.pt is missing"),
    ],
)
def test_a_damaged_folder_gets_one_line(copy, command, name, damage, message):
    (copy / "result.json").unlink()
    if damage:
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
    else:
        (copy / name).unlink()
    main, arguments = (
        (train.main, [*SMOKE, "--out", copy]) if command == "train" else (evaluation.main, [copy])
    )
    assert message in refusal(main, arguments, copy)


def test_a_resume_that_sees_other_frames_is_refused(copy):
    folder = RunFolder(copy)
    folder.result_file.unlink()
    checkpoint = folder.checkpoint()
    checkpoint["replay"]["action"][:100] = 3
    torch.save(checkpoint, folder.checkpoint_file)
    assert "no longer give the same frames" in refusal(train.main, [*SMOKE, "--out", copy], copy)


def test_settings_saved_by_a_windows_editor_still_open(copy):
    folder = RunFolder(copy)
    before = folder.config()
    folder.config_file.write_text(
        folder.config_file.read_text(), encoding="utf-8-sig", newline="\r\n"
    )
    assert folder.config() == before


def test_eval_checks_all_its_input_first(finished, tmp_path, capsys):
    assert "no such folder" in refusal(evaluation.main, [finished, tmp_path / "nowhere"], tmp_path)
    assert "--episodes must be from 1 to 256" in refusal(
        evaluation.main, [finished, "--episodes", 0], tmp_path
    )
    assert not capsys.readouterr().out
