import math
import random

import numpy as np
import pytest
from scipy import stats

from cipr.evaluator.statistics import difference, mcnemar, mean, proportion


def singles(values):
    return [(str(number), value) for number, value in enumerate(values)]


def bounds(estimate):
    return estimate.low, estimate.high


@pytest.mark.parametrize(("right", "total"), [(0, 10), (1, 1), (3, 10), (10, 10), (2031, 2501)])
def test_independent_turns_give_wilsons_interval(right, total):
    expected = stats.binomtest(right, total).proportion_ci(method="wilson")
    observations = singles([1] * right + [0] * (total - right))
    assert bounds(proportion(observations)) == pytest.approx(expected)
    # Copies of a sample's turn tell nothing new.
    assert bounds(proportion(observations * 12)) == pytest.approx(expected)


def test_a_clustered_interval_by_hand():
    # With the two imagined samples there are 12 turns, and four residuals of 1 or -1. So the variance is
    # 4/144, which 9 independent turns would give. Four of the six samples are real, which leaves 6.
    turns = [("a", 1), ("a", 1), ("b", 0), ("b", 0), ("c", 1), ("c", 0), ("d", 0), ("d", 1)]
    assert bounds(proportion(turns)) == pytest.approx(stats.binomtest(3, 6).proportion_ci(method="wilson"))


def test_one_failure_does_not_narrow_an_interval():
    right = singles([1] * 40) * 43
    assert proportion([("0", 0), *right[1:]]).low == pytest.approx(proportion(right).low, abs=0.002)


def test_parts_weigh_the_same():
    parts = singles([1, 1, 1, 0]), singles([0, 1])
    assert proportion(*parts).value == mean(*parts).value == (3 / 4 + 1 / 2) / 2


def test_intervals_cover_the_truth_where_turns_are_correlated():
    rng, covered, naive = random.Random(0), 0, 0
    for _ in range(600):
        skills = [rng.betavariate(0.7, 0.3) for _ in range(60)]
        turns = [
            (str(n), rng.random() < skill)
            for n, skill in enumerate(skills)
            for _ in range(rng.randint(1, 12))
        ]
        estimate, unclustered = proportion(turns), proportion(singles(value for _, value in turns))
        covered += estimate.low <= 0.7 <= estimate.high
        naive += unclustered.low <= 0.7 <= unclustered.high
    assert 0.92 < covered / 600 < 0.98
    assert naive / 600 < 0.75


def test_the_bootstrap_matches_scipys_over_samples():
    rng = np.random.default_rng(1)
    clusters = [
        rng.choice([-1, 0, 1], rng.integers(1, 6), p=rng.dirichlet([0.2, 1, 0.4])) for _ in range(300)
    ]
    totals = [[cluster.sum() for cluster in clusters], list(map(len, clusters))]
    expected = stats.bootstrap(
        totals,
        lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
        paired=True,
        method="percentile",
        rng=rng,
    )
    observations = [(str(n), value) for n, cluster in enumerate(clusters) for value in cluster]
    assert bounds(difference(observations)) == pytest.approx(expected.confidence_interval, abs=0.01)


@pytest.mark.parametrize("flips", [0, 1, 4, 20])
def test_few_flips_give_clopper_and_pearsons_bound(flips):
    estimate = difference(singles([1] * flips + [0] * (40 - flips)))
    assert estimate.high == pytest.approx(stats.binomtest(flips, 40).proportion_ci().high, abs=0.005)
    assert (estimate.low > 0) == (mcnemar(singles([1] * flips + [0]))[2] < 0.05)


def test_changes_of_many_sizes_get_a_sign_flip_test():
    changes = [1 / 12] * 8 + [-1] * 5
    expected = stats.permutation_test([changes], np.sum, permutation_type="samples", n_resamples=np.inf)
    assert mcnemar(singles(changes)) == (8, 5, pytest.approx(expected.pvalue, abs=0.01))


@pytest.mark.parametrize(("gains", "losses"), [(8, 1), (3, 3), (0, 6), (140, 171)])
def test_mcnemar(gains, losses):
    changes = singles([1] * gains + [-1] * losses + [0] * 20)
    by_hand = min(
        1,
        2 * sum(math.comb(gains + losses, k) for k in range(min(gains, losses) + 1)) / 2 ** (gains + losses),
    )
    assert by_hand == pytest.approx(stats.binomtest(gains, gains + losses).pvalue)
    assert mcnemar(changes) == mcnemar(changes * 3) == (gains, losses, pytest.approx(by_hand))
    assert mcnemar(singles([0, 0])) == (0, 0, 1)
