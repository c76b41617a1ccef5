"""Loads a model and its tokenizer, and runs batches of jobs. Importing this module silences transformers' logging."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars  # type: ignore[attr-defined]
from torch.nn.attention import SDPBackend, sdpa_kernel

from tot_bench.core import Completion, RequestFailed, Sampling, UserError

from .runners import PackedRunner, UnpackedRunner, can_pack
from .sampling import Sampler, compute_choice_log_probs, find_branch_points
from .template import ChatTemplate
from .worker import ChoiceScores, EngineJob, GenerationJob, ScoringJob, TokenIds

transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
enable_progress_bars()  # for downloads only

JobResult = ChoiceScores | Completion | RequestFailed

# Excludes cuDNN, which compiles a plan for each input shape: here nearly every forward pass has a new shape.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
NUM_GREEDY_PREFIX_TOKENS = 8  # enough for a reasoning start tag
MAX_CACHED_SCORES = 10_000


def load_weights(model_class: Any, name: str, revision: str | None, device: torch.device, dtype: str) -> Any:
    model, loading_info = model_class.from_pretrained(
        name, revision=revision, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
    )
    if loading_info["missing_keys"]:  # transformers would silently initialise them at random
        raise ValueError(f"The checkpoint has no weights for {min(loading_info['missing_keys'])}")
    return model.to(device).eval()


def summarize_error(error: Exception) -> str:
    """Return the first line of the error message, without a trailing period."""
    return str(error).strip().partition("\n")[0].rstrip(".")


class Engine:
    def __init__(self, model: Any, tokenizer: Any, *, pack: bool = True) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.runner = PackedRunner(model) if pack and can_pack(model.config) else UnpackedRunner(model)
        self._score_cache: dict[ScoringJob, ChoiceScores] = {}  # examples may share probabilities, but never samples
        self._context_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        eos_ids = model.generation_config.eos_token_id
        self._eos_token_ids = tuple(
            {tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])} - {None}
        )
        line_breaks = {tokenizer.encode(text, add_special_tokens=False)[-1] for text in ("a\n", "a\n\n")}
        self._line_end_token_ids = tuple(line_breaks.union(self._eos_token_ids))
        self.template = ChatTemplate(tokenizer, self._generate_greedy_prefix)

    @classmethod
    def load(cls, name: str, revision: str | None, device: torch.device, dtype: str) -> Engine:
        try:
            model = load_weights(transformers.AutoModelForCausalLM, name, revision, device, dtype)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
            return cls(model, tokenizer)
        except Exception as error:  # the Hub client, safetensors and PyTorch share no exception base class
            raise UserError(
                f"model.name: cannot load '{name}' as a causal language model from the Hub or a directory. "
                f"{summarize_error(error)}."
            ) from error

    def register_layer_hook(self, check: Callable[[], None]) -> None:
        """Call `check` before each layer, so that it can abort a forward pass by raising."""
        for module in self.model.modules():
            if isinstance(module, torch.nn.ModuleList):
                for layer in module:
                    layer.register_forward_pre_hook(lambda *_: check())

    @torch.inference_mode()
    def run(self, jobs: Sequence[EngineJob]) -> dict[EngineJob, JobResult]:
        """Run `jobs` as one batch, or in halves if the device runs out of memory."""
        with suppress(torch.OutOfMemoryError), sdpa_kernel(ATTENTION_KERNELS):
            scored = dict(self._score([job for job in jobs if isinstance(job, ScoringJob)]))
            return scored | dict(self._generate([job for job in jobs if isinstance(job, GenerationJob)]))
        if len(jobs) == 1:
            raise UserError(f"{self.model.device} ran out of memory on one prompt. Lower model.max_tokens.")
        return self.run(jobs[: len(jobs) // 2]) | self.run(jobs[len(jobs) // 2 :])

    def _score(self, jobs: Sequence[ScoringJob]) -> Iterator[tuple[EngineJob, JobResult]]:
        if len(self._score_cache) > MAX_CACHED_SCORES:
            self._score_cache.clear()
        branch_points, token_counts = {}, {}
        for job in jobs:
            if job in self._score_cache:
                yield job, self._score_cache[job]
                continue
            # Tokenise each choice with its context, because a token can span the boundary.
            suffixes = ["", job.prefill, *(job.prefill + choice for choice in job.choices)]
            prompt, prefix, *choices = self._encode(job.prompt, suffixes)
            if failure := self._check_context_length(max(map(len, choices))):
                yield job, failure
                continue
            branch_points[job] = list(find_branch_points(dict(enumerate(choices)), self._line_end_token_ids))
            token_counts[job] = [len(choice) - len(prefix) + 1 for choice in choices], len(prompt)

        all_points = [point for points in branch_points.values() for point in points]
        vocabulary = sorted({token for point in all_points for tokens in point.branches for token in tokens})
        rows = self.runner.compute_next_logits({point.context for point in all_points}, vocabulary)
        logits = {context: dict(zip(vocabulary, row.tolist(), strict=True)) for context, row in rows}
        for job in branch_points:
            log_probs = compute_choice_log_probs(len(job.choices), branch_points[job], logits)
            self._score_cache[job] = ChoiceScores(log_probs, *token_counts[job])
            yield job, self._score_cache[job]

    def _generate(self, jobs: Sequence[GenerationJob]) -> Iterator[tuple[EngineJob, JobResult]]:
        samplers = {job: self._create_sampler(job) for job in jobs}
        for job in list(samplers):
            if failure := self._check_context_length(len(samplers[job].prompt)):
                del samplers[job]
                yield job, failure
        self.runner.generate(list(samplers.values()))
        for job, sampler in samplers.items():
            yield job, sampler.build_completion()

    def _create_sampler(self, job: GenerationJob) -> Sampler:
        (prompt,) = self._encode(job.prompt, [job.prefill])
        max_tokens = min(job.max_tokens, self._context_length - len(prompt)) if self._context_length else job.max_tokens
        return Sampler(job, prompt, max_tokens, self.tokenizer, self._eos_token_ids)

    @torch.inference_mode()
    def _generate_greedy_prefix(self, prompt: str) -> str:
        """Return the first few greedy tokens after `prompt`, keeping special tokens, which may be reasoning tags."""
        sampler = self._create_sampler(GenerationJob(prompt, "", Sampling(temperature=0), NUM_GREEDY_PREFIX_TOKENS))
        self.runner.generate([sampler])
        return str(self.tokenizer.decode(sampler.tokens))

    def _encode(self, prompt: str, suffixes: Sequence[str]) -> list[TokenIds]:
        """Return the token IDs of `prompt + suffix` for each of `suffixes`."""
        is_chat = bool(self.tokenizer.chat_template)  # a chat template adds its own special tokens
        encoded = self.tokenizer([prompt + suffix for suffix in suffixes], add_special_tokens=not is_chat)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _check_context_length(self, num_tokens: int) -> RequestFailed | None:
        if self._context_length is None or num_tokens < self._context_length:
            return None
        return RequestFailed(f"the prompt has {num_tokens} tokens, but the context length is {self._context_length}")
