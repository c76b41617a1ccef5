"""The words around a number: number words, scale words from Babel's locale data, and units from pint.

Both libraries are imported on first use, so plain numbers need neither.
"""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

from .normalization import CACHE_SIZE

# If languages share a scale word, as with "billion", the first one decides its value.
SCALE_LOCALES = "en es pt de fr it nl pl ru uk tr id vi sw hi bn te ta th ar fa ko ja zh zh_Hant sv cs el he hu"
CURRENCIES = {"$": "dollar", "usd": "dollar", "€": "euro", "£": "£", "¥": "yen", "₹": "rupee", "¢": "cent"}
# Symbols that are units without further evidence. pint also accepts products of variables, such as "ab" and "at".
LETTER_UNITS = frozenset("mgshlLNJWVKCF")  # only after a space: in 6m, m is a variable
SHORT_UNITS = (
    "[kcmnd]m|[km]g|m[lL]|ms|ha|ft|yd|mi|lbs?|oz|hrs?|min|sec|mph|kph|[kMG]?Hz|k[JWN]|k?Pa|eV|mol|[KMGT]B|[ap]m"
)

# Scale words that the CLDR's compact number formats lack.
_EXTRA_SCALES = {
    12: "dozen dutzend docena douzaine dúzia", 100: "hundred hundert ciento 百", 1000: "tsd 千",
    10**5: "lakh লক্ষ లక్ష లక్షలు లక్షల", 10**7: "crore కోటి కోట్లు కోట్ల", 10**9: "bn",
}  # fmt: skip
_UNIT_MARKUP = {r"\AA": "Å", "\\mu ": "μ", r"\mu": "μ", r"\Omega": "Ω", r"\cdot": "·", "⋅": "·", "~": " ", "° ": "°"}
_MOLAR = re.compile(r"[\d.]+(?: ?(?:\\times|×) ?10\S{1,6})? M")  # M is a million in $5 M, a variable in 1/2 M
_SOLAR_UNIT = re.compile(r"(?<=[\d}]) ?([MLR]) ?_\{?\\odot\}?")
_SOLAR_UNIT_NAMES = {"M": " solar masses", "L": " solar luminosities", "R": " solar radii"}
_UNIT_FACTOR = r"\(?[A-Za-zµμΩÅ°]{1,12}+ ?(?:\^\{?-?\d\}?|⁻?[¹²³⁴])?\)?"
_UNIT = re.compile(rf"{_UNIT_FACTOR}(?: ?[/·*]? ?{_UNIT_FACTOR}){{0,5}}+")
_NUMBER_THEN_UNIT = re.compile(r"(.*?\d(?:\}|(?: ?[×x] ?10⁻?[⁰¹²³⁴-⁹]+))?) (?!\\times|\\cdot|x 10)([^\W\d].*|[\\°].*)")
_UNIT_QUALIFIER = re.compile(
    r"(?:^| )(?:per(?! (?:hour|min|sec))|for|after|over|at|on|from|with|by|each|every|in(?= )|an?(?= )|of|to|is|are"
    r"|total|left|altogether|(?:square |cubic )?units?|st|nd|rd|th)\b.*"
)
_DEGREE_PAIRS = ({"degree", "degree_Celsius"}, {"degree", "degree_Fahrenheit"})
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\ud7af]")  # Thai, Japanese, Chinese and Korean
_UNIT_WITH_NUMERAL = re.compile("千[克米瓦焦卡帕赫伏]|百分")  # kilogram, kilometre, percent
_CJK_NUMBER = re.compile(
    r"(?<![\d.])(?:\d{1,4}[百千万萬亿億천만억]+ ?){1,5}\d{1,4}[百千万萬천만]*"
    r"|^[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,20}(?=.?$)"
)
_ONES = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
)  # fmt: skip
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMBER_WORD_VALUES = {word: n for n, word in enumerate(_ONES)} | {word: 10 * n for n, word in enumerate(_TENS, 2)}
_NUMBER_WORD = rf"(?:{'|'.join(_NUMBER_WORD_VALUES)})\b"
_NUMBER_IN_WORDS = re.compile(
    rf"\b(?!(?<=.)one\b(?! hundred| thousand)|one of)(?:{_NUMBER_WORD} hundred(?: and)? )?"
    rf"(?:(?:{'|'.join(_TENS)})[- ])?{_NUMBER_WORD}(?!-)",
    re.IGNORECASE,
)
# Not "quarter", which may be a coin.
_DENOMINATOR_WORDS = {"half": 2, "third": 3, "fourth": 4, "fifth": 5, "sixth": 6, "eighth": 8, "tenth": 10}
_FRACTION_IN_WORDS = re.compile(rf"(?P<top>a|{_NUMBER_WORD})[- ](?P<bottom>{'|'.join(_DENOMINATOR_WORDS)})s?")


def convert_number_words(text: str) -> str:
    """Replace number words with digits: "Twenty-one bags" becomes "21 bags". The pronoun "one" is kept."""
    text = _CJK_NUMBER.sub(_parse_cjk_number, text)
    if re.search(r"\d", text):
        return text
    if fraction := _FRACTION_IN_WORDS.fullmatch(text.lower()):
        return f"{_NUMBER_WORD_VALUES.get(fraction['top'], 1)}/{_DENOMINATOR_WORDS[fraction['bottom']]}"
    text = re.sub(r"^[Aa] (?=dozen|hundred|thousand|[a-z]+illion)", "one ", text)
    return _NUMBER_IN_WORDS.sub(lambda number_words: str(_parse_number_words(number_words[0].lower())), text)


