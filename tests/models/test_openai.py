import asyncio
import json
import subprocess
import sys
import time

import pytest
from aiohttp import web
from gateways import (
    complete_request,
    create_openai_backend,
    get_texts,
    make_request,
    make_requests,
    send_request,
    send_requests,
)
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from loopback import Loopback, make_error_response

from tot_bench.core import Price, RequestFailed, UserError
from tot_bench.core.usage import allocate_proportionally
from tot_bench.models.client import Gateway
from tot_bench.models.openai import OpenAI

KEY = "sk-test-0123456789"


@pytest.mark.parametrize("quirk", ["ignores_n", "refuses_n", "refuses_n_with_500", "two_slots", "refuses_greedy_n"])
def test_without_n_samples_are_identical_and_metered_separately(quirk, caplog):
    caplog.set_level("INFO", "tot_bench.models")
    with Loopback() as reference, Loopback(quirks={quirk}) as server:
        _, expected = send_requests(create_openai_backend(reference, temperature=0), make_requests(6, sample_indices=5))
        gateway, results = send_requests(
            create_openai_backend(server, temperature=0), make_requests(6, sample_indices=5)
        )
    assert list(map(get_texts, results)) == list(map(get_texts, expected))
    assert len({completion.text for batch in results for completion in batch}) == server.completions == 30
    assert all(completion.separate for batch in results for completion in batch) and not expected[0][1].separate
    assert caplog.messages == gateway.adaptations and len(caplog.messages) == 1


def test_sample_indices_and_examples_never_share_a_seed(tmp_path):
    with Loopback() as server:
        send_request(create_openai_backend(server), make_request([1, 3]), tmp_path)
        _, results = send_requests(
            create_openai_backend(server),
            [make_request(6), make_request(6, seed=1), make_request(6, scope="b"), *make_requests(5, 6)],
            tmp_path,
        )
    assert len({completion.text for batch in results for completion in batch}) == server.completions == 48


def test_rejected_parameters_are_adapted_once_and_reported_on_cached_runs(tmp_path):
    quirks = {"refuses_n", "refuses_max_tokens", "refuses_temperature", "refuses_seed", "refuses_stop"}
    with Loopback(quirks=quirks) as server:
        cold, results = send_requests(
            create_openai_backend(server, concurrency=1), make_requests(4, sample_indices=2), tmp_path
        )
        warm, again = send_requests(create_openai_backend(server), make_requests(4, sample_indices=2), tmp_path)
    assert list(map(get_texts, results)) == list(map(get_texts, again))
    assert server.num_responses == 8 and server.requests <= 8 + 4 * 4
    assert server.bodies[-1].keys() == {"model", "messages", "stream", "stream_options", "max_completion_tokens"}
    assert len(cold.adaptations) == 4 and sorted(warm.adaptations) == sorted(cold.adaptations)


def test_rejection_at_one_temperature_does_not_affect_other_jobs():
    async def run(server):
        async with Gateway(None) as gateway:
            for temperature in (0, 1):
                await complete_request(gateway, create_openai_backend(server, temperature=temperature), make_request(3))

    with Loopback(quirks={"refuses_greedy_n", "refuses_temperature"}) as server:
        asyncio.run(run(server))
    assert (server.bodies[-1]["temperature"], server.bodies[-1]["n"]) == (1, 3)


@pytest.mark.parametrize(
    ("output", "text", "finish"),
    [(None, "", "stop"), ("", "", "stop"), ("a b c d", "a b", "length"), ((None, "content_filter"), "", "filtered")],
)
def test_empty_truncated_and_filtered_completions_have_the_correct_finish_reason(output, text, finish):
    with Loopback(lambda prompt, rng: output, quirks={"reads_only_max_tokens"}) as server:
        (completion,) = send_request(create_openai_backend(server, max_tokens=2), make_request())
    assert (completion.text, completion.finish) == (text, finish)


