"""Batched tree search, twice over one tree layout: in plain PyTorch, to read, then as a Triton kernel.

Every tree runs the same number of simulations and simulation i adds node i, so a whole batch of trees
is a few fixed arrays. Nothing is ever read back to the host, which lets a search replay as a CUDA graph.

Axes: B trees, A actions, N nodes (the root and one per simulation).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

with contextlib.suppress(ImportError):  # Triton is for Linux only, and the plain search does without it
    import triton
    import triton.language as tl

# (latent [B, ...], memory [B, M], action [B]) -> next latent, next memory, prefix [B], value [B], logits [B, A]
Model = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]


class Tree(NamedTuple):
    """B trees. The tree axis comes last, so that every operation runs along a long, dense row."""

    parent: Tensor  # [N, B] -1 at the root
    action: Tensor  # [N, B] the action on the edge into the node
    depth: Tensor  # [N, B]
    child: Tensor  # [N, A, B] 0 while the edge is unvisited: the root is nobody's child
    visits: Tensor  # [N, B]
    value_sum: Tensor  # [N, B]
    reward: Tensor  # [N, B] of the edge into the node
    prefix: Tensor  # [N, B] the model's sum of rewards since its memory was last zeroed
    value: Tensor  # [N, B] the model's value
    prior: Tensor  # [N, A, B]
    ties: Tensor  # [N, A, B] of equally good actions, the one with the greatest entry wins
    legal: Tensor  # [A, B]

    @property
    def root_visits(self) -> Tensor:  # [B, A]
        return torch.where(self.child[0] > 0, self.visits.gather(0, self.child[0]), 0).T

    @property
    def root_value(self) -> Tensor:  # [B]
        return self.value_sum[0] / self.visits[0]


@torch.no_grad()
def search(
    model: Model,
    latent: Tensor,
    memory: Tensor,
    logits: Tensor,
    *,
    simulations: int,
    discount: float,
    horizon: int,
    legal: Tensor | None = None,
    noise: Tensor | None = None,
    noise_share: float = 0.25,
    ties: Tensor | None = None,
    kernel: bool | None = None,
) -> Tree:
    """Grow one tree from each root, given as `latent` [B, ...], zeroed `memory` [B, M] and `logits` [B, A].

    The model predicts a value prefix, the sum of rewards since its memory was zero, and the search zeroes
    that memory every `horizon` steps. With `horizon=1` the prefix is simply the reward.

    legal   [B, A] bool: the actions allowed, at every depth. By default all.
    noise   [B, A] a Dirichlet draw, mixed into the root's prior.
    ties    [simulations + 1, A, B] uniform draws that break ties. By default the lowest action wins.
    kernel  Use the Triton kernel. By default it is used on CUDA.
    """
    (B, A), N, device = logits.shape, simulations + 1, logits.device
    if legal is None:
        legal = torch.ones(B, A, dtype=torch.bool, device=device)
    elif noise is not None:  # part of a Dirichlet draw, rescaled, is again a Dirichlet draw
        noise = noise * legal / (noise * legal).sum(1, keepdim=True)
    tree = plant(N, legal.T.contiguous(), ties)
    advance = advance_kernel if (logits.is_cuda if kernel is None else kernel) else advance_plain

    def prior(logits: Tensor) -> Tensor:  # [B, A] -> [A, B]
        return torch.where(tree.legal, logits.T.float(), -torch.inf).softmax(0)

    tree.prior[0] = prior(logits) if noise is None else prior(logits).lerp(noise.T, noise_share)
    latents, memories = latent.new_empty(N, *latent.shape), memory.new_empty(N, *memory.shape)
    latents[0], memories[0] = latent, memory
    trees = torch.arange(B, device=device)

    advance(tree, 0, discount, horizon)  # backing up the root's value of 0 gives it its first visit
    for node in range(1, N):
        row = trees.add(tree.parent[node], alpha=B)
        latent, memory = latents.flatten(0, 1).index_select(0, row), memories.flatten(0, 1).index_select(0, row)
        latents[node], memory, tree.prefix[node], tree.value[node], logits = model(latent, memory, tree.action[node])
        torch.mul(memory, tree.depth[node, :, None] % horizon > 0, out=memories[node])
        tree.prior[node] = prior(logits)
        advance(tree, node, discount, horizon)
    return tree


def plant(N: int, legal: Tensor, ties: Tensor | None) -> Tree:
    """Empty trees with room for N nodes."""
    A, B = legal.shape
    floats = functools.partial(torch.zeros, dtype=torch.float32, device=legal.device)
    integers = functools.partial(torch.zeros, dtype=torch.int64, device=legal.device)
    return Tree(
        parent=integers(N, B) - 1,
        action=integers(N, B),
        depth=integers(N, B),
        child=integers(N, A, B),
        visits=floats(N, B),
        value_sum=floats(N, B),
        reward=floats(N, B),
        prefix=floats(N, B),
        value=floats(N, B),
        prior=floats(N, A, B),
        ties=floats(N, A, B) if ties is None else ties.contiguous(),
        legal=legal,
    )


# The plain search. A path's length is known only on the device, so each walk takes as many steps as the
# longest possible path, and a tree that has arrived stands still.


def advance_plain(tree: Tree, leaf: int, discount: float, horizon: int) -> None:
    """End the simulation that made `leaf`, and begin the next by finding where node `leaf + 1` goes."""
    back_up(tree, leaf, discount, horizon)
    if leaf + 1 < len(tree.parent):
        descend(tree, leaf + 1, best_actions(tree, leaf + 1, discount))


def back_up(tree: Tree, leaf: int, discount: float, horizon: int) -> None:
    """Add the leaf's value, and the rewards on the way to it, to each node from the leaf to the root."""
    above = tree.parent[leaf, None].clamp(min=0)  # [1, B]
    carried = torch.where(tree.depth.gather(0, above) % horizon > 0, tree.prefix.gather(0, above), 0)
    tree.reward[leaf] = tree.prefix[leaf] - carried[0]

    node, gain = torch.full_like(above, leaf), tree.value[leaf, None]
    for _ in range(leaf + 1):
        climbing, node = (node >= 0).float(), node.clamp(min=0)
        tree.value_sum.scatter_add_(0, node, gain * climbing)
        tree.visits.scatter_add_(0, node, climbing)
        gain = tree.reward.gather(0, node).add(gain, alpha=discount)
        node = tree.parent.gather(0, node)


