"""Depth-first Tree of Thoughts (Yao et al. 2023, arXiv 2305.10601, Algorithm 2)."""

from tot_bench.core import Node, OpenEnded, Search, UnitInterval
from tot_bench.core.graph import BestNodeSelector, best_first


class DFS(OpenEnded):
    prune: bool = True
    threshold: UnitInterval = 0.0
    backtrack: bool = True

    @property
    def is_pruning_disabled(self) -> bool:
        return not (self.prune and self.has_evaluator)

    @property
    def uses_score_magnitude(self) -> bool:
        return self.accept < 1 or (self.prune and self.threshold > 0)

    async def __call__(self, search: Search) -> Node:
        search.select_by(BestNodeSelector(get_depth_rank))
        stack = await self.expand_in_stack_order(search, search.root)
        while stack and not self.is_done(search):
            node = stack.pop()
            if self.prune and node.visit is None:
                await self.evaluate(search, [node])
            search.enter([node])
            if self.prune and node.score is not None and node.score <= self.threshold:
                search.prune([node])
            if not self.backtrack:
                stack.clear()
            if not node.pruned and not self.is_done(search):
                stack += await self.expand_in_stack_order(search, node)
        return search.leader

    async def expand_in_stack_order(self, search: Search, node: Node) -> list[Node]:
        """Return the children of `node`, best last. Those with a stated confidence are not scored until popped."""
        children = await self.expand(search, [node])
        if self.evaluator == "vote" or any(child.confidence is None for child in children):
            await self.evaluate(search, children)
            children = best_first(children)
        return children[::-1]


def get_depth_rank(node: Node) -> tuple[float, ...]:
    """Return a sort key that ranks answers with a nonzero score by score, above all other nodes by depth."""
    if node.is_answer and node.score != 0:
        return (node.solved, True, node.value, node.finished)
    return (False, False, node.depth)
