"""Replaying the authors' crossword logs reproduces their results."""

from statistics import fmean

import pytest
from helpers import run_strategy
from presets import STRATEGIES, build_strategy, run_experiment

from tot_bench.core import UserError
from tot_bench.models.replay import Replay
from tot_bench.tasks.crosswords.problem import LABEL_VALUES, Board
from tot_bench.tasks.crosswords.replay import PRUNED_PROPOSALS_PATH, SEARCH_LOG_PATHS, SOLUTION_LOG_PATHS
from tot_bench.tasks.crosswords.task import Crosswords


@pytest.fixture(scope="module")
def task(paper_dir):
    return Crosswords(split="paper", verify=False, paper_dir=paper_dir)


def run_replay(task, name, run=None, **settings):
    strategy = build_strategy(name, "crosswords", **settings)
    return [run_strategy(strategy, task, example, Replay(run=run), nodes=100)[0] for example in task.examples()]


@pytest.fixture(scope="module")
def searches(task):
    return {"pruned": run_replay(task, "dfs"), "unpruned": run_replay(task, "dfs", "unpruned", prune=False)}


def list_visited_nodes(search):
    return sorted((node for node in search.nodes if node.visit), key=lambda node: node.visit)


def test_the_preset_gives_the_papers_table(paper_dir, tmp_path):
    episodes = run_experiment("paper_crosswords", tmp_path, f"paper_dir={paper_dir}")

    def compute_percentages(label, prefix=""):
        rows = episodes[episodes.label == label]
        assert len(rows) == 20
        return [round(100 * fmean(rows[prefix + name]), 2) for name in ("letter", "word", "solved")]

    assert compute_percentages("IO", "mean_sample_") == [38.72, 14, 0]
    assert compute_percentages("CoT", "mean_sample_") == [40.9, 15.85, 1]
    assert compute_percentages("ToT") == [78, 60, 20]
    assert compute_percentages("ToT", "oracle_") == [82.4, 67.5, 35]
    assert compute_percentages("ToT, no pruning") == [65.4, 41.5, 5]
    assert compute_percentages("ToT, first descent (no-backtrack run not logged)") == [53.2, 31, 0]


@pytest.mark.parametrize(("style", "regraded_count"), [("io", 0), ("cot", 1)])
def test_solutions_match_the_logged_grades_and_tokens(task, style, regraded_count):
    log, differences = task.read_paper_log(SOLUTION_LOG_PATHS[style]), []
    searches = run_replay(task, style, samples=10)
    for example, search, entry in zip(task.examples(), searches, log, strict=True):
        for node, info in zip(list_visited_nodes(search), entry["infos"], strict=True):
            differences.append(
                task.grade(example, example.problem.answer(node.state)).metrics["letter"] - info["r_letter"]
            )
    assert len([difference for difference in differences if difference]) == regraded_count
    assert sum(search.meter.usage.cost_usd for search in searches) == pytest.approx(log[-1]["usage_so_far"]["cost"])


@pytest.mark.parametrize("run", SEARCH_LOG_PATHS)
def test_dfs_visits_the_logged_nodes_in_the_logged_order(task, searches, run):
    for search, game in zip(searches[run], task.read_paper_log(SEARCH_LOG_PATHS[run]), strict=True):
        paths = [[str(move).lower() for move in node.state.moves] for node in list_visited_nodes(search)]
        assert paths == [visit["actions"] for visit in game]
        assert not (search.meter.generator.counts.total() or search.meter.evaluator.counts["unanswered"])


def test_reconstructed_labels_match_the_logged_counts(task, searches):
    for search, game in zip(searches["pruned"], task.read_paper_log(SEARCH_LOG_PATHS["pruned"]), strict=True):
        label_by_prompt = {
            call.request.prompt: call.completions[0].text.splitlines()[-1] for call in search.meter.transcript
        }
        for node, visit in zip(list_visited_nodes(search), game, strict=True):
            labels = [label_by_prompt[question.prompt] for question in search.problem.value(node.state)]
            assert {label: labels.count(label) for label in LABEL_VALUES} == visit["count"]


def test_many_of_the_papers_nodes_repeat_a_set_of_words(searches):
    assert sum(search.nodes_visited for search in searches["pruned"]) == 1856
    assert (
        sum(len({frozenset(n.state.moves) for n in list_visited_nodes(search)}) for search in searches["pruned"])
        == 1073
    )


def test_verifier_deduplicates_boards_and_unlogged_requests_are_charged(paper_dir):
    searches = run_replay(Crosswords(split="paper", paper_dir=paper_dir), "dfs")
    assert all(len({node.state.letters for node in list_visited_nodes(s)}) == s.nodes_visited > 10 for s in searches)
    unanswered = [
        c for s in searches for call in s.meter.transcript for c in call.completions if c.finish == "unanswered"
    ]
    assert unanswered and all(
        completion.prompt_tokens and completion.completion_tokens and not completion.text for completion in unanswered
    )


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_runs_on_the_replay(task, name):
    logged = {"generator": "propose"} if name in ("dvts", "particles") else {}  # the logs hold no sampled steps
    _, submitted = run_strategy(
        build_strategy(name, "crosswords", **logged), task, task.examples()[0], Replay(), nodes=30
    )
    assert task.examples()[0].problem.answer(submitted.state)


def test_unlogged_run_or_puzzle_is_rejected(task, paper_dir):
    with pytest.raises(UserError, match="pruned or unpruned"):
        task.create_replay_model(task.examples()[0], "best")
    with pytest.raises(UserError, match=r"task\.split=paper"):
        task.create_replay_model(Crosswords().examples()[0], None)


def test_the_papers_prompts_show_boards_as_the_authors_did(paper_dir_with_prompts):
    task = Crosswords(split="paper", verify=False, prompts="paper", paper_dir=paper_dir_with_prompts)
    paper, example = task.templates.constants["paper"], task.examples()[0]
    search, _ = run_strategy(build_strategy("dfs", "crosswords"), task, example, Replay(), nodes=20)
    logged = {paper["propose_prompt"].format(input=rendered) for rendered in task.read_paper_log(PRUNED_PROPOSALS_PATH)}
    assert {call.request.prompt for call in search.meter.transcript if call.request.kind == "propose"} <= logged
    clues = example.problem.clues
    listed = "".join(f"{slot}. {clue}\n" for slot, clue in clues.items())
    assert example.problem.attempt("io").prompt == paper["standard_prompt"].format(input=listed)
    assert example.problem.attempt("cot").prompt == paper["cot_prompt"].format(input=listed)
    (question,) = example.problem.value(Board.from_rows(["A_E"]))
    assert question.prompt == paper["value_prompt"].format(input=f"{clues['h1']}: a _ e _ _")


def test_reconstructed_completions_are_labeled(searches):
    completions = [
        completion
        for search in searches["pruned"]
        for call in search.meter.transcript
        for completion in call.completions
    ]
    assert {completion.text.partition("\n")[0] for completion in completions} == {"(reconstructed from the logs)"}
