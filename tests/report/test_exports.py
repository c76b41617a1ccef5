"""Tests for exported tables and figures: LaTeX, fonts, file names, sort order and styles by swept setting."""

import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load
from fontTools.ttLib import TTFont

from tot_bench.analysis.analysis import Analysis
from tot_bench.report import figures, glyphs
from tot_bench.report.formatting import Table, get_natural_sort_key, render_table_files, to_latex
from tot_bench.report.latex import escape_latex
from tot_bench.report.results import load
from tot_bench.report.setting_styles import choose_setting_styles
from tot_bench.report.tables import build_tables

PRIVATE_USE_CHARACTER = "\U0010abcd"  # no installed font has a glyph for it


def test_symbols_become_latex_commands_and_other_scripts_are_unchanged():
    assert escape_latex("β ≥ 0.5") == r"{\ensuremath{\beta}} {\ensuremath{\geq}} 0.5"
    assert escape_latex("T₀ cafe\u0301 难度") == r"T\textsubscript{0} café 难度"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_table_with_symbols_compiles_with_pdflatex(tmp_path):
    labels = [
        "β ≥ 0.5",
        "αγδεζηθικλμνξοπρςστυφχψω",
        "ΑΒΓΔΘΛΞΠΣΦΨΩ",
        "≤ ≠ ≈ ± × − → ∞ √ ∈ ≲ µ ° ℒ",
        "T₀ 10⁻³ é ß",
        "[1] 5%",
    ]
    frame = pd.DataFrame({"Δ": labels})
    # texlive-latex-base lacks booktabs and adjustbox, so the preamble defines their commands.
    preamble = r"\documentclass{article}\usepackage{amssymb}\newenvironment{adjustbox}[1]{}{}"
    preamble += r"\let\toprule\hline\let\midrule\hline\let\bottomrule\hline\tracinglostchars=3"
    table = to_latex(Table("by_β", "By β", "β ≥ 0.5.", frame, frame))
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{table}\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stdout.decode(errors="replace")


def test_numbers_sort_by_value_before_text():
    expected = ["-10", "-2", "1e-05", "0.25", "0.5", "2", "10", "(none)", "level 2", "level 10"]
    assert all(get_natural_sort_key(first) < get_natural_sort_key(second) for first, second in pairwise(expected))


def test_each_group_by_column_has_its_own_files_in_display_order(tmp_path):
    columns = {
        "难度": [0.5, 0.25, -1, 10],
        "类型": list("aabb"),
        "x" * 60 + "1": list("ccdd"),
        "x" * 60 + "2": list("eeff"),
    }
    questions = {"question": [f"What is {number} + 1?" for number in range(4)], "answer": range(1, 5)}
    pd.DataFrame(questions | columns).to_csv(tmp_path / "sums.csv", index=False)
    task = f"task=qa task.data={tmp_path}/sums.csv task.group_by=[{','.join(map(repr, columns))}]"
    results = run_and_load(tmp_path / "out", f"strategy=cot model=sim {task}")
    tables = {table.name: table for table in build_tables(Analysis(results)) if table.name.startswith("by_")}
    assert set(tables) == {"by_难度", "by_类型", "by_" + "x" * 57, "by_" + "x" * 57 + "_2"}
    table = tables["by_难度"]
    assert [float(header.removeprefix("难度=")) for header in table.frame.columns[1:]] == [-1, 0.25, 0.5, 10]
    assert list(map(float, table.data["value"])) == [-1, 0.25, 0.5, 10]
    files = render_table_files([table])
    for row in [list(table.frame.columns), *table.frame.to_numpy()]:
        assert f"| {' | '.join(row)} |" in files["by_难度.md"]
        assert " & ".join(map(escape_latex, row)) + r" \\" in files["by_难度.tex"]


