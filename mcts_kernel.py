"""Batched tree search, twice over one layout: in plain PyTorch, to read, then as a Triton kernel.

A search grows a tree of imagined futures from a root. Each simulation
    1. descends from the root, by a selection rule, to an edge that it has not yet tried,
    2. expands that edge: it asks the model what follows, and makes that a new node,
    3. backs up the new node's value to every node above it.
docs/reading.md has this for one tree, as a plain loop.

Every tree runs the same number of simulations and simulation i adds node i, so a whole batch of
trees is a few fixed arrays. Nothing is read back from a GPU, so a search can be a CUDA graph.

Axes: B trees, A actions, N nodes (the root, and one for each simulation).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
    from triton import jit
except ImportError:  # Triton is for Linux only, and the plain search does without it

    def jit(function: Any = None, **options: Any) -> Any:
        return jit


# From a latent [B, ...], a memory [B, M] and an action [B], a model gives the next latent and
# memory, a prefix [B], a value [B] and a policy's logits [B, A].
Model = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]

TIED = 1e-6  # scores this close are equally good


class Tree(NamedTuple):
    """B trees. The tree axis comes last, so that every operation runs along a long, dense row."""

    parent: Tensor  # [N, B] -1 at the root
    action: Tensor  # [N, B] the action on the edge into the node
    depth: Tensor  # [N, B]
    child: Tensor  # [N, A, B] 0 while the edge is unvisited: the root is nobody's child
    visits: Tensor  # [N, B]
    value_sum: Tensor  # [N, B] of all the values that were backed up through the node
    reward: Tensor  # [N, B] of the edge into the node
    prefix: Tensor  # [N, B] the model's sum of the rewards since its memory was last zeroed
    value: Tensor  # [N, B] the model's value
    prior: Tensor  # [N, A, B] the model's policy: 0 only for an action that may not be taken
    ties: Tensor  # [N, A, B] of equally good actions, the one with the greatest entry wins
    legal: Tensor  # [A, B]

    @property
    def root_visits(self) -> Tensor:  # [B, A]
        children = self.child[0]
        return torch.where(children > 0, self.visits.gather(0, children), 0).T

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
    gumbel: Gumbel | None = None,
    value: Tensor | float = 0,
    fewest: int | None = None,
    kernel: bool | None = None,
    peek: bool | None = None,
    compile: Callable[[Any], Any] = lambda function: function,
) -> Tree:
    """Grow a tree from each root's `latent` [B, ...], zeroed `memory` [B, M] and `logits` [B, A].

    The model predicts a value prefix: the sum of the rewards since its memory was zero. The search
    zeroes that memory every `horizon` steps, so with `horizon=1` the prefix is simply the reward.

    legal    [B, A] bool: the actions allowed, at every depth. By default all. A logit of minus
             infinity also forbids its action, in that state alone, unless that would leave none.
    noise    [B, A] a Dirichlet draw, mixed into the root's prior so that any action may be tried.
    ties     [simulations + 1, A, B] uniform draws that break ties. By default the lowest wins.
    gumbel   Select by this rule, and not by pUCT. It needs the roots' `value` [B].
    fewest   Gumbel search may try so many of a root's actions at once. If it has fewer, the spare
             simulations are wasted. By default they are counted, which a CUDA graph cannot do.
    kernel   Use the Triton kernel. By default it is used on CUDA.
    peek     Let the plain search read how deep its trees are. By default it does on a CPU.
    compile  Is applied to `expand`, which holds the model and the small operations around it.
    """
    if legal is None:
        legal = torch.ones_like(logits, dtype=torch.bool)
    if kernel is None:
        kernel = logits.is_cuda
    if peek is None:
        peek = logits.is_cpu
    rule = gumbel or PUCT()
    advance = advance_kernel if kernel else functools.partial(advance_plain, peek=peek)
    grow = compile(expand)

    N = simulations + 1
    tree = plant(N, legal.T.contiguous(), ties)
    tree.prior[0] = prior(logits, tree.legal, noise, noise_share)
    tree.value[0] = value
    latents = latent.new_empty(N, *latent.shape)
    memories = memory.new_empty(N, *memory.shape)
    latents[0] = latent
    memories[0] = memory
    numbers = torch.arange(N, device=logits.device)[:, None]

    # Inference mode saves a CPU some overhead in each small operation.
    with torch.inference_mode() if peek and grow is expand else torch.no_grad():
        made = 0
        if gumbel:
            fewest = fewest or int(tree.prior[0].count_nonzero(0).min())
            made = min(gumbel.considered, simulations, fewest)
            compile(first_round)(model, tree, latents, memories, gumbel, made, discount, horizon)
        advance(tree, made, rule, discount, horizon)  # of node 0, this is the root's first visit
        for node in range(made + 1, N):
            grow(model, tree, latents, memories, numbers[node], horizon)
            advance(tree, node, rule, discount, horizon)
    return tree


def plant(N: int, legal: Tensor, ties: Tensor | None) -> Tree:
    """Room for N nodes in each tree."""
    A, B = legal.shape
    floats = functools.partial(legal.new_zeros, dtype=torch.float32)
    integers = functools.partial(legal.new_zeros, dtype=torch.int64)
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


def prior(logits: Tensor, legal: Tensor, noise: Tensor | None = None, share: float = 0) -> Tensor:
    """Logits [B, A] to probabilities [A, B], which are above 0 for every allowed action."""
    logits = torch.where(legal, logits.T.float(), -torch.inf)
    allowed = logits != -torch.inf
    allowed = torch.where(allowed.any(0), allowed, legal)  # a tree must be able to grow
    probability = logits.clamp(min=-1e30).softmax(0)
    if noise is not None:  # part of a Dirichlet draw, rescaled, is again a Dirichlet draw
        noise = noise.T.clamp(min=1e-30) * allowed
        probability = probability.lerp(noise / noise.sum(0), share)
    return probability.clamp(min=1e-30) * allowed


def expand(
    model: Model, tree: Tree, latents: Tensor, memories: Tensor, node: Tensor, horizon: int
) -> None:
    """Ask the model about the new `node` [1] of every tree.

    Its number is a tensor, so that one compiled version serves all the simulations.
    """

    def read(array: Tensor) -> Tensor:
        return array.index_select(0, node)[0]

    def write(array: Tensor, row: Tensor) -> None:
        array.index_copy_(0, node, row.to(array.dtype).expand(1, *array.shape[1:]))

    B = latents.shape[1]
    parent = read(tree.parent) * B + torch.arange(B, device=node.device)  # its row among N * B
    latent, memory, prefix, value, logits = model(
        latents.flatten(0, 1).index_select(0, parent),
        memories.flatten(0, 1).index_select(0, parent),
        read(tree.action),
    )
    remembers = read(tree.depth)[:, None] % horizon > 0
    write(latents, latent)
    write(memories, memory * remembers)
    write(tree.prefix, prefix)
    write(tree.value, value)
    write(tree.prior, prior(logits, tree.legal))


# The plain search.
#
# Paths differ in length, so each walk takes `steps` steps, enough for the longest, and a tree that
# has arrived stands still. Only the device knows that length. Reading it is free on a CPU, but a
# GPU would have to stop, so there a walk is as long as any could be.


def advance_plain(
    tree: Tree, leaf: int, rule: PUCT | Gumbel, discount: float, horizon: int, peek: bool
) -> None:
    """End the simulation that made `leaf`, and find where the next one's node goes."""
    steps = int(tree.depth.max()) if peek else leaf
    back_up(tree, leaf, discount, horizon, steps)
    size = leaf + 1
    if size < len(tree.parent):
        scores = rule.scores(tree, size, discount, steps)
        descend(tree, size, best_actions(scores, tree.ties[:size]), steps)


