"""The networks and all the losses. Without `cfg.tcsr` this is EfficientZero.

Axes: B samples, K unrolled steps, A actions, C channels, H and W height and width.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from config import Config

HEAD_PLANES, HEAD_WIDTH = 16, 32  # of the value, policy and prefix heads
EPSILON = 0.001  # keeps `squash` invertible


# Values and rewards are learned as distributions over the integers -support..support, after squashing.
# Both directions run in float32: in bf16, `unsquash` cannot tell 0 from 5.


def squash(x: Tensor) -> Tensor:
    x = x.float()
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + EPSILON * x


def unsquash(y: Tensor) -> Tensor:
    y = y.float()
    c = y.abs() + 1 + EPSILON
    root = 2 * c / (1 + (1 + 4 * EPSILON * c).sqrt())  # the quadratic formula, in the form that cancels nothing
    return y.sign() * (root**2 - 1)


def to_scalar(logits: Tensor) -> Tensor:
    """The value that `logits` [..., 2 * support + 1] stand for."""
    support = logits.shape[-1] // 2
    bins = torch.arange(-support, support + 1, dtype=torch.float32, device=logits.device)
    return unsquash((logits.float().softmax(-1) * bins).sum(-1))


def scalar_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy with the two-hot form of `target`. Only two bins count, so only those are picked out."""
    support = logits.shape[-1] // 2
    place = squash(target).clamp(-support, support)[..., None] + support
    below = place.long().clamp(0, 2 * support - 1)  # also keeps a NaN from becoming an index
    pair = logits.float().log_softmax(-1).gather(-1, torch.cat([below, below + 1], -1))
    return -pair[..., 0].lerp(pair[..., 1], (place - below)[..., 0])


# Layers. A layer and its BN make a Sequential of two, which is how speed.py finds the BNs to fold.


def conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=1 if size == 3 else 0, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs))


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def flatten(latent: Tensor) -> Tensor:
    """[B, C, H, W] to [B, H * W * C], which is how a channels-last tensor already lies in memory."""
    return latent.permute(0, 2, 3, 1).flatten(1)


class Features(nn.Module):
    """The start of a head: a 1x1 convolution, written as the linear layer on each cell that it is."""

    def __init__(self, planes: int) -> None:
        super().__init__()
        self.planes, self.thin = planes, dense(planes, HEAD_PLANES)

    def forward(self, latent: Tensor) -> Tensor:
        return self.thin(flatten(latent).reshape(-1, self.planes)).relu_().view(len(latent), -1)


