"""Problems that are solved directly or by splitting the input and merging the answers, and their parsers."""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tot_bench.core import Kind, Problem, Prompts, Question, Step
from tot_bench.core.problem import Steps, Style

from ..data import parse_integers

MAX_ANSWERS = 200  # parsed from one completion

_MARKUP = re.compile(r"```[a-z]*|\\(?:boxed|textbf|text|left|right)|[*_`$\\]|^ ?[-•] ", re.MULTILINE)
_NUMBERED_ANSWER = re.compile(r"\b(?:answer|attempt|try|candidate) #?[0-9]{1,2} ?:", re.IGNORECASE)
ANSWER_LABEL = re.compile(
    r"(?<!earlier )(?<!previous )(?<!original )(?<!your )\b(?:answer|output)\b(?:[^\n.:\d\[{]{0,30}[:=]| is\b:?)",
    re.IGNORECASE,
)


def strip_markup(completion: str) -> str:
    """Remove Markdown and LaTeX, and normalize "Answer 2:" to "Answer:"."""
    return _NUMBERED_ANSWER.sub("Answer:", _MARKUP.sub("", completion.replace("\r", "")))


def split_answers(completion: str) -> list[str]:
    """Split a completion with several answers at each answer label, or else at each line."""
    text = strip_markup(completion)
    segments = [f"Answer: {text}" for text in ANSWER_LABEL.split(text)[1:]] or text.strip().splitlines()
    return segments[:MAX_ANSWERS]


# An input holds numbers or sentences. An answer holds numbers, or one keyword per mention.
Items = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class DecompositionState:
    """The full problem or a subproblem, with its answer if it has one."""

    items: Items
    answer: Items | None = None
    remaining_steps: int = 0  # steps left for a tree search to improve the answer
    split_path: tuple[int, ...] = ()  # which half, at each split; empty for the full problem
    split_from: DecompositionState | None = field(default=None, compare=False, repr=False)
    merged_from: tuple[Items, ...] = ()  # the answers to its two halves


def compute_score(errors: int, expected: Items) -> float:
    """Return a score that falls linearly from 1 with no errors to 0 with one error per expected item."""
    return 1 - min(errors / max(len(expected), 1), 1)


