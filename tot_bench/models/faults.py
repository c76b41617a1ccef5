"""The errors of a single request attempt, and their classification from HTTP responses."""

import re
from typing import Any, Literal

ErrorKind = Literal[
    "unreachable", "dropped", "timeout", "late", "garbled", "busy", "broken",
    "rejected", "too long", "too large", "filtered", "key", "credit", "missing",
]  # fmt: skip

INSUFFICIENT_QUOTA_PATTERN = re.compile(
    r"insufficient[_ ](quota|balance|credit)|credit balance|billing_hard_limit"
    # A spending limit: Anthropic's, Google's and OpenRouter's, then LiteLLM's for a key, user, team or provider.
    r"|reached your specified.{0,30}usage limit|spend(ing)?[_ ](limit|cap)|key limit exceeded"
    r"|budget has been exceeded|budget_exceeded|exceeded ?budget|crossed budget",
    re.I,
)
INVALID_API_KEY_PATTERN = re.compile(r"(invalid|incorrect|valid)[_ ]api[_ ]key|api[_ ]key (is )?not valid", re.I)
MODEL_NOT_FOUND_PATTERN = re.compile(
    r"model\b.{0,200}(not found|does not exist)|model.not.(found|exist)|(valid|unknown) model", re.I
)
CONTENT_FILTER_PATTERN = re.compile(r"content[_ ](filter|policy|management)|flagged|invalid_prompt", re.I)
CONTEXT_LENGTH_PATTERN = re.compile(r"context[_ ](length|size|window)|max_model_len|too long", re.I)
REQUEST_TOO_LARGE_PATTERN = re.compile(r"(request|message) too large.{0,200}(per min|TPM)|tokens must be reduced", re.I)
IN_FLIGHT_CREDIT_PATTERN = re.compile(r"in.flight", re.I)  # OpenRouter reserves credit for requests in flight


class Fault(Exception):  # noqa: N818
    """A failed request attempt. As with `OSError(errno, ...)`, the constructor returns the subclass for `kind`.

    Args:
        kind: The error kind. "busy" (rate limited) and "broken" (server error) are retried.
        message: The cause. It must not contain a secret.
        retry_after: The minimum delay before a retry, in seconds.
        hint: How to fix a permanent error.
    """

    def __new__(cls, kind: ErrorKind, *args: Any, **kwargs: Any) -> "Fault":
        return super().__new__(ERROR_TYPES.get(kind, cls) if cls is Fault else cls)

    def __init__(self, kind: ErrorKind, message: str, retry_after: float | None = None, hint: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.hint = hint


class APIConnectionError(Fault):
    """The connection failed before the request was sent."""


class ConnectionLostError(Fault):
    """The connection closed before the response was complete."""


class APITimeoutError(Fault):
    """The request timed out, and may still be billed."""


class ReadTimeoutError(APITimeoutError):
    """No data arrived within `model.timeout`."""


class GatewayTimeoutError(APITimeoutError):
    """A proxy timed out waiting for its upstream server."""


class APIResponseValidationError(Fault):
    """The response body is malformed."""


class RateLimitError(Fault):
    """The server is rate limiting requests, or is overloaded."""


class InternalServerError(Fault):
    """The server failed to process the request."""


class InvalidRequestError(Fault):
    """The request cannot succeed unless it is changed."""


class BadRequestError(InvalidRequestError):
    """The server rejected a parameter or the prompt."""


class ContextLengthError(InvalidRequestError):
    """The request exceeds the context window."""


class RequestTooLargeError(InvalidRequestError):
    """The request alone exceeds the account's token rate limit."""


class ContentFilterError(InvalidRequestError):
    """A content filter blocked the prompt."""


class AuthenticationError(Fault):
    """The API key is missing, invalid or not authorized."""


class InsufficientQuotaError(Fault):
    """The account has no credit left, or has reached a spending limit."""


class NotFoundError(Fault):
    """The URL or the model does not exist."""


ERROR_TYPES: dict[ErrorKind, type[Fault]] = {
    "unreachable": APIConnectionError,
    "dropped": ConnectionLostError,
    "timeout": ReadTimeoutError,
    "late": GatewayTimeoutError,
    "garbled": APIResponseValidationError,
    "busy": RateLimitError,
    "broken": InternalServerError,
    "rejected": BadRequestError,
    "too long": ContextLengthError,
    "too large": RequestTooLargeError,
    "filtered": ContentFilterError,
    "key": AuthenticationError,
    "credit": InsufficientQuotaError,
    "missing": NotFoundError,
}


def classify_http_error(status: int, message: str, retry_after: float | None = None) -> ErrorKind:
    """Return the error kind for an HTTP status and the error message in its body."""
    if status == 402 and (retry_after is not None or IN_FLIGHT_CREDIT_PATTERN.search(message)):
        return "busy"
    if status in (400, 413, 429) and REQUEST_TOO_LARGE_PATTERN.search(message):
        return "too large"
    if status == 402 or INSUFFICIENT_QUOTA_PATTERN.search(message):
        return "credit"
    if status in (400, 403) and CONTENT_FILTER_PATTERN.search(message):
        return "filtered"
    if status in (401, 403, 407) or (status == 400 and INVALID_API_KEY_PATTERN.search(message)):
        return "key"
    if status in (404, 405) or 300 <= status < 400 or MODEL_NOT_FOUND_PATTERN.search(message):
        return "missing"
    if status in (429, 503, 529):
        return "busy"
    if status in (408, 504, 524):  # the upstream server may still generate and bill the completion
        return "late"
    if 400 <= status < 500 and status not in (409, 425):
        return "too long" if CONTEXT_LENGTH_PATTERN.search(message) else "rejected"
    return "broken"
