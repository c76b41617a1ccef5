"""Extract the final answer, the reasoning steps and tool calls from a completion."""

import re
from collections.abc import Collection, Iterator, Sequence

ToolCall = tuple[str, str]  # (tool name, argument)

_FLAGS = re.IGNORECASE | re.MULTILINE
_MARKDOWN_PREFIX = r"^[ \t>#*_`•-]{0,12}"  # Markdown before a label
_COLON = r"[*_` ]{0,4}[:：](?:[*_`]{1,3}(?=\s|$))?[ \t]*"  # a colon with surrounding Markdown
_DASH = r"[*_` ]{0,4}(?: [-–—=] |[→⇒】])[ \t]*"  # replaces the colon; does not match "Answer -5"
_ANSWER_PREFIX = r"^(?:[^\w\n]|_|\d\ufe0f){0,12}"  # Markdown, emoji or the start of a formula
_NON_ENGLISH_LABELS = (
    "antwort", "antwoord", "réponse", "respuesta", "resposta", "risposta", "odpowiedź", "jawaban", "cevap", "ответ",
    "उत्तर", "答案", "答", "答え", "正解", "정답", "คำตอบ", "উত্তর", "సమాధానం", "jibu",
)  # fmt: skip
_LABEL = (
    r"(?:(?:(?:the |my )?(?:final|correct|short|corrected|revised|updated) )?answer|(?:correct|final) (?:option|choice)"
    rf"|(?:end|最终|最終|正确)?(?:{'|'.join(_NON_ENGLISH_LABELS)})(?: finale?)?)"
)
# Every label pattern contains one of these substrings.
_LABEL_WORDS = ("answer", "ans:", "ans.", "result:", "option", "choice", "####", "选", *_NON_ENGLISH_LABELS)

