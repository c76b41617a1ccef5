"""Memory depends on the requests in flight, not on the size of the run. Limits are scaled down for speed."""

import asyncio
import tracemalloc
from random import Random

import pyarrow.parquet as pq
import pytest
from analysis.runs import run_and_load
from commands import assert_same_results, get_server_overrides
from game24_chat import generate_completion
from loopback import Loopback

from tot_bench.core import Backend, Completion
from tot_bench.report.results import load
from tot_bench.results import reader, writer
from tot_bench.runner import scheduler
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import RunHooks, run_locally

EPISODES, SAMPLES, COMPLETION_BYTES = 40, 10, 60_000  # 24 MB


def generate_long_text(example, index):
    return Random(f"{example}|{index}").randbytes(COMPLETION_BYTES // 2).hex()


@pytest.fixture
def small_limits(monkeypatch):
    for module, name in [
        (scheduler, "MAX_RESERVED_BYTES"),
        (scheduler, "MAX_BUFFERED_BYTES"),
        (writer, "_ROW_GROUP_BYTES"),
    ]:
        monkeypatch.setattr(module, name, 1_000_000)
    monkeypatch.setattr(scheduler, "MIN_IN_FLIGHT_BYTES", 500_000)
    monkeypatch.setattr(scheduler, "GC_THRESHOLD_BYTES", 4_000_000)


def test_memory_is_bounded_behind_a_stalled_episode(small_limits, tmp_path):
    others_are_done = asyncio.Event()

    class Verbose(Backend):
        async def complete(self, request):
            if request.example == run_config.jobs[0].examples[0].id:
                await asyncio.wait_for(others_are_done.wait(), 60)
            completions = [
                Completion("Answer: none", reasoning=generate_long_text(request.example, index))
                for index in request.draws
            ]
            await asyncio.sleep(0.001)
            return completions

    def on_episode(episode, stats):
        if stats.finished == EPISODES - 1:
            others_are_done.set()

    overrides = [
        "task=qa",
        "strategy=cot_sc",
        f"strategy.samples={SAMPLES}",
        f"limit={EPISODES}",
        "task.match=exact",
        f"out={tmp_path / 'out'}",
    ]
    run_config = ParsedArguments(overrides, {"model": [Verbose()]}).run_config
    run_and_load(tmp_path / "imports", "task=qa model=sim strategy=io limit=1")
    tracemalloc.start()
    try:
        asyncio.run(run_locally(run_config, RunHooks(on_episode)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < EPISODES * SAMPLES * COMPLETION_BYTES / 2
    assert pq.ParquetFile(tmp_path / "out/calls.parquet").num_row_groups >= 20
    results = load(tmp_path / "out")
    assert results.calls.episode.tolist() == list(range(EPISODES))
    for example, reasoning in zip(results.episodes.example_id, results.calls.reasoning, strict=True):
        assert list(reasoning) == [generate_long_text(example, index) for index in range(SAMPLES)]


def test_multi_step_search_finishes_under_the_smallest_memory_limit(monkeypatch, tmp_path):
    with Loopback(generate_completion) as server:
        jobs = " ".join([*get_server_overrides(server), "strategy.beam_width=1", "limit=3", "cache_dir=null"])
        run_and_load(tmp_path / "unlimited", jobs)
        monkeypatch.setattr(scheduler, "MAX_RESERVED_BYTES", 1)
        monkeypatch.setattr(scheduler, "MIN_IN_FLIGHT_BYTES", 1)
        monkeypatch.setattr(scheduler, "MIN_IN_FLIGHT_REQUESTS", 1)
        server.max_in_flight = 0
        run_and_load(tmp_path / "limited", jobs)
    assert server.max_in_flight == 1
    assert_same_results(tmp_path / "unlimited", tmp_path / "limited")


def test_large_row_group_is_read_in_batches_of_whole_episodes(monkeypatch, tmp_path):
    expected = run_and_load(tmp_path, "model=sim strategy.beam_width=1 limit=8").calls
    monkeypatch.setattr(reader, "_MAX_BATCH_BYTES", 5_000)
    results = load(tmp_path)
    episodes = [set(batch["episode"].to_pylist()) for batch in results.batches("calls", None)]
    assert len(episodes) > 4 and sum(map(len, episodes)) == 8
    assert results.calls.prompt.tolist() == expected.prompt.tolist()
