"""The networks, and each loss against its formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import tcsr
from fakes import make_learner, make_model, random_batch, tiny
from properties import given
from tcsr_lib import config
from tcsr_lib.system.speed import Speed


def count(*modules):
    return sum(p.numel() for module in modules for p in module.parameters())


def awake(cfg):
    """A learner whose heads do not start at zero, so that gradients reach everything."""
    learner = make_learner(cfg, 3)
    for module in learner.modules():
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    return learner


def gradients(learner, batch, speed=Speed()):  # noqa: B008
    torch.manual_seed(1)
    learner.zero_grad()
    with speed.autocast("cpu"):
        loss = learner(batch).loss.mean()
    loss.backward()
    return {name: p.grad for name, p in learner.named_parameters()}


def test_parameter_counts_are_the_released_networks():
    model = make_model(config.preset("paper"), 4)
    assert count(model.representation) == 318_016
    assert count(model.dynamics, model.prefix) == 2_382_281
    assert count(model.prediction) == 133_149
    assert model.representation(torch.zeros(2, 12, 96, 96)).shape == (2, 64, 6, 6)
    large = tcsr.representation(config.preset("large").architecture)
    assert count(large) == 318_016 + 3 * count(tcsr.Block(32)) + 9 * count(tcsr.Block(64))


def test_tcsr_adds_a_head_of_its_own_and_changes_nothing_else():
    plain = make_learner(config.preset("paper"), 4)
    torch.manual_seed(0)
    learner = make_learner(config.preset("paper", tcsr=True), 4)
    assert count(learner) - count(plain) == count(learner.consistency) == 756_416
    assert all(
        torch.equal(learner.state_dict()[name], weight)
        for name, weight in plain.state_dict().items()
    )


def test_a_new_model_predicts_nothing():
    model = make_model(tiny(), 3).eval()
    latent, memory, value, logits = model.observe(
        torch.randint(256, (2, 4, 32, 32), dtype=torch.uint8)
    )
    prefix = model.imagine(latent, memory, torch.tensor([0, 2]))[2]
    assert value.abs().max() < 1e-5 and prefix.abs().max() < 1e-5 and not logits.any()


def test_the_action_plane_holds_action_over_a():
    assert tcsr.Dynamics(config.preset("paper").architecture, 4).codes.tolist() == [
        [0],
        [0.25],
        [0.5],
        [0.75],
    ]


def test_the_lstm_is_pytorchs():
    prefix = tcsr.ValuePrefix(tiny().architecture)
    cell = nn.LSTMCell(64, 16)
    cell.weight_ih, cell.bias_ih = prefix.from_input.parameters()
    cell.weight_hh, cell.bias_hh = prefix.from_hidden.parameters()
    x = torch.randn(5, 64)
    memory = torch.randn(5, 32)
    torch.testing.assert_close(
        prefix.remember(prefix.from_input(x), memory)[1], torch.cat(cell(x, memory.chunk(2, 1)), 1)
    )


def test_the_search_steps_through_the_model_that_learning_unrolls():
    cfg = tiny(unroll=7, resolution=4)
    learner = awake(cfg).eval()
    batch = random_batch(cfg)
    observation = batch.frames[:, :4]
    latents = learner.unroll(observation / 255, batch.action)
    prefixes = tcsr.to_scalar(learner.predict_prefixes(torch.cat(latents[1:])), 4).view(7, -1)
    latent, memory, _, _ = learner.model.observe(observation)
    for k, action in enumerate(batch.action):
        latent, memory, prefix, _, _ = learner.model.imagine(latent, memory * (k != 5), action)
        torch.testing.assert_close(latent.permute(0, 3, 1, 2), latents[k + 1])
        torch.testing.assert_close(prefix, prefixes[k])


def two_hot(x, support=300):
    """The distribution that `scalar_loss` trains towards, found from its gradient."""
    logits = torch.zeros(len(x), 2 * support + 1, requires_grad=True)
    tcsr.scalar_loss(logits, x, 1).sum().backward()
    target = logits.softmax(-1).detach() - logits.grad
    return target * (target > 1e-7)


@pytest.mark.parametrize("bf16", [False, True])
def test_scalars_survive_the_round_trip(bf16):
    edges = tcsr.unsquash(torch.tensor([-300.0, -2, -1, 1, 2, 300]))
    x = torch.cat([torch.tensor([-1234.5, -5, -1, -0.01, 0, 0.01, 1, 5, 1234.5]), edges])
    with Speed(bf16=bf16).autocast("cpu"):
        torch.testing.assert_close(tcsr.to_scalar(two_hot(x).log(), 1), x, rtol=1e-4, atol=2e-4)
        beyond = tcsr.to_scalar(two_hot(torch.tensor([-1e9, 1e9])).log(), 1)
        torch.testing.assert_close(beyond, edges[[0, -1]])
        assert tcsr.unsquash(
            tcsr.squash(torch.tensor([0, 1, 5]).bfloat16())
        ).tolist() == pytest.approx([0, 1, 5], abs=1e-5)


@given(st.floats(-50_000, 50_000, width=32))
def test_unsquash_undoes_squash(x):
    assert tcsr.unsquash(tcsr.squash(torch.tensor(x))).item() == pytest.approx(
        x, rel=1e-5, abs=1e-5
    )


def test_scalar_loss_by_hand():
    logits = torch.tensor([0.1, 0.15, 0.2, 0.25, 0.3]).log().expand(2, 5)  # over -2..2
    expected = [
        -0.997 * math.log(0.25) - 0.003 * math.log(0.3),
        -0.997 * math.log(0.15) - 0.003 * math.log(0.1),
    ]
    # T(3) = 1.003.
    assert tcsr.scalar_loss(logits, torch.tensor([3.0, -3.0]), 1).tolist() == pytest.approx(
        expected
    )


def test_a_finer_resolution_puts_more_bins_in_the_same_span():
    logits = torch.full((61,), -50.0).index_fill(0, torch.tensor(30 + 10), 0)
    assert tcsr.to_scalar(logits, 10).item() == pytest.approx(tcsr.unsquash(torch.tensor(1)).item())
    assert tcsr.scalar_loss(logits, tcsr.unsquash(torch.tensor(1)), 10).item() == pytest.approx(
        0, abs=1e-3
    )


def test_motion_is_the_amplified_changes_and_the_last_frame():
    stack = torch.rand(2, 12, 4, 6)
    expected = torch.cat([24 * (stack[:, 3:] - stack[:, :9]), stack[:, 9:]], 1)
    torch.testing.assert_close(tcsr.Motion(3)(stack), expected)


def bare_head():
    head = tcsr.SimSiam(2)
    head.projector = head.predictor = nn.Identity()
    return head


def test_simsiam_and_tcsr_by_hand():
    unrolled = torch.tensor([[1.0, 0], [1, 1], [4, 5]])[:, None].requires_grad_()
    targets = torch.tensor([[0.0, 2], [0, 3], [2, 3]])[:, None].requires_grad_()
    assert bare_head()(unrolled, targets)[:2, 0].tolist() == pytest.approx([0, -(0.5**0.5)])
    # Changes (0, 1), (3, 4) against (0, 1), (2, 0).
    loss = tcsr.tcsr_loss(bare_head(), unrolled, targets)
    assert loss[:, 0].tolist() == pytest.approx([-1, -0.6])


def test_simsiam_sends_no_gradient_to_its_target():
    online = torch.randn(2, 4, 6, requires_grad=True)
    target = torch.randn(2, 4, 6, requires_grad=True)
    tcsr.SimSiam(6)(online, target).sum().backward()
    assert online.grad.any() and target.grad is None


@pytest.mark.parametrize("with_tcsr", [False, True])
def test_the_whole_loss_by_hand(with_tcsr, monkeypatch):
    """Two samples, the second of which ends its episode with its second action."""
    cfg = tiny(tcsr=with_tcsr, value_weight=0.25)
    learner = make_learner(cfg, 3)
    batch = random_batch(cfg, B=2)
    batch.weight[:] = torch.tensor([1.0, 0.5])
    batch.alive[2:, 1] = batch.prefix_known[2:, 1] = False
    batch.value_known[3:, 1] = False
    batch.policy[:] = torch.tensor([0.25, 0.75, 0])
    learner.model.prediction.policy[-1][-1].bias.data = torch.tensor([0.5, 0.25, 0.25]).log()
    monkeypatch.setattr(learner.consistency, "forward", lambda x, y: torch.full((5, 2), -0.5))
    if with_tcsr:
        monkeypatch.setattr(learner.change, "forward", lambda x, y: torch.full((5, 2), -0.25))
    total, error, figures = learner(batch)

    uniform = math.log(21)
    policy = 0.25 * math.log(2) + 0.75 * math.log(4)
    terms = {  # weight, loss per step, steps that count in each sample
        "value": (0.25, uniform, 6, 3),
        "policy": (1, policy, 6, 2),
        "prefix": (1, uniform, 5, 2),
        "consistency": (2, -0.5, 5, 1),
    } | ({"tcsr": (0.2, -0.25, 5, 1)} if with_tcsr else {})
    first, second = (sum(w * x * steps[i] / 5 for w, x, *steps in terms.values()) for i in (0, 1))
    assert total.tolist() == pytest.approx([first, 0.5 * second], rel=1e-5)
    logged = {
        name[5:]: figure.item() for name, figure in figures.items() if name.startswith("loss_")
    }
    assert logged == pytest.approx(
        {name: x * (a + b) / 2 / 5 for name, (_, x, a, b) in terms.items()}
    )
    torch.testing.assert_close(error, batch.value[0].abs())


def test_the_heads_compare_the_right_latents():
    cfg = tiny(tcsr=True, shift=2)
    learner = awake(cfg)
    batch = random_batch(cfg)
    seen = {}
    learner.consistency.register_forward_pre_hook(lambda _, inputs: seen.update(consistency=inputs))
    learner.change.register_forward_pre_hook(lambda _, inputs: seen.update(change=inputs))
    torch.manual_seed(1)
    learner(batch)

    torch.manual_seed(1)
    online = tcsr.augment(batch.frames[:, :4], 2)
    other = tcsr.augment(batch.frames, 2)
    unrolled = torch.stack(
        [tcsr.flatten(latent) for latent in learner.unroll(online, batch.action)]
    )
    real = tcsr.flatten(
        learner.model.representation(torch.cat([other[:, k : k + 4] for k in range(6)]))
    ).view(6, 8, -1)
    torch.testing.assert_close(seen["consistency"], (unrolled[1:], real[1:]))
    torch.testing.assert_close(seen["change"], (unrolled.diff(dim=0), real.diff(dim=0)))
    assert not torch.allclose(unrolled[0], real[0], atol=0.1)


def test_garbage_in_masked_targets_changes_no_gradient():
    cfg = tiny(tcsr=True)
    learner = awake(cfg)
    batch = random_batch(cfg)
    batch.alive[2:, :4] = batch.prefix_known[2:, :4] = False
    batch.value_known[3:, :4] = False
    before = gradients(learner, batch)
    batch.policy[2:, :4] = 50
    batch.value[3:, :4] = -1e6
    batch.prefix[2:, :4] = 1e6
    torch.testing.assert_close(gradients(learner, batch), before, rtol=0, atol=0)
    batch.prefix[1, 0] += 1  # the terminal step's reward does count
    assert not torch.equal(
        *(g["model.prefix.from_input.weight"] for g in (gradients(learner, batch), before))
    )


def test_a_sample_of_weight_zero_adds_no_loss():
    cfg = tiny(tcsr=True)
    learner = awake(cfg)
    batch = random_batch(cfg)
    batch.weight[0] = 0
    before = gradients(learner, batch)
    batch.policy[:, 0] = 50
    batch.value[:, 0] = -1e6
    batch.prefix[:, 0] = 1e6
    torch.testing.assert_close(gradients(learner, batch), before, rtol=0, atol=0)
    assert not learner(batch._replace(weight=torch.zeros(8))).loss.any()


def test_the_gradient_scale_applies_once_per_unrolled_step():
    def gradient(scale, k):
        torch.manual_seed(0)
        learner = make_learner(tiny(gradient_scale=scale), 3)
        observation = torch.rand(4, 4, 32, 32, requires_grad=True)
        learner.unroll(observation, torch.randint(3, (5, 4)))[k].square().sum().backward()
        return observation.grad

    for k in 0, 1, 3:
        torch.testing.assert_close(gradient(0.5, k), gradient(1.0, k) * 0.5**k)


@pytest.mark.parametrize("with_tcsr", [False, True])
def test_autocast_gives_every_parameter_nearly_its_float32_gradient(with_tcsr):
    # A cosine of only a few numbers is mostly chance.
    cfg = tiny(tcsr=with_tcsr, unroll=2, planes=32)
    learner = awake(cfg)
    batch = random_batch(cfg, B=64)
    exact = gradients(learner, batch)
    rounded = gradients(learner, batch, Speed(bf16=True))
    for name, gradient in exact.items():
        assert rounded[name] is not None, name
        if gradient.norm() > 1e-4:  # a bias before a BN has none
            assert F.cosine_similarity(gradient.flatten(), rounded[name].flatten(), 0) > 0.8, name


def test_augmentation_is_pad_crop_and_brightness():
    frames = torch.randint(1, 256, (1, 3, 12, 12), dtype=torch.uint8)
    padded = F.pad(frames / 255, (2, 2, 2, 2), "replicate")[0]
    crops = torch.stack([padded[:, y : y + 12, x : x + 12] for y in range(5) for x in range(5)])
    ratio = (tcsr.augment(frames.expand(400, -1, -1, -1), 2)[:, None] / crops).flatten(2)
    matches = ratio.std(2) < 1e-5
    assert (matches.sum(1) == 1).all() and matches.any(0).all()
    brightness = ratio.mean(2)[matches]
    assert (brightness.min().item(), brightness.max().item()) == pytest.approx((0.9, 1.1))
    assert brightness.std().item() == pytest.approx(0.048, abs=0.005)


def test_a_still_scene_has_the_same_target_at_every_step():
    cfg = tiny(grey=False, shift=2)
    still = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8).repeat(1, 9, 1, 1)
    targets = make_learner(cfg, 3).encode_targets(still).unflatten(0, (6, 8))
    assert targets.std() > 0.1
    torch.testing.assert_close(targets, targets[:1].expand_as(targets))


def test_without_the_heads_block_only_its_weights_are_gone():
    whole, lean = (
        make_learner(tiny(head_block=block), 3).state_dict().keys() for block in (True, False)
    )
    assert (
        whole - lean
        == {name for name in whole if name.startswith("model.prediction.block.")}
        != set()
    )


@pytest.mark.parametrize("name", config.PRESETS)
def test_the_decoder_gives_back_an_observations_shape(name):
    cfg = config.preset(name, decoder=True)
    learner = make_learner(cfg, 3)
    observation = torch.rand(2, cfg.stack * cfg.channels, *cfg.frame_shape[1:])
    assert learner.decoder(learner.model.representation(observation)).shape == observation.shape


def test_the_decoder_learns_from_real_latents_alone():
    cfg = tiny(decoder=True, decoder_batch=4)
    learner = awake(cfg)
    batch = random_batch(cfg)
    seen = {}
    learner.model.representation.register_forward_hook(
        lambda _, x, y: seen.setdefault("encoder", (x[0], y)) and None
    )
    learner.decoder.register_forward_hook(lambda _, x, y: seen.update(decoder=(x[0], y)))
    figures = learner(batch).figures
    (observation, latent) = seen["encoder"]
    (given, decoded) = seen["decoder"]
    assert torch.equal(given, latent[:4]) and not given.requires_grad
    torch.testing.assert_close(figures["loss_decoder"], (decoded - observation[:4]).square().mean())


def test_the_figures_that_show_learning_by_hand():
    learner = make_learner(tiny(), 3)
    batch = random_batch(tiny(), B=64)
    batch.policy[0] = torch.tensor([0.5, 0.5, 0])
    batch.rewarded[:] = False
    # Where a new model predicts 0.
    batch.rewarded[2, :16] = True
    batch.prefix[2] = 3
    figures = {name: figure.item() for name, figure in learner(batch).figures.items()}
    assert (figures["policy_entropy"], figures["visit_entropy"]) == pytest.approx(
        (math.log(3), math.log(2))
    )
    assert figures["reward_error"] / figures["rewarded"] == pytest.approx(3)
    assert figures["latent_spread"] > 0.3

    last_bn = learner.model.representation[-1].body[-1][-1]
    last_bn.bias.data.fill_(1e4)  # every latent is now the same, but for a trace
    assert learner(batch).figures["latent_spread"] < 0.01
