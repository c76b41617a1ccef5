"""Concurrency and rate limits for requests to a server."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

# Lower values go first. Earlier episodes finish while later ones wait, so an interrupted run has complete episodes.
EPISODE_PRIORITY: ContextVar[int] = ContextVar("episode_priority", default=0)

INITIAL_CONCURRENCY = 128
SLOW_INCREASE_STEP = 1 / 8  # against -1 for a 429, so that one 429 in ten responses does not throttle a run
RECOVERY_SUCCESS_COUNT = 32  # consecutive successes after which the limit grows at full speed again

Priority = tuple[int, int]
_SEQUENCE_NUMBERS = count()


def create_priority() -> Priority:
    """Create a priority for all queues. A request keeps it through retries and splits."""
    return EPISODE_PRIORITY.get(), next(_SEQUENCE_NUMBERS)


class AdmissionQueue(Generic[T]):
    """A priority queue of requests that wait for a limited resource."""

    def __init__(self, release: Callable[[T], None]) -> None:
        self.waiters: list[tuple[Priority, int, Callable[[], T | None], asyncio.Future[T]]] = []
        self._release = release

    async def acquire(self, priority: Priority, try_acquire: Callable[[], T | None]) -> T:
        """Wait until `try_acquire` returns a resource instead of None. Its exceptions propagate to the caller."""
        if not self.waiters and (resource := try_acquire()) is not None:
            return resource
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        heappush(self.waiters, (priority, next(_SEQUENCE_NUMBERS), try_acquire, future))
        self.dispatch_waiters()
        try:
            return await future
        except asyncio.CancelledError:
            if not future.cancelled() and not future.exception():
                self._release(future.result())
            raise

    def dispatch_waiters(self) -> None:
        """Admit as many waiters as possible. Call this whenever capacity may have increased."""
        while self.waiters:
            _, _, try_acquire, future = self.waiters[0]
            try:
                if not future.cancelled():
                    if (resource := try_acquire()) is None:
                        return
                    future.set_result(resource)
            except Exception as error:
                future.set_exception(error)
            heappop(self.waiters)


class AdaptiveConcurrencyLimiter:
    """A concurrency limit that doubles each round trip until a rate limit or a timeout. None means unlimited."""

    def __init__(self, max_concurrency: int | None) -> None:
        self.max_concurrency = math.inf if max_concurrency is None else min(max_concurrency, _get_max_sockets())
        self.limit = math.inf if max_concurrency is None else float(min(self.max_concurrency, INITIAL_CONCURRENCY))
        self._num_active = 0
        self._queue: AdmissionQueue[int] = AdmissionQueue(lambda _: self.release())
        self._num_consecutive_successes = RECOVERY_SUCCESS_COUNT
        self._last_decrease_time = 0.0

    async def acquire(self, priority: Priority | None = None) -> None:
        await self._queue.acquire(priority or create_priority(), self._try_acquire)

    def release(self) -> None:
        self._num_active -= 1
        self._queue.dispatch_waiters()

    def record_success(self) -> None:
        self._num_consecutive_successes += 1
        if self._queue.waiters:  # raise the limit only if it is reached
            step = 1 if self._num_consecutive_successes > RECOVERY_SUCCESS_COUNT else SLOW_INCREASE_STEP
            self.limit = min(self.max_concurrency, self.limit + step)

    def record_rate_limit(self) -> None:
        self._num_consecutive_successes = 0
        self.limit = max(1, (self._num_active if self.limit == math.inf else self.limit) - 1)

    def record_timeout(self, sent_at: float) -> None:
        self._num_consecutive_successes = 0
        if sent_at > self._last_decrease_time:  # earlier requests were sent under the previous limit
            self.limit = max(1, min(self.limit, self._num_active) / 2)
            self._last_decrease_time = time.monotonic()

    def _try_acquire(self) -> int | None:
        if self._num_active + 1 > self.limit:
            return None
        self._num_active += 1
        return 1


class RateLimiter:
    """Spreads requests or tokens evenly over time. None sets no limit."""

    def __init__(self, per_minute: float | None) -> None:
        self._seconds_per_unit = 60 / per_minute if per_minute else 0.0
        self._next_available_time = 0.0
        self._lock = asyncio.Lock()

    async def acquire(self, amount: float) -> None:
        if not self._seconds_per_unit and self._next_available_time <= time.monotonic():
            return
        async with self._lock:
            while (delay := self._next_available_time - time.monotonic()) > 0:
                await asyncio.sleep(min(delay, 1))  # a correction may shorten the wait
            self.add_usage(amount)

    def add_usage(self, amount: float) -> None:
        """Add `amount` to the usage. A negative amount corrects an overestimate."""
        self._next_available_time = max(self._next_available_time, time.monotonic()) + amount * self._seconds_per_unit

    def set_cooldown(self, seconds: float) -> None:
        self._next_available_time = max(self._next_available_time, time.monotonic() + seconds)


def _get_max_sockets() -> int:
    """Return half of the open file limit, leaving the rest for a second server and the cache."""
    max_open_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 1024
    return max(1, (max_open_files - 64) // 2)
