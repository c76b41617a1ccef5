"""Formats settings and commands for result files: deterministically, and without secrets or the home directory."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tot_bench.core import Backend, Scorer, Settings
from tot_bench.results.schema import redact_home_directory

REDACTED = "***"

# Directories, rate limits and credentials change no result, and are not recorded.
_DIRECTORY_FIELDS = {"paper_dir", "pool_dir", "cache_dir"}
_RATE_LIMIT_FIELDS = {"concurrency", "requests_per_minute", "tokens_per_minute", "timeout", "retries"}
_TRANSPORT_FIELDS = _RATE_LIMIT_FIELDS | {"api_key", "api_key_env", "azure_ad", "cache_as"}

_SECRET_NAME = (
    r"api[-_]?key|secret(?:[-_]?key)?|password|authorization|cookie|credentials?|(?:access|auth|hf|api)[-_]token"
)
_SECRET_SETTING = re.compile(
    rf"(?:{_SECRET_NAME}|^(?:models?|evaluator|judge|scorer)\b.*\.(?:key|token))$", re.IGNORECASE
)
_SECRET_VALUE = re.compile(
    rf"""((?:{_SECRET_NAME}|auth|(?:\b|__)(?:key|token))['"]?\s*[=:]\s*)('[^']*'|"[^"]*"|(?:Bearer )?[^\s,'"}})]+)""",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_MIN_SECRET_LENGTH = 8
_HEADERS_NAME = re.compile(r"headers?(?![a-z])", re.IGNORECASE)
_MASKED_SETTING = re.compile(r"(?:headers|extra_body.*header)(?![a-z])|auth$", re.IGNORECASE)
# A flat mapping that is followed by another key or a closing brace.
_NESTED_MAPPING = r"""\{(?:'[^'\\]*'|"[^"\\]*"|[^{}'"\\])*\}(?=\s*\}|,\s*['"]?[\w.-]+['"]?\s*:)"""
# Any other value extends to the end of the text, since a header may contain any delimiter.
_HEADERS_VALUE = re.compile(
    rf"""((?:^|[{{,]\s*)['"]?[+\w.-]*headers?(?![a-z])[\w.-]*['"]?\s*[=:]\s*)(?:{_NESTED_MAPPING}|.+)""",
    re.IGNORECASE | re.DOTALL,
)
_KEY_FORMATS = (
    r"(?:sk|pk|rk|gsk|csk|hf|xai|pplx|nvapi|fw|r8|tgp|key|gh[pousr]|github_pat|glpat|xox[a-z])[-_]"
    r"(?:(?=[\w-]{0,64}[A-Za-z0-9]{16})[\w-]+)",  # a provider's prefix, then a random part
    r"sk-[\w-]{32,}|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w.-]{8,}",  # OpenAI, Google, AWS, JWT
    r"(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^\s/@]+(?=@)",  # a bearer token, or credentials in a URL
    r"(?<=[?&])[\w-]*(?i:key|token|secret|auth|sig|signature)=[^\s&'\"]+",  # a secret query parameter
    r"(?P<random>(?=[\w-]*[a-z])(?=[\w-]*[A-Z])(?=[\w-]*\d)(?=[\w-]*?[A-Za-z0-9]{24})[\w-]+)",  # a long random string
    # Hexadecimal or a UUID, except a path component and the 40 digits of a commit hash, which identify a model.
    r"(?<!/)(?![0-9a-f]{40}\b)(?:[0-9a-f]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?![\w/-])",
)
_KEY_PATTERN = re.compile(rf"(?<![\w-])(?:{'|'.join(_KEY_FORMATS)})", re.ASCII)
_COMMIT_HASH = re.compile(r"(?<![\w/-])[0-9a-f]{40}(?![\w/-])")


def flatten_settings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and redacted scalar value of each recorded setting in `value`."""
    if isinstance(value, Settings):
        value = {field: getattr(value, field) for field in _list_recorded_fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten_settings(f"{name}.{key}", item)
    elif isinstance(value, bool | None):
        yield name, value
    elif _SECRET_SETTING.search(name):
        yield name, REDACTED
    elif _MASKED_SETTING.search(name):
        yield name, _mask_secret(_format_value(value))
    elif isinstance(value, int | float):
        yield name, value
    elif isinstance(value, list | tuple):  # its items may be mappings with secret names
        yield name, _redact_secrets(_mask_hex_keys(_format_value(value), name))
    else:
        yield name, redact_home_directory(redact_keys(_mask_hex_keys(_format_value(value), name)))


def redact_keys(text: str) -> str:
    """Mask each substring that has the format of a key, or is the value of a secret environment variable."""
    if len(text) < _MIN_SECRET_LENGTH:
        return text
    for variable in filter(_SECRET_VARIABLE.search, os.environ):
        if len(key := os.environ[variable]) >= _MIN_SECRET_LENGTH:
            text = text.replace(key, _mask_secret(key))

    def mask_match(match: re.Match[str]) -> str:
        is_model_name = match["random"] and text.endswith("/", 0, match.start()) and "://" not in text
        return match[0] if is_model_name else _mask_secret(match[0])

    return _KEY_PATTERN.sub(mask_match, text)


def compute_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=_format_value, skipkeys=True).encode()).hexdigest()[:16]


def format_command_line(arguments: Sequence[str]) -> str:
    return shlex.join(["tot-bench", *map(_redact_secrets, arguments)])


def format_python_call(function: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    return _format_call(f"tot_bench.{function}", arguments, keywords)


def _mask_secret(secret: str) -> str:
    """Mask `secret` with a short hash, so that configurations that differ only in it remain distinct."""
    return REDACTED + compute_hash(secret)[:4]


def _mask_hex_keys(text: str, name: str = "") -> str:
    """Mask 40 hexadecimal digits in `extra_body`. In other settings they are a commit hash."""
    return _COMMIT_HASH.sub(lambda match: _mask_secret(match[0]), text) if "extra_body" in name + text else text


def _list_recorded_fields(settings: Settings) -> list[str]:
    unrecorded = _DIRECTORY_FIELDS | _TRANSPORT_FIELDS if isinstance(settings, Backend | Scorer) else _DIRECTORY_FIELDS
    return [field for field in type(settings).model_fields if field not in unrecorded]


def _format_value(value: Any) -> str:
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    if not isinstance(value, str) and (callable(value) or " at 0x" in repr(value)):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    return str(value)


def _format_call(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
    assignments = [_mask_hex_keys(f"{key}={_format_argument(value, key)}") for key, value in keywords.items()]
    return f"{name}({', '.join([*map(_format_argument, arguments), *assignments])})"


def _format_argument(value: Any, name: str = "") -> str:
    """Format `value` approximately as Python source, with secrets redacted. `name` is its keyword or key."""
    if _SECRET_VALUE.search(f"{name}=value") or _HEADERS_NAME.search(name):
        return REDACTED
    if isinstance(value, Settings):
        fields = [field for field in _list_recorded_fields(value) if field in value.model_fields_set]
        return _format_call(type(value).__name__, (), {field: getattr(value, field) for field in fields})
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_argument, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_format_argument(item, str(key))}" for key, item in value.items()) + "}"
    return repr(_redact_secrets(str(value))) if isinstance(value, str | Path) else _redact_secrets(_format_value(value))


def _redact_secrets(text: str) -> str:
    text = _HEADERS_VALUE.sub(lambda match: match[1] + _mask_secret(match[0]), _mask_hex_keys(text))
    return redact_home_directory(redact_keys(_SECRET_VALUE.sub(rf"\1{REDACTED}", text)))
