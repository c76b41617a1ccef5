"""Answer extraction and grading, end to end, on model-written completions."""

import asyncio
import json
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from grading_helpers import METALS, assert_grades, group_answers, is_correct
from helpers import ScriptedModel, run_strategy
from hypothesis import given, settings
from hypothesis import strategies as st
from presets import build_strategy

from tot_bench.grading import symbolic
from tot_bench.grading.answer_types import Matcher
from tot_bench.grading.rules import MatchRules

# fmt: off
MATH_CASES = [
    ("6", ["6.0", "+6", r"\frac{12}{2}", r"\sqrt{36}", "3!", "x = 6", "6 cm", "6cm", r"6\text{ m}^2", "six", "6th",
           r"2 \times 3", "６", "6 ✅", "**6**.", "$ 6 $", "a + b = 6", "6 (since 2 * 3 = 6)", "There are 6 ways."],
     ["6i", "6 i", "6t", "6m", "6 xy", "6abc", "±6", r"\pm 6", "-6", "6!", "6!.", "6π", r"6\pi", "6 pi", "6^2", "6²",
      "√6", r"6\sqrt{2}", "6e", "x + 6", "x - 6", "x^6", "x_6", "f(6)", "6/x", "x > 6", r"x \ge 6", "x != 6", "(6, 7)",
      "6, 7", "6 and 7", "6 or 7", "[0, 6]", "6 squared", "6 dozen", "6 thirds", "6 million", "6½", "6-7",
      "1 in 6", "6 out of 7", "log 6", r"\ln 6", "6_7", "2x + 3 = 6", "twice 6", "at least 6", "6 or more", "6+", "6‰",
      "6 @", r"6\theta", r"0.\overline{6}", "between 5 and 6", "It is not 6.", r"\boxed{6} or \boxed{7}", "6 × 10^3",
      r"\boxed{7} and \boxed{6}", r"$\boxed{6}$ or maybe 7", "6 hours 30 minutes"]),
    ("7!", ["7!", "$7!$.", "5040"], ["7", "7!!"]),
    ("24", ["2 dozen", "twenty-four", "4!"], ["twenty", "4"]),
    ("0.5", [r"\frac12", "½", "50%", r"2^{-1}", "2^-1"], ["0.5%", r"0.5\%", "0.5 percent", "0.5i"]),
    ("5", ["500%"], ["5%", r"5\%", "5 percent"]),
    (r"25\%", ["25", "0.25", "25 percent"], ["2.5", "2500", "$25", "25 km"]),
    ("R-r", ["R - r", "-r + R", "The width is $R-r$."], ["r-R", "r - R", "R-R", "0"]),
    (r"\frac{M}{m}", ["M/m", "M m^{-1}"], ["m/M", r"\frac{m}{M}", "1"]),
    ("3R^2", ["3R²", r"R^2 \cdot 3"], ["3r^2", "3r²"]),
    (r"\Delta + 2\delta", ["2δ + Δ"], [r"\delta + 2\Delta", r"3\delta"]),
    ("r = 5", ["5"], ["R = 5"]),
    (r"\frac{1}{3}", ["0.333333", r"0.\overline{3}", r"\tfrac13", "2/6", "3^{-1}"], ["0.33", "0.3333", "1", "3"]),
    ("0.0000001", ["1e-7", "10^{-7}", r"1 \times 10^{-7}"], ["0.0000002", r"2 \times 10^{-7}", "0"]),
    (r"1\frac{4}{5}", ["9/5", "1.8", "1 4/5", "1⅘"], ["4/5", "14/5"]),
    (r"-\frac{3}{2}", [r"\frac{-3}{2}", "−1.5", r"-1\frac12"], ["3/2"]),
    (r"3\sqrt{5}", ["3√5", "3 √(5)", "3*sqrt(5)", r"\sqrt{45}", r"3\sqrt5 \text{ cm}", "3√5 units", "3√5 ≈ 6.71",
                    "The length is $3\\sqrt{5}$."], ["3", "15", "6.7", r"5\sqrt3", "3√5i", "-3√5"]),
    (r"\frac{\sqrt{3}}{3}", ["1/√3", "sqrt(3)/3", r"\frac1{\sqrt3}"], ["√3", "1/3"]),
    (r"\frac{\pi}{6}", ["π/6", "pi/6", r"\frac16\pi", "θ = π/6", "π/6 radians"], ["1/6", "π", "6/π"]),
    (r"48^\circ", ["48", "48°", "48 degrees", r"48^{\circ}", r"\angle ABC = 48^\circ"], ["48 cm", "132°"]),
    (r"30^\circ, 150^\circ", ["30°, 150°", "30 and 150", "30° and 150°"], ["30°", "150°, 30°"]),
    (r"15\mbox{ cm}^2", ["15", "15 cm²", "15 square centimeters"], ["15 cm", "15 m^2", "225"]),
    (r"\$18.90", ["18.9", "$18.90", "18.90 dollars"], ["18.90 cents", "18"]),
    (r"11,\! 111,\! 100", ["11111100", "11,111,100"], ["11"]),
    ("x^2+x+3", ["3 + x + x²", "x**2 + x + 3", "x(x+1) + 3", "x (x + 1) + 3", "f(x) = x^2+x+3"], ["3", "y^2+y+3"]),
    ("(a+5)(b+2)", ["(b + 2) (a + 5)", "ab + 2a + 5b + 10"], ["(a+5)", "(a+2)(b+5)"]),
    ("6 - 5i", ["-5i + 6", "6-5 i", "6 + 5/i"], ["6", "6 + 5i"]),
    (r"\cot x", ["cot(x)", r"\frac{\cos x}{\sin x}"], ["tan x", "x"]),
    ("2k", ["k + k", r"k \cdot 2"], ["2", "2000"]),
    ("x=4", ["4", "x = 4", "x = 8/2", "4 = x"], ["y=4", "x = 5", "x < 4", "x = ±4"]),
    ("y = 2x + 3", ["y=3+2x", "2x - y + 3 = 0", "2x+3"], ["3", "y = 2x - 3", "x = 2y + 3"]),
    ("2x-5y+7=0", ["2x - 5y = -7", "4x-10y+14=0", "-2x+5y-7 = 0"], ["4x+y-9=0", "0", "7", "2x-5y+7"]),
    ("x + y = 5", ["y + x = 5", "y = 5 - x"], ["5", "x - y = 5"]),
    ("x^2 + 1 = 0", ["x^2 = -1"], ["x^2 + 2 = 0"]),
    ("0", ["x = 0", "zero"], ["2x-5y+7=0"]),
    ("1,-2", ["x = -2, x = 1", "x = 1 or x = -2", "1 and -2", r"\boxed{1} and \boxed{-2}", r"\{1,-2\}"],
     ["1", "1, 2", "1,-2,3"]),
    (r"1 \pm \sqrt{19}", ["1 ± √19", r"1-\sqrt{19}, 1+\sqrt{19}"], [r"1+\sqrt{19}"]),
    ("(1,2)", ["(1, 2)", r"\left( 1, \frac42 \right)", "(x, y) = (1, 2)"], ["(2,1)", "[1,2]", "1"]),
    ("1,1,2", ["1, 1, 2"], ["1, 2", "2, 1, 1"]),
    ("(6,31,-1)", ["(6.0, 31, -1)"], ["(31,6,-1)", "(6,31)"]),
    (r"(2,\infty)", ["(2, ∞)", "x > 2", "(2, infinity)"], ["[2, ∞)", "x ≥ 2", "2"]),
    (r"x \in [-2,7]", ["[-2, 7]", r"-2 \le x \le 7"], ["(-2,7)", "7"]),
    (r"(0,9) \cup (9,36)", ["(9, 36) ∪ (0, 9)", "(0,4] ∪ (4,9) ∪ (9,36)"], ["(0,36)", "(0,9)"]),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", ["\n\\[\n\\begin{bmatrix}\n-\\frac13 \\\\\n2\n\\end{bmatrix}\n\\]"],
     [r"\begin{pmatrix} 2 \\ -1/3 \end{pmatrix}", "2"]),
    ("312_{7}", ["312_7", "312₇"], ["312_8", "312"]),
    ("2^{100}", ["2^100", "4^{50}", str(2**100)], ["2^{100} + 1", "2^{101}"]),
]
TEXT_CASES = [
    ("3", ["3 bolts: 2 blue and 1 white", "3 bolts — 2 blue, 1 white", "**3**! 🎉", "3️⃣", "→ 3", "3</s>", "<b>3</b>",
           r"\boxed{\color{red}{3}}", r"\underline{3}", "$3/day"],
     ["3 hours: 20 minutes", "3 blue and 1 white", "3 over 4", "3 divided by 4", "a third of 3", "3 lakh", "➖3",
      "anything but 3", "3 is too small", "3. No wait, 4.", r"not \boxed{3}", r"-\boxed{3}"]),
    ("160", ["160 minutes (2 hours 40 minutes)"], ["160 minutes (or 3 hours)", "160 m or 160 g"]),
    ("0.75", ["three-fourths"], ["three", "one half"]),
    ("Paris", ["«Paris»", "I'd say Paris"],
     ["I doubt it is Paris.", "It is a city like Paris.", "Paris (not really)", "It is Lyon and the other is Paris."]),
    ("Paris", ["paris"], ["Paris, London", "Paris, Texas", "not Paris, France", "Lyon, a city south of Paris"]),
    ("Paris, Texas", ["paris, texas"], ["Paris", "Paris, France"]),
    ("R - r metres", ["R-r Metres"], ["r - R metres"]),
    ("A Tale of a Tub", ["a tale of a tub"], ["A Tale of a Cub"]),
    ("Ω", ["$Ω$"], ["ω"]),
    ("N/A", ["n/a"], ["A/N"]),
    ("B-52", ["b-52"], ["B-25"]),
    ("3d", ["3D"], ["2D"]),
    ("Ctrl+C", ["ctrl + c"], ["Ctrl+V"]),
    ("Bern", ["The capital is Bern.", "It's Bern!", "Bern is the capital.", "The capital of Switzerland is **Bern**.",
              "Bern 🇨🇭", "The answer is: Bern", "I think it is Bern.", "That would be Bern."],
     ["Bern or Zürich", "not Bern", "It isn't Bern.", "The capital is Zürich, not Bern.", "The capital is New Bern.",
      "Zürich is larger than Bern.", "It is Bern or Basel.", "Bern and Zürich", "The capital is near Bern.",
      "Bern is wrong.", "Is it Bern?", "They are Basel and Bern.", "Zürich is the city north of Bern.", "Berne"]),
    ("Friday", ["The party is on Friday."], ["It is the day after Friday.", "Good Friday"]),
    ("photosynthesis", ["The process is called photosynthesis."], ["The process is not photosynthesis."]),
    ("listen", ["Listen."], ["silent"]),
    ("NA", ["na"], ["AN"]),
    ("H2O", ["h2o"], ["2HO", "OH2"]),
    ("1914-1918", ["1914–1918"], ["-4", "1939-1943"]),
    ("10:30", ["10:30."], ["1:3", "10"]),
    ("A,C,D", ["A, C, and D", "(A), (C) and (D)"], ["A, C", "A", "A, B, C, D", "A, C or D"]),
    ("no", ["No, it cannot.", "The answer is no.", "False"], ["No Exit", "Not sure", "yes"]),
    ("18", ["She earns $18 a day.", "18 eggs in total", "The sum of the 2 roots is 18.", "$18 per 2 days", "18个",
            "After 3 days she has **18** eggs.", "Total = 18"], ["She earns more than $18.", "She has 18 or 20."]),
]
# fmt: on


