"""Style the series of a crowded figure by their swept settings: a color, a line style and a marker per value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.lines import Line2D

from .formatting import get_natural_sort_key
from .plotting import MARKERS, SeriesStyle

# The same order as in assets/legend.js.
_COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#332288", "#56B4E9"),
    *("#882255", "#999933", "#000000", "#8855EE", "#66BB22", "#888888", "#774411"),
)
_DASHES = ((), (3.5, 1.5), (1, 1.5), (4.5, 1.2, 1, 1.2), (2, 1), (7, 2), (4, 1, 1, 1, 1, 1))  # in line widths
_CHANNEL_SIZES = (len(_COLORS), len(_DASHES), len(MARKERS))
_NEUTRAL_COLOR = "#333333"


@dataclass(frozen=True)
class SettingStyles:
    values: dict[str, list[str]]  # by setting, in the order of their channels: color, line style, marker

    def get_style(self, swept_values: Mapping[str, str]) -> SeriesStyle:
        indices = [values.index(swept_values[name]) for name, values in self.values.items()]
        # A single run has no line, so the marker repeats the last channel.
        return SeriesStyle(_COLORS[indices[0]], MARKERS[indices[-1] % len(MARKERS)], _DASHES[[*indices, 0][1]])

    def build_legend(self) -> dict[str, Line2D]:
        """Return one legend entry per value of each setting."""
        entries = {}
        for channel, (name, values) in enumerate(self.values.items()):
            for index, value in enumerate(values):
                marker = MARKERS[index % len(MARKERS)] if channel == len(self.values) - 1 else ""
                if channel == 0:
                    handle = Line2D([], [], color=_COLORS[index], marker=marker, lw=1.3 if marker else 4)
                else:
                    style = (0, _DASHES[index]) if channel == 1 else ""
                    handle = Line2D([], [], color=_NEUTRAL_COLOR, marker=marker, ms=3.5, lw=1, ls=style)
                entries[value if name == "strategy" else f"{name.rpartition('strategy.')[2]}={value}"] = handle
        return entries


def choose_setting_styles(swept_values: Sequence[Mapping[str, str]], names: Sequence[str]) -> SettingStyles | None:
    """Assign a channel to each setting in `names`. Return None if there are too many settings or values."""
    values = {name: list(dict.fromkeys(row[name] for row in swept_values)) for name in names}
    for setting_values in values.values():
        if not any(value[:1].isalpha() for value in setting_values):
            setting_values.sort(key=get_natural_sort_key)
    if len(names) > len(_CHANNEL_SIZES):
        return None
    for order in (names, sorted(names, key=lambda name: -len(values[name]))):
        if all(len(values[name]) <= size for name, size in zip(order, _CHANNEL_SIZES, strict=False)):
            return SettingStyles({name: values[name] for name in order})
    return None
