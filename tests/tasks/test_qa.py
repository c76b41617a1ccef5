import asyncio
import json

import pytest
from helpers import ScriptedModel, run_strategy
from hypothesis import given
from hypothesis import strategies as st
from presets import STRATEGIES, build_strategy

from tot_bench.core import ModelBinding, UserError
from tot_bench.core.usage_tracker import TrackedModel
from tot_bench.grading.answer_types import Matcher
from tot_bench.grading.rules import MatchRules
from tot_bench.models.sim import Sim
from tot_bench.tasks.qa.problem import NUMBER_FORMAT
from tot_bench.tasks.qa.task import QA

ORACLE = Sim(propose_error=0, judge_error=0)
FRUIT = ["stone", "pear", "iron"]


def matches(answer, reference, match, tolerance=0):
    return Matcher(MatchRules(match, tolerance, padded_codes=match == "auto")).matches(answer, reference)


@pytest.fixture
def load_task(tmp_path):
    def load(row, **settings):
        (tmp_path / "q.json").write_text(json.dumps([{"question": "Which?", **row}]))
        task = QA(data=str(tmp_path / "q.json"), **settings)
        return task, task.examples()[0]

    return load


@pytest.mark.parametrize(
    ("reference", "correct", "incorrect"),
    [
        ("1250", ["$1,250.00", "1 250 km", r"\boxed{1{,}250}", "5 * 250 = 1250"], ["12500", "-1250", "1250 or 7", ""]),
        ("0.75", ["3/4", r"$\frac{3}{4}$", ".75", "75%"], ["75", "3", "3/0", "more than 0.75"]),
        ("7", ["seven", "7.0", "**7** bags, since 42 / 6 = 7"], ["17", "not 7", "7x", "7 (or maybe 8)"]),
        ("2000000", ["2 million", "2e6"], ["2"]),
        ("5 km", ["5", "5.0 km"], ["5 kg"]),
        ("007", ["007", "**007**."], ["7", "0070"]),
        ("NA", ["NA", "na."], ["", "nan", "None"]),
        ("Apollo 11", ["apollo 11"], ["11", "Gemini 11"]),
        ("Zürich", ["ZÜRICH", "Zu\u0308rich", "It is Zürich.", "Zürich (by far)"], ["not Zürich", "Bern or Zürich"]),
        ("The Hague", ["Hague"], ["The"]),
        ("St. Louis", ["st. louis"], ["St. Paul"]),
        ("yes", ["Yes, it can.", "True"], ["no", "yes or no", "yesterday"]),
        ("False", ["No."], ["No idea", "", "yes"]),
        ("?", ["?"], ["", "!"]),
        (
            "5",
            ["5.", "approx. 5"],
            [".5", "$.5", "minus 5", "sqrt(5)", "5k", "5 and a half", "half of 5", "5 is not it"],
        ),
        (".75", ["0.75"], ["75"]),
        ("-5", ["negative 5"], ["5"]),
        ("20", ["twenty", "20 play chess but not tennis"], ["It is not 20", "20 or 20.5"]),
        ("7/15", ["7/15 = 0.47", r"$\frac{7}{15} \approx 0.467$", "7/15, or about 46.7%"], ["0.47", "7/15 or 0.5"]),
        ("0.5", ["1/2 or 0.5", "0.5 or 50%"], ["0.5 or 0.501", "$0.5 or $0.6"]),
        ("8 hours", ["8 h", "8 hrs", "8 hour"], ["8 minutes"]),
        ("5 m", ["5 metres", "5 meters"], ["5 ms", "5 millimetres", "5 miles"]),
        ("(B)", ["B", "b.", "(B) Paris", "Option B"], ["A", "B or C", "Berlin", ""]),
        ("B", ["(B)", "B) Paris"], ["(C)", "B, C"]),
        ("Kit", ["Kit. She lied.", r"$\boxed{\text{Kit}}$. I hope it is correct."], ["Kit. Or Ida.", "Kit. Wait, no."]),
        ("Gen", ["gen"], ["Gen. Grant"]),
        ("J. K. Rowling", ["J.K. Rowling", "JK Rowling"], ["J. Rowling"]),
        ("USA", ["U.S.A."], ["U.S."]),
        ("1914-1918", ["1914–1918", "1914 - 1918"], ["1914"]),
        ("x + 1", ["x+1", "$x + 1$."], ["x - 1"]),
    ],
)
def test_reference_type_determines_matching(reference, correct, incorrect):
    assert [answer for answer in correct + incorrect if matches(answer, reference, "auto")] == correct


