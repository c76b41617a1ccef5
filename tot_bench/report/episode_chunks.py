"""Serialize the nodes and calls of every episode as compressed chunks, which the explorer decodes on demand."""

import base64
import gzip
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from tot_bench.results.loader import ResultTables
from tot_bench.results.schema import redact_home_directory

CHUNK_BYTES = 2_000_000  # uncompressed; a chunk ends with the episode that reaches this size
MAX_CHUNK_CHARACTERS = 30_000_000  # a larger chunk has its longest texts truncated

_OUTCOME_COLUMNS = (
    *("episode", "answer", "reference", "score", "nodes_visited", "completions", "tokens", "cost_usd"),
    *("sequential_tokens", "stop_reason", "error", "blamed"),
)
_NODE_COLUMNS = (
    *("node", "parents", "operation", "depth", "thought", "drawing", "answer", "answer_group", "proposer_confidence"),
    *("score", "raw_score", "verdicts", "visit", "finished", "expanded", "pruned", "repeat", "rejected", "truncated"),
    *("submitted", "calls", "spent_tokens", "leader", "model", "completion_index", "vote_weight"),
    *("oracle_score", "oracle_solved", "solvable", "good_moves", "dead_step"),
)
_CALL_COLUMNS = ("role", "kind", "prompt", "replies", "reasoning", "finishes", "tokens")
_INFINITIES = {math.inf: "∞", -math.inf: "-∞"}  # a scorer may return them, and JSON has no such numbers
_MIN_TRUNCATED_LENGTH = 300
_TRUNCATION_NOTICE = "\n[… {:,} characters omitted …]\n"


def pack_value(value: Any) -> str:
    """Encode `value` as gzipped JSON in base64, which contains no markup. NaN becomes null."""
    return _pack_bytes(to_json(value, inf_nan_mode="null"))


def _pack_bytes(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, compresslevel=1, mtime=0)).decode()


@dataclass(frozen=True)
class EpisodeChunk:
    episodes: list[int]
    nodes: pa.Table
    packed: str


def iter_chunks(results: ResultTables, episodes: pd.DataFrame) -> Iterator[EpisodeChunk]:
    """Yield the chunks of `episodes` in ascending order. Memory use is bounded by the reader's batch size."""
    if episodes.empty:
        return
    rows = episodes[list(_OUTCOME_COLUMNS)].sort_values("episode")
    numbers = rows["episode"].to_numpy()
    cursors = {
        "outcomes": _BatchCursor([pa.Table.from_pandas(rows, preserve_index=False, nthreads=1)]),
        "nodes": _BatchCursor(results.batches("nodes", _NODE_COLUMNS, numbers.tolist())),
        "calls": _BatchCursor(results.batches("calls", _CALL_COLUMNS, numbers.tolist())),
    }
    start = 0
    while start < len(numbers):
        last = min(cursor.find_chunk_end(CHUNK_BYTES // 2) for cursor in cursors.values())
        end = max(int(np.searchsorted(numbers, last, side="right")), start + 1)
        tables = {name: cursor.take_through(numbers[end - 1]) for name, cursor in cursors.items()}
        yield EpisodeChunk(numbers[start:end].tolist(), tables["nodes"], _pack_tables(tables))
        start = end


class _BatchCursor:
    """Consumes batches of complete episodes, which are sorted by episode."""

    def __init__(self, batches: Iterable[pa.Table]) -> None:
        self._batches = iter(batches)
        self._load_batch(next(self._batches))

    def _load_batch(self, batch: pa.Table) -> None:
        self._batch, self._position = batch.combine_chunks(), 0
        self._episodes = batch["episode"].to_numpy()
        self._row_bytes = max(batch.nbytes / max(len(batch), 1), 1)

    def find_chunk_end(self, max_bytes: int) -> float:
        """Return the episode in which the next `max_bytes` or the batch ends, or infinity if no rows remain."""
        while self._position == len(self._batch):
            if (batch := next(self._batches, None)) is None:
                return math.inf
            self._load_batch(batch)
        return int(self._episodes[min(self._position + int(max_bytes / self._row_bytes), len(self._batch) - 1)])

    def take_through(self, episode: int) -> pa.Table:
        """Consume the rows up to and including `episode`, which must not exceed the result of `find_chunk_end`."""
        start, self._position = self._position, int(np.searchsorted(self._episodes, episode, side="right"))
        return self._batch.slice(start, self._position - start)


def _pack_tables(tables: dict[str, pa.Table]) -> str:
    texts: list[list[Any]] = []
    content = {
        table_name: {name: _encode_column(table[name].combine_chunks(), name, texts) for name in table.column_names}
        for table_name, table in tables.items()
    }
    encoded = to_json(content, inf_nan_mode="null")
    if len(encoded) > MAX_CHUNK_CHARACTERS or to_json(str(Path.home()))[1:-1] in encoded:  # rare and slow
        max_length = _compute_max_text_length([len(text) for column in texts for text in column if text])
        drawings = content["nodes"]["drawing"]  # JSON, which cannot be truncated
        for column in texts:
            _transform_texts(column, redact_home_directory)
            if column is not drawings:
                _transform_texts(column, lambda text: truncate_middle(text, max_length))
        encoded = to_json(content, inf_nan_mode="null")
    return _pack_bytes(encoded)


def _encode_column(array: pa.Array, name: str, texts: list[list[Any]]) -> Any:
    """Convert `array` to a list, or a list array to its `offsets` and `items`. Append lists of strings to `texts`."""
    if array.null_count == len(array) and name != "episode":
        return []
    if pa.types.is_list(array.type):
        offsets = np.cumsum(pc.fill_null(pc.list_value_length(array), 0).to_numpy())
        return {"offsets": [0, *offsets.tolist()], "items": _encode_column(array.flatten(), name, texts)}
    values: list[Any] = array.to_numpy(zero_copy_only=False).tolist()
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        texts.append(values)
    return [_INFINITIES.get(value, value) for value in values] if name == "raw_score" else values


def _transform_texts(texts: list[str | None], transform: Callable[[str], str]) -> None:
    texts[:] = [text and transform(text) for text in texts]


def _compute_max_text_length(lengths: Sequence[int]) -> int:
    """Return the length limit at which the truncated texts total at most `MAX_CHUNK_CHARACTERS`."""
    remaining = MAX_CHUNK_CHARACTERS
    for index, length in enumerate(sorted(lengths)):
        allowance = remaining // (len(lengths) - index)
        if length > allowance:
            return max(allowance, _MIN_TRUNCATED_LENGTH)
        remaining -= length
    return MAX_CHUNK_CHARACTERS


def truncate_middle(text: str, max_length: int) -> str:
    """Remove the middle of `text`, because the answer is at the end of a completion."""
    if len(text) <= max_length:
        return text
    half = max_length // 2
    return text[:half] + _TRUNCATION_NOTICE.format(len(text) - 2 * half) + text[-half:]
