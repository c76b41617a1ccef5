"""Game of 24 simulators: one with two fixed error rates, and one with rates fitted to a model's completions."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from random import Random
from typing import Annotated, Any

import yaml
from pydantic import Field, NonNegativeFloat, ValidationError, field_validator

from tot_bench.core import ErrorRates, Kind, Request, Settings, UnitInterval, UserError

from .problem import LABEL_VALUES, NO_STEPS, FinalExpression, PuzzleProblem, PuzzleState, parse_moves
from .rules import (
    TARGET,
    Move,
    Numbers,
    find_answer_error,
    format_numbers,
    list_legal_moves,
    list_nonnegative_moves,
    run_rollout,
)
from .solver import is_solvable, list_solvable_moves

GPT4_RATES_PATH = Path(__file__).with_name("gpt4_rates.yaml")
UNPARSEABLE_LABEL = "unreadable"


@dataclass
class PuzzleSimulator:
    problem: PuzzleProblem
    error_rates: ErrorRates

    def generate_completion(self, request: Request, rng: Random) -> str:
        match request.kind:
            case Kind.PROPOSE | Kind.SAMPLE if isinstance(request.subject, FinalExpression):
                return self.problem.format_answer_line(parse_moves(self.problem.puzzle, request.states[0].lines))
            case Kind.PROPOSE:
                return "\n".join(move.line for move in self.propose_moves(request.states[0].numbers, rng)) or NO_STEPS
            case Kind.SAMPLE:
                numbers = request.states[0].numbers
                return self.choose_move(numbers, rng, error_trials=1).line if len(numbers) > 1 else NO_STEPS
            case Kind.VALUE:
                return self.sample_value_label(request.states[0], rng)
            case Kind.VOTE:
                labels = [self.sample_value_label(state, rng) for state in request.states]
                preferred = [index for index, label in enumerate(labels) if label == "sure"]
                return f"Best choice: {rng.choice(preferred or range(len(labels))) + 1}"
            case Kind.REFLECT:
                return f"Do not start with {request.states[0].lines[0]} again." if request.states[0].lines else "Retry."
            case Kind.IO:
                return self.problem.format_answer_line(self.sample_trajectory(rng, error_trials=3))
        return self.problem.format_solution(self.sample_trajectory(rng, error_trials=2))

    def propose_moves(self, numbers: Numbers, rng: Random) -> list[Move]:
        """Omit each solvable move with probability `propose_error`, and pad the list with unsolvable moves."""
        good = list_solvable_moves(numbers, self.problem.target)
        bad = [move for move in list_nonnegative_moves(numbers) if move not in good]
        proposed = [move for move in good if rng.random() >= self.error_rates.propose_error]
        moves = (proposed + rng.sample(bad, len(bad)))[: self.problem.proposals]
        return rng.sample(moves, len(moves))

    def choose_move(self, numbers: Numbers, rng: Random, error_trials: int) -> Move:
        """Return a solvable move, unless any of `error_trials` trials with probability `propose_error` fails."""
        good = list_solvable_moves(numbers, self.problem.target)
        if good and rng.random() < (1 - self.error_rates.propose_error) ** error_trials:
            return rng.choice(good)
        return rng.choice([move for move in list_nonnegative_moves(numbers) if move not in good] or good)

    def sample_trajectory(self, rng: Random, error_trials: int) -> list[Move]:
        return run_rollout(self.problem.puzzle, lambda numbers: self.choose_move(numbers, rng, error_trials))

    def sample_value_label(self, state: PuzzleState, rng: Random) -> str:
        """Return the correct label or, with probability `judge_error`, either "likely" or the opposite label."""
        if state.left:
            is_good = is_solvable(state.numbers[: len(self.problem.puzzle)], self.problem.target)
        else:
            is_good = self.problem.is_solved_by(state.answer)
        correct, incorrect = ("sure", "impossible") if is_good else ("impossible", "sure")
        return rng.choice([incorrect, "likely"]) if rng.random() < self.error_rates.judge_error else correct


class DirichletMultinomial(Settings):
    """A distribution of outcomes that are correlated within each subject."""

    shares: dict[str, UnitInterval]
    agreement: Annotated[float, Field(gt=0, lt=1)]  # the correlation between two samples for one subject

    @field_validator("shares")
    @classmethod
    def _check_sum_is_one(cls, shares: dict[str, float]) -> dict[str, float]:
        if not math.isclose(sum(shares.values()), 1, abs_tol=0.01):
            raise ValueError(f"shares must sum to 1, got {sum(shares.values()):g}")
        return shares

    def sample_probabilities(self, rng: Random) -> dict[str, float]:
        """Sample one subject's unnormalized probabilities, in log space because high agreement underflows."""
        concentration = 1 / self.agreement - 1
        logs = {
            outcome: math.log(rng.gammavariate(share * concentration + 1, 1)) - rng.expovariate(share * concentration)
            for outcome, share in self.shares.items()
            if share
        }
        return {outcome: math.exp(log - max(logs.values())) for outcome, log in logs.items()}


