"""Estimation of the Game of 24 simulator's rates from the completions in a run's output directory."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, groupby
from math import lgamma
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet as pq

from tot_bench.core import Kind, UserError
from tot_bench.core.parsing import parse_label
from tot_bench.core.request import ATTEMPT_KINDS, STEP_KINDS

from .problem import (
    LABEL_VALUES,
    extract_remaining_numbers,
    is_step,
    parse_answer,
    parse_move,
    parse_moves,
    parse_numbers,
    round_numbers,
    split_plain_lines,
    strip_markup,
)
from .replay import DISCARDED_COMPLETION
from .rules import TARGET, Move, Numbers, find_answer_error, list_legal_moves
from .simulator import (
    UNPARSEABLE_LABEL,
    DirichletMultinomial,
    ProposalRates,
    RemainderErrorRates,
    classify_answer,
    classify_move,
    classify_state,
)
from .solver import is_solvable

DECIMAL_DIGITS = 4
PRIOR_COUNT = 5  # pseudo-observations that shrink the rate of a rare move class towards that of its parent class
CORRELATION_GRID = [step / 100 for step in range(1, 100)]

Record = dict[str, Any]
SampleTexts = dict[Hashable, str]


@dataclass
class Observations:
    """Deduplicated samples by subject. The last element of a subject is what the rates are conditioned on."""

    model: str
    puzzles: set[str] = field(default_factory=set)
    proposals: dict[tuple[Hashable, Numbers], SampleTexts] = field(default_factory=lambda: defaultdict(dict))
    value_labels: dict[tuple[Hashable, str], SampleTexts] = field(default_factory=lambda: defaultdict(dict))
    solutions: dict[tuple[Hashable, str], SampleTexts] = field(default_factory=lambda: defaultdict(dict))
    final_expressions: SampleTexts = field(default_factory=dict)

    def add_episode(self, episode: Record, nodes: Sequence[Record], calls: Sequence[Record]) -> None:
        self.puzzles.add(episode["example_id"])
        episode_seed, puzzle = (episode["seed"], episode["example_id"]), _parse_statement_puzzle(nodes[0]["thought"])
        paths: list[tuple[str, ...]] = [()]
        for node in nodes[1:]:
            paths.append((*paths[node["parents"][0]], node["thought"]))
        for call in calls:
            if call["kind"] in ATTEMPT_KINDS:
                for index, text in _iter_answered_samples(call):
                    self.solutions[episode_seed, call["kind"]][index] = _grade_completion(puzzle, text)
        for node, path in zip(nodes, paths, strict=True):
            if node["operation"] not in (Kind.ROOT, *STEP_KINDS):
                continue
            numbers = parse_numbers(extract_remaining_numbers(strip_markup(path[-1])) or "") if path else puzzle
            # With `verify`, states with equal numbers share samples. Without it, each path is sampled independently.
            scope = None if episode["verify"] else (path, node["repeat"])
            call_indices = node["calls"][1:] if path else node["calls"]  # a child's first call created it
            for call in (calls[position] for position in call_indices):
                for index, text in _iter_answered_samples(call):
                    if call["kind"] == Kind.VALUE:
                        kind = classify_state(numbers) if numbers else classify_answer(puzzle, node["answer"])
                        label = parse_label(text, LABEL_VALUES) or UNPARSEABLE_LABEL
                        self.value_labels[(episode_seed, numbers or node["answer"]), kind].setdefault(index, label)
                    elif call["kind"] == Kind.PROPOSE and numbers == (TARGET,):
                        if (moves := parse_moves(puzzle, path)) and moves[-1].left == numbers:
                            self.final_expressions[episode_seed, path, index] = _grade_completion(puzzle, text)
                    elif call["kind"] == Kind.PROPOSE and 0 < len(numbers) <= len(puzzle):
                        self.proposals[(episode_seed, episode["verify"]), numbers][scope, index] = text


def load_observations(directory: Path, puzzles: Collection[str] | None = None) -> Observations:
    """Load the Game of 24 episodes in `directory`, optionally only those whose example id is in `puzzles`."""
    files = {name: directory / f"{name}.parquet" for name in ("episodes", "nodes", "calls")}
    if not all(file.is_file() for file in files.values()):
        raise UserError(f"{directory} is not the output directory of a finished run.")
    episodes = {
        row["episode"]: row
        for row in pq.read_table(files["episodes"]).to_pylist()
        if row["task"] == "game24" and row["score"] is not None and (puzzles is None or row["example_id"] in puzzles)
    }
    if not episodes:
        raise UserError(f"{directory} contains no finished episode of task=game24, the only task with fitted rates.")
    has_evaluator = any(row.get("evaluator") for row in episodes.values())
    if has_evaluator or len(set(map(_get_model_settings, episodes.values()))) > 1:
        raise UserError(f"{directory} must contain one model configuration and no separate evaluator.")
    node_columns = ["parents", "operation", "thought", "answer", "repeat", "calls"]
    nodes = _read_rows_by_episode(files["nodes"], episodes, node_columns)
    calls = _read_rows_by_episode(files["calls"], episodes, ["kind", "first_draw", "replies", "finishes"])
    observations = Observations(model=next(iter(episodes.values()))["model"])
    for number, episode in episodes.items():
        observations.add_episode(episode, nodes[number], calls.get(number, []))
    return observations


def _parse_statement_puzzle(statement: str) -> Numbers:
    """Parse the puzzle from its statement, because a user's example id may be arbitrary."""
    if not (numbers := re.search(r"(\d+ ){3}\d+\b(?! \d)", statement)):
        raise UserError("The run's statement prompt must contain the puzzle's four numbers.")
    return parse_numbers(numbers[0])


