"""Browser tests that compare the HTML report with the result files."""

import math
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import combinations, cycle
from xml.etree import ElementTree

import pandas as pd
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load
from loopback import Loopback
from playwright.sync_api import expect
from report.browser import (
    LAPTOP,
    PHONE,
    build_contents,
    download_file,
    get_first_episode,
    get_listed_episodes,
    get_marker_positions,
    get_visible_nodes,
    is_inside,
    open_episode,
    wait_for_episode,
)

from tot_bench.cli import main
from tot_bench.config.sweep import wrap_literal
from tot_bench.core import UserError
from tot_bench.report import episode_chunks, writer
from tot_bench.report.formatting import Table
from tot_bench.scorers.function import FunctionScorer

MARKUP = '</script><!--<script>document.title="ran"</script><img src=x onerror="document.title=1"><b>{{ 7 }}&amp;'
LONG_ANSWER = " ".join(f"word{number}" for number in range(150))
SWEEP = "strategy=cot_sc,bfs,dfs model=sim limit=6 model.temperature=0.2 model.price={input:1,output:2}"
RUNS = {
    "graph": "task=sorting strategy=got model=sim limit=1",
    "huge": "strategy=bfs strategy.beam_width=1000 task.proposals=40 task.verify=false model=sim limit=1",
    "crosswords": "task=crosswords strategy=dfs budget.nodes=10 model=sim model.judge_error=0.4 limit=3",
}
RAW_SCORES = {0.25: "0.25", 7: "7", 8.5: "8.5", -120: "-120", -math.inf: "-∞"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    assert main(["-m", *SWEEP.split(), f"out={root / 'sweep'}"]) == 0
    for name, overrides in RUNS.items():
        run_and_load(root / name, overrides)
    questions = {"id": [MARKUP, "refused", "long"], "question": [MARKUP, "Refuse me", "Which river is longest?"]}
    pd.DataFrame(questions | {"answer": ["4", "4", LONG_ANSWER]}).to_csv(root / "questions.csv")
    with Loopback(
        lambda prompt, rng: f"<think>Hmm, {MARKUP}</think>{MARKUP} \ud83d\nAnswer: <i>4</i>",
        error=lambda number, body: 500 if "Refuse me" in str(body) else None,
    ) as server:
        model = f"model=openai model.name=test model.base_url={server.url} model.retries=0"
        run_and_load(root / "markup", f"{model} task=qa task.data={root / 'questions.csv'} strategy=cot")
    scores = cycle(RAW_SCORES)
    scorer = [wrap_literal("scorer", FunctionScorer(function=lambda *_: next(scores)))]
    run_and_load(root / "scored", "strategy=bfs strategy.beam_width=1 model=sim limit=1", {"scorer": scorer})
    runs = {name: build_contents(root / name) for name in ("sweep", *RUNS, "markup", "scored")}
    return runs | {"tasks": replace(build_contents(root / "graph", FORMAT_1_DIRECTORY), output_directory=root)}


# Chart


def test_chart_marker_positions_match_the_summary(runs, visit):
    page, summary = visit("sweep"), runs["sweep"].results.summary.set_index("name")
    for part in (".canvas svg", ".winners table", ".summary table"):
        expect(page.locator(part)).to_be_in_viewport()
    expect(page.locator(".unit option:checked")).to_have_text("tokens")
    units = {"tokens": "tokens", "completion tokens": "completion_tokens", "dollars": "cost_usd"}
    for words, unit in (units | {"nodes visited": "nodes_visited"}).items():
        page.select_option(".unit", words)
        for scale, usage in (("linear", summary[unit]), ("log", summary[unit].map(math.log))):
            page.select_option(".scale", scale)
            positions = pd.DataFrame(get_marker_positions(page), index=["x", "y"]).T
            assert positions["x"].corr(usage) == pytest.approx(1, abs=1e-4)
    assert positions["y"].corr(summary["score"]) == pytest.approx(-1, abs=1e-4)


def test_chart_tooltip_link_and_series_toggle(runs, visit):
    page, results = visit("sweep"), runs["sweep"].results
    bfs = results.summary.set_index("name").loc["bfs"]
    page.locator(".series button", has_text="cot_sc").first.click()
    assert set(get_marker_positions(page)) == {"cot_sc"}
    page.locator(".series button", has_text="bfs").click(modifiers=["Shift"])
    assert set(get_marker_positions(page)) == {"cot_sc", "bfs"}
    mark = page.locator(".canvas .run path[aria-label=bfs]")
    mark.hover(force=True)
    for text in (f"{100 * bfs['score']:.1f}%", f"{bfs['tokens']:,.0f} tokens", "strategy.beam_width=5"):
        expect(page.locator(".canvas [aria-label=tip]")).to_contain_text(text)
    mark.click(force=True)
    expect(page.locator("#config option:checked")).to_have_text("bfs")
    assert set(get_listed_episodes(page)) == set(results.episodes.query("strategy == 'bfs'")["episode"])
    expect(page.locator("#episodes")).to_be_in_viewport()


def test_each_task_has_its_own_section_and_format_1_still_makes_a_report(runs, visit):
    page = visit("tasks")
    assert page.locator(".benchmark h2").all_text_contents() == list(runs["tasks"].results.summary["group"].unique())
    expect(page.locator(".benchmark .canvas svg")).to_have_count(2)
    names = [part.locator(".summary td.name").all_text_contents() for part in page.locator(".benchmark").all()]
    assert names == [["got"], ["cot", "bfs"]]
    expect(page.locator("#run")).to_contain_text("did not record it")
    open_episode(page, 2)
    assert get_visible_nodes(page, ".submitted") == set(runs["tasks"].results.nodes_of(2).query("submitted")["node"])


# Self-contained page


def test_the_page_names_its_command_settings_and_versions(runs, visit):
    page, (manifest,) = visit("sweep"), runs["sweep"].results.manifests
    assert "model.temperature=0.2" in page.text_content("header .command")
    changed = page.text_content("#run .changed")
    assert "model.temperature=0.2" in changed and "beam_width" not in changed
    expect(page.locator("#run")).to_contain_text(f"pyarrow {manifest['versions']['pyarrow']}")
    assert "task.verify=false" in visit("huge").text_content("#run .changed")


def test_figures_and_tables_download(runs, visit):
    page, out = visit("sweep"), runs["sweep"].output_directory
    assert download_file(page, page.locator("#figures a").first) == (out / "figures/accuracy_tokens.pdf").read_bytes()
    assert page.locator("#figures a").count() == len(list(out.glob("figures/*.pdf")))
    assert page.locator("[data-file]").count() == 2 * (len(runs["sweep"].tables) + 1)  # winners appear twice
    words = set(ElementTree.fromstring(download_file(page, page.locator(".save"))).itertext())
    assert {"Tokens", "bfs", "game24 (simulated, perfect verifier)"} <= words


def test_home_directories_are_redacted(runs, visit, monkeypatch, tmp_path):
    home = runs["markup"].output_directory.parent
    directory = copy_results(runs["markup"].output_directory, home / "sent", error="No file /home/colleague/a.txt")
    monkeypatch.setenv("HOME", str(home))
    page = visit(build_contents(directory), "#episode=1")
    expect(page.locator("#main-view .notice")).to_contain_text("No file ~/a.txt")
    unpacked = page.evaluate("""() => Promise.all([...document.querySelectorAll("script[type^=app]")].map(block =>
        new Response(new Blob([Uint8Array.from(atob(block.textContent), c => c.charCodeAt(0))])
            .stream().pipeThrough(new DecompressionStream("gzip"))).text()))""")
    everything = " ".join([page.content(), *unpacked])
    assert "~/questions.csv" in everything and str(home) not in everything and "colleague" not in everything


def test_markup_from_models_and_users_stays_text(runs, visit):
    table = Table("t", MARKUP, MARKUP, pd.DataFrame({MARKUP: [MARKUP]}), pd.DataFrame({"a": [1]}))
    labelled = build_contents(
        copy_results(
            runs["markup"].output_directory, runs["markup"].output_directory.with_name("labelled"), label=MARKUP
        )
    )
    page = visit(replace(labelled, findings=[f"{MARKUP} \udc80"], tables=[table]), "#episode=0")
    page.click("[data-node='1']")
    assert page.text_content(".detail .completion") == f"{MARKUP} \\ud83d\nAnswer: <i>4</i>"
    for selector in (
        "#findings li",
        "th",
        "td",
        "#item-0",
        ".heading",
        "[data-node='0']",
        ".prompt",
        ".reasoning",
        ".series",
    ):
        assert MARKUP in page.text_content(selector)
    assert page.locator("img[src=x], main i, .detail b").count() == 0
    assert page.title() == "qa · tot-bench"


def test_content_security_policy_blocks_injected_scripts(visit):
    page = visit("graph")
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'document.title = 1'}))")
    assert page.title() == "sorting · tot-bench"
    assert "Content Security Policy" in page.browser_errors.pop()


