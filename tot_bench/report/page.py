"""Render report.html: the template with its data and its inlined assets."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tot_bench.results.loader import RANDOM_BASELINE, ResultTables

from .budget_tables import trim_winners_table
from .chart_data import build_chart_data
from .episode_chunks import pack_value
from .explorer import write_explorer_data
from .formatting import format_count
from .html_tables import MAX_TABLE_ROWS, build_html_tables
from .provenance import build_provenance
from .results import ReportContents
from .swept_settings import build_swept_settings

_PACKAGE_DIRECTORY = Path(__file__).parent
_STYLES = ("assets/page.css", "assets/explorer.css", "assets/print.css")
_LIBRARIES = ("vendor/plot.min.js", "vendor/d3-hierarchy.min.js", "vendor/dagre.min.js")
_LICENSES = ("vendor/plot.LICENSE", "vendor/d3-hierarchy.LICENSE", "vendor/dagre.min.js.LEGAL.txt")
# Concatenated into one module, so each file may use the files before it.
_SCRIPTS = tuple(
    f"assets/{name}.js"
    for name in (
        *("dom", "tables", "episode", "drawing", "layout", "folding", "cards", "graph", "legend", "chart"),
        *("detail", "votes", "view", "list", "explorer"),
    )
)

_SOURCE_WARNINGS = {
    "simulated": "Simulated results come from a simulator. They do not measure any real language model.",
    "replayed": "Replayed results come from recorded completions. No model was called.",
}


def write_html_page(contents: ReportContents, path: Path, episodes: Sequence[int] = ()) -> None:
    """Write the HTML report to `path`. It embeds `episodes` and those added to the last report.

    Episodes beyond the page's size limit are written to a directory beside it.
    """
    analysis, results = contents.analysis, contents.results
    configurations = results.configurations
    script = _read_assets(_SCRIPTS)
    libraries = f"/*\n{_read_assets(_LICENSES).replace('*/', '')}*/\n{_read_assets(_LIBRARIES)}"
    sources = set(configurations["source"][configurations["model"] != RANDOM_BASELINE])
    charts_by_group, names = (
        build_chart_data(analysis),
        dict(zip(configurations.index, configurations["name"], strict=True)),
    )
    downloads: list[Any] = []
    charts = [chart | build_swept_settings(configurations, group) for group, chart in charts_by_group.items()]
    main_tables = [trim_winners_table(table) for table in contents.tables if table.name == "winners"]
    main_tables += [table for table in contents.tables if table.name == "summary"]
    loader = jinja2.FileSystemLoader(_PACKAGE_DIRECTORY / "assets")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters["base64"] = _encode_base64
    page = templates.get_template("page.html.jinja").stream(
        title=", ".join(configurations["task"].unique()),
        scope=_describe_scope(results),
        runs=[build_provenance(*run, names) for run in zip(results.folders, results.manifests, strict=True)],
        warnings=[text for source, text in _SOURCE_WARNINGS.items() if source in sources],
        groups=configurations["group"].unique().tolist(),
        charted=list(charts_by_group),
        charts=pack_value(charts),
        main_tables=build_html_tables(main_tables, analysis, downloads),
        tables=build_html_tables([table for table in contents.tables if table.name != "summary"], analysis, downloads),
        max_rows=f"{MAX_TABLE_ROWS:,}",
        files=pack_value(downloads),  # after the tables, which fill it
        findings=contents.findings,
        figures=contents.figures,
        explorer=write_explorer_data(contents, episodes, path.parent),
        style=_read_assets(_STYLES),
        libraries=libraries,
        script=script,
        # Observable Plot writes inline styles. 'self' allows the chunk files, and nothing from another origin.
        policy="default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src 'self' {_compute_csp_hash(libraries)} {_compute_csp_hash(script)}; "
        "base-uri 'none'; form-action 'none'",
    )
    page.dump(str(path), encoding="utf-8", errors="backslashreplace")


def _read_assets(names: Sequence[str]) -> str:
    return "\n".join((_PACKAGE_DIRECTORY / name).read_text(encoding="utf-8") for name in names)


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _compute_csp_hash(source: str) -> str:
    return f"'sha256-{_encode_base64(hashlib.sha256(source.encode()).digest())}'"


def _describe_scope(results: ResultTables) -> list[str]:
    episodes = results.episodes
    return [
        format_count(len(results.configurations), "configuration"),
        format_count(len(episodes[["task", "example_id"]].drop_duplicates()), "example"),
        format_count(len(episodes), "episode"),
        max(manifest["written"] for manifest in results.manifests)[:10],
    ]
