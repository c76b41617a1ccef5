"""Builds requests from questions and meters their completions. An episode requests and counts each sample once."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .errors import RequestFailed, UnknownModelError
from .model import ModelBinding
from .parsing import MAX_COMPLETION_CHARS, REASONING_START_TAG, strip_reasoning
from .problem import Question
from .request import Completion, ContentId, Message, Request, Sampling, is_prompt_billed
from .token_time import ROUND_START, LatencyClock, TokenTime
from .usage import Usage, add_costs, compute_flops

T = TypeVar("T")

GENERATOR, EVALUATOR, SCORER = "generator", "evaluator", "scorer"  # the built-in model names

RequestBatch = dict[Hashable, tuple[Question[Any], Request]]  # concurrent requests, by request key


@dataclass(frozen=True, slots=True)
class Call:
    """One entry of an episode's transcript."""

    role: str  # the name of the model
    request: Request
    completions: Sequence[Completion]


@dataclass(eq=False, slots=True)
class MeteredCompletion:
    """One sample, with its usage."""

    call_index: int  # the index of its request in the transcript
    completion: Completion
    usage: Usage
    model: str  # its name
    round_index: int = 0  # set with `finish` by `UsageTracker.record_timing`
    finish: TokenTime = ROUND_START
    is_parsed: bool = False
    is_used: bool = False  # has created or scored a node

    @property
    def is_truncated(self) -> bool:
        return self.completion.finish == "length"

    @property
    def should_be_parseable(self) -> bool:
        """False if it is missing or truncated, which is counted separately from parse failures."""
        return self.completion.finish not in ("unanswered", "length")


