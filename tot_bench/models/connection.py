"""The HTTP client: sends requests through the openai SDK and converts its errors to `Fault`.

Import this module only when a request is sent, because importing the SDK takes about 1 s.
"""

import json
import re
import socket
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import aiohttp
import httpx2
import openai
from openai._models import FinalRequestOptions
from openai._streaming import ServerSentEvent, SSEDecoder
from pydantic_core import from_json

from tot_bench.core import UserError

from .azure_ad import AzureTokenProvider
from .faults import ErrorKind, Fault, classify_http_error

CONNECT_TIMEOUT_SECONDS = 6
KEEPALIVE_SECONDS = 30  # routers and load balancers drop a connection that is idle for a few minutes
MAX_MESSAGE_CHARS = 600
TRANSPORT_ERRORS = (openai.APIConnectionError, httpx2.RequestError, aiohttp.ClientError)
CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
STREAM_CONTENT_TYPES = ("text/event-stream", "application/x-ndjson")
SHORT_SECRET_CHARS = 8  # a shorter secret ("x") is redacted only as a whole word, so errors stay parseable
HEADERS = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "tot-bench"}
INVALID_PROXY_MESSAGE = (
    "HTTPS_PROXY, HTTP_PROXY and ALL_PROXY must look like http://user:password@host:3128, "
    "with any / ? # in the password percent-encoded. SOCKS is not supported."
)

EventHandler = Callable[[list[Any]], None]


class _Client(openai.AsyncOpenAI):
    """An SDK client that sends no header derived from the OPENAI_* variables, which belong to one host."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return dict(HEADERS)


class _EventDecoder(SSEDecoder):
    """The SDK's SSE decoder, extended with Ollama's JSON lines and the `error:` field of older llama.cpp releases."""

    def decode(self, line: str) -> ServerSentEvent | None:
        if not line.startswith(("{", "error:")):
            return super().decode(line)
        if line.startswith("{"):
            return ServerSentEvent(data=line)
        return ServerSentEvent(data=f'{{"error": {line.removeprefix("error:")}}}')


class Connection:
    """A client for one server. It makes one attempt for each call; the gateway owns retries and read timeouts."""

    def __init__(
        self,
        base_url: str,
        api_key: str,
        headers: Mapping[str, str],
        error_hints: Mapping[str, str],
        *,
        use_proxy: bool,
        token_provider: AzureTokenProvider | None = None,
    ) -> None:
        self._token_provider = token_provider
        self._error_hints = error_hints
        http_client, proxy = _create_http_client(base_url, use_proxy=use_proxy)
        self._secrets = list(filter(None, [api_key, *_list_proxy_secrets(proxy)]))
        self._client = _Client(
            base_url=base_url,
            api_key="unused",  # with None the SDK reads OPENAI_API_KEY; `_headers` sets or omits the header
            admin_api_key="",
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS),
            http_client=http_client,
        )
        authorization = f"Bearer {api_key}" if api_key else headers.get("Authorization") or openai.omit
        self._headers = {**headers, "Authorization": authorization, "X-Stainless-Retry-Count": openai.omit}
        self._post_options = FinalRequestOptions.construct(method="post", url=base_url, headers=self._headers)

    async def post(self, url: str, body: Mapping[str, Any], on_events: EventHandler | None = None) -> Any:
        """Send `body` as JSON to `url`.

        Args:
            url: An absolute URL.
            body: The request body.
            on_events: Receives the parsed events if the response is a stream.

        Returns:
            The response's JSON, or None if it was a stream.

        Raises:
            Fault: The request failed, or the response holds an error.
        """
        try:
            response = await self._send_post(url, body)
            try:
                if (
                    on_events
                    and response.is_success
                    and response.headers.get("content-type", "").startswith(STREAM_CONTENT_TYPES)
                ):
                    await self._read_stream(response, on_events)
                    return None
                payload = self._parse_json(response, await response.aread())
            finally:
                await response.aclose()  # on cancellation, this tells the server to stop generating
        except TRANSPORT_ERRORS as error:
            raise self.build_error(*_classify_transport_error(error)) from None
        self._raise_for_error(response, payload)
        with suppress(KeyError, TypeError, ValueError):  # LiteLLM reports the cost in a header
            payload["usage"] = {"cost": float(response.headers["x-litellm-response-cost"]) or None, **payload["usage"]}
        return payload

    async def get(self, url: str) -> Any:
        """Return the JSON response to a GET request, or None if the request fails."""
        await self._refresh_token()
        with suppress(*TRANSPORT_ERRORS, openai.APIStatusError, ValueError):
            response = await self._client.get(url, cast_to=httpx2.Response, options={"headers": self._headers})
            return from_json(response.content)
        return None

    async def close(self) -> None:
        await self._client.close()
        if self._token_provider:
            await self._token_provider.close()

    def add_headers(self, headers: Mapping[str, str]) -> None:
        """Send `headers` with all later requests."""
        self._headers = {**self._headers, **headers}
        self._post_options = self._post_options.model_copy(update={"headers": self._headers})

    def build_error(self, kind: ErrorKind, message: str, retry_after: float | None = None) -> Fault:
        """Return an exception for `message`, with secrets redacted and unprintable characters removed."""
        for secret in self._secrets:
            pattern = re.escape(secret) if len(secret) >= SHORT_SECRET_CHARS else rf"(?<!\w){re.escape(secret)}(?!\w)"
            message = re.sub(pattern, "[key]", message)
        message = "".join(filter(str.isprintable, " ".join(message.split())[:MAX_MESSAGE_CHARS]))
        return Fault(kind, message, retry_after, self._error_hints.get(kind, ""))

    async def _refresh_token(self) -> None:
        if self._token_provider and (token := await self._token_provider.get_token()) not in self._secrets:
            self._secrets.append(token)
            self.add_headers({"Authorization": f"Bearer {token}"})

    async def _send_post(self, url: str, body: Mapping[str, Any]) -> httpx2.Response:
        """Return the raw response, whatever its status. The SDK's typed requests and responses cost far more CPU."""
        await self._refresh_token()
        content = json.dumps(body).encode()  # the SDK's encoder rejects a lone surrogate, which a model may generate
        options = self._post_options.model_copy(update={"url": url, "content": content})  # cheaper than `client.post`
        try:
            return await self._client.request(httpx2.Response, options, stream=True)
        except openai.APIStatusError as error:
            return error.response

    async def _read_stream(self, response: httpx2.Response, on_events: EventHandler) -> None:
        async for message in _EventDecoder().aiter_bytes(_iterate_utf8_chunks(response)):
            if (data := message.data.lstrip()).startswith("{"):  # not [DONE] or a keep-alive
                event = self._parse_json(response, data.encode())
                if "error" in data:
                    self._raise_for_error(response, event)
                on_events([event])
        if "x-litellm-call-id" in response.headers:
            on_events([{"from_litellm": True}])

    def _parse_json(self, response: httpx2.Response, content: bytes) -> Any:
        try:
            return from_json(content)
        except ValueError:  # pydantic's parser is faster, but rejects a lone surrogate, which a model may generate
            text = content.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        if response.is_success:
            raise self.build_error("garbled", f"the response is not JSON: {text}")
        return text

    def _raise_for_error(self, response: httpx2.Response, payload: Any) -> None:
        error = _extract_error(payload)
        if response.is_success and not error:
            return
        status, message = response.status_code, _describe_error(error or payload)
        retry_after = _parse_retry_after(response.headers)
        if response.is_success and isinstance(error, dict) and isinstance(error.get("code"), int):
            status = error["code"]
        raise self.build_error(
            classify_http_error(status, message, retry_after), f"HTTP {status}: {message}", retry_after
        )


