"""FLOPs, sequential tokens and seconds, against values computed by hand, and named models."""

import asyncio
from dataclasses import dataclass

import pytest
from toy import WordProblem, create_word_model

from tot_bench.core import Budget, Completion, ModelBinding, Question, Search, UserError
from tot_bench.core.token_time import LatencyClock, TokenTime
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.cot_sc import SelfConsistency
from tot_bench.strategies.refine import Refine


@dataclass
class TimedModel:
    """Has 10 prompt tokens, the completion tokens that `lengths` gives each text, and 0.5 seconds per token."""

    script: object
    lengths: dict

    async def complete(self, request):
        texts = [self.script(request, index) for index in request.draws]
        return [Completion(text, 10, self.lengths[text], seconds=self.lengths[text] / 2) for text in texts]


def bind_timed_model(lengths, active_parameters, scores=None, attempts=(), rewrites=None):
    model = TimedModel(create_word_model(scores, attempts, rewrites).script, lengths)
    return ModelBinding(model, active_parameters=active_parameters)


def bind_voter(active_parameters=1000):
    lengths = {"aa": 30, "ba": 20, "cb": 50, "da": 40}
    return bind_timed_model(lengths, active_parameters, attempts=list(lengths))


def run_strategy(strategy, model, **options):
    search = Search(WordProblem(), model, **options)
    return search, asyncio.run(strategy.run(search))[1]


def get_units(usage):
    return usage.flops, usage.sequential_tokens, usage.latency_seconds


def test_vote_takes_as_long_as_its_longest_sample():
    search, _ = run_strategy(SelfConsistency(samples=4), bind_voter())
    assert get_units(search.meter.usage) == (2000 * (10 + 140), 50, 25)
    assert [get_units(node.cumulative_usage) for node in search.nodes[1:]] == [
        (2000 * 40, 30, 15),
        (2000 * 60, 30, 15),
        (2000 * 110, 50, 25),
        (2000 * 150, 50, 25),
    ]


def test_bfs_sums_the_flops_of_both_models_and_the_longest_sample_of_each_round():
    scores = {"a": 0.9, "b": 0.8, "ax": 0.1, "ay": 0.2, "bz": 0.3}
    generator = bind_timed_model({"a b": 7, "x y": 11, "z": 4}, 1000, scores)
    evaluator = bind_timed_model({"0.9": 2, "0.8": 3, "0.1": 5, "0.2": 6, "0.3": 1}, 30, scores)
    search, _ = run_strategy(BFS(beam_width=2, verdicts=2), generator, evaluator=evaluator)
    flops = {"generator": 2000 * (3 * 10 + 7 + 11 + 4), "evaluator": 60 * (5 * 10 + 2 * (2 + 3 + 5 + 6 + 1))}
    assert {name: usage.flops for name, usage in search.meter.usage_by_model.items()} == flops
    assert get_units(search.meter.usage) == (sum(flops.values()), 7 + 3 + 11 + 6, 13.5)


def test_refinement_is_fully_sequential():
    lengths = {"aa": 30, "ab": 20, "ac": 14, "0.1": 2, "0.5": 3, "1.0": 5}
    model = bind_timed_model(lengths, 1000, {"aa": 0.1, "ab": 0.5, "ac": 1.0}, ["aa"], {"aa": "ab", "ab": "ac"})

    class RewritingProblem(WordProblem):
        def refine(self, state, feedback):
            return Question("refine", f"Improve {state}.", str, (state,))

    search = Search(RewritingProblem(), model)
    asyncio.run(Refine(verdicts=1).run(search))
    assert get_units(search.meter.usage) == (2000 * (6 * 10 + 74), 74, 37)


def test_prefix_of_a_scored_vote_has_the_latency_of_a_smaller_vote():
    lengths = {"aa": 30, "cb": 50, "0.4": 2, "0.6": 9}
    model = bind_timed_model(lengths, 1, {"aa": 0.4, "cb": 0.6}, ["aa", "cb"])
    search, _ = run_strategy(SelfConsistency(samples=2, weight="score"), model)
    assert [node.cumulative_usage.sequential_tokens for node in search.nodes[1:]] == [30 + 2, 50 + 9]


def test_replacement_sample_starts_when_another_finishes():
    clock, first = LatencyClock(), TokenTime().advance_by(Completion("", 0, 20, seconds=1.0))
    for finish in (first.advance_by(Completion("", 0, 25, seconds=2.0)), first, TokenTime(40, 2.5)):
        clock.record_finish(1, finish)
    assert (clock.tokens, clock.seconds) == (45, 3.0)
    clock.record_finish(2, TokenTime().advance_by(Completion("", 0, 5)))
    assert (clock.tokens, clock.seconds) == (50, None)


def test_flops_are_unknown_if_any_model_has_no_size():
    search, _ = run_strategy(SelfConsistency(samples=4), bind_voter(), models={"large": bind_voter(None)})
    assert search.meter.usage.flops is None


def test_flop_budget_limits_a_vote():
    search, reason = run_strategy(SelfConsistency(samples=4), bind_voter(), budget=Budget(flops=2000 * 60))
    assert (reason, search.meter.usage.flops) == ("budget.flops", 2000 * 60)


def test_each_named_model_has_its_own_samples_scores_and_usage():
    large = bind_timed_model({"zz": 100, "0.7": 1}, 5000, {"aa": 0.7}, ["zz"])
    evaluator = bind_timed_model({"0.2": 4}, 1, {"aa": 0.2})
    search = Search(WordProblem(), bind_voter(), evaluator=evaluator, models={"large": large})

    async def sample_and_score():
        (first,), (second,) = await search.attempt("cot"), await search.attempt("cot", model="large")
        await search.score([first])
        await search.score([first], model="large")
        return first, second

    first, second = asyncio.run(sample_and_score())
    assert (first.state, first.model, second.state, second.model) == ("aa", "generator", "zz", "large")
    assert (first.score, first.scored_by) == (0.7, "large")
    flops = {name: usage.flops for name, usage in search.meter.usage_by_model.items()}
    assert flops == {"generator": 2000 * 40, "evaluator": 2 * 14, "large": 10_000 * 121}
    with pytest.raises(UserError, match="'huge', but the job has only: generator, evaluator, large"):
        asyncio.run(search.attempt("cot", model="huge"))
