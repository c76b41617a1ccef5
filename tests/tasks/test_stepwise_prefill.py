"""A step is the next paragraph of a prefilled solution, or the first step of a prompted completion."""

import asyncio

import pytest
from helpers import ScriptedModel
from hypothesis import given
from hypothesis import strategies as st
from presets import build_strategy

from tot_bench.core import ModelBinding, Search
from tot_bench.tasks.common.stepwise import SolutionState
from tot_bench.tasks.qa.task import QA

SOLUTION = ["### Count the legs", "Each has four:", "\\[\n3 \\times 4 = 12\n\\]", "   Take one off.", "Answer: 11"]


async def supports_prefill():
    return True


def run_prefill_search(paragraphs, task=None, problem=None):
    """Run BFS on a model that always continues the same solution from the end of the prefill."""

    def generate_completion(request, sample_index):
        if request.kind == "value":
            return "Score: 8"
        solution = "\n\n".join(paragraphs) + "\n\n"
        assert solution.startswith(request.prefix)
        remainder = solution.removeprefix(request.prefix)
        return remainder.partition(request.sampling.stop[0])[0] if request.sampling.stop else remainder

    model = ScriptedModel(generate_completion)
    search = Search(problem or (task or QA()).examples()[0].problem, ModelBinding(model, can_continue=supports_prefill))
    node, _ = asyncio.run(build_strategy("bfs", "qa").run(search))
    return node, model.requests


def test_each_step_is_the_next_paragraph_of_the_cot_completion():
    node, requests = run_prefill_search(SOLUTION)
    assert [step.thought for step in node.path()[1:]] == SOLUTION
    assert node.state.answer == "11"
    steps = [request for request in requests if request.kind == "sample"]
    assert {request.messages[-1]["content"] for request in steps} == {QA().examples()[0].problem.attempt("cot").prompt}
    assert [request.prefix for request in steps[:2]] == ["", "### Count the legs\n\n"]


def test_headings_and_introductions_are_not_evaluated():
    _, requests = run_prefill_search(["It has 3 cats.", "**Legs**", "They have:", "12 legs.", "Answer: 12"])
    judged = [request.states[0].steps[-1] for request in requests if request.kind == "value"]
    assert judged == ["It has 3 cats.", "12 legs.", "12 legs."]


@pytest.mark.parametrize(
    ("last_paragraphs", "answer"),
    [
        (["**Answer:**", "12"], "12"),
        (["### Final answer", "12"], "12"),
        (["The answer is 12"], "12"),
        (["So we get $\\boxed{12}$."], "12"),
        (["It has many more."], None),
    ],
)
def test_prefilled_solution_has_same_answer_as_single_completion(last_paragraphs, answer):
    paragraphs = ["It has 3 cats.", *last_paragraphs]
    solution = QA().examples()[0].problem.attempt("cot").read("\n\n".join(paragraphs))
    assert run_prefill_search(paragraphs)[0].state.answer == (solution and solution.answer) == answer


def test_the_last_step_writes_the_rest_of_a_long_solution():
    node, requests = run_prefill_search(SOLUTION, QA(max_steps=2))
    assert (node.depth, node.state.answer) == (2, "11")
    assert [request.sampling.stop for request in requests if request.kind == "sample"] == [("\n\n",), ()]


def test_a_long_answer_keeps_all_its_paragraphs():
    node, _ = run_prefill_search(["Hmm.", "Answer: Because.", "And this."], problem=QA().pose("Why?").problem)
    assert node.state.answer == "Because.\n\nAnd this."


def test_tools_and_custom_step_prompt_disable_prefill(tmp_path):
    (tmp_path / "sample.jinja").write_text("One step for {{ statement }}")
    for task in (QA(prompts=str(tmp_path)), QA(tools={"calc": "Works out a sum."})):
        assert task.examples()[0].problem.sample(SolutionState()).prefill_variant is None


@pytest.mark.parametrize(
    ("completion", "step", "answer"),
    [
        ("Step 1: 3 * 4 = 12.\nStep 2: 12 - 1 = 11.\nAnswer: 11", "3 * 4 = 12.", None),
        ("3 * 4 = 12.\n\nLess one is 11.\n\n**Answer:** 11", "3 * 4 = 12.", None),
        ("3 * 4 = 12.\n\nSo it is $\\boxed{11}$.", "3 * 4 = 12.", None),
        ("1. Legs: 12\n2. Less one: 11\nAnswer: 11", "1. Legs: 12", None),
        ("It has 3 cats.\nThey have 12 legs.\nOne is lost.\nAnswer: 11", "It has 3 cats.", None),
        ("## Legs\n\nWe get:\n\n\\[\n12\n\\]\n\nNow subtract.\nAnswer: 11", "## Legs\nWe get:\n\\[\n12\n\\]", None),
        ("Multiply.\n\n$$3 \\cdot 4$$\n\nThen add.", "Multiply.\n$$3 \\cdot 4$$", None),
        ("Multiply.\nThat gives 12.", "Multiply.\nThat gives 12.", None),
        ("12 - 1 = 11.\n\nAnswer: 11", "12 - 1 = 11.", "11"),
        ("12 - 1 = 11.\n\n### Final Answer\n\n11\n\nThat is all.", "12 - 1 = 11.", "11"),
    ],
)
def test_only_first_step_of_a_completion_is_kept(completion, step, answer):
    (parsed,) = QA().examples()[0].problem.sample(SolutionState()).read(completion)
    assert parsed.state == SolutionState((step,), answer)


FRAGMENTS = ["Answer:", "\n", "\n\n", " ", "### a", "\\[", "\\]", "$$", "```", "Step 2:", "1. ", "So 4.", "\\boxed{4}"]
PROBLEMS = [QA().examples()[0].problem, QA().pose("Why?").problem]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_continuation_gives_a_step_or_nothing(text):
    for problem in PROBLEMS:
        steps = problem.sample(SolutionState(("Add.",), verbatim=True)).prefill_variant.read(text)
        assert steps is None or len(steps) == 1
        for step in steps or ():
            assert step.thought.strip()
            assert step.state.answer or len(step.state.steps) == 2
