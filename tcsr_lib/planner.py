"""A frozen copy of the model, joined to the search. Acting, reanalysis and evaluation have one."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

import mcts_kernel
from mcts_kernel import PUCT, Gumbel, Tree
from tcsr import Model, Root
from tcsr_lib.config import Config, UserError
from tcsr_lib.system.speed import Captured, Speed, Weights, load


class Plan(NamedTuple):
    """What searches from B positions found."""

    policy: Tensor  # [B, A] better than the network's own, and so its target
    value: Tensor  # [B] as `value_target` says: the network's, the search's or that policy's
    depth: Tensor  # [B] of the tree's deepest node
    latent: Tensor  # [B, H * W * C] the root's

    @staticmethod
    def at_random(legal: Tensor) -> "Plan":
        """What stands in for searches of the `legal` actions [B, A] before learning begins."""
        nothing = torch.zeros(len(legal), device=legal.device)
        return Plan(legal / legal.sum(1, keepdim=True), nothing, nothing, nothing[:, None])


def choose(policy: Tensor, temperature: float) -> Tensor:
    """Draw actions [B] from a policy [B, A] to the power of 1 / τ. At τ = 0, take its best."""
    if temperature == 0:
        return policy.argmax(1)
    return torch.multinomial(policy ** (1 / temperature), 1)[:, 0]


def snapshot(model: Model) -> Weights:
    """The model's weights and BN statistics as they are now."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


class Planner:
    def __init__(
        self, cfg: Config, speed: Speed, model: Model, explore: bool = True, fewest: int = 1
    ) -> None:
        """The games to be searched have at least `fewest` actions."""
        self.cfg = cfg
        self.simulations = cfg.simulations or min(cfg.considered, fewest)
        self.fewest = fewest
        if cfg.masked and cfg.simulations:  # those that forbidden actions would waste go deeper
            self.fewest = 1
        self.speed = speed
        self.noise_share = cfg.noise_share if explore else 0.0
        self.gumbel = None
        self.temperature = 0.0  # for playing its best
        if cfg.gumbel:
            self.noise_share = cfg.uniform_share
            self.gumbel = Gumbel(
                considered=cfg.considered,
                scale=cfg.gumbel_scale,
                floor=cfg.gumbel_floor,
                noise=float(explore),
                prior_weight=cfg.prior_weight,
                value_visits=cfg.value_visits,
            )
            # Gumbel search is deterministic without noise, so greedy play would repeat one game.
            self.temperature = 0.25
        self.rule = self.gumbel or PUCT()

        self.model = speed.freeze(model)
        self.observe = speed.compile(self.model.observe)
        self.fast_plan = speed.capture(self.plan)
        self.load(snapshot(model))

    def load(self, weights: Weights) -> None:
        self.weights = weights  # as they came, for checkpoints
        load(self.model, weights)

    def __call__(self, observation: Tensor, legal: Tensor, only: list[int] | None = None) -> Plan:
        """Search `legal` actions [B, A] from stacked frames [B, C, H, W], or `only` some rows."""
        legal = legal.expand(len(observation), -1).contiguous()  # one row will do for all
        noise, ties = self.draw(len(observation))
        if only and not self.speed.fixed_shapes:
            return self.plan(observation[only], legal[only], noise[only], ties[..., only])
        plan = self.fast_plan(observation, legal, noise, ties)
        return Plan._make(part[only or ...] for part in plan)

    def draw(self, B: int) -> tuple[Tensor, Tensor]:
        """A search's noise and ties. Random draws are made outside its CUDA graph."""
        cfg = self.cfg
        A = self.model.actions
        concentration = torch.full((B, A), cfg.noise_concentration, device=cfg.device)
        noise = torch.distributions.Dirichlet(concentration, validate_args=False).sample()
        ties = torch.rand(self.simulations + 1, A, B, device=cfg.device)
        return noise, ties

    def plan(self, observation: Tensor, legal: Tensor, noise: Tensor, ties: Tensor) -> Plan:
        tree, root = self.search(observation, legal, noise, ties)
        policy = self.rule.policy(tree, self.cfg.discount)
        value = root.value
        if self.cfg.value_target == "search":
            value = tree.root_value
        if self.cfg.value_target == "improved":
            value = self.rule.value(tree, self.cfg.discount)
        depth = tree.depth.amax(0).float()
        return Plan(policy, value * self.model.unit, depth, root.latent.flatten(1))

    @torch.no_grad()
    def search(
        self, observation: Tensor, legal: Tensor, noise: Tensor, ties: Tensor
    ) -> tuple[Tree, Root]:
        cfg = self.cfg
        root = self.observe(observation)
        # A game's actions are the same at every depth. An environment's mask is for the root alone.
        legal = legal.expand_as(root.logits)
        if self.gumbel:  # it explores by its own draws, and its "noise" is a uniform policy
            noise = torch.ones_like(noise)
        tree = mcts_kernel.search(
            self.model.imagine,
            root.latent,
            root.memory,
            root.logits.masked_fill(~legal, -torch.inf),
            simulations=self.simulations,
            discount=cfg.discount,
            horizon=cfg.prefix_steps,
            legal=None if cfg.env else legal,
            noise=noise,
            noise_share=self.noise_share,
            ties=ties,
            gumbel=self.gumbel,
            value=root.value if self.gumbel else 0,
            fewest=self.fewest,
            kernel=self.speed.kernel,
            peek=cfg.device == "cpu" and not self.speed.captured,
            compile=self.speed.compile,
        )
        return tree, root

    @torch.no_grad()
    def check(self, model: Model, observation: Tensor, legal: Tensor) -> None:
        """Refuse to go on unless this planner, as folded, compiled and captured, follows `model`.

        A new model's heads give 0 and its BN does nothing, which would hide most faults. So both
        are given other weights for the check.
        """
        model = copy.deepcopy(model).eval()
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (weight == 0), alpha=0.1)
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.running_var is not None:
                norm.running_var.fill_(1e-4)  # so small that epsilon counts
                norm.weight.mul_((1e-4 + norm.eps) ** 0.5)
        own_weights = self.weights
        self.load(snapshot(model))

        noise, ties = self.draw(len(observation))
        tree, root = self.search(observation, legal, noise, ties)
        live_root = model.observe(observation[:4])
        live_step = model.imagine(live_root.latent, live_root.memory, tree.action[1, :4])
        pairs = {
            "latent": (root.latent, live_root.latent),
            "value": (root.value, live_root.value),
            "policy": (root.logits, live_root.logits),
            "imagined reward": (tree.prefix[1], live_step.prefix),
            "imagined value": (tree.value[1], live_step.value),
        }
        if self.speed.captured:
            for _ in range(Captured.WARM_UP + 1):  # it is captured with other inputs than these
                self(observation.flip(0), legal)
            legal = legal.expand(len(observation), -1)
            replayed = Plan(*self.fast_plan(observation, legal, noise, ties))
            expected = self.plan(observation, legal, noise, ties)
            pairs["captured policy"] = replayed.policy, expected.policy[:4]
            pairs["captured value"] = replayed.value, expected.value[:4]
        self.load(own_weights)

        for name, (frozen, live) in pairs.items():
            error = (frozen[:4] - live).abs().max() / live.abs().max().clamp(min=1)
            if not error < (0.1 if self.speed.bf16 else 0.01):
                raise UserError(
                    f"the network that searches gives a {name} that is {error:.0%} off the one"
                    " that learns: --no-compile turns off folding, compiling and capturing"
                )
