"""Tests the provider behaviour that would otherwise bias a comparison or exceed a cost limit."""

import pytest
from gateways import (
    create_openai_backend,
    get_texts,
    make_request,
    make_requests,
    run_episodes,
    send_request,
    send_requests,
)
from loopback import Loopback, ReasoningCompletion, make_error_response

import tot_bench
from tot_bench.core import Price, UserError
from tot_bench.core.usage import TokenCounts
from tot_bench.models.openai import OpenAI, capabilities
from tot_bench.models.openai.duplicates import DUPLICATE_PROBE_PROMPT

AZURE_URL = "https://example.openai.azure.com/openai/v1"


def run_sweep(server, tmp_path, *overrides):
    model = ["model=openai", "model.name=test", f"model.base_url={server.url}"]
    return run_episodes(tmp_path / "out", "task=game24", "strategy=cot", "limit=2", *model, *overrides)


def generate_hidden_reasoning(prompt, rng):
    """Imitate adaptive thinking, which skips the easy probe."""
    return "391" if prompt == capabilities.PROBE_PROMPT else ReasoningCompletion(6000, "done")


@pytest.mark.parametrize("sample_count", [1, 3])
def test_blank_completion_at_the_default_limit_raises_the_limit(tmp_path, sample_count):
    with Loopback(generate_hidden_reasoning, quirks={"omits_reasoning_tokens"}) as server:
        model = OpenAI(name="claude-unlisted", base_url=server.url, dialect="anthropic")
        with pytest.raises(UserError, match="Run the same command again"):
            send_request(model, make_request(sample_count), tmp_path)
        assert get_texts(send_request(model, make_request(sample_count), tmp_path)) == ["done"] * sample_count
    assert [body["max_tokens"] for body in server.bodies] == [64, 4096, 32_768]


def test_hidden_reasoning_raises_the_limit_before_any_truncation():
    def generate(prompt, rng):
        return {"medium": ReasoningCompletion(900, "done"), "hard": ReasoningCompletion(6000, "done")}.get(prompt, "1")

    with Loopback(generate, quirks={"omits_reasoning_tokens"}) as server:
        model = OpenAI(name="claude-unlisted", base_url=server.url, dialect="anthropic", concurrency=1)
        _, outcomes = send_requests(model, [make_request(prompt="medium"), make_request(prompt="hard")])
    assert list(map(get_texts, outcomes)) == [["done"], ["done"]]


def test_blank_completions_cached_by_an_earlier_release_are_resampled(tmp_path, monkeypatch):
    with Loopback(generate_hidden_reasoning, quirks={"omits_reasoning_tokens"}) as server:
        model = OpenAI(name="claude-unlisted", base_url=server.url, dialect="anthropic")
        with monkeypatch.context() as patch:
            patch.setattr(capabilities.ReasoningDetector, "_check_low_max_tokens", lambda *_: None)
            patch.setattr(capabilities.ReasoningDetector, "check_cached_completions", lambda *_: None)
            assert get_texts(send_request(model, make_request(), tmp_path)) == [""]
        with pytest.raises(UserError, match="Run the same command again"):
            send_request(model, make_request(), tmp_path)
        assert get_texts(send_request(model, make_request(), tmp_path)) == ["done"]


@pytest.mark.parametrize(
    ("default_reasoning", "expected"), [(40, None), (500, None), (0, {"type": "enabled", "budget_tokens": 28_672})]
)
def test_anthropic_thinking_true_is_sent_in_the_form_that_the_model_accepts(default_reasoning, expected):
    def reject_thinking(request_number, body):
        is_rejected = "thinking" in body and (default_reasoning or body["thinking"]["type"] == "adaptive")
        return make_error_response(400, "This thinking type is not available") if is_rejected else None

    quirks = {"omits_reasoning_tokens"}
    with Loopback(lambda prompt, rng: "7", quirks, reject_thinking, reasoning=default_reasoning) as server:
        _, outcomes = send_requests(create_openai_backend(server, dialect="anthropic", thinking=True), make_requests(3))
    assert list(map(get_texts, outcomes)) == [["7"]] * 3
    assert [body.get("thinking") for body in server.bodies] == [None, *[expected] * 3]


def test_copies_of_one_sample_are_replaced_by_separate_requests(tmp_path):
    with Loopback(quirks={"shares_seed"}, accepts_duplicate_probe=True) as server, Loopback() as correct_server:
        model = create_openai_backend(server, price=Price(input=1, output=4))
        gateway, outcomes = send_requests(model, make_requests(3, sample_indices=4), tmp_path)
        _, expected = send_requests(create_openai_backend(correct_server), make_requests(3, sample_indices=4))
        assert list(map(get_texts, outcomes)) == list(map(get_texts, expected))
        assert "n copies of one sample" in gateway.adaptations[0]
        assert gateway.billed_cost.usd == pytest.approx((server.prompt_tokens + 4 * server.completion_tokens) / 1e6)
        server.bodies.clear()
        send_request(model, make_request(4, example="new"), tmp_path)
    assert [body.get("n") for body in server.bodies] == [None] * 4


