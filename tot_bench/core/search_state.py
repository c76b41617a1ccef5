"""The mutable state behind `Search`: the graph, the budget, and the single path of model and tool requests."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from .concurrency import map_concurrently
from .errors import BudgetExceededError
from .graph import BestNodeSelector, Node, Selector
from .model import Model
from .problem import Problem, Question, Step
from .request import STEP_KINDS, Kind, Request, ToolCall
from .usage import Budget
from .usage_tracker import MeteredCompletion, RequestBatch, TrackedModel, UsageTracker

T = TypeVar("T")


class SearchState:
    """Creates and visits the nodes of one episode, and enforces its budget. `tool_request` is a request template."""

    def __init__(
        self, problem: Problem[Any], meter: UsageTracker, budget: Budget, tools: Model | None, tool_request: Request
    ) -> None:
        self.problem = problem
        self.verifier = problem  # its `check` scores new nodes. `Search.generate_tests` replaces it
        self.meter = meter
        self.budget = budget
        self.tools = tools
        self.nodes: list[Node] = []
        self.node_by_state: dict[Hashable, Node] = {}  # the first node of each state
        self.solution_samples: dict[Node, Sequence[MeteredCompletion]] = {}  # attributed when the node is visited
        self.num_visited = 0
        self.last_visited: Node | None = None
        self.solution: Node | None = None
        self.exceeded_limit: str | None = None
        self.selector: Selector = BestNodeSelector()
        self.uses_score_magnitude = False  # set by `Strategy.run`
        self.has_open_stream = False
        self._tool_request = tool_request
        self._num_tool_steps = 0
        self._has_async_check = inspect.iscoroutinefunction(problem.check)
        self._unchecked_nodes: dict[Node, None] = {}  # waiting for an async check
        self._answer_groups = AnswerGroups(problem)
        self.root = self.leader = self.add_node(Step(problem.root, problem.statement), Kind.ROOT, ())

    # Budget

    @property
    def remaining_nodes(self) -> int:
        return sys.maxsize if self.budget.nodes is None else self.budget.nodes - self.num_visited

    @property
    def has_usage_limit(self) -> bool:
        budget = self.budget
        return bool(budget.tokens or budget.flops or (budget.usd and not self.meter.is_free))

    def check_node_budget(self) -> None:
        if not self.remaining_nodes:
            raise BudgetExceededError("budget.nodes")

    # Graph

    def can_expand(self, node: Node) -> bool:
        return not node.finished and node.depth < self.problem.max_depth

    def add_node(
        self, step: Step[Any], operation: str, parents: tuple[Node, ...], sample: MeteredCompletion | None = None
    ) -> Node:
        node = Node(
            id=len(self.nodes),
            state=step.state,
            operation=str(operation),
            parents=parents,
            thought=step.thought,
            depth=max([parent.depth for parent in parents], default=-1) + 1,
            finished=False,
            whole=False,
            cumulative_usage=self.meter.attributed_usage,
            confidence=step.confidence,
            completion=sample.completion if sample else None,
            calls=[sample.call_index] if sample else [],
            model=sample.model if sample else None,
        )
        self._apply_verifier(node)
        self.nodes.append(node)
        for parent in parents:
            parent.children.append(node)
        return node

    async def finalize_nodes(self, nodes: Sequence[Node]) -> None:
        """Run the pending tool calls of new step nodes, then group their answers."""
        callers = [node for node in nodes if self.has_tool_call(node.state)]
        for node, observation in zip(callers, await self.run_tools([node.state for node in callers]), strict=True):
            node.state = self.problem.observe(node.state, observation)
            node.thought += f"\nObservation: {observation}"
            self._apply_verifier(node)
        await self.group_answers(nodes)

    async def group_answers(self, nodes: Sequence[Node]) -> None:
        """Complete the pending async checks, then assign each of the new `nodes` to its group in a vote."""
        if self._unchecked_nodes:
            unchecked_nodes, self._unchecked_nodes = self._unchecked_nodes, {}
            await map_concurrently(self._run_async_check, unchecked_nodes)
        for node in nodes:
            if node.whole and (answer := self.problem.answer(node.state)):
                behavior = self.problem.get_behavior(node.state)
                node.answer_group = behavior or await self._answer_groups.get_group_name(answer)

    def enter_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.visit is None:
                self.check_node_budget()
                self.visit_node(node)

    def visit_node(self, node: Node) -> None:
        """Update the leader and, on the first visit of `node`, record the visit index and the usage so far."""
        self.leader = self.selector(node)
        if node.visit is not None:
            return
        for sample in self.solution_samples.get(node, ()):
            self.meter.record_sample_use(sample)
        self.num_visited += 1
        node.visit, node.cumulative_usage, node.leader = self.num_visited, self.meter.attributed_usage, self.leader
        self.last_visited = node
        if node.solved and self.solution is None:
            self.solution = node

    def _apply_verifier(self, node: Node) -> None:
        problem, state = self.problem, node.state
        node.finished, node.whole = problem.is_finished(state), problem.is_whole(state)
        if problem.verify and state is not problem.root:
            if self._has_async_check:
                self._unchecked_nodes[node] = None
            else:
                _set_verifier_score(node, cast("float | None", self.verifier.check(state)))
        first_node = self.node_by_state.setdefault(problem.identity(state), node)
        node.repeat = first_node is not node and node.operation in STEP_KINDS

    async def _run_async_check(self, node: Node) -> None:
        _set_verifier_score(node, await cast("Awaitable[float | None]", self.verifier.check(node.state)))

    # Model requests

    async def fetch_samples(self, model: TrackedModel, questions: Sequence[Question[Any]], num_samples: int) -> None:
        """Request whichever of the first `num_samples` samples of each question are missing."""
        await self.send_batch(model, model.build_missing_requests(questions, num_samples))

    async def take_samples(
        self, model: TrackedModel, questions: Sequence[Question[Any]], num_samples: int, *, fresh: bool
    ) -> list[list[MeteredCompletion]]:
        """Return `num_samples` samples for each entry of `questions`: the first ones or, if `fresh`, new ones."""
        batch: RequestBatch = {}
        num_taken: dict[Hashable, int] = {}
        ends: list[int] = []
        for question in questions:
            key = model.get_key(question)
            num_taken[key] = num_samples + (num_taken.get(key, model.count_samples(question)) if fresh else 0)
            ends.append(num_taken[key])
            batch |= model.build_missing_requests([question], ends[-1])
        await self.send_batch(model, batch)
        pairs = zip(questions, ends, strict=True)
        return [model.get_samples(question, end, start=end - num_samples) for question, end in pairs]

    async def send_batch(self, model: TrackedModel, batch: RequestBatch) -> None:
        """Check the budget and send one round of requests. Every model request of a search passes through here."""
        if batch:
            self.check_node_budget()
            if self.has_usage_limit and (limit := self.budget.find_exceeded_limit(self.meter.usage)):
                raise BudgetExceededError(limit)
            round_index = self.meter.start_round()
            self.meter.record_timing(await model.send_batch(batch), round_index)

    def parse_samples(self, model: TrackedModel, question: Question[T], count: int, node: Node) -> list[T | None]:
        return [self.parse_sample(model, question, sample, node) for sample in model.get_samples(question, count)]

    def parse_sample(
        self, model: TrackedModel, question: Question[T], sample: MeteredCompletion, *nodes: Node
    ) -> T | None:
        """Parse `sample`, attribute its usage, and add its transcript index to the `calls` of `nodes`."""
        self.meter.record_sample_use(sample)
        for node in nodes:
            if sample.call_index not in node.calls:
                node.calls.append(sample.call_index)
        return model.parse_sample(question, sample)

    # Tool requests

    def has_tool_call(self, state: Any) -> bool:
        return self.tools is not None and state is not None and self.problem.tool_call(state) is not None

    def try_reserve_tool_step(self, state: Any, batch_index: int) -> bool:
        """Return whether `state` may become node `batch_index` of a batch: no tool runs beyond `budget.nodes`."""
        if not self.has_tool_call(state):
            return True
        max_nodes = self.budget.nodes
        if max_nodes is not None and (batch_index >= self.remaining_nodes or self._num_tool_steps >= max_nodes):
            self.exceeded_limit = "budget.nodes"
            return False
        self._num_tool_steps += 1
        return True

    async def run_tools(self, states: Sequence[Any]) -> list[str]:
        """Return the observation for each state's tool call. Calls are requests, so the cache can store them."""
        if not (states and self.tools):
            return []
        responses = await asyncio.gather(*(self.tools.complete(self._build_tool_request(state)) for state in states))
        return [completions[0].text for completions in responses]

    def _build_tool_request(self, state: Any) -> Request:
        call = self.problem.tool_call(state)
        assert call is not None
        # The scope is the partial solution, so that a call repeated at a later step runs again.
        scope = self.problem.describe(state)
        return replace(self._tool_request, prompt=repr(call), scope=scope, subject=ToolCall(*call))


