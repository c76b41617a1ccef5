"""Token prices from the offline genai-prices list."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any

from tot_bench.core import Price
from tot_bench.core.usage import TokenCounts

# Models without public weights. A loopback server for one of them must be a proxy.
HOSTED_MODEL_PATTERN = re.compile(
    r"(ft:)?(chat)?gpt-([3-9]|chat)|o[1-9](-|$)|codex-|claude-|gemini-|grok-([3-9]|code)|sonar(-|$)"
    r"|deepseek-(chat|reasoner|flash)$|mistral-medium|magistral-medium|.*stral-\w+-latest$|qwen[\d.]*-(max|plus|turbo)"
)
# LiteLLM's provider prefixes that are not Hugging Face Hub organizations.
HOSTED_PROVIDERS = ("openrouter", "azure", "bedrock", "vertex_ai", "groq", "together_ai", "fireworks_ai", "cerebras")
REASONING_MODEL_PATTERN = re.compile(
    r"^(o[1-9](-|$)|gpt-([5-9]|oss)|codex-|gemini-(2\.5|[3-9])|grok-(3-mini|[4-9]|code)|qwq|magistral|minimax-m)"
    r"|^deepseek-(r1|flash|v[4-9])|^qwen3|^smollm3|^glm-(4\.[5-9]|[5-9])|reason|think"
    r"|^claude-([a-z]+-)?[5-9]\b"
)
NON_REASONING_MODEL_PATTERN = re.compile(r"non-reasoning|-chat|instruct|coder|flash-lite")
# Multiples of the standard price, for a service tier that the list has no rates for. Only Azure's flex discount applies
# to every model that accepts the tier.
TIER_MULTIPLIERS = {"priority": 2.0}
AZURE_TIER_MULTIPLIERS = TIER_MULTIPLIERS | {"flex": 0.5}


@cache
def is_hosted_model(name: str) -> bool:
    provider = name.lower().partition("/")[0]
    return provider in HOSTED_PROVIDERS or bool(HOSTED_MODEL_PATTERN.match(_strip_provider_prefix(name)))


def is_reasoning_model(name: str) -> bool:
    """Return whether the model `name` reasons by default."""
    name = _strip_provider_prefix(name)
    return bool(REASONING_MODEL_PATTERN.search(name)) and not NON_REASONING_MODEL_PATTERN.search(name)


def _strip_provider_prefix(name: str) -> str:
    return re.sub(r"^.*(/|anthropic\.)", "", name.lower())


@dataclass(frozen=True)
class PriceEntry:
    """One model's entry in the price list."""

    provider: Any
    model: Any
    tier: str | None  # the service tier that requests ask for

    def compute_cost(self, tokens: TokenCounts, tier: str | None = None, when: datetime | None = None) -> float:
        """Return the cost in USD, including long-prompt and time-of-day rates."""
        from genai_prices import Usage

        usage = Usage(
            input_tokens=tokens.prompt,
            output_tokens=tokens.completion,
            cache_read_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_write,
        )
        context = {"service_tier": tier} if (tier := tier or self.tier) else None
        cost = self.model.calc_price(usage, self.provider, genai_request_timestamp=when, price_context=context)
        return float(cost.total_price) * self._get_tier_multiplier(tier)

    def _get_tier_multiplier(self, tier: str | None) -> float:
        if tier is None or any(variant.when.get("service_tier") == tier for variant in self.model.price_variants or ()):
            return 1.0
        return (AZURE_TIER_MULTIPLIERS if self.provider.id == "azure" else TIER_MULTIPLIERS).get(tier, 1.0)

    @cached_property
    def price(self) -> Price:
        """The rates at the most expensive hour of the day, so that a comparison does not depend on when it ran."""
        hours = [datetime.now(UTC).replace(hour=hour, minute=45) for hour in range(24)]
        peak = max(hours, key=lambda hour: self.compute_cost(TokenCounts(1000, 1000), when=hour))

        def compute_rate(thousand_tokens: TokenCounts) -> float:  # too few for a long-prompt rate
            return round(self.compute_cost(thousand_tokens, when=peak) * 1000, 9)

        input_rate, cached = compute_rate(TokenCounts(1000, 0)), compute_rate(TokenCounts(1000, 0, cached=1000))
        cache_write = compute_rate(TokenCounts(1000, 0, cache_write=1000))
        return Price(
            input=input_rate,
            output=compute_rate(TokenCounts(0, 1000)),
            cached=None if cached == input_rate else cached,
            cache_write=None if cache_write == input_rate else cache_write,
        )


@cache
def find_price_entry(name: str, base_url: str | None = None, tier: str | None = None) -> PriceEntry | None:
    """Return the entry of the provider at `base_url`. For a hosted model, fall back to its developer's entry."""
    from genai_prices import Usage, calc_price

    lookups: list[tuple[str, dict[str, Any]]] = [(name, {"provider_api_url": base_url})] if base_url else []
    if is_hosted_model(name):
        provider, _, rest = name.partition("/")
        lookups += [(rest, {"provider_id": provider.removesuffix("_ai")})] if rest else []
        lookups += [(_strip_provider_prefix(name), {})]
    for model, options in lookups:
        try:
            result = calc_price(Usage(output_tokens=1000), model, **options)
        except LookupError:
            continue
        if result.total_price:  # the list also holds models whose price it does not know
            # genai-prices ignores the tier of a model that a provider inherits, as Azure does OpenAI's.
            return PriceEntry(replace(result.provider, models=[result.model]), result.model, tier)
    return None
