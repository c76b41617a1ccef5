"""The `model=local` backend: a Hugging Face model in this process. PyTorch is imported at the first request."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, PositiveInt

from tot_bench.core import Backend, Completion, Request, UserError
from tot_bench.core.parsing import is_reasoning_requested
from tot_bench.models.timing import time_sample

from .parameters import read_active_parameters
from .template import PROBE_MESSAGES
from .worker import EngineWorker

if TYPE_CHECKING:
    import torch

    from .engine import Engine

Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]

DEFAULT_BATCH_SIZE = 32
CUDA_BATCH_SIZE = 512  # the engine splits a batch that does not fit in memory
CPU_INFO_PATH = Path("/proc/cpuinfo")
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def require_local_extra(setting: str, alternatives: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        install = "Install the extra (pip install '.[local]' in a checkout)"
        raise UserError(f"{setting} needs PyTorch and transformers. {install}, {alternatives}.")


def resolve_device(name: str) -> torch.device:
    # PyTorch reads this at import. Spin-waiting threads make a run several times slower on shared cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    import torch

    available = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    available += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": available[0], "cuda": "cuda:0"}.get(name, name)
    if name not in available:
        raise UserError(f"model.device must be one of {', '.join(available)} on this machine, got {name!r}.")
    return torch.device(name)


def _get_device_type(device: str) -> str:
    # The cache key needs the dtype, so avoid importing PyTorch where possible: a fully cached run does not use it.
    has_no_gpu = CPU_INFO_PATH.exists() and not any(Path(file).exists() for file in GPU_DEVICE_FILES)
    return "cpu" if device == "cpu" or (device == "auto" and has_no_gpu) else resolve_device(device).type


def _has_bfloat16(device: str) -> bool:
    device_type = _get_device_type(device)
    if device_type == "cpu":
        return CPU_INFO_PATH.exists() and "avx512_bf16" in CPU_INFO_PATH.read_text()
    import torch

    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.backends.mps.is_macos_or_newer(14, 0))


class Local(Backend):
    free: ClassVar[bool] = True
    can_think: ClassVar[bool] = True

    name: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    revision: str | None = None
    constrained: bool = True
    device: Device = "auto"
    dtype: Dtype = "auto"
    concurrency: PositiveInt | None = None

    @property
    def label(self) -> str:
        return self.name

    @property
    def uses_constraints(self) -> bool:
        return self.constrained

    @property
    def supports_prefill(self) -> bool:
        return True

    @property
    def checkpoint_directory(self) -> Path | None:
        path = Path(self.name).expanduser()
        return path.resolve() if path.is_dir() else None

    @cached_property
    def resolved_dtype(self) -> str:
        """`dtype`, with `auto` resolved for this machine."""
        if self.dtype != "auto":
            return self.dtype
        # Emulated bfloat16 is much slower than float32, and float16 overflows in some models.
        return "bfloat16" if _has_bfloat16(self.device) else "float32"

    @property
    def batch_size(self) -> int:
        return self.concurrency or (CUDA_BATCH_SIZE if _get_device_type(self.device) == "cuda" else DEFAULT_BATCH_SIZE)

    def identity(self) -> Mapping[str, Any]:
        identity = {key: value for key, value in super().identity().items() if key not in ("device", "concurrency")}
        identity["dtype"] = self.resolved_dtype
        if directory := self.checkpoint_directory:  # an overwritten checkpoint is a different model
            files = {file.name: file.stat() for file in sorted(directory.iterdir()) if file.is_file()}
            identity |= {
                "name": str(directory),
                "files": {name: [s.st_size, s.st_mtime_ns] for name, s in files.items()},
            }
        return identity

    def check(self) -> None:
        require_local_extra("model=local", "or use a server (model=openai) or the simulator (model=sim)")

    def get_active_parameters(self, *, allow_download: bool = False) -> float | None:
        if self.active_parameters is not None:
            return self.active_parameters
        if vars(self).get("_num_parameters") is None:
            name = str(self.checkpoint_directory or self.name)
            count = read_active_parameters(name, self.revision)
            if count is None and allow_download:
                count = read_active_parameters(name, self.revision, allow_download=True)
            vars(self)["_num_parameters"] = count
        return cast(int | None, vars(self)["_num_parameters"])

    def load_engine(self) -> Engine:
        self.check()
        device = resolve_device(self.device)
        from .engine import Engine

        return Engine.load(str(self.checkpoint_directory or self.name), self.revision, device, self.resolved_dtype)

    @cached_property
    def worker(self) -> EngineWorker[Engine]:
        return EngineWorker(self.load_engine, self.batch_size)

    async def can_continue(self) -> bool:
        """Return whether assistant prefill is supported.

        It is disabled when reasoning is on, because the first step's reasoning would contain the whole solution.
        """
        if (is_reasoning := is_reasoning_requested(self.sampling)) is None:
            engine = await self.worker.wait_for_engine()
            is_reasoning = engine.template.render_prompt(PROBE_MESSAGES, self.sampling).ends_in_reasoning
        return not is_reasoning

    async def complete(self, request: Request) -> Sequence[Completion]:
        template = (await self.worker.wait_for_engine()).template
        from .generation import CompletionGenerator

        prompt = template.render_prompt(request.messages, request.sampling)
        constraint = request.constraint if self.constrained else None
        generator = CompletionGenerator(self.worker, template, request, prompt, constraint)
        return await asyncio.gather(*(time_sample(generator.generate_sample(index)) for index in request.draws))

    async def close(self) -> None:
        if worker := vars(self).pop("worker", None):
            await worker.stop()
