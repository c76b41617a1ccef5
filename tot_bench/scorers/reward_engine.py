"""Loads a reward model, encodes batches of problems with partial solutions, and computes their rewards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import TokenClassifierOutput

from tot_bench.core import Completion, RequestFailed, UserError
from tot_bench.models.local.engine import load_weights, summarize_error
from tot_bench.models.local.worker import ScoringJob

from .reward_scorer import (
    NEGATIVE_LABEL,
    POSITIVE_LABEL,
    QWEN_STEP_TOKEN,
    STEP_SEPARATOR,
    RewardFormat,
    RewardSettings,
    build_conversation,
    build_reward_completion,
    infer_format,
)

QWEN_HEAD_SIZES = {"Qwen2ForProcessRewardModel": 2, "Qwen2ForRewardModel": 1}  # architecture: number of outputs

# The tokenizer's output for one input, plus "reward_mask", which is 1 at each token that yields a reward.
EncodedInput = dict[str, list[int]]


class QwenRewardModel(transformers.Qwen2PreTrainedModel):  # type: ignore[no-untyped-call]
    """Qwen's reward model architecture, a two-layer head on Qwen2, defined here to avoid `trust_remote_code`."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden_size, num_outputs = config.hidden_size, QWEN_HEAD_SIZES[config.architectures[0]]
        self.model = transformers.Qwen2Model(config)
        self.score = torch.nn.Sequential(
            torch.nn.Linear(hidden_size, hidden_size), torch.nn.ReLU(), torch.nn.Linear(hidden_size, num_outputs)
        )
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, **inputs: Any) -> TokenClassifierOutput:
        return TokenClassifierOutput(logits=self.score(self.model(**inputs).last_hidden_state))


