"""The base class of backends that call an HTTP server: URL, API key and rate limits."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from tot_bench.core import Backend, UserError
from tot_bench.core.model import Limits

from .azure_ad import AUTHENTICATION_HINT, AzureTokenProvider
from .pricing import find_price_entry

if TYPE_CHECKING:
    from .connection import Connection

OPENAI_URL = "https://api.openai.com/v1"
METADATA_TIMEOUT_SECONDS = 3


class Endpoint(Backend):
    """A backend that calls an HTTP server.

    A subclass's `complete` makes one attempt, with `await self.connection.post(url, body)`. The gateway retries.
    """

    name: str | None = None
    base_url: str = OPENAI_URL
    api_key_env: str | None = None
    azure_ad: bool | None = None  # authenticate with Azure AD tokens instead of an API key
    cache_as: str | None = None
    concurrency: PositiveInt = 512
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None
    timeout: PositiveFloat = 1800
    retries: NonNegativeInt = 10

    @field_validator("base_url")
    @classmethod
    def _normalize_base_url(cls, url: str) -> str:
        return re.sub(r"(?<=[^:/])/+", "/", url).rstrip("/")

    @property
    def label(self) -> str:
        return self.name or super().label

    @property
    def limits(self) -> Limits:
        return Limits(self.concurrency, self.requests_per_minute, self.tokens_per_minute, self.timeout, self.retries)

    @property
    def is_loopback(self) -> bool:
        return _is_loopback_url(self.base_url)

    @property
    def is_remote(self) -> bool:
        return not self.is_loopback

    @property
    def is_openai_account(self) -> bool:
        """Whether `base_url` is the host that the OPENAI_* variables apply to."""
        return urlsplit(self.base_url)[:2] == urlsplit(os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)[:2]

    @property
    def api_key_variable(self) -> str | None:
        return self.api_key_env or ("OPENAI_API_KEY" if self.is_openai_account else None)

    def get_api_key(self) -> str:
        return os.environ.get(self.api_key_variable or "", "").strip()

    def identity(self) -> Mapping[str, Any]:
        transport_fields = Endpoint.model_fields.keys() - Backend.model_fields.keys()
        own_fields = self.model_dump(mode="json", exclude=transport_fields | self.get_request_settings())
        return {
            "backend": type(self).__qualname__,
            "name": self.name,
            "server": self.cache_as or self.base_url,
            **own_fields,
        }

    def check(self) -> None:
        # These messages omit the value, which may be an API key in the wrong setting.
        if not self.name:
            raise UserError("This model needs model.name: the model's identifier on its server.")
        if not _is_valid_base_url(self.base_url):
            raise UserError("model.base_url must look like http://localhost:8000/v1, with no password or query.")
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise UserError("model.api_key_env must be the name of an environment variable, such as MY_KEY, not a key.")
        if not re.fullmatch(r"[!-~]*", self.get_api_key()):
            raise UserError(f"{self.api_key_variable} must contain only printable ASCII characters, without spaces.")

    def require_api_key(self) -> None:
        """Raise `UserError` if no API key is set for a provider that has a price list."""
        if self.get_api_key() or self.azure_ad or self.is_loopback:
            return
        entry = find_price_entry(self.label, self.base_url)
        if entry and re.match(entry.provider.api_pattern, self.base_url):
            raise UserError(f"{self.base_url} requires an API key. {self._error_hints['key']}")

    @cached_property
    def connection(self) -> Connection:
        self.require_api_key()  # checked here because dry runs and fully cached runs need no key
        from .connection import Connection

        headers = _get_account_headers() if self.is_openai_account else {}
        return Connection(
            self.base_url,
            self.get_api_key(),
            headers,
            self._error_hints,
            use_proxy=not self.is_loopback,
            token_provider=AzureTokenProvider() if self.azure_ad else None,
        )

    def open_connection(self) -> None:
        """Create `connection`, which takes about 1 s the first time. Any error is raised when it is used."""
        with suppress(UserError):
            _ = self.connection

    async def fetch_json(self, path: str, timeout_seconds: float = METADATA_TIMEOUT_SECONDS) -> Any:
        """Return the response to a GET request for `path` under `base_url`, or None if it fails or times out."""
        with suppress(TimeoutError, UserError):
            return await asyncio.wait_for(self.connection.get(f"{self.base_url}/{path}"), timeout_seconds)
        return None

    async def list_models(self) -> list[dict[str, Any]]:
        """Return the entries of `GET /models`, or an empty list if the request fails or times out."""
        with suppress(KeyError, TypeError, ValueError):
            return [dict(entry) for entry in (await self.fetch_json("models"))["data"]]
        return []

    async def close(self) -> None:
        if connection := vars(self).pop("connection", None):
            await connection.close()

    @property
    def _error_hints(self) -> dict[str, str]:
        """The hint to show for each kind of non-retryable error."""
        variable = self.api_key_variable
        if self.azure_ad:
            key_hint = AUTHENTICATION_HINT
        elif not variable:
            key_hint = "Set model.api_key_env (or the evaluator's or judge's) to the name of the key's variable."
        else:
            key_hint = f"Check the key in {variable}." if self.get_api_key() else f"Set {variable}."
        return {
            "key": key_hint,
            "credit": "Add credit or raise the spending limit, then run the same command again.",
            "missing": f"Check model.name={self.name} and model.base_url, which usually ends in /v1.",
        }


def _get_account_headers() -> dict[str, str]:
    """Return the headers that the OPENAI_* variables define. They must not be sent to any other host."""
    headers = {"OpenAI-Organization": os.getenv("OPENAI_ORG_ID"), "OpenAI-Project": os.getenv("OPENAI_PROJECT_ID")}
    for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, _, value = line.partition(":")
        headers[name.strip().title()] = value.strip()
    return {name: value for name, value in headers.items() if value}


@cache
def _is_loopback_url(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _is_valid_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_valid_host = bool(url.hostname) and url.port != 0
        return url.scheme in ("http", "https") and has_valid_host and not re.search(r"[@?#\s]", text)
    except ValueError:
        return False
