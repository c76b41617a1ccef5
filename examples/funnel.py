"""A custom strategy: beam search that halves its width at each depth. It runs on every task."""

from pydantic import PositiveInt

from tot_bench.core import Node, Search, TreeStrategy
from tot_bench.core.graph import best_first


class Funnel(TreeStrategy):
    width: PositiveInt = 8  # strategy.width

    async def __call__(self, search: Search) -> Node:
        beam, width = [search.root], self.width
        while not search.solution and (children := await self.expand(search, beam)):
            await self.evaluate(search, children)
            beam, width = best_first(children)[:width], max(width // 2, 1)
        return search.leader