def best_actions(tree: Tree, size: int, discount: float) -> Tensor:
    """The action that pUCT picks at each of the `size` nodes there are: [size, B]."""
    visits, child = tree.visits[:size], tree.child[:size]
    q = tree.reward[:size] + discount * tree.value_sum[:size] / visits
    visited = child.sign().float()  # [size, A, B]
    child_q = q.gather(0, child.flatten(0, 1)).view_as(child) * visited
    child_visits = visits.gather(0, child.flatten(0, 1)).view_as(child) * visited

    # An unvisited edge is worth the mean of its visited siblings and, below the root, its parent's stand-in.
    total, count = child_q.sum(1, keepdim=True), visited.sum(1, keepdim=True)
    stand_in = total / count.clamp(min=1)  # [size, 1, B]
    for node in range(1, size):  # parents come before their children
        inherited = stand_in.gather(0, tree.parent[node, None, None])
        stand_in[node] = (inherited + total[node]) / (count[node] + 1)
    worth = child_q.addcmul_(stand_in, 1 - visited)

    if size > 1:  # rescale to the range of q in the tree as it is now
        low, high = q[1:].amin(0), q[1:].amax(0)
        worth -= torch.where(high > low, low, 0)
        worth /= torch.where(high > low, (high - low).clamp(min=0.01), 1)
    n = visits[:, None] - 1
    exploration = n.sqrt() * (1.25 + ((n + 19653) / 19652).log())
    score = worth.clamp_(0, 1).addcdiv_(tree.prior[:size] * exploration, child_visits + 1)
    score += tree.legal.log()  # 0 or minus infinity
    best = score >= score.amax(1, keepdim=True) - 1e-6
    return (tree.ties[:size] + 1).mul_(best).max(1).indices


def descend(tree: Tree, new: int, best: Tensor) -> None:
    """Follow the best actions from the root to an unvisited edge, and hang node `new` on it."""
    child = tree.child[:new].gather(1, best[:, None])[:, 0]  # [new, B]
    onward = child.maximum(torch.arange(new, device=best.device)[:, None])  # no child: stay
    node = torch.zeros_like(best[:1])
    for _ in range(new - 1):
        node = onward.gather(0, node)
    action = best.gather(0, node)
    tree.parent[new], tree.action[new], tree.depth[new] = node[0], action[0], tree.depth.gather(0, node)[0] + 1
    tree.child.flatten(0, 1).scatter_(0, node * len(tree.legal) + action, new)


# The kernel. The plain search scores every node though it uses only those on one path, walks on after it
# has arrived, and needs hundreds of small operations per simulation, each of them a launch on a GPU.
# Here a program owns a block of trees, touches only their paths, and is one launch per simulation.


def advance_kernel(tree: Tree, leaf: int, discount: float, horizon: int) -> None:
    """`advance_plain` in one launch."""
    N, A, B = tree.child.shape
    block = 8 if tree.child.is_cuda else 256  # a GPU wants many programs; the interpreter runs them one by one
    padded = triton.next_power_of_2
    jitted()[(triton.cdiv(B, block),)](
        *tree, leaf, discount, horizon, B, N, A, padded(N), padded(A), block, num_warps=1
    )


@functools.cache
def jitted() -> Any:
    return triton.jit(_advance, do_not_specialize=["leaf", "horizon", "B"])