def back_up(tree: Tree, leaf: int, discount: float, horizon: int, steps: int) -> None:
    """Add the leaf's value, and the rewards on the way to it, to each node up to the root."""
    parent = tree.parent[: leaf + 1].clamp(min=0)  # at the root, stay

    # The leaf's reward is its prefix less its parent's, unless the prefix began again between them.
    above = parent[leaf:]  # [1, B]
    carried_on = tree.depth.gather(0, above) % horizon > 0
    carried = torch.where(carried_on, tree.prefix.gather(0, above), 0)
    tree.reward[leaf] = tree.prefix[leaf] - carried[0]

    # Going up an edge, a return G becomes r + γG.
    nodes = [torch.full_like(above, leaf)]
    returns = [tree.value[leaf, None]]
    for _ in range(steps):
        reward = tree.reward.gather(0, nodes[-1])
        returns.append(reward.add(returns[-1], alpha=discount))
        nodes.append(parent.gather(0, nodes[-1]))

    path = torch.cat(nodes)  # [steps + 1, B]
    climbed = torch.arange(steps + 1, device=path.device)[:, None]
    on_path = (climbed <= tree.depth[leaf]).float()
    tree.value_sum.scatter_add_(0, path, torch.cat(returns) * on_path)
    tree.visits.scatter_add_(0, path, on_path)


