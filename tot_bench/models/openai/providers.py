"""The provider-specific request fields for reasoning and sampling filters, and each provider's capabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from tot_bench.core import Sampling
from tot_bench.core.parsing import REASONING_BUDGET_MESSAGE, is_reasoning_requested

ProviderName = Literal[
    "openai", "llamacpp", "vllm", "sglang", "ollama", "openrouter", "deepseek", "anthropic", "gemini", "other"
]
ApiName = Literal["chat", "responses"]
RequestBody = dict[str, Any]

NEUTRAL_SAMPLING_FILTERS = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
DIALECT_HINT = "Behind a proxy, set model.dialect to the model's provider, such as openai, anthropic or vllm."


@dataclass(frozen=True, slots=True)
class Provider:
    display_name: str
    build_fields: Callable[[Sampling], RequestBody]  # reasoning, top_k and min_p fields; None values are not sent
    unsupported_settings: tuple[str, ...] = ()  # settings with no corresponding request field
    ignored_while_reasoning: tuple[str, ...] = ()  # settings that it accepts but does not apply
    is_self_hosted: bool = False  # the chat template determines whether the model reasons
    is_hosted: bool = False  # a commercial API, which rejects unsupported parameters
    may_trim_prefill: bool = False  # the chat template may strip whitespace from an assistant prefill
    supports_prefill: bool = False
    prefills_reasoning_content: bool = False  # otherwise a reasoning prefill is content with an open tag
    supports_n: bool = True
    may_omit_length: bool = False  # it may report finish_reason="stop" for a completion that reached max_tokens
    reasoning_budget_hint: str = "Use model.reasoning_effort instead."


def _build_effort_fields(sampling: Sampling) -> RequestBody:
    """Build the fields for a provider that controls reasoning only through `reasoning_effort`."""
    levels = {True: sampling.reasoning_effort or "medium", False: "none", None: None}
    return {"reasoning_effort": levels[is_reasoning_requested(sampling)]}


def _build_filter_fields(sampling: Sampling) -> RequestBody:
    return {"top_k": sampling.top_k, "min_p": sampling.min_p}


def _build_template_fields(sampling: Sampling) -> RequestBody:
    is_reasoning = is_reasoning_requested(sampling)
    if is_reasoning is None:
        return {}
    effort = {"reasoning_effort": sampling.reasoning_effort} if is_reasoning and sampling.reasoning_effort else {}
    # Most templates read `enable_thinking`; DeepSeek's and Granite's read `thinking`.
    return {"chat_template_kwargs": {"enable_thinking": is_reasoning, "thinking": is_reasoning, **effort}, **effort}


def _build_llamacpp_fields(sampling: Sampling) -> RequestBody:
    budget = sampling.thinking_tokens
    budget_fields = {"thinking_budget_tokens": budget, "reasoning_budget_message": budget and REASONING_BUDGET_MESSAGE}
    return _build_filter_fields(sampling) | _build_template_fields(sampling) | budget_fields


def _build_vllm_fields(sampling: Sampling) -> RequestBody:
    vllm_fields = {"thinking_token_budget": sampling.thinking_tokens, "repetition_penalty": 1.0}
    top_k_override = {"top_k": -1} if sampling.top_k == 0 else {}  # older releases reject 0
    return _build_filter_fields(sampling) | _build_template_fields(sampling) | vllm_fields | top_k_override


def _build_sglang_fields(sampling: Sampling) -> RequestBody:
    custom_params = {"thinking_budget": sampling.thinking_tokens} if sampling.thinking_tokens else None
    return _build_vllm_fields(sampling) | {"thinking_token_budget": None, "custom_params": custom_params}


def _build_ollama_fields(sampling: Sampling) -> RequestBody:
    """Build Ollama's fields. Its `think` accepts a level for some models and only a boolean for others."""
    if sampling.thinking and not sampling.reasoning_effort:
        return _build_filter_fields(sampling) | {"think": True}
    return _build_filter_fields(sampling) | _build_effort_fields(sampling)


def _build_openrouter_fields(sampling: Sampling) -> RequestBody:
    reasoning: RequestBody | None = None
    if sampling.thinking_tokens:
        reasoning = {"max_tokens": sampling.thinking_tokens}
    elif sampling.reasoning_effort:
        reasoning = {"effort": sampling.reasoning_effort}
    elif sampling.thinking is not None:
        reasoning = {"enabled": sampling.thinking}
    return _build_filter_fields(sampling) | {"reasoning": reasoning}


