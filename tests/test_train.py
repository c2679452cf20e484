"""The loop: what it refreshes when, that it repeats and resumes to the bit, and that it learns."""

import pytest
import torch

import train
from checks import assert_same, outcome
from fakes import RECIPE, Catch, labelled, stopping_often, tiny, trainer_at
from tcsr_lib import config
from tcsr_lib.config import UserError
from tcsr_lib.planner import Plan, snapshot
from tcsr_lib.run import clock
from tcsr_lib.store.run_folder import RunFolder


@pytest.fixture(autouse=True)
def catch(emulate):
    emulate(Catch)


def short(tmp_path, name, **changes):
    settings = dict(
        steps=120,
        updates=12,
        acting_every=2,
        target_every=4,
        sweep_batch=24,
        checkpoint_every=3,
        tcsr=True,
    )
    return tiny(out=str(tmp_path / name), **settings | changes)


@pytest.mark.parametrize("lag, age_of_target", [(True, 3), (False, 6)])
def test_the_frozen_networks_are_as_old_as_they_should_be(lag, age_of_target):
    trainer = trainer_at(
        0, tiny(steps=80, updates=9, acting_every=2, target_every=3, target_lag=lag)
    )
    history = {}
    while trainer.update < 8:
        trainer.advance()
        history[trainer.update] = snapshot(trainer.model)
    assert_same(trainer.acting.weights, history[8])
    assert_same(trainer.target.weights, history[age_of_target])


@pytest.mark.parametrize("fold", [False, True])
def test_a_refreshed_network_gives_the_online_networks_outputs(fold):
    trainer = trainer_at(10, tiny(compile=fold, learning_rate=0.01))
    observation = trainer.replay.observations(0, 8)
    action = torch.arange(8) % 3
    root = trainer.model.eval().observe(observation)
    assert root[2].std() > 1e-4
    torch.testing.assert_close(trainer.acting.observe(observation), root, atol=1e-4, rtol=1e-4)
    step = trainer.model.imagine(*root[:2], action)
    torch.testing.assert_close(
        trainer.acting.model.imagine(*root[:2], action), step, atol=1e-4, rtol=1e-4
    )


def test_acting_and_reanalysis_move_no_bn_statistics():
    trainer = trainer_at(1, tiny(compile=False))
    models = trainer.model, trainer.acting.model, trainer.target.model
    before = [snapshot(model) for model in models]
    trainer.act()
    trainer.replay.swept = 0
    trainer.reanalyse(trainer.replay)
    assert_same([snapshot(model) for model in models], before)


@pytest.mark.parametrize("update, temperature", [(0, 1), (20, 0.5), (30, 0.25)])
def test_acting_applies_the_temperature(update, temperature):
    trainer = trainer_at(0, tiny(envs=256, steps=2048, frame_size=16))
    visits = torch.tensor([0.6, 0.4, 0])
    trainer.acting = lambda observation, legal: Plan(
        visits.expand(256, 3), torch.zeros(256), torch.zeros(256), None
    )
    trainer.update = update
    while trainer.steps < 2048:
        trainer.act()
    # The first steps are random.
    shares = trainer.replay.action[256:2048].bincount(minlength=3) / 1792
    torch.testing.assert_close(
        shares, visits ** (1 / temperature) / (visits ** (1 / temperature)).sum(), atol=0.03, rtol=0
    )


def test_a_position_with_no_value_target_keeps_its_priority(emulate):
    emulate(labelled(lambda *_: 1000))
    trainer = trainer_at(0, tiny())
    while trainer.steps < 16:
        trainer.act()
    trainer.replay.priority[:16] = 7
    trainer.learn()  # on all sixteen. Nothing is known yet of what follows each environment's last
    assert (trainer.replay.priority[:16] == 7).tolist() == [False] * 12 + [True] * 4


@pytest.mark.parametrize("value_target", ["network", "search"])
def test_a_sweep_labels_every_stored_position_and_no_other(value_target):
    trainer = trainer_at(20, tiny(sweep_batch=48, target_lag=False, value_target=value_target))
    replay = trainer.replay
    acted = trainer.replay.acted_policy.clone()
    size = replay.size
    replay.value[:] = 99
    replay.policy[:] = 99
    while trainer.update == 20:
        trainer.advance()
    assert replay.size % 48 and (replay.value[replay.size :] == 99).all()
    torch.testing.assert_close(replay.policy[: replay.size].sum(1), torch.ones(replay.size))
    network = trainer.target.observe(replay.observations(0, replay.size))[2]
    assert torch.allclose(replay.value[: replay.size], network, atol=1e-5) == (
        value_target == "network"
    )
    assert_same(replay.acted_policy[:size], acted[:size])


