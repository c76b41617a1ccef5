"""Compute-matched comparisons: the best series at each budget, its margin, and the crossover points."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from .comparisons import ArmPair, add_significance_labels, compute_paired_differences
from .curves import ANYTIME, RUN, Curves
from .significance import ALPHA
from .summary import ESTIMATE_COLUMNS, ScoreMatrix
from .units import COMPUTE_UNITS

MIN_BUDGET_FRACTION = 0.8  # a series stops short of a budget if its largest point uses less than this fraction

_MAX_BUDGETS = 7
_BUDGET_TOLERANCE = 1 + 1e-9
_POINT_COLUMNS = ("point", "config", "series", "name", "kind", "examples", "examples_reached", "partial", "blind")
_TEST_COLUMNS = ("difference", "low", "high", "p_corrected", "distinguishable", "verdict")
_KEYS = ["group", "unit", "budget"]
_COLUMNS = [
    *(*_KEYS, *_POINT_COLUMNS, "spent", "stops_short", *ESTIMATE_COLUMNS, "best", "shared", *_TEST_COLUMNS),
    *COMPUTE_UNITS,
]
_RUNNER_UP_COLUMNS = {"name": "runner_up"} | {
    name: f"runner_up_{name}" for name in ("kind", "spent", "stops_short", "sequential_tokens")
}
_UNBEATEN_COLUMNS = {"name": "unbeaten", "kind": "unbeaten_kind"}


def compare_at_matched_compute(curves: Curves) -> pd.DataFrame:
    """Compare each series' best point with the overall best, for every group, unit and budget."""
    parts: list[pd.DataFrame] = []
    for _, points in get_ranked_points(curves.points).groupby("group", sort=False):
        budgets = {unit: choose_budgets(points[unit]) for unit in COMPUTE_UNITS if (points[unit] > 0).any()}
        parts += compare_series(points, budgets, curves.get_point_scores)
    return concat_cells(parts)


