"""Compute-optimal scaling (Snell et al. 2024, arXiv 2408.03314), with two-fold cross-validation.

One policy chooses the best point for each stratum and budget. Its baseline chooses one point for all examples. Both
choose on one fold and are scored on the other, so neither gains from fitting noise.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from .curves import ExampleCurves
from .sample_curves import IntArray
from .significance import FloatArray, run_sign_flip_test

FOLD_COUNT = 2

_COLUMNS = ["budget", "examples", "score", "spent", "baseline_score", "baseline_spent", "difference", "low", "high"]


def cross_validate_policies(
    curves: ExampleCurves, labels: "pd.Series[str]", unit: str, budgets: Sequence[float]
) -> pd.DataFrame:
    """Return a row per budget with the score and usage of both policies, and their difference.

    Both choose among the fully graded points whose mean usage over all examples is within the budget. The interval
    averages those of the folds, each of which is valid given the other fold, and is corrected for folds and budgets.
    """
    points = curves.points[curves.points["ranked"] & ~curves.points["blind"] & ~curves.points["partial"]]
    point_ids = list(points["point"])
    lower, upper, amounts = (
        table.reindex(index=labels.index, columns=point_ids).to_numpy(dtype=float)
        for table in (curves.scores.lower, curves.scores.upper, curves.usage[unit])
    )
    is_complete = ((lower == upper) & np.isfinite(amounts)).all(axis=0)
    mean_usage = amounts.mean(axis=0)
    order = np.flatnonzero(is_complete)[np.argsort(mean_usage[is_complete], kind="stable")]  # ties go to the cheapest
    scores, usage = lower[:, order], amounts[:, order]
    affordable_counts = np.searchsorted(mean_usage[order], np.array(budgets) * (1 + 1e-6), side="right")
    is_feasible = affordable_counts > 0
    if len(order) < 2 or len(labels) < 2 * FOLD_COUNT or not is_feasible.any():
        return pd.DataFrame(columns=[*_COLUMNS, "distinguishable"])

    strata = labels.factorize()[0]
    folds = _assign_folds(strata)
    optimal, baseline = (
        np.column_stack([_choose_points(scores[:, :count], groups, folds) for count in affordable_counts[is_feasible]])
        for groups in (strata, np.zeros_like(strata))
    )
    differences = (np.take_along_axis(scores, optimal, 1) - np.take_along_axis(scores, baseline, 1)).round(9)
    tests = [run_sign_flip_test(differences[folds == fold], family_count=FOLD_COUNT) for fold in range(FOLD_COUNT)]
    low, high = np.average([[test.low, test.high] for test in tests], axis=0, weights=np.bincount(folds))
    means = [
        np.take_along_axis(table, choice, 1).mean(axis=0) for choice in (optimal, baseline) for table in (scores, usage)
    ]
    columns = [np.array(budgets)[is_feasible], len(labels), *means, differences.mean(axis=0), low, high]
    return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True))).assign(distinguishable=(low > 0) | (high < 0))


def _assign_folds(strata: IntArray) -> IntArray:
    """Assign the examples to folds in a seeded random order, with each stratum split evenly."""
    order = np.lexsort((np.random.default_rng(0).random(len(strata)), strata))
    return np.argsort(order) % FOLD_COUNT


def _choose_points(scores: FloatArray, strata: IntArray, folds: IntArray) -> IntArray:
    """Return, for each example, the column that scores best on the examples of its stratum in the other folds.

    A tie, as in a stratum with no such examples, goes to the column that is best over all strata of those folds.
    """
    choices = np.zeros(len(scores), dtype=int)
    for fold in range(FOLD_COUNT):
        is_training = folds != fold
        overall = scores[is_training].sum(axis=0).round(9)
        for stratum in np.unique(strata):
            totals = scores[is_training & (strata == stratum)].sum(axis=0).round(9)
            choices[~is_training & (strata == stratum)] = np.lexsort((-overall, -totals))[0]
    return choices
