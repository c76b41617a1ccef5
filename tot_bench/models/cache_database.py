"""The SQLite files that store every completion, and their recovery from corruption.

Locks and write-ahead logs are unreliable between the hosts of a network file system. So each host writes its own file,
with a rollback journal, and reads the other hosts' files without locks, keeping only rows with a valid checksum.

When a host's file is corrupt, the host renames it and starts a new one. The intact rows of a corrupt file, whichever
host wrote it, are copied into the reader's file once.
"""

import asyncio
import json
import logging
import shutil
import socket
import sqlite3
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic_core import to_json

from tot_bench.core import Completion, UserError
from tot_bench.core.request import Token

logger = logging.getLogger(__name__)

CACHE_FORMAT_VERSION = 2  # format 1 has no `facts` table and no compressed rows, and needs no migration
SCHEMA = """
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS draws (key BLOB, draw INTEGER, reply BLOB, checksum INTEGER, PRIMARY KEY (key, draw));
    CREATE TABLE IF NOT EXISTS adaptations (model BLOB, note TEXT, PRIMARY KEY (model, note));
    CREATE TABLE IF NOT EXISTS facts (model BLOB, name TEXT, value TEXT, learnt REAL, PRIMARY KEY (model, name));
    {upgrade}
    PRAGMA user_version = {version};
    COMMIT;
"""
MARK_UPGRADED_SQL = "REPLACE INTO facts VALUES (x'', 'upgraded', 'true', 0);"
MERGE_METADATA_SQL = """
    INSERT INTO facts VALUES (?, ?, ?, ?) ON CONFLICT (model, name)
    DO UPDATE SET value = excluded.value, learnt = excluded.learnt WHERE learnt < excluded.learnt
"""
STORED_FIELD_DEFAULTS = {field.name: field.default for field in fields(Completion) if field.name != "billed_usd"}
MIN_COMPRESSED_BYTES = 512
RESCAN_INTERVAL_SECONDS = 10  # how soon another host's new samples become visible
LOCK_TIMEOUT_SECONDS = 60
MAX_CHECKED_PAGES = 2**16  # 256 MiB. The integrity check reads every page, so it skips a larger file
CORRUPT_SUFFIX = ".corrupt.sqlite"
RECOVERED = b"recovered"  # the `model` of the metadata rows that list the corrupt files already copied

# From the SQLite file format.
PAGE_BYTES = 4096
TABLE_LEAF_TYPE = 13
PAGE_COUNT_OFFSET = 28

T = TypeVar("T")


