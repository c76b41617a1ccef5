"""The cost limit of a run. A request reserves its maximum cost until its actual cost is known.

Some models bill more than their price and `max_tokens` imply, so the estimates adapt to the observed charges.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tot_bench.core import Backend, CapReached, Price, Request, Sampling, UserError
from tot_bench.core.usage import TokenCounts, add_costs, estimate_tokens

from .adapter import Adapter, BackendResponse
from .rate_limit import AdmissionQueue, Priority

logger = logging.getLogger(__name__)

CHAT_TEMPLATE_OVERHEAD_TOKENS = 128
LONG_PROMPT_TOKENS = 100_000  # above this, a provider may charge a higher rate
UNBOUNDED_REASONING_TOKENS = 32_768  # reserved per sample while reasoning may not be bounded by max_tokens
INITIAL_COST_FRACTION = 1 / 8  # of the limit, until one response has shown the actual price
NUM_CALIBRATION_SAMPLES = 8  # samples that show whether max_tokens bounds the billed tokens
# The output outweighs the prompt, so the cost of the response is a close estimate of the output price.
PRICE_PROBE = Request("probe", "Count from 1 to 40.", [0], Sampling(max_tokens=64))


@dataclass(slots=True)
class Cost:
    """A cost in USD and tokens. Treated as immutable, but not frozen, because frozen dataclasses are slow to create."""

    usd: float = 0.0
    tokens: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.usd + other.usd, self.tokens + other.tokens)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.usd * factor, self.tokens * factor)


@dataclass(frozen=True, slots=True)
class BilledCost:
    usd: float = 0.0
    unconfirmed_usd: float = 0.0  # the possible additional cost of requests with no response
    unpriced_tokens: int = 0  # billed at an unknown price

    def __add__(self, other: "BilledCost") -> "BilledCost":
        unconfirmed_usd = self.unconfirmed_usd + other.unconfirmed_usd
        return BilledCost(self.usd + other.usd, unconfirmed_usd, self.unpriced_tokens + other.unpriced_tokens)

    def __str__(self) -> str:
        parts = [f"Billed: ${self.usd:,.4f}"]
        if self.unpriced_tokens:
            parts.append(f"{self.unpriced_tokens:,} tokens at an unknown price")
        if self.unconfirmed_usd:
            parts.append(f"up to {format_usd(self.unconfirmed_usd)} more for requests with no response or no usage")
        return ", and ".join(parts)


@dataclass(slots=True)
class Reservation:
    """The possible cost per sample of one request."""

    num_samples: int  # the cost limit may lower it
    max_tokens: int
    max_cost: Cost  # by the known prices. If this exceeds the limit, the sample is not sent
    conservative_cost: Cost  # with a margin for unknown billing. If this exceeds the limit, the sample is sent alone
    is_uncertain: bool = False  # `max_cost` may be too low, so `conservative_cost` limits the batch size
    reserved_cost: Cost | None = None

    @property
    def has_margin(self) -> bool:
        return self.conservative_cost != self.max_cost


class CostLimit:
    """Enforces `max_usd` and `max_total_tokens`, scaled to this process's `limit_fraction`."""

    def __init__(self, max_usd: float | None, max_tokens: int | None, limit_fraction: float) -> None:
        self.limit = Cost(*(math.inf if limit is None else limit * limit_fraction for limit in (max_usd, max_tokens)))
        self.limit_fraction = limit_fraction
        self.billed_cost = BilledCost()
        self.fatal_error: UserError | None = None  # once set, nothing more is sent
        self._has_warned = False
        self._charged_cost = Cost()  # the billed cost plus the unconfirmed cost
        self._reserved_cost = Cost()
        self._num_in_flight = 0  # samples
        self._num_with_margin = 0  # reservations in flight
        self._queue: AdmissionQueue[Reservation] = AdmissionQueue(lambda reservation: self.release(reservation, Cost()))

    @property
    def charged_tokens(self) -> float:
        return self._charged_cost.tokens

    def count_affordable_samples(self, per_sample: Cost) -> float:
        """Return how many samples of this cost fit in this process's limit."""
        return self._compute_capacity(per_sample, Cost())

    async def reserve(self, priority: Priority, estimate: Callable[[], Reservation]) -> Reservation:
        """Wait until the limit allows all samples, or as many as it still can. Lower `priority` values go first."""
        if self.count_affordable_samples((reservation := estimate()).conservative_cost) == math.inf:
            return reservation
        return await self._queue.acquire(priority, lambda: self._try_reserve(estimate()))

    def release(self, reservation: Reservation, charged: Cost) -> None:
        self._charged_cost += charged
        if reservation.reserved_cost:
            self._num_in_flight -= reservation.num_samples
            self._num_with_margin -= reservation.has_margin
            self._reserved_cost += reservation.reserved_cost * -1
            if not self._num_in_flight:  # clear the accumulated rounding error
                self._reserved_cost = Cost()
        if self._queue.waiters:  # deferred, so that the rest of a split request keeps its priority
            asyncio.get_running_loop().call_soon(self._queue.dispatch_waiters)

    def build_limit_error(self, reservation: Reservation) -> CapReached:
        per_sample = reservation.max_cost
        if self._charged_cost.usd + per_sample.usd > self.limit.usd:
            name = "max_usd"
            limit, used, max_cost = (format_usd(cost.usd) for cost in (self.limit, self._charged_cost, per_sample))
        else:
            name = "max_total_tokens"
            limit, used, max_cost = (f"{cost.tokens:,.0f}" for cost in (self.limit, self._charged_cost, per_sample))
        prefix = "" if self.limit_fraction == 1 else "a shard's part of "
        usage = "and a single" if self.count_affordable_samples(per_sample) < 1 else f"{used} is used, and the next"
        return CapReached(
            f"{prefix}{name} allows {limit}, {usage} completion of up to "
            f"{reservation.max_tokens:,} tokens could cost {max_cost} "
            f"(raise {name}, or lower model.max_tokens)"
        )

    def _try_reserve(self, reservation: Reservation) -> Reservation | None:
        if self._compute_capacity(reservation.max_cost, self._charged_cost) < 1:
            raise self.build_limit_error(reservation)
        sample_cost = reservation.conservative_cost if reservation.is_uncertain else reservation.max_cost
        capacity = self._compute_capacity(sample_cost, self._charged_cost)
        reservation.num_samples = int(max(1, min(reservation.num_samples, capacity)))
        free_capacity = self._compute_capacity(reservation.conservative_cost, self._charged_cost + self._reserved_cost)
        if self._num_in_flight and free_capacity < reservation.num_samples:
            self._warn_concurrency_limited(reservation)
            return None
        reservation.reserved_cost = reservation.conservative_cost * reservation.num_samples
        self._reserved_cost += reservation.reserved_cost
        self._num_in_flight += reservation.num_samples
        self._num_with_margin += reservation.has_margin
        return reservation

    def _compute_capacity(self, per_sample: Cost, used: Cost) -> float:
        by_usd = (self.limit.usd - used.usd) / per_sample.usd if per_sample.usd else math.inf
        by_tokens = (self.limit.tokens - used.tokens) / per_sample.tokens if per_sample.tokens else math.inf
        return max(0.0, min(by_usd, by_tokens))

    def _warn_concurrency_limited(self, reservation: Reservation) -> None:
        if not (self._has_warned or reservation.has_margin or self._num_with_margin):  # a margin is temporary
            by_usd = self._compute_capacity(Cost(usd=reservation.max_cost.usd), self._charged_cost)
            capacity = self._compute_capacity(reservation.max_cost, self._charged_cost)
            name = "max_usd" if by_usd == capacity else "max_total_tokens"
            logger.warning(
                f"{name} limits concurrency: it allows {int(capacity):,} completions of {reservation.max_tokens:,} "
                f"tokens at a time. For higher throughput, raise {name} or lower model.max_tokens"
            )
            self._has_warned = True


