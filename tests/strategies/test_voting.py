"""quorum, race and the variants of cot_sc, on samples with given answers and lengths."""

import asyncio
import math
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from tot_bench.core import Budget, Completion, ModelBinding, Price, Search
from tot_bench.core.request import Token
from tot_bench.strategies.best_of_k import BestOfK
from tot_bench.strategies.cot_sc import SelfConsistency, count_required_votes
from tot_bench.strategies.quorum import Quorum
from tot_bench.strategies.race import Race
from tot_bench.tasks.qa.task import QA

PROBLEM = QA().pose("Which number?").problem


@dataclass
class AnswerModel:
    """`answers` has one character per sample: its answer, "-" if unparseable, or "!" if truncated."""

    answers: str
    lengths: tuple = ()
    probabilities: tuple = ()  # each sample's token probability, and its score
    value_prompt_tokens: int = 0

    async def complete(self, request):
        if request.kind == "value":
            index = int(request.states[0].steps[0].split()[1])
            return [Completion(f"Score: {round(10 * self.probabilities[index])}", self.value_prompt_tokens)]
        return [self.build_completion(index, request.sampling.logprobs) for index in request.draws]

    def build_completion(self, index, logprobs):
        answer = self.answers[index]
        text = "" if answer == "-" else f"Chain {index}\nAnswer: {'9' if answer == '!' else answer}"
        tokens = (Token("x", math.log(self.probabilities[index])),) if logprobs else ()
        length = self.lengths[index] if self.lengths else 100
        return Completion(text, 10, length, finish="length" if answer == "!" else "stop", logprobs=tokens)


def run_vote(strategy, *model_args, **budget):
    """Return the answer, the number of samples and the number of rounds."""
    search = Search(PROBLEM, ModelBinding(AnswerModel(*model_args), is_instant=True), budget=Budget(**budget))
    submitted, _ = asyncio.run(strategy.run(search))
    return submitted.state.answer, search.meter.generator.usage.completions, search.meter.rounds


@pytest.mark.parametrize(
    ("settings", "answers", "expected"),
    [
        ({}, "1221-!!!33", ("1", 10, 1)),
        ({"stop": "beta"}, "1111111111", ("1", 4, 1)),
        ({"stop": "beta"}, "2111111111", ("1", 7, 2)),
        ({"stop": "beta"}, "1-1!111111", ("1", 6, 2)),
        ({"stop": "beta"}, "1212121212", ("1", 10, 2)),
        ({"stop": "beta", "beta_threshold": 0.8}, "1111111111", ("1", 2, 1)),
        ({"stop": "lead"}, "1211111111", ("1", 5, 2)),
        ({"stop": "lead", "lead": 1}, "--21111111", ("2", 3, 3)),
        ({"stop": "window", "window": 3}, "1211111222", ("1", 6, 2)),
        ({"stop": "window", "window": 3}, "---1-11222", ("1", 10, 4)),
        ({"stop": "window", "window": 3}, "1121133331", ("3", 9, 3)),
        ({"stop": "window", "window": 4}, "1112112133", ("1", 10, 3)),
    ],
)
def test_cot_sc_follows_its_stopping_rule(settings, answers, expected):
    assert run_vote(SelfConsistency(**settings), answers) == expected


@pytest.mark.parametrize("threshold", [0.7, 0.9, 0.95, 0.999])
def test_the_beta_rule_is_the_published_one(threshold):
    for runner_up_votes in range(30):
        votes = count_required_votes(runner_up_votes, threshold)
        assert beta.sf(0.5, votes + 1, runner_up_votes + 1) >= threshold > beta.sf(0.5, votes, runner_up_votes + 1)


@pytest.mark.parametrize(("weight", "answer"), [("none", "1"), ("score", "2"), ("confidence", "2")])
def test_a_weighted_vote_sums_the_weights(weight, answer):
    probabilities = (0.2, 0.2, 0.2, 0.7, 0.7, 0.9)
    assert run_vote(SelfConsistency(samples=6, weight=weight), "111223", (), probabilities)[0] == answer


def test_a_weighted_vote_reserves_budget_for_scoring():
    answer, num_samples, _ = run_vote(
        SelfConsistency(samples=9, weight="score"), "112" * 3, (), (0.2, 0.2, 0.9) * 3, tokens=400
    )
    assert (answer, num_samples) == ("2", 4)


@pytest.mark.parametrize("stop", ["beta", "window", "lead"])
def test_a_budget_that_is_never_reached_changes_no_stopping_rule(stop):
    strategy, model_args = SelfConsistency(samples=30, weight="score", stop=stop, window=4), ("1" * 30, (), (0.5,) * 30)
    assert run_vote(strategy, *model_args, tokens=10**6)[:2] == run_vote(strategy, *model_args)[:2]


def run_priced_search(strategy, answers, usd_per_value, **budget):
    """Run and return a search in which only the evaluator has a price."""
    backend = AnswerModel(answers, (), (0.5,) * len(answers), value_prompt_tokens=10**6)
    model, evaluator = (
        ModelBinding(backend, price=Price(input=usd, output=0), is_instant=True) for usd in (0, usd_per_value)
    )
    search = Search(PROBLEM, model, evaluator=evaluator, budget=Budget(**budget))
    asyncio.run(strategy.run(search))
    return search


SCORING = [SelfConsistency(samples=30, weight="score"), BestOfK(samples=30, verdicts=1)]


