"""The networks and all the losses. Without `Objective.tcsr` this is EfficientZero.

The model works on latents: small tensors that stand for what the agent sees. It has four parts.

    representation  h   frames          ->  a latent
    dynamics        g   latent, action  ->  the next latent
    prediction      f   latent          ->  its value, and a policy
    value prefix        latents         ->  the sum of the rewards along them

Read `Model` and `Learner.forward` first, and go back for the layers as you need them.

Axes: B samples, K unrolled steps, A actions, C channels, H and W height and width.
BN is batch normalisation.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_PLANES = 16  # of the value, policy and prefix heads
EPSILON = 0.001  # keeps `squash` invertible
LEAST_UNIT = 2.0**-60  # of scaled rewards, until there has been one


class Architecture(NamedTuple):
    """The model's sizes. tcsr_lib/config.py describes each."""

    stack: int
    channels: int
    frame_size: int
    features: int
    rows: int
    columns: int
    encoder: str
    planes: int
    blocks: int
    head_block: bool
    head_width: int
    head_max: bool
    one_hot_actions: bool
    light_dynamics: bool
    lstm_size: int
    support: int
    resolution: int
    scale_rewards: bool

    @property
    def cells(self) -> int:
        """The H * W of a latent."""
        return (self.frame_size // 16) ** 2

    @property
    def head_inputs(self) -> int:
        """What `Features` gives."""
        return HEAD_PLANES * self.cells + (self.planes if self.head_max else 0)


class Objective(NamedTuple):
    """What the model is trained for. tcsr_lib/config.py describes each."""

    unroll: int
    horizon: int
    shift: int
    reuses_latents: bool
    batch_norm: str
    gradient_scale: float
    value_weight: float
    reward_weight: float
    consistency_weight: float
    projector_width: int
    predictor_width: int
    tcsr: bool
    tcsr_weight: float
    decoder: bool
    decoder_batch: int


# Values and rewards.
#
# They are not regressed. Each is squashed, and learned as a distribution over the bins from
# -support to support, of which `resolution` make a unit. That keeps the size of the gradient the
# same for large and small values. All of it is in float32: in bf16, `unsquash` confuses 0 and 5.


def squash(x: Tensor) -> Tensor:
    x = x.float()
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + EPSILON * x


def unsquash(y: Tensor) -> Tensor:
    """The inverse of `squash`: the quadratic formula, in the form that loses no digits."""
    y = y.float()
    c = y.abs() + 1 + EPSILON
    root = 2 * c / (1 + (1 + 4 * EPSILON * c).sqrt())
    return y.sign() * (root**2 - 1)


def to_scalar(logits: Tensor, resolution: int) -> Tensor:
    """The value that `logits` [..., bins] stand for."""
    support = logits.shape[-1] // 2
    bins = torch.arange(-support, support + 1.0, device=logits.device)
    mean = (logits.float().softmax(-1) * bins).sum(-1)
    return unsquash(mean / resolution)


def scalar_loss(logits: Tensor, target: Tensor, resolution: int) -> Tensor:
    """Cross-entropy with `target` shared between its two nearest bins: the nearer gets more."""
    support = logits.shape[-1] // 2
    place = (squash(target) * resolution).clamp(-support, support) + support
    below = place.long().clamp(0, 2 * support - 1)  # this also keeps a NaN from becoming an index
    nearest = torch.stack([below, below + 1], -1)
    log_p = logits.float().log_softmax(-1).gather(-1, nearest)
    return -log_p[..., 0].lerp(log_p[..., 1], place - below)


# Layers.


def conv(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    """A convolution and its BN. speed.py folds any Sequential of those two into one layer."""
    padding = (size - stride + 1) // 2  # so that only the stride shrinks the picture
    layer = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    return nn.Sequential(layer, BatchNorm(outputs))


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), BatchNorm(outputs))


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def halve() -> nn.Sequential:
    """An average pool. With `padding=1`, CUDA's gradient is wrong (pytorch/pytorch#188344)."""
    return nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, stride=2))


