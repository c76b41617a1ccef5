import re

import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load
from game24_chat import generate_completion
from loopback import Loopback

from tot_bench.analysis.analysis import Analysis
from tot_bench.report.findings import build_findings
from tot_bench.report.formatting import format_amount, format_percent
from tot_bench.report.results import load
from tot_bench.report.tables import build_tables


def join_findings(results):
    return " ".join(build_findings(Analysis(results)))


def get_table(analysis, name):
    return next(table.frame for table in build_tables(analysis) if table.name == name)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    settings = "model=sim limit=30 strategy=io,bfs,lean strategy.beam_width=2,5"
    return Analysis(run_and_load(tmp_path_factory.mktemp("sweep"), settings))


def test_findings_report_significance_and_selection_bias(sweep):
    text = " ".join(build_findings(sweep))
    assert f"{sweep.leaders['name'].item()} has the highest accuracy" in text
    assert re.search(r"Its advantage over [^.]+ is statistically significant", text)
    assert re.search(r"Its difference from bfs b=5[^.]* is not statistically significant", text)
    assert "best of 4, its accuracy is biased upward" in text and "simulator can reverse a ranking" in text
    assert "cheaper" not in text  # thirty examples cannot show that a baseline is within five points


def test_findings_tables_and_curves_agree_at_each_budget(sweep):
    paragraph, cells = build_findings(sweep)[1], get_table(sweep, "equal_tokens").set_index("Configuration")
    winners = sweep.winners.query("unit == 'tokens'")
    assert paragraph.count("Within ") == 4 and "lean overtakes io at" in paragraph
    assert "and no baseline fits that budget" in paragraph and "io (run only up to" in paragraph
    for row, shown in zip(winners.itertuples(), get_table(sweep, "winners").to_dict("records"), strict=True):
        point = sweep.curves.set_index("point").loc[row.point]
        assert (point["score"], point["tokens"]) == (row.score, row.spent) and row.spent <= row.budget
        assert cells[f"≤ {format_amount(row.budget)}"][row.series] == f"{shown['Accuracy, %']} at {shown['Tokens']}"
        if f"Within {format_amount(row.budget)} tokens" in paragraph:
            assert f"{shown['Best']} scores {format_percent(row.score)}% for {format_amount(row.spent)}" in paragraph
    assert cells.loc["io"].iloc[-1].endswith("‡") and cells.loc["bfs"].iloc[1] == "–"


def test_cheaper_baseline_is_suggested_only_if_noninferior(tmp_path):
    episodes = run_and_load(tmp_path / "run", "model=sim limit=100 strategy=io,cot").episodes
    for losses, is_offered in ((0, True), (3, False)):
        is_lost = (episodes["strategy"] == "io") & (episodes["episode"] < 2 * losses)
        scores = (1 - (episodes["strategy"] == "io") / 100).mask(is_lost, 0)
        text = join_findings(load(copy_results(tmp_path / "run", tmp_path / str(losses), score=list(scores))))
        assert ("io is shown to be within 5 points of it, and cheaper: 99.0%" in text) == is_offered
        assert ("cheaper" in text) == is_offered


def test_no_advantage_is_claimed_over_a_partial_replay(tmp_path, sweep):
    unanswered = list((sweep.results.episodes["strategy"] == "io").astype(int))
    analysis = Analysis(load(copy_results(sweep.results.folders[0], tmp_path / "run", unanswered=unanswered)))
    text = " ".join(build_findings(analysis))
    assert "prevent a test against io †" in text and "excluding those marked †" in text
    assert not any(claim in text for claim in ("advantage over io", "exceeds io", "overtakes io", "lower bound"))
    assert set(analysis.comparisons.query("b_name == 'io †'")["verdict"]) == {"no verdict"}
    assert not analysis.equal_spend.query("series == 'io'")["distinguishable"].any()


def test_no_advantage_is_claimed_for_a_partial_replay(tmp_path, sweep):
    unanswered = list((sweep.results.episodes["strategy"] == "lean").astype(int))
    analysis = Analysis(load(copy_results(sweep.results.folders[0], tmp_path / "run", unanswered=unanswered)))
    text = " ".join(build_findings(analysis))
    assert analysis.leaders["name"].item() == "bfs b=5" and "Of those, lean † shows" in text
    assert not any(claim in text for claim in (" wins", "lean overtakes", "the best within"))


