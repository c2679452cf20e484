"""Pictures of an agent: what it imagines, one search, and a whole game."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ale_py import Action
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torch import Tensor

from mcts_kernel import Tree
from tcsr_lib.config import Config, UserError
from tcsr_lib.envs import atari, gyms
from tcsr_lib.planner import Planner, choose
from tcsr_lib.show import plots
from tcsr_lib.store.run_folder import Trained
from tcsr_lib.system import files, terminal
from tcsr_lib.system.speed import Speed

DREAM_STEPS = 5
LONGEST = 3000  # steps of a game that are pictured: they are held in memory
CHOSEN = "#e8590c"
OTHER = "#748ffc"


class Moment(NamedTuple):
    observation: Tensor  # [1, C, H, W]
    tree: Tree  # a batch of one, on the CPU
    policy: Tensor  # [A] that the search found
    ids: list[int]  # ALE's, of all the actions
    id: int  # of the action taken
    step: atari.Step


def draw(wanted: dict[str, str], runs: dict[str, Trained], at: int) -> None:
    """Draw each `wanted` picture to its file, or none if any cannot be. The first run plays."""
    for kind, file in wanted.items():
        plots.check_file(file, ".gif" if kind == "video" else plots.STILLS)
    if not 0 <= at <= LONGEST:
        raise UserError(f"--at must be from 0 to {LONGEST:,}, not {at}")
    runs = {
        name: run._replace(cfg=run.cfg.replace(game=run.cfg.games[0])) for name, run in runs.items()
    }
    player = next(iter(runs.values()))

    last = at
    if "dream" in wanted:
        last += DREAM_STEPS
        for name, (cfg, _, _) in runs.items():
            if not cfg.decoder:
                raise UserError(f"{name} has no decoder: --dream needs runs with --decoder")
            if cfg.game != player.cfg.game:
                raise UserError(f"--dream needs one game, not {player.cfg.game} and {cfg.game}")
    moments = []
    if "dream" in wanted or "tree" in wanted:
        with closing(console(player.cfg)) as game:
            moments = list(itertools.islice(play(player, game), last + 1))
    for step, moment in enumerate(moments[:-1]):
        if moment.step.scores:
            raise UserError(
                f"--at {at} needs step {last}, but the game ends at step {step}:"
                " lower --at, or raise --max-frames"
            )

    if "dream" in wanted:
        plots.save(dream(runs, player.cfg, moments), wanted["dream"])
    if "tree" in wanted:
        plots.save(search_tree(player.cfg, moments[at], at), wanted["tree"])
    if "video" in wanted:
        with closing(console(player.cfg, screen=bool(player.cfg.env))) as game:
            video(player, game, wanted["video"])


def console(cfg: Config, screen: Any = None) -> Any:
    """An evaluation's first game. Given the same actions, every such copy shows the same."""
    return gyms.start(cfg, [0], cfg.eval_max_frames, "evaluation game", screen=screen)


def play(run: Trained, game: Any) -> Iterator[Moment]:
    cfg = run.cfg
    speed = Speed.choose(cfg)
    model = speed.place(run.learner.model, cfg.device)
    planner = Planner(cfg, speed, model, explore=False, fewest=len(game.minimal))
    legal = game.first_allowed.to(cfg.device)
    frames = [game.first_frame] * cfg.stack
    torch.manual_seed(cfg.seed_for("evaluation"))
    while True:
        observation = torch.cat(frames, 1)
        tree, _ = planner.search(observation.to(cfg.device), legal, *planner.draw(1))
        policy = planner.rule.policy(tree, cfg.discount)
        action = choose(policy, planner.temperature)
        step = game.step(action)
        reward = tree.reward.round(decimals=3) + 0.0  # adding 0 turns -0 into 0
        tree = tree._replace(value_sum=tree.value_sum * model.unit, reward=reward * model.unit)
        tree = Tree._make(array.cpu() for array in tree)
        yield Moment(observation, tree, policy[0].cpu(), game.ids, game.ids[int(action)], step)
        frames = [*frames[1:], step.frame]
        if step.allowed is not None:
            legal = step.allowed.to(cfg.device)


