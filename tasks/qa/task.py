"""Question answering on any dataset: the zero-shot setting of Tree of Thoughts (Yao et al. 2023, arXiv 2305.10601)."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from math import isnan, nan
from pathlib import Path
from random import Random
from string import ascii_uppercase
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt

from tot_bench.core import (
    ChoiceConstraint,
    ErrorRates,
    Example,
    Grade,
    Judge,
    Kind,
    Question,
    Request,
    Simulator,
    UnitInterval,
    UserError,
)
from tot_bench.grading import symbolic
from tot_bench.grading.answer_types import AnswerTypeName, Matcher, is_block
from tot_bench.grading.extraction import format_answer
from tot_bench.grading.normalization import parse_yes_no
from tot_bench.grading.quantities import parse_number
from tot_bench.grading.rules import MatchMode, MatchRules

from ..common.data.loader import add_content_id, add_error_location, read_rows_by_id
from ..common.data.rows import Layout, Row, to_text
from ..common.stepwise import SolutionState, StepwiseTask
from .columns import (
    ANSWER_COLUMNS,
    ID_COLUMNS,
    QUESTION_COLUMNS,
    ColumnMapping,
    check_unused_columns,
    infer_column_names,
    normalize_cells,
)
from .items import ChoiceKey, QAItem, check_gradable, extract_rationale, read_items
from .problem import QAProblem

ERROR_MARKER = "with a slip"
INCORRECT_ANSWER_COUNT = 4  # small, so that incorrect samples sometimes agree


BUILTIN_QUESTIONS_PATH = Path(__file__).with_name("questions.jsonl")
CORRECT_GRADE, INCORRECT_GRADE = Grade(1.0, True), Grade(0.0, False)
JUDGE_LABEL_SCORES = {"correct": 1.0, "incorrect": 0.0}

JUDGE_REMINDER = '\n\nYour last line must be exactly "Verdict: correct" or "Verdict: incorrect".'

_JUDGE_LABEL = re.compile(r"(?:^|[.!] )(?:final )?verdict: ?(correct|incorrect|(?:not|partially) correct)\.?$")

ColumnNames = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str | int) else names)]


class QA(StepwiseTask):
    name: str = "qa"
    data: str | None = None
    split: str | None = None  # of a Hub dataset or a directory
    # At their defaults, these also match the conventional names in columns.py.
    question_column: str = "question"
    answer_column: str | None = "answer"  # None: no targets, so no grades
    id_column: str | None = None
    context_column: ColumnNames | None = None
    choices_column: str | Annotated[list[str], Field(min_length=2, max_length=26)] | None = None
    ignore_columns: ColumnNames | None = None
    group_by: ColumnNames | None = None
    choice_key: ChoiceKey = "auto"
    shuffle_choices: bool | None = None  # None: shuffle only if the correct choice has a fixed position
    # Prompt settings.
    answer_type: AnswerTypeName | None = None  # None: inferred from each reference and its choices
    answer_format: str | None = None
    long_answer: bool = False
    shots: NonNegativeInt = 0
    shots_data: str | None = None
    shots_split: str | None = None
    # Grading settings. No prompt depends on these.
    match: MatchMode = "auto"
    tolerance: UnitInterval = 0  # relative tolerance for numbers

    @property
    def data_source(self) -> str | None:
        """The path or Hub id of the dataset. Tasks that download their file override this."""
        return self.data

    def examples(self) -> Sequence[Example]:
        return self._examples

    def get_source_row(self, example: Example) -> Row:
        """Return the dataset row of `example`. It contains the target, so a search must not see it."""
        return self._items[example.id].row

    def pose(self, question: str) -> Example:
        item = QAItem(Row("the question", {}), super().pose(question).problem.statement)
        problem = self._build_problem(item, long_answer=self.long_answer or not self.answer_format)
        problem.fewshot_examples = self._select_fewshot_examples(item)
        return Example("question", problem)

    def grade(self, example: Example, answer: str) -> Grade:
        if not example.key:
            return Grade(None, None)
        if (is_correct := self._get_cached_match(example, answer)) is None:
            is_correct = any(self._build_matcher(example).matches(answer, reference) for reference in example.key)
        return CORRECT_GRADE if is_correct else INCORRECT_GRADE

    def is_quick_to_grade(self, example: Example, answer: str) -> bool:
        return super().is_quick_to_grade(example, answer) and self._get_cached_match(example, answer) is not None

    def reference(self, example: Example) -> str | None:
        return " | ".join(example.key) if example.key else None

    def format_reference(self, example: Example) -> str | None:
        return format_answer(example.key[0]) if example.key else None

    @property
    def needs_judge(self) -> bool:
        return self.match == "judge"

    async def assess(self, example: Example, answer: str, judge: Judge) -> Grade:
        """Grade by rules, then ask the judge about non-empty free-form answers that the rules reject."""
        if self._get_cached_match(example, answer) is None:
            await symbolic.run_in_worker_thread(partial(self.grade, example, answer))
        grade = self.grade(example, answer)
        if grade.solved is not False or not answer.strip() or _get_problem(example).choices:
            return grade
        statement = example.problem.statement
        prompt = self.templates.fragment("judge", statement=statement, references=example.key, answer=answer)
        constraint = partial(ChoiceConstraint, [f"Verdict: {label}" for label in JUDGE_LABEL_SCORES])
        states = (SolutionState(answer=answer),)
        # NaN marks a first response in another format, which is not yet counted as a judge failure.
        question = Question(Kind.JUDGE, prompt, partial(parse_judge_score, default=nan), states, constraint=constraint)
        (score,) = await judge(question, 1)
        if score is not None and isnan(score):
            (score,) = await judge(replace(question, prompt=prompt + JUDGE_REMINDER, read=parse_judge_score), 1)
        return Grade(score, None if score is None else score == 1)

    def solvable(self, example: Example, state: SolutionState) -> bool | None:
        return None if state.answer is None or self.needs_judge else self.grade(example, state.answer).solved

    def player(self, example: Example, skill: ErrorRates) -> Simulator:
        return QASimulator(example, skill, lambda answer: bool(self._get_cached_match(example, answer)))

    def _get_cached_match(self, example: Example, answer: str) -> bool | None:
        """Return whether `answer` is correct, or None if that requires an uncached math-verify query."""
        problem, references = _get_problem(example), example.key or ()
        if problem.is_single_choice:
            return problem.parse_choice_letter(answer) in references
        results = {self._build_matcher(example).get_cached_match(answer, reference) for reference in references}
        if True in results:
            return True
        return None if None in results else False

    def _build_matcher(self, example: Example) -> Matcher:
        return _get_problem(example).matcher._replace(rules=self._match_rules)

    @cached_property
    def _match_rules(self) -> MatchRules:
        targets = [target for item in self._items.values() if not item.choices for target in item.references]
        return MatchRules.from_targets(targets, self.match, self.tolerance)

    def _build_problem(self, item: QAItem, *, long_answer: bool) -> QAProblem:
        has_block = not (long_answer or self.needs_judge) and any(map(is_block, item.references))
        problem = self.problem(
            item.question,
            QAProblem,
            rules=MatchRules.from_vote_settings(self.match, self.tolerance),
            choices=item.choices,
            answer_format=self.answer_format,
            answer_type=item.answer_type or ("block" if has_block else None),
            long_answer=long_answer,
        )
        assert isinstance(problem, QAProblem)
        return problem

    @cached_property
    def _examples(self) -> list[Example]:
        check_gradable(self._items.values(), self.match)
        examples, digest_counts = [], Counter[str]()
        for row_id, item in self._items.items():
            problem = self._build_problem(item, long_answer=self.long_answer)
            problem.fewshot_examples = self._select_fewshot_examples(item)
            example = Example(row_id, problem, item.references, self._get_groups(item.row))
            has_id = item.row.has(self.id_column or ID_COLUMNS)
            examples.append(example if has_id else add_content_id(example, digest_counts))
        return examples

    def _get_groups(self, row: Row) -> dict[str, str | None]:
        cells = {column: row.get(column) for column in self.group_by or ()}
        with add_error_location(f"{row.location}, task.group_by"):
            return {column: None if cell is None else to_text(cell) for column, cell in cells.items()}

    @cached_property
    def _items(self) -> dict[str, QAItem]:
        source = self.data_source
        if source is None and self.split not in (None, "test"):
            raise UserError(f"task.split={self.split}: the built-in questions have no splits. Set task.data.")
        columns, items = self._read_dataset(source or str(BUILTIN_QUESTIONS_PATH), source and self.split)
        rows, source_name = [item.row for item in items.values()], source or "the built-in questions"
        for column in self.group_by or ():
            if not any(row.has(column) for row in rows):
                available = ", ".join(rows[0].headers.values())
                raise UserError(f"task.group_by: {source_name} has no column '{column}'. It has: {available}.")
        with add_error_location(source_name):
            check_unused_columns(rows, columns, [*(self.ignore_columns or ()), *(self.group_by or ())])
        return items

    def _read_dataset(self, source: str, split: str | None) -> tuple[ColumnMapping, dict[str, QAItem]]:
        question = QUESTION_COLUMNS if self.question_column == QUESTION_COLUMNS[0] else self.question_column
        answer = ANSWER_COLUMNS if self.answer_column == ANSWER_COLUMNS[0] else self.answer_column
        choices = self.choices_column if isinstance(self.choices_column, list) else [self.choices_column]
        required = [question, answer, self.id_column, *(self.context_column or ()), *choices]
        layout = Layout(
            tuple(filter(None, required)),
            self.id_column or ID_COLUMNS,
            names_without_header=partial(infer_column_names, has_answers=bool(answer)),
            settings={question: "task.question_column", answer or "": "task.answer_column"},
        )
        rows = read_rows_by_id(source, layout, split)
        columns = ColumnMapping.from_rows(
            list(rows.values()),
            self.question_column,
            self.answer_column,
            self.context_column,
            self.choices_column,
            self.ignore_columns or (),
        )
        rows = normalize_cells(rows, columns)
        return columns, read_items(rows, columns, self.choice_key, self.shuffle_choices, self.answer_type)

    def _select_fewshot_examples(self, item: QAItem) -> tuple[tuple[str, str], ...]:
        """Return the first `shots` few-shot examples, excluding the question itself."""
        if not self.shots:
            return ()
        others = (shot for question, shot in self._fewshot_examples if question != _normalize_question(item))
        shots = tuple(islice(others, self.shots))
        if len(shots) < self.shots:
            raise UserError(f"task.shots={self.shots}: there are only {len(shots)} other examples to show.")
        return shots

    @cached_property
    def _fewshot_examples(self) -> list[tuple[str, tuple[str, str]]]:
        """(normalized question, (prompt, completion)) pairs, with extras to replace copies of the test question."""
        if self.answer_column is None:
            raise UserError("task.shots requires answers, but task.answer_column is null.")
        source = self.shots_data or self.data_source
        if source is None or (self.shots_data is None and Path(source).expanduser().is_file()):
            raise UserError("task.shots requires examples outside the test set. Set task.shots_data.")
        try:
            columns, items = self._read_dataset(source, self.shots_split or (None if self.shots_data else "train"))
        except UserError as error:
            message = re.sub(r"task\.(data|split)\b", r"task.shots_\1", str(error))
            raise UserError(f"task.shots: {message}") from error
        fewshot_examples = []
        for item in islice(items.values(), 2 * self.shots + 1):
            with add_error_location(item.row.location):
                solution = extract_rationale(item.row, columns)
            attempt = self._build_problem(item, long_answer=self.long_answer).attempt("cot" if solution else "io")
            completion = f"{solution}\n{format_answer(item.references[0])}".lstrip()
            fewshot_examples.append((_normalize_question(item), (attempt.prompt, completion)))
        return fewshot_examples


def _normalize_question(item: QAItem) -> str:
    """Return a key that ignores case, whitespace and the order of the choices."""
    return " ".join(" ".join([item.question, *sorted(item.choices)]).casefold().split())


def parse_judge_score(completion: str, default: float | None = None) -> float | None:
    """Return the score of the verdict that ends `completion`, or `default` if it is in any other format."""
    label = _JUDGE_LABEL.search(re.sub(r"[*_`#]", "", completion).strip().rpartition("\n")[2].strip().lower())
    return JUDGE_LABEL_SCORES.get(label[1], 0.0) if label else default


def _get_problem(example: Example) -> QAProblem:
    assert isinstance(example.problem, QAProblem)
    return example.problem


class QASimulator:
    """Generates placeholder steps. Each has an error with probability `propose_error`, making the answer incorrect."""

    def __init__(self, example: Example, error_rates: ErrorRates, is_correct: Callable[[str], bool]) -> None:
        if not example.key:
            raise UserError("model=sim requires a reference answer, but the question has none. Use a real model.")
        self._problem = _get_problem(example)
        self._error_rates = error_rates
        self._is_correct = is_correct
        self._correct_answer: str = example.key[0]
        candidates = _list_candidate_answers(self._problem, self._correct_answer)
        self._incorrect_answers = [answer for answer in candidates if not is_correct(answer)]
        self._step_count = Random(example.id).randint(2, 3)  #

    def generate_completion(self, request: Request, rng: Random) -> str:
        states: tuple[SolutionState, ...] = request.states
        match request.kind:
            case Kind.IO:  # without reasoning, there is one extra chance of error
                has_error = any(self._sample_step_error(rng) for _ in range(self._step_count + 1))
                return self._sample_answer_line(not has_error, rng)
            case Kind.COT | Kind.CONCLUDE:
                return self._finish_solution(states[0], rng)
            case Kind.SAMPLE:
                return self._simulate_step(states[0], rng)
            case Kind.PROPOSE:
                steps = [self._simulate_step(states[0], rng) for _ in range(self._problem.proposals)]
                return "\n".join(f"Option {number}: {step}" for number, step in enumerate(steps, 1))
            case Kind.REFINE | Kind.AGGREGATE:
                best = next((state for state in states if state.answer and self._is_judged_correct(state, rng)), None)
                if best is None:
                    return self._finish_solution(SolutionState(), rng)
                return "\n".join([*best.steps, f"Answer: {best.answer}"])
            case Kind.VALUE:
                rating = self._sample_rating(states[0], rng)
                return "\n".join(f"{criterion}: {rating}" for criterion in self._problem.rubric or ["Score"])
            case Kind.VOTE:
                accepted = [number for number, state in enumerate(states, 1) if self._is_judged_correct(state, rng)]
                return f"Best choice: {rng.choice(accepted or range(1, len(states) + 1))}"
            case Kind.JUDGE:
                is_correct = self._is_correct(states[0].answer or "") != (rng.random() < self._error_rates.judge_error)
                return f"Verdict: {'correct' if is_correct else 'incorrect'}"
        return "A step went wrong. Check each result before building on it."

    def _simulate_step(self, state: SolutionState, rng: Random) -> str:
        number = len(state.steps) + 1
        return (
            self._finish_solution(state, rng) if number >= self._step_count else self._generate_step_text(number, rng)
        )

    def _finish_solution(self, state: SolutionState, rng: Random) -> str:
        steps = [self._generate_step_text(number, rng) for number in range(len(state.steps) + 1, self._step_count + 1)]
        has_error = any(ERROR_MARKER in step for step in [*state.steps, *steps])
        return "\n".join([*steps, self._sample_answer_line(not has_error, rng)])

    def _generate_step_text(self, number: int, rng: Random) -> str:
        route = rng.randrange(1000)
        outcome = ERROR_MARKER if self._sample_step_error(rng) else "done soundly"
        return f"Simulated part {number}, by route {route}, {outcome}."

    def _sample_answer_line(self, is_correct: bool, rng: Random) -> str:
        if is_correct or not self._incorrect_answers:
            answer = self._correct_answer
            return format_answer(answer if is_block(answer) else " ".join(answer.split()))
        return f"Answer: {rng.choice(self._incorrect_answers)}"

    def _sample_rating(self, state: SolutionState, rng: Random) -> int:
        seems_correct = self._is_judged_correct(state, rng)
        if not self._error_rates.judge_error:
            return 10 if seems_correct else 1
        return rng.choice((8, 9, 10) if seems_correct else (1, 2, 3))

    def _sample_step_error(self, rng: Random) -> bool:
        return rng.random() < self._error_rates.propose_error

    def _is_judged_correct(self, state: SolutionState, rng: Random) -> bool:
        has_error = any(ERROR_MARKER in step for step in state.steps)
        is_correct = self._is_correct(state.answer) if state.answer else not has_error
        return is_correct != (rng.random() < self._error_rates.judge_error)


def _list_candidate_answers(problem: QAProblem, correct_answer: str) -> list[str]:
    """Return answers in the format of `correct_answer`, so that the format check does not reveal correctness."""
    if problem.possible_answers:
        return list(problem.possible_answers)
    if problem.choices:
        return [*ascii_uppercase[: len(problem.choices)], "A, B"]
    if (number := parse_number(correct_answer)) and number.value is not None:
        return [str(round(number.value) + offset) for offset in range(1, INCORRECT_ANSWER_COUNT + 1)]
    if parse_yes_no(correct_answer) is not None:
        return ["yes", "no"]
    return [f"wrong guess {letter}" for letter in "WXYZ"[:INCORRECT_ANSWER_COUNT]]
