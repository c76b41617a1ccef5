"""`Search.stream`: the order in token time, the usage of cancelled samples, and budgets."""

import asyncio
from dataclasses import dataclass

import pytest
from toy import WordProblem

from tot_bench.core import Budget, Completion, ModelBinding, Price, Search, UserError
from tot_bench.core.errors import BudgetExceededError

PROMPT_TOKENS = 10


@dataclass
class FixedLengthModel:
    """Sample i has `lengths[i]` tokens, takes a second per 100 tokens, and ends in the i-th letter."""

    lengths: list

    async def complete(self, request):
        if request.kind == "value":
            return [Completion("0.5", PROMPT_TOKENS, 25, seconds=0.25)]
        lengths = {index: self.lengths[index] for index in request.draws}
        return [
            Completion(f"x{chr(97 + index)}", PROMPT_TOKENS, length, seconds=length / 100)
            for index, length in lengths.items()
        ]


def create_search(lengths, **budget):
    price = Price(input=1e6, output=2e6)
    binding = ModelBinding(FixedLengthModel(lengths), price=price, num_recorded_samples=len(lengths))
    return Search(WordProblem(), binding, budget=Budget(**budget))


async def run_stream(search, width, *, max_finished=None, replaces=False):
    """Return the last letter and the finish time of each finished sample."""
    finishes = []
    async with search.stream() as stream:
        stream.start(width)
        async for node in stream:
            search.enter([node])
            finishes.append((node.text[-1], stream.time))
            if len(finishes) == max_finished:
                break
            if replaces:
                stream.start()
    return finishes


def test_samples_finish_in_token_time_and_ties_go_to_the_lower_index():
    search = create_search([50, 20, 90, 30, 5, 100, 100])
    finishes = asyncio.run(run_stream(search, 3, max_finished=4, replaces=True))
    assert finishes == [("b", 20), ("a", 50), ("d", 50), ("e", 55)]
    usage = search.meter.usage
    assert usage.completion_tokens == 3 * 55  # three samples were running at all times
    assert (usage.sequential_tokens, usage.latency_seconds) == (55, 0.55)
    assert (usage.requests, usage.prompt_tokens) == (6, PROMPT_TOKENS)
    assert usage.cost_usd == 6 * PROMPT_TOKENS + 2 * 3 * 55
    cancelled = [call.completions[0] for call in search.meter.transcript[4:]]
    assert [(item.finish, item.completion_tokens, item.text) for item in cancelled] == [
        ("cancelled", 55, ""),
        ("cancelled", 5, ""),
    ]
    assert search.root.calls == [4, 5] and search.meter.generator.counts["cancelled_samples"] == 2


def test_a_sample_cancelled_at_its_start_has_no_usage():
    async def start_and_leave(search):
        async with search.stream() as stream:
            stream.start(2)

    asyncio.run(start_and_leave(search := create_search([5, 5])))
    assert search.meter.usage.requests == search.meter.rounds == 0


def test_next_with_a_deadline_and_cancel_of_one_sample():
    async def run(search):
        async with search.stream() as stream:
            stream.start(3)
            assert await stream.next(until=15) is None
            assert stream.running == {0: 15, 1: 15, 2: 15}
            await stream.cancel([1])
            assert (await stream.next(until=50)).tokens == 50
            with pytest.raises(UserError, match="takes keys of"):
                await stream.cancel([1])

    asyncio.run(run(search := create_search([50, 20, 90])))
    assert search.meter.usage.completion_tokens == 50 + 15 + 50


def test_samples_keep_running_while_the_strategy_awaits_another_method():
    async def run(search):
        async with search.stream() as stream:
            stream.start(3)
            await search.score([await stream.next()])

    asyncio.run(run(search := create_search([20, 30, 90])))
    assert search.meter.usage.sequential_tokens == 20 + 25
    assert search.meter.generator.usage.completion_tokens == 20 + 30 + 45


def test_streams_and_attempts_never_share_a_sample():
    async def run(search):
        await search.attempt("cot", 1)
        assert await run_stream(search, 2, max_finished=1) == [("c", 3)]
        return [node.text[-1] for node in await search.attempt("cot", 9)]

    assert asyncio.run(run(search := create_search([9, 5, 3, 9]))) == ["a", "d"]
    assert search.cut_by == "out of samples" and search.meter.usage.prompt_tokens == PROMPT_TOKENS


@pytest.mark.parametrize(
    ("budget", "expected_finished", "expected_tokens", "expected_limit"),
    [
        ({"nodes": 4}, 4, 40, "budget.nodes"),
        ({"tokens": 65}, 4, 60, "budget.tokens"),  # reached at time 20, counting the running samples
        ({"usd": 150}, 4, 60, "budget.usd"),
        ({}, 20, 200, "out of samples"),
    ],
)
def test_a_budget_ends_the_iteration(budget, expected_finished, expected_tokens, expected_limit):
    search = create_search([10] * 20, **budget)
    assert len(asyncio.run(run_stream(search, 3, replaces=True))) == expected_finished
    assert (search.meter.usage.completion_tokens, search.cut_by) == (expected_tokens, expected_limit)


def test_invalid_use_is_an_error_before_any_request():
    async def nest_streams(search):
        async with search.stream(), search.stream():
            pass

    search = create_search([5], nodes=1)
    with pytest.raises(UserError, match="inside another stream"):
        asyncio.run(nest_streams(search))
    with pytest.raises(UserError, match="async with"):
        search.stream().start()
    with pytest.raises(UserError, match="'io', 'cot' or a CustomPrompt"):
        search.stream("Solve this.")
    assert search.meter.transcript == []
    asyncio.run(run_stream(search, 1))
    with pytest.raises(BudgetExceededError):
        asyncio.run(run_stream(search, 1))
