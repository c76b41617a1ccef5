"""Each completion is metered once, and only questions with equal sampling settings share completions."""

import asyncio
import inspect
from dataclasses import dataclass, field, replace

import pytest
from toy import WordProblem

from tot_bench.core import Completion, ModelBinding, Question, Sampling, Search, UserError
from tot_bench.core.usage_tracker import TrackedModel

QUESTION = Question("judge", "Rate it.", str)
CALLS = {
    "generate_tests": lambda search: search.generate_tests(),
    "complete": lambda search: search.complete([]),
    "attempt": lambda search: search.attempt("cot"),
    "generate": lambda search: search.generate([search.root]),
    "extend": lambda search: search.extend([search.root]),
    "aggregate": lambda search: search.aggregate([]),
    "refine": lambda search: search.refine([]),
    "split": lambda search: search.split([]),
    "conclude": lambda search: search.conclude(search.root),
    "reflect": lambda search: search.reflect([]),
    "score": lambda search: search.score([]),
}


@dataclass
class AsyncModel:
    """Yields to the event loop before it responds, as a server does."""

    requests: list = field(default_factory=list)

    async def complete(self, request):
        self.requests.append(request)
        await asyncio.sleep(0)
        return [Completion(f"sample{index}", 10, 5) for index in request.draws]


def run_concurrently(coroutines):
    async def collect_results():
        return await asyncio.gather(*coroutines, return_exceptions=True)

    return asyncio.run(collect_results())


def test_concurrent_extend_calls_raise_and_are_not_metered():
    search = Search(WordProblem(), ModelBinding(AsyncModel()))
    _, *errors = run_concurrently([search.extend([search.root]) for _ in range(12)])
    assert search.meter.usage.completions == 1
    assert all(isinstance(error, UserError) for error in errors)
    nodes = asyncio.run(search.extend([search.root] * 11))
    assert [node.state for node in nodes] == [f"sample{index}" for index in range(1, 12)]
    assert search.meter.usage.completions == 12


@pytest.mark.parametrize(
    "name", [name for name, _ in inspect.getmembers(Search, inspect.iscoroutinefunction) if not name.startswith("_")]
)
def test_every_async_method_rejects_a_concurrent_call(name):
    search = Search(WordProblem(), ModelBinding(AsyncModel()))
    _, error = run_concurrently([search.generate([search.root]), CALLS[name](search)])
    assert isinstance(error, UserError)
    assert f"search.{name}() was called while search.generate() was running" in str(error)


def test_concurrent_judge_calls_are_metered_once():
    judge = TrackedModel("judge", ModelBinding(AsyncModel()), "", 0, [])
    outputs = run_concurrently([judge.sample_and_parse(QUESTION, count) for count in (1, 2, 3)])
    assert outputs[-1] == ["sample0", "sample1", "sample2"]
    assert judge.usage.completions == 3


@pytest.mark.parametrize(
    "overrides",
    [{"temperature": 0.7}, {"max_tokens": 5}, {"top_p": 0.5}, {"top_k": None}, {"stop": ["\n"]}, {"thinking": False}],
    ids=str,
)
def test_questions_with_different_sampling_do_not_share_samples(overrides):
    model, sampling = AsyncModel(), Sampling(temperature=1, top_k=20)
    tracked = TrackedModel("generator", ModelBinding(model, sampling), "", 0, [])
    overridden = replace(QUESTION, sampling=overrides)
    for question in (QUESTION, overridden, overridden):
        asyncio.run(tracked.sample_and_parse(question, 2))
    assert overridden.request_key != QUESTION.request_key
    assert [request.sampling for request in model.requests] == [sampling, replace(sampling, **overrides)]
    assert tracked.usage.completions == 4


def test_an_override_equal_to_the_default_shares_samples():
    tracked = TrackedModel("generator", ModelBinding(AsyncModel(), Sampling(temperature=1)), "", 0, [])
    for overrides in (None, {}, {"temperature": 1.0}, {"stop": []}):
        asyncio.run(tracked.sample_and_parse(replace(QUESTION, sampling=overrides), 2))
    assert tracked.usage.completions == 2
