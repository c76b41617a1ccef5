"""Plot accuracy against compute."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.results.loader import RANDOM_BASELINE, format_setting_value

from .formatting import (
    UNEQUAL_TOKENS_NOTE,
    format_amount,
    format_interval,
    format_point_name,
)
from .plotting import (
    GRAY,
    PAGE_WIDTH,
    Plot,
    PointLabel,
    add_point_labels,
    append_partial_note,
    choose_styles,
)
from .series import (
    Point,
    Series,
    explain_derived_series,
    get_chance_level,
    list_compute_units,
    list_compute_values,
)
from .setting_styles import SettingStyles, choose_setting_styles

_LOG_SCALE_RATIO = 15  # the axis is logarithmic if the values span this factor


def needs_log_scale(amounts: Iterable[float]) -> bool:
    positive = [amount for amount in amounts if amount > 0]
    return bool(positive) and max(positive) >= _LOG_SCALE_RATIO * min(positive)


def configure_compute_axis(axes: Axes, values: Sequence[float], unit: str) -> float:
    """Set the scale and ticks of the x axis. Return the position of zero, which is positive on a logarithmic axis."""
    max_value = max(values, default=0)
    if not needs_log_scale(values):
        high = (1.6 if len(set(values)) == 1 else 1.1) * max_value or 1
        locator = MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=high >= 2 and unit != "cost_usd")
        ticks = [tick for tick in locator.tick_values(0, high) if 0 <= tick <= high]
        axes.set_xticks(ticks, list(map(_format_tick, ticks)))
        axes.set_xlim(-0.03 * high, high)
        return 0
    min_value = min(value for value in values if value > 0)
    zero_x = min_value / 4 if 0 in values else 0
    low, high = (zero_x or min_value) / 1.5, max_value * 1.5
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    is_wide = axes.bbox.width / axes.figure.dpi > 0.75 * math.log10(high / low)  # inches per decade
    ticks = [float(f"{step}e{power}") for power in powers for step in ((1, 3) if is_wide else (1,))]
    ticks = [tick for tick in ticks if max(low, 3 * zero_x) <= tick <= high]
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    labels = {zero_x: "0"} if zero_x else {}
    labels |= {tick: _format_tick(tick) for tick in ticks}
    axes.set_xticks(list(labels), list(labels.values()))
    axes.set_xlim(low, high)
    return zero_x


def configure_score_axis(axes: Axes, lows: Sequence[float]) -> None:
    """Set the y axis to include `lows`, the lower confidence bounds."""
    is_all_high = len(lows) > 2 and min(lows) >= 0.5
    axes.set_ylim(50 if is_all_high else 0, 100)
    axes.set_yticks(range(50, 101, 10) if is_all_high else range(0, 101, 25))
    axes.grid(axis="y")


def draw_chance_level(axes: Axes, chance: float | None) -> None:
    if chance is not None:
        axes.plot(
            [0, 1], [100 * chance] * 2, color=GRAY, lw=0.7, ls="-.", transform=axes.get_yaxis_transform(), gid="chance"
        )


def draw_interval_bars(
    axes: Axes, xs: Sequence[float], lows: Sequence[float], highs: Sequence[float], color: str
) -> None:
    """Draw all error bars as one line with gaps, which renders faster than a line per bar."""
    ys = [y for low, high in zip(lows, highs, strict=True) for y in (low, high, math.nan)]
    axes.plot([x for x in xs for _ in range(3)], ys, color=color, lw=0.7, gid="intervals")


def _format_tick(value: float) -> str:
    if value >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if value >= 1e3 else format_amount(value)


# These counts exclude oracle series.
_MAX_SERIES_PER_COLUMN = 6  # more series get a page-wide panel
_MAX_SERIES_PER_PANEL = 14  # more series are split across panels
_MAX_LISTED_SERIES = 8  # with more, the legend lists the values of the swept settings instead
_MAX_BANDS = 6
_MAX_LABELS_PER_COLUMN = 8
_MAX_LABELS = 40  # above this, only the endpoints of each line are labeled
_MAX_LABEL_CHARS = 6  # a longer label shows only the value, and the legend names the setting
_DASHED: dict[str, Any] = {"linestyle": (0, (3, 1.5)), "linewidth": 1.0}
_RING: dict[str, Any] = {"ls": "", "marker": "o", "ms": 9, "mfc": "none", "mec": "black", "mew": 0.7}
_HOLLOW: dict[str, Any] = {"linestyle": "", "markerfacecolor": "white", "markeredgewidth": 0.8}


@dataclass(frozen=True)
class _Panel:
    title: str
    series: list[Series]
    group: list[Series]  # all series with the same axis limits; other panels' series are drawn in gray
    title_suffix: str = ""  # removed from each label, because the title shows it
    setting_styles: SettingStyles | None = None  # if set, the legend lists setting values instead of series

    def trim_label(self, label: str) -> str:
        return label.replace(self.title_suffix, "", 1)


def plot_accuracy_by_compute(groups: Mapping[str, list[Series]], unit: str, is_unequal: bool) -> Iterator[Plot]:
    """Plot accuracy against `unit` for `groups`. `is_unequal` means that it counts the tokens of different models."""
    measured = {
        title: [item for item in series if list_compute_values([item], unit)]
        for title, series in groups.items()
        if unit in list_compute_units(series)
    }
    is_single = len(measured) == 1
    panels = [
        panel
        for title, series in measured.items()
        if series
        for panel in _split_panels_by_setting(title, series, is_single) or _split_panels(title, series, is_single)
    ]
    if not panels:
        return
    if any(panel.title_suffix for panel in panels):
        panels = _sync_styles_across_models(panels)
    unit_label, legends = COMPUTE_UNITS[unit].label, list(map(_build_legend_entries, panels))
    is_shared = all(list(legend) == list(legends[0]) for legend in legends)
    max_series = max(_count_non_oracle_series(panel.series) for panel in panels)
    has_many_labels = len(_build_point_labels(panels[0], unit, 0)) > _MAX_LABELS_PER_COLUMN
    is_wide = len(panels) == 1 and (max_series > _MAX_SERIES_PER_COLUMN or has_many_labels)
    plot = Plot(
        f"accuracy_{COMPUTE_UNITS[unit].file_stem}",
        f"Accuracy against {unit_label}",
        f"Accuracy against mean {unit_label} per episode. A line joins the runs of a sweep, or shows what"
        " one run would have submitted with fewer nodes or samples.",
        [(panel.title, _get_source(panel)) for panel in panels],
        legends=[] if is_shared else legends,
        shared_legend=legends[0] if is_shared else None,
        heading=next(iter(measured)) if is_single and len(panels) > 1 else "",
        note=_build_note(panels, unit, is_unequal),
        max_columns=2 if max_series > 3 else 4,
        size=(PAGE_WIDTH, 3.0) if is_wide else None,
    )
    labels = [_draw_panel(axes, panel, unit) for axes, panel in zip(plot.axes, panels, strict=True)]
    plot.apply_layout(COMPUTE_UNITS[unit].title, "Accuracy (%)")
    for axes, panel_labels in zip(plot.axes, labels, strict=True):
        add_point_labels(axes, panel_labels)
    yield plot


def _count_non_oracle_series(series: Sequence[Series]) -> int:
    return sum(not item.is_oracle for item in series)


def _get_source(panel: _Panel) -> str:
    models = [item for item in panel.group if item.settings["model"] != RANDOM_BASELINE] or panel.group
    return str(models[0].settings["source"])


def _split_panels_by_setting(title: str, series: list[Series], is_single_group: bool) -> list[_Panel]:
    """Return panels that are styled by swept settings, or none if the legend can list the series.

    Above `_MAX_SERIES_PER_PANEL`, the model or a third setting gets a panel per value. Oracle curves are omitted,
    because the line style represents a setting.
    """
    series = [item for item in series if not item.is_oracle]
    names = list(series[0].swept_values) if series else []
    panel_setting = ""
    if len(series) > _MAX_SERIES_PER_PANEL and ("model" in names or len(names) > 2):
        panel_setting = names.pop(names.index("model") if "model" in names else 0)
    members: dict[str, list[Series]] = {}
    for item in series:
        members.setdefault(item.swept_values.get(panel_setting, ""), []).append(item)
    is_crowded = len(series) > _MAX_SERIES_PER_PANEL or sum(bool(item.runs) for item in series) > _MAX_LISTED_SERIES
    styles = choose_setting_styles([item.swept_values for item in series], names)
    if not is_crowded or len(names) < 2 or styles is None:
        return []
    panels = []
    for value, items in members.items():
        heading = value if panel_setting in ("", "model", "strategy") else f"{panel_setting}={value}"
        panel_title = heading if heading and is_single_group else ": ".join(filter(None, [title, heading]))
        styled = [replace(item, style=styles.get_style(item.swept_values)) for item in items]
        panels.append(_Panel(panel_title, styled, series, setting_styles=styles))
    return panels


def _split_panels(title: str, series: list[Series], is_single_group: bool) -> Iterator[_Panel]:
    """Yield one panel or, if there are many series, one per model or per set of strategies."""
    if _count_non_oracle_series(series) <= _MAX_SERIES_PER_PANEL:
        yield _Panel(title, series, series)
        return
    by_model = len({item.settings["model"] for item in series} - {RANDOM_BASELINE}) > 1
    families: dict[str, list[Series]] = {}
    for item in series:
        families.setdefault(item.settings["model" if by_model else "strategy"], []).append(item)
    parts: list[tuple[list[str], list[Series]]] = []
    for name, family in families.items():
        if not by_model and parts and _count_non_oracle_series(parts[-1][1] + family) <= _MAX_SERIES_PER_COLUMN:
            parts[-1] = ([*parts[-1][0], name], parts[-1][1] + family)
        else:
            starts = range(0, len(family), _MAX_SERIES_PER_PANEL)
            parts += [([name], family[start : start + _MAX_SERIES_PER_PANEL]) for start in starts]
    for names, members in parts:
        heading = ", ".join(map(format_setting_value, names))
        suffix = f" {heading}" if by_model and heading != RANDOM_BASELINE else ""
        yield _Panel(heading if is_single_group else f"{title}: {heading}", members, series, suffix)


def _sync_styles_across_models(panels: Sequence[_Panel]) -> list[_Panel]:
    """Give one style to series that differ only in the model, which the panel title names."""
    styles = choose_styles(
        {"group": index, "series": panel.trim_label(item.name), "strategy": item.settings["strategy"]}
        for index, panel in enumerate(panels)
        for item in panel.series
        if not item.is_oracle
    )

    def apply_style(panel: _Panel, series: Series) -> Series:
        config = series.points[0]["config"]
        parents = (item for item in panel.series if any(run["config"] == config for run in item.runs))
        source = next(parents, series) if series.is_oracle else series
        return replace(series, style=styles.get(panel.trim_label(source.name), series.style))

    return [
        panel if panel.setting_styles else replace(panel, series=[apply_style(panel, item) for item in panel.series])
        for panel in panels
    ]


def _build_legend_entries(panel: _Panel) -> dict[str, Line2D]:
    if panel.setting_styles:
        return panel.setting_styles.build_legend()
    entries = {}
    for series in panel.series:
        setting, _ = _get_swept_values(series)
        label = panel.trim_label(series.label) + (f", by {setting}" if setting else "")
        options: dict[str, Any] = series.style.plot_options | ({} if series.runs else {"marker": ""})
        options |= _DASHED if series.is_oracle else {"linestyle": "-" if len(series.line) > 1 else ""}
        entries[label] = Line2D([], [], **options)
    return entries


def _draw_panel(axes: Axes, panel: _Panel, unit: str) -> list[PointLabel]:
    """Draw the panel's series, and return the labels to add once the layout is final."""
    zero_x = configure_compute_axis(axes, list_compute_values(panel.group, unit), unit)
    chance = get_chance_level(panel.group)
    lows = [point["score_low"] for series in panel.group for point in series.points]
    configure_score_axis(axes, lows if chance is None else [*lows, chance])
    draw_chance_level(axes, chance)

    def get_coordinates(points: Sequence[Point], *names: str) -> list[list[float]]:
        """Return the x values and the `names` columns as percentages, sorted by x."""
        measured = sorted((point for point in points if not math.isnan(point[unit])), key=lambda point: point[unit])
        scores = [[100 * point[name] for point in measured] for name in names]
        return [[max(point[unit], zero_x) for point in measured], *scores]

    for other in panel.group:
        if not other.is_oracle and all(other.name != member.name for member in panel.series):
            dot = "." if len(other.line) <= 1 else ""
            axes.plot(
                *get_coordinates(other.line or other.runs, "score"), color="#c9c9c9", lw=0.6, marker=dot, ms=3, zorder=1
            )
    if frontier := _get_pareto_frontier(panel, unit):
        axes.step(*get_coordinates(frontier, "score"), where="post", color="#333333", lw=0.8, ls=":", zorder=2)
    has_bands = not panel.setting_styles and _count_non_oracle_series(panel.series) <= _MAX_BANDS
    for series in panel.series:
        options, color = series.style.plot_options, series.style.color
        if len(series.line) > 1:
            xs, scores, lows, highs = get_coordinates(series.line, "score", "score_low", "score_high")
            if has_bands and not series.is_oracle:
                axes.fill_between(xs, lows, highs, color=color, alpha=0.11, lw=0)
            line_options: dict[str, Any] = _DASHED if series.is_oracle else {"dashes": series.style.dashes}
            if panel.setting_styles and not series.runs:
                line_options = line_options | {"linewidth": 0.6}
            axes.plot(xs, scores, color=color, clip_on=False, zorder=3, **line_options)
        for branch in series.branches:
            axes.plot(*get_coordinates(branch, "score"), color=color, lw=0.5, alpha=0.6, zorder=2)
        if series.runs:
            in_band = {point["point"] for point in series.line} if has_bands and len(series.line) > 1 else set()
            if with_bars := [run for run in series.runs if run["point"] not in in_band]:
                xs, lows, highs = get_coordinates(with_bars, "score_low", "score_high")
                draw_interval_bars(axes, xs, lows, highs, color)
            axes.plot(*get_coordinates(series.runs, "score"), ls="", clip_on=False, zorder=4, **options)
        if series.oracles:
            axes.plot(*get_coordinates(series.oracles, "score"), clip_on=False, zorder=3, **options, **_HOLLOW)
        if series.best:
            axes.plot(*get_coordinates([series.best], "score"), clip_on=False, zorder=2, gid="best", **_RING)
    return _build_point_labels(panel, unit, zero_x)


