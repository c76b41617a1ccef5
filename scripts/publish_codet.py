"""Rebuild results/codet from the output of experiment=codet: python scripts/publish_codet.py RUN [RUN ...]"""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from publish import RESULTS_DIRECTORY, save_figure

import tot_bench
from tot_bench.analysis.comparisons import compare
from tot_bench.analysis.sample_curves import compute_pass_at_k
from tot_bench.report.figures import use_figure_style

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "codet"
PASS_AT_K, FIRST_SAMPLE = "pass@k (oracle)", "first sample"
BASELINES = ["most tests", "largest group"]
LINE_STYLES = {
    PASS_AT_K: {"color": "#777777", "linestyle": "--"},
    "CodeT": {"color": "#000000", "linewidth": 1.8},
    "most tests": {"color": "#0072B2"},
    "largest group": {"color": "#E69F00"},
}


def compute_curves(results: tot_bench.Results) -> pd.DataFrame:
    """Return the mean accuracy (%) and usage of each selection rule after each number of programs."""
    episodes = results.episodes.set_index("episode")
    columns = ["visit", "leader_score", "oracle_score", "spent_completions", "spent_tokens"]
    nodes = results.read("nodes", list(episodes.index), columns).dropna(subset="visit").astype({"visit": int})
    nodes["rule"] = nodes["episode"].map(episodes["label"].astype(str))
    samples = nodes[nodes["rule"] == FIRST_SAMPLE].pivot(index="episode", columns="visit", values="oracle_score")
    curves = nodes.groupby(["rule", "visit"])[["leader_score", "spent_completions", "spent_tokens"]].mean()
    ks = np.arange(1, samples.shape[1] + 1)
    curves.loc[FIRST_SAMPLE, "leader_score"] = compute_pass_at_k(samples.to_numpy(float), ks).mean(axis=0)
    curves = curves.rename(index={FIRST_SAMPLE: PASS_AT_K}).rename_axis(["rule", "programs"])
    curves.columns = ["accuracy", "completions", "tokens"]
    return curves.assign(accuracy=100 * curves["accuracy"])


def plot_curves(curves: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for rule, style in LINE_STYLES.items():
        curve = curves.loc[rule]
        axes.plot(curve["completions"], curve["accuracy"], label=rule, **style)
    axes.axhline(curves.loc[PASS_AT_K, "accuracy"].iloc[0], color="#777777", linestyle=":", label="one sample")
    axes.set(xlabel="Completions per problem (the three rules start with 100 test samples)", ylabel="Accuracy, %")
    axes.set_title("HumanEval, code-davinci-002 (replayed)")
    axes.legend(loc="upper right")
    return figure


def main() -> None:
    results = tot_bench.load(*sys.argv[1:])
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    curves = compute_curves(results)
    curves.round(2).to_csv(OUTPUT_DIRECTORY / "curves.csv")
    pairs = [("CodeT", baseline) for baseline in (*BASELINES, FIRST_SAMPLE)]
    differences = compare(results.episodes, pairs, by="label")[["a", "b", "difference", "low", "high"]]
    differences.round(4).to_csv(OUTPUT_DIRECTORY / "differences.csv", index=False)
    with use_figure_style():
        save_figure(plot_curves(curves), OUTPUT_DIRECTORY / "accuracy")


if __name__ == "__main__":
    main()
