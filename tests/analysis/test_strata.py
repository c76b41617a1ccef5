"""Tests for difficulty bins, `task.group_by` strata and the compute-optimal curve."""

import json

import numpy as np
import pandas as pd
import pytest
from analysis.runs import run_and_load

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.compute_optimal import cross_validate_policies
from tot_bench.analysis.curves import ExampleCurves
from tot_bench.analysis.summary import ScoreMatrix
from tot_bench.report.figures import use_figure_style
from tot_bench.report.findings import build_findings
from tot_bench.report.series import assign_series_styles
from tot_bench.report.strata import iter_strata_tables
from tot_bench.report.strata_figures import plot_strata


def analyze_pool(directory, accuracies, overrides):
    """Replay 8 samples per question, each correct with its probability in `accuracies`. Incorrect answers agree."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "question": f"Question {index}",
            "answer": "1",
            "level": "high" if accuracy > 0.5 else "low",
            "samples": [f"Answer: {1 if rng.random() < accuracy else 2}" for _ in range(8)],
        }
        for index, accuracy in enumerate(accuracies)
    ]
    (directory / "pool.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = f"task=qa task.data={directory}/pool.jsonl model=pool limit=null"
    return Analysis(run_and_load(directory / "out", f"{task} strategy.samples=8 {overrides}"))


def test_equally_hard_questions_score_alike_in_every_bin_and_show_no_gain(tmp_path):
    """Bins from the scored samples, or from another seed's shuffle of them, would score about 20% and 70%."""
    analysis = analyze_pool(tmp_path, [0.5] * 300, "strategy=cot,cot_sc,quorum seed=0,1")
    (split,) = analysis.by_difficulty
    single = split.curves.query("kind == 'majority' and budget == 1").set_index("value")
    assert list(single.index) == ["hard", "medium", "easy"] and single["examples"].sum() == 300
    assert single["score"].tolist() == pytest.approx([0.5] * 3, abs=0.09)
    assert split.curves["budget"].max() == split.scored_samples == 4 and split.omitted == ["quorum"]
    assert not (split.compute_optimal["low"] > 0).any() and not split.winners["distinguishable"].any()
    assert "has no significant gain" in " ".join(build_findings(analysis))


def test_each_group_value_has_curves_winners_and_tests(tmp_path):
    """A vote helps where most samples are correct, and hurts where most are not."""
    analysis = analyze_pool(tmp_path, [0.25, 0.75] * 60, "strategy=cot,cot_sc task.group_by=level")
    (split,) = analysis.by_example_group
    runs = split.curves.query("kind == 'run' and series == 'cot_sc'").set_index("value")
    expected = (
        analysis.results.episodes.query("strategy == 'cot_sc'").groupby("group_level")[["score", "tokens"]].mean()
    )
    assert runs[["score", "tokens"]].to_numpy() == pytest.approx(expected.to_numpy())
    best = split.winners.drop_duplicates("value", keep="last").set_index("value")
    assert best["completions"]["low"] <= 2 and best["completions"]["high"] >= 5
    tables = {table.name: table.frame for table in iter_strata_tables(analysis)}
    assert {"level: high", "level: low", "pass@1: hard"} <= set(tables["strata_winners"]["Stratum"])
    assert set(tables["compute_optimal"]["Strata"]) == {"level", "pass@1"} and len(tables["strata_differences"])
    with use_figure_style():
        plots = {plot.name: len(plot.axes) for plot in plot_strata(analysis, assign_series_styles(analysis))}
    assert plots == {"accuracy_by_difficulty": 4, "accuracy_by_group": 3}


def cross_validate(probabilities, rng):
    """Return the row for binary grades drawn from `probabilities` (examples x methods), in three equal strata."""
    grades = pd.DataFrame((rng.random(probabilities.shape) < probabilities) * 1.0)
    points = pd.DataFrame({"point": grades.columns, "ranked": True, "blind": False, "partial": False})
    curves = ExampleCurves(points, ScoreMatrix(grades, grades, pd.Series()), {"tokens": 0 * grades + 1})
    return cross_validate_policies(curves, pd.Series(grades.index % 3), "tokens", [1]).iloc[0]


def test_compute_optimal_gain_is_zero_if_no_method_is_better_in_any_stratum():
    """Choosing and scoring on the same examples would show a gain of about 7 points."""
    rng, by_stratum = np.random.default_rng(0), np.tile([[0.2], [0.5], [0.8]], (20, 8))
    rows = pd.DataFrame([cross_validate(by_stratum, rng) for _ in range(40)])
    assert abs(rows["difference"].mean()) < 0.03 and not (rows["low"] > 0).any()


def test_compute_optimal_gain_is_found_if_each_stratum_has_its_own_best_method():
    row = cross_validate(np.tile(0.3 + 0.6 * np.eye(3), (60, 1)), np.random.default_rng(0))
    assert row["distinguishable"] and row["low"] < 0.4 < row["high"] and row["score"] == pytest.approx(0.9, abs=0.06)
