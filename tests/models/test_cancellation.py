"""Cancellation on a streaming server: it stops generation, is deterministic, and leaves the cache unbiased."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, repeat

import pandas as pd
import pytest
from aiohttp import web
from commands import get_server_overrides, run_without_report, start_cli_process
from loopback import Loopback

import tot_bench
from tot_bench.core import CapReached
from tot_bench.models.streamed_sample import NO_STREAMING_NOTICE

SHORT_TOKENS, LONG_TOKENS = 10, 60
FIRST_OF_EIGHT = ["strategy=race", "strategy.width=8", "strategy.first=1"]
REPLACING_RACE = ["strategy=race", "strategy.width=4", "strategy.margin=3"]
VOTE_OF_EIGHT = ["strategy=cot_sc", "strategy.samples=8"]


@dataclass
class TokenStreamingServer(Loopback):
    """Streams one word per chunk, and counts the words that it has sent."""

    streamed_tokens: int = 0
    chunk_interval_seconds: float = 0.002
    max_streamed_tokens: int | None = None  # a longer sample stalls at this length

    async def _stream(self, request, payload, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send_event(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        for choice in payload["choices"]:
            for index, word in enumerate(choice["message"]["content"].split(" ")):
                if index == self.max_streamed_tokens:
                    await asyncio.Event().wait()
                await send_event({"choices": [{"index": choice["index"], "delta": {"content": f"{word} "}}]})
                self.streamed_tokens += 1
                await asyncio.sleep(self.chunk_interval_seconds)
            await send_event({"choices": [{**choice, "message": None, "delta": {}}]})
        await send_event({**payload, "choices": []})
        return response


def write_solution(answer, num_tokens):
    return "so " * (num_tokens - 2) + f"\nAnswer: {answer}"


def generate_short_correct(prompt, rng):
    """30% of samples are short and correct. The others are long and incorrect."""
    return write_solution(1, SHORT_TOKENS) if rng.random() < 0.3 else write_solution(2, LONG_TOKENS)


def generate_random_length(prompt, rng):
    return write_solution(rng.choice([1, 1, 2]), rng.randrange(5, 40))


def get_overrides(directory, server, count, cache="cache"):
    data = directory / "questions.csv"
    data.write_text("question,answer\n" + "".join(f"Question {index}?,1\n" for index in range(count)))
    task = ["task=qa", f"task.data={data}", "limit=null", f"cache_dir={directory / cache}"]
    return [*task, *get_server_overrides(server), "model.dialect=vllm", "model.max_tokens=4000"]


@pytest.fixture
def run(tmp_path):
    """Return a function that runs `count` questions, whose answer is 1, and returns the results' directory."""

    def run(server, count, name, *overrides, cache="cache"):
        run_without_report(tmp_path / name, *get_overrides(tmp_path, server, count, cache), *overrides)
        return tmp_path / name

    return run


def read_table(directory, name="episodes"):
    table = pd.read_parquet(directory / f"{name}.parquet")
    return table.drop(columns=[column for column in table if column.endswith(("billed_usd", "seconds"))])


def count_cached_samples(directory):
    (path,) = directory.glob("draws/*.sqlite")
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT COUNT(*) FROM draws").fetchone()[0]


def read_notices(directory):
    return " ".join(json.loads((directory / "manifest.json").read_text())["adaptations"])


def test_cancellation_stops_generation_and_the_bill_counts_what_was_generated(run):
    lengths = iter([1000, 1000, 20, 1000])
    with TokenStreamingServer(lambda prompt, rng: write_solution(1, next(lengths))) as server:
        price = "model.price={input:0,output:1}"
        directory = run(server, 1, "race", "strategy=race", "strategy.width=4", "strategy.first=1", price)
    (episode,) = pd.read_parquet(directory / "episodes.parquet").itertuples()
    assert (episode.completion_tokens, episode.sequential_tokens, episode.cancelled_samples) == (80, 20, 3)
    assert 80 <= round(episode.billed_usd * 1e6) <= server.streamed_tokens < 1000
    assert "not realised" not in read_notices(directory)


def test_results_are_equal_at_any_concurrency_without_streaming_and_on_resume(run):
    with TokenStreamingServer(generate_random_length) as server:
        expected = run(server, 3, "first", *REPLACING_RACE)
        num_requests = server.requests
        directories = [run(server, 3, "resumed", *REPLACING_RACE)]
        assert server.requests == num_requests
        directories.append(run(server, 3, "serial", *REPLACING_RACE, "model.concurrency=1", cache="serial cache"))
        run(server, 3, "other race", *FIRST_OF_EIGHT, cache="shared cache")
        directories.append(run(server, 3, "after another race", *REPLACING_RACE, cache="shared cache"))
        server.quirks = {"ignores_stream"}
        directories.append(run(server, 3, "no streaming", *REPLACING_RACE, cache="other cache"))
    assert read_table(expected).cancelled_samples.min() > 0
    columns = ["answer", "requests", "completion_tokens", "sequential_tokens", "cancelled_samples", "rounds"]
    for directory in directories:
        pd.testing.assert_frame_equal(read_table(directory)[columns], read_table(expected)[columns])
    assert NO_STREAMING_NOTICE in read_notices(directories[-1])


