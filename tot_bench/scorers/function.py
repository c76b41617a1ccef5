"""A scorer that calls a Python function `(question, work) -> float`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, SupportsFloat

from pydantic import PositiveInt

from tot_bench.core import (
    Backend,
    Completion,
    Node,
    Price,
    Problem,
    Request,
    RequestFailed,
    Scorer,
    Settings,
    Task,
    UserError,
)
from tot_bench.core.usage import estimate_tokens
from tot_bench.models.function import FunctionCaller, compute_code_hash, get_function_name
from tot_bench.models.timing import time_sample

from .reward_scorer import RewardScale, RewardScorer, build_reward_completion

ScoreFunction = Callable[[str, str], Any]  # returns a number, or an awaitable of one


class FunctionSettings(Settings):
    function: ScoreFunction
    name: str | None = None
    version: str | None = None  # if set, scores are cached between runs. Change it when the function changes
    concurrency: PositiveInt | None = None

    @property
    def label(self) -> str:
        return self.name or get_function_name(self.function)


class FunctionBackend(FunctionSettings, Backend):
    """Calls the scoring function. Prompt tokens are estimated from the length of its arguments."""

    free: ClassVar[bool] = True
    default_max_tokens: ClassVar[int] = 1  # it generates no tokens

    price: Price = Price(input=0, output=0)

    @property
    def cached(self) -> bool:  # type: ignore[override]
        """Whether scores are cached. Without `version`, a later run cannot tell whether the function changed."""
        return bool(self.version)

    def identity(self) -> Mapping[str, Any]:
        if not self.version:
            return {"backend": "scorer function", "function": id(self.function)}
        return {"backend": "scorer function", "name": self.label, "version": self.version, "code": self._code_hash}

    async def complete(self, request: Request) -> Sequence[Completion]:
        return [await time_sample(self._score(request))]

    async def _score(self, request: Request) -> Completion:
        try:
            score = await self._caller(request.messages[-1]["content"], request.prefix)
        except Exception as error:
            raise RequestFailed(f"{self.label} raised {type(error).__name__}: {error}") from error
        if not isinstance(score, SupportsFloat):
            raise UserError(f"A scorer must return a number, but {self.label} returned {type(score).__name__}.")
        return build_reward_completion([float(score)], estimate_tokens(request.prompt))

    @cached_property
    def _code_hash(self) -> str:
        """A hash of the function's code, since lambdas and partials can share a name."""
        return compute_code_hash(self.function)

    @cached_property
    def _caller(self) -> FunctionCaller:
        return FunctionCaller(self.function, self.concurrency)


class FunctionScorer(FunctionSettings, RewardScorer):
    backend_class: ClassVar[type[Backend]] = FunctionBackend

    def model_post_init(self, context: Any, /) -> None:
        self._is_scale_known = self.scale is not None

    @property
    def default_scale(self) -> RewardScale:
        return "any"

    def resolve_for_job(self, task: Task, model: Backend) -> Scorer:
        """Return a copy with the effective scale, which results record. The copy keeps `_is_scale_known`."""
        return self.model_copy(update={"scale": self.scale or self.default_scale})

    def format_partial_solution(self, problem: Problem[Any], node: Node) -> str:
        return problem.describe(node.state)
