"""Batched tree search, twice over one tree layout: in plain PyTorch, to read, then as a Triton kernel.

Every tree runs the same number of simulations and simulation i adds node i, so a whole batch of trees
is a few fixed arrays. Nothing is ever read back from a GPU, which lets a search replay as a CUDA graph.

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

C_1, C_2 = 1.25, 19652  # pUCT's constants (MuZero's appendix B): how much to explore, and how slowly that grows
LEAST_RANGE = 0.01  # of q when it is rescaled, so that tiny differences stay tiny
TIED = 1e-6  # scores this close are equally good
C_VISIT = 50  # Gumbel search trusts q more as the visits grow, from this much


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
    prior: Tensor  # [N, A, B] 0 only for an action that may not be taken there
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
    model: Model, latent: Tensor, memory: Tensor, logits: Tensor,
    *, simulations: int, discount: float, horizon: int,
    legal: Tensor | None = None, noise: Tensor | None = None, noise_share: float = 0.25, ties: Tensor | None = None,
    kernel: bool | None = None, peek: bool | None = None, compile: Callable[[Any], Any] = lambda function: function,
    gumbel: Gumbel | None = None, value: Tensor | float = 0,
) -> Tree:  # fmt: skip
    """Grow one tree from each root, given as `latent` [B, ...], zeroed `memory` [B, M] and `logits` [B, A].

    The model predicts a value prefix, the sum of rewards since its memory was zero, and the search zeroes
    that memory every `horizon` steps. With `horizon=1` the prefix is simply the reward.

    legal    [B, A] bool: the actions allowed, at every depth. By default all. A logit of minus infinity also
             forbids its action, in that state alone, unless that would leave the state with none.
    noise    [B, A] a Dirichlet draw, mixed into the root's prior.
    ties     [simulations + 1, A, B] uniform draws that break ties. By default the lowest action wins.
    kernel   Use the Triton kernel. By default it is used on CUDA.
    peek     Let the plain search read how deep its trees are. By default it does on a CPU, where reading is free.
    compile  Is applied to `expand`, which holds the model and all the small operations around it.
    gumbel   Choose actions by Gumbel search, not by pUCT. It needs the roots' own `value` [B], and no `noise`.
    """
    (B, A), N, device = logits.shape, simulations + 1, logits.device
    legal = torch.ones(B, A, dtype=torch.bool, device=device) if legal is None else legal
    kernel, peek = logits.is_cuda if kernel is None else kernel, logits.is_cpu if peek is None else peek
    advance, grow = advance_kernel if kernel else functools.partial(advance_plain, peek=peek), compile(expand)

    tree = plant(N, legal.T.contiguous(), ties)
    tree.prior[0], tree.value[0] = prior(logits, tree.legal, noise, noise_share), value
    latents, memories = latent.new_empty(N, *latent.shape), memory.new_empty(N, *memory.shape)
    latents[0], memories[0] = latent, memory
    with torch.inference_mode() if peek and grow is expand else contextlib.nullcontext():  # less overhead
        advance(tree, 0, discount, horizon, gumbel=gumbel)  # this backup gives the root its first visit
        for node, index in enumerate(torch.arange(1, N, device=device)[:, None], 1):
            grow(model, tree, latents, memories, index, horizon)
            advance(tree, node, discount, horizon, gumbel=gumbel)
    return tree


def expand(model: Model, tree: Tree, latents: Tensor, memories: Tensor, node: Tensor, horizon: int) -> None:
    """Ask the model about the new `node` [1] of every tree. As a tensor, its number is no reason to recompile."""
    parent, action, depth = (array.index_select(0, node)[0] for array in (tree.parent, tree.action, tree.depth))
    row = parent * len(parent) + torch.arange(len(parent), device=node.device)
    latent, memory = (pool.flatten(0, 1).index_select(0, row) for pool in (latents, memories))
    latent, memory, prefix, value, logits = model(latent, memory, action)
    found = latent, memory * (depth[:, None] % horizon > 0), prefix, value, prior(logits, tree.legal)
    for array, new in zip((latents, memories, tree.prefix, tree.value, tree.prior), found, strict=True):
        array.index_copy_(0, node, new.to(array.dtype).expand(1, *array.shape[1:]))


def prior(logits: Tensor, legal: Tensor, noise: Tensor | None = None, noise_share: float = 0) -> Tensor:
    """Logits [B, A] to probabilities [A, B], which are above 0 for every action that may be taken."""
    logits = torch.where(legal, logits.T.float(), -torch.inf)
    allowed = logits != -torch.inf
    allowed = torch.where(allowed.any(0), allowed, legal)  # a tree must be able to grow
    probability = logits.clamp(min=-1e30).softmax(0)
    if noise is not None:  # part of a Dirichlet draw, rescaled, is again a Dirichlet draw
        noise = noise.T.clamp(min=1e-30) * allowed
        probability = probability.lerp(noise / noise.sum(0), noise_share)
    return probability.clamp(min=1e-30) * allowed


def plant(N: int, legal: Tensor, ties: Tensor | None) -> Tree:
    A, B = legal.shape
    floats = functools.partial(torch.zeros, dtype=torch.float32, device=legal.device)
    integers = functools.partial(torch.zeros, dtype=torch.int64, device=legal.device)
    parent, action, depth, child = integers(N, B) - 1, integers(N, B), integers(N, B), integers(N, A, B)
    visits, value_sum, reward, prefix, value = (floats(N, B) for _ in range(5))
    ties = floats(N, A, B) if ties is None else ties.contiguous()
    return Tree(parent, action, depth, child, visits, value_sum, reward, prefix, value, floats(N, A, B), ties, legal)


# The plain search. Paths differ in length, so each walk takes `steps` steps, enough for the longest, and a tree that
# has arrived stands still. Only the device knows how long that is: without peeking, it is the longest possible.


def advance_plain(tree: Tree, leaf: int, discount: float, horizon: int, peek: bool = False, gumbel: Any = None) -> None:
    """End the simulation that made `leaf`, and begin the next by finding where node `leaf + 1` goes."""
    steps = int(tree.depth.max()) if peek else leaf
    back_up(tree, leaf, discount, horizon, steps)
    if leaf + 1 < len(tree.parent):
        best = gumbel.actions(tree, leaf + 1, discount) if gumbel else best_actions(tree, leaf + 1, discount, steps)
        descend(tree, leaf + 1, best, steps)


def back_up(tree: Tree, leaf: int, discount: float, horizon: int, steps: int | None = None) -> None:
    """Add the leaf's value, and the rewards on the way to it, to each node from the leaf to the root."""
    parent = tree.parent[: leaf + 1].clamp(min=0)  # at the root, stay
    above = parent[leaf:]  # [1, B]
    carried = torch.where(tree.depth.gather(0, above) % horizon > 0, tree.prefix.gather(0, above), 0)
    tree.reward[leaf] = tree.prefix[leaf] - carried[0]

    nodes, gains = [torch.full_like(above, leaf)], [tree.value[leaf, None]]
    for _ in range(steps or leaf):
        gains.append(tree.reward.gather(0, nodes[-1]).add(gains[-1], alpha=discount))
        nodes.append(parent.gather(0, nodes[-1]))
    path = torch.cat(nodes)  # [steps + 1, B]
    climbing = (torch.arange(len(path), device=path.device)[:, None] <= tree.depth[leaf]).float()
    tree.value_sum.scatter_add_(0, path, torch.cat(gains) * climbing)
    tree.visits.scatter_add_(0, path, climbing)


