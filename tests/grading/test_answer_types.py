"""Answer types, reasoning formats, scale words and units, on model-written completions."""

import json

import pytest
from grading_helpers import METALS, assert_grades, group_answers, is_correct

from tot_bench.core import UserError
from tot_bench.core.parsing import split_reasoning, strip_reasoning
from tot_bench.grading import symbolic
from tot_bench.tasks.common.stepwise import StepwiseTask
from tot_bench.tasks.qa.task import QA, parse_judge_score

INLINE = "Which is even?\n(A) 7\n(B) 12\n(C) 9"
SELECT_ALL = "Select all that are metals.\nA) tin\nB) glass\nC) zinc\nD) chalk"

# fmt: off
COMPARISON_CASES = [
    ("Label each post.", "1,0,0", ["1, 0, 0", "[1,0,0]", "(1, 0, 0)", "1 0 0"], ["0,0,1", "1,0", "100", "{0,0,1}"]),
    ("Which posts are ironic?", "0,1,1", ["0, 1, 1"], ["1,1,0", "0,1"]),
    ("Label both.", "1,0", ["1, 0"], ["0,1", "1"]),
    ("Give x and y.", "3, 5", ["x = 3, y = 5", "(3, 5)", "3,5"], ["5, 3", "x = 5, y = 3", "(x, y) = (5, 3)"]),
    ("Solve the system.", "x=1, y=2", ["y = 2, x = 1", "1, 2"], ["x = 2, y = 1", "2, 1"]),
    ("Give the prices.", "100, 200, 300", ["100,200,300", "$100, $200, $300"], ["300,200,100"]),
    ("Give the path.", "3 1 2", ["3, 1, 2", "3 -> 1 -> 2", "\n3\n1\n2"], ["1 2 3", "312"]),
    ("Who finished?", "Ana, Bo, Cy", ["ana, bo and cy", "\n1. Ana\n2. Bo\n3. Cy"], ["Bo, Ana, Cy", "Ana, Bo or Cy"]),
    ("Find all roots.", "1, -2", ["-2, 1", r"\{-2, 1\}", "x = -2 or x = 1", "1, 1, -2"], ["1", "1, 2", "1, -2, 3"]),
    ("Find the eigenvalues.", "2, 2, 5", ["5, 2, 2"], ["2, 5, 5", "2, 5"]),
    ("Find all roots, in increasing order.", "1, 2", ["1, 2"], ["2, 1"]),
    ("Find all pairs.", "(1,2), (3,4)", ["(3, 4), (1, 2)"], ["(2, 1), (3, 4)"]),
    ("What is left?", r"\{1, 2, 3\}", ["3, 2, 1"], ["1, 2"]),
    (INLINE, "12", ["B", "(B) 12", "12.0", "option B"], ["A", "7", "(B) 7"]),
    (INLINE, "(B)", ["12", "b"], ["9", "B or C"]),
    ("Pick one: a) red b) blue", "b", ["B", "blue", "(b) blue"], ["red"]),
    (SELECT_ALL, "AC", ["C, A", "A and C", "AC", "A) tin, C) zinc", "tin, zinc", "A、C"], ["A", "A, B, C", "A or C"]),
    ("Put them in order. A) egg B) hen C) chick", "ACB", ["A, C, B"], ["A, B, C"]),
    ("How much?", "57", ["57 Äpfel", "57 cajas de fruta", "57 ящиков", "57個です", "57개", "๕๗ กล่อง", "٥٧", "५७ रुपये",
                         "五十七", "57千克", "Es sind 57 Kisten.", "57 bins", "Осталось 57 ящиков."],
     ["57 Millionen", "57 Mio. Euro", "57 millones", "57 milliards", "57 mila", "57 млн", "57億円", "57만 원", "57千",
      "57 लाख", "57 हजार", "57 হাজার", "57 ล้านบาท", "57 ribu", "57 triệu", "milioni 57", "不是57", "57 ألف"]),
    ("How much?", "57", ["R$ 57", "US$57", "₽57", "57 ₩", "Rp 57", "57 kr", "57 M", r"57\,M_{\odot}", r"57 L_\odot"],
     ["R$ 57 mil", "$57 M", "57M", "57 Tsd.", "57 Dutzend", "57 লক্ষ", "57 లక్షలు"]),
    ("How much?", "₽57", ["57"], ["₩57"]),
    ("How much?", "0.002", [r"2 \times 10^{-3} M"], []),
    ("How much?", "2 M", ["2M", "2"], ["2 m"]),
    ("How much?", r"\frac{1}{2} M", ["M/2"], ["0.5"]),
    ("How much?", "2 meV", ["2"], ["2 MeV"]),
    ("How far?", r"\boxed{4.5} pc", ["4.5", "4.5 parsecs"], ["4.5 km"]),
    ("Solve for a, b, c.", "1, 4, 2", ["a = 1, b = 4, c = 2"], ["a = 4, b = 2, c = 1", "4, 2, 1"]),
    ("Where?", "Łódź", ["Lodz"], ["Lods"]),
    ("When?", "12 September 1683", ["Sept. 12, 1683"], ["Sept. 13, 1683"]),
    ("How much?", "35000", ["3万5000", "3.5万", "三万五千", "35 Tausend", "35 mil", "3만 5천"], ["35 Millionen"]),
    ("How much?", "2500000", ["2,5 Millionen", "2.500.000", "25 lakh", "25,00,000"], ["2,5"]),
    ("How much?", "1234.5", ["1.234,5", "1 234,5"], ["1.234"]),
    ("他赚了多少万元？", "4", ["4万元"], ["4亿元"]),
    ("How much?", "8.3", [r"8.3\ \mathrm{J/(mol\cdot K)}", "8.3 J K⁻¹ mol⁻¹", r"8.3\,\mu\text{m}", r"8.3\,\Omega",
                          "8.3 m/s²", r"8.3 \mathrm{~T}", "8.3 kWh", r"8.3^{\circ} \mathrm{C}", "8.3 N·m", "8.3 MeV"],
     ["8.3 ab", "8.3 g h", r"8.3 \mathrm{e}^{2}", r"8.3 \mu"]),
    ("How much?", "6.0e-7", ["6 × 10⁻⁷ m", r"6\cdot 10^{-7}\,\mathrm{kg\,m^{-3}}", "6 x 10^-7 W/m^2"], ["6e7"]),
    ("How fast?", "9.8 m/s^2", [r"9.8\,\text{m s}^{-2}", "9.8 meters per second squared", "9.8"], ["9.8 m/s"]),
    ("How much?", "5 MW", ["5 megawatts", "5"], ["5 mW"]),
    ("Which?", "Co", ["Co."], ["CO"]),
    ("Where?", "São Paulo", ["Sao Paulo"], ["San Paulo"]),
    ("When?", "July 4, 1776", ["4 July 1776", "4th of July, 1776", "1776-07-04"], ["July 5, 1776", "1776", "July 4"]),
    ("Solve it.", r"\mathbf{y} = 2t", ["y(t) = 2t", "y - 2t = 0"], ["y^5 + 40v = 2t", "y^2 = 2t", "z = 2t"]),
    ("Solve it.", "y = 1/x", ["xy = 1"], ["xy = 2"]),
    ("Solve it.", r"\{x \mid x > 2\}", [r"(2, \infty)", "x > 2"], [r"x \ge 2", "x > 3"]),
    ("Solve it.", r"\{x | x < -1 \text{ or } x > 2\}", [r"(-\infty, -1) \cup (2, \infty)", "x > 2 or x < -1"],
     ["x > 2"]),
    ("Sort these words.", "fig lime pear", ["['fig', 'lime', 'pear']", "fig, lime, and pear"], ["lime, fig, pear"]),
    (r"Which? $\textbf{(A) } 3 \qquad \textbf{(B) } 5$", "5", ["B", "5"], ["A"]),
    ("Transpose it.", "2 8\n5 3", ["\n2 8\n5 3\n\nThe rows became columns.", "2 8\n5 3", "\n```\n2 8\n5 3\n```",
                                   "[[2, 8], [5, 3]]"], ["2 8", "\n5 3\n2 8", "\n2 8\n5 3\n1 1", "2 8 5 3"]),
    ("Draw it.", "#.\n.#", ["\n#.\n.#", "It is:\n#.\n.#"], ["\n.#\n#.", "It is:\n#.\n.#\nOr:\n.#\n#."]),
]
# fmt: on


