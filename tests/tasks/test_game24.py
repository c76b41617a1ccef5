import sys
from fractions import Fraction
from functools import cache
from itertools import combinations_with_replacement, permutations
from pathlib import Path
from runpy import run_path

import pytest
from helpers import ScriptedModel, run_strategy
from hypothesis import given
from hypothesis import strategies as st
from presets import STRATEGIES, build_strategy

from tot_bench.core import UserError
from tot_bench.tasks.game24 import solver
from tot_bench.tasks.game24.problem import LABEL_VALUES, parse_value
from tot_bench.tasks.game24.rules import MAX_NESTING, find_answer_error, list_nonnegative_moves
from tot_bench.tasks.game24.task import PUZZLES_PATH, Game24

VERIFIED, UNVERIFIED, LITERAL = Game24(), Game24(verify=False), Game24(verify=False, literal=True)


def list_example_ids(split):
    return [example.id for example in Game24(split=split).examples()]


def parse_first_steps(task, puzzle, completion):
    problem = task.pose(puzzle).problem
    steps = problem.propose(problem.root).read(completion)
    return steps and [step and step.state.left for step in steps]


# Puzzles


@cache
def enumerate_values(hand):
    """Return the values reachable from `hand` by partitioning, independently of the solver's move generation."""
    if len(hand) == 1:
        return {float(hand[0])}
    parts = {(tuple(sorted(p[:n])), tuple(sorted(p[n:]))) for p in permutations(hand) for n in range(1, len(hand))}
    pairs = [(a, b) for left, is_correct in parts for a in enumerate_values(left) for b in enumerate_values(is_correct)]
    results = (value for a, b in pairs for value in (a + b, a - b, a * b, a / b if abs(b) > 1e-9 else a + b))
    return set(results) if len(hand) < 4 else {24 for value in results if abs(value - 24) < 1e-9}


def test_all_is_the_1362_solvable_hands():
    solvable = [hand for hand in combinations_with_replacement(range(1, 14), 4) if enumerate_values(hand)]
    assert len(solvable) == 1362
    assert sorted(example.key for example in Game24(split="all").examples()) == solvable


def test_splits_are_disjoint_and_hard_has_min_solution_counts():
    test, dev, hard = map(set, map(list_example_ids, ("test", "dev", "hard")))
    assert (len(test), len(dev), len(hard), test & dev) == (100, 100, 100, set())
    counts = {
        hand: int(count) for hand, count in (line.split(",") for line in PUZZLES_PATH.read_text().splitlines()[1:])
    }
    assert max(counts[hand] for hand in hard) <= min(counts[hand] for hand in counts.keys() - hard)
    count_solutions = run_path(str(Path(__file__).parents[2] / "scripts/make_data.py"))["count_solutions"]
    assert all(count_solutions(VERIFIED.pose(hand).key) == counts[hand] for hand in test)


def test_pose_parses_a_puzzle():
    assert {VERIFIED.pose(text).id for text in ("4 5 6 10", "10,6,5,4", " [6, 4, 10, 5] ")} == {"4 5 6 10"}
    for text in ("4 5 6", "4 5 6 ten", "4 5 6 ²", "4 5 6 " + "9" * 5000):
        with pytest.raises(UserError, match=r"question: .*(whole number|integer)"):
            VERIFIED.pose(text)


# The grader


