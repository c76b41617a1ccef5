"""Golden trees for dvts, particles and ab_mcts, derived from their definitions."""

import asyncio
from collections import Counter
from random import Random

import pytest
from helpers import ScriptedModel
from toy import WordProblem, create_word_model, get_visited_states, run_search

from tot_bench.core import ModelBinding, Search
from tot_bench.strategies.ab_mcts import ABMCTS, MAX_CONSECUTIVE_PARSE_FAILURES, BetaPosterior
from tot_bench.strategies.dvts import DVTS
from tot_bench.strategies.particles import Particles


def create_step_model(steps, scores):
    """Return a model whose sample n of a state is letter n of `steps[state]`. A space is unparseable."""

    def generate_text(request, index):
        state = request.states[0]
        return steps[state][index] if request.kind == "propose" else str(scores[state])

    return ScriptedModel(generate_text)


def test_extend_uses_a_new_sample_for_each_entry():
    model = create_step_model({"": "aba cd", "a": "x"}, {})
    search = Search(WordProblem(), ModelBinding(model))
    a, b, duplicate, unparseable = asyncio.run(search.extend([search.root] * 4))
    assert (a.state, b.state, duplicate, unparseable) == ("a", "b", a, None)
    successors = asyncio.run(search.extend([search.root, a, search.root]))
    assert [node.state for node in successors] == ["c", "ax", "d"]
    assert asyncio.run(search.extend([successors[1]])) == [successors[1]]
    assert [list(request.draws) for request in model.requests] == [[0, 1, 2, 3], [4, 5], [0]]


def test_dvts_keeps_the_best_step_of_each_tree_and_sums_the_scores_of_each_answer():
    # A beam of two would keep b and a. The second tree keeps its own best, d. Then y has 0.5 + 0.6, and x has 0.9.
    steps = {"": "abcd", "b": "xy", "d": "yz"}
    scores = {"a": 0.8, "b": 0.9, "c": 0.1, "d": 0.2, "bx": 0.9, "by": 0.5, "dy": 0.6, "dz": 0.1}
    search, submitted, _ = run_search(
        DVTS(trees=2, samples=2, verdicts=1), WordProblem(), create_step_model(steps, scores)
    )
    assert (get_visited_states(search), submitted.state) == (list(scores), "dy")
    assert [node.state for node in search.nodes if node.pruned] == ["a", "c"]
    assert search.meter.rounds == 4


def test_dvts_trees_at_one_state_share_its_value_but_sample_and_vote_separately():
    steps, scores = {"": "aaaa", "a": "xyyz"}, {"a": 0.5, "ax": 0.7, "ay": 0.4, "az": 0.1}
    search, submitted, _ = run_search(
        DVTS(trees=2, samples=2, verdicts=1), WordProblem(), create_step_model(steps, scores)
    )
    assert (submitted.state, search.meter.generator.usage.completions, search.meter.evaluator.usage.completions) == (
        "ay",
        8,
        4,
    )


def test_particles_follow_the_weights_and_submit_the_best_leaf():
    # The odds are 1e-7, 1e7 and 1e-7, so all three particles go on from b.
    steps, scores = {"": "abc", "b": "xyx"}, {"a": 0, "b": 1, "c": 0, "bx": 0.4, "by": 0.6}
    search, submitted, _ = run_search(
        Particles(particles=3, verdicts=1), WordProblem(), create_step_model(steps, scores)
    )
    assert (get_visited_states(search), submitted.state) == (list(scores), "by")
    assert [node.state for node in search.nodes if node.pruned] == ["a", "c"]


@pytest.mark.parametrize(("temperature", "fraction"), [(1, 6 / 7), (0.5, 36 / 37)])
def test_particles_are_resampled_by_their_odds(temperature, fraction):
    # 0.75 and 1/3 are odds of 3 and 1/2.
    steps, scores = {"": "ab" * 500, "a": "x" * 1000, "b": "x" * 1000}, {"a": 0.75, "b": 1 / 3, "ax": 0, "bx": 0}
    model = create_step_model(steps, scores)
    run_search(Particles(particles=1000, temperature=temperature, verdicts=1), WordProblem(), model)
    sample_counts = Counter(
        {request.states[0]: len(request.draws) for request in model.requests if request.kind == "propose"}
    )
    assert sample_counts["a"] + sample_counts["b"] == 1000
    assert sample_counts["a"] / 1000 == pytest.approx(fraction, abs=0.03)


class MeanRandom(Random):
    def betavariate(self, alpha, beta):
        return alpha / (alpha + beta)


def test_ab_mcts_goes_wider_while_new_answers_score_well_and_deeper_once_rewrites_do():
    # With each sample at its mean, (1/2 + sum) / (1 + count), at the root:
    # after aa, wider is 0.55 and deeper 0.5. After bb, wider is 0.4: deeper, to aa (0.55) and not bb (0.3).
    # After ab (0.9), deeper is 0.7; at aa wider is 0.7, so aa is rewritten again, to ac (0).
    # Then deeper is 0.467, still above 0.4. At aa wider has fallen to 0.467, below 0.5: ab is rewritten.
    scores = {"aa": 0.6, "bb": 0.1, "ab": 0.9, "ac": 0.0, "zz": 1.0}
    rewrites = {"aa": ["ab", "ac"], "ab": ["zz"]}

    def generate_text(request, index):
        state = request.states[0]
        if request.kind == "value":
            return str(scores[state])
        return rewrites[state][index] if request.kind == "refine" else ["aa", "bb"][index]

    search = Search(WordProblem(), ModelBinding(ScriptedModel(generate_text)))
    search.rng = MeanRandom()
    submitted, reason = asyncio.run(ABMCTS(verdicts=1).run(search))
    assert get_visited_states(search) == list(scores)
    assert ([node.state for node in submitted.path()], reason) == (["", "aa", "ab", "zz"], "finished")


def test_a_posterior_is_sampled_from_its_beta_distribution():
    posterior, rng = BetaPosterior(), Random(0)
    for score in (1, 1, 0.5):
        posterior.update(score)
    assert (posterior.alpha, posterior.beta) == (3, 1)
    assert sum(posterior.sample(rng) < 0.5 for _ in range(4000)) / 4000 == pytest.approx(0.5**3, abs=0.02)


def test_ab_mcts_stops_after_consecutive_parse_failures():
    search, _, reason = run_search(ABMCTS(), WordProblem(), create_word_model({}, attempts=[""] * 99))
    assert (search.meter.usage.completions, reason) == (MAX_CONSECUTIVE_PARSE_FAILURES, "finished")