def format_usd(usd: float) -> str:
    """Format `usd` with cents, or with two significant digits if that is more precise."""
    decimals = 1 - math.floor(math.log10(usd)) if 0 < usd < 0.1 else 2
    return f"${usd:,.{decimals}f}"


class CalibrationBatch:
    """The first samples sent. The first samples received would be biased, because they are the shortest."""

    _num_sent = _num_received = 0

    @property
    def is_complete(self) -> bool:
        return self._num_received == self._num_sent >= NUM_CALIBRATION_SAMPLES

    def try_add(self, count: int) -> bool:
        """Add `count` samples that are about to be sent. Return False if the batch is full."""
        if self._num_sent >= NUM_CALIBRATION_SAMPLES:
            return False
        self._num_sent += count
        return True

    def record_result(self, count: int, num_received: int) -> None:
        self._num_sent -= count - num_received
        self._num_received += num_received


class BillingProfile:
    """The observed billing behaviour of one model."""

    def __init__(self, adapter: Adapter) -> None:
        self.cache = adapter.cache
        self.may_charge = adapter.may_charge or adapter.backend.is_remote
        self.max_sample_costs: dict[str, Cost] = {}  # by request kind, since their lengths differ widely
        self.unpriced_stream_tokens = 0  # of streams that omitted their cost
        self.is_price_confirmed = False  # never cached: an alias may route to another model in the next run
        self._calibration_batches: defaultdict[str, CalibrationBatch] = defaultdict(CalibrationBatch)

    def get_calibration_batch(self, request: Request, max_tokens: int) -> tuple[str, CalibrationBatch | None]:
        """Return the metadata key that marks these settings as calibrated, and their batch if they are not yet."""
        sampling = request.sampling
        metadata_key = f"billing seen at {max_tokens} {sampling.thinking} {sampling.reasoning_effort}"
        return metadata_key, None if self.cache.get_metadata(metadata_key) else self._calibration_batches[metadata_key]

    def record_charge(
        self, tokens: TokenCounts, usd: float | None, price: Price | None, count: int, max_tokens: int
    ) -> None:
        cache, mean_tokens = self.cache, tokens.completion / count
        cache.set_metadata("has billed", True)
        if mean_tokens > max_tokens * 1.05 + 16 and mean_tokens > cache.get_metadata("longest overrun", 0):
            cache.set_metadata("longest overrun", math.ceil(mean_tokens))
            cache.record_adaptation("bills more tokens than max_tokens, so the cost limit reserves more per completion")
        if usd and price and price.output:
            expected = price.compute_cost(tokens.prompt, tokens.completion)
            if expected and usd > 1.01 * expected * cache.get_metadata(_format_markup_key(price), 1):
                cache.set_metadata(_format_markup_key(price), usd / expected)
        elif usd:  # prompt tokens are rarely cheaper than 1/8 of a completion token
            rate = 1e6 * usd / max(1, (tokens.prompt - tokens.cached) / 8 + tokens.completion)
            if rate > 1.01 * cache.get_metadata("output price", 0):
                cache.set_metadata("output price", rate)

    def get_max_prices(self, price: Price | None) -> tuple[float, float]:
        """Return upper bounds of the prompt and completion prices, in USD per million tokens."""
        if price is None or not price.output:
            rate = self.cache.get_metadata("output price", 0.0)
            return max(rate / 4, price.input if price else 0), rate
        markup = self.cache.get_metadata(_format_markup_key(price), 1)
        return max(price.input, price.cache_write or 0) * markup, price.output * markup


