"""Token sampling, and constrained decoding over a fixed set of choices.

The model runs only at branch points, where the choices' tokens diverge, and the probabilities of the allowed tokens
are renormalised there. A token with no alternative has probability 1, so a choice is not penalised for its length.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tot_bench.core import Completion, Sampling, Token
from tot_bench.core.request import FinishReason

from .worker import GenerationJob, TokenIds

MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True, slots=True)
class BranchPoint:
    context: TokenIds
    branches: Mapping[TokenIds, list[int]]  # maps the next tokens of each branch to the indices of its choices


def find_branch_points(choices: Mapping[int, TokenIds], terminators: TokenIds) -> Iterator[BranchPoint]:
    """Yield the branch points among `choices`, which maps each index to its token IDs, prompt included.

    A choice that is a prefix of another ("Score: 1", "Score: 10") must be followed by one of `terminators`.
    """
    context = _find_common_prefix(choices.values())
    position = len(context)
    groups: dict[TokenIds, dict[int, TokenIds]] = defaultdict(dict)
    for index, tokens in choices.items():
        groups[tokens[position : position + 1]][index] = tokens
    if len(groups) > 1:
        yield BranchPoint(context, {token or terminators: list(group) for token, group in groups.items()})
        for group in groups.values():
            if len(group) > 1:
                yield from find_branch_points(group, terminators)


def _find_common_prefix(sequences: Collection[TokenIds]) -> TokenIds:
    first, last = min(sequences), max(sequences)  # the extremes in sorted order diverge first
    length = next((position for position, token in enumerate(first) if token != last[position]), len(first))
    return first[:length]


def compute_choice_log_probs(
    count: int, branch_points: Sequence[BranchPoint], logits: Mapping[TokenIds, Mapping[int, float]]
) -> list[float]:
    """Return the log-probability of each choice, from the next-token logits at each branch point."""
    log_sum_exp = np.logaddexp.reduce
    totals = np.zeros(count)
    for point in branch_points:
        row = logits[point.context]
        weights = [log_sum_exp([row[token] for token in tokens]) for tokens in point.branches]
        for choices, weight in zip(point.branches.values(), weights, strict=True):
            totals[choices] += weight - log_sum_exp(weights)
    return list(map(float, totals))


def sample_without_replacement(log_probs: Sequence[float], count: int, temperature: float, rng: Random) -> list[int]:
    """Sample `count` indices by Gumbel top-k. At temperature 0, return the most probable in order."""
    keys = [log_prob - temperature * math.log(rng.expovariate(1)) for log_prob in log_probs]
    return sorted(range(len(keys)), key=lambda index: -keys[index])[:count]


def filter_logits(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Apply the temperature, and set the logits that top_k, top_p and min_p exclude to minus infinity, by row."""
    warpers: list[Callable[..., Any]] = []
    if sampling.top_k:
        warpers.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p and sampling.top_p < 1:
        warpers.append(TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        warpers.append(MinPLogitsWarper(sampling.min_p))
    scores = logits.float() / max(sampling.temperature, MIN_TEMPERATURE)
    for warper in warpers:
        scores = warper(None, scores)
    return scores


def filter_choices(log_probs: Sequence[float], sampling: Sampling) -> list[int]:
    """Return the indices of the choices that top_k, top_p and min_p allow, treating each choice as a token."""
    return filter_logits(torch.tensor([log_probs]), sampling)[0].isfinite().nonzero().flatten().tolist()


class Sampler:
    """The state of one sequence during generation, with its own sampling parameters and random number generator."""

    def __init__(
        self, job: GenerationJob, prompt: TokenIds, max_tokens: int, tokenizer: Any, eos_token_ids: TokenIds
    ) -> None:
        self._job = job
        self.sampling = job.sampling
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.tokens: list[int] = []
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self.rng = Random(job.seed)
        self._logprobs: list[Token] = []
        self._has_stopped = False

    @property
    def is_done(self) -> bool:
        return self._has_stopped or len(self.tokens) >= self.max_tokens

    def append_token(self, token: int, logits: torch.Tensor) -> None:
        """Append `token`, which was sampled from `logits`."""
        self.tokens.append(token)
        if self.sampling.logprobs is not None:
            self._logprobs.append(self._compute_logprobs(token, logits, self.sampling.logprobs))
        self._has_stopped = token in self._eos_token_ids or any(map(self._has_stop_string, self.sampling.stop))

    def build_completion(self) -> Completion:
        output_ids = self.tokens[:-1] if self.tokens[-1] in self._eos_token_ids else self.tokens
        # Some tokenizers strip a leading space, so decode a continuation together with the last prompt token.
        context = list(self.prompt[-1:]) if self._job.prefill else []
        context_text, text = self._tokenizer.batch_decode([context, context + output_ids], skip_special_tokens=True)
        text = text.removeprefix(context_text)
        for stop in self.sampling.stop:
            text = text.partition(stop)[0]
        finish: FinishReason = "stop" if self._has_stopped else "length"
        return Completion(text, len(self.prompt), len(self.tokens), finish=finish, logprobs=tuple(self._logprobs))

    def _has_stop_string(self, stop: str) -> bool:
        max_length = len(stop.encode())  # in tokens, since each has at least one byte
        return stop in self._tokenizer.decode(self.tokens[-max_length - 1 :])

    def _compute_logprobs(self, token: int, logits: torch.Tensor, count: int) -> Token:
        """Return the log-probabilities of `token` and the top `count` tokens, before temperature and filters."""
        log_probs, decode = logits.float().log_softmax(dim=0), self._tokenizer.decode
        values, top_ids = log_probs.topk(min(count, len(log_probs)))
        top = tuple(zip([decode([top_id]) for top_id in top_ids.tolist()], values.tolist(), strict=True))
        return Token(decode([token]), log_probs[token].item(), top)


def sample_next_tokens(samplers: Sequence[Sampler], logits: torch.Tensor) -> None:
    """Append a token to each unfinished sampler, from its row of `logits`, by inverse transform sampling.

    Rows with equal sampling parameters are processed together, so a GPU synchronises with the host once for them all.
    """
    rows_by_sampling = defaultdict(list)
    for row, sampler in enumerate(samplers):
        if not sampler.is_done:
            rows_by_sampling[sampler.sampling].append(row)
    for sampling, rows in rows_by_sampling.items():
        group_logits = logits if len(rows) == len(logits) else logits[rows]
        if sampling.temperature == 0:  # the top logits often tie in bfloat16, and greedy decoding must be deterministic
            tokens = group_logits.argmax(dim=1)
        else:
            cumulative = filter_logits(group_logits, sampling).softmax(dim=1).cumsum(dim=1)
            quantiles = cumulative.new_tensor([[1 - samplers[row].rng.random()] for row in rows])
            tokens = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])[:, 0]
        for row, token, row_logits in zip(rows, tokens.tolist(), group_logits, strict=True):
            samplers[row].append_token(token, row_logits)
