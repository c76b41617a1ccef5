"""The Python API. It takes the command line's settings, as keywords or as "key=value" strings."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from .config.compose import is_named_model
from .config.overrides import Grid
from .config.sweep import COMPONENTS, MODEL_ROLES, wrap_literal
from .core import Backend, CapReached, RequestFailed, Scorer, Strategy, Task, UserError
from .experiment import run_experiment, write_report_in_thread
from .models.cost_limit import BilledCost
from .models.function import Function, TextFunction, Toolbox, get_function_name
from .report.results import Results, load
from .runner.dry_run import Estimate, estimate_usage
from .runner.episode import Solution, run_episode
from .runner.invocation import ParsedArguments
from .runner.progress import configure_logging
from .runner.redaction import format_python_call
from .runner.scheduler import RunHooks, cancel_on_sigterm, open_gateway
from .scorers.function import FunctionScorer, ScoreFunction

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

ToolSet = Sequence[TextFunction] | Mapping[str, TextFunction]


async def asolve(
    question: str | None = None,
    *overrides: str,
    task: str | Task | None = None,
    strategy: str | Strategy | None = None,
    model: str | Backend | TextFunction | None = None,
    scorer: str | Scorer | ScoreFunction | None = None,
    example: str | int | None = None,
    tools: ToolSet = (),
    config_dir: str | Path | None = None,
    **settings: Any,
) -> Solution:
    """Run one strategy on one problem, without writing result files.

    Args:
        question: The text of the problem. Pass either this or `example`.
        *overrides: Settings as "key=value" strings.
        task: A task's config name or instance. With `question`, the default is "qa".
        strategy: A strategy's config name or instance.
        model: A backend's config name or instance, or a function from a prompt to text.
        scorer: A scorer's config name or instance, or a scoring function.
        example: The id or 1-based position of one of the task's examples.
        tools: Functions that the model may call.
        config_dir: A directory of additional config files.
        **settings: Other settings, with `__` for a dot.

    Returns:
        The answer, with its search graph, grade and usage.

    Raises:
        UserError: A setting is invalid or has several values.
        RequestFailed: A request failed after all retries.
        CapReached: `max_usd` or `max_total_tokens` stopped the search.
    """
    if (question is None) == (example is None):
        raise UserError(f"Pass either question or example, got {'neither' if question is None else 'both'}.")
    components = {"task": task, "strategy": strategy, "model": model, "scorer": scorer}
    named = {"question": question, "example": example, **components}
    settings |= {key: value for key, value in named.items() if value is not None}
    parsed, toolbox = _parse_call(overrides, settings, tools, config_dir)
    _reject_dry_run(parsed)
    jobs = parsed.run_config.jobs
    if len(jobs) > 1:
        raise UserError(f"solve takes one value for each setting, got {len(jobs)} jobs. Use run for a sweep.")
    if parsed.launcher_config is not None:
        raise UserError("solve runs in this process, so hydra/launcher does not apply. Use run.")
    gateway = await open_gateway(parsed.run_config)
    try:
        async with gateway:
            return Solution.from_episode(await run_episode(jobs[0], jobs[0].examples[0], gateway, toolbox))
    finally:
        if gateway.billed_cost != BilledCost():
            logger.info("%s.", gateway.billed_cost)


async def arun(*overrides: str, tools: ToolSet = (), config_dir: str | Path | None = None, **settings: Any) -> Results:
    """Run a sweep, and write its tables, figures and report to the directory `out`.

    Args:
        *overrides: Settings as "key=value" strings.
        tools: Functions that the model may call.
        config_dir: A directory of additional config files.
        **settings: Settings, with `__` for a dot. A list, range or array sweeps its setting. `report=False` skips the
            tables, figures and report.

    Returns:
        The results in `out`, including rows for failed and unfinished episodes.

    Raises:
        UserError: A setting is invalid.
        RequestFailed: No episode finished, and at least one failed.
        CapReached: `max_usd` or `max_total_tokens` stopped every episode.
    """
    parsed, toolbox = _parse_call(overrides, settings, tools, config_dir)
    _reject_dry_run(parsed)
    if tools and parsed.launcher_config is not None:
        raise UserError("tools run in this process, so they cannot be combined with hydra/launcher.")
    results: list[Results] = []

    async def on_finish(directory: Path) -> None:
        has_report = parsed.run_config.options.report
        results.append((await write_report_in_thread(directory)).results if has_report else load(directory))

    stats = await run_experiment(parsed, RunHooks(tools=toolbox), on_finish)
    if not stats.finished:
        raise (RequestFailed if stats.errors else CapReached)(" ".join(stats.describe_incomplete_episodes()))
    for message in stats.describe_incomplete_episodes():
        logger.warning(message)
    return results[0]


async def aestimate(*overrides: str, config_dir: str | Path | None = None, **settings: Any) -> Estimate:
    """Estimate the usage of `run` with the same arguments, without sending a request.

    Returns:
        Ranges of requests, completions, tokens and cost in USD, for each job and in total.

    Raises:
        UserError: A setting is invalid.
    """
    parsed, _ = _parse_call(overrides, settings, (), config_dir)
    return await estimate_usage(parsed.run_config)


def _make_blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Wrap `function` to run on a new event loop in a thread, since a notebook's loop is already running."""

    @wraps(function, assigned=["__doc__", "__module__"])
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        loop = asyncio.new_event_loop()
        task = loop.create_task(function(*args, **kwargs))

        def run_loop() -> T:
            with asyncio.Runner(loop_factory=lambda: loop):
                return loop.run_until_complete(task)

        with cancel_on_sigterm(task), ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(run_loop).result()
            finally:
                if not task.done():  # interrupted: stop sending requests
                    loop.call_soon_threadsafe(task.cancel)

    call.__name__ = call.__qualname__ = function.__name__.removeprefix("a")
    return call


