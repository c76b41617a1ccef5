"""Conformance checks for a task, without a model: tot-bench check task=NAME [--config-dir DIR]."""

import argparse
import asyncio
import gc
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from .config.compose import instantiate_component
from .core import Example, Kind, Problem, Prompts, Question, Step, Task, UserError
from .core.request import STEP_KINDS
from .results.schema import EPISODE_SCHEMA
from .runner.invocation import ParsedArguments
from .runner.self_check import SelfCheck, format_rows

__all__ = ["Finding", "check_task"]

T = TypeVar("T")

MAX_CHECKED_EXAMPLES = 3  #
MAX_CHECKED_STATES = 8  # per example

# Inputs that commonly break parsers and graders. Blank completions never reach a parser.
MALFORMED_COMPLETIONS = (
    "Sure! Let me think about that.",
    "Answer:",
    "Answer: none",
    "Step 1: 2 + 2 = 4\n\n**Answer:** 4\nScore: 7",
    "Answer: -0.5, 1/0, 1e999, nan",
    "Answer: " + "9" * 5_000,
    "Answer: ² ٣ ß İ 😀 \0",
    "[1, 2, 3]",
    '{"answer": null',
    "```\n\\boxed{",
    "(" * 2_000,
)


@dataclass(frozen=True, slots=True)
class Finding:
    check: str  # examples, key, references, prompts, parsers, states or grader
    message: str

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"


def check_task(task: Task, replies: Sequence[str] = ()) -> list[Finding]:
    """Check that a task satisfies the contracts of `Task` and `Problem`.

    Args:
        task: The task to check.
        replies: Valid completions, which let the check reach states beyond the root.

    Returns:
        The violations found; empty if there are none.
    """
    checker = _TaskChecker(task, replies)
    with checker.capture_errors("examples", "examples()"):
        checker.run()
    return list(checker.findings.values())


