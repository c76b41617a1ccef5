"""Small trees whose visit order and scores are derived from the algorithms' definitions."""

import sys

import pytest
from helpers import ScriptedModel
from toy import WordProblem, create_word_model, get_visited_states, run_search

from tot_bench.results.tree_metrics import compute_tree_metrics
from tot_bench.strategies.beam import ScoredBeam
from tot_bench.strategies.best_first import BestFirst
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.dfs import DFS
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.mcts import MCTS, UCTTree
from tot_bench.strategies.quantum import Quantum

WIDE = {"a": 0.5, "b": 0.9, "c": 0.5, "ax": 0.7, "ay": 0.1, "bx": 0.3, "by": 0.6, "cx": 0.8}
TRAP = {"a": 0.9, "b": 0.2, "c": 0.5, "ax": 0.1, "ay": 0.3, "bx": 0.9, "cx": 0.6}
DEEP = {"a": 0.8, "b": 0.5, "aa": 0.2, "ab": 0.9, "ba": 0.6, "bb": 0.1, "aaa": 0.3, "aba": 0.4, "baa": 0.7, "bba": 0.0}


def index_by_state(search):
    return {node.state: node for node in search.nodes}


@pytest.mark.parametrize(
    ("strategy", "scores", "order", "answer"),
    [
        (BFS(beam_width=1), WIDE, "a b c bx by", "by"),
        (BFS(beam_width=2), WIDE, "a b c bx by ax ay", "ax"),  # a wins the tie with c
        (BFS(beam_width=None), WIDE, "a b c bx by ax ay cx", "cx"),
        (DFS(threshold=0.2), TRAP, "a b c ax ay cx", "cx"),
        (DFS(threshold=0.2, prune=False), TRAP, "a b c ax ay cx bx", "bx"),
        (DFS(threshold=0.2, backtrack=False), TRAP, "a b c ax ay", "ay"),
        (DFS(accept=0.3), TRAP, "a b c ax ay", "ay"),
        (BestFirst(), DEEP, "a b aa ab aba ba bb baa aaa bba", "baa"),
        (BestFirst(accept=0.4), DEEP, "a b aa ab aba", "aba"),
        # Visit 4: a has 0.5 + √(2 ln 3 / 2) = 1.548, b has 0.5 + √(2 ln 3) = 1.982.
        # Visit 8: a has 0.575 + √(2 ln 7 / 4) = 1.561, b has 0.4 + √(2 ln 7 / 3) = 1.539; ab is exhausted.
        (MCTS(parallel=1, rollout=False), DEEP, "a b aa ba bb ab aba aaa baa bba", "baa"),
        (MCTS(parallel=1, rollout=False, exploration=0), DEEP, "a b aa ab aba aaa ba bb baa bba", "baa"),
        # Two rollouts by first children. Then a has 0.433 and b has 0.6, with three visits each.
        (MCTS(parallel=1), DEEP, "a aa aaa b ba baa bb bba ab aba", "baa"),
        # The first rollout follows the better child. Then a has 0.575 + √(2 ln 5 / 4), b has 0.5 + √(2 ln 5).
        # After b's rollout: a has 0.575 and b has 0.475, with four visits each.
        (LATS(parallel=1), DEEP, "a b aa ab aba ba bb baa aaa bba", "baa"),
        (MCTS(parallel=1), {"a": 0.0, "b": 0.5, "ax": 0.2, "bx": 0.1}, "a b bx ax", "ax"),  # no rollout from a
        (MCTS(parallel=1), {"a": 0.5, "b.": 0.4, "ax": 0.2}, "b. a ax", "b."),  # an answer before an earlier sibling
    ],
)
def test_visits_in_order(strategy, scores, order, answer):
    search, submitted, reason = run_search(strategy, WordProblem(len(max(scores, key=len))), create_word_model(scores))
    assert (" ".join(get_visited_states(search)), submitted.state, reason) == (order, answer, "finished")


