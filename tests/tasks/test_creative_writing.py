import asyncio
from itertools import combinations

import pytest
from helpers import ScriptedModel, run_strategy
from hypothesis import given
from hypothesis import strategies as st
from presets import STRATEGIES, build_strategy

from tot_bench.core import ModelBinding, UserError
from tot_bench.core.usage_tracker import TrackedModel
from tot_bench.models.sim import Sim
from tot_bench.tasks.creative_writing.problem import Draft, compute_ending_accuracy, has_ending, parse_draft
from tot_bench.tasks.creative_writing.task import CreativeWriting

ENDINGS = ["It rained.", "I don’t mind.", 'She said "no" twice.', "We left."]
PASSAGE = "\n\n".join(f"Some words. {ending}" for ending in ENDINGS)
ORACLE = Sim(propose_error=0, judge_error=0)


def build_task_and_example(**settings):
    task = CreativeWriting(**settings)
    return task, task.build_example("test", ENDINGS)


def grade_with_judge(task, example, answer, model):
    return asyncio.run(
        task.assess(example, answer, TrackedModel("judge", ModelBinding(model), example.id, 0, []).sample_and_parse)
    )


def test_there_are_100_inputs_and_no_two_share_more_than_a_sentence():
    inputs = [set(example.problem.endings) for example in CreativeWriting().examples()]
    assert [len(endings) for endings in inputs] == [4] * 100
    assert max(len(first & second) for first, second in combinations(inputs, 2)) == 1


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        ("I don’t mind.", True),
        ("It was cold. **I don't  mind.**", True),
        ("He shrugged and said, “I don't mind!”", True),
        ("He shrugged. 'I don't mind.'", True),
        ("You know that I don't mind.", False),
        ("I don't mind. Not at all.", False),
        ("I do not mind.", False),
    ],
)
def test_ending_must_be_a_verbatim_complete_sentence(paragraph, expected):
    assert has_ending(paragraph, ENDINGS[1]) is expected


@pytest.mark.parametrize(
    ("passage", "accuracy"),
    [
        (PASSAGE, 1),
        (PASSAGE.replace("\n\n", "\n"), 1),
        (PASSAGE.replace("\n", "\r\n").replace("words. ", "words.\n"), 1),
        (f"# A title\n\n{PASSAGE}\n\n---", 1),
        (f"Sure!\n\nHere's the story:\n\n{PASSAGE}\n\nLet me know if you want changes.", 1),
        (PASSAGE.replace("Some", "**Paragraph 1:**\n\nSome"), 1),
        (PASSAGE.replace("Some", "Here are some"), 1),
        (PASSAGE.replace("rained", "snowed"), 0.75),
        (f"{PASSAGE}\n\nThe end.", 0.8),
        ("\n\n".join(ENDINGS[::-1]), 0),
        ("", 0),
    ],
)
def test_each_of_four_paragraphs_needs_its_own_ending(passage, accuracy):
    assert compute_ending_accuracy(passage, ENDINGS) == accuracy


@pytest.mark.parametrize(
    ("completion", "draft"),
    [
        ("Once.", Draft("", "Once.")),
        ("Plan:\n1. Go.\n\nPassage: \n\nOnce.", Draft("1. Go.", "Once.")),
        ("Sure!\n## Plan\n1. Go.\n**Passage:** Once.", Draft("1. Go.", "Once.")),
        ("Sure!\nPassage:\nOnce.", Draft("", "Once.")),
        ("Passage of time was slow.", Draft("", "Passage of time was slow.")),
        ("Once.\nPlan B: run.", Draft("", "Once.\nPlan B: run.")),
        ("Plan:\n1. Go.", None),
    ],
)
def test_parse_draft(completion, draft):
    assert parse_draft(completion) == draft


def test_passage_after_a_requested_plan_is_dropped():
    problem = build_task_and_example()[1].problem
    for completion in ("Plan:\n1. Go.\n\nPassage:\nOnce.", "1. Go.\nPassage:\nOnce.", "1. Go."):
        assert [step.state for step in problem.sample(Draft()).read(completion)] == [Draft("1. Go.")]
    assert [step.thought for step in problem.propose(Draft()).read("Plan 1: Go.\nPlan 2:\nStay.")] == ["Go.", "Stay."]


