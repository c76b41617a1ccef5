"""Renders prompts with a tokenizer's chat template, and detects whether the model reasons before it answers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import jinja2

from tot_bench.core import Sampling, UserError
from tot_bench.core.parsing import is_reasoning_requested

Messages = Sequence[dict[str, str]]

REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<thinking>", "</thinking>"))
PROBE_MESSAGES: Messages = [{"role": "user", "content": "What is 17 times 23?"}]  # rendered to inspect a template
FIXED_TEMPLATE_DATE = date(2026, 1, 1)


@dataclass(frozen=True, slots=True)
class RenderedPrompt:
    text: str
    ends_in_reasoning: bool = False  # the text ends inside an open reasoning block


class ChatTemplate:
    def __init__(self, tokenizer: Any, generate_prefix: Callable[[str], str]) -> None:
        """Inspect the template. `generate_prefix` returns the model's first few tokens for a prompt."""
        self._tokenizer = tokenizer
        source = self._source = _replace_current_date(tokenizer.get_chat_template()) if tokenizer.chat_template else ""
        known_tags = (
            (start, end) for start, end in REASONING_TAGS if end in source or end in tokenizer.get_added_vocab()
        )
        self.reasoning_start_tag, self.reasoning_end_tag = next(known_tags, ("", "")) if source else ("", "")
        self._supports_reasoning_effort = "reasoning_effort" in source
        default, on, off = (self._render(PROBE_MESSAGES, thinking) for thinking in (None, True, False))
        self._has_reasoning_toggle = on != off
        if self._has_reasoning_toggle:
            self._reasons_by_default = default != off
        else:  # some models have the tags but never use them, which only generation can reveal
            self._reasons_by_default = bool(self.reasoning_start_tag) and (
                self._has_open_reasoning_tag(default) or self.reasoning_start_tag in generate_prefix(default)
            )

    @property
    def reasoning_suffix(self) -> str:
        return f"{self.reasoning_end_tag}\n\n"

    def render_prompt(self, messages: Messages, sampling: Sampling) -> RenderedPrompt:
        requested = is_reasoning_requested(sampling)
        self._validate_reasoning_settings(sampling)
        text = self._render(messages, requested, sampling.reasoning_effort if requested else None)
        if not self.reasoning_start_tag or text.rstrip().endswith(self.reasoning_end_tag):
            return RenderedPrompt(text)
        if not self._has_open_reasoning_tag(text):
            is_reasoning = (
                requested if self._has_reasoning_toggle and requested is not None else self._reasons_by_default
            )
            if not is_reasoning:
                return RenderedPrompt(text)
            text += f"{self.reasoning_start_tag}\n"
        if requested is False:  # without a toggle, prefill an empty reasoning block
            return RenderedPrompt(f"{text}\n{self.reasoning_suffix}")
        return RenderedPrompt(text, ends_in_reasoning=True)

    def _validate_reasoning_settings(self, sampling: Sampling) -> None:
        if not is_reasoning_requested(sampling):
            return
        uses_effort = sampling.reasoning_effort and self._supports_reasoning_effort
        if not (self._has_reasoning_toggle or self._reasons_by_default or uses_effort):
            raise UserError(
                "This local model does not reason, so thinking, thinking_tokens and reasoning_effort do not apply. "
                "Unset them, or choose a reasoning model, such as model.name=HuggingFaceTB/SmolLM3-3B."
            )
        if sampling.reasoning_effort and not self._supports_reasoning_effort:
            raise UserError("This local model does not support reasoning_effort. Use thinking_tokens instead.")
        if sampling.thinking_tokens and not self.reasoning_end_tag:
            tags = ", ".join(start for start, _ in REASONING_TAGS)
            raise UserError(f"thinking_tokens requires one of these reasoning tags, and the model has none: {tags}.")

    def _has_open_reasoning_tag(self, text: str) -> bool:
        return text.rstrip().endswith(self.reasoning_start_tag)

    def _render(self, messages: Messages, thinking: bool | None, effort: str | None = None) -> str:
        if not self._source:
            return "\n\n".join(message["content"] for message in messages) + "\n"
        # Most templates read `enable_thinking`; DeepSeek's and Granite's read `thinking`.
        options = {"enable_thinking": thinking, "thinking": thinking, "reasoning_effort": effort}
        set_options = {name: value for name, value in options.items() if value is not None}
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, chat_template=self._source, **set_options
            )
        except jinja2.TemplateError as error:
            raise UserError(f"The local model's chat template rejects these messages: {error}") from error
        return text


def _replace_current_date(source: str) -> str:
    """Replace the current date in a template with a fixed one, because the date is not in the cache key."""
    pattern = r"""strftime_now\(["'](.*?)["']\)"""
    return re.sub(pattern, lambda match: repr(FIXED_TEMPLATE_DATE.strftime(match[1])), source)
