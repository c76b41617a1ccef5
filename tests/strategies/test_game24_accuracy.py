"""Accuracy of the tree strategies on Game of 24, with the simulator."""

import pytest
from helpers import run_strategy

from tot_bench.models.sim import Sim
from tot_bench.strategies.beam import ScoredBeam
from tot_bench.strategies.best_first import BestFirst
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.dfs import DFS
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.mcts import MCTS
from tot_bench.strategies.quantum import Quantum
from tot_bench.tasks.game24.task import Game24

TASK = Game24(name="game24", split="hard")

pytestmark = pytest.mark.parametrize("strategy_class", [BFS, DFS, ScoredBeam, Quantum, BestFirst, MCTS, LATS])


def count_solved(strategy, examples, model, nodes):
    answers = [run_strategy(strategy, TASK, example, model, nodes=nodes)[1].state.answer for example in examples]
    return sum(TASK.grade(example, answer or "").solved for example, answer in zip(examples, answers, strict=True))


def test_an_oracle_solves_every_hard_puzzle(strategy_class):
    examples = TASK.examples()
    assert count_solved(strategy_class(verdicts=1), examples, Sim(propose_error=0, judge_error=0), 1000) == len(
        examples
    )


def test_with_noise_accuracy_rises_with_budget(strategy_class):
    model, examples = Sim(propose_error=0.1, judge_error=0.3), TASK.examples()[:20]
    small_budget_count, large_budget_count = (
        count_solved(strategy_class(verdicts=1), examples, model, nodes) for nodes in (15, 200)
    )
    assert small_budget_count + 5 <= large_budget_count