class Edges(NamedTuple):
    """The edges out of each node so far: [size, A, B]. All three are 0 for an unvisited edge."""

    visited: Tensor  # 1
    visits: Tensor
    q: Tensor  # its value: its reward, and the discounted mean value of its child


def q_into(tree: Tree, size: int, discount: float) -> Tensor:
    """The q of the edge into each node: [size, B]."""
    return tree.reward[:size] + discount * tree.value_sum[:size] / tree.visits[:size]


def edges_of(tree: Tree, q: Tensor, size: int) -> Edges:
    child = tree.child[:size]
    visited = child.sign().float()

    def of_children(array: Tensor) -> Tensor:
        return array.gather(0, child.flatten(0, 1)).view_as(child).mul_(visited)

    return Edges(visited, of_children(tree.visits), of_children(q))


def root_edges(tree: Tree, discount: float) -> Edges:
    return edges_of(tree, q_into(tree, len(tree.parent), discount), size=1)


class PUCT(NamedTuple):
    """MuZero's selection rule (its appendix B).

    An edge scores for having looked good so far, which exploits, and for having had fewer visits
    than its prior deserves, which explores. The second term fades as an edge is visited.
    """

    c_1: float = 1.25  # how much to explore
    c_2: float = 19652.0  # how slowly that grows with the visits
    floor: float = 0.01  # the least range of q, so that rescaling leaves tiny differences tiny

    def scores(self, tree: Tree, size: int, discount: float, steps: int) -> Tensor:
        """Of every edge of the `size` nodes that there are: [size, A, B]."""
        q = q_into(tree, size, discount)
        edges = edges_of(tree, q, size)
        prior = tree.prior[:size]

        stand_in = stand_in_values(tree.parent[:size], edges, steps)
        completed_q = edges.q.addcmul(stand_in[:, None], 1 - edges.visited)
        value_score = self.rescale(completed_q, q[1:])

        n = tree.visits[:size, None] - 1  # the visits that a node has passed on to its children
        exploration = n.sqrt() * (self.c_1 + ((n + (self.c_2 + 1)) / self.c_2).log())
        prior_score = prior * exploration / (edges.visits + 1)

        penalty = prior.sign() - 1  # -1 if an action is forbidden, and otherwise 0
        return (value_score + prior_score).add_(penalty, alpha=2)

    def rescale(self, x: Tensor, q: Tensor) -> Tensor:
        """`x` in 0..1, which stand for a tree's least and greatest `q` once those differ."""
        if len(q):
            low = q.amin(0)
            high = q.amax(0)
            differ = high > low
            span = torch.where(differ, (high - low).clamp(min=self.floor), 1)
            x = (x - low * differ).div_(span)
        return x.clamp_(0, 1)

    def policy(self, tree: Tree, discount: float) -> Tensor:
        """The search's result [B, A]: each action's share of the root's visits."""
        return tree.root_visits / (len(tree.parent) - 1)

    def value(self, tree: Tree, discount: float) -> Tensor:
        """What that policy is worth [B]: its mean q."""
        edges = root_edges(tree, discount)
        return (edges.visits * edges.q)[0].sum(0) / (len(tree.parent) - 1)


