"""Estimates with 95% intervals. The turns and variants of one sample are not independent of each other.

Each function takes one or more parts, and estimates the unweighted mean of the parts' means.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from scipy import special

Observations = Sequence[tuple[str, float]]  # each a sample's id, and a value

_TAIL = 0.025
Z = float(special.ndtri(1 - _TAIL))
_RESAMPLES, _AT_ONCE = 5000, 250


class Estimate(Struct, frozen=True):
    value: float
    low: float
    high: float


def proportion(*parts: Observations) -> Estimate:
    """Wilson's interval, at the number of independent observations that would give the same variance."""
    sums, counts = _by_sample(parts)
    means = sums.sum(0) / counts.sum(0)
    share = float(means.mean())
    variance = float((((sums - means * counts) / counts.sum(0)).mean(1) ** 2).sum())
    size = min(share * (1 - share) / variance, counts.sum()) if variance > 1e-20 else len(sums)
    centre = (share * size + Z**2 / 2) / (size + Z**2)
    margin = Z * math.sqrt(share * (1 - share) * size + Z**2 / 4) / (size + Z**2)
    return Estimate(share, max(0.0, float(centre - margin)), min(1.0, float(centre + margin)))


def mean(*parts: Observations) -> Estimate:
    """A percentile bootstrap over samples."""
    sums, counts = _by_sample(parts)
    # Samples with equal totals are interchangeable, and most are.
    kinds, sizes = np.unique(np.hstack([sums, counts]), axis=0, return_counts=True)
    rng, means = np.random.default_rng(0), []
    for _ in range(_RESAMPLES // _AT_ONCE):
        totals, observed = np.hsplit(rng.multinomial(len(sums), sizes / len(sums), _AT_ONCE) @ kinds, 2)
        means.append((totals / np.maximum(observed, 1)).sum(1) / (observed > 0).sum(1))
    low, high = np.quantile(np.concatenate(means), [_TAIL, 1 - _TAIL])
    return Estimate(float((sums.sum(0) / counts.sum(0)).mean()), float(low), float(high))


def difference(*parts: Observations) -> Estimate:
    """Of paired differences between -1 and 1.

    Where every sample gives the same, a bootstrap would claim certainty. The interval then allows for the
    largest share of other samples that could have gone unseen.
    """
    estimate = mean(*parts)
    if estimate.high - estimate.low > 1e-12:
        return estimate
    value, unseen = estimate.value, 1 - _TAIL ** (1 / len(_by_sample(parts)[0]))
    return Estimate(value, value - unseen * (value + 1), value + unseen * (1 - value))


def mcnemar(*parts: Observations) -> tuple[int, int, float]:
    """How many samples gain and lose in these paired differences, and the exact two-sided p-value.

    With one observation for each sample this is McNemar's test. With more, a sample votes by its net change.
    """
    sums, counts = _by_sample(parts)
    net = (sums * len(sums) / counts.sum(0)).sum(1)
    gains, losses = int((net > 1e-9).sum()), int((net < -1e-9).sum())
    tail = special.bdtr(min(gains, losses), gains + losses, 0.5) if gains + losses else 1
    return gains, losses, min(1.0, 2 * float(tail))


def _by_sample(parts: Iterable[Observations]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The sum and the number of the values, each as (samples, parts)."""
    rows: dict[str, int] = {}
    indexed = [([rows.setdefault(id_, len(rows)) for id_, _ in part], [v for _, v in part]) for part in parts]
    sums = [np.bincount(indices, values, len(rows)) for indices, values in indexed]
    counts = [np.bincount(indices, None, len(rows)) for indices, _ in indexed]
    return np.array(sums, float).T, np.array(counts, float).T
