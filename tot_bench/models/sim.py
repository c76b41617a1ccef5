"""Offline backends that generate completions from a seed: `model=sim` and `model=blind`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from pydantic import model_validator

from tot_bench.core import Completion, ErrorRates, Example, Kind, Model, OfflineBackend, Request, Task, UnitInterval
from tot_bench.core.errors import UserError
from tot_bench.core.usage import estimate_tokens


class Sim(OfflineBackend):
    """A seeded simulator with the given error rates, or with `rates` fitted to a real model."""

    propose_error: UnitInterval = 0.3
    judge_error: UnitInterval = 0.2
    rates: str | None = None

    @model_validator(mode="after")
    def _validate_error_rates(self) -> "Sim":
        for name in ("propose_error", "judge_error"):
            if self.rates and getattr(self, name) != Sim.model_fields[name].default:
                raise ValueError(f"{name} has no effect when rates is set. Set only one of them")
        return self

    def create_model(self, task: Task, example: Example) -> Model:
        simulator = task.player(example, ErrorRates(self.propose_error, self.judge_error, self.rates))
        if self.rates and not hasattr(simulator, "rates"):
            raise UserError(f"task={task.name} has no fitted simulator. Leave model.rates unset.")
        return SeededModel(simulator.generate_completion)


@dataclass(frozen=True)
class SeededModel:
    """Calls a function with one random generator per sample, so results do not depend on the job or the order."""

    generate_completion: Callable[[Request, Random], str]

    async def complete(self, request: Request) -> Sequence[Completion]:
        if request.kind == Kind.CUSTOM:  # a simulator cannot read a prompt, so it writes a new solution
            request = replace(request, kind=str(Kind.COT))
        prompt_tokens = estimate_tokens(request.prompt)
        texts = [self.generate_completion(request, Random(request.draw_key(index))) for index in request.draws]
        return [Completion(text, prompt_tokens, estimate_tokens(text)) for text in texts]


class Blind(OfflineBackend):
    """The random baseline: it chooses valid steps uniformly, and gives every state the same value."""

    @property
    def uses_constraints(self) -> bool:
        return True

    def create_model(self, task: Task, example: Example) -> Model:
        return self

    async def complete(self, request: Request) -> Sequence[Completion]:
        if request.constraint is None:
            return [Completion("", finish="unanswered")] * len(request.draws)
        return await SeededModel(_choose_randomly).complete(request)


def _choose_randomly(request: Request, rng: Random) -> str:
    constraint, lines = request.constraint, []
    if constraint and request.kind == Kind.VALUE:
        return constraint.choices[len(constraint.choices) // 2]  # the median value for every state
    while constraint and constraint.choices:
        lines += rng.sample(constraint.choices, min(constraint.num_choices, len(constraint.choices)))
        constraint = constraint.get_next_constraint(lines[-1]) if constraint.get_next_constraint else None
    return "\n".join(lines)