def _parse_number_words(number_words: str) -> int:
    total = 0
    for word in re.findall(r"\w+", number_words):
        total = total * 100 if word == "hundred" else total + _NUMBER_WORD_VALUES.get(word, 0)
    return total


def _parse_cjk_number(number: re.Match[str]) -> str:
    total = group = digits = 0
    for token in re.findall(r"\d+|\S", number[0].replace("两", "二")):
        value = int(token) if token.isdigit() else _get_scale(token) or int(unicodedata.numeric(token))
        if token.isdigit() or value < 10:
            digits = value
        elif value < 10_000:
            group, digits = group + (digits or 1) * value, 0
        else:
            total, group, digits = total + (group + digits) * value, 0, 0
    return str(total + group + digits)


@cache
def _load_scales() -> dict[str, int]:
    """Map each scale word to its value, from the compact number formats of the Unicode CLDR."""
    from babel import Locale

    scales = {_normalize_scale_word(word): value for value, words in _EXTRA_SCALES.items() for word in words.split()}
    for locale in map(Locale.parse, SCALE_LOCALES.split()):
        for length in ("long", "short"):
            for patterns in locale.compact_decimal_formats[length].values():
                for magnitude, pattern in patterns.items():
                    text = pattern.pattern.partition(";")[0]
                    word = _normalize_scale_word(text.strip("0 .'\xa0\u200f"))
                    if "0" in text and word and (length == "long" or len(word) > 2) and word not in ("ty", "tri"):
                        scales.setdefault(word, int(magnitude) // 10 ** (text.count("0") - 1))
    return scales


def _normalize_scale_word(word: str) -> str:
    return re.sub("[\u0300-\u036f\u093c.,]", "", unicodedata.normalize("NFD", word.casefold()))  # accents and nukta


def _get_scale(word: str) -> int:
    scales, word = _load_scales(), _normalize_scale_word(word)
    return scales.get(word) or scales.get(re.sub(r"(?<=[a-z]{4})s$", "", word), 0)


def split_scale(words: str) -> tuple[int, str, str]:
    """Return the value of the scale words that start `words`, those words, and the remainder."""
    scale, rest = 1, words
    while rest and not _UNIT_WITH_NUMERAL.match(rest):
        word = rest.partition(" ")[0]
        prefixes = [word[:end] for end in range(1, 6)] if _UNSPACED_SCRIPT.match(word) else [word]
        prefix = next(filter(_get_scale, prefixes), "")
        if not prefix:
            break
        scale, rest = scale * _get_scale(prefix), rest[len(prefix) :].lstrip()
    return scale, words.removesuffix(rest).strip(), rest


def split_unit_symbols(text: str, *, is_upright: bool) -> tuple[str, str]:
    """Split "9.8 m s^{-2}" into its number and unit. `is_upright` means that LaTeX marked the symbols as text."""
    text = _SOLAR_UNIT.sub(lambda symbol: _SOLAR_UNIT_NAMES[symbol[1]], text)
    if not (parts := _NUMBER_THEN_UNIT.fullmatch(text)) or re.fullmatch(f"[a-z ]+|{SHORT_UNITS}", unit := parts[2]):
        return text, ""  # words need no parser
    for markup, symbol in _UNIT_MARKUP.items():
        unit = unit.replace(markup, symbol)
    symbols = re.findall("[A-Za-zµμΩÅ°]+", unit)
    is_named = any(re.fullmatch(rf"{SHORT_UNITS}|.{{3,}}|.[A-Z]|[A-Z].|[µμ].|[ΩÅAT]", symbol) for symbol in symbols)
    is_rate = LETTER_UNITS.issuperset(symbols) and re.search("[-⁻/·]", unit)
    is_likely_unit = is_upright or is_named or is_rate or _MOLAR.fullmatch(text)
    is_unit = is_likely_unit and not {"e", "pi"}.intersection(symbols) and parse_unit(unit)
    return (parts[1], unit) if is_unit and split_scale(unit)[0] == 1 else (text, "")


@cache
def _load_unit_registry() -> Any:
    import pint

    return pint.UnitRegistry()


@lru_cache(CACHE_SIZE)
def parse_unit(text: str) -> str | None:
    """Return the canonical name of the physical unit `text`, or None if it is not one."""
    text = re.sub(r"(?i)^(?:degrees? |° ?)([cf])(?:elsius|ahrenheit)?$", lambda name: f"°{name[1].upper()}", text)
    if not _UNIT.fullmatch(text):
        return None
    try:
        text = re.sub(r"[A-Za-z]{5,}", lambda word: word[0].lower(), re.sub("[{}]", "", text))
        return str(_load_unit_registry().parse_units(text))
    except Exception:  # pint raises many unrelated types for invalid syntax
        return None


def strip_unit_qualifier(words: str) -> str:
    """Return the unit or noun that starts `words`: "km" for "km a day"."""
    return _UNIT_QUALIFIER.sub("", re.sub(r"[.,]", "", words)).strip()


def to_singular(words: str) -> str:
    return re.sub(r"(?<=\w\w)s\b", "", words.casefold())


def is_compatible_unit(first: str, second: str) -> bool:
    """Return whether the units are equal, one is missing, or one qualifies the other ("red apples", "apples")."""
    if not first or not second or first == second:
        return True
    if (first_unit := parse_unit(first)) and (second_unit := parse_unit(second)):
        return first_unit == second_unit or {first_unit, second_unit} in _DEGREE_PAIRS
    first_words, second_words = set(to_singular(first).split()), set(to_singular(second).split())
    return first_words <= second_words or second_words <= first_words
