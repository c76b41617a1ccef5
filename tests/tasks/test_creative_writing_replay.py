"""Replaying the authors' creative writing logs reproduces their results."""

import pytest
from helpers import run_strategy
from presets import STRATEGIES, build_strategy, run_experiment

from tot_bench.models.replay import Replay
from tot_bench.tasks.creative_writing.problem import Draft
from tot_bench.tasks.creative_writing.replay import LOG_PATHS
from tot_bench.tasks.creative_writing.task import CreativeWriting


@pytest.fixture(scope="module")
def task(paper_dir):
    return CreativeWriting(split="paper", paper_dir=paper_dir)


@pytest.fixture(scope="module")
def episodes(paper_dir, tmp_path_factory):
    table = run_experiment("paper_writing", tmp_path_factory.mktemp("out"), f"paper_dir={paper_dir}")
    return dict(list(table.groupby("label")))


def test_every_input_is_four_sentences_that_make_up_the_logged_one(task):
    inputs = [entry["steps"][0]["x"].strip() for entry in task.read_paper_log(LOG_PATHS["tree"])]
    assert [" ".join(example.problem.endings) for example in task.examples()] == inputs


def test_the_preset_gives_the_papers_scores_and_none_for_tot(episodes):
    assert {label: len(rows) for label, rows in episodes.items()} == {"IO": 100, "CoT": 100, "ToT": 100}
    assert round(episodes["IO"].mean_sample_coherence.mean(), 2) == 6.19
    assert round(episodes["CoT"].mean_sample_coherence.mean(), 2) == 6.93
    assert episodes["ToT"].score.isna().all()
    assert episodes["ToT"].endings.notna().all()


@pytest.mark.parametrize(("label", "restart"), [("IO", 74), ("CoT", 70)])
def test_search_and_judge_together_cost_what_was_logged(task, episodes, label, restart):
    log = task.read_paper_log(LOG_PATHS[label.lower()])
    logged = log[restart]["usage_so_far"]["cost"] + log[-1]["usage_so_far"]["cost"]
    assert (episodes[label].cost_usd + episodes[label].judge_cost_usd).sum() == pytest.approx(logged)


def test_the_votes_pick_the_logged_plan_and_passage_at_the_logged_cost(task):
    log, cost = task.read_paper_log(LOG_PATHS["tree"]), 0
    for seed, (example, entry) in enumerate(zip(task.examples(), log, strict=True)):
        search, submitted = run_strategy(build_strategy("bfs", "creative_writing"), task, example, Replay(), seed=seed)
        assert str(submitted.state).split() == entry["ys"][0].split()
        assert all(c.completion_tokens > 0 for call in search.meter.transcript for c in call.completions)
        cost += search.meter.usage.cost_usd
    assert cost == pytest.approx(log[-1]["usage_so_far"]["cost"])


def test_unlogged_vote_is_charged(task):
    search, _ = run_strategy(build_strategy("bfs", "creative_writing", samples=3), task, task.examples()[0], Replay())
    assert search.meter.evaluator.counts["unanswered"] >= 5
    assert search.meter.evaluator.usage.cost_usd > 0


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_runs_on_the_replay(paper_dir, name, verify):
    task = CreativeWriting(split="paper", paper_dir=paper_dir, verify=verify)
    logged = {"samples": 5} if name == "dvts" else {}  # only the plan that won a vote of five has passages
    _, submitted = run_strategy(
        build_strategy(name, "creative_writing", **logged), task, task.examples()[1], Replay(), nodes=40
    )
    assert submitted.state.passage


def test_the_papers_prompts_are_filled_in_as_the_authors_did(paper_dir_with_prompts):
    task = CreativeWriting(split="paper", prompts="paper", paper_dir=paper_dir_with_prompts)
    paper, problem = task.templates.constants["paper"], task.examples()[0].problem
    step = task.read_paper_log(LOG_PATHS["tree"])[0]["steps"][1]
    (plan,), cot = step["ys"], paper["cot_prompt"].format(input=step["x"])
    draft = problem.sample(Draft()).read(plan)[0].state
    assert problem.attempt("io").prompt == paper["standard_prompt"].format(input=step["x"])
    assert problem.attempt("cot").prompt == problem.sample(Draft()).prompt == cot
    assert problem.sample(draft).prompt == cot + plan
    assert (
        problem.vote([Draft("A"), Draft("B")]).prompt
        == paper["vote_prompt"] + "Choice 1:\nPlan:\nA\nChoice 2:\nPlan:\nB\n"
    )
    assert problem.build_judge_question("Once.").prompt == paper["score_prompt"] + "Once."
