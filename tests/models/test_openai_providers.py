"""Tests the request path against the documented and reported behaviour of real providers."""

import asyncio
import json
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web
from gateways import (
    EchoBackend,
    create_openai_backend,
    get_texts,
    make_request,
    make_requests,
    send_request,
    send_requests,
)
from loopback import Loopback, ReasoningCompletion, make_error_response

from tot_bench.core import Backend, Completion, RequestFailed, Token, UserError
from tot_bench.core.model import Limits
from tot_bench.models import cache_database, connection, retry
from tot_bench.models.cache import compute_digest
from tot_bench.models.client import Gateway
from tot_bench.models.faults import Fault


@pytest.fixture(autouse=True)
def _shorten_backoff(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.001)


def generate_words(prompt, rng):
    return "w " * rng.randint(1, 50)


@pytest.mark.parametrize(("status", "limit", "reasoning"), [(429, 30_000, 0), (429, 30_000, 5000), (413, 3000, 0)])
def test_request_above_the_tokens_per_minute_limit_is_split_or_reduced(status, limit, reasoning):
    def reject_large_request(number, body):
        requested = body.get("n", 1) * body["max_tokens"] + 3
        message = f"Request too large for test on tokens per min (TPM): Limit {limit}, Requested {requested}."
        return make_error_response(status, message, code="rate_limit_exceeded") if requested > limit else None

    with Loopback(error=reject_large_request, reasoning=reasoning) as server:
        _, outcomes = send_requests(create_openai_backend(server), make_requests(3, sample_indices=20))
        assert [[item.finish for item in completions] for completions in outcomes] == [["stop"] * 20] * 3
        assert server.completions == 60 + 1 and server.requests - server.num_responses <= 3 * 3
        with pytest.raises(UserError, match=r"Lower model\.max_tokens"):
            send_request(create_openai_backend(server, max_tokens=40_000), make_request(2))


def test_402_for_in_flight_requests_is_retried():
    def reject_in_flight(number, body):
        metadata = {"reason": "in_flight_budget_exhausted"}
        return (
            make_error_response(402, "Insufficient credits", metadata=metadata, headers={"Retry-After": "0"})
            if number < 4
            else None
        )

    with Loopback(error=reject_in_flight) as server:
        assert len(send_request(create_openai_backend(server), make_request())) == 1


@pytest.mark.parametrize(
    "message",
    [
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.",
    ],
)
def test_400_that_requires_higher_max_tokens_does_not_lower_it(message):
    with (
        Loopback(error=lambda number, body: make_error_response(400, message)) as server,
        pytest.raises(UserError, match="Raise"),
    ):
        send_request(create_openai_backend(server), make_request())
    assert [body["max_tokens"] for body in server.bodies] == [32_768]


def test_truncated_reasoning_reported_as_an_error_is_a_truncated_completion():
    message = "Could not finish the message because max_tokens or model output limit was reached."
    with Loopback(error=lambda number, body: make_error_response(400, message)) as server:
        completions = send_request(create_openai_backend(server, max_tokens=100), make_request(2))
    assert [(item.finish, item.completion_tokens) for item in completions] == [("length", 100)] * 2


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("max_tokens is too large: 32768. This model supports at most 16384 completion tokens.", 16_384),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("This model's maximum context length is 32,768 tokens. However, you requested 32771 tokens.", 32_635),
    ],
)
def test_default_max_tokens_is_lowered_only_as_far_as_required(message, expected):
    with Loopback(
        error=lambda number, body: make_error_response(400, message) if body["max_tokens"] > expected else None
    ) as server:
        send_requests(create_openai_backend(server, concurrency=1), make_requests(3))
    assert [body["max_tokens"] for body in server.bodies] == [32_768, *[expected] * 3]


def test_upstream_error_message_is_parsed_and_shown():
    def reject(number, body):
        message = "temperature is not supported" if "temperature" in body else "Your organization must be verified"
        return make_error_response(
            400, "Provider returned error", metadata={"raw": json.dumps({"error": {"message": message}})}
        )

    with Loopback(error=reject) as server, pytest.raises(UserError, match="Your organization must be verified"):
        send_request(create_openai_backend(server), make_request())


def test_long_queue_at_a_healthy_server_does_not_time_out():
    with Loopback(slots=4, latency=0.1) as server:
        _, outcomes = send_requests(create_openai_backend(server, max_tokens=9, timeout=2.5), make_requests(128))
    assert all(isinstance(item, list) for item in outcomes) and server.requests == 128


def test_active_stream_may_outlast_the_timeout():
    with Loopback(lambda prompt, rng: "w " * 50, num_chunks=30, chunk_interval_seconds=0.1) as server:
        assert (
            get_texts(send_request(create_openai_backend(server, timeout=2.5), make_request())) == ["w " * 50]
            and server.requests == 1
        )


