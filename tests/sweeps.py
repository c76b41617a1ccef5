"""Runs a sweep without its report, which takes seconds to render."""

import asyncio

import pandas as pd

from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import RunHooks, run_locally


def run_sweep(out, *overrides):
    """Run a sweep and return its episode and node tables."""
    asyncio.run(run_locally(ParsedArguments([*overrides, f"out={out}"]).run_config, RunHooks()))
    return pd.read_parquet(out / "episodes.parquet"), pd.read_parquet(out / "nodes.parquet")
