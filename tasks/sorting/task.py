"""Sorting digits, as in Graph of Thoughts (Besta et al. 2023, arXiv 2308.09687)."""

from collections.abc import Sequence
from itertools import pairwise
from random import Random
from typing import ClassVar

from tot_bench.core import Example

from ..common.data import Layout, Row, is_mostly_words
from ..common.decomposable import DecomposableTask, DecompositionState, Items
from ..common.decomposable.problem import NumberProblem, parse_input_numbers

NUMBER_COLUMNS = ("numbers", "list", "unsorted", "input")


def find_descents(numbers: Items) -> list[tuple[int, int]]:
    return [(left, right) for left, right in pairwise(numbers) if left > right]


class SortingProblem(NumberProblem):
    def get_expected_answer(self, state: DecompositionState) -> Items:
        return tuple(sorted(state.items))

    def count_errors(self, answer: Items, expected: Items) -> int:
        return len(find_descents(answer)) + super().count_errors(answer, expected)

    def describe_errors(self, answer: Items, expected: Items) -> list[str]:
        pairs = ", ".join(f"{larger} before {smaller}" for larger, smaller in dict.fromkeys(find_descents(answer)))
        return super().describe_errors(answer, expected) + ([f"Out of order: {pairs}."] if pairs else [])


class Sorting(DecomposableTask):
    layout: ClassVar[Layout] = Layout((NUMBER_COLUMNS,), is_heading=is_mostly_words)

    name: str = "sorting"

    def build_example(self, name: str, numbers: Sequence[int]) -> Example:
        return Example(name, SortingProblem(tuple(numbers), **self.problem_settings), tuple(sorted(numbers)))

    def generate_example(self, name: str, rng: Random) -> Example:
        return self.build_example(name, rng.choices(range(10), k=self.size))

    def parse_row(self, row: Row) -> Example:
        return self.build_example("", parse_input_numbers(row.values(NUMBER_COLUMNS)))

    def parse_question_cells(self, question: str) -> dict[str, str]:
        return {"numbers": question}

    @property
    def perfect_verifier(self) -> bool:
        return self.verify
