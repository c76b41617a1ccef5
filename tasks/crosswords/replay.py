"""Replay of GPT-4's crossword completions from the authors' logs. Logged grades and targets are never read.

The DFS logs hold only confidence sums and label counts, so completions consistent with them are reconstructed.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import product
from operator import add
from random import Random
from typing import Any

from tot_bench.core import Completion, Kind, Request

from ..common.paper import LoggedCompletions, LoggedModel, get_logged_solutions
from .problem import CONFIDENCE, LABEL_VALUES, NO_WORDS, Board, Entry, Move, count_filled_letters

SOLUTION_LOG_PATHS = {
    "io": "logs/crosswords/gpt-4_0.7_naive_standard_sample_10_start0_end20.json",
    "cot": "logs/crosswords/gpt-4_0.7_naive_cot_sample_10_start0_end20.json",
}
SEARCH_LOG_PATHS = {
    "pruned": "logs/crosswords/infoss_dfs_prune.json",
    "unpruned": "logs/crosswords/infoss_dfs_no_prune.json",
}
PRUNED_PROPOSALS_PATH = "logs/crosswords/env_cache.json"
RECONSTRUCTED = "(reconstructed from the logs)"
UNPARSEABLE_COMPLETION = "(a verdict that the authors' code could not read)"
SAMPLE_COUNT = 8  # per proposal request
LOGGED_DEPTH = 9  # the authors' search stopped at this depth

# The DFS logs have no token counts. These prompt and completion tokens are estimated from the authors' prompts.
ESTIMATED_TOKENS = {"propose": (280, 80), "value": (800, 110)}
DEFAULT_ESTIMATED_TOKENS = (800, 160)

BoardKey = tuple[str, frozenset[str]]  # the letters and the filled slots, which determine a proposal prompt
ClueKey = tuple[str, str]  # a clue and its pattern, which determine a value prompt


@dataclass
class CrosswordReplay(LoggedModel):
    clues: Mapping[str, str]
    run: str

    def get_logged_completions(self, request: Request) -> LoggedCompletions:
        if request.kind in SOLUTION_LOG_PATHS:
            return get_logged_solutions(self.read_log(SOLUTION_LOG_PATHS[request.kind]), self.log_index)
        texts = []
        if request.kind == Kind.PROPOSE:
            texts = self._get_proposals(request.states[0])
        elif request.kind == Kind.VALUE:
            entry = request.get_subject_as(Entry)
            label = self._value_labels.get((entry.clue, entry.pattern))
            texts = [label] if label else []
        tokens = ESTIMATED_TOKENS.get(request.kind, DEFAULT_ESTIMATED_TOKENS)
        return [Completion(f"{RECONSTRUCTED}\n{text}", *tokens) for text in texts], tokens

    def _get_proposals(self, board: Board) -> list[str]:
        """Return the completions for this exact board, or else for a board with the same letters."""
        same_letters = (sums for (letters, _), sums in self._confidence_sums.items() if letters == board.letters)
        sums = self._confidence_sums.get((board.letters, board.filled))
        sums = next(same_letters, None) if sums is None else sums
        return [] if sums is None else infer_proposals(sums)

    @cached_property
    def _confidence_sums(self) -> dict[BoardKey, Mapping[str, float]]:
        """The summed confidence of each proposed word, by board."""
        if self.run == "unpruned":
            return self._infer_sums_from_visits()
        return {
            _parse_board_key(rendered): sums
            for rendered, sums in self.read_log(PRUNED_PROPOSALS_PATH).items()
            if all(f"{slot}. {clue}: " in rendered for slot, clue in self.clues.items())
        }

    def _infer_sums_from_visits(self) -> dict[BoardKey, Mapping[str, float]]:
        """Infer sums from the visited words, the only ones logged. Equal confidences preserve the visit order."""
        # The last board was never expanded.
        children: dict[tuple[str, ...], list[str]] = {(): []}
        children |= {tuple(visit["actions"]): [] for visit in self._visits[:-1] if len(visit["actions"]) < LOGGED_DEPTH}
        for visit in self._visits:
            children[tuple(visit["actions"][:-1])].append(visit["actions"][-1])
        # The node budget truncated some lists, so the longest is kept where paths reach the same board.
        paths = sorted(children, key=lambda path: len(children[path]))
        always_high = CONFIDENCE["high"] * SAMPLE_COUNT
        boards = [(_build_board(path), children[path]) for path in paths]
        return {(board.letters, board.filled): dict.fromkeys(words, always_high) for board, words in boards}

    @cached_property
    def _value_labels(self) -> dict[ClueKey, str]:
        """The labels by clue and pattern, the key of the authors' cache."""
        counts = {_build_board(visit["actions"]).letters: visit["count"] for visit in self._visits}
        boards = [(self._list_clue_patterns(Board(letters)), count) for letters, count in counts.items()]
        penalties = {question: count_filled_letters(question[1]) for questions, _ in boards for question in questions}
        return infer_value_labels(boards, penalties)

    def _list_clue_patterns(self, board: Board) -> list[ClueKey]:
        return [(self.clues[slot], board[slot]) for slot in board.slots_to_evaluate]

    @cached_property
    def _visits(self) -> list[dict[str, Any]]:
        return list(self.read_log(SEARCH_LOG_PATHS[self.run])[self.log_index])


