"""The `scorer=vllm_reward` scorer: a reward model served by vLLM's pooling API."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from tot_bench.core import Backend, Completion, Price, Request, UserError
from tot_bench.core.usage import estimate_tokens
from tot_bench.models.endpoint import Endpoint

from .reward_scorer import (
    STEP_SEPARATOR,
    FormatSettings,
    RewardFormat,
    RewardScale,
    RewardScorer,
    build_conversation,
    build_reward_completion,
    infer_format,
)

MIN_PROBABILITY = 1e-30  # replaces a probability that the server rounded to 0
VERDICT_MODEL_PATTERN = re.compile("math-shepherd", re.I)  # process reward models with no classification head


class PoolingSettings(FormatSettings):
    name: Annotated[str, Field(min_length=1)]
    base_url: str = "http://localhost:8001"
    api_key_env: str | None = "VLLM_API_KEY"
    format: Literal["auto", "chat", "qwen_prm"] = "auto"
    extra_body: dict[str, JsonValue] | None = None
    cache_as: str | None = None
    concurrency: PositiveInt = 256
    timeout: PositiveFloat = 600
    retries: NonNegativeInt = 10

    @property
    def resolved_format(self) -> RewardFormat:
        if self.template is not None:
            return "template"
        return (infer_format(self.name) or "chat") if self.format == "auto" else self.format

    @property
    def is_process_reward_model(self) -> bool:
        return self.resolved_format == "qwen_prm" or self.step_token is not None


class PoolingOutput(BaseModel):
    data: list[list[float]] | list[float]  # a row for each token or step, or one row


class PromptUsage(BaseModel):
    prompt_tokens: int | None = None


class PoolingResponse(BaseModel):
    data: tuple[PoolingOutput]
    usage: PromptUsage | None = None


class PoolingServer(PoolingSettings, Endpoint):
    """Sends one request per input; the server batches them."""

    default_max_tokens: ClassVar[int] = 1  # it generates no tokens

    def identity(self) -> Mapping[str, Any]:
        layout: list[object] = [self.resolved_format, self.template_text, self.step_token, self.extra_body or {}]
        layout += [self.verdict_tokens] if self.verdict_tokens else []
        server = self.cache_as or self._root_url
        return {"backend": "vllm_reward", "name": self.name, "server": server, "layout": layout}

    def check(self) -> None:
        super().check()
        self.check_format(self.format)
        if self.resolved_format == "rlhflow":
            raise UserError(f"{self.name} is a language model, which vLLM does not pool. Use scorer=reward.")
        if VERDICT_MODEL_PATTERN.search(self.name) and not self.verdict_tokens:
            raise UserError(
                f"{self.name} predicts a good or bad token. Set scorer.verdict_tokens to [good, bad], "
                "and give vLLM their ids in that order as returned_token_ids."
            )

    async def complete(self, request: Request) -> Sequence[Completion]:
        question, steps = request.messages[-1]["content"], request.prefix.split(STEP_SEPARATOR)
        payload = await self.connection.post(f"{self._root_url}/pooling", self._build_body(question, steps))
        try:
            response = PoolingResponse.model_validate(payload)
        except ValidationError:
            raise self.connection.build_error("garbled", f"the response has no reward: {payload}") from None
        (output,) = response.data
        if self.is_process_reward_model:
            rewards = self._parse_step_rewards(output, len(steps))
        else:
            rewards = [self._parse_reward(output)]
        prompt_tokens = response.usage and response.usage.prompt_tokens
        return [build_reward_completion(rewards, prompt_tokens or estimate_tokens(request.prompt))]

    @property
    def _root_url(self) -> str:
        """The server's root URL. The pooling route is not under /v1."""
        return self.base_url.removesuffix("/pooling").removesuffix("/v1")

    @property
    def _error_hints(self) -> dict[str, str]:
        hint = f"Check scorer.name={self.name} and scorer.base_url, and that vLLM serves it as a pooling model."
        return super()._error_hints | {"missing": hint}

    def _build_body(self, question: str, steps: Sequence[str]) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.name}
        if self.resolved_format == "template":
            body["input"] = self.render_template(question, steps)
        else:
            body["messages"] = build_conversation(self.resolved_format, question, steps)
            body["add_generation_prompt"] = False
        if not self.is_process_reward_model:
            body["use_activation"] = False  # request the logit, since a sigmoid rounds all high rewards to 1
        return body | (self.extra_body or {})

    def _parse_reward(self, output: PoolingOutput) -> float:
        """Return the logit of an outcome reward. If `output` has one row per token, use the last."""
        last = output.data[-1] if output.data else None
        row: Any = last if isinstance(last, list) else output.data
        row = self._order_outputs(row)
        if len(row) == 1:
            return float(row[0])
        if _is_probability_distribution(row):
            row = [math.log(max(probability, MIN_PROBABILITY)) for probability in row]
        return float(row[1] - row[0])

    def _parse_step_rewards(self, output: PoolingOutput, num_steps: int) -> list[float]:
        """Return the probability that each step is correct."""
        rows = [row if isinstance(row, list) else [row] for row in output.data]
        if len(rows) != num_steps:
            raise UserError(
                f"{self.name} returned {len(rows)} rewards for {num_steps} steps. Check scorer.format or "
                "scorer.step_token, and that the server pools at the step token."
            )
        rows = [self._order_outputs(row) for row in rows]
        if all(len(row) == 1 or _is_probability_distribution(row) for row in rows):
            return [row[-1] for row in rows]
        return [(1 + math.tanh((positive - negative) / 2)) / 2 for negative, positive in rows]  # overflow-safe sigmoid

    def _order_outputs(self, row: list[float]) -> list[float]:
        """Validate `row`, and return it with the positive class last, as a classification head has it."""
        if self.verdict_tokens:  # the columns follow the server's returned_token_ids
            if len(row) != len(self.verdict_tokens):
                raise UserError(
                    f"{self.name} returned {len(row)} numbers for one reward, expected 2. "
                    "Give vLLM the ids of scorer.verdict_tokens, in that order, as returned_token_ids."
                )
            return row[::-1]
        if not row:
            raise UserError(f"{self.name} returned no reward. If it scores steps, set scorer.format=qwen_prm.")
        if len(row) > 2:
            raise UserError(
                f"{self.name} returned {len(row)} numbers for one reward, as an embedding model does. "
                "Serve it as a classifier or a reward model."
            )
        return row


def _is_probability_distribution(row: list[float]) -> bool:
    return min(row) >= 0 and math.isclose(sum(row), 1, abs_tol=0.01)


class VllmReward(PoolingSettings, RewardScorer):
    backend_class: ClassVar[type[Backend]] = PoolingServer

    price: Price | None = None

    @property
    def label(self) -> str:
        return "vllm_reward"

    @property
    def default_scale(self) -> RewardScale:
        return "probability" if self.is_process_reward_model else "logit"
