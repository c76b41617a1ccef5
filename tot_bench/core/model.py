"""The model interfaces: `Model` for a search, and `Backend` for the runner and the `model.*` settings."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from .request import Completion, Request, Sampling
from .settings import Settings, UnitInterval
from .usage import ParameterCount, Price, TokenCounts


class Model(Protocol):
    async def complete(self, request: Request) -> Sequence[Completion]:
        """Return one completion for each sample index in `request.draws`, in order."""
        ...


class RunningSample(Protocol):
    """One sample that can be cancelled while it is generated."""

    @property
    def min_tokens(self) -> int:
        """A lower bound on its completion tokens."""
        ...

    def get_completion(self) -> Completion | None:
        """Return the completion, or None if it has not ended. Raise the error of a failed request."""
        ...

    def generate(self) -> None:
        """Send the request, unless it was already sent."""
        ...

    async def wait_for_progress(self) -> None:
        """Wait until `min_tokens` or the result of `get_completion` may have changed."""
        ...

    async def close(self, num_metered_tokens: int | None) -> float | None:
        """Stop generating, and return the billed USD. `num_metered_tokens` is set if the strategy cancelled it."""
        ...


@dataclass(frozen=True, slots=True)
class ModelBinding:
    """A model with the sampling parameters and price that one episode uses for one role."""

    model: Model
    sampling: Sampling = field(default_factory=Sampling)
    price: Price | None = None
    constrained: bool = False
    is_instant: bool = False  # never awaits, so concurrency would only add overhead
    can_continue: Callable[[], Awaitable[bool]] | None = None  # whether it supports assistant prefill; None means no
    num_recorded_samples: int | None = None  # the number of solutions available for replay
    num_recorded_test_samples: int | None = None  # likewise, of `Kind.TESTS`
    active_parameters: int | None = None  # None if unknown
    open_sample: Callable[[Request], Awaitable[RunningSample]] | None = None  # None if it cannot cancel samples
    min_thinking_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Limits:
    """Rate limits and retry settings of a backend. None means no limit."""

    concurrency: int | None = None  # concurrent calls of `complete`
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    timeout: float | None = None  # seconds
    retries: int = 10  # after a timeout or a retryable error

    def scale(self, fraction: float) -> Limits:
        """Return the limits of a process that is allotted `fraction` of the total."""
        if not 0 < fraction < 1:
            return self
        return replace(
            self,
            concurrency=self.concurrency and max(1, int(self.concurrency * fraction)),
            requests_per_minute=self.requests_per_minute and self.requests_per_minute * fraction,
            tokens_per_minute=self.tokens_per_minute and self.tokens_per_minute * fraction,
        )


class Backend(Settings):
    """The `model.*` settings. A live backend is itself a `Model`, shared by jobs that differ only in sampling."""

    source: ClassVar[Literal["live", "simulated", "replayed"]] = "live"
    cached: ClassVar[bool] = True  # False if `identity()` is not stable between runs
    free: ClassVar[bool] = False  # True if nothing is billed; a price then only sets `cost_usd`
    can_think: ClassVar[bool] = False  # True if it supports the three reasoning settings
    default_max_tokens: ClassVar[int] = 4096  # assumed by the cost limit if `max_tokens` is unset

    temperature: NonNegativeFloat = 0.7
    max_tokens: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: NonNegativeInt | None = None  # 0 keeps every token
    min_p: UnitInterval | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_tokens: PositiveInt | None = None
    min_thinking_tokens: PositiveInt | None = None
    price: Price | None = None
    active_parameters: ParameterCount | None = None  # used for each token; it only sets `flops`

    @model_validator(mode="after")
    def _validate_reasoning_settings(self) -> Backend:
        for name in ("thinking_tokens", "min_thinking_tokens"):
            if self.thinking is False and (value := getattr(self, name)):
                raise ValueError(f"{name}={value} conflicts with thinking=false. Remove one of them")
        for name in ("thinking_tokens", "max_tokens"):
            if (minimum := self.min_thinking_tokens) and minimum > (getattr(self, name) or minimum):
                raise ValueError(f"min_thinking_tokens must be at most {name}={getattr(self, name)}, got {minimum}")
        return self

    @classmethod
    @cache
    def get_request_settings(cls) -> frozenset[str]:
        """Return the settings that are sent with each request, and so are excluded from `identity()`."""
        shared = frozenset(Backend.model_fields)
        if cls.can_think:
            return shared
        # A subclass that declares a field such as `top_p` reads that field instead of the request's.
        subclasses = [base for base in cls.__mro__ if base not in Backend.__mro__]
        declared = {name for subclass in subclasses for name in get_annotations(subclass)}
        always_shared = {"temperature", "max_tokens", "price", "active_parameters"}
        return shared - (declared - always_shared)

    @property
    def sampling(self) -> Sampling:
        names = self.get_request_settings() & {parameter.name for parameter in fields(Sampling)}
        return Sampling(**{name: getattr(self, name) for name in names})

    @property
    def label(self) -> str:
        """The `model` column."""
        return type(self).__name__.lower()

    @property
    def uses_constraints(self) -> bool:
        return False

    @property
    def supports_prefill(self) -> bool:
        """Whether `complete` continues `Request.prefix` and `Request.reasoning_prefix` in a strategy's own prompts."""
        return False

    @property
    def is_remote(self) -> bool:
        """Whether a third party serves the model, and so may charge even if no price is known."""
        return False

    @property
    def limits(self) -> Limits:
        return Limits()

    def identity(self) -> Mapping[str, Any]:
        """Return everything except sampling parameters that affects a completion. It is part of the cache key."""
        own_fields = self.model_dump(mode="json", exclude=set(self.get_request_settings()))
        return {"backend": type(self).__qualname__, **own_fields}

    def known_price(self) -> Price | None:
        """Return the price for `cost_usd` and `max_usd`, or None if it is unknown."""
        return self.price

    def get_active_parameters(self, *, allow_download: bool = False) -> float | None:
        """Return the parameters used for each token, or None if unknown. Only a real run sets `allow_download`."""
        return self.active_parameters

    def compute_cost(self, tokens: TokenCounts, tier: str | None = None) -> float | None:
        """Return the billed cost in USD of one request in the service `tier`, or None without a price."""
        price = self.known_price()
        return price.compute_cost(*tokens) if price else None

    def create_adapter(self, cache: Any) -> Any:
        """Return an `Adapter` that fits requests to the backend's capabilities, or None to call `complete` directly."""

    def check(self) -> None:
        """Raise `UserError` for settings that are certain to fail. It runs before any job and sends no request."""

    async def can_continue(self) -> bool:
        """Return whether assistant prefill (`Request.prefix`) and `Sampling.stop` are supported."""
        return False

    async def complete(self, request: Request) -> Sequence[Completion]:
        """Generate the samples that `request` specifies.

        Returns:
            One completion, with token counts, for each sample index in `request.draws`, in order.

        Raises:
            RequestFailed: To record the episode as an error.
        """
        raise NotImplementedError(f"{type(self).__name__} must define complete()")

    async def close(self) -> None:
        """Release connections and memory."""
