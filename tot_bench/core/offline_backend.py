"""The base class of backends that replace a live model: simulators, replays and baselines."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from .model import Backend, Model, ModelBinding
from .strategy import Strategy
from .task import Example, Task


class OfflineBackend(Backend):
    """A simulator, replay or baseline that answers from a request's kind and subject. It is free and never cached."""

    source: ClassVar[Literal["live", "simulated", "replayed"]] = "simulated"

    @abstractmethod
    def create_model(self, task: Task, example: Example) -> Model:
        """Return the model for one episode. It may read the reference answer, as a real model may know it."""

    def resolve_for_job(self, task: Task, strategy: Strategy) -> Self:
        """Return this backend configured for one job, or raise `UserError` if it does not support `strategy`."""
        return self

    def check_role(self, role: str, task: Task, strategy: Strategy) -> None:
        """Raise `UserError` if it cannot serve as `role`: "model", "evaluator", "scorer" or "judge"."""

    def get_disclosures(self, task: Task) -> Sequence[str]:
        """Return caveats for the report. Each completes a sentence that starts with `label`."""
        return ()

    def bind_model(self, task: Task, example: Example) -> ModelBinding:
        return ModelBinding(
            self.create_model(task, example), self.sampling, self.known_price(), self.uses_constraints, is_instant=True
        )
