"""Runs an experiment, writes its report, and displays the outcome in the terminal."""

import argparse
import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import yaml
from rich import box
from rich.console import Console
from rich.table import Table

from .core import UserError
from .report.formatting import format_count
from .report.results import ReportContents
from .runner.dry_run import EstimateRange, UsageEstimate, estimate_usage
from .runner.episode import Episode, Solution, strip_control_characters
from .runner.invocation import ParsedArguments
from .runner.jobs import Job, RunConfig, format_job_names
from .runner.launcher import launch_shards
from .runner.progress import ProgressDisplay, RunStats, configure_logging
from .runner.redaction import format_command_line
from .runner.scheduler import RunHooks, SigtermInterrupt, cancel_on_sigterm, run_locally
from .tuning import run_trials

logger = logging.getLogger(__name__)

EXIT_INCOMPLETE = 3


async def run_experiment(
    parsed: ParsedArguments, hooks: RunHooks, on_finish: Callable[[Path], Awaitable[None]]
) -> RunStats:
    """Run all episodes. Even after an error or interrupt, log the billed cost and update the report.

    If the run completes with a finished episode, `on_finish` receives the output directory and must write the report.
    """
    stats = RunStats(len(parsed.run_config.episodes))
    has_report = parsed.run_config.options.report
    with cancel_on_sigterm(asyncio.current_task()):
        try:
            if parsed.sweeper_config is not None:
                await run_trials(parsed, hooks, stats)
            elif parsed.launcher_config is None:
                await run_locally(parsed.run_config, hooks, stats)
            else:
                await launch_shards(parsed, hooks, stats)
        except BaseException:
            stats.log_billed_cost()  # first, since a job scheduler may soon kill this process
            if stats.report_directory and has_report:
                report = await write_report_in_thread(stats.report_directory)
                logger.info("The finished episodes are in %s.", report.report_path)
            raise
        try:
            if stats.report_directory and stats.finished:
                await on_finish(stats.report_directory)
            elif stats.report_directory and has_report:  # not displayed, since it has only the results of previous runs
                await write_report_in_thread(stats.report_directory)
        finally:
            stats.log_billed_cost()
    return stats


async def write_report_in_thread(directory: Path) -> ReportContents:
    from .report.writer import write_report  # a dry run or an invalid command must not wait for matplotlib

    return await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, write_report, [directory], directory))


