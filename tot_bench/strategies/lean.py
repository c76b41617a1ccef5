"""Lazy best-first search: request only the value sample or expansion that the best node of the frontier needs next."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush, nlargest
from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from tot_bench.core import Node, OpenEnded, Search
from tot_bench.core.graph import get_submission_rank

PRIOR_VALUE = 0.5  # the value of an unscored node, and the threshold for a low value
PRIORITY_DECAY = 0.4  # multiplies a node's priority after each low value sample or expansion


class Lean(OpenEnded):
    verdicts: PositiveInt = 1  # the maximum: sampling stops once a value reaches the threshold or a vote is decided
    redraws: NonNegativeInt = 2  # the maximum re-expansions of the root and of a node at or above the threshold
    patience: NonNegativeInt = 10  # the maximum expansions of nodes below the threshold
    parallel: PositiveInt = 1  # nodes per batch

    async def __call__(self, search: Search) -> Node:
        search.select_by(ConfidencePathSelector())
        frontier = Frontier(self, search)
        while not self.is_done(search) and (nodes := frontier.pop(self.parallel)):
            action = frontier.get_next_action(nodes[0])
            batch = [node for node in nodes if frontier.get_next_action(node) == action]
            if action.is_evaluation:
                await search.score(batch, "value", action.repeat_count + 1)
            else:
                parents = frontier.reserve_expansions(batch)
                nodes += await self.expand_nodes(search, parents, self.samples * (action.repeat_count + 1))
            frontier.push(nodes)
        unexpanded = [node for node in search.nodes if search.can_expand(node) and not frontier.expansion_counts[node]]
        search.prune(filter(is_below_threshold, unexpanded))
        return search.leader

    async def expand_nodes(self, search: Search, nodes: list[Node], samples: int) -> list[Node]:
        """Expand `nodes`, and return the new children that the verifier does not reject."""
        search.enter([node for node in nodes if node is not search.root])
        children = await search.generate(nodes, self.generator, samples, max_children=self.max_children, only_new=True)
        children = [child for child in children if child.solved or not child.repeat]
        if search.leader.is_answer:  # until then, even a rejected answer is better than none
            children = [child for child in children if child.score != 0]
        await self.evaluate_eagerly(search, children)
        return [child for child in children if child.score != 0 or child.verdicts]

    async def evaluate_eagerly(self, search: Search, children: list[Node]) -> None:
        """Visit the children that need no request, and run a vote, which needs all siblings at once."""
        await search.score([child for child in children if child.score is not None])
        if search.solution:
            return
        if not self.has_evaluator:
            search.enter([child for child in children if child.finished])
        elif self.evaluator == "vote":
            await self.sample_votes_until_decided(search, [child for child in children if child.score is None])

    async def sample_votes_until_decided(self, search: Search, candidates: list[Node]) -> None:
        for num_votes in range(1, self.verdicts + 1):
            await search.score(candidates, "vote", num_votes)
            vote_counts = [round(node.value * num_votes) for node in candidates]
            first, second = nlargest(2, [*vote_counts, 0, 0])
            if first - second > self.verdicts - num_votes:
                return


class Action(NamedTuple):
    """The next operation on a node: one more value sample, or one more expansion."""

    is_evaluation: bool
    repeat_count: int  # the number of earlier operations of this kind on the node


class Frontier:
    """The open nodes of one episode, in a priority queue."""

    def __init__(self, settings: Lean, search: Search) -> None:
        self.settings = settings
        self.search = search
        self.expansion_counts: Counter[Node] = Counter()
        self.remaining_low_value_expansions = settings.patience
        self._queue: list[tuple[tuple[float, int, int], Node]] = []
        self.push([search.root])

    def push(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            heappush(self._queue, (self.get_sort_key(node), node))

    def pop(self, count: int) -> list[Node]:
        """Remove and return up to `count` of the best nodes that are still open."""
        nodes: list[Node] = []
        while self._queue and len(nodes) < count:
            _, node = heappop(self._queue)
            if self.is_open(node):
                nodes.append(node)
        return nodes

    def get_sort_key(self, node: Node) -> tuple[float, int, int]:
        action = self.get_next_action(node)
        value = node.value if is_scored(node) and not action.is_evaluation else PRIOR_VALUE
        priority = value * PRIORITY_DECAY**action.repeat_count
        # Prefer deep nodes above the threshold. Below it, a shallow node has more paths left to a solution.
        depth_order = node.depth if is_below_threshold(node) else -node.depth
        return -priority, depth_order, node.id

    def get_next_action(self, node: Node) -> Action:
        if self.needs_evaluation(node):
            return Action(is_evaluation=True, repeat_count=node.verdicts)
        return Action(is_evaluation=False, repeat_count=self.expansion_counts[node])

    def needs_evaluation(self, node: Node) -> bool:
        search, settings = self.search, self.settings
        if node is search.root or settings.evaluator != "value":
            return False
        if is_scored(node):
            return is_below_threshold(node) and 0 < node.verdicts < settings.verdicts
        # At the last step, an expansion costs no more than a value sample, and the verifier scores its result.
        is_last_step = not node.finished and node.depth + 1 == search.problem.max_depth
        return not (is_last_step and search.problem.verify and settings.samples == 1)

    def is_open(self, node: Node) -> bool:
        if self.needs_evaluation(node):
            return True
        if not self.search.can_expand(node):
            return False
        if is_below_threshold(node):
            return not self.expansion_counts[node] and self.remaining_low_value_expansions > 0
        can_reexpand = is_scored(node) or node is self.search.root
        return self.expansion_counts[node] <= (self.settings.redraws if can_reexpand else 0)

    def reserve_expansions(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes that may be expanded now, counting those below the threshold against `patience`."""
        allowed = []
        for node in nodes:
            if is_below_threshold(node):
                if not self.remaining_low_value_expansions:
                    continue
                self.remaining_low_value_expansions -= 1
            self.expansion_counts[node] += 1
            allowed.append(node)
        return allowed