@pytest.mark.parametrize(
    ("puzzle", "expression", "error"),
    [
        ((1, 3, 4, 6), "6 / (1 - 3 / 4)", None),
        ((3, 3, 8, 8), "8/(3-8/3)", None),  # 23.99999999999999 in floats
        ((1, 2, 3, 4), "-(1 - 3) * 2 * 4", "equals 16"),
        ((1, 2, 3, 4), "2 * 3 * 4", "uses 2 3 4"),
        ((1, 2, 3, 4), "12 * (4 - 2)", "uses 2 4 12"),
        ((1, 2, 3, 4), "1 * 1 * 2 * 3 * 4", "uses 1 1 2 3 4"),
        ((1, 2, 3, 4), "4 / (3 - 2 - 1)", "divides by zero"),
        ((1, 2, 3, 3), "2 ** 3 * 3 * 1", "not an expression"),
        ((1, 2, 7, 7), "7 * 7 // 2 * 1", "not an expression"),
        ((1, 2, 3, 4), "1.0 * 2 * 3 * 4", "not an expression"),
        ((1, 2, 3, 4), "True * 2 * 3 * 4", "not an expression"),
        ((1, 2, 3, 4), "", "not an expression"),
    ],
)
def test_grading_is_exact(puzzle, expression, error):
    assert error in find_answer_error(puzzle, expression) if error else find_answer_error(puzzle, expression) is None
    assert VERIFIED.grade(VERIFIED.build_example(puzzle), expression).score == (error is None)


def test_nesting_has_a_limit():
    at_limit, too_deep = (
        find_answer_error((1, 2, 3, 4), "(" * n + "1*2*3*4" + ")" * n) for n in (MAX_NESTING, MAX_NESTING + 1)
    )
    assert at_limit is None
    assert "not an expression" in too_deep


@given(st.text("0123456789+-*/() ", max_size=30) | st.text())
def test_any_text_gets_a_grade(text):
    assert not VERIFIED.grade(VERIFIED.pose("1 1 1 1"), text).solved


# Parsers


@pytest.mark.parametrize("task", [VERIFIED, UNVERIFIED])
@pytest.mark.parametrize(
    ("puzzle", "completion", "is_correct"),
    [
        ("1 3 4 6", "Answer: 6 / (1 - 3 / 4) = 24", True),
        ("2 3 7 10", "Happy to help!\n\n## Answer\n**(7 − 3) + 2 × 10 = 24**\n\nShall I do 1 + 1 next?", True),
        ("3 3 7 7", r"$$\boxed{7 \cdot \left(3 + \dfrac{3}{7}\right)} = 24$$", True),
        ("1 3 4 6", r"The answer is \(\frac{6}{1 - \frac{3}{4}}\).", True),
        ("2 3 7 10", "<think>Answer: 2 + 3 + 7 + 10? No.</think>2 x 10 + 7 - 3", True),
        ("2 3 7 10", "```python\n2 * 10 + 7 - 3\n```", True),
        ("2 3 7 10", "Answer: 24 = 10 * 2 - 3 + 7", True),
        ("2 4 6 8", "Solution: [8 ÷ (4 – 2)] ⋅ 6 = 4 ⋅ 6 = 24.", True),
        ("1 2 3 4", "Answer: 4(1 + 2 + 3) = 24", True),
        ("2 3 7 10", "Answer: 2 + 3 + 7 + 10 = 22\nThat is wrong.\nFinal answer: 2 * 10 + 7 - 3 = 24", True),
        ("2 3 7 10", "Answer: 2 * 10 + 7 - 3 = 24\nOr rather:\nAnswer: 2 + 3 + 7 + 10 = 24", False),
        ("2 3 7 10", "<think>Answer: 2 * 10 + 7 - 3 = 24</think>I give up.", False),
        ("2 3 7 10", "Answer: 20 + 4 = 24", False),
        ("1 2 3 3", "Answer: 2 ** 3 * 3 * 1 = 24", False),
        ("1 2 3 3", "Answer: 2^3 * 3 * 1 = 24", False),
        ("1 1 1 4", "Answer: 4! * 1 * 1 * 1 = 24", False),
        ("2 2 3 8", "Answer: 3 * 8 / (2 - 2) = 24", False),
        ("2 3 7 10", "", False),
    ],
)
def test_answers_are_extracted_from_chat_completions(task, puzzle, completion, is_correct):
    example = task.pose(puzzle)
    _, node = run_strategy(build_strategy("io", "game24"), task, example, ScriptedModel(lambda *_: completion))
    assert task.grade(example, node.state.answer or "").solved is is_correct


