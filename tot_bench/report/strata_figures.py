"""Plot accuracy against compute in each stratum of the examples, beside the compute-optimal curve."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.strata import Stratification
from tot_bench.analysis.units import COMPUTE_UNITS

from .accuracy_figures import configure_compute_axis, configure_score_axis
from .formatting import DERIVED_MARKER, UNEQUAL_TOKENS_NOTE, explain_derived_points
from .plotting import GRAY, Plot, SeriesStyle, build_legend, choose_styles
from .series import scale_usage
from .strata import explain_difficulty, list_stratifications, list_values

_MAX_PANELS = 16  # per figure; the tables have every stratum
_MAX_NAMED_SERIES = 8  # the other series are gray
_UNNAMED_STYLE: dict[str, Any] = {"color": "#c9c9c9", "lw": 0.6, "zorder": 1}
_POLICY_STYLES: dict[str, dict[str, Any]] = {
    "": {"label": "best per stratum", "color": "black", "marker": "x", "ms": 4, "ls": ":", "zorder": 3},
    "baseline_": {"label": "best overall", "color": GRAY, "marker": "s", "ms": 3, "ls": "--"},
}


def plot_strata(analysis: Analysis, styles: Mapping[str, SeriesStyle]) -> Iterator[Plot]:
    """Yield one figure for the difficulty bins and one for `task.group_by`, with the splits that fit `_MAX_PANELS`."""
    stratifications = list_stratifications(analysis)
    for name, is_difficulty in (("difficulty", True), ("group", False)):
        selected: list[Stratification] = []
        for item in stratifications:
            panel_count = sum(len(other.values) + 1 for other in [*selected, item])
            if bool(item.scored_samples) == is_difficulty and panel_count <= _MAX_PANELS:
                selected.append(item)
        if selected:
            yield _plot_stratifications(analysis, name, selected, styles)


def _plot_stratifications(
    analysis: Analysis, name: str, items: Sequence[Stratification], styles: Mapping[str, SeriesStyle]
) -> Plot:
    points = pd.concat([item.curves.assign(is_pareto=item.curves[f"pareto_{item.unit}"]) for item in items])
    points = points[points["ranked"] & points["score"].notna()]
    on_frontier = points["is_pareto"].groupby(points["series"], sort=False).sum()
    named = points[points["series"].isin(on_frontier.nlargest(_MAX_NAMED_SERIES).index)].drop_duplicates("series")
    labels = named["series"].mask(named["derived"], named["series"] + DERIVED_MARKER)
    # Fewer samples can support a derived series that the full run does not have.
    fallbacks = choose_styles({"group": "", "series": series, "strategy": ""} for series in named["series"])
    named_styles = {series: styles.get(series, fallback) for series, fallback in fallbacks.items()}
    legend = build_legend(dict(zip(labels, named_styles.values(), strict=True)))
    panels = [(item, value) for item in items for value in [*list_values(item), None]]
    panels = [(item, value) for item, value in panels if value is not None or len(item.compute_optimal)]
    if any(value is None for _, value in panels):
        legend |= {style["label"]: Line2D([], [], **style) for style in _POLICY_STYLES.values()}
    groups = list(dict.fromkeys(item.group for item in items))
    sources = dict(zip(analysis.summary["group"], analysis.summary["source"], strict=True))
    notes = [
        UNEQUAL_TOKENS_NOTE * any(analysis.is_unequal_unit(item.group, item.unit) for item in items),
        explain_difficulty(items),
        "Light gray: other series." * (len(on_frontier) > len(named)),
        explain_derived_points(named["kind"][named["derived"]]),
    ]
    plot = Plot(
        f"accuracy_by_{name}",
        f"Accuracy by {name}",
        "Accuracy against mean usage per episode in each stratum of the examples, and the cross-validated accuracy of"
        " choosing the best point per stratum.",
        [(_format_title(item, value, len(groups) > 1), sources[item.group]) for item, value in panels],
        shared_legend=legend,
        heading=groups[0] if len(groups) == 1 else "",
        note=" ".join(filter(None, notes)),
        max_columns=2 if len(panels) == 4 else 4,
    )
    for axes, (item, value) in zip(plot.axes, panels, strict=True):
        _draw_panel(axes, item, value, named_styles)
    plot.apply_layout(COMPUTE_UNITS[items[0].unit].title, "Accuracy (%)")
    for axes, (item, _) in zip(plot.axes, panels, strict=True):
        axes.set_xlabel(COMPUTE_UNITS[item.unit].title)
    return plot


def _format_title(item: Stratification, value: str | None, names_group: bool) -> str:
    title = "compute-optimal" if value is None else f"{item.by}: {value}, n = {(item.labels == value).sum():,}"
    return f"{item.group}\n{title}" if names_group else title


def _draw_panel(axes: Axes, item: Stratification, value: str | None, styles: Mapping[str, SeriesStyle]) -> None:
    """Draw the curves of the stratum `value` or, if it is None, the compute-optimal curve and its baseline."""
    unit, points = item.unit, scale_usage(item.curves)
    points = points[points["ranked"]].dropna(subset=["score", unit]).sort_values(unit)
    zero_x = configure_compute_axis(axes, list(points[unit]), unit)
    configure_score_axis(axes, [])
    if value is None:
        policies = item.compute_optimal
        for prefix, style in _POLICY_STYLES.items():
            xs = policies[f"{prefix}spent"] / COMPUTE_UNITS[unit].scale
            axes.plot(xs.clip(lower=zero_x), 100 * policies[f"{prefix}score"], clip_on=False, **style)
        return
    for series, line in points[(points["value"] == value) & points["on_line"]].groupby("series", sort=False):
        options = styles[str(series)].plot_options if series in styles else dict(_UNNAMED_STYLE)
        options |= {"markevery": [len(line) - 1], "markersize": 3.5}
        axes.plot(line[unit].clip(lower=zero_x), 100 * line["score"], clip_on=False, **options)
