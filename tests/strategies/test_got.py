from statistics import mean

import pytest
from helpers import ScriptedModel, run_strategy

from tot_bench.models.sim import Sim
from tot_bench.strategies.got import GraphOfThoughts
from tot_bench.strategies.sampling import Sample
from tot_bench.tasks.game24.task import Game24
from tot_bench.tasks.keyword_count.task import KeywordCount
from tot_bench.tasks.set_intersection.task import SetIntersection
from tot_bench.tasks.sorting.task import Sorting

ORACLE = Sim(propose_error=0, judge_error=0)
SORTING_TASK = Sorting(part_size=2)
SMALL = {"samples": 2, "merges": 2, "refinements": 2}


def list_requests(search):
    return [(call.request.kind, len(call.completions)) for call in search.meter.transcript]


def grade(task, example, node):
    return task.grade(example, example.problem.answer(node.state) or "")


def sort_four(strategy=None, **completions):
    """Sort 4 3 2 1. Each keyword argument lists the samples for one request kind."""
    completions = {"split": ["[4, 3] [2, 1]"], "refine": ["?"] * 2, "cot": ["[1, 2, 4]"] * 2} | completions

    def generate_text(request, index):
        if request.kind in completions:
            return completions[request.kind][index]
        return str(sorted(request.states[0].items, reverse=index == 0))

    example = SORTING_TASK.pose("4 3 2 1")
    search, node = run_strategy(
        strategy or GraphOfThoughts(**SMALL), SORTING_TASK, example, ScriptedModel(generate_text)
    )
    return search, node, example.problem.answer(node.state)


@pytest.mark.parametrize("model", [Sim(), ORACLE])
def test_32_numbers_take_5_requests_and_31_completions(model):
    task = Sorting(count=10)
    for example in task.examples():
        search, _ = run_strategy(GraphOfThoughts(), task, example, model)
        assert list_requests(search) == [("split", 1), ("sample", 5), ("sample", 5), ("aggregate", 10), ("refine", 10)]
        assert (search.meter.usage.requests, search.meter.usage.completions) == (5, 31)


def test_each_level_completes_before_the_next():
    task = Sorting(size=64, count=1)
    search, _ = run_strategy(GraphOfThoughts(), task, task.examples()[0], Sim())
    expected = ["split"] * 3 + ["sample"] * 4 + ["aggregate"] * 2 + ["refine"] * 2 + ["aggregate", "refine"]
    assert [kind for kind, _ in list_requests(search)] == expected


def test_the_best_halves_are_merged_and_a_worse_rewrite_is_not_kept():
    _, node, answer = sort_four(aggregate=["[1, 2]", "[1, 2, 3]"], refine=["[1]", "[2, 1]"])
    assert (answer, node.operation) == ("[1, 2, 3]", "aggregate")
    assert [parent.state.answer for parent in node.parents] == [(3, 4), (1, 2)]


def test_a_faulty_split_does_not_verify_an_incorrect_answer():
    search, node, answer = sort_four(split=["[4, 3] [2, 9]"], aggregate=["[2, 3, 4, 9]"] * 2)
    assert [parent.score for parent in node.parents] == [1, 1]
    assert (answer, node.score, search.solution) == ("[2, 3, 4, 9]", 0.5, None)
    assert "Missing: [1]. Surplus: [9]." in search.meter.transcript[-1].request.prompt


@pytest.mark.parametrize("kind", ["split", "sample", "aggregate"])
def test_an_unparseable_stage_falls_back_to_complete_solutions(kind):
    *_, answer = sort_four(**{"aggregate": ["[1]"] * 2, kind: ["Sorry."] * 2})
    assert answer == "[1, 2, 4]"


