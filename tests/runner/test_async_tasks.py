"""A task's `check` and `grade` may be async, and then run concurrently."""

import asyncio

import pytest
from helpers import ScriptedModel, run_strategy

from tot_bench.check import check_task
from tot_bench.core import Example, Grade, Problem, Question, Task
from tot_bench.runner.episode import EpisodeGrader, GradingError
from tot_bench.strategies.best_of_k import BestOfK


class NumberProblem(Problem):
    barrier = None  # if set, a check finishes only when that many run at once

    def describe(self, state):
        return state

    def answer(self, state):
        return state or None

    def is_finished(self, state):
        return bool(state)

    def attempt(self, style):
        return Question(style, self.statement, str.strip)

    async def check(self, state):
        if self.barrier:
            await asyncio.wait_for(self.barrier.wait(), 5)
        return float(state == "2")


class NumberTask(Task):
    name: str = "number"
    grading_seconds: float = 5

    def examples(self):
        return [Example("a", NumberProblem("Name an even prime.", "", self.templates, max_depth=1, verify=True))]

    async def grade(self, example, answer):
        if example.problem.barrier:
            await example.problem.barrier.wait()
        return Grade(float(answer == "2"), answer == "2")


def search_four_samples(task):
    (example,) = task.examples()
    example.problem.barrier = asyncio.Barrier(4)
    search, submitted = run_strategy(BestOfK(samples=4), task, example, ScriptedModel(lambda _, index: str(index)))
    return example, search, submitted


def test_checks_and_grades_run_concurrently():
    task = NumberTask()
    example, search, submitted = search_four_samples(task)
    assert [node.score for node in search.nodes[1:]] == [0, 0, 1, 0]
    example.problem.barrier = asyncio.Barrier(4)
    grader = EpisodeGrader(task, example, search, submitted)
    asyncio.run(grader.grade_all())
    assert (grader.build_columns()["score"], grader.build_columns()["mean_sample_score"]) == (1, 0.25)


def test_async_grader_timeout_is_a_grading_error():
    task = NumberTask(grading_seconds=0.05)
    example, search, submitted = search_four_samples(task)
    example.problem.barrier = asyncio.Barrier(5)
    with pytest.raises(GradingError, match=r"0\.05 seconds"):
        asyncio.run(EpisodeGrader(task, example, search, submitted).grade_all())


def test_conformance_check_awaits_async_methods():
    assert check_task(NumberTask()) == []
