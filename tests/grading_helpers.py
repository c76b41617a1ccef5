"""Grade completions and group answers as a run does."""

import asyncio

from tot_bench.core.search_state import AnswerGroups

METALS = ["copper", "iron", "zinc", "tin"]


def is_correct(task, example, completion):
    state = example.problem.attempt("cot").read(completion)
    return task.grade(example, state.answer if state else "").solved


def assert_grades(task, example, correct, incorrect, prefix="Work.\nAnswer: "):
    accepted = [completion for completion in correct + incorrect if is_correct(task, example, prefix + completion)]
    assert accepted == correct, f"Misgraded: {set(accepted) ^ set(correct)}"


def group_answers(problem, answers):
    async def get_group_names():
        answer_groups = AnswerGroups(problem)
        return [await answer_groups.get_group_name(answer) for answer in answers]

    names = asyncio.run(get_group_names())
    return [[answer for answer, name in zip(answers, names, strict=True) if name == n] for n in dict.fromkeys(names)]