def action_name(cfg: Config, id: int) -> str:
    return f"action {id}" if cfg.env else Action(id).name.lower()


def as_image(frame: Tensor) -> Tensor:
    """[C, H, W] in colour if it is RGB, and otherwise with its channels one above another."""
    if len(frame) == 3 and frame.shape[1] > 1:
        return frame.permute(1, 2, 0)
    return frame.flatten(0, 1)


@torch.no_grad()
def imagine(run: Trained, player: Config, ids: list[int]) -> Tensor:
    """Play the actions `ids` in `player`'s game, but only imagine the last five.

    Gives the newest frame [6, C, H, W] that each latent decodes to.
    """
    cfg = run.cfg
    learner: Any = run.learner.cpu()
    same_game = ["seed", "sticky_actions", "eval_max_frames"]
    cfg = cfg.replace(**{name: getattr(player, name) for name in same_game})
    with closing(console(cfg)) as game:
        actions = torch.tensor([game.ids.index(id) for id in ids])[:, None]
        frames = [game.first_frame] * cfg.stack
        frames += [game.step(action).frame for action in actions[:-DREAM_STEPS]]
    latents = learner.unroll(torch.cat(frames[-cfg.stack :], 1) / 255, actions[-DREAM_STEPS:])
    return learner.decoder(torch.cat(latents))[:, -cfg.channels :].clamp(0, 1)


def dream(runs: dict[str, Trained], player: Config, moments: list[Moment]) -> Figure:
    """TCSR's Figure 1: the last six moments as they were, and as each run imagines them."""
    ids = [moment.id for moment in moments[:-1]]
    shown = moments[-DREAM_STEPS - 1 :]
    real = torch.cat([moment.observation[:, -player.channels :] for moment in shown]) / 255
    rows = [("real", real)]
    for name, run in runs.items():
        rows.append((f"{run.cfg.method}\n{Path(name).resolve().name}", imagine(run, player, ids)))

    figure = Figure((2 * len(shown) + 0.5, 2 * len(rows) + 0.6), layout="constrained")
    first = len(moments) - len(shown)
    figure.suptitle(f"{player.game} from step {first}: real frames, and imagined latents decoded")
    brightest = max(real.max().item(), 0.1)  # grey frames are dim
    for row, (title, frames) in zip(figure.subplots(len(rows), len(shown)), rows, strict=True):
        row[0].set_ylabel(title, fontsize=7)
        for axes, frame in zip(row, frames, strict=True):
            axes.imshow(as_image(frame), cmap="gray", vmin=0, vmax=brightest)
            axes.set(xticks=[], yticks=[])
    figure.axes[0].set_title("seen")
    for k, id in enumerate(ids[first:], 1):
        figure.axes[k].set_title(f"+{k}: {action_name(player, id)}")
    return figure


