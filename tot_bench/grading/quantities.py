"""Parse the number or formula in an answer, with its unit, and convert plain-text math such as 3√5 to LaTeX."""

import re
import unicodedata
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import groupby
from math import prod
from operator import itemgetter

from .extraction import extract_bracketed
from .normalization import CACHE_SIZE, EDGE_PUNCTUATION, MAX_ANSWER_CHARS, extract_answer
from .units import (
    CURRENCIES,
    LETTER_UNITS,
    SHORT_UNITS,
    convert_number_words,
    split_scale,
    split_unit_symbols,
    strip_unit_qualifier,
    to_singular,
)

FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|ln|exp|sqrt|pi"

LIST_COMMA = re.compile(r",(?![0-9]{3}\b)")  # not a thousands separator

_COMMANDS = {
    "√": "sqrt", "∛": "sqrt[3]", "∞": "infty", "±": "pm", "+/-": "pm", "+-": "pm", "∓": "mp", "×": "times",
    "·": "cdot", "⋅": "cdot", "÷": "div", "≤": "le", "<=": "le", "≥": "ge", ">=": "ge", "≠": "ne", " !=": "ne",
    "∪": "cup",
    "∩": "cap", "∈": "in", "∅": "emptyset", "ℝ": "mathbb{R}", "%": "%", "⟨": "langle", "⟩": "rangle",
}  # fmt: skip
_MATH_SYMBOL = re.compile("|".join(map(re.escape, _COMMANDS)) + "|[α-ω]")
_FUNCTION_NAME = re.compile(rf"(?<![\\a-zA-Z])(?:({FUNCTIONS})|inf(?:inity)?)(?![a-zA-Z])")
_SCRIPTS = {"^": re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+"), "_": re.compile("[₀-₉]+")}
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_REPEATING = re.compile(r"(\d{1,20})\.(\d{0,20}) ?\\(?:overline|bar)\{(\d{1,20})\}")
_DOUBLE_FACTORIAL = re.compile(r"(?<![\w.^])(\d{1,2})!!(?!!)")  # math-verify would parse it as (n!)!
_ARGUMENT = r"(\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-z]+|\w)"
_FRACTION = re.compile(rf"\\frac ?{_ARGUMENT} ?{_ARGUMENT}")
_UNBRACED = re.compile(r"(\\sqrt(?:\[\d\])?|\^) *(-?\d+(?:\.\d+)?|-?[a-zA-Z]|\\pi\b)")
_BRACKETED = re.compile(r"(?:\\sqrt(?:\[\d\])?|\^) *\(")


_NON_LATIN = "\u0400-\u1dff\u3040-\ud7af"  # the letters and combining marks of scripts that formulas do not use
_LETTERS = r"[^\W\d_α-ω¼-¾⅐-⅞²³¹⁰-₉ℝ]"
_WORD = re.compile(
    rf"{_LETTERS}{{3,}}(?:['./-]{_LETTERS}+)*"
    rf"|(?:{SHORT_UNITS}|m(?=/)|in|[a-z]{{4,}})(?:/[a-z]+)?(?:\^\{{?[23]\}}?|[²³])?|°[CF]?|[ap]\.m|{_LETTERS}+'\w+"
    rf"|(?=.*[À-ÖØ-öø-ɏḀ-ỿ]){_LETTERS}+"
    rf"|(?i:is|in|of|it|to|an|at|on|by|as|be|he|we|so|or|up|no|if|my|do|go|de|es|la|el|sq|st|nd|rd|th|rs)|[{_NON_LATIN}]+"
    r"|Rp|kr|pc|ly|au|yr"
)
_MATH_WORD = re.compile(rf"(?!sec$)(?:{FUNCTIONS}|inf|infinity)")
_ATTACHED_UNIT = re.compile(
    rf"(?<=[\d}}])(?=(?:{SHORT_UNITS}|m/s|st|nd|rd|th)\b|°[CF]?(?![\w)]|, ?\d| ?[-+,]))"
    rf"|(?<=[\d}}%])(?=[{_NON_LATIN}])|(?<=[{_NON_LATIN}])(?=[-\d$])|(?<=[{_NON_LATIN}],)"
)
_SWAHILI_SCALES = ("elfu", "lioni")  # these precede their number
_OPERATORS = frozenset(("+", "-", "*", "/", "^", r"\cdot", r"\times"))
_CURRENCY = re.compile("[$¢-¥฿৳\u20a0-\u20c0]")
_DOLLAR_PREFIX = re.compile(r"\b[A-Z]{1,2}(?=\$ ?\d)")  # R$, US$
# Words that change the value of the number beside them.
_MODIFIER_PREFIX = re.compile(
    r"\b(?:not|never|no|than|half|twice|double|root|square of|plus|or|between|except)\b|n't\b|\b(?:nicht|pas|не)\b|不"
    r"|^(?:at least|at most|up to)$|\b(?:over|under|above|below|times|before|(?:anything|all) but)$"
    r"|\b(?:sine|cosine|tangent|logarithm|cube|inverse|reciprocal|multiples?|third|quarter) of$",
    re.IGNORECASE,
)
_MODIFIER_SUFFIX = re.compile(
    r"\bor\b|以[上下]|或|\band a (?:half|third|quarter)|^(?:is not|isn't|is wrong|is incorrect|is too"
    r"|squared|cubed|factorial|plus|minus|divided|multiplied|per mille|halves|half"
    r"|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s|third$|below zero)\b",
    re.IGNORECASE,
)
_PREPOSITION = re.compile(r"(?:^| )(?:per|for|after|over|at|on|from|with|by|each|every|in|when)\b")
_APPROXIMATION_PREFIX = re.compile(
    r"(?:about|approx\w*\.?|roughly|exactly|rs\.?|usd)? ?(?:minus|negative)?", re.IGNORECASE
)
_PER = re.compile(r"(?<=\d)/(?=(?:hour|day|week|month|year|person)$)")
_COUNT = r"[$€£]?\d[\d,.]*(?: [a-z]+){1,4}"
# "3 pens: 2 red, 1 blue"
_BREAKDOWN = re.compile(rf"^(?P<total>{_COUNT})(?::| [–—]) {_COUNT}(?:,? (?:and |\+ )?{_COUNT})+$")
_CONJUNCTION = re.compile(r"(?P<degrees>°?) ?(?:and|(?P<or>or)(?: about| roughly| approx\w*)?)")
_VERB = re.compile(r"\b(?:is|are|was|were|has|have|equals)$")
_NAME_AFTER = re.compile(r"(?!Celsius|Fahrenheit)[A-Z][a-z]{2}")  # 5 March
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?:(?P<whole>[0-9]+) )?(?P<top>[0-9]+) ?/ ?(?P<bottom>[0-9]*[1-9][0-9]*+)"
    r"|(?P<grouped>[1-9][0-9]{0,2}(?:[, '][0-9]{3})+(?:\.[0-9]+)?|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3})"
    r"|(?P<european>[1-9][0-9]{0,2}(?:(?:[. ][0-9]{3})+,[0-9]+|(?:\.[0-9]{3}){2,}))"
    r"|(?P<plain>[0-9]+(?:(?:\.|,(?!0$))[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?))"
    r"(?:_\{?(?P<base>[0-9]{1,2})\}?)?(?P<percent> ?\\%)?"
)
_SIMPLE_FRACTION = re.compile(r"(?:(?<=\d)( ?))?\\frac\{(-?\d+)\}\{(\d+)\}")
_POWER_OF_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|[x*]) ?10\^\{([-+]?\d{1,3})\}")
_SET_BUILDER = re.compile(r"\\?\{ ?[a-z] ?(?:(?:\\in|∈) ?\S+ ?)?(?:\||\\mid|:)(.*?)\\?\}$")
_EQUALS = re.compile(r"[=≈]|\\in\b|^~")
_COMMA = re.compile(r"[,;](?![0-9]{3}\b)")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]|\\(?:alpha|beta|gamma|theta|phi|lambda|mu|omega|angle)")
_VARIABLE_NAME = re.compile(r"(?:\\angle ?)?\\?[a-zA-Z]+(?:_\{?\w+\}?)?'?(?:\^\{-1\})? ?(?:\([^()]*\))?|\([a-z, ]+\)")
_CONSTANT_TERM = re.compile(r"(?:^|[-+]) ?[\d.]+ ?(?:$|[-+])")


