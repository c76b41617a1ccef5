"""Test formulas for equality with math-verify, in a worker process that can be killed on timeout.

Each formula is first evaluated numerically, once, which rejects most unequal pairs without another request. Plain
arithmetic is evaluated in this process, about 100 times faster than math-verify parses it.
"""

import ast
import asyncio
import atexit
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from cmath import isclose, isnan
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Context, Decimal, localcontext
from functools import cache, lru_cache
from itertools import accumulate
from operator import add, mul, sub, truediv
from pathlib import Path
from typing import Any, TypeVar

from .normalization import CACHE_SIZE
from .quantities import Quantity

_ARITHMETIC = re.compile(r"(?:[-+0-9 }]|\}\{|\^\{|\\frac\{|\\sqrt\{|\\cdot|\\times){1,200}")  # bounds the recursion
_PYTHON_NOTATION = {"}{": ",", "^{": "**(", "{": "(", "}": ")", r"\cdot": "*", r"\times": "*", "\\": " "}
_OPERATIONS: dict[object, Callable[..., Decimal]] = {
    ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Pow: pow, "frac": truediv, "sqrt": Decimal.sqrt,
}  # fmt: skip
_DECIMAL_CONTEXT = Context(prec=100, Emax=40)  # high precision guards against cancellation


logger = logging.getLogger(__name__)

T = TypeVar("T")

CPU_TIMEOUT_SECONDS = 5.0  # per formula or pair
MAX_CACHE_SIZE = 200_000
MAX_BRACKET_DEPTH = 20  # deeper nesting, as in a degenerate "((((", would exhaust the timeout

_TIMEOUT_EXIT_STATUS = -signal.SIGPROF if hasattr(signal, "SIGPROF") else 1
_TIMEOUT_RESPONSE = "timeout"  # cached instead of a response


class ComparisonTimeoutError(TimeoutError):
    """A comparison exceeded `CPU_TIMEOUT_SECONDS`, so the answer's grade is unknown."""


class UncachedQueryError(Exception):
    """A comparison that must not block needs a response from the worker."""


class SymbolicWorker:
    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.responses: dict[tuple[str, ...], Any] = {}
        self.executor = ThreadPoolExecutor(1, "math")  # the event loop's default executor is needed for DNS lookups
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def query(self, *formulas: str) -> Any:
        """Return the numeric values of one formula, or whether two formulas are equal. Responses are cached."""
        with self._lock:
            if formulas not in self.responses:
                if len(self.responses) >= MAX_CACHE_SIZE:
                    self.responses.clear()
                response = self._send_request(formulas)
                self.responses[formulas] = (
                    [complex(*pair) for pair in response] if isinstance(response, list) else response
                )
            return self.responses[formulas]

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _send_request(self, formulas: tuple[str, ...]) -> Any:
        try:
            process = self.process if self.process and self.process.poll() is None else self._start()
            assert process.stdin and process.stdout
            print(json.dumps([CPU_TIMEOUT_SECONDS, *formulas]), file=process.stdin, flush=True)
            if line := process.stdout.readline():
                return json.loads(line)
            status = process.wait()
        except BaseException:  # an unread response would be paired with the next request
            self.stop()
            raise
        if status != _TIMEOUT_EXIT_STATUS:
            raise RuntimeError(f"The math-verify worker exited with status {status}")
        self.responses[formulas[::-1]] = _TIMEOUT_RESPONSE  # a vote also tries the reverse order
        excerpts = " and ".join(repr(formula[:60]) for formula in formulas)
        logger.warning("Evaluating %s timed out after %g s of CPU time.", excerpts, CPU_TIMEOUT_SECONDS)
        return _TIMEOUT_RESPONSE

    def _start(self) -> "subprocess.Popen[str]":
        self.stop()
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="ascii",
            env=os.environ | {"PYTHONHASHSEED": "0"},  # SymPy's results depend on set order
            start_new_session=True,  # only the parent receives Ctrl-C
        )
        if not (self.process.stdout and self.process.stdout.readline()):
            raise RuntimeError("Cannot start the math-verify worker. Run: pip install 'math-verify[antlr4-9-3]'")
        return self.process


