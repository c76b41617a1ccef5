"""Estimates the usage of a run by executing its strategies against the cache and simulators. Nothing is sent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

from tot_bench.core import (
    Backend,
    CapReached,
    Completion,
    Example,
    Kind,
    Model,
    ModelBinding,
    OfflineBackend,
    Request,
    Sampling,
    Task,
    Token,
    Usage,
    UserError,
)
from tot_bench.core.errors import BudgetExceededError
from tot_bench.core.parsing import is_reasoning_requested
from tot_bench.core.request import STEP_KINDS, Labels, is_prompt_billed
from tot_bench.core.usage import CHARS_PER_TOKEN, estimate_tokens
from tot_bench.models.adapter import Adapter
from tot_bench.models.cache import LengthBound, ModelCache, RequestKeys, SamplesByIndex, compute_digest
from tot_bench.models.cache_database import CacheDatabase
from tot_bench.models.client import check_backend, check_prefill, create_adapter, is_billed
from tot_bench.models.endpoint import Endpoint
from tot_bench.models.openai.capabilities import HIGH_MAX_TOKENS
from tot_bench.models.pricing import is_reasoning_model
from tot_bench.models.sim import Blind, SeededModel, Sim
from tot_bench.scorers.reward_scorer import build_reward_completion

from .episode import run_episode
from .jobs import Job, RunConfig


class Scenario(NamedTuple):
    propose_error: float
    judge_error: float
    length_multiplier: float  # real length divided by simulated length
    preamble_tokens: int  # extra tokens at the start of a completion
    ignores_n: bool  # if True, the prompt is billed for each sample
    reasoning_multiplier: float  # as a multiple of the typical length


LOW_USAGE_SCENARIO = Scenario(0.1, 0.05, 1.0, 0, ignores_n=False, reasoning_multiplier=0.15)
TYPICAL_SCENARIO = Scenario(0.3, 0.2, 1.2, 80, ignores_n=False, reasoning_multiplier=1)
HIGH_USAGE_SCENARIO = Scenario(0.6, 0.4, 2.0, 500, ignores_n=True, reasoning_multiplier=3)
SCENARIOS = (TYPICAL_SCENARIO, LOW_USAGE_SCENARIO, HIGH_USAGE_SCENARIO)

TYPICAL_REASONING_TOKENS = 6000
REASONING_EFFORT_MULTIPLIERS = {"minimal": 0.05, "low": 0.25, "high": 1.75, "xhigh": 2.5, "max": 2.5}

NUM_SIMULATED_EPISODES = 100  # in each scenario, over all jobs
EXAMPLES_PER_JOB = range(2, 11)
NUM_REPLAYED_EPISODES = 1000  # from the cache, over all jobs
# For each model of an episode. A strategy may repeat its own prompt until it gets a text that no simulator writes.
MAX_CUSTOM_REQUESTS = 1000
MAX_CUSTOM_TOKENS = 10_000_000


class EstimateRange(NamedTuple):
    low: float
    likely: float
    high: float


@dataclass(frozen=True)
class UsageEstimate:
    requests: EstimateRange
    completions: EstimateRange
    tokens: EstimateRange
    usd: EstimateRange | None  # None when a price is unknown

    @classmethod
    def from_scenarios(cls, usages: Sequence[Usage]) -> "UsageEstimate":
        """Build ranges from the usage in each scenario. The typical scenario comes first."""

        def build_range(values: Sequence[float]) -> EstimateRange:
            return EstimateRange(min(values), values[0], max(values))

        costs = [usage.cost_usd for usage in usages if usage.cost_usd is not None]
        return cls(
            build_range([usage.requests for usage in usages]),
            build_range([usage.completions for usage in usages]),
            build_range([usage.tokens for usage in usages]),
            build_range(costs) if len(costs) == len(usages) else None,
        )


@dataclass(frozen=True)
class Estimate:
    jobs: Sequence[UsageEstimate]  # each as if run alone
    total: UsageEstimate  # excludes cached samples, and counts samples that jobs share once
    warnings: Sequence[str]


async def estimate_usage(run_config: RunConfig) -> Estimate:
    for job in run_config.jobs:
        job.check_backends(check_backend)
    count = max(EXAMPLES_PER_JOB[0], min(EXAMPLES_PER_JOB[-1], NUM_SIMULATED_EPISODES // len(run_config.jobs)))
    with closing(ReadOnlyCache(run_config.options.cache_dir)) as cache:
        gateways = [DryRunGateway(cache, scenario) for scenario in SCENARIOS]
        jobs, totals = [], [Usage()] * len(gateways)
        unparsed_tasks: set[str] = set()
        cached_episodes = 0.0
        for job in run_config.jobs:
            sample = _sample_examples(job.examples, max(count, NUM_REPLAYED_EPISODES // len(run_config.jobs)))
            scale = len(job.examples) / len(sample)
            cached, uncached_examples = await _replay_cached_episodes(job, sample, cache)
            cached_episodes += (len(sample) - len(uncached_examples)) * scale
            usages = []
            for index, gateway in enumerate(gateways):
                metered, uncached, has_parse_failures = await _simulate_episodes(job, uncached_examples, count, gateway)
                usages.append(_scale_usage(cached + metered, scale))
                totals[index] += _scale_usage(uncached, scale)
                if has_parse_failures and gateway.scenario is TYPICAL_SCENARIO:
                    unparsed_tasks.add(job.task.name)
            jobs.append(UsageEstimate.from_scenarios(usages))
    warnings = [
        f"task={name} has no simulator and cannot parse stub completions, so a real search may use far more."
        for name in sorted(unparsed_tasks)
    ]
    warnings += [
        f"{label} is a reasoning model. The estimate includes reasoning tokens, which vary widely by task."
        for label in sorted(gateways[0].reasoning_models)
    ]
    if any(gateway.has_stopped_episode for gateway in gateways):
        warnings.append(
            f"A simulated episode was stopped after {MAX_CUSTOM_REQUESTS:,} requests or {MAX_CUSTOM_TOKENS:,} tokens "
            "of custom prompts, so the estimate is unreliable. Set budget.tokens to limit the real episodes."
        )
    if cached_episodes:
        warnings.append(f"{cached_episodes:,.0f} of {len(run_config.episodes):,} episodes are fully cached.")
    return Estimate(jobs, UsageEstimate.from_scenarios(totals), warnings)


class ReadOnlyCache:
    """Read-only access to the cached samples and metadata of each backend."""

    def __init__(self, cache_dir: Path | None) -> None:
        self._cache = CacheDatabase(cache_dir, read_only=True)
        self._adapters: dict[int, tuple[Backend, Adapter]] = {}
        self._reasoning_token_counts: defaultdict[int, list[int]] = defaultdict(list)

    def get_adapter(self, backend: Backend) -> Adapter:
        if id(backend) not in self._adapters:
            cache = ModelCache(self._cache, compute_digest(dict(backend.identity())), backend.label)
            self._adapters[id(backend)] = backend, create_adapter(backend, cache)
        return self._adapters[id(backend)][1]

    def is_free(self, backend: Backend) -> bool:
        """Return whether `backend` is known to be free. An unpriced name on loopback may be a proxy's alias."""
        if isinstance(backend, Endpoint):
            return backend.free or not (is_billed(backend) or self.get_adapter(backend).may_charge)
        return backend.free or isinstance(backend, OfflineBackend)

    def can_have_samples(self, backend: Backend) -> bool:
        return not isinstance(backend, OfflineBackend) and backend.cached and not self._cache.is_empty

    def get_samples(self, backend: Backend, request: Request) -> SamplesByIndex:
        if not self.can_have_samples(backend):
            return {}
        keys = RequestKeys(request if backend.uses_constraints else replace(request, constraint=None))
        samples = self.get_adapter(backend).get_cached_samples(keys, request.draws)
        self._reasoning_token_counts[id(backend)] += [sample.reasoning_tokens for sample in samples.values()]
        return samples

    def get_min_tokens(self, backend: Backend, request: Request) -> int:
        """Return the length that the one sample of `request` had reached if it was cancelled, or else 0."""
        adapter = self.get_adapter(backend)
        bounds = adapter.cache.get_length_bounds(RequestKeys(request), adapter.get_cache_sampling(request))
        return bounds.get(request.draws[0], LengthBound()).num_tokens

    def estimate_reasoning_tokens(self, backend: Backend, request: Request) -> float:
        """Estimate the mean from cached samples, or else from the request, model name and cached metadata."""
        sampling = request.sampling
        uses_reasoning = is_reasoning_requested(sampling)
        if uses_reasoning is False:
            return 0
        if token_counts := self._reasoning_token_counts[id(backend)]:
            return fmean(token_counts)
        if uses_reasoning is None:
            is_known_reasoner = backend.can_think and is_reasoning_model(backend.label)
            has_reasoned = self.get_adapter(backend).cache.get_metadata("reasons")
            is_continued = backend.min_thinking_tokens or request.reasoning_prefix
            uses_reasoning = bool(has_reasoned or is_known_reasoner or is_continued)
        multiplier = REASONING_EFFORT_MULTIPLIERS.get(sampling.reasoning_effort or "", 1)
        return TYPICAL_REASONING_TOKENS * multiplier if uses_reasoning else 0

    def close(self) -> None:
        self._cache.close()


