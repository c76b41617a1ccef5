"""Confidence intervals and the paired permutation test for bounded scores. docs/statistics.md derives both.

An interval adds one pseudo-observation at the far end of the scale and weights the sample by a flat Dirichlet
distribution. For binary scores this is the Clopper-Pearson interval.

The test flips the sign of each example's paired difference. All pairs share the same flips, so the multiplicity
correction reflects their correlation (Westfall and Young's single-step min-P method, with Chernoff bounds as the
marginal p-values).
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, ndtri

FloatArray = NDArray[np.float64]

ALPHA = 0.05
RESAMPLES = 9_999

_BIN_COUNT = 1_000  # binning makes the cost of an interval independent of the sample size
_BISECTION_STEPS = 20
_MIN_RESAMPLES = 1_999
_MAX_SUMS = 5_000_000  # resamples times pairs
_MAX_BLOCKS = 128  # larger samples flip in blocks, which keeps the test valid and bounds its cost
_TOLERANCE = 1e-9  # absorbs the rounding error of summing in a different order
_TILT_PARAMETERS = np.append(0, np.geomspace(0.25, 300, 31))


def compute_lower_bounds(values: FloatArray) -> FloatArray:
    """Compute the lower 95% confidence bound on each column's mean. `values` are in [0, 1] or NaN."""
    bin_means, counts = _compute_histogram(np.vstack([values, np.zeros(values.shape[1])]))
    low = np.zeros(values.shape[1])
    for step in range(1, _BISECTION_STEPS + 1):
        levels = low + 0.5**step
        low = np.where(_compute_probability_below(bin_means, counts, levels) < ALPHA / 2, levels, low)
    return low


def compute_upper_bounds(values: FloatArray) -> FloatArray:
    return 1 - compute_lower_bounds(1 - values)


def compute_auc(positives: ArrayLike, negatives: ArrayLike) -> float:
    """Compute the ROC AUC from the class counts at each score, in ascending order of score. Ties count half."""
    positive_counts, negative_counts = np.asarray(positives, dtype=float), np.asarray(negatives, dtype=float)
    pair_count = positive_counts.sum() * negative_counts.sum()
    return (
        float(positive_counts @ (negative_counts.cumsum() - negative_counts / 2) / pair_count) if pair_count else np.nan
    )


