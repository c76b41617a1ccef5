"""`task=code` with the strategies that use its tests, in the real sandbox."""

import asyncio
import json

import pandas as pd
import pytest
from commands import run_cli, run_without_report
from helpers import ScriptedModel, run_strategy
from sandbox import requires_sandbox

from tot_bench.check import check_task
from tot_bench.cli import main
from tot_bench.core import UserError
from tot_bench.execution import Executor, ExecutorError
from tot_bench.strategies.ab_mcts import ABMCTS
from tot_bench.strategies.best_of_k import BestOfK
from tot_bench.strategies.cot_sc import SelfConsistency
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.mcts import MCTS
from tot_bench.strategies.refine import Refine
from tot_bench.strategies.sampling import Sample
from tot_bench.tasks.code.presets import MBPP, HumanEval
from tot_bench.tasks.code.task import Code

STUB = 'def double(x):\n    """Return twice x.\n    >>> double(2)\n    4\n    >>> double(3)\n    6\n    """\n'
BARE_STUB = 'def double(x):\n    """Return twice x."""\n'
CORRECT, PARTIAL, INCORRECT = "    return 2 * x", "    return x * x", "    return 0"


def write_dataset(directory, **cells):
    row = {"task_id": "a", "prompt": STUB, "entry_point": "double"}
    row["test"] = "def check(candidate):\n    assert candidate(4321) == 8642"
    (path := directory / "problems.jsonl").write_text(json.dumps(row | cells))
    return str(path)


def run_script(directory, strategy, script, **cells):
    task = Code(data=write_dataset(directory, **cells))
    model = ScriptedModel(script)
    search, submitted = run_strategy(strategy, task, task.examples()[0], model, nodes=20)
    assert not any("4321" in request.prompt for request in model.requests)  # the hidden test
    return search, submitted, model.requests


class FailingExecutor(Executor):
    async def run(self, request):
        raise ExecutorError("the container is gone")


def test_missing_sandbox_stops_before_any_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["task=code", f"task.data={write_dataset(tmp_path)}", "strategy=cot", f"out={tmp_path / 'out'}"])
    assert "apt install bubblewrap" in caplog.text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("prompt", [STUB, BARE_STUB], ids=["in a check", "in the grader"])
def test_executor_failure_is_an_error_row(tmp_path, prompt):
    data = write_dataset(tmp_path, prompt=prompt, samples=[CORRECT])
    overrides = [f"task.data={data}", f"task.executor._target_={__name__}.FailingExecutor"]
    main(["task=code", "model=pool", "strategy=cot", *overrides, f"out={tmp_path / 'out'}"])
    (row,) = pd.read_parquet(tmp_path / "out/episodes.parquet").itertuples()
    assert row.stop_reason == "error"
    assert "the container is gone" in row.error
    assert pd.isna(row.score)


