"""The mini crossword problem (clues only, no answers), its board, and the parsers for its completions."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple, Self

from tot_bench.core import ChoiceConstraint, Kind, Problem, Prompts, Question, Step
from tot_bench.core.parsing import parse_label
from tot_bench.core.problem import Steps, Style

SIZE = 5
BLANK = "_"
CELLS = {f"h{row + 1}": slice(row * SIZE, (row + 1) * SIZE) for row in range(SIZE)} | {
    f"v{column + 1}": slice(column, None, SIZE) for column in range(SIZE)
}
SLOTS = tuple(CELLS)
ROWS, COLUMNS = SLOTS[:SIZE], SLOTS[SIZE:]

CONFIDENCE = {"certain": 1.0, "high": 0.5, "medium": 0.2, "low": 0.1}
LABEL_VALUES = {"sure": 1.0, "maybe": 0.5, "impossible": 0.0}
NO_WORDS = "none"

_VALUE_LABELS: dict[float | None, str] = {None: "unreadable"} | {value: label for label, value in LABEL_VALUES.items()}
_MAX_LINE_CHARS = 400
_MARKUP = re.compile(r"[*`\"“”#]")
_SLOT = re.compile(
    r"(?:\W*|\d{1,2}[.)]\s*)"  # a list marker
    r"(?P<slot>[hv]\s?[1-5]|[1-5][ -]?(?:across|down)|(?:across|down|row|column) [1-5])\b(?P<rest>.*)"
)
_CONFIDENCE_LABEL = re.compile(
    rf"\(\s?(?:confidence:? )?({'|'.join(CONFIDENCE)})\b|[\s,:|–-]({'|'.join(CONFIDENCE)})\W*$"
)
_STANDALONE_CONFIDENCE_LABEL = re.compile(rf"\W*(?:confidence:? )?({'|'.join(CONFIDENCE)})\W*")
_PARENTHETICAL = re.compile(r"\([^()]*\)")
_WORD = re.compile(r"(?:^|[:=>|–—]| - )[\s.):-]*((?:[a-z] ){2,}[a-z]|[a-z]+)[\s.,;:|–-]*$")
_ROW_NAME = re.compile(r"^(?:h[1-5]|row [1-5]|[1-5])\s?[.):]|^(?:output|answer|grid):")
_ROW = re.compile(r"(?:[a-z_?.] ){2,}[a-z_?.]{1,2}|[a-z_]{5}")


class Move(NamedTuple):
    slot: str
    word: str  # uppercase

    def __str__(self) -> str:
        return f"{self.slot}. {self.word}"


@dataclass(frozen=True, slots=True)
class Board:
    """A grid and its moves. The class and field names are part of the stored `data_hash`: do not rename them."""

    letters: str = BLANK * SIZE**2  # row by row
    moves: tuple[Move, ...] = ()  # for a complete solution, the words listed before its grid
    filled: frozenset[str] = frozenset()  # slots whose word was entered and not overwritten
    changed: frozenset[str] = frozenset()  # slots that lost a letter to a crossing word
    attempt: tuple[str, ...] = ()  # the rows of a complete solution as written, of any length

    @classmethod
    def from_rows(cls, rows: Sequence[str], moves: Sequence[Move] = ()) -> Self:
        """Build the board of a complete solution, truncating long rows and padding short or missing ones."""
        rows = (*rows, *[""] * SIZE)[:SIZE]
        return cls("".join(row[:SIZE].ljust(SIZE, BLANK) for row in rows), tuple(moves), attempt=rows)

    def __getitem__(self, slot: str) -> str:
        return self.letters[CELLS[slot]]

    @property
    def rows(self) -> list[str]:
        return [self[slot] for slot in ROWS]

    @property
    def open_slots(self) -> list[str]:
        return [slot for slot in SLOTS if slot not in self.filled]

    @property
    def slots_to_evaluate(self) -> list[str]:
        """The slots with at least two letters. Nearly any clue has an answer that matches a single letter."""
        return [slot for slot in SLOTS if count_filled_letters(self[slot]) >= 2]

    def apply_move(self, move: Move) -> "Board":
        """Return a new board with the move's five-letter word written over its slot."""
        cells = list(self.letters)
        cells[CELLS[move.slot]] = move.word
        letters = "".join(cells)
        overwritten = set()
        if not matches_pattern(move.word, self[move.slot]):
            overwritten = {slot for slot in SLOTS if not matches_pattern(letters[CELLS[slot]], self[slot])}
        filled = (self.filled - overwritten) | {move.slot}
        return Board(letters, (*self.moves, move), filled, (self.changed | overwritten) - filled)