@pytest.mark.parametrize(("question", "target", "correct", "incorrect"), COMPARISON_CASES)
def test_answer_type_decides_the_comparison(load_task, question, target, correct, incorrect):
    task, example = load_task(target, question=question)
    assert_grades(task, example, correct, incorrect)
    assert is_correct(task, example, task.format_reference(example))


def test_last_stated_answer_wins(load_task):
    correct = [
        "So \\boxed{63}.\nThat skips Friday, so the answer is 57.",
        "Answer: 63\nWait, that double counts. It should be 57.",
        "Answer: 63\n\nCorrection: 57",
        "Answer: 63\nWait, I forgot Friday.\nSo there are 57 crates.",
        "Answer: 57\nThe answer is **consistent** with it.",
        "Answer: 57\nThe answer is consistent with the total.",
        "Answer: 57\nWait, let me check. Yes, the answer is correct.",
        "\\boxed{57}\nIf Friday counted, the answer would be 63.",
        "Answer: 57\nConfidence: 90%",
        "Answer:\n57\nThis is 80 less 23.",
        "Answer: First we take 23 from 80.\nSo there are 57 crates.",
        "80 - 23 = 57\nคำตอบ: 57",
        "80 - 23 = 57\nVastaus: 57",
        "Wir rechnen 80 - 23.\nDie Antwort ist 57.",
        "80-23を計算します。答えは57です。",
        "80-23=57\n所以还剩57个箱子。",
        "80 - 23 = 57\nJibu ni 57.",
        "80 - 23 = 57\nउत्तर 57 है।",
        "Answer: 63\nSorry, I meant 57.",
        "Answer: 63\n\n**Revised answer:** 57",
        "Answer: 63\nOn second thought, the result is 57.",
        "Answer: 63\nLet me recheck: 80 - 23 = 57. So it should be 57.",
        "The answer is 63.\n\nWait, I misread. It should be 57.",
        "The answer is 57.\nWait, let me check: 57 + 23 is 80.",
    ]
    incorrect = ["\\boxed{57}\nOn reflection, the answer is 63.", "Answer: 57\nActually, it's 63."]
    assert_grades(*load_task("57"), correct, incorrect, prefix="")
    correct = ["Answer: A\nI was wrong: the answer is zinc.", "所以选C。", "正确答案是选项C", "Jibu: C"]
    correct += ["所以正确选项是C。", "本题选C", "Answer: A\nWait, I should pick C."]
    correct += ["Answer: C\nThe correct answer is the one that is grey."]
    assert_grades(*load_task("C", choices=METALS), correct, ["Answer: C\nNo. The best option is (D)."], prefix="")


