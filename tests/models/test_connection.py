"""Tests the HTTP client against loopback servers and proxies that send exact byte sequences."""

import asyncio
import gzip
import json
import shutil
import ssl
import subprocess
from base64 import b64encode
from contextlib import asynccontextmanager, suppress

import pytest

from tot_bench.core import UserError
from tot_bench.models.connection import Connection
from tot_bench.models.faults import Fault

KEY = "sk-not-a-real-key"
PASSWORD = "hunter2"
EVENTS = [{"text": "é, 🌳 and\u2028an error"}, {"text": "\ud83c"}, {"logprob": float("-inf")}]
STREAM = b": hello\r\n\r\nevent: part\r\n" + b"".join(
    b"data: %b\r\n\r\n" % json.dumps(event, ensure_ascii=index > 0).encode() for index, event in enumerate(EVENTS)
)
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n"


def build_response(body, status=200, headers=b""):
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def build_chunked_response(*parts, headers=b""):
    return [STREAM_HEAD + headers + b"\r\n", *(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""])]


@asynccontextmanager
async def serve(*parts, tls=None, heads=None):
    """Yield the address of a server that writes `parts` one at a time and closes the connection."""

    async def handle_request(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            if heads is not None:
                heads.append(head.decode())
            await reader.readexactly(0 if head.startswith(b"CONNECT") else len(b"{}"))
            for part in parts:
                writer.write(part)
                await asyncio.sleep(0.0001)
        writer.close()

    async with await asyncio.start_server(handle_request, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def post(url, *, use_proxy=False):
    """Return the response JSON, the events of a stream, or the error."""
    connection, events = Connection(url, KEY, {}, {}, use_proxy=use_proxy), []
    try:
        return await asyncio.wait_for(connection.post(url, {}, events.extend), 60) or events
    except Fault as error:
        return error
    finally:
        await connection.close()


def receive(*parts):
    async def run():
        async with serve(*parts) as address:
            return await post(f"http://{address}/v1")

    return asyncio.run(run())


def test_a_stream_may_be_split_at_every_byte_and_compressed():
    assert receive(*build_chunked_response(*(bytes([byte]) for byte in STREAM))) == EVENTS
    compressed = gzip.compress(STREAM)
    assert (
        receive(*build_chunked_response(compressed[:30], compressed[30:], headers=b"Content-Encoding: gzip\r\n"))
        == EVENTS
    )
    assert receive(build_response(gzip.compress(b'{"a": "\xff"}'), headers=b"Content-Encoding: gzip\r\n")) == {
        "a": "\ufffd"
    }


def test_a_stream_may_hold_invalid_utf8_and_end_without_a_blank_line():
    assert receive(*build_chunked_response(b'data: {"a": "\xff"}\n\ndata: {"b": 1}')) == [{"a": "\ufffd"}, {"b": 1}]


def test_response_interrupted_at_any_byte_is_a_lost_connection():
    for sent in (b"".join(build_chunked_response(STREAM))[:-2], build_response(b'{"a": 1}')):
        assert {receive(sent[:end]).kind for end in range(len(sent))} == {"dropped"}


@pytest.mark.parametrize(
    "parts",
    [
        [b"SSH-2.0-OpenSSH\r\n"],
        build_chunked_response(b"not gzip", headers=b"Content-Encoding: gzip\r\n"),
        [build_response(b"not brotli", headers=b"Content-Encoding: br\r\n")],
        build_chunked_response(b'data: {"half\n\n'),
        [build_response(b"[" * 100_000)],
    ],
)
def test_malformed_response_is_retryable(parts):
    assert receive(*parts).kind in ("dropped", "garbled")


@pytest.mark.parametrize(
    "line",
    [b'data: {"error": %b}', b'data: {"choices": [{"error": %b}]}', b'{"error": %b}', b"error: %b"],
)
def test_error_event_in_a_stream_is_classified_and_redacted(line):
    error = json.dumps({"code": 400, "message": f"{KEY} exceeds the context size"}).encode()
    error = receive(*build_chunked_response(STREAM + line % error + b"\r\n\r\n"))
    assert error.kind == "too long" and "[key] exceeds" in str(error)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    path = tmp_path_factory.mktemp("tls") / "own.pem"
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=own -addext subjectAltName=IP:127.0.0.1"
    key = path.with_suffix(".key")
    subprocess.run(["openssl", "req", *options.split(), "-keyout", key, "-out", path], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    return path, context


def test_a_certificate_must_be_trusted_and_name_the_host(certificate, monkeypatch):
    path, context = certificate

    async def run(heads):
        async with serve(build_response(b'{"a": 1}'), tls=context, heads=heads) as address:
            untrusted = await post(f"https://{address}")
            monkeypatch.setenv("SSL_CERT_FILE", str(path))
            misnamed = await post(f"https://{address.replace('127.0.0.1', 'localhost')}")
            assert (untrusted.kind, misnamed.kind, heads) == ("unreachable", "unreachable", [])
            assert "SSL_CERT_FILE" in str(untrusted)
            return await post(f"https://{address}")

    assert asyncio.run(run([])) == {"a": 1}


def post_through_proxy(monkeypatch, scheme, *parts, url_format="http://me:{}@{}"):
    """Return the result and the request heads that the proxy received. The origin server is never reached."""

    async def run(heads):
        async with serve(*parts, heads=heads) as proxy, serve() as server:
            monkeypatch.setenv("no_proxy", "")
            monkeypatch.setenv(f"{scheme}_proxy", url_format.format(PASSWORD, proxy))
            return await post(f"{scheme}://{server}", use_proxy=True), heads

    return asyncio.run(run([]))


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        (build_response(b"", 407), "unreachable"),
        (build_response(b"", 502), "unreachable"),
        (b"", "dropped"),
        (b"?\r\n\r\n", "dropped"),
    ],
)
def test_failed_tunnel_leaks_neither_api_key_nor_proxy_password(monkeypatch, response, kind):
    error, (head,) = post_through_proxy(monkeypatch, "https", response)
    assert "Proxy-Authorization" in head and KEY not in head and PASSWORD not in str(error)
    assert error.kind == kind


def test_proxy_password_is_redacted_from_errors(monkeypatch):
    token = b64encode(f"me:{PASSWORD}".encode()).decode()
    error, _ = post_through_proxy(
        monkeypatch, "http", build_response(f"Denied: {PASSWORD}, Basic {token}".encode(), 407)
    )
    assert "Denied" in str(error) and PASSWORD not in str(error) and token not in str(error)


@pytest.mark.parametrize(
    "url_format", ["http://me:{}/x@{}", "http://me:{}#@{}", "socks5://me:{}@{}", "http://me:{}@[{}"]
)
def test_invalid_proxy_url_is_rejected_without_echoing_it(monkeypatch, url_format):
    with pytest.raises(UserError, match="HTTPS_PROXY") as caught:
        post_through_proxy(monkeypatch, "https", url_format=url_format)
    assert PASSWORD not in str(caught.value)


def test_https_goes_through_a_tunnel_in_which_the_key_is_hidden(certificate, monkeypatch):
    path, context = certificate
    relayed, heads = bytearray(), []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                relayed.extend(data)
                writer.write(data)
        writer.close()

    async def run():
        async with serve(build_response(b'{"a": 1}'), tls=context, heads=heads) as address:

            async def handle_tunnel(reader, writer):
                relayed.extend(await reader.readuntil(b"\r\n\r\n"))
                server_reader, server_writer = await asyncio.open_connection(*address.split(":"))
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))

            async with await asyncio.start_server(handle_tunnel, "127.0.0.1", 0) as proxy:
                monkeypatch.setenv("https_proxy", f"me:{PASSWORD}@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
                return await post(f"https://{address}", use_proxy=True)

    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    assert asyncio.run(run()) == {"a": 1}
    assert relayed.startswith(b"CONNECT") and KEY.encode() not in relayed
    assert KEY in heads[0] and "Proxy-Authorization" not in heads[0]
