"""Best-first search: one priority queue over all open states, which Yao et al. 2023 leave to future work."""

from heapq import heappop, heappush

from tot_bench.core import Node, OpenEnded, Search


class BestFirst(OpenEnded):
    @property
    def uses_score_magnitude(self) -> bool:
        return self.accept < 1

    async def __call__(self, search: Search) -> Node:
        queue = [(0.0, 0, 0, search.root)]  # highest score, then deepest, then oldest
        while queue and not self.is_done(search):
            priority, _, _, node = heappop(queue)
            children = await self.expand_new(search, [node])
            await self.evaluate(search, children)
            for child in filter(search.can_expand, children):
                # An unscored child, such as the only candidate in a vote, inherits its parent's priority.
                heappush(queue, (priority if child.score is None else -child.score, -child.depth, child.id, child))
        return search.leader
