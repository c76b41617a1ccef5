"""A custom task: measure an amount of water with two jugs. A state is the moves so far."""

import re

from tot_bench.core import Example, Grade, Problem, Prompts, Question, Step, Task
from tot_bench.core.problem import Steps

Moves = tuple[str, ...]
MOVES = ("fill a", "fill b", "empty a", "empty b", "pour a into b", "pour b into a")


def parse_moves(text: str) -> Moves | None:
    """Return the moves after the last "Answer:" (or in all of `text` without one), or None for a parse failure."""
    return tuple(re.findall("|".join(MOVES), text.lower().rpartition("answer:")[2])) or None


class Puzzle(Problem[Moves]):
    """The public part of an example: its verifier, prompts and parsers."""

    def __init__(self, a: int, b: int, prompts: Prompts, max_moves: int, verify: bool) -> None:
        self.sizes, self.target = (a, b), 2 * a - b  # the level of a after pouring it into b twice
        statement = prompts.fragment("statement", a=a, b=b, target=self.target, moves=MOVES, max_moves=max_moves)
        super().__init__(statement, (), prompts, max_depth=max_moves, verify=verify)

    def compute_levels(self, moves: Moves) -> tuple[int, int]:
        (size_a, size_b), a, b = self.sizes, 0, 0
        for move in moves:
            to_b, to_a = min(a, size_b - b), min(b, size_a - a)
            results = [(size_a, b), (a, size_b), (0, b), (a, 0), (a - to_b, b + to_b), (a + to_a, b - to_a)]
            a, b = results[MOVES.index(move)]
        return a, b

    def is_solved(self, moves: Moves) -> bool:
        return len(moves) <= self.max_depth and self.target in self.compute_levels(moves)

    def describe(self, state: Moves) -> str:
        return "{}. Now a holds {} and b holds {}.".format(
            ", ".join(state) or "No moves yet", *self.compute_levels(state)
        )

    def is_finished(self, state: Moves) -> bool:
        return self.is_solved(state) or len(state) >= self.max_depth

    def answer(self, state: Moves) -> str | None:
        return ", ".join(state) or None

    def check(self, state: Moves) -> float | None:
        return float(self.is_solved(state)) if self.is_finished(state) else None

    def attempt(self, style: str) -> Question[Moves]:
        return Question(style, self.prompts.render("attempt", statement=self.statement, style=style), parse_moves)

    def sample(self, state: Moves) -> Question[Steps[Moves]]:
        def parse_step(text: str) -> Steps[Moves] | None:
            return [Step((*state, moves[0]), moves[0])] if (moves := parse_moves(text)) else None

        prompt = self.prompts.render("sample", statement=self.statement, work=self.describe(state))
        return Question("sample", prompt, parse_step)


class Jugs(Task):
    """The examples and the grader. Its fields are the `task.*` settings."""

    name: str = "jugs"
    max_moves: int = 8

    def examples(self) -> list[Example]:
        sizes = [(a, b) for a in range(2, 12) for b in range(a + 1, 2 * a)]
        return [Example(f"{a}-{b}", Puzzle(a, b, self.templates, self.max_moves, self.verify)) for a, b in sizes]

    def grade(self, example: Example, answer: str) -> Grade:
        assert isinstance(example.problem, Puzzle)
        solved = example.problem.is_solved(parse_moves(answer) or ())
        return Grade(float(solved), solved)

    @property
    def perfect_verifier(self) -> bool:
        return self.verify
