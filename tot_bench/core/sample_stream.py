"""Iteration over samples in order of token time, with cancellation.

A sample that starts at time t and has n completion tokens finishes at t + n. A live model gives only a growing lower
bound on n, so a sample is returned once the bounds of all other samples have passed its finish time. The order and the
metered usage therefore depend on the completions alone, and never on the network or on the cache.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self

from .errors import BudgetExceededError, RequestFailed, UserError
from .graph import Node
from .model import RunningSample
from .problem import Question
from .request import Completion, Kind, Request
from .search_state import SearchState
from .solution_sampler import OUT_OF_SAMPLES, SolutionSampler, Trajectory
from .token_time import ROUND_START, TokenTime
from .usage import add_costs, estimate_tokens
from .usage_tracker import MeteredCompletion


@dataclass(eq=False, slots=True)
class _Segment:
    """One request of a running sample. A sample has more than one if it calls tools or its reasoning is extended."""

    sample_index: int
    request_index: int  # the sample index in the request
    trajectory: Trajectory
    start: TokenTime  # on the episode's clock
    sample_start_tokens: int
    request: Request | None = None  # None until it is sent
    source: RunningSample | None = None  # None for a model that cannot cancel
    completion: Completion | None = None

    def get_order_key(self) -> tuple[int, int]:
        """Return the finish time, or a lower bound on it while `completion` is None, and the sample index."""
        if self.source and not self.completion:
            self.completion = self.source.get_completion()
            if not self.completion:
                return self.start.tokens + self.source.min_tokens, self.sample_index
        return self.start.tokens + (self.completion.completion_tokens if self.completion else 0), self.sample_index


class SampleStream:
    """The samples of one prompt, as they finish. Leaving its `async with` block cancels those that are running.

    Attributes:
        finished: The nodes returned so far, in order.
        num_started: The number of samples started so far.
    """

    def __init__(
        self, state: SearchState, sampler: SolutionSampler, question: Question[Any], parents: tuple[Node, ...]
    ) -> None:
        self.finished: list[Node] = []
        self.num_started = 0
        self._state, self._sampler, self._question, self._parents = state, sampler, question, parents
        self._model, self._meter = sampler.model, state.meter
        self._has_confidence = (question.sampling or {}).get("logprobs") is not None
        self._start_tokens = self._meter.time.tokens
        self._segments: dict[int, _Segment] = {}  # by sample index
        self._round_index, self._round_offset = 0, ROUND_START
        self._template: Completion | None = None  # the first finished sample, which has the prompt's token counts
        self._is_open = False

    async def __aenter__(self) -> Self:
        if self._state.has_open_stream:
            raise UserError("search.stream() was called inside another stream. Open one stream at a time.")
        self._is_open = self._state.has_open_stream = True
        self._start_tokens = self._meter.time.tokens
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            if error is None or isinstance(error, BudgetExceededError):
                await self.cancel(list(self._segments))
        finally:
            self._is_open = self._state.has_open_stream = False
            for segment in self._segments.values():  # after a failure, only the bill is recorded
                if segment.source:
                    self._model.billed_usd = add_costs(self._model.billed_usd, await segment.source.close(None))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Node:
        if node := await self.next():
            return node
        raise StopAsyncIteration

    @property
    def time(self) -> int:
        """The sequential tokens since the stream was opened."""
        return self._meter.time.tokens - self._start_tokens

    @property
    def running(self) -> dict[int, int]:
        """The sequential tokens since each running sample started, by sample index."""
        now = self._meter.time.tokens
        return {index: now - segment.sample_start_tokens for index, segment in self._segments.items()}

    def start(self, count: int = 1) -> int:
        """Start `count` new samples at the current time.

        Returns:
            The number started: less than `count` if a limit sets `Search.cut_by`.

        Raises:
            BudgetExceededError: If a limit allows this stream no sample at all.
        """
        if not self._is_open:
            raise UserError("A stream must be open to start samples. Write `async with search.stream() as stream:`.")
        count, limit = self._count_allowed_samples(max(count, 0))
        if limit and not count and not self.num_started:
            raise BudgetExceededError(limit)
        self._state.exceeded_limit = limit or self._state.exceeded_limit
        now = self._meter.time
        for index in self._model.reserve_sample_indices(self._question, count):
            self._segments[index] = _Segment(index, index, Trajectory(self._question), now, now.tokens)
        self.num_started += count
        return count

    async def next(self, until: int | None = None) -> Node | None:
        """Advance the time to the next sample that finishes, and return it as an unvisited node.

        Args:
            until: The latest `time` to advance to.

        Returns:
            None if no sample is running, none finishes by `until`, or a budget has cancelled the rest.
        """
        deadline = math.inf if until is None else self._start_tokens + until
        while self._segments:
            if self.finished and (limit := self._find_exceeded_limit()):
                self._state.exceeded_limit = limit
                await self.cancel(list(self._segments))
                return None
            await self._send_requests()
            segment = await self._wait_for_first(self._segments.values(), deadline)
            if segment is None:
                self._advance_clock(TokenTime(int(deadline), None))
                return None
            if node := await self._finish_segment(segment):
                self.finished.append(node)
                return node
        return None

    async def cancel(self, indices: Iterable[int]) -> None:
        """Cancel the samples with these keys of `running`. Each is metered up to the current time."""
        if unknown_indices := (indices := set(indices)) - self._segments.keys():
            raise UserError(f"stream.cancel() takes keys of stream.running, got {unknown_indices}.")
        now = self._meter.time.tokens
        segments = [self._segments[index] for index in sorted(indices)]
        if any(segment.start.tokens < now for segment in segments):
            await self._send_requests()
        # A call of another method can advance the time beyond the lower bounds that `next` has waited for.
        while unfinished := [segment for segment in segments if not segment.completion]:
            if await self._wait_for_first(unfinished, now - 1) is None:
                break
        for segment in segments:
            del self._segments[segment.sample_index]
            num_tokens = min(segment.get_order_key()[0], now) - segment.start.tokens
            billed_usd = await segment.source.close(num_tokens) if segment.source else 0.0
            if num_tokens:
                self._record_cancellation(segment, num_tokens, billed_usd)
            else:
                self._model.billed_usd = add_costs(self._model.billed_usd, billed_usd)
            for sample in segment.trajectory.samples:
                self._meter.record_sample_use(sample)
                self._parents[0].calls.append(sample.call_index)
            self._model.counts["cancelled_samples"] += bool(segment.trajectory.samples)

    def _count_allowed_samples(self, count: int) -> tuple[int, str | None]:
        """Clamp `count` to the budget and the recording, and return it with the limit that lowered it, if any."""
        state = self._state
        allowed, limit = count, None
        if state.budget.nodes is not None:
            num_unvisited = len(self._segments) + sum(node.visit is None for node in self.finished)
            if (num_nodes := max(state.remaining_nodes - num_unvisited, 0)) < allowed:
                allowed, limit = num_nodes, "budget.nodes"
        if (num_recorded := self._model.binding.num_recorded_samples) is not None:
            num_unused = num_recorded - self._model.count_used_indices(self._question)
            if num_unused < allowed:
                allowed, limit = num_unused, OUT_OF_SAMPLES
        if allowed and (usage_limit := self._find_exceeded_limit()):
            return 0, usage_limit
        return allowed, limit

    def _find_exceeded_limit(self) -> str | None:
        """Return the limit that the episode has reached, counting the tokens of the running samples."""
        if not self._state.has_usage_limit:
            return None
        now = self._meter.time.tokens
        num_tokens = sum(now - segment.start.tokens for segment in self._segments.values())
        prompt_tokens = len(self._segments) * self._template.prompt_tokens if self._template else 0
        running_usage = self._model.estimate_usage(prompt_tokens, num_tokens)
        return self._state.budget.find_exceeded_limit(self._meter.usage + running_usage)

    async def _send_requests(self) -> None:
        """Send the segments that have started since the last call, as one round."""
        if not (segments := [segment for segment in self._segments.values() if segment.request is None]):
            return
        self._round_index, self._round_offset = self._meter.start_round(), ROUND_START
        binding = self._model.binding
        for segment in segments:
            request = segment.request = self._model.build_request(segment.trajectory.question, [segment.request_index])
            if binding.open_sample:
                segment.source = await binding.open_sample(request)
                continue
            if len(completions := await binding.model.complete(request)) != 1:
                raise RequestFailed(f"expected 1 completion, got {len(completions)}")
            segment.completion = completions[0]

    async def _wait_for_first(self, segments: Iterable[_Segment], deadline: float) -> _Segment | None:
        """Return the first of `segments` to finish, or None once it is certain that none finishes by `deadline`."""
        while True:
            first = min(segments, key=_Segment.get_order_key)
            if first.get_order_key()[0] > deadline:
                return None
            if first.completion:
                return first
            # A sample with a cached lower bound is requested only if that bound does not decide the order.
            cutoff = min([(deadline, math.inf), *(item.get_order_key() for item in segments if item.completion)])
            for segment in segments:
                if segment.source and segment.get_order_key() < cutoff:
                    segment.source.generate()
            assert first.source
            await first.source.wait_for_progress()

    async def _finish_segment(self, segment: _Segment) -> Node | None:
        """Meter `segment`. Return its node, or None if its sample continues with another request."""
        completion, trajectory, index = segment.completion, segment.trajectory, segment.sample_index
        assert completion is not None
        del self._segments[index]
        if segment.source:
            completion = replace(completion, billed_usd=await segment.source.close(None))
        self._advance_clock(segment.start.advance_by(completion))
        self._template = self._template or completion
        self._sampler.add_sample(trajectory, self._meter_segment(segment, completion))
        if await self._sampler.select_continued({index: trajectory}, self._question):
            (request_index,) = self._model.reserve_sample_indices(trajectory.question, 1)
            now, sample_start = self._meter.time, segment.sample_start_tokens
            self._segments[index] = _Segment(index, request_index, trajectory, now, sample_start)
            return None
        node = self._sampler.add_solution(trajectory, Kind.STREAM, self._parents, self._has_confidence)
        await self._state.group_answers([node])
        return node

    def _record_cancellation(self, segment: _Segment, num_tokens: int, billed_usd: float | None) -> None:
        """Meter a cancelled segment. Its text and its own prompt counts depend on the network, so they are not used."""
        assert segment.request is not None
        template = self._template if segment.trajectory.question is self._question else None
        prompt_tokens = template.prompt_tokens if template else estimate_tokens(segment.request.prompt)
        completion = Completion("", prompt_tokens, num_tokens, finish="cancelled", billed_usd=billed_usd)
        segment.trajectory.samples.append(self._meter_segment(segment, completion))

    def _meter_segment(self, segment: _Segment, completion: Completion) -> MeteredCompletion:
        assert segment.request is not None
        # The samples that finish are the shorter ones, so the results must not list them as independent samples.
        request = replace(segment.request, kind=str(Kind.STREAM))
        (sample,) = self._model.meter_completions(segment.trajectory.question, request, [completion])
        sample.round_index, sample.finish = self._round_index, self._round_offset
        return sample

    def _advance_clock(self, finish: TokenTime) -> None:
        """Advance the episode's clock to `finish`, unless it is already past it."""
        now, (tokens, seconds) = self._meter.time, self._round_offset
        if finish.seconds is None or now.seconds is None or seconds is None:
            seconds = None
        else:
            seconds += max(finish.seconds - now.seconds, 0)
        self._round_offset = TokenTime(tokens + max(finish.tokens - now.tokens, 0), seconds)
        self._meter.record_wait(self._round_index, self._round_offset)
