"""Rebuild the replayed studies in results/. Only tables and figures are kept, since a run holds third-party text.

python scripts/publish.py paper
python scripts/publish.py lean
python scripts/publish.py aime_replay [RUN]    # runs experiment=aime_replay, unless RUN is its output directory
python scripts/publish.py cascade RUN    # the output directory of experiment=cascade
"""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import tot_bench
from tot_bench import Results
from tot_bench.analysis.analysis import Analysis
from tot_bench.analysis.comparisons import compare
from tot_bench.analysis.significance import run_sign_flip_test
from tot_bench.analysis.strata import Stratification
from tot_bench.analysis.units import COMPUTE_UNITS
from tot_bench.report.accuracy_figures import configure_compute_axis
from tot_bench.report.budget_tables import build_winners_table
from tot_bench.report.figures import use_figure_style
from tot_bench.report.formatting import to_markdown
from tot_bench.report.series import scale_usage
from tot_bench.report.strata import iter_strata_tables
from tot_bench.report.tables import build_summary_table

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"


def save_figure(figure: Figure, stem: Path) -> None:
    figure.savefig(f"{stem}.png", dpi=200)
    figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})


CURVE_FILES = ["tables/winners.md", "figures/accuracy_tokens.png", "figures/accuracy_tokens.pdf"]
PAPER_FILES = {
    "game24": ["tables/failures.md", "figures/failures_by_step.png", *CURVE_FILES],
    "crosswords": ["tables/metrics.md", *CURVE_FILES],
    "writing": ["tables/metrics.md"],
}


def publish_paper() -> None:
    for task, names in PAPER_FILES.items():
        with TemporaryDirectory() as directory:
            tot_bench.run(experiment=f"paper_{task}", out=directory)
            for name in ["summary.csv", "tables/summary.md", "tables/comparisons.md", *names]:
                shutil.copy(Path(directory, name), RESULTS_DIRECTORY / "paper" / task)


SEEDS = "seed=0,1,2"
LEAN_COLUMNS = ["source", "verify", "name", "examples", "score", "score_low", "score_high", "tokens", "completions"]
LEAN_BASELINES = ["lean, no verdicts", "lean, no redraws", "lean, blind"]


def write_lean_table(name: str, tables: list[pd.DataFrame]) -> None:
    pd.concat(tables).round(4).to_csv(RESULTS_DIRECTORY / "lean" / f"{name}.csv", index=False)


def get_scores(results: Results) -> pd.DataFrame:
    summary = results.summary
    return summary[LEAN_COLUMNS].assign(unanswered=summary["unanswered"] / summary["episodes"])


def compare_lean(results: Results, baselines: list[str]) -> pd.DataFrame:
    """Return the paired difference between lean and each baseline."""
    table = compare(results.episodes, [("lean", baseline) for baseline in baselines], by="name")
    protocol = results.episodes.query("name == 'lean'").iloc[0][["source", "verify"]]
    return table.assign(**protocol)[["source", "verify", "a", "b", "difference", "low", "high"]]


def publish_lean_game24(directory: Path) -> None:
    checked = tot_bench.run("experiment=lean", SEEDS, out=directory / "checked")
    unchecked = tot_bench.run("experiment=lean", SEEDS, "task.verify=false", out=directory / "unchecked")
    fitted = ["model=sim", "model.rates=gpt4", "task.split=paper", "strategy=lean,bfs", "strategy.beam_width=5"]
    simulated = tot_bench.run("experiment=lean", SEEDS, *fitted, out=directory / "simulated")
    every_move = tot_bench.run(
        *("model=blind", "task.split=paper", "task.proposals=100", "limit=null", "label='every legal move'"),
        *("strategy=dfs", "strategy.evaluator=none", "budget.nodes=10000"),
        out=directory / "every_move",
    )
    write_lean_table("game24", [get_scores(results) for results in (checked, unchecked, simulated, every_move)])
    write_lean_table(
        "game24_differences", [compare_lean(results, LEAN_BASELINES) for results in (checked, unchecked, simulated)]
    )
    for suffix in (".png", ".pdf"):
        shutil.copy(
            directory / "checked" / "figures" / f"accuracy_tokens{suffix}",
            RESULTS_DIRECTORY / "lean" / f"game24{suffix}",
        )