def test_tables_sort_numerically_with_blanks_last(runs, visit):
    frame = pd.DataFrame({"name": ["b=10", "b=2", "b=1", "b=3"], "gain": ["1,200 (9 to 10)", "–", "−3.5%", "$90"]})
    page = visit(replace(runs["graph"], tables=[Table("summary", "Title", "", frame, frame)]))
    for column, order in [("gain", [10, 3, 1, 2]), ("gain", [1, 3, 10, 2]), ("name", [1, 2, 3, 10])]:
        page.locator("th button", has_text=column).click()
        assert page.locator("td.name").all_text_contents() == [f"b={width}" for width in order]


# Navigation from tables to episodes


def test_every_cause_and_step_leads_to_its_episodes(runs, visit):
    page, contents = visit("sweep"), runs["sweep"]
    failures = contents.analysis.diagnosis.failures[["cause", "step"]].join(
        contents.results.episodes.set_index("episode")["name"]
    )
    page.click("#table-failure_steps summary")
    for table, column, heading, counted in (
        ("failures", "cause", str.capitalize, failures),
        ("failure_steps", "step", "Step {:.0f}".format, failures.query("name != 'cot_sc'")),  # it counts samples
    ):
        headings = page.locator(f"#table-{table} th").all_text_contents()
        for (name, value), rows in counted.groupby(["name", column]):
            row = page.locator(f"#table-{table} tr", has=page.get_by_text(name, exact=True))
            row.locator("td").nth(headings.index(heading(value))).locator("a").click()
            wait_for_episode(page, rows.index[0])
            assert get_listed_episodes(page) == list(rows.index)
    assert page.locator(".episode .failure").first.text_content() == f"{rows['cause'].iloc[0]}, at step {value:.0f}"


