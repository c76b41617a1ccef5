from statistics import mean

import pytest
from helpers import ScriptedModel, run_strategy
from hypothesis import given
from hypothesis import strategies as st

from tot_bench.core import UserError
from tot_bench.models.sim import Sim
from tot_bench.strategies.bfs import BFS
from tot_bench.strategies.dfs import DFS
from tot_bench.strategies.got import GraphOfThoughts
from tot_bench.strategies.sampling import Sample
from tot_bench.tasks.keyword_count.task import KeywordCount
from tot_bench.tasks.set_intersection.task import SetIntersection
from tot_bench.tasks.sorting.task import Sorting

TASKS = [Sorting, SetIntersection, KeywordCount]
ORACLE = Sim(propose_error=0, judge_error=0)
SORT = Sorting(part_size=2).pose("3 1 2 1")
SETS = SetIntersection(part_size=2).pose("{1, 2, 3} and {4, 3, 2}")
PASSAGE = "Peru is far. A Peruvian left PERU for New Zealand."
COUNT = KeywordCount(part_size=1).build_example("x", PASSAGE)


def count_errors(task, example, node):
    return task.grade(example, example.problem.answer(node.state) or "").metrics["errors"]


@pytest.mark.parametrize(
    ("task", "example", "answer", "count", "score"),
    [
        (Sorting(), SORT, "[1, 1, 2, 3]", 0, 1),
        (Sorting(), SORT, "[1, 2, 1, 3]", 1, 0.75),
        (Sorting(), SORT, "[1, 3, 2, 2]", 3, 0.25),
        (Sorting(), SORT, "[9, 8, 7]", 9, 0),
        (Sorting(), SORT, "", 4, 0),
        (SetIntersection(), SETS, "[3, 2]", 0, 1),
        (SetIntersection(), SETS, "[2, 3, 4]", 1, 0.5),
        (SetIntersection(), SETS, "[1, 2]", 2, 0),
        (SetIntersection(), SetIntersection().pose("1; 2"), "[]", 0, 1),
        (SetIntersection(), SetIntersection().pose("1; 2"), "", 1, 0),
        (KeywordCount(), COUNT, '{"Peru": 2, "New Zealand": 1, "Italy": 0}', 0, 1),
        (KeywordCount(), COUNT, '{"Peru": 3}', 2, 1 / 3),
    ],
)
def test_grades(task, example, answer, count, score):
    grade = task.grade(example, answer)
    assert (grade.metrics["errors"], grade.score, grade.solved) == (count, pytest.approx(score), count == 0)


@pytest.mark.parametrize(
    "completion",
    [
        "1 1 2 3",
        "Sure! Here it is:\n```python\n[1, 1,\n 2, 3]\n```\nIt has 4 numbers, from 1 to 3.",
        "Input: [3, 1, 2, 1]\n**Sorted:** 1, 1, 2, 3.",
        "[1, 1, 2, 3]\n\nThe original was [3, 1, 2, 1].",
        "Halves: [1, 3] and [1, 2].\n**Final answer:**\n```json\n[1,1,2,3]\n```\nNote the repeat [1, 1].",
        "The answer is $\\boxed{[1, 1, 2, 3]}$. I moved [3].",
        "Earlier answer: [1, 2, 3]\nCorrected: [1, 1, 2, 3]",
        "Answer: [1, 2]\nWait, that is short.\nAnswer: 1, 1, 2, 3",
        "Sorted:\n- 1\n- 1\n- 2\n- 3\n",
    ],
)
def test_lists_are_extracted_from_verbose_completions(completion):
    assert SORT.problem.attempt("cot").read(completion).answer == (1, 1, 2, 3)


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("Answer: none", ()),
        ("A ∩ B = ∅", ()),
        ("Answer: 3.", (3,)),
        ("A = {1, 2, 3}, B = {4, 3, 2}, so \\{3, 2, 2\\}", (2, 3)),
        ("I cannot compare these 2 sets.", None),
        ("The answer is 2 numbers long.", None),
    ],
)
def test_sets_may_be_small_or_empty(completion, answer):
    state = SETS.problem.attempt("io").read(completion)
    assert (state and state.answer) == answer


