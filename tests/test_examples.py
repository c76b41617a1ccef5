"""A copy of examples/, used from outside the project as its README says."""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SWEEP = ["-m", "task=jugs", "model=dice", "strategy=cot,bfs,funnel", "strategy.width=1,8", "seed=0,1", "limit=10"]


@pytest.fixture
def working_directory(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def run_module(working_directory, module, *arguments):
    command = [sys.executable, "-m", module, "--config-dir", "mine/conf", *arguments]
    return subprocess.run(command, cwd=working_directory, capture_output=True, text=True)


def run_experiment(working_directory, out, *arguments):
    process = run_module(working_directory, "tot_bench", *arguments, f"out={out}")
    assert process.returncode == 0, process.stderr
    return pd.read_parquet(working_directory / out / "episodes.parquet")


def replace_in_file(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_examples_support_sweeps_budgets_reports_and_caching(working_directory):
    cold = run_experiment(working_directory, "cold", *SWEEP, "budget.nodes=10")
    assert cold.groupby("strategy").size().to_dict() == {"bfs": 20, "cot": 20, "funnel": 40}
    assert (set(cold.task), set(cold.model), set(cold.source)) == ({"jugs"}, {"dice"}, {"simulated"})
    assert (cold.nodes_visited.max(), cold.parse_failures.sum()) == (10, 0)
    assert "budget.nodes" in set(cold.stop_reason)
    solved = cold[cold.strategy == "funnel"].groupby("strategy.width").solved.sum()
    assert solved[1] < solved[8]
    assert "funnel" in (working_directory / "cold/report.html").read_text(encoding="utf-8")

    replace_in_file(
        working_directory / "mine/dice.py",
        "        texts = [",
        "        raise SystemExit('not cached')\n        texts = [",
    )
    warm = run_experiment(working_directory, "warm", *SWEEP, "budget.nodes=10")
    assert warm[["answer", "completion_tokens"]].equals(cold[["answer", "completion_tokens"]])


def test_the_strategy_runs_on_a_built_in_task(working_directory):
    oracle = ["model=sim", "model.propose_error=0", "model.judge_error=0"]
    assert (
        run_experiment(working_directory, "out", "task=game24", "strategy=funnel", "limit=5", *oracle).solved.sum() == 5
    )


def test_missing_method_error_shows_its_signature(working_directory):
    replace_in_file(working_directory / "mine/funnel.py", "__call__", "search")
    assert (
        "`async def __call__(self, search)`"
        in run_module(working_directory, "tot_bench", "strategy=funnel", "model=sim").stderr
    )


def test_docs_contain_the_example_strategy_verbatim():
    _, code = (EXAMPLES / "funnel.py").read_text().split("\n\n", 1)
    assert code in (EXAMPLES.parent / "docs/extending.md").read_text()


def test_the_task_passes_the_check_until_its_ids_depend_on_the_process(working_directory, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    process = run_module(working_directory, "tot_bench.check", "task=jugs")
    assert (process.returncode, process.stdout) == (0, "task=jugs: nothing wrong was found.\n")
    replace_in_file(working_directory / "mine/jugs/task.py", 'f"{a}-{b}"', 'str(hash(f"{a}-{b}"))')
    process = run_module(working_directory, "tot_bench.check", "task=jugs")
    assert process.returncode == 1
    assert process.stdout.startswith("examples: They differ between processes")
