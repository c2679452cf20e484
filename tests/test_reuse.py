"""The project outside its checkout: installed, copied a file at a time, and under a scheduler."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import report

ROOT = Path(report.__file__).parent


def test_every_module_is_packaged():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert packaged == sorted(path.stem for path in ROOT.glob("*.py"))


@pytest.mark.slow
def test_the_installed_commands_work_beside_other_peoples_files(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    source.mkdir(), home.mkdir()
    for path in [*ROOT.glob("*.py"), *map(ROOT.joinpath, ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)
        (home / path.name).write_text("raise SystemExit('the wrong file was imported')")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    assert "Requires-Dist: ale-py>=0.12.1" in next(site.glob("tcsr-*/METADATA")).read_text()

    def output(command, path=site):
        environment = os.environ | {"PYTHONPATH": str(path), "PATH": f"{site / 'bin'}:{os.environ['PATH']}"}
        options = dict(cwd=home, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return subprocess.run(command.split(), **options).stdout

    assert "the wrong file" in output("tcsr-train --version", f"{home}:{site}")  # if the folder got on the path
    assert next(site.glob("tcsr-*")).name == f"tcsr-{output('tcsr-train --version').split()[1]}.dist-info"
    output("tcsr-train --game Pong --preset smoke --steps 16 --updates 1 --eval-episodes 1 --eval-max-frames 8")
    assert "this agent" in output("tcsr-eval runs/Pong-efficientzero-smoke-s0")
    assert "0.0 (1)" in output("tcsr-report runs")


@pytest.mark.parametrize("module", ["mcts_kernel", "tcsr"])
def test_a_file_copied_alone_runs_its_example_in_the_docs(tmp_path, module):
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", (ROOT / "docs/reuse.md").read_text(), re.DOTALL)
    code, expected = next(example for example in examples if f"from {module} import" in example[0])
    shutil.copy(ROOT / f"{module}.py", tmp_path)
    assert subprocess.check_output([sys.executable, "-E", "-c", code], cwd=tmp_path, text=True) == expected


@pytest.fixture
def task(tmp_path):
    """Start the array script. Its `python` takes a moment to save at SIGTERM, and its `scontrol` only echoes."""
    for name, script in {
        "python": 'trap "sleep 0.2; echo saved; exit 143" TERM; echo "$@"; while [[ $7 ]]; do sleep 0.05; done',
        "scontrol": 'echo "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def start(number, *arguments):
        slurm = {"SLURM_ARRAY_TASK_ID": str(number), "SLURM_JOB_ID": "77", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [ROOT / "benchmarks/atari100k.sh", *arguments]
        return subprocess.Popen(command, env=os.environ | slurm, stdout=subprocess.PIPE, text=True)

    return start


def test_the_array_covers_the_benchmark(task):
    commands = [task(number, "--tcsr").communicate()[0] for number in (*range(26), 155)]
    runs = [*((game, 0) for game in report.BENCHMARK), ("UpNDown", 5)]
    assert commands == [f"train.py --game {game} --seed {seed} --tcsr\n" for game, seed in runs]


@pytest.mark.parametrize("number, then", [(signal.SIGUSR1, "saved\nrequeue 77\n"), (signal.SIGTERM, "saved\n")])
def test_a_task_saves_first_and_requeues_only_when_its_time_is_up(task, number, then):
    process = task(0, "--tcsr", "--long")
    process.stdout.readline()
    process.send_signal(number)
    assert (process.stdout.read(), process.wait()) == (then, 143)
