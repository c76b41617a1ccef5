"""The mini crosswords task: its dataset, grader, diagnosis and simulator."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import eq
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from tot_bench.core import Drawing, ErrorRates, Example, Grade, Kind, Request, Simulator, UserError

from ..common.data import Layout, Row, add_error_location, load, parse_text_list
from ..common.paper import PaperTask
from .problem import (
    BLANK,
    CELLS,
    COLUMNS,
    CONFIDENCE,
    NO_WORDS,
    ROWS,
    SIZE,
    SLOTS,
    Board,
    CrosswordProblem,
    Entry,
    Move,
    count_filled_letters,
    format_value_samples,
    matches_pattern,
)
from .replay import SEARCH_LOG_PATHS, CrosswordReplay

LAYOUT = Layout((("clues", "h1"),), positional=("clues", "rows"))  # the paper's file has unnamed pairs

_GRID_COLUMNS = ("rows", "grid", "board", "solution", "answer", "answers", "words")
_SLOT_LABEL = re.compile(r"([hv][1-5])[.:)] ?", re.IGNORECASE)
_LENGTH = re.compile(r"\(([1-9])\)$")

PUZZLES_PATH = Path(__file__).with_name("puzzles.jsonl")
SPLITS = {"test": slice(20), "dev": slice(20, None), "all": slice(None)}
PAPER_GAMES = range(0, 100, 5)

Puzzle = tuple[Sequence[str], Sequence[str]]  # ten clues, five rows


class Crosswords(PaperTask):
    prompt_file: ClassVar[str] = "src/tot/prompts/crosswords.py"

    name: str = "crosswords"
    split: Literal["test", "dev", "all", "paper"] = "test"
    data: str | None = None
    max_steps: PositiveInt = 9
    overwrite: bool = False

    def examples(self) -> Sequence[Example]:
        if self.data is not None:
            return load(self.data, LAYOUT, lambda row: self.build_example("", *parse_crossword_row(row)))
        if self.split == "paper":
            return [self.build_example(f"paper-{game}", *puzzle) for game, puzzle in self._load_paper_puzzles().items()]
        numbered = list(enumerate(_load_builtin_puzzles()))[SPLITS[self.split]]
        return [self.build_example(f"mini-{number}", *puzzle) for number, puzzle in numbered]

    def build_example(self, name: str, clues: Sequence[str], rows: Sequence[str] | None = None) -> Example:
        """Build an example from across then down `clues`. Without the solution `rows`, it is not graded."""
        problem = CrosswordProblem(
            parse_clues(clues), self.templates, max_steps=self.max_steps, overwrite=self.overwrite, verify=self.verify
        )
        return Example(name, problem, key=rows and Board.from_rows(rows))

    def pose(self, question: str) -> Example:
        """Parse ten clues, separated by newlines or "|"."""
        with add_error_location("question"):
            return self.build_example("question", parse_text_list(question))

    def grade(self, example: Example, answer: str) -> Grade:
        """Score the answer by the fraction of the ten words that are correct."""
        if (target := example.key) is None:
            return Grade(None, None, {"letter": None, "word": None})
        board = Board.from_rows(answer.upper().split())
        letter = sum(map(eq, board.letters, target.letters)) / SIZE**2
        word = sum(board[slot] == target[slot] for slot in SLOTS) / len(SLOTS)
        return Grade(word, word == 1, {"letter": letter, "word": word})

    def reference(self, example: Example) -> str | None:
        return " ".join(example.key.rows) if example.key else None

    def solvable(self, example: Example, state: Board) -> bool | None:
        if example.key is None:
            return None
        if example.problem.is_finished(state):
            return bool(state.letters == example.key.letters)
        if matches_pattern(example.key.letters, state.letters):
            return True
        return None if self.overwrite else False  # an incorrect letter may still be overwritten

    def count_solvable_moves(self, example: Example, state: Board) -> int | None:
        if example.key is None or self.overwrite:
            return None
        if not self.solvable(example, state):
            return 0
        successors = (state.apply_move(Move(slot, example.key[slot])) for slot in state.open_slots)
        return len({example.problem.identity(board) for board in successors} - {example.problem.identity(state)})

    def find_first_unsolvable_step(self, example: Example, state: Board) -> int | None:
        if example.key is None or self.solvable(example, state) is not False:
            return None
        return next((step for step, (slot, word) in enumerate(state.moves, 1) if word != example.key[slot]), None)

    def draw(self, example: Example, state: Board, value_samples: Sequence[Sequence[float | None]]) -> Drawing:
        """Render the grid with its latest word highlighted, and each clue with its value samples."""
        assert isinstance(example.problem, CrosswordProblem)
        clues, evaluated = example.problem.clues, state.slots_to_evaluate
        latest = state.moves[-1].slot if state.moves and not state.attempt else None
        formatted = [format_value_samples(samples) for samples in value_samples]
        labels = dict(zip(evaluated, formatted, strict=True)) if len(evaluated) == len(formatted) else {}
        # Most nodes are never evaluated. Listing only their own clue keeps the results small.
        slots = [latest] if latest and not labels else clues
        return Drawing(
            grid=[row.replace(BLANK, " ") for row in state.rows],
            marked=range(SIZE**2)[CELLS[latest]] if latest else (),
            table=[(slot, state[slot], clues[slot], labels.get(slot, "")) for slot in slots],
        )

    def player(self, example: Example, error_rates: ErrorRates) -> Simulator:
        if example.key is None:
            raise UserError("The simulator requires the crossword's answer. Use a live model.")
        return CrosswordSimulator(example.key, _load_vocabulary(), error_rates)

    def create_replay_model(self, example: Example, run: str | None) -> CrosswordReplay:
        if run is not None and run not in SEARCH_LOG_PATHS:
            raise UserError(f"model.run must be {' or '.join(SEARCH_LOG_PATHS)} for crosswords, got {run!r}.")
        assert isinstance(example.problem, CrosswordProblem)
        clues = example.problem.clues
        for index, (logged, _) in enumerate(self._load_paper_puzzles().values()):
            if list(clues.values()) == logged:  # all ten, because two pairs of games share a first clue
                return CrosswordReplay(self.read_paper_log, index, clues, run or "pruned")
        raise UserError(f"The paper's logs do not contain the crossword {example.id}. Use task.split=paper.")

    def get_default_replay_run(self, *, is_pruning_disabled: bool) -> str | None:
        """Select the unpruned log when pruning is disabled: the pruned log would overstate such a search."""
        return "unpruned" if is_pruning_disabled else None

    def _load_paper_puzzles(self) -> dict[int, Puzzle]:
        games = self.read_paper_log("src/tot/data/crosswords/mini0505.json")
        return {game: (games[game][0], Board("".join(games[game][1])).rows) for game in PAPER_GAMES}


@cache
def _load_builtin_puzzles() -> list[Puzzle]:
    lines = PUZZLES_PATH.read_text(encoding="utf-8").splitlines()
    return [(row["clues"], row["rows"]) for row in map(json.loads, lines)]


@cache
def _load_vocabulary() -> list[str]:
    return sorted({Board.from_rows(rows)[slot] for _, rows in _load_builtin_puzzles() for slot in SLOTS})


def parse_crossword_row(row: Row) -> tuple[list[str], list[str] | None]:
    """Return the row's clues, and its solution rows if it has any."""
    clues = parse_text_list(row.get("clues") or []) if row.has("clues") else [row.text(slot) for slot in SLOTS]
    grids = {name: parse_grid(row.get(name) or []) for name in _GRID_COLUMNS if row.has(name)}
    rows = next(iter(grids.values()), None)
    if any(grid != rows for grid in grids.values()):
        raise ValueError(f"the columns {' and '.join(grids)} disagree")
    return clues, rows


