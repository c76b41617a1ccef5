"""The cost limit and the billed cost, checked against the server's own token counts."""

import asyncio
from datetime import UTC, datetime

import pytest
from gateways import (
    EchoBackend,
    complete_request,
    create_openai_backend,
    echo_calls,
    make_request,
    make_requests,
    send_request,
    send_requests,
)
from loopback import Loopback, ReasoningCompletion, fail_every, make_error_response

from tot_bench.core import Backend, Budget, CapReached, Completion, Price, UserError
from tot_bench.core.usage import TokenCounts
from tot_bench.models import pricing, retry
from tot_bench.models.client import Gateway
from tot_bench.models.cost_limit import Cost, CostLimit, Reservation
from tot_bench.models.openai import OpenAI
from tot_bench.models.rate_limit import create_priority

GPT4 = Price(input=30, output=60)
GPT41 = Price(input=2, output=8, cached=0.5)


@pytest.fixture(autouse=True)
def _shorten_delays(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.001)


class Remote(EchoBackend):
    @property
    def is_remote(self):
        return True


def compute_server_cost(server, price=GPT4):
    return price.compute_cost(server.prompt_tokens, server.completion_tokens)


def make_word_generator(count):
    return lambda prompt, rng: "w " * count


def compute_gpt41_cost(usage):
    return GPT41.compute_cost(usage["prompt_tokens"], usage["completion_tokens"])


@pytest.mark.parametrize("quirks", [set(), {"ignores_n"}])
def test_max_usd_holds_when_every_completion_reaches_max_tokens(tmp_path, quirks):
    with Loopback(lambda prompt, rng: ReasoningCompletion(2000, "late"), quirks=quirks) as server:
        model = create_openai_backend(server, price=GPT4, max_tokens=1000)
        gateway, outcomes = send_requests(model, make_requests(20, sample_indices=3), tmp_path, max_usd=1)
        assert 1 - 0.07 < compute_server_cost(server) <= 1  # short by less than one sample's maximum cost
        assert gateway.billed_cost.usd == pytest.approx(compute_server_cost(server))
        assert {type(item) for item in outcomes} == {list, CapReached} and "max_usd allows $1.00," in str(outcomes[-1])

        _, warm = send_requests(model, make_requests(20, sample_indices=3), tmp_path, max_usd=0)
        assert list(map(type, warm)) == list(map(type, outcomes))
        send_requests(model, make_requests(20, sample_indices=3), tmp_path, max_usd=100)
        assert server.completions == 60


@pytest.mark.parametrize("name", ["gpt-4.1", "openai/gpt-4.1", "azure/gpt-4.1-2025-04-14"])
def test_max_usd_holds_for_a_hosted_model_behind_a_loopback_proxy(name):
    with Loopback(make_word_generator(3000)) as server:
        gateway, _ = send_requests(
            OpenAI(name=name, base_url=server.url), make_requests(40, sample_indices=10), max_usd=5
        )
    assert 4.7 < compute_server_cost(server, GPT41) <= 5 and gateway.billed_cost.usd == pytest.approx(
        compute_server_cost(server, GPT41)
    )


@pytest.mark.parametrize(
    "server_settings", [{"usage": lambda usage: {"cost": compute_gpt41_cost(usage)}}, {"fields": {"model": "gpt-4.1"}}]
)
def test_max_usd_holds_for_an_alias_once_the_proxy_reports_a_cost(server_settings):
    with Loopback(make_word_generator(1000), latency=0.01, counts_price_probe=True, **server_settings) as server:
        gateway, _ = send_requests(create_openai_backend(server), make_requests(100, sample_indices=8), max_usd=2)
    assert 1.5 < compute_server_cost(server, GPT41) <= 2 and gateway.billed_cost.usd == pytest.approx(
        compute_server_cost(server, GPT41)
    )


def start_proxy(cost_location, price, **settings):
    """Start a proxy that reports costs at `price`, in every response body or in a header of non-streamed ones."""

    def report_cost(usage):
        return {"cost": price.compute_cost(usage["prompt_tokens"], usage["completion_tokens"])}

    reporting = {"usage": report_cost} if cost_location == "body" else {"litellm_price": price}
    return Loopback(counts_price_probe=True, **reporting, **settings)