@cache
def _get_process_worker(process_id: int) -> SymbolicWorker:
    return SymbolicWorker()


def get_worker() -> SymbolicWorker:
    """Return the worker of the current process. A forked process gets a new one."""
    return _get_process_worker(os.getpid())


def _get_cached_response(*formulas: str) -> Any:
    if formulas not in (responses := get_worker().responses):
        raise UncachedQueryError
    return responses[formulas]


async def run_in_worker_thread(compare: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(get_worker().executor, compare)


def is_equal_formula(reference: Quantity, answer: Quantity, *, is_cached_only: bool) -> bool:
    """Return whether two formulas are equal. This may block: on the event loop, use `run_in_worker_thread`.

    An answer whose own evaluation times out is incorrect; as an error, it would drop a model's worst completions from
    its accuracy. Any other timeout is a grader failure and raises `ComparisonTimeoutError`.
    """
    query = _get_cached_response if is_cached_only else get_worker().query
    predicted = _evaluate_quantity(answer, query)
    if predicted is False or predicted == _TIMEOUT_RESPONSE:
        return False
    expected = _evaluate_quantity(reference, query)
    if expected != _TIMEOUT_RESPONSE:
        if expected is False or (predicted and expected and not _has_same_values(predicted, expected)):
            return False
        result = query(reference.latex, answer.latex)
        if result != _TIMEOUT_RESPONSE or (predicted and expected):  # after a timeout, equal values decide
            return bool(result)
    if is_cached_only:
        raise UncachedQueryError
    raise ComparisonTimeoutError(f"Comparison with the reference timed out after {CPU_TIMEOUT_SECONDS:g} s.")


def _evaluate_quantity(quantity: Quantity, query: Callable[..., Any]) -> Any:
    """Return the numeric values of a formula, None if it is not numeric, or False if it cannot be parsed."""
    depth_changes = (1 if char in "([{" else -1 for char in quantity.latex if char in "([{}])")
    if max(accumulate(depth_changes), default=0) > MAX_BRACKET_DEPTH:
        return False
    number = (
        quantity.ratio
        if quantity.ratio is not None and abs(quantity.ratio) < 1e300
        else evaluate_arithmetic(quantity.latex)
    )
    return query(quantity.latex) if number is None else [complex(number)]


def _has_same_values(first: list[complex], second: list[complex]) -> bool:
    """Return whether every value in each list is close to a value in the other. NaN matches any value."""
    is_close = [[isnan(a - b) or isclose(a, b, rel_tol=1e-5, abs_tol=1e-30) for b in second] for a in first]
    return all(map(any, is_close)) and all(map(any, zip(*is_close, strict=True)))


@lru_cache(CACHE_SIZE)
def evaluate_arithmetic(latex: str) -> float | None:
    """Evaluate LaTeX made of integers, sums, products, powers, fractions and square roots. Otherwise return None."""
    if not _ARITHMETIC.fullmatch(latex):
        return None
    expression = re.sub(r"(?<=[\d}]) ?(?=\\sqrt)", "*", latex)
    for notation, python in _PYTHON_NOTATION.items():
        expression = expression.replace(notation, python)
    try:
        with localcontext(_DECIMAL_CONTEXT):
            return float(_evaluate_node(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ArithmeticError, TypeError):
        return None


def _evaluate_node(node: ast.expr) -> Decimal:
    match node:
        case ast.Constant(int(number)):
            return Decimal(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_node(operand)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_evaluate_node(left), _evaluate_node(right))
        case ast.Call(ast.Name(name), arguments) if name in _OPERATIONS:
            return _OPERATIONS[name](*map(_evaluate_node, arguments))
    raise ValueError
