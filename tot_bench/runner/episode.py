"""An episode: one job on one example. It runs the search, and only then grades it against the reference answer."""

import asyncio
import ctypes
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

from tot_bench.core import (
    Backend,
    CapReached,
    Example,
    Grade,
    ModelBinding,
    Node,
    RequestFailed,
    Search,
    Task,
    Usage,
    UserError,
)
from tot_bench.core.concurrency import map_concurrently
from tot_bench.core.request import ATTEMPT_KINDS
from tot_bench.core.usage_tracker import EVALUATOR, SCORER, Call, TrackedModel
from tot_bench.models.function import Toolbox
from tot_bench.results.schema import COMPLETION_FAILURE_COLUMNS, EPISODE_METRIC_COLUMNS
from tot_bench.results.tree_metrics import compute_answer_distribution, compute_tree_metrics

from .jobs import Job

T = TypeVar("T")

UNFINISHED = "unfinished"
GRADING_TIMEOUT_SECONDS = 30.0  # per answer, unless the task defines `grading_seconds`
MAX_TREE_LINES = 150
MAX_THOUGHT_CHARS = 100
MAX_INDENT = 40

# Graders run one at a time, so they need not be thread-safe. Waiting for the lock does not count toward the timeout.
_grader_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


class GradingError(Exception):
    """A grader raised an exception or timed out. The episode is an error row, never an incorrect answer."""


class ModelProvider(Protocol):
    """Binds backends to an episode: the gateway, or its substitute in a dry run."""

    def bind_model(self, backend: Backend, task: Task, example: Example) -> ModelBinding: ...


@dataclass
class Episode:
    job: Job
    example: Example
    search: Search
    row: dict[str, Any] = field(default_factory=dict)
    submitted: Node | None = None  # None after a failure
    failure: RequestFailed | GradingError | CapReached | None = None
    grader: "EpisodeGrader | None" = None
    node_metrics: dict[str, list[float | None]] = field(default_factory=dict)


async def run_episode(job: Job, example: Example, provider: ModelProvider, tools: Toolbox | None = None) -> Episode:
    def bind_role(role: str) -> ModelBinding:
        binding = provider.bind_model(job.backends_by_role[role], job.task, example)
        count = job.active_parameters[role]
        return binding if count == binding.active_parameters else replace(binding, active_parameters=count)

    model = bind_role("model")
    search = Search(
        example.problem,
        model,
        evaluator=model if job.evaluator is job.model else bind_role("evaluator"),
        models={name: bind_role(f"models.{name}") for name in job.models},
        scorer=job.scorer,
        scorer_model=bind_role("scorer") if job.scorer else None,
        budget=job.budget,
        example=example.id,
        content_id=example.content_id,
        seed=job.seed,
        tools=provider.bind_model(tools.get_backend(job.model), job.task, example).model if tools else None,
    )
    episode = Episode(job, example, search)
    try:
        submitted, stop_reason = await job.strategy.run(search)
        episode.grader = EpisodeGrader(job.task, example, search, submitted)
        if job.task.needs_judge:
            await episode.grader.grade_with_judge(provider.bind_model(job.judge, job.task, example), job.seed)
        else:
            await episode.grader.grade_all()
    except (RequestFailed, GradingError) as error:
        episode.failure, episode.row = error, {"stop_reason": "error", "error": str(error)}
    except CapReached as error:
        episode.failure, episode.row = error, {"stop_reason": UNFINISHED}
    else:
        episode.submitted = submitted
        tree_metrics, episode.node_metrics = compute_tree_metrics(search, submitted)
        episode.row = {**episode.grader.build_columns(), **tree_metrics, "stop_reason": stop_reason}
    episode.row |= _build_tracker_columns(search, episode.grader.judges if episode.grader else [])
    return episode


