"""Browser tests of large studies, links, votes, the legend, provenance and table downloads."""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from analysis.runs import copy_results, run_and_load
from loopback import Loopback
from playwright.sync_api import expect
from report.browser import (
    PHONE,
    build_contents,
    download_file,
    get_first_episode,
    get_listed_episodes,
    get_visible_nodes,
    is_inside,
    open_episode,
    wait_for_episode,
)

from tot_bench.report import __main__ as report_command
from tot_bench.report import episode_chunks, explorer, writer
from tot_bench.report.formatting import Table
from tot_bench.tasks.crosswords.replay import RECONSTRUCTED

FILLER = "This sentence only makes the question longer. " * 10
LONG_REASONING = "First I consider one more case. " * 100
GRID = "strategy=bfs,dfs,cot model=sim model.judge_error=0.1,0.2,0.4 budget.nodes=5,20 limit=2"
RUNS = {
    "votes": "strategy=dvts,quorum,race,self_aggregation task.verify=false model=sim limit=1",
    "graph": "task=sorting strategy=got model=sim limit=1",
    "samples": "strategy=cot_sc,bfs model=sim limit=4",
    "grown": "strategy=io,bfs model=sim limit=2 seed=1,0",
    "widths": "strategy=bfs strategy.beam_width=1,5 model=sim limit=1 seed=3,4",
    "grid": GRID,
    "tasks": "task=game24,sorting strategy=io,cot model=sim limit=2",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, overrides in RUNS.items():
        run_and_load(root / name, overrides)
    questions = [
        f"Question about {topic}. {FILLER} Name the {noun}." for topic, noun in [("rivers", "delta"), ("hills", "peak")]
    ]
    pd.DataFrame({"question": questions, "answer": ["Nile", "Etna"]}).to_csv(root / "questions.csv", index=False)
    with Loopback(lambda prompt, rng: f"{LONG_REASONING}\nAnswer: Etna") as server:
        model = f"model=openai model.name=test model.base_url={server.url}"
        run_and_load(root / "long", f"{model} task=qa task.data={root / 'questions.csv'} strategy=cot,io")
    return {name: build_contents(root / name) for name in (*RUNS, "long")}


@pytest.fixture
def small_chunks(monkeypatch):
    """Put each episode in its own chunk file."""
    monkeypatch.setattr(episode_chunks, "CHUNK_BYTES", 2)
    monkeypatch.setattr(explorer, "MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr(writer, "render_figures", lambda analysis: [])


def replace_nodes(contents, directory, **columns):
    """Return the contents of a copy of a run, with `columns` assigned in its node table."""
    shutil.copytree(contents.output_directory, directory)
    pd.read_parquet(directory / "nodes.parquet").assign(**columns).to_parquet(directory / "nodes.parquet")
    return build_contents(directory)


def test_every_episode_opens_from_the_chunk_directory(runs, visit, small_chunks, tmp_path):
    page, results = visit(runs["samples"]), runs["samples"].results
    assert len(list(tmp_path.glob("report_episodes/*.js"))) == len(results.episodes) == 8
    for episode in results.episodes["episode"]:
        open_episode(page, episode)
        assert get_visible_nodes(page, ".submitted") == set(results.nodes_of(episode).query("submitted")["node"])


def test_without_the_directory_an_episode_shows_its_texts_and_a_command_that_embeds_it(
    runs, visit, small_chunks, tmp_path
):
    directory = shutil.copytree(runs["long"].output_directory, tmp_path / "a run")
    page = visit(build_contents(directory))
    shutil.rmtree(tmp_path / "report_episodes")
    open_episode(page, 1)
    expect(page.locator("#main-view .question")).to_contain_text("Name the delta.")
    expect(page.locator("#main-view .heading dd")).to_contain_text(["Etna", "Nile"])
    assert "ERR_FILE_NOT_FOUND" in page.browser_errors.pop()
    command = shlex.split(page.text_content(".notice .command"))
    assert report_command.main(command[3:]) == report_command.main([str(directory), "--episode", "2"]) == 0
    assert len(list(directory.glob("report_episodes/*"))) == 2  # the second report deleted the chunk of episode 2
    shutil.rmtree(directory / "report_episodes")
    page.goto((directory / "report.html").as_uri())
    wait_for_episode(page, 2)
    open_episode(page, 1)
    assert get_visible_nodes(page) == {0, 1}


def test_search_matches_all_words_in_any_order_over_the_whole_question(visit):
    page = visit("long")
    for query, expected in {"peak HILLS": [2, 3], "peak rivers": [], "delta sentence": [0, 1]}.items():
        page.fill("#search", query)
        expect(page.locator(".episode small")).to_have_text([f"#{episode}" for episode in expected])


def test_disagreement_filter_lists_different_grades_and_opens_both(runs, visit):
    page, episodes = visit("samples"), runs["samples"].results.episodes
    table = episodes.pivot(index="example_id", columns="name", values=["score", "episode"])
    different = table["episode"][table["score", "bfs"] != table["score", "cot_sc"]].astype(int)
    assert 0 < len(different) < len(table)
    page.select_option("#config", label="bfs")
    page.select_option("#disagrees", label="Disagrees with cot_sc")
    assert sorted(get_listed_episodes(page)) == sorted(different["bfs"])
    open_episode(page, different["bfs"].iloc[0])
    wait_for_episode(page, different["cot_sc"].iloc[0], "#other-view")


def test_link_opens_the_same_episode_and_node_in_a_grown_study(runs, visit):
    page = visit("samples", "#episode=3")
    node = max(get_visible_nodes(page, ":not([aria-current])"))
    page.click(f"[data-node='{node}']")
    example = runs["samples"].results.episodes.set_index("episode")["example_id"][3]
    episode, _, _ = get_first_episode(runs["grown"], f"name == 'bfs' and seed == 0 and example_id == '{example}'")
    page = visit("grown", page.evaluate("location.hash"))
    wait_for_episode(page, episode)
    assert episode != 3 and get_visible_nodes(page, "[aria-current]") == {node}


def test_back_restores_the_episode_after_a_section_link(visit):
    page = visit("samples", "#episode=2")
    page.click("nav a[href='#explorer']")
    open_episode(page, 5)
    page.go_back()
    wait_for_episode(page, 2)


def test_step_link_of_a_sampling_strategy_opens_a_sample_that_failed_there(runs, visit):
    page, results = visit("samples"), runs["samples"].results
    failed = results.nodes.query("operation == 'cot' and oracle_solved != True").fillna({"dead_step": 0})
    page.click("#table-failure_steps summary")
    links = page.locator("#table-failure_steps tr", has_text="cot_sc").locator("a[href*=step]").all()
    assert len(links) == failed["dead_step"].nunique() > 1
    for link in links:
        samples = failed[failed["dead_step"] == int(link.get_attribute("href").rpartition("=")[2])]
        page.eval_on_selector("#main-view", "view => delete view.dataset.showing")
        link.click()
        episode = int(page.wait_for_selector("#main-view[data-showing]").get_attribute("data-showing"))
        assert set(get_listed_episodes(page)) == set(samples["episode"])
        assert get_visible_nodes(page, "[aria-current]") <= set(samples.query(f"episode == {episode}")["node"])
    expect(visit("samples", "#step=1&outcome=solved&search=absent").locator("#main-view")).to_contain_text(
        "No episode matches"
    )


@pytest.mark.parametrize(("name", "strategy"), [("votes", "dvts"), ("graph", "got")])
def test_node_shows_only_the_completion_that_generated_it(runs, visit, name, strategy):
    episode, nodes, calls = get_first_episode(runs[name], f"strategy == '{strategy}'")
    page = visit(name, f"#episode={episode}")
    page.check("#main-view .every-node")
    for node in nodes.query("node > 0 and operation != 'split'").head(6).itertuples():
        page.click(f"[data-node='{node.node}']")
        (text,) = page.locator(".call").first.locator(".completion:visible").all_text_contents()
        assert text == calls["replies"][node.calls[0]][int(node.completion_index)] and node.thought in text


@pytest.mark.parametrize("strategy", ["dvts", "quorum"])
def test_vote_counts_show_the_weights_that_chose_the_answer(runs, visit, strategy):
    episode, nodes, _ = get_first_episode(runs["votes"], f"strategy == '{strategy}'")
    page = visit("votes", f"#episode={episode}", PHONE)
    totals = nodes.groupby("answer_group")["vote_weight"].sum().sort_values(ascending=False)
    weights = page.locator(".vote-counts .weight").all_text_contents()
    assert list(map(float, weights)) == pytest.approx(totals.tolist(), abs=1e-3)
    expect(page.locator(".vote-counts button").first).to_have_class("submitted")
    assert page.eval_on_selector_all(".vote-counts .answer", "all => all.every(a => a.scrollWidth <= a.clientWidth)")


def test_cancelled_samples_and_custom_prompts_are_shown(runs, visit):
    episode, _, calls = get_first_episode(runs["votes"], "strategy == 'race'")
    page = visit("votes", f"#episode={episode}&node=0")
    assert (
        page.locator(".call h4", has_text="Cancelled sample").count()
        == calls["finishes"].explode().eq("cancelled").sum()
        > 0
    )
    episode, nodes, calls = get_first_episode(runs["votes"], "strategy == 'self_aggregation'")
    node = nodes.query("operation == 'aggregate'").iloc[0]
    page = visit("votes", f"#episode={episode}&node={node['node']}")
    assert page.text_content(".detail .prompt") == calls["prompt"][node["calls"][0]]
    assert get_visible_nodes(page, ".merged") == set(node["parents"])


def test_named_model_program_and_tests_are_shown(runs, visit, tmp_path):
    code, tests = (
        "def f(x):\n    return x",
        [["passed", "assert f(1) == 1", ""], ["failed", "assert f(1) == 2", "got 1"]],
    )
    drawing = json.dumps({"grid": [], "marked": [], "table": tests, "code": code})
    page = visit(replace_nodes(runs["long"], tmp_path / "run", drawing=drawing, model="large"), "#episode=0")
    assert page.inner_text(".detail .code") == code
    assert page.locator(".tests td").all_text_contents() == [*tests[0], *tests[1]]
    expect(page.locator("[data-node='1']")).to_contain_text("large")


def test_reconstructed_completions_are_marked(runs, visit, tmp_path):
    directory = copy_results(runs["long"].output_directory, tmp_path / "run", source="replayed")
    calls = pd.read_parquet(directory / "calls.parquet")
    calls.assign(replies=[[f"{RECONSTRUCTED}\nsure"]] * len(calls)).to_parquet(directory / "calls.parquet")
    page = visit(build_contents(directory), "#episode=0")
    expect(page.locator(".detail .source-warning")).to_contain_text("not the model's own")
    expect(page.locator(".call .warning")).to_have_text("reconstructed")


def test_long_text_gets_a_wide_resizable_panel_with_the_answer_first(visit):
    page = visit("long", "#episode=0")
    detail = page.locator("#main-view .detail")
    width = detail.bounding_box()["width"]
    assert width > 550
    expect(detail.locator("> :nth-child(2)")).to_have_text("AnswerEtna")
    page.locator("#main-view .splitter").drag_to(page.locator("#main-view .back"))
    assert detail.bounding_box()["width"] > width + 200
    page = visit("long", "#episode=0&versus=1")
    wait_for_episode(page, 1, "#other-view")
    for pane in page.locator(".detail, .viewport").all():
        expect(pane).to_be_in_viewport(ratio=0.99)


def test_color_and_line_style_follow_swept_settings_and_a_click_isolates(visit):
    page = visit("grid")

    def get_line_styles():
        script = "all => all.map(p => [p.ariaLabel, getComputedStyle(p).stroke, getComputedStyle(p).strokeDasharray])"
        lines = pd.DataFrame(page.eval_on_selector_all(".series-line path", script), columns=["name", "color", "dash"])
        return lines.join(lines["name"].str.extract(r"^(?P<strategy>\w+) judge_error=(?P<error>[\d.]+)$")).dropna()

    def is_one_to_one(*columns):
        pairs = get_line_styles()[list(columns)].drop_duplicates()
        return len(pairs) > 1 and (pairs.nunique() == len(pairs)).all()

    assert is_one_to_one("strategy", "color") and is_one_to_one("error", "dash")
    page.locator(".series select").first.select_option("model.judge_error")
    assert is_one_to_one("error", "color") and is_one_to_one("strategy", "dash")
    key = set(ElementTree.fromstring(download_file(page, page.locator(".save"))).itertext())
    assert {"strategy=bfs", "model.judge_error=0.4"} <= key and "95% confidence" in " ".join(key)
    page.click(".series summary")
    page.get_by_role("button", name="bfs judge_error=0.2", exact=True).click()
    assert set(get_line_styles()["name"]) == {"bfs judge_error=0.2"}
    assert sorted(page.locator(".point-label").all_text_contents()) == ["nodes=20", "nodes=5"]


def test_chart_shows_the_chance_level_and_rings_the_winners(runs, visit, tmp_path):
    page = visit(build_contents(copy_results(runs["long"].output_directory, tmp_path / "run", chance_score=0.25)))
    expect(page.locator(".canvas text", has_text="chance")).to_be_visible()
    assert page.locator(".canvas .winner circle").count() > 0


def test_provenance_lists_each_job_with_seeds_limit_and_swept_defaults(visit):
    jobs = [text.split() for text in visit("widths").locator("#run .changed").all_text_contents()]
    shared = ["task=game24", "strategy=bfs", "model=sim", "seed=3,4", "limit=1"]
    assert jobs == [[*shared, "strategy.beam_width=1"], [*shared, "strategy.beam_width=5"]]


def test_download_equals_the_table_above_its_button(visit):
    page = visit("tasks")
    parts = page.locator(".benchmark .table-part").all()
    assert len(parts) == 4
    for part in parts:
        for _ in range(2):
            part.locator("th button").first.click()
        cells = part.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")
        assert list(csv.reader(io.StringIO(download_file(page, part.get_by_text("CSV")).decode()))) == cells
    latex = download_file(page, part.get_by_text("LaTeX")).decode()
    assert re.findall(r"^(\w+) & ", latex, re.MULTILINE) == [row[0] for row in cells] and "game24" not in latex


def test_hidden_rows_and_columns_have_a_cue_and_significance_stays_visible(visit):
    page = visit("grid", size={"width": 360, "height": 600})
    expect(page.locator(".summary .overflow-cue")).to_contain_text(re.compile(r"\d+ more rows.*more columns.*Nodes"))
    page.eval_on_selector(".summary .scrolls", "pane => pane.scrollTo(9999, 9999)")
    expect(page.locator(".summary .overflow-cue")).to_have_text("")
    page.click("#table-comparisons summary")
    assert is_inside(
        page.locator("#table-comparisons td.significance").first, page.locator("#table-comparisons .scrolls")
    )


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext, from poppler-utils")
def test_continued_table_repeats_its_header_in_print(runs, visit, tmp_path):
    frame = pd.DataFrame({"Repeated": [f"row{index}" for index in range(150)]})
    visit(replace(runs["graph"], tables=[Table("long", "Long", "", frame, frame)])).pdf(path=tmp_path / "report.pdf")
    pages = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], text=True).split("\f")
    has_header = ["Repeated" in text for text in pages if re.search(r"row\d", text)]
    assert len(has_header) > 1 and all(has_header)