class DryRunGateway:
    """Replaces the gateway and counts usage. If `scenario` is None, only cached samples are available."""

    def __init__(self, cache: ReadOnlyCache, scenario: Scenario | None) -> None:
        self.cache = cache
        self.scenario = scenario
        self.metered_usage = Usage()  # as episodes count it
        self.uncached_usage = Usage()  # excludes samples that are cached or shared with an earlier job
        self.sampled_keys: set[tuple[bytes, Sampling, str]] = set()
        self.used_stub_model = False  # whether a task had no simulator
        self.has_stopped_episode = False  # at `MAX_CUSTOM_REQUESTS` or `MAX_CUSTOM_TOKENS`
        self.reasoning_models: set[str] = set()

    def bind_model(self, backend: Backend, task: Task, example: Example) -> ModelBinding:
        binding = self._create_binding(backend, task, example)
        assert isinstance(binding.model, DryRunModel)
        return replace(binding, open_sample=binding.model.open_sample, min_thinking_tokens=backend.min_thinking_tokens)

    def _create_binding(self, backend: Backend, task: Task, example: Example) -> ModelBinding:
        if isinstance(backend, OfflineBackend):
            binding = backend.bind_model(task, example)
            return replace(binding, model=DryRunModel(self, backend, binding.model))
        price = backend.known_price()
        if self.scenario is None:
            can_continue = partial(self.cache.get_adapter(backend).can_continue, backend, None)
            model = DryRunModel(self, backend, None)
            return ModelBinding(
                model, backend.sampling, price, backend.uses_constraints, is_instant=True, can_continue=can_continue
            )
        simulator: Model
        try:
            sim = Sim(propose_error=self.scenario.propose_error, judge_error=self.scenario.judge_error)
            simulator, uses_constraints = sim.create_model(task, example), False
        except UserError:
            simulator, uses_constraints, self.used_stub_model = StubModel(), True, True
        model = DryRunModel(self, backend, RandomScoreModel(simulator))
        return ModelBinding(model, backend.sampling, price, uses_constraints, is_instant=True)


