"""Missing episodes must not bias scores or comparisons."""

import numpy as np
import pytest
from analysis.runs import copy_results, run_and_load
from game24_chat import generate_completion
from loopback import Loopback

from tot_bench.analysis.analysis import Analysis
from tot_bench.report.findings import build_findings
from tot_bench.report.results import load
from tot_bench.report.tables import build_tables


@pytest.fixture(scope="module")
def complete_results(tmp_path_factory):
    return run_and_load(tmp_path_factory.mktemp("whole"), "model=sim limit=40 strategy=cot_sc,bfs")


def analyze_with_missing(complete_results, directory, is_missing, stop_reason, **columns):
    """Analyze a copy of the results in which the `is_missing` episodes ended with `stop_reason` and no grade."""
    episodes = complete_results.episodes
    blanked = {name: episodes[name].astype(object).mask(is_missing, None).tolist() for name in ("score", "solved")}
    stops = episodes["stop_reason"].mask(is_missing, stop_reason).tolist()
    return Analysis(load(copy_results(complete_results.folders[0], directory, stop_reason=stops, **blanked, **columns)))


def test_cost_limited_interval_covers_the_unlimited_score(tmp_path):
    with Loopback(generate_completion) as server:
        job = f"strategy=lean limit=24 budget.nodes=12 model=openai model.name=x model.base_url={server.url}"
        job += " model.price={input:30,output:60} model.max_tokens=200"
        expected_row = run_and_load(tmp_path / "whole", f"{job} cache_dir={tmp_path}/cache").summary.iloc[0]
        for fraction in (0.5, 0.8):
            cost_limit = f"max_usd={fraction * 24 * expected_row['cost_usd']:.3f}"
            limited = run_and_load(
                tmp_path / f"{fraction}", f"{job} {cost_limit} cache_dir={tmp_path}/cache{fraction}"
            ).summary.iloc[0]
            assert limited["unfinished_episodes"] and limited["examples"]
            assert limited["score_low"] <= expected_row["score"] <= limited["score_high"]


def test_errors_on_hard_questions_do_not_change_the_best_config(tmp_path, complete_results):
    episodes, expected_row = complete_results.episodes, complete_results.summary.set_index("name")["score"]
    analysis = analyze_with_missing(
        complete_results, tmp_path / "run", (episodes["name"] == "cot_sc") & (episodes["score"] == 0), "error"
    )
    row = analysis.summary.set_index("name").loc["cot_sc"]
    assert expected_row["cot_sc"] < expected_row["bfs"] and analysis.leaders["name"].item() == "bfs"
    assert np.isnan(row["score"]) and [row["score_least"], row["score_most"]] == pytest.approx(
        [expected_row["cot_sc"], 1]
    )
    assert not analysis.comparisons["distinguishable"].any() and not analysis.winners["distinguishable"].any()
    assert not (analysis.winners["difference"] < 0).any() and " wins" not in " ".join(build_findings(analysis))

    bounds, counted = f"{100 * expected_row['cot_sc']:.1f} to 100.0", f"{row['examples']} of 40"
    assert f"leave the ranking undetermined: cot_sc scores {bounds}%" in build_findings(analysis)[0]
    tables = {table.name: table.frame for table in build_tables(analysis)}
    assert tables["summary"]["Accuracy, %"][0].startswith(bounds)
    assert all("Examples" in frame for frame in tables.values())
    assert {tables[name]["Examples"][0] for name in ("summary", "equal_tokens", "failures")} == {counted}


def test_difference_robust_to_missing_episodes_is_significant(tmp_path, complete_results):
    analysis = analyze_with_missing(
        complete_results, tmp_path / "run", complete_results.episodes["episode"].isin([0, 3]), "error"
    )
    (row,) = analysis.comparisons.itertuples()
    (expected_row,) = Analysis(complete_results).comparisons.itertuples()
    assert row.distinguishable and row.missing == 2 and row.difference <= expected_row.difference <= row.high
    assert analysis.summary["score"].between(analysis.summary["score_least"], analysis.summary["score_most"]).all()


def test_unreached_examples_do_not_widen_the_bounds(tmp_path, complete_results):
    episodes = complete_results.episodes
    is_unreached = episodes["episode"] >= 60
    analysis = analyze_with_missing(
        complete_results,
        tmp_path / "run",
        is_unreached,
        "unfinished",
        completions=episodes["completions"].mask(is_unreached, 0).tolist(),
    )
    expected = episodes[~is_unreached].groupby("name", sort=False)["score"].mean()
    assert analysis.summary["score"].tolist() == pytest.approx(expected.tolist())
    assert set(analysis.summary["examples_reached"]) == set(analysis.comparisons["examples"]) == {30}


def test_best_config_is_selected_on_shared_examples(tmp_path, complete_results):
    """cot_sc, which is the weaker, runs only on two examples that both solve and one that only bfs does."""
    table = complete_results.episodes.pivot(index="example_id", columns="name", values="score")
    easy = [*table.query("cot_sc == 1 and bfs == 1").index, table.query("cot_sc == 0 and bfs == 1").index[0]]
    results = load(complete_results.folders[0])
    episodes = results.episodes
    hard = episodes["example_id"].isin(table.query("bfs == 1").index.difference(easy))
    results.episodes = episodes[episodes["example_id"].isin(easy) | ((episodes["name"] == "bfs") & ~hard)]
    analysis = Analysis(results)
    assert analysis.summary["score"].idxmax() == 0 and analysis.leaders["name"].item() == "bfs"
    assert "highest accuracy on shared examples" in build_findings(analysis)[0]
