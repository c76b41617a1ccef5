"""The `scorer=reward` scorer: a Hugging Face reward model in this process. PyTorch is imported at the first request."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from tot_bench.core import Backend, Completion, Price, Request
from tot_bench.models.local import Local, require_local_extra, resolve_device
from tot_bench.models.local.worker import EngineWorker, ScoringJob
from tot_bench.models.timing import time_sample

from .reward_scorer import RewardScorer, RewardSettings


class RewardModel(RewardSettings, Backend):
    free: ClassVar[bool] = True
    default_max_tokens: ClassVar[int] = 1  # it generates no tokens

    @property
    def label(self) -> str:
        return self.name

    def identity(self) -> Mapping[str, Any]:
        layout = [self.format, self.template_text, self.step_token, self.verdict_tokens]
        return {"backend": "reward", "weights": self._local_backend.identity(), "layout": layout}

    def check(self) -> None:
        self.check_format(self.format)
        require_local_extra("scorer=reward", "or serve the reward model with vLLM (scorer=vllm_reward)")

    def get_active_parameters(self, *, allow_download: bool = False) -> float | None:
        if self.active_parameters is not None:
            return self.active_parameters
        return self._local_backend.get_active_parameters(allow_download=allow_download)

    async def complete(self, request: Request) -> Sequence[Completion]:
        await self._worker.wait_for_engine()
        return [
            await time_sample(self._worker.run_job(ScoringJob(request.messages[-1]["content"], request.prefix, ())))
        ]

    async def close(self) -> None:
        if worker := vars(self).pop("_worker", None):
            await worker.stop()

    @cached_property
    def _local_backend(self) -> Local:
        """A `Local` backend for the same weights, which resolves their path, dtype and identity."""
        return Local(name=self.name, revision=self.revision, device=self.device, dtype=self.dtype)

    @cached_property
    def _worker(self) -> EngineWorker[Any]:
        return EngineWorker(self._load_engine, self.concurrency)

    def _load_engine(self) -> Any:
        device = resolve_device(self.device)
        from .reward_engine import RewardEngine

        local = self._local_backend
        return RewardEngine(self, str(local.checkpoint_directory or self.name), device, local.resolved_dtype)


class Reward(RewardSettings, RewardScorer):
    backend_class: ClassVar[type[Backend]] = RewardModel

    price: Price = Price(input=0, output=0)
