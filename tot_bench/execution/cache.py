"""Runs each distinct request once. Results are stored in SQLite, so memory does not grow with their number."""

import asyncio
import hashlib
import json
import sqlite3
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4
from weakref import WeakValueDictionary

from .executor import Execution, ExecutionRequest, Executor, Outcome

DATABASE_NAME = "executions.sqlite"

_database_lock = threading.Lock()
_request_locks: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, bytes], asyncio.Lock] = WeakValueDictionary()


class ExecutionCache:
    """An executor with a result cache, which persists in `cache_dir` if the executor has an `environment_id`."""

    def __init__(self, executor: Executor, cache_dir: str | None = None) -> None:
        self._executor = executor
        self._environment_id = executor.environment_id or uuid4().hex
        self._cache_dir = cache_dir if executor.environment_id else None

    async def run(self, request: ExecutionRequest) -> Execution:
        """Return the cached result of `request`, or run it. Concurrent duplicates wait for the first."""
        settings = (self._environment_id, request.limits, request.capture_output, list(map(len, request.tests)))
        text = "".join((repr(settings), *request.tests, request.program))
        key = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        async with _request_locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
            if row := self._query("SELECT result FROM executions WHERE key = ?", key):
                return _decode_execution(row[0])
            execution = await self._executor.run(request)
            if not any(map(_is_missing_module, {execution.load, *execution.tests})):
                self._query("INSERT OR IGNORE INTO executions VALUES (?, ?)", key, _encode_execution(execution))
            return execution

    def _query(self, statement: str, *parameters: object) -> tuple[str] | None:
        """Return the first row, if any. A database error is a cache miss."""
        with _database_lock, suppress(sqlite3.Error):
            row: tuple[str] | None = _open_database(self._cache_dir).execute(statement, parameters).fetchone()
            return row
        return None


def _encode_execution(execution: Execution) -> str:
    """Serialize `execution` as its distinct outcomes, and the index of each test's outcome among them."""
    indices = {execution.load: 0}
    tests = [indices.setdefault(outcome, len(indices)) for outcome in execution.tests]
    return json.dumps([list(indices), tests, execution.output], separators=(",", ":"))


def _decode_execution(text: str) -> Execution:
    distinct_outcomes, tests, output = json.loads(text)
    outcomes = list(map(Outcome._make, distinct_outcomes))
    return Execution(outcomes[0], [outcomes[index] for index in tests], output)


def _is_missing_module(outcome: Outcome) -> bool:
    """Return whether installing a package would change `outcome`."""
    return outcome.detail.startswith("ModuleNotFoundError")


@cache
def _open_database(cache_dir: str | None) -> sqlite3.Connection:
    """Open the database in `cache_dir` or, failing that, a temporary one: its results can be recomputed at no cost."""
    if cache_dir:
        with suppress(OSError, sqlite3.Error):
            (directory := Path(cache_dir).expanduser()).mkdir(parents=True, exist_ok=True)
            return _connect(directory / DATABASE_NAME)
    return _connect("")


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
        "CREATE TABLE IF NOT EXISTS executions (key BLOB PRIMARY KEY, result TEXT)"
    )
    return database
