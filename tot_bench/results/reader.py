"""Read one results directory as a consistent snapshot, in batches of bounded size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tot_bench.core import UserError

from . import derived_usage
from .schema import CALL_SCHEMA, COMMIT_DIRECTORY_NAME, EPISODE_SCHEMA, MANIFEST_NAME, NODE_SCHEMA, read_manifest

TABLE_SCHEMAS = {"episodes": EPISODE_SCHEMA, "nodes": NODE_SCHEMA, "calls": CALL_SCHEMA}

_MAX_BATCH_ROWS = 100_000
_MAX_BATCH_BYTES = 16 << 20
_READ_BUFFER_BYTES = 1 << 20

EpisodeIds = NDArray[np.int64]


def to_arrow_type(type_name: str) -> pa.DataType:
    if type_name.startswith("list<"):
        return pa.list_(to_arrow_type(type_name.removeprefix("list<").removesuffix(">")))
    return pa.type_for_alias(type_name)


class RunReader:
    """A reader that keeps its files open, so that it reads the same run after a later command replaces them."""

    def __init__(self, directory: Path, *, keep_open: bool = True) -> None:
        self.directory = directory
        self.resolved_directory = directory.resolve()  # the working directory may change between reads
        self._check_no_pending_commit()
        self.manifest = read_manifest(directory)
        self._run_identity = self.manifest.get("written"), self.manifest.get("run")
        self._files = self._open_files(*TABLE_SCHEMAS)
        for table in TABLE_SCHEMAS:
            with self._open_parquet(table) as file:
                if table == "episodes":
                    self._predates_flops = "flops" not in file.schema_arrow.names
        if self._predates_flops:
            self.manifest["jobs"] = list(map(derived_usage.add_known_size, self.manifest["jobs"]))
        if not keep_open:
            self._files = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_files": {}}

    def read_episodes(self) -> pa.Table:
        table = self._read_stored_episodes()
        if not self._predates_flops:
            return table
        derived = self._derived_usage[["flops", "sequential_tokens", derived_usage.SIZE_COLUMN]].dropna(
            axis=1, how="all"
        )
        columns = dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(columns | {name: pa.array(derived[name], pa.float64()) for name in derived})

    @cached_property
    def _derived_usage(self) -> pd.DataFrame:
        episodes = self._read_stored_episodes()
        calls = self.iter_batches("calls", derived_usage.CALL_SOURCE_COLUMNS, episodes["episode"].to_numpy())
        return derived_usage.derive_episode_usage(episodes, self.manifest["jobs"], calls)

    def _read_stored_episodes(self) -> pa.Table:
        with self._open_parquet("episodes") as file:
            table = file.read(use_threads=False)
        return _add_missing_columns(table, "episodes", [*table.column_names, *EPISODE_SCHEMA])

    def iter_batches(self, table: str, columns: Sequence[str] | None, episodes: EpisodeIds) -> Iterator[pa.Table]:
        """Yield the rows of `episodes` from "nodes" or "calls" in stored order, in at least one (possibly empty) batch.

        A batch holds complete episodes, with `episode` as its first column. Columns that the file predates are derived
        from the others, or null.
        """
        episodes = np.sort(episodes)
        with self._open_parquet(table) as file:
            stored = file.schema_arrow.names
            requested = [*TABLE_SCHEMAS[table], *stored] if columns is None else columns
            names = list(dict.fromkeys(["episode", *requested]))
            if unknown := [name for name in names if name not in stored and name not in TABLE_SCHEMAS[table]]:
                raise UserError(f"The {table} table has no column {unknown[0]!r}.")
            derives = (
                table == "nodes" and self._predates_flops and not derived_usage.DERIVED_NODE_COLUMNS.isdisjoint(names)
            )
            sources = list(dict.fromkeys([*names, *derived_usage.NODE_SOURCE_COLUMNS])) if derives else names
            for batch in _read_batches(file, [name for name in sources if name in stored], episodes):
                mask = np.isin(batch["episode"].to_numpy(), episodes)
                batch = _add_missing_columns(batch if mask.all() else batch.filter(mask), table, sources)
                if derives:
                    derived = derived_usage.derive_node_usage(batch, self._derived_usage)
                    batch = pa.table({name: derived[name] if name in derived else batch[name] for name in names})
                yield batch

    @contextmanager
    def _open_parquet(self, table: str) -> Iterator[pq.ParquetFile]:
        source = self._files.get(table) or self._open_files(table)[table]
        with self._translate_read_errors(table):
            yield pq.ParquetFile(source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)

    def _open_files(self, *tables: str) -> dict[str, pa.NativeFile]:
        files = {}
        for table in tables:
            with self._translate_read_errors(table):
                files[table] = pa.OSFile(str(self.resolved_directory / f"{table}.parquet"))
        self._check_no_pending_commit()
        manifest = read_manifest(self.resolved_directory)
        if (manifest.get("written"), manifest.get("run")) != self._run_identity:
            raise UserError(f"A later command has replaced the results in {self.directory}. Load them again.")
        return files

    def _check_no_pending_commit(self) -> None:
        if (self.resolved_directory / COMMIT_DIRECTORY_NAME / MANIFEST_NAME).exists():
            raise UserError(f"A command is replacing the results in {self.directory}. If it was killed, run it again.")

    @contextmanager
    def _translate_read_errors(self, table: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            path = self.directory / f"{table}.parquet"
            raise UserError(f"{path} is missing or damaged. Rerun the command that wrote it.") from error


def _add_missing_columns(batch: pa.Table, table: str, names: Sequence[str]) -> pa.Table:
    present, schema = set(batch.column_names), TABLE_SCHEMAS[table]
    return pa.table(
        {name: batch[name] if name in present else pa.nulls(len(batch), to_arrow_type(schema[name])) for name in names}
    )


def _read_batches(file: pq.ParquetFile, names: Sequence[str], episodes: EpisodeIds) -> Iterator[pa.Table]:
    """Yield batches of bounded size, by merging small row groups and splitting oversized ones."""
    leaves = [index for index in range(len(file.schema)) if file.schema.column(index).path.partition(".")[0] in names]
    pending: list[int] = []
    row_count = byte_count = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if not _can_contain_episodes(group, episodes):
            continue
        group_bytes = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        if pending and (row_count + group.num_rows > _MAX_BATCH_ROWS or byte_count + group_bytes > _MAX_BATCH_BYTES):
            yield file.read_row_groups(pending, names, use_threads=False)
            pending, row_count, byte_count = [], 0, 0
        if group_bytes > 2 * _MAX_BATCH_BYTES:
            yield from _split_row_group(file, index, names, max(1, group.num_rows * _MAX_BATCH_BYTES // group_bytes))
        else:
            pending.append(index)
            row_count, byte_count = row_count + group.num_rows, byte_count + group_bytes
    yield file.read_row_groups(pending, names, use_threads=False)


def _can_contain_episodes(group: pq.RowGroupMetaData, episodes: EpisodeIds) -> bool:
    statistics = group.column(0).statistics
    if statistics is None:
        return True
    return bool(np.searchsorted(episodes, statistics.min) < np.searchsorted(episodes, statistics.max, side="right"))


def _split_row_group(file: pq.ParquetFile, group: int, names: Sequence[str], batch_size: int) -> Iterator[pa.Table]:
    """Split a row group at episode boundaries. Release 0.1.0 wrote row groups of several gigabytes."""
    buffer = file.read_row_groups([], names)
    for part in file.iter_batches(batch_size, [group], names, use_threads=False):
        buffer = pa.concat_tables([buffer, pa.Table.from_batches([part])])
        episode_ids = buffer["episode"].to_numpy()
        if boundary := int(np.searchsorted(episode_ids, episode_ids[-1])):
            yield buffer.slice(0, boundary)
            buffer = buffer.slice(boundary)
    yield buffer
