"""The math-verify worker: reads one JSON request per line from stdin and writes one JSON response per line.

It runs as a script, imports nothing from tot_bench, and exits when its parent closes the pipe.
"""

import faulthandler
import gc
import json
import logging
import re
import signal
import sys
import warnings
from cmath import isclose
from contextlib import suppress
from functools import lru_cache
from random import Random
from typing import Any

import sympy  # type: ignore[import-untyped]
from latex2sympy2_extended import latex2sympy  # type: ignore[import-untyped]
from latex2sympy2_extended.latex2sympy2 import ConversionConfig  # type: ignore[import-untyped]
from math_verify import verify  # type: ignore[import-untyped]
from sympy.core.function import AppliedUndef  # type: ignore[import-untyped]
from sympy.core.relational import Relational  # type: ignore[import-untyped]
from sympy.parsing import sympy_parser  # type: ignore[import-untyped]

MAX_EXPONENT = 10**6


@lru_cache(4096)
def parse_latex(latex: str) -> Any:
    # The answer is already extracted. math-verify's `parse` would extract again, and could return only a part of it.
    formula = latex2sympy(latex, normalization_config=None, conversion_config=ConversionConfig(lowercase_symbols=False))
    is_disjunction = isinstance(formula, sympy.FiniteSet) and len(formula.free_symbols) == 1  # x < 1 or x > 2
    if is_disjunction and all(isinstance(part, Relational) and not part.is_Equality for part in formula.args):
        return sympy.Union(*(part.as_set() for part in formula.args))
    imaginary = sympy.Symbol("i")
    return formula.xreplace({imaginary: sympy.I}) if imaginary in formula.free_symbols else formula


def evaluate_latex(latex: str) -> list[tuple[float, float]] | None:
    """Return a formula's values as (real, imaginary) pairs, with a fixed value per variable. None if not numeric."""
    formula = parse_latex(latex)
    if isinstance(formula, Relational | sympy.And | sympy.Or):
        return None
    if isinstance(formula, sympy.Interval | sympy.Union):
        parts = _list_endpoints(formula)
    elif isinstance(formula, sympy.MatrixBase):
        parts = list(formula)
    else:
        parts = formula.args if isinstance(formula, sympy.FiniteSet | sympy.Tuple) else [formula]
    if any(map(_is_too_large, sympy.postorder_traversal(formula))):  # post-order, so operands are safe to evaluate
        raise OverflowError
    try:
        numbers = [_evaluate_at_point(part, 0) for part in parts]
    except (TypeError, AttributeError, ValueError, OverflowError):
        return None
    return [(number.real, number.imag) for number in numbers]


def _evaluate_at_point(formula: Any, seed: int, **overrides: complex) -> complex:
    """Evaluate `formula` at the random point of `seed`. Unknown functions and derivatives act as further variables."""
    formula = formula.xreplace({part: sympy.Symbol(str(part)) for part in formula.atoms(sympy.Derivative)})
    while calls := formula.atoms(AppliedUndef):
        formula = formula.xreplace({call: sympy.Symbol(call.name) * sympy.Add(*call.args) for call in calls})
    point = {name: overrides.get(str(name), Random(f"{name}{seed}").uniform(1.1, 1.9)) for name in formula.free_symbols}
    return complex(formula.evalf(20, subs=point, chop=1e-100))


def _is_too_large(part: Any) -> bool:
    """Return whether `part` is a power or factorial with millions of digits, which SymPy would try to expand."""
    if not isinstance(part, sympy.Pow | sympy.factorial) or not part.args[-1].is_number:
        return False
    magnitude = abs(part.args[-1].evalf())
    return bool(magnitude.is_finite and magnitude > MAX_EXPONENT)


def _list_endpoints(intervals: Any) -> list[Any]:
    """Return the endpoints of an interval or a union of intervals, after merging adjacent intervals."""
    merged = sympy.Union(*intervals.args) if isinstance(intervals, sympy.Union) else intervals
    subsets = merged.args if isinstance(merged, sympy.Union) else [merged]
    return [
        end for subset in subsets for end in (subset.args[:2] if isinstance(subset, sympy.Interval) else subset.args)
    ]


