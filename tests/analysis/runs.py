"""Results directories for tests: real runs without a report, and modified copies of them."""

import asyncio
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tot_bench.report.results import load
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import RunHooks, run_locally

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")  # cot and bfs b=1 on three puzzles, simulated


def run_and_load(out, overrides, settings=None):
    run_config = ParsedArguments([*overrides.split(), f"out={out}"], settings or {}, None).run_config
    asyncio.run(run_locally(run_config, RunHooks()))
    return load(out)


def copy_results(original, directory, **columns):
    """Copy a results directory, replacing each of `columns` in its episode table with a list or a scalar."""
    shutil.copytree(original, directory)
    table = pq.read_table(directory / "episodes.parquet")
    for name, value in columns.items():
        values = value if isinstance(value, list) else [value] * len(table)
        dtype = table[name].type if all(item is None for item in values) else None
        table = table.set_column(table.column_names.index(name), name, pa.array(values, dtype))
    pq.write_table(table, directory / "episodes.parquet")
    return directory
