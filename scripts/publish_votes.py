"""Rebuild the studies of adaptive votes in results/, from the output directories of their experiments.

python scripts/publish_votes.py quorum RUN [RUN ...]    # experiment=quorum
python scripts/publish_votes.py race RUN [RUN ...]    # experiment=race
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from publish import RESULTS_DIRECTORY, compute_difference, save_figure

import tot_bench
from tot_bench.report.figures import use_figure_style

ALL_MODELS = "all four"
DEFAULT_QUORUM, DEFAULT_RACE, FULL_VOTE = ("quorum", 3), ("race", 6), ("fixed vote", 64)
QUORUM_MEASURES = ["score", "completion_tokens", "completions", "rounds"]
RACE_MEASURES = ["score", "completion_tokens", "sequential_tokens", "completions", "cancelled_samples"]
SWEPT_SETTINGS = {
    "race": "strategy.width",
    "race, equal votes": "strategy.width",
    "short-5@k": "strategy.width",
    "short-m@10": "strategy.first",
    "quorum": "strategy.margin",
    "quorum, equal votes": "strategy.margin",
    "lead": "strategy.lead",
    "lead of 2, capped": "strategy.samples",
    "lead of 3, capped": "strategy.samples",
    "beta": "strategy.beta_threshold",
    "fixed vote": "strategy.samples",
}
QUORUM_STYLES = {
    "quorum": {"color": "#000000", "marker": "o", "linewidth": 1.8, "zorder": 5},
    "quorum, equal votes": {"color": "#777777", "marker": "o", "linestyle": "--", "markerfacecolor": "white"},
    "lead": {"color": "#0072B2", "marker": "s"},
    "lead of 2, capped": {"color": "#56B4E9", "marker": "s", "linestyle": "--"},
    "lead of 3, capped": {"color": "#332288", "marker": "s", "linestyle": "--", "markerfacecolor": "white"},
    "beta": {"color": "#E69F00", "marker": "^"},
    "fixed vote": {"color": "#CC79A7"},
}
RACE_STYLES = {
    "race": {"color": "#000000", "marker": "o", "linewidth": 1.8, "zorder": 5},
    "short-5@k": {"color": "#0072B2", "marker": "s"},
    "short-m@10": {"color": "#56B4E9", "marker": "s", "linestyle": "--"},
    "quorum": {"color": "#E69F00", "marker": "^"},
    "fixed vote": {"color": "#CC79A7"},
}
RACE_AXES = {  # the axis label and ticks of each column; no ticks means automatic ones
    "score": ("Accuracy, %", []),
    "per_cent_of_tokens": ("Tokens, % of the vote of 64", [2, 5, 10, 20, 50, 100]),
    "per_cent_of_latency": ("Sequential tokens, % of the vote of 64", [40, 60, 100, 200, 300]),
}
# Accuracy (%) and thousands of tokens, as means over the four models (Zheng et al. 2026).
PUBLISHED_RESULTS = {
    "aime25": {
        "AutoTTS, β = 0.5": (55.8, 318),
        "AutoTTS, β = 1": (57.6, 593),
        "Adaptive-Consistency": (56.6, 485),
        "Parallel-Probe": (56.9, 782),
        "Vote of 64": (56.7, 1039),
    },
    "hmmt25": {
        "AutoTTS, β = 0.5": (34.8, 345),
        "AutoTTS, β = 1": (36.5, 651),
        "Adaptive-Consistency": (33.8, 530),
        "Parallel-Probe": (33.2, 841),
        "Vote of 64": (33.7, 1127),
    },
}


def load_rows(directory: Path, measures: list[str]) -> pd.DataFrame:
    """Return a row for each episode and for each prefix of a fixed vote, whose samples the other rules share."""
    results = tot_bench.load(directory)
    episodes = results.episodes.rename(columns={"label": "rule"}).set_index("episode")
    episodes["setting"] = pd.concat(
        selected[SWEPT_SETTINGS[str(rule)]] for rule, selected in episodes.groupby("rule", observed=True)
    )
    keys = ["task", "model", "rule", "example_id", "seed"]
    votes = episodes[episodes["rule"] == "fixed vote"]
    columns = {"leader_score": "score"} | {f"spent_{name}": name for name in measures if name.endswith("tokens")}
    nodes = results.read("nodes", list(votes.index), ["visit", *columns]).dropna()
    prefixes = nodes.rename(columns=columns).join(votes[keys], on="episode")
    prefixes = prefixes.assign(setting=nodes["visit"], completions=nodes["visit"], rounds=1, cancelled_samples=0)
    rows = pd.concat([episodes.drop(votes.index), prefixes])
    return rows[[*keys, "setting", *measures]].astype(dict.fromkeys(["setting", *measures], float))


def average_by_problem(rows: pd.DataFrame, measures: list[str]) -> pd.DataFrame:
    """Average over seeds for each model, and also over the models, which share their problems."""
    by_model = rows.groupby(["model", "rule", "setting", "example_id"], observed=True)[measures].mean()
    overall = by_model.groupby(["rule", "setting", "example_id"], observed=True).mean()
    return pd.concat([pd.concat({ALL_MODELS: overall}, names=["model"]), by_model]).sort_index()


def apply_by_model(function: Callable[..., pd.DataFrame], problems: pd.DataFrame, *arguments: object) -> pd.DataFrame:
    tables = {model: function(problems.loc[model], *arguments) for model in problems.index.unique("model")}
    return pd.concat(tables, names=["model"])


def compute_curve(problems: pd.DataFrame) -> pd.DataFrame:
    """Return every point of one model, with its paired difference from the vote of 64."""
    full = problems.loc[FULL_VOTE]
    points = problems.groupby(["rule", "setting"], observed=True).mean()
    points["score"] *= 100
    points["per_cent_of_tokens"] = 100 * points["completion_tokens"] / full["completion_tokens"].mean()
    if "sequential_tokens" in points:
        points["per_cent_of_latency"] = 100 * points["sequential_tokens"] / full["sequential_tokens"].mean()
    differences = [compute_difference(problems.loc[point, "score"], full["score"]) for point in points.index]
    return points.join(pd.DataFrame(differences, points.index))


def match_compute(problems: pd.DataFrame, point: tuple[str, int], unit: str) -> pd.DataFrame:
    """Interpolate each rule at the mean `unit` of `point`, and return the difference of `point` from it.

    A rule is omitted if that mean is outside the range of its settings.
    """
    selected, rows = problems.loc[point], {}
    target = selected[unit].mean()
    for rule in sorted(problems.index.unique("rule"), key=list(SWEPT_SETTINGS).index):
        usage = problems.loc[rule, unit].groupby("setting").mean().sort_values()
        if not usage.min() <= target <= usage.max():
            continue
        weights = [np.interp(target, usage, row) for row in np.eye(len(usage))]
        mixed = sum(weight * problems.loc[rule, setting] for setting, weight in zip(usage.index, weights, strict=True))
        means = mixed.mean()
        rows[rule] = {**means, "score": 100 * means["score"], **compute_difference(selected["score"], mixed["score"])}
    return pd.DataFrame(rows).T.rename_axis("rule")


def plot_quorum(points: pd.DataFrame, benchmark: str, seeds: int) -> Figure:
    figure = Figure(figsize=(7, 6.2), layout="constrained")
    models = [model for model in points.index.unique("model") if model != ALL_MODELS]
    panels = figure.subplot_mosaic([[ALL_MODELS] * len(models), models], height_ratios=[2.3, 1])
    for model, axes in panels.items():
        selected = points.loc[model]
        for rule, style in QUORUM_STYLES.items():
            size = 4.5 if model == ALL_MODELS else 2.5
            axes.plot(
                selected.loc[rule, "completion_tokens"] / 1000,
                selected.loc[rule, "score"],
                label=rule,
                ms=size,
                **style,
            )
        default = selected.loc[DEFAULT_QUORUM]
        axes.plot(default["completion_tokens"] / 1000, default["score"], "*", ms=2.8 * size, c="#D55E00", zorder=6)
        axes.axhline(selected.loc[FULL_VOTE, "score"], color="#999999", linewidth=0.6, linestyle=":")
        axes.set(xscale="log", title=model)
        axes.set_xticks(
            ticks := [20, 50, 100, 200, 500, 1000] if model == ALL_MODELS else [20, 100, 1000], map(str, ticks)
        )
        axes.minorticks_off()
        axes.grid()
    main_axes = panels[ALL_MODELS]
    main_axes.plot([], [], "*", ms=10, c="#D55E00", label="quorum's defaults")
    for (name, (score, tokens)), marker in zip(PUBLISHED_RESULTS.get(benchmark, {}).items(), "DdvPx", strict=False):
        main_axes.plot(tokens, score, marker, color="#009E73", label=f"{name} (published)", zorder=7)
    main_axes.legend(loc="lower right", ncols=2)
    main_axes.set_title(
        f"{benchmark.upper()}, mean of four Qwen3 models, replayed from AutoTTS's recordings, {seeds} seeds"
    )
    figure.supxlabel("Completion tokens a problem, thousands. The dotted line is the vote of 64.", fontsize=8)
    figure.supylabel("Accuracy, %", fontsize=8)
    return figure


def publish_quorum(directories: list[Path]) -> None:
    rows = pd.concat(load_rows(directory, QUORUM_MEASURES) for directory in directories)
    (benchmark,) = rows["task"].unique()
    problems = average_by_problem(rows, QUORUM_MEASURES)
    points = apply_by_model(compute_curve, problems)
    matched = apply_by_model(match_compute, problems, DEFAULT_QUORUM, "completion_tokens")
    output_directory = RESULTS_DIRECTORY / "aime_quorum"
    points.round(3).to_csv(output_directory / f"{benchmark}.csv")
    matched.round(3).to_csv(output_directory / f"{benchmark}_equal_spend.csv")
    with use_figure_style():
        save_figure(plot_quorum(points, benchmark, rows["seed"].nunique()), output_directory / benchmark)


def plot_race(points: pd.DataFrame, benchmark: str, seeds: int) -> Figure:
    """Plot each pair of accuracy, tokens and latency."""
    figure = Figure(figsize=(8.4, 3.7), layout="constrained")
    score, tokens, latency = RACE_AXES
    for axes, (x, y) in zip(figure.subplots(1, 3), [(tokens, score), (latency, score), (tokens, latency)], strict=True):
        for rule, style in RACE_STYLES.items():
            axes.plot(points.loc[rule, x], points.loc[rule, y], label=rule, ms=3.5, **style)
        axes.plot(*points.loc[DEFAULT_RACE, [x, y]], "*", ms=10, c="#D55E00", zorder=6, label="race's defaults")
        axes.plot(*points.loc[FULL_VOTE, [x, y]], "D", ms=4, c="#CC79A7", label="vote of 64")
        if y == score:
            axes.axhline(points.loc[FULL_VOTE, score], color="#999999", linewidth=0.6, linestyle=":")
        axes.set(xscale="log", yscale="linear" if y == score else "log")
        for axis, (label, ticks) in ((axes.xaxis, RACE_AXES[x]), (axes.yaxis, RACE_AXES[y])):
            axis.set_label_text(label)
            if ticks:
                axis.set_ticks(ticks, [str(tick) for tick in ticks])
        axes.minorticks_off()
        axes.grid()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    title = f"{benchmark.upper()}, mean of four Qwen3 models, replayed from AutoTTS's recordings, {seeds} seeds"
    figure.suptitle(title, x=0.01, ha="left", size=9)
    return figure


def publish_race(directories: list[Path]) -> None:
    rows = pd.concat(load_rows(directory, RACE_MEASURES) for directory in directories)
    (benchmark,) = rows["task"].unique()
    problems = average_by_problem(rows, RACE_MEASURES)
    points = apply_by_model(compute_curve, problems)
    output_directory = RESULTS_DIRECTORY / "aime_race"
    points.round(3).to_csv(output_directory / f"{benchmark}.csv")
    for name, unit in (("tokens", "completion_tokens"), ("latency", "sequential_tokens")):
        matched = apply_by_model(match_compute, problems, DEFAULT_RACE, unit)
        matched.round(3).to_csv(output_directory / f"{benchmark}_equal_{name}.csv")
    with use_figure_style():
        save_figure(plot_race(points.loc[ALL_MODELS], benchmark, rows["seed"].nunique()), output_directory / benchmark)


def main() -> None:
    studies = {"quorum": publish_quorum, "race": publish_race}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("directories", type=Path, nargs="+", metavar="RUN")
    arguments = parser.parse_args()
    studies[arguments.study](arguments.directories)


if __name__ == "__main__":
    main()
