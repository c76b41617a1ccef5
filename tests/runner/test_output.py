"""Resuming and extending an output directory, and loading several directories together."""

import json
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, run_and_load
from commands import assert_same_results, get_server_overrides
from game24_chat import generate_completion
from loopback import Loopback

import tot_bench
from tot_bench.core import UserError
from tot_bench.report.results import load
from tot_bench.runner.jobs import Dataset

QUESTIONS = "question,answer\nWhat is 6 * 7?,42\nWhat is 2 + 2?,4\n"


def get_episode_contents(results):
    """Return each episode's score, thoughts and completions, keyed independently of its index."""
    nodes, calls = results.nodes.groupby("episode").thought, results.calls.groupby("episode").replies
    return {
        (row.config, row.seed, row.example_id): (
            row.score,
            nodes.get_group(row.episode).tolist(),
            [list(texts) for texts in calls.get_group(row.episode)],
        )
        for row in results.episodes.itertuples()
    }


def test_superset_run_equals_a_fresh_run(tmp_path):
    run_and_load(tmp_path / "extended", "model=sim strategy=cot limit=2")
    for out in ("extended", "fresh"):
        run_and_load(tmp_path / out, "model=sim strategy=cot,dfs seed=0,1 limit=3")
    assert_same_results(tmp_path / "extended", tmp_path / "fresh")
    assert not list((tmp_path / "extended").glob("earlier-*"))


def test_partial_runs_combine_to_the_full_sweep(tmp_path):
    for part in ["strategy=cot", "strategy=cot seed=1", "strategy=dfs seed=0,1", "strategy=cot limit=1"]:
        extended = run_and_load(tmp_path / "extended", f"model=sim limit=3 {part}")
    assert get_episode_contents(extended) == get_episode_contents(
        run_and_load(tmp_path / "fresh", "model=sim strategy=cot,dfs seed=0,1 limit=3")
    )
    assert sorted(extended.episodes.episode) == list(range(12))
    jobs = extended.manifests[0]["jobs"]
    assert [job["examples"] for job in jobs] == [3] * 4
    assert all(jobs[row.job]["config"] == row.config for row in extended.episodes.itertuples())
    assert not list((tmp_path / "extended").glob("earlier-*"))


def test_single_example_run_keeps_previous_results(tmp_path):
    run_and_load(tmp_path, "model=sim strategy=io limit=3")
    assert sorted(run_and_load(tmp_path, "model=sim strategy=io example=2").summary.episodes) == [1, 3]


def test_corrected_reference_answer_replaces_results_and_keeps_a_backup(tmp_path):
    file, jobs = tmp_path / "questions.csv", f"task=qa task.data={tmp_path}/questions.csv model=sim strategy=cot"
    file.write_text(QUESTIONS.replace("42", "41"))
    run_and_load(tmp_path / "out", f"{jobs} model.propose_error=0")
    file.write_text(QUESTIONS)
    assert run_and_load(tmp_path / "out", f"{jobs} model.propose_error=0").episodes.reference.tolist() == ["42", "4"]
    (backup,) = (tmp_path / "out").glob("earlier-*")
    assert load(backup).episodes.reference.tolist() == ["41", "4"]


def test_directories_pool_as_seeds_regardless_of_the_data_path(tmp_path):
    for seed, name in enumerate(["ours.csv", "theirs.csv"]):
        (tmp_path / name).write_text(QUESTIONS)
        run_and_load(tmp_path / str(seed), f"task=qa task.data={tmp_path / name} model=sim strategy=cot seed={seed}")
    assert load(tmp_path / "0", tmp_path / "1").summary[["seeds", "episodes"]].to_numpy().tolist() == [[2, 4]]


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """Copy results written by release 0.1.0, and treat the prompts as unchanged."""
    job = json.loads((FORMAT_1_DIRECTORY / "manifest.json").read_text())["jobs"][0]
    hashes = Dataset.hashes.func
    monkeypatch.setattr(Dataset, "hashes", property(lambda self: hashes(self) | {"prompts_hash": job["prompts_hash"]}))
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "release")


