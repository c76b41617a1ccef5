"""Builds strategies and runs experiments from the presets in conf/."""

import subprocess
import sys
from functools import cache

from tot_bench.config.compose import ConfigComposer, instantiate_component
from tot_bench.config.sweep import expand_sweep

COMPOSER = ConfigComposer()
STRATEGIES = [name for name in COMPOSER.list_options("strategy") if name != "codet"]  # it requires a code task


@cache
def build_strategy(strategy, task, **settings):
    """Build `strategy` with the defaults that `task` suggests."""
    (config,) = expand_sweep({"strategy": [strategy], "task": [task], "model": ["sim"]}, COMPOSER)
    return instantiate_component(config["strategy"] | settings, "strategy")


def run_experiment(name, out, *overrides):
    """Run the experiment `name` in a subprocess and return its episode table."""
    import pandas as pd

    subprocess.run(
        [sys.executable, "-m", "tot_bench", "-m", f"experiment={name}", f"out={out}", *overrides], check=True
    )
    return pd.read_parquet(out / "episodes.parquet")
