"""Diverse verifier tree search (Beeching et al. 2024): independent greedy trees, then a weighted vote of leaves."""

from itertools import chain

from pydantic import PositiveInt

from tot_bench.core import Node, Search, StepStrategy
from tot_bench.core.graph import group_by_answer
from tot_bench.core.search import ExpansionMode


class DVTS(StepStrategy):
    generator: ExpansionMode = "sample"
    trees: PositiveInt = 4
    samples: PositiveInt = 4  # candidate steps per tree and depth

    async def __call__(self, search: Search) -> Node:
        heads, leaves = [search.root] * self.trees, list[Node]()
        for _ in range(search.problem.max_depth):
            candidates = await self.sample_scored_steps(search, heads)
            if search.solution:
                return search.solution
            heads = []
            for steps in candidates:
                if search.can_expand(steps[0]):
                    heads.append(steps[0])
                else:  # the tree has ended, and all its last steps take part in the vote
                    leaves += steps
            search.prune(step for step in chain(*candidates) if step not in heads and not step.finished)
        return self.select_by_weighted_vote(search, leaves) or search.leader

    async def sample_scored_steps(self, search: Search, heads: list[Node]) -> list[list[Node]]:
        """Return the sampled steps of each tree that has any, best first."""
        sampled = await search.extend([head for head in heads for _ in range(self.samples)], self.generator)
        by_tree = [sampled[start : start + self.samples] for start in range(0, len(sampled), self.samples)]
        candidates = [[step for step in steps if step] for steps in by_tree]
        if self.evaluator != "vote":  # values are independent, so all trees share a batch
            await self.evaluate(search, list(chain(*candidates)))
        ranked = []
        for steps in filter(None, candidates):
            if self.evaluator == "vote":
                await self.evaluate(search, steps)
            ranked.append(sorted(steps, key=self.worth, reverse=True))
        return ranked

    def select_by_weighted_vote(self, search: Search, leaves: list[Node]) -> Node | None:
        """Return the best leaf of the answer with the highest total score. The more frequent answer wins a tie."""
        groups = group_by_answer(search.problem, [leaf for leaf in leaves if leaf.finished])
        for leaf in chain(*groups.values()):  # several trees may end at one leaf
            leaf.record_vote_weight((leaf.vote_weight or 0) + self.worth(leaf))
        winners = max(groups.values(), key=lambda nodes: (sum(map(self.worth, nodes)), len(nodes)), default=[])
        return max(winners, key=self.worth, default=None)