def test_pruned_nodes_are_marked():
    search, _, _ = run_search(BFS(beam_width=2), WordProblem(), create_word_model(WIDE))
    assert {node.state for node in search.nodes if node.pruned} == {"c", "ay", "bx"}
    search, _, _ = run_search(DFS(threshold=0.2), WordProblem(), create_word_model(TRAP))
    assert {node.state for node in search.nodes if node.pruned} == {"b", "ax"}


def test_bfs_samples_in_proportion_to_value():
    scores = {"a": 0.75, "b": 0.25, "c": 0.0, "ax": 0.5, "bx": 0.5, "cx": 0.5}
    strategy = BFS(beam_width=1, select="sample")
    answers = [
        run_search(strategy, WordProblem(), create_word_model(scores), seed=seed)[1].state for seed in range(300)
    ]
    assert answers.count("ax") / 300 == pytest.approx(0.75, abs=0.07)
    assert "cx" not in answers


@pytest.mark.parametrize("strategy_class", [BFS, ScoredBeam])
def test_an_early_answer_competes_in_the_next_vote(strategy_class):
    # "a." wins all of the first vote, and so would tie with the winner of any later one.
    scores = {"a.": 0.6, "b": 0.5, "bx": 0.9}
    _, submitted, _ = run_search(
        strategy_class(beam_width=2, evaluator="vote"), WordProblem(), create_word_model(scores)
    )
    assert submitted.state == "bx"


@pytest.mark.parametrize("strategy", [BFS(beam_width=1, evaluator="vote"), BestFirst(evaluator="vote")])
def test_an_only_child_beats_an_answer_that_lost_its_vote(strategy):
    _, submitted, _ = run_search(strategy, WordProblem(), create_word_model({"a.": 0.1, "b": 0.5, "bx": 0.9}))
    assert submitted.state == "bx"


class DraftProblem(WordProblem):
    def is_whole(self, state):
        return bool(state)


@pytest.mark.parametrize("strategy_class", [BFS, DFS, BestFirst, MCTS, LATS])
def test_a_draft_beats_deeper_and_worse_rewrites(strategy_class):
    scores = {"a": 0.8, "b": 0.1, "ax": 0.5, "ay": 0.4}
    assert run_search(strategy_class(), DraftProblem(), create_word_model(scores))[1].state == "a"


@pytest.mark.parametrize("strategy_class", [DFS, BestFirst, MCTS, LATS])
def test_a_draft_that_won_a_vote_does_not_outrank_the_winner_of_the_next(strategy_class):
    scores = {"a": 0.8, "b": 0.1, "ax": 0.5, "ay": 0.4, "axx": 0.5}
    assert (
        run_search(strategy_class(evaluator="vote"), DraftProblem(4), create_word_model(scores), nodes=4)[1].state
        == "ax"
    )


def test_backpropagation_updates_running_means_and_ignores_missing_rewards():
    search, _, _ = run_search(BFS(beam_width=None), WordProblem(), create_word_model(WIDE))
    node, tree = index_by_state(search), UCTTree(search.root, exploration=2)
    for state, reward in [("a", 0.5), ("ax", 0.9), ("b", 0.1), ("ay", None)]:
        tree.backpropagate(node[state], reward)
    assert [tree.visit_counts[node[state]] for state in ("", "a", "b", "ay")] == [4, 3, 1, 1]
    assert [tree.mean_rewards[node[state]] for state in ("", "a", "b")] == pytest.approx([0.5, 0.7, 0.1])
    assert tree.compute_ucb(node["a"]) == pytest.approx(2.05956, abs=1e-5)  # 0.7 + 2 √(ln 4 / 3)


def test_virtual_visits_spread_a_batch_and_are_reverted():
    search, _, _ = run_search(BFS(beam_width=None), WordProblem(), create_word_model(WIDE))
    node, tree = index_by_state(search), UCTTree(search.root, exploration=1)
    tree.select(1)
    tree.backpropagate(node["a"], 0.6)
    tree.backpropagate(node["b"], 0.5)
    for state in ("ax", "ay", "bx"):
        tree.add_open_leaf(node[state])
    assert [leaf.state for leaf in tree.select(5)] == ["ax", "bx", "ay"]
    assert (tree.visit_counts[search.root], tree.is_exhausted) == (2, True)


