"""Intersecting two sets, as in Graph of Thoughts (Besta et al. 2023, arXiv 2308.09687)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

from tot_bench.core import Example

from ..common.data import Layout, Row
from ..common.decomposable import DecomposableSimulator, DecomposableTask, DecompositionState, Items
from ..common.decomposable.problem import NumberProblem, parse_input_numbers

SET_COLUMNS = (("first", "set 1", "set a", "a"), ("second", "set 2", "set b", "b"))


class IntersectionProblem(NumberProblem):
    """Only the second set is split. Each part is intersected with the entire first set."""

    def __init__(self, first: Items, second: Items, **settings: Any) -> None:
        self.first = first
        super().__init__(second, **settings)

    def compute_intersection(self, items: Items) -> Items:
        return tuple(sorted(set(self.first).intersection(items)))

    def get_expected_answer(self, state: DecompositionState) -> Items:
        return self.compute_intersection(state.items)

    def parse_answer(self, completion: str, prompt_items: Sequence[Items] = ()) -> Items | None:
        numbers = super().parse_answer(completion, (self.first, *prompt_items))
        return None if numbers is None else tuple(sorted(set(numbers)))

    def get_template_variables(self, state: DecompositionState) -> dict[str, Any]:
        return super().get_template_variables(state) | {"first": self.format_input(self.first)}


@dataclass(frozen=True)
class IntersectionSimulator(DecomposableSimulator):
    problem: IntersectionProblem

    def simulate_error(self, entry: object, rng: Random) -> Items:
        return rng.choice([(), (entry, rng.choice(self.problem.first))])


class SetIntersection(DecomposableTask):
    layout: ClassVar[Layout] = Layout(SET_COLUMNS, positional=("first", "second"))
    simulator_class: ClassVar[type[DecomposableSimulator]] = IntersectionSimulator

    name: str = "set_intersection"

    def build_example(self, name: str, first: Sequence[int], second: Sequence[int]) -> Example:
        """Build an example, dropping duplicates within each set."""
        a, b = (tuple(dict.fromkeys(numbers)) for numbers in (first, second))
        problem = IntersectionProblem(a, b, **self.problem_settings)
        return Example(name, problem, problem.compute_intersection(b))

    def generate_example(self, name: str, rng: Random) -> Example:
        shared_count = max(round(self.size * rng.uniform(0.25, 0.75)), 1)
        pool = rng.sample(range(2 * self.size), 2 * self.size - shared_count)
        first, second = rng.sample(pool[: self.size], self.size), rng.sample(pool[-self.size :], self.size)
        return self.build_example(name, first, second)

    def parse_row(self, row: Row) -> Example:
        return self.build_example("", *(parse_input_numbers(row.values(column)) for column in SET_COLUMNS))

    def parse_question_cells(self, question: str) -> dict[str, str]:
        sets = re.split(r"[;&∩\n]|\band\b|(?<=[\]}]),? *(?=[\[{])", question.strip())
        if len(sets) != 2:
            raise ValueError(f'expected two sets of integers, such as "1 2 3 and 2 3 4", got {len(sets)}')
        return {"first": sets[0], "second": sets[1]}

    @property
    def perfect_verifier(self) -> bool:
        return self.verify
