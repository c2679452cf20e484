"""Each fast path gives the plain path's results, and the GPU path is checked as far as it can be without one."""

import dataclasses
import functools
import shutil
import signal
from copy import deepcopy

import pytest
import torch
from fakes import Catch, tiny, trainer_at
from no_gpu import OnlyMeta
from torch._inductor import config as inductor_config

import config
import eval as evaluation
import train
from planner import Planner, snapshot
from speed import Speed
from tcsr import BatchNorm, Model, Motion, steps_at_once

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def exact(emulate):
    emulate(Catch)
    torch.compiler.reset()
    same_draws = inductor_config.patch(fallback_random=True)  # compiled code draws as eager code does
    with same_draws, torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def settings(**changes):
    """The paper's architecture and optimiser, small. Every schedule moves within the first few updates."""
    paper = dict(encoder="residual", grey=False, one_hot_actions=False, optimiser="sgd", gradient_scale=0.5, tcsr=True)
    paper |= dict(batch_norm="per_step")
    quick = dict(steps=160, updates=12, learning_rate=0.01, acting_every=2, target_every=3, sweep_batch=24, unroll=2)
    return tiny(**paper | quick | changes)


def assert_alike(a, b, tolerance):
    for name in "action", "policy":
        assert torch.equal(getattr(a.replay, name), getattr(b.replay, name))
    close = dict(rtol=tolerance, atol=tolerance)
    for name, *pair in zip(a.figure_names, torch.stack(a.figures).T, torch.stack(b.figures).T, strict=True):
        # Rounding differs between CPUs, and a gradient jumps where it tips a ReLU over. The losses are continuous.
        torch.testing.assert_close(*pair, rtol=tolerance * (20 if name == "gradient_norm" else 1), atol=tolerance)
    torch.testing.assert_close(a.replay.priority, b.replay.priority, **close)
    torch.testing.assert_close(a.learner.state_dict(), b.learner.state_dict(), **close)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("speed, tolerance", [(Speed(folded=True), 1e-4), (Speed(True, bf16=True, folded=True), 0.1)])
def test_a_frozen_paper_network_gives_the_plain_outputs(speed, tolerance, device):
    cfg = config.preset("paper", device=device)
    model = speed.place(Model(cfg, 4), device).eval()
    frozen = Planner(cfg, speed, model)
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.1 if weight.dim() == 1 else 0.005)
    frozen.load(snapshot(model))
    unfolded = [name for name, module in frozen.model.named_modules() if isinstance(module, BatchNorm)]
    assert unfolded == ["prefix.head.0"]  # it follows no layer

    def outputs(net):
        latent, memory, value, logits = net.observe(observation)
        return [x.float() for x in (value, logits, *net.imagine(latent, memory, torch.tensor([0, 3], device=device)))]

    observation = torch.randint(256, (2, 12, 96, 96), dtype=torch.uint8, device=device)
    torch.testing.assert_close(outputs(frozen.model), outputs(model), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("grey, stack", [(True, 4), (False, 4), (True, 1)])
def test_folding_motion_changes_neither_the_latents_nor_their_gradients(grey, stack):
    cfg = tiny(grey=grey, stack=stack)
    plain = Model(cfg, 4).representation
    folded = deepcopy(Speed(True, folded=True).place(deepcopy(plain), "cpu"))  # a copy must use its own weights
    assert not any(isinstance(module, Motion) for module in folded.modules())
    frames = torch.rand(8, stack * cfg.channels, 32, 32)
    found = [
        (net(frames), *torch.autograd.grad(net(frames).square().mean(), net.parameters())) for net in (plain, folded)
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_with_motion_folded_a_still_picture_cancels_even_in_bf16():
    speed = Speed(True, bf16=True, folded=True)
    layer = speed.place(Model(tiny(), 4), "cpu").representation[1][0]
    layer.weight.data[:, -1] = 0  # it sees only the changes
    with speed.autocast("cpu"):
        assert layer(torch.rand(2, 1, 32, 32).expand(2, 4, 32, 32).bfloat16()).abs().max() < 1e-4


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_the_fused_optimiser_follows_the_plain_one_as_the_rate_changes(optimiser):
    plain, fused = (trainer_at(0, settings(optimiser=optimiser), Speed(True, fused=fused)) for fused in (False, True))
    for rate in 0.01, 0.05, 0.002:
        for trainer in plain, fused:
            torch.manual_seed(int(1000 * rate))
            for parameter in trainer.learner.parameters():
                parameter.grad = torch.randn_like(parameter)
            trainer.optimisers[0].param_groups[0]["lr"] = trainer.learning_rate.fill_(rate)
            trainer.optimisers[0].step()
    torch.testing.assert_close(fused.learner.state_dict(), plain.learner.state_dict())


def test_a_channels_last_update_is_the_plain_update():
    assert_alike(trainer_at(1, settings(), Speed(channels_last=True)), trainer_at(1, settings(), Speed()), 1e-3)


@pytest.mark.parametrize("shape", [(12, 5), (12, 5, 2, 3)])
@pytest.mark.parametrize("compiling", [False, True])
def test_bn_over_steps_at_once_is_pytorchs_bn_on_each_in_turn(monkeypatch, shape, compiling):
    ours, theirs = BatchNorm(5), (torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d)(5)
    ours.weight.data, ours.bias.data = torch.randn(2, 5)
    theirs.load_state_dict(ours.state_dict())
    x, probe = (3 * torch.randn(shape) + 1).requires_grad_(), torch.randn(shape)
    expected = torch.cat([deepcopy(theirs)(x[:4]), theirs(x[4:8]), theirs(x[8:])])  # the first is not recorded
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    with steps_at_once(ours, 3, "per_step", unrecorded=1):
        actual = ours(x)
    torch.testing.assert_close((actual, ours.state_dict()), (expected, theirs.state_dict()))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, probe) for y in (actual, expected)))


