"""Adapters that fit requests to a chat completions server, and to Ollama's native API."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from tot_bench.core import Backend, Completion, Request, Sampling, UserError
from tot_bench.core.parsing import has_unmatched_end_tag, is_reasoning_requested

from .. import faults
from ..adapter import MISSING_USAGE_NOTICE, Adapter, BackendResponse, OnChunk, PendingRequest, Probe
from ..cache import ModelCache, RequestKeys, SamplesByIndex
from ..endpoint import Endpoint
from ..faults import Fault
from ..pricing import is_hosted_model, is_reasoning_model
from . import chat, responses
from .capabilities import (
    HIGH_MAX_TOKENS,
    LOW_MAX_TOKENS,
    MAX_TOKENS_PATTERN,
    MAX_TOKENS_REACHED_PATTERN,
    MAX_TOKENS_TOO_LOW_PATTERN,
    PROBE_KIND,
    ReasoningDetector,
    UnsupportedParameters,
    convert_error_to_completion,
)
from .chat import ChatResponse, StreamAccumulator
from .duplicates import DUPLICATE_PROBE_MAX_TOKENS, DuplicateDetector
from .providers import NEUTRAL_SAMPLING_FILTERS, PROVIDERS, ApiName, ProviderName, RequestBody

DEFAULT_MAX_TOKENS_KEY = 0  # stands in cache keys for the model's first resolved default max_tokens
MIN_SAMPLES_AT_HIGH_MAX_TOKENS = 8  # must fit in the cost and rate limits, or HIGH_MAX_TOKENS is too expensive
OLLAMA_OPTIONS = ("temperature", "seed", "stop", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty")
MIN_CONTEXT_TOKENS = 256
CONTEXT_LENGTH_HINT = "Start Ollama with OLLAMA_CONTEXT_LENGTH=32768, or set model.extra_body.options.num_ctx=32768"


class ChatAdapter(Adapter):
    """Sends chat completion requests, and adapts them to what the server supports."""

    backend: Endpoint

    def __init__(
        self,
        backend: Endpoint,
        cache: ModelCache,
        provider_name: ProviderName,
        extra_body: Mapping[str, Any],
        *,
        api: ApiName | None,
        dialect_hint: str,
    ) -> None:
        super().__init__(backend, cache)
        self.name = backend.base_url
        self._provider = PROVIDERS[provider_name]
        self.may_charge = not self._provider.is_self_hosted
        self._extra_body = extra_body
        is_known = backend.is_remote and is_reasoning_model(backend.label)
        self._detector = ReasoningDetector(
            cache, self._provider, backend.label, is_known_reasoning_model=is_known, dialect_hint=dialect_hint
        )
        self._duplicate_detector = DuplicateDetector(cache, self._send_duplicate_probe)
        self._api = api
        self._dialect_hint = dialect_hint
        self._unsupported = UnsupportedParameters(
            cache, supports_n=self._provider.supports_n, tokens_per_minute=backend.tokens_per_minute
        )
        # Hosted providers count all of max_tokens against the tokens-per-minute limit, even behind a proxy.
        is_remote_openai = provider_name == "openai" and not backend.is_loopback
        self._is_high_max_tokens_expensive = is_remote_openai or is_hosted_model(backend.label)
        self._can_start_high = False  # whether the cost limit is known to allow HIGH_MAX_TOKENS
        self._has_lost_response = False
        self._has_truncated_completion = False

    def get_cache_sampling(self, request: Request) -> Sampling:
        """Return the sampling parameters for the cache key.

        The default `max_tokens` has a fixed key, known before its value, until truncated reasoning invalidates it.
        """
        uses_default_key = _is_max_tokens_inferred(request) and not self.cache.get_metadata("has outgrown its cap")
        max_tokens = DEFAULT_MAX_TOKENS_KEY if uses_default_key else self._get_max_tokens(request)
        return _replace_max_tokens(request.sampling, max_tokens)

    def get_cached_samples(self, keys: RequestKeys, indices: Collection[int]) -> SamplesByIndex:
        samples = super().get_cached_samples(keys, indices)
        if self.cache.database.has_format_1 and len(samples) < len(indices):
            samples = self._get_format_1_samples(keys, indices) | samples
        return samples

    def is_ready(self, request: Request) -> bool:
        if request.kind == PROBE_KIND:
            return True
        can_start_high = self._can_start_high and not self._must_start_low
        has_max_tokens = can_start_high or self._detector.get_resolved_max_tokens(request.sampling)
        return bool(has_max_tokens) and self._detector.is_verified(request.sampling)

    def get_max_tokens_lower_bound(self, request: Request) -> int:
        return self._detector.get_resolved_max_tokens(request.sampling) or LOW_MAX_TOKENS

    async def prepare(self, request: Request, probe: Probe, count_affordable: Callable[[int], float]) -> None:
        sampling = request.sampling
        if self._detector.get_resolved_max_tokens(sampling):
            await self._detector.verify_settings(sampling, probe)
        elif count_affordable(HIGH_MAX_TOKENS) >= MIN_SAMPLES_AT_HIGH_MAX_TOKENS and not self._must_start_low:
            self._can_start_high = True
        else:
            if count_affordable(HIGH_MAX_TOKENS) < 1:
                self.cache.log_notice(
                    f"would exceed the cost limit with one completion of {HIGH_MAX_TOKENS:,} tokens. "
                    "If it is a reasoning model, raise the limit or set model.max_tokens"
                )
            await self._detector.resolve_max_tokens(sampling, probe)

    async def can_continue(self, backend: Backend, probe: Probe | None) -> bool:
        """Return whether prefill is supported. Reasoning disables it, because a stop string could match inside."""
        provider, sampling = self._provider, backend.sampling
        if not provider.supports_prefill or await self._detector.detect_reasoning(sampling, probe):
            return False
        return not provider.may_trim_prefill or await self._detector.detect_prefill_whitespace_support(sampling, probe)

    def split_into_batches(self, pending: PendingRequest) -> list[Sequence[int]]:
        """Group consecutive sample indices into one request each, unless the server requires n=1."""
        indices = pending.sample_indices
        if self._duplicate_detector.duplicates_choices or self._unsupported.requires_single_sample(pending):
            pending.is_single_sample = True
            return [[index] for index in indices]
        if list(indices) == list(range(indices[0], indices[0] + len(indices))):
            return [indices]
        runs = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
        return [[index for _, index in run] for _, run in runs]

    def get_request_size(self, pending: PendingRequest) -> tuple[int, int]:
        max_tokens = self._get_max_tokens(pending.request)
        if not pending.request.sampling.max_tokens:
            max_tokens = self._unsupported.clamp_max_tokens(pending, max_tokens)
        return self._unsupported.get_max_samples(pending, max_tokens), max_tokens

    async def send_request(
        self, pending: PendingRequest, count: int, max_tokens: int, on_chunk: OnChunk
    ) -> BackendResponse:
        request, unclamped = pending.request, self._get_max_tokens(pending.request)
        pending.last_body = self._build_body(pending, count, max_tokens)
        try:
            response = await self._fetch_response(pending.last_body, on_chunk)
        except Fault as error:
            if (completion := convert_error_to_completion(error, request, count, max_tokens)) is None:
                raise
            return BackendResponse([completion] * count)
        result = self._parse_response(response, request, max_tokens)
        has_missing_choices = len(result.completions) < count
        ignored_n = has_missing_choices or (count > 1 and response.has_first_choice_usage_only)
        self._unsupported.record_success(pending, ignored_n=ignored_n)
        self._record_capabilities(request, response, result, unclamped, max_tokens)
        if pending.is_single_sample or has_missing_choices or self._unsupported.requires_single_sample(pending):
            result.completions = [replace(completion, separate=True) for completion in result.completions]
        result.is_usage_missing = bool(pending.last_body.get("stream")) and not response.has_usage
        result.is_cost_missing = response.from_litellm and result.cost_usd is None and not self.backend.known_price()
        if result.is_usage_missing or result.is_cost_missing:  # a non-streaming response may include it
            self.cache.set_metadata("streams hide usage", True)
        await self._duplicate_detector.discard_duplicates(request, result)
        return result

    def try_adapt_request(self, pending: PendingRequest, count: int, error: Fault) -> bool:
        request, message = pending.request, str(error)
        max_tokens = pending.last_body.get("max_tokens") or pending.last_body["max_completion_tokens"]
        self._has_lost_response |= isinstance(error, faults.APITimeoutError | faults.ConnectionLostError)
        names_max_tokens = MAX_TOKENS_PATTERN.search(message)
        rejects_max_tokens = names_max_tokens and isinstance(error, faults.BadRequestError)
        if rejects_max_tokens and MAX_TOKENS_TOO_LOW_PATTERN.search(message):
            if MAX_TOKENS_REACHED_PATTERN.search(message):  # resend with n=1 to find which samples are truncated
                pending.unsupported_parameters.add("n")
                return count > 1
            if _is_max_tokens_inferred(request) and self._get_max_tokens(request) < HIGH_MAX_TOKENS:
                self._detector.use_high_max_tokens()
                return True
            error.hint = "Raise model.max_tokens"
            return False
        if self._unsupported.try_drop_field(pending, error):
            return True
        is_too_large = isinstance(error, faults.RequestTooLargeError)
        is_unaffordable = names_max_tokens and isinstance(error, faults.InsufficientQuotaError)
        if (is_too_large or is_unaffordable) and not self._detector.get_resolved_max_tokens(request.sampling):
            self._is_high_max_tokens_expensive = True
            return True
        if is_too_large:
            return self._unsupported.try_split_request(pending, count, max_tokens, error)
        if isinstance(error, faults.ContextLengthError) or rejects_max_tokens:
            return self._unsupported.try_fit_context(pending, max_tokens, error)
        if isinstance(error, faults.BadRequestError) and is_reasoning_requested(request.sampling) is not None:
            error.hint = error.hint or self._dialect_hint
        return False

    async def extract_reasoning(
        self, request: Request, completions: list[Completion], probe: Probe
    ) -> list[Completion]:
        """Move untagged truncated reasoning out of the text. This runs on read, so request order has no effect."""
        completions = await super().extract_reasoning(request, completions, probe)
        if _is_max_tokens_inferred(request):
            self._detector.check_cached_completions(completions)
        sampling = request.sampling
        may_reason = not (self._provider.is_hosted or request.prefix or is_reasoning_requested(sampling) is False)
        if not (may_reason and any(map(_is_truncated_without_reasoning, completions))):
            return completions
        optional_probe = probe if self._has_truncated_completion else None
        if not await self._detector.detect_implicit_reasoning_start(sampling, optional_probe):
            return completions
        return [_move_truncated_text_to_reasoning(completion) for completion in completions]

    @property
    def _must_start_low(self) -> bool:
        limit = self._unsupported.max_request_tokens
        is_rate_limit_low = limit is not None and limit < MIN_SAMPLES_AT_HIGH_MAX_TOKENS * HIGH_MAX_TOKENS
        return self._is_high_max_tokens_expensive or is_rate_limit_low

    def _get_max_tokens(self, request: Request) -> int:
        return self._detector.get_resolved_max_tokens(request.sampling) or HIGH_MAX_TOKENS

    def _get_format_1_samples(self, keys: RequestKeys, indices: Collection[int]) -> SamplesByIndex:
        """Return the usable samples of cache format 1, whose keys omit the default `max_tokens` and neutral filters."""
        sampling = keys.request.sampling
        are_filters_neutral = all(getattr(sampling, name) == value for name, value in NEUTRAL_SAMPLING_FILTERS.items())
        if self._provider.is_self_hosted and are_filters_neutral:
            sampling = replace(sampling, top_p=None, top_k=None, min_p=None)
        cached = self.cache.get_samples(keys, sampling, indices)
        samples = {
            index: sample
            for index, sample in cached.items()
            if sample.model is None and (sampling.max_tokens or sample.finish != "length")
        }
        if samples and sampling != keys.request.sampling:
            self.cache.log_notice("has samples cached by an earlier release, with the server's top-k and top-p")
        return samples

    def _build_body(self, pending: PendingRequest, count: int, max_tokens: int) -> RequestBody:
        omitted_fields = self._unsupported.get_omitted_fields(pending)
        if "temperature" in omitted_fields and self.cache.is_temperature_swept:
            raise UserError(
                f"Cannot sweep temperature: {self.backend.label} rejects {pending.request.sampling.temperature:g}, "
                "so the server's default would apply. Give it one value."
            )
        indices = pending.sample_indices[:count]
        fields = chat.build_request_body(pending.request, indices, max_tokens, self._provider, omitted_fields)
        body = {"model": self.backend.name, **fields}
        may_be_slow = max_tokens > LOW_MAX_TOKENS  # a connection that is idle for minutes gets dropped
        prefers_stream = may_be_slow or pending.progress
        should_stream = self._has_lost_response or (
            prefers_stream and not self.cache.get_metadata("streams hide usage")
        )
        if should_stream and "stream" not in omitted_fields:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        for name, value in self._extra_body.items():
            are_both_dicts = isinstance(value, dict) and isinstance(body.get(name), dict)
            body[name] = body[name] | value if are_both_dicts else value
        return body

    async def _post_request(self, body: RequestBody, on_chunk: OnChunk) -> Any:
        """Send `body` to the API that serves the model, and return the response as a non-streaming chat completion."""
        if self._api != "responses":
            try:
                return await self._post_chat_request(body, on_chunk)
            except (faults.NotFoundError, faults.BadRequestError) as error:
                if self._api == "chat" or not responses.RESPONSES_REQUIRED_PATTERN.search(str(error)):
                    raise
            self._api = "responses"
            self.cache.record_adaptation("is not served by chat completions, so the Responses API is used")
        return await self._post_responses_request(body, on_chunk)

    async def _post_responses_request(self, body: RequestBody, on_chunk: OnChunk) -> Any:
        stream, url = StreamAccumulator(on_chunk), f"{self.backend.base_url}/responses"

        def add_events(events: list[RequestBody]) -> None:
            stream.add_events(map(responses.convert_event_to_chunk, events))

        payload = await self.backend.connection.post(url, responses.convert_request_body(body), add_events)
        if payload is not None:
            stream.add_events(responses.convert_response_to_chunks(payload))
        return stream.build_response()

    async def _post_chat_request(self, body: RequestBody, on_chunk: OnChunk) -> Any:
        stream, url = StreamAccumulator(on_chunk), f"{self.backend.base_url}/chat/completions"
        payload = await self.backend.connection.post(url, body, stream.add_events)
        return stream.build_response() if payload is None else payload

    async def _fetch_response(self, body: RequestBody, on_chunk: OnChunk) -> ChatResponse:
        connection = self.backend.connection
        try:
            payload = await self._post_request(body, on_chunk)
            response = ChatResponse.model_validate(payload)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise connection.build_error("garbled", f"the response is not a chat completion: {error}") from None
        if not response.choices:
            raise connection.build_error("garbled", f"the response has no choices: {payload}")
        if response.usage is None and all(choice.finish_reason is None for choice in response.choices):
            raise connection.build_error("dropped", "the response ended without a finish reason")
        return response

    def _parse_response(self, response: ChatResponse, request: Request, max_tokens: int) -> BackendResponse:
        result = chat.parse_response(response, request, max_tokens, self._provider)
        if result.cost_usd is None and response.model != self.backend.name and not self.backend.known_price():
            result.cost_usd = chat.compute_reported_model_cost(response, result.completions)
        return result

    async def _send_duplicate_probe(self, request: Request) -> BackendResponse:
        body = self._build_body(PendingRequest(request, request.draws), len(request.draws), DUPLICATE_PROBE_MAX_TOKENS)
        response = await self._fetch_response(body, lambda num_chars: None)
        return self._parse_response(response, request, DUPLICATE_PROBE_MAX_TOKENS)

    def _record_capabilities(
        self, request: Request, response: ChatResponse, result: BackendResponse, unclamped: int, max_tokens: int
    ) -> None:
        completions = [item for index, item in enumerate(result.completions) if index not in result.failures]
        if not response.has_usage:
            self.cache.record_adaptation(MISSING_USAGE_NOTICE)
        elif response.usage and not response.usage.prompt_tokens:
            self.cache.record_adaptation("reports no prompt token count, so it is estimated from the text")
        is_truncated = any(completion.finish == "length" for completion in completions)
        if max_tokens < unclamped and (max_tokens < LOW_MAX_TOKENS or is_truncated):
            self.cache.record_adaptation("cannot fit the default max_tokens, so it is lowered where needed")
        if completions:
            self._has_truncated_completion |= any(map(_is_truncated_without_reasoning, completions))
            texts = (choice.message.text for choice in response.choices if choice.message)
            has_end_tag = any(map(has_unmatched_end_tag, texts))
            self._detector.record_capabilities(request, completions, unclamped, starts_in_reasoning=has_end_tag)
        if request.sampling.logprobs is not None and any(item.text and not item.logprobs for item in completions):
            self.cache.fatal_error = UserError(f"{self.name} returns no log-probabilities for {self.backend.label}.")


@lru_cache
def _replace_max_tokens(sampling: Sampling, max_tokens: int) -> Sampling:
    return replace(sampling, max_tokens=max_tokens)


def _is_max_tokens_inferred(request: Request) -> bool:
    return request.sampling.max_tokens is None and is_reasoning_requested(request.sampling) is None


def _is_truncated_without_reasoning(completion: Completion) -> bool:
    return completion.finish == "length" and bool(completion.text) and not completion.reasoning_tokens


def _move_truncated_text_to_reasoning(completion: Completion) -> Completion:
    if not _is_truncated_without_reasoning(completion):
        return completion
    reasoning = completion.text.strip()
    return replace(completion, text="", reasoning=reasoning, reasoning_tokens=completion.completion_tokens)


class OllamaAdapter(ChatAdapter):
    """Uses Ollama's native API, because its compatible API has no top-k and silently truncates long prompts."""

    _has_native_api = True  # a proxy may expose only the compatible API

    def try_adapt_request(self, pending: PendingRequest, count: int, error: Fault) -> bool:
        if isinstance(error, faults.ContextLengthError):  # caused by the prompt alone, not by max_tokens
            error.hint = CONTEXT_LENGTH_HINT
            return False
        return super().try_adapt_request(pending, count, error)

    async def _post_request(self, body: RequestBody, on_chunk: OnChunk) -> Any:
        result = None
        if self._has_native_api:
            with suppress(faults.NotFoundError):
                result = await self._post_native_request(body, on_chunk)
        if result is None:
            result = await super()._post_request(body, on_chunk)
            self._has_native_api = False
            self.cache.record_adaptation("has no /api/chat route, so Ollama's default top-k and min-p apply")
        self._check_prompt_truncation(body, (result.get("usage") or {}).get("prompt_tokens") or 0)
        return result

    async def _post_native_request(self, body: RequestBody, on_chunk: OnChunk) -> Any:
        stream = StreamAccumulator(on_chunk)

        def add_events(events: list[RequestBody]) -> None:
            stream.add_events(map(_convert_to_chunk, events))

        url = f"{self.backend.base_url.removesuffix('/v1')}/api/chat"
        if (payload := await self.backend.connection.post(url, _convert_to_native_body(body), add_events)) is not None:
            add_events([payload])
        return stream.build_response()

    def _check_prompt_truncation(self, body: RequestBody, prompt_tokens: int) -> None:
        """Raise if Ollama ignored `truncate` and truncated the prompt. A prompt has at least one token per word."""
        word_count = sum(len(message["content"].split()) for message in body["messages"])
        fills_context = not self._has_native_api and prompt_tokens >= 2048 and prompt_tokens.bit_count() == 1
        if fills_context or MIN_CONTEXT_TOKENS <= prompt_tokens < word_count:
            raise Fault("too long", f"Ollama read only the last {prompt_tokens:,} tokens of the prompt")


def _convert_to_native_body(body: RequestBody) -> RequestBody:
    fields = dict(body)
    options = {"repeat_penalty": 1.0, "num_predict": fields.pop("max_tokens")}
    options |= {name: fields.pop(name) for name in OLLAMA_OPTIONS if name in fields} | fields.pop("options", {})
    fields.pop("stream_options", None)
    if effort := fields.pop("reasoning_effort", None):
        fields["think"] = False if effort == "none" else effort
    # Without `truncate` and `shift`, Ollama drops the start of the prompt before or during generation.
    return fields | {"options": options, "truncate": False, "shift": False}


def _convert_to_chunk(event: RequestBody) -> RequestBody:
    message = event.get("message") or {}
    choice = {
        "delta": {"content": message.get("content"), "reasoning": message.get("thinking")},
        "logprobs": {"content": event.get("logprobs")},
        "finish_reason": event.get("done_reason"),
    }
    usage = {"prompt_tokens": event.get("prompt_eval_count"), "completion_tokens": event.get("eval_count")}
    return {"model": event.get("model"), "choices": [choice], "usage": usage if event.get("done") else None}
