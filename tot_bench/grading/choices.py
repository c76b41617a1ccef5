"""Find the choices that an answer selects, and the choices that a question lists in its text."""

import re
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase

from .normalization import (
    CACHE_SIZE,
    EDGE_PUNCTUATION,
    HEDGE,
    MAX_ANSWER_CHARS,
    extract_answer,
    extract_short_answers,
    is_case_sensitive,
    normalize_text,
    strip_markup,
)
from .quantities import parse_number, to_latex
from .units import is_compatible_unit

_CHOICE_PREFIX = (
    r"(?i:(?:the |my )?(?:\w+ )?(?:answer|option|choice)(?: is:? |: ?)|(?:option|choice|letter|it is|i choose) ){0,3}"
)
_CHOICE_LETTER = re.compile(
    rf"{_CHOICE_PREFIX}[(\[\"']?(?P<letter>[A-Za-z])"
    r"(?:$|[.():;!\],\"]|'(?![a-z])| [-–—(]"
    r"| (?=because|since|as |given |due to |which is "
    r"|(?:is|seems) (?:the |my )?(?:correct|right|best|final|answer|choice)))"
    r"(?P<rest>.*)"
)
_LETTER_THEN_TEXT = re.compile(r"(?P<letter>[A-Z]) (?P<rest>.+)")
_TEXT_THEN_LETTER = re.compile(
    r"(?P<rest>.*?[^ ,(])[ ,(]+(?:\(|(?i:(?:which is )?(?:option|choice) ))(?P<letter>[A-Z])\W*"
)
_ANOTHER_LETTER = re.compile(r"\W*(?:(?:and|or)\W+[A-Za-z]|[A-Z])(?:[.,)]|$)")
_NEXT_CHOICE = re.compile(r"\)?(?:[,;]|,? (?:or|and)) \(?[A-Z](?:[).:]| \()")
_FIRST_LABEL = re.compile(r"(?i:(?:options|choices):\s*)?(?P<open>[(\[]?)(?P<label>[Aa1])(?P<close> ?[)\].:、]| [-–] )")
_INLINE_LABEL = re.compile(r"(?<![\w(\[])[(\[]?[Aa][)\].:、]")
_A_TO_B = str.maketrans("Aa", "Bb")
_LABELED_TEXT = re.compile(r"\(?(?P<letter>[A-Za-z])(?:[).:] ?(?P<text>.*))?")
_CJK_OPTION = re.compile(r"^(?:选项?|選択肢) ?(?=\(?[A-Z])|(?<=^[A-Z]) ?(?:选?项(?:是?正确的?)?|正确|です|입니다|번)")
_SELECTION_SEPARATOR = re.compile(r"(?:,? and |[,;&和] ?)(?=\(?[A-Z](?:[).:,;&和]| and | & |$))")


def parse_choice(answer: str, choices: Sequence[str], question: str = "") -> int | None:
    """Return the index of the selected choice, or None if there is not exactly one or its letter and text conflict."""
    full_text = _CJK_OPTION.sub("", strip_markup(answer)).strip("$ ")
    if len(full_text) > MAX_ANSWER_CHARS:
        normalized = normalize_text(full_text)
        return next((index for index, choice in enumerate(choices) if normalize_text(choice) == normalized), None)
    if (index := _find_choice_index(full_text, choices)) is not None:
        return index
    if (letter := _CHOICE_LETTER.fullmatch(full_text)) and letter["rest"] and not full_text.startswith("A: "):
        return None  # the leading letter is ambiguous, and no substring can resolve that
    for text in (extract_answer(answer), *extract_short_answers(answer, question)):
        if (index := _find_choice_index(text, choices)) is not None:
            return index
    return None


def _find_unique_choice(text: str, choices: Sequence[str]) -> int | None:
    indices = find_matching_choices(text, choices)
    return indices[0] if len(indices) == 1 else None


def _find_choice_index(text: str, choices: Sequence[str]) -> int | None:
    letter = _CHOICE_LETTER.fullmatch(text)
    if letter and letter["rest"] and normalize_text(text) in map(normalize_text, choices):  # "E. coli" is not choice E
        letter = None
    if letter and (index := ascii_uppercase.index(letter["letter"].upper())) < len(choices):
        rest = letter["rest"].strip()
        text_matches = find_matching_choices(rest, choices) if rest else []
        if index in text_matches:
            return index
        first_choice, *others = _NEXT_CHOICE.split(rest)
        if others and index in find_matching_choices(first_choice, choices):  # "C) zinc or D) tin"
            return None
        if not (_ANOTHER_LETTER.match(rest) or HEDGE.match(rest)):
            return None if text_matches else index
    for pattern in (_LETTER_THEN_TEXT, _TEXT_THEN_LETTER):
        if (match := pattern.fullmatch(text)) and (index := ascii_uppercase.index(match["letter"])) < len(choices):
            text_matches = find_matching_choices(match["rest"], choices)
            if index in text_matches:
                return index
            if pattern is _TEXT_THEN_LETTER:
                return None
    return _find_unique_choice(text, choices)


