"""The base task for decomposable problems: seeded or user-supplied examples, the grader and the simulator."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from random import Random
from typing import Any, ClassVar, cast

from pydantic import Field, PositiveInt

from tot_bench.core import ErrorRates, Example, Grade, Kind, Request, Simulator, Task

from ..data import Layout, Row, add_error_location, load
from .problem import MAX_ANSWERS, DecomposableProblem, DecompositionState, Items, compute_score

# Each item of an answer is corrupted with probability propose_error × length / 100 × the operation's factor.
ERROR_RATE_FACTORS = {"io": 1.0, "cot": 0.8, "merge": 0.25, "rewrite": 0.1, "split": 0.03}
MAX_ERROR_RATE = 0.8


@dataclass(frozen=True)
class DecomposableSimulator:
    """A simulator whose error rate grows with the input length. Its rates are not fitted to any model."""

    problem: DecomposableProblem
    error_rates: ErrorRates

    def get_correct_answer(self, items: Items) -> Items:
        """Return the correct answer for `items`. Override this if the verifier cannot compute it."""
        return self.problem.get_expected_answer(DecompositionState(items)) or ()

    def simulate_error(self, entry: object, rng: Random) -> Items:
        """Return the corrupted form of `entry`: omitted (75%) or duplicated (25%)."""
        return (entry, entry) if rng.random() < 0.25 else ()

    def generate_completion(self, request: Request, rng: Random) -> str:
        states: tuple[DecompositionState, ...] = request.states
        state = states[0]
        match request.kind:
            case Kind.IO | Kind.COT:
                return self._format_answer_line(self._solve(state, request.kind, rng))
            case Kind.SAMPLE | Kind.REFINE:
                return self._format_answer_line(self._simulate_step(state, rng))
            case Kind.PROPOSE:
                answers = [self._simulate_step(state, rng) for _ in range(self.problem.proposals)]
                return "\n".join(map(self._format_answer_line, answers))
            case Kind.AGGREGATE:
                return self._format_answer_line(self._aggregate(states, rng))
            case Kind.SPLIT:
                return self._split(state, rng)
            case Kind.VALUE:
                return f"Score: {self._sample_rating(state, rng)}"
            case Kind.VOTE:
                best = rng.choice(states) if self._sample_judge_error(rng) else min(states, key=self._count_errors)
                return f"Best choice: {states.index(best) + 1}"
            case Kind.REFLECT:
                return "Some entries were lost or repeated. Go through the input once more, counting as you go."
        raise ValueError(f"the simulator does not support requests of kind {request.kind}")

    def _format_answer_line(self, answer: Items) -> str:
        return f"Answer: {self.problem.format_answer(answer)}"

    def _copy_with_errors(self, entries: Iterable[object], length: int, operation: str, rng: Random) -> Items:
        probability = min(self.error_rates.propose_error * ERROR_RATE_FACTORS[operation] * length / 100, MAX_ERROR_RATE)
        outputs = [self.simulate_error(entry, rng) if rng.random() < probability else (entry,) for entry in entries]
        return tuple(chain(*outputs))

    def _solve(self, state: DecompositionState, operation: str, rng: Random) -> Items:
        correct = self.get_correct_answer(state.items)
        return self._copy_with_errors(correct, max(len(state.items), len(correct)), operation, rng)

    def _simulate_step(self, state: DecompositionState, rng: Random) -> Items:
        if state.answer is None:
            return self._solve(state, "io", rng)
        # A model answers its prompt, which for a verified merge shows the partial answers and not the input.
        verified = self.problem.get_expected_answer(state) if self.problem.verify else None
        correct = self.get_correct_answer(state.items) if verified is None else verified
        length = max(len(state.items), len(correct))
        miss_rate = min(self.error_rates.propose_error * (1 + length / 32), 0.9)
        predicted, expected = Counter(state.answer), Counter(correct)
        missing = Counter(entry for entry in (expected - predicted).elements() if rng.random() < miss_rate)
        extra = Counter(entry for entry in (predicted - expected).elements() if rng.random() < miss_rate)
        entries = sorted((expected - missing + extra).elements())
        return self._copy_with_errors(entries, length, "rewrite", rng)

    def _aggregate(self, states: tuple[DecompositionState, ...], rng: Random) -> Items:
        if not states[0].split_path:
            return self._simulate_step(rng.choice(states), rng)
        entries = sorted(chain(*(state.answer or () for state in states)))
        return self._copy_with_errors(entries, len(entries), "merge", rng)

    def _split(self, state: DecompositionState, rng: Random) -> str:
        length = len(state.items)
        halves = (state.items[: (length + 1) // 2], state.items[(length + 1) // 2 :])
        copies = [self.problem.format_input(self._copy_with_errors(half, length, "split", rng)) for half in halves]
        return f"Part 1: {copies[0]}\nPart 2: {copies[1]}"

    def _sample_judge_error(self, rng: Random) -> bool:
        return rng.random() < self.error_rates.judge_error

    def _count_errors(self, state: DecompositionState) -> int:
        return self.problem.count_errors(state.answer or (), self.get_correct_answer(state.items))

    def _sample_rating(self, state: DecompositionState, rng: Random) -> int:
        """Return 10 minus a logarithmic penalty for errors. A judge error shifts the rating by up to 3."""
        rating = 10 - math.ceil(1.4 * math.log2(1 + self._count_errors(state)))
        offset = rng.choice([-3, -2, -1, 1, 2, 3]) if self._sample_judge_error(rng) else 0
        return min(max(rating + offset, 1), 10)


class DecomposableTask(Task):
    """A task whose `Example.key` is the correct answer's items."""

    layout: ClassVar[Layout]
    simulator_class: ClassVar[type[DecomposableSimulator]] = DecomposableSimulator

    data: str | None = None
    size: PositiveInt = 32
    count: PositiveInt = 100
    data_seed: int = 0
    part_size: PositiveInt = 16  # inputs are halved until they are no longer than this
    steps: PositiveInt = 3  # tree search depth: an answer, then refinements
    proposals: PositiveInt = Field(default=3, le=MAX_ANSWERS)  # answers per proposal

    @abstractmethod
    def generate_example(self, name: str, rng: Random) -> Example:
        """Generate an example with `size` items."""

    @abstractmethod
    def parse_row(self, row: Row) -> Example:
        """Parse a dataset row into an example. Raise `ValueError` if it is invalid."""

    @abstractmethod
    def parse_question_cells(self, question: str) -> dict[str, str]:
        """Convert a command-line question into the cells of a dataset row."""

    def pose(self, question: str) -> Example:
        with add_error_location("question"):
            return replace(self.parse_row(Row("question", self.parse_question_cells(question))), id="question")

    def examples(self) -> Sequence[Example]:
        if self.data is not None:
            return load(self.data, self.layout, self.parse_row)
        names = [f"{self.size}-{self.data_seed}-{index}" for index in range(self.count)]
        return [self.generate_example(name, Random(f"{self.name}|{name}")) for name in names]

    def grade(self, example: Example, answer: str) -> Grade:
        problem = cast(DecomposableProblem, example.problem)
        predicted = problem.parse_answer(answer)
        errors = max(len(example.key), 1) if predicted is None else problem.count_errors(predicted, example.key)
        return Grade(compute_score(errors, example.key), errors == 0, {"errors": errors})

    def player(self, example: Example, error_rates: ErrorRates) -> Simulator:
        return self.simulator_class(cast(DecomposableProblem, example.problem), error_rates)

    @property
    def problem_settings(self) -> dict[str, Any]:
        """The keyword arguments of `DecomposableProblem`."""
        return self.model_dump(include={"verify", "part_size", "steps", "proposals"}) | {"prompts": self.templates}
