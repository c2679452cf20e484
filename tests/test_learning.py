"""The real loop learns a tiny pixel game with a delayed reward.

By playing it, from a dataset, and from a teacher.

To see these tests fail, spoil a target: SPOIL=value or SPOIL=policy python -m pytest
tests/test_learning.py
"""

import os

import pytest

import train
from fakes import LateCatch, tiny
from tcsr_lib import xtra
from tcsr_lib.replay import Replay
from tcsr_lib.store.run_folder import RunFolder

pytestmark = pytest.mark.slow

SPOILERS = {
    "value": lambda batch: batch.value.roll(1, 1),  # another sample's
    "policy": lambda batch: batch.policy.roll(1, 2),  # another action's
}
SETTINGS = dict(
    steps=9600, updates=900, envs=64, batch_size=64, planes=32, simulations=6, unroll=2, horizon=2
)
SETTINGS |= dict(
    acting_every=10, target_every=50, target_lag=False, learning_rate=0.01, priority_correction=0.3
)
SETTINGS |= dict(support=5, resolution=10, value_weight=2.0, discount=0.9)
SETTINGS |= dict(
    frame_size=16, shift=0, checkpoint_every=900, log_every=50, snapshots=0, eval_episodes=200
)
GOOD = 0.85  # chance is 0.25, and the best 1


@pytest.fixture
def learn(tmp_path, emulate, monkeypatch):
    emulate(LateCatch)
    monkeypatch.chdir(tmp_path)
    if name := os.environ.get("SPOIL"):
        honest = Replay.batch
        monkeypatch.setattr(
            Replay,
            "batch",
            lambda *args: (batch := honest(*args))._replace(**{name: SPOILERS[name](batch)}),
        )
    return lambda out, **changes: train.train(tiny(out=out, **SETTINGS | changes))["mean"]


def test_it_learns_to_catch(learn):
    """The median of three seeds must reach the mark.

    About one run in twenty leaves its plateau too late.
    """
    scores = [learn(f"s{seed}", tcsr=True, seed=seed) for seed in (0, 1)]
    if min(scores) < GOOD <= max(scores):  # otherwise the third cannot change the verdict
        scores.append(learn("s2", tcsr=True, seed=2))
    assert sorted(scores)[1] >= GOOD, scores
    assert RunFolder("s0").lines()[0]["score"] < 0.5


def test_a_teacher_learns_to_catch_from_bad_play_and_a_student_from_the_teacher(learn):
    assert learn("untrained", steps=128, updates=1, learning_rate=0.0, snapshots=1) < 0.5
    xtra.collect("untrained", "data", dataset_steps=4800, dataset_games=16)
    offline = dict(offline=("data",), window_steps=2400)
    # Nothing improves until the network sees what the reward depends on. That can take 700 updates,
    # and the seed
    # does not fix how many, because CPUs round differently. These budgets leave time after it.
    assert learn("teacher", **offline, updates=1500) >= GOOD
    assert learn("student", **offline, teachers=("teacher",), updates=900) >= GOOD
