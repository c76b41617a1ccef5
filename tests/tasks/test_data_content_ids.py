"""In a file with no id column, cached samples follow the content of a row and not its row number."""

import shutil
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from commands import get_server_overrides, run_without_report
from loopback import Loopback

# Written by release 0.2.0: `sample_questions` on CACHED_QUESTIONS.
RELEASE_CACHE = Path(__file__).with_name("cache_format_2.sqlite")
CACHED_QUESTIONS = ["1 + 1?", "1 + 1?", "2 + 2?", "3 + 3?"]
SAMPLE_COUNT = 2


@pytest.fixture
def server():
    with Loopback(lambda prompt, rng: f"Answer: {rng.randrange(10**9)}") as server:
        yield server


@pytest.fixture
def run_rows(server, tmp_path):
    """Return the completions of each row, and the number of completions that the server generated."""
    run_numbers = count()

    def run_rows(rows, *overrides):
        path, output_directory = tmp_path / "data.csv", tmp_path / f"out{next(run_numbers)}"
        pd.DataFrame(rows).to_csv(path, index=False)
        completions_before = server.completions
        run_without_report(
            output_directory, f"task.data={path}", *get_server_overrides(server), "model.cache_as=fixture", *overrides
        )
        calls = pd.read_parquet(output_directory / "calls.parquet")
        completions = calls.explode("replies").groupby("episode")["replies"].agg(tuple).tolist()
        return completions, server.completions - completions_before

    return run_rows


def sample_questions(run_rows, questions, *overrides):
    rows = [{"question": question, "answer": "2"} for question in questions]
    return run_rows(rows, "task=qa", "strategy=cot_sc", f"strategy.samples={SAMPLE_COUNT}", *overrides)


@pytest.mark.parametrize("is_release_cache", [False, True])
def test_inserting_a_row_pays_only_for_that_row(run_rows, tmp_path, is_release_cache):
    if is_release_cache:
        (tmp_path / "cache" / "draws").mkdir(parents=True)
        shutil.copy(RELEASE_CACHE, tmp_path / "cache" / "draws")
    before, completion_count = sample_questions(run_rows, CACHED_QUESTIONS)
    assert completion_count == (0 if is_release_cache else len(CACHED_QUESTIONS) * SAMPLE_COUNT)
    assert len(set(before)) == len(CACHED_QUESTIONS)

    after, completion_count = sample_questions(run_rows, ["0 + 0?", *CACHED_QUESTIONS])
    assert (after[1:], completion_count) == (before, SAMPLE_COUNT)

    # The duplicate of "2 + 2?" is at row 3, where the original was when its samples were generated.
    after, completion_count = sample_questions(run_rows, ["2 + 2?", "3 + 3?", "2 + 2?"])
    assert (after[:2], completion_count) == (before[2:], SAMPLE_COUNT)
    assert set(after[2]).isdisjoint(after[0])


def test_inserting_a_row_does_not_pay_for_the_judge_again(run_rows):
    sample_questions(run_rows, ["1 + 1?", "2 + 2?"], "task.match=judge")
    assert sample_questions(run_rows, ["2 + 2?", "1 + 1?"], "task.match=judge")[1] == 0


def test_other_tasks_also_follow_the_content(run_rows):
    rows = [{"numbers": numbers} for numbers in ("3 1 2", "9 8 7")]
    before, _ = run_rows(rows, "task=sorting", "strategy=cot")
    assert run_rows(rows[::-1], "task=sorting", "strategy=cot") == (before[::-1], 0)
