"""`task=reasoning_gym`: examples that the library generates and grades, both inside the sandbox."""

import asyncio
import json
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, JsonValue, PositiveFloat, SerializeAsAny

from tot_bench.core import Example, Grade, UserError
from tot_bench.execution import Bubblewrap, Execution, ExecutionCache, ExecutionRequest, Executor, ExecutorError, Limits
from tot_bench.grading.extraction import format_answer

from ..common.stepwise import StepwiseTask
from .catalog import MULTILINE_DATASETS, validate_dataset_name
from .problem import BLOCK_FORMAT, LINE_FORMAT, ReasoningGymProblem

logger = logging.getLogger(__name__)

SANDBOXED_SOURCE = Path(__file__).with_name("sandboxed.py").read_text(encoding="utf-8")
MAX_FAILURE_RATE = 0.05  # as in the self-check of tasks with a synchronous grader
MEMORY_MB = 2048
MAX_DATASET_MB = 256


class Entry(NamedTuple):
    example: Example
    pickled_entry: str  # the grader's input. It is not in `Example.key`, whose hash must be stable


class ReasoningGym(StepwiseTask):
    grading_seconds: ClassVar[float] = math.inf  # the executor has its own limits

    name: str = "reasoning_gym"
    dataset: str | None = None
    options: dict[str, JsonValue] | None = None  # fields of the dataset's config class
    count: Annotated[int, Field(ge=1, le=10_000)] = 100
    data_seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    cpu_seconds: PositiveFloat = 10.0  # for each grade, and for each generated example on average
    executor: SerializeAsAny[Executor] = Bubblewrap(preload=("reasoning_gym",))

    def examples(self) -> Sequence[Example]:
        return [entry.example for entry in self._entries.values()]

    async def grade(self, example: Example, answer: str) -> Grade:
        """Score 1 only for the library's full reward: its partial rewards, for format or length, are not accuracy."""
        reward = 0.0
        if answer:
            request = self._build_request("score_answers", [(self._entries[example.id].pickled_entry, answer)])
            execution = await self._cached_executor.run(request)
            if execution.passed:  # otherwise evaluating the answer exceeded a limit or exited
                (reward,) = _parse_result(execution)
        is_solved = _is_full_reward(reward)
        return Grade(float(is_solved), is_solved, {"library_reward": reward})

    def format_reference(self, example: Example) -> str:
        is_multiline = self.dataset in MULTILINE_DATASETS
        return format_answer(f"```\n{example.key}\n```" if is_multiline else example.key)

    @cached_property
    def _cached_executor(self) -> ExecutionCache:
        return ExecutionCache(self.executor)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        is_multiline = validate_dataset_name(self.dataset) in MULTILINE_DATASETS
        if reserved := {"seed", "size"}.intersection(self.options or ()):
            raise UserError(f"task.options must not set {min(reserved)}. Use task.data_seed and task.count.")
        if isinstance(self.executor, Bubblewrap) and not find_spec("reasoning_gym"):
            raise UserError("task=reasoning_gym requires the reasoning-gym extra: pip install '.[reasoning-gym]'.")
        self.executor.check()
        entries = []
        for seed, (question, reference, pickled_entry) in enumerate(
            self._run_batch("generate_entries"), self.data_seed
        ):
            answer_format = BLOCK_FORMAT if is_multiline else LINE_FORMAT
            problem = self.problem(
                question.rstrip(), ReasoningGymProblem, answer_format=answer_format, long_answer=is_multiline
            )
            entries.append(Entry(Example(f"{self.dataset}-{seed}", problem, reference), pickled_entry))
        return {entry.example.id: entry for entry in self._drop_failing_entries(entries)}

    def _drop_failing_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the entries whose extracted reference gets the full reward. Raise `UserError` if over 5% do not."""
        pairs = [(entry.pickled_entry, self._extract_reference(entry.example)) for entry in entries]
        rewards = zip(entries, self._run_batch("score_answers", pairs), strict=True)
        failures = {entry.example.id: entry.example.key for entry, reward in rewards if not _is_full_reward(reward)}
        if failures:
            example_id, reference = next(iter(failures.items()))
            message = (
                f"task.dataset={self.dataset}: {len(failures):,} of {len(entries):,} reference answers are graded "
                f"incorrect, such as {reference[:60]!r} of example {example_id}"
            )
            if len(failures) > MAX_FAILURE_RATE * len(entries):
                raise UserError(f"{message}. The limit is {MAX_FAILURE_RATE:.0%}; change task.options or task.count.")
            logger.warning("%s. These examples are left out.", message)
        return [entry for entry in entries if entry.example.id not in failures]

    def _extract_reference(self, example: Example) -> str:
        state = example.problem.attempt("cot").read(self.format_reference(example))
        return "" if state is None else example.problem.answer(state) or ""

    def _run_batch(self, function_name: str, *arguments: object) -> Any:
        """Call a function of sandboxed.py on the whole dataset, and wait for its result."""
        request = self._build_request(function_name, *arguments, example_count=self.count)
        try:
            with ThreadPoolExecutor(1) as thread:  # the calling thread may already run an event loop
                execution = thread.submit(asyncio.run, self.executor.run(request)).result()
        except ExecutorError as error:
            raise UserError(f"task.dataset={self.dataset} could not be loaded: {error}") from error
        if not execution.passed:
            raise UserError(
                f"task.dataset={self.dataset} failed with task.options={self.options or {}}: {execution.load.detail}"
            )
        return _parse_result(execution)

    def _build_request(self, function_name: str, *arguments: object, example_count: int = 1) -> ExecutionRequest:
        """Build a call to a function of sandboxed.py. `is_grading` stays false: a search runs no programs here."""
        config = {**(self.options or {}), "seed": self.data_seed, "size": self.count}
        program = f"{SANDBOXED_SOURCE}\nprint_result({function_name}(*{(self.dataset, config, *arguments)!r}))"
        limits = Limits(self.cpu_seconds * example_count, memory_mb=MEMORY_MB, output_mb=MAX_DATASET_MB)
        return ExecutionRequest(program, limits=limits, capture_output=True)


def _parse_result(execution: Execution) -> Any:
    return json.loads(execution.output.rstrip().rpartition("\n")[2])


def _is_full_reward(reward: float) -> bool:
    return math.isclose(reward, 1)
