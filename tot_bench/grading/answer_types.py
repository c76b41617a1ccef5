"""The table of answer types. A type decides the format that a prompt asks for, the extraction and the comparison."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from string import ascii_uppercase
from typing import Literal, NamedTuple

from .choices import find_named_choice, has_inline_choices, parse_choice, parse_inline_choices, parse_selection
from .normalization import CACHE_SIZE, EDGE_PUNCTUATION, MAX_ANSWER_CHARS, extract_answer, strip_markup
from .quantities import parse_number, split_outside_brackets
from .rules import Context, MatchRules, is_set_requested, requires_order
from .symbolic import UncachedQueryError
from .values import (
    compare_texts,
    compare_values,
    is_case_significant,
    is_same_text,
    normalize_value,
    parse_date,
    parse_reference_values,
)

AnswerTypeName = Literal["number", "expression", "text", "choice", "choice_set", "sequence", "set", "block"]

_LETTER = re.compile(r"\(?([A-Z])\)?|\(([a-z])\)")
_LETTERED = re.compile(r"\(?([A-Z])\)(?: |\.?$)")
_BRACKETED = re.compile(
    r"(?:(?:[^=,]*|\([a-z, ]+\) ?)(?:=|\\in|∈| is| are) ?)?(?P<open>\(|\[|\\?\{)"
    r"(?:[a-z] ?(?:\||\\mid|:))?(?P<items>.*?)(?P<close>\)|\]|\\?\})"
)
_LINE_MARKER = re.compile(r"^\s*(?:[-*•]|\d{1,2}[.)]) +", re.MULTILINE)
_ITEM_SEPARATOR = re.compile(r"[,;]? (?:and|or) |[;和或]|,(?![0-9]{3}\b)")
_LOOSE_SEPARATOR = re.compile(r" ?(?:,|->|→) ?| |(?<=[A-Z])(?=[A-Z])")  # used only if it gives the expected count
_DECIMAL_OR_PAIR = re.compile(r"-?\d+,\d+")
_SPACED_NUMBERS = re.compile(r"[-\d.]+(?: [-\d.]+)+")
_SPACED_WORDS = re.compile(r"[a-z'&.-]{2,}(?: [a-z'&.-]+)+")
_INTEGER = re.compile("[1-9][0-9]*")
_NAME = re.compile(r"([^=]+?) ?=")


def _get_choices(context: Context) -> Sequence[str]:
    return context.choices or parse_inline_choices(context.question) or tuple(ascii_uppercase)


def _compare_choices(context: Context, answer: str, reference: str) -> bool:
    choices = _get_choices(context)
    if (expected := find_named_choice(reference, choices)) is None:  # a letter beyond the choices that were found
        expected = find_named_choice(reference, choices := tuple(ascii_uppercase))
    predicted = parse_choice(answer, choices, context.question)
    if predicted is None and expected is not None and not context.choices:
        return compare_values(context, answer, choices[expected])
    return predicted is not None and predicted == expected


def _normalize_selection(context: Context, answer: str) -> str:
    indices = parse_selection(answer, _get_choices(context))
    return ", ".join(ascii_uppercase[index] for index in sorted(indices)) if indices else answer


def _normalize_block(context: Context, answer: str) -> str:
    """Return the lines without fences and spacing. Every other character counts, as in a grid of `#` and `.`."""
    text = answer.split("```")[1].partition("\n")[2] if answer.count("```") > 1 else answer
    text = re.sub(r"\],\s*\[", "\n", text.strip()[2:-2]) if re.fullmatch(r"(?s)\s*\[\[.*\]\]\s*", text) else text
    return "\n".join(" ".join(line.replace(",", " ").split()) for line in text.strip().splitlines())


def _compare_blocks(context: Context, answer: str, reference: str) -> bool:
    """Compare line by line. An introduction, or a remark after a blank line, is ignored; a further block is not."""
    expected, predicted = (_normalize_block(context, text) for text in (reference, answer))
    if expected in (predicted, predicted.rpartition(":\n")[2].lstrip("\n")):
        return True
    return bool(re.match(rf"{re.escape(expected)}\n\n[^\W\d]+ [^\W\d]+", predicted))


def split_items(text: str, separator: re.Pattern[str] = _ITEM_SEPARATOR) -> tuple[str, list[str]]:
    """Return the opening bracket of a list, or an empty string, and its items."""
    lines = filter(str.strip, _LINE_MARKER.sub("", text).splitlines()) if "\n" in text else [text]
    text, opening = extract_answer(", ".join(lines)).strip(EDGE_PUNCTUATION), ""
    if len(text) > MAX_ANSWER_CHARS:
        return "", text.split(",")
    brackets = _BRACKETED.fullmatch(text)
    if brackets and brackets["open"][-1] + brackets["close"][-1] in "() [] {}" and _is_balanced(brackets["items"]):
        text, opening = brackets["items"], brackets["open"][-1]
    return opening, [item.strip("'\"") for item in split_outside_brackets(text, separator) if item]


def _is_balanced(text: str) -> bool:
    """Return False for the inside of "(1, 2), (3, 4)" and of "(a + 1)(b + 2)"."""
    return split_outside_brackets(f"({text})", re.compile(r"(?<=[)\]}]).")) == [f"({text})"]


def _compare_lists(context: Context, answer: str, reference: str, *, is_ordered: bool) -> bool:
    if compare_texts(context, answer, reference):
        return True
    (opening, expected), (answer_opening, predicted) = split_items(reference), split_items(answer)
    expected = expected if len(expected) > 1 else split_items(reference, _LOOSE_SEPARATOR)[1]
    if len(expected) < 2:
        return compare_values(context, answer, reference)
    if is_ordered and len(expected) == 2 and {opening, answer_opening} == {"(", "["}:  # different intervals
        return False
    if not is_ordered and len(set(expected)) == len(expected):
        predicted = list(dict.fromkeys(predicted))
    if _compare_items(context, split_items(answer, _LOOSE_SEPARATOR)[1], expected, is_ordered):
        return True
    # One formula may denote the list: "x > 2", "1 ± √2", or "3.5" for "3,5". math-verify would ignore an order.
    is_formula = len(predicted) == 1 and not ("," in answer and is_ordered) and not _SPACED_NUMBERS.fullmatch(reference)
    if is_formula or re.search(r"\\pm|±|\\cup|∪", answer + reference):
        return compare_values(context, answer, reference)
    if " or " in answer and is_ordered and not re.search(r"\d", answer):  # a hedge
        return False
    # The values of one variable are a set, and items that both sides name are matched by name.
    names, expected_names = ([name and name[1] for name in map(_NAME.match, items)] for items in (predicted, expected))
    is_one_variable = (all(names) and len(set(names)) == 1) or " or " in answer
    is_set = all(names + expected_names) or (is_one_variable and not opening and not requires_order(context.question))
    return _compare_items(context, predicted, expected, is_ordered and not is_set)


def _compare_items(context: Context, predicted: list[str], expected: list[str], is_ordered: bool) -> bool:
    unmatched = list(expected)
    for item in predicted if len(predicted) == len(expected) else ():
        candidates = unmatched[:1] if is_ordered else unmatched
        matches = (other for other in candidates if _compare_answers(context, None, item, other))
        if (match := next(matches, None)) is None:
            return False
        unmatched.remove(match)
    return not unmatched


class AnswerType(NamedTuple):
    compare: Callable[[Context, str, str], bool]
    normalize: Callable[[Context, str], str] = normalize_value
    prompt_format: str | None = None  # completes "The answer must be ..."
    is_multiline: bool = False  # the answer is everything after its label


ANSWER_TYPES: dict[AnswerTypeName, AnswerType] = {
    "number": AnswerType(compare_values),
    "expression": AnswerType(compare_values),
    "text": AnswerType(compare_texts),
    "choice": AnswerType(_compare_choices, prompt_format="the letter of one choice"),
    "choice_set": AnswerType(
        lambda context, *texts: len({_normalize_selection(context, text) for text in texts}) == 1,
        _normalize_selection,
        "the letters of all the correct choices, with commas between them",
    ),
    "sequence": AnswerType(
        partial(_compare_lists, is_ordered=True), prompt_format="a list in order, with commas between its items"
    ),
    "set": AnswerType(partial(_compare_lists, is_ordered=False), prompt_format="a list, with commas between its items"),
    "block": AnswerType(_compare_blocks, _normalize_block, "on its own lines, below the label", is_multiline=True),
}


def is_block(reference: str) -> bool:
    """Return whether `reference` is several lines that are neither LaTeX nor sentences."""
    return "\n" in reference and not re.search(r"\\[a-z]|[^\W\d]{2}[.!?]\s*$", reference, re.MULTILINE)


@lru_cache(CACHE_SIZE)
def infer_answer_type(context: Context, reference: str) -> AnswerTypeName:
    """Return the type that `reference` and the question imply."""
    question, text, choices = context.question, strip_markup(reference), parse_inline_choices(context.question)
    if context.rules.match in ("numeric", "yes_no"):
        return "number" if context.rules.match == "numeric" else "text"
    if is_block(reference):
        return "block"
    is_letter = _LETTER.fullmatch(text) and (has_inline_choices(question) or not is_case_significant(context, text))
    if is_letter or find_named_choice(reference, choices) is not None:
        return "choice"
    letters = re.findall("[A-Z]", text) if re.fullmatch(r"(?:[A-Z(),; ]|and)+", text) else []
    if len(letters) > 1 and set(letters) <= set(ascii_uppercase[: len(choices)]):
        is_sorted = letters == sorted(set(letters)) and not requires_order(question)
        return "choice_set" if is_sorted or is_set_requested(question) else "sequence"
    opening, items = split_items(reference)
    number = parse_number(reference)
    is_list = len(items) > 1 and (re.search("[,;]", text) or all(re.search(r"\d", item) for item in items))
    if number and not _DECIMAL_OR_PAIR.fullmatch(text):
        is_list = False
    is_spaced = _SPACED_NUMBERS.fullmatch(text) or (_SPACED_WORDS.fullmatch(text) and requires_order(question))
    if (is_list or (is_spaced and not number)) and not parse_date(reference):
        is_requested = not opening and is_set_requested(question, has_repeats=len(set(items)) < len(items))
        return "set" if is_requested or opening == "{" or " or " in text or "\\pm" in text else "sequence"
    values = parse_reference_values(context, reference)
    return "text" if not values else "expression" if values[0].value is None else "number"


class Matcher(NamedTuple):
    """Compares answers to one question, with a reference or with each other."""

    rules: MatchRules = MatchRules()
    question: str = ""
    choices: tuple[str, ...] = ()
    answer_type: AnswerTypeName | None = None  # None: each comparison infers it from its reference

    def matches(self, answer: str, reference: str) -> bool:
        """Return whether `answer` matches `reference`. May block on the math-verify worker."""
        return _compare_answers(Context(self.rules, self.question, self.choices), self.answer_type, answer, reference)

    def get_cached_match(self, answer: str, reference: str) -> bool | None:
        """Return the result of `matches` without blocking, or None if it needs an uncached math-verify query."""
        context = Context(self.rules, self.question, self.choices, is_cached_only=True)
        try:
            return _compare_answers(context, self.answer_type, answer, reference)
        except UncachedQueryError:
            return None

    def normalize_answer(self, answer: str) -> str:
        """Return a canonical form. Answers with equal forms match; answers that match may have different forms."""
        return _normalize_answer(self, answer)


@lru_cache(4 * CACHE_SIZE)
def _compare_answers(context: Context, answer_type: AnswerTypeName | None, answer: str, reference: str) -> bool:
    if answer == reference:
        return True
    if not context.rules.tolerance and _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(reference):
        return False
    if context.rules.match == "exact" and answer_type not in ("choice_set", "block"):
        return any(is_same_text(context, text, reference) for text in (answer, extract_answer(answer)))
    return ANSWER_TYPES[answer_type or infer_answer_type(context, reference)].compare(context, answer, reference)


@lru_cache(4 * CACHE_SIZE)
def _normalize_answer(matcher: Matcher, answer: str) -> str:
    if matcher.answer_type is None and matcher.rules.match != "exact":
        if (index := find_named_choice(answer, parse_inline_choices(matcher.question))) is not None:
            return ascii_uppercase[index].lower()
        if (lettered := _LETTERED.match(strip_markup(answer))) and parse_choice(answer, ascii_uppercase) is not None:
            return lettered[1].lower()
    answer_type = ANSWER_TYPES[matcher.answer_type or ("block" if is_block(answer) else "text")]
    return answer_type.normalize(Context(matcher.rules, matcher.question, matcher.choices), answer)
