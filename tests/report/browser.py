"""Helpers for the browser tests of the HTML report."""

import runpy
from pathlib import Path

from playwright.sync_api import expect

from tot_bench.analysis.analysis import Analysis
from tot_bench.report.results import ReportContents, load
from tot_bench.report.tables import build_tables

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/screenshot_report.py"))
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}


def build_contents(*directories):
    """Build report contents without the figures and findings, which are slow."""
    analysis = Analysis(load(*directories))
    return ReportContents(analysis.results, analysis, directories[0], [], build_tables(analysis), [])


def wait_for_episode(page, episode, view="#main-view"):
    expect(page.locator(view)).to_have_attribute("data-showing", str(episode))


def open_episode(page, episode):
    page.click(f"#item-{episode}")
    wait_for_episode(page, episode)


def get_visible_nodes(page, selector=""):
    return set(page.eval_on_selector_all(f"[data-node]{selector}", "cards => cards.map(card => +card.dataset.node)"))


def get_listed_episodes(page):
    return page.eval_on_selector_all(".episode", "items => items.map(item => +item.id.slice(5))")


def get_first_episode(contents, query):
    episode = int(contents.results.episodes.query(query)["episode"].iloc[0])
    return episode, contents.results.nodes_of(episode), contents.results.calls_of(episode)


def download_file(page, control):
    with page.expect_download() as download:
        control.click()
    return Path(download.value.path()).read_bytes()


def is_inside(inner, outer):
    inner, outer = inner.bounding_box(), outer.bounding_box()
    spans = (("x", "width"), ("y", "height"))
    return all(
        outer[index] - 1 <= inner[index] and inner[index] + inner[size] <= outer[index] + outer[size] + 1
        for index, size in spans
    )


def get_marker_positions(page):
    """Return the center of each run's marker in the first chart, keyed by run name."""
    script = "marks => marks.map(m => [m.ariaLabel, m.transform.baseVal[0].matrix.e, m.transform.baseVal[0].matrix.f])"
    return {name: (x, y) for name, x, y in page.eval_on_selector_all(".canvas .run path", script)}