FORK = {"a": 0.8, "b": 0.7, "ax": 0.6, "ay": 0.6, "bx": 0.65}


def test_beam_priorities():
    strategy = ScoredBeam(alpha=2, beta=0.5, step_cost=0.04, gamma=0.1)
    search, _, _ = run_search(strategy, WordProblem(), create_word_model(FORK))
    priorities = {
        node.state: priority for node, priority in strategy.create_priority_function(search)(search.nodes[1:]).items()
    }
    # log P(a) = −ln(1 + 1/e) = −0.31326; log P(b) is 1 less; ax and ay halve P(a); bx keeps P(b).
    assert priorities == pytest.approx(
        {"a": 1.54867, "b": 1.24867, "ax": 1.05936, "ay": 1.05936, "bx": 1.12867}, abs=1e-5
    )


@pytest.mark.parametrize(("gamma", "pruned_state"), [(0.1, "ay"), (0.3, "bx")])
def test_a_probable_path_can_outrank_a_better_score(gamma, pruned_state):
    search, _, _ = run_search(ScoredBeam(beam_width=2, gamma=gamma), WordProblem(), create_word_model(FORK))
    assert [node.state for node in search.nodes if node.pruned] == [pruned_state]


@pytest.mark.parametrize(
    ("shortness", "diversity", "answer"),
    [(0, 0, "ax"), (0.3, 0, "ax"), (0.5, 0, "c."), (0, 0.7, "ax"), (0, 0.9, "c.")],
)
def test_beam_weighs_score_shortness_and_diversity(shortness, diversity, answer):
    # "c." is 0.2 behind, 0.5 shorter, and at distance 1 from the others where "ax" is at 0.75.
    strategy = ScoredBeam(shortness_weight=shortness, diversity_weight=diversity)
    _, submitted, _ = run_search(
        strategy, WordProblem(), create_word_model({"a": 0.9, "c.": 0.6, "ax": 0.8, "ay": 0.7})
    )
    assert submitted.state == answer


# P(ax) = e / (e + 2) = 0.576 outweighs P(by) + P(cy) = 0.424, but (2 √0.212)² = 0.848 outweighs it in turn.
AGREEING = {"a": 0.6, "b": 0.5, "c": 0.5, "ax": 0.9, "by": 0.5, "cy": 0.5}


def test_amplitudes_reward_agreement():
    search, submitted, _ = run_search(Quantum(), WordProblem(), create_word_model(AGREEING))
    weights = {node.state: weight for node, weight in Quantum().compute_answer_weights(search).items()}
    assert weights == pytest.approx({"ax": 0.40461, "by": 0.59539}, abs=1e-5)
    assert submitted.state == "by"


def test_quantum_samples_answers_by_weight():
    strategy = Quantum(measure="sample")
    answers = [
        run_search(strategy, WordProblem(), create_word_model(AGREEING), seed=seed)[1].state for seed in range(300)
    ]
    assert answers.count("ax") / 300 == pytest.approx(0.405, abs=0.08)


def test_quantum_submits_a_verified_solution_regardless_of_the_vote():
    _, submitted, reason = run_search(Quantum(), WordProblem(goal="ax"), create_word_model(AGREEING))
    assert (submitted.state, reason) == ("ax", "solved")


@pytest.mark.parametrize("strategy_class", [BFS, ScoredBeam, Quantum, DFS, BestFirst, MCTS, LATS])
def test_a_path_may_be_deeper_than_the_call_stack(strategy_class):
    depth = sys.getrecursionlimit() + 50
    model = ScriptedModel(lambda request, index: "a" if request.kind == "propose" else "0.5")
    search, submitted, _ = run_search(strategy_class(verdicts=1), WordProblem(depth), model)
    assert compute_tree_metrics(search, submitted)[0]["tree_depth"] == submitted.depth == depth