@pytest.mark.parametrize(("target", "correct", "incorrect"), MATH_CASES, ids=[case[0] for case in MATH_CASES])
@pytest.mark.parametrize("match", ["auto", "math"])
def test_equivalent_notation_matches_and_extra_symbols_do_not(load_task, match, target, correct, incorrect):
    assert_grades(*load_task(target, match=match), correct, incorrect)


@pytest.mark.parametrize(("target", "correct", "incorrect"), TEXT_CASES, ids=[case[0] for case in TEXT_CASES])
def test_sentences_match_and_hedges_do_not(load_task, target, correct, incorrect):
    assert_grades(*load_task(target), correct, incorrect)


@pytest.mark.parametrize(
    ("question", "target", "correct", "incorrect"),
    [
        ("What percent is left?", "0.5", ["0.5%", "0.5"], ["5%"]),
        ("What is the pass rate?", "12.5", ["12.5%", "12.5 percent"], ["0.125%"]),
        ("It loses 9% an hour. How much charge is left?", "55", ["55%"], ["0.55%"]),
        ("Of 50 deer, 10 percent are white. How many is that?", "5", ["5"], ["5%"]),
        ("A $50 hat is 10% off. How much do you save?", "5", ["$5"], ["5%"]),
        ("What is 20% of 25?", "5", ["5"], ["5%"]),
        ("What is ten percent of 50?", "5", ["5"], ["5%"]),
        ("The percentage of girls is 40. How many of 30 are girls?", "12", ["12"], ["12%"]),
        ("He earns $50 in 2 hours. What is his hourly rate?", "25", ["$25"], ["25%"]),
        ("They share 12 sweets among 3. How much does each get?", "4", ["4"], ["4%"]),
        ("What is the cost per centimetre?", "4", ["4"], ["4%"]),
        ("What is the probability of rolling under 7?", "1", ["100%"], ["1%"]),
        ("It goes from 50 to 51. What is the percent increase?", "2", ["2%", "2 percent"], ["200%"]),
        ("By what percent does it grow?", "200%", ["200"], ["2"]),
        ("Circles have radii $r$ and $R$, and f(b) = 1. Which is larger?", "R", ["R"], ["r"]),
        ("Which city in Ontario lies on the Thames?", "London", ["London"], ["London, England"]),
        ("Circles have radii $r$ and $R$. Which is larger?", "R", ["R", "$R$"], ["r"]),
        ("Circles have radii $r$ and $R$. How wide is one?", "2R", ["2R", "R + R"], ["2r"]),
        ("A block of mass M lies on one of mass m. What does it weigh?", "Mg", ["Mg", "gM"], ["mg"]),
        ("Is n less than N?", "no", ["No", "NO"], ["on"]),
        ("Which letter follows Q?", "R", ["R", "r"], ["S"]),
        ("If b = 2, what is 2b? A) 2 B) 4", "B", ["B", "b", "(B) 4"], ["A"]),
        ("Who lies?", "Tom", ["Tom"], ["Tom, Jordan"]),
        ("In which city and country is it?", "Lima, Peru", ["Lima, Peru"], ["Lima"]),
        (
            "What do 3 friends pay for 30 pens?",
            "18",
            ["The 3 friends paid $18 altogether."],
            ["The 4 friends paid $18.", "They paid $18 more than 3.", "It took 18 hours 30 minutes."],
        ),
        (
            "What do 2 pens and 3 books cost?",
            "21",
            ["2 pens and 3 books cost $21", "The cost of 2 pens and 3 books is $21.00."],
            ["2 pens and 4 books cost $21", "3 out of 21 pens are red", "They cost 21 dollars and 3 cents."],
        ),
        ("Who wrote Hamlet?", "Shakespeare", ["It was written by Shakespeare."], ["It was written by Kyd."]),
        ("Write it in base 7.", "312_7", ["312"], ["312_8"]),
        ("Sort 2, 3 and 1.", "1, 2, 3", ["1, 2 and 3", "[1, 2, 3]"], ["3, 2, 1"]),
        ("Who finishes third, Ana or Dev?", "Dev", ["It is Dev."], ["Ana finishes third."]),
        ("Where is Bern?", "Switzerland", ["Bern is in Switzerland."], ["Bern is north of Italy."]),
    ],
)
def test_question_determines_what_an_answer_may_omit(load_task, question, target, correct, incorrect):
    assert_grades(*load_task(target, question=question), correct, incorrect)


