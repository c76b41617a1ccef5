"""The Countdown task. Puzzles are sampled as in the television game and kept if solvable using every number once."""

from collections.abc import Sequence
from random import Random
from typing import Annotated

from pydantic import Field, NonNegativeInt

from tot_bench.core import Example, UserError

from ..common.data import add_error_location, parse_integers
from ..game24.rules import Numbers, build_expression, format_numbers, run_rollout
from ..game24.solver import is_solvable, list_solvable_moves
from ..game24.task import MAX_NUMBER, PuzzleTask, get_puzzle_problem

TILES = [*range(1, 11), *range(1, 11), 25, 50, 75, 100]
TARGETS = range(101, 1000)
SIZES = range(4, 7)


class Countdown(PuzzleTask):
    name: str = "countdown"
    size: Annotated[int, Field(ge=SIZES[0], le=SIZES[-1])] = 5
    count: Annotated[int, Field(ge=1, le=10_000)] = 100
    data_seed: NonNegativeInt = 0

    def examples(self) -> Sequence[Example]:
        rng = Random(f"{self.size}|{self.data_seed}")
        examples: dict[tuple[Numbers, int], Example] = {}
        while len(examples) < self.count:
            numbers, target = tuple(sorted(rng.sample(TILES, self.size))), rng.choice(TARGETS)
            if is_solvable(numbers, target):
                examples[numbers, target] = self.build_example(numbers, target)
        return list(examples.values())

    def build_example(self, numbers: Numbers, target: int) -> Example:
        return Example(f"{format_numbers(numbers)} = {target}", self.build_problem(numbers, target))

    def pose(self, question: str) -> Example:
        """Parse the numbers followed by the target, as in "3 7 8 25 50 = 412"."""
        with add_error_location("question"):
            values = parse_integers(question.replace("->", " ").replace("=", " "))
        if len(values) - 1 not in SIZES or not all(0 <= number <= MAX_NUMBER for number in values):
            raise UserError(
                f"question must be {SIZES[0]} to {SIZES[-1]} integers from 0 to {MAX_NUMBER:,} and then the target, "
                f"such as '3 7 8 25 50 = 412', got {question!r}."
            )
        return self.build_example(tuple(sorted(values[:-1])), values[-1])

    def reference(self, example: Example) -> str | None:
        """Return one solution, or None if the puzzle is unsolvable."""
        problem = get_puzzle_problem(example)
        if not is_solvable(problem.puzzle, problem.target):
            return None
        moves = run_rollout(problem.puzzle, lambda numbers: list_solvable_moves(numbers, problem.target)[0])
        return build_expression(problem.puzzle, moves)
