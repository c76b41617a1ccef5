"""Replaying the authors' Game of 24 logs reproduces their results."""

import sys
from statistics import fmean

import pytest
from helpers import ScriptedModel, run_strategy
from presets import STRATEGIES, build_strategy

from tot_bench.core import UserError
from tot_bench.models.replay import Replay
from tot_bench.tasks.game24.replay import LOG_PATHS
from tot_bench.tasks.game24.task import Game24

GRADER = Game24()


@pytest.fixture(scope="module")
def task(paper_dir):
    return Game24(split="paper", verify=False, literal=True, paper_dir=paper_dir)


def run_replay(task, name, seed=0, **settings):
    strategy = build_strategy(name, "game24", **settings)
    return [(example, *run_strategy(strategy, task, example, Replay(), seed=seed)) for example in task.examples()]


@pytest.fixture(scope="module")
def trees(task):
    return run_replay(task, "bfs", beam_width=5)


def is_correct(example, node):
    return GRADER.grade(example, node.state.answer or "").solved


def count_solved(episodes):
    return sum(is_correct(example, node) for example, _, node in episodes)


def count_oracle_solved(episodes):
    return sum(any(is_correct(example, node) for node in search.nodes) for example, search, _ in episodes)


def get_beam(search, depth):
    return sorted((n for n in search.nodes if n.depth == depth and not n.pruned), key=lambda node: -node.value)


@pytest.mark.parametrize(
    ("style", "mean", "best", "dead_step_percent", "cost_usd"),
    [("io", 7.34, 33, 0, 0.138), ("cot", 4.03, 49, 62.7, 0.47)],
)
def test_100_samples_match_the_paper(task, style, mean, best, dead_step_percent, cost_usd):
    episodes = run_replay(task, style, samples=100)
    solutions = [(example, node) for example, search, _ in episodes for node in search.root.children]
    assert len(solutions) == 10_000
    assert round(100 * fmean(is_correct(*solution) for solution in solutions), 2) == mean
    assert count_oracle_solved(episodes) == best
    assert (
        round(100 * fmean(task.find_first_unsolvable_step(example, node.state) == 1 for example, node in solutions), 1)
        == dead_step_percent
    )
    # The CoT run was restarted midway, so its last running total is not its cost.
    assert round(fmean(search.meter.usage.cost_usd for _, search, _ in episodes), 3) == cost_usd


def test_self_consistency(task):
    assert count_solved(run_replay(task, "cot_sc", samples=100)) == 8


def test_beam_width_5_solves_62_and_69_with_an_oracle(trees):
    assert (count_solved(trees), count_oracle_solved(trees)) == (62, 69)


def test_the_logged_beam_is_kept_at_every_step(task, trees):
    for (_, search, _), entry in zip(trees, task.read_paper_log(LOG_PATHS["tree"]), strict=True):
        kept = [["\n".join(node.state.lines) + "\n" for node in get_beam(search, depth)] for depth in (1, 2, 3, 4)]
        assert kept == [step["select_new_ys"] for step in entry["steps"]]


def test_solvable_puzzle_counts_by_depth(task, trees):
    assert sum(any(task.solvable(e, node.state) for node in search.root.children) for e, search, _ in trees) == 96
    assert sum(any(node.state.left == "24" for node in get_beam(search, 3)) for _, search, _ in trees) == 75


def test_usage_matches_the_logged_requests(trees):
    searches = [search for _, search, _ in trees]
    assert sum(search.meter.generator.usage.requests for search in searches) == 1600
    assert sum(len(search.nodes) - 1 for search in searches) == 8412
    assert round(fmean(search.meter.usage.completions for search in searches)) == 227
    assert not any(
        model.counts["unanswered"] for search in searches for model in (search.meter.generator, search.meter.evaluator)
    )


def test_estimated_tokens_agree_with_the_logged_totals(trees):
    """The authors' run cached value samples across puzzles."""
    calls = [call for _, search, _ in trees for call in search.meter.transcript]
    value_calls = {call.request.prompt: call for call in calls if call.request.kind == "value"}
    sent = [call.completions for call in [*value_calls.values(), *(c for c in calls if c.request.kind != "value")]]
    assert (len(sent), sum(map(len, sent))) == pytest.approx((4546, 10_438), rel=0.005)
    assert sum(completions[0].prompt_tokens for completions in sent) == pytest.approx(1_387_936, rel=0.005)
    assert sum(completion.completion_tokens for completions in sent for completion in completions) == pytest.approx(
        547_859, rel=0.005
    )


