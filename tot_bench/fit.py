"""Fit the Game of 24 simulator to a finished run: python -m tot_bench.fit DIR."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from .core import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tot_bench.fit", description=__doc__)
    parser.add_argument("run_directory", type=Path, metavar="DIR", help="the output directory of a game24 run")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the output file (default: DIR/rates.yaml)")
    options = parser.parse_args(arguments)
    fitting, simulator = (import_module(f"tot_bench.tasks.game24.{name}") for name in ("fitting", "simulator"))
    output_path = options.out or options.run_directory / "rates.yaml"
    try:
        rates = simulator.fill_missing_rates(fitting.fit_rates(fitting.load_observations(options.run_directory)))
        simulator.save_rates(rates, output_path)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"Fitted to {rates.fitted_to}. Simulate it with: model=sim model.rates={output_path}")
    if rates.borrowed:
        print(f"Not observed in the run, so copied from GPT-4's rates: {'; '.join(rates.borrowed)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
