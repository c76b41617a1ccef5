"""A scorer that replays the rewards recorded with the samples of `model=pool`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from tot_bench.core import (
    Backend,
    Completion,
    Example,
    Model,
    Node,
    OfflineBackend,
    Price,
    Problem,
    Question,
    Request,
    Scorer,
    Task,
    UserError,
)
from tot_bench.models.pool import Pool

from .reward_scorer import Rewards, RewardScorer, build_reward_completion


class RecordedRewards(OfflineBackend):
    """Returns a sample's recorded rewards, and counts the question and the sample as the reward model's prompt."""

    source: ClassVar[Literal["live", "simulated", "replayed"]] = "replayed"

    price: Price = Price(input=0, output=0)

    def create_model(self, task: Task, example: Example) -> Model:
        return self

    async def complete(self, request: Request) -> Sequence[Completion]:
        sample = request.subject
        if not isinstance(sample, Completion) or not sample.rewards:
            raise UserError(f"scorer=recorded needs a reward for each sample, but one of {request.example} has none.")
        return [build_reward_completion(sample.rewards, sample.prompt_tokens + sample.completion_tokens)]


class Recorded(RewardScorer):
    backend_class: ClassVar[type[Backend]] = RecordedRewards

    def resolve_for_job(self, task: Task, model: Backend) -> Scorer:
        if not isinstance(model, Pool):
            return self
        if not (rewards := model.get_reward_range(task)):
            raise UserError("scorer=recorded found no rewards. Set model.rewards_column to their column.")
        lowest, highest = rewards
        scale = self.scale or ("probability" if lowest >= 0 and highest <= 1 else "logit")
        scorer = Recorded(scale=scale, reduce=self.reduce, active_parameters=self.active_parameters)
        scorer._is_scale_known = bool(self.scale) or lowest < 0  # non-negative rewards may be ratings
        return scorer

    def check(self, model: Backend, evaluator: Backend) -> None:
        if model.source != "replayed":
            raise UserError("scorer=recorded reads the rewards recorded with samples, so it needs model=pool.")

    def format_partial_solution(self, problem: Problem[Any], node: Node) -> str:
        return node.thought

    def build_question(self, problem: Problem[Any], node: Node) -> Question[Rewards]:
        # Two samples with the same text can still have different rewards.
        return replace(super().build_question(problem, node), subject=node.completion, scope=str(node.id))
