"""What decides a comparison apart from the two texts: the task's settings, the target column and the question."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

from .quantities import parse_quantities

_PERCENT = r"(?:per ?cent(?:age)?\b|\\?%)"
_QUESTION_PREFIX = r"\b(?:what(?:'s| is| was| will be)?|find|calculate|compute|determine|how much) (?:[a-z'-]+ ){0,4}"
_PERCENTAGE = re.compile(
    rf"(?:\b(?:what|which|how many|how much|in|as a|nearest(?: [a-z]+){{0,3}}) |\(){_PERCENT}"
    rf"|{_QUESTION_PREFIX}(?:percentage\b|(?:the|its|his|her|their) (?:\w+ )?percent\b)",
    re.IGNORECASE,
)
_USUALLY_PERCENTAGE = re.compile(
    rf"\bhow likely\b|{_QUESTION_PREFIX}(?:chances?|probability|likelihood|efficiency|accuracy|purity|humidity"
    r"|profit margin|(?:interest|tax|pass|success|failure|inflation|unemployment) rate"
    r"|rate of (?:interest|return))\b",
    re.IGNORECASE,
)
_SOMETIMES_PERCENTAGE = re.compile(
    rf"{_QUESTION_PREFIX}(?:charge|concentration|discount|error|grade|rate|yield)\b", re.IGNORECASE
)
_MONEY = re.compile(r"[$€£] ?\.?\d|dollar")
_BASE = re.compile(r"\b(?:base|binary|ternary|octal)\b|\d_\{?\d", re.IGNORECASE)
_ORDER = re.compile(
    r"\b(?:sort|rank|(?:re)?arrange|respectively|\w+(?:creas|scend)ing order|(?:least|smallest|greatest|largest) to"
    r"|(?:in|what|which|correct|that|same|\w+ical) order(?! to| for)|of each|sub-?questions|first, second)\b"
    r"|(?-i:For each)|依次|排序",
    re.IGNORECASE,
)
_SEVERAL_UNKNOWNS = r"[^?]{0,200}(?:(?<![a-z])y|\bfor \$?[a-z]\$?(?:, ?| and )\$?[a-z])\b"
_SET = re.compile(
    r"\b(?:(?:find|list|name|give|enter|select|choose|determine|identify|compute|state|are)(?: \w+)? (?:all|every)"
    r"|roots|zeroe?s|solutions|eigenvalues|factors|divisors|possible values|(?:what|which) values|any order|all that"
    r"|(?:the|a) set|which [^.?]{0,60}\bare|name (?:the )?(?:two|three|four|five|both)|alle|toutes|tous|tod[ao]s|все"
    rf"|(?:solve(?! (?:the )?(?:system|simultaneous))|(?:find|values? of|what is) \$?x)(?!{_SEVERAL_UNKNOWNS}))\b"
    r"|所有|全部|哪些|解方程(?!组)|多选",
    re.IGNORECASE,
)
_MULTISET = re.compile(r"root|zero|eigenvalue|factor|multiplicit|any order", re.IGNORECASE)

MatchMode = Literal["auto", "exact", "numeric", "math", "yes_no", "choice", "judge"]

MIN_LATEX_FRACTION = 0.1  # a column with a larger fraction of LaTeX targets is graded as math
MIN_CODE_DIGITS = 5  # numeric targets that share a length of at least this are identifiers

ZERO_PADDED = re.compile(r"0[0-9]+")


class MatchRules(NamedTuple):
    """Comparison rules, from the task's settings and the types of all targets in the dataset."""

    match: MatchMode = "auto"
    tolerance: float = 0
    padded_codes: bool = False  # 007 is an identifier, not the number 7
    between_answers: bool = False  # in a vote, the reference is another model answer and may be a sentence

    @classmethod
    def from_targets(cls, targets: Sequence[str], match: MatchMode, tolerance: float) -> "MatchRules":
        if match not in ("auto", "judge", "choice"):
            return cls(match, tolerance)
        kinds = Counter(map(_classify_target, targets))
        is_math = kinds["latex"] > MIN_LATEX_FRACTION * len(targets)
        # In a column of integers, as in AIME, leading zeros are only padding.
        lengths = {len(target) for target in targets if target.isdigit()}
        are_codes = len(targets) > 1 and len(lengths) == 1 and min(lengths) >= MIN_CODE_DIGITS
        are_names = kinds["words"] + kinds["other"] > 0 and kinds["words"] >= kinds["integer"] + kinds["latex"]
        padded_codes = kinds["padded"] > 0 and (are_codes or are_names)
        return cls("math" if is_math else "auto", tolerance, padded_codes)

    @classmethod
    @cache
    def from_vote_settings(cls, match: MatchMode, tolerance: float) -> "MatchRules":
        """Build the rules for grouping a vote's answers. They must not depend on targets, which a search cannot see."""
        return cls.from_targets((), match, tolerance)._replace(between_answers=True)


def _classify_target(target: str) -> Literal["padded", "integer", "latex", "words", "other"]:
    if re.fullmatch(r"-?[0-9]+", target):
        return "padded" if ZERO_PADDED.fullmatch(target) else "integer"
    if re.search(r"\\[a-zA-Z]", target):
        return "latex"
    return "words" if target.isalpha() or not parse_quantities(target) else "other"


class Context(NamedTuple):
    """Everything that a comparison may use, apart from the answer and the reference."""

    rules: MatchRules
    question: str
    choices: tuple[str, ...] = ()  # from a column of the dataset
    is_cached_only: bool = False  # raise `UncachedQueryError` instead of waiting for the math-verify worker


def requires_percentage(question: str) -> bool:
    """Return whether the question asks for a percentage, as opposed to only mentioning one."""
    return _PERCENTAGE.search(question) is not None


def can_be_percentage(question: str) -> bool:
    """Return whether the question asks for a quantity that is often a percentage, such as a probability or a rate."""
    is_in_percent = "%" in question and not _MONEY.search(question)
    return bool(_USUALLY_PERCENTAGE.search(question) or (is_in_percent and _SOMETIMES_PERCENTAGE.search(question)))


def has_number_base(question: str) -> bool:
    return _BASE.search(question) is not None


def has_requested_scale(question: str, words: str) -> bool:
    return bool(words and re.search(rf"(?i)(?:\b(?:in|en|many) |多少|几){re.escape(words)}", question))


def requires_order(question: str) -> bool:
    return _ORDER.search(question) is not None


def is_set_requested(question: str, *, has_repeats: bool = False) -> bool:
    """Return whether the question asks for items in no particular order, as "find all roots" does."""
    if len(question) > 600:  # the middle of a long question is material, not the instruction
        question = f"{question[:200]}\n{question[-400:]}"
    is_unordered = "any order" in question or not requires_order(question)
    return bool(is_unordered and _SET.search(question) and (not has_repeats or _MULTISET.search(question)))
