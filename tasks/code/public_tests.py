"""Extracts public tests, as `assert` statements, from a problem's statement or from a model's completion."""

import ast
import builtins
import re
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise

from .programs import parse_source

MAX_TESTS_PER_SAMPLE = 5  # as in CodeT
MAX_ASSERT_LINES = 20
MAX_EXAMPLE_CHARS = 1000

_ASSERT = re.compile(r"\bassert ")
_STATEMENT_LINE = re.compile(r"[ \t]*(?:(?P<assertion>assert .+)|>>> (?P<doctest>.+))")
_RESULT_SEPARATOR = re.compile(r"[ \t]*#?[ \t]*(?:=+>|-+>|[➞→]|==?|(?:should )?returns?)[ \t]*(.+)")
_LITERAL_END = re.compile(r"$|[\s.,](?!\d)")


def extract_asserts(text: str, entry_point: str) -> list[str]:
    """Return the first valid asserts in `text` that name `entry_point`. `text` may continue the prefix `assert `."""
    statements = (_parse_assert(part) for part in _ASSERT.split(text) if entry_point in part)
    return list(islice((test for test in statements if test and entry_point in test), MAX_TESTS_PER_SAMPLE))


def _parse_assert(text: str) -> str | None:
    """Return the statement made of `assert` and the fewest leading lines of `text` that complete it."""
    lines = f"assert {text.lstrip(' ')}".splitlines(keepends=True)[:MAX_ASSERT_LINES]
    return next((source.strip() for source in accumulate(lines) if parse_source(source)), None)


def extract_examples(statement: str, entry_point: str) -> list[str]:
    """Return an assert for each example in `statement`: a doctest, an assert, or a call followed by its result."""
    asserts, other_lines = [], []
    for line, next_line in pairwise([*statement.split("\n"), ""]):
        if source := _convert_line_to_assert(line, next_line):
            asserts.append(source)
        else:
            other_lines.append(line)
    asserts += _iter_inline_examples("\n".join(other_lines), entry_point)
    trees = [tree for source in asserts if (tree := parse_source(source)) and _is_self_contained(tree, entry_point)]
    return list(dict.fromkeys(map(ast.unparse, trees)))


def _convert_line_to_assert(line: str, next_line: str) -> str | None:
    """Return a valid assert if `line` is one, or is a doctest whose expected value is on `next_line`."""
    if not (match := _STATEMENT_LINE.match(line)):
        return None
    source = match["assertion"]
    if match["doctest"] and (expected := _parse_literal(next_line)):
        source = f"assert ({match['doctest']}\n) == {expected}"  # the expression may have operators and a comment
    return source if source and parse_source(source) else None


def _iter_inline_examples(statement: str, entry_point: str) -> Iterator[str]:
    """Yield an assert for each example of the form `f(1) == 2`, `f(1) -> 2` or `f(1) should return 2`."""
    for name in re.finditer(rf"(?<!def )\b{re.escape(entry_point)} ?\(", statement):
        text = statement[name.start() : name.start() + MAX_EXAMPLE_CHARS]
        calls = (text[: parenthesis.end()] for parenthesis in re.finditer(r"\)", text))
        call = next(filter(parse_source, calls), None)
        result = _RESULT_SEPARATOR.match(text, len(call)) if call else None
        if result and (expected := _parse_literal(result[1])):
            yield f"assert {call} == {expected}"


def _parse_literal(line: str) -> str | None:
    """Return the literal that `line` starts with, unless an operator follows it, as in `19 - 5 - 6 = 8`."""
    line = re.sub(r"^(?:true|false)\b", lambda word: word[0].title(), line.strip()[:MAX_EXAMPLE_CHARS])
    for end in reversed(list(_LITERAL_END.finditer(line))):
        literal, rest = line[: end.start()].rstrip(" .,"), line[end.start() :].lstrip(" .,")
        if (not rest or rest[0] in "#(") and (tree := parse_source(literal)):
            match tree.body:
                case [ast.Expr(value)] if not any(isinstance(node, ast.Name | ast.BinOp) for node in ast.walk(value)):
                    return ast.unparse(value)
    return None


def _is_self_contained(tree: ast.Module, entry_point: str) -> bool:
    """Return whether `tree` uses `entry_point`, and otherwise only built-ins except `print`, which returns None."""
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return entry_point in names and names - {entry_point} <= vars(builtins).keys() - {"print"}
