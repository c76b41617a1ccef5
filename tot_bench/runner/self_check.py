"""Grade a dataset's own reference answers before any request, to find rows and graders that would distort scores."""

import heapq
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import cast

from tot_bench.core import Example, Grade, Task, UserError

from .redaction import compute_hash

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 200  # has a failing row with probability above 0.9999 if over 5% of rows fail
MAX_FAILURE_RATE = 0.05
NUM_CONSTANT_ANSWERS = 3  # the most frequent references are tried as constant answers
MAX_LISTED_ROWS = 10


class SelfCheck:
    """Checks the examples for which `task.format_reference` returns a completion. No result depends on `limit`."""

    def __init__(self, task: Task, examples: Sequence[Example], sample_size: int = SAMPLE_SIZE) -> None:
        self._task = task
        is_gradable = not task.needs_judge and not task.has_async_grader
        self._completions = {
            example.id: completion
            for example in examples
            if is_gradable and (completion := task.format_reference(example)) is not None
        }
        self._examples = [example for example in examples if example.id in self._completions]
        self._sample = heapq.nsmallest(sample_size, self._examples, key=lambda example: compute_hash(example.id))
        self._causes: dict[str, str | None] = {}  # by example id; None if the example passed

    def find_failure_cause(self, example: Example) -> str | None:
        """Return why the reference of `example`, written as the prompt asks, is not graded correct; None if it is."""
        if example.id in self._completions and example.id not in self._causes:
            completion = self._completions[example.id]
            try:
                answer = _parse_answer(example, completion)
                if not answer:
                    cause = "has no extractable answer"
                elif cast(Grade, self._task.grade(example, answer)).solved is False:
                    cause = f"is extracted as {answer[:60]!r} and graded incorrect"
                else:
                    cause = None
            except Exception as error:
                cause = f"raises {type(error).__name__} in the grader ({error!s:.200})"
            self._causes[example.id] = cause and f"the correct completion {completion[:80]!r} {cause}"
        return self._causes.get(example.id)

    def find_failures(self, examples: Sequence[Example]) -> dict[str, str]:
        """Return the cause of each failure among `examples`, by example id."""
        return {example.id: cause for example in examples if (cause := self.find_failure_cause(example))}

    def check_failure_rate(self) -> None:
        """Raise `UserError` if over 5% of all rows fail."""
        failures = self._known_failures
        if len(failures) > MAX_FAILURE_RATE * len(self._examples):
            raise UserError(
                f"task={self._task.name}: {len(failures):,} of {len(self._examples):,} reference answers fail the "
                f"self-check, and the limit is {MAX_FAILURE_RATE:.0%}. Correct these rows or the grading settings."
                + format_rows(failures, MAX_LISTED_ROWS)
            )

    def describe_lenient_grading(self) -> str | None:
        """Return a message if over 5% of the sampled questions accept a different reference of another question."""
        accepted = {
            example_id: f"accepts {completion[:60]!r}, but its reference is {self._completions[example_id][:60]!r}"
            for example_id, completion in self._accepted_completions.items()
        }
        if len(accepted) <= MAX_FAILURE_RATE * len(self._passed_sample):
            return None
        return (
            f"task={self._task.name}: {len(accepted):,} of {len(self._passed_sample):,} checked questions accept the "
            "reference of another question, so scores may be too high. Check the grading settings."
            + format_rows(accepted, MAX_LISTED_ROWS)
        )

    @cached_property
    def chance_score(self) -> float | None:
        """The score of the best constant answer on the whole dataset, or None with fewer than two references.

        Rows that have the constant as their reference are counted. Its score on the others is measured on the sample.
        """
        counts = Counter(text for key, text in self._completions.items() if key not in self._known_failures)
        if counts.total() < 2:
            return None
        accepted = Counter(self._accepted_completions.values())
        scores = []
        for constant in dict([*counts.most_common(NUM_CONSTANT_ANSWERS), *accepted.most_common(1)]):
            others = [example for example in self._passed_sample if self._completions[example.id] != constant]
            other_score = fmean([self._grade(example, constant).score or 0 for example in others] or [0])
            scores.append((counts[constant] + (counts.total() - counts[constant]) * other_score) / counts.total())
        return max(scores)

    @cached_property
    def _known_failures(self) -> dict[str, str]:
        """The failures of the whole dataset if the sample has one, so that a clean dataset costs only the sample."""
        return self.find_failures(self._examples) if self.find_failures(self._sample) else {}

    @cached_property
    def _passed_sample(self) -> list[Example]:
        return [example for example in self._sample if not self.find_failure_cause(example)]

    @cached_property
    def _accepted_completions(self) -> dict[str, str]:
        """By example id, the previous sampled example's reference, where it differs but is graded correct."""
        accepted = {}
        for index, example in enumerate(self._passed_sample):
            other = self._passed_sample[index - 1]
            references = [set((self._task.reference(item) or item.id).split(" | ")) for item in (example, other)]
            if set.isdisjoint(*references) and self._grade(example, self._completions[other.id]).solved:
                accepted[example.id] = self._completions[other.id]
        return accepted

    def _grade(self, example: Example, completion: str) -> Grade:
        try:
            return cast(Grade, self._task.grade(example, _parse_answer(example, completion)))
        except Exception:  # in a run this is an error row, and never a correct answer
            return Grade(None, None)


def run_self_check(task: Task, examples: Sequence[Example]) -> SelfCheck:
    """Check a sample at the start of a run, raising `UserError` if too many rows fail.

    A user-defined grader may be slow or take other references, so it is checked only if `format_reference` is too.
    """
    is_custom_grader, is_custom_format = (
        not method.__module__.startswith("tot_bench.") for method in (task.grade, task.format_reference)
    )
    self_check = SelfCheck(task, () if is_custom_grader and not is_custom_format else examples)
    self_check.check_failure_rate()
    if message := self_check.describe_lenient_grading():
        logger.warning(message)
    logger.debug("chance_score is %s.", self_check.chance_score)  # computed now, since it would block the event loop
    return self_check


def format_rows(causes: Mapping[str, str], max_rows: int | None = None) -> str:
    """Format `causes`, keyed by example id, as indented lines to append to a message."""
    lines = [f"\n  example {example_id!r}: {cause}" for example_id, cause in causes.items()][:max_rows]
    return "".join(lines) + (f"\n  and {len(causes) - len(lines):,} more" if len(causes) > len(lines) else "")


def _parse_answer(example: Example, completion: str) -> str:
    state = example.problem.attempt("cot").read(completion)
    return "" if state is None else example.problem.answer(state) or ""
