"""Seeded simulations of the paired permutation test. Each simulated study is a column, so one call runs thousands."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tot_bench.analysis.comparisons import compute_paired_differences
from tot_bench.analysis.significance import run_sign_flip_test
from tot_bench.analysis.summary import ScoreMatrix


def simulate_studies(rng, effects, kind, seeds, examples=20, count=1_000):
    """Simulate mean scores (examples x studies) for each true effect, on examples of varying difficulty."""
    base_rates = rng.uniform(0.05, 0.8, (examples, count))
    trials = seeds if kind == "binary" else 5 * seeds
    return [rng.binomial(trials, base_rates + effect) / trials for effect in effects]


def compute_reference_p_values(differences, rng):
    signs = rng.choice([-1.0, 1.0], (4_000, len(differences)))
    return (np.abs(signs @ differences) >= np.abs(differences.sum(axis=0)) - 1e-9).mean(axis=0)


def is_significant_uncorrected(differences, increments=None):
    """Test the uncorrected p-values. `others=1` skips the slow joint correction, which does not affect `p`."""
    return run_sign_flip_test(differences, others=1, resamples=1_999, increments=increments).p < 0.05


def to_column(*differences):
    return np.array(differences, dtype=float).reshape(-1, 1)


@pytest.mark.parametrize("kind", ["binary", "partial"])
def test_false_positive_rate_and_power_match_a_plain_sign_flip_test(kind):
    rng, errors, powers = np.random.default_rng(0), [], []
    for seeds in (1, 5, 20):
        errors.append(
            is_significant_uncorrected(np.subtract(*simulate_studies(rng, [0, 0], kind, seeds, count=4_000))).mean()
        )
        base, better = simulate_studies(rng, [0, 0.1], kind, seeds)
        rejected = is_significant_uncorrected(better - base)
        reference_power = (compute_reference_p_values(better - base, rng) < 0.05).mean()
        assert rejected.mean() >= reference_power - 0.03
        powers.append(rejected.mean())
    assert max(errors) <= 0.05
    assert powers == sorted(powers) and powers[-1] > 0.8


@pytest.mark.parametrize(("few", "many"), [(1, 5), (1, 20), (5, 20)])
def test_unequal_seed_counts_preserve_false_positive_rate_and_power(few, many):
    rng, increments = np.random.default_rng(0), np.full(500, 1 / few)

    def sample_scores(seeds, rate):
        return rng.binomial(seeds, rate, (20, 500)) / seeds

    assert is_significant_uncorrected(sample_scores(many, 0.05) - sample_scores(few, 0.05), increments).mean() <= 0.05
    better = sample_scores(few, 0.25)
    power = is_significant_uncorrected(better - sample_scores(many, 0.05), increments).mean()
    assert power >= is_significant_uncorrected(better - sample_scores(few, 0.05)).mean()


def test_single_pair_needs_no_correction_and_its_interval_has_nominal_coverage():
    base, better = simulate_studies(np.random.default_rng(1), [0, 0.1], "binary", 5, examples=9, count=60)
    tests = [run_sign_flip_test(differences[:, None]) for differences in (better - base).T]
    assert all(test.p_corrected == pytest.approx(test.p) for test in tests)
    assert np.mean([test.low <= 0.1 <= test.high for test in tests]) >= 0.95


def test_familywise_error_rate_is_controlled_among_six_equal_arms():
    rng, (a, b), errors = np.random.default_rng(0), np.array(list(combinations(range(6), 2))).T, []
    for kind, seeds in product(["binary", "partial"], [1, 5, 20]):
        for study in np.array(simulate_studies(rng, [0] * 6, kind, seeds, count=50)).transpose(2, 0, 1):
            errors.append(run_sign_flip_test((study[a] - study[b]).T, resamples=199).p_corrected.min() < 0.05)
    assert stats.binomtest(sum(errors), len(errors), 0.05, alternative="greater").pvalue > 0.1  # not above 5%


@pytest.mark.parametrize("examples", [1, 4, 12, 40, 3_000])
@pytest.mark.parametrize("others", [0, 10_000])
def test_interval_excludes_zero_if_and_only_if_significant(examples, others):
    rng = np.random.default_rng(examples)
    differences = rng.choice([-1, -0.2, 0, 0, 0, 0.1, 0.6, np.nan], (examples, 60)) * rng.choice([-1, 1], 60)
    differences = np.where(
        rng.random(differences.shape) < np.linspace(0, 1, 60), np.abs(differences), differences
    ) * rng.choice([-1, 1], 60)
    test = run_sign_flip_test(differences, others, resamples=4_096, increments=np.resize([0, 0, 0.2, 1], 60))
    assert ((test.p_corrected < 0.05) == ((test.low > 0) | (test.high < 0))).all()
    means = np.nan_to_num(pd.DataFrame(differences).mean())
    assert (test.low <= means + 1e-9).all() and (means - 1e-9 <= test.high).all()
    assert (test.p_corrected < 0.05).any() == (examples > 12 or (examples == 12 and not others))


@pytest.mark.parametrize(("wins", "losses", "ties"), [(6, 0, 94), (10, 3, 0), (4, 4, 1), (1, 0, 5_000)])
def test_binary_scores_give_the_exact_mcnemar_test(wins, losses, ties):
    test = run_sign_flip_test(to_column(*[1] * wins, *[-1] * losses, *[0] * ties))
    assert test.p[0] == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


@pytest.mark.parametrize("examples", [5, 13, 14, 61])
def test_p_value_matches_scipy_permutation_test(examples):
    differences = np.random.default_rng(examples).uniform(-0.8, 1, examples)
    options = {"permutation_type": "samples", "alternative": "greater", "rng": np.random.default_rng(0)}
    expected = stats.permutation_test(
        (differences,), lambda differences, axis: np.abs(differences.sum(axis)), **options
    )
    assert run_sign_flip_test(differences[:, None]).p[0] == pytest.approx(expected.pvalue, abs=1e-12)


def test_constant_differences_give_a_nonzero_interval_width():
    ties, wins = run_sign_flip_test(to_column(*[0] * 20)), run_sign_flip_test(to_column(*[1] * 20))
    assert ties.low[0] < -0.15 and ties.high[0] > 0.15 and 0.5 < wins.low[0] < 0.8


def test_large_sample_interval_matches_the_t_interval():
    differences = np.random.default_rng(0).uniform(-0.2, 1, (20_000, 1))
    test = run_sign_flip_test(differences)
    assert test.high - test.low == pytest.approx(2 * 1.96 * stats.sem(differences), rel=0.2)


@pytest.mark.parametrize("arms", [38, 300])
def test_twenty_unequal_wins_survive_the_correction_and_six_do_not(arms):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 0.4, (20, arms)))
    table[0] = table[1] + np.geomspace(0.03, 0.6, 20)
    table[2] = table[1] + 0.5 * (np.arange(20) < 6)
    result = compute_paired_differences(
        ScoreMatrix(table, table, pd.Series(dtype=float)), [(0, 1), (2, 1)], [list(table.columns)]
    )
    assert (result["p"] < 0.05).all()
    assert result["distinguishable"].tolist() == [arms == 38, False]
