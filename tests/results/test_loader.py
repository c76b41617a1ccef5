import json

import numpy as np
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load

from tot_bench.analysis.significance import compute_lower_bounds, compute_upper_bounds
from tot_bench.core import UserError
from tot_bench.report.results import load
from tot_bench.results import schema
from tot_bench.results.schema import migrate_job_records


def test_format_1_results_load():
    results = load(FORMAT_1_DIRECTORY)
    assert results.summary[["group", "name", "examples"]].to_numpy().tolist() == [
        ["game24 (simulated)", "cot", 3],
        ["game24 (simulated)", "bfs", 3],
    ]
    assert (
        results.nodes.groupby("episode").size().tolist()
        == results.episodes.sort_values("episode")["tree_size"].tolist()
    )
    assert len(results.calls) == results.episodes["requests"].sum()
    assert "game24 (simulated)" in repr(results)


def test_migration_adds_missing_settings_in_component_order():
    components = ["task", "strategy", "model", "evaluator", "judge", "budget"]
    old = {"task": "qa", "source": "live", **{f"{component}.old": 1 for component in components}}
    new = old | {"changed": {}, **{f"{component}.new": 2 for component in components}}
    updated, unchanged = migrate_job_records([old, new])
    assert [name for name in updated if name.endswith(".new")] == [f"{component}.new" for component in components]
    assert unchanged == new


def test_duplicate_episodes_count_once(tmp_path):
    results = load(FORMAT_1_DIRECTORY, copy_results(FORMAT_1_DIRECTORY, tmp_path / "again"))
    assert (len(results.episodes), results.duplicate_count, len(results.nodes)) == (
        6,
        6,
        len(load(FORMAT_1_DIRECTORY).nodes),
    )
    with pytest.raises(UserError, match="no episode 7"):
        results.nodes_of(7)


def test_finished_duplicate_replaces_an_error(tmp_path):
    failed = copy_results(FORMAT_1_DIRECTORY, tmp_path / "broken", stop_reason="error", score=None, solved=None)
    assert set(load(failed, FORMAT_1_DIRECTORY).episodes["run"]) == {"format_1"}


def test_episode_ids_are_unique_across_directories(tmp_path):
    results = load(FORMAT_1_DIRECTORY, copy_results(FORMAT_1_DIRECTORY, tmp_path / "format_1", seed=1))
    assert sorted(results.episodes["episode"]) == list(range(12))
    assert results.episodes["run"].nunique() == 2
    assert results.nodes_of(9)["thought"].tolist() == load(FORMAT_1_DIRECTORY).nodes_of(3)["thought"].tolist()
    assert set(results.calls_of(1, 9)["episode"]) == {1, 9}


def test_seeds_are_averaged_per_example_and_errors_are_bounded(tmp_path):
    first = copy_results(FORMAT_1_DIRECTORY, tmp_path / "a", score=[1.0, 0.0, 0.0] * 2)
    second = copy_results(
        FORMAT_1_DIRECTORY,
        tmp_path / "b",
        seed=1,
        score=[0.0, 1.0, None] * 2,
        stop_reason=["finished", "finished", "error"] * 2,
    )
    row = load(first, second).summary.iloc[0]
    assert row[["examples", "seeds", "episodes", "error_episodes"]].tolist() == [3, 2, 6, 1]
    lower, upper = np.array([[0.5], [0.5], [0]]), np.array([[0.5], [0.5], [0.5]])
    expected = [lower.mean(), upper.mean(), compute_lower_bounds(lower)[0], compute_upper_bounds(upper)[0]]
    assert row[["score_least", "score_most", "score_low", "score_high"]].tolist() == pytest.approx(expected)


