"""The output of a run: table rows, the manifest, and an atomic commit that never loses previous results."""

import json
import logging
import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from operator import attrgetter
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from tot_bench.core import Example, UserError
from tot_bench.core.request import SOLUTION_KINDS
from tot_bench.results.reader import RunReader
from tot_bench.results.resume import PreviousResults
from tot_bench.results.schema import (
    COMMIT_DIRECTORY_NAME,
    FORMAT_VERSION,
    GROUP_PREFIX,
    MANIFEST_NAME,
    JobRecord,
    read_manifest,
)
from tot_bench.results.writer import Columns, EpisodeRows, merge_tables, read_episodes

from .episode import Episode, collect_ancestors
from .jobs import RunConfig
from .progress import RunStats

logger = logging.getLogger(__name__)

MAX_QUESTION_CHARS = 300
INCOMPLETE_DIRECTORY = "incomplete"
_RESULT_FILES = ("nodes.parquet", "calls.parquet", "episodes.parquet", MANIFEST_NAME)  # in commit order
_LIBRARIES = ("tot-bench", "hydra-core", "openai", "genai-prices", "torch", "transformers", "datasets", "pyarrow")

# Columns that are `Node` attributes of the same name.
_NODE_FIELDS = (
    *("operation", "depth", "thought", "answer_group", "score", "raw_score", "verdicts", "visit", "calls", "tokens"),
    *("finished", "expanded", "pruned", "repeat", "rejected", "truncated", "model", "vote_weight"),
)


def build_example_columns(example: Example) -> dict[str, Any]:
    groups = {GROUP_PREFIX + name: value for name, value in example.groups.items()}
    return {"example_id": example.id, "question": example.problem.statement[:MAX_QUESTION_CHARS], **groups}


def build_episode_rows(episode: Episode) -> EpisodeRows:
    nodes, calls = _build_node_columns(episode), _build_call_columns(episode)
    texts = [nodes.get("thought", ()), calls["prompt"], *calls["replies"], *calls["reasoning"]]
    size = sum([sum(map(len, column)) for column in texts]) + 400 * (len(texts[0]) + len(texts[1]))
    return EpisodeRows(dict(episode.row), nodes, calls, size)


def _build_node_columns(episode: Episode) -> Columns:
    """Build the columns of the node table. A failed episode has none."""
    if episode.submitted is None or episode.grader is None:
        return {}
    nodes = episode.search.nodes
    task, example = episode.job.task, episode.example
    on_path = collect_ancestors(episode.submitted)
    drawings = [task.draw(example, node.state, node.parsed_outputs) for node in nodes]
    return {
        **{name: list(map(attrgetter(name), nodes)) for name in _NODE_FIELDS},
        "node": [node.id for node in nodes],
        "parents": [[parent.id for parent in node.parents] for node in nodes],
        "drawing": [drawing.to_json() if drawing else None for drawing in drawings],
        "proposer_confidence": [node.confidence for node in nodes],
        "completion_index": _list_completion_indices(episode),
        "submitted": [node in on_path for node in nodes],
        **_build_node_usage_columns(episode),
        "leader": [node.leader.id if node.leader else None for node in nodes],
        **_build_graded_columns(episode),
        **episode.node_metrics,
    }


def _list_completion_indices(episode: Episode) -> list[int | None]:
    """Return the index of each node's completion in its first call, or None if it has no single completion."""
    calls = episode.search.meter.transcript
    indices = {
        (index, id(item)): position
        for index, call in enumerate(calls)
        for position, item in enumerate(call.completions)
    }
    return [indices.get((node.calls[0], id(node.completion))) if node.calls else None for node in episode.search.nodes]