def test_release_0_1_0_results_extend_and_pool_without_later_settings(release_directory, tmp_path):
    before = load(release_directory)
    run_and_load(tmp_path / "new", "model=sim strategy=cot limit=3 seed=1")
    pooled = load(release_directory, tmp_path / "new")
    extended = run_and_load(release_directory, "model=sim strategy=cot limit=3 seed=1")
    for results in (pooled, extended):
        assert dict(results.summary[["name", "seeds"]].to_numpy()) == {"cot": 2, "bfs": 1}
        assert len(results.calls) == len(before.calls) + 3
    assert sorted(map(str, get_episode_contents(extended).values())) == sorted(
        map(str, get_episode_contents(pooled).values())
    )
    other = run_and_load(release_directory, "model=sim strategy=cot limit=3 model.top_p=0.5")
    assert sorted(other.summary.seeds) == [1, 1, 2]


def test_episodes_with_other_prompts_are_reported_separately_until_rerun(tmp_path, capsys):
    out = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "out")
    assert sorted(run_and_load(out, "model=sim strategy=cot limit=4").episodes.groupby("group").size()) == [3, 4]
    assert "other prompts for game24" in capsys.readouterr().err
    assert run_and_load(out, "model=sim strategy=cot,bfs strategy.beam_width=1 limit=4").summary.group.nunique() == 1


def test_release_0_1_0_cache_reproduces_its_results(tmp_path):
    release = shutil.copytree(Path(__file__).with_name("release_0_1_0"), tmp_path / "release")
    with Loopback(lambda prompt, rng: "Answer: 1 + 1") as server:
        jobs = [
            *get_server_overrides(server),
            "model.cache_as=sample",
            "strategy=io,cot_sc",
            "strategy.samples=3",
            "limit=3",
        ]
        results = run_and_load(tmp_path / "out", " ".join([*jobs, f"cache_dir={release / 'cache'}"]))
    assert server.completions == 2 * 3  # for the third puzzle alone
    before = load(release / "out")
    columns = ["strategy", "example_id", "answer", "score", "completions", "completion_tokens"]
    assert (
        results.episodes.query("episode < 4")[columns].to_numpy().tolist()
        == before.episodes[columns].to_numpy().tolist()
    )
    assert list(map(list, results.calls_of(0, 1, 2, 3).replies)) == list(map(list, before.calls.replies))


def test_columns_that_release_0_1_0_lacks_are_empty():
    results = load(FORMAT_1_DIRECTORY)
    assert results.calls.reasoning.isna().all() and results.episodes.question.isna().all()
    assert results.read("nodes", columns=["truncated"]).truncated.isna().sum() == len(results.nodes)


def test_loaded_results_are_unaffected_by_a_later_run(tmp_path):
    with Loopback(lambda prompt, rng: "Answer: 1 + 1") as server:
        jobs = " ".join([*get_server_overrides(server), "strategy=cot limit=1 cache_dir=null"])
        first = run_and_load(tmp_path, jobs)
        unpickled = pickle.loads(pickle.dumps(first))
        assert len(unpickled.nodes_of(0)) == 2
        server.generate = lambda prompt, rng: "Answer: 2 + 2"
        second = run_and_load(tmp_path, jobs)
    assert [results.calls.replies[0][0] for results in (first, second)] == ["Answer: 1 + 1", "Answer: 2 + 2"]
    with pytest.raises(UserError, match="later command has replaced"):
        unpickled.calls_of(0)


def test_a_rerun_that_mostly_fails_returns_its_own_rows(tmp_path):
    with Loopback(generate_completion) as server:
        jobs = [*get_server_overrides(server), "strategy=cot", "limit=3", "cache_dir=null", "model.retries=0"]
        before = run_and_load(tmp_path, " ".join(jobs))
        server.error = lambda number, body: 500 if number > 4 else None
        assert tot_bench.run(*jobs, out=tmp_path).episodes.score.count() == 1
    pd.testing.assert_frame_equal(load(tmp_path).episodes, before.episodes)


def test_kill_during_commit_loses_and_mixes_no_results(tmp_path, monkeypatch):
    run_and_load(tmp_path, "model=sim strategy=cot limit=2")
    with monkeypatch.context() as patch:
        patch.setattr("tot_bench.runner.output._finish_commit", lambda out: None)
        with pytest.raises(UserError, match="is replacing the results"):
            run_and_load(tmp_path, "model=sim strategy=cot limit=2 seed=1")
    (tmp_path / ".moving-in/nodes.parquet").replace(tmp_path / "nodes.parquet")
    assert len(get_episode_contents(run_and_load(tmp_path, "model=sim strategy=cot limit=2 seed=2"))) == 6