@pytest.mark.parametrize(("width", "solved", "unrecorded"), [(1, 40, 19), (2, 47, 38), (3, 52, 50), (4, 58, 40)])
def test_narrower_beams_count_the_expansions_that_were_never_recorded(task, width, solved, unrecorded):
    episodes = run_replay(task, "bfs", beam_width=width)
    assert count_solved(episodes) == solved
    assert sum(search.meter.generator.counts["unanswered"] for _, search, _ in episodes) == unrecorded


def test_verified_search_solves_76(paper_dir):
    assert count_solved(run_replay(Game24(split="paper", paper_dir=paper_dir), "bfs", beam_width=5)) == 76


def test_seed_permutes_value_samples(task):
    def get_completion_texts(seed):
        search, _ = run_strategy(build_strategy("bfs", "game24"), task, task.examples()[0], Replay(), seed=seed)
        return [[completion.text for completion in call.completions] for call in search.meter.transcript]

    assert get_completion_texts(0) != get_completion_texts(1)
    assert list(map(sorted, get_completion_texts(0))) == list(map(sorted, get_completion_texts(1)))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_runs_on_the_replay(paper_dir, name, verify):
    task = Game24(split="paper", verify=verify, literal=True, paper_dir=paper_dir)
    logged = {"generator": "propose"} if name in ("dvts", "particles") else {}  # the logs hold no sampled steps
    search, _ = run_strategy(build_strategy(name, "game24", **logged), task, task.examples()[0], Replay(), nodes=30)
    assert 0 < search.nodes_visited <= 30


def test_unlogged_puzzle_is_rejected(task):
    with pytest.raises(UserError, match=r"task\.split=paper"):
        task.create_replay_model(task.pose("1 1 4 6"), None)


def test_subclass_with_a_prompt_directory_finds_the_paper_prompts(paper_dir_with_prompts, tmp_path, monkeypatch):
    class CustomGame24(Game24): ...

    (tmp_path / "prompts").mkdir()
    monkeypatch.setattr(sys.modules[__name__], "__file__", str(tmp_path / "custom.py"))
    custom, built_in = (kind(prompts="paper", paper_dir=paper_dir_with_prompts) for kind in (CustomGame24, Game24))
    assert custom.templates.sources == built_in.templates.sources


def test_the_papers_prompts_are_sent_as_the_authors_sent_them(paper_dir_with_prompts):
    task = Game24(verify=False, prompts="paper", paper_dir=paper_dir_with_prompts)
    paper, example = task.templates.constants["paper"], task.pose("1 2 3 4")
    steps = ["1 * 2 = 2 (left: 2 3 4)", "2 * 3 = 6 (left: 4 6)", "4 * 6 = 24 (left: 24)", "Answer: 1 * 2 * 3 * 4 = 24"]
    model = ScriptedModel(lambda request, _: "sure" if request.kind == "value" else steps[len(request.states[0].lines)])
    run_strategy(build_strategy("bfs", "game24"), task, example, model)

    def render_prompt(name, numbers, **variables):
        return paper[f"{name}_prompt"].format(input=numbers, **variables)

    assert [request.prompt for request in model.requests] == [
        render_prompt("propose", "1 2 3 4"),
        render_prompt("value", "2 3 4"),
        render_prompt("propose", "2 3 4"),
        render_prompt("value", "4 6"),
        render_prompt("propose", "4 6"),
        render_prompt("value", "24"),
        render_prompt("cot", "1 2 3 4") + "Steps:" + "".join(f"{step}\n" for step in steps[:3]),
        render_prompt("value_last_step", "1 2 3 4", answer="1 * 2 * 3 * 4 = 24"),
    ]
    assert example.problem.attempt("io").prompt == render_prompt("standard", "1 2 3 4")
    assert example.problem.attempt("cot").prompt == render_prompt("cot", "1 2 3 4")