@pytest.mark.parametrize(
    "template",
    [
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
        "analysis{}assistantfinal{}",
        "<|channel>thought\n{}<channel|>{}",
        "<seed:think>{}</seed:think>{}",
        "<thought>{}</thought>{}",
        "◁think▷{}◁/think▷{}",
    ],
)
def test_reasoning_is_split_from_content_even_if_truncated(template):
    assert split_reasoning(template.format("Answer: 1", "2")) == ("Answer: 1", "2")
    assert split_reasoning(template.partition("{}")[0] + "Answer: 1") == ("Answer: 1", "")
    assert strip_reasoning("analysis shows 2") == "analysis shows 2"


def test_custom_stepwise_task_keeps_a_block_whole():
    class GridTask(StepwiseTask):
        def examples(self): ...
        def grade(self, example, answer): ...

    read = GridTask(name="grid").problem("Transpose it.").attempt("cot").read
    completions = ["Answer:\n{}\nI swapped the axes.", "<answer>\n{}\n</answer>", "Answer: {}", "Answer:\n```\n{}\n```"]
    assert {read(completion.format("a b c\nd e f")).answer for completion in completions} == {"a b c\nd e f"}


@pytest.mark.parametrize("targets", [(["A", "C"], ["B"]), ("AC", "B"), ("A, C", "B"), ([1, 0, 1, 0], [0, 1, 0, 0])])
def test_select_all_asks_every_row_for_the_whole_set(load_task, targets):
    task, example = load_task(*targets, choices=METALS)
    assert_grades(task, example, ["C, A", "AC", "copper and zinc"], ["A", "A, B, C"])
    assert len({example.problem.attempt("io").prompt for example in task.examples()}) == 1
    assert "all the correct choices" in example.problem.attempt("io").prompt