def stand_in_values(parent: Tensor, edges: Edges, steps: int) -> Tensor:
    """The q [size, B] of unvisited edges: the mean of their siblings' and the parent's stand-in."""
    total = edges.q.sum(1)
    count = edges.visited.sum(1)
    stand_in = total / count.clamp(min=1)  # right for the root, which has no parent
    parent = parent.clamp(min=0)
    count += 1
    for _ in range(steps):  # each round puts one more level right
        stand_in = stand_in.gather(0, parent).add_(total).div_(count)
    return stand_in


def best_actions(scores: Tensor, ties: Tensor) -> Tensor:
    """The action with the best score at each node: [size, B]."""
    best = scores.ge_(scores.amax(1, keepdim=True) - TIED)  # 1 or 0
    return best.addcmul_(best, ties).max(1).indices


def descend(tree: Tree, new: int, best: Tensor, steps: int) -> None:
    """Follow the best actions from the root to an unvisited edge, and hang node `new` on it."""
    child = tree.child[:new].gather(1, best[:, None])[:, 0]  # [new, B]
    itself = torch.arange(new, device=best.device)[:, None]
    onward = child.maximum(itself)  # a node whose best edge has no child leads to itself
    node = torch.zeros_like(best[:1])
    for _ in range(steps):
        node = onward.gather(0, node)

    action = best.gather(0, node)
    tree.parent[new] = node[0]
    tree.action[new] = action[0]
    tree.depth[new] = tree.depth.gather(0, node)[0] + 1
    tree.child.flatten(0, 1).scatter_(0, node * len(tree.legal) + action, new)


# The kernel.
#
# The plain search scores every node though it uses only those on one path, walks on after it has
# arrived, and needs a hundred small operations a simulation, each of them a launch on a GPU.
# Here a program owns a block of trees, touches only their paths, and is one launch a simulation.
#
# The arrays of a Tree arrive as pointers, so node n of tree t is at `n * B + t`. The second
# argument of a load, or the third of a store, is a mask that switches trees off. The third of a
# load is what it gives for those.


def advance_kernel(
    tree: Tree, leaf: int, rule: PUCT | Gumbel, discount: float, horizon: int
) -> None:
    """`advance_plain` in one launch."""
    N, A, B = tree.child.shape
    block = 8 if tree.child.is_cuda else 256  # the interpreter runs programs one by one
    schedule = None
    if isinstance(rule, Gumbel):
        schedule = halving(rule.considered, N, tree.child.device)
    _advance[(triton.cdiv(B, block),)](
        tree,
        rule,
        schedule,
        leaf,
        discount,
        horizon,
        B,
        N,
        A,
        PADDED_N=triton.next_power_of_2(N),
        PADDED_A=triton.next_power_of_2(A),
        BLOCK=block,
        GUMBEL=isinstance(rule, Gumbel),
        TIED=TIED,
        num_warps=1,
    )