@dataclass(frozen=True)
class RandomScoreModel:
    """Adds random rewards and log-probabilities to a model that generates only text."""

    model: Model

    async def complete(self, request: Request) -> Sequence[Completion]:
        if request.kind != Kind.REWARD and request.sampling.logprobs is None:
            return await self.model.complete(request)
        rng, tokens = Random(request.draw_key(0)), estimate_tokens(request.prompt)
        if request.kind == Kind.REWARD:
            return [build_reward_completion([rng.random()], tokens)]
        if request.kind == Kind.LABEL:
            top = tuple((label, -rng.expovariate(1)) for label in request.get_subject_as(Labels).words)
            label, logprob = top[0]
            return [Completion(label, tokens, 1, logprobs=(Token(label, logprob, top),))]
        uniform_logprobs = (Token("", math.log(0.5)),)
        return [replace(completion, logprobs=uniform_logprobs) for completion in await self.model.complete(request)]


class StubModel:
    """Simulates a task that has no simulator: a random allowed choice, or filler text with occasional answers."""

    async def complete(self, request: Request) -> Sequence[Completion]:
        if request.constraint:
            return await Blind().complete(request)
        return await SeededModel(self._generate_text).complete(request)

    @staticmethod
    def _generate_text(request: Request, rng: Random) -> str:
        text = f"Consider case {rng.randrange(10**6)}."
        has_answer = request.kind not in STEP_KINDS or rng.random() < 0.3
        return f"{text}\nAnswer: {rng.randrange(3)}" if has_answer else text