_ANSWER_LINE = re.compile(
    rf"(?:{_ANSWER_PREFIX}(?:step \d{{1,3}}[:.][* ]{{0,4}})?|(?:(?<=[.!?] )|(?<=。))[*_]{{0,3}}){_LABEL}{_COLON}"
    rf"|{_ANSWER_PREFIX}(?:(?:final )?answer|答案){_DASH}"
    rf"|{_ANSWER_PREFIX}{_LABEL}[*_ ]{{0,4}}$"  # a heading
    rf"|\bfinal answer(?:{_COLON}| is\b:?)",
    _FLAGS,
)
_ANSWER_IN_PROSE = re.compile(
    r"\b(?:(?:the|my|our) (?:\w{1,9} )?answer|the (?:correct|right|best) (?:option|choice))"
    r"(?: (?:is|(?:would|should|must) be)\b:?|:)"
    rf"|{_MARKDOWN_PREFIX}(?:answer is\b:?|ans[.:]|(?:final )?result:)(?=.*\Z)"
    rf"|(?:{'|'.join(_NON_ENGLISH_LABELS)})(?: \w{{4,9}})?"
    r"(?:[是为為は은]|คือ| (?:ist?|est?|[éè]|to|ni|adalah|—)(?= |:)|(?= \d\S{0,30} है))[:：]?"
    r"|(?:故|应|所以|因此|答案|本题)选择?[:：]?|正确的?选项[是为][:：]?"
    r"|(?<![A-J、和])(?=[A-J]选项是?正确的?。?\Z)|^####(?= ?[-$]?\d[\d,.]{0,30}$)",
    _FLAGS,
)
# A statement after a labeled or boxed answer replaces it, unless it is hypothetical or only comments on the answer.
_CORRECTION = re.compile(
    r"\b(?:(?:wait|actually|sorry|mistake|wrong|second thought|on reflection|take that back)\b.{0,99}?"
    r"\b(?:it is|it's|should (?:be|pick|choose)|I meant?|the result is)|correction:|so it should be)(?=.{1,20}\Z)"
    r"|\b(?:I (?:forgot|missed|dropped|mis\w+|made an?|was wrong)|my mistake|oops)\b(?s:.)*"
    r"\b(?:so|therefore|thus),? (?=[^\d\n]{0,40}\d.{0,30}\Z)",
    _FLAGS,
)
_HYPOTHETICAL = re.compile(r"\b(?:if|unless|otherwise|would|had|might|(?<!second )thought)\b[^.!?\n]*\Z", _FLAGS)
_REVISION = re.compile(r"\b(?:wait|actually|mistake|wrong|(?:correct|right|real|true) answer)\b", _FLAGS)
_COMMENT = re.compile(r"(?!(?:yes|no|true|false|[a-z])\W*$|[a-z] ?=|there are \d|(?:s?he|they|it) \w+ \W?\d)\**[a-z]")
_EVALUATION = re.compile(r"correct|right|wrong|same|valid|fine|unchanged|indeed|not ")
_PROSE = re.compile(r"[^\W\d]{2}(?:[.!?:]\W{0,2} |[^\n]{0,200}[.!?]\W{0,2}$)|[:：。]$|^[*_=-]{3}$|^\([^\W\d]{3}")
_WORD_OR_EQUALS = re.compile(r"[^\W\d]{4}|=")  # marks a remark below a row that has neither
_FENCED = re.compile(r"```\w*\n(.+?)\n\s*```", re.DOTALL)
_ANY_LABEL = re.compile(r"(?![B-J]:)[*# ]*[^\d:：.,=]{1,25}[:：][* ]*(?=[-$]?\d|\(?[A-J]\W*$)")  # in any language
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).){1,5000})</answer>", re.IGNORECASE | re.DOTALL)
_ANSWER_IN_JSON = re.compile(r'"(?:final_)?answer": ?"?((?<=")[^"\n]+|[-\w.]+)[^}]{0,5000}\}\W{0,9}\Z', re.IGNORECASE)
_LABEL_IN_LATEX = re.compile(r"\\(?:text\w{0,2}|mathrm)\{([^{}]{0,40}answer[^{}]{0,200})\}", re.IGNORECASE)
_BOX_TOKENS = re.compile(
    r"<\|(?:begin_of_box|box_start)\|>((?:(?!<\|).){0,5000})<\|(?:end_of_box|box_end)\|>", re.DOTALL
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox) ?(?:\{|(?<= )(?P<bare>-?\w+))")
_EMPTY_BOX = re.compile(r"(?:[\s.…_{}]|\\[,; ]|\\(?:l?dots|cdots|quad|text|phantom)|<?(?:your |final )?answer>?)*+")
_BETWEEN_BOXES = re.compile(r"(?:[ $*]|\\[(), ]|\\quad|\\text\{)*+(,? ?(?:and|or)|,)(?:[ $*}]|\\[(), ]|\\quad|\w ?=)*+")
_SINGLE_BOX = re.compile(r"(?:[ $*]|\\[(\[])*+\\boxed ?\{(?P<content>.*)\}(?:[ $*.]|\\[)\]])*+")
_NEGATION = re.compile(r"(?:\bnot (?=[$*\\(]*\Z)|(?<=[ $=(])-\Z)")  # immediately before a box
_ALTERNATIVE = re.compile(r"(?:[ $*,(]|\\\))*+(?:or|maybe)\b")
_DISPLAYED = re.compile(r"\\\[(.{1,2000}?)\\\]|\$\$(.{1,2000}?)\$\$", re.DOTALL)
_CONCLUSION = re.compile(rf"{_MARKDOWN_PREFIX}(?:(?:so|therefore|thus|hence|in total)\b|A: |所以|因此)", re.IGNORECASE)
_LETTERED = re.compile(r"[*_ ]{0,4}\(?[A-J](?:[.)](?:[* ]|$)|[*_ ]{0,4}$)")
_LONE_NUMBER = re.compile(r"[*$ 👉✅🎯]{0,4}-?\d[\d,./]{0,30}[*$%. ]{0,4}")
_STATEMENT = re.compile(r"(?=.*(?:\d|\*\*| is )).{1,200}\.\**")
_INTERMEDIATE_STEP = re.compile(
    r"\W*(?:\d+[.)] |(?:first|then|next|now|step|let|we|i|wait|but|however|if|note)\b)", _FLAGS
)
_SENTENCE_END = re.compile(r"(?:(?<=[a-z]{3}[.!])|(?<=[\d$)}][.])) +(?=[A-Z])")
_MAX_BOXES = 20  # counted from the end of the completion
_SIGN_OFF = re.compile(
    r"(?:^|(?<=[.!] ))(?:let me know|i hope (?:this|that)|hope (?:this|that)|feel free to|would you like me).{0,200}\Z",
    _FLAGS,
)
_FENCE = re.compile(r"```\w*|\$\$|\\[\[\]]")
_STEP_LABEL = re.compile(rf"{_MARKDOWN_PREFIX}(?:next step|thought|step \d{{1,3}}){_COLON}", re.IGNORECASE)
_OPTION = re.compile(rf"{_MARKDOWN_PREFIX}option \d{{1,3}}(?:{_COLON}|[.)]|[*_ ]{{0,4}}$)", _FLAGS)
_LIST_ITEMS = (re.compile(r"^[*#]{0,4} ?\d{1,3}[.)]\*{0,2} ", _FLAGS), re.compile(r"^[-*•] ", _FLAGS))
_ACTION = re.compile(
    rf"(?:{_MARKDOWN_PREFIX}|\b)action(?: \d{{1,3}})?{_COLON}`?(?P<name>[\w.-]{{1,64}}) ?(?P<open>[\[(])", _FLAGS
)
_BARE_CALL = re.compile(rf"{_MARKDOWN_PREFIX}(?P<name>\w[\w.-]{{0,63}})(?P<open>[\[(])", _FLAGS)
_OBSERVATION = re.compile(rf"{_MARKDOWN_PREFIX}observation(?: \d{{1,3}})?{_COLON}", _FLAGS)
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}


