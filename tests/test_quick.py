"""What `quick` adds to the papers' method, a part at a time."""

import pytest
import torch
from hypothesis import strategies as st

import mcts_kernel
import tcsr
import train
from fakes import RECIPE, Catch, labelled, make_learner, make_model, tiny, trainer_at
from mcts_kernel import PUCT, Gumbel
from properties import given
from tables import DISCOUNT, both, flat_tables, random_options, random_tables, search
from tcsr_lib import config, xtra
from tcsr_lib.explore import LONGEST, Detours
from tcsr_lib.planner import Plan, Planner
from tcsr_lib.presets import PRESETS
from tcsr_lib.run import clock
from tcsr_lib.store import compare
from tcsr_lib.system.speed import Speed

QUICK = config.preset("quick")


@pytest.fixture(autouse=True)
def catch(emulate):
    emulate(Catch)


# One step of lookahead.


@both
@pytest.mark.parametrize("simulations, batches", [(4, [12]), (6, [12, 3, 3]), (2, [6])])
def test_the_first_round_is_one_call_of_the_model(kernel, simulations, batches, monkeypatch):
    calls = []
    real = mcts_kernel.search

    def counting(model, *arguments, **options):
        return real(lambda *x: calls.append(len(x[0])) or model(*x), *arguments, **options)

    monkeypatch.setattr(mcts_kernel, "search", counting)
    search(random_tables(6), [0, 1, 2], kernel, simulations, gumbel=Gumbel(4))
    assert calls == batches


@given(
    actions=st.integers(1, 9),
    considered=st.integers(1, 9),
    simulations=st.integers(1, 12),
    horizon=st.integers(1, 3),
    masked=st.booleans(),
)
def test_it_grows_the_trees_that_one_simulation_at_a_time_would(
    actions, considered, simulations, horizon, masked
):
    torch.manual_seed(actions)
    tables = random_tables(actions)
    drawn = random_options(5, actions, simulations) | {"noise": None}
    if not masked:
        drawn["legal"] = None
    rule = Gumbel(considered, prior_weight=0.9, value_visits=0.0)
    at_once, in_turn = (
        search(tables, range(5), False, simulations, horizon, gumbel=rule, fewest=fewest, **drawn)
        for fewest in (None, 1)
    )
    torch.testing.assert_close(at_once._asdict(), in_turn._asdict())


def test_the_improved_policy_and_its_value_by_hand():
    prior = torch.tensor([0.5, 0.3, 0.2])
    tables = flat_tables(3) | {"reward": [[0.0, 0.004, 9]], "logits": prior.log()[None]}
    tables["value"] = [1.0]
    rule = Gumbel(2, 0.05, floor=0.001, noise=0, prior_weight=0.9, value_visits=0.0)
    tree = search(tables, [0], False, 2, gumbel=rule)
    q = DISCOUNT + torch.tensor([0, 0.004, 0.3 * 0.004 / 0.8])  # the last is not tried
    policy = (0.9 * prior.log() + 0.05 * 51 * (q - q.min()) / 0.004).softmax(0)
    torch.testing.assert_close(rule.policy(tree, DISCOUNT)[0], policy, atol=1e-4, rtol=0)
    assert rule.value(tree, DISCOUNT).item() == pytest.approx((policy * q).sum().item())


def test_a_forbidden_action_that_is_tried_all_the_same_changes_nothing():
    tables = random_tables(4)
    legal = [[True, False, True, False]]
    rule = Gumbel(4)
    wasteful = search(tables, [0], False, 4, gumbel=rule, legal=legal, fewest=4)
    exact = search(tables, [0], False, 2, gumbel=rule, legal=legal)
    for result in rule.policy, rule.value:
        torch.testing.assert_close(result(wasteful, DISCOUNT), result(exact, DISCOUNT))


