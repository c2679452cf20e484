"""Folders as format 1 wrote them. They are never made again: every later version must open these very files.

They came from the commands in tests/data/format-1/commands.sh, on the real emulator.
"""

import shutil
from pathlib import Path

import pytest

import eval as evaluation
import report
import train
from dataset import Dataset
from run_folder import RunFolder


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path / "old"))


def test_a_finished_run_is_reported_played_and_collected_from(capsys):
    report.main(["source", "unfinished", "scratch"])
    evaluation.main(["scratch", "--device", "cpu"])
    evaluation.collect("source", "again")
    printed = capsys.readouterr().out
    assert "Unfinished: unfinished" in printed and "Boxing" in printed and "after 4 of 4 updates" in printed
    assert Dataset("again").read(0)["frame"][0].equal(Dataset("data").read(0)["frame"][0])


def test_a_dataset_reads_back_whole():
    data = Dataset("data")
    data.verify()
    assert (data.game, data.shards, data.legal.nonzero()[:, 0].tolist()) == ("Breakout", 2, [0, 1, 3, 4])
    assert data.read(1)["frame"].shape == (8, 1, 16, 16) and data.read(1)["elapsed"].tolist() == list(range(8))


def test_a_fine_tuning_run_resumes_from_its_student_and_data():
    folder = RunFolder("unfinished")
    before = folder.lines()
    assert len(before) == 2 and train.train(folder.config())["updates"] == 4
    assert folder.lines()[:2] == before and [line["update"] for line in folder.lines()] == [1, 2, 3, 4]