@pytest.mark.parametrize("dialect", ["other", "vllm"])
@pytest.mark.parametrize("sample_count", [1, 3])
@pytest.mark.parametrize(
    ("word_count", "reasoning_tokens", "quirks", "expected"),
    [
        (50, 0, set(), "length"),
        (19, 0, set(), "stop"),
        (15, 10, set(), "length"),
        (15, 30, {"unbound_reasoning"}, "stop"),
        (50, 30, {"unbound_reasoning"}, "length"),
        (50, 0, {"refuses_max_tokens", "reads_only_max_tokens"}, "stop"),  # the limit is not applied
    ],
)
def test_reaching_max_tokens_is_truncation_even_if_reported_as_stop(
    dialect, sample_count, word_count, reasoning_tokens, quirks, expected
):
    quirks = quirks | {"reports_length_as_stop"}
    with Loopback(lambda prompt, rng: "word " * word_count, quirks=quirks, reasoning=reasoning_tokens) as server:
        completions = send_request(
            create_openai_backend(server, max_tokens=20, dialect=dialect), make_request(sample_count)
        )
    assert [completion.finish for completion in completions] == [expected] * sample_count


def test_only_the_choices_that_reach_max_tokens_are_truncated():
    word_counts = iter([50, 5, 50, 12])
    with Loopback(lambda prompt, rng: "word " * next(word_counts), quirks={"reports_length_as_stop"}) as server:
        completions = send_request(create_openai_backend(server, max_tokens=20), make_request(4))
    assert [completion.finish for completion in completions] == ["length", "stop", "length", "stop"]


@pytest.mark.parametrize("max_tokens", [1000, None])  # a JSON response, and a stream
@pytest.mark.parametrize("prompt_tokens", [0, None])
def test_reported_completion_tokens_are_kept_without_prompt_tokens(prompt_tokens, max_tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 400, "total_tokens": 400}
    with Loopback(usage=usage) as server:
        gateway, ((completion,),) = send_requests(
            create_openai_backend(server, max_tokens=max_tokens), [make_request()]
        )
    assert completion.completion_tokens == 400 and completion.prompt_tokens > 0
    assert "no prompt token count" in gateway.adaptations[0]


def test_zero_completion_tokens_for_a_nonempty_completion_are_estimated():
    with Loopback(usage={"completion_tokens": 0, "total_tokens": 3}) as server:
        (completion,) = send_request(create_openai_backend(server), make_request())
    assert completion.prompt_tokens == 3 and completion.completion_tokens > 0


def test_filtered_prompt_yields_filtered_completions():
    with Loopback(error="prompt_filtered") as server:
        assert [completion.finish for completion in send_request(create_openai_backend(server), make_request(2))] == [
            "filtered"
        ] * 2


def test_tokens_are_allocated_by_text_length():
    with Loopback(lambda prompt, rng: "word " * rng.randint(1, 50), reasoning=7) as server:
        results = send_request(create_openai_backend(server), make_request(5))
    assert [(completion.prompt_tokens, completion.reasoning_tokens) for completion in results] == [(3, 7)] * 5
    assert [completion.completion_tokens for completion in results] == [
        len(completion.text.split()) + 7 for completion in results
    ]


@given(st.integers(0, 10**6), st.lists(st.text(max_size=20), min_size=1, max_size=9))
def test_allocations_sum_to_the_total(total, texts):
    allocations = allocate_proportionally(total, [len(text) for text in texts])
    assert sum(allocations) == total and min(allocations) >= 0 and len(allocations) == len(texts)


def test_missing_usage_is_estimated_and_reported():
    with Loopback(quirks={"no_usage"}) as server:
        gateway, ((completion,),) = send_requests(create_openai_backend(server), [make_request()])
    assert completion.prompt_tokens > 0 < completion.completion_tokens and "estimated" in gateway.adaptations[0]


def test_reasoning_left_out_of_the_completion_count_is_metered():
    with Loopback(usage={"total_tokens": 105}) as server:
        (completion,) = send_request(create_openai_backend(server), make_request())
    assert (completion.completion_tokens, completion.reasoning_tokens) == (102, 100)