@dataclass
class DryRunModel:
    """Simulates one backend in one episode, using cached samples where they exist."""

    gateway: DryRunGateway
    backend: Backend
    simulator: Model | None
    num_custom_requests: int = 0  # simulated ones only, like `num_custom_tokens`
    num_custom_tokens: int = 0

    async def complete(self, request: Request) -> Sequence[Completion]:
        await check_prefill(self.backend, request)
        samples, uncached_indices = await self._get_samples(request)
        completions = [samples[index] for index in request.draws]
        self.record_usage(request, completions, {index: samples[index] for index in uncached_indices})
        if uncached_indices and request.kind == Kind.CUSTOM and not self.backend.min_thinking_tokens:
            self._check_custom_limits(completions)
        return completions

    def _check_custom_limits(self, completions: Sequence[Completion]) -> None:
        """Count one request of a custom prompt, and raise `BudgetExceededError` if there have been too many."""
        self.num_custom_requests += 1
        self.num_custom_tokens += completions[0].prompt_tokens + sum(item.completion_tokens for item in completions)
        if self.num_custom_requests >= MAX_CUSTOM_REQUESTS or self.num_custom_tokens >= MAX_CUSTOM_TOKENS:
            self.gateway.has_stopped_episode = True
            raise BudgetExceededError("dry run")

    async def open_sample(self, request: Request) -> "DryRunSample":
        await check_prefill(self.backend, request)
        try:
            samples, uncached_indices = await self._get_samples(request)
        except CapReached:
            return DryRunSample(self, request, None, self.gateway.cache.get_min_tokens(self.backend, request))
        return DryRunSample(self, request, samples[request.draws[0]], is_cached=not uncached_indices)

    async def _get_samples(self, request: Request) -> tuple[SamplesByIndex, list[int]]:
        """Return the cached or simulated samples of `request`, and the indices of the simulated ones."""
        samples = self.gateway.cache.get_samples(self.backend, request)
        if uncached_indices := [index for index in request.draws if index not in samples]:
            if self.simulator is None:
                raise CapReached("not in the cache")
            simulated = await self.simulator.complete(replace(request, draws=uncached_indices))
            samples.update(zip(uncached_indices, map(partial(self._scale_completion, request), simulated), strict=True))
        return samples, uncached_indices

    def record_usage(
        self, request: Request, metered: Sequence[Completion], generated: SamplesByIndex, *, is_reusable: bool = True
    ) -> None:
        """Count `metered` as the episode does, and `generated` as billed unless an earlier job has generated them."""
        gateway, backend = self.gateway, self.backend
        if not isinstance(backend, OfflineBackend):
            identity = gateway.cache.get_adapter(backend).cache.identity
            keys = {index: (identity, request.sampling, request.draw_key(index)) for index in generated}
            generated = {index: item for index, item in generated.items() if keys[index] not in gateway.sampled_keys}
            gateway.sampled_keys.update(keys.values() if is_reusable else ())
        gateway.metered_usage += self._compute_usage(metered)
        uncached = self._compute_usage(list(generated.values()))
        is_billable = generated and not gateway.cache.is_free(backend)
        gateway.uncached_usage += uncached if is_billable else replace(uncached, cost_usd=0.0)

    def _scale_completion(self, request: Request, completion: Completion) -> Completion:
        scenario, sampling = self.gateway.scenario, request.sampling
        if scenario is None or isinstance(self.backend, OfflineBackend):
            return completion
        completion_tokens, reasoning_tokens = completion.completion_tokens, 0
        if request.kind not in (Kind.REWARD, Kind.LABEL):
            typical_tokens = self.gateway.cache.estimate_reasoning_tokens(self.backend, request)
            reasoning_tokens = round(typical_tokens * scenario.reasoning_multiplier)
            reasoning_tokens = min(reasoning_tokens, sampling.thinking_tokens or reasoning_tokens)
            completion_tokens = round(completion_tokens * scenario.length_multiplier)
            completion_tokens += scenario.preamble_tokens + reasoning_tokens
        if reasoning_tokens:
            self.gateway.reasoning_models.add(self.backend.label)
        return replace(
            completion,
            prompt_tokens=round(completion.prompt_tokens * scenario.length_multiplier),
            completion_tokens=min(completion_tokens, sampling.max_tokens or HIGH_MAX_TOKENS),
            reasoning_tokens=reasoning_tokens,
            reasoning="." * round(reasoning_tokens * CHARS_PER_TOKEN),  # a strategy may put it in a later prompt
            separate=scenario.ignores_n,
        )

    def _compute_usage(self, completions: Sequence[Completion]) -> Usage:
        prompts = [sample.prompt_tokens for index, sample in enumerate(completions) if is_prompt_billed(index, sample)]
        tokens = sum(prompts), sum(completion.completion_tokens for completion in completions)
        price = self.backend.known_price()
        return Usage(len(prompts), len(completions), *tokens, price.compute_cost(*tokens) if price else None)


