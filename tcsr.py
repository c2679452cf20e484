"""The networks and all the losses. Without `cfg.tcsr` this is EfficientZero.

Axes: B samples, K unrolled steps, A actions, C channels, H and W height and width.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from config import Config

HEAD_PLANES, HEAD_WIDTH = 16, 32  # of the value, policy and prefix heads
MOMENTUM = 0.1  # of BN's running statistics
EPSILON = 0.001  # keeps `squash` invertible


# Values and rewards are learned as distributions over the bins -support..support, after squashing, with
# `resolution` bins to a unit. Both directions run in float32: in bf16, `unsquash` cannot tell 0 from 5.
def squash(x: Tensor) -> Tensor:
    x = x.float()
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + EPSILON * x


def unsquash(y: Tensor) -> Tensor:
    y = y.float()
    c = y.abs() + 1 + EPSILON
    root = 2 * c / (1 + (1 + 4 * EPSILON * c).sqrt())  # the quadratic formula, in the form that cancels nothing
    return y.sign() * (root**2 - 1)


def to_scalar(logits: Tensor, resolution: int = 1) -> Tensor:
    """The value that `logits` [..., 2 * support + 1] stand for."""
    support = logits.shape[-1] // 2
    bins = torch.arange(-support, support + 1, dtype=torch.float32, device=logits.device)
    return unsquash((logits.float().softmax(-1) * bins).sum(-1) / resolution)


def scalar_loss(logits: Tensor, target: Tensor, resolution: int = 1) -> Tensor:
    """Cross-entropy with the two-hot form of `target`. Only two bins count, so only those are picked out."""
    support = logits.shape[-1] // 2
    place = (squash(target) * resolution).clamp(-support, support)[..., None] + support
    below = place.long().clamp(0, 2 * support - 1)  # also keeps a NaN from becoming an index
    pair = logits.float().log_softmax(-1).gather(-1, torch.cat([below, below + 1], -1))
    return -pair[..., 0].lerp(pair[..., 1], (place - below)[..., 0])


def conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    """A layer and its BN make a Sequential of two, which is how speed.py finds the BNs to fold."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=1 if size == 3 else 0, bias=False)
    return nn.Sequential(layer, BatchNorm(outputs))


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), BatchNorm(outputs))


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

    def __init__(self, stack: int, C: int) -> None:
        super().__init__()
        self.last = (stack - 1) * C  # where the last frame begins

    def forward(self, stack: Tensor) -> Tensor:
        changes = stack[:, stack.shape[1] - self.last :] - stack[:, : self.last]
        return torch.cat([changes.mul_(24), stack[:, self.last :]], 1)


class Standardise(nn.Module):
    """Brings numbers of any scale near 0, by the mean and variance of all batches so far, and tames their outliers."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.batches, self.mean, self.variance = (nn.Buffer(torch.zeros(n, 1, 1)) for n in (1, inputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            share = 1 / self.batches.add_(1)
            self.mean.lerp_(x.mean(0), share)
            self.variance.lerp_((x - self.mean).square().mean(0), share)
        return ((x - self.mean) * torch.where(self.variance > 0, self.variance.rsqrt(), 1)).asinh()


def halve() -> nn.Sequential:
    """An average pool. It is padded apart: with `padding=1`, CUDA's gradient is wrong (pytorch/pytorch#188344)."""
    return nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, stride=2))