@pytest.mark.parametrize(
    ("completion", "label"),
    [
        ("4 * 6 = 24\nsure", "sure"),
        ("### *Impossible*", "impossible"),
        ("Sure thing!\n2 + 9 = 11\nConclusion: impossible.", "impossible"),
        ("This seems impossible, yet 2 * 12 = 24.\nSure.\n \n", "sure"),
        ("They are of a good size, so it is likely", "likely"),
        ("<think>sure</think>\\boxed{\\text{likely}}", "likely"),
        ("I can't be sure.", None),
        ("Choose from sure/likely/impossible", None),
    ],
)
def test_parse_value(completion, label):
    assert parse_value(completion) == LABEL_VALUES.get(label)


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("3 + 8 = 11 (left: 3 8 11)", "3 8 11"),
        ("1. **8 × 3 = 24** (remaining: 24, 3, 8)", "3 8 24"),
        (r"- Step 2: \( 8 \div 3 \approx 2.67 \)", "8/3 3 8"),
        ("3 − 8 = −5", "-5 3 8"),
        ("8 - 3 = 99 (left: 24)", "3 5 8"),
        ("8 + 4 = 12 (left: 3 3 12)", None),
        ("3 ^ 3 = 27 (left: 8 8 27)", None),
    ],
)
def test_verifier_recomputes_or_rejects_a_step(line, left):
    assert parse_first_steps(VERIFIED, "3 3 8 8", f"Here are some steps:\n{line}\nGood luck!") == [left]


@given(st.integers(0, 9), st.sampled_from("+-*/"), st.integers(0, 9))
def test_fast_path_matches_the_general_step_parser(a, operator, b):
    line = f"{a} {operator} {b} = -1/2 (left: -1/2 3)"
    assert parse_first_steps(VERIFIED, "0 3 3 8", line) == parse_first_steps(VERIFIED, "0 3 3 8", f"1. {line}")


FRAGMENTS = [
    "Answer:",
    "(left: ",
    "\\frac{",
    "\\boxed{",
    "2.67",
    "24",
    "/0",
    "9" * 5000,
    " x ",
    "**",
    *"38-+*/=(){}.\n ²٣",
]


@given(st.lists(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), min_size=1, max_size=3))
def test_arbitrary_completions_can_be_graded_and_diagnosed(completions):
    for task in (VERIFIED, UNVERIFIED, LITERAL):
        example = task.pose("3 3 8 8")
        model = ScriptedModel(
            lambda request, sample_index: completions[(len(request.prompt) + sample_index) % len(completions)]
        )
        for name in ("cot", "bfs"):
            search, _ = run_strategy(build_strategy(name, "game24"), task, example, model, nodes=8)
            assert len(search.nodes) > 1 or search.meter.illegal_steps or search.meter.generator.counts
            for node in search.nodes:
                assert task.solvable(example, node.state) in (True, False)
                assert task.find_first_unsolvable_step(example, node.state) in (None, 1, 2, 3, 4)
                assert (task.count_solvable_moves(example, node.state) or 0) >= 0


# The two protocols

CHAIN = ["8 / 3 = 2.67 (left: 2.67 3 8)", "3 - 2.67 = 0.33 (left: 0.33 8)", "8 / 0.33 = 24 (left: 24)"]


def run_scripted_bfs(task, answer):
    def generate_completion(request, sample_index):
        return "sure" if request.kind == "value" else [*CHAIN, answer][len(request.states[0].lines)]

    model, example = ScriptedModel(generate_completion), task.pose("3 3 8 8")
    return example, model, run_strategy(build_strategy("bfs", "game24"), task, example, model)[1]


def test_verifier_keeps_exact_fractions_and_builds_the_answer():
    _, model, node = run_scripted_bfs(VERIFIED, "never asked for")
    assert [step.state.numbers for step in node.path()[2:]] == [(Fraction(1, 3), 8), (24,)]
    assert (node.state.answer, node.solved) == ("8 / (3 - (8 / 3))", True)
    assert [request.kind for request in model.requests] == ["propose", "value", "propose", "value", "propose"]