@pytest.mark.parametrize("plan", ["decompose", "ensemble", "refine"])
def test_only_unparseable_completions_give_no_answer(plan):
    example = SORTING_TASK.pose("4 3 2 1")
    _, node = run_strategy(
        GraphOfThoughts(plan=plan), SORTING_TASK, example, ScriptedModel(lambda request, index: "Sorry.")
    )
    assert example.problem.answer(node.state) is None


def test_equal_halves_are_both_solved():
    example = SORTING_TASK.pose("2 1 2 1")
    _, node = run_strategy(GraphOfThoughts(), SORTING_TASK, example, ORACLE)
    assert (node.operation, node.state.answer) == ("aggregate", (1, 1, 2, 2))


def test_the_ensemble_aggregates_the_top_solutions():
    strategy = GraphOfThoughts(plan="ensemble", samples=4, keep=2, merges=1)
    _, node, answer = sort_four(strategy, cot=["[1]", "[1, 2]", "?", "[2, 3, 4]"], aggregate=["[1, 2, 3, 4]"])
    assert answer == "[1, 2, 3, 4]"
    assert [parent.state.answer for parent in node.parents] == [(2, 3, 4), (1, 2)]


def test_the_refine_loop_stops_when_a_round_gains_nothing():
    strategy = GraphOfThoughts(plan="refine", samples=1, refinements=1, rounds=9)
    search, _, answer = sort_four(strategy, cot=["[1]"], refine=["[1, 2]"])
    assert (answer, list_requests(search)) == ("[1, 2]", [("cot", 1), ("refine", 1), ("refine", 1)])


@pytest.mark.parametrize("budget", [{"nodes": 1}, {"nodes": 7}, {"nodes": 40}, {"tokens": 1}, {"tokens": 2000}])
@pytest.mark.parametrize("verify", [True, False])
def test_an_exhausted_budget_submits_a_complete_answer(budget, verify):
    task = Sorting(size=64, count=1, verify=verify)
    example = task.examples()[0]
    search, node = run_strategy(GraphOfThoughts(), task, example, Sim(), **budget)
    assert grade(task, example, node).score > 0.6
    assert search.nodes_visited <= budget.get("nodes", 1000)


@pytest.mark.parametrize("task_class", [Sorting, SetIntersection, KeywordCount])
@pytest.mark.parametrize("plan", ["decompose", "ensemble", "refine"])
@pytest.mark.parametrize(("verify", "evaluator"), [(True, "value"), (False, "value"), (False, "vote")])
@pytest.mark.parametrize("size", [1, 37])
def test_an_oracle_solves_every_plan(task_class, plan, verify, evaluator, size):
    task = task_class(size=size, count=1, verify=verify)
    example = task.examples()[0]
    _, node = run_strategy(GraphOfThoughts(plan=plan, evaluator=evaluator, **SMALL), task, example, ORACLE)
    assert grade(task, example, node).solved


def test_a_vote_compares_answers_to_one_part():
    task = Sorting(size=64, count=1, verify=False)
    search, _ = run_strategy(GraphOfThoughts(evaluator="vote"), task, task.examples()[0], Sim())
    votes = [call.request.states for call in search.meter.transcript if call.request.kind == "vote"]
    assert {len({state.split_path for state in states}) for states in votes} == {1}


def test_a_task_with_no_split_runs_the_ensemble():
    task = Game24(name="game24", verify=False)
    search, node = run_strategy(GraphOfThoughts(), task, task.examples()[0], Sim())
    assert [kind for kind in list_requests(search) if kind[0] != "value"] == [
        ("cot", 5),
        ("aggregate", 10),
        ("refine", 10),
    ]
    assert node.finished


def test_splitting_beats_one_sample_on_long_lists():
    task = Sorting(size=128, count=3)

    def compute_mean_errors(strategy):
        return mean(
            grade(task, e, run_strategy(strategy, task, e, Sim())[1]).metrics["errors"] for e in task.examples()
        )

    assert compute_mean_errors(GraphOfThoughts()) < compute_mean_errors(Sample()) / 2
