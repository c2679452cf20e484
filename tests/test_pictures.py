"""The dream, the tree and the video show what really happened."""

import itertools
import re

import pytest
import torch
from PIL import Image

import eval as evaluation
import train
from checks import refusal
from fakes import make_learner, tiny
from tcsr_lib.show import pictures
from tcsr_lib.store.run_folder import Trained


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("pictures")
    short = dict(steps=20, updates=2, eval_episodes=1, eval_max_frames=120)
    for name, changes in {
        "a $1_$": {},
        "b": {"all_actions": True, "grey": False},
        "blind": {"decoder": False},
    }.items():
        train.train(
            tiny(**{"game": "Assault", "decoder": True, "out": str(home / name)} | short | changes)
        )
    return home


def agent(**changes):
    cfg = tiny(game="Assault", decoder=True, **changes)
    return Trained(cfg, make_learner(cfg, 18 if cfg.all_actions else 7).eval(), 0)


def play(run):
    return pictures.play(run, pictures.console(run.cfg))


def test_one_command_draws_all_three(runs, tmp_path, capsys):
    names = {"--dream": "new/dream.PNG", "--tree": "tree.svg", "--video": "game.gif"}
    flags = [str(word) for flag, name in names.items() for word in (flag, tmp_path / name)]
    evaluation.main([str(runs / "a $1_$"), str(runs / "b"), "--at", "3", "--device", "cpu", *flags])
    assert Image.open(tmp_path / "new/dream.PNG").format == "PNG"
    assert "<svg" in (tmp_path / "tree.svg").read_text()
    steps = int(re.search(r"(\d+) steps", capsys.readouterr().out)[1])
    with Image.open(tmp_path / "game.gif") as video:
        assert video.size == (160 + 150, 210) and 20 < video.n_frames <= steps <= 30


def test_the_marked_line_begins_with_the_action_played():
    player = agent(gumbel=True, simulations=0)
    moment = next(play(player))
    for id in moment.ids:
        figure = pictures.search_tree(player.cfg, moment._replace(id=id), 0)
        boxes = {x.get_text().split()[0]: x.get_bbox_patch() for x in figure.axes[1].texts}
        marked = {name for name, box in boxes.items() if box.get_linewidth() == 2}
        assert marked == {"root", pictures.action_name(player.cfg, id)} & boxes.keys()
    assert len(boxes) > 2


def test_every_run_dreams_from_the_same_moment_and_actions():
    agents = [agent(), agent(all_actions=True, seed=5)]
    unrolled = []
    for each in agents:
        unroll = each.learner.unroll
        each.learner.unroll = lambda *inputs, unroll=unroll: (
            unrolled.append(inputs) or unroll(*inputs)
        )
    moments = list(itertools.islice(play(agents[0]), 26))
    shown = [
        torch.tensor(axes.images[0].get_array().data)
        for axes in pictures.dream(
            dict(zip("ab", agents, strict=True)), agents[0].cfg, moments
        ).axes
    ]
    assert len(shown) == 18
    assert all(torch.equal(shown[k], moments[20 + k].observation[0, -1] / 255) for k in range(6))
    assert all(
        torch.equal(observation, moments[20].observation / 255) for observation, _ in unrolled
    )
    ids = [moment.id for moment in moments[20:25]]
    assert [moments[0].ids[a] for a in unrolled[0][1][:, 0]] == unrolled[1][1][:, 0].tolist() == ids


def test_the_tree_marks_the_line_that_begins_with_the_action_taken():
    player = agent(simulations=20)
    player.learner.model.prediction.policy[-1][-1].bias.data[4] = 3
    moment = next(play(player))
    boxes = pictures.search_tree(player.cfg, moment, 0).axes[1].texts
    marked = sorted(
        (box.get_position()[0], box.get_text())
        for box in boxes
        if box.get_bbox_patch().get_linewidth() > 1
    )
    assert len(boxes) == 21
    assert [depth for depth, _ in marked] == list(range(len(marked)))
    assert len(marked) > 2
    assert marked[1][1].startswith(
        f"{pictures.action_name(player.cfg, moment.id)}\n"
        f"N {moment.tree.root_visits.max():.0f}  P 0.77"
    )


def test_the_video_is_of_the_game_that_the_agent_plays(tmp_path):
    player = agent(eval_max_frames=200)
    pictures.video(player, pictures.console(player.cfg), tmp_path / "game.gif")
    ids = [moment.id for moment in itertools.islice(play(player), 30)]
    twin = pictures.console(player.cfg, (210, 160))
    screen = [twin.step(torch.tensor([twin.ids.index(id)])).frame for id in ids][-1]
    with Image.open(tmp_path / "game.gif") as video:
        video.seek(30)
        assert (
            video.convert("RGB").crop((0, 0, 160, 210)).tobytes()
            == screen[0].permute(1, 2, 0).numpy().tobytes()
        )


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("b blind --tree tree.png --dream dream.png", "blind has no decoder"),
        ("b --tree tree.png --video game.mp4", "game.mp4 must end in .gif"),
        ("b --tree tree", "tree must end in .png"),
        (
            "b --tree tree.png --at 150 --max-frames 200",
            "needs step 150, but the game ends at step 49",
        ),
        (
            "b --dream dream.png --at 46 --max-frames 200",
            "needs step 51, but the game ends at step 49",
        ),
        ("b --tree t.png --dream ./b/../t.png", "give each a name of its own"),
        ("b --tree tree.png --at -1", "--at must be from 0 to 3,000"),
    ],
)
def test_no_picture_is_drawn_unless_all_can_be(runs, monkeypatch, arguments, message):
    monkeypatch.chdir(runs)
    assert message in refusal(evaluation.main, arguments.split(), runs)