def test_choice_is_parsed_in_every_notation(load_task):
    correct = [
        "C because a magnet ignores it.",
        "(C) zinc",
        "C zinc",
        "zinc (C)",
        "The metal is zinc.",
        "**C** ✅",
        "Ｃ",
    ]
    correct += ["C, since A and B are not grey.", r"$\boxed{\text{(C)}}$", "Option C is correct.", "I choose option C."]
    correct += ["C: zinc", "[C]", "'C'", "C - zinc", "C seems best", "The correct option is (C)."]
    incorrect = ["A", "C or D", "C, D", "not C", "C) tin", "zinc or tin", "A because C is a metal.", "It is not zinc."]
    correct += ["C due to its colour", "C which is zinc", "C is my final answer", "I'd say C"]
    incorrect += ["C) zinc or D) tin", "C) zinc, D) tin", "C (zinc) and D (tin)"]
    assert_grades(*load_task("C", choices=METALS), correct, incorrect)
    assert_grades(*load_task("I", choices=[f"metal {n}" for n in range(10)]), ["I", "'I'"], ["I'd say C", "I'm unsure"])
    assert_grades(*load_task("B", choices=["r-R", "R-r"]), ["R - r"], ["r - R"])
    assert_grades(*load_task("B", choices=["R+r", "R-r"]), ["R - r", "It is $R-r$."], ["r - R", "It is $r-R$."])
    assert_grades(*load_task("B", choices=["Lyon", "Paris"]), ["Paris"], ["Lyon, France", "Paris, Lyon"])
    assert_grades(*load_task("B", choices=["A)$20", "B)$30", "C)$40"]), ["30", "30.00 dollars", "B"], ["20", "35"])


