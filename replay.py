"""Experience in, batches with targets out. It all stays on the device, in arrays of fixed size.

The environments step together, so step t of environment e is position `t * envs + e`, and the next step of
the same environment lies `envs` further on. Each frame is stored once, and stacks are gathered when needed.
Offline data is stored as if one environment had played its shards one after another.

Axes: B samples, K unrolled steps, J steps looked ahead, A actions, C channels, H and W height and width.
"""

import functools
import os

import torch
from torch import Tensor

from config import Config, UserError

Batch = dict[str, Tensor]
PER_SAMPLE = "position", "frames", "weight", "task_weight"  # in a batch's other entries, B is the second axis


def check_fits(cfg: Config, steps: int, remedy: str) -> None:
    """Refuse a replay that is larger than the device's memory, before anything is spent on it."""
    needed = steps * torch.Size(cfg.frame_shape).numel() * (4 if cfg.features else 1)
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = torch.cuda.mem_get_info()[0] if cfg.device == "cuda" else ram
    if needed > available:
        sizes = f"needs {needed / 1e9:,.1f} GB of memory and the {cfg.device} has {available / 1e9:,.1f} GB"
        raise UserError(f"the replay {sizes}: lower {remedy} or --frame-size")


class Replay:
    """One game's experience. Without `first_frames` it is offline, and is filled by `put`, not by `add`."""

    def __init__(self, cfg: Config, legal: Tensor, capacity: int, first_frames: Tensor | None = None) -> None:
        self.cfg, self.legal, self.online = cfg, legal, first_frames is not None
        self.envs = 1 if first_frames is None else len(first_frames)
        zeros = functools.partial(torch.zeros, device=cfg.device)
        n = capacity + self.envs  # the newest frames wait there for their action
        self.frame = zeros(n, *cfg.frame_shape, dtype=torch.float32 if cfg.features else torch.uint8)  # [n, C, H, W]
        self.elapsed = zeros(n, dtype=torch.int64)  # steps since the position's episode began
        self.action = zeros(n, dtype=torch.int64)
        self.reward = zeros(n)  # for the action, as it is learned
        self.terminal = zeros(n, dtype=torch.bool)  # whether the action ended the episode for good
        self.value = zeros(n)  # to bootstrap from: by the last sweep, or by acting until there is one
        self.policy = zeros(n, len(legal))  # likewise
        self.depth = zeros(n)  # of that search, for the log
        self.acted_policy = zeros(n, len(legal))  # by acting, kept for ever
        self.priority = zeros(n)  # 0 where nothing is stored
        self.discounts = cfg.discount ** torch.arange(cfg.unroll + cfg.td_steps + 1, device=cfg.device)  # [J]
        self.size = self.swept = 0  # positions stored, and reanalysed since the last update
        self.device_size = zeros((), dtype=torch.int64)  # `size` again: a CUDA graph would freeze a host number
        self.task_weight = zeros(()) + 1  # XTRA's η
        if first_frames is not None:
            self.frame[: self.envs] = first_frames

    def add(self, action: Tensor, reward: Tensor, terminal: Tensor, cut: Tensor, next_frame: Tensor) -> None:
        """Store one step of every environment. After a terminal or a cut, `next_frame` begins a new episode."""
        now = slice(self.size, self.size + self.envs)
        after = slice(now.stop, now.stop + self.envs)
        self.action[now], self.terminal[now], self.frame[after] = action, terminal, next_frame
        self.reward[now] = reward if self.cfg.env else reward.sign()  # clipped, to suit all Atari games
        self.elapsed[after] = (self.elapsed[now] + 1) * ~(terminal | cut).to(self.cfg.device)
        self.admit(now)

    def put(self, start: int, arrays: dict[str, Tensor]) -> None:
        """Store a shard of offline data from `start` on, over whichever was there. It begins an episode."""
        where = slice(start, start + len(arrays["frame"]))
        for name, array in arrays.items():
            getattr(self, name)[where] = array
        self.admit(where)

    def admit(self, new: slice) -> None:
        self.priority[new] = self.priority.max() if self.size else 1.0
        self.size = max(self.size, new.stop)
        self.device_size.fill_(self.size)

    def label(self, start: int, policy: Tensor, value: Tensor, depth: Tensor, *, acted: bool = False) -> None:
        where = slice(start, start + len(value))
        self.policy[where], self.value[where], self.depth[where] = policy, value, depth
        if acted:
            self.acted_policy[where] = policy

    def observations(self, start: int, count: int) -> Tensor:
        """The stacked frames [count, C, H, W] from `start` on. Past the replay's end, the last repeats."""
        position = torch.arange(start, start + count, device=self.cfg.device).clamp(max=len(self.frame) - 1)
        return self.frames(position, ahead=0, last=torch.zeros_like(position))

    def frames(self, position: Tensor, ahead: int, last: Tensor) -> Tensor:
        """Each position's stack and `ahead` more frames [B, C, H, W], oldest first. Its episode ends `last` on."""
        step = torch.arange(1 - self.cfg.stack, ahead + 1, device=position.device)
        step = step.clamp(-self.elapsed[position, None], last[:, None])  # an episode's ends stand in for what is beyond
        frames = self.frame.index_select(0, (position[:, None] + step * self.envs).flatten())
        return frames.view(len(position), -1, *frames.shape[2:])

    def sample(self, count: int, beta: Tensor) -> Batch:
        """A batch drawn without replacement in proportion to priority^α, with its importance weights."""
        log_p = self.priority.clamp(min=1e-6).log() * self.cfg.priority_exponent  # a CPU is slow at log(0)
        log_p = torch.where(self.priority > 0, log_p, -torch.inf)
        gumbel = -(-torch.rand_like(log_p).clamp(min=1e-20).log()).log()
        position = (log_p + gumbel).topk(count).indices  # the Gumbel top-k trick
        weight = ((log_p[position].min() - log_p[position]) * beta).exp()  # (size * p)^-β over the largest
        return self.batch(position) | {"weight": weight, "task_weight": self.task_weight.expand(count)}

    def batch(self, position: Tensor) -> Batch:
        """Inputs and targets for unrolling K steps from each position [B]."""
        K = self.cfg.unroll
        ahead, alive = self.look_ahead(position)
        reward, last = self.reward[ahead] * alive, alive.sum(0) - 1
        returns, known = self.value_targets(ahead, alive, reward)
        sums = [stretch.cumsum(0) for stretch in reward[:K].split(self.cfg.horizon)]  # each starts again from 0
        return {
            "position": position,  # [B]
            "frames": self.frames(position, K, last),  # [B, (stack + K) * C, H, W]
            "action": self.action[ahead[:K]],  # [K, B]
            "prefix": torch.cat(sums),  # [K, B], known where alive[:-1]
            "rewarded": reward[:K] != 0,  # [K, B]
            "policy": self.policy_targets(ahead[: K + 1], returns),  # [K + 1, B, A]
            "value": returns,  # [K + 1, B]
            "value_known": known,  # [K + 1, B]
            "alive": alive[: K + 1],  # [K + 1, B]
        }

    def look_ahead(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The positions [J, B] from each one on, and whether they are alive: stored, and in the same episode."""
        j = torch.arange(len(self.discounts), device=position.device)[:, None]
        ahead = (position + j * self.envs).clamp(max=len(self.frame) - 1)
        alive = (ahead < self.device_size) & (self.elapsed[ahead] == self.elapsed[position] + j)
        return position + j.minimum(alive.sum(0) - 1) * self.envs, alive  # the last one alive stands in for the rest

    def value_targets(self, ahead: Tensor, alive: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        """The n-step return from each step k of the unroll [K + 1, B], and whether there is one."""
        cfg, j = self.cfg, torch.arange(len(ahead), device=ahead.device)[:, None]
        k = j[: cfg.unroll + 1]

        # Older data is further off-policy, and gets a shorter n.
        age = (self.device_size - ahead[0]) * self.online
        n = (cfg.td_steps - age // cfg.off_policy_steps).clamp(min=1)

        # After a terminal the value is known to be 0. After a cut nothing is known, so the return stops short of it.
        last, ended = alive.sum(0) - 1, self.terminal[ahead[-1]]
        stop = (k + n).minimum(last + ended)  # [K + 1, B] the step whose value it ends with
        known = (k < stop) | ((k == stop) & ended)

        since = (j.T - k)[:, :, None]  # [K + 1, J, 1] steps from k to j
        summed = (since >= 0) & (j < stop[:, None])
        rewards = (summed * self.discounts[since.clamp(min=0)] * reward).sum(1)
        value = (self.value[ahead] * alive).gather(0, stop)
        return rewards + self.discounts[(stop - k).clamp(min=0)] * value, known

    def policy_targets(self, steps: Tensor, returns: Tensor) -> Tensor:
        """For most samples the last sweep's visits, and for the rest those that were acted on."""
        reanalysed = torch.rand(steps.shape[1], 1, device=steps.device) < self.cfg.reanalysed_share
        # Offline, no play corrects a search that favours untried actions. So lean to the data's, where they paid off.
        lean = (0.0 if self.online else self.cfg.imitation) * (returns > self.value[steps])[..., None]
        return self.policy[steps].lerp(self.acted_policy[steps], torch.where(reanalysed, lean, 1))

    def prioritise(self, position: Tensor, error: Tensor) -> None:
        """Make each position's value error its priority. A NaN is left for the log to report."""
        self.priority[position] = torch.where(error.isfinite(), error + 1e-6, self.priority[position])


def join(batches: list[Batch]) -> Batch:
    return {name: torch.cat([batch[name] for batch in batches], 0 if name in PER_SAMPLE else 1) for name in batches[0]}
