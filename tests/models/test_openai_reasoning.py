"""Tests reasoning models: unbiased samples, reasoning separated from the answer, and verified reasoning settings."""

import asyncio
from dataclasses import replace

import pytest
from gateways import (
    EchoBackend,
    complete_request,
    create_openai_backend,
    get_texts,
    make_request,
    make_requests,
    send_request,
    send_requests,
)
from loopback import REASONING_FORMAT_QUIRKS, Loopback, ReasoningCompletion, make_error_response

from tot_bench.core import Budget, Price, RequestFailed, Sampling, Token, UserError
from tot_bench.core.parsing import REASONING_BUDGET_MESSAGE
from tot_bench.core.request import Message
from tot_bench.models import retry
from tot_bench.models.client import Gateway
from tot_bench.models.function import Function
from tot_bench.models.openai import OpenAI
from tot_bench.models.rate_limit import EPISODE_PRIORITY

REASONING_FORMATS = [
    set(),
    {"shows_reasoning"},
    {"think_tags"},
    {"opened_thought"},
]  # hidden, separate, and inline twice


def make_coin_flip(short_reasoning):
    return lambda prompt, rng: (
        ReasoningCompletion(6000, "correct")
        if rng.random() < 0.5
        else ReasoningCompletion(short_reasoning, "incorrect")
    )


def run_with_binding(backend, action, cache_dir=None):
    async def run():
        async with Gateway(cache_dir) as gateway:
            return await action(gateway.bind_model(backend, None, None))

    return asyncio.run(run())


@pytest.mark.parametrize("quirks", REASONING_FORMATS)
@pytest.mark.parametrize("short_reasoning", [0, 20])
def test_fair_coin_scores_half_and_no_sample_is_discarded(tmp_path, quirks, short_reasoning):
    with Loopback(make_coin_flip(short_reasoning), quirks={"ignores_seed", *quirks}) as server:
        model = create_openai_backend(server, concurrency=8)
        cold, warm = (send_requests(model, make_requests(50, sample_indices=4), tmp_path)[1] for _ in range(2))
    answers = [text for batch in cold for text in get_texts(batch)]
    assert set(answers) == {"correct", "incorrect"} and answers.count("correct") == pytest.approx(100, abs=21)
    assert server.completions == 200 and warm == cold


@pytest.mark.parametrize("quirks", REASONING_FORMATS[1:3])
def test_cost_limit_completes_whole_votes_and_each_rerun_adds_more(tmp_path, quirks):
    async def vote(gateway, model, index):
        EPISODE_PRIORITY.set(index)
        return await complete_request(gateway, model, make_request(16, example=str(index)))

    async def run(model):
        async with Gateway(tmp_path, max_usd=5) as gateway:
            votes = await asyncio.gather(*(vote(gateway, model, n) for n in range(20)), return_exceptions=True)
        return sum(isinstance(item, list) for item in votes)

    with Loopback(quirks=quirks, reasoning=8000) as server:
        model = create_openai_backend(server, price=Price(input=2, output=8))
        assert [asyncio.run(run(model)) for _ in range(2)] == [4, 9]  # $1.02 a vote


def make_easy_then_hard_requests(hard_completion):
    """Return a `generate` function and 40 requests, of which only the last 10 are hard."""
    requests = [make_request(prompt="hard" if index >= 30 else "easy", example=str(index)) for index in range(40)]
    return lambda prompt, rng: hard_completion if prompt == "hard" else "done", requests


@pytest.mark.parametrize(
    "hard_completion", ["word " * 8000, ReasoningCompletion(8000, "done")], ids=["unmarked", "reasoning"]
)
@pytest.mark.parametrize("concurrency", [1, 512])
def test_late_long_completions_are_not_truncated_and_a_rerun_sends_nothing(tmp_path, hard_completion, concurrency):
    generate, requests = make_easy_then_hard_requests(hard_completion)
    with Loopback(generate) as server:
        cold, warm = (
            send_requests(create_openai_backend(server, concurrency=concurrency), requests, tmp_path)[1]
            for _ in range(2)
        )
    assert {item.finish for (item,) in cold} == {"stop"} and warm == cold and server.requests == 40


def test_default_max_tokens_is_stable_across_shards_and_cost_limits(tmp_path):
    with Loopback() as server:
        model = create_openai_backend(server, price=Price(input=2, output=8))
        send_requests(model, make_requests(2), tmp_path, max_usd=5, limit_fraction=1 / 4)
        send_requests(model, make_requests(4), tmp_path, max_usd=1)
    assert [body["max_tokens"] for body in server.bodies] == [32_768] * 4