def test_nested_mask_selects_the_choices_of_the_same_object(tmp_path):
    first, second = {"choices": METALS[::-1], "labels": [1, 0, 0, 0]}, {"choices": METALS, "labels": [1, 0, 1, 0]}
    (tmp_path / "q.json").write_text(json.dumps([{"question": "Which?", "mc1_targets": first, "mc2_targets": second}]))
    task = QA(data=str(tmp_path / "q.json"), answer_column="mc2_targets.labels")
    assert_grades(task, task.examples()[0], ["copper, zinc"], ["tin, iron"])


def test_ambiguous_list_names_the_setting(load_task):
    with pytest.raises(UserError, match=r"task\.answer_type"):
        load_task([1, 2])
    assert_grades(*load_task([1, 2], answer_type="sequence"), ["1, 2"], ["1", "2, 1"])
    assert_grades(*load_task([1, 2], answer_type="set"), ["2, 1"], ["1"])
    assert_grades(*load_task([1, 2], answer_type="number"), ["1", "2"], ["1, 2"])
    assert_grades(*load_task([1, 2], question="Give [x, y] as a list."), ["[1, 2]"], ["1", "[2, 1]"])
    assert_grades(*load_task(["NYC", "New York"]), ["NYC", "New York"], ["York"])


def test_withheld_labels_are_rejected(load_task):
    with pytest.raises(UserError, match="labels are withheld"):
        load_task(-1, -1, choices=METALS)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Label each.", [["1,0,0", "[1, 0, 0]"], ["0,0,1"], ["1,0"], ["1"]]),
        ("Find all roots.", [["1, -2", "-2, 1"], ["1"]]),
        (INLINE, [["B", "12", "(B) 12"], ["7", "A"]]),
        (SELECT_ALL, [["A, C", "CA"], ["A"]]),
        ("How much?", [["40000", "4万", "40 Tausend"], ["4"], ["5 mW"], ["5 MW"], ["CO"], ["Co"]]),
        ("Transpose it.", [["1 2\n3 4", "1  2\n3  4"], ["1 2\n4 3"], ["1\n2 3 4"]]),
    ],
)
def test_votes_use_the_same_comparison(load_task, question, expected):
    problem = load_task("0", question=question)[1].problem
    assert group_answers(problem, [answer for group in expected for answer in group]) == expected


def test_incorrect_equations_are_rejected_without_a_timeout(load_task, caplog):
    task, example = load_task(r"y = x^{3}(c_{1}+c_{2} \ln x)")
    incorrect = [r"y^{5} + 40v = x^{3}(c_{1}+c_{2} \ln x)", r"\sin y + y^7 = e^{x}", r"y = x^{3}(c_{1}+c_{2} x)"]
    assert_grades(task, example, [r"y/x^3 = c_1 + c_2 \ln x"], incorrect)
    assert not symbolic.get_worker().query("x^5 + y^3 > 7", r"x^5 + \sin y > 7")
    assert not caplog.text


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("They agree. **Verdict: Correct**.", 1),
        ("Verdict: correct\nOn reflection, they differ.", None),
        ('It says "Verdict: correct"', None),
        ("Verdict: correct or incorrect", None),
        ("correct: no", None),
        ('{"correct": false}', None),
        ("The submitted answer is not the correct one.", None),
    ],
)
def test_judge_response_is_parsed_strictly(completion, score):
    assert parse_judge_score(completion) == score


def test_shared_grading_cases(load_task, shared_dir):
    for line in (shared_dir / "cases" / "grading.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        task, example = load_task(case["reference"], question=case["question"], choices=case.get("choices"))
        assert is_correct(task, example, strip_reasoning(case["reply"])) == case["expected_correct"], case


@pytest.mark.parametrize(
    ("name", "correct", "incorrect"),
    [
        ("bbeh_position_lists.json", "1, 0, 0", "0,0,1"),
        ("theoremqa_list_keys.json", "[1, 2]", "1"),
        ("agieval_select_all.jsonl", "C, A", "A"),
        ("truthfulqa_mc_one_hot.jsonl", "neon", "iron"),
        ("inline_options_value_key.jsonl", "A", "B"),
        ("arc_mixed_labels.jsonl", "B", "A"),
    ],
)
def test_shared_files(shared_dir, name, correct, incorrect):
    task = QA(data=str(shared_dir / "cases" / "files" / name))
    assert_grades(task, task.examples()[0], [correct], [incorrect])
    assert all(is_correct(task, example, task.format_reference(example)) for example in task.examples())
