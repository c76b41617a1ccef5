"""Browser fixtures. A module that uses them defines `runs`, a mapping of names to `ReportContents`."""

import re

import pytest
from playwright.sync_api import expect
from report.browser import LAPTOP, SCRIPT

from tot_bench.report.page import write_html_page


def is_report_file(url):
    return re.fullmatch(r"file:.*/(report\.html|report_episodes/\w+\.js)(#.*)?", url)


@pytest.fixture(scope="module")
def browser_page(runs):  # after the runs: Playwright's event loop blocks starting another
    if not SCRIPT["CHROMIUM"]:
        pytest.skip(SCRIPT["NO_BROWSER"])
    with SCRIPT["launch_chromium"]() as browser:
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        expect.set_options(timeout=30_000)
        page.browser_errors = []
        page.on("console", lambda message: page.browser_errors.append(message.text))
        page.on("pageerror", lambda error: page.browser_errors.append(error))
        page.on("request", lambda request: is_report_file(request.url) or page.browser_errors.append(request.url))
        yield page


@pytest.fixture
def visit(browser_page, runs, tmp_path):
    """Return a function that opens a run's report or a `ReportContents`. Fail on any console message or request."""

    def visit(source, link="", size=LAPTOP):
        path = runs[source].report_path if isinstance(source, str) else tmp_path / "report.html"
        if not isinstance(source, str) or not path.exists():
            write_html_page(runs[source] if isinstance(source, str) else source, path)
        browser_page.goto("about:blank")
        browser_page.set_viewport_size(size)
        browser_page.goto(path.as_uri() + link)
        browser_page.wait_for_selector("#main-view[data-showing]")
        return browser_page

    browser_page.browser_errors.clear()
    yield visit
    assert browser_page.browser_errors == []