class CacheDatabase:
    """The samples and model metadata stored in `directory`, or in a temporary file if that is None."""

    def __init__(self, directory: Path | None, *, read_only: bool = False) -> None:
        self.has_format_1 = False  # whether any file holds samples in format 1
        self._path = (
            directory and directory.expanduser().absolute() / "draws" / f"{quote(socket.gethostname(), '')}.sqlite"
        )
        self._writable_path = None if read_only else self._path
        self._peer_connections: dict[Path, sqlite3.Connection] = {}
        self._next_scan_time = 0.0
        self._pending_samples: list[tuple[bytes, dict[int, Completion]]] = []
        self._pending_metadata: list[tuple[bytes, str, str, float]] = []
        self._write_error: UserError | None = None
        self._scanned_mtimes: dict[Path, int] = {}
        self._corrupt_paths: set[Path] = set()
        self._is_integrity_checked = False
        try:
            if self._writable_path:
                self._writable_path.parent.mkdir(parents=True, exist_ok=True)
            self._connect()
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._build_error(error) from error
        self._run_transaction(self._create_tables)
        if self.get_metadata(b"").get("upgraded"):
            self.has_format_1 = True

    @cached_property
    def is_empty(self) -> bool:
        """Whether there were no samples at the first access of this property."""
        return not self._query_all_hosts("SELECT 1 FROM draws LIMIT 1")

    def get(self, key: bytes, sample_indices: Collection[int]) -> dict[int, Completion]:
        samples: dict[int, Completion] = {}
        for selected in self._read_files(lambda db: _select_samples(db, key, sample_indices)):
            if len(samples := selected | samples) >= len(sample_indices):
                return samples
        if self._is_integrity_checked:
            return samples
        self._is_integrity_checked = True  # at the first miss, so that a fully cached run does not wait for the check
        self._run_transaction(_check_integrity)
        return self.get(key, sample_indices)

    async def put(self, key: bytes, samples: Mapping[int, Completion]) -> dict[int, Completion]:
        """Store `samples` and return them as stored. If another process stored a sample first, its version wins."""
        stored = dict(samples)
        self._pending_samples.append((key, stored))
        await asyncio.sleep(0)  # concurrent responses share one commit
        if self._pending_samples:
            self._flush()
        if self._write_error:
            raise self._write_error
        return stored

    def get_adaptations(self, model: bytes) -> list[str]:
        """Return the notices of how the requests for the samples of `model` differed from the configuration."""
        return [notice for (notice,) in self._query_all_hosts("SELECT note FROM adaptations WHERE model = ?", model)]

    def add_adaptation(self, model: bytes, notice: str) -> None:
        self._run_transaction(lambda db: db.execute("INSERT OR IGNORE INTO adaptations VALUES (?, ?)", [model, notice]))

    def get_metadata(self, model: bytes) -> dict[str, Any]:
        """Return the metadata of `model`. If hosts disagree, the most recent value wins."""
        rows = [(timestamp, name, value) for owner, name, value, timestamp in self._pending_metadata if owner == model]
        rows += self._query_all_hosts("SELECT learnt, name, value FROM facts WHERE model = ?", model)
        metadata = {}
        for _, name, value in sorted(rows):
            with suppress(ValueError):
                metadata[name] = json.loads(value)
        return metadata

    def set_metadata(self, model: bytes, name: str, value: Any) -> None:
        """Queue a metadata value for the next commit of samples."""
        self._pending_metadata.append((model, name, json.dumps(value), time.time()))

    def close(self) -> None:
        self._flush()
        for db in [self._connection, *self._peer_connections.values()]:
            db.close()

    def _flush(self) -> None:
        batch, self._pending_samples = self._pending_samples, []
        metadata, self._pending_metadata = self._pending_metadata, []

        def insert_batch(db: sqlite3.Connection) -> None:
            if metadata:
                db.executemany("REPLACE INTO facts VALUES (?, ?, ?, ?)", metadata)
            for key, samples in batch:
                rows = [_encode_row(key, index, completion) for index, completion in samples.items()]
                if db.executemany("INSERT OR IGNORE INTO draws VALUES (?, ?, ?, ?)", rows).rowcount < len(rows):
                    existing = _select_samples(db, key, samples)
                    samples.update(existing)
                    corrupt_rows = [row for row in rows if row[1] not in existing]
                    db.executemany("REPLACE INTO draws VALUES (?, ?, ?, ?)", corrupt_rows)

        try:
            self._run_transaction(insert_batch)
        except UserError as error:
            self._write_error = error

    def _connect(self) -> None:
        path = self._writable_path
        self._connection = sqlite3.connect(path or "", timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False)
        self._own_inode = path and path.stat().st_ino

    def _create_tables(self, db: sqlite3.Connection) -> None:
        upgrade = MARK_UPGRADED_SQL if _read_format_version(db, self._path) == 1 else ""
        script = SCHEMA.format(upgrade=upgrade, version=CACHE_FORMAT_VERSION)
        db.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = NORMAL;" + script)

    def _run_transaction(self, operation: Callable[[sqlite3.Connection], T]) -> T:
        """Run `operation` as a transaction on this host's file. If that is corrupt, replace it and retry once."""
        try:
            try:
                with self._connection:
                    return operation(self._connection)
            except sqlite3.DatabaseError as error:
                if not (self._writable_path and _is_corruption(error)):
                    raise
                self._replace_corrupt_file(self._writable_path)
            with self._connection:
                return operation(self._connection)
        except (sqlite3.DatabaseError, OSError) as error:
            raise self._build_error(error) from error

    def _replace_corrupt_file(self, path: Path) -> None:
        with closing(sqlite3.connect(path.with_suffix(".lock"), timeout=LOCK_TIMEOUT_SECONDS)) as lock:
            lock.execute("BEGIN EXCLUSIVE")  # other processes on this host may have found the corruption too
            self._connection.close()
            if path.stat().st_ino == self._own_inode:
                path.rename(path.with_suffix(f".{time.time_ns()}{CORRUPT_SUFFIX}"))
            self._connect()
            self._create_tables(self._connection)
        self._corrupt_paths.clear()
        self._recover_renamed_files(path.parent)

    def _recover_renamed_files(self, directory: Path) -> None:
        for path in sorted(set(directory.glob(f"*{CORRUPT_SUFFIX}")) - self._corrupt_paths):
            self._recover(path)

    def _recover(self, path: Path) -> None:
        """Copy the intact rows of the corrupt file at `path` into this host's file, unless that was done before."""

        def copy_rows(db: sqlite3.Connection) -> None:
            marker = [RECOVERED, f"{path.name} {path.stat().st_mtime_ns}"]
            if not db.execute("INSERT OR IGNORE INTO facts VALUES (?, ?, 'true', 0)", marker).rowcount:
                return
            sample_count = 0
            for row in _read_intact_rows(path, self._writable_path and self._writable_path.parent):
                match row:
                    case bytes(key), int(index), bytes(payload), crc if crc == _compute_checksum(key, index, payload):
                        sample_count += db.execute("INSERT OR IGNORE INTO draws VALUES (?, ?, ?, ?)", row).rowcount
                    case bytes(model), str(), str(), int() | float() if model != RECOVERED:
                        db.execute(MERGE_METADATA_SQL, row)
                    case bytes(model), str(notice), None, None:
                        db.execute("INSERT OR IGNORE INTO adaptations VALUES (?, ?)", [model, notice])
            with path.open("rb") as source:
                version = int.from_bytes(source.read(64)[60:])  # the header's user_version
            if version != CACHE_FORMAT_VERSION:  # 1, or lost
                db.execute(MARK_UPGRADED_SQL)
                self.has_format_1 = True
            logger.warning(
                f"The cache file {path} is corrupt. Recovered {sample_count:,} completions from it; "
                "any others will be requested again. The file is kept, and can be deleted after a run."
            )

        self._corrupt_paths.add(path)
        self._run_transaction(copy_rows)

    def _query_all_hosts(self, query: str, *values: bytes) -> list[Any]:
        return [row for rows in self._read_files(lambda db: db.execute(query, values).fetchall()) for row in rows]

    def _read_files(self, read: Callable[[sqlite3.Connection], T]) -> Iterator[T]:
        """Yield the result of `read` for this host's file, then for each other host's."""
        self._scan_peer_databases()
        yield self._run_transaction(read)
        for path, db in self._peer_connections.items():
            try:
                yield read(db)
            except sqlite3.DatabaseError as error:  # corrupt, in the middle of a write, or of format 1
                if _is_corruption(error) and path not in self._corrupt_paths and self._is_idle(path):
                    self._recover(path)
                    yield self._run_transaction(read)

    def _is_idle(self, path: Path) -> bool:
        """Return whether another host's file has no write in progress, and is unchanged since it was opened."""
        with suppress(OSError):
            journal = Path(f"{path}-journal")
            has_journal = journal.exists() and journal.stat().st_size > 0
            return not has_journal and path.stat().st_mtime_ns == self._scanned_mtimes[path]
        return False

    def _scan_peer_databases(self) -> None:
        """Reopen the other hosts' files periodically, because they are opened as immutable."""
        if self._path and time.monotonic() >= self._next_scan_time:
            while self._peer_connections:
                self._peer_connections.popitem()[1].close()
            self._recover_renamed_files(self._path.parent)
            for path in sorted(set(self._path.parent.glob("*.sqlite")) - {self._writable_path, *self._corrupt_paths}):
                with suppress(sqlite3.DatabaseError, OSError):
                    self._scanned_mtimes[path] = path.stat().st_mtime_ns
                    uri = f"{path.as_uri()}?immutable=1"
                    self._peer_connections[path] = sqlite3.connect(uri, uri=True, check_same_thread=False)
                    self.has_format_1 |= _read_format_version(self._peer_connections[path], path) == 1
            self._next_scan_time = time.monotonic() + RESCAN_INTERVAL_SECONDS

    def _build_error(self, error: Exception) -> UserError:
        return UserError(
            f"Cannot use the cache {self._path}: {error}. "
            "Fix the cause or set cache_dir, then run the same command again; cached completions are kept."
        )


