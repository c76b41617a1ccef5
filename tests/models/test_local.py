import asyncio
import math
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from pydantic import ValidationError

pytest.importorskip("torch")

from tiny_models import save_tiny_model

from tot_bench.core import ChoiceConstraint, ModelBinding, Request, RequestFailed, Sampling, Search, UserError
from tot_bench.models import local
from tot_bench.models.local import Local, generation
from tot_bench.models.local.engine import Engine
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.sampling import Sample
from tot_bench.tasks.game24.task import Game24

DIGITS = ChoiceConstraint(list("0123456789"), num_choices=3)
CONSTRAINED = Request("propose", "Numbers", range(5), Sampling(temperature=2), constraint=DIGITS)
UNCONSTRAINED = Request("io", "Numbers", range(5), Sampling(temperature=1, max_tokens=6))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


def run_and_close(model, action):
    async def run():
        try:
            return await action()
        finally:
            await model.close()

    return asyncio.run(run())


def complete(name, *requests, **settings):
    """Return the completions or the error of each request."""
    model = Local(name=name, **{"dtype": "float32", **settings})
    return run_and_close(model, lambda: asyncio.gather(*map(model.complete, requests), return_exceptions=True))


@pytest.mark.parametrize("sample_request", [CONSTRAINED, UNCONSTRAINED], ids=["constrained", "unconstrained"])
def test_samples_are_independent_and_do_not_depend_on_the_batch(model_directory, sample_request):
    samples, other_example, _ = complete(
        model_directory,
        sample_request,
        replace(sample_request, example="other"),
        replace(sample_request, prompt="Numbers, and more"),
    )
    assert len({completion.text for completion in samples}) == 5
    assert samples != other_example
    assert complete(model_directory, replace(sample_request, draws=[3, 1]), concurrency=1) == [[samples[3], samples[1]]]


def test_constrained_completion_has_distinct_choices_then_the_next_constraint(model_directory):
    constraint = ChoiceConstraint(
        ["a", "b", "b", "c"],
        num_choices=8,
        get_next_constraint=lambda line: ChoiceConstraint([f"after {line}"], get_next_constraint=lambda _: None),
    )
    for completion in complete(model_directory, replace(CONSTRAINED, constraint=constraint))[0]:
        *sampled, last = completion.text.split("\n")
        assert (sorted(sampled), last, completion.finish) == (["a", "b", "c"], f"after {sampled[-1]}", "stop")


def test_constrained_completion_is_metered_and_truncated_like_an_unconstrained_one(model_directory):
    (full, *_), (truncated, *_), (generated, *_) = complete(
        model_directory, CONSTRAINED, replace(CONSTRAINED, sampling=Sampling(2, max_tokens=5)), UNCONSTRAINED
    )
    assert (full.prompt_tokens, full.completion_tokens) == (generated.prompt_tokens, 6)
    assert (truncated.text, truncated.finish) == (full.text[:4], "length")


def test_generation_stops_at_eos_or_the_default_max_tokens(model_directory, monkeypatch):
    monkeypatch.setattr(generation, "DEFAULT_MAX_TOKENS", 60)
    (completions,) = complete(
        model_directory, replace(UNCONSTRAINED, draws=range(30), sampling=Sampling(temperature=5))
    )
    assert {item.completion_tokens for item in completions if item.finish == "length"} == {60}
    assert min(item.completion_tokens for item in completions if item.finish == "stop") < 60
    assert not any("<end>" in completion.text for completion in completions)


def test_constrained_false_ignores_the_constraint(model_directory):
    assert not Local(constrained=False).uses_constraints
    assert complete(model_directory, replace(UNCONSTRAINED, constraint=DIGITS), constrained=False) == complete(
        model_directory, UNCONSTRAINED
    )


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_a_model_without_a_chat_template_stays_within_its_context(tmp_path, dtype):
    name = save_tiny_model(tmp_path, "gpt2", chat=False, max_position_embeddings=12)
    endless = replace(UNCONSTRAINED, sampling=Sampling(temperature=0))
    too_long = [replace(request, prompt="x" * 12) for request in (UNCONSTRAINED, CONSTRAINED)]
    constrained, generated, longer, *failures = complete(
        name,
        replace(CONSTRAINED, constraint=ChoiceConstraint("ab")),
        endless,
        replace(endless, prompt="xxxxxx"),
        *too_long,
        dtype=dtype,
    )
    assert {completion.text for completion in constrained} <= {"a", "b"}
    assert {(item.prompt_tokens + item.completion_tokens, item.finish) for item in generated + longer} == {
        (12, "length")
    }
    assert all(isinstance(failure, RequestFailed) and "context length is 12" in str(failure) for failure in failures)


@pytest.mark.parametrize("strategy", [BFS(beam_width=2), Sample(style="cot", samples=2)], ids=["bfs", "cot"])
def test_constraints_make_even_a_random_model_play_legal_moves(model_directory, strategy):
    model = Local(name=model_directory)
    searches = [Search(e.problem, ModelBinding(model, constrained=True), example=e.id) for e in Game24().examples()[:3]]
    run_and_close(model, lambda: asyncio.gather(*map(strategy.run, searches)))
    for search in searches:
        assert any(node.finished for node in search.nodes)
        assert search.meter.illegal_steps == 0
        assert +search.meter.generator.counts == +search.meter.evaluator.counts == {}