def test_streaming_is_enabled_after_a_dropped_connection():
    with Loopback(error=lambda number, body: None if body["stream"] else "drop") as server:
        send_requests(create_openai_backend(server, max_tokens=9, concurrency=1), make_requests(3))
    assert [body["stream"] for body in server.bodies] == [False, True, True, True]


def test_sockets_use_tcp_keepalive(monkeypatch):
    options, original = [], connection._create_keepalive_socket

    def create_socket(address):
        sock = original(address)
        options.append(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
        return sock

    monkeypatch.setattr(connection, "_create_keepalive_socket", create_socket)
    with Loopback() as server:
        send_request(create_openai_backend(server), make_request())
    assert options and all(options)


def test_interrupted_stream_is_retried():
    def interrupt_stream(number, body):
        event = {"choices": [{"delta": {"content": "Answer: 1"}}]}
        return (
            web.Response(text=f"data: {json.dumps(event)}\n\n", content_type="text/event-stream")
            if number < 2
            else None
        )

    with Loopback(lambda prompt, rng: "Answer: 18", error=interrupt_stream) as server:
        assert get_texts(send_request(create_openai_backend(server), make_request())) == ["Answer: 18"]


@pytest.mark.parametrize("quirk", ["ignores_stream", None])
def test_streaming_and_non_streaming_responses_are_equal(quirk):
    with Loopback(generate_words, quirks={"shows_reasoning", quirk} - {None}, reasoning=5) as server:
        assert send_request(create_openai_backend(server), make_request(4)) == send_request(
            create_openai_backend(server, max_tokens=99), make_request(4)
        )
    assert [body["stream"] for body in server.bodies] == [True, False]


def test_llama_cpp_token_counts_are_correct_for_any_n():
    with Loopback(generate_words, quirks={"counts_first_choice"}) as server:
        completions = send_request(create_openai_backend(server, dialect="llamacpp"), make_request(7))
        assert [item.completion_tokens for item in completions] == [len(item.text.split()) for item in completions]
        server.completion_tokens = 0
        completions = send_requests(
            create_openai_backend(server, concurrency=1, max_tokens=99), make_requests(2, sample_indices=7)
        )[1]  # with a different provider
    assert sum(item.completion_tokens for batch in completions for item in batch) == server.completion_tokens


def test_a_stream_in_which_llama_cpp_counts_each_choice_is_summed():
    events = []
    for index, text in enumerate(["a", "a b c d e"]):
        tokens = len(text.split())
        events.append({"choices": [{"index": index, "delta": {"content": text}, "finish_reason": "stop"}]})
        events.append({"usage": {"prompt_tokens": 3, "completion_tokens": tokens}, "timings": {"predicted_n": tokens}})
    stream = web.Response(text="".join(f"data: {json.dumps(e)}\n\n" for e in events), content_type="text/event-stream")
    with Loopback(error=stream) as server:
        assert [item.completion_tokens for item in send_request(create_openai_backend(server), make_request(2))] == [
            1,
            5,
        ]


def test_rejected_large_n_does_not_affect_smaller_requests():
    with Loopback(quirks={"two_slots"}) as server:
        _, (large, small) = send_requests(
            create_openai_backend(server, concurrency=1), [make_request(9), make_request(2, example="b")]
        )
    assert all(item.separate for item in large) and not any(item.separate for item in small)


class Ollama(Loopback):
    """Imitates Ollama's native API, in a release that may or may not honour `truncate`."""

    honours_truncate = True

    async def _handle(self, request):
        if request.path != "/api/chat":
            return await super()._handle(request)
        self.bodies.append(body := await request.json())
        tokens = len(body["messages"][0]["content"].split())
        if tokens > 4096 and self.honours_truncate and not body["truncate"]:
            return web.json_response({"error": "the input length exceeds the context length"}, status=400)
        end = {"done": True, "done_reason": "stop", "prompt_eval_count": min(tokens, 4096), "eval_count": 2}
        events = [{"message": {"thinking": "hmm"}}, {"message": {"content": "yes"}}, end]
        return web.Response(text="\n".join(map(json.dumps, events)), content_type="application/x-ndjson")


def test_ollama_receives_sampling_filters_through_its_native_api():
    with Ollama() as server:
        model = create_openai_backend(
            server, dialect="ollama", top_k=0, thinking=True, extra_body={"options": {"num_ctx": 9}}
        )
        (completion,) = send_request(model, make_request())
    assert (completion.reasoning, completion.text, completion.completion_tokens) == ("hmm", "yes", 2)
    assert server.bodies[-1]["options"].items() >= {"top_k": 0, "num_ctx": 9}.items() and server.bodies[-1]["think"]


@pytest.mark.parametrize("mode", ["rejects", "truncates", "truncates behind a proxy"])
def test_prompt_that_ollama_would_truncate_is_an_error_with_a_hint(mode):
    truncation = {"usage": lambda usage: {"prompt_tokens": min(4096, usage["prompt_tokens"])}}
    with Loopback(**truncation) if "proxy" in mode else Ollama() as server:
        server.honours_truncate = mode == "rejects"
        _, (long, short) = send_requests(
            create_openai_backend(server, dialect="ollama"), [make_request(prompt="w " * 5000), make_request()]
        )
    assert isinstance(long, RequestFailed) and "OLLAMA_CONTEXT_LENGTH" in str(long) and len(short) == 1


def test_custom_backend_gets_rate_limiting_and_retries():
    load = {"now": 0, "peak": 0, "calls": 0}

    class Flaky(Backend):
        @property
        def limits(self):
            return Limits(concurrency=3, timeout=1)

        async def complete(self, request):
            load.update(calls=load["calls"] + 1, now=load["now"] + 1, peak=max(load["peak"], load["now"] + 1))
            number = load["calls"]
            try:
                await asyncio.sleep(99 if number == 2 else 0.001)
            finally:
                load["now"] -= 1
            if number % 5 == 0:
                raise Fault("broken", "try again")
            return [Completion("fine", 1, 1)]

    assert list(map(get_texts, send_requests(Flaky(), make_requests(20))[1])) == [["fine"]] * 20 and load["peak"] == 3


@pytest.mark.parametrize("text", ["é🌳", "half a character: \ud83c"])
@pytest.mark.parametrize("number", [float, np.float32, np.float64])
def test_any_text_and_any_number_is_stored(tmp_path, text, number):
    unusual = Completion(text, 1, 1, logprobs=(Token("a", number("-inf")),), rewards=(number(0.25), number(2**-60)))

    class Odd(EchoBackend):
        async def complete(self, request):
            return [unusual]

    send_request(Odd(), make_request(), tmp_path)
    Odd.complete = None
    assert send_request(Odd(), make_request(), tmp_path) == [unusual]


def test_every_completion_field_is_cached_and_long_text_is_compressed(tmp_path):
    text = "".join(f"So the sum of {number} and {number + 7} is {2 * number + 7}.\n" for number in range(9000))
    logprobs = (Token("a", -0.5, (("a", -0.5), ("b", -1.0))),)
    full = Completion(text, 9, 8, 7, "length", True, 0.0, "hm", 3, 2, logprobs, (0.25, 1.0), "name", "print")

    class Full(EchoBackend):
        async def complete(self, request):
            return [full]

    send_request(Full(), make_request(), tmp_path)
    Full.complete = None
    assert send_request(Full(), make_request(), tmp_path) == [full]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.sqlite")) < len(text) / 2


@pytest.mark.parametrize("preset", [{}, {"dialect": "vllm", "top_p": 1, "top_k": 0, "min_p": 0}])
def test_untruncated_samples_of_cache_format_1_are_reused(tmp_path, preset):
    """Write a cache file in the first release's format, and read it."""
    with Loopback(lambda prompt, rng: ReasoningCompletion(9, "new")) as server:
        model, requested = create_openai_backend(server, **preset), make_request(2)
        key = compute_digest([compute_digest(model.identity()).hex(), requested.prompt, [0.7, None], 0, "", "", None])
        (tmp_path / "draws").mkdir()
        with closing(sqlite3.connect(tmp_path / "draws" / f"{socket.gethostname()}.sqlite")) as file, file:
            file.execute("CREATE TABLE draws (key, draw, reply, checksum, PRIMARY KEY (key, draw))")
            file.execute("PRAGMA user_version = 1")
            for sample_index, finish in enumerate(["stop", "length"]):
                row = json.dumps({"text": "<think>hm</think>old", "completion_tokens": 5, "finish": finish}).encode()
                file.execute(
                    "INSERT INTO draws VALUES (?, ?, ?, ?)",
                    [key, sample_index, row, cache_database._compute_checksum(key, sample_index, row)],
                )
        for _ in range(2):
            completions = send_request(model, requested, tmp_path)
            assert (
                get_texts(completions) == ["old", "new"]
                and completions[0].reasoning == "hm"
                and server.completions == 1
            )
        assert get_texts(send_request(model.model_copy(update={"top_k": 20}), requested, tmp_path)) == ["new"] * 2


def test_all_of_the_sampling_and_the_shape_of_a_request_are_in_the_key():
    changes = [{"top_p": 0.5}, {"top_k": 5}, {"min_p": 0.1}, {"stop": ("x",)}, {"logprobs": 0}, {"thinking": False}]
    changes += [{}, {"reasoning_effort": "low"}, {"thinking_tokens": 5}]
    base = make_request()
    requested = [replace(base, sampling=replace(base.sampling, **change)) for change in changes]
    requested += [replace(base, prefix="three"), replace(base, chat=(("user", base.prompt),))]

    async def run():
        async with Gateway(None) as gateway:
            return {(await gateway.create_client(EchoBackend()).complete(item))[0].text for item in requested}

    assert len(asyncio.run(run())) == len(requested)