def _advance(
    parent: tl.tensor,
    action: tl.tensor,
    depth: tl.tensor,
    child: tl.tensor,
    visits: tl.tensor,
    value_sum: tl.tensor,
    reward: tl.tensor,
    prefix: tl.tensor,
    value: tl.tensor,
    prior: tl.tensor,
    ties: tl.tensor,
    legal: tl.tensor,
    leaf: tl.tensor,
    discount: tl.tensor,
    horizon: tl.tensor,
    B: tl.tensor,
    N: tl.constexpr,
    A: tl.constexpr,
    PADDED_N: tl.constexpr,
    PADDED_A: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    B = B.to(tl.int64)  # makes every offset 64 bits wide
    trees = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # [BLOCK]
    real = trees < B

    # Back up.
    at = leaf * B + trees
    above = tl.maximum(tl.load(parent + at, real, 0), 0) * B + trees
    carried = tl.where(tl.load(depth + above, real, 0) % horizon > 0, tl.load(prefix + above, real, 0.0), 0.0)
    tl.store(reward + at, tl.load(prefix + at, real, 0.0) - carried, real)
    tl.debug_barrier()  # what one thread stored, another may load
    gain = tl.load(value + at, real, 0.0)
    node = tl.where(real, leaf, -1).to(tl.int64)
    while tl.max(node) >= 0:  # ends whatever the values are, as a parent's index is below its child's
        at, climbing = node * B + trees, node >= 0
        tl.store(value_sum + at, tl.load(value_sum + at, climbing, 0.0) + gain, climbing)
        tl.store(visits + at, tl.load(visits + at, climbing, 0.0) + 1, climbing)
        gain = tl.load(reward + at, climbing, 0.0) + discount * gain
        node = tl.load(parent + at, climbing, -1)
    tl.debug_barrier()

    # The range of q below the root.
    nodes = tl.arange(0, PADDED_N)[None, :]
    cell, used = nodes * B + trees[:, None], real[:, None] & (nodes > 0) & (nodes <= leaf)  # [BLOCK, N]
    q = tl.load(value_sum + cell, used, 0.0) * discount / tl.load(visits + cell, used, 1.0)
    q += tl.load(reward + cell, used, 0.0)
    low, high = tl.min(tl.where(used, q, float("inf")), 1), tl.max(tl.where(used, q, -float("inf")), 1)
    shift, span = tl.where(high > low, low, 0.0), tl.where(high > low, tl.maximum(high - low, 0.01), 1.0)

    # Descend.
    actions = tl.arange(0, PADDED_A)[None, :]
    allowed = tl.load(legal + actions * B + trees[:, None], real[:, None] & (actions < A), 0) != 0  # [BLOCK, A]
    growing = tl.where(real, leaf + 1, N) < N  # after the last simulation there is only the backup
    walking = growing
    node, chosen = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    stand_in = tl.zeros([BLOCK], tl.float32)
    while tl.max(walking.to(tl.int32)) > 0:
        edge, live = (node[:, None] * A + actions) * B + trees[:, None], walking[:, None] & allowed
        children = tl.load(child + edge, live, 0)
        below, visited = children * B + trees[:, None], children > 0
        child_visits = tl.load(visits + below, visited, 0.0)
        child_q = tl.load(value_sum + below, visited, 0.0) * discount / tl.maximum(child_visits, 1.0)
        child_q += tl.load(reward + below, visited, 0.0)
        count = tl.sum(visited.to(tl.float32), 1)
        stand_in = (stand_in + tl.sum(child_q, 1)) / tl.where(node == 0, tl.maximum(count, 1.0), count + 1)
        worth = (tl.where(visited, child_q, stand_in[:, None]) - shift[:, None]) / span[:, None]

        n = tl.load(visits + node * B + trees, walking, 1.0) - 1
        exploration = tl.sqrt(n) * (1.25 + tl.log((n + 19653) / 19652))
        score = tl.load(prior + edge, live, 0.0) * exploration[:, None] / (child_visits + 1)
        score = tl.where(live, score + tl.minimum(tl.maximum(worth, 0.0), 1.0), -float("inf"))
        best = live & (score >= tl.max(score, 1)[:, None] - 1e-6)
        pick = tl.argmax(tl.where(best, tl.load(ties + edge, live, 0.0) + 1, 0.0), 1)

        onward = tl.sum(tl.where(actions == pick[:, None], children, 0), 1)
        chosen = tl.where(walking, pick, chosen)
        walking = onward > 0
        node = tl.maximum(node, onward)

    tl.debug_barrier()
    new = (leaf + 1) * B + trees
    tl.store(parent + new, node, growing)
    tl.store(action + new, chosen, growing)
    tl.store(depth + new, tl.load(depth + node * B + trees, growing, 0) + 1, growing)
    tl.store(child + (node * A + chosen) * B + trees, leaf + 1, growing)
