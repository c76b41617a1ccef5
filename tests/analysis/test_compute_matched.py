import json
import random

import numpy as np
import pytest
from analysis.runs import copy_results, run_and_load

from tot_bench.analysis.analysis import Analysis
from tot_bench.report.findings import build_findings
from tot_bench.report.formatting import format_amount, format_percent
from tot_bench.report.page import build_chart_data
from tot_bench.report.results import load
from tot_bench.report.tables import build_tables

AUTOTTS = "task=autotts task.benchmark=aime24 model=pool limit=null model.thinking_tokens=4000,null"


def generate_sweep(seed):
    rng = random.Random(seed)

    def choose_values(*values):
        return ",".join(map(str, rng.sample(values, rng.randint(2, 3))))

    sweeps = [
        f"task=qa strategy=best_of_k strategy.samples=8 strategy.verdicts={choose_values(1, 2, 5, 9)}",
        f"task=qa strategy=cot,cot_sc strategy.samples=9 model.max_tokens={choose_values(20, 60, 200, 900)}",
        f"strategy=io,bfs strategy.beam_width={choose_values(1, 2, 3, 5)} model.judge_error=0.4",
        f"strategy=dfs,best_first budget.nodes=20 strategy.verdicts={choose_values(1, 2, 4, 6)}",
        f"task=qa strategy=cot_sc,best_of_k strategy.samples={choose_values(2, 3, 7, 12)}",
        f"strategy=lean budget.nodes={choose_values(4, 9, 15, 30)}",
    ]
    return f"model=sim limit={rng.randint(4, 8)} seed={seed} {sweeps[seed % len(sweeps)]}"


def assert_winners_are_best(analysis):
    """Assert that no point of any curve within a budget scores higher than that budget's winner."""
    points = analysis.curves.query("ranked")
    assert len(analysis.winners)
    for unit, winners in analysis.winners.groupby("unit"):
        assert winners["score"].round(9).is_monotonic_increasing
        for winner in winners.itertuples():
            values = points["score"][points[unit] <= winner.budget]
            assert values.max() <= winner.score + 1e-9 and winner.spent <= winner.budget + 1e-9


@pytest.mark.parametrize("seed", range(12))
def test_winner_is_best_and_findings_table_and_chart_agree(tmp_path, seed):
    analysis = Analysis(run_and_load(tmp_path, generate_sweep(seed)))
    assert_winners_are_best(analysis)
    text = " ".join(build_findings(analysis))
    assert analysis.best_points["name"].item().split()[0].rstrip(",") in text.partition("%")[0]
    table = next(table.frame for table in build_tables(analysis) if table.name == "winners")
    (chart,) = build_chart_data(analysis).values()
    plotted = {
        point
        for series in chart["series"]
        for point in zip(series["points"]["tokens"], series["points"]["score"], strict=True)
    }
    for winner, row in zip(analysis.winners.query("unit == 'tokens'").itertuples(), table.iloc, strict=True):
        assert row["Best"] == winner.name + "*" * (winner.kind != "run")
        assert row["Accuracy, %"].startswith(format_percent(winner.score))
        assert winner.score == 0 or (winner.spent, winner.score) in plotted
        prefix = f"Within {format_amount(winner.budget)} tokens per episode, "
        if prefix in text:
            sentence = text.partition(prefix)[2].partition("%")[0]
            assert winner.name in sentence and sentence.endswith(f"scores {format_percent(winner.score)}")


@pytest.mark.parametrize(
    "sweep",
    [
        "task.model_size=1.7B,8B strategy=cot_sc",
        "task.model_size=8B strategy=cot_sc",
        "task.model_size=8B strategy=cot",
    ],
)
def test_each_reasoning_budget_has_its_own_curve(tmp_path, shared_dir, sweep):
    analysis = Analysis(
        run_and_load(tmp_path, f"{AUTOTTS} pool_dir={shared_dir}/pools/autotts strategy.samples=32 {sweep}")
    )
    assert_winners_are_best(analysis)
    winner = analysis.winners.query("unit == 'tokens' and budget == 100_000").iloc[0]
    assert winner["score"] > 0.78 and "4000" not in winner["name"]
    assert analysis.curves.query("kind == 'majority'")["config"].nunique() == len(analysis.summary)


def test_significance_is_corrected_for_unselected_configurations(tmp_path):
    """Eight wins and no loss are significant for one pair, but not for the best of twelve that score 50% by chance."""
    widths = ",".join(map(str, range(1, 13)))
    episodes = run_and_load(
        tmp_path / "run", f"model=sim limit=20 budget.nodes=1 strategy=io,bfs strategy.beam_width={widths}"
    ).episodes
    scores = np.random.default_rng(0).integers(0, 2, len(episodes)).astype(float)
    index = episodes.groupby("config").cumcount()
    scores = np.where(episodes["strategy"] == "io", index < 8, scores)
    scores = np.where(episodes["strategy.beam_width"] == 12, index < 16, scores)
    tokens = [10 + int(width) for width in episodes["strategy.beam_width"].fillna(0)]
    directory = copy_results(
        tmp_path / "run", tmp_path / "scored", score=list(scores), prompt_tokens=tokens, completion_tokens=0
    )
    winner = Analysis(load(directory)).winners.query("unit == 'tokens'").iloc[-1]
    assert (winner["name"], winner["runner_up"], winner["difference"]) == ("bfs b=12", "io", 0.4)
    assert not winner["distinguishable"] and winner["low"] <= 0


def test_smaller_vote_wins_when_more_samples_lower_the_score(tmp_path):
    """The correct answer is in the minority, and the run of one sample is a point on the curve of the run of 15."""
    row = {"question": "Question", "answer": "1", "samples": ["Answer: 1"] * 6 + ["Answer: 2"] * 9}
    (tmp_path / "pool.jsonl").write_text(json.dumps(row))
    sweep = "model=pool strategy=cot_sc strategy.samples=1,15 strategy.stop=none,lead strategy.lead=15"
    analysis = Analysis(run_and_load(tmp_path / "out", f"task=qa task.data={tmp_path}/pool.jsonl {sweep}"))
    assert analysis.winners.query("unit == 'tokens'")["score"].iloc[-1] == pytest.approx(0.4, abs=0.005)
