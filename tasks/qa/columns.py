"""Map a dataset's columns to question fields, and reject datasets with an unused column that the model may need."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, islice
from statistics import median
from string import ascii_lowercase
from typing import Any

from tot_bench.grading.choices import has_inline_choices

from ..common.data.loader import add_error_location
from ..common.data.number_formats import NumberFormat
from ..common.data.rows import Row, format_messages, normalize_column_name

QUESTION_COLUMNS = ("question", "problem", "question_text", "stem", "query", "prompt", "input", "problem_text")
ANSWER_COLUMNS = (
    "answer", "gold_answer", "final_answer", "correct_answer", "expected_answer", "answer_key", "answers", "correct",
    "correct_option", "ground_truth", "gt", "target", "gold", "answer_index", "label", "answer_number",
    "reward_model.ground_truth", "mc1_targets.labels", "solution",
)  # fmt: skip
ID_COLUMNS = ("id", "qid", "unique_id", "record_id")
CONTEXT_COLUMNS = ("context", "passage", "body", "story", "paragraph", "article", "premise", "scenario")
CHOICE_COLUMNS = (
    "choices", "options", "question.choices", "answer_choices", "answer_options", "possible_answers", "alternatives",
    "endings", "mc1_targets.choices",
)  # fmt: skip
SOLUTION_COLUMNS = ("solution", "rationale", "cot_content", "explanation", "reasoning")

_CHOICE_STEMS = ("", "option", "choice", "opt", "op", "answer", "ans", "alternative", "ending")
_DISTRACTOR_COLUMN = re.compile(r"(?:(?:incorrect|wrong)(?:answer|option|choice)?|distractor)(?:\d+|[a-j]|s)")
# If one of these exists, a column named "answers" contains the choices.
_ANSWER_INDEX_COLUMNS = ("correct", "correct_option", "answer_index", "label")


SAMPLED_ROWS = 200  # rows inspected per column
MIN_PROSE_WORDS = 5

# Columns with these names belong in the prompt, regardless of cell length.
_PROMPT_COLUMNS = frozenset(map(normalize_column_name, (
    *QUESTION_COLUMNS, *CONTEXT_COLUMNS, *CHOICE_COLUMNS, "instruction", "instructions", "inputs", "text", "sentence",
    "statement", "hypothesis", "claim", "setup", "given", "background", "facts", "table", "code", "snippet", "program",
    "document", "documents", "passages", "paragraphs", "contexts", "dialogue", "constraints",
)))  # fmt: skip
_RESULT_COLUMN_PATTERN = (
    "answer|solution|rationale|explan|reasoning|cot$|^cot|response|repl[yi]|samples|^sample|completion|generat|output"
    "|branch|^pred(?!icate)|score|reward|grade|^mc2targets|^labels$"
)
_COMMENT_COLUMN_PATTERN = "^notes?$|comment|remark|^meta"
_METADATA_COLUMN_PATTERN = (
    "^(?:system|source|src|url|link|licen[cs]e|author|citation|reference|title|topic|subject|category|domain|type|level"
    "|difficulty|tag|split|model|recordedby)(?:s|name)?$"
)
_NON_PROMPT_COLUMN = re.compile(f"{_RESULT_COLUMN_PATTERN}|{_COMMENT_COLUMN_PATTERN}|{_METADATA_COLUMN_PATTERN}")
_MEDIA = re.compile(r"(?:image|img|figure|picture|diagram|audio|video)s?(?:\d*|path|file|url)")
_UNIT = re.compile(r"units?")
_FORMULA = re.compile(r"equations?|expression|formula|function|numbers|sequence")
_NUMBERED_COLUMN = re.compile(r"(?P<stem>.+)[0-9a-j]")
_ANSWER_MARKER = re.compile(r"answer|\\boxed|####", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d]{2,}|[一-鿿]")
_QUESTION_TEXT = re.compile(r"[?？。]|(?:\S+\s+){4}\S|^.{40}|\d *[-+*/×] *\d")  # unlike a column name
_SERIALIZED_MESSAGES = re.compile(r"""\[\{["'](?:role|content)["']:""")
_LETTER = re.compile(r"\(?[A-J]\)?")


@dataclass(frozen=True, slots=True)
class ColumnMapping:
    question: str
    answer: str | None
    context: Sequence[str]
    choices: str | Sequence[str] | None  # one column with all choices, or one column per choice
    distractors: Sequence[str]  # incorrect choices, as in GPQA

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Row],
        question: str,
        answer: str | None,
        context: Sequence[str] | None,
        choices: str | Sequence[str] | None,
        ignored: Collection[str],
    ) -> "ColumnMapping":
        """Resolve the column settings. A setting at its default selects the first conventional name in `rows`."""
        ignored_names = set(map(normalize_column_name, ignored))
        names = [name for name in list_column_names(rows) if name not in ignored_names]

        def filter_existing(candidates: Sequence[str]) -> list[str]:
            return [name for name in candidates if normalize_column_name(name) in names]

        def find_first(candidates: Sequence[str]) -> str | None:
            return next(iter(filter_existing(candidates)), None)

        if question == QUESTION_COLUMNS[0]:
            question = find_first(("question.stem", *QUESTION_COLUMNS)) or question
        if answer == ANSWER_COLUMNS[0]:
            present = filter_existing(ANSWER_COLUMNS)
            filled = (name for name in present if any(row.get(name) is not None for row in rows))
            answer = next(filled, None) or find_first(present) or answer
            if (
                answer == "answers"
                and find_first(_ANSWER_INDEX_COLUMNS)
                and not (choices or find_first(CHOICE_COLUMNS))
            ):
                answer, choices = find_first(_ANSWER_INDEX_COLUMNS), "answers"
        used_names = {normalize_column_name(question), normalize_column_name(answer or "")}
        names = [name for name in names if name not in used_names]
        sibling = f"{(answer or '').rpartition('.')[0]}.choices"  # mc2_targets.labels indexes mc2_targets.choices
        choices = choices or find_first((sibling.lstrip("."), *CHOICE_COLUMNS)) or _find_choice_columns(names)
        distractors = [] if choices or not answer else list(filter(_DISTRACTOR_COLUMN.fullmatch, names))
        return cls(question, answer, context or filter_existing(CONTEXT_COLUMNS), choices, distractors)

    @property
    def prompt_columns(self) -> list[str]:
        choices = [self.choices] if isinstance(self.choices, str) else self.choices or []
        return [*self.context, self.question, *choices, *self.distractors]

    @property
    def used_columns(self) -> set[str]:
        return set(map(normalize_column_name, [*self.prompt_columns, self.answer or ""]))


def list_column_names(rows: Sequence[Row]) -> list[str]:
    """Return the union of the rows' column names, which may differ between JSON rows."""
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def infer_column_names(cells: Sequence[str], *, has_answers: bool) -> list[str] | None:
    """Return column names for a headerless row (question, answer) or (question, choices, letter), else None."""
    if len(cells) == 2:
        is_example = has_answers and _QUESTION_TEXT.search(cells[0]) and not cells[1].endswith("?")
        return ["question", "answer"] if is_example else None
    letters = list(ascii_lowercase[: len(cells[1:-1])])
    is_example = 1 < len(letters) <= 10 and cells[-1].lower() in letters and not cells[0].isidentifier()
    return ["question", *letters, "answer"] if is_example else None


def normalize_cells(rows: Mapping[str, Row], columns: ColumnMapping) -> dict[str, Row]:
    """Return the rows with chat messages joined, units labeled, and references written with a decimal point."""
    question, answer = normalize_column_name(columns.question), normalize_column_name(columns.answer or "")
    unit_columns = list(filter(_UNIT.fullmatch, map(normalize_column_name, columns.context)))
    has_free_answers = answer and not columns.choices and not columns.distractors
    number_format = NumberFormat(list(rows.values()), answer)
    normalized = {}
    for key, row in rows.items():
        with add_error_location(row.location):
            cells = {name: f"Give the answer in this unit: {row.text(name)}" for name in unit_columns if row.get(name)}
            if messages := _get_messages(row, question):
                cells[question] = format_messages(messages)
            if has_free_answers and row.delimiter and (reference := number_format.convert_cell(row)) != row.get(answer):
                cells[answer] = reference
        normalized[key] = replace(row, cells={**row.cells, **cells}) if cells else row
    return normalized


def _get_messages(row: Row, column: str) -> list[Any] | None:
    """Return the cell if it is a list of chat messages, as in verl's layout."""
    cell = row.get(column)
    if isinstance(cell, str) and _SERIALIZED_MESSAGES.match(cell):
        cell = row.get_list(column)
    if not (isinstance(cell, list) and cell and all(isinstance(item, dict) and "role" in item for item in cell)):
        return None
    if cell[-1]["role"] == "assistant":
        raise ValueError(f"'{row.get_header(column)}' ends with an assistant message, which may reveal the answer")
    return cell


def _find_choice_columns(names: Collection[str]) -> list[str] | None:
    """Find a series of columns such as option_a, option_b, option_c or choice1, choice2."""
    for stem in _CHOICE_STEMS:
        for suffixes in (ascii_lowercase[:10], range(26), range(1, 27)):
            series = [f"{stem}{suffix}" for suffix in suffixes]
            if series[0] in names and series[1] in names:
                return [name for name in series if name in names]
    return None


def check_unused_columns(rows: Sequence[Row], columns: ColumnMapping, ignored: Collection[str]) -> None:
    """Raise `ValueError` if an unused column may contain choices or part of the question."""
    unused = _list_unused_columns(rows, columns, ignored)
    if columns.distractors and rows[0].has("Incorrect Answer 1"):  # GPQA has about 60 columns of review metadata
        unused = [name for name in unused if name in _PROMPT_COLUMNS or _MEDIA.fullmatch(name)]
    has_no_choices = columns.answer and not columns.choices and not columns.distractors
    if has_no_choices and (candidates := _find_unused_choice_columns(unused, rows[:SAMPLED_ROWS], columns)):
        headers = ", ".join(repr(rows[0].get_header(name)) for name in candidates[:26])
        raise ValueError(
            f"the choices may be in {headers}, which the model would not see. Name their "
            "columns in task.choices_column or, if the questions need none of them, in task.ignore_columns"
        )
    for name in filterfalse(_NON_PROMPT_COLUMN.search, unused):
        nonempty_rows = list(islice((row for row in rows if row.get(name) not in (None, [])), SAMPLED_ROWS))
        if nonempty_rows and (
            _is_part_of_question(name, nonempty_rows, columns)
            or _is_distinguishing_column(name, nonempty_rows, columns)
        ):
            header = nonempty_rows[0].get_header(name)
            value = header if re.fullmatch(r"[\w.-]+", header, re.ASCII) else f"\"'{header}'\""  # for a shell and Hydra
            raise ValueError(
                f"the questions may need the column '{header}', which the model would not see. To show it as text, "
                f"set task.context_column={value}. If they do not need it, set task.ignore_columns={value}"
            )


def _list_unused_columns(rows: Sequence[Row], columns: ColumnMapping, ignored: Collection[str]) -> list[str]:
    """Return the unused columns and nested fields. A parent counts as used if any of its fields is used or ignored."""
    skipped = columns.used_columns | set(map(normalize_column_name, [*ignored, *ID_COLUMNS]))
    nested = {name for name, cell in rows[0].cells.items() if isinstance(cell, dict)}
    used_parents = tuple(nested & skipped)
    skipped |= {name for name in nested if any(other.startswith(name) for other in skipped)}  # partially used
    return [
        name for name in list_column_names(rows) if name and name not in skipped and not name.startswith(used_parents)
    ]


def _find_unused_choice_columns(unused: Sequence[str], rows: Sequence[Row], columns: ColumnMapping) -> list[str]:
    """Find columns that the targets refer to by letter, by position or by text."""
    targets = [str(row.get(columns.answer or "")).strip() for row in rows]
    unused = [name for name in unused if name not in _PROMPT_COLUMNS]
    others = list(filterfalse(_NON_PROMPT_COLUMN.search, unused))
    if not any(has_inline_choices(str(row.get(columns.question))) for row in rows):
        if all(map(_LETTER.fullmatch, targets)) and (candidates := _find_choices_by_letter(unused, rows)):
            return candidates
        are_digits = all(len(target) == 1 and target.isdecimal() for target in targets)
        if are_digits and (candidates := _find_choices_by_position(others, rows, targets)):
            return candidates
    return _find_choices_by_text(others, rows, targets)


def _find_choices_by_letter(unused: Sequence[str], rows: Sequence[Row]) -> list[str]:
    if series := _find_numbered_columns([name for name in unused if name.endswith(("a", "b", "c", "d"))]):
        return series
    texts = [name for name in unused if not _NON_PROMPT_COLUMN.search(name.replace("answer", ""))]
    texts = [name for name in texts if any(row.get(name) is not None for row in rows)]
    has_separator = any(re.search(r"[|;,\n]", str(row.get(name))) for name in texts for row in rows)
    return texts if len(texts) > 1 or has_separator else []


def _find_choices_by_position(unused: Sequence[str], rows: Sequence[Row], targets: Sequence[str]) -> list[str]:
    """Find a column series or a list column with distinct texts, at least as many as the largest target."""
    for names in [_find_numbered_columns(unused), *([name] for name in unused)]:
        lists = [[item for name in names for item in _flatten_cell(row.get(name))] for row in rows]
        are_choices = min(map(len, lists)) >= max(2, *map(int, targets)) and not any(map(_has_duplicates, lists))
        if are_choices and not any(_ANSWER_MARKER.search(item) for items in lists for item in items):
            return names
    return []


def _find_choices_by_text(unused: Sequence[str], rows: Sequence[Row], targets: Sequence[str]) -> list[str]:
    """Find columns that together contain every row's target."""
    matching_columns: set[str] = set()
    for row, target in zip(rows, targets, strict=True):
        if not (names := [name for name in unused if target in _flatten_cell(row.get(name))]):
            return []
        matching_columns.update(names)
    for name in matching_columns:
        cells = [_flatten_cell(row.get(name)) for row in rows]
        duplicates_targets = cells == [[target] for target in targets]
        if duplicates_targets or any(map(_has_duplicates, cells)):  # recorded answers repeat; choices do not
            return []
    return [name for name in unused if name in matching_columns]


def _has_duplicates(items: Sequence[str]) -> bool:
    return len(set(items)) < len(items)


def _find_numbered_columns(names: Sequence[str]) -> list[str]:
    """Return the first series of names that differ only in their last character, such as sol1 and sol2."""
    by_stem = defaultdict(list)
    for name in names:
        if match := _NUMBERED_COLUMN.fullmatch(name):
            by_stem[match["stem"]].append(name)
    return next((series for series in by_stem.values() if len(series) > 1), [])


def _is_part_of_question(name: str, rows: Sequence[Row], columns: ColumnMapping) -> bool:
    """Return whether a column adds content and has a prompt-like name, is mentioned by the questions, or is prose."""
    if _MEDIA.fullmatch(name) or _UNIT.fullmatch(name):
        return True
    new_rows = [row for row in rows if _has_new_content(row, name, columns)]
    if len(new_rows) <= len(rows) / 2:
        return False
    texts = [_join_cell_texts(row.get(name)) for row in new_rows]
    prompts = [_get_prompt_text(row, columns) for row in new_rows]
    if isinstance(rows[0].get(name), list) and all(map(_ANSWER_MARKER.search, texts)):
        return False  # recorded completions
    if name in _PROMPT_COLUMNS:
        return True
    if _FORMULA.fullmatch(name) and _compute_match_fraction(r"\d", prompts) < 0.5:
        return True  # if the question has numbers (SVAMP), the formula is its solution
    mention = rf"(?i)\b(?:the|this|these|following|given) {re.escape(name)}\b"
    is_mentioned = _compute_match_fraction(mention, prompts) > 0.5
    return is_mentioned or median(len(_WORD.findall(text[:500])) for text in texts) >= MIN_PROSE_WORDS


def _compute_match_fraction(pattern: str, texts: Sequence[str]) -> float:
    return sum(re.search(pattern, text) is not None for text in texts) / len(texts)


def _has_new_content(row: Row, name: str, columns: ColumnMapping) -> bool:
    """Return False if the cell duplicates the prompt text or contains the question."""
    items, prompt_text = _flatten_cell(row.get(name)), _get_prompt_text(row, columns)
    question = _join_cell_texts(row.get(columns.question))
    return not all(item in prompt_text for item in items) and question not in " ".join(items)


def _is_distinguishing_column(name: str, rows: Sequence[Row], columns: ColumnMapping) -> bool:
    """Return whether rows repeat a question ("Is it prime?") with different targets that this column determines."""
    if name.endswith(("id", "idx", "index")):
        return False
    prompts = [_get_prompt_text(row, columns) for row in rows]
    targets = [_join_cell_texts(row.get(columns.answer or "")) for row in rows]
    cells = [_join_cell_texts(row.get(name)) for row in rows]
    is_determined = _count_distinct(prompts, cells) == _count_distinct(prompts, cells, targets)
    prompt_count = len(set(prompts))
    return 2 * prompt_count < len(rows) and prompt_count < _count_distinct(prompts, targets) and is_determined


def _count_distinct(*columns: Sequence[str]) -> int:
    return len(set(zip(*columns, strict=True)))


def _get_prompt_text(row: Row, columns: ColumnMapping) -> str:
    return _join_cell_texts([row.get(name) for name in columns.prompt_columns])


def _join_cell_texts(cell: Any) -> str:
    return " ".join(_flatten_cell(cell))


def _flatten_cell(cell: Any) -> list[str]:
    """Return the scalar values of an arbitrarily nested cell as text."""
    items, pending = [], [cell]
    while pending:
        item = pending.pop()
        if isinstance(item, list | dict):
            pending += reversed(list(item.values()) if isinstance(item, dict) else item)
        elif isinstance(item, str | int | float):
            items.append(str(item).strip())
    return items