def _get_pareto_frontier(panel: _Panel, unit: str) -> list[Point]:
    """Return the points on the Pareto frontier, or none if they all belong to one series."""
    if panel.setting_styles:
        return []  # a dotted line represents a setting
    frontier = [point for series in panel.group for point in series.points if point[f"pareto_{unit}"]]
    return frontier if len({point["series"] for point in frontier}) > 1 else []


def _get_swept_values(series: Series) -> tuple[str | None, list[str]]:
    """Return the swept setting (if the legend should name it) and the label of each run."""
    labels = [run["name"].removeprefix(series.name).strip() for run in series.runs]
    if len(labels) < 2:
        return None, [""] * len(labels)
    parts = [re.fullmatch(r"([\w.]+)=(\S+)", label) for label in labels if label]
    settings = {part[1] if part else None for part in parts}
    if len(settings) == 1 and None not in settings and max(map(len, labels)) > _MAX_LABEL_CHARS:
        return settings.pop(), [label.partition("=")[2] or "null" for label in labels]
    return None, labels


def _build_point_labels(panel: _Panel, unit: str, zero_x: float) -> list[PointLabel]:
    """Label each run of a sweep with its swept value, and a single run with its accuracy."""
    is_crowded = sum(len(series.runs) for series in panel.series if len(series.runs) > 1) > _MAX_LABELS
    labels = []
    for series in panel.series:
        texts = _get_swept_values(series)[1]
        if len(panel.group) == len(series.runs) == 1 and len(series.line) <= 1:
            texts = [format_interval(run["score"], run["score_low"], run["score_high"]) for run in series.runs]
        series_labels = [
            PointLabel(text, max(run[unit], zero_x), 100 * run["score"], series.style.color)
            for text, run in zip(texts, series.runs, strict=True)
            if text and not math.isnan(run[unit] + run["score"])
        ]
        series_labels.sort(key=lambda label: label.x)
        labels += [series_labels[0], series_labels[-1]] if is_crowded and len(series_labels) > 2 else series_labels
    return labels


