"""The interface between a strategy and one episode: its thought graph, its models and its budget."""

import math
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from random import Random
from typing import Any, TypeVar, cast, get_args

from .custom_prompt import CustomPrompt
from .errors import UserError
from .graph import Node, Selector
from .model import Model, ModelBinding
from .problem import Problem, Style
from .request import ContentId, Kind, Message, Request
from .sample_stream import SampleStream
from .scorer import Scorer
from .search_operations import EvaluationMode, ExpansionMode, NodeEvaluator, NodeExpander
from .search_state import SearchState
from .solution_sampler import SolutionSampler
from .usage import Budget
from .usage_tracker import EVALUATOR, GENERATOR, SCORER, Call, TrackedModel, UsageTracker

__all__ = ["EvaluationMode", "ExpansionMode", "Search"]

AsyncMethod = TypeVar("AsyncMethod", bound=Callable[..., Coroutine[Any, Any, Any]])


def _reject_concurrent_calls(method: AsyncMethod) -> AsyncMethod:
    """Raise `UserError` on overlapping calls, which would race on sample indices, node ids and the budget."""

    @wraps(method)
    async def call_exclusively(search: "Search", /, *args: Any, **kwargs: Any) -> Any:
        if search._running_method:
            raise UserError(
                f"search.{method.__name__}() was called while search.{search._running_method}() was running. "
                "Await one call at a time, and pass it all the nodes: its requests run concurrently."
            )
        search._running_method = method.__name__
        try:
            return await method(search, *args, **kwargs)
        finally:
            search._running_method = None

    return cast(AsyncMethod, call_exclusively)


