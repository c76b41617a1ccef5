"""The ablations and baselines against which strategies are compared."""

from statistics import fmean

import pytest
from helpers import ScriptedModel, run_strategy
from toy import WordProblem, create_word_model, get_visited_states, run_search

from tot_bench.core import Strategy
from tot_bench.models.replay import Replay
from tot_bench.strategies.beam import ScoredBeam
from tot_bench.strategies.best_first import BestFirst
from tot_bench.strategies.best_of_k import BestOfK
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.dfs import DFS
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.lean import Lean
from tot_bench.strategies.mcts import MCTS
from tot_bench.strategies.quantum import Quantum
from tot_bench.strategies.refine import Refine
from tot_bench.tasks.crosswords.task import Crosswords
from tot_bench.tasks.game24.task import Game24

TREES = [BFS, ScoredBeam, Quantum, DFS, BestFirst, MCTS, LATS, Lean]
SCORES = {"a": 0.1, "b": 0.9, "aa": 0.1, "ab": 0.2, "ba": 0.3, "bb": 1}


@pytest.mark.parametrize("strategy_class", TREES)
def test_without_an_evaluator_a_search_follows_the_generator_order(strategy_class):
    model = create_word_model(SCORES)
    _, submitted, _ = run_search(strategy_class(evaluator="none"), WordProblem(2), model)
    assert {request.kind for request in model.requests} == {"propose"}
    assert submitted.finished
    if strategy_class is not Quantum:  # it counts the paths to an answer
        assert submitted.state == "aa"


@pytest.mark.parametrize("strategy_class", TREES)
def test_without_an_evaluator_the_verifier_still_finds_the_solution(strategy_class):
    search, submitted, reason = run_search(
        strategy_class(evaluator="none"), WordProblem(2, goal="ba"), create_word_model(SCORES)
    )
    assert (submitted.state, reason, search.meter.evaluator.usage.completions) == ("ba", "solved", 0)


def test_without_an_evaluator_a_beam_keeps_the_first_proposed():
    search, _, _ = run_search(BFS(evaluator="none", beam_width=1), WordProblem(2), create_word_model(SCORES))
    assert get_visited_states(search) == ["a", "b", "aa", "ab"]


@pytest.mark.parametrize(("sequential", "completions"), [(False, 5), (True, 3)])
def test_best_of_k_can_stop_at_a_verified_solution(sequential, completions):
    model = create_word_model({}, attempts=["aa", "ab", "ba", "bb", "ba"])
    search, submitted, _ = run_search(BestOfK(samples=5, sequential=sequential), WordProblem(2, goal="ba"), model)
    assert (submitted.state, search.meter.usage.completions) == ("ba", completions)
    assert search.meter.usage.prompt_tokens == 10  # regardless of the number of requests


def test_refine_prompt_contains_the_lowest_scoring_critique():
    def generate_text(request, index):
        return {"cot": "aa", "value": ["0.75", "0.125", "0.5"][index], "refine": "ab"}[request.kind]

    model = ScriptedModel(generate_text)
    run_search(Refine(rounds=1), WordProblem(2), model)
    (rewrite,) = [request for request in model.requests if request.kind == "refine"]
    assert "0.125" in rewrite.prompt and "0.75" not in rewrite.prompt


class Longest(Strategy):
    async def __call__(self, search):
        for count in range(1, 100):
            solutions = await search.attempt("cot", count)
            search.enter(solutions)
            search.prefer(max(solutions, key=lambda node: len(node.state)))
        return search.leader


@pytest.mark.parametrize("budget", [{"nodes": 3}, {"tokens": 25}])
def test_a_strategy_stopped_by_the_budget_submits_its_preferred_node(budget):
    search, submitted, reason = run_search(
        Longest(), WordProblem(2), create_word_model({}, ["aa", "bbb", "cc", "dddd"]), **budget
    )
    assert (submitted.state, reason) == ("bbb", f"budget.{next(iter(budget))}")
    assert [node.leader.state for node in search.nodes[1:]] == ["aa", "bbb", "bbb"]


def test_replay_without_an_evaluator_solves_the_same_76_puzzles(paper_dir):
    """The logs contain only the nodes that the paper's BFS kept, so replay prunes at no cost."""
    task = Game24(split="paper", paper_dir=paper_dir)
    runs = [run_strategy(DFS(evaluator="none"), task, example, Replay(), nodes=100) for example in task.examples()]
    assert sum(submitted.solved for _, submitted in runs) == 76
    assert fmean(search.meter.usage.completions for search, _ in runs) == pytest.approx(20.5, abs=0.1)


@pytest.mark.parametrize(
    ("strategy", "run"), [(DFS(), None), (DFS(prune=False), "unpruned"), (DFS(evaluator="none"), "unpruned")]
)
def test_a_search_without_pruning_replays_the_unpruned_log(strategy, run):
    assert Replay().resolve_for_job(Crosswords(), strategy).run == run
    assert Replay(run="pruned").resolve_for_job(Crosswords(), strategy).run == "pruned"