def _build_note(panels: Sequence[_Panel], unit: str, is_unequal: bool) -> str:
    series = [item for panel in panels for item in panel.series]
    has_unscored_run = any(math.isnan(run["score"]) for item in series for run in item.runs)
    best_names = [format_point_name(item.best) for item in series if item.best]
    has_oracle_curve = any(item.is_oracle for item in series)
    unlisted = [item for panel in panels if panel.setting_styles for item in panel.series]
    labeled_settings = sorted({setting for item in unlisted if (setting := _get_swept_values(item)[0])})
    parts = {
        f"Point labels: {', '.join(labeled_settings)}.": bool(labeled_settings),
        UNEQUAL_TOKENS_NOTE: is_unequal,
        "Bands and bars: 95% confidence intervals.": True,
        f"Ring: highest accuracy ({'; '.join(best_names)}).": bool(best_names),
        "Dash-dotted line: chance.": get_chance_level(series) is not None,
        "Bar without marker: too many ungraded episodes.": has_unscored_run,
        f"Hollow{' or dashed' * has_oracle_curve}: oracle, selected with the reference answer.": has_oracle_curve
        or any(item.oracles for item in series),
        "Thin line: a run with fewer nodes or samples.": any(item.branches for item in series),
        "Thin line without markers: a selection rule derived from a run.": any(not item.runs for item in unlisted),
        "Dotted steps: Pareto frontier.": any(_get_pareto_frontier(panel, unit) for panel in panels),
        "Gray: series of the other panels.": any(len(panel.series) < len(panel.group) for panel in panels),
        explain_derived_series(series): True,
    }
    note = " ".join(part for part, applies in parts.items() if part and applies)
    return append_partial_note(note, (item.label for item in series))
