"""Find the swept settings that distinguish the series of a chart, for its colors and line styles."""

from typing import Any

import pandas as pd

from tot_bench.results.loader import format_setting_value, list_setting_columns
from tot_bench.results.schema import is_path_setting

from .formatting import MISSING


def find_swept_settings(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the formatted swept settings of `rows`, the configurations of one group.

    A setting is included only if it is constant within each series, and distinguishes series that the settings before
    it do not.
    """
    names = [name for name in list_setting_columns(rows) if not is_path_setting(name)]
    names.sort(key=lambda name: (name.endswith("_hash"), name.count("."), name.startswith("strategy.")))
    table = rows[names].astype(object).map(lambda value: MISSING if pd.isna(value) else format_setting_value(value))
    table.insert(0, "strategy", rows["label"].astype(object).fillna(rows["strategy"]))
    series_count = rows["series"].nunique()
    swept_names = []
    keys: list[tuple[str, ...]] = [()] * len(rows)
    for name, column in table.items():
        values = column.tolist()
        extended_keys = [(*key, value) for key, value in zip(keys, values, strict=True)]
        is_constant_in_series = len(set(zip(rows["series"], values, strict=True))) == series_count
        if is_constant_in_series and len(set(extended_keys)) > len(set(keys)):
            keys = extended_keys
            swept_names.append(name)
    return table[swept_names]


def build_swept_settings(configurations: pd.DataFrame, group: str) -> dict[str, Any]:
    """Return the `sweptSettings` of the chart of `group`, and the `pointLabels` of runs that share a series.

    Both are keyed by row index in `configurations`.
    """
    rows = configurations.reset_index().query("group == @group")
    swept_settings = [{"name": name, "values": column.to_dict()} for name, column in find_swept_settings(rows).items()]
    joined = rows[rows["series"].duplicated(keep=False)]
    labels = [
        " ".join(word for word in name.split() if word not in series.split())
        for name, series in zip(joined["name"], joined["series"], strict=True)
    ]
    return {"sweptSettings": swept_settings, "pointLabels": dict(zip(joined.index.tolist(), labels, strict=True))}