def test_episodes_share_batches_and_each_batch_is_delivered_as_it_ends(model_directory, monkeypatch):
    sizes, delivered, run = [], threading.Event(), Engine.run

    def record_batch(engine, jobs):
        assert not sizes or delivered.wait(30)
        sizes.append(len(jobs))
        return run(engine, jobs)

    async def send(index):
        await model.complete(replace(CONSTRAINED, prompt=str(index % 8), example=str(index)))
        delivered.set()

    monkeypatch.setattr(Engine, "run", record_batch)
    model = Local(name=model_directory, concurrency=4)
    run_and_close(model, lambda: asyncio.gather(*map(send, range(16))))
    assert sizes == [4, 4]


def test_close_aborts_the_current_batch(model_directory, monkeypatch):
    started, finished, run = threading.Event(), [], Engine.run

    def run_repeatedly(engine, jobs):
        started.set()
        for _ in range(1000):
            run(engine, jobs)
        finished.append(True)

    async def interrupt():
        waiting = asyncio.ensure_future(model.complete(UNCONSTRAINED))
        await asyncio.to_thread(started.wait, 30)
        await model.close()
        with pytest.raises(asyncio.CancelledError):
            await waiting

    monkeypatch.setattr(Engine, "run", run_repeatedly)
    model = Local(name=model_directory)
    run_and_close(model, interrupt)
    assert not finished


def test_an_unknown_model_is_one_clear_line(tmp_path):
    for name in (str(tmp_path), str(tmp_path / "missing")):
        for error in complete(name, UNCONSTRAINED, CONSTRAINED):
            assert isinstance(error, UserError)
            assert str(error).startswith(f"model.name: cannot load '{name}'") and "\n" not in str(error)


def test_unavailable_device_is_an_error(model_directory):
    with pytest.raises(ValidationError):
        Local(device="gpu")
    (error,) = complete(model_directory, UNCONSTRAINED, device="cuda:99")
    assert isinstance(error, UserError) and "model.device" in str(error)


def test_missing_extra_error_lists_the_alternatives(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"\[local\].*model=openai.*model=sim"):
        Local().check()


def test_identity_changes_only_with_what_affects_completions(tmp_path):
    name = save_tiny_model(tmp_path / "model")
    before = Local(name=name).identity()
    assert Local(name=name, concurrency=1, device="cpu").identity() == before
    assert Local(name=name, constrained=False).identity() != before
    save_tiny_model(name, num_hidden_layers=1)
    assert Local(name=name).identity() != before


def test_auto_dtype_has_the_identity_of_the_resolved_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    for flags, dtype, other in [("avx2", "float32", "bfloat16"), ("avx2 avx512_bf16", "bfloat16", "float32")]:
        local.CPU_INFO_PATH.write_text(f"flags: {flags}")
        assert Local(dtype=dtype).identity() == Local(device="cpu").identity() != Local(dtype=other).identity()


def test_logprobs_are_the_models_own_whatever_the_temperature(model_directory):
    greedy_sampling, hot_sampling, single_token = (
        Sampling(temperature, tokens, logprobs=1000) for temperature, tokens in [(0, 3), (5, 3), (5, 1)]
    )
    (greedy, *_), (sampled, *_), (single, *_) = complete(
        model_directory, *(replace(UNCONSTRAINED, sampling=s) for s in (greedy_sampling, hot_sampling, single_token))
    )
    assert "".join(token.text for token in greedy.logprobs) == greedy.text
    assert all(token.top[0] == (token.text, token.logprob) for token in greedy.logprobs)
    first = [[logprob for _, logprob in item.logprobs[0].top] for item in (greedy, sampled, single)]
    assert first[0] == pytest.approx(first[1], abs=1e-4) and first[0] == pytest.approx(first[2], abs=1e-4)
    assert sum(map(math.exp, first[0])) == pytest.approx(1)


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
@pytest.mark.parametrize(
    "sample_request",
    [replace(CONSTRAINED, constraint=ChoiceConstraint("0123")), UNCONSTRAINED],
    ids=["constrained", "unconstrained"],
)
def test_each_filter_at_its_narrowest_is_greedy(model_directory, sample_request, setting):
    samplings = Sampling(0, 6), Sampling(3, 6, **setting), Sampling(3, 6, top_k=0, top_p=1, min_p=0)
    greedy, filtered, unfiltered = complete(
        model_directory, *(replace(sample_request, sampling=sampling) for sampling in samplings)
    )
    assert greedy == filtered != unfiltered


def test_completion_continues_the_prefill_and_ends_before_a_stop_string(model_directory):
    def generate(**changes):
        prefix = changes.pop("prefix", "")
        request = replace(CONSTRAINED, constraint=None, prefix=prefix, sampling=Sampling(0, 9, **changes))
        return complete(model_directory, request)[0][0]

    tokens = generate(prefix="Sure", logprobs=0).logprobs
    letter = next(token.text for token in tokens[1:] if token.text.isascii())
    full, stopped = generate(prefix="Sure"), generate(prefix="Sure", stop=(letter,))
    assert (stopped.text, stopped.finish) == (full.text.partition(letter)[0], "stop")
    assert full.prompt_tokens > generate().prompt_tokens and full.text != generate().text


def test_torch_is_not_imported_without_a_request():
    program = (
        "import asyncio, sys; from tot_bench.models.local import Local; model = Local();"
        "model.check(); model.identity(); asyncio.run(model.close());"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