def _create_http_client(base_url: str, *, use_proxy: bool) -> tuple[httpx2.AsyncClient, httpx2.Proxy | None]:
    """Create the SDK's aiohttp client, and return it with the proxy that the environment selects for `base_url`."""
    ssl_context = httpx2.create_ssl_context()  # reads SSL_CERT_FILE, even where `trust_env` is false
    try:
        client = openai.DefaultAioHttpClient(
            verify=ssl_context,
            trust_env=use_proxy,
            follow_redirects=False,
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        )
    except (httpx2.InvalidURL, ValueError):  # the message may quote the proxy's password
        raise UserError(INVALID_PROXY_MESSAGE) from None
    transport: Any = client._transport_for_url(httpx2.URL(base_url))
    proxy: httpx2.Proxy | None = transport.proxy
    if proxy and (proxy.url.scheme.startswith("socks") or re.search("[@%]", str(proxy.url))):  # misparsed credentials
        raise UserError(INVALID_PROXY_MESSAGE)
    # The transport ignores `socket_options`, so TCP keep-alive needs a session factory.
    transport.client = lambda: aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=5, ssl=ssl_context, socket_factory=_create_keepalive_socket
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    return client, proxy


def _list_proxy_secrets(proxy: httpx2.Proxy | None) -> list[str]:
    """Return the proxy's password and its basic-auth token, for redaction."""
    if proxy is None or proxy.auth is None:
        return []
    return [proxy.auth[1], b64encode(":".join(proxy.auth).encode()).decode()]


def _classify_transport_error(error: BaseException) -> tuple[ErrorKind, str]:
    """Return the error kind and message. Only aiohttp's original error tells whether the request was sent."""
    while error.__cause__ and not isinstance(error, aiohttp.ClientError):
        error = error.__cause__
    message = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        message += "; SSL_CERT_FILE may name a certificate to trust"
    return "unreachable" if isinstance(error, CONNECT_ERRORS) else "dropped", message or type(error).__name__


async def _iterate_utf8_chunks(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Yield the body with invalid UTF-8 replaced and the last event terminated, both of which `SSEDecoder` requires."""
    response.encoding = "utf-8"
    async for text in response.aiter_text():
        yield text.encode()
    yield b"\n\n"


def _create_keepalive_socket(address: Any) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # availability depends on the platform
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), KEEPALIVE_SECONDS)
    return sock


def _extract_error(payload: Any) -> Any:
    """Return the error object in `payload` (at the top level, or in a list, a choice or a response), or None."""
    match payload:
        case {"error": error} | [{"error": error}] | {"choices": [{"error": error}, *_]} if error:
            return error
        case {"type": "response.failed", "response": {"error": error}}:
            return error
        case {"object": "error"} | {"type": "error"}:
            return payload
    return None


def _describe_error(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)
    parts = [error.get(field) for field in ("message", "param", "code", "type")]
    if isinstance(metadata := error.get("metadata"), dict):  # OpenRouter stores the upstream provider's error here
        upstream = metadata.get("raw")
        with suppress(TypeError, ValueError, RecursionError):
            upstream = json.loads(upstream)  # type: ignore[arg-type]
        parts += [metadata.get("reason"), upstream and _describe_error(_extract_error(upstream) or upstream)]
    return " ".join(str(word) for word in parts if word) or str(error)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds_per_unit in [("retry-after-ms", 0.001), ("retry-after", 1)]:
        with suppress(KeyError, ValueError):
            return float(headers[name]) * seconds_per_unit
    return None