class RemainderErrorRates(Settings):
    """The probabilities that a legal move states incorrect remaining numbers."""

    drops: UnitInterval  # a number is missing
    keeps: UnitInterval  # any other error, usually an operand that is not removed


class ProposalRates(Settings):
    """The distribution of the steps in a proposal."""

    listed: dict[str, UnitInterval]  # the probability that a legal move is proposed, by `classify_move`
    good_position: Annotated[float, Field(gt=0, lt=1)]  # mean position of solvable moves; 0.5 is uniform
    repeated: UnitInterval  # the fraction of proposed moves that are duplicated
    good_slips: RemainderErrorRates
    bad_slips: RemainderErrorRates
    illegal: NonNegativeFloat  # mean number of illegal steps per completion


class FittedRates(Settings):
    fitted_to: str
    borrowed: list[str] = Field(default_factory=list)  # unobserved rates, copied from GPT-4's
    proposals: dict[int, ProposalRates]  # by the count of remaining numbers
    proposal_agreement: UnitInterval  # the correlation between two proposals for the same numbers
    verdicts: dict[str, DirichletMultinomial]  # by `classify_state` or `classify_answer`
    faithful_answers: UnitInterval  # the probability of a correct expression after three correct steps
    attempts: dict[str, DirichletMultinomial]  # "right" or "wrong", by style; the subject is the puzzle


def classify_move(move: Move) -> str:
    if move.result < 0:
        result = "negative"
    elif isinstance(move.result, int):
        result = "whole"
    else:
        result = "fraction" if move.result > 1 else "below one"
    return f"{move.operator} {result}, {'good' if is_solvable(move.left) else 'bad'}"


def classify_state(numbers: Numbers) -> str:
    """Return the key of a state in `verdicts`. More than three numbers is an error, classed as three unsolvable."""
    can_solve = 0 < len(numbers) <= 3 and is_solvable(numbers)
    return f"{min(len(numbers), 3) or 1} left, {'solvable' if can_solve else 'dead'}"


def classify_answer(puzzle: Numbers, answer: str | None) -> str:
    return "answer, wrong" if find_answer_error(puzzle, answer or "") else "answer, right"


def load_rates(name: str) -> FittedRates:
    """Load the rates for `name`: "gpt4", or the path of a file written by `python -m tot_bench.fit`."""
    path = GPT4_RATES_PATH if name == "gpt4" else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"model.rates must be gpt4 or an existing file from `python -m tot_bench.fit`, got {name!r}.")
    return _read_rates(path.resolve(), path.stat().st_mtime_ns)


@lru_cache(maxsize=16)
def _read_rates(path: Path, _mtime_ns: int) -> FittedRates:
    try:
        document = yaml.safe_load(path.read_bytes())
        if isinstance(document, dict) and path != GPT4_RATES_PATH.resolve():
            return fill_missing_rates(document)
        return FittedRates.model_validate(document)
    except yaml.YAMLError as error:
        raise UserError(f"model.rates: {path} is not YAML.") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"model.rates: {path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error


def fill_missing_rates(measured: dict[str, Any]) -> FittedRates:
    """Complete the `measured` rates with GPT-4's, and list the copied entries in `borrowed`."""
    rates, borrowed = dict(measured), []
    for name, default in load_rates("gpt4").model_dump(exclude={"fitted_to", "borrowed"}).items():
        if name not in measured:
            rates[name] = default
            borrowed.append(name)
        elif isinstance(observed := measured[name], dict) and isinstance(default, dict):
            rates[name] = default | observed
            borrowed += [f"{name}: {part}" for part in default if part not in observed]
    return FittedRates.model_validate(rates | ({"borrowed": borrowed} if borrowed else {}))


def save_rates(rates: FittedRates, path: Path) -> None:
    path.write_text(yaml.safe_dump(rates.model_dump(), sort_keys=False), encoding="utf-8")