def find_matching_choices(text: str, choices: Sequence[str]) -> list[int]:
    """Return the indices of the choices that equal `text` under the strictest normalization that gives a match."""
    for normalize in (str.strip, _normalize_preserving_case, _to_text_key, _to_answer_key, _to_formula_key):
        key = normalize(text)
        if key and (indices := [index for index, choice in enumerate(choices) if normalize(choice) == key]):
            return indices
    number_key = _to_number_key(text)
    indices = [index for index, choice in enumerate(choices) if number_key and _to_number_key(choice) == number_key]
    return [index for index in indices if is_compatible_unit(_parse_unit(choices[index]), _parse_unit(text))]


def _normalize_preserving_case(text: str) -> str:
    return re.sub(r" ?([^\w ]) ?", r"\1", strip_markup(text).strip(EDGE_PUNCTUATION))


@lru_cache(CACHE_SIZE)
def _to_text_key(text: str) -> tuple[str, ...]:
    """Return the normalized text, plus its letters if their case matters: r - R differs from R - r."""
    letters = filter(str.isalpha, strip_markup(text)) if is_case_sensitive(text) else ()
    return (normalize_text(text), *letters) if normalize_text(text) else ()


def _to_answer_key(text: str) -> tuple[str, ...]:
    return _to_text_key(extract_answer(text))


def _to_formula_key(text: str) -> str:
    return to_latex(extract_answer(text)).replace(" ", "")


def _to_number_key(text: str) -> object:
    number = parse_number(text)
    return number and number.is_standalone and (number.value, number.percent)


def _parse_unit(text: str) -> str:
    number = parse_number(text)
    return number.unit if number else ""


def split_at_labels(text: str) -> list[str]:
    """Split "A) red B) blue" or "1. red 2. blue" into lettered items. Return an empty list if there are no labels."""
    first = _FIRST_LABEL.match(text)
    if not first or (first["label"] == "1" and not text.startswith(" ", first.end())):  # 1.5 has no label
        return []
    names = {"A": ascii_uppercase, "a": ascii_uppercase.lower(), "1": list(map(str, range(1, 27)))}[first["label"]]
    separator = r"[\s,;|]"
    labels = [first]
    for name in names[1:]:
        label = re.escape(first["open"] + name + first["close"])
        # In "A. Plan B. B. Plan C." the first "B." is not a label; in "(A)red(B)blue" labels have no separator.
        patterns = [
            rf"(?<=\n){label}",
            rf"(?<={separator}){label}(?!{separator}+{label})",
            *([label] if first["open"] else []),
        ]
        matches = (re.compile(pattern).search(text, labels[-1].end()) for pattern in patterns)
        if not (next_label := next(filter(None, matches), None)):
            break
        labels.append(next_label)
    ends = [*(label.start() for label in labels[1:]), len(text)]
    items = [text[label.end() : end].rstrip(" \t\r\n,;|") for label, end in zip(labels, ends, strict=True)]
    lettered = [f"{letter}) {item}" for letter, item in zip(ascii_uppercase, items, strict=False)]
    return lettered if len(items) > 1 else []


@lru_cache(CACHE_SIZE)
def parse_inline_choices(question: str) -> tuple[str, ...]:
    """Return the lettered choices in the text of `question`. The result is empty unless it has exactly one list."""
    if not re.search(r"[Bb]\}?[)\].:、）．：]", question):  # most questions have no second label
        return ()
    question = "\n".join(map(strip_markup, question.splitlines()))
    labels = list(_INLINE_LABEL.finditer(question))[-5:]
    lists = [(label[0], items) for label in labels if (items := split_at_labels(question[label.start() :]))]
    if not lists or question.count(lists[-1][0]) > 1 < question.count(lists[-1][0].translate(_A_TO_B)):
        return ()
    return tuple(item[3:].strip().partition("\n")[0] for item in lists[-1][1])


def find_named_choice(text: str, choices: Sequence[str]) -> int | None:
    """Return the index of the choice if `text` is only its letter, its text, or both. Stricter than `parse_choice`."""
    if not choices:
        return None
    if labeled := _LABELED_TEXT.fullmatch(strip_markup(text)):
        index = ascii_uppercase.index(labeled["letter"].upper())
        if index < len(choices) and (not labeled["text"] or index in find_matching_choices(labeled["text"], choices)):
            return index
    return _find_unique_choice(text, choices)


def parse_selection(answer: str, choices: Sequence[str]) -> frozenset[int] | None:
    """Return the indices of the choices that `answer` selects, as in "AC", "A, C and D" or "tin, zinc", or None."""
    text = re.sub(r"[\[\]{}\\'\"]", "", extract_answer(answer)).strip(EDGE_PUNCTUATION)
    letters = re.findall("[A-Z]", text) if re.fullmatch(r"[A-Z() /]+", text) else [text]
    for items in (letters, _SELECTION_SEPARATOR.split(text), re.split(r",? and |[,;] ?| (?=\(?[A-Z][).])", text)):
        find_choice = find_named_choice if len(items) == 1 else parse_choice
        indices = [find_choice(item, choices) for item in items]
        if items and None not in indices:
            return frozenset(index for index in indices if index is not None)
    return None


def has_inline_choices(question: str, letter: str = "B") -> bool:
    """Return whether the question text contains the choice labels A, B and `letter`."""
    return all(re.search(rf"\b{label}[.):]", question, re.IGNORECASE) for label in ("A", "B", letter))