class _TaskChecker:
    def __init__(self, task: Task, completions: Sequence[str]) -> None:
        self.task = task
        self.completions = completions
        self.findings: dict[tuple[str, str], Finding] = {}

    def expect(self, condition: object, check: str, message: str) -> None:
        if not condition:
            self.findings.setdefault((check, message), Finding(check, message))

    @contextmanager
    def capture_errors(self, check: str, operation: str, text: str | None = None) -> Iterator[None]:
        """Record an exception as a finding, once per source line that raises."""
        try:
            yield
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{Path(frame.filename).name}, line {frame.lineno}"
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error!s:.200} ({location})"
            suffix = "" if text is None else f" on {text[:40]!r}"
            self.findings.setdefault((check, location), Finding(check, f"{operation} fails{suffix}: {cause}"))

    def run(self) -> None:
        examples = list(self.task.examples())
        ids = Counter(example.id for example in examples)
        self.expect(ids, "examples", "examples() returned no examples.")
        self.expect(all(name and isinstance(name, str) for name in ids), "examples", "ids must be non-empty strings.")
        for name, count in ids.most_common(1):
            self.expect(count == 1, "examples", f"{count} examples have the id {name!r}.")
        reloaded = type(self.task)(**{name: getattr(self.task, name) for name in type(self.task).model_fields})
        is_stable = _list_statements(reloaded) == _list_statements(self.task)
        self.expect(is_stable, "examples", "The examples differ between two loads.")
        sampled = examples[:MAX_CHECKED_EXAMPLES]
        # Require a leak in every example: one attribute may equal one target by chance (depth 3, answer 3).
        for name in sorted(set.intersection(*map(self.find_target_leaks, sampled))) if sampled else []:
            self.expect(False, "key", f"Problem attribute '{name}' leaks the reference answer to the search.")
        for example in sampled:
            self.check_problem(example)
            for answer in ("", *MALFORMED_COMPLETIONS):
                self.check_grader(example, answer)
        self.check_references(examples)

    def check_references(self, examples: Sequence[Example]) -> None:
        with self.capture_errors("references", "The self-check"):
            self_check = SelfCheck(self.task, examples)
            failures, leniency = self_check.find_failures(examples), self_check.describe_lenient_grading()
            summary = f"{len(failures):,} of {len(examples):,} fail. A run leaves them out, and stops above 5%."
            self.expect(not failures, "references", summary + format_rows(failures))
            self.expect(not leniency, "grader", leniency or "")

    def find_target_leaks(self, example: Example) -> set[str]:
        target, is_secret = example.key, example.key is not None
        with self.capture_errors("grader", "grade()", str(target)):
            # A target that only restates the problem and is not a correct answer (the Game of 24's numbers) is public.
            parts = target if isinstance(target, tuple | list) else [target]
            restates = all(str(part) in example.problem.statement for part in parts)
            is_secret = is_secret and (
                not restates or bool(_wait_for_result(self.task.grade(example, str(target))).solved)
            )
        return {
            name
            for name, value in vars(example.problem).items()
            for referent in _iter_reachable_objects(value)
            if isinstance(referent, Task | Example)
            or (is_secret and type(referent) is type(target) and repr(referent) == repr(target))
        }

    def check_problem(self, example: Example) -> None:
        problem = example.problem
        completions = [*self.completions, f"Answer: {example.key}", *MALFORMED_COMPLETIONS]
        states = {repr(problem.root): problem.root}
        for index in range(MAX_CHECKED_STATES):
            if index == len(states):
                break
            original_repr, state = list(states.items())[index]
            self.check_state(example, state)
            for question in self.build_questions(problem, state):
                # The prompt's few-shot examples and the constrained choices are likely to be parseable.
                constraint = question.constraint() if question.constraint else None
                for completion in [*(constraint.choices[:2] if constraint else []), *completions, question.prompt]:
                    with self.capture_errors("parsers", f"The '{question.kind}' parser", completion):
                        states |= {repr(new): new for new in self.parse_states(problem, question, completion)}
            self.expect(repr(state) == original_repr, "states", "A state was mutated. Return a new state instead.")

    def build_questions(self, problem: Problem[Any], state: Any) -> list[Question[Any]]:
        calls: list[tuple[str, tuple[Any, ...]]] = []
        with self.capture_errors("states", "is_finished()"):
            if not problem.is_finished(state):
                overridden = [name for name in ("propose", "sample") if _is_overridden(problem, name)]
                calls += [(name, (state,)) for name in (*overridden, "conclude", "split")]
        if state is problem.root:
            calls += [("attempt", ("io",)), ("attempt", ("cot",))]
        else:
            calls += [("value", (state,)), ("reflect", (state, None)), ("refine", (state, None))]
            calls += [("vote", ([state, state],)), ("aggregate", ([state, state],))]
        questions: list[Question[Any]] = []
        for name, arguments in calls:
            with self.capture_errors("prompts", f"{name}()"):
                result = getattr(problem, name)(*arguments)
                for question in result if name == "value" else filter(None, [result]):
                    self.expect(question.prompt.strip(), "prompts", f"{name}() has an empty prompt.")
                    questions.append(question)
        return questions

    def parse_states(self, problem: Problem[Any], question: Question[Any], completion: str) -> list[Any]:
        parsed = question.read(completion)
        if parsed is None or question.kind in (Kind.VOTE, Kind.REFLECT):
            return []
        if question.kind == Kind.VALUE:
            self.expect(0 <= parsed <= 1, "parsers", "A value parser must return a score in [0, 1].")
            return []
        states, reparsed = (_extract_states(question.kind, output) for output in (parsed, question.read(completion)))
        is_deterministic = list(map(problem.identity, states)) == list(map(problem.identity, reparsed))
        self.expect(is_deterministic, "states", "Reparsing gives unequal states. Use tuples or frozen dataclasses.")
        return states

    def check_state(self, example: Example, state: Any) -> None:
        problem = example.problem
        with self.capture_errors("states", "Hashing a state and its identity()"):
            hash((state, problem.identity(state)))
        with self.capture_errors("states", "describe(), answer() or check()"):
            self.expect(isinstance(problem.describe(state), str), "states", "describe() must return a str.")
            answer = problem.answer(state)
            self.expect(isinstance(answer, str | None), "states", "answer() must return a str or None.")
            if state is not problem.root:
                score: float | None = _wait_for_result(problem.check(state))
                self.expect(0 <= (score or 0) <= 1, "states", "check() must be in [0, 1], or None.")
            if isinstance(answer, str):
                self.check_grader(example, answer)

    def check_grader(self, example: Example, answer: str) -> None:
        with self.capture_errors("grader", "grade()", answer):
            grade = _wait_for_result(self.task.grade(example, answer))
            self.expect(0 <= (grade.score or 0) <= 1, "grader", "A score must be in [0, 1], or None.")
            self.expect(answer or not grade.solved, "grader", "The empty answer (no answer) is graded as solved.")
            for name in grade.metrics:
                self.expect(name not in EPISODE_SCHEMA, "grader", f"The metric '{name}' shadows a built-in column.")


