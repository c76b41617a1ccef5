import pytest
from helpers import ScriptedModel
from toy import WordProblem, create_word_model, get_visited_states, run_search

from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.refine import Refine

WORDS = {"a": 0.9, "b": 0.6, "c": 0.3, "d": 0.1, "ax": 0.2, "bx": 0.3, "cx": 0.4, "dx": 0.5}


def list_prompts(model, kind):
    return [request.prompt for request in model.requests if request.kind == kind]


def test_a_failure_gets_feedback_and_its_reflection_enters_later_prompts():
    model = create_word_model(WORDS)
    search, submitted, reason = run_search(LATS(parallel=1), WordProblem(goal="bx"), model)
    (reflection,) = list_prompts(model, "reflect")
    assert "ax is not the word" in reflection
    assert ["Avoid ax." in prompt for prompt in list_prompts(model, "propose")] == [False, False, True]
    assert (get_visited_states(search), submitted.state, reason) == (["a", "b", "c", "d", "ax", "bx"], "bx", "solved")


def test_prompts_contain_only_the_latest_reflections_and_the_last_failure_gets_none():
    model = create_word_model(WORDS)
    run_search(LATS(parallel=1, memory=2), WordProblem(), model)
    assert [f"Avoid {word}." in list_prompts(model, "propose")[-1] for word in ("ax", "bx", "cx")] == [
        False,
        True,
        True,
    ]
    assert len(list_prompts(model, "reflect")) == 3


def test_lats_prunes_at_the_threshold():
    search, _, _ = run_search(LATS(threshold=0.3), WordProblem(), create_word_model(WORDS))
    assert get_visited_states(search) == ["a", "b", "c", "d", "ax", "bx"]


@pytest.mark.parametrize(("bonus", "fourth"), [(0, "bx"), (0.3, "axx")])
def test_a_depth_bonus_favours_the_deeper_branch(bonus, fourth):
    # Q(a) is 0.5 against 0.6 for b; with the bonus, 0.95 against 0.9.
    scores = {"a": 0.7, "b": 0.6, "ax": 0.3, "bx": 0.5, "axx": 0.5, "bxx": 0.5}
    search, _, _ = run_search(
        LATS(parallel=1, rollout=False, exploration=0, depth_bonus=bonus), WordProblem(3), create_word_model(scores)
    )
    assert get_visited_states(search)[3] == fourth


@pytest.mark.parametrize(("nodes", "answer"), [(3, "az."), (4, "az."), (6, "abz."), (None, "abz.")])
def test_lats_has_an_answer_from_its_best_path_whenever_it_stops(nodes, answer):
    scores = {"a": 0.9, "b": 0.5, "ab": 0.8, "az.": 0.1, "abz.": 0.7}
    steps = create_word_model({"a": 0.9, "b": 0.5, "ab": 0.8})
    model = ScriptedModel(
        lambda request, n: (steps if request.kind == "propose" else create_word_model(scores)).script(request, n)
    )
    _, submitted, _ = run_search(LATS(parallel=1), WordProblem(5, concludes=True), model, nodes=nodes)
    assert (submitted.state, submitted.operation) == (answer, "conclude")


DRAFTS = {"aa": 0.2, "bb": 0.8, "cc": 0.5, "dd": 1.0}
REWRITES = {"aa": "bb", "bb": "cc", "cc": "dd"}


@pytest.mark.parametrize(
    ("settings", "order", "answer"),
    [({}, "aa bb cc dd", "dd"), ({"rounds": 2}, "aa bb cc", "bb"), ({"accept": 0.8}, "aa bb", "bb")],
)
def test_refine_rewrites_the_latest_and_submits_the_best(settings, order, answer):
    search, submitted, _ = run_search(Refine(**settings), WordProblem(), create_word_model(DRAFTS, ["aa"], REWRITES))
    assert (" ".join(get_visited_states(search)), submitted.state) == (order, answer)


def test_refine_passes_on_feedback_and_stops_when_solved():
    model = create_word_model(DRAFTS, ["aa"], REWRITES)
    _, submitted, reason = run_search(Refine(), WordProblem(goal="bb"), model)
    (prompt,) = list_prompts(model, "refine")
    assert "aa is not the word" in prompt
    assert (submitted.state, reason) == ("bb", "solved")


@pytest.mark.parametrize("text", ["aa", ""])
def test_an_unchanged_or_unparseable_rewrite_is_resampled(text):
    model = create_word_model(DRAFTS, ["aa"], {"aa": text})
    _, submitted, _ = run_search(Refine(rounds=3), WordProblem(), model)
    assert len({request.draw_key(*request.draws) for request in model.requests if request.kind == "refine"}) == 3
    assert submitted.state == "aa"


def test_refine_does_not_take_a_unanimous_vote_for_a_perfect_score():
    model = create_word_model({"a": 0.5, "aa": 0.2, "ab": 0.1, "bb": 0.8}, rewrites=REWRITES)
    _, submitted, _ = run_search(Refine(start=BFS(evaluator="vote"), rounds=1), WordProblem(), model)
    assert [node.state for node in submitted.path()] == ["", "a", "aa", "bb"]


def test_the_start_strategy_reserves_nodes_for_the_rounds():
    model = create_word_model(WORDS | {"zz": 0.9}, rewrites={"ax": "zz"})
    search, submitted, _ = run_search(Refine(start=BFS(), rounds=1), WordProblem(), model, nodes=6)
    assert (get_visited_states(search)[4:], submitted.state) == (["ax", "zz"], "zz")