def _build_tracker_columns(search: Search, judges: Sequence[TrackedModel]) -> dict[str, Any]:
    search_models, usage, usage_by_model = search.meter.models, search.meter.usage, search.meter.usage_by_model
    counts = sum((model.counts for model in search_models), Counter[str]())
    judge_counts = sum((model.counts for model in judges), Counter[str]())
    billed_costs = [model.billed_usd for model in [*search_models, *judges]]
    return {
        "nodes_visited": search.nodes_visited,
        "thoughts_proposed": len(search.nodes) - 1,
        "nodes_expanded": sum(node.expanded for node in search.nodes),
        "rounds": search.meter.rounds,
        **_build_usage_columns("", usage),
        "flops": None if usage.flops is None else float(usage.flops),
        "sequential_tokens": float(usage.sequential_tokens),
        "latency_seconds": usage.latency_seconds,
        **_build_usage_columns("evaluator_", usage_by_model[EVALUATOR]),
        **(_build_usage_columns("scorer_", usage_by_model[SCORER]) if search.meter.scorer else {}),
        **{
            column: value
            for name in search.model_names
            for column, value in _build_usage_columns(f"models_{name}_", usage_by_model[name]).items()
        },
        **(_build_usage_columns("judge_", sum((judge.usage for judge in judges), Usage())) if judges else {}),
        **{name: counts[name] for name in ("reasoning_tokens", "cached_tokens", "reread_tokens", "cancelled_samples")},
        "billed_usd": None if None in billed_costs else sum(cost or 0.0 for cost in billed_costs),
        "illegal_steps": search.meter.illegal_steps,
        **{name: counts[name] for name in COMPLETION_FAILURE_COLUMNS},
        "judge_failures": judge_counts["parse_failures"] + judge_counts["unanswered"] if judges else None,
    }


def _build_usage_columns(prefix: str, usage: Usage) -> dict[str, Any]:
    names = ("requests", "completions", "prompt_tokens", "completion_tokens", "cost_usd")
    return {prefix + name: getattr(usage, name) for name in names}