def publish_lean_crosswords(directory: Path) -> None:
    results = tot_bench.run("experiment=lean_crosswords", "task.verify=false", out=directory / "crosswords")
    write_lean_table("crosswords", [get_scores(results)])


def publish_lean() -> None:
    with TemporaryDirectory() as directory:
        publish_lean_game24(Path(directory))
        publish_lean_crosswords(Path(directory))


MODEL_COLORS = {"Qwen3-0.6B": "#E69F00", "Qwen3-1.7B": "#009E73", "Qwen3-4B": "#0072B2", "Qwen3-8B": "#D55E00"}
STOP_RULE_MARKERS = {"beta": "^", "window": "s"}
REPLAY_TITLE = "AIME 2024 and 2025 (replayed)"
REPLAY_UNITS = {"flops": "TFLOPs per problem", "sequential_tokens": "Latency: sequential tokens per problem"}
REPLAY_TABLES = ("summary", "winners", "strata_winners", "compute_optimal")
GRAY = "#555555"


def analyze_both_years(results: Results) -> Analysis:
    """Analyze the two years as one benchmark of 60 problems."""
    episodes = results.episodes
    configs = episodes.groupby(["label", "model"])["config"].transform("first")
    example_ids = episodes["task"] + "/" + episodes["example_id"]
    results.episodes = episodes.assign(config=configs, example_id=example_ids, group=REPLAY_TITLE)
    results.configurations = results.configurations.loc[configs.unique()].assign(group=REPLAY_TITLE)
    return Analysis(results)


def select_replay_points(points: pd.DataFrame, analysis: Analysis) -> pd.DataFrame:
    """Return a row for each vote size and stopping rule, with accuracy in percent and FLOPs in TFLOPs."""
    points = scale_usage(points[points["ranked"]]).join(analysis.by_config[["model", "label"]], on="config")
    scores = {name: 100 * points[name] for name in ("score", "score_low", "score_high")}
    columns = ["model", "label", "samples", "completion_tokens", *REPLAY_UNITS, *scores]
    table = points.assign(samples=points["completions"], **scores)
    return table[[*columns, *(f"pareto_{unit}" for unit in REPLAY_UNITS)]].sort_values(["model", "label", "samples"])


def draw_replay_panel(axes: Axes, points: pd.DataFrame, unit: str) -> None:
    for (model, label), line in points.groupby(["model", "label"]):
        style = {"linewidth": 1.8 if label == "vote" else 0.6, "marker": "o", "markevery": [0], "ms": 3}
        if label in STOP_RULE_MARKERS:
            style = {"marker": STOP_RULE_MARKERS[label], "markerfacecolor": "white", "ms": 5, "linestyle": ""}
        axes.plot(line[unit], line["score"], color=MODEL_COLORS[model], clip_on=False, **style)
    frontier = points[points[f"pareto_{unit}"]].sort_values(unit)
    axes.step(frontier[unit], frontier["score"], "k:", where="post", linewidth=1)
    configure_compute_axis(axes, list(points[unit]), unit)
    axes.set(ylim=(0, 100), xlabel=REPLAY_UNITS[unit])
    axes.grid()


def finish_replay_figure(figure: Figure, title: str, extra_handles: list[Line2D]) -> Figure:
    handles = [Line2D([], [], color=color, linewidth=1.8, label=model) for model, color in MODEL_COLORS.items()]
    handles += [
        Line2D([], [], color=GRAY, marker="o", ms=3, linestyle="", label="One chain"),
        Line2D([], [], color=GRAY, linewidth=1.8, label="Votes of whole chains"),
        Line2D([], [], color=GRAY, linewidth=0.6, label="Votes of chains stopped at 2k, 4k, 8k"),
        Line2D([], [], color="black", linewidth=1, linestyle=":", label="Pareto frontier"),
    ]
    figure.legend(handles=[*handles, *extra_handles], loc="outside lower center", ncols=3)
    figure.suptitle(title, x=0.01, ha="left", size=9)
    figure.supylabel("Accuracy, %", fontsize=8)
    return figure