def test_a_killed_race_resumes_with_equal_results_and_keeps_its_length_bounds(run, tmp_path):
    def generate(prompt, rng):
        return write_solution(rng.choice([1, 2]), 50 if rng.random() < 0.3 else rng.randrange(70, 90))

    race = ["strategy=race", "strategy.width=8", "strategy.first=6"]
    with TokenStreamingServer(generate, max_streamed_tokens=60, chunk_interval_seconds=0.01) as server:
        overrides = [*get_overrides(tmp_path, server, 1), *race]
        with start_cli_process(f"out={tmp_path / 'killed'}", *overrides) as process:
            try:
                while not (server.requests and count_cached_samples(tmp_path / "cache")):
                    assert process.poll() is None, process.stdout.read()
                    time.sleep(0.05)
            finally:
                process.kill()
        num_finished = count_cached_samples(tmp_path / "cache")
        shutil.copytree(tmp_path / "cache", tmp_path / "copied cache")
        server.max_streamed_tokens, server.chunk_interval_seconds, server.completions = None, 0, 0
        resumed = read_table(run(server, 1, "killed", *race))
        assert server.completions == 8 - num_finished
        pd.testing.assert_frame_equal(resumed, read_table(run(server, 1, "whole", *race, cache="other cache")))

        # On a server that ignores seeds, a new sample that is shorter than a killed one does not replace it.
        lengths = chain([2], repeat(90))
        server.generate, server.completions = lambda prompt, rng: write_solution(1, next(lengths)), 0
        vote = read_table(run(server, 1, "vote", *VOTE_OF_EIGHT, cache="copied cache"), "nodes")
        assert server.completions == 8 - num_finished + 1 and vote.tokens[1:].min() == 50


def test_a_vote_after_a_race_sees_the_true_accuracy(run):
    """Resampling the cancelled samples without their length bounds gives about 0.41."""
    with TokenStreamingServer(generate_short_correct, quirks={"ignores_seed"}) as server:
        race = read_table(run(server, 30, "race", *FIRST_OF_EIGHT))
        assert race.score.mean() > 0.8 and server.streamed_tokens < server.completion_tokens
        server.chunk_interval_seconds = 0
        vote = read_table(run(server, 30, "vote", *VOTE_OF_EIGHT))
        assert vote.mean_sample_score.mean() == pytest.approx(0.3, abs=0.09)  # three standard errors
        num_requests = server.requests
        pd.testing.assert_frame_equal(read_table(run(server, 30, "race again", *FIRST_OF_EIGHT)), race)
        assert server.requests == num_requests


def test_a_race_and_a_vote_in_one_sweep_share_their_samples(run):
    with TokenStreamingServer(generate_random_length) as server:
        overrides = ["strategy=race,cot_sc", "strategy.samples=8", "strategy.width=8"]
        sweep = read_table(run(server, 2, "sweep", *overrides))
        assert server.completions == 16
        alone = read_table(run(server, 2, "alone", *VOTE_OF_EIGHT, cache="other cache"))
    assert list(sweep[sweep.strategy == "cot_sc"].completion_tokens) == list(alone.completion_tokens)


def test_samples_with_hidden_reasoning_run_to_their_end(run):
    with TokenStreamingServer(generate_short_correct, reasoning=50) as server:
        directory = run(server, 1, "race", *FIRST_OF_EIGHT)
        assert server.streamed_tokens == server.completion_tokens - 8 * 50
    assert read_table(directory).completion_tokens.item() == 8 * (50 + SHORT_TOKENS)
    assert NO_STREAMING_NOTICE in read_notices(directory)


def test_a_dry_run_counts_cancelled_samples_and_recognises_a_cached_race():
    with TokenStreamingServer(generate_short_correct) as server:
        overrides = [*get_server_overrides(server), "model.dialect=vllm", "task=qa", "strategy=race"]
        overrides += ["strategy.width=8"]
        first, last = (tot_bench.estimate(*overrides, example=1, strategy__first=count).total for count in (1, 8))
        assert first.requests.likely == last.requests.likely == 8 and first.tokens.likely < last.tokens.likely
        solution = tot_bench.solve(None, *overrides, example=1, strategy__first=1)
        cached = tot_bench.estimate(*overrides, example=1, strategy__first=1)
    assert solution.row["cancelled_samples"] == 7
    assert cached.total.requests.high == 0 and cached.jobs[0].completions.likely == solution.usage.completions == 8


def test_max_usd_limits_a_race():
    with TokenStreamingServer(generate_short_correct) as server:
        limits = ["model.price={input:0,output:1000}", "max_usd=4.5"]  # one completion can cost $4
        overrides = [*get_server_overrides(server), "model.dialect=vllm", "model.max_tokens=4000", "task=qa"]
        with pytest.raises(CapReached, match="max_usd"):
            tot_bench.solve(
                None, *overrides, *limits, "strategy=race", "strategy.width=64", "strategy.first=64", example=1
            )
        assert 0 < server.streamed_tokens <= 500 + LONG_TOKENS
