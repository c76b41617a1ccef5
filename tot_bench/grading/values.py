"""Compare single values: numbers, formulas and short texts. Containing the reference is never a match."""

import calendar
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import product

from .normalization import (
    CACHE_SIZE,
    EDGE_PUNCTUATION,
    extract_answer,
    extract_short_answers,
    is_case_sensitive,
    normalize_text,
    parse_yes_no,
    remove_question_numbers,
    strip_markup,
)
from .quantities import Quantity, parse_quantities
from .rules import ZERO_PADDED, Context, can_be_percentage, has_number_base, has_requested_scale, requires_percentage
from .symbolic import is_equal_formula
from .units import is_compatible_unit, split_scale

# Text that SymPy would misread as a sum or a product: 1914-1918, 3/4/2020, 10:30, NA, H2O.
_NOT_FORMULA = re.compile(r"\d+(?:-\d+)+|\d+/\d+/\d+|[^\\]*:.*|[a-zA-Z ,./-]+|[\w -]*(?:[A-Z]-?\d|\d[A-Z])[\w -]*")
_SYMBOLS = re.compile(r"[\d. ]*[a-z]?(?:[A-Z][a-z]?\d*)+|[\d.]+ m[a-z]?V?")  # formulas and units: CO, Co, 5 mW, 2 meV
_UNIT_SPACE = re.compile(r"(?<=\d) (?=[a-zA-Z]$)")  # 6m is 6 m, whether m is a unit or a variable
_ARGUMENTS = re.compile(r"(?<=\w)\([a-z]\)| ")  # y(t) and y name the same function
_MONTHS = {name.lower(): n for names in (calendar.month_name, calendar.month_abbr) for n, name in enumerate(names)}
_MONTHS["sept"] = 9


def is_case_significant(context: Context, text: str) -> bool:
    mode = context.rules.match
    return mode != "exact" and is_case_sensitive(text, context.question, is_math=mode == "math")


def is_same_text(context: Context, text: str, reference: str) -> bool:
    if normalize_text(text) != normalize_text(reference):
        return False
    texts = [strip_markup(item).strip(EDGE_PUNCTUATION) for item in (text, reference)]
    letters, expected_letters = (list(filter(str.isalpha, item)) for item in texts)
    are_symbols = context.rules.match != "exact" and all(map(_SYMBOLS.fullmatch, texts))
    return letters == expected_letters or not (are_symbols or is_case_significant(context, reference))


def parse_date(text: str) -> tuple[int, ...] | None:
    """Return (month, day, year) for an ISO date or a date that names its month. The year is optional."""
    text = extract_answer(text).casefold().strip(EDGE_PUNCTUATION)
    if iso := re.fullmatch(r"(\d{4})-(\d\d)-(\d\d)", text):
        return int(iso[2]), int(iso[3]), int(iso[1])
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|the|on)\b", "", text)
    words, numbers = re.findall(r"[^\d\s,.-]+", text), re.findall(r"\d{1,4}", text)
    is_date = len(words) == 1 and words[0] in _MONTHS and 0 < len(numbers) < 3
    return (_MONTHS[words[0]], *sorted(map(int, numbers))) if is_date else None


def compare_texts(context: Context, answer: str, reference: str) -> bool:
    texts = (answer, extract_answer(answer), *extract_short_answers(answer, context.question))
    if context.rules.match == "yes_no" or normalize_text(reference) in ("yes", "no", "true", "false"):
        expected = parse_yes_no(reference)
        return expected is not None and expected in map(parse_yes_no, texts)
    if date := parse_date(reference):
        return date in map(parse_date, texts)
    texts += (re.sub(r"(?<=[^\W\d]), ?", " ", texts[1]),)  # commas between words
    return any(is_same_text(context, text, reference) for text in texts)


def compare_values(context: Context, answer: str, reference: str) -> bool:
    if compare_texts(context, answer, reference):
        return True
    if _UNIT_SPACE.sub("", extract_answer(answer)) == _UNIT_SPACE.sub("", extract_answer(reference)):
        return True
    pairs = product(parse_reference_values(context, reference), _get_quantities(context, answer))
    return any(_compare_quantities(context, *pair) for pair in pairs)


def normalize_value(context: Context, answer: str) -> str:
    """Return a canonical form of a number, a formula or a text."""
    match = context.rules.match
    if match != "exact":
        if (yes := parse_yes_no(answer)) is not None:
            return "yes" if yes else "no"
        if (quantities := parse_reference_values(context, answer)) and quantities[0].value is not None:
            return _format_canonical_number(quantities[0], with_units=match != "numeric")
        if short := extract_short_answers(answer, context.question):
            return normalize_value(context, short[0]) if len(short[0]) < len(answer) else normalize_text(short[0])
    text = extract_answer(answer)
    is_symbol = match != "exact" and len(text) > 1 and _SYMBOLS.fullmatch(text)
    if text != text.lower() and (is_symbol or is_case_significant(context, text)):
        return text.replace(" ", "")
    return normalize_text(text)


def parse_reference_values(context: Context, reference: str) -> list[Quantity]:
    """Return the values that `reference` denotes. "Apollo 11" is a name, although it contains 11."""
    rules = context.rules
    return [
        quantity
        for quantity in _get_quantities(context, reference)
        if quantity.is_standalone or rules.match == "numeric" or (rules.between_answers and quantity.in_sentence)
    ]


