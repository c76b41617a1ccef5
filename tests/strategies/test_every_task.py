"""Every strategy in conf/ on every task, with the simulator."""

import asyncio
import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from helpers import run_strategy
from presets import COMPOSER, STRATEGIES, build_strategy

import tot_bench.strategies
import tot_bench.tasks
from tot_bench.config.compose import instantiate_component
from tot_bench.config.sweep import expand_sweep
from tot_bench.core import Budget, ModelBinding, Search
from tot_bench.models.sim import Sim
from tot_bench.scorers.function import FunctionScorer

# The other files in conf/task are presets of qa, with data to download.
TASKS = [name for name in COMPOSER.list_options("task") if Path(tot_bench.tasks.__file__).with_name(name).is_dir()]
TASKS = [name for name in TASKS if name not in ("code", "reasoning_gym")]  # they have no simulator
SMALL = {"countdown": {"size": 4, "count": 4}}
CASES = list(product(STRATEGIES, TASKS, [True, False]))
ANYTIME_CASES = [(name, task, verify) for name, task, verify in CASES if build_strategy(name, task).anytime]
NODES = 25


@cache
def build_task(name, **settings):
    task = instantiate_component(load_task_config(name) | SMALL.get(name, {}) | settings, "task")
    return task, task.examples()


@cache
def load_task_config(name):
    (config,) = expand_sweep({"task": [name], "model": ["sim"]}, COMPOSER)
    return config["task"]


def run_episode(name, task_name, verify, nodes):
    task, examples = build_task(task_name, verify=verify)
    return run_strategy(build_strategy(name, task_name), task, examples[0], Sim(), nodes=nodes)


run_cached_episode = cache(run_episode)


def get_trace(search, submitted):
    calls = [(call.request.prompt, call.completions) for call in search.meter.transcript]
    return calls, [(node.state, node.score, node.visit, node.cumulative_usage) for node in search.nodes], submitted.id


@pytest.mark.parametrize(("name", "task_name", "verify"), CASES)
def test_a_run_stays_within_budget_and_parses_every_completion(name, task_name, verify):
    for nodes in (1, NODES):
        search, submitted = run_cached_episode(name, task_name, verify, nodes)
        assert 0 < sum(node.visit is not None for node in search.nodes) == search.nodes_visited <= nodes
        assert submitted.visit is not None
        assert search.meter.generator.counts["parse_failures"] == search.meter.evaluator.counts["parse_failures"] == 0


@pytest.mark.parametrize(("name", "task_name"), list(product(STRATEGIES, TASKS)))
def test_a_run_is_deterministic(name, task_name):
    assert get_trace(*run_cached_episode(name, task_name, True, NODES)) == get_trace(
        *run_episode(name, task_name, True, NODES)
    )


@pytest.mark.parametrize(("name", "task_name", "verify"), ANYTIME_CASES)
def test_an_anytime_run_records_its_shorter_runs(name, task_name, verify):
    long, _ = run_cached_episode(name, task_name, verify, NODES)
    # A search that ends at its first node still has that one to compare.
    checkpoints = [
        node for node in long.nodes if node.visit == 1 or (node.visit in (4, 13) and node.visit < long.nodes_visited)
    ]
    assert checkpoints
    for node in checkpoints:
        short, submitted = run_cached_episode(name, task_name, verify, node.visit)
        assert (short.nodes_visited, short.meter.usage) == (node.visit, node.cumulative_usage)
        assert long.problem.answer(submitted.state) == long.problem.answer(node.leader.state)


@pytest.mark.parametrize("task_name", ["game24", "qa", "crosswords"])
@pytest.mark.parametrize("name", [name for name in STRATEGIES if hasattr(build_strategy(name, "qa"), "evaluator")])
def test_no_value_prompt_is_sent_with_evaluator_none_or_a_scorer(name, task_name):
    task, (example, *_) = build_task(task_name, verify=False)
    scorer = FunctionScorer(function=compute_length, scale="any")
    for evaluator in ("none", "value"):
        model, scorer_model = Sim().bind_model(task, example), ModelBinding(scorer.backend(None), is_instant=True)
        search = Search(example.problem, model, scorer=scorer, scorer_model=scorer_model, budget=Budget(nodes=6))
        submitted, _ = asyncio.run(build_strategy(name, task_name, evaluator=evaluator).run(search))
        assert submitted.visit and search.meter.evaluator.usage.requests == 0
        assert (search.meter.scorer.usage.requests > 0) == (evaluator == "value")


async def compute_length(question, partial_solution):
    return len(partial_solution)


@pytest.mark.parametrize("name", ["bfs", "dfs", "best_first", "mcts", "lats"])
def test_a_search_stopped_by_the_budget_submits_its_best_visited_answer(name):
    task, examples = build_task("sorting", size=64, count=4)
    assert len(examples) == 4
    for example in examples:
        for nodes in (4, 12, 25):
            search, submitted = run_strategy(build_strategy(name, "sorting"), task, example, Sim(), nodes=nodes)
            grades = {n: task.grade(example, example.problem.answer(n.state)).score for n in search.nodes if n.visit}
            assert grades[submitted] == max(grades.values())


def test_no_strategy_names_a_task():
    names = re.compile("|".join([*(rf"\b{name}\b" for name in TASKS), "game of 24", "crossword", r"\btasks\."]), re.I)
    files = list(Path(tot_bench.strategies.__file__).parent.rglob("*.py"))
    assert files
    assert {file.name: matches for file in files if (matches := names.findall(file.read_text(encoding="utf-8")))} == {}


@pytest.mark.parametrize("task_name", ["sorting", "set_intersection"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_verified_complete_answer_counts_as_visited(name, task_name):
    task, examples = build_task(task_name, verify=True)
    searches = [run_strategy(build_strategy(name, task_name), task, example, Sim())[0] for example in examples[:2]]
    checked = [node for search in searches for node in search.nodes if node.whole and node.score]
    assert checked
    assert [node.id for node in checked if not node.visit] == []