@pytest.mark.slow
def test_the_networks_and_losses_trace_once_as_whole_graphs(monkeypatch):
    """`Speed.compile` asks for a full graph, so a break raises. Tracing alone needs no C++ compiler."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    cfg = settings(sweep_batch=4, learning_rate=0.001)  # at ten times that, rounding alone grows past the tolerance
    eager = Speed(channels_last=True, folded=True, fused=True)
    traced = trainer_at(1, cfg, dataclasses.replace(eager, compiled=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        while traced.update < 4:
            traced.advance()
        Planner(cfg, traced.speed, traced.model)(traced.replay.observations(0, 4), traced.replay.legal)  # as in eval
    assert_alike(traced, trainer_at(4, cfg, eager), 1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
@pytest.mark.parametrize("device", DEVICES)
@inductor_config.patch({"cpp.simdlen": 1})  # scalar C++ compiles far sooner
def test_the_compiled_update_has_the_eager_losses_and_gradients(device):
    trainer = trainer_at(4, settings(device=device, encoder="strided", unroll=1, tcsr=False), Speed(channels_last=True))
    learner, batch, results = trainer.learner, trainer.sample(), []
    for speed in Speed(), Speed(compiled=True):
        torch.manual_seed(1)
        copy = deepcopy(learner)
        outputs = speed.compile(copy)(batch)
        outputs.loss.mean().backward()
        results.append((outputs, [parameter.grad for parameter in copy.parameters()], copy.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_a_compiled_frozen_network_gives_the_eager_outputs():
    trainer = trainer_at(4, settings(device="cuda"), Speed(channels_last=True, folded=True))
    compiled = Planner(trainer.cfg, Speed(channels_last=True, folded=True, compiled=True), trainer.model)
    observation, action = trainer.replay.observations(0, 8), torch.arange(8, device="cuda") % 3
    root = trainer.acting.observe(observation)
    torch.testing.assert_close(compiled.observe(observation), root, rtol=1e-3, atol=1e-4)
    step = trainer.acting.imagine(*root[:2], action)
    torch.testing.assert_close(compiled.imagine(*root[:2], action), step, rtol=1e-3, atol=1e-4)


@pytest.fixture
def meta_trainer():
    cfg = settings(all_actions=True)
    object.__setattr__(cfg, "device", "meta")
    return trainer_at(0, cfg, Speed(channels_last=True, folded=True))  # meta has no fused optimiser


def test_a_search_and_an_update_read_nothing_back(meta_trainer):
    noise, ties = torch.empty(8, 18, device="meta"), torch.empty(5, 18, 8, device="meta")
    with OnlyMeta():
        replay = meta_trainer.replay
        policy, value, _ = meta_trainer.target.plan(replay.observations(0, 8), replay.legal, noise, ties)
        (figures,) = meta_trainer.gradient_step()
    assert (policy.shape, value.shape, figures.shape) == ((8, 18), (8,), (12,))


def test_the_meta_device_would_catch_a_read(meta_trainer, monkeypatch):
    monkeypatch.setattr(meta_trainer.replay, "prioritise", lambda position, error: error.max().item())
    with pytest.raises(RuntimeError, match="meta"):
        meta_trainer.gradient_step()


def test_what_a_gpu_turns_on_and_no_compile_turns_off(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    cfg = config.preset("paper", device="cuda", precision="bf16")
    assert all(dataclasses.astuple(Speed.choose(cfg)))
    assert Speed.choose(dataclasses.replace(cfg, compile=False)) == Speed(channels_last=True, bf16=True, kernel=True)
    assert not Speed.choose(dataclasses.replace(cfg, search="plain")).kernel


@pytest.mark.gpu
@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_captured_graphs_give_the_eager_run(optimiser):
    """Twelve updates, over which the learning rate, β, the replay's size and the frozen weights all change."""
    cfg, eager = settings(device="cuda", optimiser=optimiser), Speed(True, folded=True, fused=True, kernel=True)
    captured = trainer_at(12, cfg, dataclasses.replace(eager, captured=True))
    assert captured.fast_update.calls > captured.fast_update.WARM_UP + 2
    assert_alike(captured, trainer_at(12, cfg, eager), 1e-4)


@pytest.mark.gpu
def test_a_gpu_run_with_everything_on_resumes_and_evaluates_on_a_cpu(tmp_path, capsys, monkeypatch):
    cfg = settings(device="cuda", precision="auto", sweep_batch=4, eval_episodes=4, out=str(tmp_path))
    learn = train.Trainer.learn

    def interrupted(trainer):
        if trainer.update == 5:
            signal.raise_signal(signal.SIGTERM)
        learn(trainer)

    monkeypatch.setattr(train.Trainer, "learn", interrupted)
    with pytest.raises(SystemExit):
        train.train(cfg)
    assert train.train(cfg)["updates"] == 12
    evaluation.main([str(tmp_path), "--device", "cpu"])
    assert "after 12 of 12 updates" in capsys.readouterr().out
