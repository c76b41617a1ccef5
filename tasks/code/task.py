"""`task=code`: Python functions, graded by hidden tests that run in a sandbox after the search."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, SerializeAsAny

from tot_bench.core import Drawing, Example, Grade, Task, UserError
from tot_bench.execution import Bubblewrap, ExecutionCache, ExecutionRequest, Executor, Limits

from ..common.data import Row, add_error_location, read_rows_by_id
from ..common.data.loader import add_content_id
from .problem import CodeProblem, Program
from .public_tests import extract_examples
from .rows import LAYOUT, CodeItem, parse_row

MAX_DISPLAYED_TESTS = 12


class Code(Task):
    grading_seconds: ClassVar[float] = math.inf  # the executor has its own limits, and waiting for it is no failure

    name: str = "code"
    data: str | None = None
    split: str | None = None
    public_tests: Literal["auto", "examples", "generated"] = "auto"  # auto: generated if the statement has no examples
    test_samples: PositiveInt = 1  # completions that generate the public tests
    cpu_seconds: PositiveFloat = 3.0  # for the hidden tests together
    public_cpu_seconds: PositiveFloat = 0.1  # for each public test
    max_timeouts: PositiveInt | None = 5  # after this many public tests time out, the rest are skipped
    wall_seconds: PositiveFloat = 10.0
    memory_mb: Annotated[int, Field(ge=64)] = 1024
    executor: SerializeAsAny[Executor] = Bubblewrap()
    cache_dir: str | None = None

    @property
    def data_source(self) -> str | None:
        """The path or Hub id of the dataset. Presets that download their file override this."""
        return self.data

    def examples(self) -> Sequence[Example]:
        return self._examples

    def get_source_row(self, example: Example) -> Row:
        """Return the dataset row of `example`. It contains the hidden tests, so a search must not see it."""
        return self._rows[example.id]

    async def grade(self, example: Example, answer: str) -> Grade:
        if not answer:
            return Grade(0.0, False)
        limits = Limits(self.cpu_seconds, self.wall_seconds, self.memory_mb)
        execution = await self._cached_executor.run(ExecutionRequest(answer, [example.key], limits, is_grading=True))
        return Grade(float(execution.passed), execution.passed)

    def reference(self, example: Example) -> None:
        """Return None: the key is the hidden tests, not an answer."""

    def draw(self, example: Example, state: Program, value_samples: Sequence[Sequence[float | None]]) -> Drawing | None:
        if not state.code:
            return None
        pairs = zip(state.tests[:MAX_DISPLAYED_TESTS], state.outcomes, strict=False)
        table = [[outcome.status, test, outcome.detail] for test, outcome in pairs]
        if remaining := state.outcomes[MAX_DISPLAYED_TESTS:]:
            passed_count = sum(outcome.status == "passed" for outcome in remaining)
            table.append(["", f"{len(remaining)} more tests", f"{passed_count} passed"])
        return Drawing(table=table, code=state.code)

    def _read_rows(self) -> dict[str, Row]:
        if self.data_source is None:
            raise UserError("task=code requires task.data, a file of problems. Or use task=humaneval or task=mbpp.")
        return read_rows_by_id(self.data_source, LAYOUT, self.split)

    @cached_property
    def _rows(self) -> dict[str, Row]:
        return self._read_rows()

    @cached_property
    def _cached_executor(self) -> ExecutionCache:
        return ExecutionCache(self.executor, self.cache_dir)

    @cached_property
    def _examples(self) -> list[Example]:
        self.executor.check()
        examples, digest_counts = [], Counter[str]()
        for row_id, row in self._rows.items():
            with add_error_location(row.location):
                item = parse_row(row)
            example = Example(row_id, self._build_problem(item), item.hidden_test)
            examples.append(example if row.has(LAYOUT.id) else add_content_id(example, digest_counts))
        return examples

    def _build_problem(self, item: CodeItem) -> CodeProblem:
        tests = [] if self.public_tests == "generated" else extract_examples(item.statement, item.spec.entry_point)
        return CodeProblem(
            item.statement,
            item.spec,
            self.templates,
            self._cached_executor,
            Limits(self.public_cpu_seconds, self.wall_seconds, self.memory_mb, max_timeouts=self.max_timeouts),
            tests=tests,
            num_test_samples=0 if tests or self.public_tests == "examples" else self.test_samples,
            verify=self.verify,
        )
