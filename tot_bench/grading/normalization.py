"""Normalize answer text: strip markup and explanations, and reduce sentences to short answers."""

import re
import unicodedata
from functools import lru_cache

MAX_ANSWER_CHARS = 2_000  # longer answers are compared only as text
CACHE_SIZE = 1 << 14  # entries per LRU cache; the samples of a vote repeat often

_CHARACTER_TRANSLATIONS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full width
_CHARACTER_TRANSLATIONS |= str.maketrans("。।、،٫٬−’º«»「」➖➕➗✖", '..,,.,-\'°""""-+÷×')
_NON_ASCII_DIGIT = re.compile(r"(?![0-9])\d")
_STROKED_LETTERS = str.maketrans("łøđħı", "lodhi")  # NFD does not decompose these
_LATIN_ACCENTS = re.compile("(?<=[a-z])[\u0300-\u036f]+")
_EMOJI = re.compile("[\u2600-\u263f\u2670-\u27bf\u2b00-\u2bff\ufe0f\u20e3\u200b-\u200d\U0001f000-\U0001faff]")
_TOKEN = re.compile(r"<\|\w+\|>|</?(?:s|b|i|strong|em|end_of_turn|eos)>|^[→⇒] ?|\\(?:text)?color\{[a-z]+\}")
_BOLD = re.compile(r"(?<![\w)])\*\*(.+?)\*\*")
_POWER = re.compile(r"(?<=[\w)])\*\*(?=[\w(-])")
_MATH = re.compile(r"(?<!\\)\$\$?(?=\S)((?:\\.|[^$\\])+)(?<=\S)\$\$?(?!\d)")  # does not match "$5 or $6"
_WRAPPER = re.compile(
    r"\\(?:boxed|underline|boldsymbol|bm|text\w{0,6}|math(?:rm|bf|it|sf)|mbox) ?\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_LATEX = {
    r"\\": r"\\",  # matrix row separator; its second backslash does not start a command
    **dict.fromkeys((r"\(", r"\)", r"\[", r"\]", r"\left", r"\right", r"\displaystyle", r"\! ", r"\!"), ""),
    **dict.fromkeys(("**", "__", "`"), ""),
    **dict.fromkeys((r"\,", r"\;", r"\:", "\\ ", r"\quad", r"\qquad"), " "),
    **dict.fromkeys((r"^\circ", r"^{\circ}", r"\degree"), "°"),
    **dict.fromkeys((r"\dfrac", r"\tfrac", r"\cfrac"), r"\frac"),
    "{,}": ",",
    r"\%": "%",
    r"\$": "$",
    r"\approx": "≈",
}
_MARKUP = re.compile("|".join(re.escape(text) + ("(?!arrow)" if text[-1].isalpha() else "") for text in _LATEX))
# Boundaries between an answer and its explanation. The period in "St. Louis" and a factorial are not boundaries.
_PERIOD_AFTER_WORD = r"(?<=[a-z]{4})(?<!approx)[.!] "
_PERIOD_AFTER_FORMULA = r"(?<=[\d%)}\]°π!])\. "
_PERIOD_BEFORE_CAPITAL = r"(?<=[a-z]{2})(?<!Mrs|Gen|Col|Sen|Rev|Gov| vs)(?<!Prof|Capt)(?<!\bRs)[.!] (?=[A-Z])"
_WORD_IN_BRACKETS = r"(?:[^()\\]* )?(?!(?:sin|cos|tan|log|sqrt|mod)\b)[^\W\d]{3}"
_PARENTHETICAL = rf"(?<!and)(?<!\),) \((?={_WORD_IN_BRACKETS}|or |[≈=]|i\.e|[\d.]+%\)|[A-Z]\)\.?$)"
_DASH_BEFORE_WORDS = r" [–—-] (?=[a-z]{2,} [a-z]{2})"
_CLAUSE = r",? (?:because|since)\b|[,;] (?:which|where|as|of course|i\.e\.)(?!\w)"
_QUANTIFIER = r"(?<![a-z]{3}),? (?:for (?:all|every|any) |\\forall|∀)"  # after a formula
_SENTENCE_END = f"{_PERIOD_AFTER_WORD}|{_PERIOD_AFTER_FORMULA}|{_PERIOD_BEFORE_CAPITAL}"
_TRAILING_EXPLANATION = re.compile(f"{_SENTENCE_END}|{_PARENTHETICAL}|{_DASH_BEFORE_WORDS}|{_CLAUSE}|{_QUANTIFIER}")
HEDGE = re.compile(r"\W*(?:or|maybe|perhaps|possibly|no,|no wait|wait|actually|wrong|not really)(?!\w)", re.IGNORECASE)
_ANSWER_PREFIX = re.compile(
    r"(?:(?:so|therefore|thus|hence),? )?(?:(?:(?:the|my) )?(?:\w+ )?answer(?: is:? |: ?)|(?-i:A): |it(?: is|'s) "
    r"|(?:definitely|clearly|certainly) |i(?:'d| would) say )",
    re.IGNORECASE,
)
_ARTICLE = re.compile(r"^(?:the |an? (?!sin|cos|tan|log\b|ln\b))(?=\w\w[^\\^+=]*$)")
_PERIODS = re.compile(r"(?<=\b[a-z])\. ?(?=[a-z]\b)|(?<=[a-z])\.(?= )|(?<=[a-z]{2})!+$")  # "U.S.A.", "St. Louis", "Hi!"
EDGE_PUNCTUATION = " .,;:?\"'“”‘*_$"

