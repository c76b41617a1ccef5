"""Tests of Countdown's puzzle generator, solver and grader."""

from random import Random

import pytest
from helpers import run_strategy

from tot_bench.check import check_task
from tot_bench.core import UserError
from tot_bench.models.sim import Sim
from tot_bench.strategies.bfs import BFS
from tot_bench.tasks.countdown.task import Countdown
from tot_bench.tasks.game24.rules import list_legal_moves
from tot_bench.tasks.game24.solver import is_solvable


def enumerate_results(numbers):
    """Return every value reachable by exhaustively applying moves."""
    if len(numbers) == 1:
        return set(numbers)
    return set().union(*(enumerate_results(move.left) for move in list_legal_moves(numbers)))


@pytest.mark.parametrize("numbers", [(0, 0, 3, 7), (0, 2, 5, 5), (-4, 1, 6, 25), (3, 3, 8, 8), (1, 1, 2, 2, 50)])
def test_solver_matches_exhaustive_search(numbers):
    reached = enumerate_results(numbers)
    targets = [*range(-5, 30), *Random(0).sample(range(30, 500), 40)]
    assert [is_solvable(numbers, target) for target in targets] == [target in reached for target in targets]


@pytest.mark.parametrize("size", [4, 5, 6])
def test_generated_puzzles_are_solvable_and_an_oracle_solves_them(size):
    task = Countdown(size=size, count=3)
    examples = task.examples()
    assert [example.id for example in examples] == [other.id for other in Countdown(size=size, count=4).examples()[:3]]
    for example in examples:
        assert len(example.problem.puzzle) == size and 100 < example.problem.target < 1000
        assert task.grade(example, task.reference(example)).solved
    search, submitted = run_strategy(
        BFS(beam_width=1, verdicts=1), task, examples[0], Sim(propose_error=0, judge_error=0)
    )
    assert task.grade(examples[0], submitted.state.answer).solved and submitted.depth == size - 1
    assert all(task.solvable(examples[0], node.state) == (node.score == 1) for node in search.nodes if node.visit)


@pytest.mark.parametrize("question", ["2 3 6 25 50 = 228", "50, 25, 6, 3, 2 -> 228", "2 3 6 25 50 228"])
def test_posed_puzzle_is_graded_against_its_target(question):
    task = Countdown()
    example = task.pose(question)
    answers = ["(50 + 25) * 3 + 6 / 2", "(50 + 25) * 3 + 6 - 2", "(50 + 25) * 3 + 3", "50 - 25 - 6 + 3 + 2"]
    assert [task.grade(example, answer).solved for answer in answers] == [True, False, False, False]
    chain = example.problem.parse_solution("50 + 25 = 75 (left: 2 3 6 75)\n75 / 75 = 1 (left: 1 1 1)\nAnswer: 1 + 1")
    assert task.find_first_unsolvable_step(example, chain) == 2


@pytest.mark.parametrize("question", ["1 2 3 4", "1 2 3 4 5 6 7 8", "make ten"])
def test_invalid_puzzle_size_is_rejected(question):
    with pytest.raises(UserError, match="question"):
        Countdown().pose(question)


@pytest.mark.parametrize("verify", [True, False])
def test_the_task_passes_the_checks(verify):
    assert check_task(Countdown(count=3, verify=verify)) == []