def _build_deepseek_fields(sampling: Sampling) -> RequestBody:
    is_reasoning = is_reasoning_requested(sampling)
    if is_reasoning is None:
        return {}
    effort = sampling.reasoning_effort if is_reasoning else None
    return {"thinking": {"type": "enabled" if is_reasoning else "disabled"}, "reasoning_effort": effort}


def _build_anthropic_fields(sampling: Sampling) -> RequestBody:
    thinking: RequestBody | None = None
    if sampling.thinking_tokens:
        thinking = {"type": "enabled", "budget_tokens": sampling.thinking_tokens}
    elif sampling.thinking is False:  # `AnthropicAdapter` handles True
        thinking = {"type": "disabled"}
    return {"thinking": thinking, "top_k": sampling.top_k or None}


def _build_gemini_fields(sampling: Sampling) -> RequestBody:
    if sampling.thinking_tokens:
        return {"extra_body": {"google": {"thinking_config": {"thinking_budget": sampling.thinking_tokens}}}}
    return _build_effort_fields(sampling)


def _build_generic_fields(sampling: Sampling) -> RequestBody:
    """Build both vLLM's and llama.cpp's fields for an unknown server. A probe verifies that they take effect."""
    if sampling.reasoning_effort and sampling.thinking is None and not sampling.thinking_tokens:
        return _build_filter_fields(sampling) | _build_effort_fields(sampling)
    return _build_llamacpp_fields(sampling) | {"thinking_token_budget": sampling.thinking_tokens}


PROVIDERS: dict[ProviderName, Provider] = {
    "openai": Provider(
        "OpenAI's API", _build_effort_fields, unsupported_settings=("thinking_tokens", "top_k", "min_p"), is_hosted=True
    ),
    # With n > 1, some builds report the first choice's usage and others the sum, so n is not used.
    "llamacpp": Provider(
        "llama.cpp",
        _build_llamacpp_fields,
        is_self_hosted=True,
        supports_prefill=True,
        prefills_reasoning_content=True,
        supports_n=False,
        reasoning_budget_hint="Update llama-server, and start it with --jinja and without --reasoning-budget.",
    ),
    "vllm": Provider(
        "vLLM",
        _build_vllm_fields,
        is_self_hosted=True,
        supports_prefill=True,
        may_trim_prefill=True,
        reasoning_budget_hint="Start vLLM with --reasoning-parser.",
    ),
    # In its deterministic mode all choices of a request share one seed, so n is not used.
    "sglang": Provider(
        "SGLang",
        _build_sglang_fields,
        is_self_hosted=True,
        supports_prefill=True,
        may_trim_prefill=True,
        supports_n=False,
        reasoning_budget_hint="Start SGLang with --reasoning-parser and --enable-strict-thinking.",
    ),
    "ollama": Provider(
        "Ollama",
        _build_ollama_fields,
        unsupported_settings=("thinking_tokens",),
        is_self_hosted=True,
        supports_n=False,
        reasoning_budget_hint="Serve the model with llama.cpp or vLLM.",
    ),
    "openrouter": Provider("OpenRouter", _build_openrouter_fields, is_hosted=True, supports_n=False),
    "deepseek": Provider(
        "DeepSeek",
        _build_deepseek_fields,
        unsupported_settings=("thinking_tokens", "top_k", "min_p"),
        ignored_while_reasoning=("temperature", "top_p"),
        is_hosted=True,
    ),
    "anthropic": Provider(
        "Anthropic's compatible API",
        _build_anthropic_fields,
        unsupported_settings=("reasoning_effort", "min_p"),
        is_hosted=True,
    ),
    "gemini": Provider(
        "Gemini's compatible API", _build_gemini_fields, unsupported_settings=("top_k", "min_p"), is_hosted=True
    ),
    "other": Provider(
        "this server",
        _build_generic_fields,
        may_omit_length=True,
        reasoning_budget_hint="Try model.reasoning_effort instead.",
    ),
}
PROVIDER_BY_HOST: dict[str, ProviderName] = {
    "api.openai.com": "openai",
    "azure.com": "openai",
    "api.x.ai": "openai",
    "api.groq.com": "openai",
    "api.mistral.ai": "openai",
    "openrouter.ai": "openrouter",
    "api.deepseek.com": "deepseek",
    "api.anthropic.com": "anthropic",
    "googleapis.com": "gemini",
}


def detect_provider(url: str) -> ProviderName | None:
    host = urlsplit(url).hostname
    return next((name for domain, name in PROVIDER_BY_HOST.items() if f".{host}".endswith(f".{domain}")), None)
