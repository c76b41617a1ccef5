"""Shared plotting code: series styles, collision-free point labels, and the panel grid of a figure."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, Transform, blended_transform_factory, offset_copy

from tot_bench.analysis.significance import FloatArray
from tot_bench.results.loader import PARTIAL_MARKER, Record

from .formatting import PARTIAL_NOTE
from .glyphs import apply_fallback_fonts

# From the Okabe-Ito and Paul Tol palettes. Markers distinguish hues that color-blind readers may confuse.
_DEFAULT_STYLES = {
    "bfs": ("#0072B2", "o"),
    "dfs": ("#D55E00", "D"),
    "cot": ("#009E73", "^"),
    "io": ("#E69F00", "s"),
    "cot_sc": ("#CC79A7", "v"),
    "best_of_k": ("#999933", "<"),
    "refine": ("#882255", ">"),
    "beam": ("#56B4E9", "p"),
    "best_first": ("#117733", "h"),
    "mcts": ("#332288", "P"),
    "lats": ("#AA4499", "X"),
    "quantum": ("#44AA99", "d"),
    "got": ("#CC6677", "*"),
    "lean": ("#000000", "H"),
}
_EXTRA_COLORS = ("#8855EE", "#EE3377", "#66BB22", "#888888", "#774411", "#00BBCC")
_PALETTE = (*(color for color, _ in _DEFAULT_STYLES.values()), *_EXTRA_COLORS)
MARKERS = "osD^PX*v<>ph"
_SYMBOLS = {"s": "square", "D": "diamond", "d": "diamond", "^": "triangle", "P": "cross", "X": "wye", "*": "star"}
_MIN_COLOR_DISTANCE = 0.11  # in Oklab, where black and white have distance 1


@dataclass(frozen=True)
class SeriesStyle:
    color: str
    marker: str  # a matplotlib marker code
    dashes: tuple[float, ...] = ()  # alternating dash and gap lengths; empty for a solid line

    @property
    def symbol(self) -> str:
        """The Observable Plot symbol most similar to `marker`."""
        return _SYMBOLS.get(self.marker, "triangle" if self.marker in "v<>" else "circle")

    @property
    def plot_options(self) -> dict[str, Any]:
        """Keyword arguments for `Axes.plot`."""
        return {"color": self.color, "marker": self.marker, "markersize": 7 if self.marker == "*" else 4.5}


def get_default_style(strategy: str) -> SeriesStyle:
    return SeriesStyle(*_DEFAULT_STYLES.get(strategy, _DEFAULT_STYLES["bfs"]))


def choose_styles(series: Iterable[Record]) -> dict[str, SeriesStyle]:
    """Assign a style to each series (records of group, series and strategy), distinct within each group.

    The first series of a built-in strategy keeps its default style, unless that is too similar to another in its group.
    """
    members: defaultdict[Any, list[str]] = defaultdict(list)  # series names by group
    primary, secondary, seen = [], [], set()
    for row in series:
        group, name, strategy = row["group"], row["series"], row["strategy"]
        if name in members[group]:
            continue
        members[group].append(name)
        if strategy in _DEFAULT_STYLES and (group, strategy) not in seen:
            primary.append((name, strategy))
        else:
            secondary.append((name, strategy))
        seen.add((group, strategy))
    styles: dict[str, SeriesStyle] = {}
    for name, strategy in primary + secondary:
        if name not in styles:
            neighbors = [other for names in members.values() if name in names for other in names]
            styles[name] = _choose_distinct_style(
                [styles[other] for other in neighbors if other in styles], get_default_style(strategy)
            )
    return styles


def _choose_distinct_style(neighbors: list[SeriesStyle], default: SeriesStyle) -> SeriesStyle:
    colors, markers = [style.color for style in neighbors], [style.marker for style in neighbors]
    used_colors = set(colors)

    def compute_min_distance(color: str) -> float:
        return min((math.dist(_to_oklab(color), _to_oklab(other)) for other in used_colors), default=1)

    color = default.color
    if compute_min_distance(color) < _MIN_COLOR_DISTANCE:  # use the most distant of the least-used colors
        color = min(_PALETTE, key=lambda color: (colors.count(color), -compute_min_distance(color)))
    same_color_markers = [style.marker for style in neighbors if style.color == color]
    marker = min(
        [default.marker, *MARKERS], key=lambda marker: (same_color_markers.count(marker), markers.count(marker))
    )
    return SeriesStyle(color, marker)


@cache
def _to_oklab(color: str) -> tuple[float, ...]:
    """Convert a hex color to Oklab, a perceptually uniform color space (Björn Ottosson, 2020)."""
    rgb = (np.array(list(bytes.fromhex(color[1:]))) / 255) ** 2.2
    to_cones = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
    to_lab = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
    return tuple((to_lab @ np.cbrt(to_cones @ rgb)).tolist())


_LABEL_FONT_SIZE = 6  # all label lengths are in points
_LABEL_CHARACTER_WIDTH, _LABEL_HEIGHT = 4.2, 7.5
_LABEL_OFFSETS = (3.5, 7, 12, 18, 25, 33, 42, 52, 64)  # from marker to label; all but the first get a leader line
_LABEL_DIRECTIONS = np.array(
    [
        *((1, -1), (-1, 1), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)),
        *((x * dx, y * dy) for dx, dy in ((0.4, 1), (1, 0.4)) for x in (1, -1) for y in (-1, 1)),
    ]
)
_MARKER_RADIUS = 2.6


@dataclass(frozen=True)
class PointLabel:
    text: str
    x: float
    y: float
    color: str


def add_point_labels(axes: Axes, labels: Sequence[PointLabel]) -> None:
    """Draw each label at the nearest position that overlaps no line, marker or label. Call after `apply_layout`."""
    if not labels:
        return
    scale = 72 / axes.figure.dpi
    to_points = axes.transData + Affine2D().scale(scale)
    occupied = _collect_occupied_points(axes, to_points)
    low, high = np.array(axes.bbox.min) * scale + 1, np.array(axes.bbox.max) * scale + (4, 0)
    offsets = np.repeat(_LABEL_OFFSETS, len(_LABEL_DIRECTIONS))
    directions = np.tile(_LABEL_DIRECTIONS, (len(_LABEL_OFFSETS), 1))
    needs_line = offsets > _LABEL_OFFSETS[0]
    is_ambiguous = needs_line & (directions[:, 1] == 0)  # a horizontal leader line may coincide with a curve
    anchors: defaultdict[tuple[str, str], list[FloatArray]] = defaultdict(list)  # by text and color
    for label in labels:
        anchor = to_points.transform([label.x, label.y])
        if any(math.dist(anchor, other) < 2 * _MARKER_RADIUS for other in anchors[label.text, label.color]):
            continue  # overlapping markers share an identical label
        anchors[label.text, label.color].append(anchor)
        half_size = np.array([_LABEL_CHARACTER_WIDTH * len(label.text), _LABEL_HEIGHT]) / 2
        centers = anchor + directions * (half_size + (offsets / np.linalg.norm(directions, axis=1))[:, None])
        nearby = occupied[(np.abs(occupied - anchor) < _LABEL_OFFSETS[-1] + 2 * half_size + 1).all(axis=1)]
        in_x, in_y = (np.abs(nearby[:, axis] - centers[:, [axis]]) < half_size[axis] + 0.8 for axis in range(2))
        overlaps = (in_x & in_y).sum(axis=1)
        is_outside = ((centers - half_size < low) | (centers + half_size > high)).any(axis=1)
        best = int(np.argmin(overlaps + len(occupied) * (is_outside | is_ambiguous)))  # ties go to the nearest
        _draw_label(axes, label, centers[best] - anchor, has_line=needs_line[best], has_background=overlaps[best] > 0)
        leader_line = _interpolate_line(np.array([anchor, centers[best]]))
        occupied = np.vstack([occupied, _sample_rectangle(centers[best], half_size), leader_line])


def _draw_label(axes: Axes, label: PointLabel, offset: FloatArray, *, has_line: bool, has_background: bool) -> None:
    leader_line = {"arrowstyle": "-", "lw": 0.3, "color": label.color, "shrinkA": 0, "shrinkB": _MARKER_RADIUS}
    background = {"facecolor": axes.get_facecolor(), "lw": 0, "pad": 0.3, "alpha": 0.85 if has_background else 0}
    axes.annotate(
        label.text,
        (label.x, label.y),
        (offset[0], offset[1]),
        textcoords="offset points",
        ha="center",
        va="center",
        size=_LABEL_FONT_SIZE,
        color=label.color,
        zorder=6,
        arrowprops=leader_line if has_line else None,
        bbox=background if has_line or has_background else None,
    )


def _collect_occupied_points(axes: Axes, to_points: Transform) -> FloatArray:
    """Return points that cover the lines and markers of `axes`."""
    parts = []
    for line in axes.lines:
        vertices = to_points.transform(line.get_path().vertices)
        if line.get_linestyle() != "None":
            parts.append(_interpolate_line(vertices))
        if line.get_marker() not in ("None", ""):
            finite = vertices[np.isfinite(vertices).all(axis=1)]
            parts += [_sample_rectangle(vertex, np.full(2, _MARKER_RADIUS)) for vertex in finite]
    return np.vstack(parts)


def _interpolate_line(vertices: FloatArray) -> FloatArray:
    """Sample a polyline at about unit spacing, skipping segments with a non-finite vertex."""
    starts, deltas = vertices[:-1], np.diff(vertices, axis=0)
    is_finite = np.isfinite(deltas).all(axis=1)
    starts, deltas = starts[is_finite], deltas[is_finite]
    counts = np.ceil(np.linalg.norm(deltas, axis=1)).astype(int) + 1
    fractions = np.concatenate([np.zeros(0), *(np.arange(count) / count for count in counts)])
    return np.asarray(np.repeat(starts, counts, axis=0) + fractions[:, None] * np.repeat(deltas, counts, axis=0))


def _sample_rectangle(center: FloatArray, half_size: FloatArray) -> FloatArray:
    xs, ys = (np.linspace(-length, length, int(length) + 2) for length in half_size)
    return np.asarray(center + np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2))


COLUMN_WIDTH, PAGE_WIDTH = 3.4, 7.0  # widths in inches
GRAY = "#8c8c8c"

_BACKGROUNDS = {"live": "white", "replayed": "#fefbf2", "simulated": "#f4f6f9"}
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.058, 0.135  # inches, at 7 points
_LEGEND_HANDLE_WIDTH = 0.42  # the marker beside each label
_GRID_COLUMN_COUNTS = {1: 1, 2: 2, 3: 3, 4: 2, 5: 3, 6: 3, 9: 3}  # by panel count
# Figure width and panel height, by column count.
_DEFAULT_SIZES = {1: (COLUMN_WIDTH, 2.0), 2: (PAGE_WIDTH, 1.9), 3: (PAGE_WIDTH, 1.4), 4: (PAGE_WIDTH, 1.05)}
_ROW_HEIGHT, _MAX_HEIGHT = 0.15, 60  # of one row of a row plot, and of all rows
_HEADING_ROWS = 1.4
_DPI = 200
_DECORATION_HEIGHT = 0.55  # of a panel's ticks, x label and padding
_LEGEND_OPTIONS: dict[str, Any] = {"borderpad": 0, "labelspacing": 0.35, "columnspacing": 1, "handletextpad": 0.5}


class Plot:
    """A figure with a grid of titled panels, a legend per panel or one shared legend, and an optional note."""

    def __init__(
        self,
        name: str,
        title: str,
        caption: str,
        panels: Sequence[tuple[str, str]],
        *,
        legends: Sequence[Mapping[str, Artist]] = (),
        shared_legend: Mapping[str, Artist] | None = None,
        heading: str = "",
        note: str = "",
        size: tuple[float, float] | None = None,
        max_columns: int = 4,
    ) -> None:
        """Create a panel per (title, source) of `panels`. `size` is the figure width and panel height in inches."""
        self.name, self.title, self.caption = name, title, caption
        self._column_count = column_count = min(_GRID_COLUMN_COUNTS.get(len(panels), 4), max_columns)
        row_count = math.ceil(len(panels) / column_count)
        width, panel_height = size or _DEFAULT_SIZES[column_count]
        panel_width = width / column_count
        titles = [_wrap_text(title, (panel_width - 0.45) * 7 / 8) for title, _ in panels]
        note, shared_legend = _wrap_text(note, (width - 0.1) * 1.2), shared_legend or {}
        shared_columns, shared_rows = _compute_legend_shape(shared_legend, width - 0.1)

        # Constrained layout positions everything, but does not enlarge the figure to make room for text.
        panel_lines = max(len(title.splitlines()) for title in titles)
        panel_lines += max((_compute_legend_shape(legend, panel_width)[1] for legend in legends), default=0)
        text_lines = row_count * panel_lines + shared_rows + len(note.splitlines()) + len(heading.splitlines())
        height = row_count * (panel_height + _DECORATION_HEIGHT) + _LINE_HEIGHT * text_lines
        self.figure = figure = Figure(figsize=(width, height), dpi=_DPI)
        grid = figure.add_gridspec(row_count, column_count)
        self.axes = [
            figure.add_subplot(grid[index], title=titles[index], facecolor=_BACKGROUNDS[source])
            for index, (_, source) in enumerate(panels)
        ]
        for axes, legend in zip(self.axes, legends, strict=False):
            axes.legend(
                legend.values(),
                [_wrap_text(label, panel_width - _LEGEND_HANDLE_WIDTH) for label in legend],
                ncols=_compute_legend_shape(legend, panel_width)[0],
                loc="upper left",
                bbox_to_anchor=(0, 0),
                bbox_transform=offset_copy(axes.transAxes, figure, x=-0.35, y=-0.33),
                **_LEGEND_OPTIONS,
            )
        if heading:
            figure.suptitle(heading, x=0.01, ha="left", size=9)
        if shared_legend or note:
            options: dict[str, Any] = {"title": note, "title_fontsize": 6, "alignment": "left", **_LEGEND_OPTIONS}
            handles, labels = shared_legend.values(), list(shared_legend)
            figure.legend(handles, labels, loc="outside lower left", ncols=shared_columns, **options)

    def apply_layout(self, x_label: str, y_label: str) -> None:
        """Label the axes and compute the layout once, so that point labels and all file formats use the same one."""
        for index, axes in enumerate(self.axes):
            axes.set(xlabel=x_label, ylabel="" if index % self._column_count else y_label)
        apply_fallback_fonts(self.figure)
        ConstrainedLayoutEngine(w_pad=0.07).execute(self.figure)


def create_row_plot(
    name: str, title: str, caption: str, rows: pd.DataFrame, *, shared_legend: Mapping[str, Artist], note: str = ""
) -> tuple[Plot, "pd.Series[float]"]:
    """Create a single-panel plot with one labeled row per (group, name, source) of `rows`. Also return each row's y."""
    labels, is_group_start = list(rows["name"]), ~rows["group"].duplicated()
    y_positions = _HEADING_ROWS * is_group_start.cumsum() + np.arange(len(rows))
    width = max(COLUMN_WIDTH, _estimate_text_width(labels) + 2.25, _estimate_text_width(list(rows["group"])) + 0.2)
    plot = Plot(
        name,
        title,
        caption,
        [("", rows["source"].iloc[0] if rows["source"].nunique() == 1 else "live")],
        shared_legend=shared_legend,
        note=append_partial_note(note, labels),
        size=(width, min(_ROW_HEIGHT * (y_positions.max() + 1), _MAX_HEIGHT)),
    )
    (axes,) = plot.axes
    axes.set_yticks([])  # Text artists render twice as fast as ticks, and there may be hundreds
    axes.set_ylim(y_positions.max() + 0.6, 0)
    label_transform = offset_copy(axes.get_yaxis_transform(), plot.figure, x=-3.5, units="points")
    for label, y in zip(labels, y_positions, strict=True):
        axes.text(0, y, label, transform=label_transform, size=7, ha="right", va="center_baseline")
    axes.spines["left"].set_visible(False)
    heading_transform = blended_transform_factory(plot.figure.transFigure, axes.transData)
    for group, y in zip(rows["group"][is_group_start], y_positions[is_group_start], strict=True):
        axes.axhspan(y - _HEADING_ROWS - 0.4, y - 0.6, color="white", zorder=5)
        axes.text(0.06 / width, y - 0.9, group, transform=heading_transform, size=7.5, zorder=6, in_layout=False)
    return plot, y_positions


def build_legend(styles: Mapping[str, SeriesStyle]) -> dict[str, Line2D]:
    return {label: Line2D([], [], **style.plot_options) for label, style in styles.items()}


def append_partial_note(note: str, labels: Iterable[str]) -> str:
    """Append the explanation of the partial-replay marker to `note` if any label has the marker."""
    return f"{note} {PARTIAL_NOTE}".strip() if any(PARTIAL_MARKER in label for label in labels) else note


def _estimate_text_width(texts: Iterable[str]) -> float:
    return _CHARACTER_WIDTH * max(map(len, texts), default=0)


def _wrap_text(text: str, width: float) -> str:
    return "\n".join(textwrap.fill(line, max(int(width / _CHARACTER_WIDTH), 8)) for line in text.splitlines())


def _compute_legend_shape(labels: Collection[str], width: float) -> tuple[int, int]:
    """Return the column count and the line count of a legend that is `width` inches wide."""
    columns = max(1, min(len(labels), int(width / (_estimate_text_width(labels) + _LEGEND_HANDLE_WIDTH))))
    lines = sum(_wrap_text(label, width - _LEGEND_HANDLE_WIDTH).count("\n") + 1 for label in labels)
    return columns, math.ceil(lines / columns)
