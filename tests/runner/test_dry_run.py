import pytest
from commands import get_server_overrides
from loopback import Loopback

import tot_bench

VOTE_OVERRIDES = ["strategy=cot_sc", "strategy.samples=16", "model.price={input:2,output:8}"]


def test_estimate_includes_reasoning_tokens_of_a_known_reasoning_model():
    def estimate_cost(*settings):
        return tot_bench.estimate(*VOTE_OVERRIDES, "limit=20", "model=openai", *settings).total.usd

    expected_cost = 20 * 16 * 8000 * 8 / 1e6
    cost = estimate_cost("model.name=o3")
    assert cost.low < expected_cost < cost.high and cost.likely == pytest.approx(expected_cost, rel=0.3)
    assert (
        estimate_cost("model.name=gpt-4.1").high < 2
        and estimate_cost("model.name=o3", "model.max_tokens=1000").high < 3
    )


def test_estimate_excludes_cached_samples_and_uses_their_lengths():
    with Loopback(lambda prompt, rng: "Answer: 1", reasoning=500) as server:
        jobs = [*get_server_overrides(server), *VOTE_OVERRIDES]
        for example in (1, 2):
            tot_bench.solve(None, *jobs, example=example)
        billed_cost = (2 * server.prompt_tokens + 8 * server.completion_tokens) / 1e6
        warm, half = (tot_bench.estimate(*jobs, f"limit={limit}") for limit in (2, 4))
    assert warm.total.usd.high == warm.total.requests.high == 0
    assert warm.jobs[0].usd.likely == pytest.approx(billed_cost, rel=0.01)
    assert half.total.usd.likely == pytest.approx(billed_cost, rel=0.4) and "2 of 4 episodes" in half.warnings[-1]


def test_estimated_cost_is_zero_only_for_a_model_known_to_be_free():
    with Loopback() as server:
        assert tot_bench.estimate(*get_server_overrides(server), "limit=1").total.usd is None
        assert tot_bench.estimate(*get_server_overrides(server), "model.dialect=vllm", "limit=1").total.usd.high == 0
    assert tot_bench.estimate(model=lambda prompt: "Answer: 1", limit=1).total.usd is None
    assert tot_bench.estimate(model="sim", limit=1).total.usd.high == 0
