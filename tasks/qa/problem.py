"""A question and its answer format. Prompts depend on the answer type, never on the target or the match rules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import isclose
from string import ascii_uppercase
from typing import Any

from tot_bench.core import ChoiceConstraint, Prompts, Question
from tot_bench.core.problem import Style
from tot_bench.grading import symbolic
from tot_bench.grading.answer_types import ANSWER_TYPES, AnswerTypeName, Matcher
from tot_bench.grading.choices import parse_choice, parse_selection
from tot_bench.grading.normalization import CACHE_SIZE, extract_answer, normalize_text, parse_yes_no
from tot_bench.grading.quantities import parse_number
from tot_bench.grading.rules import MatchRules
from tot_bench.grading.symbolic import evaluate_arithmetic

from ..common.stepwise import SolutionState, StepwiseProblem

# The formats that `verify` can check.
NUMBER_FORMAT, YES_NO_FORMAT = "a single number", "yes or no"
MAX_CACHED_PAIRS = 10_000


class QAProblem(StepwiseProblem):
    def __init__(
        self,
        question: str,
        prompts: Prompts,
        *,
        rules: MatchRules,
        choices: Sequence[str] = (),
        answer_type: AnswerTypeName | None = None,
        answer_format: str | None = None,
        long_answer: bool = False,
        **options: Any,
    ) -> None:
        self.matcher = Matcher(rules, question, tuple(choices), answer_type)
        self.choices = tuple(choices)
        self.is_single_choice = bool(choices) and answer_type != "choice_set"
        self._equality_cache: dict[str, dict[str, bool]] = {}  # jobs and seeds compare the same pairs
        self._cached_pair_count = 0
        self._solution_questions: dict[Style, Question[SolutionState]] = {}
        lines = [question, *(f"{letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))]
        if answer_type:
            type_format = ANSWER_TYPES[answer_type].prompt_format
            answer_format = type_format if choices else answer_format or type_format
            long_answer = ANSWER_TYPES[answer_type].is_multiline or (long_answer and not choices)
        super().__init__("\n".join(lines), prompts, answer_format=answer_format, long_answer=long_answer, **options)

    @property
    def possible_answers(self) -> Sequence[str]:
        """All valid answers if they are enumerable, else an empty sequence."""
        letters = ascii_uppercase[: len(self.choices)] if self.is_single_choice else ""
        return ("yes", "no") if self.answer_format == YES_NO_FORMAT else letters

    def parse_choice_letter(self, answer: str) -> str | None:
        """Return the letter of the choice that `answer` selects, or None."""
        return _parse_choice_letter(answer, self.choices, self.matcher.question)

    def is_well_formed(self, answer: str) -> bool:
        if self.choices:
            return bool(
                self.parse_choice_letter(answer) if self.is_single_choice else parse_selection(answer, self.choices)
            )
        if self.answer_format == NUMBER_FORMAT:
            return parse_number(answer) is not None
        return self.answer_format != YES_NO_FORMAT or parse_yes_no(answer) is not None

    def canonical(self, answer: str) -> str:
        if self.is_single_choice:
            return self.parse_choice_letter(answer) or normalize_text(extract_answer(answer))
        return self.matcher.normalize_answer(answer)

    async def find_equal(self, answer: str, others: Sequence[str]) -> int | None:
        """Return the index of the first of `others` that matches `answer` with either one as the reference."""
        if self.choices:
            return None
        if self._cached_pair_count > MAX_CACHED_PAIRS:
            self._equality_cache, self._cached_pair_count = {}, 0
        cached = self._equality_cache.setdefault(answer, {})
        is_exact = not self.matcher.rules.tolerance
        is_integer, value = is_exact and answer.isdigit(), evaluate_arithmetic(answer) if is_exact else None
        for index, other in enumerate(others):
            if is_integer and other.isdigit():  # already distinguished by `canonical`
                continue
            if other not in cached:
                if value is not None and _is_different_number(other, value):
                    continue
                cached[other] = await self._matches(answer, other) or await self._matches(other, answer)
                self._equality_cache.setdefault(other, {})[answer] = cached[other]
                self._cached_pair_count += 1
            if cached[other]:
                return index
        return None

    async def _matches(self, answer: str, reference: str) -> bool:
        if (is_match := self.matcher.get_cached_match(answer, reference)) is not None:
            return is_match
        try:
            return await symbolic.run_in_worker_thread(partial(self.matcher.matches, answer, reference))
        except symbolic.ComparisonTimeoutError:  # keeping them in separate groups grades neither
            return False

    def attempt(self, style: Style) -> Question[SolutionState]:
        if style not in self._solution_questions:
            question = super().attempt(style)
            if style != "cot" and self.possible_answers:  # a constraint would prevent reasoning
                answer_lines = [f"Answer: {answer}" for answer in self.possible_answers]
                question = replace(question, constraint=partial(ChoiceConstraint, answer_lines))
            self._solution_questions[style] = question
        return self._solution_questions[style]


def _is_different_number(answer: str, value: float) -> bool:
    """Return whether `answer` is arithmetic whose value is far from `value`, which avoids a full comparison."""
    answer_value = evaluate_arithmetic(answer)
    return answer_value is not None and not isclose(answer_value, value, rel_tol=1e-4, abs_tol=1e-20)


@lru_cache(CACHE_SIZE)
def _parse_choice_letter(answer: str, choices: tuple[str, ...], question: str) -> str | None:
    index = parse_choice(answer, choices, question)
    return None if index is None else ascii_uppercase[index]
