"""The request and completion types that pass between a search and a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")

# "unanswered" is for replays and baselines, and only a search sets "cancelled". Any other reason is a failed request.
FinishReason = Literal["stop", "length", "filtered", "unanswered", "cancelled"]


class Kind(StrEnum):
    """The purpose of a request, and so the operation that created a node. A task may define further strings.

    Requests and nodes hold the plain string, which any library can serialize, so compare with `==` or `match`.
    """

    ROOT = "root"  # no request: the initial state
    IO = "io"  # a complete solution, without reasoning
    COT = "cot"  # a complete solution, with reasoning
    CUSTOM = "custom"  # a complete solution, from a strategy's own prompt or prefill
    STREAM = "stream"  # no request: the results' name for a complete solution that could have been cancelled
    PROPOSE = "propose"  # several next steps
    SAMPLE = "sample"  # one next step
    REFINE = "refine"
    AGGREGATE = "aggregate"
    SPLIT = "split"
    CONCLUDE = "conclude"
    REFLECT = "reflect"
    VALUE = "value"  # a text evaluation of one state
    VOTE = "vote"
    LABEL = "label"  # an evaluation from the log-probabilities of one token; the subject is `Labels`
    REWARD = "reward"  # `Completion.rewards` for the partial solution in `Request.prefix`
    JUDGE = "judge"  # a grade, after the search
    TESTS = "tests"  # public tests for the verifier to run
    TOOL = "tool"  # an observation; the subject is a `ToolCall`

    __repr__ = str.__repr__  # prints as the plain string that it equals


ATTEMPT_KINDS = (Kind.IO, Kind.COT)
SOLUTION_KINDS = (*ATTEMPT_KINDS, Kind.CUSTOM, Kind.STREAM)  # only `ATTEMPT_KINDS` are independent samples
STEP_KINDS = (Kind.PROPOSE, Kind.SAMPLE)


class Labels(NamedTuple):
    words: tuple[str, ...]


class ToolCall(NamedTuple):
    name: str
    argument: str


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


class ContentId(NamedTuple):
    """The cache identity of an example whose `id` is a row number, and so changes when rows are inserted."""

    digest: str  # of the problem's statement
    duplicate_index: int  # the number of earlier rows with the same statement


@dataclass(frozen=True, slots=True)
class ChoiceConstraint:
    """The allowed completions of a request, for constrained decoding.

    A completion is `num_choices` distinct lines of `choices`, followed by `get_next_constraint(last_line)` if set.
    """

    choices: Sequence[str]
    num_choices: int = 1
    get_next_constraint: Callable[[str], ChoiceConstraint | None] | None = None


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling parameters. None selects the backend's default."""

    temperature: float = 0.7
    max_tokens: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_tokens: int | None = None  # the reasoning budget, after which the model must answer
    stop: tuple[str, ...] = ()  # the most probable tokens at this position, with log-probabilities
    logprobs: int | None = None  # return each token's log-probability, and this many top alternatives

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", tuple(self.stop))  # a list could not be hashed


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt, with the indices (`draws`) of the independent samples to generate."""

    kind: str  # a `Kind`, or a task-defined string
    prompt: str  # all messages and the prefill as one text, for backends without a chat format
    draws: Sequence[int]
    sampling: Sampling = Sampling()
    seed: int = 0
    example: str = ""
    scope: str = ""  # a prompt has independent samples in each scope
    states: tuple[Any, ...] = ()  # the states in the prompt
    subject: object = None  # further input, of a class that the caller defines
    constraint: ChoiceConstraint | None = None  # only for constrained models
    chat: tuple[Message, ...] = ()  # empty if the prompt is a single user message
    prefix: str = ""  # the assistant prefill, only for models that support it; completions exclude it
    content_id: ContentId | None = None  # replaces `example` in the cache key
    reasoning_prefix: str = ""  # a prefill of the reasoning, which the model continues; completions exclude it

    @property
    def messages(self) -> list[dict[str, str]]:
        """The chat messages up to the last user message. `prefix` follows them."""
        return [message._asdict() for message in self.chat or [Message("user", self.prompt)]]

    def get_subject_as(self, subject_type: type[T]) -> T:
        assert isinstance(self.subject, subject_type), f"{self.kind} request has no {subject_type.__name__} subject"
        return self.subject

    def draw_key(self, sample_index: int) -> str:
        """Return a string that identifies one sample regardless of batching, for use as its random seed."""
        # A duplicate row can move to the row number that seeded the cached samples of the original.
        suffix = f"#{index}" if self.content_id and (index := self.content_id.duplicate_index) else ""
        return f"{self.seed}|{self.example}{suffix}|{self.scope}|{sample_index}|{self.prompt}"


class Token(NamedTuple):
    text: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()  # the likeliest tokens at this place, with their log-probabilities


@dataclass(frozen=True, slots=True)
class Completion:
    """One sample from a model, with its token counts."""

    text: str
    prompt_tokens: int = 0  # of the whole prompt, cached or not
    completion_tokens: int = 0  # reasoning included
    reasoning_tokens: int = 0
    finish: FinishReason = "stop"
    separate: bool = False  # generated by a request of its own, so the prompt was billed again
    billed_usd: float | None = 0.0  # billed in this run: 0 for a cache hit, None if the price is unknown
    reasoning: str = ""  # generated before `text`
    cached_tokens: int = 0  # of the prompt, read from the provider's cache
    cache_write_tokens: int = 0  # of the prompt, written to it
    logprobs: tuple[Token, ...] = ()
    rewards: tuple[float, ...] = ()  # a reward model's raw scores: one for the whole text, or one for each step
    model: str | None = None  # as the server reports it
    fingerprint: str | None = None
    seconds: float | None = field(default=None, compare=False)  # to generate it; if unset, a live request is timed


def is_prompt_billed(index: int, completion: Completion) -> bool:
    """Return whether the prompt was billed for `completion`, which is at `index` in its request's completions."""
    return index == 0 or completion.separate
