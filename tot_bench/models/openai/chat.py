"""The chat completions wire format: response schemas, stream accumulation, request bodies and response parsing."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from io import StringIO
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt

from tot_bench.core import Completion, Request
from tot_bench.core.parsing import REASONING_START_TAG, split_reasoning
from tot_bench.core.request import FinishReason, Token
from tot_bench.core.usage import TokenCounts, allocate_proportionally, estimate_tokens

from ..adapter import BackendResponse, OnChunk
from ..cache import compute_digest
from ..pricing import find_price_entry, is_hosted_model
from .providers import Provider, RequestBody


class ContentPart(BaseModel):
    type: str = "text"
    text: str = ""
    thinking: "str | list[ContentPart]" = ""

    @property
    def reasoning_text(self) -> str:
        nested = self.thinking if isinstance(self.thinking, str) else "".join(part.text for part in self.thinking)
        return nested or (self.text if self.type in ("thinking", "reasoning") else "")


class ResponseMessage(BaseModel):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type == "text")
        return self.content or ""

    @property
    def reasoning_text(self) -> str:
        parts = self.content if isinstance(self.content, list) else []
        return self.reasoning or self.reasoning_content or "".join(part.reasoning_text for part in parts)


class TokenLogprob(BaseModel):
    token: str
    logprob: float | None  # llama.cpp writes minus infinity as null
    top_logprobs: "list[TokenLogprob] | None" = None

    @property
    def token_and_logprob(self) -> tuple[str, float]:
        return self.token, -9999.0 if self.logprob is None else self.logprob


class ChoiceLogprobs(BaseModel):
    content: list[TokenLogprob] | None = None


class Choice(BaseModel):
    message: ResponseMessage | None = None
    finish_reason: str | None = None
    logprobs: ChoiceLogprobs | None = None


class UsageDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None
    cache_write_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None
    upstream_inference_cost: NonNegativeFloat | None = None


class ResponseUsage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    total_tokens: NonNegativeInt | None = None
    prompt_tokens_details: UsageDetails | None = None
    completion_tokens_details: UsageDetails | None = None
    prompt_cache_hit_tokens: NonNegativeInt | None = None  # DeepSeek
    cache_read_input_tokens: NonNegativeInt | None = None  # Anthropic, through a proxy
    cache_creation_input_tokens: NonNegativeInt | None = None
    cost: NonNegativeFloat | dict[str, Any] | None = None
    cost_details: UsageDetails | None = None
    is_byok: bool | None = None

    @property
    def generated_tokens(self) -> int:
        """The reported completion tokens of all choices, or 0. Some servers count reasoning only in `total_tokens`."""
        remainder = (self.total_tokens or 0) - self.prompt_tokens if self.prompt_tokens else 0
        return max(self.completion_tokens or 0, remainder)


class ChatResponse(BaseModel):
    choices: list[Choice]
    usage: ResponseUsage | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    service_tier: str | None = None
    provider: str | None = None  # OpenRouter only
    timings: dict[str, Any] | None = None  # llama.cpp only
    from_litellm: bool = False  # a LiteLLM stream; that proxy reports cost only for non-streaming responses

    @property
    def has_usage(self) -> bool:
        """Whether the server reported the number of completion tokens, which is 0 only for empty completions."""
        if self.usage is None:
            return False
        if self.usage.generated_tokens:
            return True
        messages = [choice.message for choice in self.choices if choice.message]
        return bool(self.usage.prompt_tokens) and not any(
            message.text or message.reasoning_text for message in messages
        )

    @property
    def has_first_choice_usage_only(self) -> bool:
        """Whether the counts are those of the first choice alone, as from some builds of llama.cpp."""
        if len(self.choices) == 1 or not self.timings or not self.usage:
            return False
        return self.timings.get("predicted_n") == self.usage.completion_tokens


DELTA_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")


class _ChoiceAccumulator:
    def __init__(self) -> None:
        self._texts: defaultdict[str, StringIO] = defaultdict(StringIO)
        self._logprobs: list[Any] = []
        self._finish_reason = None  # stays None if the stream is interrupted

    def add_chunk(self, chunk: dict[str, Any]) -> int:
        """Add `chunk`, and return its number of generated characters."""
        delta, num_chars = chunk.get("delta") or {}, 0
        if isinstance(delta.get("content"), list):
            message = ResponseMessage.model_validate(delta)
            delta = {"content": message.text, "reasoning": message.reasoning_text, "refusal": message.refusal}
        for name, text in delta.items():
            if text and name in DELTA_TEXT_FIELDS:
                num_chars += self._texts[name].write(text)
        if logprobs := chunk.get("logprobs"):
            self._logprobs += logprobs.get("content") or ()
        self._finish_reason = chunk.get("finish_reason") or self._finish_reason
        return num_chars

    def build_choice(self) -> dict[str, Any]:
        message = {name: text.getvalue() for name, text in self._texts.items()}
        logprobs = {"content": self._logprobs} if self._logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason}


class StreamAccumulator:
    """Merges the events of a streamed chat completion into the equivalent non-streaming response."""

    def __init__(self, on_chunk: OnChunk) -> None:
        self._on_chunk = on_chunk
        self._choices: defaultdict[int, _ChoiceAccumulator] = defaultdict(_ChoiceAccumulator)
        self._fields: dict[str, Any] = {}

    def add_events(self, events: Iterable[dict[str, Any]]) -> None:
        num_chars = 0
        for event in events:
            for part in event.pop("choices", None) or ():
                num_chars += self._choices[part.get("index") or 0].add_chunk(part)
            if event:
                self._add_fields(event)
        self._on_chunk(num_chars)

    def build_response(self) -> dict[str, Any]:
        return self._fields | {"choices": [choice.build_choice() for _, choice in sorted(self._choices.items())]}

    def _add_fields(self, event: dict[str, Any]) -> None:
        """Merge the top-level fields of `event`. llama.cpp reports usage per choice, so its token counts are summed."""
        if event.get("usage") and event.get("timings") and (previous_usage := self._fields.get("usage")):
            num_generated = previous_usage["completion_tokens"] + event["usage"]["completion_tokens"]
            event["usage"] |= {"completion_tokens": num_generated, "total_tokens": None}
        self._fields |= {name: value for name, value in event.items() if value}


EMPTY_USAGE_DETAILS = UsageDetails()
SEED_MODULUS = 2**31 - 2**24  # seed + sample index must fit in a signed 32-bit integer
TOKEN_ESTIMATE_TOLERANCE = 0.25  # relative error of a choice's token count when estimated from its length

# The finish reasons of a successful completion. Any other value, such as `abort` or null, is a failed request.
FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length", "repetition"], "length"),
    **dict.fromkeys(["content_filter", "refusal", "safety"], "filtered"),
}


def build_request_body(
    request: Request,
    sample_indices: Sequence[int],
    max_tokens: int,
    provider: Provider,
    omitted_fields: Collection[str],
) -> RequestBody:
    """Build the request body for consecutive `sample_indices`, without the fields named in `omitted_fields`."""
    sampling, count = request.sampling, len(sample_indices)
    body: RequestBody = {
        "messages": request.messages,
        "stream": False,
        "max_completion_tokens" if "max_tokens" in omitted_fields else "max_tokens": max_tokens,
        "n": count if count > 1 else None,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        # vLLM and others seed choice i with seed + i, so this gives every sample index a distinct seed.
        "seed": int.from_bytes(compute_digest(request.draw_key(0))) % SEED_MODULUS + sample_indices[0],
        "stop": list(sampling.stop) or None,
        **provider.build_fields(sampling),
    }
    if sampling.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": max(1, sampling.logprobs)}  # llama.cpp sends none at 0
    if request.prefix or request.reasoning_prefix:
        body["messages"].append({"role": "assistant", **_build_prefill_fields(request, provider)})
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return {name: value for name, value in body.items() if value is not None and name not in omitted_fields}


def _build_prefill_fields(request: Request, provider: Provider) -> dict[str, str]:
    if not request.reasoning_prefix:
        return {"content": request.prefix}
    if provider.prefills_reasoning_content:
        return {"content": "", "reasoning_content": request.reasoning_prefix}
    return {"content": f"{REASONING_START_TAG}\n{request.reasoning_prefix}"}


def parse_response(response: ChatResponse, request: Request, max_tokens: int, provider: Provider) -> BackendResponse:
    """Convert `response` to completions, allocating its total token count among the choices by text length."""
    usage = response.usage or ResponseUsage()
    messages = [choice.message or ResponseMessage() for choice in response.choices]
    reasonings, texts = zip(*(_split_message(message, request) for message in messages), strict=True)
    prompt_tokens = usage.prompt_tokens or estimate_tokens(request.prompt)
    num_generated, num_reasoning = _count_completion_tokens(response, usage, reasonings, texts)
    details = usage.prompt_tokens_details or EMPTY_USAGE_DETAILS
    num_cached = details.cached_tokens or usage.prompt_cache_hit_tokens or usage.cache_read_input_tokens or 0
    num_cached = min(num_cached, prompt_tokens)
    cache_write = min(details.cache_write_tokens or usage.cache_creation_input_tokens or 0, prompt_tokens - num_cached)

    completions, failures = [], {}
    text_tokens = allocate_proportionally(num_generated - num_reasoning, [len(text) for text in texts])
    reasoning_tokens = allocate_proportionally(num_reasoning, [len(text) for text in reasonings])
    finish_reasons = [FINISH_REASONS.get((choice.finish_reason or "").lower()) for choice in response.choices]
    truncated = _find_truncated(response, text_tokens, reasoning_tokens, max_tokens, provider)
    for index, (choice, message) in enumerate(zip(response.choices, messages, strict=True)):
        finish_reason = finish_reasons[index]
        if message.refusal and not texts[index]:
            finish_reason = "filtered"
        if finish_reason == "stop" and index in truncated and "length" not in finish_reasons:
            finish_reason = "length"
        if finish_reason is None:
            failures[index] = json.dumps(choice.finish_reason)[:40]
        completion = Completion(
            texts[index],
            prompt_tokens,
            text_tokens[index] + reasoning_tokens[index],
            reasoning_tokens[index],
            finish_reason or "stop",
            reasoning=reasonings[index],
            cached_tokens=num_cached,
            cache_write_tokens=cache_write,
            logprobs=_parse_logprobs(choice.logprobs) if choice.logprobs else (),
            model=response.model or None,
            fingerprint=response.system_fingerprint or None,
        )
        completions.append(_truncate_at_stop(completion, request.sampling.stop))
    return BackendResponse(
        completions, failures=failures, cost_usd=_get_reported_cost(usage), service_tier=response.service_tier
    )


def _find_truncated(
    response: ChatResponse,
    text_tokens: Sequence[int],
    reasoning_tokens: Sequence[int],
    max_tokens: int,
    provider: Provider,
) -> set[int]:
    """Return the indices of the choices whose reported token counts show that they reached `max_tokens`.

    The limit applies to text plus reasoning on most servers, and to the text alone on some. A count well above it shows
    that the server did not apply it.
    """
    if not response.has_usage:
        return set()
    choice_count = len(text_tokens)
    total_tokens = [text + num_reasoning for text, num_reasoning in zip(text_tokens, reasoning_tokens, strict=True)]
    for counts in (total_tokens, text_tokens):
        if 0 <= sum(counts) - choice_count * max_tokens <= choice_count:  # each may include an end-of-sequence token
            return set(range(choice_count))
    if choice_count == 1 or not provider.may_omit_length:
        return set()
    # With several choices each count is an estimate, so it overrides only an unknown provider's finish reason.
    upper_bound = max_tokens * (1 + TOKEN_ESTIMATE_TOLERANCE)
    return {index for index, count in enumerate(total_tokens) if max_tokens <= count <= upper_bound}


def _get_reported_cost(usage: ResponseUsage) -> float | None:
    """Return the reported cost in USD. With BYOK, OpenRouter's `cost` is only its fee, so add the upstream cost."""
    if not isinstance(usage.cost, float):
        return None
    upstream = (usage.cost_details and usage.cost_details.upstream_inference_cost) or 0.0
    if usage.is_byok or upstream > 2 * usage.cost:
        return usage.cost + upstream if upstream else None
    return usage.cost