def format_answer(answer: str) -> str:
    """Return the text that states `answer` in the format that the prompts request."""
    return f"Answer:\n{answer}" if "\n" in answer else f"Answer: {answer}"


def split_answer(
    completion: str, *, expects_answer: bool = False, is_multiline: bool = False
) -> tuple[str, str | None]:
    """Split a completion into its reasoning and its last labeled or boxed answer (None if there is none).

    With `expects_answer`, also accept an unlabeled conclusion. With `is_multiline`, the answer may span several lines.
    """
    if (
        len(completion) < 30 and completion.startswith("Answer: ") and completion[8:].isalnum()
    ):  # fast path for recordings
        return "", completion[8:]
    if '":' in completion:
        completion = _ANSWER_IN_JSON.sub(r"\nAnswer: \1", completion)
    if "<" in completion:
        completion = _BOX_TOKENS.sub(r"\\boxed{\1}", _ANSWER_TAG.sub(_convert_answer_tag, completion))
    completion = _LABEL_IN_LATEX.sub(r"\1", completion).strip()
    if sign_off := _SIGN_OFF.search(completion, max(len(completion) - 250, 0)):
        completion = completion[: sign_off.start()].strip()
    if marked := _find_marked_answer(completion, is_multiline):
        return marked
    if not expects_answer:
        return completion, None
    if is_multiline:
        return "", completion or None
    if labeled := _find_labeled_answer(completion, _ANSWER_IN_PROSE, is_multiline):
        rest = completion[len(labeled[0]) :].partition(labeled[1])[2]
        return completion, _find_later_answer(rest) or labeled[1]
    reasoning, _, last_line = completion.rpartition("\n")
    if (label := _ANY_LABEL.match(last_line)) and not _INTERMEDIATE_STEP.match(last_line):
        return reasoning.strip(), _strip_emphasis(last_line[label.end() :])
    *sentences, last_sentence = _SENTENCE_END.split(last_line)
    if sentences and sentences[0].count(" ") > 2:  # a paragraph of reasoning, not a short answer plus a comment
        return completion, _strip_emphasis(last_sentence) if _is_conclusion(last_sentence, previous_line="") else None
    if not reasoning or _is_conclusion(last_line, previous_line=reasoning.rstrip().rpartition("\n")[2]):
        return reasoning.strip(), None if _ANSWER_LINE.search(last_line) else _strip_emphasis(last_line)
    return completion, None


def _convert_answer_tag(tag: re.Match[str]) -> str:
    content = tag[1].strip()
    first, *others = content.split("\n")
    is_block = others and "```" not in content and (_PROSE.search(first) or not any(map(_PROSE.search, others)))
    return f"\nAnswer:\n```\n{content}\n```\n" if is_block else f"\nAnswer: {content}\n"