def flatten(latent: Tensor) -> Tensor:
    """[B, C, H, W] to [B, H * W * C], which is how a channels-last tensor lies in memory."""
    return latent.permute(0, 2, 3, 1).flatten(1)


class Block(nn.Module):
    """A residual block. Given `outputs` of its own, it also halves the resolution."""

    def __init__(self, planes: int, outputs: int = 0) -> None:
        super().__init__()
        self.body: nn.Module
        self.shortcut: nn.Module
        if outputs:
            self.body = nn.Sequential(conv(planes, outputs, 2), relu(), conv(outputs, outputs))
            self.shortcut = nn.Conv2d(planes, outputs, 3, stride=2, padding=1, bias=False)
        else:
            self.body = nn.Sequential(conv(planes, planes), relu(), conv(planes, planes))
            self.shortcut = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def blocks(count: int, planes: int) -> list[Block]:
    return [Block(planes) for _ in range(count)]


class Features(nn.Module):
    """The start of a head: a linear layer on each cell of a latent, which is a 1x1 convolution."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.thin = dense(sizes.planes, HEAD_PLANES)
        self.with_max = sizes.head_max

    def forward(self, latent: Tensor) -> Tensor:
        cells = flatten(latent).reshape(-1, latent.shape[1])  # [B * H * W, C]
        features = self.thin(cells).relu_().view(len(latent), -1)
        if not self.with_max:
            return features
        # A plane's maximum says that something is there, wherever it is. So what a punch is worth
        # need not be learned again for each place in the ring.
        anywhere = F.adaptive_max_pool2d(latent, 1).flatten(1)
        return torch.cat([features, anywhere], 1)


class Readout(nn.Sequential):
    """The end of a head."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        last = nn.Linear(width, outputs)
        super().__init__(dense(inputs, width), relu(), last)
        self.forget()

    def forget(self) -> None:
        """Give logits of 0 for any input, which stand for a value of 0 or a uniform policy."""
        for weight in self[-1].parameters():
            nn.init.zeros_(weight)


# The model.


def representation(sizes: Architecture) -> nn.Sequential:
    """h: stacked frames to a latent of a sixteenth of their height and width."""
    inputs = sizes.stack * sizes.channels
    planes = sizes.planes
    half = planes // 2
    if sizes.features:
        return board_encoder(sizes)
    if sizes.encoder == "strided":  # it shrinks the picture at once, so that a CPU can afford it
        return nn.Sequential(
            Motion(sizes.channels),
            conv(inputs, half, stride=4, size=4),
            relu(),
            conv(half, planes, stride=2),
            relu(),
            conv(planes, planes, stride=2),
            relu(),
            *blocks(sizes.blocks, planes),
        )
    if sizes.encoder == "pooled":  # likewise, but what it sees depends less on where that is
        return nn.Sequential(
            Contrast(sizes.channels),
            conv(inputs, half, stride=4, size=4),
            relu(),
            conv(half, planes, stride=2),
            relu(),
            conv(planes, planes),
            nn.MaxPool2d(2),
            relu(),
            *blocks(sizes.blocks, planes),
        )
    return nn.Sequential(  # the papers' encoder
        conv(inputs, half, stride=2),
        relu(),
        *blocks(sizes.blocks, half),
        Block(half, planes),
        *blocks(sizes.blocks, planes),
        halve(),
        *blocks(sizes.blocks, planes),
        halve(),
        *blocks(sizes.blocks, planes),
    )


