import asyncio
import time

import pytest
from gateways import complete_request, create_openai_backend, make_request, make_requests, send_request, send_requests
from loopback import Loopback, fail_every, make_error_response

from tot_bench.core import RequestFailed, UserError
from tot_bench.models import faults, retry
from tot_bench.models.client import Gateway
from tot_bench.models.openai import OpenAI
from tot_bench.models.rate_limit import INITIAL_CONCURRENCY, AdaptiveConcurrencyLimiter


@pytest.fixture(autouse=True)
def _shorten_delays(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(retry, "MAX_BACKOFF_SECONDS", 0.1)
    monkeypatch.setattr(retry, "INITIAL_CONNECT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(retry, "MAX_OUTAGE_SECONDS", 0.5)


@pytest.mark.parametrize(
    ("kind", "error_type"), [("busy", faults.RateLimitError), ("broken", faults.InternalServerError)]
)
def test_fault_constructor_returns_the_subclass_for_its_kind(kind, error_type):
    error = faults.Fault(kind, "try again", retry_after=2)
    assert (type(error), str(error), error.retry_after) == (error_type, "try again", 2)


@pytest.mark.parametrize("error", ["rate_limit", 408, 500, 503, "drop", "hang", "error_in_200", "garbage"])
def test_transient_errors_do_not_change_results(error):
    with Loopback() as server:
        _, expected = send_requests(create_openai_backend(server), make_requests(30, sample_indices=3))
        server.error = fail_every(10, error)
        gateway, actual = send_requests(create_openai_backend(server, timeout=1), make_requests(30, sample_indices=3))
    assert actual == expected and server.requests > 60 and not gateway.adaptations


def test_transient_error_that_quotes_the_request_drops_no_parameter():
    def quote_first(number, body):
        return make_error_response(502, f"Upstream failed on {body}") if number == 1 else None

    with Loopback(error=quote_first) as server:
        gateway, _ = send_requests(create_openai_backend(server), [make_request()])
    assert server.bodies[1] == server.bodies[0] and not gateway.adaptations


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"key": "secret"}, "model.api_key_env"),
        ({"error": "no_quota"}, "Add credit"),
        ({"error": "no_credit"}, "Add credit"),
        ({"error": lambda *_: make_error_response(200, "Insufficient credits", code=402)}, "Add credit"),
        ({"error": lambda *_: make_error_response(400, "Your credit balance is too low")}, "Add credit"),
        ({"error": "unknown_model"}, "model.name=test"),
        ({"error": lambda *_: make_error_response(400, "test is not a valid model ID")}, "model.name=test"),
        ({"error": lambda *_: make_error_response(400, "Unknown field\n\x1b[31mtop_k")}, "Unknown field"),
        ({"error": lambda *_: make_error_response(429, "Daily limit", headers={"Retry-After": "9000"})}, "later"),
    ],
)
def test_permanent_error_opens_the_circuit(fields, hint):
    with Loopback(**fields) as server:
        _, outcomes = send_requests(create_openai_backend(server, concurrency=4), make_requests(50))
    assert all(isinstance(item, UserError) and hint in str(item) and str(item).isprintable() for item in outcomes)
    assert server.requests <= 4


@pytest.mark.parametrize(("path", "error"), [("/v2", None), ("/v1", "garbage"), ("/v1", "drop")])
def test_wrong_base_url_is_reported(path, error):
    with Loopback(error=error) as server, pytest.raises(UserError, match=r"model\.base_url"):
        send_request(OpenAI(name="test", base_url=server.url.replace("/v1", path)), make_request())


def test_connection_refused_is_reported():
    with Loopback() as server:
        pass
    _, outcomes = send_requests(create_openai_backend(server), make_requests(300))
    assert all(isinstance(item, UserError) and "Cannot reach" in str(item) for item in outcomes)


@pytest.mark.parametrize("error", [500, "rate_limit"])
def test_retries_are_bounded(error):
    with Loopback(error=error) as server, pytest.raises(RequestFailed):
        send_request(create_openai_backend(server, retries=3), make_request())
    assert server.requests == 4


def test_retries_stop_after_consecutive_failures():
    async def run(model):
        async with Gateway(None) as gateway:
            for item in make_requests(20):
                with pytest.raises(RequestFailed):
                    await complete_request(gateway, model, item)

    with Loopback(error=500) as server:
        asyncio.run(run(create_openai_backend(server, retries=2)))
    assert server.requests == 20 + 2 * retry.MAX_CONSECUTIVE_FAILURES