def _get_model_settings(episode: Record) -> tuple[Any, ...]:
    return tuple(value for name, value in episode.items() if name.partition(".")[0] == "model")


def _read_rows_by_episode(file: Path, episodes: Collection[int], columns: list[str]) -> dict[int, list[Record]]:
    rows = pq.read_table(file, columns=["episode", *columns], filters=[("episode", "in", list(episodes))]).to_pylist()
    return {number: list(group) for number, group in groupby(rows, itemgetter("episode"))}


def _iter_answered_samples(call: Record) -> Iterator[tuple[int, str]]:
    samples = zip(call["replies"], call["finishes"], strict=True)
    for index, (text, finish) in enumerate(samples, call["first_draw"]):
        if finish != "unanswered" and text != DISCARDED_COMPLETION:
            yield index, text


def _grade_completion(puzzle: Numbers, text: str) -> str:
    return "wrong" if find_answer_error(puzzle, parse_answer(text) or "") else "right"


def fit_rates(observations: Observations) -> dict[str, Any]:
    """Estimate the fields of `FittedRates`, omitting unobserved ones for `fill_missing_rates` to supply."""
    completions: dict[int, list[tuple[Numbers, str]]] = defaultdict(list)
    for (_, numbers), samples in observations.proposals.items():
        completions[len(numbers)] += [(numbers, text) for text in samples.values()]
    proposals = {size: fit_proposals(completions[size]) for size in sorted(completions, reverse=True)}
    is_faithful = [outcome == "right" for outcome in observations.final_expressions.values()]
    measured = {
        "fitted_to": f"{len(observations.puzzles)} puzzles played by {observations.model}",
        "proposals": proposals,
        "proposal_agreement": _estimate_proposal_correlation(observations, proposals),
        "verdicts": _fit_distributions_by_kind(observations.value_labels),
        "faithful_answers": round(fmean(is_faithful), DECIMAL_DIGITS) if is_faithful else None,
        "attempts": _fit_distributions_by_kind(observations.solutions),
    }
    return {name: value for name, value in measured.items() if value is not None and value != {}}


def fit_dirichlet_multinomial(subjects: Sequence[Sequence[str]]) -> DirichletMultinomial:
    """Fit the mean shares, then the maximum-likelihood agreement. At least one subject needs several samples."""
    counters = [Counter(samples) for samples in subjects]
    outcomes = sorted(set().union(*counters))
    shares = {outcome: fmean(counter[outcome] / counter.total() for counter in counters) for outcome in outcomes}
    patterns = Counter(tuple(sorted(counter.items())) for counter in counters)

    def compute_log_likelihood(agreement: float) -> float:
        concentration, total = 1 / agreement - 1, 0.0
        alphas = {outcome: share * concentration for outcome, share in shares.items()}
        for pattern, count in patterns.items():
            rising = [lgamma(n + alphas[name]) - lgamma(alphas[name]) for name, n in pattern]
            total += count * (sum(rising) + lgamma(concentration) - lgamma(concentration + sum(n for _, n in pattern)))
        return round(total, 6)  # a single outcome gives a flat likelihood, and float noise must not break the tie

    rounded = {outcome: round(share, DECIMAL_DIGITS) for outcome, share in shares.items()}
    return DirichletMultinomial(shares=rounded, agreement=max(CORRELATION_GRID, key=compute_log_likelihood))