def edges(tree: Tree, size: int, discount: float) -> tuple[Tensor, ...]:
    """The q [size, B] into each node. Then of its own edges [size, A, B], 1, visits and q: all 0 while unvisited."""
    visits, child, visited = tree.visits[:size], tree.child[:size], tree.child[:size].sign().float()
    q = tree.reward[:size] + discount * tree.value_sum[:size] / visits
    return q, visited, *(x.gather(0, child.flatten(0, 1)).view_as(child).mul_(visited) for x in (visits, q))


def best_actions(tree: Tree, size: int, discount: float, steps: int | None = None) -> Tensor:
    """The action that pUCT picks at each of the `size` nodes there are: [size, B]."""
    q, visited, edge_visits, edge_q = edges(tree, size, discount)
    stand_in = stand_in_values(tree.parent[:size], edge_q.sum(1), visited.sum(1), steps or size - 1)
    worth = rescale(edge_q.addcmul_(stand_in[:, None], 1 - visited), q[1:])

    n = tree.visits[:size, None] - 1  # the visits that each node has passed on
    exploration = n.sqrt() * (C_1 + ((n + (C_2 + 1)) / C_2).log())
    allowed = tree.prior[:size].sign()  # 1 or 0, and no score is below 0
    score = worth.addcdiv_(tree.prior[:size] * exploration, edge_visits.add_(1)).mul_(allowed)
    best = score.ge_(score.amax(1, keepdim=True) - TIED).mul_(allowed)
    return best.addcmul_(best, tree.ties[:size]).max(1).indices


