"""Iterative refinement, the baseline of Yao et al. 2023: sample a solution, get feedback, rewrite."""

from pydantic import PositiveInt, SerializeAsAny

from tot_bench.core import Node, Search, Strategy, UnitInterval
from tot_bench.core.graph import BestNodeSelector, get_submission_rank

from .sampling import Sample


class Refine(Strategy):
    start: SerializeAsAny[Strategy] = Sample(style="cot")
    rounds: PositiveInt = 5
    accept: UnitInterval = 1.0
    verdicts: PositiveInt = 3

    @property
    def uses_score_magnitude(self) -> bool:
        return self.accept < 1

    async def __call__(self, search: Search) -> Node:
        latest, num_samples = await self.generate_initial_answer(search), 0
        selector = BestNodeSelector(lambda node: (get_submission_rank(node), node.id))  # a rewrite wins a tie
        search.select_by(selector, start=latest)
        await search.score([latest] if latest is not search.root else [], "value", self.verdicts)
        for _ in range(self.rounds):
            if latest.whole and latest.score is not None and latest.score >= self.accept:
                break
            num_samples += 1
            (rewrites,) = await search.refine([latest], num_samples, critique=True)
            if rewrites:  # otherwise the completion was unparseable, and the next round takes another sample
                await search.score(rewrites, "value", self.verdicts)
                latest, num_samples = rewrites[0], 0
        return search.leader

    async def generate_initial_answer(self, search: Search) -> Node:
        """Run `start`, reserving one node per round, up to half of the node budget."""
        budget = search.budget
        nodes = self.start.default_nodes
        if budget.nodes:
            nodes = budget.nodes - min(self.rounds, budget.nodes // 2)
        with search.limited_to(nodes):
            answer, _ = await self.start.run(search)
        return answer
