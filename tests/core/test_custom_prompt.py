"""`Search.complete`, and `model.min_thinking_tokens`, which continues reasoning in the same way."""

import asyncio

import pytest
from commands import get_server_overrides
from helpers import ScriptedModel
from loopback import Loopback
from toy import WordProblem

import tot_bench
from tot_bench.core import CustomPrompt, ModelBinding, Search, Strategy, UserError


def create_search():
    model = ScriptedModel(lambda request, index: chr(97 + index) * 2)
    return Search(WordProblem(), ModelBinding(model)), model


def test_a_custom_prompt_is_sent_with_its_overrides_and_becomes_a_node():
    search, model = create_search()
    (parent,) = asyncio.run(search.attempt("cot"))
    conversation = [("system", "Be brief."), {"role": "user", "content": "Spell."}]
    prompt = CustomPrompt(conversation, [parent], prefill="z", sampling={"temperature": 0, "stop": "END"})
    ((node,),) = asyncio.run(search.complete([prompt]))
    request = model.requests[-1]
    assert (request.chat, request.prefix) == ((("system", "Be brief."), ("user", "Spell.")), "z")
    assert (request.sampling.temperature, request.sampling.stop) == (0, ("END",))
    assert (node.state, node.text, node.parents, node.operation) == ("zaa", "zaa", (parent,), "custom")
    assert (search.meter.usage.tokens, search.meter.usage.sequential_tokens) == (30, 10)


def test_a_repeated_prompt_shares_samples_unless_fresh():
    search, model = create_search()

    def get_texts(count, **options):
        groups = asyncio.run(search.complete([CustomPrompt("Spell.")] * count, 2, **options))
        return ["".join(node.text[0] for node in nodes) for nodes in groups]

    assert get_texts(2) == ["ab", "ab"]
    assert get_texts(2, fresh=True) == ["cd", "ef"]
    assert get_texts(1) == ["ab"]
    assert (len(model.requests), len(search.nodes)) == (2, 7)


@pytest.mark.parametrize(
    ("prompts", "expected_message"),
    [
        ("Spell.", "list of CustomPrompt"),
        ([CustomPrompt(sampling={"temprature": 1})], "accepts temperature"),
        ([CustomPrompt(sampling={"max_tokens": 0})], "greater than 0"),
        ([CustomPrompt([("assistant", "Hi.")])], "end with a user message"),
        ([CustomPrompt([("human", "Hi.")])], "system, user or assistant"),
        ([CustomPrompt(prefill="a", reasoning_prefill="b")], "not both"),
    ],
)
def test_an_invalid_prompt_is_an_error_before_any_request(prompts, expected_message):
    search, model = create_search()
    with pytest.raises(UserError, match=expected_message):
        asyncio.run(search.complete(prompts))
    assert model.requests == []


class PrefillAnswer(Strategy):
    async def __call__(self, search):
        ((node,),) = await search.complete([CustomPrompt(prefill="Answer:")])
        search.enter([node])
        return node


def test_prefill_is_rejected_before_any_request_if_the_server_lacks_it():
    with Loopback(lambda prompt, rng: " 4") as server:
        overrides = get_server_overrides(server)
        with pytest.raises(UserError, match="needs prefill"):
            tot_bench.solve("2 + 2?", *overrides, strategy=PrefillAnswer())
        with pytest.raises(UserError, match="min_thinking_tokens needs prefill"):
            tot_bench.solve("2 + 2?", *overrides, "strategy=cot", "model.min_thinking_tokens=9")
        assert server.requests == 0
        assert tot_bench.solve("2 + 2?", *overrides, "model.dialect=vllm", strategy=PrefillAnswer()).answer == "4"


@pytest.mark.parametrize("strategy", ["cot_sc", "race"])
def test_min_thinking_tokens_extends_each_sample_and_meters_every_request(strategy):
    with Loopback(lambda prompt, rng: "Answer: 4", quirks={"shows_reasoning"}, reasoning=100) as server:
        overrides = [*get_server_overrides(server), "model.dialect=llamacpp", "model.max_tokens=1000"]
        overrides += [f"strategy={strategy}", "strategy.samples=2", "model.min_thinking_tokens=250"]
        solution = tot_bench.solve("2 + 2?", *overrides)
        assert tot_bench.solve("2 + 2?", *overrides).usage == solution.usage
        assert tot_bench.estimate(*overrides, "question=2 + 2?").total.requests.high == 0
    assert [node.reasoning.count("\nWait") for node in solution.graph[1:]] == [2, 2]
    assert (solution.usage.requests, solution.usage.completion_tokens) == (server.requests, server.completion_tokens)
    assert (server.requests, solution.usage.sequential_tokens) == (6, 3 * 102)
    last_body = server.bodies[-1]
    assert last_body["messages"][-1]["reasoning_content"].endswith("hmm\nWait") and last_body["max_tokens"] < 850
    assert len({body["seed"] for body in server.bodies}) == 6


def test_min_thinking_tokens_stops_if_the_model_does_not_reason_further():
    def answer_at_once(prompt):
        return "</think>Answer: 4" if prompt.endswith("Wait") else "<think>Easy.</think>Answer: 4"

    solution = tot_bench.solve("2 + 2?", strategy="cot", model=answer_at_once, model__min_thinking_tokens=500)
    assert (solution.answer, solution.usage.requests) == ("4", 2)