def plot_replay(points: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    for axes, unit in zip(figure.subplots(1, 2), REPLAY_UNITS, strict=True):
        draw_replay_panel(axes, points, unit)
    markers = [
        Line2D([], [], color=GRAY, marker=marker, markerfacecolor="white", ms=5, linestyle="", label=f"stop={label}")
        for label, marker in STOP_RULE_MARKERS.items()
    ]
    return finish_replay_figure(figure, "AIME 2024 and 2025, replayed from AutoTTS's recordings", markers)


def plot_replay_by_difficulty(split: Stratification, analysis: Analysis) -> Figure:
    figure = Figure(figsize=(7, 5.6), layout="constrained")
    *bin_axes, policy_axes = figure.subplots(2, 2).flat
    for axes, value in zip(bin_axes, split.values, strict=True):
        draw_replay_panel(axes, select_replay_points(split.curves[split.curves["value"] == value], analysis), "flops")
        axes.set_title(f"{value.capitalize()}: {(split.labels == value).sum()} problems")
    policies = split.compute_optimal
    teraflops = policies[["spent", "baseline_spent"]] / COMPUTE_UNITS["flops"].scale
    handles = [
        *policy_axes.plot(teraflops["spent"], 100 * policies["score"], "ko-", ms=3, label="Best per bin"),
        *policy_axes.plot(
            teraflops["baseline_spent"], 100 * policies["baseline_score"], "s--", c=GRAY, ms=3, label="Best overall"
        ),
    ]
    configure_compute_axis(policy_axes, list(teraflops["spent"]), "flops")
    policy_axes.set(ylim=(0, 100), xlabel=REPLAY_UNITS["flops"], title="Compute-optimal, cross-validated")
    policy_axes.grid()
    return finish_replay_figure(figure, "AIME 2024 and 2025, replayed, by held-out pass@1 (an oracle)", handles)


def write_aime_replay(analysis: Analysis) -> None:
    output_directory = RESULTS_DIRECTORY / "aime_replay"
    points = select_replay_points(analysis.curves, analysis)
    points.round(2).to_csv(output_directory / "points.csv", index=False)
    (split,) = analysis.by_difficulty
    with use_figure_style():
        save_figure(plot_replay(points), output_directory / "both_years")
        save_figure(plot_replay_by_difficulty(split, analysis), output_directory / "by_difficulty")
    tables = [build_summary_table(analysis.summary), build_winners_table(analysis), *iter_strata_tables(analysis)]
    for table in tables:
        if table.name in REPLAY_TABLES:
            (output_directory / f"{table.name}.md").write_text(to_markdown(table), encoding="utf-8")


def publish_aime_replay(directory: Path | None, pool_dir: Path | None) -> None:
    overrides = [f"pool_dir={pool_dir}"] if pool_dir else []
    with TemporaryDirectory() as out:
        results = (
            tot_bench.load(directory) if directory else tot_bench.run("experiment=aime_replay", *overrides, out=out)
        )
        write_aime_replay(analyze_both_years(results))


def compute_difference(first: pd.Series, second: pd.Series) -> dict[str, float]:
    differences = (first - second).to_numpy()
    if np.allclose(differences, 0):
        return {"gap": 0}
    test = run_sign_flip_test(differences[:, None])
    return {"gap": 100 * differences.mean(), "low": 100 * test.low[0], "high": 100 * test.high[0], "p": test.p[0]}


def load_cascade_problems(directory: Path) -> pd.DataFrame:
    """Return the means over seeds, by cascade or single model, samples per stage, number of stages and problem."""
    episodes = tot_bench.load(directory).episodes
    num_models = episodes.filter(regex=r"^models\.\w+$").count(axis=1) + 1
    is_alone = num_models == 1
    rows = episodes.assign(
        models=episodes["model"].astype(str).where(is_alone, episodes["label"].astype(str)),
        samples=episodes["strategy.samples"].astype(int),
        stages=(episodes["strategy.models"].fillna("").str.count(",") + 1).where(is_alone, num_models),
        pflops=episodes["flops"] / 1e15,
    )
    measures = ["score", "pflops", "completion_tokens", "sequential_tokens"]
    return rows.groupby(["models", "samples", "stages", "example_id"], observed=True)[measures].mean()


def match_cascade_flops(problems: pd.DataFrame) -> pd.DataFrame:
    """Compare each cascade with its rule on each model alone, interpolated over stages to the cascade's FLOPs.

    One sample is each curve's cheapest point. A model that uses less even with the most stages keeps that point.
    """
    rows = {}
    for (name, samples), cascade in problems.drop(list(MODEL_COLORS)).groupby(["models", "samples"]):
        cascade = cascade.droplevel(["models", "samples", "stages"])
        for model in MODEL_COLORS:
            alone = problems.loc[model].loc[[1, samples]].droplevel("samples")
            pflops, target = alone["pflops"].groupby("stages").mean(), cascade["pflops"].mean()
            if target >= pflops.min():
                weights = [np.interp(target, pflops, row) for row in np.eye(len(pflops))]
                mixed = sum(weight * alone.loc[stages] for stages, weight in zip(pflops.index, weights, strict=True))
                difference = compute_difference(cascade["score"], mixed["score"])
                rows[name, samples, model] = {**mixed.mean(), "score": 100 * mixed["score"].mean(), **difference}
    return pd.DataFrame(rows).T.rename_axis(["cascade", "samples", "alone"])


def plot_cascade(points: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for model, color in MODEL_COLORS.items():
        for samples, style, label in ((2, "o-", f"{model} alone"), (3, "o--", None)):
            curve = points.loc[model].loc[[1, samples]]
            axes.plot(curve["pflops"], curve["score"], style, color=color, ms=3, label=label)
    for (name, cascade), marker in zip(points.drop(list(MODEL_COLORS)).groupby("models"), "s*d", strict=True):
        axes.plot(*cascade.iloc[0][["pflops", "score"]], marker, color="black", ms=6, label=f"Cascade: {name}")
        axes.plot(*cascade.iloc[1][["pflops", "score"]], marker, color="black", ms=6, markerfacecolor="white")
    axes.set(xscale="log", xlabel="PFLOPs per problem", ylabel="Accuracy, %")
    axes.set_xticks(ticks := [0.02, 0.05, 0.1, 0.2, 0.5, 1], map(str, ticks))
    axes.set_title("AIME 2025, replayed. A stage stops if 2 of 2 samples agree (solid) or 2 of 3 (dashed, hollow)")
    axes.minorticks_off()
    axes.grid()
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def publish_cascade(directory: Path) -> None:
    output_directory = RESULTS_DIRECTORY / "aime_cascade"
    problems = load_cascade_problems(directory)
    points = problems.groupby(["models", "samples", "stages"]).mean()
    points["score"] *= 100
    points.round(3).to_csv(output_directory / "aime25.csv")
    match_cascade_flops(problems).round(3).to_csv(output_directory / "aime25_equal_flops.csv")
    with use_figure_style():
        save_figure(plot_cascade(points), output_directory / "aime25")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)

    def add_study(publish: Callable[..., None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(publish.__name__.removeprefix("publish_"))
        subparser.set_defaults(publish=publish)
        return subparser

    add_study(publish_paper)
    add_study(publish_lean)
    replay_parser = add_study(publish_aime_replay)
    replay_parser.add_argument("directory", type=Path, nargs="?", metavar="RUN")
    replay_parser.add_argument("--pool-dir", type=Path, help="a local copy of the AutoTTS recordings")
    add_study(publish_cascade).add_argument("directory", type=Path, metavar="RUN")
    arguments = vars(parser.parse_args())
    arguments.pop("publish")(**arguments)


if __name__ == "__main__":
    main()