def parse_clues(texts: Sequence[str]) -> list[str]:
    """Return the clues in slot order. The input is five across then five down, unless labeled as in "v1. Fruit"."""
    clues = [" ".join(text.split()) for text in texts if text.strip()]
    if len(clues) != len(SLOTS):
        raise ValueError(f"a crossword must have ten clues, five across and then five down, got {len(clues)}")
    by_slot = {}
    for slot, clue in zip(SLOTS, clues, strict=True):
        label = _SLOT_LABEL.match(clue)
        by_slot[label[1].lower() if label else slot] = clue[label.end() :] if label else clue
    for slot in SLOTS:
        if not by_slot.get(slot):
            raise ValueError(f"a crossword needs a clue for {slot}")
        if (length := _LENGTH.search(by_slot[slot])) and int(length[1]) != SIZE:
            raise ValueError(f"the clue for {slot} specifies {length[1]} letters, but words must have {SIZE}")
    return [by_slot[slot] for slot in SLOTS]


def parse_grid(value: Any) -> list[str]:
    """Parse a solution from five rows, 25 letters, or ten words that agree where they cross."""
    cells = value if isinstance(value, list) else [value]
    words = re.findall(r"[^\s,;/]+", " ".join(word for cell in cells for word in parse_text_list(cell)).upper())
    if len(words) in (1, SIZE**2):
        words = re.findall(f".{{1,{SIZE}}}", "".join(words))
    if len(words) not in (SIZE, len(SLOTS)) or not all(re.fullmatch("[A-Z]{5}", word) for word in words):
        raise ValueError("a crossword's answer must be five rows of five letters from A to Z, or all ten words")
    board = Board.from_rows(words)
    for slot, word in zip(SLOTS, words, strict=False):
        if word != board[slot]:
            raise ValueError(f"the answer to {slot} is {word}, but the grid reads {board[slot]} there")
    return board.rows