def readout(inputs: int, outputs: int) -> nn.Sequential:
    """The end of a head. It starts at zero: values of 0 and a uniform policy."""
    last = nn.Linear(HEAD_WIDTH, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(dense(inputs, HEAD_WIDTH), relu(), last)


class Block(nn.Module):
    """A residual block. Given other `outputs`, it also halves the resolution."""

    def __init__(self, planes: int, outputs: int | None = None) -> None:
        super().__init__()
        stride, outputs = (2, outputs) if outputs else (1, planes)
        self.body = nn.Sequential(conv(planes, outputs, stride), relu(), conv(outputs, outputs))
        self.shortcut = nn.Conv2d(planes, outputs, 3, 2, 1, bias=False) if stride == 2 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class Motion(nn.Module):
    """A stack of frames as its changes, amplified, and its last frame. Nothing is lost, and a ball stands out."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, stack: Tensor) -> Tensor:
        C = self.channels
        return torch.cat([(stack[:, C:] - stack[:, :-C]).mul_(8), stack[:, -C:]], 1)


def representation(cfg: Config) -> nn.Sequential:
    """h: stacked frames to a latent of a sixteenth of their height and width."""
    inputs, planes, half = cfg.stack * cfg.channels, cfg.planes, cfg.planes // 2

    def blocks(planes: int) -> list[nn.Module]:
        return [Block(planes) for _ in range(cfg.blocks)]

    if cfg.encoder == "strided":  # shrinks the picture first, which makes it affordable on a CPU
        layers = [Motion(cfg.channels), conv(inputs, planes, stride=4, size=4), relu()]
        layers += [conv(planes, planes, stride=2), relu()]
        layers += [conv(planes, planes, stride=2), relu(), *blocks(planes)]
    else:
        layers = [conv(inputs, half, stride=2), relu(), *blocks(half)]
        layers += [Block(half, planes), *blocks(planes)]
        layers += [nn.AvgPool2d(3, 2, 1), *blocks(planes)]
        layers += [nn.AvgPool2d(3, 2, 1), *blocks(planes)]
    return nn.Sequential(*layers)


class Dynamics(nn.Module):
    """g: a latent and an action to the next latent."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__()
        codes = torch.eye(actions) if cfg.one_hot_actions else torch.arange(actions)[:, None] / actions
        self.codes = nn.Buffer(codes, persistent=False)  # [A, planes that show the action]
        self.mix = conv(cfg.planes + codes.shape[1], cfg.planes)
        self.block = Block(cfg.planes)

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        pixels = latent.permute(0, 2, 3, 1)  # joined as [B, H, W, C], which keeps the result channels-last
        code = self.codes[action].to(latent.dtype)[:, None, None].expand(*pixels.shape[:3], -1)
        joined = torch.cat([pixels, code], 3).permute(0, 3, 1, 2)
        return self.block(self.mix(joined).add_(latent).relu_())


class ValuePrefix(nn.Module):
    """The sum of the rewards since the LSTM's memory was zero: it need not know just when each one falls."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.features = Features(cfg.planes)
        self.from_input = nn.Linear(HEAD_PLANES * cfg.latent_cells, 4 * cfg.lstm_size)
        self.from_hidden = nn.Linear(cfg.lstm_size, 4 * cfg.lstm_size)
        for weight in [*self.from_input.parameters(), *self.from_hidden.parameters()]:
            nn.init.uniform_(weight, -(cfg.lstm_size**-0.5), cfg.lstm_size**-0.5)  # as nn.LSTM starts
        self.head = nn.Sequential(nn.BatchNorm1d(cfg.lstm_size), relu(), readout(cfg.lstm_size, cfg.bins))

    def read(self, latent: Tensor) -> Tensor:
        """What a latent adds to the LSTM's gates. It needs no memory, so all steps can be read at once."""
        return self.from_input(self.features(latent))

    def remember(self, reading: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One LSTM step, to its output and new memory [B, 2 * size]. torch.compile cannot trace nn.LSTM."""
        hidden, cell = memory.chunk(2, 1)
        take, keep, candidate, show = (reading + self.from_hidden(hidden)).chunk(4, 1)
        cell = keep.sigmoid() * cell + take.sigmoid() * candidate.tanh()
        hidden = show.sigmoid() * cell.tanh()
        return hidden, torch.cat([hidden, cell], 1)


class Prediction(nn.Module):
    """f: a latent to the logits of its value and of its policy."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__()
        self.block = Block(cfg.planes)
        self.value = nn.Sequential(Features(cfg.planes), readout(HEAD_PLANES * cfg.latent_cells, cfg.bins))
        self.policy = nn.Sequential(Features(cfg.planes), readout(HEAD_PLANES * cfg.latent_cells, actions))

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        shared = self.block(latent)
        return self.value(shared), self.policy(shared)


class Model(nn.Module):
    """All that the search needs. It sees latents as [B, H, W, C], so that it stores them channels-last."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__()
        self.actions, self.memory_size = actions, 2 * cfg.lstm_size
        self.representation = representation(cfg)
        self.dynamics = Dynamics(cfg, actions)
        self.prefix = ValuePrefix(cfg)
        self.prediction = Prediction(cfg, actions)

    def observe(self, observation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Stacked uint8 frames [B, C, H, W] to a root: latent, empty memory, value and policy logits."""
        latent = self.representation(observation.to(self.dynamics.codes.dtype) / 255)
        value, policy = self.prediction(latent)
        return latent.permute(0, 2, 3, 1), latent.new_zeros(len(latent), self.memory_size), to_scalar(value), policy

    def imagine(self, latent: Tensor, memory: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """One step of the search: the next latent and memory, the prefix, the value and the policy logits."""
        latent = self.dynamics(latent.permute(0, 3, 1, 2), action)
        hidden, memory = self.prefix.remember(self.prefix.read(latent), memory)
        value, policy = self.prediction(latent)
        return latent.permute(0, 2, 3, 1), memory, to_scalar(self.prefix.head(hidden)), to_scalar(value), policy


# Losses.


def augment(frames: Tensor, shift: int) -> Tensor:
    """uint8 [B, C, H, W] to floats near 0..1, with one random shift and brightness for all C of a sample."""
    (B, C, H, W), device = frames.shape, frames.device
    down, across = torch.randint(-shift, shift + 1, (2, B, 1, 1), device=device)
    brightness = 1 + 0.05 * torch.randn(B, 1, 1, 1, device=device).clamp(-2, 2)
    # Padding with the border and cropping back is the same as reading at shifted, clamped coordinates.
    y = (torch.arange(H, device=device)[:, None] + down).clamp(0, H - 1)
    x = (torch.arange(W, device=device) + across).clamp(0, W - 1)
    shifted = frames.flatten(2).gather(2, (y * W + x).view(B, 1, H * W).expand(B, C, H * W))
    return shifted.view(B, C, H, W).float().mul_(brightness / 255)


class SimSiam(nn.Module):
    """Pulls a prediction towards a target. The predictor and the stopped gradient prevent collapse."""

    def __init__(self, inputs: int, width: int = 256, bottleneck: int = 64) -> None:
        super().__init__()
        self.projector = nn.Sequential(dense(inputs, width), relu(), dense(width, width), relu(), dense(width, width))
        self.predictor = nn.Sequential(dense(width, bottleneck), relu(), nn.Linear(bottleneck, width))

    def forward(self, online: Tensor, target: Tensor) -> Tensor:
        """Latents [K, B, ...] to negative cosines [K, B]. The two sides never share a BN batch."""
        predicted = self.predictor(self.projector(online.flatten(0, 1).flatten(1)))
        with torch.no_grad():
            projected = self.projector(target.flatten(0, 1).flatten(1))
        return -F.cosine_similarity(predicted.float(), projected.float()).view(online.shape[:2])


def tcsr_loss(head: SimSiam, unrolled: Tensor, targets: Tensor) -> Tensor:
    """TCSR (its section 4.1): the latents [K + 1, B, ...] must change as the real ones do. Gives [K, B]."""
    return head(unrolled[1:] - unrolled[:-1], targets[1:] - targets[:-1])


class Learner(nn.Module):
    """The model, and the heads that only its losses use."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.model = Model(cfg, actions)
        sizes = cfg.planes * cfg.latent_cells, cfg.projector_width, cfg.predictor_width
        self.consistency = SimSiam(*sizes)
        self.change = SimSiam(*sizes) if cfg.tcsr else None  # made last: the rest starts alike without it

    def unroll(self, observation: Tensor, actions: Tensor) -> list[Tensor]:
        """The latents ŝ_0..ŝ_K that the model imagines from one observation and the actions [K, B]."""
        latents = [self.model.representation(observation)]
        for action in actions:
            latent = self.model.dynamics(latents[-1], action)
            if self.cfg.gradient_scale != 1:
                latent = latent.detach().lerp(latent, self.cfg.gradient_scale)  # the same, with less gradient
            latents.append(latent)
        return latents

    @torch.no_grad()
    def encode_targets(self, frames: Tensor) -> Tensor:
        """The latents s̃_0..s̃_K of what really happened: [(K + 1) * B, C, H, W].

        All steps share one augmentation, or the changes that TCSR learns from would be mostly noise.
        """
        cfg = self.cfg
        frames = augment(frames, cfg.shift)
        stacks = [frames[:, k * cfg.channels : (k + cfg.stack) * cfg.channels] for k in range(cfg.unroll + 1)]
        return self.model.representation(torch.cat(stacks))

    def predict_prefixes(self, latents: Tensor) -> Tensor:
        """ŝ_1..ŝ_K as [K * B, C, H, W] to the logits of their value prefixes."""
        prefix, outputs = self.model.prefix, []
        for k, reading in enumerate(prefix.read(latents).chunk(self.cfg.unroll)):
            if k % self.cfg.horizon == 0:
                memory = reading.new_zeros(len(reading), self.model.memory_size)
            output, memory = prefix.remember(reading, memory)
            outputs.append(output)
        return prefix.head(torch.cat(outputs))

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """A batch of `Replay.batch` to the loss, each sample's value error [B], and figures for the log."""
        cfg, B = self.cfg, len(batch["weight"])
        observation = augment(batch["frames"][:, : cfg.stack * cfg.channels], cfg.shift)
        latents = torch.cat(self.unroll(observation, batch["action"]))  # the heads take all steps as one batch
        value, policy = (logits.unflatten(0, (-1, B)) for logits in self.model.prediction(latents))
        prefix = self.predict_prefixes(latents[B:]).unflatten(0, (-1, B))
        unrolled = flatten(latents).unflatten(0, (-1, B))  # [K + 1, B, H * W * C]
        targets = flatten(self.encode_targets(batch["frames"])).unflatten(0, (-1, B))
        log_policy, alive = policy.float().log_softmax(-1), batch["alive"]

        losses = {  # name: (weight, loss per step and sample, where it counts)
            "value": (cfg.value_weight, scalar_loss(value, batch["value"]), batch["value_known"]),
            "policy": (1.0, -(batch["policy"] * log_policy).sum(-1), alive),
            "prefix": (1.0, scalar_loss(prefix, batch["prefix"]), alive[:-1]),
            "consistency": (cfg.consistency_weight, self.consistency(unrolled[1:], targets[1:]), alive[1:]),
        }
        if self.change is not None:
            losses["tcsr"] = (cfg.tcsr_weight, tcsr_loss(self.change, unrolled, targets), alive[1:])

        total, figures = latents.new_zeros((), dtype=torch.float32), {}
        for name, (weight, loss, counts) in losses.items():
            per_sample = (loss * counts).sum(0) / cfg.unroll
            total = total + weight * (per_sample * batch["weight"]).mean()
            figures[f"loss_{name}"] = per_sample.detach().mean()
        error = (to_scalar(value[0].detach()) - batch["value"][0]).abs()
        return total, error, figures | {"value_error": error.mean()}