class TrackedModel:
    """Stores the samples and sums the usage of one model in one episode. `context` precedes each prompt."""

    def __init__(
        self,
        name: str,
        binding: ModelBinding,
        example: str,
        seed: int,
        transcript: list[Call],
        context: Sequence[Message] = (),
        content_id: ContentId | None = None,
    ) -> None:
        self.name = name
        self.binding = binding
        self.usage = Usage(cost_usd=0.0 if binding.price else None, flops=compute_flops(binding.active_parameters, 0))
        self.billed_usd: float | None = 0.0
        self.counts: Counter[str] = Counter()  # further token counts and completion failures, by column
        self._example = example
        self._content_id = content_id
        self._seed = seed
        self._transcript = transcript
        self._context = tuple(context)
        self._samples: dict[Hashable, list[MeteredCompletion]] = {}
        self._num_reserved_indices: Counter[Hashable] = Counter()  # by streams, whose samples are not in `_samples`
        self._metered_keys: set[Hashable] = set()
        self._locks: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    def get_key(self, question: Question[Any]) -> Hashable:
        """Return `question.request_key` without overrides that equal the model's defaults, as the cache does."""
        if not question.sampling:
            return question.request_key
        sampling, default = self._get_sampling(question), self.binding.sampling
        overrides = {
            name: value for name in question.sampling if (value := getattr(sampling, name)) != getattr(default, name)
        }
        return replace(question, sampling=overrides).request_key

    def build_missing_requests(self, questions: Iterable[Question[Any]], num_samples: int) -> RequestBatch:
        """Build requests for whichever of the first `num_samples` samples of each question are missing."""
        batch: RequestBatch = {}
        for question in questions:
            key = self.get_key(question)
            num_cached = len(self._samples.get(key, ()))
            if num_cached < num_samples and key not in batch:
                offset = self._num_reserved_indices[key]
                batch[key] = question, self.build_request(question, range(offset + num_cached, offset + num_samples))
        return batch

    def count_samples(self, question: Question[Any]) -> int:
        """Return the number of samples that `get_samples` has."""
        return len(self._samples.get(self.get_key(question), ()))

    def count_used_indices(self, question: Question[Any]) -> int:
        """Return the number of sample indices that have been requested or reserved."""
        return self.count_samples(question) + self._num_reserved_indices[self.get_key(question)]

    def reserve_sample_indices(self, question: Question[Any], count: int) -> range:
        """Return `count` unused sample indices, which later requests skip."""
        first_index = self.count_used_indices(question)
        self._num_reserved_indices[self.get_key(question)] += count
        return range(first_index, first_index + count)

    def estimate_usage(self, prompt_tokens: int, completion_tokens: int) -> Usage:
        """Return the usage of further samples of a prompt that has already been counted in tokens."""
        price = self.binding.price
        cost = price.compute_cost(prompt_tokens, completion_tokens) if price else 0.0
        return Usage(0, 0, 0, completion_tokens, cost, compute_flops(self.binding.active_parameters, completion_tokens))

    async def send_batch(self, batch: RequestBatch) -> list[MeteredCompletion]:
        """Send the requests concurrently. Record and return their samples in request order, not arrival order."""
        complete = self.binding.model.complete
        requests = [request for _, request in batch.values()]
        outcomes: Sequence[Sequence[Completion] | BaseException]
        if self.binding.is_instant or len(requests) == 1:
            outcomes = [await complete(request) for request in requests]
        else:
            # One failure must not cancel the other requests: they are billed, and must reach the cache.
            outcomes = await asyncio.gather(*map(complete, requests), return_exceptions=True)
        failures: list[BaseException] = []
        samples: list[MeteredCompletion] = []
        for (question, request), outcome in zip(batch.values(), outcomes, strict=True):
            if isinstance(outcome, BaseException):
                failures.append(outcome)
            elif len(outcome) != len(request.draws):
                failures.append(RequestFailed(f"expected {len(request.draws)} completions, got {len(outcome)}"))
            else:
                samples += self.record_completions(question, request, outcome)
        if failures:
            # A failed request ends only this episode, so it must not hide an error that ends the command.
            fatal_errors = [failure for failure in failures if not isinstance(failure, RequestFailed)]
            raise (fatal_errors or failures)[0]
        return samples

    def get_samples(self, question: Question[Any], count: int, *, start: int = 0) -> list[MeteredCompletion]:
        return self._samples.get(self.get_key(question), [])[start:count]

    def parse_sample(self, question: Question[T], sample: MeteredCompletion) -> T | None:
        """Parse `sample`. A parse failure is counted once, however often the sample is parsed."""
        parse_numbers = question.read_numbers
        parsed = parse_numbers(sample.completion) if parse_numbers else _parse_completion_text(question, sample)
        if parsed is None and not sample.is_parsed and (parse_numbers or sample.should_be_parseable):
            self.counts["parse_failures"] += 1
        sample.is_parsed = True
        return parsed

    async def sample_and_parse(self, question: Question[T], num_samples: int) -> list[T | None]:
        async with self._locks[self.get_key(question)]:  # concurrent calls must not record a sample twice
            await self.send_batch(self.build_missing_requests([question], num_samples))
        return [self.parse_sample(question, sample) for sample in self.get_samples(question, num_samples)]

    def _get_sampling(self, question: Question[Any]) -> Sampling:
        return replace(self.binding.sampling, **question.sampling) if question.sampling else self.binding.sampling

    def build_request(self, question: Question[Any], sample_indices: Sequence[int]) -> Request:
        prompt = question.prompt
        chat: tuple[Message, ...] = ()
        context = self._context if question.history is None else question.history
        prefill = (
            f"{REASONING_START_TAG}\n{question.reasoning_prefix}" if question.reasoning_prefix else question.prefix
        )
        if context or prefill:
            chat = (*context, Message("user", prompt))
            parts = [message.content for message in chat] + [prefill]
            prompt = "\n\n".join(part for part in parts if part)
        return Request(
            kind=str(question.kind),
            prompt=prompt,
            draws=sample_indices,
            sampling=self._get_sampling(question),
            seed=self._seed,
            example=self._example,
            scope=question.scope,
            states=question.states,
            subject=question.subject,
            constraint=question.constraint() if question.constraint and self.binding.constrained else None,
            chat=chat,
            prefix=question.prefix,
            content_id=self._content_id,
            reasoning_prefix=question.reasoning_prefix,
        )

    def record_completions(
        self, question: Question[Any], request: Request, completions: Sequence[Completion]
    ) -> list[MeteredCompletion]:
        """Meter `completions` as the next samples of `question`, add them to the transcript, and return them."""
        samples = self.meter_completions(question, request, completions)
        self._samples.setdefault(self.get_key(question), []).extend(samples)
        return samples

    def meter_completions(
        self, question: Question[Any], request: Request, completions: Sequence[Completion]
    ) -> list[MeteredCompletion]:
        """Add `completions` to the usage and the transcript, and return them with their usage."""
        samples: list[MeteredCompletion] = []
        is_new_prompt = (key := self.get_key(question)) not in self._metered_keys
        self._metered_keys.add(key)
        for index, completion in enumerate(completions):
            usage = self._meter_completion(
                completion, is_first=is_new_prompt and not index, is_billed=is_prompt_billed(index, completion)
            )
            samples.append(MeteredCompletion(len(self._transcript), completion, usage, self.name))
            self.usage += usage
            self.billed_usd = add_costs(self.billed_usd, completion.billed_usd)
            if completion.reasoning_tokens:
                self.counts["reasoning_tokens"] += completion.reasoning_tokens
            if question.requires_full_completion and (failure_type := _get_failure_type(request, completion)):
                self.counts[failure_type] += 1
        self._transcript.append(Call(self.name, request, completions))
        return samples

    def _meter_completion(self, completion: Completion, *, is_first: bool, is_billed: bool) -> Usage:
        """Return the usage of `completion`. A prompt counts once in tokens and FLOPs, but once per request in USD."""
        price, completion_tokens = self.binding.price, completion.completion_tokens
        counted_prompt_tokens = completion.prompt_tokens if is_first else 0
        flops = compute_flops(self.binding.active_parameters, counted_prompt_tokens + completion_tokens)
        if not is_billed:
            return Usage(0, 1, 0, completion_tokens, price.compute_cost(0, completion_tokens) if price else None, flops)
        prompt_tokens, cached_tokens = completion.prompt_tokens, completion.cached_tokens
        self.counts["cached_tokens"] += cached_tokens
        self.counts["reread_tokens"] += 0 if is_first else prompt_tokens
        tokens = (prompt_tokens, completion_tokens, cached_tokens, completion.cache_write_tokens)
        cost = price.compute_cost(*tokens) if price else None
        return Usage(1, 1, counted_prompt_tokens, completion_tokens, cost, flops)


