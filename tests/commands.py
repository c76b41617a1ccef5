"""Helpers that run the command line, in this process or in a subprocess."""

import asyncio
import re
import subprocess
import sys

import pandas as pd

from tot_bench.cli import main
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import RunHooks, run_locally


def get_server_overrides(server):
    return ["model=openai", "model.name=test", f"model.base_url={server.url}"]


def run_cli(directory, *arguments, expected_status=0):
    """Run the command line and return its episode table."""
    assert main(["-m", f"out={directory}", *arguments]) == expected_status
    return pd.read_parquet(directory / "episodes.parquet")


def run_without_report(directory, *arguments):
    """Run all episodes to completion and return the episode table, skipping the slow report."""
    stats = asyncio.run(run_locally(ParsedArguments([f"out={directory}", *arguments]).run_config, RunHooks()))
    assert not stats.describe_incomplete_episodes()
    return pd.read_parquet(directory / "episodes.parquet")


def start_cli_process(*arguments, **options):
    command = [sys.executable, "-m", "tot_bench", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def assert_same_results(first, second):
    """Assert that all stored rows are equal, except for the billed cost and the measured seconds."""
    for name in ("episodes", "nodes", "calls"):
        tables = [pd.read_parquet(directory / f"{name}.parquet") for directory in (first, second)]
        pd.testing.assert_frame_equal(*(table.filter(regex="^(?!billed_usd$|.*seconds$)") for table in tables))


def parse_billed_usd(output):
    """Parse the billed cost in USD, which must appear exactly once in `output`."""
    (cost,) = re.findall(r"^Billed: \$([\d.]*\d)", output, re.MULTILINE)
    return float(cost)