def test_filters_and_search(runs, visit):
    page, episodes = visit("sweep"), runs["sweep"].results.episodes
    page.select_option("#outcome", "solved")
    page.select_option("#config", label="bfs")
    assert set(get_listed_episodes(page)) == set(episodes.query("strategy == 'bfs' and solved")["episode"])
    page.select_option("#outcome", "")
    page.fill("#search", "3,6,6,13")
    expect(page.locator(".episode small")).to_have_text(["#1"])  # the first search loads the questions
    page.fill("#search", "16")
    assert get_listed_episodes(page) == [16]
    page = visit("markup")
    page.fill("#search", "RIVER is")
    expect(page.locator(".episode small")).to_have_text(["#2"])
    expect(page.locator("#item-2")).to_contain_text("Which river is longest?")


def test_two_searches_of_one_example_open_side_by_side(runs, visit):
    page = visit("sweep", "#episode=1")
    assert page.eval_on_selector_all("#versus option", "options => options.map(o => o.value)") == ["", "0", "2"]
    page.select_option("#versus", "2")
    wait_for_episode(page, 2, "#other-view")
    left, right = (page.locator(f"{view} .viewport").bounding_box() for view in ("#main-view", "#other-view"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"] and left["width"] > 400
    path = page.eval_on_selector_all("#other-view [data-node].submitted", "cards => cards.map(c => +c.dataset.node)")
    assert path == runs["sweep"].results.nodes_of(2).query("submitted")["node"].tolist()
    open_episode(page, 4)
    wait_for_episode(page, 5, "#other-view")
    page.reload()
    wait_for_episode(page, 4)
    wait_for_episode(page, 5, "#other-view")


def test_links_history_and_an_episode_that_does_not_exist(visit):
    page = visit("sweep", "#episode=4")
    open_episode(page, 5)
    page.click("#copy-link")
    expect(page.locator("#copy-link")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith(f"{page.url}&node=")
    page.go_back()
    wait_for_episode(page, 4)
    page.go_forward()
    wait_for_episode(page, 5)
    press = "(node, altKey) => node.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowLeft', altKey, bubbles: true, cancelable: true}))"  # noqa: E501
    assert [page.eval_on_selector("[data-node][aria-current]", press, alt) for alt in (True, False)] == [True, False]
    expect(visit("sweep", "#episode=999").locator("#main-view")).to_contain_text("There is no episode 999")


def test_unknown_episode_is_rejected(runs, tmp_path):
    with pytest.raises(UserError, match="no episode 18"):
        writer.write_report([runs["sweep"].output_directory], tmp_path, [18])


def test_oversized_episode_has_its_longest_texts_truncated(runs, visit, monkeypatch):
    monkeypatch.setattr(episode_chunks, "_MIN_TRUNCATED_LENGTH", 100)
    monkeypatch.setattr(episode_chunks, "MAX_CHUNK_CHARACTERS", 5_000)
    page = visit(runs["sweep"], "#episode=1")
    page.click("[data-node='0']")
    start, end = re.split(r"\n\[… \d+ characters omitted …\]\n", page.text_content(".prompt"))
    full_prompt = runs["sweep"].results.calls_of(1)["prompt"][0]
    assert full_prompt.startswith(start) and full_prompt.endswith(end) and len(start) == len(end) == 50


# The explorer


def test_node_shows_its_generation_and_evaluation_calls(runs, visit):
    episode, nodes, calls = get_first_episode(runs["sweep"], "strategy == 'dfs'")
    page = visit("sweep", f"#episode={episode}")
    node = nodes.query("submitted and depth == 1").iloc[0]
    page.click(f"[data-node='{node['node']}']")
    node_calls = calls.iloc[node["calls"]]
    assert page.locator(".detail .completion").all_text_contents() == node_calls["replies"].explode().tolist()
    assert page.locator(".detail .prompt").all_text_contents() == node_calls["prompt"].tolist()
    expect(page.locator(".call h4")).to_contain_text(
        ["Generated this node", "Evaluated this node", "Expanded this node"]
    )
    expect(page.locator("#main-view .heading")).to_contain_text("simulated")


def test_raw_scores_are_shown_even_if_infinite(runs, visit):
    page = visit("scored", "#episode=0")
    nodes = (
        pd.read_parquet(runs["scored"].output_directory / "nodes.parquet").dropna(subset="raw_score").set_index("node")
    )
    page.check("#main-view .every-node")
    for raw, text in RAW_SCORES.items():
        card = page.locator(f"[data-node='{nodes['raw_score'].eq(raw).idxmax()}']")
        expect(card.locator(".score")).to_have_text(text)
    card.click()
    expect(page.locator("#main-view .detail")).to_contain_text("(by the scorer)")


def test_vote_counts_are_shown_and_each_sample_shows_its_completion(runs, visit):
    episode, nodes, calls = get_first_episode(runs["sweep"], "strategy == 'cot_sc'")
    page = visit("sweep", f"#episode={episode}")
    votes = nodes["answer_group"][1:].value_counts(dropna=False)
    assert list(map(int, page.locator(".vote-counts .votes").all_text_contents())) == votes.tolist()
    expect(page.locator(".vote-counts .submitted .answer")).to_have_text(nodes.query("submitted")["answer"].iloc[-1])
    page.locator(".vote-counts button").last.click()
    (node,) = get_visible_nodes(page, "[aria-current]")
    assert page.locator(".detail .completion:visible").all_text_contents() == [calls["replies"][0][node - 1]]


def test_the_marks_on_a_tree_agree_with_the_stored_nodes(runs, visit):
    episode, nodes, _ = get_first_episode(runs["sweep"], "strategy == 'bfs' and solved")
    page = visit("sweep", f"#episode={episode}")
    assert set(nodes.query("submitted")["node"]) < get_visible_nodes(page) < set(nodes["node"])
    page.check("#main-view .every-node")
    for selector, query in {
        ".submitted": "submitted",
        ".pruned": "pruned and not submitted",
        ":has(.solvable)": "solvable == True and not finished",
        ":has(.correct)": "oracle_solved == True",
    }.items():
        assert get_visible_nodes(page, selector) == set(nodes.query(query)["node"]) != set()
    scores = page.locator("[data-node] .score").all_text_contents()
    assert list(map(float, scores)) == pytest.approx(nodes["score"].dropna().tolist(), abs=0.0051)
    for depth, node in enumerate(nodes.query("submitted")["node"][1:], 1):
        label, card = page.locator(".steps span", has_text=f"Step {depth}"), page.locator(f"[data-node='{node}']")
        centers = [box["x"] + box["width"] / 2 for box in (label.bounding_box(), card.bounding_box())]
        assert centers[0] == pytest.approx(centers[1], abs=2)


@pytest.mark.parametrize(("name", "strategy"), [("graph", "got"), ("sweep", "bfs"), ("crosswords", "dfs")])
def test_every_parent_has_an_edge_and_no_boxes_overlap(runs, visit, name, strategy):
    episode, nodes, _ = get_first_episode(runs[name], f"strategy == '{strategy}'")
    page = visit(name, f"#episode={episode}")
    page.check("#main-view .every-node")
    assert page.locator(".edges path").count() == nodes["parents"].map(len).sum()
    boxes = page.eval_on_selector_all("[data-node]", "cards => cards.map(c => c.getBoundingClientRect().toJSON())")
    for a, b in combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    for box, parents in zip(boxes, nodes["parents"], strict=True):
        assert all(boxes[parent]["right"] < box["left"] for parent in parents)


def test_a_merge_names_its_operation_and_highlights_its_parents(runs, visit):
    page, nodes = visit("graph"), runs["graph"].results.nodes
    merge = nodes[nodes["submitted"] & (nodes["parents"].map(len) == 2)].iloc[0]
    card = page.locator(f"[data-node='{merge['node']}']")
    expect(card).to_contain_text("aggregate of 2")
    card.click()
    assert get_visible_nodes(page, ".merged") == set(merge["parents"])
    page.locator(".detail .link").first.click()
    assert (
        get_visible_nodes(page, "[aria-current]") == {merge["parents"][0]}
        and get_visible_nodes(page, ".merged") == set()
    )


def test_a_crossword_state_is_a_board_with_its_newest_word_and_a_verdict_beside_each_clue(runs, visit):
    episode, nodes, calls = get_first_episode(runs["crosswords"], "episode == 0")
    node = nodes.query("verdicts > 0 and depth >= 3").iloc[0]
    page = visit("crosswords", f"#episode={episode}")
    page.check("#main-view .every-node")
    page.click(f"[data-node='{node['node']}']")
    cells = page.locator(".detail .board .row > *").all_text_contents()
    assert "".join(cells).replace(" ", "_") == node["answer"].replace(" ", "") and len(cells) == 25
    assert "".join(page.locator(".detail mark").all_text_contents()) == node["thought"].split()[1]
    rows = page.eval_on_selector_all(
        ".state tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    judged = calls.iloc[node["calls"]].query("kind == 'value'")
    assert len(rows) == 10 and sum(bool(verdict) for *_, verdict in rows) == len(judged) > 0
    for prompt, replies in zip(judged["prompt"], judged["replies"], strict=True):
        (verdict,) = [verdict for _, _, clue, verdict in rows if clue in prompt]
        assert verdict.split()[0].strip(",") in " ".join(replies).lower()


def test_failure_node_is_visible_and_marked_until_the_oracle_is_hidden(runs, visit):
    page, failures = visit("crosswords"), runs["crosswords"].analysis.diagnosis.failures
    assert len(failures) > 1
    for episode, node in failures["node"].items():
        open_episode(page, episode)
        assert get_visible_nodes(page, ".blamed") == {node}
        assert is_inside(page.locator(".blamed"), page.locator("#main-view .viewport"))
    oracle_texts = (
        "unsolved",
        "Reference",
        "Grade",
        "Failure cause",
        "failed here",
        "solvable",
        failures["cause"][episode],
    )
    words = lambda: " ".join(page.locator("#picker #episodes, #versus, #main-view").all_inner_texts())  # noqa: E731
    assert all(word in words() for word in oracle_texts)
    page.uncheck("#oracle")
    expect(page.locator("#main-view [data-node][aria-current]")).to_have_class(re.compile("submitted"))
    assert not [word for word in oracle_texts if word in words()]
    expect(
        page.locator(":is(#main-view .solvable, #main-view .correct, .status-icon, #outcome):visible")
    ).to_have_count(0)


def test_slider_and_panel_stay_synchronized_and_clamp(runs, visit):
    episode, nodes, _ = get_first_episode(runs["sweep"], "strategy == 'dfs' and nodes_visited > 12")
    page = visit("sweep", f"#episode={episode}")
    view = page.locator("#main-view")
    view.locator(".slider").press("Home")
    view.locator(".back").click(force=True)
    assert get_visible_nodes(page, ":not(.later)") == {0}
    for step in range(1, 7):
        view.locator(".slider").press("ArrowRight")
        (node,) = nodes.query(f"visit == {step}")["node"]
        assert get_visible_nodes(page, "[aria-current]") == {node}
        assert get_visible_nodes(page, ":not(.later)") == {0, *nodes.query(f"visit <= {step}")["node"]}
        assert f"Node {node}" in page.text_content(".detail h3") and f"Visit {step} of" in page.text_content(
            ".step-text"
        )
    earlier = nodes.query("visit == 2").iloc[0]
    page.click(f"[data-node='{earlier['node']}']")
    expect(view.locator(".slider")).to_have_value("2")
    expect(view.locator(".best")).to_contain_text(nodes["thought"][earlier["leader"]])
    view.locator(".slider").press("End")
    view.locator(".forward").click(force=True)
    expect(view.locator(".step-text")).to_contain_text("Result")
    assert get_visible_nodes(page, ".later") == set()


def test_the_keyboard_moves_through_episodes_and_nodes(runs, visit):
    page = visit("sweep", "#episode=0")
    page.check("#main-view .every-node")
    page.locator("#search").press("Tab")
    page.keyboard.press("ArrowDown")
    wait_for_episode(page, 1)
    page.locator("#main-view .forward").press("Tab")
    path = runs["sweep"].results.nodes_of(1).query("submitted")["node"].tolist()
    for node in reversed(path):
        assert get_visible_nodes(page, ":focus") == get_visible_nodes(page, "[aria-current]") == {node}
        page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowDown")
    assert get_visible_nodes(page, ":focus") == {path[1] + 1}


def test_large_tree_opens_collapsed_and_expands(runs, visit):
    size, page = len(runs["huge"].results.nodes), visit("huge")
    collapsed = get_visible_nodes(page)
    assert len(collapsed) < 40 and size > 1000
    page.locator(".stub").first.click()
    assert get_visible_nodes(page) > collapsed
    page.check("#main-view .every-node")
    assert len(get_visible_nodes(page)) == size


def test_reasoning_and_a_long_reference_unfold_and_a_failed_request_shows_its_error(runs, visit):
    page = visit("markup", "#episode=2")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.locator(".reasoning")).to_be_visible()
    page.click(".heading .oracle summary")
    reference = page.locator(".heading .oracle pre")
    assert reference.inner_text() == LONG_ANSWER and is_inside(reference, page.locator("#main-view .heading"))
    page.select_option("#outcome", "error")
    open_episode(page, 1)
    expect(page.locator("#main-view .notice")).to_contain_text(runs["markup"].results.episodes["error"][1])


def test_an_ungraded_episode_is_no_error_and_is_found_as_solved(visit, tmp_path):
    page = visit(
        build_contents(
            copy_results(FORMAT_1_DIRECTORY, tmp_path / "run", score=None, solved=[True, True, None, False, None, None])
        )
    )
    sign = "item => getComputedStyle(item.firstChild, '::before').content"
    assert set(page.eval_on_selector_all(".episode", f"items => items.map({sign})")) == {'"✓"', '"✕"', '"•"'}
    for outcome, number in (("solved", 2), ("unsolved", 1), ("ungraded", 6)):
        page.select_option("#outcome", outcome)
        assert len(get_listed_episodes(page)) == number


# Print and mobile layout


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_page_has_no_horizontal_overflow(runs, visit, size):
    for name, link in (("crosswords", "#episode=0"), ("markup", "#episode=2"), ("sweep", "#episode=1&versus=0")):
        page = visit(name, link, size)
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        page.locator("#main-view .back").click()
        best = page.locator("#main-view .best")
        assert is_inside(best, page.locator("#main-view")) and best.evaluate(
            "best => best.scrollWidth <= best.clientWidth"
        )
    page.eval_on_selector(".summary .scrolls", "pane => pane.scrollLeft = 1000")
    assert is_inside(page.locator(".summary td.name").first, page.locator(".summary .scrolls"))


def test_a_dark_theme_is_followed(visit):
    page = visit("graph")
    lightness = "name => getComputedStyle(document.documentElement)[name].match(/\\d+/)[0] / 255"
    for scheme, background in (("dark", 0), ("light", 1)):
        page.emulate_media(color_scheme=scheme)
        assert [round(page.evaluate(lightness, name)) for name in ("backgroundColor", "color")] == [
            background,
            1 - background,
        ]


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext, from poppler-utils")
def test_every_cell_of_every_table_prints_on_a4(runs, visit, tmp_path):
    wide = pd.DataFrame(
        {"Configuration": ["bfs"]} | {f"Column {index}": [f"{index}.5 [10.0, 9{index}.0]"] for index in range(24)}
    )
    tables = [*runs["sweep"].tables, Table("wide", "Wide", "", wide, wide)]
    visit(replace(runs["sweep"], tables=tables)).pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "report.pdf", "-"], text=True)
    printed = "".join(text.split())
    for table in tables:
        frame = table.frame.loc[:, ~table.frame.isin(["", "–"]).all()]
        assert [word for word in " ".join([*frame, *frame.to_numpy().flat]).split() if word not in printed] == []
    assert "Accuracy, %\n" in text and "Compare with" not in text