def test_findings_report_evaluator_ablation_and_exclude_random_baseline_from_ranking(tmp_path):
    analysis = Analysis(run_and_load(tmp_path, "model=sim,blind limit=8 strategy=lean strategy.evaluator=value,none"))
    text = " ".join(build_findings(analysis))
    rows = analysis.summary.query("model == 'sim'").set_index("strategy.evaluator")
    gain = rows["score"]["value"] - rows["score"]["none"]
    assert (
        f"for {format_amount(rows['tokens']['none'])} without: the evaluator adds {format_percent(gain)} points" in text
    )
    assert "As a random baseline" in text
    scores = [float(model == "blind") for model in analysis.results.episodes["model"]]
    modified = Analysis(load(copy_results(tmp_path, tmp_path / "rigged", score=scores)))
    assert modified.leaders["model"].tolist() == ["sim"] and not modified.winners["blind"].any()
    assert "highest accuracy (excluding the random baseline)" in build_findings(modified)[0]


def test_ungraded_configuration_is_reported(tmp_path):
    text = join_findings(load(copy_results(FORMAT_1_DIRECTORY, tmp_path / "run", score=[1.0, 0.0, 0.0] + [None] * 3)))
    assert "bfs has no graded episode" in text and "highest" not in text


def test_constant_evaluator_is_reported_for_any_configuration_and_task(tmp_path):
    def return_constant_value(prompt, rng):
        return "sure" if prompt.startswith("Can these") else generate_completion(prompt, rng)

    with Loopback(return_constant_value) as server:
        results = run_and_load(tmp_path / "a", f"limit=3 model=openai model.name=x model.base_url={server.url}")
    assert "The evaluator of bfs gave every state the same score" in join_findings(results)
    with Loopback(lambda prompt, rng: f"{rng.random()}\nScore: 7\nAnswer: {rng.randrange(9)}") as server:
        model_settings = f"model=openai model.name=x model.base_url={server.url} strategy.evaluator=value"
        text = join_findings(
            run_and_load(tmp_path / "b", f"task=qa limit=3 strategy=cot,best_of_k,bfs {model_settings}")
        )
    assert "The evaluator of best_of_k and bfs gave every state the same score" in text
    assert "The search of bfs did not exceed depth 1," in text


def test_a_search_with_depth_gets_no_warning(sweep):
    assert not any(
        phrase in " ".join(build_findings(sweep)) for phrase in ("depth 1", "same score", "% of the completions")
    )


def test_truncated_completions_are_diagnosed_in_any_task(tmp_path):
    with Loopback(lambda prompt, rng: ("Maybe the answer is 14.\nBut wait", "length")) as server:
        model_settings = f"model=openai model.name=x model.base_url={server.url} model.max_tokens=9"
        analysis = Analysis(run_and_load(tmp_path / "out", f"task=qa,game24 strategy=cot,bfs limit=2 {model_settings}"))
    assert analysis.diagnosis.failures["cause"].tolist() == ["truncated"] * 8
    assert "Up to 100.0% of the completions of cot on qa" in " ".join(build_findings(analysis))


def test_results_are_broken_down_by_the_examples_groups(tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, "level": [2, 10, 10][n % 3]} for n in range(12)]
    pd.DataFrame(rows).to_csv(tmp_path / "sums.csv", index=False)
    results = run_and_load(
        tmp_path / "out", f"task=qa task.data={tmp_path}/sums.csv task.group_by=level strategy=cot model=sim"
    )
    analysis = Analysis(results)
    expected = results.episodes.groupby("group_level")["score"].mean()
    assert analysis.breakdown.set_index("value")["score"].to_dict() == pytest.approx(expected.to_dict())
    shown = get_table(analysis, "by_level")
    assert list(shown.columns[1:]) == ["level=2", "level=10"] and shown["level=10"][0].endswith("n = 8")


def test_crossword_tables_show_letter_word_and_game_percentages(tmp_path):
    analysis = Analysis(run_and_load(tmp_path, "model=sim limit=3 task=crosswords strategy=io"))
    for name in ("summary", "metrics"):
        row = get_table(analysis, name).iloc[0]
        shown = [row[f"{grade}, %"].split()[0] for grade in ("Letter", "Word", "Game")]
        assert shown == [format_percent(analysis.summary[grade][0]) for grade in ("letter", "word", "solved")]


def test_steps_tied_for_most_failures_are_all_listed(tmp_path):
    analysis = Analysis(run_and_load(tmp_path, "model=sim limit=12 strategy=bfs"))
    assert sorted(analysis.diagnosis.failures["step"]) == [1, 2, 3]
    assert "Steps 1, 2 and 3 fail most often, each in 8.3% of its episodes." in " ".join(build_findings(analysis))
