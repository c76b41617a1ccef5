"""Tests for figures, and for the names and styles of their series."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load
from matplotlib.colors import to_rgb
from matplotlib.text import Text

from tot_bench.analysis.analysis import Analysis
from tot_bench.report.figures import iter_plots, use_figure_style
from tot_bench.report.plotting import choose_styles, get_default_style
from tot_bench.report.results import load
from tot_bench.results.loader import build_configuration_table, redact_all_home_directories


def build_plots(results):
    with use_figure_style():
        return {plot.name: plot for plot in iter_plots(Analysis(results))}


def build_main_plot(results):
    with use_figure_style():
        return next(iter_plots(Analysis(results)))


def build_configurations(*configs):
    """Build the configuration table for a default configuration with each of the `configs` overrides."""
    defaults = {"strategy": "mine", "task": "qa", "model": "m", "source": "live", "label": None, "verify": True}
    defaults |= dict.fromkeys(["constrained", "perfect_verifier", "anytime"], False) | {
        "data_hash": "d",
        "prompts_hash": "p",
    }
    return build_configuration_table(
        pd.DataFrame([{"config": str(index), **defaults, **overrides} for index, overrides in enumerate(configs)])
    )


@pytest.fixture(scope="module")
def widths(tmp_path_factory):
    sweep = "strategy=io,cot,dfs,bfs strategy.beam_width=1,2,3,4,5,6,8,10,12,16"
    results = run_and_load(tmp_path_factory.mktemp("widths"), f"model=sim limit=8 {sweep}")
    return results, build_plots(results)


def test_main_figure_plots_tokens_on_a_log_axis(widths):
    results, plots = widths
    assert next(iter(plots)) == "accuracy_tokens" and "accuracy_dollars" not in plots  # the price is unknown
    (axes,) = plots["accuracy_tokens"].axes
    assert axes.get_xscale() == "log"
    (line,) = [line for line in axes.lines if len(line.get_xdata()) == 10 and line.get_linestyle() == "-"]
    bfs = results.summary.query("strategy == 'bfs'").sort_values("tokens", kind="stable")
    assert line.get_xydata() == pytest.approx(bfs[["tokens", "score"]].to_numpy() * [1, 100])


@pytest.mark.parametrize("name", ["accuracy_tokens", "accuracy_nodes"])
def test_point_labels_do_not_overlap(widths, name):
    (axes,) = widths[1][name].axes
    axes.figure.draw_without_rendering()
    assert {text.get_text() for text in axes.texts} == {f"b={b}" for b in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)}
    boxes = [Text.get_window_extent(text) for text in axes.texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    for line in axes.lines:
        vertices = axes.transData.transform(line.get_path().vertices)
        points = (
            vertices if line.get_linestyle() == "None" else np.linspace(vertices[:-1], vertices[1:], 200).reshape(-1, 2)
        )
        assert not any(box.count_contains(points[np.isfinite(points).all(axis=1)]) for box in boxes)


def test_differences_have_the_sign_of_their_table(widths):
    results, plots = widths
    marks = [line.get_xdata()[0] for line in plots["differences"].axes[0].lines if line.get_gid() == "difference"]
    table = Analysis(results).comparisons.query("kind == 'leader'")
    assert marks == pytest.approx(list(100 * table["difference"])) and max(marks) > 0


def test_one_solved_episode_has_its_label_off_the_axes_and_no_figure_of_failures(tmp_path):
    results = run_and_load(tmp_path, "model=sim limit=1 strategy=cot_sc strategy.samples=30 model.propose_error=0.1")
    assert results.episodes["solved"].all() and not results.nodes["oracle_solved"][1:].all()
    assert list(build_plots(results)) == ["accuracy_tokens", "accuracy_nodes"]
    for error in (0, 1):
        results = run_and_load(
            tmp_path / str(error), f"model=sim limit=1 model.propose_error={error} model.judge_error=0"
        )
        (axes,) = build_main_plot(results).axes
        (box,) = [text.get_window_extent() for text in axes.texts]
        assert axes.bbox.fully_contains(box.x0, box.y0) and axes.bbox.fully_contains(box.x1, box.y1)


def test_zero_usage_is_plotted_on_a_log_axis(tmp_path):
    zero_usage = {"prompt_tokens": 0, "completion_tokens": 0, "anytime": False, "model": "blind"}
    results = load(
        FORMAT_1_DIRECTORY,
        copy_results(FORMAT_1_DIRECTORY, tmp_path / "blind", config=["x"] * 3 + ["y"] * 3, **zero_usage),
    )
    results.episodes.loc[results.episodes["name"] == "bfs", ["tokens", "prompt_tokens"]] *= 100
    (axes,) = build_main_plot(results).axes
    assert axes.get_xscale() == "log" and axes.get_xticklabels()[0].get_text() == "0"
    assert sum(list(line.get_xdata()) == [axes.get_xticks()[0]] for line in axes.lines) == 2


def test_ablations_and_custom_strategies_get_distinct_colors():
    strategies = ["lean"] * 5 + ["mine", "yours", "theirs", "bfs"]
    styles = choose_styles(
        pd.DataFrame({"group": "g", "series": list("abcdefghi"), "strategy": strategies}).to_dict("records")
    )
    assert (styles["a"], styles["i"]) == (get_default_style("lean"), get_default_style("bfs"))
    assert len({style.marker for style in styles.values()}) == 9
    assert min(math.dist(to_rgb(a.color), to_rgb(b.color)) for a, b in combinations(styles.values(), 2)) > 0.3


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("strategy.width", [1, 2, 4]),
        ("strategy.threshold", [0.5, 0.9]),
        ("model.thinking_tokens", [0, 256, None]),
        ("model.reasoning_effort", ["low", "medium", "high"]),
    ],
)
def test_a_swept_number_or_thinking_budget_is_one_series(setting, values):
    names = build_configurations(*({setting: value, "strategy.mode": mode} for mode in "ab" for value in values))
    assert list(names["series"].unique()) == ["mine mode=a", "mine mode=b"] and names["name"].is_unique
    assert "#" not in "".join(names["name"])


def test_ablations_are_not_joined_and_thinking_is_not_joined_to_voting():
    assert build_configurations(*({"strategy.a": a, "strategy.b": b} for a, b in [(1, 1), (0, 1), (1, 0)]))[
        "series"
    ].is_unique
    efforts = [(8, 2000), (8, 4000), (64, None)]
    names = build_configurations(*({"strategy.samples": n, "model.thinking_tokens": budget} for n, budget in efforts))
    assert list(names["series"]) == ["mine samples=8", "mine samples=8", "mine samples=64"]


def test_baselines_join_their_models_group_and_replay_names_gpt_4():
    replay, blind = {"model": "replay", "source": "replayed"}, {"model": "blind", "source": "simulated"}
    names = build_configurations(blind, replay, replay | {"strategy.evaluator": "none"})
    assert set(names["group"]) == {"qa (GPT-4, replayed)"}
    assert set(names["name"]) == {"mine", "mine, blind", "mine, no verdicts"}


def test_other_users_home_directories_are_redacted():
    text = r"a=/home/ann/x.csv b='/Users/bo/y' c=C:\Users\cy\z d=http://host/home/page e=/srv/home/f"
    assert redact_all_home_directories(text) == r"a=~/x.csv b='~/y' c=~\z d=http://host/home/page e=/srv/home/f"


def test_oracle_curve_is_dashed_and_series_colors_are_consistent(tmp_path):
    results = run_and_load(tmp_path, "model=sim limit=10 strategy=cot,bfs strategy.beam_width=1,5 strategy.samples=3")
    plots = build_plots(results)
    (oracle,) = [line for line in plots["accuracy_nodes"].axes[0].lines if line.get_linestyle() == "--"]
    assert oracle.get_ydata().max() == pytest.approx(100 * results.summary["oracle_score"][0])
    assert oracle.get_color() == get_default_style("cot").color
    for name in ("accuracy_tokens", "differences", "evaluator_by_depth"):
        assert get_default_style("bfs").color in [line.get_color() for line in plots[name].axes[0].lines]


def test_each_size_of_a_task_has_its_own_panel_and_one_figure_joins_them(tmp_path):
    plots = build_plots(run_and_load(tmp_path, "model=sim limit=2 task=sorting task.size=32,64 strategy=io,got"))
    assert [label.get_text() for label in plots["accuracy_size"].axes[0].get_xticklabels()] == ["32", "64"]
    small, large = plots["accuracy_tokens"].axes
    assert "size=64" in large.get_title("left") and small.get_xlim() < large.get_xlim()


def test_strategy_has_the_same_style_in_every_model_panel(tmp_path):
    results = run_and_load(tmp_path / "one", "model=sim limit=2 strategy=io,cot,bfs,dfs,beam strategy.samples=1")
    directories = [
        copy_results(tmp_path / "one", tmp_path / name, model=name, config=list(results.episodes["config"] + name))
        for name in ("small", "medium", "large")
    ]
    plot = build_main_plot(load(*directories))
    marks = [
        {(line.get_color(), line.get_marker(), line.get_linestyle()) for line in axes.lines if line.get_zorder() > 2}
        for axes in plot.axes
    ]
    assert [axes.get_title("left") for axes in plot.axes] == ["small", "medium", "large"]
    assert marks[0] == marks[1] == marks[2] and len({color for color, *_ in marks[0]}) >= 5
    assert len(plot.figure.legends) == 1


def test_many_series_are_split_across_panels_and_text_stays_inside_the_figure(tmp_path):
    sweep = "strategy=dfs,bfs model.judge_error=0,0.15 model.propose_error=0.125,0.25,0.3,0.375"
    plots = build_plots(run_and_load(tmp_path, f"model=sim limit=2 {sweep}"))
    assert [axes.get_title("left") for axes in plots["accuracy_tokens"].axes] == ["dfs", "bfs"]
    for plot in (plots[name] for name in plots if not name.startswith("accuracy") or name == "accuracy_tokens"):
        figure = plot.figure
        legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in plot.axes))]
        texts = [*figure.texts, *(text for legend in legends for text in legend.findobj(Text))]
        texts += [text for axes in plot.axes for text in (axes.xaxis.label, *axes.get_yticklabels(), *axes.texts)]
        for box in (text.get_window_extent() for text in texts if text.get_text()):
            assert figure.bbox.x0 <= box.x0 and box.x1 <= figure.bbox.x1, plot.name
