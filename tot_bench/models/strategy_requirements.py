"""Finds what a strategy needs from its models, so that a pool can reject it before any request."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from tot_bench.core import (
    Budget,
    Completion,
    Kind,
    ModelBinding,
    Problem,
    Request,
    Search,
    Strategy,
)
from tot_bench.core.errors import BudgetExceededError, UnknownModelError
from tot_bench.core.request import ATTEMPT_KINDS, STEP_KINDS
from tot_bench.core.usage_tracker import GENERATOR

TRIAL_NODE_BUDGET = 200  # stops a strategy that has no limit of its own
MAX_TRIAL_REQUESTS = 400  # stops a loop that visits no node


def find_unsupported_feature(request: Request) -> str | None:
    """Return the feature that `request` needs and recorded samples cannot provide, if any."""
    if request.kind not in (*ATTEMPT_KINDS, Kind.TESTS):
        return "single steps" if request.kind in STEP_KINDS else f"completions of '{request.kind}' prompts"
    return None if request.sampling.logprobs is None else "token probabilities"


@dataclass
class StrategyRequirements:
    """What a strategy requires of its models, found by running it once against stubs."""

    unsupported_feature: str | None = None
    requires_evaluator: bool = False

    @classmethod
    def from_strategy(
        cls, strategy: Strategy, problem: Problem[Any], model: str, other_models: Sequence[str] = ()
    ) -> "StrategyRequirements":
        """Find the requirements of the generator named `model`. Each other name that the strategy uses gets a stub."""
        generator, evaluator = _StubModel("Answer: 1", stop_on_unsupported=True), _StubModel("Score: 2")
        bindings = {name: ModelBinding(_StubModel("Answer: 1"), is_instant=True) for name in (GENERATOR, *other_models)}
        bindings[model] = ModelBinding(generator, is_instant=True)
        search = Search(
            problem,
            bindings.pop(GENERATOR),
            evaluator=ModelBinding(evaluator, is_instant=True),
            models=bindings,
            budget=Budget(nodes=TRIAL_NODE_BUDGET),
        )
        try:
            # The stubs never suspend, so no event loop is needed. One may be running already, as in a notebook.
            with closing(strategy.run(search)) as run, suppress(StopIteration, RuntimeError, LookupError):
                run.send(None)
        except UnknownModelError as error:
            if (name := error.args[0]) in other_models:
                raise
            return cls.from_strategy(strategy, problem, model, [*other_models, name])
        unsupported_feature = next(filter(None, map(find_unsupported_feature, generator.requests)), None)
        return cls(unsupported_feature, bool(evaluator.requests))


@dataclass
class _StubModel:
    text: str
    stop_on_unsupported: bool = False
    requests: list[Request] = field(default_factory=list)

    async def complete(self, request: Request) -> Sequence[Completion]:
        self.requests.append(request)
        is_looping = len(self.requests) > MAX_TRIAL_REQUESTS
        if is_looping or (self.stop_on_unsupported and find_unsupported_feature(request)):
            raise BudgetExceededError("trial run")
        return [Completion(self.text, 1, 1)] * len(request.draws)
