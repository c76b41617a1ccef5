"""Times the samples of in-process backends, so that their seconds exclude loading and waiting in our own queues."""

from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import replace

from tot_bench.core import Completion

_durations: ContextVar[list[float]] = ContextVar("durations")


def record_duration(seconds: float) -> None:
    """Add `seconds` of computation to the sample that the current task is generating, if any."""
    _durations.get([]).append(seconds)


async def time_sample(sample: Awaitable[Completion]) -> Completion:
    """Await `sample`, and set its `seconds` to the sum of the durations recorded meanwhile."""
    durations: list[float] = []
    token = _durations.set(durations)
    try:
        return replace(await sample, seconds=sum(durations))
    finally:
        _durations.reset(token)
