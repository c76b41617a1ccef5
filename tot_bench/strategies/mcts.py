"""Monte Carlo tree search by UCT (Kocsis and Szepesvári 2006), with the evaluator's scores as rewards."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

from pydantic import NonNegativeFloat, PositiveInt

from tot_bench.core import Node, OpenEnded, Search
from tot_bench.core.graph import best_first

MAX_ROOT_ROUNDS = 4


class UCTTree:
    """The UCT statistics. Selection only enters subtrees with an open leaf, so it always reaches one."""

    def __init__(self, root: Node, exploration: float) -> None:
        self.root = root
        self.exploration = exploration
        self.visit_counts: Counter[Node] = Counter()
        self.reward_counts: Counter[Node] = Counter()  # visits that had a reward
        self.mean_rewards: defaultdict[Node, float] = defaultdict(float)
        self.rollout_queue: list[Node] = []  # open leaves to select next, regardless of UCB
        self._open_leaves: set[Node] = set()
        self._open_leaf_counts: Counter[Node] = Counter()
        self.add_open_leaf(root)

    @property
    def is_exhausted(self) -> bool:
        return not self._open_leaves

    def add_open_leaf(self, leaf: Node) -> None:
        self._open_leaves.add(leaf)
        self._open_leaf_counts.update(leaf.path())

    def select(self, count: int) -> list[Node]:
        """Remove and return up to `count` open leaves. Virtual visits spread the selections across the tree."""
        paths: list[list[Node]] = []
        while self._open_leaves and len(paths) < count:
            path = self.rollout_queue.pop(0).path() if self.rollout_queue else [self.root]
            while path[-1] not in self._open_leaves:
                open_children = [child for child in path[-1].children if self._open_leaf_counts[child]]
                path.append(max(open_children, key=self.compute_ucb))
            self._open_leaves.remove(path[-1])
            self._open_leaf_counts.subtract(path)
            self.visit_counts.update(path)
            paths.append(path)
        for path in paths:
            self.visit_counts.subtract(path)
        return [path[-1] for path in paths]

    def compute_ucb(self, node: Node) -> float:
        if not self.visit_counts[node]:
            return math.inf
        uncertainty = math.sqrt(math.log(self.visit_counts[node.parents[0]]) / self.visit_counts[node])
        return self.mean_rewards[node] + self.exploration * uncertainty

    def backpropagate(self, leaf: Node, reward: float | None) -> None:
        """Count a visit on the path to `leaf`, and update the mean rewards unless `reward` is None."""
        for node in leaf.path():
            self.visit_counts[node] += 1
            if reward is not None:
                self.reward_counts[node] += 1
                self.mean_rewards[node] += (reward - self.mean_rewards[node]) / self.reward_counts[node]


class MCTS(OpenEnded):
    exploration: NonNegativeFloat = math.sqrt(2)
    parallel: PositiveInt = 4  # selections in one batch of requests
    rollout: bool = True  # follow each selection greedily, until it finishes or scores 0

    async def __call__(self, search: Search) -> Node:
        tree = UCTTree(search.root, self.exploration)
        while not tree.is_exhausted and not self.is_done(search):
            await self.run_iteration(search, tree)
        return search.leader

    async def run_iteration(self, search: Search, tree: UCTTree, reflections: Sequence[str] = ()) -> list[Node]:
        """Run selection, expansion, evaluation and backpropagation, and return the evaluated nodes."""
        leaves = tree.select(self.parallel)
        unvisited = [leaf for leaf in leaves if leaf.visit is None and leaf is not search.root]
        parents = [leaf for leaf in leaves if leaf not in unvisited]
        children = await self.expand_new(search, parents, reflections)
        if not children and search.root in parents and search.problem.max_depth == 1:
            children = await self.resample_root(search)
        if failures := [parent for parent in parents if self.should_rewrite(search, parent)]:
            children += await self.rewrite_answers(search, failures)
        evaluated = unvisited + self.select_children_to_score(tree, children)
        await self.evaluate(search, evaluated)
        search.prune(filter(self.should_prune, evaluated))
        for node in evaluated:
            tree.backpropagate(node, self.compute_reward(node))
            if (search.can_expand(node) or self.should_rewrite(search, node)) and not node.pruned:
                tree.add_open_leaf(node)
        if self.rollout:
            tree.rollout_queue += select_rollout_nodes(search, leaves, evaluated)
        return evaluated

    async def resample_root(self, search: Search) -> list[Node]:
        """Request further samples until one is parseable, since a search with no first answer would end at once."""
        for round_count in range(2, MAX_ROOT_ROUNDS + 1):
            sample_count = round_count * self.samples
            if children := await search.generate(
                [search.root], self.generator, sample_count, max_children=self.max_children
            ):
                return children
        return []

    def should_rewrite(self, search: Search, node: Node) -> bool:
        """Return whether `node` is a failed answer to a one-step problem, such as a program, and so has rewrites."""
        problem = search.problem
        if problem.max_depth > 1 or not node.finished or node.score is None or node.score >= self.accept:
            return False
        # Equal answers at one depth have the same prompt and samples, so only the first is rewritten.
        key, earlier_nodes = problem.identity(node.state), search.nodes[: node.id]
        return not any(other.depth == node.depth and problem.identity(other.state) == key for other in earlier_nodes)

    async def rewrite_answers(self, search: Search, failures: Sequence[Node]) -> list[Node]:
        return [node for group in await search.refine(failures, self.samples, critique=True) for node in group]

    def select_children_to_score(self, tree: UCTTree, children: list[Node]) -> list[Node]:
        """Return at least one child of each leaf. The others become open leaves until a selection reaches them."""
        chosen = []
        for _, group in groupby(children, key=lambda child: child.parents):
            siblings = list(group)
            # An answer goes first: where equal states are merged, no other path can reach it.
            first = max(siblings, key=lambda child: (child.solved, child.finished))
            for child in siblings:
                # Choosing `first` used the verifier's score of each sampled answer, so each must count as visited.
                was_checked = child.is_drawn_answer and child.score is not None
                if child is first or was_checked or self.scores_every_child:
                    chosen.append(child)
                else:
                    tree.add_open_leaf(child)
        return chosen

    @property
    def scores_every_child(self) -> bool:
        return self.evaluator == "vote"  # a vote needs all candidates

    def compute_reward(self, node: Node) -> float | None:
        return node.score

    def should_prune(self, node: Node) -> bool:
        return False


def select_rollout_nodes(search: Search, leaves: list[Node], evaluated: list[Node]) -> list[Node]:
    """Return, for each leaf, the best evaluated node among it and its children, if that node can be expanded."""
    steps = []
    for leaf in leaves:
        steps += best_first(node for node in evaluated if node is leaf or leaf in node.parents)[:1]
    return [node for node in steps if search.can_expand(node) and not node.pruned and node.score != 0]