@dataclass(frozen=True, slots=True)
class Quantity:
    latex: str  # empty for an equation that gives no value, such as 2x + y - 7 = 0
    value: Fraction | None = None  # None unless it is a plain number
    percent: bool = False
    base: str = ""  # the 7 of 312_7
    unit: str = ""
    currency: str = ""
    scale_words: str = ""  # already applied to `value`
    name: str = ""  # the x of x = 4
    equation: str = ""  # the full text of x = 4
    is_standalone: bool = True  # the text contains nothing else, unlike "Apollo 11" or "5 March"
    in_sentence: bool = False  # embedded in a sentence without proper names: "She earns $18 a day"

    @property
    def ratio(self) -> Fraction | None:
        return self.value / 100 if self.value and self.percent else self.value

    @property
    def has_simple_name(self) -> bool:
        return not self.equation or _VARIABLE_NAME.fullmatch(self.name) is not None


def parse_number(answer: str) -> Quantity | None:
    """Return the plain number in `answer`, or None if there is not exactly one."""
    return next((quantity for quantity in parse_quantities(answer) if quantity.value is not None), None)


@lru_cache(CACHE_SIZE)
def parse_quantities(answer: str) -> tuple[Quantity, ...]:
    """Return each representation of the single value in `answer`: two for "7/15 ≈ 0.467", none for "more than 7"."""
    if len(answer) > MAX_ANSWER_CHARS:
        return ()
    text = _DOLLAR_PREFIX.sub("", extract_answer(answer)).strip(EDGE_PUNCTUATION.replace("$", ""))
    text = convert_number_words(_BREAKDOWN.sub(r"\g<total>", _PER.sub(" per ", text)))
    text, unit_symbols = split_unit_symbols(text, is_upright=bool(re.search(r"\\(?:text|mathrm)", answer)))
    if not (parts := _split_at_formula(text, _BOLD.findall(answer))):
        return ()
    before, formula, after = parts
    if _MODIFIER_PREFIX.search(before) or _MODIFIER_SUFFIX.search(after):
        return ()
    if re.search(r"\b(?:minus|negative)$", before, re.IGNORECASE):
        formula = f"-{formula}"
    after, percent_count = re.subn(r"^per ?cent\b", "", after, flags=re.IGNORECASE)
    scale, scale_words, after = split_scale(after)
    unit, currency = _parse_unit_and_currency(formula, unit_symbols or strip_unit_qualifier(after))
    if before and scale == 1 and before.endswith(_SWAHILI_SCALES):
        scale, scale_words, _ = split_scale(before.rpartition(" ")[2])
    is_only_formula = bool(_APPROXIMATION_PREFIX.fullmatch(before)) and parts == _split_at_formula(text, [], only=True)
    is_standalone = is_only_formula and not _NAME_AFTER.match(after) and after.count(" ") < 4
    in_sentence = bool(re.search(r"\b[a-z]+$", before)) and after == after.lower()
    latex = to_latex(_CURRENCY.sub("", formula).strip(EDGE_PUNCTUATION) + "%" * percent_count)
    quantities = [
        _scale_quantity(replace(quantity, scale_words=scale_words), scale)
        for quantity in _parse_latex_quantities(latex)
    ]
    return tuple(
        replace(quantity, unit=unit, currency=currency, is_standalone=is_standalone, in_sentence=in_sentence)
        for quantity in quantities
    )


