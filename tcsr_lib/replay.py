"""Experience in, batches with targets out. It all stays on the device, in arrays of fixed size.

The environments step together, so step t of environment e is position `t * envs + e`, and the next
step of the same environment lies `envs` further on. Each frame is stored once, and stacks are
gathered when they are needed. Offline data is stored as if one environment had played it all.

Axes: B samples, K unrolled steps, J steps looked ahead, A actions, C channels, H and W height and
width.
"""

import functools
import math
import os

import torch
from torch import Tensor

from tcsr import Batch
from tcsr_lib.config import Config, UserError
from tcsr_lib.envs.atari import Step

LABELS = "policy", "value", "depth"  # the arrays that a sweep fills, or XTRA's teacher


class Replay:
    """One game's experience. Without `first_frames` it is offline, and is filled by `put`."""

    def __init__(
        self, cfg: Config, legal: Tensor, capacity: int, first_frames: Tensor | None = None
    ) -> None:
        self.cfg = cfg
        self.legal = legal  # [A]
        self.online = first_frames is not None
        self.envs = 1 if first_frames is None else len(first_frames)
        self.size = 0  # positions stored
        self.swept = 0  # positions reanalysed since the target network was refreshed
        zeros = functools.partial(torch.zeros, device=cfg.device)
        n = capacity + self.envs  # the newest frames wait at the end for their actions

        # What happened.
        pixel = torch.float32 if cfg.features else torch.uint8
        self.frame = zeros(n, *cfg.frame_shape, dtype=pixel)  # what was seen before the action
        self.elapsed = zeros(n, dtype=torch.int64)  # steps since the episode began
        self.action = zeros(n, dtype=torch.int64)
        self.reward = zeros(n)
        self.terminal = zeros(n, dtype=torch.bool)  # whether the action ended the episode for good
        self.allowed = legal.repeat(n, 1)  # the actions that could be taken
        if first_frames is not None:
            self.frame[: self.envs] = first_frames

        # What the position's latest search found: the last sweep's, or until then acting's.
        self.policy = zeros(n, len(legal))
        self.value = zeros(n)
        self.depth = zeros(n)  # for the log
        latent_size = cfg.planes * cfg.architecture.cells if cfg.reuses_latents else 0
        self.latent = zeros(n, latent_size, dtype=torch.float16)
        self.acted_policy = zeros(n, len(legal))  # acting's, which is never replaced

        self.priority = zeros(n)  # 0 where nothing is stored
        self.task_weight = zeros(()) + 1  # XTRA's η
        self.device_size = zeros((), dtype=torch.int64)  # a CUDA graph would freeze `size`
        J = cfg.unroll + max(cfg.td_steps, cfg.first_td_steps) + 1
        self.discounts = zeros(J)  # γ^j
        self.td_steps = zeros((), dtype=torch.int64)
        self.on_policy = zeros((), dtype=torch.bool)
        self.follow_schedules(cfg.updates)

    def follow_schedules(self, update: int) -> None:
        j = torch.arange(len(self.discounts), device=self.cfg.device)
        self.discounts.copy_(self.cfg.discount_at(update) ** j)
        self.td_steps.fill_(self.cfg.td_steps_at(update))
        self.on_policy.fill_(self.cfg.on_policy_at(update))

    # Storing.

    def add(self, action: Tensor, step: Step) -> None:
        """Store one step of every environment."""
        now = slice(self.size, self.size + self.envs)
        after = slice(now.stop, now.stop + self.envs)
        self.action[now] = action
        self.terminal[now] = step.terminal
        # Atari's rewards are clipped, so that the same settings suit all its games.
        self.reward[now] = step.reward if self.cfg.env else step.reward.sign()
        self.frame[after] = step.frame
        if step.allowed is not None:
            self.allowed[after] = step.allowed
        goes_on = ~(step.terminal | step.cut).to(self.cfg.device)
        self.elapsed[after] = (self.elapsed[now] + 1) * goes_on
        self.admit(now)

    def put(self, start: int, arrays: dict[str, Tensor]) -> None:
        """Store a shard of offline data from `start` on, over whatever was there."""
        where = slice(start, start + len(arrays["frame"]))
        for name, array in arrays.items():
            getattr(self, name)[where] = array
        self.admit(where)

    def admit(self, new: slice) -> None:
        """New positions get the greatest priority, so that they are soon learned from."""
        self.priority[new] = self.priority.max() if self.size else 1.0
        self.size = max(self.size, new.stop)
        self.device_size.fill_(self.size)

    def label(
        self, start: int, policy: Tensor, value: Tensor, depth: Tensor, latent: Tensor
    ) -> None:
        """Store what searches found."""
        where = slice(start, start + len(value))
        self.policy[where] = policy
        self.value[where] = value
        self.depth[where] = depth
        if self.cfg.reuses_latents:
            self.latent[where] = latent

    def prioritise(self, position: Tensor, error: Tensor) -> None:
        """Make each position's value error its priority. With a NaN, it keeps the one it has."""
        old = self.priority[position]
        self.priority[position] = torch.where(error.isfinite(), error + 1e-6, old)

    # Reading.

    def observations(self, start: int, count: int) -> Tensor:
        """The stacked frames [count, C, H, W] from `start` on."""
        position = self.positions(start, count)
        return self.frames(position, ahead=0, last=torch.zeros_like(position))

    def choices(self, start: int, count: int) -> Tensor:
        """The actions [count, A] that are allowed there."""
        return self.allowed[self.positions(start, count)]

    def positions(self, start: int, count: int) -> Tensor:
        """Past the end, the last repeats."""
        position = torch.arange(start, start + count, device=self.cfg.device)
        return position.clamp(max=len(self.frame) - 1)

    def frames(self, position: Tensor, ahead: int, last: Tensor) -> Tensor:
        """Each position's stack and `ahead` more frames [B, C, H, W], oldest first.

        Its episode ends `last` steps on. The first and last frames stand in for those beyond them.
        """
        step = torch.arange(1 - self.cfg.stack, ahead + 1, device=position.device)
        step = step.clamp(-self.elapsed[position, None], last[:, None])
        frames = self.frame.index_select(0, (position[:, None] + step * self.envs).flatten())
        return frames.view(len(position), -1, *frames.shape[2:])

    def sample(self, count: int, beta: Tensor) -> Batch:
        """A batch, drawn with chances p in proportion to priority^α.

        A position that is drawn often counts for less: its weight is in proportion to p^-β.
        """
        draw = self.draw_with_replacement if self.cfg.replacement else self.draw_distinct
        position, weight = draw(count, beta)
        return self.batch(position, weight)  # torch 2.11 cannot compile `_replace` of a Batch

    def draw_with_replacement(self, count: int, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Lay the chances end to end, and throw darts at them."""
        stored = self.priority.sign()
        p = (self.priority.clamp(min=1e-6).log() * self.cfg.priority_exponent).exp() * stored
        ends = p.cumsum(0, dtype=torch.float64)
        darts = torch.rand(count, device=p.device, dtype=torch.float64) * ends[-1]
        position = torch.searchsorted(ends, darts, right=True)
        weight = p[position] ** -beta
        return position, weight / weight.mean()

    def draw_distinct(self, count: int, beta: Tensor) -> tuple[Tensor, Tensor]:
        # The clamp is for speed: a CPU is slow at log(0).
        log_p = self.priority.clamp(min=1e-6).log() * self.cfg.priority_exponent
        log_p = torch.where(self.priority > 0, log_p, -torch.inf)

        # Adding Gumbel noise to log p and taking the greatest is such a draw.
        gumbel = -(-torch.rand_like(log_p).clamp(min=1e-20).log()).log()
        position = (log_p + gumbel).topk(count).indices

        drawn = log_p[position]
        return position, ((drawn.min() - drawn) * beta).exp()  # the greatest weight is 1

    def batch(self, position: Tensor, weight: Tensor | float = 1) -> Batch:
        """The inputs and targets for unrolling K steps from each position [B]."""
        K = self.cfg.unroll
        ahead, alive = self.look_ahead(position)
        reward = self.reward[ahead] * alive
        value, value_known = self.value_targets(ahead, alive, reward)
        # A value prefix is the sum of the rewards so far, and starts again every few steps.
        prefixes = [stretch.cumsum(0) for stretch in reward[:K].split(self.cfg.prefix_steps)]
        action = self.action[ahead[:K]]
        ended = self.terminal[ahead[-1]]
        prefix_known = alive[:K]
        if self.cfg.keep_final:  # a final observation's action was not played
            prefix_known = alive[:K] & (alive[1 : K + 1] | ended)
        if self.cfg.absorbing:  # after an end, any action earns 0 and leads to a value of 0
            prefix_known = prefix_known | ended
            value_known = value_known | ended
            draws = torch.rand(*action.shape, len(self.legal), device=action.device)
            action = torch.where(alive[:K], action, (draws + self.legal).argmax(2))

        frames_ahead = 0 if self.cfg.reuses_latents else K
        return Batch(
            position=position,
            frames=self.frames(position, frames_ahead, last=alive.sum(0) - 1),
            latents=self.latent[ahead[: K + 1]],
            weight=weight * torch.ones_like(reward[0]),
            task_weight=self.task_weight.expand(len(position)),
            action=action,
            prefix=torch.cat(prefixes),
            prefix_known=prefix_known,
            rewarded=reward[:K] != 0,
            policy=self.policy_targets(ahead[: K + 1], value),
            value=value,
            value_known=value_known,
            alive=alive[: K + 1],
        )

    def look_ahead(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The positions [J, B] from each one on, and which are alive: stored, and in its episode.

        The last one alive stands in for those that are not.
        """
        j = torch.arange(len(self.discounts), device=position.device)[:, None]
        ahead = (position + j * self.envs).clamp(max=len(self.frame) - 1)
        stored = ahead < self.device_size
        same_episode = self.elapsed[ahead] == self.elapsed[position] + j
        alive = stored & same_episode
        last = alive.sum(0) - 1
        return position + j.minimum(last) * self.envs, alive

    def value_targets(self, ahead: Tensor, alive: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        """The return from each step k of the unroll [K + 1, B], and whether there is one.

        It is n real rewards, and then the value of the position that they led to.
        docs/reading.md has this for one trajectory, as a plain loop.
        """
        cfg = self.cfg
        j = torch.arange(len(ahead), device=ahead.device)[:, None]
        k = j[: cfg.unroll + 1]

        # Old rewards were earned by a worse agent, so n shrinks with age. Offline data has no age.
        scheduled = cfg.first_td_steps or cfg.starts_warm  # these set n for all ages
        ages = self.online and not scheduled
        age = (self.device_size - ahead[0]) * ages
        n = (self.td_steps - age // cfg.off_policy_steps).clamp(min=1)

        # After a terminal the value is known to be 0, so a return can stop there. After a cut, or
        # the newest step, nothing is known, so it must stop at the last step that is stored.
        last = alive.sum(0) - 1
        ended = self.terminal[ahead[-1]]
        stop = (k + n).minimum(last + ended)  # [K + 1, B]
        if cfg.on_policy:
            stop = stop.minimum(self.first_departure(ahead, alive, j, k))
        known = (k < last) | ((k <= last + 1) & ended)
        if cfg.value_target == "improved":  # that is better than the network's, even with no reward
            known |= k == last

        delay = (j.T - k)[:, :, None]  # [K + 1, J, 1] the steps from k to j
        counted = (delay >= 0) & (j < stop[:, None])
        rewards = (counted * self.discounts[delay.clamp(min=0)] * reward).sum(1)

        final_value = (self.value[ahead] * alive).gather(0, stop)
        final_discount = self.discounts[(stop - k).clamp(min=0)]
        return rewards + final_discount * final_value, known

    def first_departure(self, ahead: Tensor, alive: Tensor, j: Tensor, k: Tensor) -> Tensor:
        """From each step k on [K + 1, B], the first whose action the latest search disfavours.

        What followed such an action says little of the policy. A detour holds its action, so the
        actions that began detours would look worse than they are.
        """
        policy = self.policy[ahead]
        chance = policy.gather(2, self.action[ahead, None])[..., 0]
        departs = self.on_policy & alive & (chance < 0.25 * policy.amax(2))  # [J, B]
        return torch.where(departs & (j >= k[:, None]), j, len(j)).amin(1)

    def policy_targets(self, steps: Tensor, returns: Tensor) -> Tensor:
        """For most samples the latest search's policy, and for the rest the one acted on."""
        reanalysed = torch.rand(steps.shape[1], 1, device=steps.device) < self.cfg.reanalysed_share

        # Offline, no play corrects a search that favours untried actions. So the target leans to
        # the action that was played, wherever that did better than expected.
        imitation = 0.0 if self.online else self.cfg.imitation
        paid_off = (returns > self.value[steps])[..., None]

        share_of_acted = torch.where(reanalysed, imitation * paid_off, 1)
        return self.policy[steps].lerp(self.acted_policy[steps], share_of_acted)


def join(batches: list[Batch]) -> Batch:
    """XTRA's batches from several games, as one."""
    if len(batches) == 1:
        return batches[0]
    joined = []
    for name, parts in zip(Batch._fields, zip(*batches, strict=True), strict=True):
        has_steps = name not in ("position", "frames", "weight", "task_weight")
        joined.append(torch.cat(parts, 1 if has_steps else 0))
    return Batch(*joined)


def check_fits(cfg: Config, steps: int, remedy: str) -> None:
    """Refuse a replay that is larger than the device's memory, before anything is spent on it."""
    needed = steps * math.prod(cfg.frame_shape) * (4 if cfg.features else 1)
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if cfg.device == "cuda":
        available = torch.cuda.mem_get_info()[0]
    if needed > available:
        raise UserError(
            f"the replay needs {needed / 1e9:,.1f} GB of memory and the {cfg.device} has"
            f" {available / 1e9:,.1f} GB: lower {remedy} or --frame-size"
        )
