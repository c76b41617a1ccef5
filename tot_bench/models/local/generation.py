"""Generates one sample as a sequence of engine jobs: optional reasoning, then a free or constrained answer."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any

from tot_bench.core import ChoiceConstraint, Completion, Request, Token, UserError
from tot_bench.core.parsing import REASONING_BUDGET_MESSAGE

from .sampling import filter_choices, sample_without_replacement
from .template import ChatTemplate, RenderedPrompt
from .worker import ChoiceScores, EngineWorker, GenerationJob, ScoringJob

DEFAULT_MAX_TOKENS = 512
DEFAULT_MAX_REASONING_TOKENS = 8192  # a hard limit, not a budget: reasoning that reaches it is truncated


@dataclass(frozen=True, slots=True)
class CompletionGenerator:
    """Generates the samples of one request."""

    worker: EngineWorker[Any]
    template: ChatTemplate
    request: Request
    prompt: RenderedPrompt
    constraint: ChoiceConstraint | None

    async def generate_sample(self, sample_index: int) -> Completion:
        seed, max_tokens = self.request.draw_key(sample_index), self.request.sampling.max_tokens
        if not self.prompt.ends_in_reasoning:
            if self.request.reasoning_prefix:
                raise UserError("A prefill of the reasoning needs a model that reasons, and this local model does not.")
            return await self._generate_answer(seed, "", max_tokens)
        reasoning = await self._generate_reasoning(f"{seed}|thought")
        num_reasoning, budget = reasoning.completion_tokens, self.request.sampling.thinking_tokens
        text = reasoning.text.strip()
        is_reasoning_complete = reasoning.finish != "length" or num_reasoning == budget
        if not is_reasoning_complete or (max_tokens and num_reasoning >= max_tokens):
            return Completion("", reasoning.prompt_tokens, num_reasoning, num_reasoning, "length", reasoning=text)
        budget_message = REASONING_BUDGET_MESSAGE if reasoning.finish == "length" else ""
        prefill = self.request.reasoning_prefix + reasoning.text + budget_message + self.template.reasoning_suffix
        answer = await self._generate_answer(seed, prefill, max_tokens - num_reasoning if max_tokens else None)
        return replace(
            answer,
            prompt_tokens=reasoning.prompt_tokens,
            completion_tokens=num_reasoning + answer.completion_tokens,
            reasoning_tokens=num_reasoning,
            reasoning=text,
        )

    async def _generate_reasoning(self, seed: str) -> Completion:
        sampling = self.request.sampling
        limits = filter(None, [sampling.thinking_tokens, sampling.max_tokens])
        max_tokens = min(limits, default=DEFAULT_MAX_REASONING_TOKENS)
        reasoning_sampling = replace(sampling, stop=(self.template.reasoning_end_tag,), logprobs=None)
        job = GenerationJob(self.prompt.text, seed, reasoning_sampling, max_tokens, self.request.reasoning_prefix)
        reasoning: Completion = await self.worker.run_job(job)
        return reasoning

    async def _generate_answer(self, seed: str, reasoning: str, max_tokens: int | None) -> Completion:
        prefill = reasoning + self.request.prefix
        if self.constraint:
            return await self._generate_constrained(seed, prefill, max_tokens)
        job = GenerationJob(self.prompt.text, seed, self.request.sampling, max_tokens or DEFAULT_MAX_TOKENS, prefill)
        answer: Completion = await self.worker.run_job(job)
        return answer

    async def _generate_constrained(self, seed: str, prefill: str, max_tokens: int | None) -> Completion:
        """Sample lines from the constraint, counting the tokens that generating the same text would take."""
        sampling, rng = self.request.sampling, Random(seed)
        constraint, text, prompt_tokens, num_tokens = self.constraint, "", 0, 0
        choice_logprobs: list[Token] = []
        while constraint and (choices := tuple(dict.fromkeys(constraint.choices))):
            scores: ChoiceScores = await self.worker.run_job(ScoringJob(self.prompt.text, prefill + text, choices))
            prompt_tokens = scores.prompt_tokens
            indices = self._sample_choices(scores, constraint.num_choices, rng)
            for index in indices:
                num_tokens += scores.choice_token_counts[index]
                if max_tokens and num_tokens > max_tokens:
                    return Completion(text, prompt_tokens, max_tokens, finish="length")
                text += choices[index] + "\n"
                choice_logprobs.append(Token(choices[index], scores.log_probs[index]))
            constraint = (
                constraint.get_next_constraint(choices[indices[-1]]) if constraint.get_next_constraint else None
            )
        logprobs = () if sampling.logprobs is None else tuple(choice_logprobs)
        return Completion(text.removesuffix("\n"), prompt_tokens, num_tokens, logprobs=logprobs)

    def _sample_choices(self, scores: ChoiceScores, count: int, rng: Random) -> list[int]:
        allowed = filter_choices(scores.log_probs, self.request.sampling)
        log_probs = [scores.log_probs[index] for index in allowed]
        indices = sample_without_replacement(log_probs, count, self.request.sampling.temperature, rng)
        return [allowed[index] for index in indices]