@requires_sandbox
class TestCode:
    def test_conformance(self, tmp_path):
        assert check_task(Code(data=write_dataset(tmp_path)), [CORRECT]) == []

    def test_grades_and_drawings(self, tmp_path):
        samples = [CORRECT, PARTIAL, "    while True: pass", "    import os; os._exit(0)", "No idea."]
        overrides = [f"task.data={write_dataset(tmp_path, samples=samples)}", "task.cpu_seconds=0.1", "model=pool"]
        episodes = run_cli(tmp_path / "out", "task=code", "strategy=best_of_k", "strategy.samples=5", *overrides)
        assert episodes[["score", "mean_sample_score"]].to_numpy().tolist() == [[1, 0.2]]
        drawings = map(json.loads, pd.read_parquet(tmp_path / "out/nodes.parquet")["drawing"].dropna())
        tables = {drawing["code"]: drawing["table"] for drawing in drawings}
        assert tables[STUB + PARTIAL] == [
            ["passed", "assert double(2) == 4", ""],
            ["failed", "assert double(3) == 6", "got 9"],
        ]

    def test_entry_point_may_be_named_check(self, tmp_path):
        test = "def check(candidate):\n    assert check(1) == candidate(1) == 2"
        task = Code(data=write_dataset(tmp_path, prompt="def check(x):\n", entry_point="check", test=test))
        grades = [asyncio.run(task.grade(task.examples()[0], f"def check(x): return {value}")) for value in (2, 3)]
        assert [grade.solved for grade in grades] == [True, False]

    def test_vote_groups_programs_by_their_results(self, tmp_path):
        programs = ["    return 1 / 0"] * 2 + [
            INCORRECT,
            PARTIAL,
            "    return 1",
            CORRECT,
            "    return x + x",
            "    return x * 2",
        ]
        search, submitted, _ = run_script(tmp_path, SelfConsistency(samples=8), lambda _, index: programs[index])
        assert submitted.state.code == STUB + CORRECT
        assert len({node.answer_group for node in search.nodes[1:]}) == 5

    def test_tests_are_generated_only_if_missing_and_used(self, tmp_path):
        def script(request, index):
            return "assert double(5) == 10" if request.kind == "tests" else [PARTIAL, CORRECT][index]

        for strategy, prompt, expected_kinds, expected_program in (
            (BestOfK(samples=2), BARE_STUB, ["tests", "cot"], CORRECT),
            (BestOfK(samples=2), STUB, ["cot"], CORRECT),
            (Sample(), BARE_STUB, ["cot"], PARTIAL),
        ):
            search, submitted, requests = run_script(tmp_path, strategy, script, prompt=prompt)
            assert [request.kind for request in requests] == expected_kinds
            assert search.meter.usage.requests == len(expected_kinds)
            assert submitted.state.code == prompt + expected_program

    @pytest.mark.parametrize("strategy", [Refine(), ABMCTS(), MCTS(generator="sample", samples=2)], ids=type)
    def test_rewrites_use_the_failed_tests(self, tmp_path, strategy):
        def script(request, index):
            return CORRECT if "assert double(3) == 6  # got 9" in request.prompt else PARTIAL

        _, submitted, _ = run_script(tmp_path, strategy, script)
        assert [node.score for node in submitted.path()[1:]] == [0.5, 1]

    def test_lats_rewrites_with_the_reflections_on_its_path(self, tmp_path):
        def script(request, index):
            if request.kind == "reflect":
                return "Do not square." if PARTIAL in request.prompt else "Use x."
            if "Use x." not in request.prompt:
                return INCORRECT
            return CORRECT if "Do not square." in request.prompt else PARTIAL

        _, submitted, requests = run_script(tmp_path, LATS(generator="sample", samples=2), script)
        assert [request.kind for request in requests] == ["sample", "reflect", "refine", "reflect", "refine"]
        assert [node.score for node in submitted.path()[1:]] == [0, 0.5, 1]

    def test_lats_uses_its_whole_budget_while_tests_fail(self, tmp_path):
        search, _, _ = run_script(tmp_path, LATS(generator="sample", samples=2), lambda _, index: INCORRECT)
        assert search.nodes_visited == 20

    def test_lats_samples_again_if_no_first_program_is_parseable(self, tmp_path):
        completions = ["No idea."] * 3 + [CORRECT]
        _, submitted, _ = run_script(tmp_path, LATS(generator="sample", samples=2), lambda _, index: completions[index])
        assert submitted.solved

    def test_codet_and_its_baselines_select_different_groups(self, tmp_path):
        tests = [f"double({x}) == {2 * x}" for x in (1, 2, 3)] + ["double(0) == 1"]
        overfitted = "    return 2 * x or 1"
        samples = [overfitted, *[CORRECT] * 2, *[PARTIAL] * 3, *["    return None"] * 4]
        data = write_dataset(tmp_path, samples=samples, test_samples=tests)
        overrides = [
            "task=code",
            f"task.data={data}",
            "model=pool",
            "strategy=codet",
            "strategy.rank=agreement,tests,size",
        ]
        episodes = run_without_report(tmp_path / "out", *overrides)
        assert list(episodes["answer"]) == [STUB + program for program in (CORRECT, overfitted, PARTIAL)]
        assert set(episodes["completions"]) == {14}

    def test_codet_requires_recorded_tests(self, tmp_path):
        overrides = ["task=code", f"task.data={write_dataset(tmp_path, samples=[CORRECT])}", "model=pool"]
        with pytest.raises(UserError, match="needs test_samples"):
            run_without_report(tmp_path / "out", *overrides, "strategy=codet")

    def test_humaneval_grades_match_the_published_ones(self, shared_dir):
        task = HumanEval(data=str(shared_dir / "code/reflexion_humaneval.jsonl"))
        rows = list(map(task.get_source_row, task.examples()))

        async def grade_column(column):
            pairs = zip(task.examples(), rows, strict=True)
            programs = [
                (example, example.problem.spec.extract_program(row.get(column) or "")) for example, row in pairs
            ]
            return [grade.solved for grade in await asyncio.gather(*(task.grade(*pair) for pair in programs))]

        assert asyncio.run(grade_column("canonical_solution")) == [True] * 164
        assert asyncio.run(grade_column("solution")) == [row.get("is_solved") for row in rows]

    def test_mbpp_loads_with_signatures(self, shared_dir):
        examples = MBPP(data=str(shared_dir / "code")).examples()
        assert sum(bool(example.problem.spec.stub) for example in examples) == 427

    def test_codet_replay_of_two_problems(self, shared_dir, tmp_path):
        overrides = ["task=humaneval_codet", f"pool_dir={shared_dir / 'code'}", "model=pool", "limit=2"]
        episodes = run_without_report(tmp_path / "out", *overrides, "strategy=codet", "strategy.samples=100")
        assert list(episodes["mean_sample_score"]) == [0.76, 0.12]
        assert list(episodes["completions"]) == [110, 110]
