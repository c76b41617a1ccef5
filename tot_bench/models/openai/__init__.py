"""The backend for any server that implements the OpenAI chat completions API."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from pydantic import JsonValue

from tot_bench.core import Completion, Price, Request, UserError
from tot_bench.core.parsing import is_reasoning_requested
from tot_bench.core.usage import TokenCounts

from ..cache import ModelCache
from ..client import Gateway
from ..endpoint import Endpoint
from ..litellm import STREAM_COST_HEADER, parse_alias_price
from ..pricing import PriceEntry, find_price_entry, is_hosted_model
from .anthropic import AnthropicAdapter
from .chat_adapter import ChatAdapter, OllamaAdapter
from .openrouter import OpenRouterAdapter
from .providers import DIALECT_HINT, NEUTRAL_SAMPLING_FILTERS, PROVIDERS, ApiName, ProviderName, detect_provider

PROXY_PRICE_TIMEOUT_SECONDS = 15
ADAPTER_CLASSES = {"ollama": OllamaAdapter, "openrouter": OpenRouterAdapter, "anthropic": AnthropicAdapter}
RESERVED_BODY_FIELDS = {
    "model",
    "messages",
    "n",
    "seed",
    "stream",
    "temperature",
    "max_tokens",
    "max_completion_tokens",
}


class OpenAI(Endpoint):
    can_think: ClassVar[bool] = True

    dialect: ProviderName | None = None
    api: ApiName | None = None  # None is chat completions, unless the server requires the Responses API
    extra_body: dict[str, JsonValue] | None = None

    @property
    def is_remote(self) -> bool:
        """Whether requests leave this machine. A hosted model on loopback is behind a proxy."""
        return not self.is_loopback or is_hosted_model(self.label)

    @property
    def supports_prefill(self) -> bool:
        return PROVIDERS[self.provider_name].supports_prefill

    @property
    def provider_name(self) -> ProviderName:
        if name := self.dialect or detect_provider(self.base_url):
            return name
        if not is_hosted_model(self.label):
            return "other"
        return "deepseek" if "deepseek-" in self.label.lower() else "openai"

    def identity(self) -> Mapping[str, Any]:
        server = self.cache_as or self.base_url
        return {"backend": "openai", "name": self.name, "server": server, "extra_body": self.extra_body or {}}

    def known_price(self) -> Price | None:
        if self.price is None and (entry := self._price_entry):
            return entry.price
        return self.price or self.proxy_price

    @cached_property
    def proxy_price(self) -> Price | None:
        """The price that a proxy reports for this alias. It is None until `set_proxy_price` is called."""
        return None

    @property
    def may_have_proxy_price(self) -> bool:
        """Whether the price is unknown, and the server may be a proxy that reports it."""
        return not (self.price or self._price_entry or detect_provider(self.base_url))

    async def fetch_proxy_price(self) -> Price | None:
        return parse_alias_price(await self.fetch_json("model/info", PROXY_PRICE_TIMEOUT_SECONDS), self.label)

    def set_proxy_price(self, price: Price) -> None:
        vars(self)["proxy_price"] = price  # not a setting, so it is in no config hash

    def get_ignored_settings(self) -> Mapping[str, str]:
        """Return the settings that the provider accepts but does not apply, each with its condition."""
        is_disabled_in_body = (self.extra_body or {}).get("thinking") == {"type": "disabled"}
        if is_disabled_in_body or is_reasoning_requested(self.sampling) is False:
            return {}
        names = PROVIDERS[self.provider_name].ignored_while_reasoning
        return {name: "unless thinking=false" for name in names if getattr(self, name) is not None}

    def compute_cost(self, tokens: TokenCounts, tier: str | None = None) -> float | None:
        if self.price is None and (entry := self._price_entry):
            return entry.compute_cost(tokens, tier)
        return super().compute_cost(tokens)

    def check(self) -> None:
        super().check()
        provider, extra_body = PROVIDERS[self.provider_name], self.extra_body or {}
        if reserved_fields := sorted(RESERVED_BODY_FIELDS.intersection(extra_body)):
            raise UserError(
                f"model.extra_body cannot set {reserved_fields[0]}: the cache and the cost limit depend on it."
            )
        for name in ("top_p", "top_k", "min_p", "reasoning_effort", "thinking_tokens"):
            if getattr(self, name) in (None, NEUTRAL_SAMPLING_FILTERS.get(name)):
                continue
            if name in extra_body:
                raise UserError(f"Set model.{name} or model.extra_body.{name}, but not both.")
            if name in provider.unsupported_settings:
                hint = provider.reasoning_budget_hint if name == "thinking_tokens" else "Leave it unset."
                message = f"{provider.display_name} does not support model.{name}. {hint} {self._dialect_hint}"
                raise UserError(message.strip())
        if self.provider_name == "openrouter" and self.reasoning_effort and self.thinking_tokens:
            raise UserError("OpenRouter takes model.reasoning_effort or model.thinking_tokens, but not both.")

    def create_adapter(self, cache: ModelCache) -> ChatAdapter:
        if self.proxy_price:
            self.connection.add_headers(STREAM_COST_HEADER)
        adapter_class = ADAPTER_CLASSES.get(self.provider_name, ChatAdapter)
        return adapter_class(
            self, cache, self.provider_name, self.extra_body or {}, api=self.api, dialect_hint=self._dialect_hint
        )

    async def can_continue(self) -> bool:
        return PROVIDERS[self.provider_name].supports_prefill and is_reasoning_requested(self.sampling) is False

    async def complete(self, request: Request) -> Sequence[Completion]:
        """Complete `request` for a custom backend that wraps this one, with no persistent cache or cost limit."""
        return await self._own_gateway.create_client(self).complete(request)

    async def close(self) -> None:
        if gateway := vars(self).pop("_own_gateway", None):
            await gateway.aclose()
        await super().close()

    @cached_property
    def _own_gateway(self) -> Gateway:
        return Gateway(None)

    @property
    def _dialect_hint(self) -> str:
        """The hint for errors about settings, if the dialect is inferred from neither the config nor the host."""
        return "" if self.dialect not in (None, "other") or detect_provider(self.base_url) else DIALECT_HINT

    @property
    def _price_entry(self) -> PriceEntry | None:
        tier = (self.extra_body or {}).get("service_tier")
        if not self.is_remote:
            return None
        return find_price_entry(self.label, self.base_url, tier if isinstance(tier, str) else None)