@pytest.mark.parametrize(
    "completion",
    [
        f'Passage: {PASSAGE}\n```json\n{{\n "Peru": 2,\n "New Zealand": 1\n}}\n```\nNote that Peru: 3 would be wrong.',
        "- **Peru**: 2\n- **new zealand** – 1\nHope this helps!",
        "| Keyword | Count |\n|---|---|\n| Peru | 2 |\n| New Zealand | 1 |",
        "First: {'Peru': 1}\nSecond: {'Peru': 1, 'New Zealand': 1}\nAnswer: Peru: 2, New Zealand: 1",
    ],
)
def test_counts_are_extracted_from_verbose_completions(completion):
    assert COUNT.problem.attempt("cot").read(completion).answer == ("New Zealand", "Peru", "Peru")


@pytest.mark.parametrize(
    ("example", "completion", "halves"),
    [
        (SORT, 'Of [3, 1, 2, 1]:\n```json\n{"Part 1": [3, 1], "Part 2": [2, 1]}\n```', [(3, 1), (2, 1)]),
        (SORT, "Part 1: 3, 1\nPart 2: 2, 1", [(3, 1), (2, 1)]),
        (SORT, "Part 1: [3, 1, 2, 1]\nPart 2: []", None),
        (COUNT, "Sure.\n**Part 1:** A b.\n\n**Part 2:**\n\nC d. E f.\n\nAnything else?", [("A b.",), ("C d.", "E f.")]),
        (COUNT, "Part 1: A b.", None),
    ],
)
def test_splits(example, completion, halves):
    parts = example.problem.split(example.problem.root).read(completion)
    assert (parts and [part.items for part in parts]) == halves


@pytest.mark.parametrize("completion", ["Answer 1: [1, 2]\nAnswer 2:\n[2, 3]", "Two tries:\n1. [1, 2]\n2. [2, 3]"])
def test_a_proposal_lists_several_answers(completion):
    steps = SORT.problem.propose(SORT.problem.root).read(completion)
    assert [step.state.answer for step in steps] == [(1, 2), (2, 3)]


FRAGMENTS = ["Answer:", "Part 1:", "Part 2:", "Peru", "none", "12", "9" * 5000, *'[]{},:-.\n "İ٣']