def _build_board(actions: Sequence[str]) -> Board:
    return reduce(Board.apply_move, (Move(action[:2], action[4:].upper()) for action in actions), Board())


def _parse_board_key(rendered: str) -> BoardKey:
    """Parse a board as rendered in the authors' prompt."""
    filled = re.findall(r"^([hv]\d)\. ", rendered.partition("\nFilled:")[2], re.MULTILINE)
    return "".join(rendered.splitlines()[1:6]), frozenset(filled)


def infer_proposals(sums: Mapping[str, float]) -> list[str]:
    """Build eight completions whose confidences add up to `sums`, with words first appearing in its order."""
    texts: list[list[str]] = [[] for _ in range(SAMPLE_COUNT)]
    first = SAMPLE_COUNT
    for word, total in reversed(list(sums.items())):
        labels = _index_labels_by_sum()[total]
        first = min(first, SAMPLE_COUNT - len(labels))
        for index, label in enumerate(labels, first):
            texts[index].insert(0, f"{word} ({label})")
    return ["\n".join(lines) or NO_WORDS for lines in texts[first:] + texts[:first]]


@cache
def _index_labels_by_sum() -> dict[float, tuple[str, ...]]:
    """Map each sum to the most uniform labels that give it exactly: float error broke the authors' ties."""
    sequences = [labels for length in range(1, SAMPLE_COUNT + 1) for labels in product(CONFIDENCE, repeat=length)]
    sequences.sort(key=lambda labels: (-len(set(labels)), len(labels)))
    return {reduce(add, map(CONFIDENCE.__getitem__, labels)): labels for labels in sequences}


def infer_value_labels(
    boards: Sequence[tuple[Sequence[ClueKey], Mapping[str, int]]], penalties: Mapping[ClueKey, int]
) -> dict[ClueKey, str]:
    """Assign one label per question so that each board's questions give its logged label counts.

    Where the counts allow several assignments, lower labels go to the questions with the highest `penalties`.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import dok_array

    values = LABEL_VALUES | {UNPARSEABLE_COMPLETION: 0.5}
    variables = {choice: column for column, choice in enumerate(product(penalties, values))}
    equations = [(Counter((question, label) for label in values), 1) for question in penalties] + [
        (Counter((question, label) for question in questions), counts[label])
        for questions, counts in boards
        for label in LABEL_VALUES
    ]
    matrix = dok_array((len(equations), len(variables)))
    for row, (terms, _) in enumerate(equations):
        for choice, count in terms.items():
            matrix[row, variables[choice]] = count
    totals = [total for _, total in equations]
    tie_breaker = Random(0)  # makes the optimum unique across solver versions
    costs = [values[label] * penalties[question] + tie_breaker.random() / 10 for question, label in variables]
    solution = milp(
        costs,
        integrality=[1] * len(costs),
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(matrix.tocsr(), totals, totals),
        options={"mip_rel_gap": 0},
    )
    assert solution.x is not None, "the logs are checked by hash, and have a solution"
    return {question: label for (question, label), column in variables.items() if solution.x[column] > 0.5}