FRAGMENTS = st.sampled_from(["Plan:", "Passage", ":", "\n", " ", "*", "#", "Score: 0", "11", *ENDINGS])


@given(st.text() | st.lists(FRAGMENTS, max_size=40).map("".join))
def test_any_text_gives_a_result_or_none(text):
    task, example = build_task_and_example()
    draft = parse_draft(text)
    assert draft is None or draft.passage
    assert all(step.state.plan for step in example.problem.propose(Draft()).read(text) or [])
    assert 1 <= (example.problem.build_judge_question("").read(text) or 1) <= 10
    assert 0 <= task.grade(example, text).metrics["endings"] <= 1


def test_coherence_is_the_mean_of_the_parseable_ratings():
    completions = ["Score: 10", "No idea.", "Thus it is 7/10", "Score: 4", "Score: 70"]
    judge = ScriptedModel(lambda request, sample_index: completions[sample_index])
    grade = grade_with_judge(*build_task_and_example(instructions="Write like a pirate."), PASSAGE, judge)
    assert (grade.score, grade.solved, grade.metrics) == (6 / 9, True, {"coherence": 7, "endings": 1})
    assert "pirate" not in judge.requests[0].prompt


def test_unparseable_rating_scores_none_and_empty_passage_scores_zero():
    judge = ScriptedModel(lambda request, sample_index: "Lovely.")
    assert grade_with_judge(*build_task_and_example(), "", judge).score == 0
    assert not judge.requests
    grade = grade_with_judge(*build_task_and_example(), PASSAGE, judge)
    assert (grade.score, grade.metrics["coherence"], grade.solved) == (None, None, True)


@pytest.mark.parametrize(("verify", "winner"), [(False, 0), (True, 2)])
def test_verifier_excludes_incorrect_endings_from_votes(verify, winner):
    passages = ["Wrong.", "Also wrong.", PASSAGE, f"More. {PASSAGE}", "No."]

    def generate_completion(request, sample_index):
        if request.kind == "vote":
            return "Best choice: 1"
        return passages[sample_index] if request.states[0].plan else f"Plan: number {sample_index}"

    model = ScriptedModel(generate_completion)
    _, submitted = run_strategy(
        build_strategy("bfs", "creative_writing"), *build_task_and_example(verify=verify), model
    )
    assert [request.kind for request in model.requests] == ["sample", "vote", "sample", "vote"]
    assert submitted.state == Draft("number 0", passages[winner])


def test_feedback_quotes_the_missing_ending():
    feedback = build_task_and_example()[1].problem.feedback(Draft(passage=PASSAGE.replace("left", "stayed")))
    assert feedback == "Paragraph 4 must end with exactly this sentence: We left."


def test_pose_requires_four_sentences():
    task = CreativeWriting()
    for separator in (" ", "\n"):
        assert list(task.pose(separator.join(ENDINGS)).problem.endings) == ENDINGS
    assert task.pose("Dr. Who came. He ate. He slept. He left.").problem.endings[0] == "Dr. Who came."
    with pytest.raises(UserError, match="four sentences"):
        task.pose("One. Two.")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in STRATEGIES]
    + [(name, {"generator": "propose", "evaluator": "value"}) for name in ("bfs", "dfs")],
)
def test_every_strategy_scores_one_with_an_oracle(name, settings, verify):
    task, example = build_task_and_example(verify=verify)
    _, submitted = run_strategy(build_strategy(name, "creative_writing", **settings), task, example, ORACLE, nodes=40)
    grade = grade_with_judge(
        task, example, example.problem.answer(submitted.state) or "", ORACLE.create_model(task, example)
    )
    assert (grade.score, grade.solved) == (1, True)


def test_plans_and_votes_help_the_simulated_writer():
    task = CreativeWriting()

    def sum_scores(name):
        strategy = build_strategy(name, "creative_writing")
        passages = [
            (example, run_strategy(strategy, task, example, Sim())[1].state.passage) for example in task.examples()
        ]
        return sum(grade_with_judge(task, e, passage, ORACLE.create_model(task, e)).score for e, passage in passages)

    assert sum_scores("io") < sum_scores("cot") < sum_scores("bfs")
