"""Streams episodes to Parquet, so that memory does not grow with their nodes and transcripts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .reader import TABLE_SCHEMAS, to_arrow_type
from .resume import ResumedEpisodes
from .schema import EPISODE_SCHEMA, GROUP_PREFIX, MANIFEST_ONLY_KEYS, JobRecord

_ROW_GROUP_BYTES = 12 << 20
_EPISODE_BATCH_SIZE = 2_000
_LEADING_COLUMNS = "episode job task strategy model seed example_id verify answer score solved".split()  # noqa: SIM905
# Dictionary encoding would hide the size of these columns from a reader that bounds its memory.
_LONG_TEXT_COLUMNS = ("thought", "drawing", "prompt", "replies", "reasoning")

Columns = dict[str, list[Any]]


@dataclass(frozen=True, slots=True)
class EpisodeRows:
    """One episode's rows, as plain values with no reference to the search."""

    episode: dict[str, Any]
    nodes: Columns
    calls: Columns
    size_bytes: int = 0  # approximate


class ResultWriter:
    """Writes episodes in index order, so that a reader can seek. A row group contains only whole episodes."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._nodes = _TableWriter(directory, "nodes")
        self._calls = _TableWriter(directory, "calls")
        self._rows: list[dict[str, Any]] = []
        self._batches: list[pa.Table] = []
        self._buffered_bytes = 0

    def add_episode(self, index: int, rows: EpisodeRows) -> None:
        self._rows.append(rows.episode)
        if len(self._rows) >= _EPISODE_BATCH_SIZE:
            self._pack_rows()
        self._nodes.add(index, rows.nodes)
        self._calls.add(index, rows.calls)
        self._buffered_bytes += rows.size_bytes
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._nodes.flush()
            self._calls.flush()
            self._buffered_bytes = 0

    def close(self, jobs: Sequence[JobRecord]) -> None:
        self._nodes.close()
        self._calls.close()
        self._pack_rows()
        _write_episodes(self._batches, jobs, self._directory)

    def _pack_rows(self) -> None:
        extra_names = dict.fromkeys(name for row in self._rows for name in row if name not in EPISODE_SCHEMA)
        types = EPISODE_SCHEMA | {name: _get_extra_column_type(name) for name in extra_names}
        arrays = {
            name: _to_arrow_array([row.get(name) for row in self._rows], to_arrow_type(data_type))
            for name, data_type in types.items()
        }
        self._batches.append(pa.table(arrays))
        self._rows = []


def merge_tables(
    parts: Sequence[Path], directory: Path, jobs: Sequence[JobRecord], resumed: ResumedEpisodes | None = None
) -> None:
    """Concatenate the tables in the directories `parts`, followed by the `resumed` episodes."""
    episodes = [read_episodes(part) for part in parts]
    _write_episodes([*episodes, resumed.episodes] if resumed else episodes, jobs, directory)
    for table in ("nodes", "calls"):
        with _open_parquet_writer(directory, table) as writer:
            for part in parts:
                with pq.ParquetFile(part / f"{table}.parquet") as file:
                    for group in range(file.num_row_groups):
                        writer.write_table(file.read_row_group(group))
            for batch in resumed.iter_batches(table) if resumed else ():
                writer.write_table(batch.cast(writer.schema))


def read_episodes(directory: Path) -> pa.Table:
    with pq.ParquetFile(directory / "episodes.parquet") as file:
        return file.read()


class _TableWriter:
    def __init__(self, directory: Path, table: str) -> None:
        self._writer = _open_parquet_writer(directory, table)
        self._columns: Columns = {name: [] for name in TABLE_SCHEMAS[table]}

    def add(self, episode: int, columns: Columns) -> None:
        for name, values in columns.items():
            self._columns[name] += values
        self._columns["episode"] += [episode] * len(next(iter(columns.values()), ()))

    def flush(self) -> None:
        if self._columns["episode"]:
            schema = self._writer.schema
            arrays = [_to_arrow_array(self._columns[field.name], field.type) for field in schema]
            self._columns = {name: [] for name in self._columns}
            self._writer.write_table(pa.table(arrays, schema=schema))

    def close(self) -> None:
        self.flush()
        self._writer.close()


def _open_parquet_writer(directory: Path, table: str) -> pq.ParquetWriter:
    types: Mapping[str, str] = TABLE_SCHEMAS[table]
    return pq.ParquetWriter(
        directory / f"{table}.parquet",
        pa.schema({name: to_arrow_type(data_type) for name, data_type in types.items()}),
        compression="zstd",
        use_dictionary=[
            name for name, data_type in types.items() if data_type == "string" and name not in _LONG_TEXT_COLUMNS
        ],
        write_statistics=["episode"],
    )


def _write_episodes(parts: Sequence[pa.Table], jobs: Sequence[JobRecord], directory: Path) -> None:
    """Write the episode table, adding or replacing the columns of each episode's job."""
    job_table = _build_job_table(jobs)
    tables = [
        part.drop_columns([name for name in job_table.column_names if name in part.column_names]) for part in parts
    ]
    outcomes = pa.concat_tables(tables, promote_options="default")
    outcomes = outcomes.sort_by([("job", "ascending"), ("episode", "ascending")])
    job_columns = job_table.take(outcomes["job"])
    merged = {name: table[name] for table in (outcomes, job_columns) for name in table.column_names}
    extra_names = [name for name in outcomes.column_names if name not in EPISODE_SCHEMA]
    ordered = {name: merged[name] for name in [*_LEADING_COLUMNS, *extra_names, *merged]}
    pq.write_table(pa.table(ordered), directory / "episodes.parquet", compression="zstd")


def _build_job_table(jobs: Sequence[JobRecord]) -> pa.Table:
    arrays = {}
    for name in dict.fromkeys(name for job in jobs for name in job if name not in MANIFEST_ONLY_KEYS):
        values = [job.get(name) for job in jobs]
        types = {type(value) for value in values if value is not None}
        if len(types) == 1 or types == {int, float}:
            arrays[name] = pa.array(values)
        elif types or "." not in name:  # two strategies may have a setting with the same name and different types
            arrays[name] = pa.array([None if value is None else str(value) for value in values], pa.string())
        else:
            arrays[name] = pa.nulls(len(jobs), pa.float64())
    return pa.table(arrays)


def _get_extra_column_type(name: str) -> str:
    """Return the type of a column for an example's group or a task's metric."""
    return "string" if name.startswith(GROUP_PREFIX) else "double"


def _to_arrow_array(values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, data_type)
    except UnicodeEncodeError:  # JSON allows a lone surrogate, and Parquet does not
        return pa.array(list(map(_escape_surrogates, values)), data_type)


def _escape_surrogates(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if value else value
