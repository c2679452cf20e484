"""Each fast path gives the plain path's results, and the GPU path is checked as far as it can be
without one.
"""

import dataclasses
import functools
import shutil
import signal
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch._inductor import config as inductor_config

import eval as evaluation
import tcsr
import train
from checks import assert_same, refusal
from fakes import Catch, make_learner, make_model, random_batch, tiny, trainer_at
from no_gpu import Graph, OnlyMeta, use_graphs
from tcsr import Batch, BatchNorm, Motion, steps_at_once
from tcsr_lib import config
from tcsr_lib.planner import Planner, snapshot
from tcsr_lib.system.speed import Folded, Lane, Speed

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def exact(emulate):
    emulate(Catch)
    torch.compiler.reset()
    # Compiled code draws as eager code does.
    same_draws = inductor_config.patch(fallback_random=True)
    with same_draws, torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def settings(**changes):
    """The paper's architecture and optimiser, small.

    Every schedule moves within the first few updates.
    """
    paper = dict(
        encoder="residual",
        grey=False,
        one_hot_actions=False,
        optimiser="sgd",
        gradient_scale=0.5,
        tcsr=True,
    )
    paper |= dict(batch_norm="per_step")
    quick = dict(
        steps=160,
        updates=12,
        learning_rate=0.01,
        acting_every=2,
        target_every=3,
        sweep_batch=24,
        unroll=2,
    )
    return tiny(**paper | quick | changes)


def learned(net):
    """Its state, but for BN's count of batches, which compiled code does not keep."""
    return {name: x for name, x in net.state_dict().items() if "num_batches" not in name}


def assert_alike(a, b, tolerance):
    for name in "action", "policy":
        assert torch.equal(getattr(a.replay, name), getattr(b.replay, name))
    close = dict(rtol=tolerance, atol=tolerance)
    for name, *pair in zip(
        a.figure_names, torch.stack(a.figures).T, torch.stack(b.figures).T, strict=True
    ):
        # Rounding differs between CPUs, and a gradient jumps where it tips a ReLU over. The losses
        # are continuous.
        torch.testing.assert_close(
            *pair, rtol=tolerance * (20 if name == "gradient_norm" else 1), atol=tolerance
        )
    torch.testing.assert_close(a.replay.priority, b.replay.priority, **close)
    torch.testing.assert_close(learned(a.learner), learned(b.learner), **close)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "speed, tolerance", [(Speed(folded=True), 1e-4), (Speed(True, bf16=True, folded=True), 0.1)]
)
def test_a_frozen_paper_network_gives_the_plain_outputs(speed, tolerance, device):
    cfg = config.preset("paper", device=device)
    model = speed.place(make_model(cfg, 4), device).eval()
    frozen = Planner(cfg, speed, model)
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.1 if weight.dim() == 1 else 0.005)
    frozen.load(snapshot(model))
    unfolded = [
        name for name, module in frozen.model.named_modules() if isinstance(module, BatchNorm)
    ]
    assert unfolded == ["prefix.head.0"]  # it follows no layer

    def outputs(net):
        latent, memory, value, logits = net.observe(observation)
        return [
            x.float()
            for x in (
                value,
                logits,
                *net.imagine(latent, memory, torch.tensor([0, 3], device=device)),
            )
        ]

    observation = torch.randint(256, (2, 12, 96, 96), dtype=torch.uint8, device=device)
    torch.testing.assert_close(
        outputs(frozen.model), outputs(model), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("grey, stack", [(True, 4), (False, 4), (True, 1)])
def test_folding_motion_changes_neither_the_latents_nor_their_gradients(grey, stack):
    cfg = tiny(grey=grey, stack=stack)
    plain = make_model(cfg, 4).representation
    # A copy must use its own weights.
    folded = deepcopy(Speed(True, folded=True).place(deepcopy(plain), "cpu"))
    assert isinstance(plain[0], Motion) and not isinstance(folded[0], Motion)
    frames = torch.rand(8, stack * cfg.channels, 32, 32)
    found = [
        (net(frames), *torch.autograd.grad(net(frames).square().mean(), net.parameters()))
        for net in (plain, folded)
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_with_motion_folded_a_still_picture_cancels_even_in_bf16():
    speed = Speed(True, bf16=True, folded=True)
    layer = speed.place(make_model(tiny(), 4), "cpu").representation[1][0]
    layer.weight.data[:, -1] = 0  # it sees only the changes
    with speed.autocast("cpu"):
        assert layer(torch.rand(2, 1, 32, 32).expand(2, 4, 32, 32).bfloat16()).abs().max() < 1e-4


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_the_fused_optimiser_follows_the_plain_one_as_the_rate_changes(optimiser):
    plain, fused = (
        trainer_at(0, settings(optimiser=optimiser), Speed(True, fused=fused))
        for fused in (False, True)
    )
    for rate in 0.01, 0.05, 0.002:
        for trainer in plain, fused:
            torch.manual_seed(int(1000 * rate))
            for parameter in trainer.learner.parameters():
                parameter.grad = torch.randn_like(parameter)
            trainer.optimisers[0].param_groups[0]["lr"] = trainer.learning_rate.fill_(rate)
            trainer.optimisers[0].step()
    torch.testing.assert_close(fused.learner.state_dict(), plain.learner.state_dict())


def test_a_channels_last_update_is_the_plain_update():
    assert_alike(
        trainer_at(1, settings(), Speed(channels_last=True)),
        trainer_at(1, settings(), Speed()),
        1e-3,
    )


@pytest.mark.parametrize("shape", [(12, 5), (12, 5, 2, 3)])
@pytest.mark.parametrize("compiling", [False, True])
def test_bn_over_steps_at_once_is_pytorchs_bn_on_each_in_turn(monkeypatch, shape, compiling):
    ours = BatchNorm(5)
    theirs = (torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d)(5)
    ours.weight.data, ours.bias.data = torch.randn(2, 5)
    theirs.load_state_dict(ours.state_dict())
    x = (3 * torch.randn(shape) + 1).requires_grad_()
    probe = torch.randn(shape)
    # The first is not recorded.
    expected = torch.cat([deepcopy(theirs)(x[:4]), theirs(x[4:8]), theirs(x[8:])])
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: compiling)
    with steps_at_once(ours, 3, "per_step", unrecorded=1):
        actual = ours(x)
    torch.testing.assert_close((actual, learned(ours)), (expected, learned(theirs)))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, probe) for y in (actual, expected)))