class EpisodeGrader:
    """Grades the answers of a finished search."""

    def __init__(self, task: Task, example: Example, search: Search, submitted: Node) -> None:
        self._task = task
        self._example = example
        self._search = search
        self._submitted = submitted
        self._timeout_seconds: float = getattr(task, "grading_seconds", GRADING_TIMEOUT_SECONDS)
        self._grades: dict[str, Grade] = {}
        self._solvable: dict[Node, bool | None] = {}
        self.attempts = [node for node in search.root.children if node.operation in ATTEMPT_KINDS]
        self.judges: list[TrackedModel] = []

    async def grade_all(self) -> None:
        """Grade each distinct answer of the search, so that `get_grade` is a lookup."""
        task, example = self._task, self._example
        answers = [answer for node in self._search.nodes if (answer := self.get_answer(node))]
        best_nodes = {node.leader for node in self._search.nodes if node.leader}
        distinct = dict.fromkeys([*map(self.get_answer, [self._submitted, *self.attempts, *best_nodes]), *answers])
        if task.has_async_grader:
            await map_concurrently(self._await_grade, distinct)
            return
        for answer in distinct:
            try:
                if task.is_quick_to_grade(example, answer):
                    self._grades[answer] = self._call_sync_grader(answer)
                else:
                    await self._grade_in_thread(answer)
            except Exception as error:
                raise _build_grading_error(answer, error) from error

    def _call_sync_grader(self, answer: str) -> Grade:
        return cast(Grade, self._task.grade(self._example, answer))

    async def _await_grade(self, answer: str) -> None:
        try:
            async with asyncio.timeout(self._timeout_seconds) as deadline:
                self._grades[answer] = await cast("Awaitable[Grade]", self._task.grade(self._example, answer))
        except Exception as error:
            cause = (
                TimeoutError(f"it took more than {self._timeout_seconds:g} seconds") if deadline.expired() else error
            )
            raise _build_grading_error(answer, cause) from error

    async def _grade_in_thread(self, answer: str) -> None:
        task, example, timeout = self._task, self._example, self._timeout_seconds
        self._grades[answer] = await _run_with_timeout(partial(self._call_sync_grader, answer), timeout)
        if answer and type(task).solvable is not Task.solvable and not task.is_quick_to_grade(example, answer):
            for node in self._search.nodes:
                if self.get_answer(node) == answer:
                    self._solvable[node] = await _run_with_timeout(partial(task.solvable, example, node.state), timeout)

    def is_solvable(self, node: Node) -> bool | None:
        """Return whether `node` can lead to a solution, using the result from `grade_all` if the grader is slow."""
        return self._solvable[node] if node in self._solvable else self._task.solvable(self._example, node.state)

    async def grade_with_judge(self, judge: ModelBinding, seed: int) -> None:
        """Grade only the submitted answer and the independent samples, since judge requests cost money."""
        answers = list(dict.fromkeys(map(self.get_answer, [self._submitted, *self.attempts])))
        transcripts: list[list[Call]] = [[] for _ in answers]  # separate, for a deterministic order
        self.judges = [
            TrackedModel("judge", judge, self._example.id, seed, transcript, content_id=self._example.content_id)
            for transcript in transcripts
        ]
        judge_calls = [
            self._task.assess(self._example, answer, model.sample_and_parse)
            for answer, model in zip(answers, self.judges, strict=True)
        ]
        for answer, grade in zip(answers, await asyncio.gather(*judge_calls, return_exceptions=True), strict=True):
            if isinstance(grade, Exception) and not isinstance(grade, UserError | CapReached | RequestFailed):
                raise _build_grading_error(answer, grade) from grade
            if isinstance(grade, BaseException):
                raise grade
            self._grades[answer] = grade
        self._search.meter.transcript += [call for transcript in transcripts for call in transcript]

    def get_answer(self, node: Node) -> str:
        return self._search.problem.answer(node.state) or ""

    def get_grade(self, node: Node) -> Grade | None:
        """Return the grade of the answer of `node`, or None if it needs the judge and was not judged."""
        answer = self.get_answer(node)
        if answer not in self._grades and not self._task.needs_judge:
            self._grades[answer] = self._call_sync_grader(answer)
        return self._grades.get(answer)

    def build_columns(self) -> dict[str, Any]:
        columns = {"answer": self.get_answer(self._submitted) or None} | _flatten_grade(self.get_grade(self._submitted))
        columns["reference"] = self._task.reference(self._example)
        columns |= {f"oracle_{name}": value for name, value in _flatten_grade(self._get_oracle_grade()).items()}
        samples = [_flatten_grade(self.get_grade(attempt)) for attempt in self.attempts]
        for name in dict.fromkeys(name for sample in samples for name in sample):
            values = [value for sample in samples if (value := sample.get(name)) is not None]
            columns[f"mean_sample_{name}"] = fmean(values) if values else None
        return columns

    def _get_oracle_grade(self) -> Grade | None:
        visited = sorted((node for node in self._search.nodes if node.visit), key=lambda node: node.visit or 0)
        grades = [self.get_grade(node) for node in [*visited, *self.attempts] if self.get_answer(node)]
        if None in grades:
            return None
        graded = [grade for grade in [*grades, self.get_grade(self._submitted)] if grade and grade.score is not None]
        return max(graded, key=lambda grade: grade.score or 0, default=None)


def _flatten_grade(grade: Grade | None) -> dict[str, Any]:
    return {"score": grade.score, "solved": grade.solved, **grade.metrics} if grade else {}


def _build_grading_error(answer: str, error: Exception) -> GradingError:
    cause = " ".join(str(error).split())
    return GradingError(f"the grader failed on {answer[:60]!r}: {type(error).__name__}: {cause:.300}")


async def _run_with_timeout(call: Callable[[], T], timeout: float) -> T:
    async with _grader_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        thread, result = start_daemon_thread(call, "grader")
        future = asyncio.wrap_future(result)
        try:
            await asyncio.wait([future], timeout=timeout)
        finally:
            future.cancel()
        if result.cancelled() or not result.done():
            # An infinite loop would slow the rest of the run, and Python has no other way to stop a thread.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
            raise TimeoutError(f"it took more than {timeout:g} seconds")
        return result.result() if future.cancelled() else future.result()


