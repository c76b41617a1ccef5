"""Recursive self-aggregation (Venkatraman et al. 2025, arXiv 2509.26626).

It keeps a population of solutions. In each round, every new solution is written from a random subset of the previous
population. The paper reports a random member of the last population, which `vote=false` selects.
"""

from pydantic import NonNegativeInt, PositiveInt

from tot_bench.core import Node, Search, Strategy

from .cot_sc import MajorityVoteSelector


class SelfAggregation(Strategy):
    samples: PositiveInt = 16  # the size of the population, N
    subset: PositiveInt = 4  # K
    rounds: NonNegativeInt = 3  # T
    vote: bool = True

    async def __call__(self, search: Search) -> Node:
        solutions = await search.attempt("cot", self.samples)
        self.visit_population(search, solutions)
        population = [node for node in solutions if node.thought]  # an unparseable sample has nothing to aggregate
        for _ in range(self.rounds):
            if not population or search.solution or search.cut_by:
                break
            size, count = min(self.subset, len(population)), min(self.samples, search.nodes_left) or 1
            subsets = [search.rng.sample(population, size) for _ in range(count)]
            if merges := [node for nodes in await search.aggregate(subsets, fresh=True) for node in nodes]:
                self.visit_population(search, population := merges)
        return search.solution or search.leader

    def visit_population(self, search: Search, population: list[Node]) -> None:
        """Visit `population`, and choose the leader among its members alone."""
        search.select_by(MajorityVoteSelector())
        search.enter(population)
        if not self.vote:
            search.prefer(search.rng.choice(population))