@pytest.mark.slow
def test_the_networks_and_losses_trace_once_as_whole_graphs(monkeypatch):
    """`Speed.compile` asks for a full graph, so a break raises.

    Tracing alone needs no C++ compiler.
    """
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    # At ten times that, rounding alone grows past the tolerance.
    cfg = settings(sweep_batch=4, learning_rate=0.001)
    eager = Speed(channels_last=True, folded=True, fused=True)
    traced = trainer_at(1, cfg, dataclasses.replace(eager, compiled=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        while traced.update < 4:
            traced.advance()
        # As in eval.
        Planner(cfg, traced.speed, traced.model)(
            traced.replay.observations(0, 4), traced.replay.legal
        )
    assert_alike(traced, trainer_at(4, cfg, eager), 1e-3)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
@pytest.mark.parametrize("device", DEVICES)
@inductor_config.patch({"cpp.simdlen": 1})  # scalar C++ compiles far sooner
def test_the_compiled_update_has_the_eager_losses_and_gradients(device):
    trainer = trainer_at(
        4,
        settings(device=device, encoder="strided", unroll=1, tcsr=False),
        Speed(channels_last=True),
    )
    learner = trainer.learner
    batch = trainer.sample()
    results = []
    for speed in Speed(), Speed(compiled=True):
        torch.manual_seed(1)
        copy = deepcopy(learner)
        outputs = speed.compile(copy)(batch)
        outputs.loss.mean().backward()
        results.append(
            (outputs, [parameter.grad for parameter in copy.parameters()], learned(copy))
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.compiles
def test_a_compiled_frozen_network_gives_the_eager_outputs():
    trainer = trainer_at(4, settings(device="cuda"), Speed(channels_last=True, folded=True))
    compiled = Planner(
        trainer.cfg, Speed(channels_last=True, folded=True, compiled=True), trainer.model
    )
    observation = trainer.replay.observations(0, 8)
    action = torch.arange(8, device="cuda") % 3
    root = trainer.acting.observe(observation)
    torch.testing.assert_close(compiled.observe(observation), root, rtol=1e-3, atol=1e-4)
    step = trainer.acting.model.imagine(*root[:2], action)
    torch.testing.assert_close(
        compiled.speed.compile(compiled.model.imagine)(*root[:2], action),
        step,
        rtol=1e-3,
        atol=1e-4,
    )


def loss_gradients(learner, batch, device, speed):
    learner = speed.place(deepcopy(learner), device)
    speed.compile(learner)(Batch._make(x.to(device) for x in batch)).loss.mean().backward()
    return {name: weight.grad.cpu() for name, weight in learner.named_parameters()}


def assert_gradients_are_a_plain_cpus(device, speed, monkeypatch):
    """Every parameter's, with the residual encoder. The devices would augment by other draws."""
    monkeypatch.setattr(tcsr, "augment", lambda frames, shift: frames / 255)
    cfg = settings(planes=16, frame_size=48)
    learner = make_learner(cfg, 3)
    batch = random_batch(cfg, B=32)
    for head in (module for module in learner.modules() if isinstance(module, tcsr.Readout)):
        head[-1].reset_parameters()  # at zero, they would pass no gradient on
    expected = loss_gradients(learner, batch, "cpu", Speed())
    found = loss_gradients(learner, batch, device, speed)
    floor = max(gradient.norm() for gradient in expected.values()) / 1000  # a bias before BN has 0
    errors = {name: (found[name] - x).norm() / (x.norm() + floor) for name, x in expected.items()}
    assert {name: error for name, error in errors.items() if not error < 0.05} == {}


@pytest.mark.parametrize("device", DEVICES)
def test_every_eager_gradient_is_a_plain_cpus(device, monkeypatch):
    assert_gradients_are_a_plain_cpus(device, Speed(channels_last=True), monkeypatch)


@pytest.mark.gpu
@pytest.mark.compiles
def test_every_compiled_gradient_is_a_plain_cpus(monkeypatch):
    assert_gradients_are_a_plain_cpus("cuda", Speed(channels_last=True, compiled=True), monkeypatch)


def test_so_is_every_gradient_of_the_code_that_only_the_compiler_takes(monkeypatch):
    def compile(self, learner):
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: self.compiled)
        return learner

    monkeypatch.setattr(Speed, "compile", compile)
    assert_gradients_are_a_plain_cpus("cpu", Speed(channels_last=True, compiled=True), monkeypatch)


def test_a_pool_with_a_wrong_gradient_would_be_caught(monkeypatch):
    def pool(self, x):
        if x.requires_grad and x.is_contiguous(memory_format=torch.channels_last):
            x.register_hook(lambda gradient: gradient.roll((1, 1), (2, 3)))
        return torch.nn.functional.avg_pool2d(x, 3, 2)

    monkeypatch.setattr(torch.nn.AvgPool2d, "forward", pool)
    with pytest.raises(AssertionError, match="representation.0.0.weight"):
        assert_gradients_are_a_plain_cpus("cpu", Speed(channels_last=True), monkeypatch)


def test_no_average_pool_pads_for_itself():
    learner = make_learner(config.preset("large", decoder=True), 4)
    assert [m.padding for m in learner.modules() if isinstance(m, torch.nn.AvgPool2d)] == [0, 0]


# A user's own layers, and the check that a run begins with.


def with_encoder(monkeypatch, *layers):
    encoder = torch.nn.Sequential(*layers, torch.nn.MaxPool2d(16))
    monkeypatch.setattr(tcsr, "representation", lambda sizes: deepcopy(encoder))
    return trainer_at(0, tiny())


@pytest.mark.parametrize("motion", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        BatchNorm(8),
        torch.nn.BatchNorm2d(8, eps=1e-3),
        torch.nn.BatchNorm2d(8, affine=False),
        torch.nn.GroupNorm(2, 8),
    ],
    ids=str,
)
def test_folding_keeps_a_layers_own_settings(monkeypatch, norm, motion):
    layer = torch.nn.Conv2d(4, 8, 3, padding=2, dilation=2, padding_mode="reflect")
    layers = [Motion(1)] * motion + [torch.nn.Sequential(layer, norm)]
    if hasattr(norm, "running_var"):
        norm.running_var.fill_(1e-3)
        norm.eps = 1e-3
    trainer = with_encoder(monkeypatch, *layers)
    trainer.check_planners()
    frames = torch.rand(2, 4, 32, 32)
    expected = tcsr.representation(None).eval()(frames)
    torch.testing.assert_close(
        trainer.acting.model.representation(frames), expected, rtol=1e-4, atol=0.01
    )


def test_a_run_would_refuse_a_fold_with_the_wrong_epsilon(monkeypatch, tmp_path):
    with_encoder(
        monkeypatch,
        torch.nn.Sequential(torch.nn.Conv2d(4, 8, 1), torch.nn.BatchNorm2d(8, eps=1e-3)),
    )
    fold = Folded.__init__
    monkeypatch.setattr(Folded, "__init__", lambda self, layer, eps: fold(self, layer, 1e-5))
    flags = ["--game", "Pong", "--preset", "smoke", "--out", tmp_path / "run"]
    assert "the network that searches gives a latent that is" in refusal(
        train.main, flags, tmp_path
    )


def test_it_would_refuse_a_compiled_search_that_is_wrong(monkeypatch):
    def compile(self, function):
        def wrong(model, tree, *others):
            function(model, tree, *others)
            tree.value.add_(0.5)

        return wrong if function.__class__.__name__ == "function" else function

    monkeypatch.setattr(Speed, "compile", compile)
    with pytest.raises(config.UserError, match="imagined value"):
        trainer_at(0, tiny()).check_planners()


def test_it_would_refuse_a_graph_that_does_not_replay(monkeypatch):
    use_graphs(monkeypatch)
    trainer_at(0, tiny(frame_size=16, sweep_batch=8)).check_planners()
    monkeypatch.setattr(Graph, "replay", bool)
    with pytest.raises(config.UserError, match="captured"):
        trainer_at(0, tiny(frame_size=16, sweep_batch=8)).check_planners()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", config.PRESETS)
def test_every_preset_passes_the_check_and_is_left_as_it_was(name, precision):
    trainer = trainer_at(0, config.preset(name, precision=precision, steps=512, simulations=1))
    before = snapshot(trainer.model), snapshot(trainer.acting.model)
    trainer.check_planners()
    assert_same((snapshot(trainer.model), snapshot(trainer.acting.model)), before)


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["", "mine"])
def test_compiled_code_is_kept_where_it_lasts_and_the_wait_is_announced(tmp_path, chosen):
    program = """if True:
        import train, tcsr_lib, tcsr_lib.system.speed as speed
        train.Trainer(tcsr_lib.preset("smoke"), speed.Speed(compiled=True))
        from torch._inductor.runtime.cache_dir_utils import cache_dir
        print(cache_dir())
        import warnings
        warnings.warn("\\nOnline softmax is disabled on the fly")
    """
    environment = {"HOME": str(tmp_path)} | (
        {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / chosen)} if chosen else {}
    )
    options = dict(env=environment, cwd=Path(train.__file__).parent, text=True, capture_output=True)
    printed = subprocess.run([sys.executable, "-c", program], check=True, **options)
    notice, folder = printed.stdout.splitlines()
    assert "softmax" not in printed.stderr
    assert folder == str(tmp_path / (chosen or ".cache/tcsr"))
    assert notice.startswith("Compiling.") and folder in notice


