"""Usage in each compute unit, prices and per-episode budgets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from .settings import Settings

CHARS_PER_TOKEN = 3.5
FLOPS_PER_PARAMETER = 2  # for each token: one multiplication and one addition

ParameterCount = Annotated[float, Field(ge=0, lt=1e15)]


def estimate_tokens(text: str) -> int:
    """Estimate the token count of `text`, for backends that report none."""
    return round(len(text) / CHARS_PER_TOKEN)


class TokenCounts(NamedTuple):
    """The billed tokens of one request."""

    prompt: int
    completion: int
    cached: int = 0  # of the prompt
    cache_write: int = 0


class Price(Settings):
    """Prices in USD per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached: NonNegativeFloat | None = None  # prompt tokens read from the provider's cache; `input` unless set
    cache_write: NonNegativeFloat | None = None  # those written to it; `input` unless set

    def compute_cost(self, prompt_tokens: int, completion_tokens: int, cached: int = 0, cache_write: int = 0) -> float:
        """Return the cost in USD. `cached` and `cache_write` are subsets of `prompt_tokens`."""
        total = prompt_tokens * self.input + completion_tokens * self.output
        if self.cached is not None:
            total += cached * (self.cached - self.input)
        if self.cache_write is not None:
            total += cache_write * (self.cache_write - self.input)
        return total / 1e6


@dataclass(slots=True)
class Usage:
    """Counts in each compute unit. Treat it as immutable: a frozen dataclass is 3x slower to construct."""

    requests: int = 0
    completions: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = 0.0  # None when any part of it has no known price
    flops: int | None = 0  # None when the size of any model is unknown
    # Latency belongs to an episode, so it is 0 for one sample or one model. Addition assumes that the parts are serial.
    sequential_tokens: int = 0
    latency_seconds: float | None = 0.0  # None when any completion has no measured duration

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.completions + other.completions,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
            None if self.flops is None or other.flops is None else self.flops + other.flops,
            self.sequential_tokens + other.sequential_tokens,
            add_costs(self.latency_seconds, other.latency_seconds),
        )


def compute_flops(active_parameters: int | None, num_tokens: int) -> int | None:
    """Return the FLOPs of the weight matrices, as an integer so that sums are exact. Attention is not counted."""
    return None if active_parameters is None else FLOPS_PER_PARAMETER * active_parameters * num_tokens


def add_costs(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def allocate_proportionally(total: int, weights: Sequence[int]) -> list[int]:
    """Split `total` into integers proportional to `weights`, or equally if all weights are 0."""
    if not total:
        return [0] * len(weights)
    if not any(weights):
        weights = [1] * len(weights)
    total_weight = sum(weights)
    ends = [round(total * weight / total_weight) for weight in accumulate(weights)]
    return [end - start for start, end in pairwise([0, *ends])]


class Budget(Settings):
    """Limits for one episode. `nodes` is exact; the others are checked between batches of requests."""

    nodes: PositiveInt | None = None
    tokens: PositiveInt | None = None
    usd: PositiveFloat | None = None
    flops: PositiveFloat | None = None

    def find_exceeded_limit(self, usage: Usage) -> str | None:
        """Return the name of the token, USD or FLOP limit that `usage` has reached, or None."""
        if self.tokens is not None and usage.tokens >= self.tokens:
            return "budget.tokens"
        if self.usd is not None and (usage.cost_usd or 0) >= self.usd:
            return "budget.usd"
        if self.flops is not None and (usage.flops or 0) >= self.flops:
            return "budget.flops"
        return None