def _wait_for_result(value: T | Awaitable[T]) -> T:
    """Return `value`, awaited if necessary. A thread runs the event loop, because the caller may have its own."""
    if not inspect.isawaitable(value):
        return value
    with ThreadPoolExecutor(1) as threads:
        result: T = threads.submit(asyncio.run, asyncio.wait_for(value, None)).result()
    return result


def _is_overridden(problem: Problem[Any], method: str) -> bool:
    return getattr(type(problem), method) is not getattr(Problem, method)


def _extract_states(kind: str, parsed: Any) -> list[Any]:
    if kind == Kind.SPLIT:
        return list(parsed)
    if kind in STEP_KINDS or (isinstance(parsed, list) and any(isinstance(s, Step) for s in parsed)):
        return [step.state for step in parsed if step is not None]
    return [parsed]


def _iter_reachable_objects(value: Any) -> Iterator[Any]:
    """Yield every object reachable from `value`, excluding classes, modules, prompts and function globals."""
    stack, seen = [value], set()
    while stack:
        if id(current := stack.pop()) in seen or isinstance(current, type | ModuleType | Prompts):
            continue
        seen.add(id(current))
        yield current
        stack += (current.__closure__ or ()) if isinstance(current, FunctionType) else gc.get_referents(current)


def _list_statements(task: Task) -> list[tuple[str, str]]:
    return [(example.id, example.problem.statement) for example in task.examples()]


def _build_task(overrides: Sequence[str], config_dir: str | None) -> Task:
    job, *others = ParsedArguments(overrides, config_dir=config_dir).job_configs
    if others:
        raise UserError(f"check takes one task, but the overrides define {len(others) + 1} jobs. Remove the sweep.")
    task: Task = instantiate_component(job["task"], "task")
    return task


def _load_statements(overrides: Sequence[str], config_dir: str | None) -> list[tuple[str, str]]:
    return _list_statements(_build_task(overrides, config_dir))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tot-bench check", description="Check a task, without a model.")
    parser.add_argument("overrides", nargs="+", metavar="key=value", help="task=NAME, and its settings")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a config directory that contains task/")
    parser.add_argument("--reply", action="append", default=[], help="a valid completion for the task; repeatable")
    options = parser.parse_intermixed_args(arguments)
    try:
        task = _build_task(options.overrides, options.config_dir)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    findings = check_task(task, options.reply)
    if not any(finding.check == "examples" for finding in findings):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            if executor.submit(_load_statements, options.overrides, options.config_dir).result() != _list_statements(
                task
            ):
                findings.append(Finding("examples", "They differ between processes. Avoid hash() and unsorted sets."))
        if not findings and (chance_score := SelfCheck(task, task.examples()).chance_score) is not None:
            print(f"Every reference is graded correct. The best constant answer scores {chance_score:.1%}.")
    print("\n".join(map(str, findings)) or f"task={task.name}: nothing wrong was found.")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
