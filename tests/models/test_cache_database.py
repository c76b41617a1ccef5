"""A corrupt cache file is kept, its intact rows are recovered, and the run continues."""

import asyncio
import shutil
import socket
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
from gateways import create_openai_backend, get_texts, make_requests, send_requests
from loopback import Loopback

from tot_bench.core import Completion
from tot_bench.models.cache_database import CacheDatabase

PAGE_BYTES = 4096
# Every tenth row is long enough to need overflow pages.
COMPLETIONS = {
    f"key {index:04}".encode(): Completion(Random(index).randbytes(60 if index % 10 else 6000).hex())
    for index in range(300)
}


def zero_range(start, stop):
    return lambda data: data[:start] + bytes(stop - start) + data[stop:]


# Each function, and the minimum number of rows that it leaves intact.
CORRUPTIONS = {
    "truncated": (lambda data: data[: len(data) // 2 + 100], 130),
    "last_page_lost": (lambda data: data[:-PAGE_BYTES], 280),
    "header_zeroed": (zero_range(0, 100), 300),
    "schema_and_roots_zeroed": (zero_range(0, 3 * PAGE_BYTES), 300),
    "root_zeroed": (zero_range(PAGE_BYTES, 2 * PAGE_BYTES), 300),
    "middle_zeroed": (zero_range(30 * PAGE_BYTES, 40 * PAGE_BYTES), 240),
}


def write_cache(directory):
    async def put_all(cache):
        await asyncio.gather(*(cache.put(key, {0: completion}) for key, completion in COMPLETIONS.items()))

    with closing(CacheDatabase(directory)) as cache:
        cache.set_metadata(b"model", "token cap", 4096)
        cache.add_adaptation(b"model", "ignores n")
        asyncio.run(put_all(cache))
    (path,) = directory.glob("draws/*.sqlite")
    return path


def count_hits(cache):
    hits = {key: found[0] for key in COMPLETIONS if (found := cache.get(key, [0]))}
    assert hits.items() <= COMPLETIONS.items()
    return len(hits)


@pytest.mark.parametrize("reader", ["same_host", "other_host", "read_only"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_intact_rows_are_recovered_and_the_corrupt_file_is_kept(tmp_path, monkeypatch, caplog, corruption, reader):
    corrupt, min_hit_count = CORRUPTIONS[corruption]
    path = write_cache(tmp_path)
    path.write_bytes(corrupt_data := corrupt(path.read_bytes()))
    if reader == "other_host":
        monkeypatch.setattr(socket, "gethostname", lambda: "other")
    for _ in range(2):
        with closing(CacheDatabase(tmp_path, read_only=reader == "read_only")) as cache:
            assert count_hits(cache) >= min_hit_count
            assert cache.get_metadata(b"model") == {"token cap": 4096}
            assert set(cache.get_adaptations(b"model")) == {"ignores n"}
    files = [file.read_bytes()[100:] for file in tmp_path.glob("draws/*.sqlite")]  # opening updates the header
    assert corrupt_data[100:] in files and len(files) == (1 if reader == "read_only" else 2)
    assert caplog.text.count("is corrupt. Recovered") == (2 if reader == "read_only" else 1)


def test_index_corruption_that_raises_no_error_is_detected(tmp_path):
    path = write_cache(tmp_path)
    path.write_bytes(zero_range(3 * PAGE_BYTES - 8, 3 * PAGE_BYTES)(path.read_bytes()))
    with closing(CacheDatabase(tmp_path)) as cache:
        assert count_hits(cache) == 300


def test_concurrent_writers_switch_to_one_replacement_file(tmp_path):
    path = write_cache(tmp_path)
    with closing(CacheDatabase(tmp_path)) as first, closing(CacheDatabase(tmp_path)) as second:
        path.write_bytes(zero_range(PAGE_BYTES, 2 * PAGE_BYTES)(path.read_bytes()))
        for index, cache in enumerate([first, second]):
            asyncio.run(cache.put(b"new", {index: Completion("text")}))
        assert len(first.get(b"new", [0, 1])) == 2 and count_hits(second) == 300
    assert len(list(tmp_path.glob("draws/*.sqlite"))) == 2


def test_a_rerun_requests_only_the_lost_completions(tmp_path):
    with Loopback(lambda prompt, rng: rng.randbytes(100).hex()) as server:
        _, expected = send_requests(create_openai_backend(server), make_requests(200), tmp_path)
        (path,) = tmp_path.glob("draws/*.sqlite")
        path.write_bytes(path.read_bytes()[: -3 * PAGE_BYTES])
        _, actual = send_requests(create_openai_backend(server), make_requests(200), tmp_path)
    assert list(map(get_texts, actual)) == list(map(get_texts, expected)) and 200 < server.completions < 250


def test_a_corrupt_file_of_format_1_is_recovered(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "host")
    (tmp_path / "draws").mkdir()
    path = shutil.copy(Path(__file__).with_name("cache_format_1.sqlite"), tmp_path / "draws" / "host.sqlite")
    path.write_bytes(zero_range(0, 100)(path.read_bytes()))
    with closing(CacheDatabase(tmp_path)) as cache:
        assert cache.has_format_1 and not cache.is_empty
