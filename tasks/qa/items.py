"""Parse dataset rows into questions, choices and reference answers."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from random import Random
from string import ascii_uppercase
from typing import Any, Literal

from tot_bench.core import UserError
from tot_bench.grading.answer_types import AnswerTypeName
from tot_bench.grading.choices import find_matching_choices, has_inline_choices, split_at_labels
from tot_bench.grading.extraction import split_answer
from tot_bench.grading.normalization import parse_yes_no
from tot_bench.grading.quantities import LIST_COMMA, parse_number
from tot_bench.grading.rules import MatchMode, is_set_requested

from ..common.data.loader import add_error_location
from ..common.data.rows import Row, is_list_literal, parse_literal, parse_text_list, to_list, to_text
from .columns import SOLUTION_COLUMNS, ColumnMapping

ChoiceKey = Literal["auto", "letter", "text", "from_0", "from_1"]
Options = dict[str, str]  # label -> text. A blank choice is omitted from the prompt but keeps its position

_LABEL = r"[(\[]?{}(?: ?[)\]:、]| ?\.| [-–] )"
_CHOICE_LABELS = [re.compile(f"(?:{_LABEL.format(letter)} *)+", re.IGNORECASE) for letter in ascii_uppercase]
_LABELED_TARGET = re.compile(rf"{_LABEL.format('([A-Z])')} *(.+)")  # "B) pear"
_WORD_BEFORE_LABEL = re.compile(r"^(?:option|choice|answer)[ _]?", re.IGNORECASE)


MAX_REFERENCE_WORDS = 12  # longer references are rarely matched verbatim
MIN_FIXED_POSITION_ROWS = 8  # with fewer rows, a fixed answer position could be chance
MAX_POSITION_OUTLIER_FRACTION = 0.05  # at least one outlier is allowed, so correcting a target changes no prompt

_FINAL_LINE = re.compile(r"(?:^|\s)#### ?([^\n#]+)\Z")  # the last line of a GSM8K solution
_PROSE = re.compile(r"[^\W\d]|^\s*$")  # has a letter, or is blank
_CALCULATOR = re.compile(r"<<[^<>]*>>")
_LETTER_REFERENCE = re.compile(r"\b[A-E]\)? (?:and|or) \(?[A-E]\b")
_LETTERS = re.compile(r"[A-Z]{2,}|\[?'?[A-Z](?:[',; ]+[A-Z])+'?\]?")
_REQUESTS_LIST = re.compile(r"\b(?:list|tuple|vector|sequence|array)\b|\[\w+, ?\w+", re.IGNORECASE)
_REQUESTS_ALL = re.compile(r"(?:sort|rank|arrange|list(?! of)|(?:name|find|give) all)\b", re.IGNORECASE)
_NUMERIC = re.compile(r"""(?:[-+\d.,/e \[\]'"]|True|False)+""")  # a number, or a serialized list of numbers
_MASK_VALUES = {"0": False, "1": True, "False": False, "True": True}
_WITHHELD_LABEL = re.compile(r"-1(?:00|\.0)?|\?+|hidden|withheld|n/a", re.IGNORECASE)
_OF_THE_ABOVE = re.compile(r"\bof the above\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class QAItem:
    row: Row
    question: str
    choices: tuple[str, ...] = ()
    references: tuple[str, ...] = ()  # any one is correct; letters if there are choices
    answer_type: AnswerTypeName | None = None  # if set, the prompt states its format


def read_items(
    rows: Mapping[str, Row],
    columns: ColumnMapping,
    choice_key: ChoiceKey,
    shuffle: bool | None,
    answer_type: AnswerTypeName | None = None,
) -> dict[str, QAItem]:
    """Parse each row, then resolve its targets using the whole column. Return the items by row id."""
    items, options = {}, {}
    by_comma = has_comma_separated_choices(rows.values(), columns.choices)
    cells = [cell for row in rows.values() if isinstance(cell := row.get(columns.answer or ""), list)]
    has_synonyms = sum(not _NUMERIC.fullmatch(str(cell)) for cell in cells) > len(rows) / 2  # as in Natural Questions
    for row_id, row in rows.items():
        with add_error_location(row.location):
            item = QAItem(row, _build_question_text(row, columns), answer_type=answer_type)
            if row_options := parse_options(row, columns.choices, by_comma=by_comma):
                options[row_id] = row_options
                items[row_id] = replace(item, references=_parse_selected_choices(row, columns.answer, row_options))
            elif columns.distractors:
                item = replace(item, references=_parse_references(row, columns.answer), answer_type="choice")
                items[row_id] = _shuffle_choices(row_id, _add_distractors(item, columns))
            else:
                items[row_id] = _read_open_ended_item(item, columns.answer, has_synonyms)
    targets = {item.references for item in items.values()}
    if len(items) > 1 and len(targets) == 1 and _WITHHELD_LABEL.fullmatch(label := "".join(*targets)):
        raise UserError(
            f"{row.location}: every answer is '{label}', so the labels are withheld. Use a split with labels, such as "
            "validation, or set task.answer_column=null to run without grades."
        )
    if choice_key == "auto" and all(_is_mask(items[row_id].references, options[row_id]) for row_id in options):
        for row_id in options:
            labels = compress(options[row_id], map(_MASK_VALUES.get, items[row_id].references))
            items[row_id], choice_key = replace(items[row_id], references=tuple(labels)), "letter"
    if choice_key == "auto":
        choice_key = infer_choice_key(
            [(target, options[row_id]) for row_id in options for target in items[row_id].references]
        )
    for row_id, item in items.items():
        with add_error_location(item.row.location):
            if row_id in options:
                letters = tuple(
                    _resolve_choice_letter(target, options[row_id], choice_key) for target in item.references
                )
                items[row_id] = replace(item, choices=tuple(filter(None, options[row_id].values())), references=letters)
            elif options and choice_key == "letter":
                target = "".join(item.references)
                if re.fullmatch("[A-J]", target) and not has_inline_choices(item.question):
                    raise ValueError(f"its answer is the letter {target}, but it has no choices")
    if shuffle is None:  # recorded samples refer to the original order
        shuffle = _has_fixed_answer_position([items[row_id] for row_id in options if not rows[row_id].has("samples")])
    if shuffle:
        shufflable = [row_id for row_id in options if not any(map(_LETTER_REFERENCE.search, items[row_id].choices))]
        items |= {row_id: _shuffle_choices(row_id, items[row_id]) for row_id in shufflable}
    # The type is the same for all rows, so that a prompt does not reveal how many of its choices are correct.
    is_select_all = answer_type != "choice" and any(len(set(items[row_id].references)) > 1 for row_id in options)
    for row_id in options:
        item = items[row_id] = replace(items[row_id], answer_type="choice")
        if is_select_all or answer_type == "choice_set":
            selection = (", ".join(sorted(set(item.references))),) if item.references else ()
            items[row_id] = replace(item, references=selection, answer_type="choice_set")
    return items


def _is_mask(targets: Sequence[str], options: Options) -> bool:
    """Return whether `targets` has a 0 or 1 for each choice, as in TruthfulQA."""
    return len(targets) == len(options) and set(targets) <= _MASK_VALUES.keys() and any(map(_MASK_VALUES.get, targets))


def _parse_selected_choices(row: Row, column: str | None, options: Options) -> tuple[str, ...]:
    """Return the row's targets, with "AC" or "A, C" as two unless it is the text of a choice."""
    targets = _parse_references(row, column)
    if len(targets) == 1 and _LETTERS.fullmatch(targets[0]) and not find_choice_indices(targets[0], options, "text"):
        return tuple(re.findall("[A-Z]", targets[0]))
    return targets


def _read_open_ended_item(item: QAItem, column: str | None, has_synonyms: bool) -> QAItem:
    """Add the references of a question that has no column of choices. A list is alternatives or one whole answer."""
    cell, answer_type, question = item.row.get(column or ""), item.answer_type, item.question
    if answer_type and isinstance(cell, str) and is_list_literal(cell):
        cell = parse_literal(cell)
    if not isinstance(cell, list):
        return replace(item, references=_parse_references(item.row, column))
    texts = [json.dumps(part) if isinstance(part, list) else to_text(part) for part in cell]
    if answer_type is None and len(texts) > 1 and not re.search("answers|aliases", column or "", re.IGNORECASE):
        if has_inline_choices(question) and all(re.fullmatch("[A-Z]", text) for text in texts):
            return replace(item, references=(", ".join(texts),))
        is_numeric = not has_synonyms and all(map(_NUMERIC.fullmatch, texts))
        if is_numeric and _REQUESTS_LIST.search(f"{question} {item.row.get('answer_type')}"):
            answer_type = "set" if is_set_requested(question) else "sequence"
        elif _REQUESTS_ALL.match(question) or (
            is_numeric and len({getattr(parse_number(t), "value", t) for t in texts}) > 1
        ):
            raise ValueError(
                f"the answer [{', '.join(texts)[:60]}] may be one list or alternatives. Set task.answer_type to "
                "sequence or set if the whole list is the answer, or to number or text if any one item is correct"
            )
    if answer_type in ("sequence", "set", "choice_set", "block") and texts:
        separator = "\n" if answer_type == "block" else ", "
        return replace(item, references=(separator.join(texts),), answer_type=answer_type)
    references = tuple(map(_extract_final_answer, filter(None, texts)))
    return replace(item, references=references or _parse_references(item.row, column))


def _build_question_text(row: Row, columns: ColumnMapping) -> str:
    question = row.text(columns.question)
    try:
        context = [text for column in columns.context for text in _parse_context_paragraphs(row.get(column))]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{error}. Set task.context_column to a text column, or set task.ignore_columns") from None
    return "\n\n".join([*dict.fromkeys(context), question])


def _parse_context_paragraphs(cell: Any) -> list[str]:
    """Return one paragraph per text. Tables, records and numeric lists are serialized as JSON."""
    is_prose = all(item is None or (isinstance(item, str) and _PROSE.search(item)) for item in to_list(cell))
    if isinstance(cell, list | dict) and not is_prose:
        return [to_text(json.dumps(cell, ensure_ascii=False))]
    return _parse_nonempty_texts(cell)


def _parse_references(row: Row, column: str | None) -> tuple[str, ...]:
    if column is None:
        return ()
    cell = row.get(column)
    if isinstance(cell, dict) and "text" in cell:  # as in SQuAD
        cell = cell["text"]
    references = _parse_nonempty_texts(cell) if isinstance(cell, list) else [row.text(column)]
    if not references:
        raise ValueError("its list of answers is empty")
    return tuple(map(_extract_final_answer, references))


def _extract_final_answer(target: str) -> str:
    """Return the marked final answer if `target` is a full solution, else `target`."""
    if final := _FINAL_LINE.search(target):
        return final[1].strip()
    is_full_solution = "\\boxed" in target and target.count(" ") > 2
    return (split_answer(target)[1] or target) if is_full_solution else target


def _add_distractors(item: QAItem, columns: ColumnMapping) -> QAItem:
    choices = item.references
    for column in columns.distractors:
        cell = item.row.get(column)
        is_list_column = column.endswith("s")  # "distractors"
        choices += tuple(_parse_nonempty_texts(parse_text_list(cell) if is_list_column else cell))
    if not len(item.references) < len(choices) <= len(ascii_uppercase):
        raise ValueError(f"expected 1 to 25 incorrect answers, got {len(choices) - len(item.references)}")
    return replace(item, choices=choices, references=tuple(ascii_uppercase[: len(item.references)]))


def _resolve_choice_letter(target: str, options: Options, choice_key: ChoiceKey) -> str:
    if len(indices := find_choice_indices(target, options, choice_key)) != 1:
        raise ValueError(
            f"the answer '{target[:60]}' matches {'more than one' if indices else 'none'} of its choices. "
            "Set task.choice_key to letter, text, from_0 or from_1"
        )
    return ascii_uppercase[indices.pop()]


def _has_fixed_answer_position(items: Sequence[QAItem]) -> bool:
    """Return whether the correct choice nearly always has the same letter or is nearly always last."""
    labeled_items = [item for item in items if item.references]
    letters = Counter(item.references[0] for item in labeled_items)
    last_count = sum(item.references[0] == ascii_uppercase[len(item.choices) - 1] for item in labeled_items)
    outlier_count = len(labeled_items) - max([last_count, *letters.values()])
    return len(labeled_items) >= MIN_FIXED_POSITION_ROWS and outlier_count <= max(
        1, MAX_POSITION_OUTLIER_FRACTION * len(labeled_items)
    )


def _shuffle_choices(row_id: str, item: QAItem) -> QAItem:
    """Shuffle the choices. The order depends only on `row_id` and the texts, so it cannot leak the target."""
    correct_texts = {item.choices[ascii_uppercase.index(letter)] for letter in item.references}
    choices = Random(f"choices|{row_id}").sample(sorted(item.choices), len(item.choices))
    choices.sort(key=lambda choice: bool(_OF_THE_ABOVE.search(choice)))  # "None of the above" has to come last
    letters = tuple(letter for letter, choice in zip(ascii_uppercase, choices, strict=False) if choice in correct_texts)
    return replace(item, choices=tuple(choices), references=letters)


def check_gradable(items: Collection[QAItem], match: MatchMode) -> None:
    open_ended = [item for item in items if not item.choices]
    for item in open_ended:
        with add_error_location(item.row.location):
            _check_references(item.references, match)
    long_items = [
        item for item in open_ended if min(map(_count_words, item.references), default=0) > MAX_REFERENCE_WORDS
    ]
    if match == "auto" and len(long_items) > max(1, len(items) / 2):
        raise UserError(
            f"{long_items[0].row.location}: this answer and most others exceed {MAX_REFERENCE_WORDS} words, so "
            "paraphrases would be graded incorrect. Set task.match=judge, or task.match=exact for verbatim answers."
        )


def _check_references(references: Sequence[str], match: MatchMode) -> None:
    if match == "choice":
        raise ValueError("task.match=choice, but the row has no choices. Set task.choices_column")
    for reference in references:
        if match == "numeric" and parse_number(reference) is None:
            raise ValueError(f"the answer '{reference[:60]}' is not one number, as task.match=numeric requires")
        if match == "yes_no" and parse_yes_no(reference) is None:
            raise ValueError(f"the answer '{reference[:60]}' is not yes or no, as task.match=yes_no requires")
        if match == "auto" and is_list_literal(reference):
            raise ValueError(
                f"the answer {reference[:60]} is a list written as text. Set task.answer_type to text if any one "
                "item is correct, or to sequence or set if the whole list is the answer"
            )


def extract_rationale(row: Row, columns: ColumnMapping) -> str:
    """Return the row's reference reasoning, or an empty string."""
    target = row.get(columns.answer or "")
    if isinstance(target, str) and _FINAL_LINE.search(target):
        return _CALCULATOR.sub("", _FINAL_LINE.sub("", target)).strip()
    solution = row.get(SOLUTION_COLUMNS)
    return to_text(solution) if isinstance(solution, str) else ""


def _count_words(text: str) -> int:
    return sum(word.strip(".,;:").isalpha() and len(word) > 1 for word in text.split())


def _parse_nonempty_texts(cell: Any) -> list[str]:
    return list(filter(None, parse_text_list(to_list(cell))))


def has_comma_separated_choices(rows: Iterable[Row], columns: str | Sequence[str] | None) -> bool:
    """Return whether commas separate the choices, which requires the same comma count in every row."""
    cells = [row.get(columns) for row in rows] if isinstance(columns, str) else []
    return len({len(LIST_COMMA.findall(cell)) for cell in cells if isinstance(cell, str)}) == 1


def parse_options(row: Row, columns: str | Sequence[str] | None, *, by_comma: bool) -> Options:
    cell = row.get(columns) if isinstance(columns, str) else [row.get(column) for column in columns or ()]
    if isinstance(cell, str) and cell.startswith(("{'", '{"')):  # a serialized dictionary
        with suppress(ValueError):
            cell = parse_literal(cell)
    if (labeled := _extract_labeled_choices(cell)) is None:
        is_list = isinstance(cell, list | None)
        texts = parse_text_list(cell or []) if is_list else _split_choices(to_text(cell), by_comma)
        labels = to_list(row.get("labels"))  # as in ARC, where some rows number their choices
        if len({label for label in labels if isinstance(label, str)}) != len(texts):
            labels = list(ascii_uppercase + "+")  # "+" detects a 27th choice
        labeled = zip(labels, _strip_labels(texts), strict=False)
    options = {to_text(label).upper(): to_text(text) for label, text in labeled}
    nonempty_count = sum(map(bool, options.values()))
    if nonempty_count == 1 or len(options) > len(ascii_uppercase):
        raise ValueError(
            f"expected 2 to 26 choices, got {nonempty_count}. Use a list, 'red | blue' or 'A) red B) blue'"
        )
    return options if nonempty_count else {}


def _extract_labeled_choices(cell: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return (label, text) pairs if the choices are stored as records, else None."""
    match cell:
        case {"text": list(texts)}:  # as in ARC on the Hub
            return zip(parse_text_list(cell.get("label", list(ascii_uppercase))), texts, strict=False)
        case dict():
            return cell.items()
        case list() if all(isinstance(item, dict) and "text" in item for item in cell):
            lettered = zip(ascii_uppercase, cell, strict=False)
            return [(item.get("label") or letter, item["text"]) for letter, item in lettered]
        case list() if all(isinstance(item, dict) and item.keys() == {"key", "value"} for item in cell):
            return [(item["key"], item["value"]) for item in cell]
    return None


def _split_choices(text: str, by_comma: bool) -> list[str]:
    """Split text into choices: a list literal, labeled items, or items separated by "|", newline, ";" or ","."""
    has_separator = is_list_literal(text) or text.startswith('["') or re.search(r"[|\n]", text)
    texts = split_at_labels(text) or parse_text_list(text if has_separator else text.replace(";", "|"))
    if by_comma and len(texts) == 1:
        return parse_text_list(LIST_COMMA.split(texts[0].removeprefix("[").removesuffix("]")))
    return texts


def _strip_labels(texts: list[str]) -> list[str]:
    """Remove labels such as "A)" if every choice starts with its own letter."""
    stripped = []
    for pattern, text in zip(_CHOICE_LABELS, texts, strict=False):
        label = pattern.match(text)
        if text and (not label or label.end() == len(text)):
            return texts
        stripped.append(text[label.end() :] if label else "")
    return stripped if len(stripped) == len(texts) else texts


def find_choice_indices(target: str, options: Options, choice_key: ChoiceKey) -> set[int]:
    """Return the indices, among the non-blank choices, that `target` can refer to."""
    if choice_key == "auto":
        return find_choice_indices(target, options, "letter") | find_choice_indices(target, options, "text")
    if choice_key == "letter":
        letter = _WORD_BEFORE_LABEL.sub("", target).upper().strip("().")
        indices = [index for index, label in enumerate(options) if label == letter]
    elif choice_key == "text":
        indices = find_matching_choices(target, list(options.values()))
        if not indices and (labeled := _LABELED_TARGET.match(target)):
            text_matches = find_matching_choices(labeled[2], list(options.values()))
            indices = [index for index in text_matches if ascii_uppercase[index] == labeled[1]]
    else:
        indices = [int(target) - (choice_key == "from_1")] if re.fullmatch(r"[0-9]{1,2}", target) else []
    nonempty = [index for index, text in enumerate(options.values()) if text]
    return {nonempty.index(index) for index in indices if index in nonempty}


def infer_choice_key(targets: Sequence[tuple[str, Options]]) -> ChoiceKey:
    """Return the only `choice_key` that resolves every row's target, else "auto"."""
    groups: tuple[list[ChoiceKey], ...] = (["letter", "text"], ["auto"], ["from_0", "from_1"])
    for modes in groups:
        consistent = [
            mode
            for mode in modes
            if all(len(find_choice_indices(target, options, mode)) == 1 for target, options in targets)
        ]
        if consistent:
            return consistent[0] if len(consistent) == 1 else "auto"
    return "auto"
