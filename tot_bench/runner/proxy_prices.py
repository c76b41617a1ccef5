"""Fetches the price of each model that only a proxy knows, as for a LiteLLM alias."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from tot_bench.core import Backend, Price
from tot_bench.models.cache import ModelCache
from tot_bench.models.client import Gateway
from tot_bench.models.openai import OpenAI

METADATA_KEY = "proxy price"


async def load_proxy_prices(gateway: Gateway, backends: Sequence[Backend]) -> None:
    """Set `proxy_price` on `backends`. If the proxy is unreachable, use the cached price, so a rerun needs none."""
    backends_by_cache: defaultdict[ModelCache, list[OpenAI]] = defaultdict(list)
    for backend in backends:
        if isinstance(backend, OpenAI) and backend.may_have_proxy_price:
            backends_by_cache[gateway.get_model_cache(backend)].append(backend)
    for first, *_ in backends_by_cache.values():
        gateway.push_async_callback(first.close)
    prices = await asyncio.gather(*(group[0].fetch_proxy_price() for group in backends_by_cache.values()))
    for (cache, group), price in zip(backends_by_cache.items(), prices, strict=True):
        if price:
            cache.set_metadata(METADATA_KEY, price.model_dump())
        if rates := cache.get_metadata(METADATA_KEY):
            for backend in group:
                backend.set_proxy_price(Price(**rates))
