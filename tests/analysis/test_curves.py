from itertools import combinations, permutations
from math import comb

import numpy as np
import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load
from game24_chat import generate_completion
from loopback import Loopback

from tot_bench.analysis import sample_curves
from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.compute_matched import choose_budgets, select_points_within_budgets
from tot_bench.analysis.curves import Curves
from tot_bench.report.results import load

PRICED = "+model.price.input=1 +model.price.output=2"
USAGE_COLUMNS = ["tokens", "completion_tokens", "cost_usd", "nodes_visited", "completions"]


def compute_curve_points(results):
    return Analysis(results).curves


@pytest.mark.parametrize(
    "search",
    [
        "strategy=dfs,best_first,mcts,lats,lean limit=5",
        "strategy=dfs task.verify=false limit=5",
        "strategy=dfs task=crosswords limit=2",
    ],
)
def test_anytime_point_equals_a_real_run_with_that_budget(tmp_path, search):
    columns = ["score", "score_low", "score_high", "nodes_visited", "tokens"]
    results = run_and_load(tmp_path, f"model=sim budget.nodes=3,22,45 {search}")
    by_series = compute_curve_points(results).groupby("series")
    assert set(by_series.groups) == set(results.episodes["strategy"])
    for series, points in by_series:
        runs = points[points["kind"] == "run"]
        assert "anytime" in set(points["kind"]), series
        longest = points[points["name"].str.endswith("=45")].set_index(["kind", "budget"])
        for budget, (_, real) in zip((3, 22), runs.head(2).iterrows(), strict=True):
            predicted = longest.loc["anytime", budget] if ("anytime", budget) in longest.index else runs.iloc[-1]
            assert predicted[columns].tolist() == pytest.approx(real[columns].tolist()), (series, budget)
        assert runs["score"].nunique() > 1, series


def test_non_anytime_search_has_only_its_final_point(tmp_path):
    run_and_load(tmp_path / "run", "model=sim limit=1 strategy=bfs strategy.beam_width=1,2,3,5")
    points = compute_curve_points(load(copy_results(tmp_path / "run", tmp_path / "scored", score=[0.5, 0.2, 0.5, 0.7])))
    assert set(points["kind"]) == {"run", "oracle"}
    runs = points[points["kind"] == "run"]
    assert runs["tokens"].is_monotonic_increasing and runs["pareto_tokens"].tolist() == [True, False, False, True]


def find_vote_winner(answers, weights):
    """Return the index of the sample that `cot_sc` submits."""
    voters = [index for index, answer in enumerate(answers) if answer != sample_curves.NO_ANSWER]
    totals = {index: sum(weights[other] for other in voters if answers[other] == answers[index]) for index in voters}
    return max(totals, key=totals.get, default=0)


@pytest.mark.parametrize("weighted", [False, True])
def test_vote_accuracy_is_the_mean_over_all_ordered_subsets(weighted):
    rng = np.random.default_rng(0)
    answers, sizes = rng.integers(-1, 3, (12, 5)), range(1, 6)
    grades, weights = (answers == 1) * 1.0, rng.integers(0, 3, (12, 5)) / 2 if weighted else np.ones((12, 5))
    expected = [
        [np.mean([g[o[find_vote_winner(a[o], w[o])]] for o in map(list, permutations(range(5), k))]) for k in sizes]
        for g, a, w in zip(grades, answers, weights, strict=True)
    ]
    assert sample_curves.compute_vote_accuracy(grades, answers, weights, np.array(sizes)) == pytest.approx(
        np.array(expected)
    )