@pytest.mark.parametrize("cost_location", ["body", "header"])
@pytest.mark.parametrize(
    ("output_price", "max_tokens", "min_usd"), [(15, None, 3), (75, None, 1), (600, 1000, 3), (600, None, 0)]
)
def test_max_usd_holds_for_a_proxy_alias_with_64_samples(cost_location, output_price, max_tokens, min_usd):
    price = Price(input=output_price / 4, output=output_price)
    with start_proxy(cost_location, price, reasoning=16_000) as server:
        gateway, outcomes = send_requests(
            create_openai_backend(server, max_tokens=max_tokens), make_requests(4, sample_indices=64), max_usd=5
        )
    assert (
        min_usd
        < compute_server_cost(server, price)
        <= min(5, gateway.billed_cost.usd + gateway.billed_cost.unconfirmed_usd + 1e-9)
    )
    assert isinstance(outcomes[-1], CapReached) and server.bodies[0]["max_tokens"] == 64


@pytest.mark.parametrize("previous_output_price", [0, 0.4])
def test_max_usd_holds_when_an_alias_is_routed_to_a_more_expensive_model(tmp_path, previous_output_price):
    for seed, price in enumerate([Price(input=0, output=previous_output_price), GPT4]):
        with start_proxy("body", price, reasoning=2000) as server:
            send_requests(
                create_openai_backend(server, cache_as="proxy"), [make_request(64, seed=seed)], tmp_path, max_usd=5
            )
    assert 1 < compute_server_cost(server) <= 5


def test_one_sample_is_sent_first_when_the_price_probe_is_rejected():
    def reject_probe(number, body):
        return (
            make_error_response(400, "max_tokens must be greater than thinking.budget_tokens") if number == 1 else None
        )

    with start_proxy("body", GPT4, reasoning=16_000, error=reject_probe) as server:
        send_requests(create_openai_backend(server), make_requests(4, sample_indices=64), max_usd=5)
    assert 1 < compute_server_cost(server) <= 5 and server.bodies[1].get("n", 1) == 1


def test_a_free_server_gets_one_price_probe_and_none_on_a_cached_rerun(tmp_path):
    with Loopback(counts_price_probe=True) as server:
        for _ in range(2):
            send_requests(create_openai_backend(server), make_requests(10, sample_indices=64), tmp_path, max_usd=5)
    assert [body.get("n", 1) for body in server.bodies] == [1] + [64] * 10


def test_explicit_limit_always_applies():
    with Loopback(make_word_generator(1000)) as server:
        send_requests(
            OpenAI(name="gpt-4.1", base_url=server.url), make_requests(30), max_usd=0, max_total_tokens=10_000
        )
        assert server.requests == 0
        _, outcomes = send_requests(
            create_openai_backend(server), make_requests(30), max_usd=0, max_total_tokens=10_000
        )
    assert 5000 < server.prompt_tokens + server.completion_tokens <= 10_000 and "max_total_tokens" in str(outcomes[-1])


@pytest.mark.parametrize("period", [1, 2])
def test_a_504_may_have_been_billed(period):
    with Loopback(make_word_generator(1000), error=fail_every(period, "billed_504")) as server:
        gateway, _ = send_requests(
            create_openai_backend(server, price=GPT41, max_tokens=1000),
            make_requests(60, sample_indices=2),
            max_usd=0.25,
        )
    billed = gateway.billed_cost
    assert billed.usd < compute_server_cost(server, GPT41) <= billed.usd + billed.unconfirmed_usd <= 0.25
    assert "more for requests with no response" in str(billed)


def test_cost_of_a_502_is_not_estimated_from_a_probe():
    with Loopback(error=lambda number, body: "billed_502" if number > 1 else None) as server:
        server.generate = lambda prompt, rng: "391" if "17 times" in prompt else "w " * 3000
        gateway, _ = send_requests(OpenAI(name="gpt-4.1", base_url=server.url), make_requests(30), max_usd=0.5)
    assert (
        0.2 < compute_server_cost(server, GPT41) <= gateway.billed_cost.usd + gateway.billed_cost.unconfirmed_usd <= 0.5
    )


