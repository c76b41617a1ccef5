import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from commands import assert_same_results, get_server_overrides, parse_billed_usd, run_without_report, start_cli_process
from game24_chat import generate_completion
from loopback import Loopback

from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.launcher import Shard, partition_episodes

SWEEP = ["strategy=cot,bfs", "strategy.beam_width=1,2", "limit=5", "cache_dir=null"]
PRICE_OVERRIDES = ["model.price={input:30,output:60}", "model.max_tokens=200"]


def run_subprocess(out, *arguments, status=0):
    with start_cli_process("-m", f"out={out}", *arguments) as process:
        output, _ = process.communicate()
    assert process.returncode == status, output
    return output


def compare_with_one_process(directory, *launcher):
    with Loopback(generate_completion) as server:
        run_without_report(directory / "local", *get_server_overrides(server), *SWEEP)
        local_completions = server.completions
        run_subprocess(directory / "distributed", *get_server_overrides(server), *SWEEP, *launcher, "shards=2")
        assert server.completions == 2 * local_completions
    assert_same_results(directory / "local", directory / "distributed")


def test_shards_keep_the_jobs_of_an_example_together():
    run_config = ParsedArguments(["model=sim", "seed=0,1,2", "limit=5"]).run_config
    assert partition_episodes(run_config, 2) == [range(6), range(6, 15)]
    assert len(partition_episodes(run_config, 99)) == 5


def test_submitit_gives_the_same_rows(tmp_path):
    compare_with_one_process(tmp_path, "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5")


def test_ray_gives_the_same_rows(tmp_path):
    """Ray probes cloud metadata addresses at startup, so it runs in a network namespace with only loopback."""
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs unshare and ip, and permission to create a network namespace")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    paths = [str(Path(__file__).parents[1]), *filter(None, sys.path)]
    environment = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, __file__, tmp_path]
    subprocess.run([*isolated, *command], env=os.environ | environment, check=True, timeout=300)


def test_cost_limit_is_enforced_across_processes(tmp_path):
    with Loopback(generate_completion) as server:
        launcher = ["hydra/launcher=submitit_local", "shards=2", "max_usd=0.8"]
        output = run_subprocess(tmp_path / "out", *get_server_overrides(server), *PRICE_OVERRIDES, *launcher, status=3)
    assert 0.7 < (30 * server.prompt_tokens + 60 * server.completion_tokens) / 1e6 <= 0.8
    assert parse_billed_usd(output) == pytest.approx(
        (30 * server.prompt_tokens + 60 * server.completion_tokens) / 1e6, abs=1e-4
    )
    assert "a shard's part of max_usd allows $0.4" in output


def test_sigterm_stops_workers_and_keeps_their_episodes_and_cost(tmp_path):
    with Loopback(generate_completion, error=lambda number, body: "hang" if number > 3 else None) as server:
        jobs = [*get_server_overrides(server), *PRICE_OVERRIDES, "strategy=cot", "limit=6", "model.concurrency=1"]
        with start_cli_process(
            *jobs, "hydra/launcher=submitit_local", "shards=1", f"out={tmp_path / 'out'}"
        ) as process:
            while server.requests < 4:
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.01)
            process.send_signal(signal.SIGTERM)
            output, _ = process.communicate()
    assert process.returncode == 143 and "without reporting" not in output, output
    assert parse_billed_usd(output) == pytest.approx(
        (30 * server.prompt_tokens + 60 * server.completion_tokens) / 1e6, abs=1e-4
    )
    assert pd.read_csv(tmp_path / "out/episodes.csv").score.count() == 3


def test_non_retryable_error_in_a_worker_logs_one_line(tmp_path):
    with Loopback(generate_completion, error="no_credit") as server:
        output = run_subprocess(
            tmp_path / "out", *get_server_overrides(server), "hydra/launcher=submitit_local", "shards=1", status=1
        )
    assert "Add credit" in output.splitlines()[-1] and "Traceback" not in output


def test_restarted_shard_sends_no_requests(tmp_path):
    with Loopback(generate_completion) as server:
        parsed = ParsedArguments([*get_server_overrides(server), *PRICE_OVERRIDES, "max_usd=0.1"])
        shard = Shard(parsed.job_configs, parsed.run_config.fingerprint, range(20), tmp_path, Path.cwd(), [])
        shard.run()
        request_count = server.requests
        shard.run()
        assert server.requests == request_count > 0


if __name__ == "__main__":
    compare_with_one_process(
        Path(sys.argv[1]), "hydra/launcher=ray", "+hydra.launcher.ray.init.include_dashboard=false"
    )
