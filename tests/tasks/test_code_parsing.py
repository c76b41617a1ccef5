"""Extraction of programs and tests from text. Nothing here runs a program."""

import pytest

from tot_bench.tasks.code.programs import FunctionSpec
from tot_bench.tasks.code.public_tests import extract_asserts, extract_examples
from tot_bench.tasks.code.rows import parse_row
from tot_bench.tasks.common.data import Row

STUB = 'import math\n\ndef f(x):\n    """Double x."""\n'
FUNCTION = "def f(x):\n    return 2 * x\n"
WITH_PREAMBLE = f"import math\n\n\n{FUNCTION}"


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        *(
            (f"    return 2 * x\n{line}", f"{STUB}    return 2 * x")
            for line in ("class A", "def f(): 1", "#", "if", "print")
        ),
        ("\n    return 2 * x", f"{STUB}\n    return 2 * x"),
        ("```python\n    return 2 * x\n```", f"{STUB}    return 2 * x\n"),
        (FUNCTION, WITH_PREAMBLE),
        (f" {FUNCTION}", WITH_PREAMBLE),
        (WITH_PREAMBLE, WITH_PREAMBLE),
        (f"Here:\n```python\n{FUNCTION}```\nUsage:\n```python\nprint(f(1))\n```", WITH_PREAMBLE),
        (f"Here: ```python\n{FUNCTION}```", WITH_PREAMBLE),
        (f"Wrong:\n```\ndef f(x): pass\n```\nFixed:\n```py\n{FUNCTION}```", WITH_PREAMBLE),
        (f"```python\n{FUNCTION}", WITH_PREAMBLE),
        ("1. Write:\n   ```python\n   def f(x):\n       return 2 * x\n   ```", WITH_PREAMBLE),
        (f"```\nimport re\n```\nThen\n```\n{FUNCTION}```", f"import math\n\n\nimport re\n\n{FUNCTION}"),
        (f"from __future__ import annotations\n{FUNCTION}", f"from __future__ import annotations\n{WITH_PREAMBLE}"),
        (f"Here is the function:\n\n{FUNCTION}\nIt doubles x.", WITH_PREAMBLE),
        (f"# import math\n{FUNCTION}", f"import math\n\n\n# import math\n{FUNCTION}"),
        ("I cannot solve this.", None),
        ("```python\ndef g(x): pass\n```", None),
    ],
)
def test_extract_program(completion, expected):
    program = FunctionSpec("f", STUB).extract_program(completion)
    assert (program and program.rstrip()) == (expected and expected.rstrip())


def test_extract_asserts_keeps_the_first_five_valid_ones_that_name_the_entry_point():
    text = "f(1) == 2\nassert g(1)\nassert f(2) ==\n\nassert f([1,\n  2]) == 3\nprint(f)\n" + "assert f(0) == 0\n" * 9
    assert extract_asserts(text, "f") == ["assert f(1) == 2", "assert f([1,\n  2]) == 3", *["assert f(0) == 0"] * 3]
    assert extract_asserts("Tests for f:\n```python\nassert f(1) == 2\n```", "f") == ["assert f(1) == 2"]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (">>> f([1, 2])\n[2, 4]\n", ["assert f([1, 2]) == [2, 4]"]),
        (">>> round(f(1), 2)\n0.5\n", ["assert round(f(1), 2) == 0.5"]),
        *((f"f(')') {separator} 'a b'", ["assert f(')') == 'a b'"]) for separator in ("==", "=>", "➞", "# returns")),
        ("f(1) should return true.", ["assert f(1) == True"]),
        ("assert f(1) > 0", ["assert f(1) > 0"]),
        ("assert f(1) + f(2) == 6", ["assert f(1) + f(2) == 6"]),
        (">>> f(1) == 3\nFalse", ["assert (f(1) == 3) == False"]),
        (">>> f(1) == 2\n>>> f(2) == 4", ["assert f(1) == 2", "assert f(2) == 4"]),
        (">>> f(1), f(2)\r\n(2, 4)\r\n", ["assert (f(1), f(2)) == (2, 4)"]),
        (">>> f(0)  # a comment\n0", ["assert f(0) == 0"]),
        (">>> print(f(1))\n2", []),
        ("f(n) = 2\nf(1) = 3 - 1 = 2\ndef f(x) -> 5:", []),
    ],
)
def test_extract_examples(statement, expected):
    assert extract_examples(statement, "f") == expected


def test_prose_statement_names_the_function_and_hides_the_tests():
    cells = {"text": "Double it.", "testlist": ["assert set(twice([7], 1)) == {14}"], "testimports": ["import math"]}
    item = parse_row(Row("row 1", cells))
    assert item.statement == "Double it.\nName the function `twice`, and give it 2 positional parameters."
    assert item.hidden_test == "import math\nassert set(twice([7], 1)) == {14}"


def test_hidden_test_gets_a_missing_math_import():
    item = parse_row(Row("row 1", {"text": "Double it.", "testlist": ["assert math.isclose(twice(1), 2)"]}))
    assert (item.spec.entry_point, item.hidden_test.splitlines()[0]) == ("twice", "import math")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"test": "def check(candidate):"}, "'test' is not valid Python"),
        ({"test": "x = 1", "entrypoint": "f"}, "must define check"),
        ({"test": "def check(candidate): pass"}, "'entry_point' is missing"),
        ({"test": "def check(candidate): pass", "entrypoint": "f()"}, "must be the name of the function"),
        ({"test": "def check(): assert f(1)", "entrypoint": "f"}, "must define check"),
        ({"testlist": []}, "must define check"),
    ],
)
def test_invalid_row_is_rejected(cells, message):
    with pytest.raises(ValueError, match=message):
        parse_row(Row("row 1", {"prompt": STUB, **cells}))
