"""Build the episode explorer's data: an index of all episodes, and their chunks in the page or beside it."""

import hashlib
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tot_bench.core.request import ATTEMPT_KINDS
from tot_bench.results.loader import is_finished, redact_all_home_directories
from tot_bench.results.schema import redact_home_directory

from .episode_chunks import EpisodeChunk, iter_chunks, pack_value, truncate_middle
from .results import ReportContents

CHUNK_DIRECTORY_NAME = "report_episodes"
MAX_EMBEDDED_BYTES = 8_000_000  # of packed chunks, in addition to the episodes of `--episode`

_ADDED_EPISODES_TAG = re.compile(rb'<meta name="added-episodes" content="([0-9a-f ]*)">')
_HEAD_BYTES = 1 << 20
_MAX_PREVIEW_CHARS = 120
_MIN_COMMON_PREFIX_CHARS = 60
_MAX_TOTAL_PREVIEW_CHARS = 3_000_000  # the index is unpacked when the page opens
_MAX_ANSWER_CHARS = 500  # outside the episode's chunk
_EPISODE_COLUMNS = [
    *("episode", "task", "config", "seed", "example_id", "question", "answer", "reference", "stop_reason", "error"),
    *("score", "nodes_visited", "nodes_expanded", "completions", "tokens", "cost_usd", "sequential_tokens"),
]


def hash_episodes(episodes: pd.DataFrame) -> list[str]:
    """Return a stable identifier per episode. Episode numbers change when a run is extended."""
    rows = zip(episodes["config"], episodes["seed"], episodes["example_id"], strict=True)
    return [hashlib.sha256(f"{config} {seed} {example}".encode()).hexdigest()[:16] for config, seed, example in rows]


def read_added_episodes(episodes: pd.DataFrame, report: Path) -> list[int]:
    """Return the episodes that `--episode` added to the existing `report`."""
    if not report.is_file():
        return []
    with report.open("rb") as file:
        match = _ADDED_EPISODES_TAG.search(file.read(_HEAD_BYTES))
    added = set(match[1].decode().split()) if match else set()
    if not added:
        return []
    names = zip(episodes["episode"].tolist(), hash_episodes(episodes), strict=True)
    return [number for number, name in names if name in added]


@dataclass
class _ChunkStore:
    """Embeds chunks up to `MAX_EMBEDDED_BYTES`, and writes the others as scripts, which a local page can load."""

    directory: Path
    names: dict[int, str] = field(default_factory=dict)  # the chunk of each episode
    embedded: dict[str, str] = field(default_factory=dict)  # packed chunks, by name
    embedded_bytes: int = 0

    def add_chunk(self, chunk: EpisodeChunk, *, is_required: bool) -> None:
        name = hashlib.sha256(chunk.packed.encode()).hexdigest()[:16]  # so that a page never loads another's chunk
        self.names |= dict.fromkeys(chunk.episodes, name)
        self.embedded_bytes += 0 if is_required else len(chunk.packed)
        if is_required or self.embedded_bytes <= MAX_EMBEDDED_BYTES:
            self.embedded[name] = chunk.packed
        else:
            self.directory.mkdir(exist_ok=True)
            script = f'document.currentScript.packed = "{chunk.packed}";\n'
            (self.directory / f"{name}.js").write_text(script, encoding="ascii")


def write_explorer_data(contents: ReportContents, requested: Sequence[int], page_directory: Path) -> dict[str, Any]:
    """Write the chunks that the page does not embed under `page_directory`, and return the template's context."""
    results = contents.results
    episodes = _add_outcomes(contents)
    is_added = episodes["episode"].isin([*requested, *read_added_episodes(episodes, contents.report_path)])
    examples = dict(zip(episodes["episode"].tolist(), episodes["example"].tolist(), strict=True))
    steps = contents.analysis.steps
    has_sample_steps = episodes["config"].isin(steps["config"][steps["unit"] == "attempts"])
    sampled_episodes = pa.array(episodes["episode"][has_sample_steps], pa.int64())
    store = _ChunkStore(page_directory / CHUNK_DIRECTORY_NAME)
    statements: dict[int, str] = {}  # by example
    sample_steps: dict[int, dict[int, int]] = {}
    for rows, is_required in ((episodes[is_added], True), (episodes[~is_added], False)):
        for chunk in iter_chunks(results, rows):
            store.add_chunk(chunk, is_required=is_required)
            roots = chunk.nodes.select(["episode", "thought"]).filter(pc.equal(chunk.nodes["node"], 0)).to_pydict()
            statements |= zip(map(examples.__getitem__, roots["episode"]), roots["thought"], strict=True)
            for (episode, step), count in _count_failed_samples(chunk.nodes, sampled_episodes).items():
                sample_steps.setdefault(episode, {})[step] = count

    configurations = results.configurations
    names = configurations["name"].tolist()
    if configurations["group"].nunique() > 1:
        names = (configurations["name"] + " · " + configurations["group"]).tolist()
    episodes["chunk"] = episodes["episode"].map(store.names)
    codes = {name: episodes[name].tolist() for name in ("episode", "seed", "example", "step", "ungraded", "score")}
    codes["config"] = configurations.index.get_indexer(pd.Index(episodes["config"])).tolist()
    labels = {}
    for name in ("outcome", "cause", "chunk"):
        positions, values = pd.factorize(episodes[name], sort=True)
        codes[name], labels[f"{name}s"] = positions.tolist(), values.tolist()
    is_embedded = episodes["chunk"].isin(store.embedded)
    example_table = _build_example_table(episodes, statements)
    command = _build_report_command(contents)
    index = {
        **labels,
        "examples": list(map(redact_all_home_directories, example_table["example_id"])),
        "previews": _build_previews(example_table),
        "episodes": codes,
        "sampleSteps": sample_steps,
        "configs": names,
        "hashes": configurations.index.tolist(),
        "sources": configurations["source"].tolist(),
        "command": command,
        "directory": CHUNK_DIRECTORY_NAME,
        "first": requested[0] if requested else _choose_initial_episode(episodes, is_embedded),
    }
    texts = {
        "questions": example_table["question"].tolist(),
        "references": _truncate_answers(example_table["reference"]),
        "answers": _truncate_answers(episodes["answer"].mask(is_embedded)),
    }
    failed_steps = {*episodes["step"][episodes["cause"].notna()], *(s for row in sample_steps.values() for s in row)}
    return {
        "total": len(episodes),
        "external_count": int((~is_embedded).sum()),
        "directory": CHUNK_DIRECTORY_NAME,
        "configs": dict(zip(configurations.index, names, strict=True)),
        "outcomes": sorted({*labels["outcomes"], *(["ungraded"] if episodes["ungraded"].any() else [])}),
        "causes": labels["causes"],
        "steps": sorted(failed_steps),  # 0: a complete answer
        "added": hash_episodes(episodes[is_added]),  # kept by the next report
        "index": pack_value(index),
        "texts": pack_value(texts),
        "chunks": store.embedded,
    }