def search_tree(cfg: Config, moment: Moment, at: int) -> Figure:
    """One search from left to right. The action played is marked, and then the most visited."""
    tree: Any = Tree._make(array[..., 0].numpy() for array in moment.tree)
    simulations = len(tree.parent) - 1
    children = [row[row > 0] for row in tree.child]
    played = tree.child[0, moment.ids.index(moment.id)]  # 0 if the search never tried it
    line = [0, played]
    while played and len(children[line[-1]]):
        line.append(max(children[line[-1]], key=tree.visits.__getitem__))

    # Each leaf gets a row, and a parent is level with the middle of its children.
    height: dict[int, float] = {}
    leaves = itertools.count()

    def place(node: int) -> float:
        below = [place(child) for child in children[node]] or [next(leaves)]
        height[node] = (below[0] + below[-1]) / 2
        return height[node]

    place(0)
    rows = next(leaves)
    columns = tree.depth.max() + 1
    width = max(5, 1.6 * columns)
    figure = Figure((3 + width, max(3.2, 0.62 * rows + 0.9)), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, width])
    left.imshow(as_image(moment.observation[0, -cfg.channels :]), cmap="gray")
    left.set_title(f"{cfg.game}, step {at}")
    left.axis("off")
    right.set_title(f"{simulations} simulations. N: visits, P: prior, V: mean value, r: reward")
    right.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    right.axis("off")

    for node, y in height.items():
        x = tree.depth[node]
        visits = tree.visits[node]
        value = tree.value_sum[node] / visits
        colour = CHOSEN if node in line else OTHER
        text = f"root\nN {visits:.0f}\nV {value:.3g}"
        if node:
            parent = tree.parent[node]
            action = tree.action[node]
            thickness = 0.7 + 6 * visits / simulations
            right.plot([x - 1, x], [height[parent], y], color=colour, linewidth=thickness)
            text = (
                f"{action_name(cfg, moment.ids[action])}\n"
                f"N {visits:.0f}  P {tree.prior[parent, action]:.2f}\n"
                f"V {value:.3g}  r {tree.reward[node]:.2g}"
            )
        box = dict(boxstyle="round", fc="white", ec=colour, lw=2 if node in line else 1)
        right.text(x, y, text, fontsize=8, ha="center", va="center", bbox=box)
    return figure


def filmed(run: Trained, game: Any) -> Iterator[tuple[Image.Image, Moment]]:
    """Each moment of a game, with its screen at full size."""
    cfg = run.cfg
    if not cfg.env:  # the agent's frames are shrunk, so a second console follows its actions
        twin = console(cfg, atari.screen_size(cfg.game))
        frame = twin.first_frame
        for moment in play(run, game):
            yield Image.fromarray(as_image(frame[0]).numpy()), moment
            frame = twin.step(torch.tensor([twin.ids.index(moment.id)])).frame

    moments = play(run, game)
    while True:
        try:
            screen = Image.fromarray(game.envs[0].render())
        except Exception as error:  # it may lack a package, a display or any way to draw
            raise UserError(f"{cfg.game} gives no picture to film: {error}") from None
        size = round(screen.width * 210 / screen.height), 210
        yield screen.resize(size, Image.Resampling.BOX), next(moments)


def video(run: Trained, game: Any, name: str) -> None:
    """One game at its own size and speed, with the search's policy and value beside it."""
    cfg = run.cfg
    pictures = []
    score = 0.0
    film = itertools.islice(filmed(run, game), LONGEST)
    for screen, moment in terminal.bar(film, "filming: step {n}"):
        picture = Image.new("RGB", (screen.width + 150, screen.height), "#212529")
        picture.paste(screen)
        pen = ImageDraw.Draw(picture)
        pen.fontmode = "1"  # without smoothing, a frame's colours fit a GIF's palette
        x = screen.width + 6
        value = moment.tree.root_value.item()
        pen.text((x, 4), f"score {terminal.figure(score, 0)}   value {value:.3g}")

        legal = moment.tree.legal[:, 0].nonzero()[:, 0].tolist()
        spacing = min(16, (screen.height - 24) // len(legal))
        for row, action in enumerate(legal):
            id = moment.ids[action]
            y = 22 + row * spacing
            pen.text((x, y - 2), action_name(cfg, id))
            bar = x + 80, y, x + 80 + 60 * moment.policy[action].item(), y + 7
            pen.rectangle(bar, CHOSEN if id == moment.id else OTHER)
        pictures.append(picture.quantize())
        score += moment.step.reward.item()
        if moment.step.scores:
            break
    with files.writing(Path(name).expanduser()) as file:
        pictures[0].save(
            file, "GIF", save_all=True, append_images=pictures[1:], duration=70, loop=0
        )
    terminal.say(
        f"Wrote {name}: {len(pictures):,} steps, with a score of {terminal.figure(score, 0)}."
    )
