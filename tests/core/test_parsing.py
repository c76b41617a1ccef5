"""The rating, vote and label parsers that all tasks share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tot_bench.core.parsing import parse_label, parse_rating, parse_vote


@pytest.mark.parametrize(
    ("completion", "rating"),
    [
        ("**Score:** 7/10", 7),
        ("On a scale of 1 to 10, I would rate it 6.5.", 6.5),
        ("Score: 4\nOn reflection, the score is 6.", 6),
        ("Clarity score: 6\nOverall rating: 8", 8),
        ("Score: 9\nThe rate of 5 km/h is right.", 9),
        ("Score: 7\n\nA higher score needs paragraph 3 to connect.", 7),
        ("Score: 2. The probability is 3/10.", 2),
        ("It is accurate for all 3 steps.", None),
        ("The rate of 5 km/h is right.", None),
        ("Score: 4.5/5", None),
        ("Score: 0.59", None),
        ("Rating: 0,59", None),
        ("Score: 3 (on a 1-5 scale)", None),
        ("0.8", None),
        ("Score: 1.0", None),
        ("Score: .9", None),
        ("A first score: 6\nScore: 8%", None),
        ("Score: 85", None),
        ("Score: -3", None),
        ("Score: 4 (out of 5)", None),
        ("Rating: 4 stars", None),
        ("Score (1-5): 4", None),
        ("On a scale of 1 to 5, my score is 4.", None),
        ("Score: 4 on a scale of 1 to 5", None),
        ("Score: 8/100", None),
        ("Score: 0.5/10", 0.5),
        ("Score: 7,5", 7.5),
        ("Score: 1", 1),
        ("Score: 0", 0),
        ("Score - 8", 8),
        ("Score (1-10): 8", 8),
        ("Score (out of 10): 8", 8),
        ("Score: 8 on a scale of 1 to 10", 8),
    ],
)
def test_rating_ignores_surrounding_numbers(completion, rating):
    assert parse_rating(completion) == rating


@pytest.mark.parametrize(
    ("completion", "index"),
    [
        ("**Best choice:** Choice 2", 1),
        ("I would pick option 3.", 2),
        ("Best choice: 2\nAnswer: 3", 1),
        ("The best choice among the 3 is Choice 2.", 1),
        ("Best choice: 2\n\nIt is the best option, as step 1 is right.", 1),
        ("Best choice: 4", None),
    ],
)
def test_vote_ignores_surrounding_numbers(completion, index):
    assert parse_vote(completion, 3) == index


FRAGMENTS = ["Score:", "rate", "Best choice", " is ", "out of", "10", "sure", "not", "<think>", *"09./ \n!²٣"]


@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join))
def test_any_text_gives_a_result_or_none(text):
    assert 0 <= (parse_rating(text) or 0) <= 10
    assert parse_vote(text, 3) in (None, 0, 1, 2)
    assert parse_label(text, ["sure"]) in (None, "sure")