@dataclass(frozen=True)
class DryRunSample:
    """A `RunningSample` that is counted when it is closed. Without a completion, only `min_tokens` is cached."""

    model: DryRunModel
    request: Request
    completion: Completion | None
    min_tokens: int = 0
    is_cached: bool = True

    def get_completion(self) -> Completion | None:
        return self.completion

    def generate(self) -> None:
        if self.completion is None:
            raise CapReached("not in the cache")

    async def wait_for_progress(self) -> None:
        pass

    async def close(self, num_metered_tokens: int | None) -> float | None:
        model = self.model
        metered = generated = self.completion or Completion("", estimate_tokens(self.request.prompt))
        if num_metered_tokens is not None:
            metered = replace(metered, completion_tokens=num_metered_tokens)
            is_self_hosted = isinstance(model.backend, Endpoint) and not model.backend.is_remote
            if isinstance(model.backend, OfflineBackend) or (
                is_self_hosted and model.gateway.scenario is not HIGH_USAGE_SCENARIO
            ):  # any other model may run to the end
                generated = metered
        if num_metered_tokens != 0:
            billed = {} if self.is_cached else {self.request.draws[0]: generated}
            model.record_usage(self.request, [metered], billed, is_reusable=num_metered_tokens is None)
        return 0.0


async def _replay_cached_episodes(
    job: Job, examples: Sequence[Example], cache: ReadOnlyCache
) -> tuple[Usage, Sequence[Example]]:
    """Return the usage of the fully cached episodes, and the examples of all others."""
    if not any(not model.free and cache.can_have_samples(model) for model in (job.model, *job.models.values())):
        return Usage(), examples
    cached, uncached_examples = Usage(), []
    for example in examples:
        gateway = DryRunGateway(cache, None)
        if (await run_episode(job, example, gateway)).failure:
            uncached_examples.append(example)
        else:
            cached += gateway.metered_usage
    return cached, uncached_examples


async def _simulate_episodes(
    job: Job, examples: Sequence[Example], count: int, gateway: DryRunGateway
) -> tuple[Usage, Usage, bool]:
    """Simulate `count` examples. Return the extrapolated total and uncached usage, and whether parsing failed."""
    sample, has_parse_failures = _sample_examples(examples, count), False
    gateway.metered_usage, gateway.uncached_usage, gateway.used_stub_model = Usage(), Usage(), False
    for example in sample:
        row = (await run_episode(job, example, gateway)).row
        has_parse_failures |= gateway.used_stub_model and row["parse_failures"] > row["completions"] / 4
    scale = len(examples) / max(1, len(sample))
    return _scale_usage(gateway.metered_usage, scale), _scale_usage(gateway.uncached_usage, scale), has_parse_failures


def _sample_examples(examples: Sequence[Example], max_count: int) -> Sequence[Example]:
    step = math.ceil(len(examples) / max_count)
    return examples[:: step or 1]


def _scale_usage(usage: Usage, factor: float) -> Usage:
    counts = (round(count * factor) for count in astuple(usage)[:4])
    return replace(Usage(*counts), cost_usd=usage.cost_usd and usage.cost_usd * factor)
