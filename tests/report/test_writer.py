import csv
import json
import subprocess
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load

from tot_bench.analysis.analysis import Analysis
from tot_bench.report.__main__ import main
from tot_bench.report.explorer import write_explorer_data
from tot_bench.report.figures import iter_plots, use_figure_style
from tot_bench.report.findings import build_findings
from tot_bench.report.formatting import Table, render_table_files, to_latex, to_markdown, write_csv
from tot_bench.report.results import ReportContents, load
from tot_bench.report.tables import build_tables
from tot_bench.report.writer import print_report, write_report


def build_plots(results):
    with use_figure_style():
        return {plot.name: plot for plot in iter_plots(Analysis(results))}


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def test_one_job_gets_its_tables_three_figures_and_a_summary(tmp_path, capsys):
    results = run_and_load(tmp_path, "model=sim limit=20")
    assert main([str(tmp_path)]) == 0
    assert {name for name in list_files(tmp_path) if name.startswith("figures")} == {
        f"figures/{name}.{kind}"
        for name in ("accuracy_tokens", "accuracy_nodes", "failures_by_step")
        for kind in ("png", "pdf")
    }
    assert {"episodes.csv", "summary.csv", "tables/summary.tex", "tables/evaluator.md"} <= list_files(tmp_path)
    assert b"/Type3" not in (tmp_path / "figures/accuracy_nodes.pdf").read_bytes()
    row = pd.read_csv(tmp_path / "summary.csv").iloc[0]
    assert row["score"] == pytest.approx(results.episodes["score"].mean())
    output = capsys.readouterr().out
    assert f"{100 * row['score']:.1f} [{100 * row['score_low']:.1f}, {100 * row['score_high']:.1f}]" in output
    assert "simulated" in output and str(tmp_path / "report.html") in output and "accuracy_tokens.png" in output