class Entry(NamedTuple):
    """A clue and its current letters on a board: the subject of a value request."""

    slot: str
    clue: str
    pattern: str


class CrosswordProblem(Problem[Board]):
    def __init__(
        self, clues: Sequence[str], prompts: Prompts, *, max_steps: int, overwrite: bool, verify: bool
    ) -> None:
        self.clues = dict(zip(SLOTS, clues, strict=True))
        self.overwrite = overwrite
        statement = prompts.fragment("statement", clues=self.clues)
        super().__init__(statement, Board(), prompts, max_depth=max_steps, verify=verify)

    def describe(self, state: Board) -> str:
        grid = "\n".join(" ".join(row) for row in state.rows)
        return grid + "\n" + ", ".join(f"{slot} {state[slot]}" for slot in SLOTS)

    def is_finished(self, state: Board) -> bool:
        if state.attempt or len(state.filled) == len(SLOTS):
            return True
        return self.verify and not self.overwrite and BLANK not in state.letters

    def answer(self, state: Board) -> str | None:
        return " ".join(state.rows) if count_filled_letters(state.letters) else None

    def identity(self, state: Board) -> Hashable:
        return state.letters if self.verify else state

    def check(self, state: Board) -> float | None:
        """Return 0 for a malformed grid, else None: confirming a grid would require the target."""
        return 0.0 if _describe_row_length_errors(state) else None

    def feedback(self, state: Board) -> str | None:
        errors = _describe_row_length_errors(state) + [
            f"{slot} was given as {word}, but the grid reads {state[slot]} there."
            for slot, word in dict(state.moves).items()
            if word != state[slot]
        ]
        if not state.attempt and (incomplete := [slot for slot in SLOTS if BLANK in state[slot]]):
            errors.append(f"Letters are missing in {', '.join(incomplete)}.")
        return " ".join(errors) or None

    def aggregate_values(self, value_samples: Sequence[Sequence[float | None]]) -> float | None:
        """Return the geometric mean over the clues, so that one impossible clue makes the value 0."""
        parsed = [[value for value in samples if value is not None] for samples in value_samples]
        means = [fmean(samples) for samples in parsed if samples]
        if not means:
            return None
        return geometric_mean(means) if all(means) else 0.0

    def attempt(self, style: Style) -> Question[Board]:
        prompt = self.prompts.render(style, statement=self.statement, clues=self.clues)
        return Question(Kind(style), prompt, parse_solution)

    def propose(self, state: Board) -> Question[Steps[Board]]:
        prompt = self.prompts.render("propose", **self._get_template_variables(state))
        return Question(Kind.PROPOSE, prompt, partial(self._parse_proposal, state), (state,), parse_by_line=True)

    def sample(self, state: Board) -> Question[Steps[Board]]:
        prompt = self.prompts.render("sample", **self._get_template_variables(state))
        return Question(Kind.SAMPLE, prompt, partial(self._parse_sample, state), (state,))

    def value(self, state: Board) -> list[Question[float]]:
        """Build one value prompt per clue. Boards with the same letters for a clue share its samples."""
        constraint = partial(ChoiceConstraint, list(LABEL_VALUES))
        questions = []
        for slot in state.slots_to_evaluate:
            entry = Entry(slot, self.clues[slot], state[slot])
            prompt = self.prompts.render("value", clue=entry.clue, pattern=entry.pattern)
            questions.append(Question(Kind.VALUE, prompt, parse_value, (state,), entry, constraint))
        return questions

    def _get_template_variables(self, state: Board) -> dict[str, Any]:
        entries = {slot: Entry(slot, clue, state[slot])._asdict() for slot, clue in self.clues.items()}
        return {
            "rows": state.rows,
            "unfilled": [entries[slot] for slot in state.open_slots if slot not in state.changed],
            "filled": [entries[slot] for slot in SLOTS if slot in state.filled],
            "changed": [entries[slot] for slot in SLOTS if slot in state.changed],
        }

    def _parse_proposal(self, state: Board, completion: str) -> Steps[Board] | None:
        proposals = parse_proposals(completion)
        return None if proposals is None else [self._build_step(state, *proposal) for proposal in proposals]

    def _parse_sample(self, state: Board, completion: str) -> Steps[Board] | None:
        steps = self._parse_proposal(state, completion)
        return steps and steps[-1:]

    def _build_step(self, state: Board, move: Move, confidence: float) -> Step[Board] | None:
        pattern = BLANK * SIZE if self.overwrite else state[move.slot]
        return Step(state.apply_move(move), str(move), confidence) if matches_pattern(move.word, pattern) else None


