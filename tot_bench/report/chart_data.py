"""Build the data of the HTML report's interactive chart."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.results.loader import format_setting_value, list_setting_columns, to_records

from .accuracy_figures import needs_log_scale
from .formatting import UNEQUAL_TOKENS_NOTE, format_point_name
from .series import (
    Series,
    assign_series_styles,
    build_series_by_group,
    explain_derived_series,
    get_chance_level,
    list_compute_units,
    list_compute_values,
)

_POINT_COLUMNS = ("kind", "budget", "oracle", "on_line", "examples", "score", "score_low", "score_high")


def build_chart_data(analysis: Analysis) -> dict[str, dict[str, Any]]:
    """Return the data of the interactive chart for each group that has a graded episode."""
    configurations = analysis.results.configurations
    indices = {config: index for index, config in enumerate(configurations.index)}
    names = dict(zip(analysis.summary["config"], analysis.summary["name"], strict=True))
    charts = {}
    for group, series in build_series_by_group(analysis, assign_series_styles(analysis)).items():
        units = list(dict.fromkeys([analysis.primary_units[group], *list_compute_units(series)]))
        settings = _format_config_settings(configurations[configurations["group"] == group])
        charts[group] = {
            "units": [_serialize_unit(analysis, group, series, unit) for unit in units],  # the opening unit first
            "chance": get_chance_level(series),
            "note": explain_derived_series(series),
            "configs": {indices[config]: [names[config], *overrides] for config, overrides in settings.items()},
            "series": [_serialize_series(item, units, indices) for item in series],
        }
    return charts


def _serialize_unit(analysis: Analysis, group: str, series: Sequence[Series], unit: str) -> dict[str, Any]:
    """Return a unit's label and its winner at each budget. Like the points, amounts are in display scale."""
    winners, scale = analysis.winners, COMPUTE_UNITS[unit].scale
    rows = to_records(winners[(winners["group"] == group) & (winners["unit"] == unit) & (winners["score"] > 0)])
    return {
        "name": unit,
        "label": COMPUTE_UNITS[unit].label,
        "isLog": needs_log_scale(list_compute_values(series, unit)),
        "note": UNEQUAL_TOKENS_NOTE if analysis.is_unequal_unit(group, unit) else "",
        "winners": [
            {
                "budget": row["budget"] / scale,
                "amount": row["spent"] / scale,
                "score": row["score"],
                "name": format_point_name(row),
            }
            for row in rows
        ],
    }


def _serialize_series(series: Series, units: Sequence[str], indices: Mapping[str, int]) -> dict[str, Any]:
    points = series.points
    columns = {
        name: [None if pd.isna(point[name]) else point[name] for point in points] for name in (*_POINT_COLUMNS, *units)
    }
    return {
        "label": series.label,
        "color": series.style.color,
        "symbol": series.style.symbol,
        "oracle": series.is_oracle,
        "hasBranches": bool(series.branches),
        "isCurve": not series.runs,
        "points": columns | {"config": [indices[point["config"]] for point in points]},
    }


def _format_config_settings(configurations: pd.DataFrame) -> dict[str, list[str]]:
    """Format each configuration's strategy and budget settings, and any other setting that varies."""
    table = configurations[list_setting_columns(configurations)]
    displayed = [
        name
        for name in table.columns
        if name.startswith(("strategy.", "budget.")) or table[name].nunique(dropna=False) > 1
    ]
    return {
        str(config): [f"{name}={format_setting_value(value)}" for name, value in row.items() if pd.notna(value)]
        for config, row in table[displayed].iterrows()
    }