@pytest.mark.parametrize("quirks", [set(), {"shows_reasoning"}])
def test_default_max_tokens_fits_a_reasoning_model(quirks):
    price = Price(input=1, output=1)
    with Loopback(quirks=quirks, reasoning=20_000) as server:
        gateway, results = send_requests(create_openai_backend(server, concurrency=1, price=price), make_requests(3))
    assert all(
        completion.finish == "stop" and completion.reasoning_tokens == pytest.approx(20_000, abs=9)
        for (completion,) in results
    )
    assert server.num_responses == 3
    assert gateway.billed_cost.usd == pytest.approx(price.compute_cost(server.prompt_tokens, server.completion_tokens))


def test_explicit_max_tokens_is_kept():
    with Loopback(reasoning=500) as server:
        (completion,) = send_request(create_openai_backend(server, max_tokens=100), make_request())
    assert (completion.text, completion.finish, completion.completion_tokens) == ("", "length", 100)


def test_default_max_tokens_shrinks_to_the_context_and_only_the_oversized_prompt_fails():
    with Loopback(context=2000) as server:
        gateway, (long, short) = send_requests(
            create_openai_backend(server), [make_request(prompt="word " * 3000), make_request()]
        )
    assert isinstance(long, RequestFailed) and "context length" in str(long)
    assert short[0].finish == "stop" and "lowered" in gateway.adaptations[0]


def test_content_may_come_in_parts():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "sure"}]
    with Loopback(
        error=web.json_response({"choices": [{"message": {"content": parts}, "finish_reason": "stop"}]})
    ) as server:
        assert get_texts(send_request(create_openai_backend(server), make_request())) == ["sure"]


def test_it_works_without_a_gateway():
    async def run(model):
        try:
            return await model.complete(make_request(3))
        finally:
            await model.close()

    with Loopback(quirks={"ignores_n"}) as server:
        assert len(set(get_texts(asyncio.run(run(create_openai_backend(server, extra_body={"top_p": 0.5})))))) == 3
    assert server.bodies[0]["top_p"] == 0.5


def test_openai_variables_go_to_their_own_host_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-test")
    with Loopback() as own_server, Loopback() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", own_server.url)
        for server in (own_server, other):
            send_request(create_openai_backend(server), make_request())
    assert (own_server.headers[0]["Authorization"], own_server.headers[0]["OpenAI-Organization"]) == (
        f"Bearer {KEY}",
        "org-test",
    )
    assert not {"authorization", "openai-organization"} & {name.lower() for name in other.headers[0]}


