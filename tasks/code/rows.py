"""Parses a dataset row in the layout of HumanEval or of MBPP. Errors are `ValueError`s."""

import ast
import builtins
from dataclasses import dataclass

from ..common.data import Layout, Row, to_text
from .programs import FunctionSpec, parse_source

STATEMENT_COLUMNS = ("prompt", "text", "question", "problem", "task", "description", "instruction")
LAYOUT = Layout(required=(STATEMENT_COLUMNS, ("test", "test_list")), id=("task_id", "id"))

# The entry point is restored before the call, because it may itself be named `check`.
_CHECK_CALL = "__candidate__ = {name}\n{test}\n__check__, {name} = check, __candidate__\n__check__(__candidate__)"


@dataclass(frozen=True, slots=True)
class CodeItem:
    statement: str
    spec: FunctionSpec
    hidden_test: str


def parse_row(row: Row) -> CodeItem:
    statement = row.text(STATEMENT_COLUMNS)
    has_test_list = row.get("test_list") is not None
    test = _join_test_list(row) if has_test_list else row.text("test")
    if (tree := parse_source(test)) is None:
        raise ValueError(f"'{'test_list' if has_test_list else 'test'}' is not valid Python")
    defines_check = any(map(_is_check_function, tree.body))
    asserts = [node for node in tree.body if isinstance(node, ast.Assert)]
    if not (defines_check or asserts):
        raise ValueError("its tests must define check(candidate), or be assert statements")

    entry_point = row.text("entry_point") if defines_check else to_text(row.get("entry_point"))
    call = _find_tested_call(tree, asserts, entry_point)
    entry_point = entry_point or (ast.unparse(call.func) if call else "")
    if not entry_point.isidentifier():
        raise ValueError(f"'entry_point' must be the name of the function under test, got {entry_point!r}")

    stub = str(row.get(STATEMENT_COLUMNS))  # unstripped, because a continuation is appended to it
    stub += "" if stub.endswith(("\n", " ")) else "\n"
    if f"def {entry_point}" in stub and (parse_source(stub) or parse_source(f"{stub.rstrip()} pass")):
        statement = stub
    else:
        stub = ""
        arguments = f", and give it {len(call.args)} positional parameter{'s' * (len(call.args) != 1)}" if call else ""
        statement += f"\nName the function `{entry_point}`{arguments}."
    if "math." in test and "import math" not in test:  # copies of MBPP omit the import
        test = f"import math\n{test}"
    hidden_test = _CHECK_CALL.format(name=entry_point, test=test) if defines_check else test
    return CodeItem(statement, FunctionSpec(entry_point, stub), hidden_test)


def _is_check_function(node: ast.stmt) -> bool:
    """Return whether `node` defines a function `check` whose only required argument is the candidate."""
    if not (isinstance(node, ast.FunctionDef) and node.name == "check"):
        return False
    parameter_count = len(node.args.posonlyargs + node.args.args)
    return parameter_count - len(node.args.defaults) <= 1 <= parameter_count


def _join_test_list(row: Row) -> str:
    """Return MBPP's imports, setup code and asserts as one program."""
    parts = []
    for column in ("test_imports", "test_setup_code", "test_list"):
        entries = row.get_list(column)
        parts += [row.get(column)] if entries is None else entries
    return "\n".join(filter(None, map(to_text, parts)))


def _find_tested_call(tree: ast.Module, asserts: list[ast.Assert], entry_point: str) -> ast.Call | None:
    """Return a call of `entry_point` or, if that is empty, the outermost call that the tests do not define."""
    defined_names = {getattr(node, "asname", None) or getattr(node, "name", None) for node in ast.walk(tree)}
    calls = [node for test in asserts for node in ast.walk(test) if isinstance(node, ast.Call)]
    named_calls = [(call.func.id, call) for call in calls if isinstance(call.func, ast.Name)]
    if entry_point:
        return next((call for name, call in named_calls if name == entry_point), None)
    candidates = [(hasattr(builtins, name), call) for name, call in named_calls if name not in defined_names]
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