class DecomposableProblem(Problem[DecompositionState]):
    def __init__(
        self, items: Items, prompts: Prompts, *, verify: bool, part_size: int, steps: int, proposals: int
    ) -> None:
        self.prompts = prompts
        self.proposals = proposals
        # Fixed in advance, so that a model's unbalanced splits cannot enlarge the graph.
        parts = math.ceil(len(items) / part_size)
        self.split_depth = (parts - 1).bit_length()  # log2, rounded up
        root = DecompositionState(items, remaining_steps=steps)
        max_depth = max(steps, self.split_depth + 1)
        super().__init__(self.statement_for(root), root, prompts, max_depth=max_depth, verify=verify)

    @abstractmethod
    def format_answer(self, answer: Items) -> str: ...

    @abstractmethod
    def parse_answer(self, completion: str, prompt_items: Sequence[Items] = ()) -> Items | None:
        """Parse the answer in `completion`, which may also restate any of `prompt_items`."""

    @abstractmethod
    def parse_halves(self, completion: str, items: Items) -> Sequence[Items]: ...

    @abstractmethod
    def get_expected_answer(self, state: DecompositionState) -> Items | None:
        """Return the answer that the verifier can compute without the target, or None."""

    def format_input(self, items: Items) -> str:
        return self.format_answer(items)

    def count_errors(self, answer: Items, expected: Items) -> int:
        return (Counter(answer) - Counter(expected)).total() + (Counter(expected) - Counter(answer)).total()

    def describe_errors(self, answer: Items, expected: Items) -> list[str]:
        differences = {"Missing": Counter(expected) - Counter(answer), "Surplus": Counter(answer) - Counter(expected)}
        items_by_name = {name: tuple(sorted(counts.elements())) for name, counts in differences.items()}
        return [f"{name}: {self.format_answer(items)}." for name, items in items_by_name.items() if items]

    def get_template_variables(self, state: DecompositionState) -> dict[str, Any]:
        return {"input": self.format_input(state.items), "size": len(state.items)}

    def describe(self, state: DecompositionState) -> str:
        return self.format_input(state.items) if state.answer is None else self.format_answer(state.answer)

    def is_finished(self, state: DecompositionState) -> bool:
        return self.is_whole(state) and (not state.remaining_steps or (self.verify and self.check(state) == 1))

    def is_whole(self, state: DecompositionState) -> bool:
        return not state.split_path and state.answer is not None

    def answer(self, state: DecompositionState) -> str | None:
        return self.describe(state) if self.is_whole(state) else None

    def identity(self, state: DecompositionState) -> Hashable:
        return (state.split_path, state.answer, state.remaining_steps)

    def check(self, state: DecompositionState) -> float | None:
        if state.answer is None or (expected := self.get_expected_answer(state)) is None:
            return None
        return compute_score(self.count_errors(state.answer, expected), expected)

    def feedback(self, state: DecompositionState) -> str | None:
        if state.answer is None or (expected := self.get_expected_answer(state)) is None:
            return None
        return " ".join(self.describe_errors(state.answer, expected)) or "No errors were found, so repeat it as it is."

    def attempt(self, style: Style) -> Question[DecompositionState]:
        prompt = self.prompts.render(style, **self.get_template_variables(self.root))
        parse = partial(self._parse_answered_state, DecompositionState(self.root.items))
        return Question(Kind(style), prompt, parse, (self.root,))

    def sample(self, state: DecompositionState) -> Question[Steps[DecompositionState]]:
        return self._build_step_question(Kind.SAMPLE, state)

    def propose(self, state: DecompositionState) -> Question[Steps[DecompositionState]]:
        return self._build_step_question(Kind.PROPOSE, state)

    def refine(self, state: DecompositionState, feedback: str | None) -> Question[DecompositionState]:
        parse = partial(self._parse_answered_state, replace(state, remaining_steps=0))
        return Question(Kind.REFINE, self._build_rewrite_prompt(state, feedback), parse, (state,))

    def aggregate(self, states: Sequence[DecompositionState]) -> Question[DecompositionState]:
        parent = states[0].split_from
        if parent is None:
            return super().aggregate(states)
        # The merge is verified against the input before the split, so an incorrect split counts as errors.
        merge = replace(parent, remaining_steps=0, merged_from=tuple(state.answer or () for state in states))
        parse = partial(self._parse_answered_state, merge)
        return Question(Kind.AGGREGATE, self.build_merge_prompt(merge), parse, tuple(states))

    def split(self, state: DecompositionState) -> Question[Sequence[DecompositionState]] | None:
        if len(state.split_path) >= self.split_depth or len(state.items) < 2:
            return None
        prompt = self.prompts.render("split", **self.get_template_variables(state), half=(len(state.items) + 1) // 2)
        return Question(Kind.SPLIT, prompt, partial(self._parse_split_states, state), (state,))

    def _build_step_question(self, kind: Kind, state: DecompositionState) -> Question[Steps[DecompositionState]]:
        prompt = self._build_rewrite_prompt(state, self.feedback(state) if self.verify else None)
        if kind == Kind.PROPOSE:
            prompt = self.prompts.fragment("propose", task_prompt=prompt, count=self.proposals)
        # A kept answer has the same prompt at the next step and needs new samples.
        scope = f"{state.remaining_steps} steps left"
        return Question(kind, prompt, partial(self._parse_steps, kind, state), (state,), scope=scope)

    def build_task_prompt(self, state: DecompositionState) -> str:
        """Build the prompt that requests an answer for `state`."""
        return self.prompts.render("io", **self.get_template_variables(state))

    def build_merge_prompt(self, state: DecompositionState) -> str:
        answers = [self.format_answer(answer) for answer in state.merged_from]
        return self.prompts.render("merge", **self.get_template_variables(state), answers=answers)

    def statement_for(self, state: DecompositionState) -> str:
        return self.prompts.fragment("statement", **self.get_template_variables(state))

    def _build_rewrite_prompt(self, state: DecompositionState, feedback: str | None) -> str:
        if state.answer is None:
            return self.build_task_prompt(state)
        variables = {"statement": self.statement_for(state), "work": self.describe(state), "feedback": feedback}
        return self.prompts.fragment("refine", task_prompt=self.build_task_prompt(state), **variables)

    def _parse_answered_state(self, state: DecompositionState, completion: str) -> DecompositionState | None:
        answer = self.parse_answer(completion, (state.items, *state.merged_from))
        return None if answer is None else replace(state, answer=answer)

    def _parse_steps(self, kind: Kind, state: DecompositionState, completion: str) -> Steps[DecompositionState] | None:
        segments = split_answers(completion) if kind == Kind.PROPOSE else [completion]
        successor = replace(state, remaining_steps=max(state.remaining_steps - 1, 0))
        parsed = (self._parse_answered_state(successor, text) for text in segments)
        steps = [Step(child, self.describe(child)) for child in parsed if child]
        if state.answer is None or not steps:
            return steps or None
        # A beam holds only its deepest level, so keeping the answer is a step too: a rewrite must outscore it.
        # Steps with a confidence are deduplicated across samples.
        return [Step(successor, f"Keep {self.describe(successor)}", confidence=0.0), *steps]

    def _parse_split_states(self, state: DecompositionState, completion: str) -> list[DecompositionState] | None:
        halves = self.parse_halves(completion, state.items)
        if len(halves) != 2 or not all(halves) or sum(map(len, halves)) >= 2 * len(state.items):
            return None
        return [
            DecompositionState(items, split_path=(*state.split_path, side), split_from=state)
            for side, items in enumerate(halves)
        ]


MAX_NUMBER = 10**9 - 1  # the largest that `_NUMBER` matches

_NUMBER = r"-?[0-9]{1,9}(?![0-9])"
_LIST = re.compile(
    rf"(?P<enclosed>[\[{{]\s*+(?:{_NUMBER}[,\s]*+)*+[\]}}]|∅)|(?<![\w-]){_NUMBER}(?:(?:,\s*+| ++){_NUMBER})*+"
)
_COLUMN = re.compile(rf"^ ?({_NUMBER})\n(?= ?{_NUMBER}$)", re.MULTILINE)
_EMPTY_ANSWER = re.compile(r"[\s\"]*+(?:the )?(?:none|empty)\b", re.IGNORECASE)
_END_OF_SENTENCE = re.compile(r" *+(?:\.(?![0-9])|$)", re.MULTILINE)
_LIST_PREFIX = re.compile(r"[\s{\[(\"]*+")


class _ParsedList(NamedTuple):
    numbers: Items
    is_bracketed: bool
    is_labeled: bool


class NumberProblem(DecomposableProblem):
    """A problem whose input and answer are both lists of integers."""

    def format_answer(self, answer: Items) -> str:
        return str(list(answer))

    def parse_answer(self, completion: str, prompt_items: Sequence[Items] = ()) -> Items | None:
        """Return the last labeled list, else the last bracketed, else the longest. Restated inputs rank last."""
        lists = list(_iter_number_lists(completion))
        if labeled := [parsed for parsed in lists if parsed.is_labeled]:
            return labeled[-1].numbers
        novel = [parsed for parsed in lists if parsed.numbers not in prompt_items] or lists
        if bracketed := [parsed for parsed in novel if parsed.is_bracketed]:
            return bracketed[-1].numbers
        return max((parsed.numbers for parsed in reversed(novel)), key=len, default=None)

    def parse_halves(self, completion: str, items: Items) -> Sequence[Items]:
        """Return the last two lists that differ from the input."""
        lists = [parsed for parsed in _iter_number_lists(completion) if parsed.numbers != items]
        bracketed = [parsed for parsed in lists if parsed.is_bracketed]
        return [parsed.numbers for parsed in bracketed or lists][-2:]


def _iter_number_lists(completion: str) -> Iterator[_ParsedList]:
    text = _COLUMN.sub(r"\1, ", strip_markup(completion))
    label_ends = [match.end() for match in ANSWER_LABEL.finditer(text)]
    empty = [(end, _ParsedList((), True, True)) for end in label_ends if _EMPTY_ANSWER.match(text, end)]
    # A list is labeled if only whitespace and brackets separate it from an answer label.
    prefixes = [_LIST_PREFIX.match(text, end) for end in label_ends]
    starts = {start for prefix in prefixes if prefix for start in range(prefix.start(), prefix.end() + 1)}
    lists = []
    for match in _LIST.finditer(text):
        numbers = tuple(map(int, re.findall(_NUMBER, match[0])))
        parsed = _ParsedList(numbers, bool(match["enclosed"]), match.start() in starts)
        if parsed.is_bracketed or len(numbers) > 1 or (parsed.is_labeled and _END_OF_SENTENCE.match(text, match.end())):
            lists.append((match.start(), parsed))
    return (parsed for _, parsed in sorted(empty + lists))


def parse_input_numbers(value: object) -> tuple[int, ...]:
    """Parse a list of integers, or text such as "3, 1, 2"."""
    if not (numbers := parse_integers(value)):
        raise ValueError("expected one or more integers, such as 3, 1, 2")
    if max(map(abs, numbers)) > MAX_NUMBER:
        raise ValueError(f"a number must have at most nine digits, got {max(numbers, key=abs)}")
    return tuple(numbers)