def _check_integrity(db: sqlite3.Connection) -> None:
    """Raise on corruption. A partly zeroed index page raises no error in a query, but causes cache misses."""
    (page_count,) = db.execute("PRAGMA page_count").fetchone()
    if page_count <= MAX_CHECKED_PAGES and db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        error = sqlite3.DatabaseError("PRAGMA integrity_check failed")
        error.sqlite_errorname = "SQLITE_CORRUPT"
        raise error


def _is_corruption(error: sqlite3.DatabaseError) -> bool:
    """Return whether `error` means corruption. DBMOVED means that another process already renamed the file."""
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_READONLY_DBMOVED"))


def _read_format_version(db: sqlite3.Connection, path: Path | None) -> int:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > CACHE_FORMAT_VERSION:
        raise UserError(
            f"The cache {path} has format {version}, and this release reads {CACHE_FORMAT_VERSION}. "
            "Upgrade tot-bench, or set another cache_dir."
        )
    return int(version)


def _encode_row(key: bytes, index: int, completion: Completion) -> tuple[bytes, int, bytes, int]:
    defaults = STORED_FIELD_DEFAULTS.items()
    values = {name: value for name, default in defaults if (value := getattr(completion, name)) != default}
    try:
        payload = to_json(values)
    except ValueError:  # `to_json` is faster, but rejects lone surrogates and NumPy scalars
        payload = json.dumps(values, default=lambda number: number.item()).encode()
    if len(payload) >= MIN_COMPRESSED_BYTES:
        payload = zlib.compress(payload, 1)
    return key, index, payload, _compute_checksum(key, index, payload)