def _build_node_usage_columns(episode: Episode) -> Columns:
    """Build each node's own and cumulative usage. A unit that is unknown for the episode is empty for every node."""
    nodes, row = episode.search.nodes, episode.row
    usages, empty = [node.cumulative_usage for node in nodes], [None] * len(nodes)
    columns: Columns = {
        "spent_completions": [usage.completions for usage in usages],
        "spent_completion_tokens": [usage.completion_tokens for usage in usages],
        "spent_tokens": [usage.tokens for usage in usages],
        "spent_sequential_tokens": [usage.sequential_tokens for usage in usages],
        **dict.fromkeys(["spent_usd", "spent_flops", "seconds", "spent_latency_seconds"], empty),
    }
    if row["cost_usd"] is not None:
        columns["spent_usd"] = [usage.cost_usd for usage in usages]
    if row["flops"] is not None:
        columns["spent_flops"] = [float(usage.flops or 0) for usage in usages]
    if row["latency_seconds"] is not None:
        columns["seconds"] = [node.completion.seconds if node.completion else 0.0 for node in nodes]
        columns["spent_latency_seconds"] = [usage.latency_seconds for usage in usages]
    return columns


def _build_graded_columns(episode: Episode) -> Columns:
    """Build the node columns that depend on the reference answer."""
    task, example, grader, nodes = episode.job.task, episode.example, episode.grader, episode.search.nodes
    assert grader is not None
    attempts = {node for node in nodes if node.operation in SOLUTION_KINDS}
    answers = [grader.get_answer(node) or None for node in nodes]
    grades = [
        grader.get_grade(node) if answer or node in attempts else None
        for node, answer in zip(nodes, answers, strict=True)
    ]
    leaders = {leader: grader.get_grade(leader) for leader in {node.leader for node in nodes} if leader}
    leader_grades = [leaders[node.leader] if node.leader else None for node in nodes]
    unparseable = {node for node in attempts if node.state is example.problem.root}
    return {
        "answer": answers,
        "leader_score": [grade.score if grade else None for grade in leader_grades],
        "leader_solved": [grade.solved if grade else None for grade in leader_grades],
        "oracle_score": [grade.score if grade else None for grade in grades],
        "oracle_solved": [grade.solved if grade else None for grade in grades],
        "solvable": [None if node in unparseable else grader.is_solvable(node) for node in nodes],
        "good_moves": [task.count_solvable_moves(example, node.state) if node.expanded else None for node in nodes],
        "dead_step": [
            task.find_first_unsolvable_step(example, node.state) if node in attempts else None for node in nodes
        ],
    }


def _build_call_columns(episode: Episode) -> Columns:
    calls = episode.search.meter.transcript
    return {
        "call": list(range(len(calls))),
        "role": [call.role for call in calls],
        "kind": [call.request.kind for call in calls],
        "prompt": [call.request.prompt for call in calls],
        "prompt_tokens": [call.completions[0].prompt_tokens for call in calls],
        "first_draw": [call.request.draws[0] for call in calls],
        "replies": [[completion.text for completion in call.completions] for call in calls],
        "reasoning": [[completion.reasoning for completion in call.completions] for call in calls],
        "tokens": [[completion.completion_tokens for completion in call.completions] for call in calls],
        "seconds": [[completion.seconds for completion in call.completions] for call in calls],
        "finishes": [[completion.finish for completion in call.completions] for call in calls],
    }


def _write_manifest(
    directory: Path, run_config: RunConfig, stats: RunStats, jobs: Sequence[JobRecord], previous: Mapping[str, Any]
) -> None:
    """Write the manifest. `previous` is the manifest of the resumed episodes, or empty."""
    commands = dict.fromkeys([*previous.get("earlier_commands", []), previous.get("command")])
    manifest = {
        "format_version": FORMAT_VERSION,
        "run": uuid4().hex,
        "fingerprint": run_config.fingerprint,
        "command": run_config.command_line,
        "earlier_commands": [
            command_line for command_line in commands if command_line and command_line != run_config.command_line
        ],
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": _get_library_versions(),
        "adaptations": list(dict.fromkeys([*stats.adaptations, *previous.get("adaptations", [])])),
        "options": run_config.options.model_dump(mode="json", include={"max_usd", "max_total_tokens"}),
        "jobs": jobs,
    }
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest, indent=1))


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