def test_answer_is_extracted_from_every_position(load_task):
    correct = [
        "Work.\n🎯 **Final Answer**：57",
        "Work.\n答案是57。",
        "Travail.\nRéponse : 57",
        "So \\boxed{57}.\nI put it in \\boxed{} and not \\boxed{...}.",
        "So \\fbox{57}.",
        "So $\\boxed 57$.",
        "The sum is <|begin_of_box|>$57$<|end_of_box|>.",
        "<answer>\n57\n</answer>",
        "\\[ \\boxed{\\text{Answer: } 57} \\]",
        "$$ \\textbf{Answer: } 57 $$",
        "Answer: 56\nWait, I slipped. It is \\boxed{57}.",
        "The answer is 57. (At first the answer is hard to see.)",
        "We add 50 and 7, which gives:\n\n57",
        "We add them.\nThe result is 57.",
        "She has 50 eggs at first. She buys 7 more. So she has 57 eggs.",
        "57. That is 50 and 7 more.",
        "Answer: 57\n\nAnswer:",
        '```json\n{"work": "50 + 7", "answer": 57}\n```',
        "Over the 3 months there were 57 visits.",
        *(
            f"Work.\n{label} 57"
            for label in ("Answer -", "**Answer** –", "Answer =", "Ans.", "Result:", "【答案】", "👉")
        ),
        "So $\\boxed{57}$.\nFinal answer: $\\boxed{}$",
        "Work.\n<|box_start|>57<|box_end|>",
    ]
    incorrect = [
        "She has 57 eggs at first. She buys 7 more. So she has 64 eggs.",
        "Work.\nNext we add 57.",
        "\\boxed{}",
    ]
    incorrect += ["\\boxed{57}\nNo, that was wrong.\nAnswer: 58", "Work.\nAnswer -57", "Result: 57\nNext we add 1"]
    assert_grades(*load_task("57"), correct, incorrect, prefix="")
    incorrect = ["Let us see:\nB. iron\nC. zinc"]
    assert_grades(
        *load_task("C", choices=METALS), ["Hmm.\nCorrect option: C", "Hmm.\n\n**C**", "Hmm.\nA: C"], incorrect, ""
    )