@jit(do_not_specialize=["leaf", "horizon", "B"])
def _advance(
    tree: tl.tuple,
    rule: tl.tuple,
    schedule: tl.tensor,
    leaf: tl.tensor,
    discount: tl.tensor,
    horizon: tl.tensor,
    B: tl.tensor,
    N: tl.constexpr,
    A: tl.constexpr,
    PADDED_N: tl.constexpr,  # the sides of a block must be powers of 2
    PADDED_A: tl.constexpr,
    BLOCK: tl.constexpr,
    GUMBEL: tl.constexpr,
    TIED: tl.constexpr,
) -> None:
    B = B.to(tl.int64)  # makes every offset 64 bits wide
    trees = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # [BLOCK]
    real = trees < B

    # The leaf's reward.
    at = leaf * B + trees
    above = tl.maximum(tl.load(tree.parent + at, real, 0), 0) * B + trees
    carried_on = tl.load(tree.depth + above, real, 0) % horizon > 0
    carried = tl.load(tree.prefix + above, carried_on, 0.0)
    tl.store(tree.reward + at, tl.load(tree.prefix + at, real, 0.0) - carried, real)
    tl.debug_barrier()  # what one thread stored, another may load

    # Back up. The loop ends whatever the values are: a parent's number is below its child's.
    gain = tl.load(tree.value + at, real, 0.0)
    node = tl.where(real, leaf, -1).to(tl.int64)
    while tl.max(node) >= 0:
        at = node * B + trees
        climbing = node >= 0
        tl.store(tree.value_sum + at, tl.load(tree.value_sum + at, climbing, 0.0) + gain, climbing)
        tl.store(tree.visits + at, tl.load(tree.visits + at, climbing, 0.0) + 1, climbing)
        gain = tl.load(tree.reward + at, climbing, 0.0) + discount * gain
        node = tl.load(tree.parent + at, climbing, -1)
    tl.debug_barrier()

    # The range of q below the root.
    nodes = tl.arange(0, PADDED_N)[None, :]
    used = real[:, None] & (nodes > 0) & (nodes <= leaf)  # [BLOCK, N]
    all_q = _q_into(tree, nodes * B + trees[:, None], used, discount)
    low = tl.min(tl.where(used, all_q, float("inf")), 1)
    high = tl.max(tl.where(used, all_q, -float("inf")), 1)
    shift = tl.where(high > low, low, 0.0)[:, None]
    span = tl.where(high > low, tl.maximum(high - low, rule.floor), 1.0)[:, None]

    # Descend.
    actions = tl.arange(0, PADDED_A)[None, :]
    exists = actions < A
    legal = tl.load(tree.legal + actions * B + trees[:, None], real[:, None] & exists, 0) != 0
    growing = tl.where(real, leaf + 1, N) < N  # after the last simulation there is only the backup
    walking = growing
    node = tl.zeros([BLOCK], tl.int64)
    chosen = tl.zeros([BLOCK], tl.int64)
    stand_in = tl.zeros([BLOCK], tl.float32)
    while tl.max(walking.to(tl.int32)) > 0:
        at = node * B + trees
        edge = (node[:, None] * A + actions) * B + trees[:, None]  # [BLOCK, A]
        live = walking[:, None] & legal
        children = tl.load(tree.child + edge, live, 0)
        prior = tl.load(tree.prior + edge, live, 0.0)
        draw = tl.load(tree.ties + edge, live, 0.0)
        below = children * B + trees[:, None]
        visited = children > 0
        visits = tl.load(tree.visits + below, visited, 0.0)
        q = _q_into(tree, below, visited, discount)

        if GUMBEL:
            value = tl.load(tree.value + at, walking, 0.0)
            due = schedule + leaf * rule.considered
            score = _gumbel_scores(rule, node == 0, value, prior, visits, q, draw, exists, due)
        else:
            count = tl.sum(visited.to(tl.float32), 1)
            count = tl.where(node == 0, tl.maximum(count, 1.0), count + 1)
            stand_in = (stand_in + tl.sum(q, 1)) / count
            rescaled = (tl.where(visited, q, stand_in[:, None]) - shift) / span
            value_score = tl.minimum(tl.maximum(rescaled, 0.0), 1.0)
            n = tl.load(tree.visits + at, walking, 1.0) - 1
            exploration = tl.sqrt(n) * (rule.c_1 + tl.log((n + (rule.c_2 + 1)) / rule.c_2))
            prior_score = prior * exploration[:, None] / (visits + 1)
            score = tl.where(prior != 0, value_score + prior_score, -float("inf"))

        best = (prior != 0) & (score >= tl.max(score, 1)[:, None] - TIED)
        pick = tl.argmax(tl.where(best, draw + 1, 0.0), 1)
        onward = tl.sum(tl.where(actions == pick[:, None], children, 0), 1)
        chosen = tl.where(walking, pick, chosen)
        walking = onward > 0
        node = tl.maximum(node, onward)
    tl.debug_barrier()

    # Hang the new node.
    new = (leaf + 1) * B + trees
    depth = tl.load(tree.depth + node * B + trees, growing, 0) + 1
    tl.store(tree.parent + new, node, growing)
    tl.store(tree.action + new, chosen, growing)
    tl.store(tree.depth + new, depth, growing)
    tl.store(tree.child + (node * A + chosen) * B + trees, leaf + 1, growing)