class Search:
    """The search of one episode. Every node and request passes through it, so all strategies are metered alike.

    The async methods share this contract:

    - The requests of a call run concurrently and its nodes are created in a fixed order, so the result does not
      depend on the order in which completions arrive.
    - Samples are indexed, and `samples=n` means the first n. Repeating a call sends no request; a larger n requests
      only the missing samples. `extend`, `stream` and `fresh=True` always take new samples.
    - `model` is "generator", "evaluator" or one of `model_names`; any other raises `UserError`. Each model has its
      own samples.
    - A call raises `BudgetExceededError` if it needs a request that the budget does not allow, `RequestFailed` if a
      request fails after its retries, and `UserError` if another call is still running. A strategy does not catch
      these: after `BudgetExceededError`, `Strategy.run` submits `leader`.

    Args:
        problem: The verifier, prompts and parsers of the example.
        model: The generator.
        evaluator: The model for value and vote prompts. Defaults to `model`.
        models: Further models, by name.
        scorer: A replacement for the value and vote prompts.
        scorer_model: The model for the prompts of `scorer`. Defaults to `evaluator`.
        budget: The limits of the episode. Defaults to none.
        example: The example's id, which is part of each request's cache key.
        seed: The seed of `rng` and of each request.
        tools: A model that returns the observation for each `Kind.TOOL` request.
        content_id: A replacement for `example` in cache keys.

    Attributes:
        root: The node of the problem's initial state.
        nodes: All nodes, in creation order.
        model_names: The names in `models`, in order.
        rng: The only source of randomness that a strategy may use.
        meter: The usage and transcript of the episode, for the runner. A strategy must not read it.
    """

    def __init__(
        self,
        problem: Problem[Any],
        model: ModelBinding,
        *,
        evaluator: ModelBinding | None = None,
        models: Mapping[str, ModelBinding] | None = None,
        scorer: Scorer | None = None,
        scorer_model: ModelBinding | None = None,
        budget: Budget | None = None,
        example: str = "",
        seed: int = 0,
        tools: Model | None = None,
        content_id: ContentId | None = None,
    ) -> None:
        def track_model(
            name: str, binding: ModelBinding, transcript: list[Call], context: Sequence[Message]
        ) -> TrackedModel:
            return TrackedModel(name, binding, example, seed, transcript, context, content_id)

        system = [Message("system", problem.prompts.system)] if problem.prompts.system else []
        contexts = {GENERATOR: list(system), EVALUATOR: system}
        for prompt, completion in problem.fewshot_examples:
            contexts[GENERATOR] += [Message("user", prompt), Message("assistant", completion)]
        bindings = {GENERATOR: model, EVALUATOR: evaluator or model, **(models or {})}
        if scorer:
            bindings[SCORER] = scorer_model or bindings[EVALUATOR]
            contexts[SCORER] = system if scorer.uses_system_prompt else []
        self.meter = UsageTracker(bindings, contexts, track_model)
        tool_request = Request(Kind.TOOL, "", [0], seed=seed, example=example, content_id=content_id)
        self._state = SearchState(problem, self.meter, budget or Budget(), tools, tool_request)
        self._samplers: dict[str, SolutionSampler] = {}  # by model name, like the next two
        self._expanders: dict[str, NodeExpander] = {}
        self._evaluators: dict[str, NodeEvaluator] = {}
        if self.meter.scorer:
            self._evaluators[EVALUATOR] = NodeEvaluator(self._state, self.meter.scorer, scorer)
        self._running_method: str | None = None
        self.problem, self.root, self.nodes = problem, self._state.root, self._state.nodes
        self.model_names = tuple(models or ())
        self.rng = Random(f"{seed}|{example}")

    def _get_sampler(self, model: str) -> SolutionSampler:
        if model not in self._samplers:
            self._samplers[model] = SolutionSampler(self._state, self.meter.get_model(model))
        return self._samplers[model]

    def _get_expander(self, model: str) -> NodeExpander:
        if model not in self._expanders:
            self._expanders[model] = NodeExpander(self._state, self.meter.get_model(model))
        return self._expanders[model]

    def _get_evaluator(self, model: str) -> NodeEvaluator:
        if model not in self._evaluators:
            self._evaluators[model] = NodeEvaluator(self._state, self.meter.get_model(model, EVALUATOR))
        return self._evaluators[model]

    # Creating nodes

    @_reject_concurrent_calls
    async def attempt(
        self, style: Style, samples: int = 1, *, confidence: bool = False, model: str = GENERATOR
    ) -> list[Node]:
        """Sample independent complete solutions, as unvisited children of the root.

        Args:
            style: "io" for the answer alone, or "cot" for reasoning before the answer.
            samples: The total number of solutions, including those of earlier calls.
            confidence: Whether to set `Node.confidence` to the geometric mean of the token probabilities.
            model: The name of the model.

        Returns:
            One node per sample, or fewer if a limit sets `cut_by`. An unparseable sample is a node with no answer.

        Raises:
            UserError: If `confidence` is set and the model returns no log-probabilities.
        """
        return await self._get_sampler(model).sample_solutions(style, samples, confidence)

    @_reject_concurrent_calls
    async def complete(
        self, prompts: Sequence[CustomPrompt], samples: int = 1, *, fresh: bool = False, model: str = GENERATOR
    ) -> list[list[Node]]:
        """Sample `samples` complete solutions to each of a strategy's own `prompts`, from the model named `model`.

        With `fresh`, each entry gets samples that no other entry or earlier call has used.

        Returns:
            For each prompt, one unvisited node per sample. An unparseable sample is a node with only its `text`.

        Raises:
            UserError: If a prompt is invalid, or has a prefill that the model does not support.
        """
        if not (isinstance(prompts, Sequence) and all(isinstance(prompt, CustomPrompt) for prompt in prompts)):
            raise UserError(f"search.complete() takes a list of CustomPrompt, got {prompts!r:.80}.")
        return await self._get_sampler(model).complete_prompts(prompts, samples, fresh)

    def stream(
        self, prompt: Style | CustomPrompt = "cot", *, confidence: bool = False, model: str = GENERATOR
    ) -> SampleStream:
        """Return a context manager that starts new solutions, iterates over them as they finish, and cancels the rest.

        `prompt` is a style or a strategy's own prompt. `confidence` and `model` are as in `attempt`.
        """
        sampler = self._get_sampler(model)
        if not isinstance(prompt, CustomPrompt):
            if prompt not in get_args(Style):
                raise UserError(f"search.stream() takes 'io', 'cot' or a CustomPrompt, got {prompt!r:.80}.")
            return SampleStream(self._state, sampler, sampler.get_question(prompt, confidence), (self.root,))
        if confidence:
            prompt = replace(prompt, sampling={"logprobs": 1, **prompt.sampling})
        question = prompt.build_question(self.problem)
        return SampleStream(self._state, sampler, question, tuple(prompt.parents) or (self.root,))

    @_reject_concurrent_calls
    async def generate(
        self,
        nodes: Sequence[Node],
        mode: ExpansionMode = "propose",
        samples: int = 1,
        *,
        max_children: int | None = None,
        reflections: Sequence[str] = (),
        only_new: bool = False,
        model: str = GENERATOR,
    ) -> list[Node]:
        """Expand each node into a child for every legal step in its samples.

        Args:
            nodes: The parents. Those for which `can_expand` is false are skipped.
            mode: "propose" for several steps per completion, or "sample" for one.
            samples: The number of completions per parent.
            max_children: The maximum number of children that this call adds to each parent.
            reflections: Texts from `reflect` to add to the prompt.
            only_new: Whether to omit children that earlier calls created.
            model: The name of the model.

        Returns:
            The children, grouped by parent, in descending order of stated confidence or else in the model's order.

        Raises:
            UserError: If the task does not support `mode`.
        """
        parents = list(filter(self.can_expand, nodes))
        new_nodes = await self._get_expander(model).expand_nodes(parents, mode, samples, max_children, reflections)
        if only_new:
            return new_nodes
        children = [child for parent in parents for child in parent.children]
        return [child for child in children if child.operation == mode and child.model == model]

    @_reject_concurrent_calls
    async def extend(
        self, nodes: Sequence[Node], mode: ExpansionMode = "sample", *, model: str = GENERATOR
    ) -> list[Node | None]:
        """Advance each entry by one step, with a sample that no other entry or earlier `extend` call has used.

        Args:
            nodes: The entries. A node may appear several times.
            mode: As in `generate`. If a completion has several steps, `rng` chooses one.
            model: The name of the model.

        Returns:
            For each entry, its successor; the entry itself if it cannot be expanded; or None if its sample has no
            legal step. Entries that reach the same state get the same node.

        Raises:
            UserError: If the task does not support `mode`.
        """
        return await self._get_expander(model).advance_nodes(nodes, mode, self.rng)

    @_reject_concurrent_calls
    async def refine(
        self,
        nodes: Sequence[Node],
        samples: int = 1,
        *,
        reflections: Sequence[str] = (),
        critique: bool = False,
        model: str = GENERATOR,
    ) -> list[list[Node]]:
        """Rewrite complete solutions, given the verifier's feedback.

        Args:
            nodes: The solutions.
            samples: The number of completions per node.
            reflections: Texts from `reflect` to add to the prompt.
            critique: Whether to add the evaluator's lowest-scoring completion to the feedback.
            model: The name of the model.

        Returns:
            For each node, one rewrite per parseable sample.
        """
        expander, questions = self._get_expander(model), []
        for node in nodes:
            feedback = "\n".join(filter(None, [self.feedback(node), node.critique if critique else None]))
            question = expander.add_reflections(self.problem.refine(node.state, feedback or None), reflections)
            # Without the depth in its scope, an unchanged rewrite would get the same sample in every later round.
            questions.append(replace(question, scope=f"{question.scope}|depth {node.depth}"))
        return await expander.derive_nodes([[node] for node in nodes], questions, samples)

    @_reject_concurrent_calls
    async def aggregate(
        self, groups: Sequence[Sequence[Node]], samples: int = 1, *, fresh: bool = False, model: str = GENERATOR
    ) -> list[list[Node]]:
        """Merge the nodes of each group into one state.

        Args:
            groups: Each is a set of candidate solutions, or the solved parts of a `split`.
            samples: The number of completions per group.
            fresh: As in `complete`.
            model: The name of the model.

        Returns:
            For each group, one node per parseable sample, whose parents are the group.
        """
        questions = [self.problem.aggregate([node.state for node in group]) for group in groups]
        return await self._get_expander(model).derive_nodes(groups, questions, samples, fresh=fresh)

    @_reject_concurrent_calls
    async def split(self, nodes: Sequence[Node], *, model: str = GENERATOR) -> list[list[Node]]:
        """Decompose each of `nodes` into subproblems, with the model named `model`.

        Returns:
            For each node, its parts: none if `can_split` is false or the completion is unparseable.
        """
        questions = {node: question for node in nodes if (question := self.problem.split(node.state))}
        groups = [[node] for node in questions]
        parts = await self._get_expander(model).derive_nodes(groups, list(questions.values()), 1, multiple_states=True)
        parts_by_node = dict(zip(questions, parts, strict=True))
        return [parts_by_node.get(node, []) for node in nodes]

    @_reject_concurrent_calls
    async def conclude(self, node: Node, *, model: str = GENERATOR) -> Node:
        """Generate a final answer from the partial solution in `node` with the model named `model`, and visit it.

        Returns:
            The answer, or `node` if it is finished, the task has no such prompt or the completion is unparseable.
        """
        question = None if node.finished else self.problem.conclude(node.state)
        if question is None:
            return node
        (answers,) = await self._get_expander(model).derive_nodes([[node]], [question], 1)
        self.enter(answers)
        return answers[0] if answers else node

    @_reject_concurrent_calls
    async def reflect(self, nodes: Sequence[Node], *, model: str = GENERATOR) -> list[str]:
        """Generate a reflection on each failed solution in `nodes`, with the model named `model`.

        Returns:
            The non-empty reflections, to pass to `generate` or `refine`.
        """
        tracked = self.meter.get_model(model)
        questions = [self.problem.reflect(node.state, self.feedback(node)) for node in nodes]
        await self._state.fetch_samples(tracked, questions, 1)
        pairs = zip(nodes, questions, strict=True)
        return [
            text for node, question in pairs for text in self._state.parse_samples(tracked, question, 1, node) if text
        ]

    @_reject_concurrent_calls
    async def generate_tests(self, samples: int | None = None) -> None:
        """Have the generator write tests, which replace the public tests for all later nodes.

        Args:
            samples: The number of completions, capped by a recording. Defaults to `Problem.num_test_samples`.

        Raises:
            UserError: If the task cannot generate tests, or `samples` is set and a recording has none.
        """
        model, question = self.meter.generator, self.problem.write_tests()
        count, num_recorded = samples or self.problem.num_test_samples, model.binding.num_recorded_test_samples
        if samples and num_recorded == 0:
            raise UserError("This strategy requires generated tests, so each row of task.data needs test_samples.")
        if count := count if num_recorded is None else min(count, num_recorded):
            await self._state.fetch_samples(model, [question], count)
            parsed = self._state.parse_samples(model, question, count, self.root)
            self._state.verifier = self.problem.with_tests([test for tests in parsed for test in tests or ()])

    # Visiting nodes. The first visit of a node counts against `budget.nodes`.

    @_reject_concurrent_calls
    async def score(
        self, nodes: Sequence[Node], mode: EvaluationMode = "value", verdicts: int = 1, *, model: str = EVALUATOR
    ) -> None:
        """Visit nodes in order, and set `Node.score` on those that the verifier has not scored.

        If a node is a verified solution, only it and the complete answers that took a completion of their own are
        visited. Those must count against the budget, or best-of-N would cost one node.

        Args:
            nodes: The nodes to visit.
            mode: "value" scores each node independently, "vote" gives each its fraction of the votes, and "none"
                sends no request. The job's scorer, if there is one, replaces the model named "evaluator".
            verdicts: The number of evaluator samples per prompt.
            model: The name of the model. Its scores replace those of any other.

        Raises:
            BudgetExceededError: If the nodes exceed `budget.nodes`. Those within it are scored first.
        """
        await self._get_evaluator(model).score_nodes(nodes, mode, verdicts)

    def enter(self, nodes: Sequence[Node]) -> None:
        """Visit the unvisited `nodes` in order, without scoring them.

        Raises:
            BudgetExceededError: At the first node that exceeds `budget.nodes`.
        """
        self._state.enter_nodes(nodes)

    # Recording a strategy's decisions

    def prefer(self, node: Node) -> None:
        """Make `node` the `leader` until the next call of `prefer` or `select_by`."""
        self.select_by(lambda _: node, start=node)
        if self._state.last_visited:
            self._state.last_visited.leader = node

    def select_by(self, selector: Selector, start: Node | None = None) -> None:
        """Replace the rule that chooses `leader`.

        Args:
            selector: A function that receives each node as it is visited or rescored, and returns the new leader.
            start: A node to pass to `selector` immediately.
        """
        self._state.selector = selector
        if start:
            self._state.leader = selector(start)

    def prune(self, nodes: Iterable[Node]) -> None:
        """Set `Node.pruned` on `nodes`, for the diagnosis and the report. A pruned node can still be expanded."""
        for node in nodes:
            node.pruned = True

    @contextmanager
    def limited_to(self, nodes: int | None) -> Iterator[None]:
        """Replace `budget.nodes` with `nodes` inside a `with` block. Earlier visits count; None means no limit."""
        budget = self.budget
        self._state.budget = budget.model_copy(update={"nodes": nodes})
        try:
            yield
        finally:
            self._state.budget = budget

    # Reading the state

    def can_expand(self, node: Node) -> bool:
        """Return whether `node` is unfinished and shallower than `problem.max_depth`."""
        return self._state.can_expand(node)

    def can_split(self, node: Node) -> bool:
        """Return whether the task can decompose `node` into subproblems."""
        return self.problem.split(node.state) is not None

    def feedback(self, node: Node) -> str | None:
        """Return the errors that the verifier finds in `node`, or None if there are none or `task.verify` is off."""
        return self.problem.feedback(node.state) if self.problem.verify else None

    @property
    def task_prompt(self) -> str:
        """The task's prompt for a complete solution, which states the problem and the answer format."""
        return self.problem.attempt("cot").prompt

    @property
    def leader(self) -> Node:
        """The best node so far, which is submitted if the budget ends the search."""
        return self._state.leader

    @property
    def solution(self) -> Node | None:
        """The first visited node that the verifier accepts as a solution."""
        return self._state.solution

    @property
    def budget(self) -> Budget:
        """The current limits of the episode."""
        return self._state.budget

    @property
    def cut_by(self) -> str | None:
        """The limit, such as "budget.tokens", that made a call return fewer nodes than requested."""
        return self._state.exceeded_limit

    @property
    def nodes_visited(self) -> int:
        """The number of nodes counted against `budget.nodes`."""
        return self._state.num_visited

    @property
    def nodes_left(self) -> int:
        """The number of further nodes that may be visited; `sys.maxsize` without a node budget."""
        return self._state.remaining_nodes

    @property
    def budget_limits_spend(self) -> bool:
        """Whether there is a token or FLOP budget, or a USD budget and a model with a nonzero price."""
        return self._state.has_usage_limit

    @property
    def share_spent(self) -> float:
        """The largest used fraction of `budget.tokens`, `budget.usd` and `budget.flops`; 0 if none is set."""
        usage, budget = self.meter.usage, self.budget
        pairs = (usage.tokens, budget.tokens), (usage.cost_usd, budget.usd), (usage.flops, budget.flops)
        return max((used or 0) / (limit or math.inf) for used, limit in pairs)
