"""Tests reasoning on the local backend, with tiny models and each kind of real chat template."""

import asyncio
from dataclasses import replace

import pytest

pytest.importorskip("torch")

from tiny_models import create_tiny_model, create_tiny_tokenizer

from tot_bench.core import ChoiceConstraint, Message, Request, Sampling, UserError
from tot_bench.core.parsing import REASONING_BUDGET_MESSAGE
from tot_bench.models.local import Local
from tot_bench.models.local.engine import Engine
from tot_bench.models.local.sampling import Sampler
from tot_bench.models.local.template import PROBE_MESSAGES, ChatTemplate

TURNS = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"
HAS_TOGGLE = TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}"  # as Qwen3 and SmolLM3
OFF_BY_DEFAULT = TURNS + "{{ '<think>' if thinking else '</think>' }}"  # as DeepSeek V3.1
OPENS_REASONING = TURNS + "<think>{# </think> #}"  # as DeepSeek R1
KNOWS_TAGS = TURNS + "{# [/THINK] #}"  # as Magistral, and as Qwen3's variants that never think
UNCONSTRAINED = Request("io", "Numbers", range(2))
CONSTRAINED = replace(UNCONSTRAINED, constraint=ChoiceConstraint(["sure", "likely"]))


def create_tokenizer(source):
    tokenizer = create_tiny_tokenizer()
    tokenizer.chat_template = source
    return tokenizer


@pytest.mark.parametrize(
    ("source", "model_output", "thinking", "ending", "is_reasoning"),
    [
        (HAS_TOGGLE, "", None, "<think>\n", True),
        (HAS_TOGGLE, "", False, "<think></think>", False),
        (OFF_BY_DEFAULT, "", None, "</think>", False),
        (OFF_BY_DEFAULT, "", True, "<think>", True),
        (OPENS_REASONING, "", None, "<think>", True),
        (OPENS_REASONING, "", False, "<think>\n</think>\n\n", False),
        (KNOWS_TAGS, "[THINK]Hm", None, "[THINK]\n", True),
        (KNOWS_TAGS, "[THINK]Hm", False, "[THINK]\n\n[/THINK]\n\n", False),
        (KNOWS_TAGS, "It is 391", None, "", False),
        (TURNS, "", False, "", False),
    ],
)
def test_rendered_prompt_reports_whether_reasoning_follows(source, model_output, thinking, ending, is_reasoning):
    prompt = ChatTemplate(create_tokenizer(source), lambda _: model_output).render_prompt(
        PROBE_MESSAGES, Sampling(thinking=thinking)
    )
    assert (prompt.text.partition("<assistant>")[2], prompt.ends_in_reasoning) == (ending, is_reasoning)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (TURNS, {"thinking": True}, "does not reason"),
        (None, {"thinking_tokens": 5}, "does not reason"),
        (KNOWS_TAGS, {"thinking_tokens": 5}, "does not reason"),
        (HAS_TOGGLE, {"reasoning_effort": "high"}, "Use thinking_tokens"),
        (TURNS + "{{ 'Ponder:' if thinking }}", {"thinking_tokens": 5}, "requires one of these reasoning tags"),
    ],
)
def test_unsupported_reasoning_setting_is_an_error(source, settings, message):
    with pytest.raises(UserError, match=message):
        ChatTemplate(create_tokenizer(source), lambda _: "").render_prompt(PROBE_MESSAGES, Sampling(**settings))


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day():
    template = ChatTemplate(create_tokenizer("{{ strftime_now('%d %B %Y') }}"), lambda _: "")
    assert template.render_prompt(PROBE_MESSAGES, Sampling()).text == "01 January 2026"


def test_reasoning_is_detected_by_generation_when_the_template_is_ambiguous(monkeypatch):
    tokenizer, append_token = create_tokenizer(KNOWS_TAGS), Sampler.append_token
    assert (
        not Engine(create_tiny_model(), tokenizer).template.render_prompt(PROBE_MESSAGES, Sampling()).ends_in_reasoning
    )
    tokenizer.add_tokens(["[THINK]"], special_tokens=True)
    tag = len(tokenizer) - 1
    monkeypatch.setattr(Sampler, "append_token", lambda sampler, _, logits: append_token(sampler, tag, logits))
    assert (
        Engine(create_tiny_model(vocab_size=len(tokenizer)), tokenizer)
        .template.render_prompt(PROBE_MESSAGES, Sampling())
        .ends_in_reasoning
    )