def test_report_avoids_slow_imports_and_writes_every_table(tmp_path):
    program = (
        "import sys, pathlib; from tot_bench.report.writer import write_report;"
        "write_report([pathlib.Path(sys.argv[1])], pathlib.Path(sys.argv[2]));"
        "print({'scipy.stats', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, FORMAT_1_DIRECTORY, tmp_path], text=True)
    assert output.strip() == "set()"
    expected = render_table_files(build_tables(Analysis(load(FORMAT_1_DIRECTORY))))
    assert {name: next(tmp_path.rglob(name)).read_bytes().decode() for name in expected} == expected


def test_second_report_removes_stale_files_and_keeps_user_files(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)  # only names matter
    out = tmp_path / "out"
    write_report([FORMAT_1_DIRECTORY], out)
    assert "figures/differences.png" in list_files(out)
    for name in ("notes.txt", "figures/mine.png"):
        (out / name).write_text("mine")
    ungraded = copy_results(FORMAT_1_DIRECTORY, tmp_path / "ungraded", score=None, solved=None, oracle_score=None)
    contents = write_report([ungraded], out)
    assert not {"figures/differences.png", "tables/comparisons.csv"} & list_files(out)
    assert (out / "notes.txt").read_text() == (out / "figures/mine.png").read_text() == "mine"
    assert "6 episodes that could not be graded" in contents.findings[0]


def test_invalid_arguments_give_a_one_line_error(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tot_bench.report.writer.render_figures", lambda analysis: [])
    run_directory = copy_results(FORMAT_1_DIRECTORY, tmp_path / "run")
    (tmp_path / "summary.csv").write_text("mine")
    before = list_files(tmp_path)
    for arguments, message in [
        ([tmp_path / "nowhere"], "does not exist"),
        ([run_directory, "--episode", 99], "no episode 99"),
        ([run_directory, "--out", tmp_path / "summary.csv"], "is a file"),
        ([FORMAT_1_DIRECTORY, run_directory, "--out", run_directory], "contains a run"),
        ([run_directory, "--out", tmp_path], "summary.csv was not written by tot_bench"),
    ]:
        assert main(list(map(str, arguments))) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ") and message in line
    assert list_files(tmp_path) == before and (tmp_path / "summary.csv").read_text() == "mine"


def test_errors_and_unanswered_requests_are_visible(tmp_path, capsys):
    stops, scores = ["error"] + ["finished"] * 5, [None, 1.0, 0.0, 1.0, 1.0, 0.0]
    directory = copy_results(
        FORMAT_1_DIRECTORY,
        tmp_path / "run",
        stop_reason=stops,
        score=scores,
        unanswered=[0] * 5 + [7],
        label="\x1b[2J$x",
    )
    print_report(write_report([directory], directory))
    output = " ".join(capsys.readouterr().out.split())
    assert all(text in output for text in ("Errors", "Unanswered", "bfs †", "more or less", "1 episode that failed"))
    assert "\x1b" not in output


def test_run_with_only_errors_gets_a_report(tmp_path):
    directory = copy_results(
        FORMAT_1_DIRECTORY, tmp_path / "run", stop_reason="error", score=None, solved=None, tree_depth=None
    )
    for name in ("nodes", "calls"):
        pq.ParquetWriter(directory / f"{name}.parquet", pq.read_schema(FORMAT_1_DIRECTORY / f"{name}.parquet")).close()
    contents = write_report([directory], directory)
    assert contents.figures == [] and "6 episodes that failed" in contents.findings[0]


def test_csv_cells_cannot_become_formulas(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1"]
    literals = ["-5", "2 - 1", 'say "a,b"\nagain', ""]
    write_csv(pd.DataFrame({"=name": formulas + literals, "number": -1.5}), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == ["'=name", *(f"'{cell}" for cell in formulas), *literals]
    assert rows[1][1] == "-1.5"


def test_answers_are_escaped_in_csv_and_exact_in_parquet(tmp_path):
    directory = copy_results(FORMAT_1_DIRECTORY, tmp_path / "run", answer="=1+1", score=None)
    assert set(write_report([directory], directory).results.episodes["answer"]) == {"=1+1"}
    assert set(pd.read_csv(directory / "episodes.csv")["answer"]) == {"'=1+1"}


def test_markup_in_a_cell_stays_text():
    frame = pd.DataFrame({"Name": ["a|b <i> [x](y)", r"[1] \x & 5% a_b"], "Accuracy, %": ["1.0 [0.0, 2.0]", "–"]})
    table = Table("t", "Title", "Caption.", frame, frame)
    assert "| :--- | ---: |\n| a\\|b \\<i\\> [x]\\(y) | 1.0 [0.0, 2.0] |" in to_markdown(table)
    assert r"{[}1{]} \textbackslash{}x \& 5\% a\_b & -- \\" in to_latex(table)
    assert r"\begin{tabular}{lr}" in to_latex(table)


def test_mixed_protocols_and_adaptations_are_reported(tmp_path):
    other = copy_results(
        FORMAT_1_DIRECTORY, tmp_path / "other", config=["x"] * 3 + ["y"] * 3, verify=False, source="live"
    )
    manifest = json.loads((other / "manifest.json").read_text()) | {"adaptations": ["no temperature"]}
    (other / "manifest.json").write_text(json.dumps(manifest))
    results = load(FORMAT_1_DIRECTORY, other)
    text = " ".join(build_findings(Analysis(results)))
    assert "differ in task.verify and" in text and "no temperature" in text
    simulated, live = build_plots(results)["accuracy_nodes"].axes
    assert simulated.get_facecolor() != live.get_facecolor()


def test_a_judged_task_has_no_curve_or_oracle_for_answers_that_were_not_graded(tmp_path):
    results = run_and_load(tmp_path, "model=sim limit=3 task=creative_writing strategy=bfs,dfs")
    assert set(Analysis(results).curves["kind"]) == {"run"}


@pytest.mark.filterwarnings("error::pandas.errors.PerformanceWarning")
def test_sweep_with_many_settings_emits_no_performance_warning(tmp_path, capsys):
    tasks, strategies = "game24,crosswords,creative_writing,sorting,qa", "io,beam,lats,got,lean,refine"
    results = run_and_load(tmp_path, f"model=sim limit=1 budget.nodes=2 task={tasks} strategy={strategies}")
    analysis = Analysis(results)
    contents = ReportContents(results, analysis, tmp_path, [], build_tables(analysis), [])
    write_explorer_data(contents, [], tmp_path)
    print_report(contents)
    metrics = capsys.readouterr().out.split("Task metrics: ")
    assert ["Letter," in part for part in metrics[1:]] == [False, True, False, False, False]


def test_best_of_k_mean_sample_score_is_unbiased_under_a_token_budget(tmp_path):
    results = run_and_load(
        tmp_path, "model=sim limit=10 strategy=cot,best_of_k strategy.samples=12 budget.tokens=100000"
    )
    assert results.summary["mean_sample_score"].nunique() == 1