@pytest.fixture
def meta_trainer():
    cfg = settings(all_actions=True)
    object.__setattr__(cfg, "device", "meta")
    return trainer_at(0, cfg, Speed(channels_last=True, folded=True))  # meta has no fused optimiser


def test_a_search_and_an_update_read_nothing_back(meta_trainer):
    noise = torch.empty(8, 18, device="meta")
    ties = torch.empty(5, 18, 8, device="meta")
    with OnlyMeta():
        replay = meta_trainer.replay
        policy, value, *_ = meta_trainer.target.plan(
            replay.observations(0, 8), replay.legal, noise, ties
        )
        (figures,) = meta_trainer.gradient_step()
    assert (policy.shape, value.shape, figures.shape) == ((8, 18), (8,), (12,))


def test_the_meta_device_would_catch_a_read(meta_trainer, monkeypatch):
    monkeypatch.setattr(
        meta_trainer.replay, "prioritise", lambda position, error: error.max().item()
    )
    with pytest.raises(RuntimeError, match="meta"):
        meta_trainer.gradient_step()


def test_what_a_gpu_turns_on_and_no_compile_turns_off(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    cfg = config.preset("paper", device="cuda", precision="bf16")
    assert all(dataclasses.astuple(Speed.choose(cfg)))
    assert Speed.choose(cfg.replace(compile=False)) == Speed(
        channels_last=True, bf16=True, kernel=True
    )
    assert not Speed.choose(cfg.replace(search="plain")).kernel


@pytest.mark.gpu
@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_captured_graphs_give_the_eager_run(optimiser):
    """Twelve updates, over which the learning rate, β, the replay's size and the frozen weights all
    change.
    """
    cfg = settings(device="cuda", optimiser=optimiser)
    eager = Speed(True, folded=True, fused=True, kernel=True)
    captured = trainer_at(12, cfg, dataclasses.replace(eager, captured=True))
    assert captured.fast_gradient_step.calls > captured.fast_gradient_step.WARM_UP + 2
    assert_alike(captured, trainer_at(12, cfg, eager), 1e-4)


@pytest.mark.gpu
def test_acting_in_its_lane_waits_for_new_weights(monkeypatch):
    load = Planner.load

    def late(planner, weights):
        torch.cuda._sleep(10**8)  # cycles of the GPU, during which the host goes on
        load(planner, weights)

    def values(captured):
        cfg = settings(device="cuda", collect_share=1)
        speed = Speed(True, folded=True, fused=True, kernel=True, captured=captured)
        return trainer_at(12, cfg, speed).replay.value

    monkeypatch.setattr(Planner, "load", late)
    expected = values(captured=False)
    error = (values(captured=True) - expected).abs().max()
    monkeypatch.setattr(Lane, "catch_up", bool)
    error_without_waiting = (values(captured=True) - expected).abs().max()
    assert error < error_without_waiting / 10


@pytest.mark.gpu
@pytest.mark.compiles
def test_a_gpu_run_with_everything_on_resumes_and_evaluates_on_a_cpu(tmp_path, capsys, monkeypatch):
    cfg = settings(
        device="cuda", precision="auto", sweep_batch=4, eval_episodes=4, out=str(tmp_path)
    )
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