@jit
def _q_into(tree: tl.tuple, at: tl.tensor, mask: tl.tensor, discount: tl.tensor) -> tl.tensor:
    """As `q_into`, and 0 outside the mask."""
    value_sum = tl.load(tree.value_sum + at, mask, 0.0)
    visits = tl.load(tree.visits + at, mask, 1.0)
    return value_sum * discount / visits + tl.load(tree.reward + at, mask, 0.0)


# Gumbel search: another selection rule. All that is above can be read without it.


class Gumbel(NamedTuple):
    """In place of pUCT (Danihelka et al., 2022).

    Its policy is made from q and not from visits, so it needs few simulations.
    """

    considered: int = 4  # actions at the root, drawn from the prior without replacement
    scale: float = 0.1  # of q against the logits
    floor: float = 1e-8  # the least range of q when it is rescaled
    noise: float = 1.0  # scales the Gumbel draw, which is made from the root's `ties`
    c_visit: float = 50.0  # q is trusted in proportion to this plus the most visits
    prior_weight: float = 1.0  # below 1, the logits stay bounded however often they are improved
    value_visits: float = 1.0  # a node's own value counts as so many visits in `complete`

    def complete(self, tree: Tree, edges: Edges) -> Tensor:
        """Every edge's q. An unvisited one gets a mix of its node's value and of the others' q."""
        size = len(edges.q)
        prior = tree.prior[:size]
        total = edges.visits.sum(1)
        mean_q = (prior * edges.q).sum(1) / (prior * edges.visited).sum(1).clamp(min=1e-30)
        mix = self.value_visits * tree.value[:size] + total * mean_q
        stand_in = mix / (self.value_visits + total).clamp(min=1)
        return edges.q.addcmul(stand_in[:, None], 1 - edges.visited)

    def improve(self, tree: Tree, edges: Edges) -> Tensor:
        """The logits [size, A, B] of each node's improved policy: its prior, pushed towards q."""
        q = self.complete(tree, edges)
        low = q.amin(1, keepdim=True)
        span = (q.amax(1, keepdim=True) - low).clamp(min=self.floor)
        trust = self.scale * (self.c_visit + edges.visits.amax(1, keepdim=True))
        return self.prior_weight * tree.prior[: len(q)].log() + trust / span * (q - low)

    def draw(self, tree: Tree) -> Tensor:
        """The root's Gumbel noise [A, B]. With it, the greatest logits are a draw from them."""
        return -self.noise * (-tree.ties[0].clamp(min=1e-20).log()).log()

    def scores(self, tree: Tree, size: int, discount: float, steps: int) -> Tensor:
        edges = edges_of(tree, q_into(tree, size, discount), size)
        logits = self.improve(tree, edges)
        allowed = tree.prior[:size] != 0

        # Below the root, take the action whose visits lag furthest behind the improved policy.
        share = edges.visits / (1 + edges.visits.sum(1, keepdim=True))
        scores = torch.where(allowed, logits.softmax(1) - share, -torch.inf)

        # At the root, take the best of the actions whose turn it is.
        considered = allowed[0].sum(0).clamp(max=self.considered)
        due = halving(self.considered, len(tree.parent), logits.device)[size - 1, considered - 1]
        scores[0] = torch.where(edges.visits[0] == due, logits[0] + self.draw(tree), -torch.inf)
        return scores

    def policy(self, tree: Tree, discount: float) -> Tensor:
        """The search's result [B, A]: the root's improved policy."""
        return self.improve(tree, root_edges(tree, discount))[0].T.softmax(1)

    def value(self, tree: Tree, discount: float) -> Tensor:
        """What that policy is worth [B]: its mean q."""
        edges = root_edges(tree, discount)
        return (self.improve(tree, edges).softmax(1) * self.complete(tree, edges))[0].sum(0)


