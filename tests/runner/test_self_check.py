"""References are graded before any request: failing rows are excluded, and the chance level is recorded."""

import json

import pandas as pd
import pytest

from tot_bench import check, cli
from tot_bench.core import Grade, UserError
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.self_check import SelfCheck, run_self_check
from tot_bench.tasks.qa.task import QA

UNREADABLE = "unreadable"


@pytest.fixture
def fail_on_unreadable_reference(monkeypatch):
    format_reference = QA.format_reference
    monkeypatch.setattr(QA, "format_reference", lambda *args: format_reference(*args).replace(UNREADABLE, "other"))


@pytest.fixture
def write_dataset(tmp_path):
    def write_dataset(answers):
        rows = [{"question": f"What is value {index}?", "answer": answer} for index, answer in enumerate(answers)]
        (tmp_path / "q.json").write_text(json.dumps(rows))
        return str(tmp_path / "q.json")

    return write_dataset


def build_jobs(data, *overrides):
    return ParsedArguments(["task=qa", f"task.data={data}", "model=sim", *overrides]).run_config.jobs


@pytest.mark.usefixtures("fail_on_unreadable_reference")
def test_failing_rows_are_excluded_from_every_job_whatever_the_limit(write_dataset, caplog):
    data = write_dataset([UNREADABLE if number % 50 == 2 else number for number in range(1, 601)])
    jobs = build_jobs(data, "strategy=io,cot", "limit=4,null")
    assert {tuple(example.id for example in job.examples[:3]) for job in jobs} == {("1", "3", "4")}
    assert sorted(len(job.examples) for job in jobs) == [3, 3, 588, 588]
    assert len({job.chance_score for job in [*jobs, *build_jobs(data, "limit=1", "offset=9")]}) == 1
    assert "example '2': the correct completion 'Answer: other' is extracted as 'other'" in caplog.text
    with pytest.raises(UserError, match="All the examples that limit and offset select fail"):
        build_jobs(data, "limit=1", "offset=1")


@pytest.mark.usefixtures("fail_on_unreadable_reference")
def test_report_notes_the_count_of_excluded_rows(write_dataset, tmp_path):
    data, output_directory = write_dataset([UNREADABLE, *range(30)]), tmp_path / "out"
    arguments = ["task=qa", f"task.data={data}", "model=sim", "strategy=io", "limit=3", f"out={output_directory}"]
    assert cli.main(arguments) == 0
    report = (output_directory / "report.html").read_text(encoding="utf-8")
    assert "fail the self-check and are in no score: 1." in report


@pytest.mark.usefixtures("fail_on_unreadable_reference")
def test_run_stops_only_above_five_percent(write_dataset):
    assert len(build_jobs(write_dataset([*range(380), *[UNREADABLE] * 20]), "limit=null")[0].examples) == 380
    with pytest.raises(UserError, match=r"21 of 400 reference answers fail(?s:.*)and 11 more"):
        build_jobs(write_dataset([*range(379), *[UNREADABLE] * 21]), "limit=1")


@pytest.mark.usefixtures("fail_on_unreadable_reference")
def test_check_lists_every_failing_row(write_dataset):
    (finding,) = check.check_task(QA(data=write_dataset([*range(400), *[UNREADABLE] * 12])))
    assert (finding.check, finding.message.count("\n  example")) == ("references", 12)


def test_chance_score_is_stored_and_covers_the_whole_dataset(write_dataset, tmp_path):
    data = write_dataset(["7", "7", "7.0", *range(10, 15)])
    assert cli.main(["task=qa", f"task.data={data}", "model=sim", "strategy=io", "limit=2", f"out={tmp_path}/out"]) == 0
    assert pd.read_parquet(tmp_path / "out" / "episodes.parquet")["chance_score"].tolist() == [3 / 8] * 2


class UnorderedQA(QA):
    """Ignores order and repeats, so that most label triples are equal."""

    def grade(self, example, answer):
        is_correct = set(answer) - {" "} == set(self.reference(example)) - {" "}
        return Grade(float(is_correct), is_correct)


def test_lenient_grader_is_reported_and_raises_the_chance_score(write_dataset):
    data = write_dataset([",".join(f"{number:03b}") for number in range(8)] * 4)
    strict, lenient = (
        SelfCheck(task, task.examples()) for task in (QA(data=data, match="exact"), UnorderedQA(data=data))
    )
    assert (strict.chance_score, strict.describe_lenient_grading()) == (1 / 8, None)
    assert lenient.chance_score == pytest.approx(6 / 8)
    assert "accept the reference of another question" in lenient.describe_lenient_grading()


def test_run_checks_a_custom_grader_only_if_it_formats_references(write_dataset):
    class Rejecting(QA):
        def grade(self, example, answer):
            return Grade(0.0, False)

    class Formatting(Rejecting):
        def format_reference(self, example):
            return f"Answer: {self.reference(example)}"

    task = Rejecting(data=write_dataset([1, 2]))
    assert run_self_check(task, task.examples()).chance_score is None
    with pytest.raises(UserError, match="is extracted as '1' and graded incorrect"):
        run_self_check(Formatting(data=task.data), task.examples())