def _compute_histogram(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's mean and count in every bin that any column occupies."""
    rows, columns = np.nonzero(~np.isnan(values))
    observed = values[rows, columns].clip(0, 1)
    shape = (_BIN_COUNT + 1, values.shape[1])
    bin_indices = np.ravel_multi_index(((observed * _BIN_COUNT).round().astype(int), columns), shape)
    counts = np.bincount(bin_indices, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
    totals = np.bincount(bin_indices, observed, minlength=counts.size).reshape(shape)
    is_occupied = counts.any(axis=1)
    return totals[is_occupied] / counts[is_occupied].clip(min=1), counts[is_occupied]


def _compute_probability_below(values: FloatArray, counts: FloatArray, levels: FloatArray) -> FloatArray:
    """Approximate P(weighted mean < level), with moment-matched gamma variables for the deviations on each side."""
    deviations = values - levels
    above, below = np.maximum(deviations, 0.0), np.maximum(-deviations, 0.0)
    up, down = (above * counts).sum(axis=0), (below * counts).sum(axis=0)
    with np.errstate(invalid="ignore"):
        up_scale, down_scale = (above**2 * counts).sum(axis=0) / up, (below**2 * counts).sum(axis=0) / down
        probability = betainc(up / up_scale, down / down_scale, down_scale / (up_scale + down_scale))
    return np.where(up == 0, 1.0, probability)


@dataclass(frozen=True)
class SignFlipResult:
    """One value per pair. The interval [`low`, `high`] excludes zero if and only if `p_corrected` < `ALPHA`."""

    p: FloatArray
    p_corrected: FloatArray
    low: FloatArray
    high: FloatArray


def run_sign_flip_test(
    differences: FloatArray,
    others: FloatArray | int = 0,
    resamples: int = RESAMPLES,
    increments: FloatArray | None = None,
    family_count: int = 1,
) -> SignFlipResult:
    """Test whether each column of `differences` (examples x pairs, in [-1, 1] or NaN) has mean zero.

    `others` holds the differences of additional pairs to correct for, or their count if they are too many to resample.
    `increments` is the weight of one trial on the side with fewer trials, or zero where the trial counts are equal.
    `family_count` is the number of such tests that share the error rate `ALPHA`, by Bonferroni's method.
    """
    pair_count, alpha = differences.shape[1], ALPHA / family_count
    increments = np.zeros(pair_count) if increments is None else increments
    sums, sizes, ties = _sum_blocks(differences if isinstance(others, int) else np.hstack([differences, others]))
    norms = np.linalg.norm(sums, axis=0)
    scaled = sums / np.where(norms > 0, norms, 1)
    max_resamples = max(_MAX_SUMS // scaled.shape[1], _MIN_RESAMPLES)
    null = _compute_null_distribution(scaled, min(resamples, max_resamples))
    observed = np.abs(scaled.sum(axis=0)[:pair_count]) - _TOLERANCE
    p = (null[:, :pair_count] >= observed).mean(axis=0)

    sum_grid, z_grid = _compute_chernoff_z_scores(scaled)
    z_scores = np.array([np.interp(observed[index], sum_grid[index], z_grid[index]) for index in range(pair_count)])
    if (is_skewed := increments > 0).any():
        skewed_p = _compute_skewed_p_values(differences[:, is_skewed], increments[is_skewed])
        p[is_skewed] = np.maximum(p[is_skewed], skewed_p)
        z_scores[is_skewed] = np.minimum(z_scores[is_skewed], -ndtri(skewed_p / 2))
    if isinstance(others, int) and others:
        tail_count = 2 * (pair_count + others)  # union bound over both tails of every pair
        corrected, critical = tail_count * np.exp(-(z_scores**2) / 2), math.sqrt(2 * math.log(tail_count / alpha))
    else:
        max_z_scores = np.zeros(len(null))
        for index, column in enumerate(null.T):
            max_z_scores = np.maximum(max_z_scores, np.interp(column, sum_grid[index], z_grid[index]))
        corrected = (max_z_scores[:, None] >= z_scores).mean(axis=0)
        critical = np.sort(max_z_scores)[-math.ceil(alpha * len(max_z_scores) - _TOLERANCE)]
    corrected = (family_count * np.maximum(corrected, p)).clip(max=1)

    # A pair with too few differences to reach the critical z-score uses the normal approximation.
    limits = np.array(
        [np.interp(critical, z_grid[index], sum_grid[index], right=critical) for index in range(pair_count)]
    )
    low, high = _compute_acceptance_interval(sums[:, :pair_count], sizes[:, :pair_count], ties[:pair_count], limits)
    return SignFlipResult(p, corrected, *_expand_interval(differences, increments, low, high, corrected < ALPHA))


def _sum_blocks(differences: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the sums and sizes of the blocks (blocks x pairs), and each pair's count of examples where all tie."""
    is_observed, values = ~np.isnan(differences), np.nan_to_num(differences)
    differs = values.any(axis=1)
    block_count = int(np.clip(differs.sum(), 2, _MAX_BLOCKS))

    def sum_by_block(rows: FloatArray) -> FloatArray:
        """Sum the rows, with row i in block i % block_count."""
        padding = -len(rows) % block_count if len(rows) else block_count
        padded = np.pad(rows, ((0, padding), (0, 0)))
        return np.asarray(padded.reshape(-1, block_count, differences.shape[1]).sum(axis=0), dtype=float)

    return (
        sum_by_block(values[differs]),
        sum_by_block(is_observed[differs]),
        is_observed[~differs].sum(axis=0).astype(float),
    )


def _compute_null_distribution(values: FloatArray, resamples: int) -> FloatArray:
    """Return each column's absolute sum under all sign flips, or under a seeded sample of them plus the identity."""
    blocks = len(values)
    if 2**blocks <= resamples:
        is_kept = np.array(list(product([True, False], repeat=blocks)))
    else:
        # These are the flips of scipy.stats.permutation_test for this seed; importing scipy.stats is slow.
        random_bits = np.random.default_rng(0).integers(2**32, size=(resamples, blocks), dtype=np.uint32)
        is_kept = np.vstack([random_bits % 2 == 1, np.ones(blocks, dtype=bool)])
    return np.asarray(np.abs(np.where(is_kept, 1.0, -1.0) @ values))


def _compute_skewed_p_values(differences: FloatArray, increments: FloatArray) -> FloatArray:
    """Compute p-values that remain valid when unequal trial counts make the differences asymmetric.

    At 5% accuracy, one seed often solves none of 20 examples while 20 seeds solve most of them once, and the sign-flip
    test alone rejects a true null 35% of the time. The difference must therefore also survive one pseudo-example lost
    by one increment. With one trial per side this is McNemar's test.
    """
    oriented = differences * np.where(np.nansum(differences, axis=0) < 0, -1, 1)
    bin_means, counts = _compute_histogram((np.vstack([oriented, -increments]) + 1) / 2)
    return np.minimum(2 * _compute_probability_below(bin_means, counts, np.full(differences.shape[1], 0.5)), 1)


def _compute_chernoff_z_scores(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Tabulate ascending sums for each column, and the z of the Chernoff bound exp(-z²/2) on their tail probability.

    The correction takes the maximum over pairs on this scale. The maximum of t statistics has less power when the
    differences vary widely in size.
    """
    tilted = values.T[:, None, :] * _TILT_PARAMETERS[:, None]
    totals = (np.tanh(tilted) * values.T[:, None, :]).sum(axis=2)
    exponents = _TILT_PARAMETERS * totals - (np.logaddexp(tilted, -tilted) - math.log(2)).sum(axis=2)
    return totals, np.maximum.accumulate(np.sqrt(2 * exponents.clip(min=0)), axis=1)


def _compute_acceptance_interval(
    sums: FloatArray, sizes: FloatArray, ties: FloatArray, limits: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Solve the quadratic for the means m at which the studentized sum of (differences - m) is within `limits`."""
    total, count = sums.sum(axis=0), sizes.sum(axis=0) + ties
    a = count**2 - limits**2 * ((sizes**2).sum(axis=0) + ties)
    b = count * total - limits**2 * (sums * sizes).sum(axis=0)
    c = total**2 - limits**2 * (sums**2).sum(axis=0)
    root, is_bounded = np.sqrt((b**2 - a * c).clip(min=0)), a > _TOLERANCE
    a = np.where(is_bounded, a, 1)
    return np.where(is_bounded, (b - root) / a, -1).clip(-1, 1), np.where(is_bounded, (b + root) / a, 1).clip(-1, 1)


def _expand_interval(
    differences: FloatArray,
    increments: FloatArray,
    low: FloatArray,
    high: FloatArray,
    is_significant: NDArray[np.bool_],
) -> tuple[FloatArray, FloatArray]:
    """Widen the interval to allow for one unobserved difference of the largest size, preserving significance.

    The permutation interval alone has zero width when all differences are equal.
    """
    largest = np.abs(np.nan_to_num(differences)).max(axis=0, initial=0)
    scale = np.where(largest > 0, np.maximum(largest, increments), 1)
    rescaled = (differences / scale + 1) / 2
    padded_low, padded_high = (
        (2 * compute_lower_bounds(rescaled) - 1) * scale,
        (2 * compute_upper_bounds(rescaled) - 1) * scale,
    )
    total = np.nansum(differences, axis=0)
    is_positive, is_negative = is_significant & (total > 0), is_significant & (total < 0)
    low = np.where(is_positive & (padded_low <= 0), low, np.minimum(low, padded_low))
    high = np.where(is_negative & (padded_high >= 0), high, np.maximum(high, padded_high))
    return np.where(is_positive, low, low.clip(max=0)), np.where(is_negative, high, high.clip(min=0))