def first_round(
    model: Model,
    tree: Tree,
    latents: Tensor,
    memories: Tensor,
    rule: Gumbel,
    count: int,
    discount: float,
    horizon: int,
) -> None:
    """The first `count` simulations, in one call of the model.

    Each tries another of the root's actions, and which it is does not depend on what the others
    found. The last is left for `advance` to back up, as after any other expansion.
    """
    B = latents.shape[1]
    new = slice(1, count + 1)

    # Select.
    drawn = rule.prior_weight * tree.prior[0].log() + rule.draw(tree)
    drawn = drawn.double() + TIED * tree.ties[0]
    action = drawn.argsort(dim=0, descending=True, stable=True)[:count]  # [count, B]
    numbers = torch.arange(1, count + 1, device=action.device)[:, None]
    tree.parent[new] = 0
    tree.action[new] = action
    tree.depth[new] = 1
    allowed = tree.prior[0].gather(0, action) > 0
    tree.child[0].scatter_(0, action, numbers * allowed)

    # Expand.
    latent, memory, prefix, value, logits = model(
        torch.cat([latents[0]] * count), torch.cat([memories[0]] * count), action.flatten()
    )
    latents[new] = latent.unflatten(0, (count, B))
    memories[new] = memory.unflatten(0, (count, B)) * (horizon > 1)
    tree.prefix[new] = prefix.view(count, B)
    tree.value[new] = value.view(count, B)
    priors = prior(logits, tree.legal.repeat(1, count))  # [A, count * B]
    tree.prior[new] = priors.unflatten(1, (count, B)).transpose(0, 1)

    # Back up the root's own value, and then all the new nodes but the last.
    done = slice(1, count)
    tree.reward[done] = tree.prefix[done]
    tree.value_sum[done] = tree.value[done]
    tree.visits[done] = 1
    tree.value_sum[0] = tree.value[0] + (tree.reward[done] + discount * tree.value[done]).sum(0)
    tree.visits[0] = count


@functools.cache  # a CUDA graph cannot copy from the host, so the table is made once
def halving(considered: int, N: int, device: torch.device) -> Tensor:
    """Sequential halving: the visits [N, considered] that the root's next action must have.

    Column m - 1 is for a root with m actions to consider. Each phase shares its simulations among
    the actions that are left, and keeps the better half. The last row is the winner's visits.
    """
    columns = []
    for m in range(1, considered + 1):
        phases = max(1, (m - 1).bit_length())
        left = m
        due = [-1]
        while len(due) < N:
            for _ in range(max(1, (N - 1) // (phases * left))):
                due += [due[-1] + 1] * left
            left = min(m, max(2, left // 2))
        columns.append([*due[1:N], due[N - 1] + 1])
    return torch.tensor(columns, device=device).T.contiguous()


@jit
def _gumbel_scores(
    rule: tl.tuple,
    root: tl.tensor,
    value: tl.tensor,
    prior: tl.tensor,
    visits: tl.tensor,
    q: tl.tensor,
    draw: tl.tensor,
    exists: tl.tensor,
    due: tl.tensor,
) -> tl.tensor:
    """`Gumbel.scores` in the kernel, at one node of each tree: [BLOCK, A]."""
    allowed = prior != 0
    total = tl.sum(visits, 1)
    mean_q = tl.sum(prior * q, 1) / tl.maximum(tl.sum(tl.where(visits > 0, prior, 0.0), 1), 1e-30)
    mix = rule.value_visits * value + total * mean_q
    stand_in = mix / tl.maximum(rule.value_visits + total, 1.0)
    q = tl.where(visits > 0, q, stand_in[:, None])

    low = tl.min(tl.where(exists, q, float("inf")), 1)
    span = tl.maximum(tl.max(tl.where(exists, q, -float("inf")), 1) - low, rule.floor)
    trust = rule.scale * (rule.c_visit + tl.max(visits, 1))
    logits = rule.prior_weight * tl.log(tl.maximum(prior, 1e-30))
    logits += (trust / span)[:, None] * (q - low[:, None])
    logits = tl.where(allowed, logits, -1e30)

    odds = tl.exp(logits - tl.max(logits, 1)[:, None])
    lag = odds / tl.sum(odds, 1)[:, None] - visits / (1 + total)[:, None]

    count = tl.sum(allowed.to(tl.int32), 1)
    ready = tl.load(due + tl.minimum(count, rule.considered) - 1, count > 0)[:, None] == visits
    drawn = logits - rule.noise * tl.log(-tl.log(tl.maximum(draw, 1e-20)))
    return tl.where(root[:, None], tl.where(ready, drawn, -1e30), tl.where(allowed, lag, -1e30))
