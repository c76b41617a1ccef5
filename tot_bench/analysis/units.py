"""The table of compute units that curves, comparisons, tables, figures and the HTML chart all read."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tot_bench.results.loader import RANDOM_BASELINE


@dataclass(frozen=True)
class ComputeUnit:
    """One measure of an episode's compute. Its key in `COMPUTE_UNITS` is its column in the episode table."""

    label: str
    file_stem: str
    visit_column: str  # the node column with the usage at the time of a visit
    # Latency only: the node column with one sample's duration. Parallel samples take their maximum, not their sum.
    duration_column: str | None = None
    scale: float = 1  # stored amounts are divided by this for display
    is_cost: bool = True  # shown beside each winner, whichever unit ranked it
    is_always_plotted: bool = True  # otherwise a figure is drawn only if no other figure has the same shape

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:]


COMPUTE_UNITS = {
    "tokens": ComputeUnit("tokens", "tokens", "spent_tokens"),
    "completion_tokens": ComputeUnit(
        "completion tokens", "completion_tokens", "spent_completion_tokens", is_cost=False
    ),
    "cost_usd": ComputeUnit("dollars", "dollars", "spent_usd"),
    "nodes_visited": ComputeUnit("nodes visited", "nodes", "visit", is_cost=False),
    "completions": ComputeUnit("completions", "completions", "spent_completions", is_cost=False),
    "flops": ComputeUnit("TFLOPs", "flops", "spent_flops", scale=1e12, is_always_plotted=False),
    "sequential_tokens": ComputeUnit(
        "sequential tokens", "sequential_tokens", "spent_sequential_tokens", "tokens", is_always_plotted=False
    ),
    "latency_seconds": ComputeUnit(
        "seconds", "latency_seconds", "spent_latency_seconds", "seconds", is_always_plotted=False
    ),
}
COST_UNITS = [name for name, unit in COMPUTE_UNITS.items() if unit.is_cost]
DURATION_COLUMNS = {name: unit.duration_column for name, unit in COMPUTE_UNITS.items() if unit.duration_column}

_SCORING_MODEL_COLUMNS = {"evaluator": "evaluator", "scorer": "scorer.name"}  # empty without a separate model
_GENERATOR_COLUMN = re.compile(r"model|models\.[^.]+")


def has_comparable_tokens(summary: pd.DataFrame) -> bool:
    """Return whether a token is the same amount of compute in every configuration of one group's `summary`."""
    configs = summary[(summary["control"] != RANDOM_BASELINE) & (summary["tokens"] > 0)]
    if len(configs) < 2:
        return True
    if configs["flops"].notna().all():
        flops_per_token = (configs["flops"] / configs["tokens"]).to_numpy(dtype=float)
        return bool(np.allclose(flops_per_token, flops_per_token[0], rtol=1e-6))
    names = [configs[column] for column in configs.columns if _GENERATOR_COLUMN.fullmatch(column)]
    for role, column in _SCORING_MODEL_COLUMNS.items():
        if column in configs:
            names.append(configs[column][configs[f"{role}_prompt_tokens"] > 0])
    return len({name for column in names for name in column.dropna()}) <= 1


def choose_primary_unit(summary: pd.DataFrame) -> str:
    """Choose the unit of one group's findings: FLOPs, or else dollars, if its tokens are not comparable."""
    if has_comparable_tokens(summary):
        return "tokens"
    configs = summary[(summary["control"] != RANDOM_BASELINE) & (summary["tokens"] > 0)]
    return next((unit for unit in ("flops", "cost_usd") if (configs[unit] > 0).all()), "tokens")