@pytest.mark.parametrize(
    ("targets", "is_number"),
    [
        (["025"], True),
        (["025", "204", "073", "113"], True),
        (["025", "NA", "1.50"], False),
        (["00025", "10001", "94105"], False),
    ],
)
def test_target_column_determines_whether_leading_zeros_matter(load_task, targets, is_number):
    task, example = load_task(*targets)
    assert (task.grade(example, "25").solved, task.reference(example)) == (is_number, targets[0])


@pytest.mark.parametrize(
    "expected",
    [
        [["She earns $18 a day.", "She has 18 eggs.", "18 eggs in total", "18.0", "x = 18"], ["18i"], ["18!"], ["-18"]],
        [[r"\frac{\sqrt5}{3}", "√5/3", r"\sqrt{5/9}"], ["x+1", "1 + x"], ["x=4"], ["y=4"], ["025", "25"]],
        [["The capital is Bern.", "Bern is the capital.", "bern"], ["not Bern"], ["5 km"], ["5 kg"], ["1-2"], ["-1"]],
        [["Apollo 11"], ["Gemini 11"], ["No Exit"], ["No Logo"], ["Yes.", "true"], ["0.5"], ["0.5%"]],
        [["R-r", "R - r"], ["r-R"], ["x^2"], ["X^2"], ["Paris"], ["Paris, Texas"]],
    ],
)
@pytest.mark.parametrize("target", ["1", r"\pi", "Bern"])
def test_vote_groups_matching_answers_regardless_of_target(load_task, target, expected):
    assert group_answers(load_task(target)[1].problem, [answer for group in expected for answer in group]) == expected


