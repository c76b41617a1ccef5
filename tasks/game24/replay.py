"""Replay of GPT-4's Game of 24 completions from the authors' logs. Logged selections and grades are never read."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement, groupby
from random import Random
from typing import Any

from tot_bench.core import Completion, Kind, Request

from ..common.paper import LoggedCompletions, LoggedModel, get_logged_solutions
from .problem import (
    FinalExpression,
    PuzzleState,
    extract_remaining_numbers,
    parse_answer,
    parse_moves,
    parse_numbers,
    round_numbers,
    strip_markup,
)
from .rules import TARGET, Numbers

SAMPLES_PER_REQUEST = 20  # in the authors' runs
LOG_PATHS = {
    "io": "logs/game24/gpt-4_0.7_naive_standard_sample_100_start900_end1000.json",
    "cot": "logs/game24/gpt-4_0.7_naive_cot_sample_100_start900_end1000.json",
    "tree": "logs/game24/gpt-4_0.7_propose1_value3_greedy5_start900_end1000.json",
}
UNPARSEABLE_COMPLETION = "(a verdict that the authors' code could not read)"
DISCARDED_COMPLETION = "(a verdict that the authors' code threw away)"
_LABEL_WEIGHTS = {"sure": 20, "likely": 1, "impossible": 0.001, UNPARSEABLE_COMPLETION: 0}
# The log holds the sum of three labels. No two sets of labels have the same sum.
_LABELS_BY_SUM = {
    round(sum(map(_LABEL_WEIGHTS.__getitem__, labels)), 3): labels
    for labels in combinations_with_replacement(_LABEL_WEIGHTS, 3)
}

# Least-squares estimates from the logged totals: the tokens in each of the authors' prompts, and in a value sample
# by the count of remaining numbers (0 for a final answer).
PROMPT_TOKENS = {"propose": 172, "answer": 482, "value": 367, "judge_answer": 304}
VALUE_COMPLETION_TOKENS = {0: 1, 1: 33, 2: 40, 3: 67}
CHARS_PER_TOKEN = 1.515

StepPath = tuple[str, ...]


@dataclass
class Game24Replay(LoggedModel):
    puzzle: Numbers

    def get_logged_completions(self, request: Request) -> LoggedCompletions:
        match request.kind:
            case Kind.IO | Kind.COT:
                return self._get_solutions(request.kind)
            case Kind.PROPOSE:
                return self._get_proposals(request)
            case Kind.VALUE:
                return self._get_value_samples(request)
        return [], (PROMPT_TOKENS["value"], VALUE_COMPLETION_TOKENS[3])

    def _get_solutions(self, style: str) -> LoggedCompletions:
        """Return the logged solutions. Their logged prompt tokens are the sum over several requests."""
        logged, (prompt_total, mean_tokens) = get_logged_solutions(self.read_log(LOG_PATHS[style]), self.log_index)
        prompt_tokens = round(prompt_total * SAMPLES_PER_REQUEST / len(logged))
        solutions = [
            replace(solution, prompt_tokens=prompt_tokens, separate=index % SAMPLES_PER_REQUEST == 0)
            for index, solution in enumerate(logged)
        ]
        return solutions, (prompt_tokens, mean_tokens)

    def _get_proposals(self, request: Request) -> LoggedCompletions:
        """Return the completions logged for this path, then those for other paths to the same numbers."""
        state = request.states[0]
        is_final_expression = isinstance(request.subject, FinalExpression)
        prompt_tokens = PROMPT_TOKENS["answer" if is_final_expression else "propose"]
        paths = [state.lines] if state.lines in self._tree.proposals else []
        if not is_final_expression:  # an expression is specific to its path
            same_state = self._tree.paths_by_state.get(round_numbers(state.numbers), [])
            # Paths with the same moves come first.
            paths += sorted(same_state, key=lambda path: tuple(parse_moves(self.puzzle, path)) != state.moves)
        texts = [text for path in dict.fromkeys(paths) for text in self._tree.proposals[path]]
        texts = texts[state.duplicate_index :] + texts[: state.duplicate_index]
        completions = [Completion(text, prompt_tokens, round(len(text) / CHARS_PER_TOKEN)) for text in texts]
        return completions, (prompt_tokens, 20 * len(state.numbers))

    def _get_value_samples(self, request: Request) -> LoggedCompletions:
        state: PuzzleState = request.states[0]
        subject = round_numbers(state.numbers) if state.left else state.answer
        labels = self._tree.labels_by_path.get(state.lines, self._tree.labels_by_state.get(subject, ()))
        prompt_tokens = PROMPT_TOKENS["judge_answer" if isinstance(request.subject, FinalExpression) else "value"]
        tokens = prompt_tokens, VALUE_COMPLETION_TOKENS[min(len(state.numbers), 3)]
        shuffled = Random(f"{request.seed}|{request.example}|{subject}").sample(labels, len(labels))
        return [Completion(label, *tokens) for label in shuffled], tokens

    @cached_property
    def _tree(self) -> "LoggedTree":
        return LoggedTree(self.puzzle, self.read_log(LOG_PATHS["tree"])[self.log_index]["steps"])


class LoggedTree:
    """One puzzle's BFS log, indexed by path and by remaining numbers."""

    def __init__(self, puzzle: Numbers, steps: Sequence[dict[str, Any]]) -> None:
        self.proposals: dict[StepPath, list[str]] = defaultdict(list)
        self.paths_by_state: dict[Hashable, list[StepPath]] = defaultdict(list)
        self.labels_by_path: dict[StepPath, Sequence[str]] = {}
        self.labels_by_state: dict[Hashable, Sequence[str]] = {}
        for step in steps:
            paths = [tuple(text.split("\n")[:-1]) for text in step["new_ys"]]
            for path, value in zip(paths, step["values"], strict=True):
                if not isinstance(value, float):
                    # The authors' code assigns the integer 0 to a duplicate or to a last step without an answer,
                    # and its cache then returns that 0 for other states with the same numbers.
                    self.labels_by_path.setdefault(path, (DISCARDED_COMPLETION,) * 3)
                    continue
                labels = _LABELS_BY_SUM[round(value, 3)]
                self.labels_by_path.setdefault(path, labels)
                if subject := _get_state_key(path[-1]):
                    self.labels_by_state.setdefault(subject, labels)
            for parent, children in groupby(paths, key=lambda path: path[:-1]):
                lines = [child[-1] for child in children]
                # A path that was in the beam twice was expanded twice, and its completions were logged as one list.
                expansion_count = step["ys"].count("".join(line + "\n" for line in parent))
                size = math.ceil(len(lines) / expansion_count)
                self.proposals[parent] += ["\n".join(lines[i : i + size]) for i in range(0, len(lines), size)]
                subject = _get_state_key(parent[-1]) if parent else round_numbers(puzzle)
                if subject != round_numbers((TARGET,)):
                    self.paths_by_state[subject].append(parent)


def _get_state_key(line: str) -> Hashable:
    left = extract_remaining_numbers(strip_markup(line))
    return parse_answer(line) if left is None else round_numbers(parse_numbers(left))
