"""Pictures of an agent: what it imagines, one search, and a whole game."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torch import Tensor

import gyms
import plots
import terminal
from atari import FRAME_SKIP, Step, action_name, screen_size
from config import Config, UserError
from files import writing
from mcts_kernel import Tree
from planner import Planner, choose
from speed import Speed
from tcsr import Learner

DREAM_STEPS = 5
LONGEST = 3000  # steps of a game that are pictured: they are held in memory
CHOSEN, OTHER = "#e8590c", "#748ffc"


class Agent(NamedTuple):
    name: str
    cfg: Config
    learner: Learner


class Moment(NamedTuple):
    observation: Tensor  # [1, C, H, W]
    tree: Tree  # of one tree, on the CPU
    ids: list[int]  # ALE's, of all the actions
    id: int  # of the action taken
    step: Step


def draw(wanted: dict[str, str], agents: list[Agent], at: int) -> None:
    paths = {kind: plots.check_file(file, ["gif"] if kind == "video" else None) for kind, file in wanted.items()}
    if not 0 <= at <= LONGEST:
        raise UserError(f"--at must be from 0 to {LONGEST:,}, not {at}")
    agents = [agent._replace(cfg=dataclasses.replace(agent.cfg, game=agent.cfg.games[0])) for agent in agents]
    for name, cfg, _ in agents if "dream" in paths else []:
        if not cfg.decoder:
            raise UserError(f"{name} has no decoder: --dream needs runs that were trained with --decoder")
        if cfg.game != agents[0].cfg.game:
            raise UserError(f"--dream needs runs of one game, not {agents[0].cfg.game} and {cfg.game}")
    if "dream" in paths or "tree" in paths:
        moments = list(itertools.islice(play(agents[0]), at + DREAM_STEPS * ("dream" in paths) + 1))
        if over := [step for step, moment in enumerate(moments[:-1]) if moment.step.scores]:
            needed = f"--at {at} needs step {len(moments) - 1}"
            raise UserError(f"{needed}, but the game ends at step {over[0]}: lower --at, or raise --max-frames")
    if "dream" in paths:
        plots.save(dream(agents, moments), paths["dream"])
    if "tree" in paths:
        plots.save(search_tree(agents[0].cfg, moments[at], at), paths["tree"])
    if "video" in paths:
        video(agents[0], paths["video"])


def console(cfg: Config, seed_from: Config, screen: tuple[int, int] | None = None) -> Any:
    """The console of an evaluation's first game. Given the same actions, every such copy shows the same game."""
    cfg = dataclasses.replace(cfg, seed=seed_from.seed, sticky_actions=seed_from.sticky_actions)
    return gyms.start(cfg, range(1), seed_from.eval_max_frames, "evaluation game", screen=screen)


def play(agent: Agent, games: Any = None) -> Iterator[Moment]:
    cfg, speed = agent.cfg, Speed.choose(agent.cfg)
    games, model = games or console(cfg, cfg), speed.place(agent.learner.model, cfg.device)
    planner, frames = Planner(cfg, speed, model, explore=False), [games.first_frame] * cfg.stack
    torch.manual_seed(cfg.seed_for("evaluation"))
    while True:
        observation = torch.cat(frames, 1)
        tree, _ = planner.search(observation.to(cfg.device), games.legal, *planner.draw(1))
        action = choose(planner.policy(tree), planner.temperature)
        step = games.step(action)
        yield Moment(observation, Tree(*(array.cpu() for array in tree)), games.ids, games.ids[int(action)], step)
        frames = [*frames[1:], step.frame]


def as_image(frame: Tensor) -> Tensor:
    """[C, H, W] in colour if it is RGB, and otherwise with its channels one above another."""
    return frame.permute(1, 2, 0) if len(frame) == 3 and frame.shape[1] > 1 else frame.flatten(0, 1)


@torch.no_grad()
def imagine(agent: Agent, player: Config, ids: list[int]) -> Tensor:
    """Play the actions `ids`, but only imagine the last five. Gives the newest frame [6, C, H, W] of each latent."""
    cfg, learner, games = agent.cfg, agent.learner.cpu(), console(agent.cfg, player)
    actions = torch.tensor([games.ids.index(id) for id in ids])[:, None]
    frames = [games.first_frame] * cfg.stack + [games.step(action).frame for action in actions[:-DREAM_STEPS]]
    latents = learner.unroll(torch.cat(frames[-cfg.stack :], 1) / 255, actions[-DREAM_STEPS:])
    assert learner.decoder is not None
    return learner.decoder(torch.cat(latents))[:, -cfg.channels :].clamp(0, 1)


