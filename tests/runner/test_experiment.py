"""Cost and fault tolerance of whole runs against a loopback server."""

import json
import os
import resource
import signal
import time
from functools import partial

import pandas as pd
import pytest
from commands import (
    assert_same_results,
    get_server_overrides,
    parse_billed_usd,
    run_cli,
    run_without_report,
    start_cli_process,
)
from game24_chat import generate_completion
from loopback import Loopback, fail_every

import tot_bench
from tot_bench.cli import main

PRICE_OVERRIDE = "model.price={input:30,output:60}"


@pytest.fixture
def server():
    with Loopback(generate_completion) as server:
        yield server


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def compute_server_cost(server):
    return (30 * server.prompt_tokens + 60 * server.completion_tokens) / 1e6


def test_rerun_sends_no_requests(server, tmp_path):
    jobs = [
        *get_server_overrides(server),
        PRICE_OVERRIDE,
        "limit=4",
        "model.max_tokens=500",
    ]  # max_tokens prevents probing
    cold = run_without_report(tmp_path / "cold", *jobs)
    request_count = server.requests
    warm = run_without_report(tmp_path / "warm", *jobs)
    assert server.requests == request_count == cold.requests.sum()
    assert_same_results(tmp_path / "cold", tmp_path / "warm")
    assert (cold.billed_usd.sum(), warm.billed_usd.sum()) == (pytest.approx(compute_server_cost(server)), 0)
    assert warm.cost_usd.sum() == pytest.approx(compute_server_cost(server))


def test_beam_width_sweep_costs_little_more_than_the_largest_width(server, tmp_path):
    episodes = run_without_report(
        tmp_path / "out", *get_server_overrides(server), "strategy.beam_width=1,2,3,4,5", "limit=10"
    )
    assert server.completions <= 1.05 * episodes[episodes["strategy.beam_width"] == 5].completions.sum()


def test_transient_errors_and_low_concurrency_do_not_change_results(server, tmp_path):
    jobs = [*get_server_overrides(server), "strategy=bfs,mcts", "limit=3", "cache_dir=null"]
    run_without_report(tmp_path / "clean", *jobs)
    server.error = fail_every(10, 500)
    run_without_report(tmp_path / "faulty", *jobs, "model.concurrency=3")
    assert_same_results(tmp_path / "clean", tmp_path / "faulty")


def test_failed_episode_is_an_error_row_and_is_retried_on_rerun(server, tmp_path, capsys):
    server.error = lambda number, body: 500 if body["messages"][0]["content"].endswith(first) else None
    first = tot_bench.solve(example=1, model="sim").row["example_id"]
    jobs = [*get_server_overrides(server), "model.retries=0", "limit=3"]
    episodes = run_cli(tmp_path / "out", *jobs, expected_status=3)
    assert episodes.error.notna().tolist() == episodes.score.isna().tolist() == [True, False, False]
    assert "1 of 3 episodes failed" in capsys.readouterr().err
    server.error = None
    assert run_cli(tmp_path / "out", *jobs).score.notna().all()


def test_non_retryable_error_logs_one_line(server, tmp_path, capsys):
    server.error = "no_quota"
    assert main([*get_server_overrides(server), f"out={tmp_path / 'out'}"]) == 1
    assert "Add credit" in capsys.readouterr().err.splitlines()[-1]


def test_python_api_logs_the_billed_cost_after_an_error(server, tmp_path, capsys):
    server.error = lambda number, body: "no_quota" if number > 2 else None
    jobs = [*get_server_overrides(server), PRICE_OVERRIDE, "model.concurrency=1", "cache_dir=null"]
    for call in (partial(tot_bench.run, limit=1, out=tmp_path / "out"), partial(tot_bench.solve, "4 5 6 10")):
        server.requests = server.prompt_tokens = server.completion_tokens = 0
        with pytest.raises(tot_bench.UserError, match="Add credit"):
            call(*jobs, task="game24")
        assert (
            parse_billed_usd(capsys.readouterr().err) == pytest.approx(compute_server_cost(server), abs=1e-4)
            and compute_server_cost(server) > 0.001
        )


def test_adaptation_is_logged_once_and_recorded(server, tmp_path, capsys):
    server.quirks = {"ignores_n"}
    run_without_report(tmp_path / "out", *get_server_overrides(server), "limit=2")
    (note,) = json.loads((tmp_path / "out/manifest.json").read_text())["adaptations"]
    assert "ignores n" in note and capsys.readouterr().err.count(note) == 1
    server.quirks = set()
    for cache, notes in [([], [note]), (["cache_dir=null"], [])]:  # the note stays with the cached samples
        run_without_report(tmp_path / "out", *get_server_overrides(server), "limit=2", *cache)
        assert json.loads((tmp_path / "out/manifest.json").read_text())["adaptations"] == notes


