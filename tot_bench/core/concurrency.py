"""Runs the async checks and graders of a task concurrently, under one limit for the whole run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
R = TypeVar("R")

MAX_CONCURRENT_CALLS = 64  # each may hold a process or a connection

_semaphores: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()


async def map_concurrently(function: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Return `function(item)` for each item, in order. If a call raises, cancel the others and propagate it."""
    semaphore = _semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MAX_CONCURRENT_CALLS))

    async def call_with_limit(item: T) -> R:
        async with semaphore:
            return await function(item)

    tasks = [asyncio.create_task(call_with_limit(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