def start_daemon_thread(call: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    """Run `call` in a thread that does not block interpreter exit."""
    result: Future[T] = Future()

    def run_call() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except BaseException as error:  # even sys.exit() ends only this call
                is_propagatable = isinstance(error, Exception) and not isinstance(error, StopIteration)
                result.set_exception(error if is_propagatable else RuntimeError(repr(error)))

    thread = threading.Thread(target=run_call, name=name, daemon=True)
    thread.start()
    return thread, result


def collect_ancestors(node: Node) -> set[Node]:
    ancestors, stack = {node}, [node]
    while stack:
        parents = [parent for parent in stack.pop().parents if parent not in ancestors]
        ancestors.update(parents)
        stack += parents
    return ancestors


@dataclass(frozen=True)
class Solution:
    """The outcome of one episode: the answer, the search that produced it, and its usage."""

    answer: str | None
    path: Sequence[str]  # the thoughts that led to the answer
    confidence: float | None  # the answer's fraction of the path probability; None if nothing was scored
    score: float | None  # None without a reference answer
    stop_reason: str
    usage: Usage
    usage_by_model: Mapping[str, Usage] = field(repr=False)  # by name
    answers: Mapping[str, float] = field(repr=False)  # the confidence of each answer
    metrics: Mapping[str, float | None] = field(repr=False)
    graph: Sequence[Node] = field(repr=False)  # in order of creation, the root first
    submitted: Node = field(repr=False)
    transcript: Sequence[Call] = field(repr=False)
    row: Mapping[str, Any] = field(repr=False)  # as in episodes.parquet

    @classmethod
    def from_episode(cls, episode: Episode) -> "Solution":
        """Build the solution of `episode`, or raise the exception that stopped it."""
        if episode.failure:
            raise episode.failure
        assert episode.submitted is not None
        search, row = episode.search, episode.row
        return cls(
            answer=row["answer"],
            path=[node.thought for node in episode.submitted.path()[1:]],
            confidence=row["confidence"],
            score=row.get("score"),
            stop_reason=row["stop_reason"],
            usage=search.meter.usage,
            usage_by_model=search.meter.usage_by_model,
            answers=compute_answer_distribution(search),
            metrics={name: row[name] for name in EPISODE_METRIC_COLUMNS},
            graph=search.nodes,
            submitted=episode.submitted,
            transcript=search.meter.transcript,
            row={**episode.job.columns, "example_id": episode.example.id, **row},
        )

    def tree(self) -> str:
        """Format the search as a text tree.

        Returns:
            One node per line, with its score and a star if on the submitted path. A merge is under its first parent.
        """
        starred = collect_ancestors(self.submitted)
        visited = sorted((node for node in self.graph if node.visit), key=lambda node: node.visit or 0)
        shown = set(starred)
        for node in visited:
            if len(shown) < MAX_TREE_LINES:
                shown.update(node.path())
        lines = list(_iter_tree_lines(self.graph[0], shown, starred))
        if num_hidden := len(self.graph) - len(shown):
            lines.append(f"({num_hidden:,} more thoughts not shown)")
        return "\n".join(lines)


def _iter_tree_lines(root: Node, shown: set[Node], starred: set[Node]) -> Iterator[str]:
    stack = [(root, "", "")]
    while stack:
        node, prefix, indent = stack.pop()
        star = "* " if node in starred and node is not root else ""
        score = "" if node.score is None else f"[{node.score:.2f}] "
        yield f"{prefix}{star}{score}{_format_single_line(node.thought)}{' (pruned)' if node.pruned else ''}"
        children = [child for child in node.children if child in shown and child.parents[0] is node]
        indent = indent[-MAX_INDENT:]
        for child in reversed(children):
            branch, continuation = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
            stack.append((child, indent + branch, indent + continuation))


def strip_control_characters(text: str) -> str:
    """Remove control characters, with which a model's text could send commands to a terminal."""
    return "".join(character for character in text if character.isprintable() or character == "\n")


def _format_single_line(text: str) -> str:
    line = strip_control_characters(" ".join(text.split()))
    return line if len(line) <= MAX_THOUGHT_CHARS else line[: MAX_THOUGHT_CHARS - 1] + "…"
