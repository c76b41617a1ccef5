import asyncio
import json
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest
from helpers import ScriptedModel
from toy import WordProblem, create_word_model, get_visited_states, run_search

from tot_bench.core import Budget, Completion, Kind, ModelBinding, Price, Question, RequestFailed, Search
from tot_bench.core.usage_tracker import TrackedModel
from tot_bench.strategies.beam import ScoredBeam
from tot_bench.strategies.best_first import BestFirst
from tot_bench.strategies.best_of_k import BestOfK
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.cot_sc import SelfConsistency
from tot_bench.strategies.dfs import DFS
from tot_bench.strategies.lats import LATS
from tot_bench.strategies.mcts import MCTS
from tot_bench.strategies.quantum import Quantum
from tot_bench.strategies.refine import Refine
from tot_bench.strategies.sampling import Sample

ANYTIME = [DFS(), BestFirst(), MCTS(), LATS(), Sample(samples=9), SelfConsistency(), BestOfK()]
STRATEGIES = [*ANYTIME, BFS(), ScoredBeam(), Quantum(), Refine(), Refine(start=BFS()), BestOfK(evaluator="vote")]


def get_name(strategy):
    return type(strategy).__name__


def generate_random_text(request, index):
    """Generate a random tree with early answers, duplicate steps and some unparseable completions."""
    rng = Random(request.draw_key(index))
    match request.kind:
        case "propose":
            return " ".join(rng.choices(["a", "b", "c", "d", "e."], k=4))
        case "value":
            return rng.choice(["?", "0", "0.2", "0.4", "0.6", "0.9"])
        case "vote":
            return f"Best choice: {rng.randint(1, len(request.states))}"
    return "".join(rng.choices("abc", k=3))


def get_trace(search):
    return [(node.state, node.score, node.visit, node.cumulative_usage, node.calls) for node in search.nodes]


@dataclass
class DelayedModel:
    """Responds after a random number of event loop iterations, and records the peak number of concurrent requests."""

    rng: Random
    script: object = generate_random_text
    waiting: int = 0
    peak: Counter = field(default_factory=Counter)

    async def complete(self, request):
        self.waiting += 1
        self.peak[request.kind] = max(self.peak[request.kind], self.waiting)
        for _ in range(self.rng.randint(1, 9)):
            await asyncio.sleep(0)
        self.waiting -= 1
        return await ScriptedModel(self.script).complete(request)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=get_name)
def test_results_do_not_depend_on_response_order(strategy):
    expected, answer, _ = run_search(strategy, WordProblem(3), ScriptedModel(generate_random_text))
    for delay_seed in range(3):
        search, submitted, _ = run_search(strategy, WordProblem(3), DelayedModel(Random(delay_seed)))
        assert (get_trace(search), submitted.id) == (get_trace(expected), answer.id)


@pytest.mark.parametrize(("strategy", "expected_concurrency"), [(BFS(), 4), (MCTS(), 3), (LATS(parallel=3), 3)])
def test_independent_expansions_run_concurrently(strategy, expected_concurrency):
    """MCTS expands the first of four children while it scores the other three, and then those three at once."""
    scores = {first + second: 0.5 for first in "abcd" for second in ("", "x")}
    model = DelayedModel(Random(0), create_word_model(scores).script)
    search, _, _ = run_search(strategy, WordProblem(), model)
    assert (sorted(get_visited_states(search)), model.peak["propose"]) == (sorted(scores), expected_concurrency)


def test_value_requests_run_concurrently():
    model = DelayedModel(Random(0))
    run_search(BestOfK(samples=3), WordProblem(3), model)
    assert model.peak["value"] == 3


@pytest.mark.parametrize("problem", [WordProblem(3), WordProblem(3, goal="bca"), WordProblem(4, concludes=True)])
@pytest.mark.parametrize("strategy", ANYTIME, ids=get_name)
def test_a_smaller_node_budget_gives_a_prefix_of_a_longer_run(strategy, problem):
    assert strategy.anytime
    for seed in range(2):
        longer, _, _ = run_search(strategy, problem, ScriptedModel(generate_random_text), seed=seed, nodes=25)
        assert longer.nodes_visited
        for node in filter(lambda node: node.visit, longer.nodes):
            search, submitted, _ = run_search(
                strategy, problem, ScriptedModel(generate_random_text), seed=seed, nodes=node.visit
            )
            assert (search.nodes_visited, submitted.id, search.meter.usage) == (
                node.visit,
                node.leader.id,
                node.cumulative_usage,
            )


@pytest.mark.parametrize("strategy", [BestFirst(), MCTS(), LATS()], ids=get_name)
def test_an_exhausted_tree_ends_the_search_with_each_state_visited_once(strategy):
    search, _, reason = run_search(strategy, WordProblem(3), ScriptedModel(generate_random_text))
    assert sorted(get_visited_states(search)) == sorted({node.state for node in search.nodes[1:]})
    assert reason == "finished"


