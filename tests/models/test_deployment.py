"""Checks that hold for any server. They run against a loopback server, or the deployment that TOT_BENCH_SERVER names:

    TOT_BENCH_SERVER='model=vllm model.name=NAME model.base_url=URL' pytest tests/models/test_deployment.py

The value is a list of overrides, so a key comes from the usual variable. The checks generate 15 short completions and
a few probes.
"""

import os
import shlex

import pytest
from loopback import Loopback

import tot_bench

# Read at import, before each test's environment is cleaned.
SERVER_OVERRIDES = shlex.split(os.environ.get("TOT_BENCH_SERVER", ""))
ACCOUNT_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith("OPENAI_")}

QUESTION = "Invent a name for a new color, and describe that color in one sentence."


@pytest.fixture
def sample_completions(monkeypatch, tmp_path):
    """Return a function that samples completions from the server. Its calls share one cache."""
    (tmp_path / "attempt.jinja").write_text("{{ statement }}")

    def sample(sample_count, *overrides, question=QUESTION):
        job = ["strategy=cot", f"strategy.samples={sample_count}", f"task.prompts={tmp_path}", "model.temperature=1"]
        solution = tot_bench.solve(question, *job, *server_overrides, *overrides)
        return [completion for call in solution.transcript for completion in call.completions]

    with Loopback(lambda prompt, rng: " ".join(str(rng.random()) for _ in range(40))) as loopback:
        server_overrides = SERVER_OVERRIDES or ["model=openai", "model.name=test", f"model.base_url={loopback.url}"]
        for name, value in ACCOUNT_VARIABLES.items() if SERVER_OVERRIDES else ():
            monkeypatch.setenv(name, value)
        yield sample


def list_outputs(completions):
    return [completion.reasoning + completion.text for completion in completions]


def test_samples_are_independent_and_finish(sample_completions):
    completions = sample_completions(4)
    assert len(set(list_outputs(completions))) > 1, "all samples are equal at temperature=1"
    assert any(completion.finish == "stop" and completion.text.strip() for completion in completions)


def test_server_reports_plausible_token_counts(sample_completions, caplog):
    completions = sample_completions(3)
    assert "estimated from the text" not in caplog.text
    assert all(completion.prompt_tokens >= len(QUESTION.split()) for completion in completions)
    word_count = sum(len(completion.text.split()) for completion in completions)
    assert sum(completion.completion_tokens for completion in completions) >= word_count


def test_completions_are_truncated_at_max_tokens(sample_completions):
    completions = sample_completions(2, "model.max_tokens=16", question="Write a story of 300 words.")
    assert [completion.finish for completion in completions] == ["length"] * 2
    assert sum(completion.completion_tokens for completion in completions) <= 2 * 17  # with an end-of-sequence token


def test_more_samples_extend_the_cached_ones(sample_completions):
    first, extended = list_outputs(sample_completions(3)), list_outputs(sample_completions(6))
    assert extended[:3] == first
    assert extended[3:] != first, "the server repeats its samples for other seeds"
