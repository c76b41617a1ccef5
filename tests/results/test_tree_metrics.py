"""Expected values are derived analytically. Scores are 0.1 ln(weight), so sibling probabilities are simple ratios."""

import asyncio
from math import log

import pytest
from toy import WordProblem, create_word_model, run_search

from tot_bench.results.schema import EPISODE_METRIC_COLUMNS, NODE_METRIC_COLUMNS
from tot_bench.results.tree_metrics import compute_answer_distribution, compute_tree_metrics
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.refine import Refine
from tot_bench.strategies.sampling import Sample

# P(a) = 3/4 and P(b) = 1/4; the leaves ax, ay and bx have 1/2, 1/4 and 1/4; the answer x has 3/4.
SCORES = {state: 0.1 * log(weight) for state, weight in {"a": 3, "b": 1, "ax": 2, "ay": 1, "bx": 1}.items()}
H_ANSWER = 0.562335  # of (3/4, 1/4)
H_BELOW_A = 0.636514  # of (2/3, 1/3)


def run_and_compute_metrics(strategy, problem, model, **budget):
    search, submitted, _ = run_search(strategy, problem, model, **budget)
    return search, *compute_tree_metrics(search, submitted)


def test_episode_columns():
    search, episode, _ = run_and_compute_metrics(BFS(), WordProblem(), create_word_model(SCORES))
    assert tuple(episode) == EPISODE_METRIC_COLUMNS
    assert episode == pytest.approx(
        {
            "tree_size": 6,
            "tree_depth": 2,
            "branching_factor": 5 / 3,
            "diversity": (1 / 2 + 1 / 2 + 1) / 3,
            "path_entropy": 1.5 * log(2),
            "partition_function": 3 / 8,
            "free_energy": -0.5 * log(3 / 8),
            "answer_entropy": H_ANSWER,
            "confidence": 3 / 4,
        }
    )
    assert compute_answer_distribution(search) == pytest.approx({"x": 3 / 4, "y": 1 / 4})


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("path_probability", [1, 3 / 4, 1 / 4, 1 / 2, 1 / 4, 1 / 4]),
        ("energy", [0, log(4 / 3), log(4), log(2), log(4), log(4)]),
        ("boltzmann_weight", [None, None, None, 2 / 3, 1 / 6, 1 / 6]),
        ("information_gain", [0, H_ANSWER - H_BELOW_A, H_ANSWER, H_ANSWER, H_ANSWER, H_ANSWER]),
        ("expected_information_gain", [H_ANSWER - 3 / 4 * H_BELOW_A, H_ANSWER, H_ANSWER, None, None, None]),
    ],
)
def test_node_columns(column, values):
    _, _, nodes = run_and_compute_metrics(BFS(), WordProblem(), create_word_model(SCORES))
    assert tuple(nodes) == NODE_METRIC_COLUMNS
    assert nodes[column] == pytest.approx(values, abs=1e-6)


def test_answer_probabilities_are_normalized_over_answered_leaves():
    _, episode, nodes = run_and_compute_metrics(BFS(beam_width=1), WordProblem(), create_word_model(SCORES))
    assert episode["confidence"] == pytest.approx(2 / 3)
    assert nodes["information_gain"][2] is None


def test_unvisited_nodes_have_no_probability():
    _, episode, nodes = run_and_compute_metrics(BFS(), WordProblem(), create_word_model(SCORES), nodes=1)
    assert nodes["path_probability"] == [1, 1, None]
    assert episode["confidence"] is None


def test_refined_answer_shares_probability_with_its_original():
    model = create_word_model({"aa": 0.1 * log(3), "bb": 0}, ["aa"], {"aa": "bb"})
    assert run_and_compute_metrics(Refine(rounds=1), WordProblem(), model)[1]["confidence"] == pytest.approx(3 / 4)


def test_without_scores_only_the_shape_is_defined():
    search, episode, nodes = run_and_compute_metrics(
        Sample(samples=2), WordProblem(), create_word_model({}, ["ax", "ay"])
    )
    defined = {column: value for column, value in episode.items() if value is not None}
    assert defined == {"tree_size": 3, "tree_depth": 1, "branching_factor": 2, "diversity": 0.5}
    assert nodes == dict.fromkeys(NODE_METRIC_COLUMNS, [None] * 3)
    assert compute_answer_distribution(search) == {}


def test_a_graph_with_a_merge_has_no_path_probabilities():
    search, submitted, _ = run_search(BFS(), WordProblem(), create_word_model(SCORES, ["zz"]))
    asyncio.run(search.aggregate([search.nodes[-2:]]))
    episode, _ = compute_tree_metrics(search, submitted)
    assert (episode["tree_depth"], episode["path_entropy"], episode["confidence"]) == (3, None, None)


def test_energy_is_finite_when_path_probability_underflows():
    scores = {"a" * depth + step: score for depth in range(100) for step, score in [("b.", 1.0), ("a", 0.0)]}
    _, episode, nodes = run_and_compute_metrics(BFS(beam_width=2), WordProblem(101), create_word_model(scores))
    assert nodes["energy"][-1] == pytest.approx(100 * 10.000045, abs=1e-3)
    assert episode["confidence"] == pytest.approx(1)