def _find_marked_answer(completion: str, is_multiline: bool) -> tuple[str, str] | None:
    """Return (reasoning, answer) for the last label or box, or for a later statement that replaces its answer."""
    reasoning, answer = _find_labeled_answer(completion, _ANSWER_LINE, is_multiline) or (completion, "")
    if answer and is_multiline:
        return reasoning, answer
    rest = completion[len(reasoning) :] if answer else completion
    boxed, box_end = _extract_boxed_answer(rest)
    if not (boxed or answer):
        return None
    rest = rest[box_end:] if boxed else rest.partition(answer)[2]
    is_opening = not (boxed or reasoning) and "\n" in rest and answer.count(" ") > 2  # "Answer: Let us think..."
    if later := _find_later_answer(rest, is_opening):
        return completion, later
    return None if is_opening and _INTERMEDIATE_STEP.match(answer) else (reasoning, boxed or answer)


def _find_later_answer(rest: str, is_opening: bool = False) -> str | None:
    """Return the answer that replaces an earlier one in `rest`, the text after it. Return None if there is none."""
    for pattern, text in ((_CORRECTION, rest[-300:]), (_ANSWER_IN_PROSE, rest)):
        if (later := _find_labeled_answer(text, pattern, False)) is None:
            continue
        before = rest[: rest.rfind(later[1])]
        is_revised = is_opening or (_REVISION.search(before) and later[1].count(" ") < 3)
        is_comment = _COMMENT.match(later[1]) and not (is_revised and not _EVALUATION.search(later[1]))
        if is_opening or not (is_comment or _HYPOTHETICAL.search(before[-100:])):
            return later[1]
    return None


def _find_labeled_answer(completion: str, label: re.Pattern[str], is_multiline: bool) -> tuple[str, str] | None:
    """Return (preceding text, answer) for the last match of `label` that is followed by an answer."""
    end = len(completion)
    for match in _iter_labels_reversed(label, completion):
        rest, end = completion[match.end() : end].strip(), match.start()
        before = completion[max(match.start() - 80, 0) : match.start()].rpartition("\n")[2]
        is_in_brackets = before.rfind("(") > max(before.rfind(")"), before.rfind("]"))
        if label is _ANSWER_IN_PROSE and is_in_brackets:
            continue
        if not is_multiline:
            is_below_label = completion[match.end() : match.end() + 9].lstrip(" *").startswith("\n")
            rest = _get_answer_lines(rest, is_below_label) if label is _ANSWER_LINE else _get_first_line(rest)
        if (box := _SINGLE_BOX.fullmatch(rest)) and _EMPTY_BOX.fullmatch(box["content"]):
            continue
        if answer := rest if "\n" in rest else _strip_emphasis(rest):
            return completion[: match.start()].strip(), answer
    return None


def _iter_labels_reversed(label: re.Pattern[str], completion: str) -> Iterator[re.Match[str]]:
    """Yield the matches of `label`, last first. The pattern is slow, so skip chunks without a `_LABEL_WORDS` entry."""
    end = len(completion)
    while end > 0:
        start = completion.rfind("\n", 0, max(end - 200, 0)) + 1
        lines = completion[start:end].lower()
        if label is _CORRECTION or any(map(lines.__contains__, _LABEL_WORDS)):
            yield from reversed(list(label.finditer(completion, start, end)))
        end = start - 1


def _get_answer_lines(text: str, is_below_label: bool) -> str:
    """Return the block of lines that starts `text`, such as a grid, or else its first content line.

    An unfenced block ends at a blank line or at prose. If it starts beside its label, its rows have equal length.
    """
    if fenced := _FENCED.match(text):
        return fenced[1].strip()
    first, *others = text.partition("\n\n")[0].split("\n")
    lines = [first]
    for line in others if first == _get_first_line(text) and not _PROSE.search(first) else ():
        is_aligned = is_below_label or len(line.split()) == len(first.split())
        is_remark = _PROSE.search(line) or (_WORD_OR_EQUALS.search(line) and not re.search(r"[^\W\d]{2}|=", first))
        if not is_aligned or is_remark or _FENCE.fullmatch(line):
            break
        lines.append(line)
    return "\n".join(lines) if len(lines) > 1 else _get_first_line(text)


def _get_first_line(text: str) -> str:
    """Return the first content line, skipping fences and lines that end in a colon. Display math is one line."""
    text = _DISPLAYED.sub(lambda formula: " ".join(formula[0].split()), text[:10_000])
    lines = (line for line in map(str.strip, text.splitlines()) if line and not _FENCE.fullmatch(line))
    return next((line for line in lines if not line.rstrip("*").endswith(":")), "")


