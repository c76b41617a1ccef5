"""Question-answering experiments, from the command line to the result tables."""

import json
import sys
import threading
import time
from typing import ClassVar

import pytest
from commands import get_server_overrides, run_cli, run_without_report
from loopback import Loopback

import tot_bench
from tot_bench.core import UserError
from tot_bench.tasks.qa.task import QA

ROWS = [
    {
        "question": f"What is {n} + {n}?",
        "answer": str(2 * n),
        "solution": f"Double {n}.",
        "level": n % 2,
        "Topic": "sums",
    }
    for n in range(1, 7)
]


def write_json(path, rows):
    path.write_text(json.dumps(rows))
    return str(path)


@pytest.fixture
def data(tmp_path):
    return write_json(tmp_path / "test.json", ROWS)


def test_regrading_sends_nothing(tmp_path, data):
    with Loopback(lambda *_: "Score: 8\nAnswer: 4.0") as server:
        command = ["task=qa", f"task.data={data}", "strategy=cot_sc,beam", "limit=3", *get_server_overrides(server)]
        first, request_count = run_without_report(tmp_path / "1", *command, "task.match=exact"), server.requests
        write_json(tmp_path / "test.json", [ROWS[0] | {"answer": "4"}, *ROWS[1:]])
        regraded = run_cli(tmp_path / "2", *command, "task.match=auto,numeric,math")
    assert (first.solved.mean(), regraded.solved.mean(), server.requests) == (0, pytest.approx(2 / 3), request_count)


def test_no_prompt_depends_on_how_answers_are_matched(data):
    problems = [QA(data=data, match=match).examples()[0].problem for match in ("auto", "numeric", "math", "judge")]
    assert len({problem.attempt("cot").prompt for problem in problems}) == 1


def test_strategies_share_the_system_prompt_and_fewshot_examples_and_groups_are_stored(tmp_path, data):
    shots = write_json(tmp_path / "train.json", [ROWS[0], *ROWS[4:]])
    settings = [f"task.data={data}", "task.system=Be exact, please.", "task.shots=2", f"task.shots_data={shots}"]
    with Loopback(lambda *_: "Answer: 2") as server:
        command = [
            "task=qa",
            *settings,
            "task.group_by=level,Topic",
            "strategy=io,cot",
            "limit=2",
            *get_server_overrides(server),
        ]
        episodes = run_cli(tmp_path / "out", *command)
    fewshot_answers = {}
    for messages in (body["messages"] for body in server.bodies):
        assert [message["role"] for message in messages] == ["system", *["user", "assistant"] * 2, "user"]
        assert messages[0]["content"] == "Be exact, please."
        fewshot_answers.setdefault(messages[-1]["content"][:14], set()).add(
            (messages[2]["content"], messages[4]["content"])
        )
    assert fewshot_answers == {
        "What is 1 + 1?": {("Double 5.\nAnswer: 10", "Double 6.\nAnswer: 12")},  # never its own row
        "What is 2 + 2?": {("Double 1.\nAnswer: 2", "Double 5.\nAnswer: 10")},
    }
    groups = episodes[["example_id", "group_level", "group_Topic"]].itertuples(index=False, name=None)
    assert (len(episodes), set(groups)) == (4, {("1", "1", "sums"), ("2", "0", "sums")})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": 2}, "task.shots_data"),
        ({"shots": 2, "shots_data": "missing.csv"}, "task.shots_data: there is no file"),
        ({"group_by": "year"}, "no column 'year'. It has: .*level"),
    ],
)
def test_invalid_task_setting_is_named_in_the_error(data, settings, message):
    with pytest.raises(UserError, match=message):
        QA(data=data, **settings).examples()


class FailingGraderTask(QA):
    """Fails in three ways, on the first three questions."""

    grading_seconds: ClassVar[float] = 2

    def grade(self, example, answer):
        assert threading.current_thread().name == "grader"
        if example.id == "1":
            raise KeyError("no such unit")
        if example.id == "2":
            sys.exit()
        while example.id == "3":
            time.sleep(0.01)
        return super().grade(example, answer)


def test_grader_failure_is_an_error_row_and_other_episodes_continue(tmp_path, data):
    results = tot_bench.run(task=FailingGraderTask(data=data), strategy="cot", model="sim", out=tmp_path / "out")
    episodes = results.episodes.set_index("example_id")
    errors = episodes.error.dropna()
    assert list(errors.index) == list(episodes.index[episodes.solved.isna()]) == ["1", "2", "3"]
    for error, cause in zip(errors, ["KeyError: 'no such unit'", "SystemExit", "more than 2 seconds"], strict=True):
        assert error.startswith("the grader failed")
        assert cause in error
