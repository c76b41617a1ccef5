import math
from collections import Counter, defaultdict
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tot_bench.models.local.sampling import compute_choice_log_probs, find_branch_points, sample_without_replacement

END = (9,)


def compute_probabilities(choices, get_logit):
    branch_points = list(find_branch_points(dict(enumerate(choices)), END))
    logits = {point.context: {token: get_logit(point.context, token) for token in range(10)} for point in branch_points}
    return [math.exp(log_prob) for log_prob in compute_choice_log_probs(len(choices), branch_points, logits)]


def test_choice_length_does_not_affect_probability():
    choices = [(0, 1), (0, 2, 3, 4, 5, 6, 7)]
    assert [point.context for point in find_branch_points(dict(enumerate(choices)), END)] == [(0,)]
    assert compute_probabilities(choices, lambda context, token: 0) == pytest.approx([0.5, 0.5])


def test_choice_that_is_a_prefix_of_another_needs_a_terminator():
    weights = defaultdict(lambda: 1, {END[0]: 3})
    one, ten, two = compute_probabilities([(0, 1), (0, 1, 0), (0, 2)], lambda context, token: math.log(weights[token]))
    assert (one, ten, two) == pytest.approx((3 / 8, 1 / 8, 1 / 2))


@given(st.sets(st.lists(st.integers(0, 3), max_size=5).map(lambda choice: (0, *choice)), min_size=1, max_size=12))
def test_choice_probabilities_sum_to_one(choices):
    probabilities = compute_probabilities(
        sorted(choices), lambda context, token: Random(f"{context}{token}").gauss(0, 3)
    )
    assert sum(probabilities) == pytest.approx(1)


@pytest.mark.parametrize(("temperature", "expected"), [(1, [4 / 7, 2 / 7, 1 / 7]), (0.5, [16 / 21, 4 / 21, 1 / 21])])
def test_first_sample_follows_the_tempered_distribution(temperature, expected):
    log_probs, rng = [math.log(weight / 7) for weight in (4, 2, 1)], Random(0)
    counts = Counter(sample_without_replacement(log_probs, 2, temperature, rng)[0] for _ in range(5000))
    assert [counts[choice] / 5000 for choice in range(3)] == pytest.approx(expected, abs=0.02)


def test_temperature_zero_returns_the_highest_log_probs_in_order():
    assert sample_without_replacement([-2, -1, -3], 8, 0, Random(0)) == [1, 0, 2]
