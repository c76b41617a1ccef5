"""Rebuild the studies that need a live model. Further arguments are tot-bench overrides.

    python scripts/live_study.py study model.base_url=http://localhost:8080/v1
    python scripts/live_study.py verdicts results/verdicts model=llamacpp model.name=SmolLM3-3B model.thinking=false

`study` rewrites results/live/, without the text of the questions. `verdicts` compares scorer=logprob with generated
value labels on Game of 24 states, and writes states.csv and summary.csv.
"""

import argparse
import asyncio
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import tot_bench
from tot_bench.analysis.significance import compute_auc
from tot_bench.core import Completion, Example, ModelBinding, Request, Scorer, Search
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import open_gateway
from tot_bench.scorers.logprob import Logprob
from tot_bench.tasks.game24.rules import Move, Numbers, format_numbers, list_nonnegative_moves
from tot_bench.tasks.game24.solver import is_solvable

STUDY_DIRECTORY = Path(__file__).parents[1] / "results" / "live"
PUBLISHED_FILES = [
    "tables/summary.md",
    "tables/comparisons.md",
    "figures/accuracy_tokens.png",
    "figures/accuracy_tokens.pdf",
    "figures/accuracy_completion_tokens.png",
    "figures/accuracy_completion_tokens.pdf",
]
EPISODE_COLUMNS = [
    "label",
    "model.thinking_tokens",
    "strategy.evaluator",
    "example_id",
    "score",
    "prompt_tokens",
    "completion_tokens",
    "reasoning_tokens",
    "truncations",
    "nodes_visited",
]


def run_study(overrides: Sequence[str]) -> None:
    with TemporaryDirectory() as directory:
        results = tot_bench.run("experiment=live_gsm8k", f"out={directory}", *overrides)
        if results.episodes["error"].notna().any():
            sys.exit("Some episodes failed, so nothing was published. Run this again to finish them.")
        STUDY_DIRECTORY.mkdir(parents=True, exist_ok=True)
        for name in PUBLISHED_FILES:
            shutil.copy(results.folders[0] / name, STUDY_DIRECTORY)
        results.episodes[EPISODE_COLUMNS].to_csv(STUDY_DIRECTORY / "episodes.csv", index=False)


METHODS: dict[str, Scorer | None] = {"written": None, "logprob": Logprob()}
NUM_RESAMPLES = 2_000


@dataclass(frozen=True)
class Case:
    """A state, and a scripted generator that leads a search to it."""

    example: Example
    moves: Sequence[Move]

    async def complete(self, request: Request) -> Sequence[Completion]:
        return [Completion(self.moves[len(request.states[0].moves)].line)]


def choose_cases(examples: Sequence[Example], count: int) -> list[Case]:
    """Choose distinct integer states, balanced by size (two or three numbers) and by solvability."""
    rng, cases = Random(0), dict[Numbers, Case]()
    while len(cases) < count:
        depth, should_be_solvable = 1 + len(cases) // 2 % 2, len(cases) % 2 == 0
        example, moves = rng.choice(examples), list[Move]()
        for _ in range(depth):
            numbers = moves[-1].left if moves else example.key
            moves.append(rng.choice([move for move in list_nonnegative_moves(numbers) if isinstance(move.result, int)]))
        if is_solvable(moves[-1].left) == should_be_solvable:
            cases.setdefault(moves[-1].left, Case(example, moves))
    return list(cases.values())


async def evaluate_case(case: Case, method: str, evaluator: ModelBinding) -> dict[str, Any]:
    search = Search(
        case.example.problem, ModelBinding(case), evaluator=evaluator, scorer=METHODS[method], example=case.example.id
    )
    node = search.root
    for _ in case.moves:
        (node,) = await search.generate([node], "sample")
    await search.score([node])
    (completion,) = search.meter.transcript[-1].completions
    numbers = case.moves[-1].left
    return {
        "method": method,
        "numbers": format_numbers(numbers),
        "size": len(numbers),
        "solvable": is_solvable(numbers),
        "score": node.score,
        "prompt_tokens": completion.prompt_tokens,
        "cached_tokens": completion.cached_tokens,
        "completion_tokens": completion.completion_tokens,
        "reply": completion.text,
    }


async def evaluate_cases(overrides: Sequence[str], count: int) -> pd.DataFrame:
    run_config = ParsedArguments(["task=game24", "task.split=all", "limit=null", *overrides]).run_config
    (job,) = run_config.jobs
    cases, rows = choose_cases(job.examples, count), []
    async with await open_gateway(run_config) as gateway:
        evaluator = gateway.bind_model(job.evaluator, job.task, job.examples[0])
        for method in METHODS:  # one at a time, so that a server can reuse the prompt prefix
            rows += await asyncio.gather(*(evaluate_case(case, method, evaluator) for case in cases))
    return pd.DataFrame(rows)


def summarize_states(states: pd.DataFrame) -> pd.DataFrame:
    """Return each method's AUC with a paired bootstrap interval. An unparseable value ranks last, as in a search."""
    rows = []
    for size, subset in [("all", states), *states.groupby("size")]:
        methods = {method: subset[subset.method == method] for method in METHODS}
        aucs = {method: bootstrap_auc(scored) for method, scored in methods.items()}
        for method, scored in methods.items():
            tokens = scored[["prompt_tokens", "cached_tokens", "completion_tokens"]].mean().to_dict()
            counts = {"states": len(scored), "unreadable": scored.score.isna().sum()}
            rows.append({"size": size, "method": method, **compute_interval(aucs[method]), **counts, **tokens})
        rows.append(
            {"size": size, "method": "logprob - written", **compute_interval(aucs["logprob"] - aucs["written"])}
        )
    return pd.DataFrame(rows).round(3)


def bootstrap_auc(scored: pd.DataFrame) -> Any:
    """Return the observed AUC, then that of each resample. The fixed seed pairs the methods."""
    levels, ranks = np.unique(scored.score.astype(float).fillna(0), return_inverse=True)
    rng, classes = np.random.default_rng(0), [ranks[scored.solvable], ranks[~scored.solvable]]
    samples = [classes, *([rng.choice(group, len(group)) for group in classes] for _ in range(NUM_RESAMPLES))]
    return np.array(
        [compute_auc(*(np.bincount(group, minlength=len(levels)) for group in sample)) for sample in samples]
    )


def compute_interval(values: Any) -> dict[str, float]:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return {"auc": values[0], "low": low, "high": high}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="study", required=True)
    subparsers.add_parser("study").add_argument("overrides", nargs="*")
    evaluators = subparsers.add_parser("verdicts")
    evaluators.add_argument("out", type=Path)
    evaluators.add_argument("overrides", nargs="*")
    evaluators.add_argument("--states", type=int, default=120, choices=range(8, 161, 4), metavar="8..160")
    arguments = parser.parse_args()
    if arguments.study == "study":
        run_study(arguments.overrides)
        return
    states = asyncio.run(evaluate_cases(arguments.overrides, arguments.states))
    summary = summarize_states(states)
    arguments.out.mkdir(parents=True, exist_ok=True)
    states.to_csv(arguments.out / "states.csv", index=False)
    summary.to_csv(arguments.out / "summary.csv", index=False)
    print(summary.to_string(index=False))


if __name__ == "__main__":
    main()
