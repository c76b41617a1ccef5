import asyncio
import os
import signal
import threading
import time
from random import Random

import numpy as np
import pandas as pd
import pytest
from game24_chat import generate_completion
from gateways import EchoBackend

import tot_bench
from tot_bench.core import Budget, RequestFailed, UserError
from tot_bench.models.function import Function
from tot_bench.models.sim import Sim
from tot_bench.strategies.bfs import BFS


def generate_answer(prompt):
    return "Score: 10" if "Score:" in prompt else "Six sevens.\nAnswer: 42"


def test_solve_returns_the_answer_and_how_it_was_reached():
    solution = tot_bench.solve("4 5 6 10", task="game24", model="sim", model__propose_error=0, model__judge_error=0)
    assert solution.score == 1 and solution.stop_reason == "solved"
    assert len(solution.path) == 3 and solution.path[-1].endswith("(left: 24)")
    assert solution.confidence == pytest.approx(solution.answers[solution.answer])
    assert solution.metrics["tree_size"] == len(solution.graph)
    assert solution.usage.requests == len(solution.transcript)


def test_an_example_is_named_by_position_or_id():
    third = tot_bench.solve(example=3, model="sim")
    assert tot_bench.solve(example=third.row["example_id"], model="sim").tree() == third.tree()


def test_sync_and_async_callables_work_as_models_inside_a_running_loop():
    async def generate_async(prompt):
        return generate_answer(prompt)

    async def run_notebook_cell():
        awaited = await tot_bench.asolve("What is 6 * 7?", model=generate_async, strategy="mcts")
        return awaited, tot_bench.solve("What is 6 * 7?", model=generate_answer, strategy="mcts")

    for solution in asyncio.run(run_notebook_cell()):
        assert (solution.answer, solution.score) == ("42", None)


def test_a_plain_function_is_never_called_from_two_threads_at_once():
    lock = threading.Lock()

    def model(prompt):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()
        return "Answer: 1"

    assert tot_bench.solve("?", model=model, strategy="cot_sc").usage.completions == 10


def test_failing_function_is_an_error_not_an_incorrect_answer():
    with pytest.raises(RequestFailed, match="ZeroDivisionError"):
        tot_bench.solve("?", model=lambda prompt: 1 / 0)
    with pytest.raises(UserError, match="must return text"):
        tot_bench.solve("?", model=lambda prompt: 42)


def test_lats_reasons_from_what_a_tool_returns():
    def get_population(town):
        """How many people live in a town."""
        return {"Elm": 4321}[town]

    def model(prompt):
        if "Score:" in prompt:
            return "Score: 10"
        if "How many people live in a town." not in prompt:
            return "Answer: unknown"
        if "Observation: 4321" in prompt:
            return "Answer: 4321"
        return "Action: get_population[Elm]" if "KeyError" in prompt else "Action: get_population[Oak]"

    solution = tot_bench.solve("How many live in Elm?", strategy="lats", model=model, tools=[get_population])
    assert solution.answer == "4321" and "Observation: KeyError" in solution.path[0]


def test_run_sweeps_lists_and_load_reads_the_same(tmp_path):
    results = tot_bench.run(
        "seed=0,1",
        strategy=["cot", BFS(beam_width=2)],
        model="sim",
        budget=Budget(nodes=9),
        limit=3,
        out=tmp_path / "o",
    )
    assert results.episodes.groupby("strategy").nodes_visited.max().to_dict() == {"bfs": 9, "cot": 1}
    assert len(results.episodes) == 12
    pd.testing.assert_frame_equal(tot_bench.load(tmp_path / "o").episodes, results.episodes)


def test_functions_with_the_same_name_are_distinct_models(tmp_path):
    models = [lambda prompt: generate_completion(prompt, Random(0)), lambda prompt: "Answer: 1 + 1"]
    episodes = tot_bench.run(model=models, strategy="cot", limit=1, out=tmp_path / "o").episodes
    assert episodes.model.tolist() == ["lambda", "lambda 2"] and episodes.answer.nunique() == 2


def test_api_key_of_a_custom_backend_is_not_stored(tmp_path):
    class KeyedBackend(EchoBackend):
        api_key: str

    tot_bench.run(model=KeyedBackend(api_key="sk-test-0123"), strategy="io", limit=1, out=tmp_path / "o")
    assert not [path for path in tmp_path.rglob("*.*") if path.is_file() and b"sk-test-0123" in path.read_bytes()]


def test_any_setting_of_a_strategy_can_be_swept_even_over_an_array():
    class CustomBFS(BFS):
        retries: int = 0

    assert len(tot_bench.estimate(strategy=CustomBFS(), strategy__retries=np.arange(3), model="sim", limit=1).jobs) == 3


@pytest.mark.parametrize(
    ("overrides", "settings", "message"),
    [
        ([["model=sim"]], {}, "one argument for each"),
        ([], {"model": Sim}, r"Sim\(\)"),
        ([], {"model": "sim", "strategy": BFS}, r"BFS\(\)"),
        ([], {"model": generate_answer, "tools": generate_answer}, "list of functions"),
        ([], {"model": generate_answer, "tools": ["search"]}, "list of functions"),
        ([], {"model": [Function(function=lambda _: "a"), Function(function=lambda _: "b")]}, "differ only in"),
    ],
)
def test_invalid_arguments_raise_user_error(overrides, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tot_bench.run(*overrides, **settings, limit=1, out=tmp_path / "o")


def test_run_rejects_dry_run():
    with pytest.raises(UserError, match="estimate"):
        tot_bench.run(model=lambda prompt: pytest.fail("sent"), dry_run=True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_stops_requests_and_stores_finished_episodes(signal_number, tmp_path):
    calls = []

    def model(prompt):
        calls.append(prompt)
        if len(calls) == 5:
            os.kill(os.getpid(), signal_number)
        time.sleep(0.05)
        return "Answer: 1"

    with pytest.raises(KeyboardInterrupt):
        tot_bench.run(model=model, strategy="cot", limit=100, out=tmp_path / "o")
    assert 0 < pd.read_csv(tmp_path / "o/episodes.csv").score.count() <= len(calls) < 50