class FittedSimulator:
    """A simulator with the error rates of a measured model. Errors are correlated across samples of a prompt."""

    def __init__(self, problem: PuzzleProblem, rates: FittedRates) -> None:
        self.problem = problem
        self.rates = rates
        self._get_probabilities = cache(self._sample_probabilities)

    def generate_completion(self, request: Request, rng: Random) -> str:
        seed = f"{request.seed}|{request.example}"
        state: PuzzleState = request.states[0]
        match request.kind:
            case Kind.PROPOSE | Kind.SAMPLE if isinstance(request.subject, FinalExpression):
                moves = parse_moves(self.problem.puzzle, state.lines)
                is_faithful = rng.random() < self.rates.faithful_answers
                return self.problem.format_answer_line(moves if is_faithful else moves[:-1])
            case Kind.PROPOSE:
                return "\n".join(self._sample_steps(seed, state.numbers, rng)) or NO_STEPS
            case Kind.SAMPLE:
                return rng.choice(self._sample_steps(seed, state.numbers, rng) or [NO_STEPS])
            case Kind.VALUE:
                return self._sample_value_label(seed, state, rng)
            case Kind.VOTE:
                labels = [self._sample_value_label(seed, candidate, rng) for candidate in request.states]
                best = next((label for label in LABEL_VALUES if label in labels), labels[0])
                return f"Best choice: {rng.choice([number for number, label in enumerate(labels, 1) if label == best])}"
            case Kind.REFLECT:
                return f"Do not start with {state.lines[0]} again." if state.lines else "Retry."
            case Kind.IO:
                return self.problem.format_answer_line(self._sample_trajectory(seed, Kind.IO, rng))
        return self.problem.format_solution(self._sample_trajectory(seed, Kind.COT, rng))

    def _sample_probabilities(self, subject: str, kind: str) -> dict[str, float]:
        distribution: DirichletMultinomial = (self.rates.verdicts | self.rates.attempts)[kind]
        return distribution.sample_probabilities(Random(f"{subject}|{kind}"))

    def _sample_outcome(self, subject: str, kind: str, rng: Random) -> str:
        weights = self._get_probabilities(subject, kind)
        return rng.choices(list(weights), list(weights.values()))[0]

    def _sample_value_label(self, seed: str, state: PuzzleState, rng: Random) -> str:
        if state.finished and state.answer is None:
            return UNPARSEABLE_LABEL  # the authors' code discarded these value samples, so no rate was fitted
        if state.left:
            return self._sample_outcome(f"{seed}|{state.left}", classify_state(state.numbers), rng)
        return self._sample_outcome(f"{seed}|{state.answer}", classify_answer(self.problem.puzzle, state.answer), rng)

    def _sample_steps(self, seed: str, numbers: Numbers, rng: Random) -> list[str]:
        if not numbers:
            return []
        rates = self.rates.proposals[min(len(numbers), 4)]
        # Proposals for the same numbers are correlated, because each move usually reuses one uniform sample.
        shared_rng = Random(f"{seed}|{format_numbers(numbers)}")
        reuse_probability = math.sqrt(self.rates.proposal_agreement)
        steps = [(rng.random(), line) for line in _list_illegal_lines(numbers, int(rates.illegal + rng.random()))]
        for move in list_legal_moves(numbers[:4]):
            shared_sample = shared_rng.random()
            uniform_sample = shared_sample if rng.random() < reuse_probability else rng.random()
            if uniform_sample < rates.listed.get(classify_move(move), 0):
                # A uniform variate to this power has the mean `good_position`.
                is_good = is_solvable(move.left)
                position = rng.random() ** (1 / rates.good_position - 1 if is_good else 1)
                error_rates = rates.good_slips if is_good else rates.bad_slips
                steps.append((position, _format_move_with_errors(move, error_rates, rng)))
                if rng.random() < rates.repeated:
                    swapped = move._replace(a=move.b, b=move.a) if move.operator in "+*" else move
                    steps.append((rng.uniform(position, 1), swapped.line))
        return [line for _, line in sorted(steps)]

    def _sample_trajectory(self, seed: str, style: str, rng: Random) -> list[Move]:
        """Sample a solution's moves. Correct solutions to a puzzle share one path; incorrect ones are random."""
        puzzle, path_rng = self.problem.puzzle, Random(seed)
        if self._sample_outcome(seed, style, rng) == "right" and is_solvable(puzzle):
            return run_rollout(puzzle, lambda numbers: path_rng.choice(list_solvable_moves(numbers)))
        return run_rollout(
            puzzle, lambda numbers: rng.choice([m for m in list_nonnegative_moves(numbers) if m.left != (TARGET,)])
        )


def _format_move_with_errors(move: Move, error_rates: RemainderErrorRates, rng: Random) -> str:
    """Format `move`, corrupting its remaining numbers with the probabilities in `error_rates`."""
    uniform_sample, left = rng.random(), list(move.left)
    if uniform_sample < error_rates.drops and len(left) > 1:
        left.remove(move.result)
        left[rng.randrange(len(left))] = move.result
    elif uniform_sample > 1 - error_rates.keeps:
        left.append(move.b)
    return move._replace(left=tuple(sorted(left))).line


def _list_illegal_lines(numbers: Numbers, count: int) -> list[str]:
    """Return `count` additions whose second operand is not in `numbers`."""
    first = numbers[0]
    start = int(max(numbers[-1], TARGET - first)) + 1  # exceeds every number, and is too large to reach the target
    return [Move(first, "+", b, first + b, (*numbers[2:], first + b)).line for b in range(start, start + count)]
