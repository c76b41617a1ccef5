"""The Game of 24 task, and the grader and diagnosis that it shares with Countdown."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from tot_bench.core import ErrorRates, Example, Grade, Simulator, Task, UserError

from ..common.data import Layout, Row, add_error_location, is_mostly_words, load, parse_integers
from ..common.paper import PaperTask
from .problem import (
    PuzzleProblem,
    PuzzleState,
    UnverifiedPuzzleProblem,
    VerifiedPuzzleProblem,
    extract_remaining_numbers,
    parse_moves,
    parse_numbers,
    round_numbers,
)
from .replay import Game24Replay
from .rules import TARGET, Numbers, format_numbers
from .simulator import FittedSimulator, PuzzleSimulator, load_rates
from .solver import is_solvable, list_solvable_moves

MAX_NUMBER = 10**6
PUZZLES_PATH = Path(__file__).with_name("puzzles.csv")  # shuffled, so that any `limit` is a random sample
SPLITS = {"test": slice(100), "dev": slice(100, 200), "hard": slice(100), "all": slice(None)}
PAPER_ROWS = slice(900, 1000)

_PUZZLE_COLUMNS = ("puzzle", "puzzles", "numbers", "nums", "input", "question")
# "0 1 2 3" is the header that pandas writes for four unnamed columns.
LAYOUT = Layout((_PUZZLE_COLUMNS,), is_heading=lambda line: is_mostly_words(line) or line.split() == list("0123"))


def parse_puzzle_row(row: Row) -> Numbers:
    """Parse a puzzle from one cell or four. If its columns are recognized by name, other columns are ignored."""
    if row.has(_PUZZLE_COLUMNS):
        return parse_puzzle(row.values(_PUZZLE_COLUMNS))
    lettered_cells = [row.get(name) for name in "abcd"] if all(map(row.has, "abcd")) and not row.has("e") else []
    return parse_puzzle(lettered_cells or row.get_numbered_cells(4) or row.values(_PUZZLE_COLUMNS))


def parse_puzzle(value: Any) -> Numbers:
    try:
        numbers = parse_integers(value)
    except ValueError as error:
        raise ValueError(f"{error}. The input is parsed as a Game of 24 puzzle; for questions, set task=qa") from error
    if len(numbers) != 4:
        raise ValueError(f"a puzzle must have four integers, such as 4 5 6 10, got {len(numbers)}")
    if not all(0 <= number <= MAX_NUMBER for number in numbers):
        raise ValueError(f"a puzzle's numbers must be from 0 to {MAX_NUMBER:,}, got {format_numbers(numbers)}")
    return tuple(sorted(numbers))


class PuzzleTask(Task):
    proposals: PositiveInt = 8

    def build_problem(self, numbers: Numbers, target: int, *, literal: bool = False) -> PuzzleProblem:
        problem_class = VerifiedPuzzleProblem if self.verify else UnverifiedPuzzleProblem
        return problem_class(numbers, target, self.templates, proposals=self.proposals, literal=literal)

    def grade(self, example: Example, answer: str) -> Grade:
        solved = get_puzzle_problem(example).is_solved_by(answer)
        return Grade(float(solved), solved)

    @property
    def perfect_verifier(self) -> bool:
        return True

    def solvable(self, example: Example, state: PuzzleState) -> bool:
        problem = get_puzzle_problem(example)
        if state.moves:
            return is_solvable(state.numbers, problem.target)
        if state.finished:
            return problem.is_solved_by(state.answer)
        moves = parse_moves(problem.puzzle, state.lines)
        numbers = moves[-1].left if moves else problem.puzzle
        # The model continues from the remaining numbers that it states, so they must be correct.
        is_consistent = len(moves) == len(state.lines) and round_numbers(state.numbers) == round_numbers(numbers)
        return is_consistent and is_solvable(numbers, problem.target)

    def count_solvable_moves(self, example: Example, state: PuzzleState) -> int | None:
        problem, numbers = get_puzzle_problem(example), state.numbers
        return len(list_solvable_moves(numbers, problem.target)) if 1 < len(numbers) <= len(problem.puzzle) else None

    def find_first_unsolvable_step(self, example: Example, state: PuzzleState) -> int | None:
        """Return the first step whose stated remainder is unsolvable, as in the paper, or else the answer's step."""
        problem = get_puzzle_problem(example)
        claims = [parse_numbers(left) for line in state.lines if (left := extract_remaining_numbers(line))]
        if not claims or problem.is_solved_by(state.answer):
            return None
        size = len(problem.puzzle)
        for step, numbers in enumerate(claims[: size - 1], 1):
            if len(numbers) != size - step or not is_solvable(numbers, problem.target):
                return step
        return min(len(claims), size - 1) + 1

    def player(self, example: Example, error_rates: ErrorRates) -> Simulator:
        return PuzzleSimulator(get_puzzle_problem(example), error_rates)


def get_puzzle_problem(example: Example) -> PuzzleProblem:
    assert isinstance(example.problem, PuzzleProblem)
    return example.problem


class Game24(PuzzleTask, PaperTask):
    prompt_file: ClassVar[str] = "src/tot/prompts/game24.py"

    name: str = "game24"
    split: Literal["test", "dev", "hard", "all", "paper"] = "test"
    data: str | None = None
    literal: bool = False

    def examples(self) -> Sequence[Example]:
        if self.data is not None:
            return load(self.data, LAYOUT, lambda row: self.build_example(parse_puzzle_row(row)))
        return [self.build_example(puzzle) for puzzle in self._load_puzzles()]

    def build_example(self, puzzle: Numbers) -> Example:
        return Example(format_numbers(puzzle), self.build_problem(puzzle, TARGET, literal=self.literal), key=puzzle)

    def pose(self, question: str) -> Example:
        with add_error_location("question"):
            return self.build_example(parse_puzzle(question))

    def player(self, example: Example, error_rates: ErrorRates) -> Simulator:
        if error_rates.rates:
            return FittedSimulator(get_puzzle_problem(example), load_rates(error_rates.rates))
        return super().player(example, error_rates)

    def create_replay_model(self, example: Example, run: str | None) -> Game24Replay:
        puzzles = self._load_paper_puzzles()
        if example.key not in puzzles:
            raise UserError(f"The paper's logs do not contain the puzzle {example.id}. Use task.split=paper.")
        return Game24Replay(self.read_paper_log, puzzles.index(example.key), example.key)

    def _load_puzzles(self) -> list[Numbers]:
        if self.split == "paper":
            return self._load_paper_puzzles()
        rows = list(csv.DictReader(PUZZLES_PATH.read_text(encoding="utf-8").splitlines()))
        if self.split == "hard":
            rows.sort(key=lambda row: int(row["solutions"]))
        return [parse_numbers(row["puzzle"]) for row in rows[SPLITS[self.split]]]

    def _load_paper_puzzles(self) -> list[Numbers]:
        rows = list(csv.DictReader(self.read_paper_lines("src/tot/data/24/24.csv")))
        return [parse_puzzle(row["Puzzles"]) for row in rows[PAPER_ROWS]]
