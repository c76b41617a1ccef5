"""The statistics of a run, and their display on stderr: log messages and a progress bar."""

import logging
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from tot_bench.models.cost_limit import BilledCost

from .episode import UNFINISHED, Episode, strip_control_characters
from .jobs import RunConfig, ServedModel

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10  # between progress messages, when stderr is not a terminal
_LONG_RUN_SECONDS = 300  # after this, the interval is six times as long

# The log and the progress bar share one console, so that messages appear above the bar.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


class _PlainTextHandler(RichHandler):
    def render(self, *, record: logging.LogRecord, **_: object) -> Text:
        """Render the message alone: no level or time column, markup, wrapping or control characters."""
        return Text(strip_control_characters(self.format(record)))


def configure_logging() -> None:
    """Send the `tot_bench` logger's messages to stderr, unless it already has a handler."""
    package_logger = logging.getLogger("tot_bench")
    if not package_logger.handlers:
        package_logger.addHandler(_PlainTextHandler(console=_console))
        package_logger.setLevel(package_logger.level or logging.INFO)
        package_logger.propagate = False  # Hydra's launchers add a root handler, which would repeat each message


@dataclass
class RunStats:
    """The episode counts, usage and cost of a run or shard so far."""

    total: int
    finished: int = 0
    errors: int = 0
    graded: int = 0
    score_sum: float = 0.0
    completions: int = 0
    received_completions: int = 0  # includes those of running episodes
    billed_cost: BilledCost = field(default_factory=BilledCost)
    charged_tokens: float = 0.0  # counted against max_total_tokens by this process
    may_charge: bool = False  # whether any backend is not free
    is_cost_complete: bool = True  # False if a worker exited without reporting
    last_error: str | None = None
    cost_limit_message: str | None = None
    adaptations: list[str] = field(default_factory=list)
    served_models: list[ServedModel] = field(default_factory=list)
    report_directory: Path | None = None  # set once stored tables contain a finished episode

    @property
    def unfinished(self) -> int:
        return self.total - self.finished - self.errors

    @property
    def has_billed_cost(self) -> bool:
        return self.may_charge or self.billed_cost != BilledCost()

    def log_billed_cost(self) -> None:
        if self.has_billed_cost:
            logger.info("%s.", self.billed_cost)
            if not self.is_cost_complete:
                logger.warning("A worker exited without reporting, so the cost may exclude its last requests.")

    def record_episode(self, episode: Episode) -> None:
        row = episode.row
        self.completions += row["completions"]
        if episode.failure is None:
            self.finished += 1
        elif row["stop_reason"] == UNFINISHED:
            self.cost_limit_message = str(episode.failure)
        else:
            self.errors += 1
            self.last_error = str(episode.failure)
        if row.get("score") is not None:
            self.graded += 1
            self.score_sum += row["score"]

    def aggregate_shards(self, shards: list["RunStats"]) -> None:
        """Replace the counts with their sums over `shards`."""
        for name in ("finished", "errors", "graded", "score_sum", "completions", "received_completions"):
            setattr(self, name, sum(getattr(shard, name) for shard in shards))
        self.billed_cost = sum((shard.billed_cost for shard in shards), BilledCost())
        self.may_charge = any(shard.may_charge for shard in shards)
        self.is_cost_complete = all(shard.is_cost_complete for shard in shards)
        self.served_models = [served for shard in shards for served in shard.served_models]
        for shard in shards:
            self.last_error = shard.last_error or self.last_error
            self.cost_limit_message = shard.cost_limit_message or self.cost_limit_message
        self.adaptations = list(dict.fromkeys(note for stats in [self, *shards] for note in stats.adaptations))

    def describe_incomplete_episodes(self) -> list[str]:
        """Return one message for the failed episodes and one for the unfinished, if there are any."""
        messages = []
        if self.errors:
            messages.append(
                f"{self.errors:,} of {self.total:,} episodes failed: {self.last_error}. The same command retries them."
            )
        if self.unfinished:
            messages.append(
                f"{self.unfinished:,} of {self.total:,} episodes are unfinished: {self.cost_limit_message}. "
                "To resume, run the command again, with a higher limit if necessary. Completions so far are cached."
            )
        return messages


class ProgressDisplay:
    """A progress bar if stderr is a terminal, and periodic log messages otherwise."""

    def __init__(self, run_config: RunConfig) -> None:
        self._sources = ", ".join(sorted({job.columns["source"] for job in run_config.jobs} - {"live"}))
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = None
        if sys.stderr and sys.stderr.isatty():  # None if it was closed
            text = TextColumn("{task.description}", markup=False)
            columns = (BarColumn(), MofNCompleteColumn(), text, TimeElapsedColumn())
            self._bar = Progress(*columns, console=_console, transient=True, refresh_per_second=4)
            self._task = self._bar.add_task("", total=len(run_config.episodes))
            self._bar.start()

    def update(self, stats: RunStats) -> None:
        if self._bar:
            self._bar.update(self._task, completed=stats.finished + stats.errors, description=self._format_stats(stats))
        self.log_if_due(stats)

    def log_if_due(self, stats: RunStats) -> None:
        now = time.monotonic()
        elapsed = now - self._start_time
        interval = LOG_INTERVAL_SECONDS * (1 if elapsed < _LONG_RUN_SECONDS else 6)
        if not self._bar and now - self._last_log_time >= interval:
            self._last_log_time = now
            logger.info(
                f"{stats.finished + stats.errors:,}/{stats.total:,}: {self._format_stats(stats)}, {elapsed:,.0f} s"
            )

    def stop(self) -> None:
        if self._bar:
            self._bar.stop()

    def _format_stats(self, stats: RunStats) -> str:
        parts = []
        if stats.graded:
            sources = f" ({self._sources})" if self._sources else ""
            parts.append(f"accuracy {stats.score_sum / stats.graded:.0%}{sources}")
        if stats.errors:
            parts.append(f"{stats.errors:,} failed")
        parts.append(f"{max(stats.completions, stats.received_completions):,} completions")
        if stats.has_billed_cost:
            cost = stats.billed_cost
            parts.append("price unknown" if cost.unpriced_tokens else f"${cost.usd:,.2f} billed")
        return ", ".join(parts)
