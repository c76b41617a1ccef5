"""The adapter for OpenRouter, which otherwise balances requests over providers and quantizations.

One upstream endpoint is pinned per model. Its tag is part of the served model's name, so the cache keeps each
endpoint's samples apart, results record it, and later runs pin the same one.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ValidationError

from tot_bench.core import Request, Sampling, UserError

from .. import faults
from ..adapter import OnChunk, PendingRequest, Probe
from .capabilities import HIGH_MAX_TOKENS
from .chat import ChatResponse
from .chat_adapter import ChatAdapter
from .providers import RequestBody

ENDPOINT_SEPARATOR = " via "
LISTING_TIMEOUT_SECONDS = 30
OPTIONAL_PARAMETERS = frozenset({"seed", "stop", "temperature", "max_tokens"})  # the adapter can omit or rename these
ROUTING_HINT = (
    "Unset the sampling setting that the provider lacks, or choose a provider: 'model.extra_body.provider.only=[NAME]'."
)


class UpstreamPricing(BaseModel):
    completion: float = 0.0


class UpstreamEndpoint(BaseModel):
    tag: str  # such as "deepinfra/fp8"
    provider_name: str
    quantization: str | None = None
    status: int | None = None  # negative while degraded
    supported_parameters: frozenset[str] = OPTIONAL_PARAMETERS
    context_length: int | None = None
    max_completion_tokens: int | None = None
    pricing: UpstreamPricing = UpstreamPricing()

    def matches(self, name: str) -> bool:
        return name.lower() in (self.tag, self.tag.partition("/")[0], self.provider_name.lower())


class OpenRouterAdapter(ChatAdapter):
    _has_listed_endpoints = False
    _endpoint: UpstreamEndpoint | None = None  # stays None if the server lists no endpoints

    def is_ready(self, request: Request) -> bool:
        return self._has_listed_endpoints and super().is_ready(request)

    async def prepare(self, request: Request, probe: Probe, count_affordable: Callable[[int], float]) -> None:
        async with self._listing_lock:
            if not self._has_listed_endpoints:
                await self._resolve_endpoint(self.backend.sampling)  # `request` may be a probe
                self._has_listed_endpoints = True
        if not super().is_ready(request):
            await super().prepare(request, probe, count_affordable)

    def try_adapt_request(self, pending: PendingRequest, count: int, error: faults.Fault) -> bool:
        if isinstance(error, faults.NotFoundError) and "requested parameters" in str(error):
            error.hint = ROUTING_HINT
        return super().try_adapt_request(pending, count, error)

    @cached_property
    def _listing_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    @property
    def _pinned_tag(self) -> str | None:
        if self._endpoint:
            return self._endpoint.tag
        return (self.cache.served_model or "").partition(ENDPOINT_SEPARATOR)[2] or None

    async def _resolve_endpoint(self, sampling: Sampling) -> None:
        payload = await self.backend.fetch_json(f"models/{self.backend.name}/endpoints", LISTING_TIMEOUT_SECONDS)
        try:
            endpoints = [UpstreamEndpoint.model_validate(entry) for entry in payload["data"]["endpoints"]]
        except (KeyError, TypeError, ValidationError):
            return
        if endpoints:
            fields = self._provider.build_fields(sampling) | {"top_p": sampling.top_p}
            required = {name for name, value in fields.items() if value is not None}
            preferences = self._extra_body.get("provider") or {}
            self._endpoint = endpoint = select_endpoint(endpoints, required, preferences, self._pinned_tag)
            self._unsupported.set_token_limits(endpoint.context_length, endpoint.max_completion_tokens)

    def _build_body(self, pending: PendingRequest, count: int, max_tokens: int) -> RequestBody:
        if self._endpoint:  # with require_parameters, OpenRouter would reject the request
            unused = set() if pending.request.sampling.stop else {"stop"}
            pending.unsupported_parameters |= OPTIONAL_PARAMETERS - self._endpoint.supported_parameters - unused
        body = super()._build_body(pending, count, max_tokens)
        routing = {"only": [tag], "allow_fallbacks": False} if (tag := self._pinned_tag) else {}
        return body | {"provider": {"require_parameters": True, **(body.get("provider") or {}), **routing}}

    async def _fetch_response(self, body: RequestBody, on_chunk: OnChunk) -> ChatResponse:
        response = await super()._fetch_response(body, on_chunk)
        endpoint, provider = self._endpoint, response.provider
        is_pinned = provider is None or (endpoint.matches(provider) if endpoint else "only" in body["provider"])
        if tag := (self._pinned_tag if is_pinned else None) or provider:
            response.model = f"{response.model or self.backend.name}{ENDPOINT_SEPARATOR}{tag}"
        return response


def select_endpoint(
    endpoints: Sequence[UpstreamEndpoint], required: set[str], preferences: Mapping[str, Any], pinned_tag: str | None
) -> UpstreamEndpoint:
    """Return the endpoint `pinned_tag`, or else the cheapest of those that best support the request.

    `preferences` is the user's `provider` object. The choice is deterministic, so that shards agree.
    """
    only, ignored, order, quantizations = (
        [value] if isinstance(value := preferences.get(name) or [], str) else value
        for name in ("only", "ignore", "order", "quantizations")
    )
    allowed = [
        endpoint
        for endpoint in endpoints
        if (not only or any(map(endpoint.matches, only)))
        and not any(map(endpoint.matches, ignored))
        and (not quantizations or endpoint.quantization in quantizations)
    ]
    if not allowed:
        tags = ", ".join(endpoint.tag for endpoint in endpoints)
        raise UserError(f"model.extra_body.provider excludes all of this model's OpenRouter endpoints: {tags}.")

    def compute_rank(endpoint: UpstreamEndpoint) -> tuple[Any, ...]:
        return (
            endpoint.tag != pinned_tag,
            len(required - endpoint.supported_parameters),
            next((index for index, name in enumerate(order) if endpoint.matches(name)), len(order)),
            "temperature" not in endpoint.supported_parameters,
            (endpoint.status or 0) < 0,
            (endpoint.max_completion_tokens or HIGH_MAX_TOKENS) < HIGH_MAX_TOKENS,
            endpoint.pricing.completion,
            endpoint.tag,
        )

    return min(allowed, key=compute_rank)
