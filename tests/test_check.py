"""`check_task` passes the built-in tasks and detects each defect injected into a valid task."""

import random

import pytest

from tot_bench.check import check_task, main
from tot_bench.core import Example, Grade, Problem, Question, Step, Task
from tot_bench.tasks.creative_writing.task import CreativeWriting
from tot_bench.tasks.crosswords.task import Crosswords
from tot_bench.tasks.game24.task import Game24
from tot_bench.tasks.keyword_count.task import KeywordCount
from tot_bench.tasks.qa.task import QA
from tot_bench.tasks.set_intersection.task import SetIntersection
from tot_bench.tasks.sorting.task import Sorting


class Doubling(Problem):
    def __init__(self, number, task):
        super().__init__(f"Double {number}.", (), task.templates, max_depth=2, verify=True)

    def describe(self, state):
        return " ".join(state)

    def is_finished(self, state):
        return len(state) == 2

    def answer(self, state):
        return state[-1] if state else None

    def attempt(self, style):
        return Question(style, self.statement, lambda completion: ("So", completion.split()[-1]))

    def sample(self, state):
        return Question("sample", self.statement, lambda completion: [Step((*state, completion), completion)])


def build_task(problem=None, **methods):
    problem_class = type("DefectiveProblem", (Doubling,), problem or {})

    class Double(Task):
        name: str = "double"

        def examples(self):
            return [
                Example(methods.get("id", str)(n), problem_class(n, self), 2 * n)
                for n in methods.get("numbers", (1, 3, 4))
            ]

        def grade(self, example, answer):
            return methods.get("grade", lambda target, text: Grade(float(text == str(target)), text == str(target)))(
                example.key, answer
            )

    return Double()


def build_task_with_attribute(get_value):
    def build(self, number, task):
        Doubling.__init__(self, number, task)
        self.hint = get_value(number, task)

    return build_task({"__init__": build})


def build_task_with_parser(parse):
    return build_task(
        {"sample": lambda self, state: Question("sample", "Go on.", lambda completion: parse(state, completion))}
    )


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("task", [Game24, Crosswords, CreativeWriting, Sorting, SetIntersection, KeywordCount, QA])
def test_builtin_tasks_pass(task, verify):
    assert check_task(task(verify=verify)) == []


def test_valid_task_passes_when_one_target_equals_max_depth():
    assert check_task(build_task()) == []


@pytest.mark.parametrize(
    ("task", "finding"),
    [
        (build_task(numbers=()), "examples: examples() returned no examples"),
        (build_task(numbers=(3, 4, 3)), "examples: 2 examples have the id '3'"),
        (build_task(id=int), "examples: ids must be non-empty strings"),
        (build_task(id=lambda n: str(random.random())), "examples: The examples differ between two loads"),
        (build_task_with_attribute(lambda number, task: {"answers": [2 * number]}), "key: Problem attribute 'hint'"),
        (build_task_with_attribute(lambda number, task: task.grade), "key: Problem attribute 'hint'"),
        (
            build_task_with_attribute(lambda number, task: (lambda target: lambda text: text == target)(2 * number)),
            "key: Problem attribute 'hint'",
        ),
        (build_task({"sample": lambda self, state: self.prompts.render("step")}), "prompts: sample() fails: This task"),
        (
            build_task_with_parser(lambda state, completion: [Step((str(int(completion)),), "")]),
            "parsers: The 'sample' parser fails on 'Ans",
        ),
        (
            build_task_with_parser(lambda state, completion: [Step([completion], "")]),
            "states: Hashing a state and its identity() fails",
        ),
        (
            build_task_with_parser(lambda state, completion: [Step((str(random.random()),), "")]),
            "states: Reparsing gives unequal states",
        ),
        (
            build_task({"value": lambda self, state: [Question("value", "?", len)]}),
            "parsers: A value parser must return a score",
        ),
        (build_task({"check": lambda self, state: 10}), "states: check() must be in"),
        (build_task({"answer": lambda self, state: 3}), "states: answer() must return a str"),
        (build_task(grade=lambda target, text: Grade(0, text[0] == "x")), "grader: grade() fails on '': IndexError"),
        (build_task(grade=lambda target, text: Grade(0, text in str(target))), "grader: The empty answer"),
        (build_task(grade=lambda target, text: Grade(100, False)), "grader: A score must be in"),
        (build_task(grade=lambda target, text: Grade(0, False, {"requests": 1})), "grader: The metric 'requests'"),
    ],
)
def test_each_defect_is_reported_once(task, finding):
    assert [str(actual)[: len(finding)] for actual in check_task(task)] == [finding]


def test_mutated_state_is_reported():
    def parse(state, completion):
        return state.append("more") if isinstance(state, list) else [Step(["first"], "")]

    assert any("was mutated" in finding.message for finding in check_task(build_task_with_parser(parse)))


def test_valid_completion_reaches_deeper_states():
    task = build_task_with_parser(
        lambda state, completion: [Step(["deep"], "")] if completion == "valid step" else None
    )
    assert (check_task(task), len(check_task(task, ["valid step"]))) == ([], 1)


def test_command_reports_invalid_data_and_unknown_tasks(tmp_path, capsys):
    assert main(["task=qa", f"task.data={tmp_path / 'absent.csv'}"]) == 1
    assert capsys.readouterr().out.startswith("examples: examples() fails: task.data: there is no file")
    assert main(["task=nothing"]) == 2
    assert "There is no task 'nothing'" in capsys.readouterr().err
