"""Convert number and boolean literals by the type of their setting, so that `label=1.10` stays "1.10"."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from tot_bench.core import Settings, UserError

from .compose import resolve_target_class
from .overrides import ScalarLiteral, parse_scalar

# The top-level keys whose values are strings or paths.
TOP_LEVEL_TEXT_KEYS = {"out", "cache_dir", "label", "question", "example", "paper_dir", "pool_dir", "minimize", "hydra"}


def convert_literals(config: dict[str, Any]) -> dict[str, Any]:
    """Convert all literals. This must precede interpolation, which may put a number in a string: `label=${seed}`."""
    return {key: _convert_value(value, key, is_text=key in TOP_LEVEL_TEXT_KEYS) for key, value in config.items()}


def _convert_value(value: Any, key: str, *, is_text: bool) -> Any:
    if isinstance(value, ScalarLiteral):
        return str(value) if is_text else parse_scalar(value)
    if is_text and isinstance(value, int | float):  # the YAML loader has discarded its source text
        raise UserError(f"{key} is text, but YAML parsed its value as {value}. Put the value in quotes.")
    if isinstance(value, list):
        return [_convert_value(item, key, is_text=is_text) for item in value]
    if not isinstance(value, dict):
        return value
    text_fields: set[str] = set()
    with suppress(UserError):  # a plain mapping, or an invalid _target_ that instantiate_component reports
        text_fields = _get_text_fields(resolve_target_class(value, key))
    return {
        name: _convert_value(item, f"{key}.{name}", is_text=is_text or name in text_fields)
        for name, item in value.items()
    }


@cache
def _get_text_fields(settings_class: type[Settings]) -> set[str]:
    return {name for name, field in settings_class.model_fields.items() if _is_text_type(field.annotation)}


def _is_text_type(annotation: Any) -> bool:
    """Return whether `annotation` allows only strings, paths, None and containers of these."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return all(isinstance(argument, str) for argument in arguments)
    if arguments:
        return all(map(_is_text_type, arguments[:1] if origin is Annotated else arguments))
    return annotation in (str, Path, NoneType, ...)
