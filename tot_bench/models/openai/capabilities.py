"""Detection of a server's capabilities: reasoning support, the default `max_tokens`, and unsupported parameters.

The default `max_tokens` starts high and is never lowered, so that a sample's length limit does not depend on when it
was requested. Only if the high value is too expensive does a probe request decide whether the low value suffices.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from tot_bench.core import CapReached, Completion, Request, RequestFailed, Sampling, UserError
from tot_bench.core.parsing import is_reasoning_requested
from tot_bench.core.usage import estimate_tokens

from .. import faults
from ..adapter import PendingRequest, Probe
from ..cache import ModelCache
from ..faults import Fault
from .providers import NEUTRAL_SAMPLING_FILTERS, Provider

LOW_MAX_TOKENS = 4096
HIGH_MAX_TOKENS = 32_768
PROBE_KIND = "probe"  # the `Request.kind` of a probe
PROBE_PROMPT = "What is 17 times 23? Reply with the number alone."
# A model with adaptive reasoning may answer `PROBE_PROMPT` without any.
HARD_PROBE_PROMPT = "What is the sum of the primes between 4,100 and 4,200? Reply with the number alone."
DEFAULT_REASONING_KEY = "reasons by default"
PROBE_PREFILL = "I will split 23 into 20 and 3.\n\n"
PROBE_MAX_TOKENS = 64
PROBE_REASONING_BUDGET = 16
REASONING_BUDGET_TOLERANCE = 48  # tokens; a server may append a sentence when it ends the reasoning
LONG_REASONING_TOKENS = 256  # shorter reasoning may come from a stray tag in the answer

MIN_MAX_TOKENS = 256
REASONING_SETTINGS = ("thinking_tokens", "reasoning_effort", "thinking")
REASONING_FIELDS = ("chat_template_kwargs", "reasoning_effort", "thinking", "reasoning")

# For each optional request field, a pattern that matches the error messages with which servers reject it.
UNSUPPORTED_PARAMETER_PATTERNS = {
    "max_tokens": r"(unsupported|not supported|instead).*max_completion_tokens|unsupported.{0,20}max_tokens",
    "n": r"(?<![\\'\w])n\b|'n'|n_cmpl|completion choice|candidate|best_of",
    "temperature": "temperature",
    "seed": r"\bseed\b",
    "stop": r"\bstop(\b|_sequence)",
    "stream": r"\bstream",
    **{name: name.replace("_", ".?") for name in (*NEUTRAL_SAMPLING_FILTERS, *REASONING_FIELDS)},
}
ADAPTATION_MESSAGES = {
    "n": "rejects or ignores n, so each sample is a separate request",
    "max_tokens": "rejects max_tokens, so max_completion_tokens is sent instead",
    "temperature": "rejects temperature={temperature:g}, so the server's default applies",
    "seed": "rejects seed, so none is sent",
    "stop": "rejects stop, so completions are generated in full and then truncated",
}
MAX_TOKENS_PATTERN = re.compile(r"max_?(completion_|new_|output_?)?tokens", re.I)
MAX_TOKENS_TOO_LOW_PATTERN = re.compile(
    r"(higher|larger|increase|increasing|raise)\W+(\w+\W+){0,3}max_|limit was reached|too (small|low)|below (the )?min"
    r"|max_\w*tokens\W+(must|should|has to) be (greater|larger|more|higher|at least|>)(?!\D{0,16}\b[01]\b\D+-\d)",
    re.I,
)
MAX_TOKENS_REACHED_PATTERN = re.compile(r"could not finish|limit was reached", re.I)  # truncation reported as an error
RATE_LIMIT_PATTERN = re.compile(r"limit:? ([\d,]+)", re.I)

CapabilityDetector = Callable[[Probe], Awaitable[object]]


class ReasoningDetector:
    """Detects whether a model reasons and whether its server applies the reasoning settings.

    Results are stored as model metadata in the cache, so the metadata keys must not change.
    """

    def __init__(
        self, cache: ModelCache, provider: Provider, label: str, *, is_known_reasoning_model: bool, dialect_hint: str
    ) -> None:
        self._cache = cache
        self._dialect_hint = dialect_hint
        self._provider = provider
        self._label = label
        self._is_known_reasoning_model = is_known_reasoning_model
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failures: dict[str, Exception] = {}

    def get_resolved_max_tokens(self, sampling: Sampling) -> int | None:
        """Return the effective `max_tokens`, or None until a first response or a probe has determined the default."""
        if sampling.max_tokens:
            return sampling.max_tokens
        if sampling.thinking_tokens:
            return sampling.thinking_tokens + LOW_MAX_TOKENS
        if (is_reasoning := is_reasoning_requested(sampling)) is not None:
            return HIGH_MAX_TOKENS if is_reasoning else LOW_MAX_TOKENS
        stored: int | None = self._cache.get_metadata("token cap")
        return HIGH_MAX_TOKENS if self._is_known_reasoning_model else stored

    def record_capabilities(
        self, request: Request, completions: Sequence[Completion], max_tokens: int, *, starts_in_reasoning: bool
    ) -> None:
        """Update the metadata from a response. `starts_in_reasoning` means that it has an unmatched end tag."""
        cache, sampling = self._cache, request.sampling
        self._check_reasoning_budget(sampling, completions)
        if self.get_resolved_max_tokens(sampling) is None:
            cache.set_metadata("token cap", HIGH_MAX_TOKENS)
        if request.prefix or request.reasoning_prefix or sampling.stop or is_reasoning_requested(sampling) is False:
            return
        is_format_unknown = cache.get_metadata("opens thought") is None
        if starts_in_reasoning or (is_format_unknown and any(map(_is_format_conclusive, completions))):
            cache.set_metadata("opens thought", starts_in_reasoning)
        if is_reasoning_requested(sampling):
            return
        if any(map(_has_reasoning, completions)):
            cache.set_metadata("reasons", True)
        if not sampling.max_tokens and max_tokens == LOW_MAX_TOKENS:
            self._check_low_max_tokens(completions)

    def check_cached_completions(self, completions: Sequence[Completion]) -> None:
        """Raise `UserError` if one of `completions`, generated at the low default `max_tokens`, is blank."""
        if self._cache.get_metadata("token cap") == LOW_MAX_TOKENS and any(map(_is_blank_truncation, completions)):
            raise self._invalidate_low_samples()

    def use_high_max_tokens(self) -> None:
        self._cache.set_metadata("token cap", HIGH_MAX_TOKENS)
        self._cache.record_adaptation(f"generates long completions, so max_tokens defaults to {HIGH_MAX_TOKENS:,}")

    async def resolve_max_tokens(self, sampling: Sampling, probe: Probe) -> None:
        """Determine the default `max_tokens` with a probe, for when the high value exceeds a cost or rate limit."""

        async def detect(probe: Probe) -> int:
            completion = await _send_probe(probe, sampling, [PROBE_MAX_TOKENS, LOW_MAX_TOKENS])
            is_long = completion.finish == "length" or completion.completion_tokens > LOW_MAX_TOKENS // 2
            if is_long or _has_reasoning(completion):
                self.use_high_max_tokens()
            return int(self._cache.get_metadata("token cap", LOW_MAX_TOKENS))

        await self._probe_once("token cap", probe, detect)

    def is_verified(self, sampling: Sampling) -> bool:
        return (metadata_key := self._get_verification_key(sampling)) is None or bool(
            self._cache.get_metadata(metadata_key)
        )

    async def verify_settings(self, sampling: Sampling, probe: Probe) -> None:
        """Raise `UserError` if the server ignores the reasoning settings, before any sample is cached under them."""

        async def verify_disabled(probe: Probe) -> bool:
            if _has_reasoning(await _send_probe(probe, sampling, [PROBE_MAX_TOKENS, 8 * PROBE_MAX_TOKENS])):
                raise self._build_error(f"{self._label} reasons even with model.thinking=false. Leave it unset.")
            return True

        async def verify_enabled(probe: Probe) -> bool:
            budget = PROBE_REASONING_BUDGET if sampling.thinking_tokens else None
            max_tokens = PROBE_MAX_TOKENS * (2 if budget else 1)
            completion = await _send_probe(probe, replace(sampling, thinking_tokens=budget), [max_tokens])
            if completion.finish == "stop" and not _has_reasoning(completion):
                name = next(name for name in REASONING_SETTINGS if getattr(sampling, name))
                raise self._build_error(
                    f"{self._label} did not reason, so model.{name} would have no effect. Unset it."
                )
            if budget and (
                not _has_reasoning(completion)
                or _estimate_min_reasoning_tokens(completion) > budget + REASONING_BUDGET_TOLERANCE
            ):
                raise self._build_budget_ignored_error()
            return True

        verify = verify_enabled if is_reasoning_requested(sampling) else verify_disabled
        if metadata_key := self._get_verification_key(sampling):
            try:
                await self._probe_once(metadata_key, probe, verify)
            except RequestFailed as error:  # no episode with these settings could run
                raise UserError(f"Cannot verify the reasoning settings of {self._label}: {error}") from error

    async def detect_reasoning(self, sampling: Sampling, probe: Probe | None) -> bool:
        """Return whether the model reasons. Only a probe decides, so other jobs' completions have no influence."""
        if (is_reasoning := is_reasoning_requested(sampling)) is not None:
            return is_reasoning

        async def detect(probe: Probe) -> bool:
            return _has_reasoning(await _send_probe(probe, sampling, [PROBE_MAX_TOKENS, LOW_MAX_TOKENS]))

        return bool(await self._probe_once("reasons when probed", probe, detect, self._is_known_reasoning_model))

    async def detect_default_reasoning(self, sampling: Sampling, probe: Probe) -> None:
        """Store under `DEFAULT_REASONING_KEY` whether the model reasons, even invisibly, with no reasoning setting."""

        async def detect(probe: Probe) -> bool:
            probe_sampling = _build_probe_sampling(replace(sampling, thinking=None), 4 * PROBE_MAX_TOKENS)
            completion = await probe(Request(PROBE_KIND, HARD_PROBE_PROMPT, [0], probe_sampling))
            return _has_reasoning(completion) or _count_hidden_tokens(completion) > PROBE_REASONING_BUDGET

        await self._probe_once(DEFAULT_REASONING_KEY, probe, detect)

    async def detect_implicit_reasoning_start(self, sampling: Sampling, probe: Probe | None) -> bool:
        """Return whether the chat template opens the reasoning, so that untagged truncated text is all reasoning."""

        async def detect(probe: Probe) -> bool:
            await _send_probe(probe, replace(sampling, thinking_tokens=None), [LOW_MAX_TOKENS, HIGH_MAX_TOKENS])
            return bool(self._cache.get_metadata("opens thought"))

        try:
            return bool(await self._probe_once("opens thought", probe, detect))
        except (CapReached, RequestFailed):  # the sample is already billed, and has no answer in either case
            return False

    async def detect_prefill_whitespace_support(self, sampling: Sampling, probe: Probe | None) -> bool:
        """Return whether a prefill keeps its trailing blank line. If not, the model regenerates it and stops there."""

        async def detect(probe: Probe) -> bool:
            probe_sampling = _build_probe_sampling(sampling, 4)
            completion = await probe(Request(PROBE_KIND, PROBE_PROMPT, [0], probe_sampling, prefix=PROBE_PREFILL))
            return not completion.text.lstrip(" ").startswith("\n\n")

        return bool(await self._probe_once("keeps blank lines", probe, detect, default=True))

    async def _probe_once(
        self, metadata_key: str, probe: Probe | None, detect: CapabilityDetector, default: object = None
    ) -> object:
        """Return the metadata value, running `detect` once if it is unknown and `probe` is given.

        Concurrent callers wait for the same probe and share its exception.
        """
        if probe:
            async with self._locks[metadata_key]:
                if metadata_key in self._failures:
                    raise self._failures[metadata_key]
                if self._cache.get_metadata(metadata_key) is None:
                    try:
                        self._cache.set_metadata(metadata_key, await detect(probe))
                    except (UserError, RequestFailed, CapReached) as error:
                        self._failures[metadata_key] = error
                        raise
        return self._cache.get_metadata(metadata_key, default)

    def _get_verification_key(self, sampling: Sampling) -> str | None:
        """Return the metadata key that records the verification of `sampling`, or None if it needs none."""
        if (is_reasoning := is_reasoning_requested(sampling)) is None:
            return None
        if not is_reasoning:
            return "can stop"
        # Hosted providers reject unsupported settings, and their models may skip reasoning on an easy question.
        provider = self._provider
        if provider.is_hosted or not (provider.is_self_hosted or sampling.thinking or sampling.thinking_tokens):
            return None
        return "keeps budget" if sampling.thinking_tokens else "can think"

    def _check_low_max_tokens(self, completions: Sequence[Completion]) -> None:
        """Raise the default `max_tokens` if the model reasons on real prompts although it did not on the probe."""
        cache = self._cache
        counts = [max(completion.reasoning_tokens, _count_hidden_tokens(completion)) for completion in completions]
        if is_long := max(counts) > LONG_REASONING_TOKENS:
            self.use_high_max_tokens()
        truncated = [completion for completion in completions if completion.finish == "length"]
        is_raised = cache.get_metadata("token cap") == HIGH_MAX_TOKENS
        is_reasoning_truncated = (is_long and truncated) or (is_raised and any(map(_has_reasoning, truncated)))
        if is_reasoning_truncated or any(map(_is_blank_truncation, truncated)):
            self._invalidate_low_samples()
        elif truncated:
            cache.record_adaptation(
                f"had completions truncated at the default of {LOW_MAX_TOKENS:,} tokens. Set model.max_tokens for more"
            )

    def _invalidate_low_samples(self) -> UserError:
        """Invalidate all samples at the low limit: resampling only truncated ones would favour short completions."""
        self.use_high_max_tokens()
        self._cache.set_metadata("has outgrown its cap", True)
        self._cache.fatal_error = UserError(
            f"{self._label} has started to reason, and its completions exceed {LOW_MAX_TOKENS:,} tokens. "
            f"Run the same command again: all samples will then use max_tokens={HIGH_MAX_TOKENS}."
        )
        return self._cache.fatal_error

    def _check_reasoning_budget(self, sampling: Sampling, completions: Sequence[Completion]) -> None:
        """Fail if reasoning exceeds twice the budget (a model may reason twice), as after a server restart."""
        budget = sampling.thinking_tokens
        if budget and max(map(_estimate_min_reasoning_tokens, completions)) > 2 * (budget + REASONING_BUDGET_TOLERANCE):
            self._cache.fatal_error = self._build_budget_ignored_error()

    def _build_budget_ignored_error(self) -> UserError:
        hint = self._provider.reasoning_budget_hint
        return self._build_error(
            f"The server of {self._label} does not stop reasoning at model.thinking_tokens. {hint}"
        )

    def _build_error(self, message: str) -> UserError:
        return UserError(f"{message} {self._dialect_hint}".strip())


