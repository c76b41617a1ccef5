import numpy as np
import pytest
from scipy import stats

from tot_bench.analysis.significance import compute_auc, compute_lower_bounds, compute_upper_bounds


def compute_mean_interval(values):
    column = np.array(values, dtype=float).reshape(-1, 1)
    return np.nanmean(column), compute_lower_bounds(column)[0], compute_upper_bounds(column)[0]


@pytest.mark.parametrize(("correct", "n"), [(0, 1), (1, 1), (0, 20), (20, 20), (1, 5), (62, 100), (3, 10_000)])
def test_binary_scores_give_the_clopper_pearson_interval(correct, n):
    exact = stats.binomtest(correct, n).proportion_ci()
    assert compute_mean_interval([1] * correct + [0] * (n - correct)) == pytest.approx((correct / n, *exact), abs=2e-6)


def test_constant_scores_give_a_nonzero_interval_width():
    # A fraction q of zeros is absent from 20 samples with probability (1 - q) ** 20 = 0.025.
    zero_fraction = 1 - 0.025 ** (1 / 20)
    assert compute_mean_interval([0.6] * 20) == pytest.approx(
        (0.6, 0.6 - 0.6 * zero_fraction, 0.6 + 0.4 * zero_fraction), abs=1e-5
    )


def test_missing_values_are_ignored():
    assert compute_mean_interval([1, np.nan, 0]) == compute_mean_interval([1, 0])


POPULATIONS = {
    "low accuracy": (0.02, lambda rng, n: rng.random(n) < 0.02),
    "high accuracy": (0.97, lambda rng, n: rng.random(n) < 0.97),
    "five seeds that mostly agree": (0.3, lambda rng, n: rng.binomial(5, rng.beta(0.15, 0.35, n)) / 5),
    "partial credit": (0.5, lambda rng, n: rng.random(n)),
    "high scores with rare zeros": (0.855, lambda rng, n: rng.uniform(0.85, 0.95, n) * (rng.random(n) > 0.05)),
}


@pytest.mark.parametrize("n", [3, 20, 100])
@pytest.mark.parametrize("population", POPULATIONS)
def test_intervals_cover_the_true_mean(population, n):
    (mean, sample_scores), rng = POPULATIONS[population], np.random.default_rng(0)
    samples = np.array([sample_scores(rng, n) for _ in range(300)], dtype=float).T
    assert np.mean((compute_lower_bounds(samples) <= mean) & (mean <= compute_upper_bounds(samples))) >= 0.94


def test_interval_width_matches_the_normal_approximation():
    values = np.random.default_rng(0).random(1000)
    _, low, high = compute_mean_interval(values)
    assert high - low == pytest.approx(2 * 1.96 * stats.sem(values), rel=0.05)


def test_auc_counts_ties_as_half():
    positives, negatives = [0, 1, 1, 2, 2], [0, 0, 1, 2]
    expected = stats.mannwhitneyu(positives, negatives).statistic / 20
    assert compute_auc(np.bincount(positives), np.bincount(negatives)) == pytest.approx(expected)
    assert np.isnan(compute_auc([1, 2], [0, 0]))
