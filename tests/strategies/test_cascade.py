"""The strategies that choose among several models."""

import asyncio
from collections import Counter

import pytest
from toy import WordProblem, create_word_model

from tot_bench.core import Budget, ModelBinding, Question, Search
from tot_bench.strategies.ab_mcts import ABMCTS
from tot_bench.strategies.cascade import Cascade


def run_cascade(strategy, small, large, **budget):
    """Run `strategy` on models whose samples have the given answers, one per character."""
    generator, other = (ModelBinding(create_word_model({}, [f"{a}." for a in answers])) for answers in (small, large))
    search = Search(WordProblem(), generator, models={"large": other}, budget=Budget(**budget))
    submitted, _ = asyncio.run(strategy.run(search))
    return submitted.answer_group, "".join(node.model[0] for node in search.nodes[1:])


@pytest.mark.parametrize(
    ("strategy", "small", "large", "expected"),
    [
        (Cascade(), "aa", "bb", ("a", "gg")),
        (Cascade(), "ab", "cc", ("c", "ggll")),
        (Cascade(), "ab", "ac", ("a", "ggll")),
        (Cascade(), "ab", "cd", ("d", "ggll")),
        (Cascade(samples=3, agreement=0.6), "aba", "ccc", ("a", "ggg")),
        (Cascade(models=["large", "generator"]), "aa", "bb", ("b", "ll")),
        (Cascade(models=["generator"] * 3), "abccdd", "", ("c", "gggg")),
    ],
)
def test_cascade_stops_at_the_first_stage_that_agrees(strategy, small, large, expected):
    assert run_cascade(strategy, small, large) == expected


def test_cascade_submits_the_majority_when_the_budget_ends():
    assert run_cascade(Cascade(samples=3), "aba", "ccc", nodes=3) == ("a", "ggg")


def test_ab_mcts_learns_to_choose_the_model_with_higher_scores():
    class RewritingProblem(WordProblem):
        def refine(self, state, feedback):
            return Question("refine", f"Improve {state}.", str, (state,))

    scores = {"a.": 0.1, "b.": 0.9}
    weak, strong = (create_word_model(scores, [word] * 40, dict.fromkeys(scores, word)) for word in scores)
    search = Search(RewritingProblem(), ModelBinding(weak), models={"strong": ModelBinding(strong)})
    with search.limited_to(40):
        asyncio.run(ABMCTS(verdicts=1).run(search))
    counts = Counter(node.model for node in search.nodes[1:])
    assert counts["strong"] >= 30 and counts["generator"] >= 1
