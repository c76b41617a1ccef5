"""`model=openai` against a real LiteLLM proxy in front of a loopback server."""

from tempfile import mkdtemp

import pytest
from gateways import run_episodes
from litellm_proxy import LITELLM_PATH, MASTER_KEY, start_litellm_proxy
from loopback import Loopback

from tot_bench.core import Price, UserError

pytestmark = pytest.mark.skipif(not LITELLM_PATH, reason="set TOT_BENCH_LITELLM to the program of litellm[proxy]")

PRICE = Price(input=3, output=12)


def run_job(url, tmp_path, alias, *overrides, limit=2):
    model = ["model=openai", f"model.name={alias}", f"model.base_url={url}", "model.api_key_env=PROXY_KEY"]
    job = ["task=game24", "strategy=cot", "strategy.samples=3", f"limit={limit}"]
    return run_episodes(mkdtemp(dir=tmp_path), *job, *model, *overrides)


def check_costs(url, upstream, tmp_path):
    """Check that `cost_usd` and `billed_usd` equal the proxy's price, with and without streaming."""
    for max_tokens in (100, 8000):
        prompt_tokens, completion_tokens = upstream.prompt_tokens, upstream.completion_tokens
        episodes = run_job(url, tmp_path, "priced", f"model.max_tokens={max_tokens}", "budget.usd=1")
        tokens = upstream.prompt_tokens - prompt_tokens, upstream.completion_tokens - completion_tokens
        assert episodes.error.isna().all() and bool(upstream.bodies[-1].get("stream")) == (max_tokens == 8000)
        assert episodes.cost_usd.sum() == pytest.approx(PRICE.compute_cost(*tokens))
        assert episodes.billed_usd.sum() == pytest.approx(PRICE.compute_cost(*tokens))
    return episodes


# One test, because each pytest worker would start its own proxy, which takes several seconds.
def test_alias_costs_reasoning_errors_spending_limit_and_offline_rerun(tmp_path, monkeypatch):
    monkeypatch.setenv("PROXY_KEY", MASTER_KEY)
    with Loopback() as upstream:
        unpriced = {"model": "openai/upstream", "api_base": upstream.url, "api_key": "unused"}
        priced = unpriced | {"model": "openai/costly", "input_cost_per_token": 3e-6, "output_cost_per_token": 12e-6}
        limited = priced | {"max_budget": 1e-6, "budget_duration": "1d"}
        with start_litellm_proxy(tmp_path, {"priced": priced, "unpriced": unpriced, "limited": limited}) as url:
            online = check_costs(url, upstream, tmp_path)
            with pytest.raises(UserError, match=r"budget\.usd=1 needs a price"):
                run_job(url, tmp_path, "unpriced", "budget.usd=1")
            for setting in ("model.thinking=true", "model.thinking_tokens=100"):
                with pytest.raises(UserError, match=r"model\.dialect"):
                    run_job(url, tmp_path, "priced", setting)
            with pytest.raises(UserError, match="raise the spending limit"):
                run_job(url, tmp_path, "limited", "model.concurrency=1", "model.max_tokens=100", limit=50)
    offline = run_job(url, tmp_path, "priced", "model.max_tokens=8000", "budget.usd=1")
    assert list(offline.cost_usd) == list(online.cost_usd) and not offline.billed_usd.any()