@pytest.fixture
def complete(monkeypatch):
    """Return a function that forces a model to emit `script`, and returns its completion and the engine jobs."""

    def complete(request, source=HAS_TOGGLE, script="x" * 100, **settings):
        engine, jobs = Engine(create_tiny_model(), create_tokenizer(source)), []
        tokens, run, append_token = engine.tokenizer.encode(script), Engine.run, Sampler.append_token

        def append_scripted_token(sampler, _, logits):
            append_token(sampler, tokens[len(sampler.tokens)], logits)

        async def run_model():
            try:
                return await model.complete(replace(request, sampling=replace(model.sampling, stop=("y",))))
            finally:
                await model.close()

        with monkeypatch.context() as patch:
            patch.setattr(Local, "load_engine", lambda _: engine)
            patch.setattr(Sampler, "append_token", append_scripted_token)
            patch.setattr(Engine, "run", lambda engine, batch: jobs.extend(batch) or run(engine, batch))
            model = Local(**settings)
            return asyncio.run(run_model())[0], jobs

    return complete


@pytest.mark.parametrize("source", [HAS_TOGGLE, OPENS_REASONING], ids=["switch", "opens"])
@pytest.mark.parametrize("sample_request", [UNCONSTRAINED, CONSTRAINED], ids=["unconstrained", "constrained"])
def test_reasoning_ends_at_the_budget_and_the_model_answers(complete, sample_request, source):
    completion, jobs = complete(sample_request, source, "xxy" * 9, thinking_tokens=7)
    assert (completion.reasoning, completion.reasoning_tokens, completion.finish) == ("xxyxxyx", 7, "stop")
    # The stop string ends the answer, but not the reasoning.
    assert completion.text in (sample_request.constraint.choices if sample_request.constraint else ["xx"])
    assert jobs[-1].prefill == f"xxyxxyx{REASONING_BUDGET_MESSAGE}</think>\n\n"
    assert completion.prompt_tokens == len(create_tiny_tokenizer().encode(jobs[0].prompt))
    assert completion.completion_tokens > 7


@pytest.mark.parametrize("thinking", [None, True, False])
def test_reasoning_is_the_same_with_and_without_a_constraint(complete, thinking):
    (generated, _), (constrained, jobs) = (
        complete(sample_request, script="xy</think>", thinking=thinking)
        for sample_request in (UNCONSTRAINED, CONSTRAINED)
    )
    assert generated.reasoning == constrained.reasoning == ("" if thinking is False else "xy")
    assert generated.prompt_tokens == constrained.prompt_tokens
    assert REASONING_BUDGET_MESSAGE not in jobs[-1].prefill


@pytest.mark.parametrize("sample_request", [UNCONSTRAINED, CONSTRAINED], ids=["unconstrained", "constrained"])
def test_truncated_reasoning_has_no_answer(complete, sample_request):
    completion, _ = complete(sample_request, max_tokens=5)
    assert (completion.text, completion.reasoning, completion.finish) == ("", "xxxxx", "length")


def test_every_message_reaches_the_template(complete):
    chat = (Message("system", "A"), Message("user", "B"), Message("assistant", "C"), Message("user", "D"))
    _, jobs = complete(replace(CONSTRAINED, chat=chat), TURNS)
    assert jobs[0].prompt == "<system>A<user>B<assistant>C<user>D<assistant>"


@pytest.mark.parametrize(
    ("source", "thinking", "expected"), [(TURNS, None, True), (HAS_TOGGLE, None, False), (HAS_TOGGLE, False, True)]
)
def test_prefill_is_supported_only_without_reasoning(monkeypatch, source, thinking, expected):
    async def run_model():
        try:
            return await model.can_continue()
        finally:
            await model.close()

    monkeypatch.setattr(Local, "load_engine", lambda _: Engine(create_tiny_model(), create_tokenizer(source)))
    model = Local(thinking=thinking)
    assert asyncio.run(run_model()) is expected


def test_a_reasoning_prefill_precedes_the_generated_reasoning(complete):
    request = replace(UNCONSTRAINED, reasoning_prefix="Wait")
    completion, jobs = complete(request, script="xxy</think>")
    assert (completion.reasoning, jobs[0].prefill, jobs[-1].prefill) == ("xxy", "Wait", "Waitxxy</think>\n\n")
    with pytest.raises(UserError, match="needs a model that reasons"):
        complete(request, TURNS)