def _count_failed_samples(nodes: pa.Table, episodes: pa.Array) -> Counter[tuple[int, int]]:
    """Count the incorrect samples of `episodes` by episode and first unsolvable step, which is 0 if unknown."""
    is_sample = pc.and_(pc.is_in(nodes["episode"], episodes), pc.is_in(nodes["operation"], pa.array(ATTEMPT_KINDS)))
    is_failed = pc.and_not(is_sample, pc.fill_null(nodes["oracle_solved"], False))
    columns = (pc.fill_null(nodes[name].filter(is_failed), 0).to_numpy().tolist() for name in ("episode", "dead_step"))
    return Counter(zip(*columns, strict=True))


def _build_report_command(contents: ReportContents) -> str:
    """Return the command that rebuilds this report. The command expands `~` itself, since quoting stops the shell."""
    directories = contents.results.folders
    destination = [] if directories == [contents.output_directory] else ["--out", contents.output_directory]
    return shlex.join(
        redact_home_directory(str(word)) for word in ["python", "-m", "tot_bench.report", *directories, *destination]
    )


def _add_outcomes(contents: ReportContents) -> pd.DataFrame:
    """Add outcome columns to the episodes. A verified episode with no judge score is both solved and ungraded."""
    episodes = contents.results.episodes
    finished, has_score, solved = is_finished(episodes), episodes["score"].notna(), episodes["solved"]
    outcome = np.select(
        [~finished, solved.fillna(False).astype(bool), solved.notna(), has_score],
        [episodes["stop_reason"].to_numpy(object), "solved", "unsolved", "graded"],
        "ungraded",
    )
    failures = contents.analysis.diagnosis.failures.reindex(episodes["episode"]).set_axis(episodes.index)
    return episodes[_EPISODE_COLUMNS].assign(
        example=episodes.groupby(["data_hash", "example_id"], sort=False).ngroup(),
        outcome=outcome,
        ungraded=(finished & ~has_score).astype(int),
        cause=failures["cause"].astype(object),
        step=failures["step"].fillna(0).astype(int),
        error=episodes["error"].astype("str").map(redact_all_home_directories, na_action="ignore"),
        blamed=failures["node"].astype("Int64"),
    )


def _build_example_table(episodes: pd.DataFrame, statements: dict[int, str]) -> pd.DataFrame:
    """Return a row per example. Only a root node has the complete question; the episode table has its prefix."""
    table = episodes[["example", "example_id", "task", "question", "reference"]].groupby("example").first()
    prefixes = zip(table.index, table["question"].fillna(""), strict=True)
    return table.assign(question=[redact_home_directory(statements.get(key) or prefix) for key, prefix in prefixes])


def _build_previews(examples: pd.DataFrame) -> list[str]:
    questions = examples["question"].groupby(examples["task"]).transform(_strip_common_prefix)
    max_length = min(_MAX_PREVIEW_CHARS, _MAX_TOTAL_PREVIEW_CHARS // len(examples))
    return [" ".join(text[:max_length].split()) for text in questions]


def _truncate_answers(answers: "pd.Series[str]") -> list[str]:
    return [text and truncate_middle(redact_home_directory(text), _MAX_ANSWER_CHARS) for text in answers.fillna("")]


def _strip_common_prefix(questions: "pd.Series[str]") -> "pd.Series[str]":
    """Remove the instructions that start every question of a task."""
    distinct = set(questions) - {""}
    prefix = re.sub(r"\S*\Z", "", os.path.commonprefix(list(distinct)))  # noqa: RUF071  (these are not paths)
    if len(distinct) < 2 or len(prefix) < _MIN_COMMON_PREFIX_CHARS:
        return questions
    return questions.str[len(prefix) :]


def _choose_initial_episode(episodes: pd.DataFrame, is_embedded: "pd.Series[bool]") -> int:
    """Choose the episode to open first, preferring an embedded, solved search that expanded more than one node."""
    priority = 4 * is_embedded + 2 * (episodes["nodes_expanded"] > 1) + (episodes["outcome"] == "solved")
    return int(episodes["episode"].iloc[int(priority.argmax())])
