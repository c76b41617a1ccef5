"""Parse command-line overrides, in Hydra's grammar, into a grid of values to sweep."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, QuotedString, ValueType
from hydra.errors import HydraException

from tot_bench.core import UserError

Grid = dict[str, list[Any]]

# Free-text settings, in which a comma does not start a sweep and ${...} is not interpolated.
TEXT_KEYS = ("question", "example", "task.instructions", "task.system", "task.answer_format")
# Column lists, in which a comma separates list items instead of sweep values.
LIST_KEYS = ("task.group_by", "task.choices_column", "task.context_column", "task.ignore_columns")
# The values that ~key assigns to the top-level settings that cannot be null.
_DELETED_KEY_DEFAULTS = {"seed": 0, "offset": 0, "budget": {}, "dry_run": False, "report": True}

_PARSER = OverridesParser.create()
_QUOTED_OR_NULL = r"""(?:null|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_TEXT_SWEEP = re.compile(rf"{_QUOTED_OR_NULL}(?:\s*,\s*{_QUOTED_OR_NULL})*+", re.DOTALL)
_OVERRIDE_TOKEN = re.compile(r"""(?:'[^']*+'|"(?:[^"\\]|\\.)*+"|\\.|\S)++""")
_UNQUOTED_ELEMENT = re.compile(rf"{_QUOTED_OR_NULL}|(?<=[=,:(\[])\s*+([-+.\w]++)\s*+(?=[,)\]}}]|$)", re.ASCII)


class Interval(list[Any]):
    """The two ends of `interval(a,b)`, which only a sweeper plugin can search."""


class Verbatim:
    """A wrapper that hides a value from OmegaConf, which would interpolate a string or unpack a dataclass."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> "Verbatim":
        return self


class ScalarLiteral(str):
    """The source text of a number or boolean in an override. Its setting's type decides whether it is parsed."""


class Deleted:
    """A grid value that removes its key from the config, so that the class default applies."""


def parse_overrides(arguments: Sequence[str]) -> Grid:
    """Parse `key=value` arguments into a grid. The last override of a key takes precedence."""
    grid: Grid = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if key.startswith("~"):
            grid[key[1:]] = [Deleted if "." in key else _DELETED_KEY_DEFAULTS.get(key[1:])]
            continue
        if key in TEXT_KEYS and equals:
            grid[key] = _parse_text_override(argument, text)
            continue
        if not equals:
            raise UserError(f"An override must be key=value, such as strategy=bfs, but got '{argument}'.")
        if text.endswith(","):
            raise UserError(f"{argument} ends in a comma. Write a list with no spaces, such as 1,2,3.")
        if key in LIST_KEYS and "," in text and not re.search(r"[\['\"]|\bnull\b", text):
            grid[key] = [[name.strip() for name in text.split(",")]]
            continue
        try:
            override = _PARSER.parse_override(argument)
        except HydraException as error:
            raise UserError(f"Cannot parse {argument}. Quote special characters: \"{key}='...'\".") from error
        if isinstance(interval := override.value(), IntervalSweep):
            grid[override.get_key_element().lstrip("+")] = Interval([interval.start, interval.end])
            continue
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            raise UserError(f"{argument}: give a value, a list such as 1,2,3, or range(1,4).")
        if not (values := _extract_values(override, argument)):
            raise UserError(f"{argument} is an empty sweep. Give at least one value.")
        grid[override.get_key_element().lstrip("+")] = values
    return grid


def parse_sweep_line(line: str) -> Grid:
    """Parse one line of an experiment's `sweep`. Unquoted whitespace separates the overrides."""
    grid: Grid = {}
    for token in _OVERRIDE_TOKEN.findall(line):
        key, _, text = token.partition("=")
        if key in TEXT_KEYS and _TEXT_SWEEP.fullmatch(text):
            grid |= parse_overrides([token])
            continue
        try:
            key, _, text = "".join(shlex.split(token)).partition("=")
        except ValueError as error:
            raise UserError(f"Unclosed quotation mark in the sweep line: {line}") from error
        grid |= {key: [Verbatim(text)]} if key == "label" else parse_overrides([f"{key}={text}"])
    return grid


def parse_sweeper_params(params: Mapping[str, str]) -> Grid:
    """Parse `hydra.sweeper.params`. Hydra has converted YAML numbers to strings, so convert them back."""
    grid = parse_overrides([f"{key}={value}" for key, value in params.items()])
    for key, (value, *others) in grid.items():
        if not others and isinstance(value, ScalarLiteral) and str(parse_scalar(value)) == value:
            grid[key] = [parse_scalar(value)]
    return grid


@cache
def parse_scalar(text: str) -> Any:
    return _PARSER.parse_override(f"key={text}").value()


def _extract_values(override: Override, argument: str) -> list[Any]:
    """Return the override's values. Hydra's parser discards the source text of numbers, so find it in `argument`."""
    source_texts = defaultdict(list)
    for text in filter(None, _UNQUOTED_ELEMENT.findall(argument)):
        source_texts[repr(parse_scalar(text))].append(text)

    def convert_element(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: convert_element(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(convert_element, value))
        if isinstance(value, int | float):
            texts = source_texts[repr(value)]
            return ScalarLiteral(texts.pop(0) if texts else value)  # range() computes values that have no source text
        return value.text if isinstance(value, QuotedString) else value

    return list(map(convert_element, override.sweep_iterator() if override.is_sweep_override() else [override.value()]))


def _parse_text_override(argument: str, text: str) -> list[Any]:
    """Return `text` verbatim, unless it is a sweep in which every value is null or quoted."""
    if _TEXT_SWEEP.fullmatch(text):
        with suppress(HydraException):
            values = _extract_values(_PARSER.parse_override(argument), argument)
            return [None if value is None else Verbatim(value) for value in values]
    if text.startswith("null,") or text.endswith(",null"):
        key = argument.partition("=")[0]
        raise UserError(f"To sweep over {key}, put each text in quotes: \"{key}=null,'Check your work.'\".")
    return [Verbatim(text)]
