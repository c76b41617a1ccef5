import asyncio
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from gateways import (
    EchoBackend,
    complete_request,
    create_openai_backend,
    echo_calls,
    get_texts,
    make_request,
    make_requests,
    send_request,
    send_requests,
)
from loopback import Loopback

from tot_bench.core import Backend, Budget, ChoiceConstraint, Completion, Price, RequestFailed, Sampling, UserError
from tot_bench.models.client import Gateway
from tot_bench.models.openai import OpenAI

PRICE = Price(input=1000, output=2000)


@pytest.fixture(autouse=True)
def _clear_echo_calls():
    echo_calls.clear()


def get_database_path(cache_dir):
    (path,) = (cache_dir / "draws").glob("*.sqlite")
    return path


def start_process(server, cache_dir, count, preamble=""):
    """Start a process that sends `count` requests, four at a time, and prints the outcomes."""
    script = f"""
import pathlib, gateways as g, tot_bench.models.endpoint
{preamble}
model = g.OpenAI(name="test", base_url={server.url!r}, concurrency=4)
for outcome in g.send_requests(model, g.make_requests({count}), pathlib.Path({str(cache_dir)!r}))[1]:
    print(outcome[0].text if isinstance(outcome, list) else repr(outcome))
"""
    return subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True
    )


def test_five_samples_are_distinct_and_identical_when_cached(tmp_path):
    with Loopback() as server:
        cold, warm = (
            get_texts(send_request(create_openai_backend(server), make_request(5), tmp_path)) for _ in range(2)
        )
        fewer, more = (
            get_texts(send_request(create_openai_backend(server), make_request(count), tmp_path)) for count in (3, 7)
        )
    assert cold == warm == more[:5] and fewer == cold[:3]
    assert len(set(more)) == server.completions == 7


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"temperature": 1}, {}),
        ({"max_tokens": 9}, {}),
        *(
            ({}, fields)
            for fields in [{"seed": 1}, {"example": "b"}, {"scope": "b"}, {"prompt": "b"}, {"sample_indices": [1]}]
        ),
        ({}, {"constraint": ChoiceConstraint(["a", "c"])}),
        ({}, {"constraint": ChoiceConstraint(["a", "b"], num_choices=2)}),
    ],
)
def test_cache_key_includes_everything_that_affects_a_completion(tmp_path, settings, fields):
    send_request(EchoBackend(), make_request(constraint=ChoiceConstraint(["a", "b"])), tmp_path)
    send_request(
        EchoBackend(**settings), make_request(**{"constraint": ChoiceConstraint(["a", "b"]), **fields}), tmp_path
    )
    assert len(echo_calls) == 2


def test_cache_key_includes_the_model_but_not_transport_or_price(tmp_path):
    with Loopback() as server:
        send_request(create_openai_backend(server), make_request(), tmp_path)
        (hit,) = send_request(
            create_openai_backend(server, concurrency=1, timeout=5, retries=0, price=PRICE), make_request(), tmp_path
        )
        assert (server.requests, hit.billed_usd) == (1, 0)
        send_request(create_openai_backend(server, extra_body={"top_p": 0.5}), make_request(), tmp_path)
        send_request(OpenAI(name="other", base_url=server.url), make_request(), tmp_path)
        assert server.requests == 3


def test_cache_as_survives_a_base_url_change(tmp_path):
    with Loopback() as first, Loopback() as second:
        for server in (first, second):
            send_request(create_openai_backend(server, cache_as="lab"), make_request(), tmp_path)
    assert (first.requests, second.requests) == (1, 0)


def test_in_flight_samples_are_requested_and_billed_once():
    gateway, (three, five, again) = send_requests(
        EchoBackend(price=PRICE), [make_request(3), make_request(5), make_request(5)]
    )
    assert echo_calls == [[0, 1, 2], [3, 4]]
    assert get_texts(five) == get_texts(again) and get_texts(five)[:3] == get_texts(three)
    costs = [sum(completion.billed_usd for completion in completions) for completions in (three, five, again)]
    assert costs == pytest.approx([PRICE.compute_cost(10, 15), PRICE.compute_cost(10, 10), 0])
    assert gateway.billed_cost.usd == pytest.approx(sum(costs))


def test_waiter_resends_when_the_sender_is_cancelled():
    async def run():
        async with Gateway(None) as gateway:
            sender, waiter = (
                asyncio.create_task(complete_request(gateway, EchoBackend(), make_request())) for _ in range(2)
            )
            await asyncio.sleep(0)
            sender.cancel()
            return await waiter

    assert get_texts(asyncio.run(run())) == ["one two three 2 0"]


def test_jobs_that_differ_in_sampling_or_price_share_one_backend():
    seen = []

    class RecordingBackend(Backend):
        size: int = 1

        async def complete(self, request):
            seen.append(id(self))
            return [Completion("hi")]

        async def close(self):
            seen.append("closed")

    async def run():
        async with Gateway(None) as gateway:
            for backend in [RecordingBackend(), RecordingBackend(temperature=0, price=PRICE), RecordingBackend(size=2)]:
                await complete_request(gateway, backend, make_request())

    asyncio.run(run())
    assert seen[0] == seen[1] != seen[2] and seen[3:] == ["closed", "closed"]


def test_uncached_backend_does_not_create_the_cache_directory(tmp_path):
    class Uncached(EchoBackend):
        cached = False

    for _ in range(2):
        send_requests(Uncached(), [make_request(), make_request()], tmp_path / "store")
    assert len(echo_calls) == 2 and not (tmp_path / "store").exists()