@pytest.mark.parametrize("limit", ["tokens", "usd"])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=get_name)
def test_an_exhausted_budget_starts_no_batch_and_submits_a_generated_answer(strategy, limit):
    for tokens in (1, 40, 150, 400):
        binding = ModelBinding(ScriptedModel(generate_random_text), price=Price(input=1e6, output=1e6))
        search, submitted, reason = run_search(strategy, WordProblem(3), binding, **{limit: tokens})
        assert reason in ("finished", f"budget.{limit}")
        assert submitted.finished == any(node.finished for node in search.nodes)
        # A batch has one request kind, so calls before the last run of equal kinds precede the last batch.
        calls = list(search.meter.transcript)
        while calls and calls[-1].request.kind == search.meter.transcript[-1].request.kind:
            calls.pop()
        prompts = calls if limit == "usd" else [call for call in calls if call.request.draws[0] == 0]
        assert 10 * len(prompts) + sum(5 * len(call.completions) for call in calls) < tokens


@pytest.mark.parametrize("evaluator", ["value", "vote"])
def test_best_of_k_reserves_tokens_for_scoring(evaluator):
    words = [f"a{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    model = create_word_model({word: 0.9 if word == "ac" else 0.1 for word in words}, words)
    search, submitted, _ = run_search(
        BestOfK(samples=26, evaluator=evaluator, verdicts=1), WordProblem(), model, tokens=120
    )
    assert submitted.state == "ac"
    assert search.meter.usage.tokens <= 135


@pytest.mark.parametrize(("budget", "reason"), [({"nodes": 4}, "budget.nodes"), ({"tokens": 30}, "budget.tokens")])
def test_sampling_stops_at_the_budget_and_reports_the_limit(budget, reason):
    search, _, stop_reason = run_search(
        SelfConsistency(samples=50), WordProblem(3), ScriptedModel(generate_random_text), **budget
    )
    assert (search.nodes_visited, stop_reason) == (4, reason)


def test_a_repeated_call_requests_only_missing_samples():
    model = ScriptedModel(generate_random_text)
    search = Search(WordProblem(3), ModelBinding(model), budget=Budget(nodes=5))
    first = asyncio.run(search.attempt("cot", 3))
    search.enter(first)
    assert asyncio.run(search.attempt("cot", 3)) == first
    assert len(asyncio.run(search.attempt("cot", 9))) == 5
    assert [list(request.draws) for request in model.requests] == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("failure", ["raises", "too few"])
def test_a_failed_request_sets_no_score_and_the_rest_of_its_batch_is_metered(failure):
    script = create_word_model({"a": 0.5, "b": 0.5, "c": 0.5})

    class FailingModel:
        async def complete(self, request):
            if request.states != ("a",):
                return await script.complete(request)
            if failure == "raises":
                raise RequestFailed("no response")
            return []

    search = Search(WordProblem(), ModelBinding(FailingModel()))
    with pytest.raises(RequestFailed):
        asyncio.run(BFS().run(search))
    assert [node.score for node in search.nodes] == [None] * 4
    assert search.meter.usage.requests == 3


def test_an_unparseable_value_is_counted_and_sets_no_score():
    search, _, _ = run_search(BFS(verdicts=2), WordProblem(1), create_word_model({"a": "?", "b": 0.0}))
    assert [node.score for node in search.nodes[1:]] == [None, 0.0]
    assert search.meter.evaluator.counts["parse_failures"] == 2


def test_a_separate_evaluator_receives_only_value_requests():
    generator, evaluator = ScriptedModel(generate_random_text), ScriptedModel(generate_random_text)
    search = Search(WordProblem(), ModelBinding(generator), evaluator=ModelBinding(evaluator))
    asyncio.run(BFS().run(search))
    assert [{request.kind for request in model.requests} for model in (generator, evaluator)] == [
        {"propose"},
        {"value"},
    ]
    assert search.meter.evaluator.usage.requests == len(evaluator.requests)


def test_kinds_compare_and_serialize_as_plain_strings():
    search, _, _ = run_search(BFS(), WordProblem(), create_word_model({"a": 1, "ax": 1}))
    operations = [node.operation for node in search.nodes]
    assert [type(operation) for operation in operations] == [str] * 3
    assert repr(operations) == "['root', 'propose', 'propose']"
    assert json.dumps(operations) == '["root", "propose", "propose"]'
    assert {"propose": 1}[Kind.PROPOSE] == 1


@pytest.mark.parametrize(("requires_full_completion", "truncations"), [(True, 1), (False, 0)])
def test_truncation_is_counted_only_if_the_full_completion_is_required(requires_full_completion, truncations):
    class SingleTokenModel:
        async def complete(self, request):
            return [Completion("yes", 5, 1, finish="length")]

    model = TrackedModel("scorer", ModelBinding(SingleTokenModel()), "", 0, [])
    asyncio.run(
        model.sample_and_parse(
            Question("my own kind", "Well?", str, requires_full_completion=requires_full_completion), 1
        )
    )
    assert model.counts["truncations"] == truncations


def test_requests_and_nodes_hold_their_kinds_as_plain_strings():
    search = Search(WordProblem(), ModelBinding(create_word_model({"a": 1, "b": 0}, attempts=["cd"])))
    asyncio.run(search.score(asyncio.run(search.generate([search.root])), "vote"))
    asyncio.run(search.attempt("in verse"))  # a task-defined style
    kinds = [call.request.kind for call in search.meter.transcript] + [node.operation for node in search.nodes]
    assert kinds == [Kind.PROPOSE, Kind.VOTE, "in verse", Kind.ROOT, Kind.PROPOSE, Kind.PROPOSE, "in verse"]
    assert set(map(type, kinds)) == {str}  # YAML cannot serialize a str subclass