@pytest.mark.parametrize(
    ("server_settings", "price"), [({"litellm_price": GPT41}, None), ({"quirks": {"streams_no_usage"}}, GPT41)]
)
def test_stream_without_usage_is_limited_and_billed(server_settings, price):
    with Loopback(reasoning=30_000, counts_price_probe=True, **server_settings) as server:
        gateway, _ = send_requests(create_openai_backend(server, price=price), make_requests(60), max_usd=5)
    billed = gateway.billed_cost
    assert (
        4.4 < compute_server_cost(server, GPT41) <= billed.usd + billed.unconfirmed_usd + 1e-9 <= 5
        and not billed.unpriced_tokens
    )
    assert not server.bodies[-1]["stream"]


@pytest.mark.parametrize(
    "sample_reasoning_tokens", [lambda rng: 3000, lambda rng: min(20_000, int(rng.lognormvariate(7, 1.2)))]
)
def test_max_usd_holds_when_max_tokens_does_not_bound_reasoning(tmp_path, sample_reasoning_tokens):
    with Loopback(
        lambda prompt, rng: ReasoningCompletion(sample_reasoning_tokens(rng), "done"), quirks={"unbound_reasoning"}
    ) as server:
        for runs in (1, 2):  # the second uses the metadata cached by the first
            gateway, _ = send_requests(
                create_openai_backend(server, price=GPT41, max_tokens=500), make_requests(300), tmp_path, max_usd=1
            )
            assert 0.7 < gateway.billed_cost.usd <= 1.05 and compute_server_cost(server, GPT41) <= runs * 1.05
    assert len(gateway.adaptations) == 1 and "more tokens than max_tokens" in gateway.adaptations[0]


@pytest.mark.parametrize("markup", [1, 6])
def test_openrouter_byok_cost_is_limited_and_billed(markup):
    def report_byok_cost(usage):
        upstream = markup * compute_gpt41_cost(usage)
        return {"cost": 0.05 * upstream, "is_byok": True, "cost_details": {"upstream_inference_cost": upstream}}

    with Loopback(make_word_generator(1000), usage=report_byok_cost) as server:
        model = create_openai_backend(server, dialect="openrouter", price=GPT41, max_tokens=1000)
        gateway, _ = send_requests(model, make_requests(100, sample_indices=2), max_usd=1)
    assert (
        0.9 < gateway.billed_cost.usd == pytest.approx(1.05 * markup * compute_server_cost(server, GPT41))
        and gateway.billed_cost.usd <= 1
    )


def test_unrequested_service_tier_is_limited_and_billed():
    with Loopback(make_word_generator(1000), fields={"service_tier": "priority"}) as server:
        gateway, _ = send_requests(
            OpenAI(name="gpt-4.1", base_url=server.url, max_tokens=1000), make_requests(100, 2), max_usd=1
        )
    assert 0.95 < gateway.billed_cost.usd == pytest.approx(compute_server_cost(server, Price(input=3.5, output=14)))
    assert gateway.billed_cost.usd <= 1


@pytest.mark.parametrize(("sample_count", "reasoning"), [(3, 0), (100, 0), (5, 10)])
def test_default_limits_allow_many_samples_of_an_expensive_model(sample_count, reasoning):
    with Loopback(reasoning=reasoning) as server:
        _, outcomes = send_requests(
            create_openai_backend(server, price=GPT4), make_requests(20, sample_count), max_usd=5
        )
    assert [len(item) for item in outcomes] == [
        sample_count
    ] * 20 and server.completions == 20 * sample_count + 1  # and one probe