def _parse_completion_text(question: Question[T], sample: MeteredCompletion) -> T | None:
    text = strip_reasoning(sample.completion.text)
    if sample.is_truncated:  # the missing text might have retracted any answer or score
        text = text.rpartition("\n")[0] if question.parse_by_line else ""
    is_prefill_complete = bool(question.prefix) and sample.completion.finish == "stop"
    if len(text) > MAX_COMPLETION_CHARS or not (text.strip() or is_prefill_complete):
        return None
    return question.read(text)


def _get_failure_type(request: Request, completion: Completion) -> str | None:
    """Return the column that counts this completion's failure, or None if it did not fail."""
    if completion.finish == "stop":
        return None if completion.text.strip() or request.prefix else "empty_replies"
    return "truncations" if completion.finish == "length" else completion.finish


class UsageTracker:
    """The usage and transcript of one episode's models. The runner reads it; a strategy must not.

    Args:
        bindings: The model of each name. It has `GENERATOR` and `EVALUATOR`, and `SCORER` if the job has a scorer.
        contexts: The messages that precede each prompt, for each of those three purposes.
        track_model: A function of a name, its binding, the transcript and a context.
    """

    def __init__(
        self,
        bindings: Mapping[str, ModelBinding],
        contexts: Mapping[str, Sequence[Message]],
        track_model: Callable[[str, ModelBinding, list[Call], Sequence[Message]], TrackedModel],
    ) -> None:
        self.transcript: list[Call] = []
        self.rounds = 0  # sequential batches of requests
        self.illegal_steps = 0
        self._bindings, self._contexts, self._track_model = bindings, contexts, track_model
        self._models: dict[tuple[str, str], TrackedModel] = {}  # by name and purpose
        for name in bindings:  # an unknown price or size applies to every episode, whether or not it uses that model
            self.get_model(name, name if name in contexts else GENERATOR)
        self.generator, self.evaluator = self._models[GENERATOR, GENERATOR], self._models[EVALUATOR, EVALUATOR]
        self.scorer = self._models.get((SCORER, SCORER))
        self._clock, self._attributed_clock = LatencyClock(), LatencyClock()
        # `usage` grows by whole batches. This grows as each sample is used, which gives the usage at each visit.
        self.attributed_usage = self.usage

    def get_model(self, name: str, purpose: str = GENERATOR) -> TrackedModel:
        """Return the model `name` with the context of `purpose`, or raise `UnknownModelError`."""
        if (name, purpose) not in self._models:
            if name not in self._bindings or (name == SCORER and purpose != SCORER):
                raise UnknownModelError(name, [known for known in self._bindings if known != SCORER])
            binding, context = self._bindings[name], self._contexts[purpose]
            self._models[name, purpose] = self._track_model(name, binding, self.transcript, context)
        return self._models[name, purpose]

    @property
    def models(self) -> list[TrackedModel]:
        """Every tracked model. A name that both generates and evaluates appears twice."""
        return list(self._models.values())

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        usages: dict[str, Usage] = {}
        for model in self._models.values():
            usages[model.name] = usages[model.name] + model.usage if model.name in usages else model.usage
        return usages

    @property
    def usage(self) -> Usage:
        usage = Usage(sequential_tokens=self._clock.tokens, latency_seconds=self._clock.seconds)
        return sum([model.usage for model in self._models.values()], usage)

    @property
    def is_free(self) -> bool:
        prices = [binding.price for binding in self._bindings.values()]
        return not any(price and (price.input or price.output) for price in prices)

    @property
    def time(self) -> TokenTime:
        """The token time since the start of the episode."""
        return TokenTime(self._clock.tokens, self._clock.seconds)

    def record_wait(self, round_index: int, offset: TokenTime) -> None:
        """Record that the strategy has waited until `offset` of a round."""
        self._clock.record_finish(round_index, offset)

    def start_round(self) -> int:
        """Return the index of a new round, which starts in token time when all earlier rounds have ended."""
        self.rounds += 1
        return self.rounds

    def record_timing(self, samples: Iterable[MeteredCompletion], round_index: int) -> None:
        """Record that `samples` started at the beginning of a round."""
        for sample in samples:
            sample.round_index, sample.finish = round_index, ROUND_START.advance_by(sample.completion)
            self._clock.record_finish(round_index, sample.finish)

    def record_sample_use(self, sample: MeteredCompletion) -> None:
        if not sample.is_used:
            sample.is_used = True
            clock = self._attributed_clock
            clock.record_finish(sample.round_index, sample.finish)
            usage = self.attributed_usage = self.attributed_usage + sample.usage
            usage.sequential_tokens, usage.latency_seconds = clock.tokens, clock.seconds
