"""`task=reasoning_gym`, with the real library in the real sandbox."""

import asyncio
import sys
from importlib.util import find_spec

import pytest
from commands import get_server_overrides, run_without_report
from loopback import Loopback
from sandbox import requires_sandbox

from tot_bench.cli import main
from tot_bench.core import UserError
from tot_bench.execution import Bubblewrap, ExecutionRequest
from tot_bench.tasks.reasoning_gym import task as task_module
from tot_bench.tasks.reasoning_gym.catalog import REFUSAL_CAUSES, SUPPORTED_DATASETS
from tot_bench.tasks.reasoning_gym.task import ReasoningGym

requires_library = pytest.mark.skipif(not find_spec("reasoning_gym"), reason="reasoning-gym is not installed")


def grade_completion(task, example, completion):
    state = example.problem.attempt("cot").read(completion)
    return asyncio.run(task.grade(example, example.problem.answer(state)))


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({}, "requires task.dataset. The datasets are: ab, acre"),
        ({"dataset": "Mini-Sudoku"}, "Did you mean mini_sudoku"),
        ({"dataset": "game_of_life_halting"}, "accepts every non-empty answer"),
        ({"dataset": "gcd", "options": {"seed": 1}}, "Use task.data_seed"),
    ],
)
def test_invalid_settings_are_rejected(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        ReasoningGym(**settings).examples()


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(task_module, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\[reasoning-gym\]"):
        ReasoningGym(dataset="gcd").examples()


@requires_library
def test_missing_sandbox_stops_before_any_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with Loopback() as server:
        overrides = ["task=reasoning_gym", "task.dataset=gcd", "strategy=cot", *get_server_overrides(server)]
        assert main([*overrides, f"out={tmp_path / 'out'}"])
    assert "apt install bubblewrap" in caplog.text
    assert server.requests == 0


@requires_library
@requires_sandbox
class TestInSandbox:
    def test_catalog_covers_the_library(self):
        request = ExecutionRequest("import reasoning_gym; print(*reasoning_gym.factory.DATASETS)", capture_output=True)
        names = asyncio.run(ReasoningGym().executor.run(request)).output.split()
        assert sorted(names) == sorted([*SUPPORTED_DATASETS, *REFUSAL_CAUSES])

    # A number, grids, a list of moves, JSON, LaTeX, an evaluated expression, and a reference in the metadata.
    @pytest.mark.parametrize(
        "dataset",
        ["gcd", "n_queens", "futoshiki", "tower_of_hanoi", "graph_color", "fraction_simplification", "countdown"],
    )
    def test_references_are_correct_and_other_text_is_not(self, dataset):
        task = ReasoningGym(dataset=dataset, count=2)
        assert len(task.examples()) == 2
        for example in task.examples():
            assert grade_completion(task, example, f"Some reasoning.\n\n{task.format_reference(example)}").score == 1
        assert grade_completion(task, example, "Answer: unknown").score == 0

    def test_block_is_extracted_whole(self):
        task = ReasoningGym(dataset="rotate_matrix", count=1)
        (example,) = task.examples()
        for template in ("Answer:\n{}", "**Answer:**\n\n```text\n{}\n```\nDone.", "Answer: {}\n\nThis is the grid."):
            assert grade_completion(task, example, template.format(example.key.replace("\n", "  \n"))).solved
        assert not grade_completion(task, example, f"Answer:\n{example.key.splitlines()[0]}").solved

    def test_partial_reward_is_not_accuracy(self):
        task = ReasoningGym(dataset="spell_backward", count=1)
        (example,) = task.examples()
        grade = grade_completion(task, example, f"Answer: {example.key[:-1]}0")
        assert (grade.score, grade.solved) == (0, False)
        assert 0.5 < grade.metrics["library_reward"] < 1

    def test_answer_is_evaluated_only_in_the_sandbox(self, tmp_path):
        task = ReasoningGym(dataset="spiral_matrix", count=1, cpu_seconds=1)
        (example,) = task.examples()
        path = tmp_path / "marker"
        for answer in (f"open({str(path)!r}, 'w')", "print([1.0])", "exit()", "all(iter(lambda: 1, 0))"):
            assert asyncio.run(task.grade(example, answer)).solved is False
        assert not path.exists()
        assert "reasoning_gym" not in sys.modules
        # The grader does evaluate: it gives an expression with the correct value a partial reward.
        assert asyncio.run(task.grade(example, f"{example.key!r}.split()")).metrics["library_reward"] > 0.01

    def test_examples_depend_only_on_their_seed(self):
        def list_examples(**settings):
            examples = ReasoningGym(dataset="group_anagrams", **settings).examples()
            return [(example.id, example.problem.statement, example.key) for example in examples]

        cold_executor = Bubblewrap()  # another server process
        assert list_examples(count=3)[1:] == list_examples(count=2, data_seed=1, executor=cold_executor)

    def test_options_reach_the_dataset(self):
        (example,) = ReasoningGym(dataset="gcd", count=1, options={"min_value": 7, "max_value": 8}).examples()
        assert example.key in ("1", "7", "8")
        with pytest.raises(UserError, match="unexpected keyword argument 'difficulty'"):
            ReasoningGym(dataset="gcd", options={"difficulty": 1}).examples()

    def test_failing_references_are_dropped_up_to_the_limit(self, caplog):
        class MisformattedGym(ReasoningGym):
            def format_reference(self, example):
                return "Answer: unknown" if example.id == "gcd-3" else super().format_reference(example)

        assert len(MisformattedGym(dataset="gcd", count=20).examples()) == 19
        assert "gcd-3" in caplog.text
        with pytest.raises(UserError, match="1 of 5 reference answers"):
            MisformattedGym(dataset="gcd", count=5).examples()

    def test_vote_and_tree_search(self, tmp_path):
        task = ReasoningGym(dataset="mini_sudoku", count=2)
        first, _ = task.examples()

        def generate(prompt, rng):
            return "Score: 8" if "Score:" in prompt else task.format_reference(first)

        with Loopback(generate=generate) as server:
            overrides = ["task=reasoning_gym", "task.dataset=mini_sudoku", "task.count=2", "strategy=cot_sc,beam"]
            episodes = run_without_report(tmp_path / "out", *overrides, *get_server_overrides(server))
        assert episodes.groupby("example_id")["score"].agg(list).to_dict() == {
            "mini_sudoku-0": [1, 1],
            "mini_sudoku-1": [0, 0],
        }
