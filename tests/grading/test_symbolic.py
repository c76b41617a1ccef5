"""`evaluate_arithmetic` agrees with math-verify, and returns None for input that it does not support."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tot_bench.grading import symbolic
from tot_bench.grading.symbolic import evaluate_arithmetic


@pytest.mark.parametrize(
    "latex",
    [
        r"182 + 52\sqrt{39}",
        r"-\frac{1}{34} - \frac{-1 + \sqrt{273}}{68}",
        r"-2^{4} \cdot 3^{-1} \times 5",
        r"2\sqrt{4}",
        r"\frac{1}{2}\sqrt{3}\sqrt{5}",
        r"4^{\frac{1}{2}} - 1 - 1",
        r"2\sqrt{2} - \sqrt{8}",
    ],
)
def test_arithmetic_agrees_with_math_verify(latex):
    assert [evaluate_arithmetic(latex)] == pytest.approx(symbolic.get_worker().query(latex), abs=1e-60)


@pytest.mark.parametrize(
    "latex",
    [
        "",
        "007",
        "2 3",
        "1,000",
        "2^10",
        "3x",
        r"2\frac{1}{2}",
        r"\sqrt[3]{8}",
        r"\sqrt{-1}",
        r"\frac{1}{0}",
        "9^{9^{9}}",
    ],
)
def test_unsupported_expression_returns_none(latex):
    assert evaluate_arithmetic(latex) is None


@given(st.lists(st.sampled_from([*"0 7 99 + - ^ { } ^{ }{".split(), r"\frac{", r"\sqrt{", r"\cdot "])))  # noqa: SIM905
def test_arbitrary_text_does_not_raise(parts):
    assert isinstance(evaluate_arithmetic("".join(parts)), float | None)