@pytest.mark.parametrize("strategy", SCORING)
def test_a_usd_budget_has_no_effect_on_free_models(strategy):
    limited, unlimited = (run_priced_search(strategy, "112" * 10, 0, usd=usd) for usd in (1, None))
    assert (limited.nodes_visited, limited.meter.rounds) == (30, 2)
    assert (limited.leader.id, limited.meter.usage) == (unlimited.leader.id, unlimited.meter.usage)


@pytest.mark.parametrize("strategy", SCORING)
def test_unscored_samples_do_not_make_the_cost_estimate_zero(strategy):
    assert run_priced_search(strategy, "--" + "1" * 28, 1, usd=4).meter.usage.cost_usd <= 6


def test_quorum_takes_three_samples_in_one_round_when_they_agree():
    assert run_vote(Quorum(), "1" * 64, range(100, 164)) == ("1", 3, 1)


def test_quorum_lowers_its_margin_with_each_sample():
    assert run_vote(Quorum(), "12" * 32)[1] == 15  # a lead of 1 is enough from here
    assert run_vote(Quorum(), "!-" * 32)[:2] == (None, 23)
    assert run_vote(Quorum(margin=6), "-" * 64)[1] == 64


def test_quorum_prefers_shorter_samples():
    answers, lengths = "1212", (900, 100, 800, 200)
    assert run_vote(Quorum(samples=4), answers, lengths)[0] == "2"
    assert run_vote(Quorum(samples=4, brevity=0), answers, lengths)[0] == "1"


def test_one_very_short_sample_does_not_outvote_three():
    assert run_vote(Quorum(samples=4), "2111", (1, 9000, 9001, 9002))[0] == "1"


def test_a_minimum_batch_size_trades_samples_for_rounds():
    assert run_vote(Quorum(wave=8), "12" * 32)[1:] == (24, 3)


def test_quorum_under_a_budget_submits_its_leader():
    assert run_vote(Quorum(), "1223" * 16, nodes=4)[:2] == ("2", 4)
    assert run_vote(Quorum(), "1223" * 16, tokens=400)[:2] == ("2", 4)


@given(
    answers=st.text("123-!", min_size=30, max_size=30),
    lengths=st.lists(st.integers(1, 1000), min_size=30, max_size=30),
    samples=st.integers(1, 30),
    margin=st.floats(0.01, 10),
)
def test_quorum_depends_only_on_the_order_of_the_lengths(answers, lengths, samples, margin):
    quorum = Quorum(samples=samples, margin=margin)
    outcome = run_vote(quorum, answers, lengths)
    assert outcome == run_vote(quorum, answers, [50 * length**2 + 7 for length in lengths])
    assert 1 <= outcome[1] <= samples
    assert (outcome[0] is None) == (not answers[: outcome[1]].strip("-!"))


def run_race(strategy, answers, lengths, **budget):
    """Return the answer, the completion tokens and the sequential tokens."""
    binding = ModelBinding(AnswerModel(answers, lengths), is_instant=True)
    search = Search(PROBLEM, binding, budget=Budget(**budget))
    submitted, _ = asyncio.run(strategy.run(search))
    return submitted.state.answer, search.meter.usage.completion_tokens, search.meter.usage.sequential_tokens


def test_race_cancels_four_samples_when_the_first_two_agree():
    assert run_race(Race(), "212122", (90, 10, 90, 20, 90, 90)) == ("1", 10 + 5 * 20, 20)


@pytest.mark.parametrize("second_answer", ["2", "-", "!"])
def test_a_sample_without_the_leading_answer_starts_more_samples(second_answer):
    # Samples 2 to 4 start at time 20. Sample 2 finishes at 25 and sample 3 at 50.
    strategy = Race(width=2, margin=2.5, brevity=0)
    assert run_race(strategy, f"1{second_answer}112", (10, 20, 5, 30, 90)) == ("1", 10 + 20 + 5 + 2 * 30, 50)


def test_the_margin_reaches_zero_at_the_horizon():
    assert run_race(Race(width=6, growth=0, horizon=4), "123456", (10, 20, 30, 40, 50, 60))[1:] == (180, 40)


def test_race_without_answers_stops_at_the_horizon():
    assert run_race(Race(width=1, growth=0, horizon=3), "-" * 64, (10,) * 64)[1:] == (30, 30)


def test_race_starts_no_more_than_samples():
    assert run_race(Race(samples=3), "123", (10, 20, 30)) == ("1", 60, 30)


@pytest.mark.parametrize(("brevity", "expected"), [(0.7, "1"), (0, "2")])
def test_race_prefers_shorter_samples(brevity, expected):
    strategy = Race(samples=7, width=7, margin=9, brevity=brevity)
    assert run_race(strategy, "1112222", (10, 20, 30, 40, 50, 60, 70))[0] == expected


@pytest.mark.parametrize(
    ("first", "expected"), [(1, ("1", 90, 20)), (2, ("1", 120, 30)), (3, ("2", 140, 40)), (9, ("2", 150, 50))]
)
def test_short_m_at_k_is_an_unweighted_vote_of_the_first_answers(first, expected):
    assert run_race(Race(width=5, first=first), "-1223", (10, 20, 30, 40, 50)) == expected


def test_race_under_a_budget_submits_its_leader():
    assert run_race(Race(), "212", (30, 10, 20), nodes=3)[0] == "2"