def stand_in_values(parent: Tensor, total: Tensor, count: Tensor, steps: int) -> Tensor:
    """What a node's unvisited edges are worth: the mean of its `count` visited ones and of its parent's stand-in."""
    stand_in, parent, count = total / count.clamp(min=1), parent.clamp(min=0), count + 1
    for _ in range(steps):  # each round settles one more level, and leaves the root with its edges' own mean
        stand_in = stand_in.gather(0, parent).add_(total).div_(count)
    return stand_in


def rescale(worth: Tensor, q: Tensor) -> Tensor:
    """`worth` [size, A, B] in 0..1, where those stand for the least and greatest q [edges, B] if they differ."""
    if len(q):
        low, high = q.amin(0), q.amax(0)
        differ = high > low
        worth.sub_(low * differ).div_(torch.where(differ, (high - low).clamp(min=LEAST_RANGE), 1))
    return worth.clamp_(0, 1)


def descend(tree: Tree, new: int, best: Tensor, steps: int | None = None) -> None:
    """Follow the best actions from the root to an unvisited edge, and hang node `new` on it."""
    child = tree.child[:new].gather(1, best[:, None])[:, 0]  # [new, B]
    onward = child.maximum(torch.arange(new, device=best.device)[:, None])  # no child: stay
    node = torch.zeros_like(best[:1])
    for _ in range(steps or new - 1):
        node = onward.gather(0, node)
    action = best.gather(0, node)
    tree.parent[new], tree.action[new], tree.depth[new] = node[0], action[0], tree.depth.gather(0, node)[0] + 1
    tree.child.flatten(0, 1).scatter_(0, node * len(tree.legal) + action, new)


# The kernel. The plain search scores every node though it uses only those on one path, walks on after it
# has arrived, and needs a hundred small operations per simulation, each of them a launch on a GPU.
# Here a program owns a block of trees, touches only their paths, and is one launch per simulation.


def advance_kernel(tree: Tree, leaf: int, discount: float, horizon: int, gumbel: Any = None) -> None:
    """`advance_plain` in one launch."""
    N, A, B = tree.child.shape
    block = 8 if tree.child.is_cuda else 256  # a GPU wants many programs; the interpreter runs them one by one
    sizes = N, A, triton.next_power_of_2(N), triton.next_power_of_2(A), block
    rule = (jitted(_gumbel_scores), halving(gumbel.considered, N, tree.child.device), (*gumbel,)) if gumbel else ()
    jitted()[(triton.cdiv(B, block),)](*tree, leaf, discount, horizon, B, *sizes, *rule, num_warps=1)


@functools.cache
def jitted(function: Any = None) -> Any:
    return triton.jit(function or _advance, do_not_specialize=["leaf", "horizon", "B"])