def test_rejected_prompt_fails_only_its_own_request(tmp_path):
    def reject_bad_prompt(number, body):
        return make_error_response(400, "No") if body["messages"][0]["content"] == "bad" else None

    with Loopback(error=reject_bad_prompt) as server:
        for _ in range(2):
            _, (good, bad) = send_requests(
                create_openai_backend(server, concurrency=1), [make_request(), make_request(prompt="bad")], tmp_path
            )
            assert len(good) == 1 and isinstance(bad, RequestFailed)
    assert server.requests == 3


def send_after_first_response(server, disrupt, **settings):
    async def run():
        async with Gateway(None) as gateway:
            model = create_openai_backend(server, **settings)
            await complete_request(gateway, model, make_request())
            disrupt()
            return await asyncio.gather(
                *(complete_request(gateway, model, item) for item in make_requests(40)), return_exceptions=True
            )

    return asyncio.run(run())


def test_server_shutdown_is_detected():
    with Loopback() as server:
        outcomes = send_after_first_response(server, server.stop)
    assert all(isinstance(item, UserError) and "Cannot reach" in str(item) for item in outcomes)


def test_requests_survive_a_server_restart():
    def restart():
        server.stop()
        asyncio.get_running_loop().call_later(0.2, server.__enter__)

    with Loopback() as server:
        assert all(isinstance(item, list) for item in send_after_first_response(server, restart))


def test_hung_server_is_detected():
    with Loopback() as server:
        outcomes = send_after_first_response(
            server, lambda: setattr(server, "error", "hang"), timeout=0.5, concurrency=8
        )
    assert all(isinstance(item, UserError) and "has not responded" in str(item) for item in outcomes)
    assert server.requests < 40


def test_retry_after_is_honoured():
    arrivals = []

    def rate_limit_first(number, body):
        arrivals.append(time.monotonic())
        return make_error_response(429, "Slow down", headers={"Retry-After": "0.4"}) if number == 1 else None

    with Loopback(error=rate_limit_first) as server:
        send_request(create_openai_backend(server), make_request())
    assert arrivals[1] - arrivals[0] >= 0.4


def test_concurrency_is_an_upper_bound():
    with Loopback(latency=0.1) as server:
        send_requests(create_openai_backend(server, concurrency=5), make_requests(20))
    assert server.max_in_flight == 5


def test_concurrency_adapts_to_server_capacity():
    with Loopback(latency=0.02, capacity=8) as server:
        _, outcomes = send_requests(create_openai_backend(server), make_requests(400))
    assert all(isinstance(item, list) for item in outcomes)
    assert server.requests < 400 * 1.3 + INITIAL_CONCURRENCY


def test_waiters_are_admitted_by_priority_and_cancellation_frees_the_slot():
    async def run():
        limiter, served = AdaptiveConcurrencyLimiter(1), []

        async def hold_slot(priority):
            await limiter.acquire((priority, 0))
            served.append(priority)
            limiter.release()

        await limiter.acquire()
        tasks = {priority: asyncio.create_task(hold_slot(priority)) for priority in (4, 1, 3, 2)}
        await asyncio.sleep(0)
        tasks[2].cancel()  # while it waits
        limiter.release()
        tasks[1].cancel()  # when it has been given the slot
        await asyncio.wait(tasks.values(), timeout=30)
        return served

    assert asyncio.run(run()) == [3, 4]


def test_limit_doubles_per_round_trip_and_halves_once_per_round_of_timeouts():
    async def run():
        limiter, release = AdaptiveConcurrencyLimiter(400), asyncio.Event()

        async def hold_slot():
            await limiter.acquire()
            await release.wait()
            limiter.release()

        tasks = [asyncio.create_task(hold_slot()) for _ in range(500)]
        await asyncio.sleep(0)
        for _ in range(INITIAL_CONCURRENCY):
            limiter.record_success()
        tasks.append(asyncio.create_task(hold_slot()))  # the wider limit lets more in when a slot is next asked for
        await asyncio.sleep(0)
        increased_limit, sent_at = limiter.limit, time.monotonic()
        for _ in range(9):
            limiter.record_timeout(sent_at)
        release.set()
        await asyncio.gather(*tasks)
        return increased_limit, limiter.limit

    assert asyncio.run(run()) == (2 * INITIAL_CONCURRENCY, INITIAL_CONCURRENCY)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 600}, {"tokens_per_minute": 600 * 260}])
def test_rate_limits_spread_requests_over_time(limit):
    with Loopback(lambda prompt, rng: "word " * 257) as server:
        started = time.monotonic()
        send_requests(create_openai_backend(server, max_tokens=300, **limit), make_requests(6))
    assert time.monotonic() - started >= 0.49 and server.num_responses == 6