def test_match_setting_overrides_reference_type():
    assert matches("7", "007", "numeric")
    assert not matches("7.0", "7", "exact")
    assert [matches(answer, "200", "numeric", 0.05) for answer in ("190", "210", "211")] == [True, True, False]
    assert matches("103", "100", "numeric", 0.03)


FRAGMENTS = [
    "\\frac",
    "\\boxed{",
    "9" * 1000,
    "1e999",
    "/0",
    " or ",
    "yes",
    "million",
    "**",
    "$",
    "≈",
    *"12.,-=%{}() Aaſİ٣",
]
TEXT = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


PROBLEMS_BY_MATCH = {match: QA(match=match).pose("Which?").problem for match in ("auto", "exact", "numeric", "yes_no")}


@given(TEXT, TEXT, st.sampled_from(list(PROBLEMS_BY_MATCH)))
def test_any_answer_can_be_matched_and_matches_itself(answer, reference, match):
    assert matches(answer, reference, match) in (True, False)
    assert matches(answer, answer, match)
    assert isinstance(PROBLEMS_BY_MATCH[match].canonical(answer), str)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"choices": FRUIT, "answer": "b"}, {}),
        ({"options": "stone | pear | iron", "answer": "Pear"}, {}),
        ({"choices": json.dumps(FRUIT), "answer": 1}, {"choice_key": "from_0"}),
        ({"choices": str(FRUIT), "answer": "B"}, {}),
        ({"choices": "['stone' 'pear'\n 'iron']", "answer": "B"}, {}),
        ({"choices": ["", *FRUIT], "answer": 2}, {"choice_key": "from_0"}),
        ({"A": "stone", "B": "pear", "C": "iron", "D": "", "answer": 2}, {"choice_key": "from_1"}),
        ({"choices": {"text": FRUIT, "label": ["1", "2", "3"]}, "key": "2"}, {"answer_column": "key"}),
        ({"x": "stone", "y": "pear", "z": "iron", "answer": "B"}, {"choices_column": ["x", "y", "z"]}),
    ],
)
def test_choices_are_lettered_and_may_be_named_by_letter_or_text(load_task, row, settings):
    task, example = load_task(row, **settings)
    assert example.problem.statement == "Which?\nA) stone\nB) pear\nC) iron"
    correct, incorrect = ["B", "(b)", "Option B: pear", "a pear"], ["A", "D", "B) iron", "B or C", "B, C", ""]
    correct += [r"$\boxed{B}$.", "B is correct."]
    assert [answer for answer in correct + incorrect if task.grade(example, answer).solved] == correct


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"choices": FRUIT, "answer": 1}, {}, "matches none of its choices. Set task.choice_key"),
        ({"choices": ["B", "A"], "answer": "A"}, {}, "matches more than one"),
        ({"choices": "stone", "answer": "A"}, {}, "2 to 26 choices"),
        ({"answer": "A"}, {"match": "choice"}, "no choices"),
        ({"answer": "pear"}, {"match": "numeric"}, "not one number"),
        ({"answer": "pear"}, {"match": "yes_no"}, "not yes or no"),
        ({"answer": "['NYC', 'New York']"}, {}, "a list written as text"),
        ({"choices": '["stone", "pear"', "answer": "A"}, {}, "not a valid list"),
        ({"choices": ["", *FRUIT], "answer": "A"}, {}, "matches none"),
        ({"answer": "pear"}, {"context_column": "story"}, "no column 'story'"),
    ],
)
def test_ungradable_rows_are_rejected(load_task, row, settings, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        load_task(row, **settings)


def test_choice_that_starts_like_a_label_matches_by_text(load_task):
    task, example = load_task({"choices": ["B. cereus", "yeast"], "answer": "A"})
    assert [task.grade(example, answer).score for answer in ("B. cereus", "B.")] == [1, 0]


def test_vote_groups_notations_of_a_letter():
    assert set(map(PROBLEMS_BY_MATCH["auto"].canonical, ["B", "(B)", "B) Paris", "**(B)**."])) == {"b"}


def test_context_precedes_question_and_any_target_is_correct(load_task):
    task, example = load_task({"context": "A story.", "answer": {"text": ["NYC", "New York"]}})
    assert example.problem.statement == "A story.\n\nWhich?"
    assert [task.grade(example, answer).score for answer in ("nyc", "New York", "York")] == [1, 1, 0]


def test_question_without_target_is_not_graded(load_task):
    for task, example in [load_task({}, answer_column=None), (QA(), QA().pose("Why?"))]:
        assert (task.grade(example, "So.").score, task.grade(example, "").solved) == (None, None)


def test_vote_groups_equivalent_answers(load_task):
    completions = ["Answer: 8", "Answer: 0.5", "Answer: 8", "Answer: 1/2", r"So $\boxed{\frac12}$"]
    model = ScriptedModel(lambda request, sample_index: completions[sample_index])
    assert (
        run_strategy(build_strategy("cot_sc", "qa", samples=5), *load_task({"answer": "8"}), model)[1].state.answer
        == "0.5"
    )


def test_verify_checks_format_independently_of_target(load_task):
    def run_checks(target, **settings):
        problem = load_task({"answer": target}, **settings)[1].problem
        return [problem.check(problem.attempt("io").read(f"Answer: {answer}")) for answer in ("7", "8", "many")]

    assert (
        run_checks("7", answer_format=NUMBER_FORMAT) == run_checks("8", answer_format=NUMBER_FORMAT) == [None, None, 0]
    )
    assert run_checks("7") == run_checks("7", match="numeric") == run_checks("many") == [None, None, None]


@pytest.mark.parametrize(
    ("answer", "judge_completion", "score", "requests"),
    [
        ("Paris.", "Verdict: incorrect", 1, 0),
        ("", "Verdict: correct", 0, 0),
        ("France's capital", "They agree.\n**Verdict: Correct**", 1, 1),
        ("Lyon", "The reference is correct, but this differs.\nVerdict: incorrect", 0, 1),
        ("Lyon", "It would be correct for silk.\nVerdict: Not correct", 0, 1),
        ("Paris or Lyon", "Verdict: partially correct", 0, 1),
        ("Lyon", "Hard to say.", None, 2),
    ],
)
def test_judge_is_called_only_when_rules_reject(load_task, answer, judge_completion, score, requests):
    task, example = load_task({"answer": "Paris"}, match="judge", instructions="Be a pirate.")
    judge = ScriptedModel(lambda *_: judge_completion)
    grade = asyncio.run(
        task.assess(example, answer, TrackedModel("judge", ModelBinding(judge), example.id, 0, []).sample_and_parse)
    )
    assert (grade.score, len(judge.requests)) == (score, requests)
    assert all("Paris" in r.prompt and answer in r.prompt and "pirate" not in r.prompt for r in judge.requests)


@pytest.mark.parametrize(("retry", "score", "failures"), [("Verdict: incorrect", 0, 0), ("correct: no", None, 1)])
def test_judge_is_asked_once_more_before_it_counts_as_a_failure(load_task, retry, score, failures):
    task, example = load_task({"answer": "Paris"}, match="judge")
    model = ScriptedModel(lambda request, _: retry if "must be exactly" in request.prompt else "correct: no")
    judge = TrackedModel("judge", ModelBinding(model), example.id, 0, [])
    grade = asyncio.run(task.assess(example, "Lyon", judge.sample_and_parse))
    assert (grade.score, len(model.requests), judge.counts["parse_failures"]) == (score, 2, failures)


def test_shared_judge_rejections_never_score_as_correct(load_task, shared_dir):
    lines = (shared_dir / "cases" / "judge_rejections.jsonl").read_text(encoding="utf-8").splitlines()
    assert lines
    for case in map(json.loads, lines):
        task, example = load_task({"question": case["question"], "answer": case["reference"]}, match="judge")
        model = ScriptedModel(lambda *_, completion=case["judge_reply"]: completion)
        judge = TrackedModel("judge", ModelBinding(model), example.id, 0, [])
        answer = example.problem.attempt("cot").read(case["reply"]).answer
        grade = asyncio.run(task.assess(example, answer, judge.sample_and_parse))
        assert (grade.score, judge.counts["parse_failures"]) in ((0, 0), (None, 1)), case


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_answers_the_built_in_questions_with_an_oracle(name):
    task = QA(rubric={"logic": 2, "clarity": 1})
    assert len(task.examples()) == 40
    for example in task.examples()[::4]:
        _, node = run_strategy(build_strategy(name, "qa"), task, example, ORACLE, nodes=40)
        assert task.grade(example, node.state.answer or "").solved
