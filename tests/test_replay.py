"""Batches and targets, against a game that writes where it is into every frame."""

import pytest
import torch
from hypothesis import strategies as st

from fakes import labelled, tiny
from properties import given
from tcsr_lib.envs import atari
from tcsr_lib.replay import Replay


def signed_reward(env, game, t):
    return (env + 2 * game + t * t) % 5 - 2


def action_at(env, game, t):
    return (env + game + t) % 3


def value_at(env, game, t):
    return 0.5 * env + game + 0.1 * t


def label_of(frame):
    return tuple(frame[0, :3].tolist())


def fill(cfg, rows, length, reward=signed_reward, value=value_at):
    """A replay of `rows` steps per environment, and each position's (env, game, t)."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atari, "AtariVectorEnv", labelled(length, reward))
        games = atari.Games(cfg, list(range(cfg.envs)), cfg.max_frames)
    replay = Replay(cfg, games.legal, cfg.capacity, games.first_frame)
    frames = games.first_frame
    labels = []
    for _ in range(rows):
        now = [label_of(frame[0]) for frame in frames]
        labels += now
        values = torch.tensor([float(value(*x)) for x in now])
        replay.label(replay.size, torch.tensor(now).float(), values, 0, 0)
        replay.acted_policy[:] = replay.policy
        action = torch.tensor([action_at(*x) for x in now])
        step = games.step(action)
        replay.add(action, step)
        frames = step.frame
    return replay, labels


@given(
    lengths=st.lists(st.integers(1, 14), min_size=1, max_size=4),
    envs=st.integers(1, 3),
    rows=st.integers(2, 20),
    cap=st.integers(1, 15),
    unroll=st.integers(1, 7),
    grey=st.booleans(),
)
def test_every_position_decodes_to_what_happened(lengths, envs, rows, cap, unroll, grey):
    def length(env, game):
        return lengths[(env + game) % len(lengths)]

    cfg = tiny(
        envs=envs,
        steps=20 * envs,
        batch_size=2,
        max_frames=4 * cap,
        unroll=unroll,
        grey=grey,
        frame_size=16,
    )
    replay, labels = fill(cfg, rows, length)
    batch = replay.batch(torch.arange(replay.size))
    stored = set(labels)
    for i, (env, game, t) in enumerate(labels):
        last = max(u for e, g, u in stored if (e, g) == (env, game))
        ended = last + 1 == length(env, game)
        seen = [label_of(frame) for frame in batch.frames[i]]
        assert seen == [
            (env, game, min(max(u, 0), last))
            for u in range(t - 3, t + unroll + 1)
            for _ in range(cfg.channels)
        ]

        def reward(u, env=env, game=game):
            return max(-1, min(1, signed_reward(env, game, u)))

        n = max(1, 5 - (replay.size - i) // round(0.3 * cfg.steps))
        for k in range(unroll + 1):
            u = t + k
            assert batch.alive[k, i] == (u <= last)
            assert batch.value_known[k, i] == (u <= last + 1 if ended else u < last)
            if u <= last:
                assert batch.policy[k, i].tolist() == [env, game, u]
            if u <= last and k < unroll:
                assert batch.action[k, i] == action_at(env, game, u)
                assert batch.rewarded[k, i] == bool(reward(u))
                assert batch.prefix[k, i] == sum(map(reward, range(t + k // 5 * 5, u + 1)))
            if batch.value_known[k, i]:
                stop = min(u + n, last + ended)
                expected = sum(cfg.discount ** (v - u) * reward(v) for v in range(u, stop))
                expected += cfg.discount ** (stop - u) * value_at(env, game, stop) * (stop <= last)
                assert batch.value[k, i].item() == pytest.approx(expected, abs=1e-4)


def test_a_frame_cap_and_the_newest_data_bootstrap():
    cfg = tiny(envs=1, steps=1000, max_frames=4 * 8)
    replay, _ = fill(cfg, 12, lambda *_: 100, reward=lambda *_: 0, value=lambda *_: 10)
    batch = replay.batch(torch.arange(12))
    n = [5, 5, 5, 4, 3, 2, 1, 0, 3, 2, 1, 0]
    assert batch.value[0].tolist() == pytest.approx([10 * cfg.discount**i for i in n])
    assert batch.value_known[0].tolist() == [i > 0 for i in n]


def test_the_return_shortens_with_age():
    cfg = tiny(envs=1, steps=100, max_frames=4000, discount=1.0)
    replay, _ = fill(cfg, 100, lambda *_: 1000, reward=lambda *_: 1, value=lambda *_: 0)
    ages = torch.tensor([10, 29, 30, 59, 60, 90, 100])
    assert replay.batch(100 - ages).value[0].tolist() == [5, 5, 4, 4, 3, 2, 2]


@pytest.mark.parametrize("first", [0, 9])
def test_after_a_warm_start_the_return_has_one_length(first):
    cfg = tiny(envs=1, steps=100, max_frames=4000, discount=1.0, first_td_steps=first)
    replay, _ = fill(cfg, 100, lambda *_: 1000, reward=lambda *_: 1, value=lambda *_: 0)
    replay.cfg = cfg.replace(xtra=True, warm_start=True)  # not sooner: `fill` needs three actions
    replay.follow_schedules(0)
    ages = torch.tensor([10, 30, 60, 100])
    assert replay.batch(100 - ages).value[0].tolist() == [5, 5, 5, 5]


@pytest.mark.parametrize("unroll, expected", [(5, [1, 2, 3, 4, 5]), (7, [1, 2, 3, 4, 5, 1, 2])])
def test_the_prefix_restarts_at_the_same_step_in_every_row(unroll, expected):
    replay, _ = fill(tiny(unroll=unroll), 30, lambda *_: 100, reward=lambda *_: 7)
    assert replay.batch(torch.arange(80)).prefix.T.tolist() == [expected] * 80


def test_nothing_beyond_an_episodes_end_reaches_a_batch():
    replay, _ = fill(tiny(envs=1), 20, lambda *_: 4)
    before = replay.batch(torch.arange(4))
    for name in "frame", "action", "reward", "value", "policy", "acted_policy":
        getattr(replay, name)[4:] = 99
    torch.testing.assert_close(replay.batch(torch.arange(4)), before, rtol=0, atol=0)


def test_acting_sees_the_stack_that_learning_sees():
    replay, _ = fill(tiny(), 10, lambda env, game: 2 + env)
    assert torch.equal(replay.observations(0, 40), replay.batch(torch.arange(40)).frames[:, :4])


@pytest.mark.parametrize("share", [0.0, 0.75, 1.0])
def test_the_reanalysed_share_of_policies(share):
    replay, _ = fill(tiny(reanalysed_share=share), 10, lambda *_: 100)
    replay.label(0, -torch.ones(40, 3), torch.zeros(40), 0, 0)
    swept = replay.batch(torch.arange(40).repeat(50)).policy[0, :, 0] == -1
    assert swept.float().mean().item() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("imitation", [0.0, 0.25, 1.0])
def test_offline_targets_lean_to_the_actions_whose_return_beat_the_value(imitation):
    cfg = tiny(imitation=imitation, reanalysed_share=1.0, td_steps=1, unroll=1, discount=0.5)
    replay = Replay(cfg, torch.ones(3, dtype=torch.bool), 5)
    played = torch.eye(3)[[0, 1, 2, 0, 1]]
    shard = {
        "frame": replay.frame[:5].clone(),
        "reward": torch.tensor([1.0, 0, 1, 0, 0]),
        "elapsed": torch.arange(5),
    }
    replay.put(0, shard | {"acted_policy": played})
    # The returns are 1.5, 2, 1.5, 0.5.
    replay.label(0, torch.full((5, 3), 1 / 3), torch.tensor([1.0, 1, 4, 1, 1]), 0, 0)
    lean = imitation * torch.tensor([[1], [1], [0], [0]])
    expected = (1 - lean) / 3 + lean * played[:4]
    assert torch.allclose(
        replay.batch(torch.arange(3)).policy, torch.stack([expected[:3], expected[1:]])
    )


def test_an_agent_never_imitates_its_own_play():
    replay, _ = fill(tiny(imitation=1.0, reanalysed_share=1.0), 10, lambda *_: 100)
    replay.label(0, -torch.ones(40, 3), torch.zeros(40), 0, 0)
    batch = replay.batch(torch.arange(20))
    assert (batch.value > 0).any() and (batch.policy == -1).all()


def test_sampling_follows_priority_without_replacement():
    replay, _ = fill(tiny(envs=1, batch_size=2), 4, lambda *_: 100)
    priority = torch.tensor([1.0, 2.0, 4.0, 16.0])
    replay.prioritise(torch.arange(4), priority)
    p = priority**0.6 / (priority**0.6).sum()
    batches = [replay.sample(2, torch.tensor(0.5)) for _ in range(1000)]
    drawn = torch.stack([batch.position for batch in batches])
    assert drawn.max() == 3 and (drawn[:, 0] != drawn[:, 1]).all()
    torch.testing.assert_close(drawn[:, 0].bincount() / 1000, p, atol=0.04, rtol=0)
    weights = (4 * p[drawn]) ** -0.5
    torch.testing.assert_close(
        torch.stack([b.weight for b in batches]), weights / weights.amax(1, keepdim=True)
    )


def test_new_positions_get_the_greatest_priority_and_nan_gets_none():
    replay, _ = fill(tiny(envs=1), 3, lambda *_: 100)
    replay.prioritise(torch.arange(3), torch.tensor([0.0, 7.0, torch.nan]))
    no = torch.tensor([False])
    replay.add(torch.tensor([0]), atari.Step(replay.frame[:1], torch.zeros(1), no, no, {}))
    assert replay.priority[:5].tolist() == pytest.approx([1e-6, 7, 1, 7, 0])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_frames_past_two_gigabytes_are_found(device):
    cfg = tiny(steps=80_000, frame_size=96, grey=False, device=device)
    replay = Replay(cfg, torch.ones(3), cfg.capacity, torch.zeros(4, 3, 96, 96, dtype=torch.uint8))
    replay.frame[79_000] = 7
    assert (replay.observations(79_000, 1) == 7).all()
