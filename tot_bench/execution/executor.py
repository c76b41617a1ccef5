"""The interface of an executor, which runs a Python program and its tests in isolation."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tot_bench.core import RequestFailed, Settings

Status = Literal["passed", "failed", "error", "timeout", "skipped"]


class ExecutorError(RequestFailed):
    """The executor failed, not the program. The episode is an error row, never an incorrect answer."""


class Limits(NamedTuple):
    cpu_seconds: float = 3.0  # for each test. Loading the program gets as much, and at least 1 s
    wall_seconds: float = 10.0  # asleep or blocked, over all tests. Time spent running or waiting for a CPU is excluded
    memory_mb: int = 1024  # of address space
    output_mb: int = 8  # for stdout, for stderr and for each file
    max_timeouts: int | None = None  # after this many, the remaining tests are skipped


@dataclass(frozen=True, slots=True)
class ExecutionRequest:
    program: str
    tests: Sequence[str] = ()  # source code, run in order in the program's namespace. A test passes unless it raises
    limits: Limits = field(default_factory=Limits)
    is_grading: bool = False  # the tests are hidden, so no process that runs programs for a search may receive them
    capture_output: bool = False


class Outcome(NamedTuple):
    status: Status  # "failed" is an AssertionError; "error" is any other exception, an exit or a crash
    detail: str = ""  # the exception or, for a failed comparison, its left operand


@dataclass(frozen=True, slots=True)
class Execution:
    load: Outcome  # of the program's top-level code
    tests: Sequence[Outcome] = ()  # one for each test. If loading failed, each equals `load`
    output: str = ""  # stdout, if `capture_output` was set

    @property
    def passed(self) -> bool:
        return all(outcome.status == "passed" for outcome in (self.load, *self.tests))


class Executor(Settings):
    """The `task.executor.*` settings. Subclass it to run programs elsewhere, such as in a container."""

    @abstractmethod
    async def run(self, request: ExecutionRequest) -> Execution:
        """Run a program, then its tests. Calls are concurrent, and must not affect one another.

        Args:
            request: The program, its tests and their limits.

        Returns:
            The outcome of loading the program, and of each test.

        Raises:
            ExecutorError: The executor itself failed.
        """

    def check(self) -> None:
        """Raise `UserError` if the executor is unavailable. Called before any model request."""

    @property
    def environment_id(self) -> str | None:
        """An identifier of everything else that determines a result, or None to cache results only within a run."""
        return None
