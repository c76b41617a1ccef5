"""The command line. Heavy imports are deferred, so that --help is fast."""

import argparse
import atexit
import gc
import runpy
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

USAGE_HINT = "Settings are key=value, such as task=game24. See --help."
HELP_EPILOG = """\
other commands, each with its own --help:
  tot-bench report    write tables, figures and a report from finished runs
  tot-bench check     validate a task and its data, without a model
  tot-bench examples  copy the examples into ./examples

examples:
  tot-bench task=game24 strategy=bfs
      a small local model, no API key
  tot-bench -m strategy=cot,bfs strategy.beam_width=1,2,5 model=sim limit=null
      CoT once and BFS three times, on a simulator (which is free, but can reverse a ranking)
  tot-bench -m strategy=cot_sc,bfs,lean seed=0,1 model=openai model.name=gpt-4.1-mini dry_run=true
      estimate the cost of a sweep; without dry_run it runs, within max_usd
  tot-bench model=vllm model.name=Qwen/Qwen3-8B task=qa task.data=questions.csv strategy=mcts
      your own server and questions
  tot-bench -m experiment=paper_game24
      the Tree of Thoughts paper's table, replayed from its GPT-4 logs
  tot-bench task=game24 question="4 5 6 10" model=sim
      one problem, with its search tree
  tot-bench -m hydra/sweeper=optuna task=qa model=sim strategy=quorum 'strategy.margin=interval(1,5)'
      tune a setting, with the extra optuna
  tot-bench report DIR [DIR ...]
      compare finished runs

choices:
{groups}

settings:
  task.*, strategy.*, model.*   list them with --cfg
  evaluator, judge              separate models for scoring states and for grading
  models.NAME, models.NAME.*    a further generator, for cascade, ab_mcts or your own strategy
  scorer                        numeric scores for states, instead of generated evaluations
  budget.nodes, budget.tokens   limits for one episode; also budget.usd and budget.flops
  max_usd (5), dry_run          the cost limit of the whole run; estimate the cost and exit
  limit (20), seed (0)          examples per job (null for all); the random seed
  shuffle, offset               the seed for shuffling examples; the number to skip
  question, example             the text of one problem, or the id of one example
  out, cache_dir                directories for the results and the cache
  paper_dir, pool_dir           local copies of recordings, in place of a download
  report (true)                 false stores the results without tables, figures or report
  hydra/sweeper, minimize       search the swept values with a plugin; a unit of compute to minimise
  hydra/launcher, shards        distribute the examples over Ray or Slurm workers
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`) and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    gc.set_threshold(200_000)  # at the default of 700, garbage collection takes a fifth of a large sweep
    atexit.register(gc.freeze)  # skips the final collection, 8% of a short command
    match arguments:
        case ["report", *rest]:
            return int(import_module("tot_bench.report.__main__").main(rest))
        case ["check", *rest]:
            return int(import_module("tot_bench.check").main(rest))
        case ["examples", *rest]:
            argparse.ArgumentParser("tot-bench examples", description="Copy examples to ./examples.").parse_args(rest)
            runpy.run_module("tot_bench.examples", run_name="__main__")
            return 0
    options = _build_parser().parse_intermixed_args(arguments)

    from .experiment import run_command

    return run_command(options, arguments)


def _build_parser() -> argparse.ArgumentParser:
    config_directory = Path(import_module("tot_bench.conf").__path__[0])
    groups = [
        textwrap.fill(
            ", ".join(sorted(path.stem for path in (config_directory / group).glob("[!_]*.yaml"))),
            width=100,
            initial_indent=f"  {group + ':':12}",
            subsequent_indent=" " * 14,
        )
        for group in ("task", "strategy", "model", "scorer", "experiment")
    ]
    parser = argparse.ArgumentParser(
        prog="tot-bench",
        description="Find out which way of spending inference compute buys the most accuracy.",
        epilog=HELP_EPILOG.format(groups="\n".join(groups)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.error = lambda message: parser.exit(2, f"error: {message}. {USAGE_HINT}\n")  # type: ignore[method-assign]
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, in Hydra's grammar")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", metavar="DIR", help="your own config directory")
    parser.add_argument("-cn", "--config-name", metavar="NAME", default="config", help="a config file in DIR")
    parser.add_argument("-c", "--cfg", action="store_true", help="print each job's config and exit")
    return parser
