"""A mock chat model for the Game of 24, served by `Loopback`. It accepts the built-in prompts and the paper's.

It proposes up to eight legal moves, and 20% of its value samples are incorrect.
"""

import re

from tot_bench.tasks.game24.problem import parse_moves, parse_numbers
from tot_bench.tasks.game24.rules import build_expression, find_answer_error, list_nonnegative_moves
from tot_bench.tasks.game24.solver import is_solvable

MAX_PROPOSED_MOVES = 8
VALUE_ERROR_RATE = 0.2


def generate_completion(prompt, rng):
    *_, subject = re.split(r"Numbers:|Input:|make 24 from(?= \d)|^impossible$", prompt, flags=re.M)
    first, *rest = subject.strip().splitlines()
    numbers = parse_numbers(first)
    if rest and rest[0].startswith("Answer:"):
        return _sample_value_label(
            find_answer_error(numbers, rest[0].removeprefix("Answer:").partition("=")[0]) is None, rng
        )
    if prompt.startswith(("Can these", "Evaluate if")):
        return _sample_value_label(is_solvable(numbers), rng)
    if steps := [line.removeprefix("Steps:") for line in rest if "left:" in line]:
        return _format_answer(numbers, parse_moves(numbers, steps))
    if prompt.startswith("Make 24"):
        moves = []
        while len(left := moves[-1].left if moves else numbers) > 1:
            moves.append(max(rng.choices(list_nonnegative_moves(left), k=3), key=lambda move: is_solvable(move.left)))
        return "\n".join([*(move.line for move in moves), _format_answer(numbers, moves)])
    moves = list_nonnegative_moves(numbers)
    return (
        "\n".join(move.line for move in rng.sample(moves, min(MAX_PROPOSED_MOVES, len(moves))))
        or "No step is possible."
    )


def _sample_value_label(is_correct, rng):
    correct, incorrect = ("sure", "impossible") if is_correct else ("impossible", "sure")
    return rng.choice([incorrect, "likely"]) if rng.random() < VALUE_ERROR_RATE else correct


def _format_answer(numbers, moves):
    return f"Answer: {build_expression(numbers, moves)} = 24"
