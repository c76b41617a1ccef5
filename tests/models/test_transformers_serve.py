"""`model=openai` against a real server with a real model. That server ignores `n`."""

import pandas as pd
import pytest

pytest.importorskip("torch")
pytest.importorskip("uvicorn")

from transformers_serve import start_transformers_server

import tot_bench


def run(server, out):
    job = ["task=game24", "strategy=cot", "strategy.samples=3", "limit=1", f"out={out}"]
    model = [f"model.name={server.model}", f"model.base_url={server.url}", "model.max_tokens=12", "model.retries=0"]
    tot_bench.run(*job, "model=openai", *model)
    return pd.read_parquet(out / "episodes.parquet").iloc[0]


def test_three_samples_are_three_requests_and_a_rerun_needs_no_server(tmp_path):
    with start_transformers_server() as server:
        cold = run(server, tmp_path / "cold")
    assert pd.isna(cold.error)
    assert (cold.requests, cold.completions, cold.nodes_visited) == (3, 3, 3)
    assert cold.prompt_tokens > 100 and cold.reread_tokens == 2 * cold.prompt_tokens
    assert 3 <= cold.completion_tokens <= 3 * 12

    warm = run(server, tmp_path / "warm")
    columns = ["answer", "score", "error", "requests", "completions", "prompt_tokens", "completion_tokens"]
    assert warm[columns].equals(cold[columns])