LETTERS = "EEEAAAIIOOUTTNNSSRRLDHCMPG"
# Sampling weights of the confidence labels, from "certain" to "low".
CORRECT_WEIGHTS, DECOY_WEIGHTS, GUESS_WEIGHTS = (3, 4, 2, 1), (1, 3, 4, 2), (0, 0, 1, 3)
CONSISTENCY = 0.7  # the fraction of value samples that reuse a pattern's fixed random number


@dataclass(frozen=True, slots=True)
class ClueState:
    """The simulator's latent state for one clue."""

    word: str
    letters_needed: int  # to recall the word; 0 unless the clue is obscure
    decoy: str | None

    def can_recall(self, pattern: str) -> bool:
        return matches_pattern(self.word, pattern) and count_filled_letters(pattern) >= self.letters_needed


class CrosswordSimulator:
    """A simulator whose errors are correlated across samples, as a language model's are.

    For each seed, a clue is obscure with probability `propose_error`: its word is recalled only once enough correct
    letters are on the board. Independently and with the same probability, a clue has a decoy (a plausible wrong word).
    """

    def __init__(self, target: Board, vocabulary: Sequence[str], error_rates: ErrorRates) -> None:
        self._target = target
        self._vocabulary = vocabulary
        self._error_rates = error_rates
        self._get_clue_state = cache(self._sample_clue_state)

    def generate_completion(self, request: Request, rng: Random) -> str:
        seed = f"{request.seed}|{request.example}"
        board: Board = request.states[0] if request.states else Board()
        match request.kind:
            case Kind.PROPOSE | Kind.SAMPLE:
                lines = self._sample_proposals(seed, board, rng)
                if request.kind == Kind.SAMPLE:
                    lines = rng.sample(lines, len(lines))[:1]
                return "\n".join(lines) or NO_WORDS
            case Kind.VALUE:
                entry = request.get_subject_as(Entry)
                return self._sample_value_label(seed, entry.slot, entry.pattern, rng)
            case Kind.VOTE:
                return f"Best choice: {self._choose_best_index(request.states, rng) + 1}"
            case Kind.REFLECT:
                incorrect = [slot for slot in SLOTS if not matches_pattern(self._target[slot], board[slot])]
                slot = rng.choice(incorrect if incorrect and rng.random() >= self._error_rates.judge_error else SLOTS)
                return f"{board[slot]} does not suit {slot}. Try another word there."
            case Kind.AGGREGATE:
                board = request.states[self._choose_best_index(request.states, rng)]
        return self._simulate_solution(seed, board, rng, with_steps=request.kind != Kind.IO)

    def _sample_clue_state(self, seed: str, slot: str) -> ClueState:
        rng, word, error = Random(f"{seed}|{slot}"), self._target[slot], self._error_rates.propose_error
        letters_needed = rng.randint(2, SIZE + 1) if rng.random() < error else 0
        # Half of all decoys share two letters with the correct word, so they match some crossing words.
        hint = _mask_letters(word, rng.sample(range(SIZE), rng.choice([0, 2])))
        decoy = self._sample_incorrect_word(word, hint, rng) if rng.random() < error else None
        return ClueState(word, letters_needed, decoy)

    def _sample_incorrect_word(self, correct: str, pattern: str, rng: Random) -> str | None:
        """Sample a vocabulary word that matches `pattern`, or else random letters. Return None if it is correct."""
        words = self._vocabulary
        for index, letter in enumerate(pattern):  # much faster than `matches_pattern` on each word
            if letter != BLANK:
                words = [word for word in words if word[index] == letter]
        words = [word for word in words if word != correct]
        word = rng.choice(words) if words else "".join(rng.choice(LETTERS) if c == BLANK else c for c in pattern)
        return None if word == correct else word

    def _sample_candidates(self, seed: str, slot: str, pattern: str, rng: Random) -> list[tuple[str, Sequence[int]]]:
        """Sample the words proposed for `slot`, each with the weights of its confidence labels."""
        clue, error = self._get_clue_state(seed, slot), self._error_rates.propose_error
        words: list[tuple[str, Sequence[int]]] = []
        # A known word is sometimes proposed even when it conflicts with the letters on the board.
        is_recalled = clue.can_recall(pattern) or (not clue.letters_needed and rng.random() < error)
        if is_recalled and rng.random() >= error:
            words.append((clue.word, DECOY_WEIGHTS if clue.letters_needed else CORRECT_WEIGHTS))
        if clue.decoy and rng.random() < (0.8 if matches_pattern(clue.decoy, pattern) else error):
            words.append((clue.decoy, DECOY_WEIGHTS))
        if not clue.can_recall(pattern) and rng.random() < error:
            shared_rng = Random(f"{seed}|{slot}|{pattern}|{rng.randrange(2)}")
            if guess := self._sample_incorrect_word(clue.word, pattern, shared_rng):
                words.append((guess, GUESS_WEIGHTS))
        return words

    def _sample_proposals(self, seed: str, board: Board, rng: Random) -> list[str]:
        return [
            f"{Move(slot, word)} ({rng.choices(list(CONFIDENCE), weights)[0]})"
            for slot in board.open_slots
            for word, weights in self._sample_candidates(seed, slot, board[slot], rng)
        ]

    def _sample_value_label(self, seed: str, slot: str, pattern: str, rng: Random) -> str:
        clue, error = self._get_clue_state(seed, slot), self._error_rates.judge_error
        uniform_sample = (Random(f"{seed}|{slot}|{pattern}") if rng.random() < CONSISTENCY else rng).random()
        if clue.can_recall(pattern):
            return _select_label(uniform_sample, impossible=error / 10, maybe=error)
        if matches_pattern(clue.word, pattern):  # correct but not recalled: more letters make rejection likelier
            return _select_label(uniform_sample, impossible=error * count_filled_letters(pattern) / 3, maybe=4 * error)
        if clue.decoy and matches_pattern(clue.decoy, pattern):
            return "sure" if uniform_sample < 4 * error else "impossible"
        return "maybe" if uniform_sample < error * (1 + pattern.count(BLANK)) else "impossible"

    def _choose_best_index(self, boards: Sequence[Board], rng: Random) -> int:
        if rng.random() < self._error_rates.judge_error:
            return rng.randrange(len(boards))
        scores = [
            sum(1 if a == b else -2 for a, b in zip(board.letters, self._target.letters, strict=True) if a != BLANK)
            for board in boards
        ]
        return scores.index(max(scores))

    def _simulate_solution(self, seed: str, previous: Board, rng: Random, *, with_steps: bool) -> str:
        """Answer the rows one by one, using the correct letters of the `previous` solution and of the columns."""
        words = {}
        correct = [index for index, letter in enumerate(previous.letters) if letter == self._target.letters[index]]
        hints = Board(_mask_letters(self._target.letters, correct))
        for slot in COLUMNS + ROWS if with_steps else ROWS:
            candidates = self._sample_candidates(seed, slot, hints[slot], rng)
            fallback = previous[slot] if BLANK not in previous[slot] else rng.choice(self._vocabulary)
            words[slot] = rng.choice(candidates)[0] if candidates else fallback
            if slot in COLUMNS and words[slot] == self._target[slot] and rng.random() < 0.5:
                hints = hints.apply_move(Move(slot, words[slot]))
        steps = [str(Move(slot, words[slot])) for slot in SLOTS if with_steps]
        return "\n".join([*steps, "Grid:", *(" ".join(words[slot]) for slot in ROWS)])


def _select_label(uniform_sample: float, *, impossible: float, maybe: float) -> str:
    """Map a uniform sample to a label, given the cumulative thresholds of the two lower labels."""
    if uniform_sample < impossible:
        return "impossible"
    return "maybe" if uniform_sample < maybe else "sure"


def _mask_letters(letters: str, visible_indices: Sequence[int]) -> str:
    return "".join(letter if index in visible_indices else BLANK for index, letter in enumerate(letters))
