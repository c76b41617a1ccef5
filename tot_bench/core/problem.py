"""The part of an example that a search may read: verifier, prompts and parsers. It has no reference answer or I/O."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, Generic, Literal, TypeVar

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .errors import UserError
from .parsing import parse_score, parse_text, parse_vote
from .request import ChoiceConstraint, Completion, Kind, Message, Sampling

S = TypeVar("S")
T = TypeVar("T")

Style = Literal["io", "cot"]

TEMPLATE_EXTENSION = ".jinja"
DEFAULT_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
YES_NO_SCORES = {"yes": 1.0, "no": 0.0}


@dataclass(frozen=True, slots=True)
class Question(Generic[T]):
    """A prompt with its parser. `read` returns None for an unparseable completion."""

    kind: Kind | str
    prompt: str
    read: Callable[[str], T | None]
    states: tuple[Any, ...] = ()  # the states in the prompt; simulators and replays read these instead of the text
    subject: object = None  # further task-defined input for simulators and replays
    constraint: Callable[[], ChoiceConstraint | None] | None = None  # lazy, because most models do not use it
    scope: str = ""  # equal prompts in an episode share samples unless their scopes differ
    parse_by_line: bool = False  # lines are independent, so the complete lines of a truncated completion are parsed
    prefix: str = ""  # the assistant prefill; `read` receives the text after it
    sampling: Mapping[str, Any] | None = None  # overrides of `Sampling` fields, such as `stop`
    prefill_variant: Question[T] | None = None  # used instead if the model supports assistant prefill
    read_numbers: Callable[[Completion], T | None] | None = None  # replaces `read`, for rewards or log-probabilities
    requires_full_completion: bool = True  # if False, a truncated or empty completion is not counted as a failure
    reasoning_prefix: str = ""  # a prefill of the reasoning
    history: tuple[Message, ...] | None = None  # replaces the system prompt and few-shot examples before `prompt`

    @property
    def request_key(self) -> tuple[Hashable, ...]:
        """A key that is equal for questions that share samples."""
        overrides = (frozenset(self.sampling), Sampling(**self.sampling)) if self.sampling else None
        return self.prompt, self.prefix, self.scope, overrides, self.reasoning_prefix, self.history


@dataclass(frozen=True, slots=True)
class Step(Generic[S]):
    state: S
    thought: str  # the text that this step added, for tables and the report
    confidence: float | None = None  # stated by the generator; summed over the samples that propose the same state


Steps = Sequence[Step[S] | None]  # None is a step that the verifier rejected


class Problem(ABC, Generic[S]):
    """The state space of one example. A state, of type `S`, is immutable and includes the path that led to it.

    Args:
        statement: The text of the problem.
        root: The initial state.
        prompts: The task's templates.
        max_depth: The maximum number of steps on a path.
        verify: Whether a search uses `check` and `feedback`, and keeps one node per `identity`.
    """

    fewshot_examples: Sequence[tuple[str, str]] = ()  # (prompt, completion) pairs that precede generator prompts
    num_test_samples: int = 0  # if positive, a search starts by sampling `write_tests` this many times

    def __init__(self, statement: str, root: S, prompts: Prompts, *, max_depth: int, verify: bool) -> None:
        self.statement = statement
        self.root = root
        self.prompts = prompts
        self.max_depth = max_depth
        self.verify = verify

    # States and the verifier

    @abstractmethod
    def describe(self, state: S) -> str:
        """Return the partial solution in `state` as text, for a model or a reader."""

    @abstractmethod
    def is_finished(self, state: S) -> bool:
        """Return whether `state` is terminal."""

    @abstractmethod
    def answer(self, state: S) -> str | None:
        """Return the answer that submitting `state` gives, or None. An unfinished state may have a partial answer."""

    def is_whole(self, state: S) -> bool:
        """Return whether `state` answers the whole problem, even if later steps may rewrite it."""
        return self.is_finished(state)

    def statement_for(self, state: S) -> str:
        """Return the statement of the problem that `state` solves, which after `split` is a subproblem."""
        return self.statement

    def steps(self, state: S) -> Sequence[str]:
        """Return the steps in `state` for a process reward model. No step may contain a blank line."""
        return [line for line in self.describe(state).splitlines() if line.strip()]

    def identity(self, state: S) -> Hashable:
        """Return a key that is equal for equivalent states."""
        return state

    def check(self, state: S) -> float | Awaitable[float | None] | None:
        """Verify `state` without the reference answer. If it is `async def`, calls run concurrently.

        Returns:
            A score in [0, 1], or None to defer to the evaluator. A finished state with a score of 1 is a solution.
        """
        return None

    def feedback(self, state: S) -> str | None:
        """Return a description of the errors that the verifier finds in `state`, or None."""
        return None

    def with_tests(self, tests: Sequence[str]) -> Problem[S]:
        """Return a copy of this problem whose `check` runs `tests`, which `write_tests` produced."""
        return self

    def get_passed_tests(self, state: S) -> Hashable:
        """Return a value that is equal for states that passed the same tests in `check`."""
        return self.identity(state)

    def get_behavior(self, state: S) -> str | None:
        """Return a name shared by states that behaved alike in `check`. If None, a vote compares the answers."""
        return None

    def canonical(self, answer: str) -> str:
        """Normalize `answer`, so that answers that a majority vote should count together are equal."""
        return " ".join(answer.lower().split())

    async def find_equal(self, answer: str, others: Sequence[str]) -> int | None:
        """Return the index of the first of `others` that is equivalent to `answer` although `canonical` differs."""
        return None

    def aggregate_values(self, value_samples: Sequence[Sequence[float | None]]) -> float | None:
        """Return one score from the samples of each `value` question, or None if none is parseable."""
        values = [value for samples in value_samples for value in samples if value is not None]
        return mean(values) if values else None  # exact, so that three values of 0.2 meet a threshold of 0.2

    def tool_call(self, state: S) -> tuple[str, str] | None:
        """Return the name and argument of the tool call that `state` is waiting for, or None."""
        return None

    def observe(self, state: S, observation: str) -> S:
        """Return the state after the tool call in `state` has returned `observation`."""
        return state

    # Prompts

    @abstractmethod
    def attempt(self, style: Style) -> Question[S]:
        """Build the prompt for a complete solution: the answer alone ("io") or after reasoning ("cot")."""

    def go_on(self, state: S) -> Question[S] | None:
        """Build the prompt that continues `state` to its next tool call or its end. None if tools are unsupported."""
        return None

    def propose(self, state: S) -> Question[Steps[S]]:
        """Build the prompt for several next steps in one completion. The default raises `UserError`."""
        raise UserError("This task does not support strategy.generator=propose. Use strategy.generator=sample.")

    def sample(self, state: S) -> Question[Steps[S]]:
        """Build the prompt for one next step per completion. The default raises `UserError`."""
        raise UserError("This task does not support strategy.generator=sample. Use strategy.generator=propose.")

    def value(self, state: S) -> Sequence[Question[float]]:
        """Build the prompts whose parsed values, each in [0, 1], `aggregate_values` combines into a score."""
        prompt = self.prompts.render("value", statement=self.statement_for(state), work=self.describe(state))
        constraint = partial(ChoiceConstraint, [f"Score: {rating}" for rating in range(1, 11)])
        return [Question(Kind.VALUE, prompt, parse_score, (state,), constraint=constraint)]

    def one_word_value(self, state: S) -> Sequence[Question[float]]:
        """Build `value` prompts that request a single word. Each question's constraint lists the allowed words."""
        questions = self.value(state)
        constraints = [question.constraint() if question.constraint else None for question in questions]
        labels = [item.choices for item in constraints if item and all(map(str.isalpha, item.choices))]
        if len(labels) == len(questions):
            return [
                replace(question, prompt=self.prompts.fragment("one_word", prompt=question.prompt, labels=words))
                for question, words in zip(questions, labels, strict=True)
            ]
        # Ratings do not fit in one token: many tokenizers begin 1 and 10 alike.
        prompt = self.prompts.render("yes_no", statement=self.statement_for(state), work=self.describe(state))
        constraint = partial(ChoiceConstraint, list(YES_NO_SCORES))
        return [Question(Kind.VALUE, prompt, YES_NO_SCORES.get, (state,), constraint=constraint)]

    def vote(self, states: Sequence[S]) -> Question[int]:
        """Build the prompt that selects the most promising of `states`. Its parser returns the index."""
        choices = [self.describe(state) for state in states]
        prompt = self.prompts.render("vote", statement=self.statement_for(states[0]), choices=choices)
        constraint = partial(ChoiceConstraint, [f"Best choice: {number}" for number in range(1, len(states) + 1)])
        parse = partial(parse_vote, num_choices=len(states))
        return Question(Kind.VOTE, prompt, parse, tuple(states), constraint=constraint)

    def reflect(self, state: S, feedback: str | None) -> Question[str]:
        """Build the prompt for a reflection on the failed solution in `state`."""
        prompt = self.prompts.render("reflect", statement=self.statement, work=self.describe(state), feedback=feedback)
        return Question(Kind.REFLECT, prompt, parse_text, (state,))

    def refine(self, state: S, feedback: str | None) -> Question[S]:
        """Build the prompt that rewrites the complete solution in `state`."""
        return self._build_revision_question(Kind.REFINE, (state,), work=self.describe(state), feedback=feedback)

    def aggregate(self, states: Sequence[S]) -> Question[S]:
        """Build the prompt that merges `states`: candidate solutions, or the solved parts of a split."""
        return self._build_revision_question(Kind.AGGREGATE, tuple(states), attempts=list(map(self.describe, states)))

    def split(self, state: S) -> Question[Sequence[S]] | None:
        """Build the prompt that decomposes `state` into subproblems. None if it cannot or need not be split."""
        return None

    def conclude(self, state: S) -> Question[S] | None:
        """Build the prompt for a final answer from the partial solution in `state`. None if the task needs none."""
        return None

    def write_tests(self) -> Question[Sequence[str]]:
        """Build the prompt for tests of a solution. The default raises `UserError`."""
        raise UserError("This task cannot generate tests. Use a programming task, such as task=humaneval.")

    def _build_revision_question(self, kind: Kind, states: tuple[S, ...], **variables: Any) -> Question[S]:
        attempt = self.attempt("cot")
        prompt = self.prompts.fragment(kind, task_prompt=attempt.prompt, statement=self.statement, **variables)
        return replace(attempt, kind=kind, prompt=prompt, states=states)


