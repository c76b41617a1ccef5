"""The part of a benchmark that a search cannot read: reference answers, the grader, simulators and replays."""

import inspect
import json
import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, Protocol

from .errors import UserError
from .model import Model
from .problem import TEMPLATE_EXTENSION, Problem, Prompts, Question
from .request import ContentId, Request
from .settings import Settings


@dataclass(frozen=True, slots=True)
class Example:
    """One item of a dataset. `key` is its reference answer."""

    id: str
    problem: Problem[Any]  # all that a search sees
    key: Any = None
    groups: Mapping[str, str | None] = field(default_factory=dict)  # labels for breakdowns, such as a difficulty level
    content_id: ContentId | None = None  # set when `id` is a row number


@dataclass(frozen=True, slots=True)
class Grade:
    score: float | None  # in [0, 1]; None if grading was inconclusive
    solved: bool | None
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # further episode columns


@dataclass(frozen=True, slots=True)
class Drawing:
    """A rendering of a state for the report: a grid, code and a table. Its text is never interpreted as markup."""

    grid: Sequence[Sequence[str]] = ()  # rows of cells; a string is a row with one character in each cell
    marked: Sequence[int] = ()  # cells to highlight, counted row by row from 0
    table: Sequence[Sequence[str]] = ()  # rows of text, such as a clue and its evaluation
    code: str = ""  # shown above the table, with its whitespace preserved

    def to_json(self) -> str:
        code = {"code": self.code} if self.code else {}
        return json.dumps({"grid": self.grid, "marked": self.marked, "table": self.table, **code}, default=list)


# Returns the given number of parsed samples from the judge model, which is metered separately from the search.
Judge = Callable[[Question[float], int], Awaitable[Sequence[float | None]]]


@dataclass(frozen=True, slots=True)
class ErrorRates:
    """The error rates of a simulator. With both at 0 it is an oracle."""

    propose_error: float
    judge_error: float
    rates: str | None = None  # a fitted profile, for tasks that have them


class Simulator(Protocol):
    def generate_completion(self, request: Request, rng: Random) -> str:
        """Return the text of one sample, in the format of the task's parsers. `rng` is seeded for that sample."""
        ...


class Task(Settings):
    """The `task.*` settings. Templates are loaded from the `prompts` directory beside the module of each class."""

    name: str
    verify: bool = True
    prompts: str | dict[str, str] | None = None  # a directory of template overrides, or files by template name
    instructions: str | None = None
    system: str | None = None

    @abstractmethod
    def examples(self) -> Sequence[Example]:
        """Load the dataset.

        Returns:
            Every example, in a fixed order and with stable ids.

        Raises:
            UserError: If the data is invalid.
        """

    @abstractmethod
    def grade(self, example: Example, answer: str) -> Grade | Awaitable[Grade]:
        """Grade a submission without a model. If it is `async def`, calls run concurrently.

        Args:
            example: The example, with its reference answer.
            answer: The submitted answer, or the empty string if the search found none.
        """

    @property
    def has_async_grader(self) -> bool:
        return inspect.iscoroutinefunction(self.grade)

    def is_quick_to_grade(self, example: Example, answer: str) -> bool:
        """Return whether `grade` is known to return immediately. Otherwise it runs in a thread, with a timeout."""
        return type(self).grade.__module__.startswith("tot_bench.")

    def reference(self, example: Example) -> str | None:
        """Return the reference answer as text, for display beside the submitted answer."""
        return example.key if isinstance(example.key, str) else None

    def format_reference(self, example: Example) -> str | None:
        """Return a completion that states the reference answer as the prompt asks, or None to skip the self-check."""
        return None

    @property
    def needs_judge(self) -> bool:
        return False

    async def assess(self, example: Example, answer: str, judge: Judge) -> Grade:
        """Grade `answer` with the `judge` model. It is called instead of `grade` if `needs_judge` is true."""
        grade = self.grade(example, answer)
        return await grade if inspect.isawaitable(grade) else grade

    def pose(self, question: str) -> Example:
        """Create an example from the text of `question=`. The default raises `UserError`."""
        raise UserError(f"task={self.name} does not support question=. Select an example of its dataset.")

    @property
    def perfect_verifier(self) -> bool:
        """Whether `verify` lets a search compute its own grade. Results and figures disclose this."""
        return False

    def solvable(self, example: Example, state: Any) -> bool | None:
        """Return whether a correct answer is reachable from `state`, or None if unknown. Used only for diagnosis."""
        return None

    def count_solvable_moves(self, example: Example, state: Any) -> int | None:
        """Return the number of distinct solvable successors of `state`, for the generator's recall."""
        return None

    def find_first_unsolvable_step(self, example: Example, state: Any) -> int | None:
        """Return the 1-based index of the first step after which the solution in `state` could not succeed."""
        return None

    def draw(self, example: Example, state: Any, value_samples: Sequence[Sequence[float | None]]) -> Drawing | None:
        """Render a state for the report, or return None. The result must not reveal the reference answer.

        Args:
            example: The example of the episode.
            state: The state to render.
            value_samples: The parsed samples of each question in `Problem.value(state)`; empty if it is unscored.
        """
        return None

    def player(self, example: Example, error_rates: ErrorRates) -> Simulator:
        """Create the simulator of `example` for `model=sim`. The default raises `UserError`."""
        raise UserError(f"task={self.name} has no simulator. Use a live model, such as model=local.")

    def create_replay_model(self, example: Example, run: str | None) -> Model:
        """Create a model that replays the completions of `example` from the log that `run` selects."""
        raise UserError(f"task={self.name} has no recording to replay. Use a live model, such as model=local.")

    def get_default_replay_run(self, *, is_pruning_disabled: bool) -> str | None:
        """Return the `run` to replay if the user sets none."""
        return None

    @cached_property
    def templates(self) -> Prompts:
        directories = find_prompt_directories(type(self))
        files = _resolve_template_overrides(self.name, self.prompts, directories)
        return Prompts(directories, files=files, instructions=self.instructions, system=self.system)


def find_prompt_directories(task: type) -> list[Path]:
    """Return the `prompts` directory beside the module of `task` and of each base class, subclasses first."""
    modules = [sys.modules.get(cls.__module__) for cls in task.__mro__]
    files = [getattr(module, "__file__", None) for module in modules]  # a class in a notebook has no file
    directories = [Path(file).with_name("prompts") for file in files if file]
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


def _resolve_template_overrides(
    task: str, setting: str | Mapping[str, str] | None, directories: Sequence[Path]
) -> dict[str, Path]:
    """Return the files in the `task.prompts` setting by template name. Each must exist and replace a template."""
    files = _list_override_files(setting)
    if not files:
        return files
    template_paths = Prompts(directories).paths
    for name, path in files.items():
        if name not in template_paths:
            raise UserError(
                f"task.prompts: {task} has no prompt '{name}'. It has: {', '.join(sorted(template_paths))}."
            )
        if not path.is_file():
            raise UserError(f"task.prompts: file {path} does not exist.")
    return files


def _list_override_files(setting: str | Mapping[str, str] | None) -> dict[str, Path]:
    if not isinstance(setting, str):
        return {name: Path(path).expanduser() for name, path in (setting or {}).items()}
    files = {path.stem: path for path in Path(setting).expanduser().glob(f"*{TEMPLATE_EXTENSION}")}
    if not files:
        raise UserError(f"task.prompts must be a directory of {TEMPLATE_EXTENSION} files, but got {setting!r}.")
    return files
