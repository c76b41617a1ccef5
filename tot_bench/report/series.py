"""Group the points of the accuracy curves into series, for the figures and the HTML chart."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.curves import ANYTIME, ORACLE, RUN
from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.results.loader import PARTIAL_MARKER, Record, to_records

from .formatting import (
    DERIVED_MARKER,
    explain_derived_points,
)
from .plotting import (
    SeriesStyle,
    choose_styles,
)
from .swept_settings import find_swept_settings

Point = Record  # a row of `Analysis.curves`, with its usage in display scale

_MAX_RATIO_SPREAD = 1.25


@dataclass(frozen=True)
class Series:
    name: str
    label: str  # the name, with markers if it is derived or a replay lacked some completions
    style: SeriesStyle
    settings: Record  # the strategy, model, source and chance score of its first configuration
    runs: list[Point]
    line: list[Point]
    branches: list[list[Point]]  # each run's anytime curve, if `line` joins several runs
    oracles: list[Point]  # oracle points that score higher than the submitted answer
    best: Point | None  # the group's most accurate point, if it is in this series
    swept_values: dict[str, str]  # of the settings that distinguish the group's series

    @property
    def is_oracle(self) -> bool:
        return not self.runs and all(point["oracle"] for point in self.line)

    @property
    def points(self) -> list[Point]:
        intermediate = [point for curve in (self.line, *self.branches) for point in curve if point["kind"] != RUN]
        return [*self.runs, *intermediate, *self.oracles]


def assign_series_styles(analysis: Analysis) -> dict[str, SeriesStyle]:
    """Return the style of each series. An oracle curve shares the style of its source series, and is drawn dashed."""
    runs = to_records(analysis.summary[["config", "group", "series", "strategy"]])
    derived = to_records(analysis.curves.loc[analysis.curves["derived"], ["config", "group", "series", "oracle"]])
    styles = choose_styles([*runs, *(point | {"strategy": ""} for point in derived if not point["oracle"])])
    config_styles = {run["config"]: styles[run["series"]] for run in runs}
    return {point["series"]: config_styles[point["config"]] for point in derived} | styles


def build_series_by_group(analysis: Analysis, styles: dict[str, SeriesStyle]) -> dict[str, list[Series]]:
    runs = to_records(analysis.summary.reindex(columns=["config", "strategy", "model", "source", "chance_score"]))
    best_points = to_records(scale_usage(analysis.best_points[analysis.best_points["score"] > 0]))
    settings_by_config = {run["config"]: run for run in runs}
    by_series: dict[tuple[str, str], list[Point]] = {}
    for point in to_records(scale_usage(analysis.curves)):
        if pd.notna(point["score_low"]):
            by_series.setdefault((point["group"], point["series"]), []).append(point)
    with_curve = {points[0]["config"] for points in by_series.values() if points[0]["derived"] and points[0]["oracle"]}
    swept_settings = {key: find_swept_settings(rows) for key, rows in analysis.results.configurations.groupby("group")}
    groups: dict[str, list[Series]] = {}
    for (group, name), points in by_series.items():
        runs = [point for point in points if point["kind"] == RUN]
        thresholds = {run["config"]: run["score"] + 1e-9 for run in runs if run["config"] not in with_curve}
        oracles = [p for p in points if p["kind"] == ORACLE and p["score"] > thresholds.get(p["config"], 1)]
        line = [point for point in points if point["on_line"] and pd.notna(point["score"])]
        if len({point["score"] for point in line}) == 1 and any(point["kind"] == ANYTIME for point in line):
            line = []  # omit a flat anytime curve
        label = name + DERIVED_MARKER if points[0]["derived"] and not points[0]["oracle"] else name
        label += f" {PARTIAL_MARKER}" if any(point["partial"] for point in points) else ""
        best = next((row for row in best_points if any(row["point"] == point["point"] for point in points)), None)
        settings = settings_by_config[points[0]["config"]]
        swept_values = {str(key): values[settings["config"]] for key, values in swept_settings[group].items()}
        branches = _find_branches(points)
        series = Series(name, label, styles[name], settings, runs, line, branches, oracles, best, swept_values)
        groups.setdefault(group, []).append(series)
    return groups


def scale_usage(points: pd.DataFrame) -> pd.DataFrame:
    """Convert the usage columns of `points` to display scale."""
    return points.assign(**{name: points[name] / unit.scale for name, unit in COMPUTE_UNITS.items() if unit.scale != 1})


def get_chance_level(series: Iterable[Series]) -> float | None:
    return next((item.settings["chance_score"] for item in series if pd.notna(item.settings["chance_score"])), None)


def explain_derived_series(series: Sequence[Series]) -> str:
    """Return the note for the series and the best point whose names have `DERIVED_MARKER`."""
    kinds = [point["kind"] for item in series for point in item.line[:1] if point["derived"]]
    return explain_derived_points([*kinds, *(item.best["kind"] for item in series if item.best)])


def _find_branches(points: list[Point]) -> list[list[Point]]:
    """Return each run's own curve. The compute-matched ranking includes these, so a winner may lie on one."""
    curves: dict[str, list[Point]] = {}
    for point in points:
        if point["ranked"] and pd.notna(point["score"]):
            curves.setdefault(point["config"], []).append(point)
    if len({point["config"] for point in points if point["on_line"]}) < 2:
        return []
    return [curve for curve in curves.values() if len(curve) > 1]


def list_compute_values(series: Iterable[Series], unit: str) -> list[float]:
    return [point[unit] for item in series for point in item.points if pd.notna(point[unit])]


def list_compute_units(series: list[Series]) -> list[str]:
    """Return the units with nonzero usage, or tokens if there are none."""
    return [unit for unit in COMPUTE_UNITS if any(list_compute_values(series, unit))] or ["tokens"]


def is_proportional(series: Sequence[Series], unit: str, other_unit: str) -> bool:
    """Return whether a figure of `series` against `unit` would have nearly the shape of one against `other_unit`."""
    points = [point for item in series for point in item.points if point[unit] > 0]
    ratios = [point[other_unit] / point[unit] for point in points]
    return all(ratio > 0 for ratio in ratios) and max(ratios, default=0) <= _MAX_RATIO_SPREAD * min(ratios, default=0)
