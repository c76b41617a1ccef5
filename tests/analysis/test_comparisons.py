import numpy as np
import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.comparisons import compare
from tot_bench.analysis.summary import ScoreMatrix
from tot_bench.core import UserError
from tot_bench.report.findings import build_findings
from tot_bench.report.results import load


def build_episodes(seeds=1, **arms):
    rows = [(arm, example, score) for arm, scores in arms.items() for example, score in enumerate(scores)]
    return pd.DataFrame(rows * seeds, columns=["config", "example_id", "score"])


def compare_a_with_b(table, **options):
    return compare(table, [("a", "b")], **options).iloc[0]


def test_paired_test_detects_a_difference_despite_overlapping_intervals():
    row = compare_a_with_b(build_episodes(a=[1] * 56 + [0] * 44, b=[1] * 50 + [0] * 50))
    assert (row["difference"], row["wins"], row["losses"], row["p"]) == pytest.approx((0.06, 6, 0, 2 / 2**6))
    assert row["distinguishable"] and row["examples_needed"] is None


def test_repeated_seeds_add_no_evidence():
    arms = {"a": [1, 1, 1, 0], "b": [0, 0, 0, 0]}
    pd.testing.assert_series_equal(
        compare_a_with_b(build_episodes(seeds=30, **arms)), compare_a_with_b(build_episodes(**arms))
    )
    assert not compare_a_with_b(build_episodes(seeds=30, **arms))["distinguishable"]


def test_unequal_seed_counts_do_not_cause_a_false_positive():
    """One seed at the same rate of 5% solves none of 20 examples a third of the time."""
    solved_once = pd.concat([build_episodes(a=[1] * 20), build_episodes(seeds=19, a=[0] * 20)])
    row = compare_a_with_b(pd.concat([solved_once, build_episodes(b=[0] * 20)]))
    assert (row["wins"], row["losses"]) == (20, 0) and row["p"] > 0.5 and row["low"] < 0
    assert compare_a_with_b(pd.concat([solved_once, build_episodes(seeds=20, b=[0] * 20)]))["distinguishable"]
    clear = compare_a_with_b(pd.concat([build_episodes(seeds=20, a=[1] * 8 + [0] * 12), build_episodes(b=[0] * 20)]))
    assert clear["distinguishable"] and clear["p"] == pytest.approx(2 / 2**8) and clear["low"] > 0


def test_arm_with_one_easy_example_is_not_best():
    scores = ScoreMatrix.from_episodes(build_episodes(tried=[1], good=[1, 1, 0], poor=[1, 0, 0]), "config")
    assert scores.find_best_arm(["tried", "poor", "good"]) == "good"


def test_small_consistent_gain_in_partial_credit_is_significant():
    base = np.linspace(0.5, 0.9, 20)
    assert compare_a_with_b(build_episodes(a=base + 0.02, b=base))["distinguishable"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"metric": "coherence"}, "no column 'coherence'"),
        ({"config": "a"}, {}, "No episode has config='b'"),
        ({"score": 7.0}, {}, "outside"),
        ({"verify": [True, False, True, True]}, {}, "'a' covers episodes that differ in verify"),
    ],
)
def test_invalid_comparison_raises(change, options, message):
    with pytest.raises(UserError, match=message):
        compare_a_with_b(build_episodes(a=[1, 0], b=[0, 0]).assign(**change), **options)


def test_required_examples_are_a_range_and_holm_is_more_conservative():
    arms = {"a": [1] * 8 + [0] * 32, "b": [0] * 8 + [1] * 3 + [0] * 29, "c": [0] * 40}
    table = compare(build_episodes(**arms), [("a", "b"), ("a", "c"), ("b", "c")])
    assert table["examples_needed"][0] == "51 to 1,100"
    assert table["p_holm"][1] == pytest.approx(3 * 2 / 2**8) and table["p_corrected"][1] < table["p_holm"][1]


def test_only_shared_examples_are_compared(tmp_path):
    row = compare_a_with_b(build_episodes(a=[1, 0, 1, 1], b=[0, 0]))
    assert (row["examples"], row["mean_a"], row["mean_b"]) == (2, 0.5, 0)
    analysis = Analysis(load(copy_results(FORMAT_1_DIRECTORY, tmp_path / "run", example_id=list("abcdef"))))
    (row,) = analysis.comparisons.itertuples()
    assert row.verdict == "no shared examples" and np.isnan([row.difference, row.low, row.p_corrected]).all()
    text = " ".join(build_findings(analysis))
    assert "significance is not tested" in text and "highest" not in text and "exceeds" not in text


def test_comparisons_are_independent_of_other_groups(tmp_path):
    results = run_and_load(
        tmp_path / "a",
        "model=sim limit=6 budget.nodes=15 strategy=cot,dfs strategy.prune=true,false task.verify=true,false",
    )
    alone = Analysis(results)
    table = alone.comparisons
    best_pairs = table[table["kind"] == "leader"]
    assert (
        len(best_pairs) == 4
        and (best_pairs["a_group"] == best_pairs["b_group"]).all()
        and (best_pairs["difference"] >= 0).all()
    )
    assert table["setting"].value_counts().to_dict() == {"verify": 3, "strategy.prune": 2}

    run_and_load(tmp_path / "b", "model=sim limit=3 task=sorting strategy=io,cot")
    together = Analysis(load(tmp_path / "a", tmp_path / "b"))
    for name, keys in (("comparisons", ["a", "b"]), ("equal_spend", ["config", "unit", "budget", "series"])):
        before, after = (
            getattr(analysis, name).set_index(keys)[["low", "high", "p_corrected"]] for analysis in (alone, together)
        )
        pd.testing.assert_frame_equal(before, after.loc[before.index])


def test_crossword_ablation_with_16_wins_and_no_loss_is_significant(tmp_path, paper_dir):
    table = Analysis(run_and_load(tmp_path, f"experiment=paper_crosswords paper_dir={paper_dir}")).comparisons
    (row,) = table.query("wins == 16 and losses == 0").itertuples()
    assert row.distinguishable and row.low > 0 and row.p_corrected < 0.001
