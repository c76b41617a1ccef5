"""The prices that a LiteLLM proxy reports for its aliases at `GET /model/info`."""

from typing import Any

from pydantic import BaseModel, NonNegativeFloat, ValidationError

from tot_bench.core import Price

STREAM_COST_HEADER = {"X-LiteLLM-Include-Cost-In-Streaming-Usage": "true"}


class TokenCosts(BaseModel):
    """USD per token."""

    input_cost_per_token: NonNegativeFloat | None = None
    output_cost_per_token: NonNegativeFloat | None = None
    cache_read_input_token_cost: NonNegativeFloat | None = None
    cache_creation_input_token_cost: NonNegativeFloat | None = None


class Deployment(BaseModel):
    model_name: str
    model_info: TokenCosts


class ModelInfoResponse(BaseModel):
    data: list[Deployment]


def parse_alias_price(payload: Any, alias: str) -> Price | None:
    """Return the price of the most expensive deployment of `alias`, or None if `payload` has no nonzero price."""
    try:
        deployments = ModelInfoResponse.model_validate(payload).data
    except ValidationError:
        return None
    costs = [deployment.model_info for deployment in deployments if deployment.model_name == alias]
    highest = max(costs, key=lambda cost: cost.output_cost_per_token or 0, default=None)
    if highest is None or not highest.output_cost_per_token:  # the proxy reports 0 for a price that it does not know
        return None
    return Price(
        input=_convert_to_rate(highest.input_cost_per_token) or 0,
        output=_convert_to_rate(highest.output_cost_per_token) or 0,
        cached=_convert_to_rate(highest.cache_read_input_token_cost),
        cache_write=_convert_to_rate(highest.cache_creation_input_token_cost),
    )


def _convert_to_rate(usd_per_token: float | None) -> float | None:
    return round(usd_per_token * 1e6, 9) if usd_per_token else None