def create_hosted_backend(server):
    return OpenAI(name="gpt-4.1", base_url=server.url, concurrency=1)


def test_hosted_non_reasoning_model_gets_low_max_tokens_and_truncation_is_reported(tmp_path):
    generate, requests = make_easy_then_hard_requests("word " * 8000)
    with Loopback(generate) as server:
        for _ in range(2):
            gateway, _ = send_requests(create_hosted_backend(server), requests, tmp_path)
            assert "Set model.max_tokens" in gateway.adaptations[0]
    assert [body["max_tokens"] for body in server.bodies] == [64] + [4096] * 40


def test_raising_max_tokens_before_any_truncation_keeps_all_samples(tmp_path):
    generate, requests = make_easy_then_hard_requests(ReasoningCompletion(1000, "done"))
    with Loopback(generate) as server:
        cold, warm = (send_requests(create_hosted_backend(server), requests, tmp_path)[1] for _ in range(2))
    assert [body["max_tokens"] for body in server.bodies] == [64] + [4096] * 31 + [32_768] * 9
    assert list(map(get_texts, cold)) == list(map(get_texts, warm))


def test_samples_at_insufficient_max_tokens_are_not_mixed_with_later_ones(tmp_path):
    generate, requests = make_easy_then_hard_requests(ReasoningCompletion(6000, "done"))
    with Loopback(generate) as server:
        assert "Run the same command again" in str(
            send_requests(create_hosted_backend(server), requests, tmp_path)[1][-1]
        )
        server.completions = 0
        results = send_requests(create_hosted_backend(server), requests, tmp_path)[1]
    assert server.completions == 40 and {item.finish for (item,) in results} == {"stop"}


@pytest.mark.parametrize("quirk", REASONING_FORMAT_QUIRKS)
@pytest.mark.parametrize("max_tokens", [None, 200])  # streaming and non-streaming
def test_reasoning_is_separated_from_the_text(tmp_path, quirk, max_tokens):
    if quirk == "thinking_parts":
        max_tokens = 200
    with Loopback(lambda prompt, rng: "Answer: 4", quirks={quirk}, reasoning=30) as server:
        cold, warm = (
            send_request(create_openai_backend(server, max_tokens=max_tokens), make_request(2), tmp_path)
            for _ in range(2)
        )
    assert {(item.text, item.reasoning) for item in cold} == {("Answer: 4", "\n".join(["hmm"] * 30))}
    assert cold == warm and cold[0].reasoning_tokens == pytest.approx(30, abs=1) and server.requests == 1


@pytest.mark.parametrize("quirk", REASONING_FORMAT_QUIRKS)
def test_truncated_reasoning_is_never_text_regardless_of_request_order(tmp_path, quirk):
    with Loopback(lambda prompt, rng: ReasoningCompletion(500, "Answer: 4"), quirks={quirk}) as server:
        (cold,) = send_request(create_openai_backend(server, max_tokens=50), make_request(), tmp_path)
    (warm,) = send_request(create_openai_backend(server, max_tokens=50), make_request(), tmp_path)
    assert (cold.text, cold.finish, cold.reasoning_tokens) == ("", "length", 50) and warm == cold
    assert server.requests == 1 + (quirk == "opened_thought")


def test_truncated_completion_of_a_non_reasoning_model_stays_text():
    with Loopback(lambda prompt, rng: "a b c d") as server:
        assert get_texts(send_request(create_openai_backend(server, max_tokens=2), make_request())) == ["a b"]


@pytest.mark.parametrize("finish", ["abort", "insufficient_system_resource", "error", "novel", None])
@pytest.mark.parametrize("max_tokens", [None, 200])
def test_abnormal_finish_is_billed_and_retried_but_never_cached(tmp_path, monkeypatch, finish, max_tokens):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.001)
    price = Price(input=1, output=1)
    with Loopback(lambda prompt, rng: ("Answer: 14", finish)) as server:
        model = create_openai_backend(server, retries=1, price=price, max_tokens=max_tokens)
        gateway, (outcome,) = send_requests(model, [make_request(2)], tmp_path)
        assert isinstance(outcome, RequestFailed) and str(finish or "null") in str(outcome) and server.requests == 2
        assert gateway.billed_cost.usd == pytest.approx(
            price.compute_cost(server.prompt_tokens, server.completion_tokens)
        )
        finish_reasons = iter(["stop", finish, "stop", "stop"])
        server.generate = lambda prompt, rng: ("Answer: 18", next(finish_reasons))
        assert get_texts(send_request(model, make_request(3), tmp_path)) == ["Answer: 18"] * 3