def test_limit_below_one_completion_is_reported_before_any_cost(caplog):
    with Loopback(reasoning=900) as server:
        _, (outcome,) = send_requests(OpenAI(name="gpt-5.2-pro", base_url=server.url), [make_request()], max_usd=5)
        assert isinstance(outcome, CapReached) and "model.max_tokens" in str(outcome) and server.requests == 0

        request_counts = []  # at each log record
        caplog.clear()
        caplog.handler.addFilter(lambda record: request_counts.append(server.requests) or True)
        unknown = create_openai_backend(server, price=Price(input=21, output=168))
        _, (outcome,) = send_requests(unknown, [make_request()], max_usd=5)
        caplog.handler.filters.pop()
        assert (
            request_counts[0] == 0 and "model.max_tokens" in caplog.messages[0] and "model.max_tokens" in str(outcome)
        )
        assert server.completion_tokens <= 64

        _, outcomes = send_requests(
            OpenAI(name="gpt-5.2-pro", base_url=server.url, max_tokens=4000), make_requests(20), max_usd=5
        )
    assert all(isinstance(item, list) for item in outcomes)


def test_limited_concurrency_is_logged_once(caplog):
    for max_usd, expected_count in [(5, 1), (5000, 0)]:
        caplog.clear()
        with Loopback(reasoning=10) as server:
            gateway, _ = send_requests(create_openai_backend(server, price=GPT41), make_requests(60), max_usd=max_usd)
        assert sum("max_usd limits concurrency" in note for note in caplog.messages) == expected_count
        assert not any("concurrency" in note for note in gateway.adaptations)


def test_waiting_for_the_temporary_margin_of_another_model_is_not_logged(caplog):
    async def reserve_behind_margin():
        cost_limit = CostLimit(5, None, 1)
        uncalibrated = await cost_limit.reserve(create_priority(), lambda: Reservation(1, 500, Cost(0.01), Cost(5)))
        asyncio.get_running_loop().call_later(0.01, cost_limit.release, uncalibrated, Cost(0.01))
        await cost_limit.reserve(create_priority(), lambda: Reservation(1, 500, Cost(0.01), Cost(0.01)))

    asyncio.run(reserve_behind_margin())
    assert not caplog.messages


@pytest.mark.parametrize("error", ["hang", "drop"])
def test_lost_response_counts_against_the_limit_as_unconfirmed_cost(error):
    with Loopback(error=error) as server:
        model = create_openai_backend(server, price=GPT4, max_tokens=4096, timeout=0.3)
        gateway, (outcome,) = send_requests(model, [make_request()], max_usd=0.6)
    assert isinstance(outcome, CapReached) and server.requests == 2
    assert gateway.billed_cost.usd == 0 and 0.49 < gateway.billed_cost.unconfirmed_usd <= 0.6


def test_cancelled_requests_are_billed_as_unconfirmed_cost():
    async def run(server):
        async with Gateway(None) as gateway:
            model = create_openai_backend(server, price=GPT4, max_tokens=100, concurrency=2)
            tasks = [asyncio.create_task(complete_request(gateway, model, item)) for item in make_requests(9)]
            while server.requests < 5:
                await asyncio.sleep(0.005)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            return gateway.billed_cost

    with Loopback(error=lambda number, body: "hang" if number > 3 else None) as server:
        billed = asyncio.run(run(server))
    assert billed.usd == pytest.approx(compute_server_cost(server)) and billed.unconfirmed_usd == pytest.approx(
        2 * GPT4.compute_cost(141, 100)
    )


def test_cost_reported_by_the_server_is_used():
    with Loopback(usage={"cost": 0.125}) as server:
        assert (
            sum(item.billed_usd for item in send_request(create_openai_backend(server, price=GPT4), make_request(2)))
            == 0.125
        )


def test_max_usd_holds_for_a_backend_without_token_counts():
    class CustomBackend(Backend):
        async def complete(self, request):
            return [Completion("word " * 70) for _ in request.draws]

    gateway, outcomes = send_requests(
        CustomBackend(price=GPT4, max_tokens=100), make_requests(50, sample_indices=2), max_usd=0.1
    )
    assert 0.08 < gateway.billed_cost.usd <= 0.1 and isinstance(outcomes[-1], CapReached)