def _decode_completion(payload: bytes) -> Completion:
    values = json.loads(payload if payload.startswith(b"{") else zlib.decompress(payload))
    values["rewards"] = tuple(values.get("rewards", ()))
    values["logprobs"] = tuple(
        Token(text, logprob, tuple(map(tuple, top))) for text, logprob, top in values.get("logprobs", ())
    )
    return Completion(**values)


def _compute_checksum(key: bytes, index: int, payload: bytes) -> int:
    return zlib.crc32(key + payload, index)


def _select_samples(db: sqlite3.Connection, key: bytes, sample_indices: Collection[int]) -> dict[int, Completion]:
    query = "SELECT draw, reply, checksum FROM draws WHERE key = ? AND draw BETWEEN ? AND ?"
    return {
        index: _decode_completion(payload)
        for index, payload, checksum in db.execute(query, [key, min(sample_indices), max(sample_indices)])
        if index in sample_indices and isinstance(payload, bytes) and checksum == _compute_checksum(key, index, payload)
    }


def _read_intact_rows(path: Path, scratch_directory: Path | None) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of all tables, padded with None to four columns. The caller must validate them.

    The header, the schema and the interior pages may be lost, so none of them is used. Each leaf page in turn becomes
    the root page of the only table in a copy of the file, where SQLite decodes it and follows its overflow pages.
    """
    with TemporaryDirectory(dir=scratch_directory) as directory, path.open("rb") as source:
        copy_path = Path(directory, "copy").absolute()
        with closing(sqlite3.connect(copy_path)) as db:
            db.executescript(f"PRAGMA page_size = {PAGE_BYTES}; CREATE TABLE leaf (a, b, c, d)")
        with copy_path.open("r+b") as copy:
            copy.seek(PAGE_COUNT_OFFSET)
            copy.write(bytes(4))  # with a page count of 0, SQLite uses the file size
            copy.seek(source.seek(PAGE_BYTES))
            shutil.copyfileobj(source, copy)
            source.seek(PAGE_BYTES)
            for page in iter(partial(source.read, PAGE_BYTES), b""):
                if page[0] != TABLE_LEAF_TYPE:
                    continue
                copy.seek(PAGE_BYTES)
                copy.write(page.ljust(PAGE_BYTES, b"\0"))
                copy.flush()
                with closing(sqlite3.connect(f"{copy_path.as_uri()}?immutable=1", uri=True)) as db:
                    for index in range(int.from_bytes(page[3:5])):  # one query per row, so an error loses only one
                        with suppress(sqlite3.DatabaseError):
                            yield from db.execute("SELECT * FROM leaf LIMIT 1 OFFSET ?", [index])
