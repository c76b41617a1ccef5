"""Execution of untrusted programs against tests: the executor interface, its sandbox and its result cache."""

from .bubblewrap import Bubblewrap
from .cache import ExecutionCache
from .executor import Execution, ExecutionRequest, Executor, ExecutorError, Limits, Outcome

__all__ = [
    "Bubblewrap",
    "Execution",
    "ExecutionCache",
    "ExecutionRequest",
    "Executor",
    "ExecutorError",
    "Limits",
    "Outcome",
]
