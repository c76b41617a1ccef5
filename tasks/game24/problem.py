"""The Game of 24 problem, with and without a verifier, and the parsers for its steps and answers."""

import math
import re
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

from tot_bench.core import ChoiceConstraint, Kind, Problem, Prompts, Question, Step
from tot_bench.core.parsing import parse_label, strip_reasoning
from tot_bench.core.problem import Steps, Style

from .rules import (
    Move,
    Number,
    Numbers,
    apply_move,
    build_expression,
    find_answer_error,
    format_numbers,
    list_nonnegative_moves,
    simplify_number,
)

LABEL_VALUES = {"sure": 1.0, "likely": 0.05, "impossible": 0.00005}  # the paper's 20, 1 and 0.001, scaled to [0, 1]
NO_STEPS = "No step is possible."
MAX_LINES = 200
MAX_LINE_CHARS = 2_000

_CHARACTER_TRANSLATIONS = str.maketrans(
    dict.fromkeys("×✕✖·⋅∗＊", "*")
    | dict.fromkeys("÷∕⁄", "/")
    | dict.fromkeys("−–—‑", "-")
    | dict.fromkeys("[{（", "(")
    | dict.fromkeys("]}）", ")")
    | dict.fromkeys("≈→＝", "=")
    | dict.fromkeys("$`~&_\t\u00a0\u202f\u2009", " ")
    | {"＋": "+"}
)
_FRACTION = re.compile(r"\\[dtc]?frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_WRAPPER = re.compile(r"\\(?:boxed|text|textbf|mathbf|mathrm)\{([^{}]*)\}")
_COMMAND = re.compile(r"\\([a-zA-Z]+|.)")
_COMMANDS = {"times": "*", "cdot": "*", "ast": "*", "*": "*", "div": "/", "approx": "=", "{": "(", "}": ")"}
_POWER = re.compile(r"(?<=[\d)]) ?\*\* ?(?=\(*\d)")
_TIMES = re.compile(r"(?<=[\d)]) ?[xX] ?(?=[\d(])")
_BULLET = re.compile(
    r"^(?:[-*•>#|] ?(?= )| )*(?:(?:step|option) ?\d{1,2}[.:)]?|\d{1,2}[.)](?= [^-+*/=]| -\d))? *", re.I
)

_NUMBER = r"-?\d{1,9}(?:\.\d{1,20})?(?:/\d{1,9})?"
_OPERAND = re.compile(rf"[( ]*({_NUMBER})[) ]*")
_ARITHMETIC = re.compile(r"[-+*/^%!()\d. ]+")
_OPERATION = re.compile(r"[\d)!] ?[-+*/^%]{1,2} ?[-(\d]")
# The step format in the prompts. Most lines match it, and this fast path parses them several times as fast.
_CANONICAL_STEP = re.compile(r"(\d{1,9}) ([-+*/]) (\d{1,9}) = [-\d/]{1,30} \(left:(?: [-\d/]{1,30}){1,9}\)")
_REMAINING_NUMBERS = re.compile(r"\b(?:left|remaining)(?: numbers)?(?: ?:| (?=[-\d]))[ (]*([^)]*)", re.IGNORECASE)
_ANSWER = re.compile(r"\b(?:answer|solution)\b", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"(?:final )?answer ?:", re.IGNORECASE)
_IMPLIED_PRODUCT = re.compile(r"(?<=[\d)])(?=\()|(?<=\))(?=\d)|(?<=\)) (?=\()")


@dataclass(frozen=True, slots=True)
class PuzzleState:
    left: str  # the remaining numbers; without `verify`, as the model wrote them
    lines: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()  # only with `verify`
    answer: str | None = None
    finished: bool = False
    duplicate_index: int = 0  # the number of identical earlier lines in its completion

    @property
    def numbers(self) -> Numbers:
        return self.moves[-1].left if self.moves else parse_numbers(self.left)


@dataclass(frozen=True, slots=True)
class FinalExpression:
    """The subject of a request to write or evaluate the final expression rather than a step."""


class PuzzleProblem(Problem[PuzzleState]):
    """The base class of the verified and the unverified protocol."""

    def __init__(self, puzzle: Numbers, target: int, prompts: Prompts, *, proposals: int, literal: bool) -> None:
        statement = prompts.fragment("statement", numbers=format_numbers(puzzle), target=target)
        depth = len(puzzle) - 1 if self.verify else len(puzzle)  # unverified, the answer is an extra step
        super().__init__(statement, PuzzleState(format_numbers(puzzle)), prompts, max_depth=depth, verify=self.verify)
        self.puzzle = puzzle
        self.target = target
        self.proposals = proposals
        self.literal = literal

    def describe(self, state: PuzzleState) -> str:
        return "\n".join(state.lines) or f"(left: {state.left})"

    def is_finished(self, state: PuzzleState) -> bool:
        return state.finished

    def answer(self, state: PuzzleState) -> str | None:
        return state.answer

    def canonical(self, answer: str) -> str:
        return answer.replace(" ", "")

    def is_solved_by(self, answer: str | None) -> bool:
        return find_answer_error(self.puzzle, answer or "", self.target) is None

    def aggregate_values(self, value_samples: Sequence[Sequence[float | None]]) -> float | None:
        """Return the mean value. As in the paper, an unparseable sample counts as 0 unless all are unparseable."""
        values = [value for samples in value_samples for value in samples if value is not None]
        return math.fsum(values) / len(value_samples[0]) if values else None

    def attempt(self, style: Style) -> Question[PuzzleState]:
        constraint = partial(self._build_solution_constraint, ()) if style == "cot" else None
        prompt = self._render(style, numbers=self.root.left)
        return Question(Kind(style), prompt, self.parse_solution, (self.root,), constraint=constraint)

    def propose(self, state: PuzzleState) -> Question[Steps[PuzzleState]]:
        return self._build_step_question(Kind.PROPOSE, state, self.proposals)

    def sample(self, state: PuzzleState) -> Question[Steps[PuzzleState]]:
        return self._build_step_question(Kind.SAMPLE, state, 1)

    def value(self, state: PuzzleState) -> Sequence[Question[float]]:
        prompt = self._render("value", numbers=state.left)
        constraint = partial(ChoiceConstraint, list(LABEL_VALUES))
        return [Question(Kind.VALUE, prompt, parse_value, (state,), constraint=constraint)]

    def one_word_value(self, state: PuzzleState) -> Sequence[Question[float]]:
        if not state.left:
            return super().one_word_value(state)
        (question,) = self.value(state)
        return [replace(question, prompt=self._render("value_in_one_word", numbers=state.left))]

    def parse_solution(self, completion: str) -> PuzzleState | None:
        lines = split_plain_lines(completion)
        steps = tuple(line for line in lines if is_step(line) and not has_answer_label(line))
        answer = parse_answer(completion)
        if not (steps or answer or any(map(has_answer_label, lines))):
            return None
        return PuzzleState("", (*steps, f"Answer: {answer or 'none'}"), answer=answer, finished=True)

    @abstractmethod
    def parse_steps(self, state: PuzzleState, completion: str) -> Steps[PuzzleState] | None: ...

    def _render(self, name: str, **variables: Any) -> str:
        return self.prompts.render(name, target=self.target, **variables)

    def _build_step_question(
        self, kind: Kind, state: PuzzleState, count: int, scope: str = ""
    ) -> Question[Steps[PuzzleState]]:
        def parse(completion: str) -> Steps[PuzzleState] | None:
            steps = self.parse_steps(state, completion)
            return steps[:1] if steps and kind == Kind.SAMPLE else steps

        def build_constraint() -> ChoiceConstraint:
            moves = list_nonnegative_moves(state.numbers[: len(self.puzzle)])
            return ChoiceConstraint([move.line for move in moves] or [NO_STEPS], num_choices=count)

        prompt = self._render(kind, numbers=state.left, count=count)
        by_line = kind == Kind.PROPOSE
        return Question(kind, prompt, parse, (state,), constraint=build_constraint, scope=scope, parse_by_line=by_line)

    def _build_solution_constraint(self, moves: tuple[Move, ...]) -> ChoiceConstraint:
        """Constrain a chain of thought to legal moves, one step at a time, as a tree search is constrained."""
        numbers = moves[-1].left if moves else self.puzzle
        if len(numbers) == 1:
            return ChoiceConstraint([self.format_answer_line(moves)])
        by_line = {move.line: move for move in list_nonnegative_moves(numbers)}
        return ChoiceConstraint(
            list(by_line), get_next_constraint=lambda line: self._build_solution_constraint((*moves, by_line[line]))
        )

    def format_answer_line(self, moves: Sequence[Move]) -> str:
        return f"Answer: {build_expression(self.puzzle, moves)} = {moves[-1].result}" if moves else "Answer: none"

    def format_solution(self, moves: Sequence[Move]) -> str:
        return "\n".join([*(move.line for move in moves), self.format_answer_line(moves)])


class VerifiedPuzzleProblem(PuzzleProblem):
    """A verifier rejects illegal steps, recomputes results, merges equal states and builds the answer."""

    verify = True

    def identity(self, state: PuzzleState) -> Hashable:
        return state.left

    def check(self, state: PuzzleState) -> float | None:
        if not state.finished:
            return None
        return float(state.numbers == (self.target,) if state.moves else self.is_solved_by(state.answer))

    def feedback(self, state: PuzzleState) -> str | None:
        if not state.finished:
            return None
        return find_answer_error(self.puzzle, state.answer, self.target) if state.answer else "No expression was given."

    def parse_steps(self, state: PuzzleState, completion: str) -> Steps[PuzzleState] | None:
        numbers = state.numbers
        moves = [parse_move(line, numbers) for line in split_plain_lines(completion) if is_step(line)]
        return [self._build_step(state, move) if move else None for move in moves] or None

    def parse_solution(self, completion: str) -> PuzzleState | None:
        """Parse a solution. If its steps reach the target, build the answer from them, as for a tree path."""
        state = super().parse_solution(completion)
        if state is None or self.is_solved_by(state.answer):
            return state
        moves = parse_moves(self.puzzle, state.lines[:-1])
        if not moves or moves[-1].left != (self.target,):
            return state
        answer = build_expression(self.puzzle, moves)
        return PuzzleState("", (*state.lines[:-1], f"Answer: {answer}"), answer=answer, finished=True)

    def _build_step(self, state: PuzzleState, move: Move) -> Step[PuzzleState]:
        line, moves, finished = move.line, (*state.moves, move), len(move.left) == 1
        answer = build_expression(self.puzzle, moves) if finished else None
        return Step(PuzzleState(format_numbers(move.left), (*state.lines, line), moves, answer, finished), line)


class UnverifiedPuzzleProblem(PuzzleProblem):
    """The paper's protocol: the model tracks the remaining numbers, then writes and evaluates the answer.

    `literal` parses as the authors' code does: every line of a completion is a thought, including prose and blank
    lines, and a fourth step that is not an answer may still be submitted.
    """

    verify = False

    def identity(self, state: PuzzleState) -> Hashable:
        return state.lines

    def value(self, state: PuzzleState) -> Sequence[Question[float]]:
        if state.left:
            return super().value(state)
        claim = f"{state.answer} = {self.target}" if state.answer else state.lines[-1]
        prompt = self._render("judge_answer", numbers=self.root.left, answer=claim)
        constraint = partial(ChoiceConstraint, ["sure", "impossible"])
        return [Question(Kind.VALUE, prompt, parse_value, (state,), FinalExpression(), constraint)]

    def parse_steps(self, state: PuzzleState, completion: str) -> Steps[PuzzleState] | None:
        if self.literal:
            lines = completion.split("\n")
            return [self._build_step(state, line, lines[:i].count(line)) for i, line in enumerate(lines[:MAX_LINES])]
        if state.left == str(self.target):
            answer = parse_answer(completion)
            return [self._build_step(state, f"Answer: {answer} = {self.target}")] if answer else None
        steps = [
            self._build_step(state, line) if extract_remaining_numbers(line) else None
            for line in split_plain_lines(completion)
            if is_step(line)
        ]
        return steps if steps or len(state.numbers) < 2 else None

    def _build_step_question(
        self, kind: Kind, state: PuzzleState, count: int, scope: str = ""
    ) -> Question[Steps[PuzzleState]]:
        if state.left != str(self.target):
            # Two paths to the same numbers are distinct states here, so each is sampled independently.
            scope = f"{state.duplicate_index}|{self.describe(state)}"
            return super()._build_step_question(kind, state, count, scope)

        def build_constraint() -> ChoiceConstraint:
            return ChoiceConstraint([self.format_answer_line(parse_moves(self.puzzle, state.lines))])

        prompt = self._render("answer", numbers=self.root.left, steps=self.describe(state))
        return Question(kind, prompt, partial(self.parse_steps, state), (state,), FinalExpression(), build_constraint)

    def _build_step(self, state: PuzzleState, line: str, duplicate_index: int = 0) -> Step[PuzzleState]:
        lines, text = (*state.lines, line), strip_markup(line)
        left = extract_remaining_numbers(text) if text else state.left
        answer = parse_answer(line) if left is None and has_answer_label(text) else None
        finished = len(lines) == self.max_depth if self.literal else answer is not None
        child = PuzzleState(left or "", lines, answer=answer, finished=finished, duplicate_index=duplicate_index)
        return Step(child, line)


def strip_markup(line: str) -> str:
    """Remove Markdown, LaTeX and list markers from `line`, and convert typographic operators to ASCII."""
    if _CANONICAL_STEP.fullmatch(line):
        return line
    line = line[:MAX_LINE_CHARS]
    if "\\" in line:
        line = line.replace("\\boxed", " answer: \\boxed")
        for _ in range(6):  # innermost first; four numbers cannot nest deeper
            line = _WRAPPER.sub(r" \1 ", _FRACTION.sub(_format_division, line))
        line = _COMMAND.sub(lambda command: _COMMANDS.get(command[1], " "), line)
    line = _POWER.sub(" ^ ", " ".join(line.translate(_CHARACTER_TRANSLATIONS).split()))
    line = line.replace("**", " ").replace("->", "=")
    return _BULLET.sub("", _TIMES.sub(" * ", " ".join(line.split())))


def _format_division(fraction: re.Match[str]) -> str:
    numerator, denominator = (part if part.isdigit() else f"({part})" for part in map(str.strip, fraction.groups()))
    return f"({numerator}/{denominator})"


def split_plain_lines(completion: str) -> list[str]:
    return [strip_markup(line) for line in strip_reasoning(completion).splitlines() if line.strip()]


def is_step(line: str) -> bool:
    """Return whether a line without markup has the form of a step, legal or not."""
    return bool(_OPERATION.search(line)) and (
        "=" in line or bool(_ARITHMETIC.fullmatch(line)) or extract_remaining_numbers(line) is not None
    )


def extract_remaining_numbers(line: str) -> str | None:
    """Return the text of the "left: ..." clause in a line without markup, or None."""
    match = _REMAINING_NUMBERS.search(line)
    return " ".join(match[1].replace(",", " ").split()).rstrip(".") if match else None


def parse_numbers(text: str) -> Numbers:
    numbers = map(_parse_number, re.findall(_NUMBER, text))
    return tuple(sorted(number for number in numbers if number is not None))


def round_numbers(numbers: Numbers) -> tuple[float, ...]:
    """Round to two decimals for comparison, because models often write 8/3 as 2.67."""
    return tuple(round(float(number), 2) for number in numbers)


def _parse_number(text: str) -> Number | None:
    try:
        return int(text) if text.isdigit() else simplify_number(Fraction(text))
    except (ValueError, ZeroDivisionError):
        return None


@lru_cache(maxsize=50_000)
def parse_move(line: str, numbers: Numbers) -> Move | None:
    """Return the legal move in a line without markup, or None. The stated result and remainder are ignored."""
    if match := _CANONICAL_STEP.fullmatch(line):
        return apply_move(numbers, int(match[1]), match[2], int(match[3]))
    for span in _ARITHMETIC.findall(line):
        if _OPERATION.search(span):
            return next(_iter_candidate_moves(span.strip(" ."), numbers), None)
    return None


def _iter_candidate_moves(operation: str, numbers: Numbers) -> Iterator[Move]:
    # A slash may divide or be part of a fraction, so try every operator, space-delimited ones first.
    indices = [index for index, char in enumerate(operation) if char in "+-*/" and index]
    for index in sorted(indices, key=lambda index: operation[index - 1] != " ")[:8]:
        a, b = _resolve_operand(operation[:index], numbers), _resolve_operand(operation[index + 1 :], numbers)
        if a is not None and b is not None and (move := apply_move(numbers, a, operation[index], b)):
            yield move


def _resolve_operand(text: str, numbers: Numbers) -> Number | None:
    """Parse an operand, resolving a rounded decimal to its exact value in `numbers` (2.67 to 8/3)."""
    match = _OPERAND.fullmatch(text.replace(" / ", "/"))
    value = _parse_number(match[1]) if match else None
    if match is None or value is None or value in numbers or "." not in match[1]:
        return value
    tolerance = Fraction(1, 10 ** len(match[1].partition(".")[2]))
    return next((number for number in numbers if abs(Fraction(number - value)) < tolerance), None)


def parse_moves(puzzle: Numbers, lines: Sequence[str]) -> list[Move]:
    """Parse `lines` as consecutive moves, stopping at the first illegal one."""
    moves: list[Move] = []
    for line in lines:
        if (move := parse_move(strip_markup(line), moves[-1].left if moves else puzzle)) is None:
            break
        moves.append(move)
    return moves


def parse_value(completion: str) -> float | None:
    return LABEL_VALUES.get(parse_label(completion, LABEL_VALUES) or "")


def has_answer_label(line: str) -> bool:
    return bool(_ANSWER.search(line))


def parse_answer(completion: str) -> str | None:
    """Return the last expression labeled as the answer, or else the last one with the most operands."""
    lines = split_plain_lines(completion)
    lines = [line for line in lines if line.strip("() ") and extract_remaining_numbers(line) is None]
    expressions = [_extract_expression(line) for line in lines]
    partial_answer = None
    for index, line in reversed(list(enumerate(lines))):
        if not has_answer_label(line):
            continue
        is_last = index == len(lines) - 1
        # "Answer:" may label the next line, but "Solution:" may also introduce the first step.
        following = "" if is_last or _count_operands(expressions[index + 1]) <= 2 else expressions[index + 1]
        if labeled := expressions[index] or following:
            if _count_operands(labeled) >= 4 or _ANSWER_LABEL.match(line):
                return labeled
            partial_answer = partial_answer or labeled  # "This solution works: 30 - 6 = 24" overrides no answer
        elif is_last and line.lower().startswith("answer:") and not line.endswith(":"):
            return None
    longest = max(reversed(expressions), key=lambda expression: min(_count_operands(expression), 4), default="")
    return partial_answer or longest or None


def _extract_expression(line: str) -> str:
    """Return the arithmetic span with the most operands: the first in "(10 - 4) * 4 = 6 * 4 = 24"."""
    spans = [part for span in _ARITHMETIC.findall(line) for part in span.split(". ")]
    spans = [_IMPLIED_PRODUCT.sub(" * ", span.strip()) for span in spans]
    expression = max((span for span in spans if _OPERATION.search(span)), key=_count_operands, default="")
    expression = expression.lstrip(" .*!)").rstrip(" .*!(-")
    # Drop an unmatched parenthesis that encloses the sentence or the entire equation.
    unclosed_count = expression.count("(") - expression.count(")")
    if unclosed_count == 1 and expression.startswith("(") and line.count("(") == line.count(")"):
        return expression[1:].strip()
    return expression


def _count_operands(expression: str) -> int:
    return len(re.findall(r"\d+", expression))
