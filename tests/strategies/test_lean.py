from statistics import fmean

import pytest
from helpers import ScriptedModel, run_strategy
from toy import WordProblem, create_word_model, get_visited_states, run_search

from tot_bench.core import Node, Usage
from tot_bench.models.replay import Replay
from tot_bench.models.sim import Sim
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.lean import ConfidencePathSelector, Lean
from tot_bench.tasks.crosswords.task import Crosswords
from tot_bench.tasks.game24.task import Game24

GPT4 = Sim(rates="gpt4")


def list_requests(model):
    return [f"{request.kind} {request.states[0]}".strip() for request in model.requests]


def measure(strategy, task, model, count=None):
    """Return the mean score and the mean number of completions."""
    examples = task.examples()[:count]
    runs = [run_strategy(strategy, task, example, model, nodes=100) for example in examples]
    scores = [task.grade(e, node.state.answer or "").score for e, (_, node) in zip(examples, runs, strict=True)]
    return fmean(scores), fmean(search.meter.usage.completions for search, _ in runs)


def test_the_first_high_value_child_is_expanded_and_the_verifier_scores_the_last_step():
    model = create_word_model({"a": 0.1, "b": 0.9, "c": 1, "ba": 0, "bc": 0, "baa": 0, "bca": 0})
    _, submitted, reason = run_search(Lean(), WordProblem(3, goal="bca"), model)
    assert list_requests(model) == ["propose", "value a", "value b", "propose b", "propose ba", "propose bc"]
    assert (submitted.state, reason) == ("bca", "solved")


def test_without_a_verifier_every_step_is_scored_and_an_accepted_answer_ends_the_search():
    model = create_word_model({"a": 0.9, "b": 1, "aa": 0.2, "ab": 1, "ac": 1})
    _, submitted, _ = run_search(Lean(), WordProblem(2), model)
    assert list_requests(model) == ["propose", "value a", "propose a", "value aa", "value ab"]
    assert submitted.state == "ab"


@pytest.mark.parametrize(("max_expansions", "expanded"), [(0, ""), (1, "b"), (2, "bc"), (9, "bca")])
@pytest.mark.parametrize("parallel", [1, 4])
def test_low_value_expansions_are_limited_and_go_to_the_highest_values(max_expansions, expanded, parallel):
    model = create_word_model({"a": 0, "b": 0.3, "c": 0.1})
    search, _, _ = run_search(Lean(patience=max_expansions, redraws=0, parallel=parallel), WordProblem(3), model)
    assert list_requests(model) == [
        "propose",
        "value a",
        "value b",
        "value c",
        *(f"propose {state}" for state in expanded),
    ]
    assert {node.state for node in search.nodes if node.pruned} == set("abc") - set(expanded)


@pytest.mark.parametrize(("max_reexpansions", "answer"), [(0, "aa"), (1, "ab")])
def test_a_high_value_state_is_reexpanded_after_its_children_fail(max_reexpansions, answer):
    def generate_text(request, index):
        if request.kind == "value":
            return "0.1" if request.states[0] == "aa" else "1"
        return "ab"[index] if request.states[0] else "a"

    assert run_search(Lean(redraws=max_reexpansions), WordProblem(2), ScriptedModel(generate_text))[1].state == answer


def test_only_low_value_states_are_resampled_until_they_reach_the_threshold():
    value_samples = {"a": [1, 1, 1], "b": [0, 1, 1], "c": [0, 0, 0]}

    def generate_text(request, index):
        (state,) = request.states
        return str(value_samples[state][index]) if request.kind == "value" else "" if state else "a b c"

    search, _, _ = run_search(Lean(verdicts=3, redraws=0), WordProblem(3), ScriptedModel(generate_text))
    assert {node.state: node.verdicts for node in search.nodes[1:]} == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize(("ballots", "num_votes"), [("22222", 3), ("21222", 4), ("21212", 5)])
def test_voting_stops_when_the_remaining_votes_cannot_change_the_winner(ballots, num_votes):
    model = ScriptedModel(lambda request, index: f"Best choice: {ballots[index]}" if request.kind == "vote" else "a b")
    search, submitted, _ = run_search(Lean(evaluator="vote", verdicts=5, redraws=0), WordProblem(1), model)
    assert (submitted.state, search.meter.evaluator.usage.completions) == ("b", num_votes)


def test_a_rejected_answer_is_submitted_rather_than_none():
    assert run_search(Lean(), WordProblem(1, goal="z"), create_word_model({"a": 0, "b": 0}))[1].state == "a"


def test_parallel_scores_siblings_that_sequential_search_skips():
    scores = {"a": 1, "b": 1, "c": 1, "d": 1, "aa": 1}
    assert get_visited_states(run_search(Lean(), WordProblem(2), create_word_model(scores))[0]) == ["a", "aa"]
    assert get_visited_states(run_search(Lean(parallel=3), WordProblem(2), create_word_model(scores))[0]) == [
        "a",
        "b",
        "c",
        "aa",
        "d",
    ]


def test_the_selector_credits_a_step_with_the_confidence_that_it_had_on_any_branch():
    def create_child(parent, thought, confidence):
        return Node(0, None, "propose", (parent,), thought, parent.depth + 1, False, False, Usage(), confidence)

    root = Node(0, None, "root", (), "", 0, False, False, Usage())
    first = create_child(root, "x", 4)
    guess, low_confidence = create_child(first, "guess", 1), create_child(first, "y", 0.5)
    deeper, high_confidence = create_child(guess, "another guess", 1), create_child(root, "y", 5)
    selector = ConfidencePathSelector()
    # x and two guesses total 6. x and y total 4.5, until y is seen at 5.
    assert [selector(node) for node in (first, guess, deeper, low_confidence, high_confidence)] == [
        first,
        guess,
        deeper,
        deeper,
        low_confidence,
    ]


@pytest.mark.parametrize("parallel", [1, 4])
@pytest.mark.parametrize(
    ("task", "model", "settings"),
    [
        (Game24(split="hard"), GPT4, {}),
        (Game24(split="hard", verify=False), GPT4, {"verdicts": 2}),
        (Crosswords(), Sim(), {"samples": 2, "max_children": 3}),
    ],
)
def test_a_smaller_budget_gives_a_prefix_of_a_larger_one(task, model, settings, parallel):
    lean = Lean(parallel=parallel, **settings)
    compared = 0
    for example in task.examples()[:3]:
        full_run, _ = run_strategy(lean, task, example, model, nodes=30)
        order = sorted((node for node in full_run.nodes if node.visit), key=lambda node: node.visit)
        for budget in range(1, len(order), 4):
            partial_run, submitted = run_strategy(lean, task, example, model, nodes=budget)
            assert partial_run.nodes_visited == budget
            assert submitted.state == order[budget - 1].leader.state
            compared += 1
    assert compared > 3


@pytest.mark.parametrize("verify", [True, False])
def test_an_oracle_solves_every_hard_puzzle(verify):
    assert measure(Lean(), Game24(split="hard", verify=verify), Sim(propose_error=0, judge_error=0))[0] == 1


def test_on_the_simulator_it_beats_bfs_at_a_third_of_the_completions():
    (score, completions), (bfs_score, bfs_completions) = (measure(s, Game24(), GPT4, 60) for s in (Lean(), BFS()))
    assert score >= bfs_score
    assert completions <= bfs_completions / 3


def test_on_the_replay_it_solves_73_within_28_completions(paper_dir):
    score, completions = measure(Lean(), Game24(split="paper", paper_dir=paper_dir), Replay())
    assert score >= 0.73
    assert completions <= 28