def _describe_row_length_errors(state: Board) -> list[str]:
    return [
        f"{slot} has {count_filled_letters(row)} letters, not {SIZE}."
        for slot, row in zip(ROWS, state.attempt, strict=False)
        if count_filled_letters(row) != SIZE
    ]


def matches_pattern(word: str, pattern: str) -> bool:
    """Return whether `word` has the length of `pattern` and all its non-blank letters."""
    return len(word) == len(pattern) and all(old in (BLANK, new) for new, old in zip(word, pattern, strict=True))


def count_filled_letters(pattern: str) -> int:
    return len(pattern) - pattern.count(BLANK)


def parse_proposals(completion: str) -> list[tuple[Move, float]] | None:
    """Return each proposed move with its confidence ("low" by default), or None if unparseable."""
    lines = _merge_confidence_lines(_normalize_lines(completion))
    proposals = [proposal for line in lines if (proposal := _parse_proposal_line(line))]
    return proposals if proposals or NO_WORDS in (line.strip(" .") for line in lines) else None


def parse_solution(completion: str) -> Board | None:
    """Parse the last grid in `completion`, or else the words given for the rows. Return None if there are none."""
    lines = _normalize_lines(completion)
    words = dict(proposal[0] for line in lines if (proposal := _parse_proposal_line(line)))
    grids = [rows[-SIZE:] for rows in _iter_grids(lines)]
    rows = max(reversed(grids), key=len, default=[])  # the last grid with the most rows
    if len(rows) < sum(slot in words for slot in ROWS):
        rows = [words.get(slot, "") for slot in ROWS]
    return Board.from_rows(rows, [Move(*entry) for entry in words.items()]) if rows else None


def parse_value(completion: str) -> float | None:
    return LABEL_VALUES.get(parse_label(completion, LABEL_VALUES) or "")


def format_value_samples(values: Sequence[float | None]) -> str:
    """Format values as labels, such as "sure ×2, maybe". A value that matches no label is shown as a number."""
    counts = Counter(_VALUE_LABELS.get(value) or f"{value:.2f}" for value in values)
    return ", ".join(label if count == 1 else f"{label} ×{count}" for label, count in counts.most_common())


def _normalize_lines(completion: str) -> list[str]:
    return [" ".join(_MARKUP.sub("", line[:_MAX_LINE_CHARS]).lower().split()) for line in completion.splitlines()]


def _merge_confidence_lines(lines: list[str]) -> list[str]:
    """Append each line that holds only a confidence label to the preceding line."""
    merged: list[str] = []
    for line in lines:
        match = _STANDALONE_CONFIDENCE_LABEL.fullmatch(line)
        if match and merged and not _CONFIDENCE_LABEL.search(merged[-1]):
            merged[-1] += f" ({match[1]})"
        else:
            merged.append(line)
    return merged


def _parse_proposal_line(line: str) -> tuple[Move, float] | None:
    if not (entry := _SLOT.fullmatch(line)):
        return None
    direction = "h" if re.search("h|across|row", entry["slot"]) else "v"
    number = re.sub(r"\D", "", entry["slot"])
    text, confidence = entry["rest"], "low"
    if label := _CONFIDENCE_LABEL.search(text):
        text, confidence = text[: label.start()], label[1] or label[2]
    if not (word := _WORD.search(_PARENTHETICAL.sub("", text))):
        return None
    return Move(direction + number, word[1].replace(" ", "").upper()), CONFIDENCE[confidence]


def _iter_grids(lines: list[str]) -> Iterator[list[str]]:
    """Yield each sequence of two or more rows of letters, skipping blank lines and table separators within it."""
    rows: list[str] = []
    for line in [*lines, "the end"]:
        cells = " ".join(re.sub(r"[|,\[\]']", " ", _ROW_NAME.sub("", line)).split())
        if _ROW.fullmatch(cells):
            rows.append(re.sub(r"[?.]", BLANK, cells.replace(" ", "")).upper())
        elif cells.strip("-+:= ") or len(rows) >= SIZE:
            if len(rows) > 1:
                yield rows
            rows = []
