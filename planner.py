"""A frozen copy of the model joined to the search: acting, reanalysis, evaluation and an `Agent` each have one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import gyms
import mcts_kernel
from config import Config
from mcts_kernel import Gumbel, Tree
from run_folder import load_run
from speed import Speed, Weights, load
from tcsr import Model


class Plan(NamedTuple):
    policy: Tensor  # [B, A] each action's share of the root's visits, or Gumbel search's improved policy
    value: Tensor  # [B] the network's or the search's, as `value_target` says
    depth: Tensor  # [B] of the tree's deepest node

    @staticmethod
    def at_random(B: int, legal: Tensor) -> "Plan":
        """What stands in for a search before learning begins."""
        nothing = torch.zeros(B, device=legal.device)
        return Plan((legal / legal.sum()).expand(B, -1), nothing, nothing)


def choose(policy: Tensor, temperature: float = 0) -> Tensor:
    """The actions [B] to take: drawn from the visits [B, A] to the power of 1 / τ, or at τ = 0 the most visited."""
    return torch.multinomial(policy ** (1 / temperature), 1)[:, 0] if temperature else policy.argmax(1)


def snapshot(model: Model) -> Weights:
    """The model's weights and BN statistics as they are now."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class Planner:
    def __init__(self, cfg: Config, speed: Speed, model: Model, explore: bool = True) -> None:
        self.cfg, self.speed = cfg, speed
        self.noise_share = cfg.noise_share if explore else 0.0
        self.gumbel = Gumbel(cfg.considered, cfg.gumbel_scale, floor=0.1, noise=float(explore)) if cfg.gumbel else None
        self.temperature = 0.25 if cfg.gumbel else 0  # for playing its best: with no ties to break, Gumbel gets in ruts
        self.model = speed.freeze(model)
        self.observe, self.imagine = speed.compile(self.model.observe), self.model.imagine  # the search compiles that
        self.fast_plan = speed.capture(self.plan)
        self.load(snapshot(model))

    def load(self, weights: Weights) -> None:
        self.weights = weights  # as they came, for checkpoints
        load(self.model, weights)

    def __call__(self, observation: Tensor, legal: Tensor, only: list[int] | None = None) -> Plan:
        """Search from stacked frames [B, C, H, W], or `only` some rows of them, trying the `legal` actions [A]."""
        noise, ties = self.draw(len(observation))
        if only:  # their number varies, so this is no CUDA graph
            return self.plan(observation[only], legal, noise[only], ties[..., only])
        return Plan(*self.fast_plan(observation, legal, noise, ties))

    def draw(self, B: int) -> tuple[Tensor, Tensor]:
        """A search's random draws, which are made outside its CUDA graph."""
        cfg, A = self.cfg, self.model.actions
        concentration = torch.full((B, A), cfg.noise_concentration, device=cfg.device)
        noise = torch.distributions.Dirichlet(concentration, validate_args=False).sample()
        return noise, torch.rand(cfg.simulations + 1, A, B, device=cfg.device)

    def plan(self, observation: Tensor, legal: Tensor, noise: Tensor, ties: Tensor) -> Plan:
        tree, value = self.search(observation, legal, noise, ties)
        value = tree.root_value if self.cfg.value_target == "search" else value
        return Plan(self.policy(tree), value, tree.depth.amax(0).float())

    def policy(self, tree: Tree) -> Tensor:
        if self.gumbel:
            return self.gumbel.improve(tree, len(tree.parent), self.cfg.discount)[0][0].T.softmax(1)
        return tree.root_visits / self.cfg.simulations

    @torch.no_grad()
    def search(self, observation: Tensor, legal: Tensor, noise: Tensor, ties: Tensor) -> tuple[Tree, Tensor]:
        """The trees, and the network's own value of their roots."""
        cfg, speed = self.cfg, self.speed
        latent, memory, value, logits = self.observe(observation)
        rules: dict[str, Any] = dict(simulations=cfg.simulations, discount=cfg.discount, horizon=cfg.horizon)
        rules |= dict(legal=legal.expand_as(logits), noise=noise, noise_share=self.noise_share, ties=ties)
        rules |= dict(gumbel=self.gumbel, value=value, noise=None) if self.gumbel else {}
        rules |= dict(kernel=speed.kernel, compile=speed.compile, peek=cfg.device == "cpu" and not speed.captured)
        return mcts_kernel.search(self.imagine, latent, memory, logits, **rules), value


class Agent:
    """A run's networks, playing an ordinary Gymnasium `env` from its raw observations. `changes` are to settings."""

    def __init__(self, run: str, env: Any, **changes: Any) -> None:
        self.cfg, learner, _ = load_run(run, **{"device": "cpu", "search": "auto", "value_target": "search"} | changes)
        self.space, self.actions, speed = env.observation_space, gyms.actions(self.cfg, env), Speed.choose(self.cfg)
        self.planner = Planner(self.cfg, speed, speed.place(learner.model, self.cfg.device), explore=False)
        self.legal = torch.tensor([a in self.actions for a in range(learner.model.actions)], device=self.cfg.device)
        self.reset()

    def reset(self) -> None:
        """Forget the frames so far. Call it when an episode begins."""
        self.frames: list[Tensor] = []

    def act(self, observation: Any) -> int:
        """The action for the episode's next observation. It leaves its search's `visits` to each action and `value`."""
        frame = torch.tensor(gyms.frame(self.cfg, self.space, observation), device=self.cfg.device)
        self.frames = [*(self.frames or [frame] * self.cfg.stack)[1:], frame]
        plan = self.planner(torch.cat(self.frames)[None], self.legal)
        self.visits = {name: round(plan.policy[0, a].item() * self.cfg.simulations) for a, name in self.actions.items()}
        self.value = plan.value.item()
        return self.actions[int(choose(plan.policy, self.planner.temperature))]