class RewardEngine:
    def __init__(self, settings: RewardSettings, source: str, device: torch.device, dtype: str) -> None:
        self.settings = settings
        options: dict[str, Any] = {"revision": settings.revision, "trust_remote_code": False}
        try:
            config = transformers.AutoConfig.from_pretrained(source, **options)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, **options)
            architecture = (config.architectures or [""])[0]
            self.format = self._choose_format(architecture)
            step_token = QWEN_STEP_TOKEN if self.format == "qwen_prm" else settings.step_token
            self._step_token_id = self._get_token_id(step_token)
            labels = (POSITIVE_LABEL, NEGATIVE_LABEL) if self.format == "rlhflow" else settings.verdict_tokens or ()
            self._label_token_ids = [self._get_token_id(label) for label in reversed(labels)]  # negative class first
            self.model = load_weights(self._select_model_class(architecture), source, settings.revision, device, dtype)
        except Exception as error:  # the Hub client, safetensors and PyTorch share no exception base class
            raise UserError(
                f"scorer.name: cannot load '{settings.name}' as a reward model. {summarize_error(error)}. "
                "Remote code is never run; docs/scorers.md lists the formats."
            ) from error
        self._pad_token_id: int | None = getattr(config, "pad_token_id", None)
        self._context_length = min(getattr(config, "max_position_embeddings", 10**9), self.tokenizer.model_max_length)

    def register_layer_hook(self, check: Callable[[], None]) -> None:
        """Do nothing: a batch is one short forward pass, so it can be aborted only before it starts."""

    @torch.inference_mode()
    def run(self, jobs: Sequence[ScoringJob]) -> dict[ScoringJob, Completion | RequestFailed]:
        encoded = [self._encode(job.prompt, job.prefill.split(STEP_SEPARATOR)) for job in jobs]
        inputs = [{name: self._truncate_middle(values) for name, values in item.items()} for item in encoded]
        try:
            logits = self._compute_logits(inputs)
        except torch.OutOfMemoryError as error:
            raise UserError(f"{self.model.device} ran out of memory. Lower scorer.concurrency.") from error
        results: dict[ScoringJob, Completion | RequestFailed] = {}
        for job, original, truncated, rows in zip(jobs, encoded, inputs, logits, strict=True):
            try:
                completion = build_reward_completion(_compute_log_odds(rows), len(truncated["input_ids"]))
                results[job] = completion if original == truncated else replace(completion, finish="length")
            except RequestFailed as error:
                results[job] = error
        return results

    def _choose_format(self, architecture: str) -> RewardFormat:
        if self.settings.template is not None:
            return "template"
        if self.settings.format != "auto":
            return self.settings.format
        if QWEN_HEAD_SIZES.get(architecture) == 2:
            return "qwen_prm"
        return infer_format(self.settings.name) or ("chat" if self.tokenizer.chat_template else "pair")

    def _select_model_class(self, architecture: str) -> Any:
        if architecture in QWEN_HEAD_SIZES:
            return QwenRewardModel
        if self._label_token_ids:
            return transformers.AutoModelForCausalLM
        if self._step_token_id is not None:
            return transformers.AutoModelForTokenClassification
        if architecture.endswith("ForTokenClassification"):
            raise ValueError("A token classifier requires scorer.template and scorer.step_token")
        return transformers.AutoModelForSequenceClassification

    def _get_token_id(self, text: str | None) -> int | None:
        return self.tokenizer.encode(text, add_special_tokens=False)[-1] if text else None

    def _encode(self, question: str, steps: list[str]) -> EncodedInput:
        if self.format == "pair":
            encoded = dict(self.tokenizer(question, STEP_SEPARATOR.join(steps), verbose=False))
        elif self.format == "template":
            encoded = self._tokenize(self.settings.render_template(question, steps))
        else:
            encoded = self._tokenize(self._render_chat(build_conversation(self.format, question, steps)))
        tokens = encoded["input_ids"]
        if self.format == "rlhflow":  # the token before each of the assistant's labels
            messages = build_conversation(self.format, question, steps)
            prefixes = (
                self._render_chat(messages[:end], add_generation_prompt=True) for end in range(1, len(messages), 2)
            )
            positions = {len(self._tokenize(prefix)["input_ids"]) - 1 for prefix in prefixes}
        elif self._step_token_id is not None:
            positions = {position for position, token in enumerate(tokens) if token == self._step_token_id}
            if len(positions) < len(steps):
                raise UserError("scorer.step_token must be a separate token, but the tokenizer merges it.")
        else:
            positions = {len(tokens) - 1}
        return encoded | {"reward_mask": [int(position in positions) for position in range(len(tokens))]}

    def _render_chat(self, messages: list[dict[str, str]], **options: bool) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(f"scorer.format={self.format} needs a chat template, but {self.settings.name} has none.")
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _tokenize(self, text: str) -> EncodedInput:
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return dict(self.tokenizer(text, add_special_tokens=not has_start, verbose=False))

    def _truncate_middle(self, values: list[int]) -> list[int]:
        """Truncate `values` to the context length by removing the middle, which keeps the problem and the answer."""
        if len(values) <= self._context_length:
            return values
        head = self._context_length // 2
        tail = self._context_length - head
        return values[:head] + values[-tail:]

    def _compute_logits(self, inputs: Sequence[EncodedInput]) -> list[torch.Tensor]:
        """Return the head's outputs for each input, with one row per reward."""
        padding = self._pad_token_id
        if padding is None:  # a classifier locates the last token by the padding ID, so any unused ID works
            used_ids = set(chain.from_iterable(item["input_ids"] for item in inputs))
            padding = self.model.config.pad_token_id = next(token for token in count() if token not in used_ids)
        batch = {}
        for name in inputs[0]:
            rows = [torch.tensor(item[name]) for item in inputs]
            padded = pad_sequence(rows, batch_first=True, padding_value=padding if name == "input_ids" else 0)
            batch[name] = padded.to(self.model.device)
        reward_mask = batch.pop("reward_mask").bool()
        if self._label_token_ids:  # full-vocabulary logits at every position would take gigabytes
            states = self.model.base_model(**batch).last_hidden_state[reward_mask]
            logits = self.model.get_output_embeddings()(states)[:, self._label_token_ids]
        else:
            logits = self.model(**batch).logits
            logits = logits[reward_mask] if logits.dim() == 3 else logits
        return list(logits.float().cpu().split(reward_mask.sum(dim=1).tolist()))


def _compute_log_odds(rows: torch.Tensor) -> list[float]:
    """Return each row's reward: its only output, or the positive (second) logit minus the negative."""
    if rows.shape[1] > 2:
        raise UserError(f"A reward model must have 1 or 2 outputs, got {rows.shape[1]}.")
    return (rows[:, 0] if rows.shape[1] == 1 else rows[:, 1] - rows[:, 0]).tolist()
