"""The adapter for Anthropic's compatible API, which has no request field that enables adaptive thinking."""

from collections.abc import Callable

from tot_bench.core import Request, Sampling

from ..adapter import PendingRequest, Probe
from .capabilities import DEFAULT_REASONING_KEY, LOW_MAX_TOKENS
from .chat_adapter import ChatAdapter
from .providers import RequestBody

MIN_BUDGET_TOKENS = 1024


class AnthropicAdapter(ChatAdapter):
    """Sends `thinking=true` as no field to a model that reasons by default, and as a large budget to any other."""

    def is_ready(self, request: Request) -> bool:
        is_undetected = _needs_detection(request.sampling) and self.cache.get_metadata(DEFAULT_REASONING_KEY) is None
        return not is_undetected and super().is_ready(request)

    async def prepare(self, request: Request, probe: Probe, count_affordable: Callable[[int], float]) -> None:
        if _needs_detection(request.sampling):
            await self._detector.detect_default_reasoning(request.sampling, probe)
        await super().prepare(request, probe, count_affordable)

    def _build_body(self, pending: PendingRequest, count: int, max_tokens: int) -> RequestBody:
        body = super()._build_body(pending, count, max_tokens)
        if _needs_detection(pending.request.sampling) and not self.cache.get_metadata(DEFAULT_REASONING_KEY):
            budget = max(MIN_BUDGET_TOKENS, max_tokens // 2, max_tokens - LOW_MAX_TOKENS)
            body.setdefault("thinking", {"type": "enabled", "budget_tokens": budget})
        return body


def _needs_detection(sampling: Sampling) -> bool:
    return bool(sampling.thinking) and not sampling.thinking_tokens