class Prompts:
    """The Jinja templates of a task, rendered in a sandbox. The defaults in `templates/` have the lowest priority.

    Args:
        directories: Directories of templates, in descending priority.
        files: Template files by name, which override `directories`.
        instructions: Text that `render` puts before each prompt.
        system: The system prompt.
        constants: Variables that every template can read.

    Raises:
        UserError: If a template has a syntax error.
    """

    def __init__(
        self,
        directories: Sequence[Path] = (),
        *,
        files: Mapping[str, Path] | None = None,
        instructions: str | None = None,
        system: str | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        paths = {
            path.stem: path
            for directory in [DEFAULT_TEMPLATE_DIRECTORY, *reversed(directories)]
            for path in directory.glob(f"*{TEMPLATE_EXTENSION}")
        }
        self.paths = paths | dict(files or {})
        self.sources = {name: path.read_text(encoding="utf-8-sig") for name, path in sorted(self.paths.items())}
        self.instructions = instructions
        self.system = system
        self.constants = dict(constants or {})
        environment = ImmutableSandboxedEnvironment(
            loader=jinja2.DictLoader({name + TEMPLATE_EXTENSION: source for name, source in self.sources.items()}),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        environment.globals.update(self.constants)
        self._templates: dict[str, jinja2.Template] = {}
        for name in self.sources:
            try:
                self._templates[name] = template = environment.get_template(name + TEMPLATE_EXTENSION)
            except jinja2.TemplateSyntaxError as error:
                raise UserError(f"{self.paths[name]}, line {error.lineno}: {error.message}") from error
            template.globals = dict(template.globals)  # Jinja copies globals per render, and a ChainMap is slow

    def render(self, name: str, /, **variables: Any) -> str:
        """Render the template `name` as a complete prompt, preceded by `instructions`."""
        text = self.fragment(name, **variables)
        return f"{self.instructions}\n\n{text}" if self.instructions else text

    def fragment(self, name: str, /, **variables: Any) -> str:
        """Render the template `name` alone. Raise `UserError` if it is missing or reads an undefined variable."""
        if name not in self._templates:
            raise UserError(f"This task has no prompt {name}{TEMPLATE_EXTENSION}.")
        try:
            return self._templates[name].render(variables)
        except jinja2.TemplateError as error:
            raise UserError(f"{self.paths[name]}: {error}. It can use: {', '.join(variables)}.") from error
