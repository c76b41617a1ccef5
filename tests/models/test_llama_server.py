"""`model=llamacpp` against a real llama.cpp server with a real, tiny model."""

import json
import time
import urllib.request

import pytest

pytest.importorskip("torch")
pytest.importorskip("gguf")

from llama_server import LLAMA_SERVER_PATH, start_llama_server

import tot_bench
from tot_bench.core import Strategy

pytestmark = pytest.mark.skipif(not LLAMA_SERVER_PATH, reason="needs llama.cpp's llama-server, such as conda-forge's")

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_llama_server(tmp_path_factory.mktemp("llama")) as server:
        yield server


@pytest.fixture
def solve(server, tmp_path):
    """Return a `solve` function with short prompts, since the server's prefill is slow."""
    (tmp_path / "attempt.jinja").write_text("{{ statement }}")
    (tmp_path / "yes_no.jinja").write_text("Is this polite? {{ work[:10] }} Yes or no?")

    def solve(*settings, question=QUESTION, **options):
        model = ["model=llamacpp", f"model.name={server.model}", f"model.base_url={server.url}", "model.retries=0"]
        paths = [f"task.prompts={tmp_path}", f"cache_dir={tmp_path}"]
        return tot_bench.solve(question, *model, *paths, *settings, **options)

    return solve


def post(server, path, **body):
    request = urllib.request.Request(server.url.removesuffix("v1") + path, json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def count_tokens(server, request):
    """Count the prompt tokens with the server's own template and tokenizer."""
    rendered = post(
        server, "apply-template", messages=request.messages, chat_template_kwargs={"enable_thinking": False}
    )
    return len(post(server, "tokenize", content=rendered["prompt"])["tokens"])


def test_token_counts_are_correct_with_more_samples_than_slots(server, solve):
    solution = solve("strategy=cot_sc", "strategy.samples=6", "model.thinking=false", "model.max_tokens=3")
    (call,) = solution.transcript
    assert [(completion.completion_tokens, completion.finish) for completion in call.completions] == [(3, "length")] * 6
    assert solution.usage.completion_tokens == 18
    assert solution.usage.prompt_tokens == count_tokens(server, call.request)
    assert solution.answer is None  # every completion was truncated


def test_reasoning_ends_at_the_budget_and_is_separated_from_the_answer(solve):
    solution = solve("strategy=cot", "model.thinking_tokens=4", "model.max_tokens=40", "model.temperature=0")
    ((completion,),) = (call.completions for call in solution.transcript)
    assert completion.reasoning and completion.text.strip()
    assert "think>" not in completion.reasoning + completion.text
    assert 0 < completion.reasoning_tokens < completion.completion_tokens


def test_steps_use_prefill_and_are_scored_by_logprobs(solve):
    search = ["strategy=bfs", "strategy.samples=1", "scorer=logprob", "budget.nodes=2"]
    greedy = ["model.thinking=false", "model.temperature=0", "model.max_tokens=60"]
    question = "Write a short letter to Anna."
    (completion,) = solve("strategy=cot", *greedy, "model.max_tokens=6", question=question).transcript[0].completions
    solution = solve(*search, *greedy, question=question)
    first, second = solution.graph[1:3]
    assert second.parents == (first,)
    assert first.thought == completion.text.partition("\n\n")[0] != second.thought
    assert all(0 < node.score < 1 for node in (first, second))
    continued = [call for call in solution.transcript if call.request.kind == "sample"][1]
    assert continued.request.prefix == first.thought + "\n\n"
    assert first.thought not in continued.completions[0].text  # this build echoes the prefill


class CancelAfterFiveTokens(Strategy):
    async def __call__(self, search):
        async with search.stream() as stream:
            stream.start(3)
            assert await stream.next(until=5) is None
        return search.root


def test_cancellation_stops_generation(server, solve):
    settings = ["model.max_tokens=900", "model.extra_body={ignore_eos:true}"]
    assert solve(*settings, strategy=CancelAfterFiveTokens()).usage.completion_tokens == 15
    deadline = time.monotonic() + 20
    while any(slot["is_processing"] for slot in get_slots(server)) and time.monotonic() < deadline:
        time.sleep(0.1)
    slots = get_slots(server)
    assert not any(slot["is_processing"] for slot in slots)
    assert 5 < max(token["n_decoded"] for slot in slots for token in slot.get("next_token", ())) < 200


def get_slots(server):
    with urllib.request.urlopen(server.url.removesuffix("v1") + "slots") as response:
        return json.load(response)


def test_min_thinking_tokens_continues_the_reasoning(solve):
    settings = ["model.temperature=0", "model.min_thinking_tokens=40", "model.max_tokens=40"]
    solution = solve("strategy=cot", *settings, question="Hello!")
    first, second, *_ = solution.transcript
    assert second.request.reasoning_prefix == f"{first.completions[0].reasoning}\nWait"
    assert solution.submitted.reasoning.count(second.request.reasoning_prefix) == 1
    assert solution.submitted.reasoning_tokens > first.completions[0].reasoning_tokens
