"""The shipped networks and update, against numbers that the released EfficientZero gave for the
same inputs.

The weights and the batch are made from their names, so the file holds only results. It has them
without augmentation, for 4 actions, 8 samples and 5 steps. A tensor is summarised by its length and
its product with a fixed probe.
"""

import copy
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import tcsr
import train
from fakes import make_learner, random_batch, tiny
from tcsr_lib import config
from tcsr_lib.system.speed import Speed

RELEASED = json.loads((Path(__file__).parent / "data/released_update.json").read_bytes())
TOLERANCE = RELEASED["tolerances"]
B = 8
K = 5


def uniform(name, *shape):
    return torch.tensor(
        np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape), dtype=torch.float32
    )


def give_weights(learner):
    for name, weight in learner.state_dict().items():
        u = uniform(name, *weight.shape)
        if weight.dim() > 1:
            weight.copy_(u * (3 / weight[0].numel()) ** 0.5)
        elif weight.dim() == 1:
            weight.copy_(1 + 0.2 * u if name.endswith(("weight", "running_var")) else 0.1 * u)
        if name in ("model.prefix.head.2.2.bias", "model.prediction.value.1.2.bias"):
            weight -= 0.5 * (torch.arange(601) - 303).abs()


def make_batch(case):
    k = torch.arange(K + 1)[:, None]
    left = torch.tensor(case["steps_left"])
    alive = k < left
    frames = (127.5 + 127 * uniform("frames", B, 27, 12, 12)).to(torch.uint8)
    reward = (1.5 * uniform("reward", K, B)).round() * alive[:-1]
    fields = {
        "position": torch.arange(B),
        "frames": frames.repeat_interleave(8, 2).repeat_interleave(8, 3),
        "action": (2 + 2 * uniform("action", K, B)).long(),
        "prefix": reward.cumsum(0),
        "prefix_known": alive[:-1],
        "latents": None,
        "rewarded": reward != 0,
        "policy": (2 * uniform("policy", K + 1, B, 4)).softmax(-1),
        "value": (5 + 10 * uniform("value", K + 1, B)) * alive,
        "value_known": k <= left,
        "alive": alive,
        "weight": case["weight_scale"] * (0.6 + 0.4 * uniform("weight", B)),
        "task_weight": torch.ones(B),
    }
    return tcsr.Batch(**fields)


def assert_near(ours, theirs, kind):
    assert torch.as_tensor(ours).flatten().tolist() == pytest.approx(
        np.ravel(theirs).tolist(), rel=TOLERANCE[kind], abs=TOLERANCE[kind]
    ), kind


def worst_gap(tensors, summaries):
    """The greatest difference of a summary, over its tensor's length and a thousandth of all their
    lengths.
    """
    floor = np.linalg.norm([length for length, _ in summaries.values()]) / 1000
    gaps = []
    for name, theirs in summaries.items():
        x = tensors[name]
        ours = x.norm().item(), (x * uniform("probe " + name, *x.shape)).sum().item()
        gaps.append(np.abs(np.subtract(ours, theirs)).max() / (theirs[0] + floor))
    return max(gaps)


@torch.no_grad()
def test_inference():
    learner = make_learner(config.preset("efficientzero"), 4).eval()
    batch = make_batch(RELEASED["cases"]["frozen"])
    give_weights(learner)
    latent, memory, value, logits = learner.model.observe(batch.frames[:, :12])
    for k, theirs in enumerate(RELEASED["inference"]):
        if k:
            latent, memory, prefix, value, logits = learner.model.imagine(
                latent, memory, batch.action[k - 1]
            )
            assert_near(prefix, theirs["prefix"], "prefix")
        assert_near(value, theirs["value"], "value")
        assert_near(logits, theirs["policy"], "policy")
        assert worst_gap({"latent": latent}, {"latent": theirs["latent"]}) < TOLERANCE["latent"]


def check_update(name, monkeypatch, **changes):
    """Two of the trainer's own updates.

    Only the augmentation and the drawing of the batch are replaced.
    """
    case = RELEASED["cases"][name]
    theirs = RELEASED["updates"][name]
    cfg = config.preset(
        "efficientzero",
        steps=B,
        batch_size=B,
        precision="fp32",
        consistency_weight=case["consistency_weight"],
        **changes,
    )
    trainer = train.Trainer(cfg, Speed.choose(cfg))
    batch = make_batch(case)
    gradients = {}
    monkeypatch.setattr(tcsr, "augment", lambda frames, shift: frames / 255)
    monkeypatch.setattr(
        config.Config, "learning_rate_at", lambda self, update: case["learning_rate"]
    )
    monkeypatch.setattr(trainer, "fast_sample", lambda: batch)
    give_weights(trainer.learner.train(case["bn"] != "frozen"))
    before = copy.deepcopy(trainer.learner.state_dict())
    weights = dict(trainer.learner.named_parameters())
    for key, weight in weights.items():
        weight.register_hook(
            lambda gradient, key=key: gradients.update({key: gradient.clone()} | gradients)
        )
    totals = []
    trainer.learner.register_forward_hook(
        lambda _, __, losses: totals.append(losses.loss.mean().item())
    )

    trainer.learn()
    figures = dict(zip(trainer.figure_names, trainer.figures[0].tolist(), strict=True))
    for loss, expected in theirs["losses"].items():
        assert_near(totals[0] if loss == "total" else figures["loss_" + loss], expected, "losses")
    assert_near(trainer.replay.priority[:B], theirs["priority"], "priority")
    assert_near(figures["gradient_norm"], theirs["gradient_norm"], "gradient_norm")
    assert worst_gap(gradients, theirs["gradient"]) < TOLERANCE["gradient"]
    trainer.learn()
    assert (
        worst_gap({key: w.detach() - before[key] for key, w in weights.items()}, theirs["change"])
        < TOLERANCE["change"]
    )


@pytest.mark.parametrize("case", RELEASED["cases"])
def test_update(case, monkeypatch):
    check_update(case, monkeypatch)


def test_pooled_bn_is_not_the_released_update(monkeypatch):
    with pytest.raises(AssertionError, match="losses"):
        check_update("per_step", monkeypatch, batch_norm="pooled")


@pytest.mark.parametrize("with_tcsr", [False, True])
def test_running_statistics_move_as_often_as_in_the_release(with_tcsr):
    """Each move keeps 0.9 of a running mean, so two that start 1 apart end 0.9^moves apart."""
    cfg = tiny(batch_norm="per_step", tcsr=with_tcsr)
    learners = [learner := make_learner(cfg, 3), copy.deepcopy(learner)]
    batch = random_batch(cfg)
    for start, learner in enumerate(learners):
        means = {
            name: x.fill_(start)
            for name, x in learner.named_buffers()
            if name.endswith("running_mean")
        }
        torch.manual_seed(0)
        learner(batch)
    moves = {}
    for name, mean in means.items():
        kept = (mean - learners[0].get_buffer(name)).mean().item()
        moves.setdefault(name.split(".")[1], set()).add(round(np.log(kept) / np.log(0.9), 2))
    expected = {
        "representation": 6,
        "prediction": 11,
        "prefix": 5,
        "dynamics": 5,
        "projector": 10,
        "predictor": 5,
    }
    assert moves == {part: {count} for part, count in expected.items()}


def test_which_presets_follow_the_release():
    following = [name for name in config.PRESETS if config.preset(name).batch_norm == "per_step"]
    assert following == ["paper", "efficientzero", "large"]