def concat_cells(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate tables from `compare_series`. The result has their columns even if there are none."""
    if not parts:
        return pd.DataFrame(columns=_COLUMNS).astype(dict.fromkeys(["best", "partial", "blind"], bool))
    return pd.concat(parts, ignore_index=True)


def get_ranked_points(points: pd.DataFrame) -> pd.DataFrame:
    """Return the `ranked` points. In a group with a single series, each configuration becomes its own series.

    `is_swept` marks a point that replaces the run of a configuration with fewer samples.
    """
    superseded = points[(points["kind"] == RUN) & ~points["ranked"]]
    swept = set(zip(superseded["group"], superseded["series"], superseded["nodes_visited"].round(), strict=True))
    points = points[points["ranked"]]
    is_swept = [key in swept for key in zip(points["group"], points["series"], points["budget"], strict=True)]
    primary_series = points["series"].mask(points["derived"] | points["blind"])
    is_split = (primary_series.groupby(points["group"]).transform("nunique") <= 1) & ~points["derived"]
    return points.assign(series=points["series"].mask(is_split, points["name"]), is_swept=is_swept)


def select_candidates(points: pd.DataFrame, unit: str, budgets: list[float], *, peaks: bool) -> pd.DataFrame:
    """Select the anchors: the most expensive point of each curve within each budget, and the points with `is_swept`.

    Anchors are selected without their scores, so a test can be corrected for them. With `peaks`, add each curve's best
    point between two budgets if it scores above its anchor. Rows are sorted by `unit`.
    """
    points = points.dropna(subset=unit).assign(is_run=points["kind"] == RUN).sort_values([unit, "is_run"])
    first_budget = np.searchsorted(np.array(budgets) * _BUDGET_TOLERANCE, points[unit])
    segments = points[["config", "series"]].assign(first_budget=first_budget)
    is_selected = ~segments.duplicated(keep="last") | points["is_swept"]
    if peaks:
        # A stable sort of the anchors first lets them keep a tie.
        order = np.lexsort((~is_selected.to_numpy(), -points["score_least"].to_numpy().round(9)))
        is_selected |= ~segments.iloc[order].duplicated().reindex(points.index)
    return points[is_selected]


def select_points_within_budgets(
    points: pd.DataFrame, unit: str, budgets: list[float], scores: ScoreMatrix | None = None
) -> pd.DataFrame:
    """Select the best point of each series of one group within each budget. `budgets` must be ascending.

    With `scores`, points that ran on different examples are compared on the shared ones.
    """
    return _select_cells(select_candidates(points, unit, budgets, peaks=True), unit, budgets, scores)


def _select_cells(
    candidates: pd.DataFrame, unit: str, budgets: list[float], scores: ScoreMatrix | None
) -> pd.DataFrame:
    usages, examples, point_ids = (candidates[name].to_numpy() for name in (unit, "examples_reached", "point"))
    means = candidates["score_least"].to_numpy().round(9)
    series_rows = [np.asarray(rows) for rows in candidates.groupby("series", sort=False).indices.values()]
    cells = []
    for budget in budgets:
        for rows in series_rows:
            affordable = rows[usages[rows] <= budget * _BUDGET_TOLERANCE]
            if not len(affordable):
                continue
            # Ties go to the cheapest candidate, except that a tie at zero reports the most expensive one.
            best = affordable[means[affordable].argmax() if means[affordable].any() else -1]
            if scores and np.ptp(examples[affordable]):
                best = affordable[point_ids[affordable] == scores.find_best_arm(list(point_ids[affordable]))][0]
            cells.append((budget, best, best == rows[-1] and usages[best] < MIN_BUDGET_FRACTION * budget))
    cell_budgets, indices, stops_short = map(np.array, zip(*cells, strict=True))
    table = candidates.iloc[indices].assign(
        unit=unit, budget=cell_budgets, spent=usages[indices], stops_short=stops_short
    )
    return table.reset_index(drop=True)


def choose_budgets(usage: "pd.Series[float]") -> list[float]:
    """Choose round budgets, from the first that covers any point to the first that covers all points."""
    min_usage, max_usage = usage[usage > 0].min() / _BUDGET_TOLERANCE, usage.max() / _BUDGET_TOLERANCE
    powers = range(math.floor(math.log10(min_usage)), math.ceil(math.log10(max_usage)) + 1)
    for steps in ((1, 2, 5), (1, 3), (1,)):
        budgets = [float(f"{step}e{power}") for power in powers for step in steps]
        max_budget = min(budget for budget in budgets if budget >= max_usage)
        budgets = [budget for budget in budgets if min_usage <= budget <= max_budget]
        if len(budgets) <= _MAX_BUDGETS:
            break
    return budgets[-_MAX_BUDGETS:]


def find_winners(cells: pd.DataFrame, strata: Sequence[str] = ()) -> pd.DataFrame:
    """Return the best row at each budget, with its runner-up. `distinguishable` means significantly above all others.

    `rivals` counts the rows compared, which exclude the random baseline, and `unranked` the incomplete rows.
    `unbeaten_count` counts the rivals that are not significantly lower, and `unbeaten` names the closest of them.
    `strata` lists further columns that separate comparisons.
    """
    if cells.empty:
        added = [*_RUNNER_UP_COLUMNS.values(), *_UNBEATEN_COLUMNS.values(), "unbeaten_count", "rivals", "unranked"]
        return cells.reindex(columns=[*cells.columns, *added])
    keys = [*_KEYS, *strata]
    others = cells[~cells["best"] & ~cells["blind"]]
    ranked = others[~_is_incomplete(others)].sort_values(["difference", "spent"], kind="stable")
    unbeaten = ranked[~(ranked["distinguishable"] & (ranked["difference"] > 0))]
    table = cells[cells["best"]].drop(columns=["best", "shared", *_TEST_COLUMNS])
    margin_columns = {name: name for name in ("shared", "difference", "low", "high")}
    for rows, columns in ((ranked, _RUNNER_UP_COLUMNS | margin_columns), (unbeaten, _UNBEATEN_COLUMNS)):
        table = table.join(rows.drop_duplicates(keys).set_index(keys)[list(columns)].rename(columns=columns), on=keys)
    index = pd.MultiIndex.from_frame(table[keys])
    counted = {"unbeaten_count": unbeaten, "rivals": ranked, "unranked": others[_is_incomplete(others)]}
    counts = {name: rows.groupby(keys).size().reindex(index, fill_value=0).to_numpy() for name, rows in counted.items()}
    is_significant = (counts["rivals"] > 0) & (counts["unbeaten_count"] == 0)
    return table.assign(distinguishable=is_significant, **counts).reset_index(drop=True)


def find_crossings(points: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """Find, between adjacent budgets with different winners, the minimum usage from which the new one stays best."""
    rows, points = [], get_ranked_points(points)
    for (group, unit), steps in best.groupby(["group", "unit"], sort=False):
        group_points = points[points["group"] == group]
        for before, after in pairwise(steps.to_dict("records")):
            if before["series"] != after["series"]:
                usage = _find_crossing(group_points, str(unit), before, after)
                rows.append((group, unit, usage, before["series"], after["series"]))
    return pd.DataFrame(rows, columns=["group", "unit", "spend", "before", "after"]).dropna()


def _find_crossing(points: pd.DataFrame, unit: str, before: dict[Any, Any], after: dict[Any, Any]) -> float:
    """Return the crossover usage, or NaN if the two series only tie or either is incomplete."""
    both = points[points["series"].isin([before["series"], after["series"]])]
    usages = both[unit][both[unit].between(before["budget"], after["budget"] * _BUDGET_TOLERANCE, inclusive="right")]
    smaller = [budget for budget in choose_budgets(points[unit]) if budget <= before["budget"]]
    cells = select_points_within_budgets(both, unit, [*smaller, *sorted(set(usages))])
    cells = cells[cells["budget"] >= before["budget"]]
    scores = cells.pivot(index="budget", columns="series", values="score_least")
    is_ahead = scores[after["series"]] > scores[before["series"]] + 1e-9
    stays_ahead = is_ahead[::-1].cummin()[::-1]  # at this usage and all higher ones
    return np.nan if _is_incomplete(cells).any() else float(scores.index[stays_ahead].min())


def _is_incomplete(points: pd.DataFrame) -> "pd.Series[bool]":
    """Mark the points that are partially replayed, or lack too many episodes to estimate score and usage."""
    return points["partial"] | points["score"].isna()


def build_point_names(points: pd.DataFrame) -> "pd.Series[str]":
    """Name each point after its configuration, with its node budget or k if it lies along a curve."""
    size = points["budget"].map("{:.0f}".format).astype(str)
    anytime_names = points["name"].str.replace(r" nodes=\S+", "", regex=True) + " nodes=" + size
    sample_names = points["name"].str.replace(r" (samples|nodes)=\S+", "", regex=True)
    sample_names = sample_names.mask(points["derived"], sample_names + ", " + points["kind"])
    curve_names = anytime_names.where(points["kind"] == ANYTIME, sample_names + " k=" + size)
    return curve_names.mask(points["kind"] == RUN, points["name"])


def compare_series(
    points: pd.DataFrame,
    budgets: Mapping[str, list[float]],
    get_scores: Callable[[set[int]], ScoreMatrix],
    family_count: int = 1,
) -> Iterator[pd.DataFrame]:
    """Yield a table per unit of `budgets`, with each series' best point at each budget, tested against the best of all.

    `points` are one group's rows of `get_ranked_points`, and `difference` is the best score minus the row's. A unit's
    tests are corrected for every pair of anchors, since any could have been selected. A peak is selected by its score,
    so a difference is significant only if that between the best anchors of the two series is significant too.
    """
    if points["config"].nunique() < 2:
        return
    points = points.assign(name=build_point_names(points))
    candidates = {unit: select_candidates(points, unit, budgets[unit], peaks=True) for unit in budgets}
    scores = get_scores({point for table in candidates.values() for point in table["point"]})
    tested: dict[tuple[frozenset[Any], ...], pd.DataFrame] = {}  # units often rank the same points
    for unit, unit_budgets in budgets.items():
        anchors = select_candidates(points, unit, unit_budgets, peaks=False)
        cells = _select_cells(candidates[unit], unit, unit_budgets, scores)
        best = cells["budget"].map(_find_best_points(scores, cells)).astype(float)
        is_best, is_incomplete = cells["point"] == best, _is_incomplete(cells)
        is_compared = best.notna() & ~is_best
        anchor_cells = _select_cells(anchors, unit, unit_budgets, scores).set_index(["budget", "series"])
        anchor = cells.join(anchor_cells["point"].rename("anchor"), on=["budget", "series"])["anchor"]
        best_anchor = cells["budget"].map(dict(zip(cells["budget"][is_best], anchor[is_best], strict=True)))
        pairs: list[ArmPair] = [
            pair
            for first, second in ((best, cells["point"]), (best_anchor, anchor))
            for pair in zip(first[is_compared].astype(int), second[is_compared], strict=True)
        ]
        distinct, family = sorted(set(pairs)), sorted(anchors["point"])
        if (key := (frozenset(pairs), frozenset(family))) not in tested:
            arms = scores.select_arms(sorted(candidates[unit]["point"]))
            tested[key] = compute_paired_differences(arms, distinct, [family], family_count)
        indices = {pair: index for index, pair in enumerate(distinct)}
        both, compared = tested[key].iloc[[indices[pair] for pair in pairs]], cells.index[is_compared]
        tests = _require_both_tests(both[: len(compared)].set_axis(compared), both[len(compared) :].set_axis(compared))
        is_pair_incomplete = is_incomplete | best.isin(cells["point"][is_incomplete])
        tests = add_significance_labels(tests, is_pair_incomplete[is_compared]).rename(columns={"examples": "shared"})
        cells = cells.assign(best=is_best).join(tests[["shared", *_TEST_COLUMNS]])
        yield cells.assign(distinguishable=cells["distinguishable"].eq(True))[_COLUMNS]


def _require_both_tests(tests: pd.DataFrame, anchor_tests: pd.DataFrame) -> pd.DataFrame:
    """Return `tests` with the larger p-value of the two tables, and an interval that covers both of theirs."""
    has_same_sign = np.sign(tests["difference"]) == np.sign(anchor_tests["difference"])
    p = np.maximum(tests["p_corrected"], anchor_tests["p_corrected"].where(has_same_sign, 1))
    low, high = np.minimum(tests["low"], anchor_tests["low"]), np.maximum(tests["high"], anchor_tests["high"])
    return tests.assign(low=low, high=high, p_corrected=p, distinguishable=p < ALPHA)


def _find_best_points(scores: ScoreMatrix, cells: pd.DataFrame) -> dict[Any, Any]:
    """Map each budget to its best point. Ties go to the cheaper point."""
    candidates = cells[~cells["blind"]].sort_values("spent", kind="stable")
    return {budget: scores.find_best_arm(list(points)) for budget, points in candidates.groupby("budget")["point"]}
