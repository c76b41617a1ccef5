"""A score outside [0, 1] needs `scorer.scale` wherever the strategy uses its magnitude."""

import json

import pytest

import tot_bench
from tot_bench.core import Strategy, UserError


class UserStrategy(Strategy):
    async def __call__(self, search):
        await search.score(await search.attempt("cot", 2))
        return search.leader


def get_rating(question, work):
    return 9


def solve_with_ratings(strategy, **settings):
    settings |= {"task": "qa", "example": 1, "model": "sim", "scorer": get_rating, "strategy": strategy}
    return tot_bench.solve(**settings)


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        *((name, {}) for name in ["particles", "mcts", "lats", "lean", "ab_mcts", "dvts", "beam", "quantum"]),
        ("cot_sc", {"strategy__weight": "score"}),
        ("bfs", {"strategy__select": "sample"}),
        ("dfs", {"strategy__threshold": 0.25}),
        ("best_first", {"strategy__accept": 0.9}),
        ("refine", {"strategy__accept": 0.9}),
        (UserStrategy(), {}),
    ],
    ids=str,
)
def test_magnitude_needs_a_declared_scale(strategy, settings):
    with pytest.raises(UserError, match=r"returned 9, .* scorer\.scale"):
        solve_with_ratings(strategy, **settings)


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        *((name, {}) for name in ["best_of_k", "bfs", "best_first", "refine", "got"]),
        ("dfs", {"strategy__threshold": 0}),
        ("cot_sc", {"strategy__weight": "score", "scorer__scale": "logit"}),
        (UserStrategy(), {"scorer__scale": "any"}),
    ],
    ids=str,
)
def test_ranking_or_a_declared_scale_accepts_any_score(strategy, settings):
    assert 9 in {node.raw_score for node in solve_with_ratings(strategy, **settings).graph}


def test_the_default_scale_is_recorded_as_in_release_0_2_0():
    assert solve_with_ratings("best_of_k").row["scorer.scale"] == "any"


def test_recorded_ratings_are_not_assumed_to_be_logits(tmp_path):
    path = tmp_path / "samples.jsonl"
    samples = ["Answer: 5", "Answer: 5", "Answer: 4"]
    path.write_text(json.dumps({"question": "2 + 2?", "answer": "4", "samples": samples, "rewards": [2, 2, 9]}))
    settings = {"task": "qa", "task__data": str(path), "example": 1, "model": "pool", "scorer": "recorded"}
    settings["strategy__samples"] = 3
    with pytest.raises(UserError, match=r"scorer\.scale"):
        tot_bench.solve(**settings, strategy="cot_sc", strategy__weight="score")
    assert tot_bench.solve(**settings, strategy="cot_sc", strategy__weight="score", scorer__scale="logit").answer == "5"
    assert tot_bench.solve(**settings, strategy="best_of_k").answer == "4"
