"""The three methods that docs/extending.md teaches have exact usage, and `self_aggregation` follows its paper."""

import ast
import re
from pathlib import Path

import pytest
from commands import get_server_overrides
from helpers import ScriptedModel
from loopback import Loopback
from toy import WordProblem, run_search

import tot_bench
from tot_bench.core import CustomPrompt, Strategy
from tot_bench.strategies.self_aggregation import SelfAggregation

MANUAL_PATH = Path(__file__).parents[2] / "docs/extending.md"
MAX_LINES = 25


def load_documented_strategy(name):
    source = "".join(re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(encoding="utf-8"), re.S))
    (definition,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    assert definition.end_lineno - definition.lineno < MAX_LINES
    namespace = {"Strategy": Strategy, "CustomPrompt": CustomPrompt, "__name__": __name__}
    exec(ast.unparse(definition), namespace)
    return namespace[name]()


def test_the_documented_cascade_meters_each_model_at_its_own_price():
    with (
        Loopback(lambda prompt, rng: f"Answer: {rng.random()}") as small,
        Loopback(lambda *_: "So\nAnswer: 4") as large,
    ):
        overrides = [*get_server_overrides(small), "model.price={input:1,output:2}", "models.large=openai"]
        overrides += ["models.large.name=big", f"models.large.base_url={large.url}"]
        overrides += ["models.large.price={input:30,output:60}", "models.large.max_tokens=100"]
        solution = tot_bench.solve("2 + 2?", *overrides, strategy=load_documented_strategy("Escalate"))
    expected_cost = small.prompt_tokens + 2 * small.completion_tokens + 30 * large.prompt_tokens + 60 * 3
    assert (solution.answer, small.completions, large.completions) == ("4", 2, 1)
    assert solution.usage.cost_usd == pytest.approx(expected_cost / 1e6)


def test_the_documented_wait_meters_every_continuation():
    with Loopback(lambda *_: "Answer: 4", quirks={"shows_reasoning"}, reasoning=20) as server:
        overrides = [*get_server_overrides(server), "model.dialect=llamacpp"]
        usage = tot_bench.solve("2 + 2?", *overrides, strategy=load_documented_strategy("Wait")).usage
    assert (usage.requests, usage.prompt_tokens) == (server.requests, server.prompt_tokens)
    assert usage.completion_tokens == usage.sequential_tokens == server.completion_tokens == 3 * 22


class WaitUntilLength(Strategy):
    min_tokens: int = 50

    async def __call__(self, search):
        [node] = await search.attempt("cot")
        while node.reasoning_tokens < self.min_tokens:
            prompt = CustomPrompt(parents=[node], reasoning_prefill=node.reasoning + "\nWait")
            [[node]] = await search.complete([prompt], model="generator")
        search.enter([node])
        return node


def test_reasoning_tokens_include_the_prefill():
    with Loopback(lambda *_: "Answer: 4", quirks={"shows_reasoning"}, reasoning=20) as server:
        overrides = [*get_server_overrides(server), "model.dialect=llamacpp", "budget.tokens=100000"]
        estimate = tot_bench.estimate(*overrides, question="2 + 2?", strategy=WaitUntilLength())
        solution = tot_bench.solve("2 + 2?", *overrides, strategy=WaitUntilLength())
    assert [node.reasoning_tokens for node in solution.graph[1:]] == [20, 41, 62]
    assert solution.usage.completion_tokens == server.completion_tokens == 3 * 22
    assert estimate.total.requests.high == 2 and "reasoning model" in " ".join(estimate.warnings)


class RetryUntilVerified(Strategy):
    async def __call__(self, search):
        node = search.root
        while "verified" not in node.text:
            [[node]] = await search.complete([CustomPrompt()], fresh=True, model="generator")
        search.enter([node])
        return node


def test_a_loop_that_only_the_real_model_ends_does_not_hang_the_name_check_or_a_dry_run(monkeypatch):
    monkeypatch.setattr("tot_bench.runner.dry_run.MAX_CUSTOM_REQUESTS", 7)
    settings = {"strategy": RetryUntilVerified(), "model": lambda prompt: "It is verified.\nAnswer: 4"}
    assert tot_bench.solve("2 + 2?", **settings).usage.requests == 1
    estimate = tot_bench.estimate(question="2 + 2?", **settings)
    assert estimate.total.requests.likely == 7 and "stopped after 7 requests" in " ".join(estimate.warnings)


def test_the_documented_aborting_vote_meters_cancelled_samples_up_to_the_abort():
    lengths = []

    def generate(prompt, rng):
        lengths.append(rng.randrange(2, 200))
        return "so " * (lengths[-1] - 2) + "\nAnswer: 4"

    with Loopback(generate) as server:
        strategy = load_documented_strategy("FirstToThree")
        usage = tot_bench.solve("2 + 2?", *get_server_overrides(server), strategy=strategy).usage
    abort_time = sorted(lengths)[2]
    assert (usage.requests, usage.sequential_tokens) == (16, abort_time)
    assert usage.completion_tokens == sum(min(length, abort_time) for length in lengths)


def test_self_aggregation_writes_each_round_from_subsets_of_the_last_and_votes_on_the_final_round():
    model = ScriptedModel(lambda request, index: f"{index}a" if request.kind == "cot" else f"{index}b")
    search, submitted, *_ = run_search(SelfAggregation(samples=4, subset=2, rounds=2), WordProblem(), model)
    assert [node.depth for node in search.nodes] == [0, *[1] * 4, *[2] * 4, *[3] * 4]
    for node in search.nodes[5:]:
        assert [parent.depth for parent in set(node.parents)] == [node.depth - 1] * 2
    assert (submitted.depth, search.meter.usage.completions, search.meter.rounds) == (3, 12, 3)
