"""Tests for FLOPs and latency in curves and reports, and for the single best result of a report."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from analysis.runs import copy_results, run_and_load

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.compute_matched import compare_series
from tot_bench.analysis.summary import ESTIMATE_COLUMNS, ScoreMatrix
from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.report.budget_tables import build_winners_table
from tot_bench.report.chart_data import build_chart_data
from tot_bench.report.figures import iter_plots, use_figure_style
from tot_bench.report.findings import build_findings
from tot_bench.report.results import load
from tot_bench.report.tables import build_summary_table

LENGTHS = [100, 200, 400, 900]


def run_pool(directory, overrides, answers="1112", rewards=(None,) * 4):
    samples = [
        {"text": f"Answer: {answer}", "tokens": length, "reward": reward}
        for answer, length, reward in zip(answers, LENGTHS, rewards, strict=True)
    ]
    rows = [{"question": f"Question {index}", "answer": "1", "samples": samples} for index in range(3)]
    (directory / "pool.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return run_and_load(directory / "out", f"task=qa task.data={directory}/pool.jsonl model=pool {overrides}")


@pytest.fixture(scope="module")
def vote(tmp_path_factory):
    overrides = "strategy=cot,cot_sc strategy.samples=4 model.active_parameters=1e9"
    return run_pool(tmp_path_factory.mktemp("vote"), overrides)


def test_vote_of_k_has_the_flops_of_k_samples_and_the_latency_of_the_longest(vote):
    points = Analysis(vote).curves
    prompt_tokens = vote.episodes["prompt_tokens"].mean()
    line = points.query("series == 'cot_sc' and on_line").sort_values("tokens")
    assert line["flops"].tolist() == pytest.approx([2e9 * (prompt_tokens + 400 * k) for k in range(1, 5)])
    longest = [np.mean(list(map(max, combinations(LENGTHS, k)))) for k in range(1, 5)]
    assert line["sequential_tokens"].tolist() == pytest.approx(longest)
    assert line["latency_seconds"].isna().all()
    single = vote.summary.set_index("strategy").loc["cot"]
    assert single[["flops", "sequential_tokens"]].tolist() == pytest.approx([2e9 * (prompt_tokens + 400), 400])


def test_vote_keeps_its_curve_in_a_sweep_with_a_named_model(tmp_path):
    overrides = "task=qa limit=3 strategy=cot_sc,cascade strategy.samples=4 model=sim models.large=sim"
    points = Analysis(run_and_load(tmp_path, overrides)).curves.query("kind == 'majority'")
    assert points["budget"].tolist() == [1, 2, 3] and set(points["series"]) == {"cot_sc"}


def test_only_scored_points_are_charged_for_a_larger_evaluator(tmp_path):
    models = "model=sim model.active_parameters=1e9 evaluator=sim evaluator.active_parameters=5e9"
    results = run_and_load(tmp_path, f"task=qa limit=3 strategy=best_of_k strategy.samples=6 {models}")
    points, means = Analysis(results).curves.set_index(["kind", "budget"]), results.episodes.mean(numeric_only=True)
    assert points["flops"]["pass@k", 6] == pytest.approx(2e9 * points["tokens"]["pass@k", 6])
    for unit in ("flops", "sequential_tokens"):
        assert points[unit]["weighted vote", 6] == pytest.approx(means[unit])
        assert points[unit]["pass@k", 6] < means[unit]


def load_with_second_model(vote, directory, **columns):
    config = list(vote.episodes["config"] + "large")
    return load(*vote.folders, copy_results(vote.folders[0], directory, config=config, model="large", **columns))


def test_models_of_different_sizes_are_compared_by_flops(vote, tmp_path):
    sizes = {"flops": list(4 * vote.episodes["flops"]), "model.active_parameters": 4e9}
    analysis = Analysis(load_with_second_model(vote, tmp_path / "large", **sizes))
    text, (chart,) = " ".join(build_findings(analysis)), build_chart_data(analysis).values()
    assert "TFLOPs per episode" in text and "tokens per episode" not in text and "equal tokens" not in text
    assert {"Budget, TFLOPs", "Tokens", "Sequential tokens"} <= set(build_winners_table(analysis).frame)
    assert chart["units"][0]["name"] == "flops" and "not equal compute" in chart["units"][1]["note"]
    with use_figure_style():
        assert next(iter_plots(analysis)).name == "accuracy_flops"


def test_ranking_by_the_tokens_of_different_models_has_a_warning(vote, tmp_path):
    analysis = Analysis(load_with_second_model(vote, tmp_path / "large", flops=None))
    assert set(analysis.primary_units.values()) == {"tokens"}
    assert "tokens of different models" in " ".join(build_findings(analysis))
    assert "not equal compute" in build_winners_table(analysis).caption


def test_chance_level_is_shown_and_flops_of_one_model_get_no_figure(vote):
    results = load(*vote.folders)
    results.episodes["chance_score"] = 0.25
    analysis = Analysis(results)
    assert set(build_summary_table(analysis.summary).frame["Chance, %"]) == {"25.0"}
    with use_figure_style():
        plots = {plot.name: plot for plot in iter_plots(analysis)}
    assert "accuracy_sequential_tokens" in plots and "accuracy_flops" not in plots
    assert [line.get_ydata()[0] for line in plots["accuracy_tokens"].axes[0].lines if line.get_gid() == "chance"] == [
        25
    ]


def test_findings_table_and_chart_name_the_same_derived_point(tmp_path):
    """The correct answer is in the minority, so the curve at k=1 is above both votes that were run."""
    sweep = "strategy=cot_sc strategy.samples=4 strategy.stop=none,lead strategy.lead=4"
    analysis = Analysis(run_pool(tmp_path, sweep, answers="1222"))
    table, (chart,) = build_winners_table(analysis), build_chart_data(analysis).values()
    name, headline = table.frame["Best"].iloc[-1], build_findings(analysis)[0]
    assert name.endswith("k=1*") and chart["units"][0]["winners"][-1]["name"] == name
    assert f"the best result is {name}: 25.0%" in headline and "Of the configurations as run" in headline
    assert "* Not run" in headline and "* Not run" in table.caption
    assert table.frame["Significance"].iloc[-1] == "not significantly above cot_sc stop=lead"


def compare_peak_with_run(anchor_score):
    """Compare a run that solves nothing with a curve that solves everything at 60 tokens and `anchor_score` at 90."""
    grades = pd.DataFrame({0: 0.0, 1: 1.0, 2: (np.arange(20) < 20 * anchor_score) * 1.0})
    scores = ScoreMatrix(grades, grades, pd.Series(1.0, grades.columns))
    points = scores.describe()[["examples", "examples_reached", *ESTIMATE_COLUMNS]].assign(
        **{unit: [90, 60, 90] for unit in COMPUTE_UNITS},
        **{name: ["a", "b", "b"] for name in ("config", "series", "name")},
        **dict.fromkeys(["partial", "blind", "derived", "is_swept"], False),
        group="g",
        point=range(3),
        kind=["run", "anytime", "run"],
        budget=1,
    )
    (cells,) = compare_series(points, {"tokens": [100]}, lambda point_ids: scores.select_arms(sorted(point_ids)))
    return cells.set_index("series")


@pytest.mark.parametrize(("anchor_score", "is_significant"), [(0.1, False), (0.9, True)])
def test_peak_between_budgets_wins_but_is_significant_only_with_its_anchor(anchor_score, is_significant):
    cells = compare_peak_with_run(anchor_score)
    assert cells.loc["b", ["best", "spent", "score"]].tolist() == [True, 60, 1]
    assert cells["distinguishable"]["a"] == (cells["low"]["a"] > 0) == is_significant


def test_fixed_cost_of_other_completions_is_not_spread_over_k(vote, tmp_path):
    results = load(copy_results(vote.folders[0], tmp_path / "run", completions=9))
    assert set(Analysis(results).curves.query("ranked")["kind"]) == {"run", "anytime"}