def _fit_distributions_by_kind(table: Mapping[tuple[Hashable, str], SampleTexts]) -> dict[str, DirichletMultinomial]:
    """Fit a distribution per kind. Kinds with only one sample per subject are omitted: agreement is undefined."""
    subjects: dict[str, list[list[str]]] = defaultdict(list)
    for (_, kind), samples in table.items():
        subjects[kind].append(list(samples.values()))
    kinds = sorted(kind for kind in subjects if max(map(len, subjects[kind])) > 1)
    return {kind: fit_dirichlet_multinomial(subjects[kind]) for kind in kinds}


def fit_proposals(completions: Sequence[tuple[Numbers, str]]) -> ProposalRates:
    legal_counts, proposed_counts = Counter[str](), Counter[str]()
    lines: list[tuple[Move | None, str]] = []
    distinct_count = 0
    positions = [0.5] * PRIOR_COUNT
    for numbers, text in completions:
        steps = _parse_step_lines(numbers, text)
        listed = list(dict.fromkeys(move.left for move, _ in steps if move))
        positions += [(position + 0.5) / len(listed) for position, left in enumerate(listed) if is_solvable(left)]
        for move in list_legal_moves(numbers):
            for kind in (classify_move(move), _get_parent_kind(classify_move(move))):
                legal_counts[kind] += 1
                proposed_counts[kind] += move.left in listed
        lines += steps
        distinct_count += len(listed)
    legal = [(move, line) for move, line in lines if move]
    probabilities = {
        kind: (proposed_counts[kind] + PRIOR_COUNT * proposed_counts[parent] / legal_counts[parent])
        / (legal_counts[kind] + PRIOR_COUNT)
        for parent in sorted(set(map(_get_parent_kind, legal_counts)))
        for kind in (f"{parent}, good", f"{parent}, bad")
    }
    return ProposalRates(
        listed={kind: round(probability, DECIMAL_DIGITS) for kind, probability in probabilities.items()},
        good_position=round(fmean(positions), DECIMAL_DIGITS),
        repeated=min(_compute_ratio(len(legal) - distinct_count, distinct_count), 1),
        good_slips=_fit_remainder_error_rates([(move, line) for move, line in legal if is_solvable(move.left)]),
        bad_slips=_fit_remainder_error_rates([(move, line) for move, line in legal if not is_solvable(move.left)]),
        illegal=_compute_ratio(len(lines) - len(legal), len(completions)),
    )


def _estimate_proposal_correlation(observations: Observations, proposals: Mapping[int, ProposalRates]) -> float | None:
    """Estimate the correlation of the residuals of two proposals for the same numbers."""
    covariance = variance = 0.0
    for (_, numbers), samples in observations.proposals.items():
        move_sets = [{move.left for move, _ in _parse_step_lines(numbers, text) if move} for text in samples.values()]
        for first, second in combinations(move_sets, 2):
            for move in list_legal_moves(numbers):
                probability = proposals[len(numbers)].listed[classify_move(move)]
                residual_a, residual_b = (move.left in first) - probability, (move.left in second) - probability
                covariance += residual_a * residual_b
                variance += (residual_a**2 + residual_b**2) / 2
    return max(_compute_ratio(covariance, variance), 0) if variance else None


def _parse_step_lines(numbers: Numbers, text: str) -> list[tuple[Move | None, str]]:
    return [(parse_move(line, numbers), line) for line in split_plain_lines(text) if is_step(line)]


def _fit_remainder_error_rates(steps: Sequence[tuple[Move, str]]) -> RemainderErrorRates:
    claims = [(parse_numbers(extract_remaining_numbers(line) or ""), move.left) for move, line in steps]
    too_few = [len(claimed) < len(left) for claimed, left in claims if round_numbers(claimed) != round_numbers(left)]
    drops, keeps = (_compute_ratio(too_few.count(is_drop), len(steps)) for is_drop in (True, False))
    return RemainderErrorRates(drops=drops, keeps=keeps)


def _get_parent_kind(kind: str) -> str:
    return kind.partition(",")[0]


def _compute_ratio(numerator: float, denominator: float) -> float:
    return round(numerator / denominator, DECIMAL_DIGITS) if denominator else 0.0
