"""Tool calls: when they run, how observations change a state, and what a resumed run reuses."""

import asyncio
from itertools import count
from typing import Any, ClassVar

import pytest
from helpers import ScriptedModel
from toy import WordProblem, create_word_model

import tot_bench
from tot_bench.core import Backend, Budget, Completion, ModelBinding, Search
from tot_bench.models.function import Toolbox
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.cot_sc import SelfConsistency
from tot_bench.strategies.dvts import DVTS
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.lean import Lean
from tot_bench.strategies.mcts import MCTS
from tot_bench.strategies.particles import Particles
from tot_bench.tasks.qa.task import QA

STEPWISE = [BFS, MCTS, LATS, Lean, DVTS, Particles]


def create_calculator_search(generate_text, **budget):
    calls = []

    def calculate(text):
        """Evaluate an expression."""
        calls.append(text)
        return 9

    toolbox = Toolbox({"calc": calculate})
    problem = QA(tools=toolbox.descriptions, max_steps=4).pose("Why?").problem
    return Search(problem, ModelBinding(ScriptedModel(generate_text)), tools=toolbox, budget=Budget(**budget)), calls


@pytest.mark.parametrize(
    ("text", "expected", "observation"),
    [
        ("Add.\nAction: calc[[1 + 2] * 3]\nObservation: 99\nAnswer: 99", ["[1 + 2] * 3"], "9"),
        ('Add.\n`Calc("4 + 5")`', ["4 + 5"], "9"),
        ("Look.\nAction: search[nine]", [], "There is no such tool. The tools are: calc."),
    ],
)
def test_an_observation_comes_from_the_tool_and_never_from_the_model(text, expected, observation):
    search, calls = create_calculator_search(lambda *_: text)
    (child,) = asyncio.run(search.generate([search.root], "sample"))
    assert (calls, child.finished) == (expected, False)
    assert "- calc: Evaluate an expression." in search.meter.transcript[0].request.prompt
    assert f"Observation: {observation}\n" in search.problem.sample(child.state).prompt


class ToolWordProblem(WordProblem):
    """A trailing "?" calls a tool for the rest of the word."""

    def tool_call(self, state):
        return ("rest", state) if state.endswith("?") else None

    def observe(self, state, observation):
        return state[:-1] + observation


@pytest.mark.parametrize("strategy_class", STEPWISE)
def test_a_state_solved_by_a_tool_is_finished_without_evaluation(strategy_class):
    search = Search(
        ToolWordProblem(3, "cat"),
        ModelBinding(create_word_model({"?": 0.44})),
        tools=Toolbox({"rest": lambda _: "cat"}),
    )
    submitted, reason = asyncio.run(strategy_class().run(search))
    assert (submitted.state, submitted.finished, submitted.score, reason) == ("cat", True, 1, "solved")
    assert (submitted.answer_group, search.meter.evaluator.usage.requests) == ("t", 0)


@pytest.mark.parametrize("nodes", [1, 2, 7])
@pytest.mark.parametrize("strategy_class", STEPWISE)
def test_no_tool_runs_beyond_the_node_budget(strategy_class, nodes):
    def generate_text(request, index):
        return "Score: 8" if request.kind == "value" else f"Action: calc[{index}]"

    search, calls = create_calculator_search(generate_text, nodes=nodes)
    strategy = strategy_class(generator="sample", **({} if strategy_class is Particles else {"samples": 5}))
    asyncio.run(strategy.run(search))
    assert 0 < len(calls) <= nodes
    assert not any(search.problem.tool_call(node.state) for node in search.nodes)


def test_a_trajectory_with_tool_calls_is_one_node_with_all_its_usage():
    def generate_text(request, index):
        num_observations = request.prompt.count("\nObservation: 9")
        return f"Action: calc[{index}]\nObservation: 1" if num_observations < 2 else "Answer: 9"

    search, calls = create_calculator_search(generate_text, nodes=2)
    submitted, _ = asyncio.run(SelfConsistency(samples=5).run(search))
    assert (submitted.state.answer, len(search.nodes), calls) == ("9", 3, ["0", "1", "0", "0"])
    assert (submitted.tokens, len(submitted.calls), submitted.cumulative_usage.completions) == (15, 3, 3)
    assert search.nodes[-1].cumulative_usage == search.meter.usage


def test_a_trajectory_is_forced_to_answer_at_the_step_limit():
    search, calls = create_calculator_search(
        lambda request, _: "Answer: 9" if request.kind == "conclude" else "calc[1]"
    )
    (node,) = asyncio.run(search.attempt("cot"))
    assert (node.state.answer, len(calls)) == ("9", 3)


class ClockBackend(Backend):
    sent: ClassVar[list[Any]] = []

    async def complete(self, request):
        self.sent.append(request)
        text = "Answer: 1" if "\nObservation:" in request.prompt else "Action: clock[now]"
        return [Completion("Score: 9" if request.kind == "value" else text, 1, 1)] * len(request.draws)


@pytest.mark.parametrize("strategy", ["bfs", "cot"])
def test_a_resumed_run_reuses_its_observations_until_the_tool_is_edited(strategy, tmp_path):
    ticks = count()

    def solve(clock):
        ClockBackend.sent.clear()
        tot_bench.solve("When?", strategy=strategy, model=ClockBackend(), tools={"clock": clock}, cache_dir=tmp_path)
        return len(ClockBackend.sent)

    assert solve(lambda _: next(ticks)) > 0
    assert solve(lambda _: next(ticks)) == 0
    assert solve(lambda _: -next(ticks)) > 0