def test_cost_limit_finishes_whole_episodes_and_rerun_resumes(server, tmp_path, capsys):
    server.latency = 0.005
    jobs = [*get_server_overrides(server), PRICE_OVERRIDE, "model.max_tokens=200", "limit=30"]
    limited = run_cli(tmp_path / "out", *jobs, "max_usd=1", expected_status=3)
    finished = limited[limited.stop_reason != "unfinished"]
    assert 0.9 < compute_server_cost(server) <= 1
    assert finished.billed_usd.sum() > 0.5 and limited.score.count() == len(finished) < 30
    assert "run the command again" in capsys.readouterr().err
    complete = run_cli(tmp_path / "out", *jobs, "max_usd=20")
    assert complete.score.count() == 30 and server.completions == complete.completions.sum()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_repeats_only_in_flight_requests(signal_number, server, tmp_path):
    jobs = [
        *get_server_overrides(server),
        PRICE_OVERRIDE,
        "max_usd=50",
        "model.max_tokens=200",
        "model.concurrency=8",
        "limit=8",
    ]
    expected_requests = run_without_report(tmp_path / "clean", *jobs, "cache_dir=null").requests.sum()
    server.requests = server.prompt_tokens = server.completion_tokens = 0
    server.latency = 0.02
    with start_cli_process(*jobs, f"out={tmp_path / 'out'}") as process:
        wait_until(lambda: server.requests > expected_requests * 0.6, process)
        process.send_signal(signal_number)
        output, _ = process.communicate()
    if signal_number != signal.SIGKILL:
        assert process.returncode == 128 + signal_number and "Traceback" not in output
        stored = pd.read_parquet(tmp_path / "out/episodes.parquet")
        assert 0 < stored.score.count() == pd.read_csv(tmp_path / "out/episodes.csv").score.count() < 8
        assert (tmp_path / "out/report.html").exists()
        assert stored.billed_usd.sum() < parse_billed_usd(output) <= compute_server_cost(server) + 1e-4
    server.latency = 0
    run_without_report(tmp_path / "out", *jobs)
    assert server.requests <= expected_requests + 8
    assert_same_results(tmp_path / "clean", tmp_path / "out")


def test_a_full_disk_loses_nothing(server, tmp_path):
    jobs = [*get_server_overrides(server), "limit=4"]
    run_without_report(tmp_path / "clean", *jobs)
    request_count = server.requests

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, 5_000))

    with start_cli_process(*jobs, f"out={tmp_path / 'out'}", preexec_fn=limit_file_size) as process:
        output, _ = process.communicate()
    assert process.returncode == 1 and "File too large" in output and "Traceback" not in output
    run_without_report(tmp_path / "out", *jobs)
    assert server.requests == request_count
    assert_same_results(tmp_path / "clean", tmp_path / "out")


def test_dry_run_sends_nothing_and_its_range_contains_the_actual_cost(server, tmp_path, capsys):
    jobs = [*get_server_overrides(server), PRICE_OVERRIDE, "strategy=cot_sc,bfs", "strategy.beam_width=2,5", "limit=10"]
    assert main(["-m", *jobs, "dry_run=true", f"out={tmp_path / 'out'}"]) == 0
    assert "bfs strategy.beam_width=5" in capsys.readouterr().out
    estimate = tot_bench.estimate(*jobs)
    assert server.requests == 0 and not (tmp_path / "out").exists()
    assert estimate.total.requests.likely < sum(job.requests.likely for job in estimate.jobs)
    run_without_report(tmp_path / "out", *jobs)
    assert estimate.total.requests.likely == pytest.approx(server.requests, rel=0.2)
    # This server counts words, of which there are fewer than tokens.
    assert estimate.total.usd.low / 2 < compute_server_cost(server) < estimate.total.usd.high


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_does_not_interrupt_writing_the_report(signal_number, tmp_path):
    with start_cli_process("model=sim", "limit=2", f"out={tmp_path}", process_group=0) as process:
        while not any(tmp_path.glob(".publishing-*")) and not (tmp_path / "report.html").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.002)
        os.killpg(process.pid, signal_number)
        output, _ = process.communicate()
    assert output.count("Report:") == 1 and "Traceback" not in output
    assert not any(tmp_path.glob(".publishing-*"))