def board_encoder(sizes: Architecture) -> nn.Sequential:
    """h for observations that are no pictures: a grid of numbers, or one cell of them."""
    inputs = sizes.stack * sizes.channels
    planes = sizes.planes
    rows = sizes.rows
    columns = sizes.columns
    layers: list[nn.Module] = [Standardise(inputs)]
    if rows * columns > 1:
        layers += conv(inputs, planes), relu()
        while rows * columns > 100:
            layers += conv(planes, planes, stride=2), relu()
            rows = (rows + 1) // 2
            columns = (columns + 1) // 2
        inputs = planes * rows * columns
        layers += nn.Flatten(), nn.Unflatten(1, (inputs, 1, 1))

    # On one cell, a convolution is a linear layer.
    layers += conv(inputs, 8 * planes, size=1), relu()
    layers += conv(8 * planes, planes * sizes.cells, size=1), relu()
    return nn.Sequential(*layers, nn.PixelShuffle(sizes.frame_size // 16))


class Motion(nn.Module):
    """A stack of frames as its changes, amplified so that a ball stands out, and its last frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels  # of one frame

    def forward(self, stack: Tensor) -> Tensor:
        C = self.channels
        changes = stack[:, C:] - stack[:, :-C]
        return torch.cat([24 * changes, stack[:, -C:]], 1)


class Contrast(nn.Module):
    """A stack of frames as its changes, and its last frame's difference from the background.

    A console draws a row at a time, so a row's mean will do for its background. A square root then
    brings faint things nearer to bright ones.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels  # of one frame

    def forward(self, stack: Tensor) -> Tensor:
        C = self.channels
        last = stack[:, -C:]
        changes = stack[:, C:] - stack[:, :-C]
        x = torch.cat([changes, last - last.mean(3, keepdim=True)], 1)
        return x * x.abs().add_(1e-4).rsqrt_()


class Standardise(nn.Module):
    """Brings each channel near 0, by the mean and variance of all batches so far."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.batches = nn.Buffer(torch.zeros(1, 1, 1))
        self.mean = nn.Buffer(torch.zeros(inputs, 1, 1))
        self.variance = nn.Buffer(torch.zeros(inputs, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            share = 1 / self.batches.add_(1)
            self.mean.lerp_(x.mean((0, 2, 3))[:, None, None], share)
            self.variance.lerp_((x - self.mean).square().mean((0, 2, 3))[:, None, None], share)
        deviation = x - self.mean
        scaled = (deviation * self.variance.rsqrt()).asinh()  # asinh shrinks outliers
        # What has never varied has no scale, but a change in it is news.
        return torch.where(self.variance > 0, scaled, deviation.sign())


class Dynamics(nn.Module):
    """g: a latent and an action to the next latent."""

    def __init__(self, sizes: Architecture, actions: int) -> None:
        super().__init__()
        # An action is shown as more planes of the latent. `codes` has what they hold: [A, planes].
        codes = torch.arange(actions)[:, None] / actions
        if sizes.one_hot_actions:
            codes = torch.eye(actions)
        self.codes = nn.Buffer(codes, persistent=False)
        self.mix = conv(sizes.planes + codes.shape[1], sizes.planes)
        self.block = Block(sizes.planes)

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        cells = latent.permute(0, 2, 3, 1)  # joining [B, H, W, C] keeps the result channels-last
        code = self.codes[action, None, None].to(latent.dtype).expand(*cells.shape[:3], -1)
        joined = torch.cat([cells, code], 3).permute(0, 3, 1, 2)
        return self.block(self.mix(joined).add_(latent).relu_())


class LightDynamics(nn.Module):
    """g in half the arithmetic: one residual block, whose planes the action scales and shifts."""

    def __init__(self, sizes: Architecture, actions: int) -> None:
        super().__init__()
        planes = sizes.planes
        self.first = conv(planes, planes)
        self.scale = nn.Parameter(torch.randn(actions, planes) / 2)
        self.shift = nn.Parameter(torch.randn(actions, planes) / 2)
        self.second = conv(planes, planes)

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        scale = F.embedding(action, self.scale)[..., None, None].to(latent.dtype)
        shift = F.embedding(action, self.shift)[..., None, None].to(latent.dtype)
        steered = (self.first(latent) * (1 + scale)).add_(shift).relu_()
        return self.second(steered).add_(latent).relu_()


class ValuePrefix(nn.Module):
    """The sum of the rewards since its LSTM's memory was zero.

    That a ball will be missed is easy to see, and on which step is not. A sum need not know.
    """

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        width = sizes.lstm_size
        self.features = Features(sizes)
        self.from_input = nn.Linear(sizes.head_inputs, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width)
        for weight in [*self.from_input.parameters(), *self.from_hidden.parameters()]:
            nn.init.uniform_(weight, -(width**-0.5), width**-0.5)  # as nn.LSTM starts
        readout = Readout(width, sizes.head_width, 2 * sizes.support + 1)
        self.head = nn.Sequential(BatchNorm(width), relu(), readout)

    def read(self, latent: Tensor) -> Tensor:
        """What a latent adds to the LSTM's gates. It needs no memory, so steps can share a call."""
        return self.from_input(self.features(latent))

    def remember(self, reading: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One LSTM step, to its output and its new memory. torch.compile cannot trace nn.LSTM."""
        hidden, cell = memory.chunk(2, 1)
        take, keep, candidate, show = (reading + self.from_hidden(hidden)).chunk(4, 1)
        cell = keep.sigmoid() * cell + take.sigmoid() * candidate.tanh()
        hidden = show.sigmoid() * cell.tanh()
        return hidden, torch.cat([hidden, cell], 1)


class Reward(nn.Module):
    """In place of the value prefix, for a search that is too shallow to gain by one.

    It is a value prefix of one step, and so has nothing to remember.
    """

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.read = Features(sizes)
        self.head = Readout(sizes.head_inputs, sizes.head_width, 2 * sizes.support + 1)

    def remember(self, reading: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return reading, memory


class Prediction(nn.Module):
    """f: a latent to the logits of its value and of its policy."""

    def __init__(self, sizes: Architecture, actions: int) -> None:
        super().__init__()
        widths = sizes.head_inputs, sizes.head_width
        self.block = Block(sizes.planes) if sizes.head_block else nn.Identity()
        self.value = nn.Sequential(Features(sizes), Readout(*widths, 2 * sizes.support + 1))
        self.policy: Any = nn.Sequential(Features(sizes), Readout(*widths, actions))

    def forward(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        shared = self.block(latent)
        return self.value(shared), self.policy(shared)


class Root(NamedTuple):
    """What the model makes of real frames."""

    latent: Tensor  # [B, H, W, C], so that the search stores it channels-last
    memory: Tensor  # [B, M] the value prefix's, which starts empty
    value: Tensor  # [B]
    logits: Tensor  # [B, A] of the policy


class Imagined(NamedTuple):
    """What the model expects after an action."""

    latent: Tensor
    memory: Tensor
    prefix: Tensor  # [B]
    value: Tensor
    logits: Tensor


class Model(nn.Module):
    """All that the search needs."""

    def __init__(self, sizes: Architecture, actions: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.actions = actions
        self.representation = representation(sizes)
        dynamics = LightDynamics if sizes.light_dynamics else Dynamics
        self.dynamics = dynamics(sizes, actions)
        self.prefix = ValuePrefix(sizes) if sizes.lstm_size else Reward(sizes)
        self.prediction = Prediction(sizes, actions)
        # The model's rewards and values count in this unit. On Atari it is 1.
        unit = torch.tensor(LEAST_UNIT if sizes.scale_rewards else 1.0)
        self.unit = nn.Buffer(unit, persistent=sizes.scale_rewards)

    def observe(self, observation: Tensor) -> Root:
        """Begin a search from stacked frames [B, C, H, W] in 0..255."""
        dtype = self.unit.dtype  # a frozen model may be in bf16
        latent = self.representation(observation.to(dtype, copy=True).div_(255))
        value, policy = self.prediction(latent)
        memory = latent.new_zeros(len(latent), 2 * self.sizes.lstm_size)
        value = to_scalar(value, self.sizes.resolution)
        return Root(latent.permute(0, 2, 3, 1), memory, value, policy)

    def imagine(self, latent: Tensor, memory: Tensor, action: Tensor) -> Imagined:
        """Take one step in a search."""
        latent = self.dynamics(latent.permute(0, 3, 1, 2), action)
        hidden, memory = self.prefix.remember(self.prefix.read(latent), memory)
        prefix = self.prefix.head(hidden)
        value, policy = self.prediction(latent)
        prefix, value = to_scalar(torch.stack([prefix, value]), self.sizes.resolution)
        return Imagined(latent.permute(0, 2, 3, 1), memory, prefix, value, policy)


# The losses.


class Batch(NamedTuple):
    """B positions from the replay, each with the K steps that followed it."""

    position: Tensor  # [B] in the replay
    frames: Tensor  # [B, (stack + K) * C, H, W] oldest first
    latents: Tensor  # [K + 1, B, H * W * C] if they are reused, in place of the K later frames
    weight: Tensor  # [B] undoes the bias of sampling by priority
    task_weight: Tensor  # [B] XTRA's η, and otherwise 1
    action: Tensor  # [K, B]
    prefix: Tensor  # [K, B] the value prefix's target
    prefix_known: Tensor  # [K, B] whether there is such a target
    rewarded: Tensor  # [K, B] whether the action had a reward
    policy: Tensor  # [K + 1, B, A] the policy's target
    value: Tensor  # [K + 1, B] the value's target
    value_known: Tensor  # [K + 1, B] whether there is such a target
    alive: Tensor  # [K + 1, B] whether the step is stored, and in the position's episode


class Term(NamedTuple):
    weight: float
    loss: Tensor  # [steps, B]
    counts: Tensor  # [steps, B] false where there is no target


class Losses(NamedTuple):
    loss: Tensor  # [B] each sample's weighted sum of all the terms
    error: Tensor  # [B] of its value, which becomes its priority
    figures: dict[str, Tensor]  # for the log


def augment(frames: Tensor, shift: int) -> Tensor:
    """uint8 [B, C, H, W] to floats near 0..1, with one random shift and brightness a sample."""
    if frames.is_floating_point():  # on a board or in a vector, any change could matter
        return frames / 255
    B, C, H, W = frames.shape
    device = frames.device
    down, across = torch.randint(-shift, shift + 1, (2, B, 1, 1), device=device)
    brightness = 1 + 0.05 * torch.randn(B, 1, 1, 1, device=device).clamp(-2, 2)

    # Padding with the border and cropping is the same as reading at shifted, clamped coordinates.
    y = (torch.arange(H, device=device)[:, None] + down).clamp(0, H - 1)
    x = (torch.arange(W, device=device) + across).clamp(0, W - 1)
    pixel = (y * W + x).view(B, 1, -1).expand(B, C, -1)
    shifted = frames.flatten(2).gather(2, pixel).view_as(frames)

    dtype = torch.float32
    if torch.is_autocast_enabled("cuda" if frames.is_cuda else "cpu"):
        dtype = torch.bfloat16  # the first layer would cast to it anyway
    return shifted.to(dtype).mul_((brightness / 255).to(dtype))


class SimSiam(nn.Module):
    """Pulls a prediction towards a target (Chen and He, 2020).

    An encoder could match the two by giving every frame the same latent. In practice it does not,
    because only one side gets a gradient, and only that side has a predictor.
    """

    def __init__(
        self, inputs: int, width: int = 256, bottleneck: int = 64, batch_norm: str = "pooled"
    ) -> None:
        super().__init__()
        self.projector = nn.Sequential(
            dense(inputs, width),
            relu(),
            dense(width, width),
            relu(),
            dense(width, width),
        )
        self.predictor = nn.Sequential(
            dense(width, bottleneck),
            relu(),
            nn.Linear(bottleneck, width),
        )
        self.batch_norm = batch_norm

    def forward(self, online: Tensor, target: Tensor) -> Tensor:
        """Latents [K, B, ...] to negative cosines [K, B]. The two sides never share a BN batch."""
        with steps_at_once(self, len(online), self.batch_norm):
            predicted = self.predictor(self.projector(online.flatten(0, 1).flatten(1)))
            with torch.no_grad():
                projected = self.projector(target.flatten(0, 1).flatten(1))
        cosine = F.cosine_similarity(predicted.float(), projected.float())
        return -cosine.view(online.shape[:2])


def tcsr_loss(head: SimSiam, unrolled: Tensor, targets: Tensor) -> Tensor:
    """TCSR (its section 4.1): the latents [K + 1, B, ...] must change as the real ones do.

    The background cancels in a change, so what is left to match is what moved. Gives [K, B].
    """
    return head(unrolled[1:] - unrolled[:-1], targets[1:] - targets[:-1])


class Learner(nn.Module):
    """The model, and the heads that only its losses use."""

    def __init__(self, sizes: Architecture, objective: Objective, actions: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.objective = objective
        self.model = Model(sizes, actions)
        self.consistency = self.make_head()
        # Options are made last, so that a seed gives the rest the same weights without them.
        self.change = self.make_head() if objective.tcsr else None
        self.decoder = decoder(sizes) if objective.decoder else None

    def make_head(self) -> SimSiam:
        inputs = self.sizes.planes * self.sizes.cells
        widths = self.objective.projector_width, self.objective.predictor_width
        return SimSiam(inputs, *widths, self.objective.batch_norm)

    def agent_parameters(self) -> list[nn.Parameter]:
        """All but the decoder's, which only watches."""
        parts = [part for part in self.children() if part is not self.decoder]
        return [weight for part in parts for weight in part.parameters()]

    def forward(self, batch: Batch) -> Losses:
        objective = self.objective
        resolution = self.sizes.resolution
        K, B = batch.action.shape

        # 1. Encode each position's frames, and imagine the K steps that its actions lead to.
        stack = batch.frames[:, : self.sizes.stack * self.sizes.channels]
        observation = augment(stack, objective.shift)
        latents = torch.cat(self.unroll(observation, batch.action))  # [(K + 1) * B, C, H, W]

        # 2. Predict from every imagined latent.
        with steps_at_once(self.model.prediction, K + 1, objective.batch_norm):
            value, policy = self.model.prediction(latents)
        with steps_at_once(self.model.prefix, K, objective.batch_norm):
            prefix = self.predict_prefixes(latents[B:]).view(K, B, -1)
        value = value.view(K + 1, B, -1)
        unrolled = flatten(latents).view(K + 1, B, -1)

        # 3. Encode what really happened, or take what the last search there made of it.
        if objective.reuses_latents:
            targets = batch.latents.to(unrolled.dtype)
        else:
            targets = flatten(self.encode_targets(batch.frames)).view(K + 1, B, -1)

        # 4. Compare.
        log_policy = policy.view(K + 1, B, -1).float().log_softmax(-1)
        value_target = batch.value / self.model.unit
        prefix_target = batch.prefix / self.model.unit
        value_loss = scalar_loss(value, value_target, resolution)
        policy_loss = -(batch.policy * log_policy).sum(-1)
        prefix_loss = scalar_loss(prefix, prefix_target, resolution)
        consistency_loss = self.consistency(unrolled[1:], targets[1:])
        terms = {
            "value": Term(objective.value_weight, value_loss, batch.value_known),
            "policy": Term(1.0, policy_loss, batch.alive),
            "prefix": Term(objective.reward_weight, prefix_loss, batch.prefix_known),
            "consistency": Term(objective.consistency_weight, consistency_loss, batch.alive[1:]),
        }
        if self.change is not None:
            change_loss = tcsr_loss(self.change, unrolled, targets)
            terms["tcsr"] = Term(objective.tcsr_weight, change_loss, batch.alive[1:])

        # 5. Add up.
        total = torch.zeros_like(batch.weight)
        figures = {}
        for name, term in terms.items():
            per_sample = (term.loss * term.counts).sum(0) / K
            total = total + term.weight * per_sample * batch.weight
            figures[f"loss_{name}"] = per_sample.detach().mean()

        if self.decoder is not None:  # its input is detached, so it cannot change the agent
            count = min(B, objective.decoder_batch)
            decoded = self.decoder(latents[:count].detach())
            pixel_loss = F.mse_loss(decoded.float(), observation[:count].float())
            total = total + pixel_loss
            figures["loss_decoder"] = pixel_loss.detach()

        with torch.no_grad():
            error = (to_scalar(value[0], resolution) - value_target[0]).abs()
            prefix_error = (to_scalar(prefix, resolution) - prefix_target).abs()
            figures |= signs_of_learning(batch, error, prefix_error, log_policy[0], unrolled[0])
        return Losses(total, error, figures)

    def unroll(self, observation: Tensor, actions: Tensor) -> list[Tensor]:
        """The latents ŝ_0..ŝ_K that the model imagines from an observation and actions [K, B]."""
        scale = self.objective.gradient_scale
        latents = [self.model.representation(observation)]
        for action in actions:
            latent = self.model.dynamics(latents[-1], action)
            if scale != 1:
                latent = latent.detach().lerp(latent, scale)  # the same numbers, less gradient
            latents.append(latent)
        return latents

    def predict_prefixes(self, latents: Tensor) -> Tensor:
        """ŝ_1..ŝ_K as [K * B, C, H, W] to the logits of their value prefixes."""
        prefix = self.model.prefix
        outputs = []
        for k, reading in enumerate(prefix.read(latents).chunk(self.objective.unroll)):
            if k % self.objective.horizon == 0:
                memory = reading.new_zeros(len(reading), 2 * self.sizes.lstm_size)
            output, memory = prefix.remember(reading, memory)
            outputs.append(output)
        return prefix.head(torch.cat(outputs))

    @torch.no_grad()
    def encode_targets(self, frames: Tensor) -> Tensor:
        """The latents s̃_0..s̃_K of what really happened: [(K + 1) * B, C, H, W]."""
        batch_norm = self.objective.batch_norm
        # One augmentation for all steps. With one each, the changes that TCSR needs would be noise.
        frames = augment(frames, self.objective.shift)
        latents = encode_stacks(self.model, frames, batch_norm)
        if batch_norm == "per_step":
            # The released program shows the targets to f too, which only moves f's BN statistics.
            with steps_at_once(self.model.prediction, self.objective.unroll, batch_norm):
                self.model.prediction(latents[len(frames) :])
        return latents


def signs_of_learning(
    batch: Batch, value_error: Tensor, prefix_error: Tensor, log_policy: Tensor, latent: Tensor
) -> dict[str, Tensor]:
    """For the log. docs/learning.md says how to read them."""
    return {
        "value_error": value_error.mean(),
        "rewarded": batch.rewarded.float().mean(),  # the log divides the next figure by this
        "reward_error": (prefix_error * batch.rewarded).mean(),
        "policy_entropy": torch.special.entr(log_policy.exp()).sum(1).mean(),
        "visit_entropy": torch.special.entr(batch.policy[0]).sum(1).mean(),
        "latent_spread": F.normalize(latent.float()).var(0).sum().sqrt(),
    }


# The decoder, which draws what a latent holds.


class UpBlock(nn.Module):
    """A residual block that doubles the resolution."""

    def __init__(self, planes: int, outputs: int) -> None:
        super().__init__()
        first = nn.ConvTranspose2d(planes, outputs, 3, 2, 1, 1, bias=False)
        self.shortcut = nn.ConvTranspose2d(planes, outputs, 3, 2, 1, 1, bias=False)
        self.body = nn.Sequential(first, BatchNorm(outputs), relu(), conv(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def decoder(sizes: Architecture) -> nn.Sequential:
    """TCSR's appendix C: a latent back to stacked frames."""
    planes = sizes.planes
    half = planes // 2
    return nn.Sequential(
        Block(planes),
        nn.Upsample(scale_factor=2),
        Block(planes),
        nn.Upsample(scale_factor=2),
        Block(planes),
        UpBlock(planes, half),
        Block(half),
        UpBlock(half, sizes.stack * sizes.channels),
    )


# Several steps in one call. The rest of this file is about speed, and not about the method.
#
# The released EfficientZero calls a network once for each unrolled step, so BN normalises each step
# apart. Here a network takes all the steps as one batch, which needs far fewer launches on a GPU,
# and only its BNs tell the steps apart.


@contextlib.contextmanager
def steps_at_once(
    net: nn.Module, steps: int, batch_norm: str, unrecorded: int = 0
) -> Iterator[None]:
    """Within this, `net` takes `steps` batches as one. The `unrecorded` first move no statistic."""
    norms = []
    if batch_norm == "per_step":
        norms = [module for module in net.modules() if isinstance(module, BatchNorm)]
    for norm in norms:
        norm.recorded = tuple(step >= unrecorded for step in range(steps))
    try:
        yield
    finally:
        for norm in norms:
            norm.recorded = (True,)


class BatchNorm(nn.BatchNorm2d):
    """BN of [B, C] or [B, C, H, W].

    In training it gives each channel a mean of 0 and a variance of 1 over the batch, and then a
    learned scale and shift. Otherwise it uses the running averages of those means and variances.
    """

    def __init__(self, channels: int, **options: Any) -> None:
        super().__init__(channels, **options)
        # For each step in a batch: does it move those averages?
        self.recorded: tuple[bool, ...] = (True,)

    def forward(self: Any, x: Tensor) -> Tensor:
        state = self.running_mean, self.running_var, self.weight, self.bias
        if not self.training:
            return F.batch_norm(x, *state, eps=self.eps)
        momenta = [self.momentum * recorded for recorded in self.recorded]
        if torch.compiler.is_compiling():
            return self.in_one_reduction(x, momenta)
        self.num_batches_tracked.add_(sum(self.recorded))
        if len(momenta) == 1:
            return F.batch_norm(x, *state, True, momenta[0], self.eps)
        steps = zip(x.chunk(len(momenta)), momenta, strict=True)
        return torch.cat([F.batch_norm(step, *state, True, m, self.eps) for step, m in steps])

    def in_one_reduction(self: Any, x: Tensor, momenta: list[float]) -> Tensor:
        """The same, in a form that compiles to about as many kernels as one BN.

        It leaves out the count of batches, which nothing reads and which would cost a launch.
        """
        cells = x.movedim(1, -1)
        rows = cells.reshape(len(momenta), -1, x.shape[1]).float()  # [steps, B * H * W, C]
        mean = rows.mean(1, keepdim=True)
        mean_square = rows.square().mean(1, keepdim=True)
        variance = (mean_square - mean.square()).clamp(min=0)  # plain sums are quicker than `var`
        unbiased = variance * rows.shape[1] / (rows.shape[1] - 1)
        for step, momentum in enumerate(momenta):
            self.running_mean.lerp_(mean[step, 0].detach(), momentum)
            self.running_var.lerp_(unbiased[step, 0].detach(), momentum)
        normal = (rows - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return normal.to(x.dtype).view(cells.shape).movedim(-1, 1)


def in_eights(x: Tensor) -> Tensor:
    """[B, C, H, W] with planes of zeros added, as fast convolutions take their inputs in eights."""
    cells = x.permute(0, 2, 3, 1)  # padding [B, H, W, C] keeps the result channels-last
    return F.pad(cells, (0, -x.shape[1] % 8)).permute(0, 3, 1, 2)


def encode_stacks(model: Model, frames: Tensor, batch_norm: str) -> Tensor:
    """Encode every stack of consecutive frames: [steps * B, C, H, W].

    EfficientZero never encodes the first, so with BN per step that one moves no statistic.
    """
    encoder: Any = model.representation
    C = model.sizes.channels
    stacks = frames.unfold(1, model.sizes.stack * C, C).movedim(-1, 2).unbind(1)

    if batch_norm == "per_step" and not torch.compiler.is_compiling():
        # A step at a time is quicker here: BN need not split and join its batch at every layer.
        with steps_at_once(encoder, 1, batch_norm, unrecorded=1):
            first = encoder(stacks[0])
        return torch.cat([first, *map(encoder, stacks[1:])])

    with steps_at_once(encoder, len(stacks), batch_norm, unrecorded=1):
        if not (torch.compiler.is_compiling() and model.sizes.encoder == "residual"):
            return encoder(torch.cat(stacks))

        # The stacks overlap, so copying them out would move each frame up to four times. Instead,
        # one convolution reads all the frames, with the first layer's weights once for each stack.
        layer, norm = encoder[0]
        spare = (len(stacks) - 1) * C
        bands = [F.pad(layer.weight, (0, 0, 0, 0, c, spare - c)) for c in range(0, spare + 1, C)]
        weight = in_eights(torch.cat(bands))
        planes = F.conv2d(in_eights(frames), weight, None, layer.stride, layer.padding)
        planes = planes.unflatten(1, (len(stacks), -1)).transpose(0, 1).flatten(0, 1)
        return encoder[1:](norm(planes))