def _set_verifier_score(node: Node, score: float | None) -> None:
    node.score, node.solved = score, node.finished and score == 1


class AnswerGroups:
    """Partitions answers into the groups that a majority vote counts, each named by its first normalized answer.

    An answer must equal every member of its group: "5" may equal both "5 km" and "5 kg", which differ.
    """

    def __init__(self, problem: Problem[Any]) -> None:
        self._problem = problem
        self._group_by_answer: dict[str, str] = {}
        self._group_by_normalized_answer: dict[str, str] = {}
        self._groups: list[list[str]] = []

    async def get_group_name(self, answer: str) -> str:
        """Return the name of the group of `answer`. Each new normalized answer is compared only once."""
        if answer not in self._group_by_answer:
            normalized = self._problem.canonical(answer)
            if normalized not in self._group_by_normalized_answer:
                if group := await self._find_matching_group(answer):
                    self._group_by_normalized_answer[normalized] = self._group_by_answer[group[0]]
                    group.append(answer)
                else:
                    self._group_by_normalized_answer[normalized] = normalized
                    self._groups.append([answer])
            self._group_by_answer[answer] = self._group_by_normalized_answer[normalized]
        return self._group_by_answer[answer]

    async def _find_matching_group(self, answer: str) -> list[str] | None:
        find_equal, groups = self._problem.find_equal, self._groups
        while groups and (index := await find_equal(answer, [group[0] for group in groups])) is not None:
            if None not in [await find_equal(answer, [member]) for member in groups[index][1:]]:
                return groups[index]
            groups = groups[index + 1 :]
        return None
