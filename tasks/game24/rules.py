"""Legal moves and answer verification in exact arithmetic, with no lookahead beyond one move."""

import ast
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from operator import add, mul, sub
from typing import NamedTuple

TARGET = 24
MAX_EXPRESSION_CHARS = 500
MAX_NESTING = 50

Number = int | Fraction  # integers stay `int`, which is much faster
Numbers = tuple[Number, ...]  # sorted

_OPERATORS: dict[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_EXACT_OPERATIONS: dict[str, Callable[[Number, Number], Number]] = {"+": add, "-": sub, "*": mul, "/": Fraction}


class Move(NamedTuple):
    a: Number
    operator: str
    b: Number
    result: Number
    left: Numbers

    @property
    def line(self) -> str:
        operation = f"{_format_operand(self.a)} {self.operator} {_format_operand(self.b)}"
        return f"{operation} = {self.result} (left: {format_numbers(self.left)})"


def format_numbers(numbers: Sequence[Number]) -> str:
    return " ".join(map(str, numbers))


def _format_operand(number: Number) -> str:
    return str(number) if isinstance(number, int) and number >= 0 else f"({number})"


def simplify_number(number: Number) -> Number:
    return number.numerator if number.denominator == 1 else number


def apply_move(numbers: Numbers, a: Number, operator: str, b: Number) -> Move | None:
    """Return the move, or None if an operand is not in `numbers` or it divides by zero."""
    remaining = list(numbers)
    try:
        remaining.remove(a)
        remaining.remove(b)
        result = simplify_number(_EXACT_OPERATIONS[operator](a, b))
    except (ValueError, ZeroDivisionError):
        return None
    return Move(a, operator, b, result, tuple(sorted([*remaining, result])))


def run_rollout(numbers: Numbers, policy: Callable[[Numbers], Move]) -> list[Move]:
    """Apply the moves from `policy` until one number remains, and return them."""
    if len(numbers) < 2:
        return []
    move = policy(numbers)
    return [move, *run_rollout(move.left, policy)]


@lru_cache(maxsize=20_000)
def list_legal_moves(numbers: Numbers) -> tuple[Move, ...]:
    """Return one move for each distinct set of remaining numbers."""
    moves: dict[Numbers, Move] = {}
    for a, b in combinations(numbers, 2):
        for operation in ((a, "+", b), (b, "-", a), (a, "*", b), (b, "/", a), (a, "/", b), (a, "-", b)):
            if move := apply_move(numbers, *operation):
                moves.setdefault(move.left, move)
    return tuple(moves.values())


def list_nonnegative_moves(numbers: Numbers) -> list[Move]:
    """Return the legal moves that introduce no negative number. No solution requires one."""
    return [move for move in list_legal_moves(numbers) if move.result >= 0 or numbers[0] < 0]


def build_expression(puzzle: Numbers, moves: Sequence[Move]) -> str:
    """Return the expression that computes the last move's result."""
    terms: list[tuple[Number, str]] = [(number, str(number)) for number in puzzle]

    def pop_term(operand: Number) -> str:
        return terms.pop(next(index for index, (number, _) in enumerate(terms) if number == operand))[1]

    for move in moves:
        terms.append((move.result, f"({pop_term(move.a)} {move.operator} {pop_term(move.b)})"))
    return terms[-1][1][1:-1]


def find_answer_error(puzzle: Numbers, expression: str, target: int = TARGET) -> str | None:
    """Return the reason why `expression` does not solve the puzzle, or None if it does."""
    operands: list[int] = []
    try:
        is_too_large = len(expression) > MAX_EXPRESSION_CHARS or expression.count("(") > MAX_NESTING
        if is_too_large or not set(expression) <= set("0123456789+-*/() "):
            raise ValueError
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body, operands)
    except (SyntaxError, ValueError):
        return "The answer is not an expression of whole numbers, + - * / and brackets."
    except ZeroDivisionError:
        return "The answer divides by zero."
    if tuple(sorted(operands)) != puzzle:
        return f"The answer uses {format_numbers(sorted(operands))}, but must use {format_numbers(puzzle)}, each once."
    return None if value == target else f"The answer equals {value}, not {target}."


def _evaluate(tree: ast.expr, operands: list[int]) -> Number:
    match tree:
        case ast.Constant(value=int(number)):
            operands.append(number)
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, operands)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return _EXACT_OPERATIONS[_OPERATORS[type(operator)]](_evaluate(left, operands), _evaluate(right, operands))
    raise ValueError
