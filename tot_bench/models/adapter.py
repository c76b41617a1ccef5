"""The interface between the client and a backend. Server backends subclass `Adapter` to adapt their requests."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tot_bench.core import Backend, Completion, Request, RequestFailed, Sampling
from tot_bench.core.parsing import split_reasoning
from tot_bench.core.usage import estimate_tokens

from .cache import LengthBound, ModelCache, RequestKeys, SamplesByIndex
from .faults import Fault
from .rate_limit import Priority, create_priority
from .retry import RetryState

MISSING_USAGE_NOTICE = "reports no token counts, so they are estimated from the text"

Probe = Callable[[Request], Awaitable[Completion]]  # requests one sample that is billed, but not cached or tracked
OnChunk = Callable[[int], None]  # receives the number of generated characters whenever data arrives

CHUNK_COUNT_TOLERANCE = 4  # a server may split a few tokens over two chunks, as at the end of the reasoning


@dataclass(slots=True)
class StreamProgress:
    """What the chunks received so far, over all attempts, show about the length of one sample."""

    bound: LengthBound
    on_change: Callable[[], None]
    required: LengthBound = field(default_factory=LengthBound)  # `bound` at the start of this attempt
    num_attempts: int = 0
    num_chunks: int = 0  # of this attempt, like `num_chars`
    num_chars: int = 0

    @property
    def received(self) -> LengthBound:
        """The bound from this attempt. A chunk with text has at least one token."""
        return LengthBound(max(self.num_chunks - CHUNK_COUNT_TOLERANCE, 0), self.num_chars)

    def start_attempt(self) -> None:
        self.required, self.num_chunks, self.num_chars = self.bound, 0, 0
        self.num_attempts += 1

    def add_chunk(self, num_chars: int) -> None:
        if num_chars:
            self.num_chunks += 1
            self.num_chars += num_chars
            received = self.received
            if received.num_tokens >= self.required.num_tokens and received.num_chars >= self.required.num_chars:
                self.bound = received
                self.on_change()

    def is_long_enough(self, completion: Completion, *, is_countable: bool) -> bool:
        """Return whether `completion` reaches the length that earlier attempts had. `is_countable` compares tokens."""
        num_chars = max(self.num_chars, len(completion.reasoning) + len(completion.text))
        has_enough_tokens = not is_countable or completion.completion_tokens >= self.required.num_tokens
        return has_enough_tokens and num_chars >= self.required.num_chars


@dataclass(slots=True)
class PendingRequest:
    """Samples that can share a request, and the changes tried on it. Changes apply to others only after a success."""

    request: Request
    sample_indices: Sequence[int]  # those not yet received
    priority: Priority = field(default_factory=create_priority)
    retry_state: RetryState = field(default_factory=RetryState)
    unsupported_parameters: set[str] = field(default_factory=set)  # omitted from the request body
    is_single_sample: bool = False  # split from a batch that the server rejected
    last_body: dict[str, Any] = field(default_factory=dict)  # the body of the last attempt
    max_tokens: int | None = None  # a reduced limit, to fit the context window
    progress: StreamProgress | None = None  # set for a single sample that should be streamed

    def with_sample_indices(self, indices: Sequence[int]) -> "PendingRequest":
        retry_state, unsupported = replace(self.retry_state), set(self.unsupported_parameters)
        return replace(self, sample_indices=indices, retry_state=retry_state, unsupported_parameters=unsupported)


@dataclass(slots=True)
class BackendResponse:
    completions: Sequence[Completion]  # all that were billed, which may be fewer than requested
    num_billed_prompts: int = 1  # how many times the prompt was billed
    failures: dict[int, str] = field(default_factory=dict)  # the finish reason of each failed choice, by index
    cost_usd: float | None = None  # if the server reports it
    service_tier: str | None = None
    is_usage_missing: bool = False  # the stream omitted token counts, which the server may still bill
    is_cost_missing: bool = False  # the stream omitted the cost of a model with no known price
    probes: list["BackendResponse"] = field(default_factory=list)  # further responses, which this one made necessary


class Adapter:
    may_charge = False  # even though no price is known

    def __init__(self, backend: Backend, cache: ModelCache) -> None:
        self.backend = backend
        self.cache = cache
        self.name = backend.label  # for error messages

    def get_cache_sampling(self, request: Request) -> Sampling:
        """Return the sampling settings for the cache key of `request`."""
        return request.sampling

    def get_cached_samples(self, keys: RequestKeys, sample_indices: Collection[int]) -> SamplesByIndex:
        return self.cache.get_samples(keys, self.get_cache_sampling(keys.request), sample_indices)

    def is_ready(self, request: Request) -> bool:
        """Return whether `request` can be sent without calling `prepare`."""
        return True

    def get_max_tokens_lower_bound(self, request: Request) -> int:
        """Return the smallest `max_tokens` that `prepare` can choose for `request`."""
        return request.sampling.max_tokens or self.backend.default_max_tokens

    async def prepare(self, request: Request, probe: Probe, count_affordable: Callable[[int], float]) -> None:
        """Detect the server's capabilities. `count_affordable(max_tokens)` counts completions within the cost limit."""

    async def can_continue(self, backend: Backend, probe: Probe | None) -> bool:
        """Return whether `backend` supports assistant prefill. If `probe` is None, use only cached metadata."""
        return await backend.can_continue()

    def split_into_batches(self, pending: PendingRequest) -> list[Sequence[int]]:
        """Split the sample indices into groups that each fit in one request."""
        return [pending.sample_indices]

    def get_request_size(self, pending: PendingRequest) -> tuple[int, int]:
        """Return the number of samples that can be sent now, and their `max_tokens`."""
        return len(pending.sample_indices), self.get_max_tokens_lower_bound(pending.request)

    async def send_request(
        self, pending: PendingRequest, count: int, max_tokens: int, on_chunk: OnChunk
    ) -> BackendResponse:
        """Make one attempt for the first `count` samples, calling `on_chunk` whenever data arrives."""
        request = replace(pending.request, draws=pending.sample_indices[:count])
        completions = await self.backend.complete(request)
        if len(completions) != count:
            raise RequestFailed(f"{self.name} returned {len(completions)} completions, expected {count}")
        return BackendResponse(
            [self._ensure_token_counts(request, completion) for completion in completions],
            num_billed_prompts=1 + sum(completion.separate for completion in completions[1:]),
            cost_usd=sum(completion.billed_usd or 0 for completion in completions) or None,
        )

    def try_adapt_request(self, pending: PendingRequest, count: int, error: Fault) -> bool:
        """Change the parameters that caused `error`. Return True if the request should be retried immediately."""
        return False

    async def extract_reasoning(
        self, request: Request, completions: list[Completion], probe: Probe
    ) -> list[Completion]:
        """Separate the reasoning from the text of cached completions."""
        return [_extract_inline_reasoning(completion) for completion in completions]

    def _ensure_token_counts(self, request: Request, completion: Completion) -> Completion:
        """Estimate missing token counts, without which no budget or cost limit would be reached."""
        if completion.prompt_tokens or completion.completion_tokens or completion.finish == "unanswered":
            return replace(completion, billed_usd=0.0)
        self.cache.record_adaptation(MISSING_USAGE_NOTICE)
        prompt, output = estimate_tokens(request.prompt), estimate_tokens(completion.reasoning + completion.text)
        return replace(completion, prompt_tokens=prompt, completion_tokens=output, billed_usd=0.0)


def _extract_inline_reasoning(completion: Completion) -> Completion:
    """Split reasoning from the text of a completion that a function returned or that cache format 1 stored."""
    if completion.reasoning or completion.model:
        return completion
    reasoning, text = split_reasoning(completion.text)
    if not reasoning:
        return completion
    tokens = round(completion.completion_tokens * len(reasoning) / (len(reasoning) + len(text)))
    return replace(completion, text=text, reasoning=reasoning, reasoning_tokens=completion.reasoning_tokens or tokens)