def _parse_unit_and_currency(formula: str, unit: str) -> tuple[str, str]:
    if (currency := CURRENCIES.get(to_singular(unit), to_singular(unit))) in CURRENCIES.values():
        return "", currency
    symbol = _CURRENCY.search(formula)
    return unit, CURRENCIES.get(symbol[0], symbol[0]) if symbol and formula.count("$") < 2 else ""


def _split_at_formula(text: str, bold: list[str], *, only: bool = False) -> tuple[str, str, str] | None:
    """Return (words before, formula, words after). With `only`, return None if `text` has several formulas."""
    words, formulas = _split_words_and_formulas(text)
    if len(formulas) == 1:
        return words[0], formulas[0], words[1]
    if only or not formulas or re.search(r"\bor\b", text):
        return None
    if len(bold) == 1 and (bold_parts := _split_at_formula(extract_answer(bold[0]), [])) and bold_parts[1] in text:
        return text.partition(bold_parts[1])[0].strip(), bold_parts[1], bold_parts[2]
    if text.count("=") == 1 and "," not in text:
        return _split_at_formula(text.partition("=")[2], [], only=True)
    if _VERB.search(words[-2]) and not re.search(r"\band\b|, ", text):
        return " ".join(words[:-1]), formulas[-1], words[-1]
    if _PREPOSITION.search(words[1]) and (words[1] not in ("in", "over", "by") or words[2]):  # "1 in 6" is not 1
        return words[0], formulas[0], words[1]
    return None


