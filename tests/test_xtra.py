"""XTRA's stages on the fake game Catch, which stands in for every game.

Data, labels, task weights and bad input.
"""

import contextlib
import dataclasses
import gc
import json
import shutil
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import eval as evaluation
import mcts_kernel
import train
from checks import assert_same, contents, outcome, refusal, run
from fakes import Catch, labelled, stopping_often, tiny, trainer_at
from no_gpu import OnlyMeta
from properties import given
from tcsr_lib import config, xtra
from tcsr_lib.agent import evaluate
from tcsr_lib.planner import snapshot
from tcsr_lib.replay import Replay
from tcsr_lib.run import scoring, stages
from tcsr_lib.store.dataset import Dataset
from tcsr_lib.store.run_folder import RunFolder
from tcsr_lib.system import files
from tcsr_lib.system.speed import Speed
from tcsr_lib.system.terminal import Deadline

QUICK = dict(steps=120, updates=12, acting_every=2, target_every=4, checkpoint_every=3, log_every=2)
FLAGS = ["--preset", "smoke", "--precision", "fp32", "--device", "cpu"]
FLAGS += [word for name, value in QUICK.items() for word in (config.flag(name), str(value))]
LEGAL = [0, 3, 4]  # the fakes' actions


@pytest.fixture(autouse=True)
def catch(emulate):
    emulate(Catch)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Every stage by its own command, as the docs give them."""
    home = tmp_path_factory.mktemp("stages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tcsr_lib.envs.atari.AtariVectorEnv", Catch)
        patch.chdir(home)
        for game in "Pong", "Qbert":
            train.main(["--game", game, *FLAGS, "--out", f"runs/{game}"])
            evaluation.main([f"runs/{game}", "--collect", f"runs/{game}-data", "--device", "cpu"])
            train.main(["--offline", f"runs/{game}-data", *FLAGS, "--out", f"runs/{game}-teacher"])
        teachers = ["--teachers", "runs/Pong-teacher", "runs/Qbert-teacher"]
        train.main(
            [
                "--offline",
                "runs/Qbert-data",
                "runs/Pong-data",
                *teachers,
                *FLAGS,
                "--out",
                "runs/student",
            ]
        )
    return home / "runs"


@pytest.fixture
def runs(made, tmp_path, monkeypatch):
    """A copy of those folders, somewhere else and under another name.

    All that uses it tests a moved folder.
    """
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(made, "moved"))


def settings(stage, out="run", **changes):
    data = "moved/Pong-data", "moved/Qbert-data"
    inputs = {
        "teacher": dict(game="", offline=data[:1]),
        "multigame": dict(game="", offline=data),
        "student": dict(
            game="", offline=data, teachers=("moved/Pong-teacher", "moved/Qbert-teacher")
        ),
        "xtra": dict(game="Alien", xtra=True, pretrained="moved/student"),
    }
    return stages.resolve(tiny(out=out, **QUICK | inputs[stage] | changes))


# Stage 1.


def test_collected_data_reads_back_exactly(runs, emulate, monkeypatch):
    fake = labelled(lambda env, game: 7 + env, lambda env, game, t: (t % 3 - 1) * 5)
    played = []
    step = fake.step
    monkeypatch.setattr(
        fake, "step", lambda self, buttons: played.append(buttons) or step(self, buttons)
    )
    emulate(fake)
    xtra.collect("moved/Pong", "data", dataset_steps=125)
    data = Dataset("data")
    ids = np.array([4, 0, 3])[np.array(played)].reshape(2, 20, 3)
    assert (data.game, data.shards, data.shard_steps, data.legal.nonzero()[:, 0].tolist()) == (
        "Pong",
        6,
        20,
        LEGAL,
    )
    for shard in range(6):
        arrays = data.read(shard)
        env = shard % 3
        times = [divmod(i, 7 + env) for i in range(20)]
        assert arrays["frame"][:, 0, 0, :3].tolist() == [[env, game, t] for game, t in times]
        assert arrays["action"].tolist() == ids[shard // 3, :, env].tolist()
        assert arrays["reward"].tolist() == [t % 3 - 1 for _, t in times]
        assert arrays["terminal"].tolist() == [t == 6 + env for _, t in times]
        assert arrays["elapsed"].tolist() == [t for _, t in times]


def test_each_snapshot_plays_its_share(runs):
    for update, button in (6, 0), (12, 2):
        weights = files.read_tensors(RunFolder("moved/Pong").snapshot_file(update))
        weights["prediction.policy.1.2.bias"][button] = 50
        files.write_tensors(RunFolder("moved/Pong").snapshot_file(update), weights)
    xtra.collect("moved/Pong", "data", noise_share=0, simulations=20)
    favourites = [Dataset("data").read(shard)["action"].mode().values.item() for shard in range(6)]
    assert favourites == [4, 4, 4, 3, 3, 3]


def test_an_interrupted_collection_carries_on_to_the_same_bytes(runs, monkeypatch):
    write = files.write_arrays

    def interrupted(path, arrays):
        if path.name == "shard-4.npz":
            raise KeyboardInterrupt
        write(path, arrays)

    monkeypatch.setattr(files, "write_arrays", interrupted)
    with pytest.raises(KeyboardInterrupt):
        xtra.collect("moved/Pong", "data")
    assert "unfinished" in refusal(train.main, ["--offline", "data", *FLAGS], ".")
    monkeypatch.setattr(files, "write_arrays", write)
    xtra.collect("moved/Pong", "data")
    assert Dataset("data").checksums == Dataset("moved/Pong-data").checksums


# Windows onto the data.


@given(
    shards=st.integers(1, 800),
    held=st.integers(1, 40),
    updates=st.integers(1, 3000),
    passes=st.integers(1, 4),
)
def test_shards_pass_through_a_window_no_faster_than_it_can_hold_them(
    shards, held, updates, passes
):
    cfg = tiny(updates=updates, target_every=100, window_steps=10 * held, dataset_passes=passes)
    data = type("Data", (), {"shards": shards, "shard_steps": 10})
    due = [xtra.shards_due(cfg, data, update) for update in range(0, updates, 100)]
    assert due[0] == min(held, shards) and all(0 <= step <= held for step in np.diff(due))
    assert due[-1] == (shards if shards <= held else min(passes * shards, held * len(due)))


def test_every_shard_is_sampled_from_a_window_of_fixed_size(runs, monkeypatch):
    read = Dataset.read
    seen = set()

    def marked(data, shard):
        arrays = read(data, shard)
        arrays["frame"][:] = shard
        return arrays

    monkeypatch.setattr(Dataset, "read", marked)
    trainer = trainer_at(0, settings("teacher", window_steps=80, dataset_passes=1))
    trainer.learner.register_forward_pre_hook(
        lambda _, x: seen.update(map(tuple, x[0].frames[:, :, 0, 0].tolist()))
    )
    while trainer.update < 12:
        trainer.advance()
    assert seen == {(shard,) * 9 for shard in range(6)}  # and no sample straddles two
    assert len(trainer.replays[0].frame) == 81


def test_offline_returns_never_shorten_with_age(runs, emulate):
    emulate(labelled(lambda *_: 1000))
    xtra.collect("moved/Pong", "data", max_frames=4000)
    replay = trainer_at(
        1, settings("teacher", offline=("data",), discount=1.0, td_steps=5)
    ).replays[0]
    replay.value[:] = 0
    assert replay.batch(torch.tensor([0, 34, 37, 40, 80])).value[0].tolist() == [5, 5, 2, 5, 5]


# Stages 2 and 3.


@pytest.mark.parametrize(
    "stage, games", [("teacher", "Pong"), ("multigame", "Pong+Qbert"), ("student", "Pong+Qbert")]
)
def test_an_offline_stage_plays_nothing_until_it_is_scored(runs, stage, games):
    result = train.train(settings(stage, eval_every=6))
    assert (result["method"], result["game"], result["env_steps"]) == (stage, games, 0)
    assert len(result["scores"]) == 2 * len(games.split("+"))
    assert list(result.get("means", ["Pong"])) == games.split("+")
    sweeps = RunFolder("run").checkpoint()["seconds"]["sweeps"]
    assert (sweeps == 0) == (stage == "student")


@pytest.mark.parametrize("stage", ["teacher", "multigame", "student", "xtra"])
def test_offline_policy_targets_that_are_not_reanalysed_are_what_was_played_or_else_the_teachers(
    runs, stage
):
    cfg = settings(stage, reanalysed_share=0.0)
    xtra.label(cfg, Speed(), Deadline(0))
    replay = trainer_at(9, cfg).replays[-1]  # by then, shards have been swapped and swept
    played = torch.eye(18)[replay.action]
    assert not torch.equal(played[:-1], replay.policy[:-1])
    expected = replay.policy if stage in ("student", "xtra") else played
    assert_same(replay.batch(torch.arange(replay.size)).policy[0], expected[: replay.size])


@pytest.mark.parametrize("stage", ["teacher", "multigame", "student", "xtra"])
def test_imitation_changes_only_the_stages_that_search_offline_data_themselves(runs, stage):
    def weights(imitation):
        cfg = settings(stage, imitation=imitation)
        xtra.label(cfg, Speed(), Deadline(0))
        return torch.cat([weight.flatten() for weight in trainer_at(3, cfg).model.parameters()])

    assert torch.equal(weights(0.0), weights(0.5)) == (stage in ("student", "xtra"))


@pytest.mark.parametrize(
    "stage, counts",
    [("teacher", [16]), ("multigame", [8, 8]), ("student", [16, 16]), ("xtra", [16, 8, 8])],
)
def test_whole_batches_enlarge_only_the_students_updates(runs, stage, counts):
    whole = settings(stage, whole_batches=True)
    xtra.label(whole, Speed(), Deadline(0))
    trainer = trainer_at(1, whole)
    assert trainer.counts == counts and len(trainer.sample().weight) == sum(counts)


def test_a_window_that_cannot_fill_a_students_whole_batch_is_refused(runs):
    stages.check_sizes(settings("student"), [15, 15])
    with pytest.raises(config.UserError, match="15 steps of a dataset cannot fill"):
        stages.check_sizes(settings("student", whole_batches=True), [15, 15])


def test_the_students_outputs_move_to_its_teachers(runs, emulate):
    """One teacher always goes left and expects 3, and the other goes right and expects -3.

    Only pixels tell which.
    """
    for game, action, bin, brightness in ("Pong", 4, 1, 1), ("Qbert", 3, -1, 0):
        folder = RunFolder(f"moved/{game}-teacher")
        checkpoint = folder.checkpoint()
        cfg = folder.config()
        checkpoint["learner"]["model.prediction.policy.1.2.bias"][action] = 50
        checkpoint["learner"]["model.prediction.value.1.2.bias"][
            cfg.support + bin * cfg.resolution
        ] = 50
        files.write_tensors(folder.checkpoint_file, checkpoint)
        fake = labelled(lambda *_: 1000, lambda *_: 0)
        fake.draw = lambda self, env, screen, level=200 * brightness: screen.fill(level)
        emulate(fake)
        xtra.collect(f"moved/{game}", game)
    cfg = settings(
        "student", offline=("Pong", "Qbert"), updates=80, learning_rate=0.02, td_steps=1, unroll=1
    )
    xtra.label(cfg, Speed(), Deadline(0))
    trainer = trainer_at(80, cfg)
    for replay, action, value in zip(trainer.replays, (4, 3), (3, -3), strict=True):
        _, _, estimate, logits = trainer.model.eval().observe(replay.observations(0, 1))
        assert logits.softmax(1)[0, action].item() == pytest.approx(
            replay.policy[:-1, action].mean().item(), abs=0.1
        )
        assert logits.argmax() == action
        assert estimate.item() == pytest.approx(cfg.discount * value, abs=0.5)


# Stage 4.


@pytest.mark.parametrize(
    "load, parts",
    [
        ("representation", {"representation"}),
        ("dynamics", {"representation", "dynamics"}),
        ("all", {"representation", "dynamics", "prefix", "prediction", "projector", "predictor"}),
    ],
)
def test_what_fine_tuning_loads(runs, load, parts):
    trainer = trainer_at(0, settings("xtra", load=load, tcsr=True))
    student = RunFolder("moved/student").checkpoint()["learner"]
    same = {
        name: torch.equal(trainer.learner.state_dict()[name], weight)
        for name, weight in student.items()
    }
    assert {name.split(".")[1] for name in same if same[name]} == parts
    assert all(same[name] for name in same if name.split(".")[1] in parts)
    assert trainer.learner.change is not None and not trainer.optimisers[0].state
    assert_same(trainer.acting.weights, snapshot(trainer.model))


@pytest.mark.parametrize("gumbel", [False, True])
def test_fine_tuning_tries_an_action_that_the_student_never_takes(runs, gumbel):
    """As in Assault, where only UP fires upwards."""
    folder = RunFolder("moved/student")
    student = folder.checkpoint()
    student["learner"]["model.prediction.policy.1.2.bias"][LEGAL[-1]] = -20
    files.write_tensors(folder.checkpoint_file, student)
    cfg = settings("xtra", gumbel=gumbel, simulations=16)

    loaded = trainer_at(0, cfg).learner.state_dict()
    fresh = [
        name for name, weight in student["learner"].items() if not torch.equal(loaded[name], weight)
    ]
    assert (
        fresh == ["model.prediction.policy.1.2.weight", "model.prediction.policy.1.2.bias"] * gumbel
    )
    replay = trainer_at(9, cfg).replay
    assert (replay.action[: replay.size] == LEGAL[-1]).float().mean() > 0.04


def test_fine_tuning_searches_from_its_first_step_and_never_reanalyses_sources(runs):
    trainer = trainer_at(9, settings("xtra"))
    assert (trainer.replay.acted_policy[:4] * 4 % 1 == 0).all()  # visits, not a third each
    assert trainer.counts == [16, 8, 8]
    for window in trainer.sources.windows:
        shard = window.order[(window.loaded - 1) % 6]
        labels = files.read_arrays(RunFolder("moved/student").label_file(window.data.game, shard))
        start = (window.loaded - 1) % window.slots * 40
        assert_same(
            {name: getattr(window.replay, name)[start : start + 40] for name in labels}, labels
        )


def test_without_mixing_the_data_is_not_needed(runs):
    shutil.rmtree("moved/Pong-data")
    train.train(settings("xtra", mix_sources=False))
    assert not any("eta_Pong" in line for line in RunFolder("run").lines())


@pytest.mark.parametrize("stage", ["multigame", "student", "xtra"])
def test_illegal_actions_are_never_searched_or_played(runs, monkeypatch, stage):
    about = json.loads(Path("moved/Qbert-data/dataset.json").read_text())
    Path("moved/Qbert-data/dataset.json").write_text(json.dumps(about | {"actions": [0, 3, 4, 9]}))
    search = mcts_kernel.search
    tried = {}

    def spy(*args, legal, **options):
        tree = search(*args, legal=legal, **options)
        tried.setdefault(tuple(legal[0].nonzero()[:, 0].tolist()), set()).update(
            tree.action[1:].flatten().tolist()
        )
        return tree

    monkeypatch.setattr(mcts_kernel, "search", spy)
    train.train(settings(stage))
    assert tried == {(0, 3, 4): {0, 3, 4}} | (
        {} if stage == "xtra" else {(0, 3, 4, 9): {0, 3, 4, 9}}
    )
    assert stage != "xtra" or set(
        RunFolder("run").checkpoint()["replay"]["action"].tolist()
    ) == set(LEGAL)


def test_the_papers_measurements():
    cfg = config.preset("paper")
    measured = [update for update in range(20_000) if cfg.measurement_at(update)[0]]
    assert measured == [*range(10_000, 10_500), *range(15_000, 15_500)]
    assert cfg.measurement_at(15_499) == (500, 500)
    assert cfg.snapshot_updates == list(range(10_000, 120_001, 10_000))


def test_eta_is_the_share_of_cosines_above_a_tenth_and_changes_when_a_measurement_ends(runs):
    sources = xtra.Sources(settings("xtra", updates=960))  # 4 updates of every 40, from 80
    for update, cosines in zip(
        range(80, 84), [[0.2, 0.09], [0.11, -1], [0.9, 0.5], [0, 0]], strict=True
    ):
        assert sources.figures()["eta_Pong"] == 1
        sources.weigh(update, torch.tensor(cosines))
    expected = {"eta_Pong": 0.75, "cosine_Pong": 0.3025, "eta_Qbert": 0.25, "cosine_Qbert": -0.1025}
    assert sources.figures() == pytest.approx(expected)


def test_an_aligned_source_ends_at_one_an_opposed_one_at_zero_and_zero_can_recover(runs):
    cfg = settings(
        "xtra", updates=240, consistency_weight=0, value_weight=0, unroll=1, learning_rate=1e-4
    )
    trainer = trainer_at(19, cfg)

    def teach(until, *policies):
        """Each game's policy target is a blend of two actions.

        The model's own policy, pushed one way or the other.
        """
        trainer.model.prediction.policy[-1][-1].bias.data[[3, 4]] = 10
        while trainer.update < until:
            for replay, share in zip(trainer.replays, policies, strict=True):
                replay.policy[:] = 0
                replay.reward[:] = 0
                replay.policy[:, 3] = share
                replay.policy[:, 4] = 1 - share
                replay.acted_policy[:] = replay.policy
            trainer.learn()
        return [replay.task_weight.item() for replay in trainer.replays]

    trainer.model.prefix.head[-1][-1].bias.data[cfg.support] = (
        50  # leaves the policy's gradient alone
    )
    assert teach(22, 1, 1, 0) == [1, 1, 0]
    assert teach(32, 1, 0, 1) == [1, 0, 1]


def test_a_source_counts_in_proportion_to_its_weight(runs):
    def gradient(eta):
        trainer = trainer_at(1, settings("xtra", task_weights=False, max_gradient_norm=1e6))
        taken = []
        trainer.replays[1].task_weight.fill_(eta)
        weight = trainer.model.dynamics.mix[0].weight
        weight.register_hook(taken.append)
        trainer.learn()
        return taken[0]

    none, half, whole = map(gradient, (0, 0.5, 1))
    torch.testing.assert_close(half, (none + whole) / 2)
    assert not torch.allclose(none, whole, rtol=0.05)


def test_measuring_changes_no_update(runs, monkeypatch):
    measured = []
    monkeypatch.setattr(
        xtra.Sources, "weigh", lambda self, update, cosines: measured.append(cosines)
    )
    with_it, without = (
        trainer_at(6, settings("xtra", task_weights=on, tcsr=True)) for on in (True, False)
    )
    assert len(measured) == 4 and all(0 < cosines.abs().min() < 1 for cosines in measured)
    assert_same(with_it.learner.state_dict(), without.learner.state_dict())
    assert_same(
        [replay.priority for replay in with_it.replays],
        [replay.priority for replay in without.replays],
    )


def test_a_fine_tuning_update_reads_nothing_back(runs, monkeypatch):
    cfg = settings("xtra", tcsr=True, decoder=True)
    object.__setattr__(cfg, "device", "meta")
    monkeypatch.setattr(xtra, "inherit", lambda *_: None)
    trainer = trainer_at(0, cfg, Speed(channels_last=True, folded=True))
    trainer.optimisers.pop()  # Adam counts its steps on the host, unless it is on a real GPU
    trainer.optimisers[0] = torch.optim.SGD(trainer.learner.parameters(), 0.1, foreach=False)
    with OnlyMeta():
        assert trainer.gradient_step()[0].shape == (13,)


def test_one_large_element_does_not_decide_a_cosine():
    class Linear(torch.nn.Linear):
        def forward(self, batch):
            return mock.Mock(loss=super().forward(batch.frames))

    learner = Linear(2, 1, bias=False)
    learner.agent_parameters = lambda: [learner.weight]
    batch = mock.Mock(frames=torch.tensor([[1000.0, 5], [1000, -5]]))  # the two gradients
    assert xtra.gradient_cosines(learner, Speed(), batch, [1, 1]).item() == pytest.approx(0)


def test_an_exported_student_is_fine_tuned_without_its_data(runs, capsys):
    evaluation.main(["moved/student", "--export", "student", "--device", "cpu"])
    command = ["--game", "Alien", "--xtra", *FLAGS]
    train.main([*command, "--pretrained", "moved/student", "--no-mix-sources", "--out", "whole"])
    shutil.rmtree("moved")
    capsys.readouterr()
    for _ in range(2):
        train.main([*command, "--pretrained", "student", "--out", "exported"])
    printed = capsys.readouterr().out
    assert "mixes in no source game's data" in printed and "already finished" in printed
    assert outcome("exported") == outcome("whole")
    assert RunFolder("exported").config().sources == ("Pong", "Qbert")


@pytest.fixture
def measuring_once(monkeypatch):
    """Late enough for the update to have been captured, and early enough for it to be captured
    again.
    """
    monkeypatch.setattr(
        config.Config, "measurement_at", lambda self, update: ({5: 1, 6: 2}.get(update, 0), 2)
    )


def test_the_update_holds_no_graph_while_task_weights_are_measured(
    runs, measuring_once, monkeypatch
):
    for name in "Stream", "CUDAGraph", "stream", "graph", "synchronize":
        monkeypatch.setattr(torch.cuda, name, lambda *args, **kwargs: mock.MagicMock())
    trainer = trainer_at(0, settings("xtra"), Speed())
    held = []
    cosines = xtra.gradient_cosines
    update = trainer.fast_gradient_step = Speed(captured=True).capture(trainer.gradient_step)
    monkeypatch.setattr(
        xtra, "gradient_cosines", lambda *a: held.append(update.graph.replay.called) or cosines(*a)
    )
    replayed = []
    while trainer.update < 12:
        if trainer.advance() and update.graph.replay.called:
            replayed.append(trainer.update - 1)
    assert held == [False, False]
    assert replayed == [3, 4, 9, 10, 11]


@pytest.mark.gpu
def test_captured_fine_tuning_sees_new_shards_and_task_weights(runs, measuring_once):
    cfg = settings("xtra", device="cuda", tcsr=True)
    eager = Speed(True, folded=True, fused=True, kernel=True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        captured, plain = (
            trainer_at(12, cfg, speed)
            for speed in (dataclasses.replace(eager, captured=True), eager)
        )
    assert captured.fast_gradient_step.calls > captured.fast_gradient_step.WARM_UP
    torch.testing.assert_close(captured.figures, plain.figures, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["multigame", "student", "xtra"])
def test_a_stage_stopped_anywhere_resumes_to_the_same_bits(runs, monkeypatch, stage):
    changes = dict(sweep_batch=48, eval_every=7, updates=14, collect_share=1)
    # So stops fall in one.
    monkeypatch.setattr(config.Config, "measurement_at", lambda self, update: (update % 5 + 1, 5))
    train.train(settings(stage, "whole", **changes))
    assert stopping_often(settings(stage, "pieces", **changes), monkeypatch) > 8
    assert outcome("pieces") == outcome("whole")


# The chain.


def test_table_5():
    def sources(game):
        return stages.resolve(tiny(game=game, xtra=True)).sources

    assert sources("Assault") == ("Carnival", "Centipede", "DemonAttack", "Phoenix")
    assert sources("Alien") == ("Amidar", "BankHeist", "MsPacman", "WizardOfWor")
    assert len(sources("Hero")) == 8 and set(sources("Hero")) - set(sources("Pooyan")) == {"Pooyan"}


@pytest.mark.parametrize(
    "typed", [("Pong", "MsPacman"), ("ms_pacman,", "pong"), ("ALE/Pong-v5,Ms. Pac-Man",)]
)
def test_sources_can_be_written_many_ways(typed):
    assert stages.resolve(tiny(xtra=True, sources=typed)).sources == ("MsPacman", "Pong")


def test_the_chain_can_be_sliced_and_its_stages_are_shared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = [
        "--game",
        "Alien",
        "--xtra",
        *FLAGS,
        "--updates",
        "6",
        "--unroll",
        "1",
        "--steps",
        "40",
    ]
    train.main([*command, "--sources", "Pong", "Qbert", "--out", "whole/run"])
    assert capsys.readouterr().out.split("\nPreset")[0].count("\n") == 8
    slices = 0
    while not RunFolder("sliced/run").result():
        train.main(
            [*command, "--sources", "qbert", "pong", "--out", "sliced/run", "--time-limit", "0.3"]
        )
        slices += 1
    assert slices > 1 and outcome("sliced/run") == outcome("whole/run")

    Path("whole").rename("moved")
    for stage in Path("moved").glob("*-source-*"):
        shutil.rmtree(stage)
    before = contents("moved")
    train.main(
        [*command, "--sources", "Pong", "Qbert", "--tcsr", "--seed", "1", "--out", "moved/second"]
    )
    assert {
        path: content for path, content in contents("moved").items() if "second" not in path.parts
    } == before
    assert RunFolder("moved/second").result()["method"] == "xtra+tcsr"


CHAIN = [
    "--game",
    "Alien",
    "--xtra",
    "--sources",
    "Pong",
    *FLAGS,
    "--updates",
    "4",
    "--unroll",
    "1",
    "--steps",
    "40",
]


@pytest.mark.parametrize(
    "stage, lead, warned", [(True, 0, True), (True, -1, True), (True, 1, False), (False, 0, False)]
)
def test_a_stage_says_if_it_is_no_better_than_random_play(stage, lead, warned, monkeypatch, capsys):
    cfg = tiny(game="Qbert", as_source=stage)
    chance = evaluate(cfg, Speed(), None, cfg.eval_max_frames)
    played = chance._replace(scores=[score + lead for score in chance.scores])
    monkeypatch.setattr(scoring, "evaluate", lambda _, __, model, cap: played if model else chance)
    scoring.final_scores(cfg, Speed(), "a model")
    assert ("no better than random at Qbert" in capsys.readouterr().err) == warned


def test_a_new_seed_fine_tunes_after_the_teachers_are_deleted_and_the_runs_renamed(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    train.main(CHAIN)
    shutil.copytree("runs", "renamed", ignore=shutil.ignore_patterns("*-teacher-*", "*-source-*"))
    train.main([*CHAIN, "--seed", "1", "--out", "renamed/1"])  # teachers still lie at the old path
    shutil.rmtree("runs")
    train.main([*CHAIN, "--seed", "2", "--out", "renamed/2"])
    assert [RunFolder(f"renamed/{seed}").result()["seed"] for seed in (1, 2)] == [1, 2]
    assert not list(Path("renamed").glob("*-teacher-*"))

    for stage in Path("renamed").glob("Pong-*"):
        shutil.rmtree(stage)
    before = contents("renamed")
    train.main([*CHAIN, "--out", "renamed/Alien-xtra-smoke-s0"])
    assert contents("renamed") == before


def test_the_chain_can_end_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    train.main([*CHAIN, "--out", "."])
    assert RunFolder(".").result()["method"] == "xtra"
    assert list(tmp_path.glob("Pong-student-*/result.json"))


@pytest.mark.parametrize(
    "arguments, deleted",
    [
        ("--offline moved/Pong-data --out moved/Pong-teacher", "Pong-data"),
        (
            "--offline moved/Qbert-data moved/Pong-data"
            " --teachers moved/Qbert-teacher moved/Pong-teacher",
            "*-teacher",
        ),
        ("--game Alien --xtra --pretrained moved/student", "student"),
    ],
)
def test_a_finished_command_needs_its_inputs_no_longer(runs, capsys, arguments, deleted):
    train.main(command := [*arguments.split(), *FLAGS])
    for folder in runs.glob(deleted):
        shutil.rmtree(folder)
    capsys.readouterr()
    train.main(command)
    assert "already finished" in capsys.readouterr().out
    assert "--unroll is 5 there" in refusal(train.main, [*command, "--unroll", 1], ".")


def test_a_stage_that_another_command_has_is_passed_over_and_then_waited_for(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as other:
        other.enter_context(RunFolder("runs/Pong-source-smoke-s0").lock())

        def wait(_):
            assert RunFolder("runs/Qbert-teacher-smoke-s0").result()
            assert not Path("runs/Pong-dataset-smoke-s0").exists()
            other.close()

        monkeypatch.setattr(stages.time, "sleep", wait)
        smoke = config.PRESETS["smoke"] | dict(steps=40, updates=4, unroll=1)
        monkeypatch.setitem(config.PRESETS, "smoke", smoke)
        train.main(
            [
                "--game",
                "Alien",
                "--xtra",
                "--sources",
                "Pong",
                "Qbert",
                "--preset",
                "smoke",
                "--device",
                "cpu",
            ]
        )
    assert (
        capsys.readouterr().out.count(
            "Waiting for another command to finish runs/Pong-source-smoke-s0."
        )
        == 1
    )
    assert RunFolder("runs/Alien-xtra-smoke-s0").result()


def test_no_stage_begins_with_an_earlier_ones_replay_in_memory(tmp_path, monkeypatch, request):
    replays = weakref.WeakSet()
    left_over = []
    make = Replay.__init__
    monkeypatch.setattr(
        Replay, "__init__", lambda self, *args: replays.add(self) or make(self, *args)
    )
    for owner, name in (stages, "check_inputs"), (xtra, "collect"):

        def begin(*args, original=getattr(owner, name), **options):  # noqa: B008
            left_over.append(len(replays))
            return original(*args, **options)

        monkeypatch.setattr(owner, name, begin)
    gc.disable()  # or it might come by in time
    request.addfinalizer(gc.enable)
    train.main(
        ["--game", "Alien", "--xtra", "--sources", "Pong", *FLAGS, "--out", str(tmp_path / "run")]
    )
    assert left_over == [0] * 5


def test_stages_with_other_settings_get_other_folders(tmp_path):
    def folders(**changes):
        cfg = stages.resolve(
            tiny(xtra=True, sources=("Pong",), out=str(tmp_path / "run"), **changes)
        )
        return [Path(stage.cfg.out).name for stage in stages.plan(cfg)[:-1]]

    usual = [f"Pong-{kind}-smoke-s0" for kind in ("source", "dataset", "teacher", "student")]
    assert (
        folders()
        == folders(seed=3, tcsr=True, load="dynamics", decoder=True, time_limit=5)
        == usual
    )
    assert [a == b for a, b in zip(folders(dataset_steps=300), usual, strict=True)] == [
        True,
        False,
        False,
        False,
    ]
    assert not set(folders(updates=50)) & set(usual)


@pytest.mark.slow
def test_the_whole_chain_and_the_multi_game_baseline_on_the_real_emulator(tmp_path):
    flags = [
        "--preset",
        "smoke",
        "--device",
        "cpu",
        "--steps",
        "80",
        "--updates",
        "16",
        "--eval-max-frames",
        "40",
        "--dataset-steps",
        "120",
    ]
    run(
        "--game",
        "Assault",
        "--xtra",
        "--tcsr",
        "--sources",
        "Phoenix",
        "Pooyan",
        *flags,
        cwd=tmp_path,
    )
    run("--offline", *tmp_path.glob("runs/*-dataset-*"), *flags, cwd=tmp_path)
    methods = sorted(
        json.loads(file.read_text())["method"] for file in tmp_path.glob("runs/*/result.json")
    )
    assert methods == [
        "multigame",
        "source",
        "source",
        "student",
        "teacher",
        "teacher",
        "xtra+tcsr",
    ]
    last = RunFolder(tmp_path / "runs/Assault-xtra+tcsr-smoke-s0").lines()[-1]
    assert 0 <= last["eta_Phoenix"] <= 1
    assert -1 < last["cosine_Pooyan"] < 1
    assert last["loss_tcsr"] < 0


# Bad input.


def cut_off(path):
    return lambda: Path(path).write_bytes(Path(path).read_bytes()[:-40])


def edited(path, **changes):
    return lambda: Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def recollected():
    shutil.rmtree("moved/Pong-data")
    xtra.collect("moved/Pong", "moved/Pong-data", dataset_steps=300)


TUNE = "--game Alien --xtra --pretrained moved/student"
TEACH = "--offline moved/Pong-data"


@pytest.mark.parametrize(
    "arguments, damage, message",
    [
        ("--game Pong --xtra --sources Qbert pong", None, "Pong is the target"),
        ("--game Pong --xtra --pretrained moved/student", None, "Pong is the target"),
        ("--game Alien --xtra --sources Qbert qbert", None, "Qbert is repeated among the sources"),
        ("--game Alien --xtra --sources Qbrt", None, "nearest is Qbert"),
        ("--game Alien --sources Qbert", None, "--sources is only for use with --xtra"),
        ("--game Alien --xtra --snapshots 0", None, "see --snapshots"),
        ("--game Alien --xtra --batch-size 2", None, "too small to share among 4 games"),
        ("--game Alien --xtra --dataset-steps 6", None, "6 steps of a dataset cannot fill"),
        (TUNE + " --sources Pong", None, "learned Pong, Qbert, not Pong"),
        (TUNE + " --planes 16", None, "--planes is 8 there, not 16"),
        (TUNE + " --no-grey", None, "--grey is True there, not False"),
        (TUNE, Path("moved/student/result.json").unlink, "moved/student is unfinished"),
        (TUNE, cut_off("moved/student/labels/Qbert-5.npz"), "Qbert-5.npz is damaged"),
        (TUNE, cut_off("moved/student/checkpoint.pt"), "checkpoint.pt is damaged"),
        (TUNE, cut_off("moved/Qbert-data/shard-5.npz"), "shard-5.npz is damaged"),
        (TUNE, lambda: shutil.rmtree("moved/Pong-data"), "Pong-data is not a dataset"),
        (TUNE, recollected, "moved/student was not trained on the data that is in"),
        (TUNE, edited("moved/student/config.json", format=2), "has format 2"),
        ("--game Alien --xtra --pretrained moved/Pong", None, "needs a student"),
        (TEACH + " --xtra", None, "different stages"),
        (TEACH + " --game Qbert", None, "the data is of Pong, not Qbert"),
        (TEACH + " moved/Pong-data/", None, "Pong is repeated among the datasets"),
        (TEACH + " --frame-size 48", None, "--frame-size is 32 there, not 48"),
        (TEACH, cut_off("moved/Pong-data/shard-3.npz"), "shard-3.npz is damaged"),
        (TEACH, Path("moved/Pong-data/shard-3.npz").unlink, "shard-3.npz is missing"),
        (TEACH, cut_off("moved/Pong-data/dataset.json"), "dataset.json is damaged"),
        (
            TEACH,
            edited("moved/Pong-data/dataset.json", format=2),
            "has format 2, and this version reads up to 1",
        ),
        ("--offline moved/Pong", None, "moved/Pong is not a dataset"),
        (
            TEACH + " --teachers moved/Qbert-teacher",
            None,
            "the teachers play Qbert, but the datasets are of Pong",
        ),
        (TEACH + " --teachers moved/Pong", None, "moved/Pong was not trained on the data"),
        (
            TEACH + " --teachers moved/Pong-teacher",
            recollected,
            "moved/Pong-teacher was not trained on the data",
        ),
        (TEACH + " --teachers moved/Pong-teacher --discount 0.5", None, "--discount is"),
        ("--game Pong --teachers moved/Pong-teacher", None, "only for use with --offline"),
    ],
)
def test_bad_input_is_refused_before_any_training(runs, arguments, damage, message):
    if damage:
        damage()
    assert message in refusal(train.main, [*FLAGS, *arguments.split()], ".")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("moved/Pong --collect moved/Qbert-data", "holds another dataset"),
        ("moved/Pong --collect moved/Pong-data --dataset-steps 300", "its shard_steps differ"),
        ("moved/Pong --collect moved/Pong", "not a dataset"),
        ("moved/Pong moved/Qbert --collect data", "takes one run"),
        ("moved/student --collect data", "kept no snapshots"),
        ("moved/student --game Alien", "did not learn Alien"),
    ],
)
def test_collecting_overwrites_nothing(runs, arguments, message):
    assert message in refusal(evaluation.main, arguments.split(), ".")