def _compare_quantities(context: Context, expected: Quantity, predicted: Quantity) -> bool:
    has_values = bool(expected.latex and predicted.latex)
    if context.rules.match != "numeric":  # "numeric" compares only the values
        if not (
            is_compatible_unit(predicted.unit, expected.unit)
            and is_compatible_unit(predicted.currency, expected.currency)
        ):
            return False
        if expected.equation and predicted.equation:
            if not has_values or _ARGUMENTS.sub("", expected.name) != _ARGUMENTS.sub("", predicted.name):
                lacks_variable = len(expected.name) == 1 and expected.name not in predicted.equation
                equations = Quantity(expected.equation), Quantity(predicted.equation)
                return not lacks_variable and _compare_formulas(context, *equations)
        elif not expected.has_simple_name:  # 5 matches x = 5, but not x + y = 5
            return False
    if not has_values:
        return False
    if expected.value is not None and predicted.value is not None:
        return _is_numerically_equal(context, predicted, expected)
    return expected.base == predicted.base and _compare_formulas(context, expected, predicted)


@lru_cache(CACHE_SIZE)
def _get_quantities(context: Context, text: str) -> Sequence[Quantity]:
    match = context.rules.match
    quantities = parse_quantities(text) or parse_quantities(remove_question_numbers(text, context.question))
    if context.rules.padded_codes and ZERO_PADDED.fullmatch(normalize_text(extract_answer(text))):
        return []
    if match == "math":
        return quantities
    return [
        quantity
        for quantity in quantities
        if not _NOT_FORMULA.fullmatch(quantity.latex) or _is_algebra(context, quantity)
    ]


def _is_algebra(context: Context, quantity: Quantity) -> bool:
    is_lowercase_expression = re.fullmatch(r"-?[a-z](?: ?[-/] ?[a-z])*", quantity.latex)
    return bool(quantity.equation or is_lowercase_expression) or is_case_significant(context, quantity.latex)


def _strip_latex_spaces(latex: str) -> str:
    """Remove spaces, except those that end a command or separate two numbers."""
    return re.sub(r"(\\[a-zA-Z]+ (?=[a-zA-Z])|\d (?=\d))| ", r"\1", latex)


def _compare_formulas(context: Context, expected: Quantity, predicted: Quantity) -> bool:
    is_identical = _strip_latex_spaces(expected.latex) == _strip_latex_spaces(predicted.latex)
    return is_identical or is_equal_formula(expected, predicted, is_cached_only=context.is_cached_only)


def _is_numerically_equal(context: Context, predicted: Quantity, expected: Quantity) -> bool:
    assert predicted.value is not None and expected.value is not None
    if predicted.base != expected.base and (
        (predicted.base and expected.base) or not has_number_base(context.question)
    ):
        return False
    unitless, question = expected if predicted.percent else predicted, context.question
    if predicted.percent == expected.percent:
        pairs = [(predicted.value, expected.value)]
    else:
        is_in_percent = requires_percentage(question) and (unitless.value or 0).denominator == 1  # 2 is not 200%
        pairs = (
            [] if is_in_percent else [(predicted.ratio or predicted.value, expected.ratio or expected.value)]
        )  # 25% is 0.25
        if _can_omit_percent_sign(unitless, question, is_reference=predicted.percent):
            pairs.append((predicted.value, expected.value))
    for scaled, other in ((predicted, expected), (expected, predicted)):  # "4 million" is 4 if asked for in millions
        if scaled.value and other.value and not other.scale_words and has_requested_scale(question, scaled.scale_words):
            pairs.append((scaled.value / split_scale(scaled.scale_words)[0], other.value))
    tolerance = Fraction(str(context.rules.tolerance))  # exact decimal: the float 0.03 is less than 3/100
    is_close = any(a == b or (tolerance and abs(a - b) <= tolerance * abs(b)) for a, b in pairs)
    return is_close or _is_rounded_fraction(predicted, expected) or _is_rounded_fraction(expected, predicted)


def _can_omit_percent_sign(number: Quantity, question: str, *, is_reference: bool) -> bool:
    """Return whether `number` is a percentage without its "%". GSM8K and MATH omit it, so the question decides."""
    if number.unit or number.currency:
        return False
    if requires_percentage(question):
        return True
    magnitude = abs(number.value or Fraction(0))  # 0.5 is more likely 50% than 0.5%, and a probability of 1 is 100%
    return (magnitude > 1 and can_be_percentage(question)) if is_reference else magnitude >= 1


def _is_rounded_fraction(decimal: Quantity, fraction: Quantity) -> bool:
    """Return whether `decimal` is `fraction` rounded to at least six digits, as 0.333333 is 1/3."""
    digit_count = len(decimal.latex.partition(".")[2])
    if (
        digit_count < 6
        or "/" not in fraction.latex
        or decimal.percent
        or decimal.value is None
        or fraction.ratio is None
    ):
        return False
    return abs(decimal.value - fraction.ratio) < min(Fraction(1, 10**digit_count), abs(fraction.ratio) / 10**5)


def _format_canonical_number(quantity: Quantity, *, with_units: bool) -> str:
    number = f"{quantity.value}{'%' if quantity.percent else ''}{f'_{quantity.base}' if quantity.base else ''}"
    name = f"{quantity.name} =" if quantity.name else ""
    return " ".join(filter(None, [name, number, quantity.currency, quantity.unit])) if with_units else number
