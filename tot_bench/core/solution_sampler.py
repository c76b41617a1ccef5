"""Sampling of complete solutions, including their tool calls and the extension of their reasoning."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from statistics import fmean
from typing import Any

from .custom_prompt import CustomPrompt
from .errors import BudgetExceededError, UserError
from .graph import Node
from .problem import Question, Step, Style
from .request import Completion, Kind
from .search_state import SearchState
from .token_time import ROUND_START, TokenTime
from .usage import Usage, compute_flops, estimate_tokens
from .usage_tracker import MeteredCompletion, TrackedModel

OUT_OF_SAMPLES = "out of samples"  # the stop reason when recorded samples are exhausted
REASONING_EXTENSION = "\nWait"  # from s1 (Muennighoff et al. 2025, arXiv 2501.19393)
MAX_REASONING_EXTENSIONS = 32  # per sample


@dataclass(slots=True)
class Trajectory:
    """A solution that is not yet a node. It has one sample, plus one after each tool call or reasoning extension."""

    question: Question[Any]  # of the latest request
    samples: list[MeteredCompletion] = field(default_factory=list)
    state: Any = None  # None if the last sample is unparseable
    num_tool_calls: int = 0

    def merge_completions(self) -> Completion:
        """Return the last completion with its prefill, and with the token counts of all."""
        parts, question = [sample.completion for sample in self.samples], self.question
        merged = parts[-1]
        if question.kind == Kind.CUSTOM:
            reasoning = _join_reasoning(question.reasoning_prefix, merged.reasoning)
            merged = replace(merged, text=question.prefix + merged.text, reasoning=reasoning)
        if len(parts) == 1:
            return merged
        tokens, seconds = reduce(TokenTime.advance_by, parts, ROUND_START)
        return replace(
            merged,
            completion_tokens=tokens,
            reasoning_tokens=sum(part.reasoning_tokens for part in parts),
            seconds=seconds,
            logprobs=tuple(token for part in parts for token in part.logprobs),
        )


def _join_reasoning(prefill: str, continuation: str) -> str:
    """Concatenate the two. Backends strip reasoning, so restore the space between two words."""
    return (
        f"{prefill} {continuation}" if prefill[-1:].strip() and continuation[:1].isalnum() else prefill + continuation
    )


def _count_prefill_tokens(prefill: str, parents: Sequence[Node]) -> int:
    """Return the length of a reasoning prefill. It is exact for a parent's reasoning, and estimated for other text."""
    num_tokens = 0
    for parent in parents:
        if parent.reasoning and prefill.startswith(parent.reasoning):
            num_tokens, prefill = parent.reasoning_tokens, prefill.removeprefix(parent.reasoning)
            break
    return num_tokens + (max(estimate_tokens(prefill), 1) if prefill else 0)