def test_samples_are_cached_when_another_batch_fails(tmp_path):
    with Loopback(quirks={"ignores_n"}, error=lambda number, body: 500 if number == 3 else None) as server:
        with pytest.raises(RequestFailed):
            send_request(create_openai_backend(server, retries=0), make_request(5), tmp_path)
        assert (
            len(set(get_texts(send_request(create_openai_backend(server), make_request(5), tmp_path))))
            == server.completions
            == 5
        )


@pytest.mark.parametrize("text", ["a\0b", "\ud800", "\udc00 é \ud83d", "'); DROP TABLE draws; --"])
def test_any_text_round_trips(tmp_path, text):
    with Loopback(lambda prompt, rng: prompt) as server:
        assert [
            get_texts(send_request(create_openai_backend(server), make_request(prompt=text), tmp_path))
            for _ in range(2)
        ] == [[text]] * 2
        assert server.requests == 1


def test_killed_run_repeats_only_in_flight_requests(tmp_path):
    with Loopback(latency=0.02) as server:
        with start_process(server, tmp_path, 120) as process:
            while server.completions < 40 and process.poll() is None:
                time.sleep(0.005)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        _, resumed = send_requests(create_openai_backend(server), make_requests(120), tmp_path)
        assert server.completions <= 120 + 4
        assert resumed == send_requests(create_openai_backend(server), make_requests(120))[1]


def test_full_disk_stops_requests_and_keeps_cached_samples(tmp_path):
    small_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"
    with Loopback(lambda prompt, rng: "x" * 1000) as server:
        lines = start_process(server, tmp_path, 200, small_disk).communicate()[0].splitlines()
        stored = lines.count("x" * 1000)
        assert 0 < stored < 200 and server.completions <= stored + 4
        assert sum(line.startswith("UserError('Cannot use the cache") for line in lines) == 200 - stored
        server.completions = 0
        send_requests(create_openai_backend(server), make_requests(200), tmp_path)
        assert 200 - stored - 4 <= server.completions <= 200 - stored


def test_concurrent_processes_get_the_same_samples(tmp_path):
    with Loopback(lambda prompt, rng: str(time.monotonic_ns()), latency=0.01) as server:
        first, second = (
            process.communicate()[0] for process in [start_process(server, tmp_path, 100) for _ in range(2)]
        )
    assert first == second and len({int(line) for line in first.split()}) == 100


def test_each_host_writes_its_own_file_and_reads_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "north")
    first = get_texts(send_request(EchoBackend(), make_request(2), tmp_path))
    north = get_database_path(tmp_path)
    before = north.read_bytes()
    (tmp_path / "draws" / "torn.sqlite").write_bytes(before[:5000])
    monkeypatch.setattr(socket, "gethostname", lambda: "south")
    with closing(sqlite3.connect(north)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert get_texts(send_request(EchoBackend(), make_request(3), tmp_path))[:2] == first
    assert echo_calls == [[0, 1], [2]] and north.read_bytes() == before
    assert not list(tmp_path.rglob("*-wal"))


def test_corrupt_row_is_requested_again_once(tmp_path):
    send_request(EchoBackend(), make_request(prompt="sure"), tmp_path)
    get_database_path(tmp_path).write_bytes(get_database_path(tmp_path).read_bytes().replace(b"sure", b"sour"))
    for _ in range(2):
        assert get_texts(send_request(EchoBackend(), make_request(prompt="sure"), tmp_path)) == ["sure 2 0"]


@pytest.mark.parametrize("host", [None, "elsewhere.sqlite"])
def test_newer_format_is_rejected(tmp_path, host):
    send_request(EchoBackend(), make_request(), tmp_path)
    with closing(sqlite3.connect(tmp_path / "draws" / host if host else get_database_path(tmp_path))) as file:
        file.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="has format 99"):
        send_request(EchoBackend(), make_request(), tmp_path)


def test_unusable_cache_directory_is_rejected_before_any_request(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot use the cache"):
        send_request(EchoBackend(), make_request(), tmp_path / "file")
    assert not echo_calls


@pytest.mark.parametrize("host", ["first-release", "another"])
def test_format_1_still_opens(tmp_path, monkeypatch, host):
    """Never regenerate the fixture: users hold caches like it."""
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    (tmp_path / "draws").mkdir()
    shutil.copy(Path(__file__).with_name("cache_format_1.sqlite"), tmp_path / "draws" / "first-release.sqlite")
    with Loopback() as server:
        gateway, (completions,) = send_requests(
            create_openai_backend(server, cache_as="fixture"), [make_request(2, example="4 6", seed=3)], tmp_path
        )
    assert completions == [Completion("sure é\0", 3, 2, separate=True)] * 2
    assert server.requests == 0 and "ignores n" in gateway.adaptations[0]


def test_backend_that_declares_a_sampling_field_keeps_it_in_its_identity():
    class CustomBackend(Backend):
        top_p: float = 1.0
        reasoning_effort: str = "low"

        async def complete(self, request):
            return [Completion(str(self.top_p), 1, 1) for _ in request.draws]

    async def run_sweep():
        async with Gateway(None) as gateway:
            gateway.validate_backend(CustomBackend(), Budget())
            return [
                get_texts(await complete_request(gateway, CustomBackend(top_p=top_p), make_request()))
                for top_p in (0.5, 0.9)
            ]

    assert asyncio.run(run_sweep()) == [["0.5"], ["0.9"]]
    assert (
        CustomBackend().identity().keys() == {"backend", "top_p", "reasoning_effort"}
        and CustomBackend().sampling == Sampling()
    )