async def _send_probe(probe: Probe, sampling: Sampling, max_tokens_values: Sequence[int]) -> Completion:
    """Send the probe with each of `max_tokens_values` until the completion shows whether the model reasons."""
    for max_tokens in max_tokens_values:
        completion = await probe(Request(PROBE_KIND, PROBE_PROMPT, [0], _build_probe_sampling(sampling, max_tokens)))
        if completion.finish != "length" or _has_reasoning(completion):
            break
    return completion


def _build_probe_sampling(sampling: Sampling, max_tokens: int) -> Sampling:
    return replace(sampling, max_tokens=max_tokens, stop=(), logprobs=None)


def _has_reasoning(completion: Completion) -> bool:
    """Return whether `completion` has reasoning. Hidden reasoning may appear only as empty truncated text."""
    is_blank = _is_blank_truncation(completion) and completion.completion_tokens > 4
    return bool(completion.reasoning_tokens or completion.reasoning) or is_blank


def _is_blank_truncation(completion: Completion) -> bool:
    return completion.finish == "length" and not completion.text.strip()


def _count_hidden_tokens(completion: Completion) -> int:
    """Return a lower bound on the billed tokens that are not in the text, which has at most one token per byte."""
    return completion.completion_tokens - len(completion.text.encode(errors="replace"))