@pytest.mark.parametrize("rewarded", [False, True])
def test_the_log_counts_rewards_in_replay(emulate, rewarded):
    emulate(labelled(lambda *_: 1000, lambda env, game, t: -3 * (rewarded and t == 1)))
    line = trainer_at(1, tiny()).log_line()
    assert line["rewards_in_replay"] == 4 * rewarded and line["score"] is None
    assert line["reward_error"] == (pytest.approx(1, abs=1e-4) if rewarded else None)
    assert 1 <= line["search_depth"] <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [dict(optimiser="sgd", decoder=True), {}, RECIPE], ids=["sgd", "adamw", "quick"]
)
def test_a_run_stopped_anywhere_resumes_to_the_same_bits(tmp_path, monkeypatch, settings):
    """Stops fall in the random steps, in acting, inside sweeps, between log lines and in
    evaluations.
    """
    settings = settings | dict(eval_every=5)
    train.train(short(tmp_path, "whole", **settings))
    assert stopping_often(short(tmp_path, "pieces", **settings), monkeypatch) > 15
    assert outcome(tmp_path / "pieces") == outcome(tmp_path / "whole")


def test_evaluating_more_often_leaves_the_agent_alone_and_the_seed_does_not(tmp_path):
    for name, changes in {"plain": {}, "watched": {"eval_every": 4}, "other": {"seed": 1}}.items():
        train.train(short(tmp_path, name, **changes))
    plain, watched, other = (outcome(tmp_path / name) for name in ("plain", "watched", "other"))
    assert plain["learner"] == watched["learner"] != other["learner"]
    assert [
        (line["update"], line["eval_max_frames"]) for line in watched["log"] if "eval_score" in line
    ] == [(4, 400), (8, 400)]


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_the_decoder_learns_and_leaves_the_agent_alone(optimiser):
    cfg = dict(optimiser=optimiser, max_gradient_norm=0.1)  # so that every update is clipped
    plain, watched = (trainer_at(12, tiny(decoder=decoder, **cfg)) for decoder in (False, True))
    assert_same(plain.learner.agent_parameters(), watched.learner.agent_parameters())
    assert_same(snapshot(plain.model), snapshot(watched.model))
    losses = torch.stack(watched.figures)[:, watched.figure_names.index("loss_decoder")]
    assert losses[-1] < 0.75 * losses[0]


def test_tensorboard_mirrors_the_log_across_a_rewind(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = RunFolder(tmp_path / "run")
    train.train(short(tmp_path, "run", log_every=2, time_limit=1e-9))
    beginning = folder.checkpoint_file.read_bytes()
    for _ in range(2):  # as if it had been killed just before its second checkpoint
        folder.checkpoint_file.write_bytes(beginning)
        folder.result_file.unlink(missing_ok=True)
        train.train(short(tmp_path, "run", log_every=2, tensorboard=True))
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload().Scalars("loss_tcsr")
    assert [(e.step, e.value) for e in events] == [
        (line["update"], line["loss_tcsr"]) for line in folder.lines()
    ]


@pytest.mark.parametrize("poisoned", ["weights", "targets"])
def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, poisoned):
    learn = train.Trainer.learn

    def poison(trainer):
        if trainer.update == 7:
            (
                trainer.model.dynamics.mix[0].weight.data
                if poisoned == "weights"
                else trainer.replay.value
            ).fill_(torch.nan)
        learn(trainer)
        assert trainer.replay.priority.isfinite().all()

    monkeypatch.setattr(train.Trainer, "learn", poison)
    with pytest.raises(UserError, match="NaN or infinity at update 8;"):
        train.train(short(tmp_path, "run"))
    assert RunFolder(tmp_path / "run").checkpoint()["update"] == 6
    monkeypatch.setattr(train.Trainer, "learn", learn)
    assert train.train(short(tmp_path, "run"))["updates"] == 12


def test_the_work_that_the_clock_expects_is_the_work_done(tmp_path):
    cfg = short(tmp_path, "run")
    trainer = trainer_at(0, cfg)
    phases = []
    while trainer.update < cfg.updates:
        trainer.advance()
        phases.append(trainer.clock.phase)
    searched = phases[cfg.random_steps // cfg.envs :]
    assert clock.work(cfg, cfg.updates) == {phase: searched.count(phase) for phase in clock.PHASES}


def test_the_time_left_allows_for_growing_sweeps_and_forgets_a_slow_start():
    cfg = config.preset("paper", sweep_batch=1000)
    timer = clock.Clock(cfg)
    for update in range(200, 1001, 200):
        # A second a slice, after compiling.
        timer.seconds["sweeps"] = 500 + clock.work(cfg, update)["sweeps"]
        left = timer.left(update)
    assert left == pytest.approx(500 * 51.5 + 100 * 100, rel=0.01)