@contextmanager
def lock_output_directory(run_config: RunConfig) -> Iterator[Path]:
    """Lock the output directory, and yield an empty staging directory inside it."""
    directory = run_config.output_directory
    _validate_output_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise UserError(f"Another command is writing to {directory}.") from error
    with lock:
        _finish_commit(directory)  # the previous run may have been killed during its commit
        staging = directory / ".staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def commit_results(run_config: RunConfig, staging: Path, stats: RunStats) -> None:
    """Move the staged tables into the output directory, merged with the previous episodes that were not rerun."""
    if stats.unfinished == stats.total:
        return
    directory = destination = run_config.output_directory
    _write_manifest(staging, run_config, stats, run_config.build_job_records(stats.served_models), {})
    source: Path | None = staging
    if (directory / MANIFEST_NAME).exists():
        try:
            source = _merge_previous_results(run_config, staging, stats)
        except UserError:
            logger.warning(
                f"The results in {directory} were corrupt. They are backed up in {_copy_to_backup(directory)}."
            )
    if (directory / INCOMPLETE_DIRECTORY / MANIFEST_NAME).exists():
        shutil.rmtree(directory / INCOMPLETE_DIRECTORY)
    if source is None:
        destination = directory / INCOMPLETE_DIRECTORY
        destination.mkdir(exist_ok=True)
        logger.warning(
            f"{directory} already holds more complete results, and is unchanged. This run is in {destination}."
        )
    (source or staging).replace(destination / COMMIT_DIRECTORY_NAME)
    _finish_commit(destination)
    if stats.finished or (destination / "episodes.csv").exists():
        stats.report_directory = destination


def _merge_previous_results(run_config: RunConfig, staging: Path, stats: RunStats) -> Path | None:
    """Return the directory with the tables to commit, or None to keep the previous results unchanged."""
    directory = run_config.output_directory
    previous = RunReader(directory)
    comparison = PreviousResults(previous, run_config.build_job_records(stats.served_models), read_episodes(staging))
    if comparison.loses_results and not comparison.adds_results and stats.finished < stats.total:
        return None
    source = staging
    if resumed := comparison.collect_resumed_episodes():
        source = staging / "merged"
        source.mkdir()
        merge_tables([staging], source, comparison.jobs, resumed)
        _write_manifest(source, run_config, stats, comparison.jobs, previous.manifest)
        if not run_config.is_trial:
            logger.info("%s also keeps %d episodes of previous runs.", directory, len(resumed.episodes))
        for task in comparison.list_changed_tasks():
            logger.warning(
                f"Some ran with other prompts for {task}, so they are reported separately. "
                "To compare or pool them, add their strategies and seeds to this command."
            )
    if comparison.loses_results:
        logger.warning(f"Previous results of the same jobs differ. They are backed up in {_copy_to_backup(directory)}.")
    return source


def _validate_output_directory(directory: Path) -> None:
    if directory.is_file():
        raise UserError(f"out must be a directory, but '{directory}' is a file.")
    if (directory / COMMIT_DIRECTORY_NAME).exists():
        return
    if (directory / MANIFEST_NAME).exists():
        read_manifest(directory)  # raises for another program's manifest or a later format version
    elif directory.exists() and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise UserError(f"out must be empty or a results directory, but '{directory}' holds other files.")


def _copy_to_backup(directory: Path) -> Path:
    backup = directory / f"earlier-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    backup.mkdir()
    for name in _RESULT_FILES:
        if (directory / name).exists():
            shutil.copy2(directory / name, backup / name)
    return backup


def _finish_commit(directory: Path) -> None:
    for name in _RESULT_FILES:
        if (directory / COMMIT_DIRECTORY_NAME / name).exists():
            (directory / COMMIT_DIRECTORY_NAME / name).replace(directory / name)
    shutil.rmtree(directory / COMMIT_DIRECTORY_NAME, ignore_errors=True)
