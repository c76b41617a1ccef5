"""The Responses API's wire format, converted to and from that of chat completions."""

import re
from typing import Any

from .providers import RequestBody

# The errors with which OpenAI and Azure reject a chat completions request for a model that needs the Responses API.
RESPONSES_REQUIRED_PATTERN = re.compile(
    r"only supported in v1/responses|use (the )?(/?v1/responses|responses api)|not a chat model"
    r"|chatCompletion operation does not work",
    re.I,
)
CHAT_ONLY_FIELDS = ("n", "seed", "stop", "stream_options")
MIN_OUTPUT_TOKENS = 16  # the API rejects a lower max_output_tokens
INCOMPLETE_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}
DELTA_FIELD_BY_EVENT = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning",
}


def convert_request_body(chat_body: RequestBody) -> RequestBody:
    """Return the Responses API body for `chat_body`. It generates one sample, whatever `n` is."""
    body = {name: value for name, value in chat_body.items() if name not in CHAT_ONLY_FIELDS}
    body["input"] = body.pop("messages")
    max_tokens = body.pop("max_tokens", None) or body.pop("max_completion_tokens")
    body["max_output_tokens"] = max(MIN_OUTPUT_TOKENS, max_tokens)
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    return {"store": False} | body


def convert_event_to_chunk(event: dict[str, Any]) -> dict[str, Any]:
    """Return the chat completion chunk for one stream event. It is empty for a typed event with no text or usage."""
    if field := DELTA_FIELD_BY_EVENT.get(event.get("type", "")):
        return {"choices": [{"delta": {field: event["delta"]}, "logprobs": {"content": event.get("logprobs")}}]}
    if event.get("type") in ("response.completed", "response.incomplete"):
        return _build_final_chunk(event["response"])
    return {} if "type" in event else event


def convert_response_to_chunks(response: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the chat completion chunks for a non-streaming response."""
    parts = [part for item in response["output"] for part in item.get("content") or ()]
    events = [
        part | {"type": f"response.{part['type']}.delta", "delta": part.get("text") or part.get("refusal")}
        for part in parts
    ]
    return [*map(convert_event_to_chunk, events), _build_final_chunk(response)]


def _build_final_chunk(response: dict[str, Any]) -> dict[str, Any]:
    status, reason = response.get("status"), (response.get("incomplete_details") or {}).get("reason")
    finish_reason = "stop" if status == "completed" else INCOMPLETE_REASONS.get(reason or "", status)
    usage = response.get("usage")
    return {
        "model": response.get("model"),
        "service_tier": response.get("service_tier"),
        "choices": [{"finish_reason": finish_reason}],
        "usage": usage
        and {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens_details": usage.get("output_tokens_details"),
            "cost": usage.get("cost"),
        },
    }