@pytest.mark.parametrize("share, comes_back", [(0.0, False), (0.03, True)])
def test_a_uniform_share_lets_a_written_off_action_come_back(share, comes_back):
    cfg = tiny(**RECIPE | dict(uniform_share=share, simulations=0))
    planner = Planner(cfg, Speed(), make_model(cfg, 2).eval(), fewest=2)
    planner.model.prediction.policy[-1][-1].bias[0] = 30
    imagine = planner.model.imagine
    planner.model.imagine = lambda *x: imagine(*x)._replace(prefix=x[2].float())  # action 1 pays
    plan = planner(torch.zeros(1, 4, 32, 32, dtype=torch.uint8), torch.ones(2, dtype=torch.bool))
    assert (plan.policy[0, 1] > 0.1) == comes_back and plan.depth == 1


def test_pucts_improved_value_leaves_out_the_roots_first_visit():
    tree = search(flat_tables(2) | {"reward": [[1.0, 1.0]]}, [0], False, 2, discount=0.0)
    assert (PUCT().value(tree, 0.0).item(), tree.root_value.item()) == pytest.approx((1, 2 / 3))


# Schedules.


def test_returns_grow_far_sighted_and_short_over_the_first_half():
    updates = [0, QUICK.updates // 4, QUICK.updates // 2, QUICK.updates]
    middle = 1 - (0.03 * 0.005) ** 0.5
    assert [*map(QUICK.discount_at, updates)] == pytest.approx([0.97, middle, 0.995, 0.995])
    assert [*map(QUICK.td_steps_at, updates)] == [10, 5, 3, 3]
    paper = config.preset("paper")
    assert (paper.discount_at(7), paper.td_steps_at(7)) == (0.997**4, 5)


def test_the_replay_follows_them_and_ignores_age(emulate):
    emulate(labelled(lambda *_: 1000))
    cfg = tiny(first_discount=0.5, discount=0.9, first_td_steps=6, td_steps=2, max_frames=4000)
    replay = trainer_at(cfg.updates, cfg).replay
    replay.value[:] = 10
    assert replay.batch(torch.arange(4)).value[0].tolist() == pytest.approx([1.9 + 8.1] * 4)
    replay.value[:] = 0
    assert replay.batch(torch.arange(4)).value[0].tolist() == pytest.approx([1.9] * 4)


def test_an_on_policy_return_stops_where_play_departed_from_the_latest_policy(emulate):
    emulate(labelled(lambda *_: 1000))
    cfg = tiny(envs=1, on_policy=True, discount=1.0, first_td_steps=5, value_target="improved")
    replay = trainer_at(1, cfg).replay
    replay.value[:] = 100
    replay.action[:] = 0
    replay.action[3] = 2
    replay.policy[:] = torch.tensor([0.3, 0.6, 0.1])
    assert replay.batch(torch.tensor([0])).value[:, 0].tolist() == [105] * 6
    replay.follow_schedules(cfg.updates // 2)
    assert replay.batch(torch.tensor([0])).value[:, 0].tolist() == [103, 102, 101, 100, 105, 105]


def test_sweeps_come_as_often_as_their_size_allows():
    updates = torch.tensor(sorted(QUICK.refreshes))
    gaps = updates.diff()
    assert (gaps[0], gaps.max()) == (QUICK.first_target_every, gaps[-1])
    sizes = torch.tensor([QUICK.steps_due(int(update)) for update in updates[:-1]])
    assert (sizes / gaps)[gaps > gaps[0]].tolist() == pytest.approx(
        [QUICK.steps / QUICK.target_every] * int((gaps > gaps[0]).sum()), rel=0.02
    )


def test_the_loop_sweeps_at_those_updates_and_the_clock_counts_them(monkeypatch):
    swept = []
    reanalyse = train.Trainer.reanalyse
    monkeypatch.setattr(
        train.Trainer, "reanalyse", lambda t, x: swept.append(t.update) or reanalyse(t, x)
    )
    cfg = tiny(first_target_every=2, target_every=16, sweep_batch=50)
    trainer_at(cfg.updates, cfg)
    assert set(swept) == cfg.refreshes and swept[:3] == [0, 2, 4]
    assert len(swept) == clock.work(cfg, cfg.updates)["sweeps"]


def test_no_return_can_pass_quicks_support():
    assert QUICK.largest_value > 1 / (1 - QUICK.discount)


@pytest.mark.parametrize("resolution, warned", [(1, False), (100, True)])
def test_values_that_near_the_supports_end_are_noticed(
    resolution, warned, emulate, tmp_path, capsys
):
    emulate(labelled(lambda *_: 1000))
    cfg = tiny(support=3, resolution=resolution, learning_rate=0.03, discount=0.5, target_lag=False)
    train.train(cfg.replace(out=str(tmp_path), eval_max_frames=8))
    assert capsys.readouterr().err.count("the most that --support holds") == warned


# Detours.


def test_a_detour_holds_a_legal_action_for_a_zipf_number_of_steps():
    detours = Detours(4000, "cpu")
    legal = torch.tensor([False, True, True]).expand(4000, -1)
    planned = torch.zeros(4000, dtype=torch.int64)
    played = torch.stack([detours.take(planned, legal, t == 0) for t in range(LONGEST + 1)])
    lengths = played.count_nonzero(0)
    assert played[0].float().mean().item() == pytest.approx(1.5, abs=0.03)
    assert played.sum(0).equal(played[0] * lengths) and not played[-1].any()
    shares = lengths.bincount()[1:4] / 4000
    assert shares.tolist() == pytest.approx([0.612, 0.153, 0.068], abs=0.02)
    assert lengths.max() > 50


def test_it_ends_when_its_action_is_forbidden():
    detours = Detours(500, "cpu")
    planned = torch.zeros(500, dtype=torch.int64)
    detours.take(planned, torch.tensor([False, True]).expand(500, -1), 1)
    assert detours.steps_left.any()
    assert not detours.take(planned, torch.tensor([True, False]).expand(500, -1), 0).any()


@pytest.mark.parametrize("update, share", [(0, 0.4), (12, 0.2), (24, 0)])
def test_the_chance_of_one_falls_to_nothing(update, share):
    trainer = trainer_at(0, tiny(envs=256, steps=2048, frame_size=16, detours=0.6))
    trainer.act()
    trainer.detours.steps_left.zero_()
    policy = torch.tensor([1.0, 0, 0]).expand(256, 3)
    trainer.acting = lambda *_: Plan(policy, torch.zeros(256), torch.zeros(256), None)
    trainer.update = update
    trainer.act()
    assert trainer.replay.action[256:512].bool().float().mean().item() == pytest.approx(
        share, abs=0.07
    )


# Cheaper updates.


def test_the_stored_latents_are_the_searches_and_are_the_targets(monkeypatch):
    cfg = tiny(**RECIPE, tcsr=True)
    trainer = trainer_at(sorted(cfg.refreshes)[3], cfg)
    replay = trainer.replay
    while replay.swept < replay.size:
        trainer.advance()
    searched = trainer.target.observe(replay.observations(0, replay.size)).latent.flatten(1)
    torch.testing.assert_close(replay.latent[: replay.size].float(), searched, atol=1e-3, rtol=1e-3)

    seen = []
    monkeypatch.setattr(tcsr, "tcsr_loss", lambda head, x, y: seen.append(y) or x[1:, :, 0])
    monkeypatch.delattr(tcsr.Learner, "encode_targets")
    trainer.learner(replay.batch(torch.tensor([0, 1])))
    assert seen[0][:4].equal(replay.latent[:16].view(4, 4, -1)[:, :2].float())


def test_data_that_is_never_searched_has_its_targets_encoded():
    assert QUICK.reuses_latents and QUICK.replace(offline=("data",)).reuses_latents
    assert not QUICK.replace(offline=("data",), teachers=("teacher",)).reuses_latents
    assert not QUICK.replace(xtra=True, pretrained="student", mix_sources=True).reuses_latents
    assert QUICK.replace(xtra=True, pretrained="student").reuses_latents


def test_a_warm_start_changes_the_schedules_of_fine_tuning_alone():
    def schedules(cfg, update=0):
        return pytest.approx((cfg.discount_at(update), cfg.td_steps_at(update), cfg.detours_at(0)))

    assert schedules(QUICK.replace(xtra=True)) == (0.995, 3, 0.01)
    assert schedules(QUICK.replace(xtra=True), update=5000) == (0.995, 3, 0.01)
    assert schedules(QUICK.replace(xtra=True, warm_start=False)) == (0.97, 10, 0.02)
    assert schedules(QUICK.replace(as_source=True)) == (0.97, 10, 0.02)
    assert schedules(QUICK) == (0.97, 10, 0.02)
    for name in "first_discount", "first_td_steps":
        assert compare.why_idle(QUICK.replace(xtra=True), name) == "with --warm-start"
        assert not compare.why_idle(QUICK, name)


def test_only_quick_fine_tunes_without_the_sources_data():
    unmixed = [name for name in PRESETS if not config.preset(name, xtra=True).mix_sources]
    assert unmixed == ["quick"]
    assert xtra.datasets_of(config.preset("quick", xtra=True, pretrained="student")) == []
    with pytest.raises(config.UserError, match="--mix-sources is only for use with --xtra"):
        config.preset("paper", mix_sources=False)


def test_drawing_with_replacement_follows_priority():
    trainer = trainer_at(0, tiny(replacement=True))
    trainer.act()
    priority = torch.tensor([1.0, 2.0, 4.0, 16.0])
    trainer.replay.prioritise(torch.arange(4), priority)
    p = priority**0.6 / (priority**0.6).sum()
    position, weight = trainer.replay.draw_with_replacement(20_000, torch.tensor(1.0))
    torch.testing.assert_close(position.bincount() / 20_000, p, atol=0.01, rtol=0)
    counted = position.bincount(weight) / 20_000  # at β = 1 the weights undo it all
    torch.testing.assert_close(counted, torch.full((4,), 0.25), atol=0.02, rtol=0)


# Ends.


@pytest.mark.parametrize("absorbing", [False, True])
def test_after_an_end_any_action_earns_nothing(absorbing, emulate):
    emulate(labelled(lambda *_: 2))
    trainer = trainer_at(5, tiny(absorbing=absorbing, horizon=1))
    batch = trainer.replay.batch(torch.zeros(50, dtype=torch.int64))
    assert batch.prefix[:, 0].tolist() == [1, 1, 0, 0, 0] and not batch.value[2:].any()
    assert batch.prefix_known[:, 0].tolist() == [True] * 2 + [absorbing] * 3
    assert batch.value_known[:, 0].tolist() == [True] * 3 + [absorbing] * 3
    assert len(batch.action[2:].unique()) == (3 if absorbing else 1)
    assert len(batch.action[1].unique()) == 1


# The networks.


def test_contrast_drops_a_striped_background_and_keeps_a_faint_ball():
    stack = torch.rand(1, 1, 32, 1).repeat(1, 4, 1, 32)
    assert tcsr.Contrast(1)(stack).abs().max() < 1e-4
    stack[0, 3, 5, 7] += 0.04
    assert tcsr.Contrast(1)(stack)[0, :, 5, 7].tolist() == pytest.approx([0, 0, 0.2, 0.2], abs=0.01)


def test_without_an_lstm_the_search_imagines_the_rewards_that_were_learned():
    learner = make_learner(tiny(**RECIPE), 3).eval()
    for weight in learner.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    observation = torch.randint(256, (2, 4, 32, 32), dtype=torch.uint8)
    actions = torch.randint(3, (5, 2))
    latents = torch.cat(learner.unroll(observation / 255, actions)[1:])
    learned = tcsr.to_scalar(learner.predict_prefixes(latents), 1).view(5, 2)
    step = learner.model.observe(observation)
    for action, reward in zip(actions, learned, strict=True):
        step = learner.model.imagine(step.latent, step.memory, action)
        torch.testing.assert_close(step.prefix, reward, atol=1e-3, rtol=1e-3)
    assert learned.std() > 0.01


def test_light_dynamics_tell_actions_apart_and_leave_their_input_alone():
    dynamics = make_model(tiny(**RECIPE), 3).dynamics.eval()
    latent = torch.rand(1, 8, 2, 2).repeat(3, 1, 1, 1)
    before = latent.clone()
    after = dynamics(latent, torch.tensor([0, 2, 0]))
    assert latent.equal(before) and after[0].equal(after[2]) and not after[0].equal(after[1])
    after.sum().backward()
    for table in dynamics.scale, dynamics.shift:
        assert table.grad.any(1).tolist() == [True, False, True]