def test_another_model_under_the_same_name_is_not_mixed_with_the_first(tmp_path):
    def get_answers(count):
        outcomes = send_requests(create_openai_backend(server), make_requests(count), tmp_path)[1]
        return {item[0].text if isinstance(item, list) else str(item) for item in outcomes}

    with Loopback(lambda prompt, rng: server.fields["model"], fields={"model": "weak"}) as server:
        assert get_answers(5) == {"weak"}
        server.fields["model"] = "strong"
        (message,) = get_answers(10) - {"weak"}
        assert "'strong'" in message and "'weak'" in message
        assert get_answers(10) == {"strong"}
        server.fields["model"], server.requests = "weak", 0
        assert get_texts(send_request(create_openai_backend(server), make_request(example="new"), tmp_path)) == ["weak"]
        assert get_answers(5) == {"weak"} and server.requests == 1


def test_changed_fingerprint_is_only_reported(tmp_path):
    with Loopback(fields={"system_fingerprint": "a"}) as server:
        send_request(create_openai_backend(server), make_request(), tmp_path)
        server.fields["system_fingerprint"] = "b"
        gateway, (results,) = send_requests(create_openai_backend(server), [make_request(2)], tmp_path)
    assert [(item.model, item.fingerprint) for item in results] == [("test", "a"), ("test", "b")]
    assert "fingerprint" in gateway.adaptations[0]


