"""Compare ways of spending LLM inference compute."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any


class _CheckoutFinder:
    """Finds conf/, tasks/ and examples/, which are subpackages in a wheel but siblings in a checkout."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in ("tot_bench.conf", "tot_bench.tasks", "tot_bench.examples"):
            return PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
        return None


if not Path(__file__).with_name("conf").is_dir():
    sys.meta_path.append(_CheckoutFinder())

__all__ = ["Results", "Solution", "UserError", "aestimate", "arun", "asolve", "estimate", "load", "run", "solve"]

if TYPE_CHECKING:
    from .api import aestimate, arun, asolve, estimate, run, solve
    from .core import UserError
    from .report.results import Results, load
    from .runner.episode import Solution
else:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that --help is fast."""
        if name not in __all__:
            raise AttributeError(f"module 'tot_bench' has no attribute '{name}'")
        return getattr(import_module(".report.results" if name in ("Results", "load") else ".api", __name__), name)