def _split_words_and_formulas(text: str) -> tuple[list[str], list[str]]:
    """Split `text` into alternating words and formulas. Words come first and last; "1 and 2" is one formula."""
    words = [""]
    formulas: list[str] = []
    for is_word, run in groupby(_classify_tokens(_ATTACHED_UNIT.sub(" ", text).split()), key=itemgetter(1)):
        phrase = " ".join(token for token, _ in run)
        if is_word:
            words[-1] = phrase
        elif len(formulas) == 1 and (conjunction := _CONJUNCTION.fullmatch(words[1])):
            separator = " or" if conjunction["or"] else ","
            formulas[0] = f"{formulas[0].rstrip(',')}{conjunction['degrees']}{separator} {phrase}"
            words[1] = ""
        else:
            formulas.append(phrase)
            words.append("")
    return words, formulas


def _classify_tokens(tokens: list[str]) -> list[tuple[str, bool]]:
    """Return (token, is_word) pairs. A single letter is a variable unless it is an article or a unit."""
    stripped = [token.strip(EDGE_PUNCTUATION.replace("$", "") + ("!" if len(token) > 3 else "")) for token in tokens]
    is_word = [bool(_WORD.fullmatch(token)) and not _MATH_WORD.fullmatch(token) for token in stripped]
    classified = []
    for index, token in enumerate(stripped):
        previous, following = tokens[index - 1] if index else "", tokens[index + 1] if index + 1 < len(tokens) else ""
        word_follows = bool(following) and is_word[index + 1] and following not in ("and", "or")
        if previous in _OPERATORS or following in _OPERATORS or (token == "sec" and following and not word_follows):
            is_text = False
        elif token in ("a", "A", "I"):
            is_text = word_follows
        elif token[:1] in LETTER_UNITS and token[1:] in ("", "^2", "^3", "²", "³"):
            is_text = bool(re.fullmatch(r"[-\d.,/]+(?:e-?\d+)?|°|.*(?:\d\}|[⁰¹²³⁴-⁹])", previous)) and (
                word_follows or not following
            )
        else:
            is_text = is_word[index]
        classified.append((tokens[index], is_text))
    return classified


def _parse_latex_quantities(latex: str) -> list[Quantity]:
    if plain := _parse_plain_number(latex):
        return [plain]
    first, _, second = latex.partition(" or ")
    exact, rounded = _parse_plain_number(first), _parse_plain_number(second)
    if exact and rounded and _is_restatement(exact, rounded):
        return [exact, rounded]
    latex = latex.replace(" or ", ", ")
    sides = split_outside_brackets(latex, _EQUALS)
    if len(sides) == 1 or len(split_outside_brackets(latex, _COMMA)) > 1:
        return [Quantity(latex)] if latex else []
    if not _VARIABLE.search(sides[0]) and _VARIABLE.fullmatch(sides[-1]):  # 4 = x
        sides.reverse()
    name = sides[0] if _VARIABLE.search(sides[0]) else ""
    equation = f"{name} = {sides[-1]}" if name else ""
    if name and not _VARIABLE_NAME.fullmatch(name) and (_CONSTANT_TERM.search(name) or sides[-1] == "0"):
        return [Quantity("", equation=equation)]
    values = [_parse_plain_number(side) or Quantity(side) for side in (sides[1:] if name else sides) if side]
    quantities = values[-2:] if len(values) > 1 and _is_restatement(*values[-2:]) else values[-1:]
    return [replace(quantity, name=name, equation=equation) for quantity in quantities]