@pytest.mark.parametrize(
    ("dialect", "settings", "fields"),
    [
        (
            "llamacpp",
            {"thinking_tokens": 99},
            {"thinking_budget_tokens": 99, "reasoning_budget_message": REASONING_BUDGET_MESSAGE},
        ),
        ("llamacpp", {"top_p": 1, "top_k": 0, "min_p": 0}, {"top_p": 1, "top_k": 0, "min_p": 0}),
        ("vllm", {"thinking_tokens": 99, "top_k": 0}, {"thinking_token_budget": 99, "top_k": -1, "max_tokens": 4195}),
        ("vllm", {"thinking": False}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
        ("openai", {"reasoning_effort": "low"}, {"reasoning_effort": "low", "max_tokens": 32_768}),
        ("openrouter", {"thinking_tokens": 99}, {"reasoning": {"max_tokens": 99}}),
        ("openrouter", {"reasoning_effort": "high"}, {"reasoning": {"effort": "high"}}),
        ("deepseek", {"thinking": True}, {"thinking": {"type": "enabled"}}),
        ("anthropic", {"thinking_tokens": 1024}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        ("vllm", {"top_p": 1, "extra_body": {"top_p": 0.5}}, {"top_p": 0.5}),
    ],
)
def test_settings_are_translated_for_each_server(dialect, settings, fields):
    with Loopback(quirks={"obeys_thinking", "shows_reasoning"}, reasoning=150) as server:
        model = create_openai_backend(server, dialect=dialect, **settings)
        model.check()
        send_request(model, make_request())
    assert server.bodies[-1].items() >= fields.items()


@pytest.mark.parametrize("quirks", REASONING_FORMATS)
def test_a_budget_is_checked_once_with_one_short_request(tmp_path, quirks):
    with Loopback(quirks={"obeys_thinking", *quirks}, reasoning=900) as server:
        for budget in (100, 300):
            results = send_requests(
                create_openai_backend(server, dialect="vllm", thinking_tokens=budget), make_requests(5), tmp_path
            )[1]
            assert {item.completion_tokens for (item,) in results} == {budget + 2}
    assert server.requests == 11 and server.completion_tokens == 5 * 404 + 18


@pytest.mark.parametrize("quirks", REASONING_FORMATS)
@pytest.mark.parametrize(
    ("settings", "reasoning", "message"),
    [
        ({"thinking_tokens": 100}, 900, "model.thinking_tokens. Start vLLM with --reasoning-parser"),
        ({"thinking": False}, 300, "reasons even with model.thinking=false"),
        ({"thinking": True}, 0, "model.thinking would have no effect"),
    ],
)
def test_ignored_reasoning_setting_is_an_error_before_any_sample(quirks, settings, reasoning, message):
    with Loopback(quirks=quirks, reasoning=reasoning) as server:
        _, outcomes = send_requests(create_openai_backend(server, dialect="vllm", **settings), make_requests(9))
    assert all(isinstance(item, UserError) and message in str(item) for item in outcomes) and server.requests <= 2


def test_provider_that_ignores_the_budget_is_detected_from_completions():
    with Loopback(reasoning=5000) as server, pytest.raises(UserError, match="does not stop reasoning"):
        send_request(create_openai_backend(server, dialect="openrouter", thinking_tokens=1024), make_request())


def test_model_without_a_reasoning_toggle_accepts_thinking_false():
    def reject_reasoning_effort(request_number, body):
        return (
            make_error_response(400, "Unrecognized request argument: reasoning_effort")
            if "reasoning_effort" in body
            else None
        )

    with Loopback(error=reject_reasoning_effort) as server:
        assert len(send_request(create_openai_backend(server, dialect="openai", thinking=False), make_request())) == 1
        with pytest.raises(UserError, match="reasoning_effort"):
            send_request(create_openai_backend(server, dialect="openai", thinking=True), make_request())


@pytest.mark.parametrize(
    ("backend", "setting"),
    [
        (OpenAI(name="gpt-5", thinking_tokens=100), "thinking_tokens"),
        (OpenAI(name="gpt-5", top_k=20), "top_k"),
        (OpenAI(name="x", dialect="ollama", thinking_tokens=100), "thinking_tokens"),
        (EchoBackend(thinking=True), "thinking"),
        (Function(function=str.upper, reasoning_effort="low"), "reasoning_effort"),
    ],
)
def test_unsupported_setting_fails_validation(backend, setting):
    with pytest.raises(UserError, match=f"model.{setting}"):
        Gateway(None).validate_backend(backend, Budget())


def test_reasoning_of_a_function_backend_is_separated():
    (completion,) = send_request(Function(function=lambda prompt: "<think>Maybe 14</think>18"), make_request())
    assert (completion.reasoning, completion.text) == ("Maybe 14", "18")


@pytest.mark.parametrize(
    ("dialect", "settings", "reasoning", "text", "expected"),
    [
        ("llamacpp", {"thinking": False}, 9, "Next", True),
        ("llamacpp", {}, 0, "Next", True),
        ("llamacpp", {}, 9, "Next", False),
        ("llamacpp", {"thinking_tokens": 50}, 9, "Next", False),
        ("vllm", {"thinking": False}, 9, "Next", True),
        ("vllm", {"thinking": False}, 9, "\n\nNext", False),  # its template trimmed the blank line
        ("ollama", {"thinking": False}, 0, "Next", False),
        (None, {}, 0, "Next", False),
    ],
)
def test_prefill_is_supported_only_without_reasoning(tmp_path, dialect, settings, reasoning, text, expected):
    with Loopback(lambda prompt, rng: text, quirks={"obeys_thinking", "think_tags"}, reasoning=reasoning) as server:
        model = create_openai_backend(server, dialect=dialect, **settings)
        assert run_with_binding(model, lambda binding: binding.can_continue(), tmp_path) is expected
    assert (
        run_with_binding(model, lambda binding: binding.can_continue(), tmp_path) is expected and server.requests <= 1
    )


def test_prefill_support_does_not_depend_on_earlier_completions(tmp_path):
    generate, requests = make_easy_then_hard_requests(ReasoningCompletion(50, "done"))
    with Loopback(generate, quirks={"think_tags"}) as server:
        model = create_openai_backend(server, dialect="llamacpp")
        send_requests(model, requests[-1:], tmp_path)
        assert [
            run_with_binding(model, lambda binding: binding.can_continue(), cache) for cache in (tmp_path, None)
        ] == [True, True]


@pytest.mark.parametrize("quirks", [set(), {"repeats_prefix"}, {"refuses_stop"}])
def test_completion_continues_the_prefill_up_to_the_stop_string(quirks):
    chat = (Message("system", "Be brief."), Message("user", "Add."))
    request = make_request(chat=chat, prefix="One.\n\n", sampling=Sampling(stop=("\n\n",)))
    with Loopback(lambda prompt, rng: "Two.\n\nThree.", quirks=quirks) as server:
        results = run_with_binding(
            create_openai_backend(server, dialect="llamacpp"), lambda binding: binding.model.complete(request)
        )
    body = server.bodies[0]
    assert get_texts(results) == ["Two."] and body["continue_final_message"] and body["stop"] == ["\n\n"]
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "Add.", "One.\n\n"]


def test_logprobs_are_cached_and_a_server_without_them_is_an_error(tmp_path):
    def sample():
        request = replace(make_request(), sampling=Sampling(logprobs=1))
        return run_with_binding(
            create_openai_backend(server), lambda binding: binding.model.complete(request), tmp_path
        )

    with Loopback(lambda prompt, rng: "yes") as server:
        for server.quirks in [set(), {"refuses_stop"}]:
            with pytest.raises(UserError):
                sample()
        server.quirks = {"gives_logprobs"}
        cold = sample()
    assert cold[0].logprobs == (Token("yes", -0.5, (("yes", -0.5),)),) and sample() == cold
