"""Running commands, and looking at what they did."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import train
from tcsr_lib.store.run_folder import RunFolder


def start(*arguments, **options):
    command = [sys.executable, train.__file__, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def run(*arguments, **options):
    process = start(*arguments, **options)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def refusal(main, arguments, folder):
    """The one line that a command ends with, having touched nothing in `folder`."""
    before = contents(folder)
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert contents(folder) == before
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def outcome(folder):
    """All that a run computed: its log and result without the times, its weights and its replay."""
    folder = RunFolder(folder)
    log = [json.loads(line) | {"seconds": 0} for line in folder.log_file.read_text().splitlines()]
    checkpoint = folder.checkpoint()
    tensors = {
        name: {k: v.tolist() for k, v in checkpoint.get(name, {}).items()}
        for name in ("learner", "replay")
    }
    return {"log": log, "result": folder.result() | {"seconds": 0}} | tensors


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