_FORMULA_MARKER = re.compile(
    r"\\[a-zA-Z]|[√π²³]|[\w)}] ?[+*^=<>·×] ?[\w({\\-]|\b[a-zA-Z]/\d|\d/[a-zA-Z]\b|\b\d*[α-ωΑ-Ω]\b"
)
_MATH_FORMULA_MARKER = re.compile(r"\d[a-zA-Z]\b|\b[a-zA-Z] ?[-/]|[-/] ?[a-zA-Z]\b")  # outside math, names: 3D, B-52
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{4}")
_SINGLE_LETTER = re.compile(r"(?<![a-zA-Z\\'.])[a-zA-Z](?![a-zA-Z']|\.[a-zA-Z])")
_FACTORS = re.compile(r"(?<![a-zA-Z])[a-zA-Z]{2}(?![a-zA-Z])")  # adjacent variables, such as the M and g of 2Mg
_ONE_LETTER_WORDS = frozenset("aAI")

_YES_NO = re.compile(
    r"(yes|true|no|false)(?!\. ?\d)(?:$| ?[.,;:!(–—-]| (?:indeed|it|i|he|she|they|we|you|there"
    r"|that|this|the|an?|not|as|both)\b)(.*)"
)


@lru_cache(CACHE_SIZE)
def strip_markup(text: str) -> str:
    """Remove Markdown, emoji and LaTeX formatting, and collapse whitespace."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if len(text) > MAX_ANSWER_CHARS:
        return text
    text = _EMOJI.sub("", _TOKEN.sub("", text.translate(_CHARACTER_TRANSLATIONS))).strip() or text
    text = _NON_ASCII_DIGIT.sub(lambda digit: str(unicodedata.decimal(digit[0])), text)
    text = text.replace("**!", "**.")  # "!" after emphasis is not a factorial
    text = _MATH.sub(r"\1", _POWER.sub("^", _BOLD.sub(r"\1", text)))
    for _ in range(3):  # \boxed{\textbf{\text{...}}}
        text = _WRAPPER.sub(r" \1", text)
    text = _MARKUP.sub(lambda markup: _LATEX[markup[0]], text)
    text = re.sub(r"(?<=[\d}])~(?=\S)|(?<=\s)~(?=\D)", " ", text)
    return re.sub(r"(?<![\w.)])\.(?=\d)", "0.", " ".join(text.split()))  # keep the decimal point of ".5"


@lru_cache(CACHE_SIZE)
def extract_answer(answer: str) -> str:
    """Remove markup, a prefix such as "The answer is", and a trailing explanation unless it is a hedge."""
    text = strip_markup(answer)
    if len(text) > MAX_ANSWER_CHARS:
        return text
    if prefix := _ANSWER_PREFIX.match(text):
        text = text[prefix.end() :] or text
    explanation = _TRAILING_EXPLANATION.search(text)
    return text[: explanation.start()] if explanation and not HEDGE.match(text, explanation.end()) else text


@lru_cache(CACHE_SIZE)
def normalize_text(text: str) -> str:
    """Return a form that ignores case, accents, markup, a leading article, periods, and spaces around punctuation."""
    text = strip_markup(text).casefold()
    if len(text) > MAX_ANSWER_CHARS:
        return text
    text = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", text).translate(_STROKED_LETTERS))
    text = _ARTICLE.sub("", text.strip(EDGE_PUNCTUATION)).strip(EDGE_PUNCTUATION) or text
    return re.sub(r" ?([^\w ]) ?", r"\1", _PERIODS.sub("", text).replace("–", "-"))


def is_case_sensitive(text: str, question: str = "", *, is_math: bool = False) -> bool:
    """Return True if `text` is a formula, or has a letter that appears in both cases in `text` or `question`."""
    text = strip_markup(text)
    letters = set(_SINGLE_LETTER.findall(text))
    if _WORD.search(text):
        return any(letter.swapcase() in letters for letter in letters - _ONE_LETTER_WORDS)
    if _FORMULA_MARKER.search(text) or (is_math and _MATH_FORMULA_MARKER.search(text)):
        return True
    factors = "".join(_FACTORS.findall(text))
    variables = set(_SINGLE_LETTER.findall(question)) - _ONE_LETTER_WORDS if letters or factors else set()
    letters |= variables.intersection(factors)
    return any(letter.swapcase() in letters | variables for letter in letters)


def parse_yes_no(answer: str) -> bool | None:
    match = _YES_NO.match(extract_answer(answer).casefold().strip(EDGE_PUNCTUATION))
    if not match or re.match(r"\W*(?:and |or )", match[2]):
        return None
    return match[1] in ("yes", "true")


MAX_SENTENCE_WORDS = 30

_SUBJECT_WORDS = "the|a|an|it|its|he|his|she|her|they|their|this|that|these|those|my|our|your|i|we|you|there"
_NEGATION_OR_HEDGE = re.compile(
    r"\b(?:not|no|never|neither|nor|or|either|than|but|except|unlike|besides|instead|near|wrong|incorrect|false"
    r"|unlikely|impossible|maybe|perhaps|might|could|may(?= be)|if|unless|cannot|too"
    r"|doubt|whether|(?<!looks )(?<!seems )like"
    r"|after|before|behind|opposite|beside|outside|(?:north|south|east|west|left|right)(?= of))\b|n't\b|\?",
    re.IGNORECASE,
)
_COPULA = re.compile(
    r"(?P<subject>.+) (?:is|are|was|were|equals|appears(?! [a-z]{2} )|(?:will|would|must|should) be):? "
    r"(?:(?:called|named|known as|therefore|thus|on|in|at|[a-z]+e[dn] (?:by|in|at|on)) )?(?P<complement>.+)"
)
_TWO_CLAIMS = re.compile(r"(?: (?:is|was|are|were) .+|^\w+) (?:and|while) the .+ (?:is|was|are|were) ")
_NUMBER = re.compile(r"(?<!\S)[$€£]?(\d+(?:[.,]\d+)*)(?=[ .,]|$)")
_COMPOUND_AMOUNT = re.compile(r"(\d+) \w+,? (?:and )?(?=(\d+))")  # 2 hours 40 minutes
_SENTENCE_START = re.compile(rf"(?:(?:so|therefore|thus|hence),? )?(?:{_SUBJECT_WORDS})\b", re.IGNORECASE)
_DESCRIPTION = re.compile(r"(?:the [a-z]|(?:correct|right)$)")


@lru_cache(CACHE_SIZE)
def extract_short_answers(answer: str, question: str) -> tuple[str, ...]:
    """Return the answer in a sentence "X is Y" without a negation or hedge, if any. Other prose needs the judge."""
    sentence = extract_answer(answer).strip(EDGE_PUNCTUATION.replace("?", "!"))
    if sentence.count(" ") >= MAX_SENTENCE_WORDS or not (copula := _COPULA.fullmatch(sentence)):
        return ()
    question_words = set(re.findall(r"\w+", question.casefold())) - {"or", "not"}
    if _TWO_CLAIMS.search(sentence) or not question_words.issuperset(_NEGATION_OR_HEDGE.findall(sentence.casefold())):
        return ()
    subject, complement = copula.groups()
    if not _SENTENCE_START.match(subject) and _DESCRIPTION.match(complement):  # "Bern is the capital"
        return (subject,)
    mentions_question = not question_words.isdisjoint(subject.casefold().split())
    return (complement,) if _SENTENCE_START.match(subject) or mentions_question else ()


def remove_question_numbers(answer: str, question: str) -> str:
    """Remove numbers that repeat the question (the 3 in "The 3 friends paid $18") if exactly one number remains."""
    sentence = extract_answer(answer)
    words = sentence.split()
    if not 4 < len(words) <= MAX_SENTENCE_WORDS or _NEGATION_OR_HEDGE.search(sentence):
        return answer
    starts_with_subject = sentence[0].isalpha() or " ".join(words[:2]) in question  # "2 pens cost", not "2 out of"
    question_numbers = set(_NUMBER.findall(question.replace("?", " ")))
    if not starts_with_subject or not all(map(question_numbers.issuperset, _COMPOUND_AMOUNT.findall(sentence))):
        return answer
    stripped = _NUMBER.sub(lambda number: "" if number[1] in question_numbers else number[0], sentence)
    return stripped if len(_NUMBER.findall(stripped)) == 1 else answer