@given(st.text() | st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_arbitrary_text_is_parsed_or_rejected(text):
    for task, example in [(Sorting(), SORT), (SetIntersection(), SETS), (KeywordCount(), COUNT)]:
        problem = example.problem
        assert 0 <= task.grade(example, text).score <= 1
        assert len(problem.split(problem.root).read(text) or "no") == 2
        for step in problem.propose(problem.root).read(text) or ():
            assert problem.parse_answer(problem.answer(step.state)) == step.state.answer


@pytest.mark.parametrize("task_class", TASKS)
def test_examples_depend_on_the_data_seed_alone(task_class):
    def list_statements(**settings):
        return [example.problem.statement for example in task_class(size=21, **settings).examples()]

    assert list_statements(count=5)[:3] == list_statements(count=3)
    assert len({*list_statements(count=5), *list_statements(count=5, data_seed=1)}) == 10
    assert {len(example.problem.root.items) for example in task_class(size=21, count=5).examples()} == {21}


@pytest.mark.parametrize(
    ("task", "question"),
    [
        (Sorting(), ""),
        (Sorting(), "1, 2.5"),
        (Sorting(), "1 " + "9" * 5000),
        (SetIntersection(), "1 2 3"),
        (SetIntersection(), "1 2 and x"),
        (KeywordCount(), "no keywords"),
        (KeywordCount(), "cat,: A cat."),
        (KeywordCount(), "cat: "),
    ],
)
def test_invalid_questions_are_rejected(task, question):
    with pytest.raises(UserError):
        task.pose(question)


def test_a_keyword_inside_a_longer_one_is_not_counted():
    assert KeywordCount().pose("Sudan, South Sudan: South Sudan borders Sudan.").key == ("South Sudan", "Sudan")


def test_counting_checks_only_that_a_merge_adds_up():
    completions = {"split": "Part 1: A.\nPart 2: B.", "sample": '{"Italy": 1}', "value": "Score: 5", "refine": "{}"}
    model = ScriptedModel(lambda request, sample_index: completions.get(request.kind, f'{{"Italy": {sample_index}}}'))
    search, node = run_strategy(GraphOfThoughts(), KeywordCount(), COUNT, model)
    assert (node.state.answer, node.solved, search.solution) == (("Italy", "Italy"), False, None)
    assert COUNT.problem.check(COUNT.problem.attempt("io").read('{"Peru": 2, "New Zealand": 1}')) is None
    assert [task().perfect_verifier for task in TASKS] == [True, True, False]
    assert not Sorting(verify=False).perfect_verifier


def test_solved_subproblem_is_not_an_answer():
    problem = SORT.problem
    part = problem.split(problem.root).read("[3, 1] [2, 1]")[0]
    (step,) = problem.sample(part).read("[1, 3]")
    assert (problem.check(step.state), problem.is_finished(step.state), problem.answer(step.state)) == (1, False, None)


@pytest.mark.parametrize("task_class", TASKS)
@pytest.mark.parametrize("strategy", [BFS, DFS])
@pytest.mark.parametrize("generator", ["sample", "propose"])
@pytest.mark.parametrize(("verify", "evaluator"), [(True, "value"), (False, "value"), (False, "vote")])
def test_tree_searches_solve_with_an_oracle(task_class, strategy, generator, verify, evaluator):
    task = task_class(count=1, verify=verify)
    example = task.examples()[0]
    _, node = run_strategy(
        strategy(generator=generator, evaluator=evaluator, samples=2), task, example, ORACLE, nodes=100
    )
    assert node.finished
    assert count_errors(task, example, node) == 0


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 100])
@pytest.mark.parametrize("strategy", [BFS(generator="sample", beam_width=1), DFS(generator="sample")])
def test_a_worse_deeper_rewrite_is_not_submitted(strategy, nodes, verify):
    def generate_completion(request, sample_index):
        answer = request.states[0].answer
        return f"Score: {2 * len(answer)}" if request.kind == "value" else "[1, 2]" if answer else "[1, 2, 3]"

    example = Sorting(verify=verify).pose("3 1 2 1")
    _, node = run_strategy(strategy, Sorting(), example, ScriptedModel(generate_completion), nodes=nodes)
    assert node.state.answer == (1, 2, 3)


def test_a_kept_answer_gets_new_rewrites():
    model = ScriptedModel(lambda request, sample_index: "[1]" if request.states[0].answer else "[1, 2, 3]")
    run_strategy(BFS(generator="sample", beam_width=1), Sorting(), SORT, model)
    _, second, third = model.requests
    assert second.prompt == third.prompt
    assert second.draw_key(0) != third.draw_key(0)


@pytest.mark.parametrize("task_class", TASKS)
def test_simulated_error_rate_grows_with_input_length(task_class):
    def compute_error_rate(size):
        task = task_class(size=size, count=20)
        return (
            mean(count_errors(task, e, run_strategy(Sample(style="io"), task, e, Sim())[1]) for e in task.examples())
            / size
        )

    assert 0 < compute_error_rate(16) < compute_error_rate(32) < compute_error_rate(64)


@pytest.mark.parametrize("task_class", TASKS)
def test_instructions_prefix_every_prompt_once(task_class):
    task = task_class(count=1, verify=False, instructions="Be careful.")
    strategies = [GraphOfThoughts(), GraphOfThoughts(plan="ensemble", evaluator="vote"), BFS(beam_width=1)]
    searches = [run_strategy(strategy, task, task.examples()[0], Sim())[0] for strategy in strategies]
    prompts = [call.request.prompt for search in searches for call in search.meter.transcript]
    assert {(prompt.startswith("Be careful."), prompt.count("Be careful.")) for prompt in prompts} == {(True, 1)}