def test_max_total_tokens_holds_for_an_unpriced_remote_model():
    echo_calls.clear()
    gateway, outcomes = send_requests(Remote(max_tokens=5), make_requests(100), max_usd=5, max_total_tokens=1000)
    assert 800 < 15 * len(echo_calls) <= 1000 and "max_total_tokens allows 1,000" in str(outcomes[-1])
    assert gateway.billed_cost.unpriced_tokens and outcomes[0][0].billed_usd is None
    assert f"{15 * len(echo_calls)} tokens at an unknown price" in str(gateway.billed_cost)


def test_open_weights_on_loopback_are_free():
    class Free(EchoBackend):
        free = True

    names = ["openai/gpt-oss-20b", "deepseek-r1:8b", "mistral", "gpt2", "google/gemma-3-27b-it", "Qwen/Qwen3-8B"]
    with Loopback() as server:
        for backend in [*(OpenAI(name=name, base_url=server.url) for name in names), EchoBackend(), Free(price=GPT4)]:
            Gateway(None, max_usd=0).validate_backend(backend, Budget())
            assert [item.billed_usd for item in send_request(backend, make_request(3), max_usd=0)] == [0] * 3


def test_validation_rejects_a_cost_limit_without_a_price():
    for unknown in [
        OpenAI(name="mine", base_url="https://a.invalid/v1"),
        OpenAI(name="gpt-9", base_url="http://[::1]/v1"),
    ]:
        with pytest.raises(UserError, match=r"model\.price.*max_total_tokens"):
            Gateway(None, max_usd=5).validate_backend(unknown, Budget())
        Gateway(None, max_usd=5, max_total_tokens=1000).validate_backend(unknown, Budget())
    Gateway(None, max_usd=5).validate_backend(OpenAI(name="gpt-4"), Budget(usd=1))
    with pytest.raises(UserError, match=r"budget\.usd=1 needs a price"):
        Gateway(None).validate_backend(EchoBackend(), Budget(usd=1))


def test_prices_come_from_the_config_or_the_list():
    assert OpenAI(name="gpt-4").known_price() == GPT4 and OpenAI(name="gpt-4.1").known_price() == GPT41
    assert OpenAI(name="gpt-4", price=Price(input=1, output=2)).known_price().output == 2
    assert OpenAI(name="openai/gpt-4o-mini", base_url="https://openrouter.ai/api/v1").known_price().output > 0
    assert OpenAI(name="gpt-4o", base_url="https://example.openai.azure.com/openai/v1").known_price().output > 0
    assert OpenAI(name="no-such-model").known_price() is None
    assert OpenAI(name="gpt-4.1", extra_body={"service_tier": "priority"}).known_price().output == 14
    for name in ["gpt-4", "o3", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-pro", "grok-4", "deepseek-flash"]:
        assert OpenAI(name=name, base_url="http://[::1]:4000/v1").known_price().output > 0


def test_comparison_price_is_independent_of_the_time_of_day(monkeypatch):
    seen = []
    for hour in (2, 20):
        now = datetime.now(UTC).replace(hour=hour)
        monkeypatch.setattr(pricing, "datetime", type("Clock", (), {"now": lambda zone, now=now: now}))
        entry = pricing.find_price_entry.__wrapped__("deepseek-flash")
        seen.append((entry.price, entry.compute_cost(TokenCounts(1000, 1000), when=now)))
    assert seen[0][0] == seen[1][0] and seen[0][1] > seen[1][1]


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300}},
        {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300},
    ],
)
def test_cached_prompt_tokens_and_cache_writes_are_stored_and_billed_at_their_rates(tmp_path, usage):
    with Loopback(usage=usage) as server:
        model = OpenAI(name="claude-sonnet-4-5", base_url=server.url, max_tokens=100)
        cold, warm = (send_request(model, make_request(prompt="w " * 1000), tmp_path)[0] for _ in range(2))
    assert (warm.cached_tokens, warm.cache_write_tokens) == (600, 300)
    expected = (100 * 3 + 600 * 0.3 + 300 * 3.75 + 2 * 15) / 1e6
    assert cold.billed_usd == pytest.approx(expected) == model.known_price().compute_cost(1000, 2, 600, 300)