def compute_reported_model_cost(response: ChatResponse, completions: Sequence[Completion]) -> float | None:
    """Return the cost in USD at the price of the hosted model that a proxy names in `response`, or None."""
    if not (response.model and is_hosted_model(response.model) and (entry := find_price_entry(response.model))):
        return None
    first, num_generated = completions[0], sum(completion.completion_tokens for completion in completions)
    tokens = TokenCounts(first.prompt_tokens, num_generated, first.cached_tokens, first.cache_write_tokens)
    return entry.compute_cost(tokens, response.service_tier)


def _split_message(message: ResponseMessage, request: Request) -> tuple[str, str]:
    """Return the reasoning and the answer text of `message`, without any echo of the prefill."""
    inline_reasoning, text = split_reasoning(message.text)
    reasoning = "\n\n".join(filter(None, [message.reasoning_text.strip(), inline_reasoning]))
    reasoning = reasoning.removeprefix(request.reasoning_prefix.strip()).lstrip(" ")
    if prefix := request.prefix:  # llama.cpp echoes the prefill, possibly stripped
        echo = next((variant for variant in (prefix, prefix.lstrip(), prefix.strip()) if text.startswith(variant)), "")
        return reasoning, text.removeprefix(echo)
    return reasoning, text.lstrip("\n") if reasoning else text