@pytest.mark.parametrize(
    ("temperature", "is_probe_random", "probe_count"), [(0.7, True, 1), (0.7, False, 2), (0, True, 0)]
)
def test_identical_samples_of_a_confident_model_are_kept(temperature, is_probe_random, probe_count):
    def generate(prompt, rng):
        return str(rng.random()) if prompt == DUPLICATE_PROBE_PROMPT and is_probe_random else "sure"

    with Loopback(generate, accepts_duplicate_probe=True) as server:
        model = create_openai_backend(server, temperature=temperature)
        gateway, outcomes = send_requests(model, make_requests(5, sample_indices=3))
    assert list(map(get_texts, outcomes)) == [["sure"] * 3] * 5
    assert server.requests == 5 + probe_count and not gateway.adaptations


def test_sglang_preset_sends_one_request_per_sample_and_its_budget_field(tmp_path):
    with Loopback(quirks={"shares_seed", "shows_reasoning"}, reasoning=10) as server:
        overrides = ["model=sglang", "model.name=test", f"model.base_url={server.url}", "model.thinking_tokens=99"]
        solution = tot_bench.solve("Why?", "strategy=cot_sc", "strategy.samples=3", *overrides)
    assert len(set(get_texts(solution.transcript[0].completions))) == 3
    assert not any("n" in body for body in server.bodies)
    assert server.bodies[-1]["custom_params"] == {"thinking_budget": 99} and server.bodies[-1]["top_k"] == -1


def test_sweep_of_a_setting_that_deepseek_ignores_is_refused_before_any_request(tmp_path):
    with Loopback() as server:
        for sweep in ("model.temperature=0.2,1", "model.top_p=0.5,0.9"):
            with pytest.raises(UserError, match=r"Cannot sweep model\.\w+: test ignores it unless thinking=false"):
                run_sweep(server, tmp_path, "model.dialect=deepseek", sweep)
        assert server.requests == 0 and not (tmp_path / "out").exists()
        run_sweep(server, tmp_path, "model.dialect=deepseek", "model.temperature=0.2,1", "model.thinking=false")
    assert {body["temperature"] for body in server.bodies} == {0.2, 1}


def test_sweep_of_a_rejected_temperature_is_refused_but_one_value_is_dropped(tmp_path):
    with Loopback(quirks={"refuses_temperature"}) as server:
        with pytest.raises(UserError, match="Cannot sweep temperature: test rejects 0"):
            run_sweep(server, tmp_path, "model.temperature=0.2,0.5")
        assert server.completions == 0
        assert run_sweep(server, tmp_path, "model.temperature=0.2", "seed=0,1").error.isna().all()


@pytest.mark.parametrize(
    ("name", "tier", "output_price"),
    [("gpt-5", "flex", 5), ("gpt-5", "priority", 20), ("gpt-4.1", "priority", 14), ("gpt-4", "priority", 120)],
)
def test_azure_service_tier_changes_the_price(name, tier, output_price):
    assert OpenAI(name=name, base_url=AZURE_URL, extra_body={"service_tier": tier}).known_price().output == output_price
    # A deployment can select the tier, which then appears only in the response.
    cost = OpenAI(name=name, base_url=AZURE_URL).compute_cost(TokenCounts(0, 1000), tier)
    assert cost == pytest.approx(output_price / 1000)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "You have reached your specified API usage limits. You will regain access on 2027-02-01."),
        (400, "You have reached your specified workspace API usage limits."),
        (429, "enforced_spend_limit_reached"),
        (400, "Budget has been exceeded! Current cost: 1.2, Max budget: 1.0"),
        (422, "ExceededBudget: User=a over budget"),
        (429, "No deployments available - crossed budget"),
    ],
)
def test_spending_limit_stops_the_command(status, message):
    with Loopback(error=lambda number, body: make_error_response(status, message) if number > 2 else None) as server:
        _, outcomes = send_requests(create_openai_backend(server, concurrency=1), make_requests(9))
    assert all(isinstance(error, UserError) and "raise the spending limit" in str(error) for error in outcomes[2:])
    assert server.requests == 3


def test_repetition_is_a_truncation_and_is_not_resampled():
    with Loopback(lambda prompt, rng: ("again again", "repetition")) as server:
        (completion,) = send_request(create_openai_backend(server, thinking=False, dialect="vllm"), make_request())
    assert completion.finish == "length" and len([body for body in server.bodies if body["max_tokens"] == 4096]) == 1


@pytest.mark.parametrize("settings", [{"thinking": True}, {"thinking": False}, {"thinking_tokens": 100}])
def test_reasoning_error_names_the_dialect_only_if_it_is_inferred(settings):
    with Loopback(reasoning=0 if settings.get("thinking") else 900) as server:
        for dialect in (None, "vllm"):
            with pytest.raises(UserError) as caught:
                send_request(create_openai_backend(server, dialect=dialect, **settings), make_request())
            assert ("model.dialect" in str(caught.value)) == (dialect is None)


@pytest.mark.parametrize("role", ["model", "judge"])
def test_max_usd_is_refused_before_any_completion_if_no_proxy_reports_a_price(role, tmp_path):
    with Loopback() as server, pytest.raises(UserError, match=f"max_usd needs a price.*'{role}.price="):
        settings = {"model": "sim", role: "openai", f"{role}.name": "gpt-9", f"{role}.base_url": server.url}
        tot_bench.run(task="creative_writing", limit=1, out=tmp_path / "out", **settings)
    assert server.requests == 0 and not (tmp_path / "out").exists()
