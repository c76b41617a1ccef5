"""Tests scorers in a search: their inputs, the normalisation of their outputs, and usage tracking."""

import asyncio
import json
import math
from dataclasses import dataclass
from itertools import pairwise

import pytest
from sweeps import run_sweep
from toy import WordProblem, create_word_model

from tot_bench.core import Budget, Completion, ModelBinding, Search, Token, UserError
from tot_bench.models.sim import Sim
from tot_bench.scorers.function import FunctionScorer
from tot_bench.scorers.recorded import Recorded
from tot_bench.scorers.reward_scorer import normalize_reward
from tot_bench.strategies.best_of_k import BestOfK
from tot_bench.strategies.bfs import BFS


@dataclass
class Samples:
    completions: list

    async def complete(self, request):
        return [self.completions[index] for index in request.draws]


def run(strategy, model, scorer, **budget):
    search = Search(
        WordProblem(),
        ModelBinding(model),
        scorer=scorer,
        scorer_model=ModelBinding(scorer.backend(None)),
        budget=Budget(**budget),
    )
    return search, *asyncio.run(strategy.run(search))


@pytest.mark.parametrize("scale", ["logit", "any"])
def test_scores_on_any_scale_keep_their_order(scale):
    sizes = [1e-6, 0.3, 1, 1.001, 13.8, 13.9, 40, 41, 1e3, 1e3 + 1, 1e6, 1e6 + 1, 1e300, math.inf]
    mapped = [normalize_reward(raw, scale) for raw in [*(-size for size in reversed(sizes)), 0, *sizes]]
    assert all(0 <= low < high <= 1 for low, high in pairwise(mapped))


def test_a_logit_becomes_its_probability_and_a_probability_stays():
    assert normalize_reward(math.log(3), "logit") == pytest.approx(0.75)
    assert normalize_reward(0.75, "any") == pytest.approx(0.75)
    assert normalize_reward(1, "probability") == 1
    with pytest.raises(UserError, match="got 7"):
        normalize_reward(7, "probability")


@pytest.mark.parametrize("evaluator", ["value", "vote"])
@pytest.mark.parametrize("is_async", [False, True])
def test_function_scorer_replaces_the_evaluator(evaluator, is_async):
    values, calls = {"a": 200, "b": 300, "ba": -5, "bb": -4}, []

    def score(question, work):
        calls.append((question, work))
        return values[work]

    async def score_async(question, work):
        return score(question, work)

    model = create_word_model(dict.fromkeys(["a", "b", "aa", "ba", "bb"], 0))
    scorer = FunctionScorer(function=score_async if is_async else score)
    search, submitted, _ = run(BFS(beam_width=1, evaluator=evaluator, verdicts=3), model, scorer)
    assert (submitted.state, submitted.raw_score) == ("bb", -4)
    assert sorted(calls) == [("Spell a word.", work) for work in values]
    assert {request.kind for request in model.requests} == {"propose"}
    assert search.meter.evaluator.usage.tokens == 0 < search.meter.scorer.usage.prompt_tokens
    assert (
        search.meter.usage.tokens
        == search.meter.generator.usage.tokens + search.meter.scorer.usage.tokens
        == submitted.cumulative_usage.tokens
    )


def test_evaluator_none_does_not_call_the_scorer():
    search, _, _ = run(BFS(evaluator="none"), create_word_model({"a": 0, "aa": 0}), FunctionScorer(function=max))
    assert (search.nodes_visited, search.meter.scorer.usage.requests) == (2, 0)


def test_a_function_must_return_a_number():
    with pytest.raises(UserError, match="must return a number, but max returned str"):
        run(BFS(), create_word_model({"a": 0}), FunctionScorer(function=max))


@pytest.mark.parametrize(("reduce", "best", "raw"), [("last", 1, 0.9), ("min", 2, 0.5), ("product", 3, 0.32)])
def test_recorded_rewards_stay_with_their_samples(reduce, best, raw):
    rewards = [(0.1, 0.9), (0.5, 0.5), (0.4, 0.8)]
    samples = Samples([Completion("ab", 10, 5, rewards=row) for row in rewards])
    search, submitted, _ = run(BestOfK(samples=3), samples, Recorded(scale="probability", reduce=reduce))
    assert (submitted.id, submitted.raw_score) == (best, pytest.approx(raw))
    assert search.meter.scorer.usage.tokens == 3 * 15


def test_recorded_rewards_must_exist():
    with pytest.raises(UserError, match="needs a reward for each sample"):
        run(BestOfK(samples=1), Samples([Completion("ab")]), Recorded())
    with pytest.raises(UserError, match="needs model=pool"):
        Recorded().check(Sim(), Sim())


def test_confidence_is_the_geometric_mean_of_the_token_probabilities():
    tokens = (Token("a", math.log(0.9)), Token("b", math.log(0.1)))
    search = Search(
        WordProblem(), ModelBinding(Samples([Completion("ab", logprobs=tokens), Completion(""), Completion("ab")]))
    )
    solutions = asyncio.run(search.attempt("cot", 2, confidence=True))
    assert [node.confidence for node in solutions] == [pytest.approx(0.3), None]
    assert search.meter.transcript[0].request.sampling.logprobs
    with pytest.raises(UserError, match="token probabilities"):
        asyncio.run(search.attempt("cot", 3, confidence=True))


def test_on_the_qwen_pool_selection_uses_the_recorded_rewards(shared_dir, tmp_path):
    pool = shared_dir / "pools" / "qwen_math_rewards.jsonl"
    logits = [[reward for (reward,) in json.loads(line)["pred_score"]] for line in pool.read_text().splitlines()]
    settings = ["task=qa", f"task.data={pool}", "model=pool", "scorer=recorded", "strategy.samples=8", "limit=12"]
    episodes, nodes = run_sweep(tmp_path, *settings, "strategy=best_of_k,cot_sc", "strategy.weight=score")
    solutions = nodes.query("depth == 1").merge(episodes[["episode", "strategy"]])
    assert len(solutions) == 2 * 12 * 8
    for episode, nodes in solutions.groupby("episode"):
        (submitted,) = nodes[nodes.submitted].itertuples()
        assert sorted(nodes.raw_score) == sorted(logits[episode // 2])
        if submitted.strategy == "best_of_k":
            assert submitted.raw_score == max(logits[episode // 2])
        else:
            assert submitted.answer_group == nodes.groupby("answer_group").score.sum().idxmax()
