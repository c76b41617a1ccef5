"""Parsers of chat completions: reasoning tags, labels, votes and ratings. Each returns None for unparseable text."""

import re
from collections.abc import Collection

from .request import Sampling

# Appended when reasoning is truncated; without it, a model tends to continue reasoning in its answer.
REASONING_BUDGET_MESSAGE = "\n\nI have used up my time to think, so I will give my answer now.\n"
REASONING_START_TAG = "<think>"  # opens a prefill of the reasoning, where a backend has no field for one

_TAG_NAMES = "(?i:think|thinking|thought|reasoning|seed:think)"
_HARMONY_HEADER = r"<\|(?:end\|>\s?<\|)?(?:start\|>assistant<\|)?channel\|>{}(?: ?<\|constrain\|>\w+)?<\|message\|>"
# The start and end patterns of each format in which reasoning arrives in a message's content.
# Each must start with a literal character, or `re` tries the alternation at every position of a long completion.
_REASONING_FORMATS = {
    "xml": (f"<{_TAG_NAMES}>", f"</{_TAG_NAMES}>"),
    "mistral": (r"\[(?i:think)\]", r"\[/(?i:think)\]"),
    "harmony": (_HARMONY_HEADER.format("(?:analysis|commentary)"), _HARMONY_HEADER.format("final")),
    "harmony without tokens": (r"a(?:(?<=\Aa)|(?<=\A\sa))(?:ssistanta)?nalysis(?=[A-Z\d])", "assistantfinal"),
    "gemma": (r"<\|channel>thought", r"<channel\|>"),
    "cohere": (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    "kimi": ("◁think▷", "◁/think▷"),
    "openthoughts": (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
}
_REASONING_START_TAG = re.compile("|".join(start for start, _ in _REASONING_FORMATS.values()))
_REASONING_END_TAG = re.compile("|".join(end for _, end in _REASONING_FORMATS.values()))
_REASONING_MARKERS = ("<", "[", "◁", "analysis", "assistantfinal")  # a fast test that precedes the patterns


def is_reasoning_requested(sampling: Sampling) -> bool | None:
    """Return whether `sampling` enables reasoning, or None if it leaves that to the model."""
    if sampling.thinking is False or sampling.reasoning_effort == "none":
        return False
    return True if sampling.thinking or sampling.thinking_tokens or sampling.reasoning_effort else None


def split_reasoning(text: str, *, starts_in_reasoning: bool = False) -> tuple[str, str]:
    """Return the reasoning and the answer. Set `starts_in_reasoning` if the chat template emits the start tag."""
    if not starts_in_reasoning and not any(map(text.__contains__, _REASONING_MARKERS)):
        return "", text
    *blocks, rest = _REASONING_END_TAG.split(text)
    if starts_in_reasoning and not blocks:
        return _REASONING_START_TAG.sub("", text).strip(), ""
    answer, *unclosed = _REASONING_START_TAG.split(rest, maxsplit=1)
    blocks = [_REASONING_START_TAG.sub("", block).strip() for block in [*blocks, *unclosed]]
    return "\n\n".join(filter(None, blocks)), answer.removesuffix("<|return|>")


def has_unmatched_end_tag(text: str) -> bool:
    """Return whether the first reasoning end tag in `text` has no start tag before it."""
    end = _REASONING_END_TAG.search(text)
    return end is not None and not _REASONING_START_TAG.search(text, 0, end.start())


def strip_reasoning(text: str) -> str:
    """Return `text` without its reasoning blocks."""
    return split_reasoning(text)[1]


MAX_COMPLETION_CHARS = 200_000  # after hidden reasoning is removed

_WORD = re.compile(r"[a-z]+(?:['’]t)?|[^\sa-z*_`\"'“”‘’{}\\$]")
_NEGATIONS = frozenset({"not", "never", "cannot", "hardly", "nor", "neither"})
_FILLER_WORDS = frozenset(
    {"be", "so", "too", "very", "quite", "entirely", "completely", "totally", "really", "fully", "at", "all", "%"}
)
_LABEL_KEYWORDS = frozenset(
    {"verdict", "answer", "judge", "judgement", "judgment", "conclusion", "evaluation", "label"}
)
_MAX_SCANNED_LINES = 40
_MAX_SCANNED_LINE_CHARS = 400


def parse_text(text: str) -> str | None:
    return strip_reasoning(text).strip() or None


def parse_label(text: str, labels: Collection[str]) -> str | None:
    """Return the last of `labels` that is alone on a line or follows a keyword, else the last asserted in prose."""
    if text in labels:
        return text
    prose_label = None
    for line in reversed(strip_reasoning(text).lower().strip().splitlines()[-_MAX_SCANNED_LINES:]):
        tokens: list[str] = _WORD.findall(
            line[-_MAX_SCANNED_LINE_CHARS:].replace("\\boxed", " ").replace("\\text", " ")
        )
        match_indices = [index for index, token in enumerate(tokens) if token in labels and _is_asserted(tokens, index)]
        if not match_indices:
            continue
        words = [token for token in tokens if token.isalpha()]
        if len(words) == 1:
            # "Sure!" above the reasoning is a greeting.
            if not (prose_label and tokens[-1] == "!"):
                return words[0]
        elif keyword_indices := [
            index for index in match_indices if _LABEL_KEYWORDS.intersection(tokens[max(index - 2, 0) : index])
        ]:
            return tokens[keyword_indices[-1]]
        elif prose_label is None:
            is_greeting = match_indices[-1] == 0 and tokens[1] in ",!"
            prose_label = None if is_greeting else tokens[match_indices[-1]]
    return prose_label


def _is_asserted(tokens: list[str], index: int) -> bool:
    """Return False for a label that is negated or quoted: "not sure", "make sure", "sure/likely/impossible"."""
    window = tokens[max(index - 1, 0) : index + 2]
    if "/" in window:
        return False
    for token in reversed(tokens[max(index - 6, 0) : index]):
        if token not in _FILLER_WORDS and not token.isdigit():
            return not (token in _NEGATIONS or token.endswith(("'t", "’t")) or token in ("make", "making"))
    return True


_MARKUP = re.compile(r"[*_`\"“”$#{}\[\]]|\\(?:boxed|textbf|text)")
_EXPLICIT_VOTE = re.compile(r"\bbest choice(?:(?: \w+){0,4} is)?:? ?(?:choice |option )?(\d{1,4})\b")
_VOTE = re.compile(
    r"(?:best|most promising|strongest|winning)\s(?:choice|option|one|candidate|plan|passage)[^\d.]{0,30}(\d{1,4})\b"
    r"|(?:choice|option)\s(\d{1,4})\s(?:is|seems|looks)\s(?:the\s)?(?:best|most promising|strongest)"
    r"|(?:choose|pick|vote for|select|answer:|vote:)\s(?:choice\s|option\s)?(\d{1,4})\b"
)
_BARE_CHOICE = re.compile(r"(?:choice|option)?\s?(\d{1,4})\.?")
_NUMBER = r"(\d{1,3}(?:\.\d{1,6}|,\d{1,2}\b)?)\b(?!\.\d)"
_RANGE = re.compile(r"\(?(?:on a scale )?(?:(?:from|of|between) )?\b[01] ?(?:-|–|to|and) ?10\b\)?")
_EXPLICIT_RATING = re.compile(rf"\b(?:score|rating)(?: ?\(out of 10\))? ?(?::|=| is:?) ?[-−]?{_NUMBER}")
_RATING = re.compile(
    rf"\b(?:score|rating|rated\b|rate\b(?! of| is))(?: ?\(out of 10\))?[^\d.]{{0,40}}{_NUMBER}"
    rf"|{_NUMBER}(?= ?(?:/|out of) ?10\b)"
)
_BARE_NUMBER = re.compile(rf"{_NUMBER}\.?")
_RATING_DENOMINATOR = re.compile(r" ?(?:points? )?\(?(?:/|(?:out )?of(?: a possible)?) ?(\d+(?:\.\d+)?)")
_OTHER_SCALE_AFTER = re.compile(r" ?(?:\\?%|per ?cent|stars?\b|\(?on a (?:scale|\d)|\([01] ?(?:-|–|to) ?\d)")
_OTHER_SCALE_BEFORE = re.compile(
    r"(?:[:=] ?[-−]|is [-−]|\bscale (?:of|from) [01] ?(?:-|–|to) ?\d+\b[^.]*|(?:score|rating) ?\((?:out of )?)$"
)


def _find_last_number(
    text: str, explicit: re.Pattern[str], loose: re.Pattern[str], bare: re.Pattern[str]
) -> tuple[str, str, str] | None:
    """Return the text before the last matching number, the number, and the text after it.

    `explicit`, the format that the prompt requests, has priority, so that numbers in later remarks are ignored.
    """
    lines = _MARKUP.sub("", strip_reasoning(text).lower()).strip().splitlines()
    if not lines:
        return None
    text = _RANGE.sub("", " ".join(" ".join(lines).split()))
    matches = list(explicit.finditer(text)) or list(loose.finditer(text))
    match = matches[-1] if matches else bare.fullmatch(lines[-1].strip())
    if not match or not match.lastindex:
        return None
    start, end = match.span(match.lastindex)
    return match.string[max(start - 80, 0) : start], match.string[start:end], match.string[end : end + 80]


def parse_vote(text: str, num_choices: int) -> int | None:
    """Return the 0-based index of the choice that `text` names as best."""
    number_match = _find_last_number(text, _EXPLICIT_VOTE, _VOTE, _BARE_CHOICE)
    if number_match is None:
        return None
    _, number, _ = number_match
    return int(number) - 1 if 1 <= int(number) <= num_choices else None


def parse_rating(text: str) -> float | None:
    """Return a rating out of 10. A rating on another scale, such as 0.59, 4/5 or 8%, is unparseable."""
    if not (number_match := _find_last_number(text, _EXPLICIT_RATING, _RATING, _BARE_NUMBER)):
        return None
    before, number, after = number_match
    rating = float(number.replace(",", "."))
    if rating > 10 or _OTHER_SCALE_BEFORE.search(before):
        return None
    if denominator := _RATING_DENOMINATOR.match(after):
        return rating if float(denominator[1]) == 10 else None
    is_fraction = 0 < rating <= 1 and not number.isdigit()  # 1.0 is ambiguous between the two scales
    return None if is_fraction or _OTHER_SCALE_AFTER.match(after) else rating


def parse_score(text: str) -> float | None:
    """Return a rating from 1 to 10 as a score in [0, 1]."""
    rating = parse_rating(text)
    return None if rating is None else max(rating - 1, 0) / 9