@pytest.fixture
def render_main_figure(tmp_path, monkeypatch):
    """Return a function that renders a figure whose legend has `PRIVATE_USE_CHARACTER`."""
    results = load(copy_results(FORMAT_1_DIRECTORY, tmp_path / "run", label=f"β {PRIVATE_USE_CHARACTER}"))
    iter_plots = figures.iter_plots
    monkeypatch.setattr(figures, "iter_plots", lambda analysis: [next(iter_plots(analysis))])
    yield lambda: figures.render_figures(Analysis(results))[0]
    glyphs._find_font_family.cache_clear()
    glyphs._list_system_fonts.cache_clear()


def test_missing_glyph_is_reported_in_a_warning_and_the_caption(render_main_figure, monkeypatch):
    messages = []
    monkeypatch.setattr(figures.logger, "warning", lambda template, *values: messages.append(template % values))
    caption = render_main_figure().caption
    (message,) = messages
    assert "U+10ABCD" in message and "U+10ABCD" in caption and "β" not in message


def test_installed_font_supplies_a_missing_glyph(render_main_figure, tmp_path, monkeypatch):
    font = TTFont(Path(glyphs.__file__).parent / "font" / "FigureSans.ttf")
    subtable = type(font["cmap"].tables[0]).newSubtable(12)
    subtable.platformID, subtable.platEncID, subtable.language = 3, 10, 0
    subtable.cmap = {ord(PRIVATE_USE_CHARACTER): "A"}
    font["cmap"].tables = [subtable]
    font["name"].setName("Fallback Test", 1, 3, 1, 0x409)
    font["name"].removeNames(platformID=1)
    font.save(tmp_path / "fallback.ttf")
    (tmp_path / "corrupt.ttf").write_text("not a font")
    monkeypatch.setattr(glyphs.fontManager, "ttflist", list(glyphs.fontManager.ttflist))
    monkeypatch.setattr(glyphs, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    glyphs._list_system_fonts.cache_clear()
    figure = render_main_figure()
    assert "U+" not in figure.caption and b"LastResort" not in figure.pdf


def test_color_and_line_style_each_follow_a_setting_with_24_series(tmp_path):
    strategies, errors = ["bfs", "beam"], [0.3, 0.05, 0.1]
    sweep = f"strategy={','.join(strategies)} model.judge_error={','.join(map(str, errors))}"
    results = run_and_load(tmp_path, f"model=sim limit=1 {sweep} model.propose_error=0,0.1,0.2,0.3 budget.nodes=3,40")
    with figures.use_figure_style():
        plot = next(figures.iter_plots(Analysis(results)))
    assert results.summary["series"].nunique() == 24
    assert [axes.get_title("left") for axes in plot.axes] == strategies
    (legend,) = plot.figure.legends
    assert {text.get_text() for text in legend.get_texts()} == {
        *(f"model.judge_error={value}" for value in errors),
        *(f"model.propose_error={value}" for value in (0, 0.1, 0.2, 0.3)),
    }
    assert "Point labels: nodes." in legend.get_title().get_text()
    for axes in plot.axes:
        markers = {(line.get_color(), line.get_marker()) for line in axes.lines if line.get_zorder() == 4}
        assert len(markers) == 12 and {len(set(channel)) for channel in zip(*markers, strict=True)} == {3, 4}
        assert {"-", "--"} <= {line.get_linestyle() for line in axes.lines if line.get_zorder() == 3}
        assert {text.get_text() for text in axes.texts} == {"3", "40"}


def test_setting_with_more_values_than_line_styles_gets_the_colors():
    rows = [{"strategy": strategy, "size": str(size)} for strategy in ("bfs", "dfs") for size in range(12, 0, -1)]
    styles = choose_setting_styles(rows, ["strategy", "size"])
    assert list(styles.build_legend()) == [*(f"size={size}" for size in range(1, 13)), "bfs", "dfs"]
    assert len({(row["size"], styles.get_style(row).color) for row in rows}) == 12
    assert len({(row["strategy"], styles.get_style(row).dashes) for row in rows}) == 2
    assert len({(style.color, style.dashes) for style in map(styles.get_style, rows)}) == 24
    assert choose_setting_styles([{"size": str(size)} for size in range(15)], ["size"]) is None