def dream(agents: list[Agent], moments: list[Moment]) -> Figure:
    """TCSR's Figure 1: the last six moments as they were, and as each agent imagines them from the first."""
    player, shown = agents[0].cfg, moments[-DREAM_STEPS - 1 :]
    rows = [("real", torch.cat([moment.observation[:, -player.channels :] for moment in shown]) / 255)]
    for agent in agents:
        title = f"{agent.cfg.method}\n{Path(agent.name).resolve().name}"
        rows.append((title, imagine(agent, player, [moment.id for moment in moments[:-1]])))
    figure = Figure((2 * len(shown) + 0.5, 2 * len(rows) + 0.6), layout="constrained")
    figure.suptitle(f"{player.game} from step {len(moments) - len(shown)}: real frames, and imagined latents decoded")
    brightest = max(rows[0][1].max().item(), 0.1)  # grey frames are dim
    for row, (title, frames) in zip(figure.subplots(len(rows), len(shown)), rows, strict=True):
        row[0].set_ylabel(title, fontsize=7)
        for axes, frame in zip(row, frames, strict=True):
            axes.imshow(as_image(frame), cmap="gray", vmin=0, vmax=brightest)
            axes.set(xticks=[], yticks=[])
    actions = ["seen", *(f"+{k}: {action_name(moment.id, player.env)}" for k, moment in enumerate(shown[:-1], 1))]
    for axes, title in zip(figure.axes, actions, strict=False):
        axes.set_title(title, fontsize=9)
    return figure


def search_tree(cfg: Config, moment: Moment, at: int) -> Figure:
    """One search from left to right, with the line of most visited actions marked."""
    tree = Tree(*(array[..., 0] for array in moment.tree))
    children = [row[row > 0].tolist() for row in tree.child]
    line, height, leaves = [0], {}, itertools.count()
    while children[line[-1]]:
        line.append(max(children[line[-1]], key=lambda node: tree.visits[node].item()))

    def place(node: int) -> float:  # leaves get a row each, and a parent is level with the middle of its children
        below = [place(child) for child in children[node]] or [next(leaves)]
        height[node] = (below[0] + below[-1]) / 2
        return height[node]

    place(0)
    columns, rows = int(tree.depth.max()) + 1, next(leaves)
    figure = Figure((3 + max(5, 1.6 * columns), max(3.2, 0.62 * rows + 0.9)), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, max(5, 1.6 * columns)])
    left.imshow(as_image(moment.observation[0, -cfg.channels :]), cmap="gray")
    left.set_title(f"{cfg.game}, step {at}", fontsize=10)
    right.set_title(f"{cfg.simulations} simulations. N: visits, P: prior, V: mean value, r: reward", fontsize=10)
    for node, y in height.items():
        x, parent, action = int(tree.depth[node]), int(tree.parent[node]), int(tree.action[node])
        colour, visits = CHOSEN if node in line else OTHER, int(tree.visits[node])
        text = f"root\nN {visits}\nV {tree.value_sum[0] / visits:.2f}"
        if node:
            right.plot([x - 1, x], [height[parent], y], color=colour, linewidth=0.7 + 6 * visits / cfg.simulations)
            text = f"{action_name(moment.ids[action], cfg.env)}\nN {visits}  P {tree.prior[parent, action]:.2f}"
            text += f"\nV {tree.value_sum[node] / visits:.2f}  r {tree.reward[node]:z.2f}"
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour, "linewidth": 1 + (node in line)}
        right.text(x, y, text, fontsize=8, ha="center", va="center", bbox=box)
    right.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    left.axis("off")
    right.axis("off")
    return figure


def rendered(games: Any) -> Image.Image:
    try:
        picture = Image.fromarray(games.emulator.render()[0])
    except Exception as error:  # it may lack a package, a display or any way to draw
        raise UserError(f"{games.game} gives no picture to film: {error}") from None
    return picture.resize((round(picture.width * 210 / picture.height), 210), Image.Resampling.BOX)


def video(agent: Agent, path: Path) -> None:
    """One game at its own size and speed, with the root's visits and value beside it."""
    cfg, pictures, score = agent.cfg, [], 0.0
    # An environment draws itself. Atari's frames are shrunk, so a second console shows the game at full size.
    twin = console(cfg, cfg, (0, 0) if cfg.env else screen_size(cfg.game))
    screen = rendered(twin) if cfg.env else Image.fromarray(as_image(twin.first_frame[0]).numpy())
    (width, height), steps = screen.size, min(cfg.eval_max_frames // (1 if cfg.env else FRAME_SKIP), LONGEST)
    moments = itertools.islice(play(agent, twin if cfg.env else None), steps)
    for moment in terminal.bar(steps, "filming: step {n} of at most {total}", iterable=moments, leave=False):
        picture = Image.new("RGB", (width + 150, height), "#212529")
        picture.paste(screen)
        pen, row = ImageDraw.Draw(picture), min(16, (height - 24) // len(twin.minimal))
        pen.fontmode = "1"  # without smoothing, a frame's colours fit a GIF's palette
        pen.text((width + 6, 4), f"score {score:.0f}    value {moment.tree.root_value.item():z.2f}")
        for i, id in enumerate(twin.minimal):
            share, top = moment.tree.root_visits[0, twin.ids.index(id)].item() / cfg.simulations, 22 + i * row
            pen.text((width + 6, top - 2), action_name(id, cfg.env))
            pen.rectangle((width + 86, top, width + 86 + 60 * share, top + 7), CHOSEN if id == moment.id else OTHER)
        pictures.append(picture.quantize())
        score += moment.step.reward.item()
        action = torch.tensor([twin.ids.index(moment.id)])
        screen = rendered(twin) if cfg.env else Image.fromarray(as_image(twin.step(action).frame[0]).numpy())
        if moment.step.scores:
            break
    with writing(path) as file:
        pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=70, loop=0)
    terminal.say(f"Wrote {path}: {len(pictures):,} steps, with a score of {score:.0f}.")
