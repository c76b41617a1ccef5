"""Plot accuracy by task size, paired differences and failure analyses, and render all figures as PNG and PDF."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.diagnosis import CAUSES, SOLVED
from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.results.loader import Record, to_records

from .accuracy_figures import configure_score_axis, draw_interval_bars, plot_accuracy_by_compute
from .formatting import format_amount
from .glyphs import FONT_FAMILIES, apply_fallback_fonts, describe_missing_glyphs
from .plotting import GRAY, Plot, SeriesStyle, append_partial_note, build_legend, choose_styles, create_row_plot
from .results import RenderedFigure
from .series import Series, assign_series_styles, build_series_by_group, is_proportional
from .strata_figures import plot_strata

logger = logging.getLogger(__name__)


def plot_accuracy_by_size(analysis: Analysis, styles: Mapping[str, SeriesStyle]) -> Iterator[Plot]:
    """Plot accuracy against `task.size`, for tasks that were run at several sizes."""
    summary = analysis.summary
    if "task.size" not in summary:
        return
    sized = summary.assign(size=pd.to_numeric(summary["task.size"], errors="coerce")).dropna(subset=["score", "size"])
    protocols = sized.groupby(["task", "source", "verify", "constrained"], sort=False)
    # Runs with the same name and size differ in data or prompts, so one line must not join them.
    families = [
        rows for _, rows in protocols if rows["size"].nunique() > 1 and not rows.duplicated(["name", "size"]).any()
    ]
    if not families:
        return
    titles = [" ".join(word for word in rows["group"].iloc[0].split() if "size=" not in word) for rows in families]
    line_styles = [_choose_line_styles(rows, styles) for rows in families]
    plot = Plot(
        "accuracy_size",
        "Accuracy against task size",
        "Accuracy of the submitted answer at each task.size.",
        [(title, rows["source"].iloc[0]) for title, rows in zip(titles, families, strict=True)],
        legends=list(map(build_legend, line_styles)),
        note="Bars: 95% confidence intervals.",
    )
    for axes, rows, panel_styles in zip(plot.axes, families, line_styles, strict=True):
        sizes = sorted(rows["size"].unique())
        for index, (name, style) in enumerate(panel_styles.items()):
            line = rows[rows["name"] == name].sort_values("size")
            offset = 0.2 * ((index + 0.5) / len(panel_styles) - 0.5)  # separates overlapping error bars
            xs = [sizes.index(size) + offset for size in line["size"]]
            draw_interval_bars(axes, xs, list(100 * line["score_low"]), list(100 * line["score_high"]), style.color)
            axes.plot(xs, 100 * line["score"], clip_on=False, **style.plot_options)
        axes.set_xticks(range(len(sizes)), list(map(format_amount, sizes)))
        configure_score_axis(axes, list(rows["score_low"]))
    plot.apply_layout("Input length", "Accuracy (%)")
    yield plot


def _choose_line_styles(rows: pd.DataFrame, styles: Mapping[str, SeriesStyle]) -> dict[str, SeriesStyle]:
    """Return a distinct style per configuration name, reusing the series styles if they are distinct."""
    by_name = {row["name"]: styles[row["series"]] for row in to_records(rows)}
    if len(set(by_name.values())) == len(by_name):
        return by_name
    return choose_styles(to_records(rows[["strategy"]].assign(group="", series=rows["name"])))


def plot_differences(analysis: Analysis, styles: Mapping[str, SeriesStyle]) -> Iterator[Plot]:
    """Plot the best configuration's accuracy minus each baseline's, with the sign of the comparisons table."""
    pairs = analysis.comparisons
    pairs = pairs[(pairs["kind"] == "leader") & pairs["low"].notna()]
    if pairs.empty:
        return
    summaries = analysis.by_config
    plot, y_positions = create_row_plot(
        "differences",
        "Paired differences",
        "Accuracy of each benchmark's best configuration minus that of each baseline, on shared examples.",
        pairs.assign(
            group=pairs["a_group"] + ": " + pairs["a_name"] + " versus",
            name=pairs["b_name"],
            source=pairs["a"].map(summaries["source"]),
        ),
        shared_legend={
            "statistically significant": Line2D([], [], color="black", marker="o", ls=""),
            "not significant": Line2D([], [], color="black", marker="o", ls="", alpha=0.3),
        },
        note="Bars: 95% confidence intervals, corrected for multiple comparisons.",
    )
    (axes,) = plot.axes
    for pair, y in zip(to_records(pairs), y_positions, strict=True):
        style, alpha = styles[summaries["series"][pair["b"]]], 1 if pair["distinguishable"] else 0.35
        axes.plot([100 * pair["low"], 100 * pair["high"]], [y] * 2, lw=1, color=style.color, alpha=alpha)
        axes.plot(100 * pair["difference"], y, alpha=alpha, gid="difference", **style.plot_options)
    axes.axvline(0, color="black", lw=0.6)
    axes.grid(axis="x")
    plot.apply_layout("Best minus baseline (points)", "")
    yield plot


# Adjacent segments of a stack differ in lightness and hue, and no cause has a strategy's color.
_HUES = ("#EE8866", "#EEDD88", "#FFCCDD", "#AAAAAA", "#6699CC", "#BBE5FF", "#663388", "#222222", "#CC4455")
_CAUSE_COLORS = dict(zip(CAUSES, _HUES, strict=True)) | {SOLVED: "#2A8070"}
_MAX_PANELS, _MAX_LINES = 12, 6  # per group


def plot_failures_by_step(analysis: Analysis) -> Iterator[Plot]:
    """Plot the fraction that failed at each step, like Figure 3b of Yao et al. 2023."""
    if analysis.diagnosis.failures.empty:
        return
    steps = analysis.steps
    selected = _select_one_config_per_series(analysis, steps["config"][steps["step"].notna()], _MAX_PANELS)
    if selected.empty:
        return
    # Strategies that use identical samples share one panel.
    attempts = steps[steps["unit"] == "attempts"].groupby("config")[["group", "cause", "step", "count"]]
    signatures = {config: rows.to_csv(index=False) for config, rows in attempts}
    selected = selected[~selected["config"].map(lambda config: signatures.get(config, config)).duplicated()]
    steps = steps[steps["config"].isin(selected["config"])]
    parts = [steps[steps["config"] == config] for config in selected["config"]]
    group = selected["group"].iloc[0] if selected["group"].nunique() == 1 and len(selected) > 1 else None
    titles = selected["name"] if group else selected["group"] + ": " + selected["name"]
    units = [", per sample" if part["unit"].iloc[0] == "attempts" else "" for part in parts]
    note = "None: a complete answer with no identifiable incorrect step." if _has_failures_without_step(steps) else ""
    plot = Plot(
        "failures_by_step",
        "Failures by step",
        "The step at which the last solvable state was lost, and the cause. Shows the run of each series that visits"
        f" the most nodes, for the {_MAX_PANELS} most accurate series; the table has all runs.",
        list(zip(titles + units, selected["source"], strict=True)),
        shared_legend=_build_cause_legend(steps["cause"]),
        heading=group or "",
        note=append_partial_note(note, titles),
    )
    for axes, part in zip(plot.axes, parts, strict=True):
        _draw_steps(axes, part, steps[steps["group"] == part["group"].iloc[0]], 7 if len(parts) < 10 else 6)
    plot.apply_layout("Step that failed", "Percentage")
    yield plot


def _draw_steps(axes: Axes, outcomes: pd.DataFrame, group_outcomes: pd.DataFrame, font_size: int) -> None:
    """Draw one stacked bar per step that any panel of the group has. Bars with text labels are spaced further apart."""
    last_step = int(group_outcomes["step"].max())
    text_labels = ["none", SOLVED] if _has_failures_without_step(group_outcomes) else [SOLVED]
    xs = {str(step): step - 1.0 for step in range(1, last_step + 1)}
    xs |= {label: last_step - 1 + max(1, last_step / 4) * index for index, label in enumerate(text_labels, 1)}
    tops = dict.fromkeys(xs, 0.0)
    rows = to_records(outcomes)
    for cause, color in _CAUSE_COLORS.items():
        if percentages := {_get_stack_label(row): 100 * row["share"] for row in rows if row["cause"] == cause}:
            bottoms = [tops[stack] for stack in percentages]
            axes.bar(
                [xs[stack] for stack in percentages],
                list(percentages.values()),
                bottom=bottoms,
                color=color,
                width=0.75,
            )
            tops |= {stack: tops[stack] + percentage for stack, percentage in percentages.items()}
    for stack, top in tops.items():
        if top >= 0.5:
            axes.text(xs[stack], top + 1.5, f"{top:.0f}", ha="center", size=6)
    axes.set_xticks(list(xs.values()), list(xs), size=font_size)
    axes.set(xlim=(-0.6, xs[SOLVED] + 0.6), ylim=(0, 104), yticks=range(0, 101, 25))


def _get_stack_label(outcome: Record) -> str:
    if outcome["cause"] == SOLVED:
        return SOLVED
    return "none" if pd.isna(outcome["step"]) else f"{outcome['step']:.0f}"


def plot_failures_by_cause(analysis: Analysis) -> Iterator[Plot]:
    table = analysis.causes
    counts = table[[name for name in (SOLVED, *CAUSES) if name in table]]
    if counts.shape[1] < 2:
        return
    rows = table.merge(analysis.summary[["config", "source"]], on="config")
    caption = "Each failed episode has one cause: the event that eliminated its last solvable state."
    plot, y_positions = create_row_plot(
        "failures_by_cause", "Failures by cause", caption, rows, shared_legend=_build_cause_legend(counts.columns)
    )
    (axes,) = plot.axes
    percentages = 100 * counts.div(counts.sum(axis=1), axis=0)
    for cause, starts in (percentages.cumsum(axis=1) - percentages).items():
        is_nonzero = percentages[cause] > 0
        axes.barh(
            y_positions[is_nonzero],
            percentages[cause][is_nonzero],
            left=starts[is_nonzero],
            color=_CAUSE_COLORS[str(cause)],
            height=0.78,
        )
    axes.set_xlim(0, 100)
    plot.apply_layout("Episodes (%)", "")
    yield plot


def plot_evaluator_by_depth(analysis: Analysis, styles: Mapping[str, SeriesStyle]) -> Iterator[Plot]:
    table = analysis.evaluator.dropna(subset=["depth", "auc"])
    selected = _select_one_config_per_series(analysis, table["config"][table["config"].duplicated()], _MAX_LINES)
    groups = [rows for _, rows in selected.groupby("group", sort=False)]
    if not groups:
        return
    plot = Plot(
        "evaluator_by_depth",
        "Evaluator accuracy by depth",
        "The probability that an evaluated solvable state scores higher than an unsolvable one of the same depth. Shows"
        f" the run of each series that visits the most nodes, for the {_MAX_LINES} most accurate series.",
        [(rows["group"].iloc[0], rows["source"].iloc[0]) for rows in groups],
        legends=[build_legend({row["name"]: styles[row["series"]] for row in to_records(rows)}) for rows in groups],
        note="Dotted: chance level.",
    )
    for axes, rows in zip(plot.axes, groups, strict=True):
        for config, series in zip(rows["config"], rows["series"], strict=True):
            line = table[table["config"] == config]
            axes.plot(line["depth"], line["auc"], clip_on=False, **styles[series].plot_options)
        axes.axhline(0.5, color=GRAY, lw=0.7, ls=":")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(0.4 if table["auc"][table["config"].isin(selected["config"])].min() >= 0.4 else 0, 1)
    plot.apply_layout("Depth", "AUC")
    yield plot


def _select_one_config_per_series(analysis: Analysis, configs: "pd.Series[str]", limit: int) -> pd.DataFrame:
    """Return the summary row with the most visited nodes per series, for each group's `limit` most accurate series."""
    rows = analysis.summary[["config", "group", "series", "name", "source", "score", "nodes_visited"]]
    rows = rows[rows["config"].isin(configs)]
    largest = rows.sort_values("nodes_visited", kind="stable").drop_duplicates(["group", "series"], keep="last")
    return largest.sort_values("score", ascending=False, kind="stable").groupby("group").head(limit).sort_index()


