"""A prompt that a strategy writes, and its conversion to a `Question`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pydantic import ValidationError

from .errors import UserError
from .graph import Node
from .model import Backend
from .problem import Problem, Question
from .request import Kind, Message, Sampling

SAMPLING_NAMES = tuple(parameter.name for parameter in fields(Sampling))


@dataclass(frozen=True, slots=True)
class CustomPrompt:
    """A request for a complete solution, which the task's parser reads.

    Args:
        content: A user message, which follows the task's system prompt and few-shot examples; or a whole conversation
            of (role, text) pairs that ends with a user message. Defaults to `Search.task_prompt`.
        parents: The parents of the resulting nodes. Defaults to the root.
        prefill: The start of the model's answer.
        reasoning_prefill: The start of the model's reasoning.
        sampling: Overrides of the model's sampling settings, such as `temperature`, `max_tokens` and `stop`.
    """

    content: str | Sequence[tuple[str, str]] | None = None
    parents: Sequence[Node] = ()
    prefill: str = ""
    reasoning_prefill: str = ""
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def build_question(self, problem: Problem[Any]) -> Question[Any]:
        """Return the question that requests this prompt, or raise `UserError` if a field is invalid."""
        if self.prefill and self.reasoning_prefill:
            raise UserError("CustomPrompt takes prefill or reasoning_prefill, but not both.")
        task_question = problem.attempt("cot")
        prompt, history = self._split_content(task_question.prompt)
        return replace(
            task_question,
            kind=Kind.CUSTOM,
            prompt=prompt,
            history=history,
            read=lambda text: task_question.read(self.prefill + text),
            constraint=None,
            prefix=self.prefill,
            reasoning_prefix=self.reasoning_prefill,
            sampling={**(task_question.sampling or {}), **_validate_sampling(self.sampling)},
        )

    def _split_content(self, default: str) -> tuple[str, tuple[Message, ...] | None]:
        """Return the last user message, and the messages before it if `content` is a conversation."""
        if self.content is None or isinstance(self.content, str):
            return default if self.content is None else self.content, None
        messages: list[Message] = []
        for message in self.content:
            match message:
                case ["system" | "user" | "assistant" as role, str(text)] | {
                    "role": "system" | "user" | "assistant" as role,
                    "content": str(text),
                }:
                    messages.append(Message(role, text))
                case _:
                    raise UserError(
                        "Each message of CustomPrompt.content must be a pair of a role (system, user or assistant) "
                        f"and a text, got {message!r:.80}."
                    )
        if not messages or messages[-1].role != "user":
            raise UserError("CustomPrompt.content must end with a user message. Use prefill to start the answer.")
        return messages[-1].content, tuple(messages[:-1])


def _validate_sampling(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` with the types of `Sampling`. They have the same constraints as the `model.*` settings."""
    if unknown_names := [name for name in overrides if name not in SAMPLING_NAMES]:
        raise UserError(f"CustomPrompt.sampling accepts {', '.join(SAMPLING_NAMES)}, got {unknown_names[0]!r}.")
    settings = {name: value for name, value in overrides.items() if name in Backend.model_fields}
    try:
        validated = Backend(**settings)
    except ValidationError as error:
        raise UserError(f"CustomPrompt.sampling={dict(overrides)} is invalid: {error.errors()[0]['msg']}.") from None
    stop = {"stop": (overrides["stop"],)} if isinstance(overrides.get("stop"), str) else {}
    return {**overrides, **{name: getattr(validated, name) for name in settings}, **stop}