def _count_completion_tokens(
    response: ChatResponse, usage: ResponseUsage, reasonings: Sequence[str], texts: Sequence[str]
) -> tuple[int, int]:
    """Return the total completion tokens of all choices, and how many of them are reasoning tokens."""
    num_chars = sum(map(len, [*reasonings, *texts]))
    if not response.has_usage:
        num_generated = sum(map(estimate_tokens, [*reasonings, *texts]))
    elif response.has_first_choice_usage_only:
        num_generated = round((usage.completion_tokens or 0) * num_chars / max(1, len(reasonings[0] + texts[0])))
    else:
        num_generated = usage.generated_tokens
    num_reasoning = usage.completion_tokens_details and usage.completion_tokens_details.reasoning_tokens
    if num_reasoning and num_reasoning > num_generated:  # some servers exclude reasoning from completion_tokens
        num_generated += num_reasoning
    if not num_reasoning and any(reasonings):
        num_reasoning = round(num_generated * sum(map(len, reasonings)) / num_chars)
    if not num_reasoning and usage.prompt_tokens and usage.total_tokens and usage.completion_tokens is not None:
        num_reasoning = max(0, usage.total_tokens - usage.prompt_tokens - usage.completion_tokens)
    return num_generated, num_reasoning or 0


def _parse_logprobs(logprobs: ChoiceLogprobs) -> tuple[Token, ...]:
    entries = logprobs.content or ()
    return tuple(
        Token(*entry.token_and_logprob, tuple(top.token_and_logprob for top in entry.top_logprobs or ()))
        for entry in entries
    )


def _truncate_at_stop(completion: Completion, stop_strings: Sequence[str]) -> Completion:
    """Truncate the text at the first stop string, for servers that reject or ignore `stop`."""
    stop_offsets = [offset for stop in stop_strings if (offset := completion.text.find(stop)) >= 0]
    return replace(completion, text=completion.text[: min(stop_offsets)], finish="stop") if stop_offsets else completion
