"""A frozen copy of the model joined to the search. Acting, reanalysis and evaluation each have one."""

from typing import NamedTuple

import torch
from torch import Tensor

import mcts_kernel
from config import Config
from speed import Speed, Weights, load
from tcsr import Model


class Plan(NamedTuple):
    policy: Tensor  # [B, A] each action's share of the root's visits
    value: Tensor  # [B] the network's or the search's, as `value_target` says


def snapshot(model: Model) -> Weights:
    """The model's weights and BN statistics as they are now."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class Planner:
    def __init__(self, cfg: Config, speed: Speed, model: Model, explore: bool = True) -> None:
        self.cfg, self.speed = cfg, speed
        self.noise_share = cfg.noise_share if explore else 0.0
        self.model = speed.freeze(model)
        self.observe, self.imagine = speed.compile(self.model.observe), speed.compile(self.model.imagine)
        self.fast_search = speed.capture(self.search)
        self.load(snapshot(model))

    def load(self, weights: Weights) -> None:
        self.weights = weights  # as they came, for checkpoints
        load(self.model, weights)

    def __call__(self, observation: Tensor) -> Plan:
        """Search from stacked uint8 frames [B, C, H, W]. The random draws are made here, outside the graph."""
        cfg, B, A = self.cfg, len(observation), self.model.actions
        concentration = torch.full((B, A), cfg.noise_concentration, device=cfg.device)
        noise = torch.distributions.Dirichlet(concentration, validate_args=False).sample()
        ties = torch.rand(cfg.simulations + 1, A, B, device=cfg.device)
        return Plan(*self.fast_search(observation, noise, ties))

    @torch.no_grad()
    def search(self, observation: Tensor, noise: Tensor, ties: Tensor) -> tuple[Tensor, Tensor]:
        cfg = self.cfg
        latent, memory, value, logits = self.observe(observation)
        tree = mcts_kernel.search(
            self.imagine,
            latent,
            memory,
            logits,
            simulations=cfg.simulations,
            discount=cfg.discount,
            horizon=cfg.horizon,
            noise=noise,
            noise_share=self.noise_share,
            ties=ties,
            kernel=self.speed.kernel,
        )
        return tree.root_visits / cfg.simulations, tree.root_value if cfg.value_target == "search" else value
