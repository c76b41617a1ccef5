"""The `tot-bench report DIR [DIR ...]` command, which builds tables, figures and a report from finished runs."""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from tot_bench.core import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    options = _create_parser().parse_args(arguments)
    from .writer import print_report, write_report

    directories = [directory.expanduser() for directory in options.directories]
    output_directory = options.out.expanduser() if options.out else _get_default_output_directory(directories)
    try:
        print_report(write_report(directories, output_directory, options.episode))
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _get_default_output_directory(directories: Sequence[Path]) -> Path:
    resolved_paths = sorted({str(directory.resolve()) for directory in directories})
    if len(resolved_paths) == 1:
        return directories[0]
    return Path("results", "runs", f"report-{hashlib.sha256(repr(resolved_paths).encode()).hexdigest()[:8]}")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tot-bench report",
        description="Build tables, figures and report.html from the results of one or more runs.",
    )
    parser.error = lambda message: parser.exit(2, f"error: {message}. See --help.\n")  # type: ignore[method-assign]
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help="the output directory of a run")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="output directory (default: the run's own, or a new one for several runs)",
    )
    parser.add_argument(
        "--episode",
        nargs="+",
        action="extend",
        type=int,
        default=[],
        metavar="N",
        help="numbers of episodes (see episodes.csv) that the report must include",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
