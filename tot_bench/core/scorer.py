"""The `Scorer` interface, and the two built-in scorers: value and vote."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

from .graph import Node
from .model import Backend
from .problem import Problem, Question
from .settings import Settings
from .task import Task
from .usage import ParameterCount


class Score(NamedTuple):
    value: float | None  # in [0, 1]; None if no sample is parseable
    raw: float | None = None  # before mapping to [0, 1]
    parsed_outputs: Sequence[Sequence[float | None]] = ()  # the samples of each `Problem.value` question


class Scorer(Settings):
    """The `scorer.*` settings. A scorer builds prompts and computes scores; the search sends and meters requests."""

    is_comparative: ClassVar[bool] = False  # a score is relative to the other candidates
    is_sampled: ClassVar[bool] = False  # each question takes `strategy.verdicts` samples instead of one
    uses_system_prompt: ClassVar[bool] = True  # whether the task's system prompt precedes its prompts

    active_parameters: ParameterCount | None = None  # of its model; by default, that of `backend()`

    @property
    def label(self) -> str:
        """The `scorer` column."""
        return type(self).__name__.lower()

    def backend(self, evaluator: Backend) -> Backend:
        """Return the backend for this scorer's questions: the same object on every call."""
        return evaluator

    def resolve_for_job(self, task: Task, model: Backend) -> "Scorer":
        """Return this scorer with its job-dependent settings filled in."""
        return self

    def check(self, model: Backend, evaluator: Backend) -> None:
        """Raise `UserError` if it is incompatible with these backends. It runs before any job and sends no request."""

    def check_scale(self, parsed_outputs: Sequence[Sequence[Any]]) -> None:
        """Raise `UserError` if `score` would preserve only the order of `parsed_outputs`, and not their magnitude."""

    @abstractmethod
    def questions(self, problem: Problem[Any], nodes: Sequence[Node]) -> Sequence[Sequence[Question[Any]]]:
        """Return, for each of `nodes`, the questions from which `score` computes its score."""

    @abstractmethod
    def score(self, problem: Problem[Any], parsed_outputs: Sequence[Sequence[Any]]) -> Score:
        """Compute the score of one node.

        Args:
            problem: The problem of the episode.
            parsed_outputs: For each of the node's questions, each sample's parsed value, or None if unparseable.
        """


class ValueScorer(Scorer):
    """Scores each state independently with the `Problem.value` prompts."""

    is_sampled: ClassVar[bool] = True

    def questions(self, problem: Problem[Any], nodes: Sequence[Node]) -> Sequence[Sequence[Question[float]]]:
        return [problem.value(node.state) for node in nodes]

    def score(self, problem: Problem[Any], parsed_outputs: Sequence[Sequence[float | None]]) -> Score:
        return Score(problem.aggregate_values(parsed_outputs), parsed_outputs=parsed_outputs)


class VoteScorer(Scorer):
    """Scores each state by its fraction of the votes on the `Problem.vote` prompt."""

    is_comparative: ClassVar[bool] = True
    is_sampled: ClassVar[bool] = True

    def questions(self, problem: Problem[Any], nodes: Sequence[Node]) -> Sequence[Sequence[Question[Any]]]:
        """Return one shared prompt, whose parser for each node reports whether that node was chosen."""
        vote = problem.vote([node.state for node in nodes])
        parse_choice = cache(vote.read)
        return [[replace(vote, read=partial(_is_chosen, parse_choice, index))] for index in range(len(nodes))]

    def score(self, problem: Problem[Any], parsed_outputs: Sequence[Sequence[bool | None]]) -> Score:
        votes = [vote for vote in parsed_outputs[0] if vote is not None]
        return Score(sum(votes) / len(votes) if votes else None)


def _is_chosen(parse_choice: Callable[[str], int | None], index: int, text: str) -> Any:
    choice = parse_choice(text)
    return None if choice is None else choice == index