def _extract_boxed_answer(text: str) -> tuple[str | None, int]:
    """Return the content of the last non-empty box, joined with any boxes listed directly before it, and its end."""
    answer, start, answer_end = None, 0, 0
    for box in reversed(list(_BOX.finditer(text))[-_MAX_BOXES:]):
        content = box["bare"] or extract_bracketed(text, box.end() - 1)
        if content is None or _EMPTY_BOX.fullmatch(content):
            continue
        end = box.end()
        if not box["bare"]:
            content_end = text.index(content, end) + len(content)
            end = text.index("}", content_end) + 1
        if answer is None:
            hedge = text[end:].partition("\n")[0] if _ALTERNATIVE.match(text, end) else ""
            negation = _NEGATION.search(text[max(box.start() - 10, 0) : box.start()])
            answer, answer_end = (negation[0] if negation else "") + content + hedge, end
        elif not (separator := _BETWEEN_BOXES.fullmatch(text, end, start)):
            break
        elif content != answer:
            answer = f"{content}{'' if separator[1].startswith(',') else ' '}{separator[1]} {answer}"
        start = box.start()
    return answer and (" ".join(answer.split()) if "\\" in answer else answer), answer_end


def _is_conclusion(line: str, previous_line: str) -> bool:
    """Return whether the unlabeled last line of a completion states its result."""
    if _LETTERED.match(line):
        return not _LETTERED.match(previous_line)  # otherwise the line ends a list of choices
    if _CONCLUSION.match(line) or _LONE_NUMBER.fullmatch(line):
        return True
    is_introduced = previous_line.rstrip("* ").endswith((":", " is"))
    return bool(is_introduced or _STATEMENT.fullmatch(line)) and not _INTERMEDIATE_STEP.match(line)


def _strip_emphasis(line: str) -> str | None:
    """Remove surrounding Markdown emphasis and unmatched closing math delimiters. Return None if nothing remains."""
    line = line.strip()
    if line.endswith(("**.", "`.")):
        line = line[:-1]
    for opener, closer in (("\\[", "\\]"), ("\\(", "\\)"), ("$$", "$$")):
        if opener not in line.removesuffix(closer):
            line = line.removesuffix(closer).strip()
    inner = line.strip("*` ")
    return (line if "**" in inner or "`" in inner else inner) or None


def extract_bracketed(text: str, start: int) -> str | None:
    """Return the text between the bracket at index `start` and its matching bracket, or None if it is unclosed."""
    opener, depth = text[start], 0
    for bracket in re.compile(f"[{re.escape(opener + _CLOSING_BRACKETS[opener])}]").finditer(text, start):
        depth += 1 if bracket[0] == opener else -1
        if depth == 0:
            return text[start + 1 : bracket.start()].strip()
    return None


def strip_step(completion: str, previous_steps: Sequence[str] = ()) -> str:
    """Remove a "Step 3:" label, and any of `previous_steps` that the completion repeats at its start."""
    for step in previous_steps:
        if (rest := _strip_step_label(completion)).startswith(f"{step}\n"):
            completion = rest.removeprefix(step)
    return _strip_step_label(completion)


def _strip_step_label(text: str) -> str:
    text = text.strip()
    return text[label.end() :].strip() if (label := _STEP_LABEL.match(text)) else text


def parse_list_items(completion: str) -> list[str]:
    """Return the items of a numbered or bulleted list, or the whole completion as one item if it has no list."""
    for marker in (_OPTION, *_LIST_ITEMS):
        if options := marker.split(completion)[1:]:
            return [_SIGN_OFF.sub("", option.strip()).strip() for option in options]
    return [completion]


def split_tool_call(step: str, tools: Collection[str]) -> tuple[str, ToolCall | None]:
    """Return the text before the first tool call, and the call. Text after the call is hallucinated and discarded."""
    step = _OBSERVATION.split(step, maxsplit=1)[0]
    names = {name.casefold(): name for name in tools}
    bare_calls = (match for match in _BARE_CALL.finditer(step) if match["name"].casefold() in names)
    match = _ACTION.search(step) or next(bare_calls, None)
    if not match:
        return step.strip(), None
    argument = extract_bracketed(step, match.start("open"))
    if argument is None:
        argument = step[match.end() :].partition("\n")[0].strip()
    if _QUOTED.fullmatch(argument):
        argument = argument[1:-1]
    return step[: match.start()].strip(), (names.get(match["name"].casefold(), match["name"]), argument)