def _advance(
    parent: tl.tensor, action: tl.tensor, depth: tl.tensor, child: tl.tensor,  # the arrays of a Tree
    visits: tl.tensor, value_sum: tl.tensor, reward: tl.tensor, prefix: tl.tensor, value: tl.tensor,
    prior: tl.tensor, ties: tl.tensor, legal: tl.tensor,
    leaf: tl.tensor, discount: tl.tensor, horizon: tl.tensor, B: tl.tensor,  # numbers that may change with each launch
    N: tl.constexpr, A: tl.constexpr, PADDED_N: tl.constexpr, PADDED_A: tl.constexpr, BLOCK: tl.constexpr,  # sizes
    GUMBEL: tl.constexpr = None, schedule: tl.tensor = None, settings: tl.tuple = None,  # not for pUCT
    C_1: tl.constexpr = C_1, C_2: tl.constexpr = C_2,  # a kernel cannot read Python's globals
    LEAST_RANGE: tl.constexpr = LEAST_RANGE, TIED: tl.constexpr = TIED,
) -> None:  # fmt: skip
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
    shift, span = tl.where(high > low, low, 0.0), tl.where(high > low, tl.maximum(high - low, LEAST_RANGE), 1.0)

    # Descend.
    actions = tl.arange(0, PADDED_A)[None, :]
    allowed = tl.load(legal + actions * B + trees[:, None], real[:, None] & (actions < A), 0) != 0  # [BLOCK, A]
    growing = tl.where(real, leaf + 1, N) < N  # after the last simulation there is only the backup
    walking = growing
    node, chosen = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    stand_in = tl.zeros([BLOCK], tl.float32)
    while tl.max(walking.to(tl.int32)) > 0:
        edge, live = (node[:, None] * A + actions) * B + trees[:, None], walking[:, None] & allowed
        children, probability = tl.load(child + edge, live, 0), tl.load(prior + edge, live, 0.0)
        live = live & (probability != 0)
        below, visited = children * B + trees[:, None], children > 0
        child_visits = tl.load(visits + below, visited, 0.0)
        child_q = tl.load(value_sum + below, visited, 0.0) * discount / tl.maximum(child_visits, 1.0)
        child_q += tl.load(reward + below, visited, 0.0)
        count = tl.sum(visited.to(tl.float32), 1)
        stand_in = (stand_in + tl.sum(child_q, 1)) / tl.where(node == 0, tl.maximum(count, 1.0), count + 1)
        worth = (tl.where(visited, child_q, stand_in[:, None]) - shift[:, None]) / span[:, None]

        n = tl.load(visits + node * B + trees, walking, 1.0) - 1
        exploration = tl.sqrt(n) * (C_1 + tl.log((n + (C_2 + 1)) / C_2))
        score = probability * exploration[:, None] / (child_visits + 1)
        score = tl.where(live, score + tl.minimum(tl.maximum(worth, 0.0), 1.0), -float("inf"))
        draw = tl.load(ties + edge, live, 0.0)
        if GUMBEL is not None:
            v, due = tl.load(value + node * B + trees, walking, 0.0), schedule + leaf * settings[0]
            score = GUMBEL(node[:, None] == 0, v, probability, child_visits, child_q, draw, actions < A, due, settings)
        best = live & (score >= tl.max(score, 1)[:, None] - TIED)
        pick = tl.argmax(tl.where(best, draw + 1, 0.0), 1)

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