def is_scored(node: Node) -> bool:
    return node.score is not None or node.verdicts > 0


def is_below_threshold(node: Node) -> bool:
    return is_scored(node) and node.value < PRIOR_VALUE


class ConfidencePathSelector:
    """Selects the path with the highest total confidence, taking each step's maximum over all branches.

    If steps have no confidence, the order is that of `get_submission_rank`.
    """

    def __init__(self) -> None:
        self._step_confidence: dict[str, float] = defaultdict(float)  # the highest confidence that each step has had
        self._path_confidence: dict[Node, float] = {}  # the sum over its steps
        self._paths_by_step: dict[str, list[Node]] = defaultdict(list)
        self._best_node: Node | None = None

    def __call__(self, node: Node) -> Node:
        if node not in self._path_confidence:
            self._add_path(node)
        changed = self._update_confidence(node) or [node]
        if node is self._best_node:  # its score may have fallen
            self._best_node = max(self._path_confidence, key=self._rank)
        else:
            self._best_node = max([self._best_node or node, *changed], key=self._rank)
        return self._best_node

    def _add_path(self, node: Node) -> None:
        steps = [step.thought for step in node.path()[1:]]
        self._path_confidence[node] = sum(self._step_confidence[step] for step in steps)
        for step in steps:
            self._paths_by_step[step].append(node)

    def _update_confidence(self, node: Node) -> list[Node]:
        """Record a new maximum confidence for the step of `node`, and return the paths whose totals increase."""
        gain = (node.confidence or 0) - self._step_confidence[node.thought]
        if gain <= 0:
            return []
        self._step_confidence[node.thought] += gain
        for path_end in self._paths_by_step[node.thought]:
            self._path_confidence[path_end] += gain
        return self._paths_by_step[node.thought]

    def _rank(self, node: Node) -> tuple[float, ...]:
        is_viable_answer = node.is_answer and node.value > 0
        return (node.solved, is_viable_answer, round(self._path_confidence[node], 9), *get_submission_rank(node))