def run_command(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    """Run the main command, log an expected error as one line, and return the exit status."""
    configure_logging()
    try:
        parsed = _parse_options(options, arguments)
        if options.cfg:
            configs = [{key: job[key] for key in job if key != "choices"} for job in parsed.job_configs]
            print(yaml.safe_dump_all(configs, sort_keys=False))
            return 0
        if parsed.search_space:
            logger.info("The sweeper searches %s.", ", ".join(parsed.search_space))
        else:
            logger.info(_describe_run(parsed.run_config))
        if parsed.run_config.options.dry_run:
            _print_estimate(parsed.run_config)
            if parsed.search_space:
                logger.info("These jobs are the corners of the search space. Each trial costs about as much as one.")
            return 0
        return _run_with_progress(parsed)
    except UserError as error:
        logger.error("error: %s", error)
    except OSError as error:
        logger.error("error: %s. Completions so far are cached; fix this and run the command again.", error)
    except KeyboardInterrupt as interrupt:
        logger.warning("Interrupted. Run the same command to resume: completions so far are cached.")
        return 143 if isinstance(interrupt, SigtermInterrupt) else 130
    return 1


def _parse_options(options: argparse.Namespace, arguments: Sequence[str]) -> ParsedArguments:
    parsed = ParsedArguments(
        [text for text in options.overrides if not (options.cfg and text == "job")],  # Hydra's `--cfg job`
        config_dir=options.config_dir,
        command_line=format_command_line(arguments),
        config_name=options.config_name,
        multirun=options.multirun,
    )
    for key, values in parsed.grid.items():
        if len(values) > 1 and not options.multirun:
            raise UserError(f"{key} has several values. Add -m to sweep them, or quote the value: \"{key}='a,b'\".")
    return parsed


def _run_with_progress(parsed: ParsedArguments) -> int:
    progress = ProgressDisplay(parsed.run_config)
    single_episodes: list[Episode] = []

    def on_episode(episode: Episode, stats: RunStats) -> None:
        if episode.job.dataset.is_single_example and not episode.failure:
            single_episodes.append(episode)
        progress.log_if_due(stats)

    async def on_finish(directory: Path) -> None:
        from .report.writer import print_report, write_report

        progress.stop()
        _print_solutions(parsed.run_config.jobs, single_episodes)
        if not parsed.run_config.options.report:
            logger.info("Results: %s", directory)
            return
        report = write_report([directory], directory)  # a thread would not reuse the memory that episodes freed
        if single_episodes:
            logger.info("Prompts and completions: %s", report.report_path)
        else:
            print_report(report)

    try:
        stats = asyncio.run(run_experiment(parsed, RunHooks(on_episode, progress.update), on_finish))
    finally:
        progress.stop()
    messages = stats.describe_incomplete_episodes()
    for message in messages:
        logger.warning(message)
    return EXIT_INCOMPLETE if messages else 0


def _describe_run(run_config: RunConfig) -> str:
    text = f"{format_count(len(run_config.jobs), 'job')}, {format_count(len(run_config.episodes), 'episode')}."
    for job in run_config.jobs:
        if job.limit and job.limit < (total := len(job.dataset.examples)):
            subset = (
                "a random" if job.dataset.shuffle is not None else "the next" if job.dataset.offset else "the first"
            )
            return f"{text} limit={job.limit}: {subset} {job.limit} of {total:,} examples; limit=null runs all."
    return text


def _print_solutions(jobs: Sequence[Job], episodes: Sequence[Episode]) -> None:
    names = dict(zip(map(id, jobs), format_job_names(jobs), strict=True))
    for episode in sorted(episodes, key=lambda episode: list(names).index(id(episode.job))):
        solution, source = Solution.from_episode(episode), episode.job.columns["source"]
        is_unverified = solution.confidence is not None and not solution.submitted.solved
        details = [
            *([] if solution.score is None else [f"score {solution.score:.2f}"]),
            *([f"confidence {solution.confidence:.0%}"] if is_unverified else []),
            format_count(episode.row["nodes_visited"], "node"),
            format_count(solution.usage.completions, "completion"),
            format_count(solution.usage.tokens, "token"),
            f"stopped: {solution.stop_reason}",
        ]
        print(f"\n{names[id(episode.job)]}{'' if source == 'live' else f' ({source})'}\n{solution.tree()}")
        print(f"\nAnswer: {strip_control_characters(solution.answer or 'none')}\n{', '.join(details)}")


def _print_estimate(run_config: RunConfig) -> None:
    estimate = asyncio.run(estimate_usage(run_config))
    table = Table("job", "examples", "requests", "tokens", "cost", box=box.SIMPLE_HEAD, show_edge=False)
    for job, name, usage in zip(run_config.jobs, format_job_names(run_config.jobs), estimate.jobs, strict=True):
        table.add_row(name, f"{len(job.examples):,}", *_format_cells(usage))
    table.add_row("total, uncached", "", *_format_cells(estimate.total), style="bold")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    lines = [
        "Dry run: nothing was sent. Simulated estimates, from an accurate, concise model to a weak, verbose one.",
        "The total excludes cached samples, and counts samples that jobs share once.",
        *estimate.warnings,
    ]
    max_usd, cost = run_config.options.max_usd, estimate.total.usd
    if cost is None:
        lines.append("A price is unknown. Set 'model.price={input:1,output:4}' (USD per million tokens).")
    elif max_usd is not None and cost.high > max_usd:
        lines.append(f"max_usd={max_usd:g} {'will likely' if cost.likely > max_usd else 'may'} stop this run early.")
    console.print("\n".join(lines), soft_wrap=True)


def _format_cells(usage: UsageEstimate) -> list[str]:
    cost = _format_range(usage.usd, "$") if usage.usd else "no price"
    return [_format_range(usage.requests), _format_range(usage.tokens), cost]


def _format_range(estimate: EstimateRange, unit: str = "") -> str:
    low, likely, high = map(_format_two_digits, estimate)
    return f"{unit}{likely}" if low == high else f"{unit}{likely} ({low}–{high})"


def _format_two_digits(number: float) -> str:
    number = float(f"{number:.2g}")
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:g}{suffix}"
    return f"{number:f}".rstrip("0").rstrip(".")