class Gumbel(NamedTuple):
    """In place of pUCT (Danihelka et al., 2022). Its policy is made from q, not visits, so it needs few simulations."""

    considered: int = 4  # actions at the root, drawn from the prior without replacement
    scale: float = 0.1  # of q against the logits
    floor: float = 1e-8  # the least range of q when it is rescaled
    noise: float = 1.0  # scales the Gumbel draw, which is made from the root's `ties`

    def improve(self, tree: Tree, size: int, discount: float) -> tuple[Tensor, Tensor]:
        """The logits of each node's improved policy, and its edges' visits: both [size, A, B]."""
        (_, visited, N, q), P = edges(tree, size, discount), tree.prior[:size]
        total, mean = N.sum(1), (P * q).sum(1) / (P * visited).sum(1).clamp(min=1e-30)
        q.addcmul_(((tree.value[:size] + total * mean) / (1 + total))[:, None], 1 - visited)  # of unvisited edges
        weight = self.scale * (C_VISIT + N.amax(1)) / (q.amax(1) - q.amin(1)).clamp(min=self.floor)
        return P.log() + weight[:, None] * (q - q.amin(1, keepdim=True)), N

    def actions(self, tree: Tree, size: int, discount: float) -> Tensor:
        """As `best_actions`: the root halves, and other nodes keep their visits in step with the improved policy."""
        (logits, N), allowed = self.improve(tree, size, discount), tree.prior[:size] != 0
        due = halving(self.considered, len(tree.parent), N.device)[size - 1]
        ready = N[0] == due[allowed[0].sum(0).clamp(max=self.considered) - 1]
        score = torch.where(allowed, logits.softmax(1) - N / (1 + N.sum(1, keepdim=True)), -torch.inf)
        score[0] = torch.where(ready, logits[0] - self.noise * (-tree.ties[0].clamp(1e-20).log()).log(), -torch.inf)
        return ((score >= score.amax(1, keepdim=True) - TIED) * (tree.ties[:size] + 1)).max(1).indices


@functools.cache  # a CUDA graph cannot copy from the host
def halving(considered: int, N: int, device: torch.device) -> Tensor:
    """The visits [N, considered] that the root's next action must already have, if there are 1, 2... to consider."""
    columns = [[-1] for _ in range(considered)]
    for m, due in enumerate(columns, 1):
        left, phases = m, max(1, (m - 1).bit_length())
        while len(due) < N:  # each phase shares its simulations among the actions left, and keeps the better half
            for _ in range(max(1, (N - 1) // (phases * left))):
                due += [due[-1] + 1] * left
            left = min(m, max(2, left // 2))
    return torch.tensor([[*due[1:N], due[N - 1] + 1] for due in columns], device=device).T.contiguous()


def _gumbel_scores(
    root: tl.tensor, v: tl.tensor, P: tl.tensor, N: tl.tensor, q: tl.tensor, draw: tl.tensor, real: tl.tensor,
    due: tl.tensor, settings: tl.tuple, C_VISIT: tl.constexpr = C_VISIT,
) -> tl.tensor:  # fmt: skip
    """The scores of `Gumbel.actions` in the kernel, at one node of each tree: [BLOCK, A]."""
    considered, scale, floor, noise = settings
    total, mean = tl.sum(N, 1), tl.sum(P * q, 1) / tl.maximum(tl.sum(tl.where(N > 0, P, 0.0), 1), 1e-30)
    q = tl.where(N > 0, q, ((v + total * mean) / (1 + total))[:, None])
    low, high = tl.min(tl.where(real, q, float("inf")), 1), tl.max(tl.where(real, q, -float("inf")), 1)
    weight = scale * (C_VISIT + tl.max(N, 1)) / tl.maximum(high - low, floor)
    logits = tl.where(P != 0, tl.log(tl.maximum(P, 1e-30)) + weight[:, None] * (q - low[:, None]), -1e30)
    odds, count = tl.exp(logits - tl.max(logits, 1)[:, None]), tl.sum((P != 0).to(tl.int32), 1)
    score = tl.where(P != 0, odds / tl.sum(odds, 1)[:, None] - N / (1 + total)[:, None], -1e30)
    ready = tl.load(due + tl.minimum(count, considered) - 1, count > 0)[:, None] == N
    return tl.where(root, tl.where(ready, logits - noise * tl.log(-tl.log(tl.maximum(draw, 1e-20))), -1e30), score)