class SolutionSampler:
    """Implements `Search.attempt` and `Search.complete` for one model. A repeated call creates no new node."""

    def __init__(self, state: SearchState, model: TrackedModel) -> None:
        self._state, self._problem, self.model = state, state.problem, model
        self._questions: dict[Hashable, Question[Any]] = {}
        self._solutions: dict[Hashable, list[Node]] = {}  # by request key
        self._custom_nodes: dict[tuple[tuple[Node, ...], MeteredCompletion], Node] = {}

    async def sample_solutions(self, style: Style, num_samples: int, confidence: bool) -> list[Node]:
        question = self.get_question(style, confidence)
        solutions = self._solutions.setdefault(self.model.get_key(question), [])
        num_existing = len(solutions)
        num_samples = self._count_allowed_samples(question, num_samples, solutions)
        num_samples = await self._count_affordable_samples(question, num_samples, num_existing)
        await self._state.fetch_samples(self.model, [question], num_samples)
        self._state.root.expanded = True
        samples = self.model.get_samples(question, num_samples, start=num_existing)
        trajectories = [self.add_sample(Trajectory(question), sample) for sample in samples]
        first_index = self.model.count_used_indices(question) - self.model.count_samples(question) + num_existing
        await self._finish_trajectories(dict(enumerate(trajectories, first_index)), question)
        parents = (self._state.root,)
        solutions += [self.add_solution(trajectory, style, parents, confidence) for trajectory in trajectories]
        await self._state.group_answers(solutions[num_existing:])
        return solutions[:num_samples]

    async def complete_prompts(
        self, prompts: Sequence[CustomPrompt], num_samples: int, fresh: bool
    ) -> list[list[Node]]:
        questions = [prompt.build_question(self._problem) for prompt in prompts]
        samples_by_prompt = await self._state.take_samples(self.model, questions, num_samples, fresh=fresh)
        nodes_by_prompt = []
        for prompt, question, samples in zip(prompts, questions, samples_by_prompt, strict=True):
            parents = tuple(prompt.parents) or (self._state.root,)
            for sample in samples:
                if (parents, sample) not in self._custom_nodes:
                    node = self.add_solution(self.add_sample(Trajectory(question), sample), Kind.CUSTOM, parents)
                    self._custom_nodes[parents, sample] = node
                    self._state.meter.record_sample_use(sample)  # a strategy may use its text without a visit
                    await self._state.group_answers([node])
            nodes_by_prompt.append([self._custom_nodes[parents, sample] for sample in samples])
        return nodes_by_prompt

    def get_question(self, style: Style, confidence: bool) -> Question[Any]:
        """Return the solution prompt. It is memoized, because an adaptive vote requests one more sample many times."""
        if (style, confidence) not in self._questions:
            problem = self._problem
            tool_question = problem.go_on(problem.root) if self._state.tools and style == "cot" else None
            question = tool_question or problem.attempt(style)
            if confidence:
                question = replace(question, sampling={**(question.sampling or {}), "logprobs": 1})
            self._questions[style, confidence] = question
        return self._questions[style, confidence]

    def _count_allowed_samples(self, question: Question[Any], num_samples: int, solutions: list[Node]) -> int:
        """Clamp `num_samples` to the number of recorded samples and to the node budget."""
        state, num_recorded = self._state, self.model.binding.num_recorded_samples
        if num_recorded is not None:  # without those that streams have taken
            num_recorded -= self.model.count_used_indices(question) - self.model.count_samples(question)
        if num_recorded is not None and num_samples > num_recorded:
            if len(solutions) == num_recorded:
                raise BudgetExceededError(OUT_OF_SAMPLES)
            num_samples, state.exceeded_limit = num_recorded, OUT_OF_SAMPLES
        if num_samples <= state.remaining_nodes:
            return num_samples
        max_samples = state.remaining_nodes + sum(node.visit is not None for node in solutions)
        if num_samples > max_samples:
            state.check_node_budget()
            num_samples, state.exceeded_limit = max_samples, "budget.nodes"
        return num_samples

    async def _count_affordable_samples(self, question: Question[Any], num_samples: int, num_existing: int) -> int:
        """Clamp `num_samples` to the token, USD and FLOP budgets, estimating each sample's usage from the first."""
        state, price = self._state, self.model.binding.price
        if num_samples <= num_existing + 1 or not state.has_usage_limit:
            return num_samples
        await state.fetch_samples(self.model, [question], 1)
        (first,), num_existing = self.model.get_samples(question, 1), max(num_existing, 1)
        num_tokens = first.usage.completion_tokens
        flops = compute_flops(self.model.binding.active_parameters, num_tokens)
        batched_usage = Usage(0, 1, 0, num_tokens, price.compute_cost(0, num_tokens) if price else 0.0, flops)
        request_usage = replace(batched_usage, cost_usd=first.usage.cost_usd)  # each request pays for the prompt
        expected_usage = state.meter.usage
        for count in range(num_existing, num_samples):
            if limit := state.budget.find_exceeded_limit(expected_usage):
                state.exceeded_limit = limit
                return count
            expected_usage += request_usage if count == num_existing or first.completion.separate else batched_usage
        return num_samples

    async def _finish_trajectories(self, pending: Mapping[int, Trajectory], first_question: Question[Any]) -> None:
        """Request continuations until no trajectory in `pending`, by sample index, needs one."""
        while pending := await self.select_continued(pending, first_question):
            await self._state.fetch_samples(self.model, [trajectory.question for trajectory in pending.values()], 1)
            for trajectory in pending.values():
                self.add_sample(trajectory, self.model.get_samples(trajectory.question, 1)[0])

    async def select_continued(
        self, trajectories: Mapping[int, Trajectory], first_question: Question[Any]
    ) -> dict[int, Trajectory]:
        """Return the `trajectories`, by sample index, that need another request, and set their `question` to it."""
        state, problem = self._state, self._problem
        if first_question.kind == Kind.CUSTOM or not (state.tools or self.model.binding.min_thinking_tokens):
            return {}
        questions: dict[int, Question[Any]] = {}
        callers: dict[int, Trajectory] = {}
        for index, trajectory in trajectories.items():
            if question := self._build_reasoning_extension(index, trajectory):
                questions[index] = question
            elif state.has_tool_call(trajectory.state) and trajectory.num_tool_calls < problem.max_depth:
                callers[index] = trajectory
        if (questions or callers) and (limit := state.budget.find_exceeded_limit(state.meter.usage)):
            state.exceeded_limit = limit
            return {}
        observations = await state.run_tools([trajectory.state for trajectory in callers.values()])
        for (index, trajectory), observation in zip(callers.items(), observations, strict=True):
            trajectory.state = problem.observe(trajectory.state, observation)
            trajectory.num_tool_calls += 1
            if not problem.is_finished(trajectory.state) and (question := problem.go_on(trajectory.state)):
                questions[index] = replace(question, scope=f"attempt {index}", sampling=first_question.sampling)
        for index, question in questions.items():
            trajectories[index].question = question
        return {index: trajectories[index] for index in sorted(questions)}

    def _build_reasoning_extension(self, index: int, trajectory: Trajectory) -> Question[Any] | None:
        """Return the request that continues reasoning of less than `min_thinking_tokens` after "Wait", or None."""
        binding, question = self.model.binding, trajectory.question
        if not binding.min_thinking_tokens or len(trajectory.samples) > MAX_REASONING_EXTENSIONS:
            return None
        merged = trajectory.merge_completions()
        num_tokens, has_reasoned = merged.reasoning_tokens, trajectory.samples[-1].completion.reasoning
        if num_tokens >= binding.min_thinking_tokens or merged.finish != "stop":
            return None
        if question.reasoning_prefix and not has_reasoned:  # "Wait" has no effect on this sample
            return None
        limits = {name: getattr(binding.sampling, name) for name in ("max_tokens", "thinking_tokens")}
        remaining = {name: limit - num_tokens for name, limit in limits.items() if limit}
        return replace(
            question,
            kind=Kind.CUSTOM,
            scope=f"attempt {index}",
            reasoning_prefix=(merged.reasoning + REASONING_EXTENSION).lstrip(),
            sampling={**(question.sampling or {}), **remaining},
        )

    def add_sample(self, trajectory: Trajectory, sample: MeteredCompletion) -> Trajectory:
        """Append and parse a sample of `trajectory.question`, and return `trajectory`."""
        trajectory.samples.append(sample)
        trajectory.state = self.model.parse_sample(trajectory.question, sample)
        return trajectory

    def add_solution(
        self, trajectory: Trajectory, operation: str, parents: tuple[Node, ...], confidence: bool = False
    ) -> Node:
        problem, parsed = self._problem, trajectory.state
        step = Step(problem.root, "") if parsed is None else Step(parsed, problem.describe(parsed))
        node = self._state.add_node(step, operation, parents)
        node.completion, node.model = trajectory.merge_completions(), self.model.name
        node.calls = [sample.call_index for sample in trajectory.samples]
        node.truncated = int(trajectory.samples[-1].is_truncated)
        if len(trajectory.samples) == 1:  # otherwise the prefill is an earlier sample, which `completion` counts
            node.reasoning_prefill_tokens = _count_prefill_tokens(trajectory.question.reasoning_prefix, parents)
        if confidence:
            node.confidence = _compute_mean_token_probability(node.completion)
        for parent in parents:
            parent.expanded = True
        self._state.solution_samples[node] = trajectory.samples
        return node


def _compute_mean_token_probability(completion: Completion) -> float | None:
    """Return the geometric mean, which does not favor short completions, or None for an empty completion."""
    if completion.logprobs:
        return math.exp(fmean(token.logprob for token in completion.logprobs))
    if completion.text.strip():
        raise UserError(
            "Confidence requires token probabilities, but the model returned none. "
            "Use a model that returns log-probabilities, such as model=local, llamacpp or vllm."
        )
    return None
