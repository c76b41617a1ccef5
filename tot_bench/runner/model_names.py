"""Checks, before any request is sent, that a job has every model that its strategy names."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count, repeat
from random import Random
from types import CodeType, FunctionType
from typing import Any

from tot_bench.core import Budget, Completion, ModelBinding, Problem, Request, Search, Strategy
from tot_bench.core.errors import BudgetExceededError, UnknownModelError
from tot_bench.core.usage_tracker import EVALUATOR, GENERATOR
from tot_bench.models.strategy_requirements import MAX_TRIAL_REQUESTS, TRIAL_NODE_BUDGET

NUM_RANDOM_TRIALS = 8


def check_model_names(strategy: Strategy, problem: Problem[Any], names: Sequence[str]) -> None:
    """Raise `UnknownModelError` if `strategy` uses a model that is neither built in nor one of `names`.

    A built-in strategy lists its models in the setting `models`. A user's strategy that passes `model=` runs against
    stubs with equal, distinct and random answers, to reach the branches that depend on their agreement.
    """
    valid_names = [GENERATOR, EVALUATOR, *names]
    if type(strategy).__module__.startswith("tot_bench.strategies."):
        for name in getattr(strategy, "models", None) or ():
            if name not in valid_names:
                raise UnknownModelError(name, valid_names)
    elif any("model" in keywords for keywords in _iter_keyword_names(type(strategy))):
        for answers in (repeat(1), count(1), *map(_iter_random_answers, range(NUM_RANDOM_TRIALS))):
            _run_trial(strategy, problem, names, ModelBinding(_TrialModel(answers), is_instant=True))
    for _, value in strategy:
        if isinstance(value, Strategy):
            check_model_names(value, problem, names)


def _iter_keyword_names(cls: type) -> Iterator[tuple[Any, ...]]:
    """Yield the tuple constants, which include each call's keyword names, of `cls` and the functions it calls."""
    bases = [base for base in cls.__mro__ if base not in Strategy.__mro__]
    values = [value for base in bases for value in vars(base).values()]
    members = [value.__func__ if isinstance(value, staticmethod | classmethod) else value for value in values]
    functions = [member for member in members if isinstance(member, FunctionType)]
    for function in functions:
        constants: list[Any] = [function.__code__]
        for constant in constants:
            if isinstance(constant, tuple):
                yield constant
            elif isinstance(constant, CodeType):
                constants += constant.co_consts
                for value in map(function.__globals__.get, constant.co_names):
                    if isinstance(value, FunctionType) and value not in functions:
                        functions.append(value)


def _iter_random_answers(seed: int) -> Iterator[int]:
    rng, num_choices = Random(seed), 2 + seed % 2
    while True:
        yield rng.randint(1, num_choices)


def _run_trial(strategy: Strategy, problem: Problem[Any], names: Sequence[str], stub: ModelBinding) -> None:
    search = Search(problem, stub, models=dict.fromkeys(names, stub), budget=Budget(nodes=TRIAL_NODE_BUDGET))
    # Any other exception may be caused by the stubs. If it is not, the real run raises it too.
    with closing(strategy.run(search)) as run:
        try:
            run.send(None)
        except UnknownModelError:
            raise
        except Exception:
            return


class _TrialModel:
    """Returns `answers` in order, for up to `MAX_TRIAL_REQUESTS` requests."""

    def __init__(self, answers: Iterator[int]) -> None:
        self._answers = answers
        self._num_requests = 0

    async def complete(self, request: Request) -> Sequence[Completion]:
        self._num_requests += 1
        if self._num_requests > MAX_TRIAL_REQUESTS:
            raise BudgetExceededError("trial run")
        return [Completion(f"Answer: {next(self._answers)}", 1, 1) for _ in request.draws]