def _has_failures_without_step(steps: pd.DataFrame) -> bool:
    return bool((steps["step"].isna() & (steps["cause"] != SOLVED)).any())


def _build_cause_legend(causes: Iterable[str]) -> dict[str, Patch]:
    present = set(causes)
    return {cause: Patch(color=color) for cause, color in _CAUSE_COLORS.items() if cause in present}


_RC_PARAMS: dict[Any, Any] = {
    "font.family": list(FONT_FAMILIES),
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.titlepad": 6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "grid.linewidth": 0.4,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "text.parse_math": False,  # dollar signs in labels are literal
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
}

fontManager.addfont(Path(__file__).parent / "font" / "FigureSans.ttf")


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the report's matplotlib style, ignoring the user's matplotlibrc."""
    defaults: dict[Any, Any] = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    with mpl.rc_context(defaults | _RC_PARAMS):
        yield


def render_figures(analysis: Analysis) -> list[RenderedFigure]:
    """Render every figure. Report the characters that no installed font has in one warning, and in the captions."""
    figures, missing_characters = [], set()
    with use_figure_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # matplotlib warns once per character
        for plot in iter_plots(analysis):
            if characters := apply_fallback_fonts(plot.figure):
                plot.caption += f" {describe_missing_glyphs(characters)}"
                missing_characters |= characters
            figures.append(_render_plot(plot))
    if missing_characters:
        logger.warning("Figures: %s", describe_missing_glyphs(missing_characters))
    return figures


def iter_plots(analysis: Analysis) -> Iterator[Plot]:
    """Yield the plots that apply to the data, the main one first. Call inside `use_figure_style()`."""
    styles = assign_series_styles(analysis)
    groups = build_series_by_group(analysis, styles)
    is_sweep = len(analysis.summary) > 1
    for unit in _choose_plotted_units(analysis, groups) if is_sweep else ("tokens", "nodes_visited"):
        yield from plot_accuracy_by_compute(groups, unit, any(analysis.is_unequal_unit(name, unit) for name in groups))
    yield from plot_strata(analysis, styles)
    if is_sweep:
        yield from plot_accuracy_by_size(analysis, styles)
        yield from plot_differences(analysis, styles)
    yield from plot_failures_by_step(analysis)
    if is_sweep:
        yield from plot_failures_by_cause(analysis)
        yield from plot_evaluator_by_depth(analysis, styles)


def _choose_plotted_units(analysis: Analysis, groups: Mapping[str, list[Series]]) -> list[str]:
    """Return the primary units, then the others, without the optional ones whose figure would repeat another."""
    units = sorted(set(analysis.primary_units.values()), key=lambda unit: (unit == "tokens", unit))
    for name, unit in COMPUTE_UNITS.items():
        if name not in units and (
            unit.is_always_plotted
            or not all(any(is_proportional(series, name, other) for other in units) for series in groups.values())
        ):
            units.append(name)
    return units


def _render_plot(plot: Plot) -> RenderedFigure:
    png, pdf = BytesIO(), BytesIO()
    plot.figure.savefig(png, format="png", pil_kwargs={"compress_level": 3})
    plot.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    size = plot.figure.get_size_inches()
    return RenderedFigure(plot.name, plot.title, plot.caption, size, png.getvalue(), pdf.getvalue())
