"""Free-form steps, rubrics, tools and custom prompts."""

import pytest
from helpers import ScriptedModel, run_strategy
from hypothesis import given
from hypothesis import strategies as st
from presets import STRATEGIES, build_strategy

from tot_bench.core import UserError
from tot_bench.models.sim import Sim
from tot_bench.tasks.common.stepwise import SolutionState
from tot_bench.tasks.qa.task import QA

TOOLS = {"calc": "Works out a sum."}


def build_problem(**settings):
    return QA(**settings).examples()[0].problem


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("42", "42"),
        ("6 * 7 is 42.\n**Answer:** 42\nLet me know if that helps!", "42"),
        ("Answer: 41\nNo, wait.\n### Final Answer\n\n```\n42\n```", "42"),
        ("We multiply.\nSo $\\boxed{\\frac{84}{2}}$ it is.", "\\frac{84}{2}"),
        ("We multiply. <answer>42</answer>", "42"),
        ("We multiply.\n#### 42", "42"),
        ("We multiply.\nThe answer is **42**.", "42"),
        ("First we multiply.\nThen we add.", None),
        ("Answer:", None),
    ],
)
def test_answers_are_found(completion, answer):
    state = build_problem().attempt("cot").read(completion)
    assert (state and state.answer) == answer


def test_posed_question_allows_multiline_answer():
    state = QA().pose("Why?").problem.attempt("cot").read("Hmm.\nAnswer: Because.\n\nAnd also this.")
    assert state == SolutionState(("Hmm.",), "Because.\n\nAnd also this.")


@pytest.mark.parametrize(
    "completion",
    [
        "Two ways:\nOption 1: Add.\n**Option 2:** Guess. Answer: 3",
        "1. Add.\n2. Guess.\nAnswer: 3\n\nHope this helps!",
        "- Add.\n- Guess. Final answer: 3\n- One too many.",
    ],
)
def test_a_proposal_lists_alternatives(completion):
    steps = build_problem(proposals=2).propose(SolutionState()).read(completion)
    assert [step.state for step in steps] == [SolutionState(("Add.",)), SolutionState(("Guess.",), "3")]


def test_repeated_previous_steps_are_dropped():
    (step,) = build_problem().sample(SolutionState(("Add.",))).read("Step 1: Add.\nStep 2: Halve.")
    assert (step.state.steps, step.thought) == (("Add.", "Halve."), "Halve.")


def test_the_last_step_has_to_answer():
    task = QA(max_steps=3)
    model = ScriptedModel(
        lambda request, sample_index: {"sample": "Ponder.", "value": "Score: 5"}.get(request.kind, "9")
    )
    _, node = run_strategy(build_strategy("bfs", "qa"), task, task.examples()[0], model)
    assert node.state == SolutionState(("Ponder.", "Ponder."), "9")


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("logic: 10\nformal_logic: 1", 0.75),
        ("**Formal logic:** 10/10\n**Logic (1-10):** 4", 0.5),
        ("| Logic | 1 |\n| Formal logic | 1 |\nOn reflection, logic: 7", 0.5),
        ("Formal logic: 10", None),
        ("Logic: 4/5\nFormal logic: 5/5", None),
        ("Logic: 11\nFormal logic: 5", None),
    ],
)
def test_a_rubric_is_a_weighted_mean_of_all_its_criteria(completion, score):
    (question,) = build_problem(rubric={"logic": 3, "formal logic": 1}).value(SolutionState(("Add.",)))
    assert question.prompt.endswith("logic: N\nformal logic: N\n")
    assert question.read(completion) == pytest.approx(score)


FRAGMENTS = ["Answer:", "Option 1:", "Action: calc", "Observation:", "\\boxed{", "logic: ", "10", *'[](){}*`\n"- .']
PROBLEMS = [build_problem(tools=TOOLS, rubric={"logic": 1}), QA().pose("Why?").problem]


@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join))
def test_any_text_gives_a_result_or_none(text):
    for problem in PROBLEMS:
        state = problem.attempt("cot").read(text)
        assert state is None or state.answer
        assert all(
            step.thought
            for build_question in (problem.sample, problem.propose)
            for step in build_question(SolutionState()).read(text) or ()
        )
        assert 0 <= (problem.value(SolutionState())[0].read(text) or 0) <= 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_instructions_are_in_every_prompt_once_and_stay_text(name):
    task = QA(instructions="Say {{ 6 * 7 }}.")
    search, _ = run_strategy(build_strategy(name, "qa"), task, task.examples()[0], Sim(propose_error=0.9), nodes=30)
    assert {call.request.prompt.count("Say {{ 6 * 7 }}.\n") for call in search.meter.transcript} == {1}


def test_directory_or_file_overrides_individual_prompts(tmp_path):
    (tmp_path / "value.jinja").write_text("\ufeffRate {{ work }}", encoding="utf-8")
    for prompts in (str(tmp_path), {"value": str(tmp_path / "value.jinja")}):
        custom = build_problem(prompts=prompts)
        assert custom.value(SolutionState(("it",)))[0].prompt == "Rate Step 1: it"
        assert custom.attempt("cot").prompt == build_problem().attempt("cot").prompt


@pytest.mark.parametrize(
    ("name", "template", "message"),
    [
        ("valu.jinja", "", "has no prompt 'valu'. It has: .*value"),
        ("value.txt", "", "must be a directory of .jinja files"),
        ("value.jinja", "\n{% if %}", "value.jinja, line 2"),
        ("value.jinja", "{{ key }}", "'key' is undefined. It can use: statement, work"),
    ],
)
def test_invalid_prompt_raises_user_error(tmp_path, name, template, message):
    (tmp_path / name).write_text(template)
    with pytest.raises(UserError, match=message):
        build_problem(prompts=str(tmp_path)).value(SolutionState())