solve = _make_blocking(asolve)
run = _make_blocking(arun)
estimate = _make_blocking(aestimate)


def _parse_call(
    overrides: Sequence[str], settings: Mapping[str, Any], tools: ToolSet, config_dir: str | Path | None
) -> tuple[ParsedArguments, Toolbox | None]:
    configure_logging()
    for text in overrides:
        if not isinstance(text, str):
            raise UserError(f"Pass one argument for each 'key=value' string, got a {type(text).__name__}.")
    toolbox = Toolbox(tools) if tools else None
    grid: Grid = {"task.tools": [wrap_literal("task.tools", toolbox.descriptions)]} if toolbox else {}
    for keyword, value in _iter_keywords(settings):
        key = keyword.replace("__", ".")
        value = value.tolist() if hasattr(value, "tolist") else value  # from NumPy or pandas
        values = list(value) if isinstance(value, list | tuple | range) else [value]
        if not values:
            raise UserError(f"{key} must have at least one value, got {value!r}.")
        for item in values:
            if (key in COMPONENTS or is_named_model(key)) and isinstance(item, type):
                raise UserError(f"{key} must be an instance, got a class. Pass {item.__name__}().")
        grid[key] = [wrap_literal(key, item) for item in _wrap_functions(key, values)]
    extras = {name: value for name, value in (("tools", tools), ("config_dir", config_dir)) if value}
    call = format_python_call("run", overrides, {**settings, **extras})
    config_name = settings.get("config_name", "config")
    return ParsedArguments(overrides, grid, config_dir, command_line=call, config_name=config_name), toolbox


def _iter_keywords(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the keywords that are settings, with `models={...}` as one keyword per name."""
    for keyword, value in settings.items():
        if keyword == "models" and isinstance(value, Mapping):
            yield from ((f"models.{name}", model) for name, model in value.items())
        elif keyword != "config_name":
            yield keyword, value


def _wrap_functions(key: str, values: Sequence[Any]) -> Sequence[Any]:
    """Wrap callables as backends or scorers, numbering duplicate names to keep their rows distinct."""
    if key not in (*MODEL_ROLES, "scorer") and not is_named_model(key):
        return values
    wrapper = FunctionScorer if key == "scorer" else Function
    name_counts: Counter[str] = Counter()
    wrapped = []
    for value in values:
        if callable(value):
            name_counts[name := get_function_name(value)] += 1
            value = wrapper(function=value, name=name if name_counts[name] == 1 else f"{name} {name_counts[name]}")
        wrapped.append(value)
    return wrapped


def _reject_dry_run(parsed: ParsedArguments) -> None:
    if parsed.run_config.options.dry_run:
        raise UserError("dry_run is only for the command line. Call tot_bench.estimate with the same settings.")
