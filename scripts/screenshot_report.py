"""Take a screenshot of a report, and time how long the page takes to open.

    python scripts/screenshot_report.py DIR/report.html page.png [--episode N [--versus N] [--node N]] [--whole-page]

The screenshot shows the top of the page or, with --episode, the explorer.

Needs Playwright's Python package, and chromium or google-chrome on PATH.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import Browser, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
NO_BROWSER = "needs chromium or google-chrome on PATH"
_FLAGS = [f"--disable-{name}" for name in ("background-networking", "component-update", "sync", "quic", "lcd-text")]


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        yield browser


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path)
    parser.add_argument("screenshot", type=Path)
    parser.add_argument("--episode", type=int, help="the episode to open")
    parser.add_argument("--versus", type=int, help="the episode to open beside it")
    parser.add_argument("--node", type=int, help="the node to click")
    parser.add_argument("--whole-page", action="store_true", help="from top to bottom")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 800), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--dark", action="store_true", help="in the dark theme")
    options = parser.parse_args()
    if not CHROMIUM:
        parser.error(NO_BROWSER)
    link = urlencode({name: number for name in ("episode", "versus") if (number := getattr(options, name)) is not None})
    width, height = options.size
    with launch_chromium() as browser:
        page = browser.new_page(
            viewport={"width": width, "height": height}, color_scheme="dark" if options.dark else "light"
        )
        page.goto(f"{options.report.resolve().as_uri()}#{link}")
        page.wait_for_selector("#main-view[data-showing]")
        print(f"Open, with the charts and an episode drawn, after {page.evaluate('performance.now()') / 1000:.2f} s")
        if options.node is not None:
            page.click(f"#main-view [data-node='{options.node}']")
        if options.whole_page or options.episode is None:
            page.screenshot(path=options.screenshot, full_page=options.whole_page)
        else:
            page.locator("#frame").screenshot(path=options.screenshot)


if __name__ == "__main__":
    main()