def test_a_key_reaches_no_file_log_or_error(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    caplog.set_level("DEBUG")
    with Loopback(key=KEY) as server:
        model = create_openai_backend(server, api_key_env="MY_KEY")
        send_request(model, make_request(), tmp_path)
        server.key = "another"
        with pytest.raises(UserError, match="Check the key in MY_KEY") as caught:
            send_request(model, make_request(2), tmp_path)
    files = [path.read_bytes().decode(errors="replace") for path in tmp_path.rglob("*.sqlite*")]
    assert KEY not in json.dumps([str(caught.value), caplog.text, repr(model), model.identity(), files])


def test_redacting_a_short_key_keeps_errors_parseable(monkeypatch):
    monkeypatch.setenv("MY_KEY", "x")
    with Loopback(quirks={"refuses_max_tokens"}) as server:
        send_request(create_openai_backend(server, api_key_env="MY_KEY"), make_request())
    assert "max_completion_tokens" in server.bodies[-1]


def test_a_redirect_is_not_followed():
    with Loopback() as target:
        redirect = make_error_response(307, "Moved", headers={"Location": f"{target.url}/chat/completions"})
        with Loopback(error=redirect) as server, pytest.raises(UserError, match=r"model\.base_url"):
            send_request(create_openai_backend(server), make_request())
    assert target.requests == 0


@pytest.mark.parametrize("api_key_env", [None, "OTHER_KEY"])
def test_no_openai_variable_reaches_another_host(monkeypatch, api_key_env):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private")
    monkeypatch.setenv("OTHER_KEY", KEY)
    with Loopback() as server:
        send_request(create_openai_backend(server, api_key_env=api_key_env), make_request())
    (headers,) = server.headers
    assert "private" not in str(headers)
    assert headers.get("Authorization") == (f"Bearer {KEY}" if api_key_env else None)


def test_a_slow_sdk_import_does_not_count_against_the_timeout(monkeypatch):
    monkeypatch.setattr(OpenAI, "require_api_key", lambda self: time.sleep(1.1))  # runs just before the import
    with Loopback() as server:
        assert len(send_request(create_openai_backend(server, timeout=1, retries=0), make_request())) == 1


def test_the_sdk_is_not_imported_before_the_first_request():
    program = (
        "import sys, tot_bench.runner.scheduler; from tot_bench.models.openai import OpenAI;"
        "OpenAI(name='test').check(); assert 'openai' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_cookies_are_not_sent_back():
    def set_cookie(request_number, body):
        return (
            make_error_response(500, "Try again", headers={"Set-Cookie": "replica=1"}) if request_number == 1 else None
        )

    with Loopback(error=set_cookie) as server:
        send_request(create_openai_backend(server), make_request())
    assert server.requests == 2 and "Cookie" not in server.headers[1]


def test_a_request_may_hold_a_lone_surrogate():
    with Loopback() as server:
        send_request(create_openai_backend(server), make_request(prompt="half \ud83c"))
    assert server.bodies[0]["messages"][-1]["content"] == "half \ud83c"


def test_a_known_provider_needs_a_key_only_to_send():
    model = OpenAI(name="gpt-4")
    model.check()
    with pytest.raises(UserError, match="Set OPENAI_API_KEY"):
        model.require_api_key()


@pytest.mark.parametrize(
    "settings",
    [
        {"name": None},
        {"base_url": "localhost:8000"},
        {"base_url": "http://localhost:port/v1"},
        {"base_url": f"http://me:{KEY}@localhost/v1"},
        {"base_url": f"http://localhost/v1?key={KEY}"},
        {"api_key_env": KEY},
        {"extra_body": {"n": 3}},
    ],
)
def test_invalid_settings_are_rejected_without_echoing_them(settings):
    with pytest.raises(UserError, match=f"model.{next(iter(settings))}") as caught:
        OpenAI(**{"name": "test", **settings}).check()
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("preset", "url", "key", "remote"),
    [
        ("openai", "https://api.openai.com/v1", "OPENAI_API_KEY", True),
        ("vllm", "http://localhost:8000/v1", "VLLM_API_KEY", False),
        ("ollama", "http://localhost:11434/v1", "OLLAMA_API_KEY", False),
        ("llamacpp", "http://localhost:8080/v1", "LLAMA_API_KEY", False),
        ("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", True),
        ("azure", "https://example.openai.azure.com/openai/v1", "AZURE_OPENAI_API_KEY", True),
    ],
)
def test_presets(monkeypatch, preset, url, key, remote):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://example.openai.azure.com/")
    with initialize_config_module("tot_bench.conf", version_base=None):
        model = instantiate(compose("config", [f"model={preset}", "model.name=test"]).model, _convert_="all")
    model.check()
    assert (model.base_url, model.api_key_variable, model.is_remote) == (url, key, remote)


def test_environment_proxy_is_used_for_remote_hosts_only(monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with Loopback() as proxy, Loopback() as own_server:
        monkeypatch.setenv("http_proxy", f"http://me:secret@127.0.0.1:{proxy.port}")
        send_request(OpenAI(name="test", base_url="http://model.invalid/v1"), make_request())
        send_request(create_openai_backend(own_server), make_request())
    assert (proxy.requests, own_server.requests) == (1, 1)
    assert proxy.headers[0]["Host"] == "model.invalid"
    assert "Proxy-Authorization" in proxy.headers[0] and "Proxy-Authorization" not in own_server.headers[0]