def test_without_verify_the_model_writes_and_judges_the_answer():
    example, model, node = run_scripted_bfs(UNVERIFIED, "Answer: 3 * 8 = 24")
    assert (node.state.answer, node.score, node.solved) == ("3 * 8", 1, False)
    assert "3 * 8 = 24" in model.requests[-1].prompt
    assert [UNVERIFIED.solvable(example, step.state) for step in node.path()] == [True, True, True, True, False]


def test_only_the_verifier_merges_states_and_corrects_arithmetic():
    model = ScriptedModel(lambda *_: "3 + 8 = 11 (left: 3 8 11)\n8 + 3 = 24 (left: 24 3 8)\n9 + 9 = 18 (left: 18 3)")

    def get_children(task):
        search, _ = run_strategy(build_strategy("bfs", "game24"), task, task.pose("3 3 8 8"), model, nodes=3)
        return [node.state.left for node in search.root.children], search.root.rejected

    assert get_children(VERIFIED) == (["3 8 11"], 1)
    assert get_children(UNVERIFIED) == (["3 8 11", "24 3 8", "18 3"], 0)


def test_only_literal_mode_parses_prose_as_a_thought():
    completion = "Some steps:\n3 + 8 = 11 (left: 3 8 11)"
    assert [parse_first_steps(task, "3 3 8 8", completion) for task in (UNVERIFIED, LITERAL)] == [
        ["3 8 11"],
        ["", "3 8 11"],
    ]


def test_verifier_builds_the_answer_of_a_chain_of_thought():
    completion = "\n".join([*CHAIN, "Answer: 8 / 0.33 = 24"])
    answers = [task.pose("3 3 8 8").problem.attempt("cot").read(completion).answer for task in (VERIFIED, UNVERIFIED)]
    assert answers == ["8 / (3 - (8 / 3))", "8 / 0.33"]


def test_verifier_has_no_lookahead():
    example = VERIFIED.pose("3 3 8 8")
    problem = example.problem
    unsolvable, solvable = (step.state for step in problem.propose(problem.root).read("8 * 8 = 64\n8 / 3 = 8/3"))
    assert [VERIFIED.solvable(example, state) for state in (unsolvable, solvable)] == [False, True]
    assert problem.check(unsolvable) is problem.check(solvable) is problem.feedback(unsolvable) is None


@pytest.mark.parametrize("task", [VERIFIED, UNVERIFIED])
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_search_never_calls_the_solver_or_the_grader(task, name):
    def generate_completion(request, sample_index):
        if request.kind in ("propose", "sample") and not request.subject:
            return "\n".join(move.line for move in list_nonnegative_moves(request.states[0].numbers)[sample_index:][:3])
        return "likely" if request.kind == "value" else "Answer: 1 + 2 + 3 + 4 = 24"

    strategy, example, called = build_strategy(name, "game24"), task.pose("1 2 3 4"), set()
    for function in vars(solver).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()  # a cached call would bypass the profiler
    sys.setprofile(lambda frame, event, arg: called.add(frame.f_globals.get("__name__")))
    try:
        run_strategy(strategy, task, example, ScriptedModel(generate_completion), nodes=20)
    finally:
        sys.setprofile(None)
    assert "tot_bench.tasks.game24.problem" in called
    assert not called & {solver.__name__, Game24.__module__}


@pytest.mark.parametrize(
    ("remark", "answer"),
    [
        ("This solution works because 30 - 6 = 24.", "(10 - 4) * 5 - 6"),
        ("To verify the answer: 10 - 4 = 6", "(10 - 4) * 5 - 6"),
        ("No, the answer is 4 + 5 + 6 + 10.", "4 + 5 + 6 + 10"),
        ("Final answer: 4 * 6", "4 * 6"),
    ],
)
def test_a_check_below_the_answer_does_not_replace_it(remark, answer):
    question = Game24(verify=False).pose("4 5 6 10").problem.attempt("io")
    assert question.read(f"Answer: (10 - 4) * 5 - 6 = 24\n\n{remark}").answer == answer