def _is_restatement(exact: Quantity, rounded: Quantity) -> bool:
    """Return whether `rounded` restates `exact` as a decimal or a percentage."""
    if rounded.ratio is None or not (rounded.percent or "." in rounded.latex):
        return False
    if exact.ratio is None:
        return bool(re.search(r"\\(?:sqrt|pi|ln|log)|\be\b", exact.latex))
    return abs(exact.ratio - rounded.ratio) <= (Fraction(1, 200) if "/" in exact.latex else 0)


def _parse_plain_number(latex: str) -> Quantity | None:
    text = _SIMPLE_FRACTION.sub(lambda part: f"{'' if part[1] is None else ' '}{part[2]}/{part[3]}", latex)
    text = _POWER_OF_TEN.sub(r"e\1", text)
    if len(text) > 200 or not (match := _NUMBER.fullmatch(text.removesuffix(r"^{\circ}"))):
        return None
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
        digits = f"{value.numerator}/{value.denominator}"
    else:
        digits = re.sub("[, ']", "", match["grouped"] or "") or match["plain"] or re.sub("[. ]", "", match["european"])
        digits = digits.replace(",", ".")
        value = Fraction(digits)
        digits = str(value) if "e" in digits.lower() else digits
    sign, percent = match["sign"].strip("+"), r"\%" if match["percent"] else ""
    return Quantity(sign + digits + percent, -value if sign else value, bool(percent), match["base"] or "")


def _scale_quantity(quantity: Quantity, scale: int) -> Quantity:
    if scale == 1:
        return quantity
    if quantity.value is None:
        return replace(quantity, latex=rf"({quantity.latex}) \cdot {scale}")
    return replace(quantity, latex=str(quantity.value * scale), value=quantity.value * scale)


def to_latex(text: str) -> str:
    """Convert plain-text math to LaTeX with every argument in braces, so that most notations of a formula are equal."""
    text = _SET_BUILDER.sub(r"\1", text)
    text = _VULGAR_FRACTION.sub(_convert_vulgar_fraction, text)
    text = _REPEATING.sub(_convert_repeating_decimal, text)
    text = _DOUBLE_FACTORIAL.sub(lambda number: f"({prod(range(int(number[1]), 0, -2))})", text)
    text = _SCRIPTS["^"].sub(lambda digits: f"^{{{_normalize_unicode(digits[0])}}}", text)
    text = _SCRIPTS["_"].sub(lambda digits: f"_{{{_normalize_unicode(digits[0])}}}", text)
    text = _FUNCTION_NAME.sub(lambda name: f"\\{name[1] or 'infty'} ", text.replace("$", "").replace("–", "-"))
    text = _MATH_SYMBOL.sub(lambda symbol: f"\\{_COMMANDS.get(symbol[0]) or _get_greek_letter_name(symbol[0])} ", text)
    text = _UNBRACED.sub(r"\1{\2}", text.replace("°", r"^{\circ}"))
    for opening in reversed(list(_BRACKETED.finditer(text))):
        if (inside := extract_bracketed(text, opening.end() - 1)) is not None:
            end = text.index(")", text.index(inside, opening.end()) + len(inside))
            text = f"{text[: opening.end() - 1].rstrip()}{{{inside}}}{text[end + 1 :]}"
    text = _FRACTION.sub(lambda parts: rf"\frac{_add_braces(parts[1])}{_add_braces(parts[2])}", text)
    return " ".join(text.split())


def _convert_vulgar_fraction(symbol: re.Match[str]) -> str:
    numerator, denominator = _normalize_unicode(symbol[0]).split("⁄")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _convert_repeating_decimal(repeating: re.Match[str]) -> str:
    integer_part, fixed, period = repeating.groups()
    numerator = int(integer_part + fixed + period) - int(integer_part + fixed)
    denominator = "9" * len(period) + "0" * len(fixed)
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _normalize_unicode(symbols: str) -> str:
    return unicodedata.normalize("NFKC", symbols).replace("−", "-")


def _get_greek_letter_name(letter: str) -> str:
    return unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")


def _add_braces(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


def split_outside_brackets(latex: str, separator: re.Pattern[str]) -> list[str]:
    parts, start = [], 0
    for found in separator.finditer(latex):
        before = latex[: found.start()]
        if sum(map(before.count, "([{")) == sum(map(before.count, ")]}")):
            parts.append(latex[start : found.start()].strip())
            start = found.end()
    return [*parts, latex[start:].strip()]