def _is_format_conclusive(completion: Completion) -> bool:
    return completion.finish == "stop" or _has_reasoning(completion)


def _estimate_min_reasoning_tokens(completion: Completion) -> int:
    """Return a lower bound on the reasoning tokens. The token count of visible reasoning is only an estimate."""
    reasoning = completion.reasoning
    return max(len(reasoning.split()), len(reasoning) // 8) if reasoning else completion.reasoning_tokens


class UnsupportedParameters:
    """Tracks the parameters and request sizes that a server rejects, as learned from its error responses."""

    def __init__(self, cache: ModelCache, *, supports_n: bool, tokens_per_minute: float | None) -> None:
        self.max_request_tokens = tokens_per_minute  # a tokens-per-minute limit counts all of max_tokens
        self._cache = cache
        # A server may reject a field at one temperature only, which must not affect jobs at other temperatures.
        self._fields_by_temperature: defaultdict[float, set[str]] = defaultdict(set)
        self._min_rejected_n: defaultdict[float, float] = defaultdict(lambda: float("inf") if supports_n else 2)
        self._context_length: int | None = None  # prompt tokens plus completion tokens
        self._max_output_tokens: int | None = None

    def set_token_limits(self, context_length: int | None, max_output_tokens: int | None) -> None:
        self._context_length, self._max_output_tokens = context_length, max_output_tokens

    def get_omitted_fields(self, pending: PendingRequest) -> set[str]:
        """Return the rejected fields to omit, except those that an explicit filter or reasoning setting requires."""
        sampling = pending.request.sampling
        if not (unsupported := self._fields_by_temperature[sampling.temperature] | pending.unsupported_parameters):
            return unsupported
        filters = NEUTRAL_SAMPLING_FILTERS.items()
        required = {name for name, neutral in filters if getattr(sampling, name) not in (None, neutral)}
        required |= set(REASONING_FIELDS) if is_reasoning_requested(sampling) else set()
        return unsupported - required

    def requires_single_sample(self, pending: PendingRequest) -> bool:
        """Return whether `pending` must use n=1. A server that rejects a large n may still accept a smaller one."""
        min_rejected_n = self._min_rejected_n[pending.request.sampling.temperature]
        return "n" in pending.unsupported_parameters or max(2, len(pending.sample_indices)) >= min_rejected_n

    def clamp_max_tokens(self, pending: PendingRequest, max_tokens: int) -> int:
        """Return the default `max_tokens`, reduced to fit the known context length and output limit."""
        if pending.max_tokens:
            return min(max_tokens, pending.max_tokens)
        if self._context_length:
            remaining = self._context_length - _estimate_max_prompt_tokens(pending.request)
            max_tokens = min(max_tokens, max(MIN_MAX_TOKENS, remaining))
        return min(max_tokens, self._max_output_tokens or max_tokens)

    def get_max_samples(self, pending: PendingRequest, max_tokens: int) -> int:
        if self.requires_single_sample(pending):
            return 1
        if self.max_request_tokens is None:
            return len(pending.sample_indices)
        max_samples = int((self.max_request_tokens - _estimate_max_prompt_tokens(pending.request)) // max_tokens)
        return max(1, min(len(pending.sample_indices), max_samples))

    def record_success(self, pending: PendingRequest, *, ignored_n: bool) -> None:
        temperature = pending.request.sampling.temperature
        if ignored_n:
            self._min_rejected_n[temperature] = 2
            self._cache.record_adaptation(ADAPTATION_MESSAGES["n"])
        for name in sorted(pending.unsupported_parameters):
            self._fields_by_temperature[temperature] |= {name} - {"n"}
            if name in ADAPTATION_MESSAGES:
                self._cache.record_adaptation(ADAPTATION_MESSAGES[name].format(temperature=temperature))

    def try_drop_field(self, pending: PendingRequest, error: Fault) -> bool:
        """Omit the optional field that `error` rejects. Return whether there is one."""
        is_bad_request = isinstance(error, faults.BadRequestError)
        for name, pattern in UNSUPPORTED_PARAMETER_PATTERNS.items():
            # llama.cpp rejects n with HTTP 500. A 5xx that names any other field may be transient.
            is_rejection = is_bad_request or (name == "n" and isinstance(error, faults.InternalServerError))
            was_sent = pending.last_body.get(name, False) is not False
            if is_rejection and was_sent and re.search(pattern, str(error), re.I):
                pending.unsupported_parameters.add(name)
                if name not in self.get_omitted_fields(pending):
                    pending.unsupported_parameters.remove(name)
                    continue
                if name == "n" and is_bad_request:
                    temperature = pending.request.sampling.temperature
                    self._min_rejected_n[temperature] = min(self._min_rejected_n[temperature], pending.last_body["n"])
                return True
        return False

    def try_split_request(self, pending: PendingRequest, num_samples: int, max_tokens: int, error: Fault) -> bool:
        """Shrink a request that exceeds the account's tokens-per-minute limit. Return whether that is possible."""
        requested_tokens = num_samples * max_tokens + _estimate_max_prompt_tokens(pending.request)
        reported = [int(text.replace(",", "")) for text in RATE_LIMIT_PATTERN.findall(str(error)) if text.strip(",")]
        limit = reported[0] if reported and 0 < reported[0] < requested_tokens else requested_tokens // 2
        self.max_request_tokens = min(self.max_request_tokens or limit, limit)
        if num_samples > 1:
            self._cache.record_adaptation("has a low tokens-per-minute limit, so requests are split")
            return True
        self._context_length = min(self._context_length or limit, limit)
        return self._try_reduce_max_tokens(pending, max_tokens, error)

    def try_fit_context(self, pending: PendingRequest, max_tokens: int, error: Fault) -> bool:
        """Lower a `max_tokens` that exceeds the context length or output limit. Return whether that is possible."""
        numbers = [int(number.replace(",", "")) for number in re.findall(r"\b\d[\d,]{3,}\b", str(error))]
        if isinstance(error, faults.ContextLengthError):
            if reported := re.search(r"(context[_ ](length|size|window)|max_model_len)\D{1,16}(\d[\d,]+)", str(error)):
                self._context_length = int(reported[3].replace(",", ""))
        elif candidates := [number for number in numbers if number < max_tokens and number % 8 == 0]:
            self._max_output_tokens = max(candidates)
        return self._try_reduce_max_tokens(pending, max_tokens, error)

    def _try_reduce_max_tokens(self, pending: PendingRequest, max_tokens: int, error: Fault) -> bool:
        if pending.request.sampling.max_tokens:
            error.hint = error.hint or "Lower model.max_tokens"
            return False
        clamped = self.clamp_max_tokens(pending, max_tokens)
        pending.max_tokens = clamped if clamped < max_tokens else max(MIN_MAX_TOKENS, max_tokens // 2)
        return pending.max_tokens < max_tokens


def convert_error_to_completion(error: Fault, request: Request, num_samples: int, max_tokens: int) -> Completion | None:
    """Return the filtered or truncated completion that `error` stands for, or None.

    Treating these errors as failures would exclude the longest completions from the score.
    """
    if isinstance(error, faults.ContentFilterError):
        return Completion("", finish="filtered")
    is_probe_truncated = request.kind == PROBE_KIND and MAX_TOKENS_TOO_LOW_PATTERN.search(str(error))
    is_truncated = is_probe_truncated or MAX_TOKENS_REACHED_PATTERN.search(str(error))
    if isinstance(error, faults.BadRequestError) and is_truncated and num_samples == 1:
        return Completion("", estimate_tokens(request.prompt), max_tokens, max_tokens, "length")
    return None


def _estimate_max_prompt_tokens(request: Request) -> int:
    """Return a high estimate of the prompt tokens. If it is still too low, the server rejects the request again."""
    return len(request.prompt) * 2 // 5 + 128