def representation(cfg: Config) -> nn.Sequential:
    """h: stacked frames to a latent of a sixteenth of their height and width."""
    inputs, planes, half = cfg.stack * cfg.channels, cfg.planes, cfg.planes // 2

    def blocks(planes: int) -> list[nn.Module]:
        return [Block(planes) for _ in range(cfg.blocks)]

    if cfg.features:  # a vector is a picture of one pixel, so these are linear layers
        layers = [Standardise(inputs), conv(inputs, 8 * planes, size=1), relu()]
        layers += [conv(8 * planes, planes * cfg.latent_cells, size=1), relu(), nn.PixelShuffle(cfg.frame_size // 16)]
    elif cfg.encoder == "strided":  # shrinks the picture first, which makes it affordable on a CPU
        layers = [Motion(cfg.stack, cfg.channels), conv(inputs, half, stride=4, size=4), relu()]
        layers += [conv(half, planes, stride=2), relu()]
        layers += [conv(planes, planes, stride=2), relu(), *blocks(planes)]
    else:
        layers = [conv(inputs, half, stride=2), relu(), *blocks(half)]
        layers += [Block(half, planes), *blocks(planes)]
        layers += [halve(), *blocks(planes)]
        layers += [halve(), *blocks(planes)]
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
        self.head = nn.Sequential(BatchNorm(cfg.lstm_size), relu(), readout(cfg.lstm_size, cfg.bins))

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
        self.block = Block(cfg.planes) if cfg.head_block else nn.Identity()
        self.value = nn.Sequential(Features(cfg.planes), readout(HEAD_PLANES * cfg.latent_cells, cfg.bins))
        self.policy = nn.Sequential(Features(cfg.planes), readout(HEAD_PLANES * cfg.latent_cells, actions))

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        shared = self.block(latent)
        return self.value(shared), self.policy(shared)


class Model(nn.Module):
    """All that the search needs. It sees latents as [B, H, W, C], so that it stores them channels-last."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__()
        self.actions, self.memory_size, self.resolution = actions, 2 * cfg.lstm_size, cfg.resolution
        self.representation = representation(cfg)
        self.dynamics = Dynamics(cfg, actions)
        self.prefix = ValuePrefix(cfg)
        self.prediction = Prediction(cfg, actions)

    def observe(self, observation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Stacked uint8 frames [B, C, H, W] to a root: latent, empty memory, value and policy logits."""
        latent = self.representation(observation.to(self.dynamics.codes.dtype, copy=True).div_(255))
        value, policy = self.prediction(latent)
        memory = latent.new_zeros(len(latent), self.memory_size)
        return latent.permute(0, 2, 3, 1), memory, to_scalar(value, self.resolution), policy

    def imagine(self, latent: Tensor, memory: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """One step of the search: the next latent and memory, the prefix, the value and the policy logits."""
        latent = self.dynamics(latent.permute(0, 3, 1, 2), action)
        hidden, memory = self.prefix.remember(self.prefix.read(latent), memory)
        value, policy = self.prediction(latent)
        prefix, value = to_scalar(torch.stack([self.prefix.head(hidden), value]), self.resolution)
        return latent.permute(0, 2, 3, 1), memory, prefix, value, policy


class UpBlock(nn.Module):
    """A residual block that doubles the resolution."""

    def __init__(self, planes: int, outputs: int) -> None:
        super().__init__()
        first, self.shortcut = (nn.ConvTranspose2d(planes, outputs, 3, 2, 1, 1, bias=False) for _ in range(2))
        self.body = nn.Sequential(first, BatchNorm(outputs), relu(), conv(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def decoder(cfg: Config) -> nn.Sequential:
    """TCSR's appendix C: a latent back to stacked frames. At stride 1, a transposed block is an ordinary one."""
    planes, half = cfg.planes, cfg.planes // 2
    layers = [Block(planes), nn.Upsample(scale_factor=2), Block(planes), nn.Upsample(scale_factor=2), Block(planes)]
    return nn.Sequential(*layers, UpBlock(planes, half), Block(half), UpBlock(half, cfg.stack * cfg.channels))


def augment(frames: Tensor, shift: int) -> Tensor:
    """uint8 [B, C, H, W] to floats near 0..1, with one random shift and brightness for all C of a sample."""
    if frames.is_floating_point():  # vectors have no place or brightness to change
        return frames / 255
    (B, C, H, W), device = frames.shape, frames.device
    down, across = torch.randint(-shift, shift + 1, (2, B, 1, 1), device=device)
    brightness = 1 + 0.05 * torch.randn(B, 1, 1, 1, device=device).clamp(-2, 2)
    # Padding with the border and cropping back is the same as reading at shifted, clamped coordinates.
    y = (torch.arange(H, device=device)[:, None] + down).clamp(0, H - 1)
    x = (torch.arange(W, device=device) + across).clamp(0, W - 1)
    shifted = frames.flatten(2).gather(2, (y * W + x).view(B, 1, H * W).expand(B, C, H * W))
    autocast = torch.is_autocast_enabled("cuda" if frames.is_cuda else "cpu")
    dtype = torch.bfloat16 if autocast else torch.float32  # the first layer's, at once
    return shifted.view(B, C, H, W).to(dtype).mul_((brightness / 255).to(dtype))


class SimSiam(nn.Module):
    """Pulls a prediction towards a target. The predictor and the stopped gradient prevent collapse."""

    def __init__(self, inputs: int, width: int = 256, bottleneck: int = 64, batch_norm: str = "pooled") -> None:
        super().__init__()
        self.projector = nn.Sequential(dense(inputs, width), relu(), dense(width, width), relu(), dense(width, width))
        self.predictor = nn.Sequential(dense(width, bottleneck), relu(), nn.Linear(bottleneck, width))
        self.batch_norm = batch_norm

    def forward(self, online: Tensor, target: Tensor) -> Tensor:
        """Latents [K, B, ...] to negative cosines [K, B]. The two sides never share a BN batch."""
        with steps_at_once(self, len(online), self.batch_norm):
            predicted = self.predictor(self.projector(online.flatten(0, 1).flatten(1)))
            with torch.no_grad():
                projected = self.projector(target.flatten(0, 1).flatten(1))
        return -F.cosine_similarity(predicted.float(), projected.float()).view(online.shape[:2])


def tcsr_loss(head: SimSiam, unrolled: Tensor, targets: Tensor) -> Tensor:
    """TCSR (its section 4.1): the latents [K + 1, B, ...] must change as the real ones do. Gives [K, B]."""
    return head(unrolled[1:] - unrolled[:-1], targets[1:] - targets[:-1])


class Losses(NamedTuple):
    loss: Tensor  # [B] each sample's weighted sum of all the losses
    error: Tensor  # [B] of its value, which becomes its priority
    figures: dict[str, Tensor]  # for the log


class Learner(nn.Module):
    """The model, and the heads that only its losses use."""

    def __init__(self, cfg: Config, actions: int) -> None:
        super().__init__()
        self.cfg = cfg
        self.model = Model(cfg, actions)
        sizes = cfg.planes * cfg.latent_cells, cfg.projector_width, cfg.predictor_width, cfg.batch_norm
        self.consistency = SimSiam(*sizes)
        self.change = SimSiam(*sizes) if cfg.tcsr else None  # options are made last: the rest starts alike
        self.decoder = decoder(cfg) if cfg.decoder else None

    def agent_parameters(self) -> list[nn.Parameter]:
        return [weight for name, weight in self.named_parameters() if not name.startswith("decoder.")]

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
        """The latents s̃_0..s̃_K of what really happened: [(K + 1) * B, C, H, W]."""
        cfg, K, C = self.cfg, self.cfg.unroll, self.cfg.channels
        frames = augment(frames, cfg.shift)  # one for all steps, or the changes that TCSR learns from would be noise
        stacks = [frames[:, k * C : (k + cfg.stack) * C] for k in range(K + 1)]
        encoder = self.model.representation
        if cfg.batch_norm == "per_step" and not torch.compiler.is_compiling():  # one step's planes fit a CPU's caches
            with steps_at_once(encoder, 1, cfg.batch_norm, unrecorded=1):  # EfficientZero has no s̃_0
                first = encoder(stacks[0])
            latents = torch.cat([first, *map(encoder, stacks[1:])])
        else:
            with steps_at_once(encoder, K + 1, cfg.batch_norm, unrecorded=1):
                latents = encoder(torch.cat(stacks))
        if cfg.batch_norm == "per_step":  # it also shows the targets to f, which only moves f's running statistics
            with steps_at_once(self.model.prediction, K, cfg.batch_norm):
                self.model.prediction(latents[len(frames) :])
        return latents

    def predict_prefixes(self, latents: Tensor) -> Tensor:
        """ŝ_1..ŝ_K as [K * B, C, H, W] to the logits of their value prefixes."""
        prefix, outputs = self.model.prefix, []
        for k, reading in enumerate(prefix.read(latents).chunk(self.cfg.unroll)):
            if k % self.cfg.horizon == 0:
                memory = reading.new_zeros(len(reading), self.model.memory_size)
            output, memory = prefix.remember(reading, memory)
            outputs.append(output)
        return prefix.head(torch.cat(outputs))

    def forward(self, batch: dict[str, Tensor]) -> Losses:
        """The losses on a batch from replay.py. Distillation is no other loss: its targets come from a teacher."""
        cfg, B, K = self.cfg, len(batch["weight"]), self.cfg.unroll
        observation = augment(batch["frames"][:, : cfg.stack * cfg.channels], cfg.shift)
        latents = torch.cat(self.unroll(observation, batch["action"]))  # [(K + 1) * B, C, H, W]
        with steps_at_once(self.model.prediction, K + 1, cfg.batch_norm):
            value, policy = (logits.unflatten(0, (-1, B)) for logits in self.model.prediction(latents))
        with steps_at_once(self.model.prefix, K, cfg.batch_norm):
            prefix = self.predict_prefixes(latents[B:]).unflatten(0, (-1, B))
        unrolled = flatten(latents).unflatten(0, (-1, B))  # [K + 1, B, H * W * C]
        targets = flatten(self.encode_targets(batch["frames"])).unflatten(0, (-1, B))
        log_policy, alive = policy.float().log_softmax(-1), batch["alive"]

        losses = {  # name: (weight, loss per step and sample, where it counts)
            "value": (cfg.value_weight, scalar_loss(value, batch["value"], cfg.resolution), batch["value_known"]),
            "policy": (1.0, -(batch["policy"] * log_policy).sum(-1), alive),
            "prefix": (1.0, scalar_loss(prefix, batch["prefix"], cfg.resolution), alive[:-1]),
            "consistency": (cfg.consistency_weight, self.consistency(unrolled[1:], targets[1:]), alive[1:]),
        }
        if self.change is not None:
            losses["tcsr"] = (cfg.tcsr_weight, tcsr_loss(self.change, unrolled, targets), alive[1:])

        total, figures = torch.zeros_like(batch["weight"]), {}
        for name, (weight, loss, counts) in losses.items():
            per_sample = (loss * counts).sum(0) / K
            total = total + weight * per_sample * batch["weight"]
            figures[f"loss_{name}"] = per_sample.detach().mean()
        if self.decoder is not None:  # it only watches: no gradient of its loss reaches the agent
            seen = slice(min(B, cfg.decoder_batch))
            pixel_error = F.mse_loss(self.decoder(latents[seen].detach()).float(), observation[seen].float())
            total, figures["loss_decoder"] = total + pixel_error, pixel_error.detach()

        with torch.no_grad():  # the rest is for the log: docs/learning.md says how to read it
            error = (to_scalar(value[0], cfg.resolution) - batch["value"][0]).abs()
            prefix_error = (to_scalar(prefix, cfg.resolution) - batch["prefix"]).abs()
            figures |= {
                "value_error": error.mean(),
                "rewarded": batch["rewarded"].float().mean(),  # the log divides the next figure by this
                "reward_error": (prefix_error * batch["rewarded"]).mean(),
                "policy_entropy": torch.special.entr(log_policy[0].exp()).sum(1).mean(),
                "visit_entropy": torch.special.entr(batch["policy"][0]).sum(1).mean(),
                "latent_spread": F.normalize(unrolled[0].float()).var(0).sum().sqrt(),
            }
        return Losses(total, error, figures)


# BN over several unrolled steps. The released EfficientZero calls its networks once for each step. Here a network
# takes all the steps as one batch, which needs far fewer launches, and only its BNs tell them apart.
@contextlib.contextmanager
def steps_at_once(net: nn.Module, steps: int, batch_norm: str, unrecorded: int = 0) -> Iterator[None]:
    """Within this, `net` is given `steps` batches as one. The first `unrecorded` move no running statistics."""
    norms = [module for module in net.modules() if isinstance(module, BatchNorm)] if batch_norm == "per_step" else []
    for norm in norms:
        norm.momenta = (0.0,) * unrecorded + (MOMENTUM,) * (steps - unrecorded)
    try:
        yield
    finally:
        for norm in norms:
            norm.momenta = (MOMENTUM,)


class BatchNorm(nn.BatchNorm2d):
    """BN of [B, C] or [B, C, H, W]. In training, it splits its batch into one step for each of its `momenta`."""

    def __init__(self, planes: int) -> None:
        super().__init__(planes)
        self.momenta: tuple[float, ...] = (MOMENTUM,)

    def forward(self: Any, x: Tensor) -> Tensor:  # torch declares that the running statistics may be None
        state, steps = (self.running_mean, self.running_var, self.weight, self.bias), len(self.momenta)
        if not self.training:
            return F.batch_norm(x, *state)
        self.num_batches_tracked.add_(steps - self.momenta.count(0.0))
        if not torch.compiler.is_compiling():
            if steps == 1:
                return F.batch_norm(x, *state, True, self.momenta[0])
            parts = zip(x.chunk(steps), self.momenta, strict=True)
            return torch.cat([F.batch_norm(part, *state, True, momentum) for part, momentum in parts])

        # The same as one reduction over all the steps, so that it compiles to about as many kernels as one BN.
        rows = x.movedim(1, -1).reshape(steps, -1, x.shape[1]).float()  # [steps, B * H * W, C]
        variance, mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
        for k, momentum in enumerate(self.momenta):
            self.running_mean.lerp_(mean[k, 0].detach(), momentum)
            self.running_var.lerp_(variance[k, 0].detach() * rows.shape[1] / (rows.shape[1] - 1), momentum)
        normal = (rows - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return normal.to(x.dtype).view(x.movedim(1, -1).shape).movedim(-1, 1)
