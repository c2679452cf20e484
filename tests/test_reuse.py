"""The project outside its checkout: installed, copied a file at a time, and under a scheduler."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import report
from tcsr_lib.envs import published

ROOT = Path(report.__file__).parent


OWN_FILES = "config", "planner", "replay", "dataset", "files", "train", "eval", "report"
OWN_ENVIRONMENT = """
import gymnasium
import config, report, train
assert config.MINE and report.MINE and train.MINE
gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv")
"""
OWN_PROGRAM = """
import gymnasium
from tcsr_lib import Agent, preset, train
from tcsr import SimSiam, tcsr_loss
from mcts_kernel import search
result = train(preset("smoke", env="mine:Mine-v0", updates=1, out="run"))
env = gymnasium.make("Mine-v0")
print("action", Agent("run", env).act(env.reset()[0]), "after", result["updates"])
"""


@pytest.fixture
def home(tmp_path):
    """A user's project, with files of its own that have common names."""
    home = tmp_path / "home"
    home.mkdir()
    for name in OWN_FILES:
        (home / f"{name}.py").write_text("MINE = True")
    (home / "mine.py").write_text(OWN_ENVIRONMENT)
    return home


def output(home, *command):
    return subprocess.check_output([*map(str, command)], cwd=home, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "editable"])
def test_it_installs_no_generic_name_and_works_beside_other_peoples_files(tmp_path, home, how):
    source = tmp_path / "source"
    venv = tmp_path / "venv"
    shutil.copytree(ROOT / "tcsr_lib", source / "tcsr_lib", symlinks=True)
    for name in *ROOT.glob("*.py"), "pyproject.toml", "requirements.txt", "README.md":
        shutil.copy(ROOT / name, source)
    output(home, sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "requirements.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", *["-e"] * (how == "editable")]
    output(home, python, "-m", "pip", "install", *offline, source)

    names = [*OWN_FILES, "tests", "benchmarks", "tcsr", "mcts_kernel", "tcsr_lib"]
    found = f"import importlib.util as u; print(*filter(u.find_spec, {names}))"
    assert output(venv, python, "-c", found).split() == ["tcsr", "mcts_kernel", "tcsr_lib"]
    assert "Requires-Dist: ale-py>=0.12.1" in next(site.glob("tcsr-*/METADATA")).read_text()
    assert re.search(r"action [01] after 1", output(home, python, "-c", OWN_PROGRAM))
    version = output(home, venv / "bin/tcsr-train", "--version").split()[1]
    assert (site / f"tcsr-{version}.dist-info").exists()
    assert "this agent" in output(home, venv / "bin/tcsr-eval", "run", "--env", "mine:Mine-v0")
    assert "Mine-v0" in output(home, venv / "bin/tcsr-report", "run")


@pytest.mark.slow
def test_from_a_checkout_an_environment_imports_its_own_files(home):
    command = ROOT / "train.py", "--env", "mine:Mine-v0", "--preset", "smoke", "--updates", 1
    assert "this agent" in output(home, sys.executable, *command)


@pytest.mark.parametrize("module", ["mcts_kernel", "tcsr"])
def test_a_file_copied_alone_runs_its_example_in_the_docs(tmp_path, module):
    examples = re.findall(
        r"```python\n(.*?)```\n\n```text\n(.*?)```", (ROOT / "docs/reuse.md").read_text(), re.DOTALL
    )
    code, expected = next(example for example in examples if f"from {module} import" in example[0])
    shutil.copy(ROOT / f"{module}.py", tmp_path)
    assert (
        subprocess.check_output([sys.executable, "-E", "-c", code], cwd=tmp_path, text=True)
        == expected
    )


@pytest.fixture
def task(tmp_path):
    """Start the array script.

    Its `python` takes a moment to save at SIGTERM, and its `scontrol` only echoes.
    """
    for name, script in {
        "python": 'trap "sleep 0.2; echo saved; exit 143" TERM; echo "$@";'
        " while [[ $7 ]]; do sleep 0.05; done",
        "scontrol": 'echo "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def start(number, *arguments):
        slurm = {
            "SLURM_ARRAY_TASK_ID": str(number),
            "SLURM_JOB_ID": "77",
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
        }
        command = [ROOT / "experiments/atari100k.sh", *arguments]
        return subprocess.Popen(command, env=os.environ | slurm, stdout=subprocess.PIPE, text=True)

    return start


def test_the_array_covers_the_benchmark(task):
    commands = [task(number, "--tcsr").communicate()[0] for number in (*range(26), 155)]
    runs = [*((game, 0) for game in published.BENCHMARK), ("UpNDown", 5)]
    assert commands == [f"train.py --game {game} --seed {seed} --tcsr\n" for game, seed in runs]


@pytest.mark.parametrize(
    "number, then", [(signal.SIGUSR1, "saved\nrequeue 77\n"), (signal.SIGTERM, "saved\n")]
)
def test_a_task_saves_first_and_requeues_only_when_its_time_is_up(task, number, then):
    process = task(0, "--tcsr", "--long")
    process.stdout.readline()
    process.send_signal(number)
    assert (process.stdout.read(), process.wait()) == (then, 143)