def _format_markup_key(price: Price) -> str:
    return f"markup on {price.input:g} {price.output:g}"


@dataclass(slots=True)
class RequestCost:
    """Accumulates the cost of one request at its job's price, including retries and probes."""

    cost_limit: CostLimit
    billing: BillingProfile
    backend: Backend
    price: Price | None
    billed_usd: float | None = 0.0

    @property
    def has_unconfirmed_price(self) -> bool:
        """Whether `max_usd` is set, and the backend may charge a price that only its responses can show."""
        is_unknown = self.price is None and not self.billing.is_price_confirmed
        return is_unknown and self.billing.may_charge and self.cost_limit.limit.usd < math.inf

    def estimate_reservation(self, request: Request, count: int, max_tokens: int) -> Reservation:
        cache = self.billing.cache
        prompt_tokens = (
            len(request.prompt.encode(errors="replace")) + CHAT_TEMPLATE_OVERHEAD_TOKENS
        )  # at most 1 token a byte
        overrun = cache.get_metadata("longest overrun", 0)
        max_cost = conservative_cost = self._estimate_max_cost(prompt_tokens, max(max_tokens, round(1.5 * overrun)))
        if self.backend.free:
            return Reservation(count, max_tokens, max_cost, max_cost)
        if overrun or self.billing.get_calibration_batch(request, max_tokens)[1]:
            conservative_cost = self._estimate_max_cost(
                prompt_tokens, max(max_tokens, UNBOUNDED_REASONING_TOKENS, 2 * overrun)
            )
        if is_unconfirmed := self.has_unconfirmed_price or not cache.get_metadata("has billed"):
            usd = conservative_cost.usd / INITIAL_COST_FRACTION
            if not usd and self.has_unconfirmed_price:  # reserve the whole limit, so one sample is sent at a time
                usd = max(self.cost_limit.limit.usd, 1e-6)
            conservative_cost = Cost(usd, conservative_cost.tokens)
        is_uncertain = overrun or cache.get_metadata("has billed for reasoning") or is_unconfirmed
        return Reservation(count, max_tokens, max_cost, conservative_cost, bool(is_uncertain))

    def count_affordable_requests(self, request: Request, max_tokens: int) -> float:
        """Return how many completions of `max_tokens` fit in the limit of the whole run, across all processes."""
        max_cost = self.estimate_reservation(request, 1, max_tokens).max_cost
        return self.cost_limit.count_affordable_samples(max_cost) / (self.cost_limit.limit_fraction or 1)

    def check_affordable(self, request: Request, max_tokens: int) -> None:
        estimate = self.estimate_reservation(request, 1, max_tokens)
        if self.cost_limit.count_affordable_samples(estimate.max_cost) < 1:
            raise self.cost_limit.build_limit_error(estimate)

    def charge_response(self, kind: str, response: BackendResponse, max_tokens: int) -> Cost:
        first = response.completions[0]
        tokens = TokenCounts(
            first.prompt_tokens * response.num_billed_prompts,
            sum(completion.completion_tokens for completion in response.completions),
            first.cached_tokens * response.num_billed_prompts,
            first.cache_write_tokens * response.num_billed_prompts,
        )
        usd = 0.0 if self.backend.free else self._compute_response_cost(response, tokens, max_tokens)
        charged = Cost(usd or 0.0, tokens.prompt + tokens.completion)
        self.billed_usd = add_costs(self.billed_usd, usd)
        self.cost_limit.billed_cost += (
            BilledCost(unpriced_tokens=int(charged.tokens)) if usd is None else BilledCost(usd)
        )
        if response.is_cost_missing:
            self.billing.unpriced_stream_tokens += int(charged.tokens)
        elif not response.is_usage_missing:
            per_sample = charged * (1 / len(response.completions))
            previous = self.billing.max_sample_costs.get(kind, per_sample)
            self.billing.max_sample_costs[kind] = Cost(
                max(previous.usd, per_sample.usd), max(previous.tokens, per_sample.tokens)
            )
            # A completion made from an error has neither field. A probe is too short to confirm a nonzero price.
            if (first.model or first.text) and not (usd and kind == PRICE_PROBE.kind):
                self.billing.is_price_confirmed = True
        for probe in response.probes:
            charged += self.charge_response(PRICE_PROBE.kind, probe, max_tokens)
        can_settle = self.billing.unpriced_stream_tokens and self._estimate_max_cost(0, 1).usd
        return charged + self._charge_unpriced_tokens() if can_settle else charged

    def charge_worst_case(self, per_sample: Cost, count: int) -> Cost:
        """Charge `count` samples that were not received but may be billed."""
        self.cost_limit.billed_cost += BilledCost(unconfirmed_usd=per_sample.usd * count)
        return per_sample * count

    def charge_cancelled(self, request: Request, num_received_tokens: int, max_cost: Cost) -> Cost:
        """Charge a stream that was closed early. A hosted API may keep generating, and bill up to `max_cost`."""
        tokens = TokenCounts(estimate_tokens(request.prompt), num_received_tokens)
        usd = 0.0 if self.backend.free else self.backend.compute_cost(tokens)
        if usd is None and not self.backend.is_remote:
            usd = 0.0
        charged = Cost(usd or 0.0, tokens.prompt + tokens.completion)
        self.billed_usd = add_costs(self.billed_usd, usd)
        billed = BilledCost(unpriced_tokens=int(charged.tokens)) if usd is None else BilledCost(usd)
        self.cost_limit.billed_cost += billed
        if not self.billing.may_charge:
            return charged
        remainder = Cost(max(max_cost.usd - charged.usd, 0), max(max_cost.tokens - charged.tokens, 0))
        return charged + self.charge_worst_case(remainder, 1)

    def _compute_response_cost(self, response: BackendResponse, tokens: TokenCounts, max_tokens: int) -> float | None:
        usd = (
            self.backend.compute_cost(tokens, response.service_tier) if response.cost_usd is None else response.cost_usd
        )
        if not (response.is_usage_missing or response.is_cost_missing):
            self.billing.record_charge(tokens, usd, self.price, len(response.completions), max_tokens)
        if any(completion.reasoning_tokens for completion in response.completions):
            self.billing.cache.set_metadata("has billed for reasoning", True)
        is_free = usd is None and not (self.backend.is_remote or response.is_cost_missing)
        return 0.0 if is_free else usd

    def _charge_unpriced_tokens(self) -> Cost:
        """Count the responses that omitted their cost, at the price that another response has shown."""
        tokens, self.billing.unpriced_stream_tokens = self.billing.unpriced_stream_tokens, 0
        self.cost_limit.billed_cost += BilledCost(unpriced_tokens=-tokens)
        return self.charge_worst_case(Cost(self._estimate_max_cost(0, tokens).usd), 1)

    def _estimate_max_cost(self, prompt_tokens: int, completion_tokens: int) -> Cost:
        if self.backend.free:
            return Cost(0.0, prompt_tokens + completion_tokens)
        input_price, output_price = self.billing.get_max_prices(self.price)
        usd = (prompt_tokens * input_price + completion_tokens * output_price) / 1e6
        if prompt_tokens > LONG_PROMPT_TOKENS:
            usd = max(usd, self.backend.compute_cost(TokenCounts(prompt_tokens, completion_tokens)) or 0)
        return Cost(usd, prompt_tokens + completion_tokens)