def is_equivalent(reference: str, answer: str) -> bool:
    expected, predicted = parse_latex(reference), parse_latex(answer)
    if isinstance(expected, sympy.Eq) and isinstance(predicted, sympy.Eq):
        try:
            if (result := _compare_equations(expected.lhs - expected.rhs, predicted.lhs - predicted.rhs)) is not None:
                return result
        except (TypeError, AttributeError, ValueError):  # a side is a matrix or a set
            return all(map(_verify, expected.args, predicted.args))
    elif _has_different_solutions(expected, predicted):
        return False
    return _verify(expected, predicted)


def _verify(expected: Any, predicted: Any) -> bool:
    return bool(verify(expected, predicted, allow_set_relation_comp=True, timeout_seconds=None))


def _compare_equations(*residuals: Any) -> bool | None:
    """Compare two equations numerically, given as left side minus right side. Return None if that is inconclusive."""
    (a, b), *others = [[_evaluate_at_point(residual, seed) for residual in residuals] for seed in range(3)]
    if a and b and all(isclose(a * d, b * c, rel_tol=1e-9) for c, d in others):  # one is a multiple of the other
        return True
    for first, second in (residuals, residuals[::-1]):
        for name in sorted(map(str, first.free_symbols)):
            low, middle, high = (_evaluate_at_point(first, 0, **{name: value}) for value in (1, 2, 3))
            if low != middle and isclose(middle - low, high - middle, rel_tol=1e-9):  # linear, so it has one root
                root = 1 - low / (middle - low)
                return None if abs(_evaluate_at_point(second, 0, **{name: root})) < 1e-6 * abs(a or 1) else False
    return False


def _has_different_solutions(*formulas: Any) -> bool:
    """Return whether both are inequalities, and exactly one of them holds at some random point."""
    if not all(isinstance(formula, Relational | sympy.And | sympy.Or) for formula in formulas):
        return False
    for seed in range(40):
        names = formulas[0].free_symbols | formulas[1].free_symbols
        point = {name: sympy.Float(Random(f"{name}{seed}").gauss(0, 1 + seed)) for name in names}
        with suppress(TypeError):  # a complex value has no order
            if {formula.xreplace(point) for formula in formulas} == {sympy.true, sympy.false}:
                return True
    return False


def disable_code_evaluation() -> None:
    """Restrict SymPy's `parse_expr`, which evaluates strings as Python code, to numerals and names."""
    parse_expr = sympy_parser.parse_expr

    def parse_literal_only(text: str, *arguments: Any, **options: Any) -> Any:
        if not re.fullmatch(r"[-+\d./eE ]+|[a-zA-Z]+", text):
            raise ValueError(f"Expected a numeral or a name, got {text!r}")
        return parse_expr(text, *arguments, **options)

    sympy_parser.parse_expr = parse_literal_only


def set_cpu_timeout(seconds: float) -> None:
    """Exit after `seconds` (0 cancels). Uses CPU time where available, so that grades do not depend on system load."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)  # the default action also kills a loop in C code
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    responses, sys.stdout = sys.stdout, sys.stderr
    warnings.simplefilter("ignore")
    logging.disable()
    disable_code_evaluation()
    gc.freeze()
    gc.set_threshold(100_000)  # most parser objects are long-lived, so frequent collection is wasted
    print(json.dumps("ready"), file=responses, flush=True)
    for line in sys.stdin:
        seconds, *formulas = json.loads(line)
        set_cpu_timeout(seconds)
        try:
            response: object = evaluate_latex(*formulas) if len(formulas) == 1 else is_equivalent(*formulas)
        except Exception:  # the parser raises a bare Exception for invalid input
            response = False
        set_cpu_timeout(0)
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    main()