def test_sampled_vote_accuracy_is_close_to_exact():
    answers, ks = np.array([[7] * 18 + [3] * 12]), np.array([1, 3, 9, 30])
    exact = [sum(comb(18, r) * comb(12, k - r) for r in range(k // 2 + 1, k + 1)) / comb(30, k) for k in ks.tolist()]
    assert sample_curves.compute_vote_accuracy((answers == 7) * 1.0, answers, np.ones((1, 30)), ks)[0] == pytest.approx(
        exact, abs=0.01
    )


def test_pass_at_k_and_best_by_score_are_means_over_subsets():
    rng, ks = np.random.default_rng(0), np.arange(1, 7)
    grades, scores = rng.random((5, 6)), rng.integers(0, 3, (5, 6)) / 2
    best, picked = sample_curves.compute_pass_at_k(grades, ks), sample_curves.compute_best_of_k(grades, scores, ks)
    for row, (row_grades, row_scores) in enumerate(zip(grades, scores, strict=True)):
        chosen = [list(map(list, combinations(range(6), k))) for k in ks]
        assert best[row] == pytest.approx([np.mean([row_grades[s].max() for s in sets]) for sets in chosen])
        tops = [np.mean([row_grades[s][row_scores[s] == row_scores[s].max()].mean() for s in sets]) for sets in chosen]
        assert picked[row] == pytest.approx(tops)


def test_one_run_gives_four_curves_with_separate_costs(tmp_path):
    results = run_and_load(
        tmp_path, f"model=sim limit=10 task=qa strategy=best_of_k strategy.samples=16 seed=0,1 {PRICED}"
    )
    points, means = (
        compute_curve_points(results).set_index(["kind", "budget"]),
        results.episodes.mean(numeric_only=True),
    )
    incorrect = (16 * (1 - results.episodes["mean_sample_score"])).round().astype(int)
    for k in (1, 2, 5, 8):
        assert points["score"]["pass@k", k] == pytest.approx(1 - np.mean([comb(w, k) for w in incorrect]) / comb(16, k))
    for kind in ("majority", "weighted vote", "best by score"):
        assert points["score"][kind, 1] == pytest.approx(means["mean_sample_score"])
    evaluator_tokens = means["evaluator_prompt_tokens"] + means["evaluator_completion_tokens"]
    assert points["tokens"]["weighted vote", 16] == pytest.approx(means["tokens"])
    assert (
        points["tokens"]["majority", 16]
        == points["tokens"]["pass@k", 16]
        == pytest.approx(means["tokens"] - evaluator_tokens)
    )
    assert points["cost_usd"]["majority", 16] == pytest.approx(means["cost_usd"] - means["evaluator_cost_usd"])
    assert not points.loc["pass@k"][["ranked", "pareto_tokens"]].any(axis=None)


def test_largest_vote_supersedes_smaller_votes_and_identical_cot_samples(tmp_path):
    results = run_and_load(tmp_path, f"model=sim limit=10 task=qa strategy=cot,cot_sc strategy.samples=3,20 {PRICED}")
    points = compute_curve_points(results)
    assert set(points["series"]) == {"cot", "cot_sc", "cot, pass@k"}
    line = points.query("series == 'cot_sc' and on_line").sort_values("tokens")
    assert line["nodes_visited"].tolist() == pytest.approx(list(range(1, 21))) and line["kind"].iloc[-1] == "run"
    short = points.query("name == 'cot_sc samples=3' and kind == 'run'").iloc[0]
    assert not short["ranked"] and line[USAGE_COLUMNS].iloc[2].tolist() == pytest.approx(
        short[USAGE_COLUMNS].tolist(), rel=0.05
    )


def test_early_stopping_vote_has_no_majority_curve(tmp_path):
    points = compute_curve_points(
        run_and_load(tmp_path / "a", "model=sim limit=4 strategy=cot_sc strategy.samples=3 strategy.stop=beta")
    )
    assert set(points["kind"]) == {"run", "oracle"}
    assert "majority" not in set(
        compute_curve_points(run_and_load(tmp_path / "b", "model=sim limit=4 strategy=quorum"))["kind"]
    )


def test_results_without_answer_groups_have_no_majority_curve(tmp_path):
    run_and_load(tmp_path, "model=sim limit=4 strategy=cot_sc task.verify=false")
    nodes = pd.read_parquet(tmp_path / "nodes.parquet")
    nodes.drop(columns=["answer_group", "spent_completion_tokens"]).to_parquet(tmp_path / "nodes.parquet")
    assert set(compute_curve_points(load(tmp_path))["kind"]) == {"run", "oracle", "anytime", "pass@k"}
    assert len(Analysis(load(FORMAT_1_DIRECTORY)).winners)


@pytest.mark.parametrize("quirks", [set(), {"ignores_n"}])
def test_first_sample_cost_matches_a_single_sample_run(tmp_path, quirks):
    with Loopback(
        lambda prompt, rng: "Hm. " * (len(prompt) % 7) + generate_completion(prompt, rng), quirks=quirks
    ) as server:
        served = f"model=openai model.name=x model.base_url={server.url} {PRICED} cache_dir={tmp_path}/cache"
        summary = run_and_load(tmp_path / "out", f"limit=6 strategy=cot strategy.samples=1,12 {served}").summary
    single, sampled = (summary[USAGE_COLUMNS].iloc[index].tolist() for index in (0, 1))
    assert sampled == pytest.approx(single, rel=0.15)
    assert summary["oracle_tokens"][1] == pytest.approx(single[0] + 11 * single[1], rel=0.15)


def build_points(rows):
    points = pd.DataFrame(rows, columns=["config", "kind", "tokens", "score_least"])
    return points.assign(series="s", examples_reached=100, point=points.index, is_swept=False)


def test_best_run_within_each_budget_is_selected():
    points = build_points([("a", "run", 5, 0.5), ("b", "run", 9, 0.4), ("c", "run", 11, 0.6), ("d", "run", 32, 0.7)])
    cells = select_points_within_budgets(points, "tokens", [1, 8, 10, 11, 30, 50])
    assert cells[["budget", "spent", "stops_short"]].to_numpy().tolist() == [
        [8, 5, False],
        [10, 5, False],
        [11, 11, False],
        [30, 11, False],
        [50, 32, True],
    ]


def test_long_run_prefix_and_decreasing_curve_do_not_hide_a_better_point():
    rows = [("short", "run", 935, 0.38), *(("long", "anytime", *point) for point in [(990, 0.12), (1_900, 0.5)])]
    rows += [("long", "anytime", 2_900, 0.45), ("long", "run", 4_000, 0.7), ("long", "anytime", 4_000, 0.7)]
    cells = select_points_within_budgets(build_points(rows), "tokens", [1_000, 2_000, 3_000])
    assert cells[["spent", "score_least"]].to_numpy().tolist() == [[935, 0.38], [1_900, 0.5], [1_900, 0.5]]
    assert select_points_within_budgets(build_points(rows), "tokens", [5_000])["kind"].item() == "run"


def test_subset_mean_counts_as_multiple_trials(tmp_path):
    results = run_and_load(tmp_path, "model=sim limit=3 task=qa strategy=cot_sc strategy.samples=4 seed=0,1")
    curves = Curves(results, results.summary)
    line = curves.points.query("on_line and ranked").sort_values("tokens")
    assert curves.get_point_scores(set(line["point"])).trials[line["point"]].tolist() == pytest.approx([8, 4, 8 / 3, 2])


@pytest.mark.parametrize(("min_usage", "max_usage"), [(1, 1), (0.0004, 0.02), (70, 5_000), (300, 1.1e6), (1, 1e12)])
def test_budgets_are_few_and_cover_the_maximum_usage(min_usage, max_usage):
    budgets = choose_budgets(pd.Series([0, min_usage, max_usage]))
    assert (
        len(budgets) <= 7
        and budgets[0] >= min_usage
        and budgets[-1] >= max_usage
        and all(budget < max_usage for budget in budgets[:-1])
    )
