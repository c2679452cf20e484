"""The real loop learns a tiny pixel game with a delayed reward.

To see this test fail, spoil a target: SPOIL=value or SPOIL=policy python -m pytest tests/test_learning.py
"""

import os

import pytest
from fakes import LateCatch, tiny

import train
from replay import Replay
from run_folder import RunFolder

SPOILERS = {
    "value": lambda batch: batch["value"].roll(1, 1),  # another sample's
    "policy": lambda batch: batch["policy"].roll(1, 2),  # another action's
}


@pytest.mark.slow
def test_it_learns_to_catch(tmp_path, emulate, monkeypatch):
    emulate(LateCatch)
    if name := os.environ.get("SPOIL"):
        honest = Replay.batch
        monkeypatch.setattr(Replay, "batch", lambda *args: (batch := honest(*args)) | {name: SPOILERS[name](batch)})
    size = dict(steps=9600, updates=900, envs=64, batch_size=64, planes=32, simulations=6, unroll=2, horizon=2)
    pace = dict(acting_every=10, target_every=50, target_lag=False, learning_rate=0.01, priority_correction=0.3)
    values = dict(support=5, resolution=10, value_weight=2.0, discount=0.9)
    rest = dict(frame_size=16, shift=0, checkpoint_every=900, log_every=50, snapshots=0, eval_episodes=200)
    result = train.train(tiny(tcsr=True, out=str(tmp_path), **size, **pace, **values, **rest))
    assert RunFolder(tmp_path).lines()[0]["score"] < 0.5
    assert result["mean"] >= 0.85  # chance is 0.25, and the best 1
