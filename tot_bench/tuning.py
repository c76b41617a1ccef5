"""Tunes settings with a Hydra sweeper plugin. All trials share the cache, the cost limits and the output directory."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, open_dict

from .analysis.units import COMPUTE_UNITS
from .config.compose import create_loader
from .core import UserError
from .runner.episode import Episode, start_daemon_thread
from .runner.ignored_settings import check_ignored_settings
from .runner.invocation import ParsedArguments
from .runner.progress import RunStats
from .runner.scheduler import RunHooks, run_locally

logger = logging.getLogger(__name__)

SELECTION_BIAS_NOTICE = (
    "A sweeper chose these settings on these examples, so the best trial's score is biased upward. "
    "Confirm it on other examples, with offset"
)

Objective = list[float]  # the mean score, then the mean of the unit in `minimize` if it is set


async def run_trials(parsed: ParsedArguments, hooks: RunHooks, stats: RunStats) -> None:
    """Run the trials that the sweeper proposes, until it ends or a trial is incomplete, and total them in `stats`."""
    unit = parsed.run_config.options.minimize
    if unit is not None and unit not in COMPUTE_UNITS:
        raise UserError(f"minimize must be one of {', '.join(COMPUTE_UNITS)}, got {unit!r}.")
    check_ignored_settings(parsed.run_config.jobs)  # a trial has only one value of each setting
    loop, trials = asyncio.get_running_loop(), _TrialRunner(parsed, hooks, stats)
    proposals: asyncio.Queue[tuple[Sequence[str], Future[Objective]] | None] = asyncio.Queue()
    stopped: Future[Objective] = Future()

    def evaluate_trial(overrides: Sequence[str]) -> Objective:  # runs in the sweeper's thread
        if not stopped.done():
            objective: Future[Objective] = Future()
            stopped.add_done_callback(lambda _: objective.cancel())
            loop.call_soon_threadsafe(proposals.put_nowait, (overrides, objective))
            with suppress(CancelledError):
                return objective.result()
        raise SystemExit  # ends the thread. A plugin would log an `Exception` as a failed trial, and propose the next

    _, sweep = start_daemon_thread(lambda: _run_sweeper(parsed, evaluate_trial), "sweeper")
    sweep.add_done_callback(lambda _: stopped.done() or loop.call_soon_threadsafe(proposals.put_nowait, None))
    try:
        while proposal := await proposals.get():
            if (objective := await trials.run_trial(proposal[0])) is None:
                return
            proposal[1].set_result(objective)
        sweep.result()
    finally:
        stopped.cancel()
        trials.log_best_trials()


class _TrialRunner:
    """Runs each trial as a sweep over seeds, under what remains of the cost limits."""

    def __init__(self, parsed: ParsedArguments, hooks: RunHooks, stats: RunStats) -> None:
        self._parsed, self._hooks, self._stats = parsed, hooks, stats
        self._options = parsed.run_config.options
        self._trial_stats: list[RunStats] = []
        self._objectives: dict[str, Objective] = {}
        stats.total = 0

    async def run_trial(self, overrides: Sequence[str]) -> Objective | None:
        """Return the objective, or None if an episode is incomplete, since the others would be a biased sample."""
        name = " ".join(overrides)
        if name in self._objectives:
            return self._objectives[name]
        run_config = self._parsed.build_trial(overrides)
        options = self._options.model_copy(
            update={"out": self._parsed.run_config.output_directory, **self._get_limits()}
        )
        run_config = replace(run_config, options=options, is_trial=True, search_space_jobs=self._parsed.run_config.jobs)
        trial_stats = RunStats(len(run_config.episodes), adaptations=[SELECTION_BIAS_NOTICE])
        self._trial_stats.append(trial_stats)
        self._stats.total += trial_stats.total
        values: list[Objective] = []

        def on_episode(episode: Episode, _: RunStats) -> None:
            if not episode.failure:
                values.append(self._get_objective(episode.row))

        try:
            hooks = replace(self._hooks, on_episode=on_episode)
            await run_locally(run_config, hooks, trial_stats)
        finally:
            self._stats.aggregate_shards(self._trial_stats)
            self._stats.report_directory = trial_stats.report_directory or self._stats.report_directory
        if trial_stats.finished < trial_stats.total:
            logger.warning("Trial %d is incomplete, so the sweeper stops: %s", len(self._trial_stats), name)
            return None
        self._objectives[name] = [fmean(column) for column in zip(*values, strict=True)]
        logger.info("Trial %d: %s", len(self._trial_stats), self._describe_trial(name))
        return self._objectives[name]

    def log_best_trials(self) -> None:
        """Log the best trial or, with two objectives, the Pareto frontier."""
        title, best_score = "Pareto-optimal trial" if self._options.minimize else "Best trial", float("-inf")
        for name, (score, *_) in sorted(self._objectives.items(), key=lambda item: (item[1][1:], -item[1][0])):
            if score > best_score:
                best_score = score
                logger.info("%s: %s", title, self._describe_trial(name))

    def _get_limits(self) -> dict[str, float]:
        cost = self._stats.billed_cost
        charged_tokens = math.ceil(sum(stats.charged_tokens for stats in self._trial_stats))
        used = {"max_usd": cost.usd + cost.unconfirmed_usd, "max_total_tokens": charged_tokens}
        limits = {name: getattr(self._options, name) for name in used}
        return {name: max(0, limit - used[name]) for name, limit in limits.items() if limit is not None}

    def _get_objective(self, row: dict[str, Any]) -> Objective:
        row = row | {"tokens": row["prompt_tokens"] + row["completion_tokens"]}
        columns = ["score", *filter(None, [self._options.minimize])]
        for column in columns:
            if row.get(column) is None:
                raise UserError(f"A sweeper needs the {column} of every episode, but it is unknown in this run.")
        return [float(row[column]) for column in columns]

    def _describe_trial(self, name: str) -> str:
        score, *amounts = self._objectives[name]
        compute = [f"{self._options.minimize} {amount:,.6g}" for amount in amounts]
        return f"{name} ({', '.join([f'score {score:.1%}', *compute])})"


def _run_sweeper(parsed: ParsedArguments, evaluate_trial: Callable[[Sequence[str]], Objective]) -> None:
    """Run the plugin on an empty Hydra app, whose task function passes each trial's overrides to `evaluate_trial`."""
    directory = parsed.run_config.output_directory.resolve() / ".sweeper"
    directory.mkdir(parents=True, exist_ok=True)
    loader = create_loader(directory)
    overrides = [
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
        "hydra.output_subdir=null",
        "hydra.sweep.subdir=.",
    ]
    overrides.append("hydra.job.chdir=false")
    config = loader.load_configuration(None, overrides, RunMode.MULTIRUN)
    with open_dict(config):
        config.hydra.sweep.dir = str(directory)
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir='{directory}'")
        config.hydra.sweeper = parsed.sweeper_config
    has_compute_objective = parsed.run_config.options.minimize is not None
    sign = _configure_sweeper(config.hydra.sweeper, has_compute_objective)

    def run_task(_: DictConfig) -> float | Objective:
        score, *amounts = evaluate_trial([text.lstrip("+") for text in HydraConfig.get().overrides.task])
        return [sign * score, *amounts] if amounts else sign * score

    setup_globals()
    context = HydraContext(loader, Callback())  # type: ignore[arg-type]  # its hooks are no-ops
    try:
        sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=run_task, config=config)
        sweeper.sweep([f"++{text}" for text in parsed.search_space.values()])
    except Exception as error:  # plugins share no exception base class
        raise UserError(f"The sweeper failed: {' '.join(str(error).split())}") from error


def _configure_sweeper(sweeper: DictConfig, has_compute_objective: bool) -> int:
    """Set the plugin's directions and default seed. Return the sign that makes it maximise the score."""
    if "params" in sweeper:
        sweeper.params = None  # they are in the search space
    if "sampler" in sweeper and sweeper.sampler.get("seed", 0) is None:
        sweeper.sampler.seed = 0  # so that a rerun proposes the same trials, and the cache answers them
    if "direction" not in sweeper:
        return -1
    sweeper.direction = ["maximize", "minimize"] if has_compute_objective else "maximize"
    return 1
