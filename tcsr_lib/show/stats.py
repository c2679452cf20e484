"""Statistics across runs, as rliable (Agarwal et al., 2021) defines them.

They take one array [..., runs] for each game, so games may have unequal numbers of runs. Each game
still counts equally. Those that compare X with Y take X's games, and then Y's.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

RESAMPLES = 10_000
AT_ONCE = 500  # resamples, to bound the memory

Scores = list[np.ndarray]
Statistic = Callable[[Scores], np.ndarray]
Estimate = dict[str, Any]  # its "value", and the "low" and "high" ends of its interval


def game_means(scores: Scores) -> np.ndarray:
    return np.stack([runs.mean(-1) for runs in scores], -1)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of the middle half of all runs. A quarter is rounded down to whole runs."""
    pooled = np.concatenate(scores, -1)
    counts = np.array([runs.shape[-1] for runs in scores])
    total = counts.sum()
    cut = total // 4
    if counts.min() == counts.max():  # the usual case, and several times quicker
        return np.sort(pooled)[..., cut : total - cut].mean(-1)

    weight = np.repeat(1 / counts / len(scores), counts)
    order = pooled.argsort(-1)
    trim = cut / total
    kept = np.diff(weight[order].cumsum(-1).clip(trim, 1 - trim), prepend=trim)
    return (np.take_along_axis(pooled, order, -1) * kept).sum(-1) / (1 - 2 * trim)


AGGREGATES: dict[str, Statistic] = {
    "mean": lambda scores: game_means(scores).mean(-1),
    "median": lambda scores: np.median(game_means(scores), -1),
    "iqm": interquartile_mean,
    "optimality_gap": lambda scores: 1 - game_means([x.clip(max=1) for x in scores]).mean(-1),
}


def improvement(scores: Scores) -> np.ndarray:
    """The chance that a run of X beats a run of Y on a random game. A tie counts as half."""
    games = len(scores) // 2
    pairs = zip(scores[:games], scores[games:], strict=True)
    leads = [np.sign(x[..., None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs]
    return np.mean(leads, 0) / 2 + 0.5


def difference(statistic: Statistic) -> Statistic:
    """X's statistic less Y's."""
    return lambda both: statistic(both[: len(both) // 2]) - statistic(both[len(both) // 2 :])


def estimates(statistics: dict[str, Statistic], scores: Scores) -> dict[str, Estimate]:
    """Statistics with 95% intervals by the stratified bootstrap, which redraws each game's runs."""
    random = np.random.default_rng(0)
    resampled = defaultdict(list)
    if min(map(len, scores)) > 1:  # one run shows nothing of how far seeds differ
        for _ in range(RESAMPLES // AT_ONCE):
            draws = [random.choice(runs, (AT_ONCE, len(runs))) for runs in scores]
            for name, statistic in statistics.items():
                resampled[name].append(statistic(draws))
    found = {}
    for name, statistic in statistics.items():
        low = high = None
        if resampled:
            low, high = np.percentile(resampled[name], [2.5, 97.5]).tolist()
        found[name] = {"value": float(statistic(scores)), "low": low, "high": high}
    return found


def estimate(statistic: Statistic, scores: Scores) -> Estimate:
    return estimates({"": statistic}, scores)[""]