def test_usd_per_solved_is_nan_for_unknown_prices(tmp_path):
    directory = copy_results(
        FORMAT_1_DIRECTORY, tmp_path / "a", cost_usd=[1.0, 2.0, 3.0, 1.0, None, 1.0], solved=[True, True, False] * 2
    )
    summary = load(directory).summary
    assert summary["usd_per_solved"][0] == pytest.approx(6 / 2)
    assert summary.loc[1, ["cost_usd", "usd_per_solved"]].isna().all()


@pytest.mark.parametrize(
    ("change", "title"),
    [
        ({"verify": False}, "game24 verify=false (simulated)"),
        ({"constrained": True}, "game24 constrained=true (simulated)"),
        ({"prompts_hash": "abcdef0123"}, "game24 prompts=abcdef (simulated)"),
        ({"data_hash": "abcdef0123", "task.split": "hard"}, "game24 split=hard (simulated)"),
        ({"source": "live", "model": "gpt-4.1"}, "game24 (gpt-4.1)"),
    ],
)
def test_different_protocols_form_separate_groups(tmp_path, change, title):
    summary = load(
        FORMAT_1_DIRECTORY, copy_results(FORMAT_1_DIRECTORY, tmp_path / "other", config=["x"] * 3 + ["y"] * 3, **change)
    ).summary
    assert summary["group"].tolist()[2:] == [title] * 2 and summary["group"].nunique() == 2


def test_names_show_differing_settings_and_a_compute_sweep_is_one_series(tmp_path):
    sweep = "model=sim limit=1 strategy=cot,bfs strategy.beam_width=1,5 model.judge_error=0,0.5"
    summary = run_and_load(tmp_path / "a", sweep).summary
    assert sorted(summary["name"])[:3] == ["bfs judge_error=0 b=1", "bfs judge_error=0 b=5", "bfs judge_error=0.5 b=1"]
    assert summary["series"].nunique() == 4
    grid = run_and_load(tmp_path / "b", "model=sim limit=1 label=ToT strategy.beam_width=1,5 budget.nodes=5,9").summary
    assert set(grid["series"]) == {"ToT b=1", "ToT b=5"} and "ToT b=5 nodes=9" in set(grid["name"])


def test_task_metrics_appear_in_the_summary(tmp_path):
    results = run_and_load(tmp_path, "model=sim limit=3 task=crosswords strategy=io strategy.samples=4")
    for name in ("letter", "mean_sample_letter", "oracle_word"):
        assert results.summary[name][0] == pytest.approx(results.episodes[name].mean())


def test_invalid_results_directory_raises(tmp_path):
    directory = copy_results(FORMAT_1_DIRECTORY, tmp_path / "run")
    for path, message in [
        (tmp_path / "nowhere", "does not exist"),
        (tmp_path, "not a results directory.*Did you mean"),
    ]:
        with pytest.raises(UserError, match=message):
            load(path)
    (directory / "nodes.parquet").write_bytes(b"half a file")
    with pytest.raises(UserError, match=r"nodes\.parquet is missing or damaged"):
        load(directory)
    (directory / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        load(directory)


def test_every_stored_column_is_documented():
    page = (FORMAT_1_DIRECTORY.parents[2] / "docs/results.md").read_text(encoding="utf-8")
    assert [
        name for name in (*schema.EPISODE_SCHEMA, *schema.NODE_SCHEMA, *schema.CALL_SCHEMA) if f"`{name}`" not in page
    ] == []


def test_group_by_does_not_affect_names(tmp_path):
    (data := tmp_path / "q.csv").write_text("question,answer,topic\nWhat is 1 + 1?,2,sums\nWhat is 2 * 3?,6,products\n")
    common = f"model=sim task=qa task.data={data}"
    first, second = (
        run_and_load(tmp_path / "a", f"{common} strategy=cot task.group_by=topic"),
        run_and_load(tmp_path / "b", f"{common} strategy=io"),
    )
    summary = load(*first.folders, *second.folders).summary
    assert sorted(summary["name"]) == ["cot", "io"] and summary["group"].nunique() == 1
