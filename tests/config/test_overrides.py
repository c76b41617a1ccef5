"""Commas in free-text settings and column lists."""

import pytest

from tot_bench.config.literals import TOP_LEVEL_TEXT_KEYS, _get_text_fields
from tot_bench.config.overrides import parse_overrides, parse_sweep_line
from tot_bench.core import UserError
from tot_bench.runner.jobs import JobOptions, RunOptions


def get_grid_values(grid):
    (swept,) = grid.values()
    return [getattr(value, "value", value) for value in swept]


@pytest.mark.parametrize("key", ["task.instructions", "task.system"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("null,'Check your work.'", [None, "Check your work."]),
        ("'Check, then answer.',null", ["Check, then answer.", None]),
        ("'One.', null, \"It's ${two}.\"", ["One.", None, "It's ${two}."]),
        (r"'Use \boxed{}.','null'", [r"Use \boxed{}.", "null"]),
        ("null", [None]),
        ("'Quoted, once.'", ["Quoted, once."]),
        ("Think, then answer.", ["Think, then answer."]),
        ("'Yes' or 'no'", ["'Yes' or 'no'"]),
        ("nullify it, please", ["nullify it, please"]),
    ],
)
def test_text_is_swept_only_if_each_value_is_quoted_or_null(key, text, expected):
    assert get_grid_values(parse_overrides([f"{key}={text}"])) == expected


def test_unquoted_text_sweep_raises():
    with pytest.raises(UserError, match="put each text in quotes"):
        parse_overrides(["task.instructions=null,Check your work."])


def test_sweep_line_supports_text_sweeps():
    grid = parse_sweep_line("task.instructions=null,'Check your work.' label='With a check' seed=0,1")
    assert [get_grid_values({key: swept}) for key, swept in grid.items()] == [
        [None, "Check your work."],
        ["With a check"],
        ["0", "1"],
    ]


@pytest.mark.parametrize("text", ["level,subject", "[level,subject]", "level, subject"])
def test_comma_separated_columns_are_one_list(text):
    assert get_grid_values(parse_overrides([f"task.group_by={text}"])) == [["level", "subject"]]


def test_top_level_text_keys_match_the_option_types():
    expected = _get_text_fields(RunOptions) | _get_text_fields(JobOptions) | {"paper_dir", "pool_dir", "hydra"}
    assert expected == TOP_LEVEL_TEXT_KEYS