@pytest.mark.parametrize(
    ("targets", "settings", "expected"),
    [
        (["1"], {}, [["5", "5 km"], ["5 kg"], ["4", "x=4"], ["y=4"]]),
        (["1"], {"tolerance": 0.05}, [["100", "104"], ["96"]]),
        (["007", "NA", "abc"], {}, [["007", "7"]]),
        (["007", "NA", "abc"], {"match": "exact"}, [["007"], ["7"]]),
        (["007", "113", "204"], {}, [["007", "7"]]),
        (["1", r"\pi", "2"], {"match": "math"}, [["ab", "ba"]]),
        ([r"\pi", "1", "2"], {}, [["ab"], ["ba"]]),
    ],
)
def test_vote_groups_depend_only_on_settings(load_task, targets, settings, expected):
    problem = load_task(*targets, **settings)[1].problem
    assert group_answers(problem, [answer for group in expected for answer in group]) == expected


def test_degenerate_repetition_is_graded_quickly(load_task):
    for task, example in (load_task("2"), load_task("C", choices=METALS)):
        start = time.process_time()
        for fragment in ("the answer: ", "x^(", "(", r"\boxed{"):
            assert not any(is_correct(task, example, fragment * repeat_count + "#") for repeat_count in (100, 10_000))
        assert time.process_time() - start < 5


def test_timed_out_formula_is_unequal_and_does_not_block_event_loop(load_task, monkeypatch, caplog):
    problem = load_task("2")[1].problem
    assert problem.matcher.matches(r"\sqrt{4}", "2")  # start the worker before lowering the timeout
    monkeypatch.setattr(symbolic, "CPU_TIMEOUT_SECONDS", 0.1)
    slow_formula = "+".join(rf"\frac{{x}}{{(x+{n})}}" for n in range(100))

    async def compare():
        comparison, loop_iterations = asyncio.ensure_future(problem.find_equal(slow_formula, ["2"])), 0
        while not comparison.done():
            loop_iterations += await asyncio.sleep(0.01, 1)
        return comparison.result(), loop_iterations > 1

    assert asyncio.run(compare()) == (None, True)
    assert "timed out" in caplog.text
    assert not problem.matcher.matches(slow_formula, "2")
    with pytest.raises(TimeoutError):  # a reference that times out is an error, not an incorrect answer
        problem.matcher.matches("2", slow_formula)
    monkeypatch.undo()
    assert problem.matcher.matches(r"\sqrt{9}", "3")


def test_huge_numbers_match_only_as_text_without_timeout(caplog):
    huge = ["9^{9^{9^9}}", "(23!)!", "(12!)! + 1", "10^{10^{10}}"]
    assert [Matcher().matches(a, b) for a in huge for b in huge] == [a == b for a in huge for b in huge]
    assert (Matcher().matches("7!!", "105"), caplog.text) == (True, "")


def test_deep_brackets_never_reach_the_parser():
    assert [Matcher().get_cached_match(answer, "2") for answer in ("(" * 2000, "x^{" * 21 + "1" + "}" * 21)] == [
        False,
        False,
    ]
    assert Matcher().matches("(((1 + 1)))", "2")


def test_an_answer_is_never_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for text in (code, rf"\text{{{code}}} + 1", rf"\operatorname{{{code}}}(2)", rf"\{{1, \text{{{code}}}\}}"):
        assert not Matcher(MatchRules("math")).matches(text, "2")
        assert not symbolic.get_worker().query(text, "2")
    assert not list(tmp_path.iterdir())


def test_worker_starts_lazily_and_exits_with_its_parent():
    script = """
import os, sys
from tot_bench.grading import symbolic
from tot_bench.grading.answer_types import Matcher
matches = Matcher().matches
assert matches("1/2", "0.5") and matches(r"\\dfrac{\\sqrt5}{3}", r"\\frac{\\sqrt{5}}{3}") and not matches("7 eggs", "8")
assert not matches("Basel", "Bern") and not matches("I do not know", "8") and symbolic.get_worker().process is None
assert matches("1 + x", "x+1") and "sympy" not in sys.modules
os._exit(0)
"""
    # The worker inherits stderr, so this returns only after the worker has exited too.
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")


FRAGMENTS = [r"\frac", r"\sqrt", r"\boxed{", r"\text{", r"\in", "or", "and", "is", "the", "2.5", "one", "dozen", "**"]
FRAGMENTS += "x=≈√½²°%_^01A(){}[],.-/ "


@settings(max_examples=300)
@given(*[st.lists(st.sampled_from(FRAGMENTS), max_size=10).map(join) for join in ("".join, " ".join)])
def test_any_two_texts_can_be_compared(first, second):
    for match in ("auto", "math", "numeric"):
        matcher = Matcher(MatchRules(match))
        assert {matcher.get_cached_match(first, second), matcher.get_cached_match(second, first)} <= {True, False, None}
        assert isinstance(matcher.normalize_answer(first) + matcher.normalize_answer(second), str)


REGRESSION_CASES = Path(__file__).with_name("regression_cases.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("case", list(map(json.loads, REGRESSION_CASES)))
def test_grading_regressions(load_task, case):
    """A list-valued "reply" contains the samples of one vote."""
    completions = case["reply"] if isinstance(case["reply"], list) else [case["reply"]]
    model = FinishReasonModel(
        lambda _, sample_index: completions[sample_index], finish=case.get("finish_reason", "stop")
    )
    task, example = load_task(case["reference"], question=case["question"], choices=case.get("choices"))
    _, node = run_strategy(build_strategy("cot_sc", "qa", samples=len(completions)), task, example, model)
    assert task.grade(example, node.state.answer or "").solved == case["right"]


@dataclass
class FinishReasonModel(ScriptedModel):
    finish: str = "stop"

    async def complete(self, request):
        return [replace(completion, finish=self.finish) for completion in await super().complete(request)]
