"""Breadth-first Tree of Thoughts (Yao et al. 2023, arXiv 2305.10601, Algorithm 1)."""

import math
from collections.abc import Callable
from typing import Literal

from pydantic import PositiveInt

from tot_bench.core import Node, Search, TreeStrategy
from tot_bench.core.graph import best_first

PriorityFunction = Callable[[list[Node]], dict[Node, float]]  # called once for each depth, in order


class BFS(TreeStrategy):
    beam_width: PositiveInt | None = 5
    select: Literal["greedy", "sample"] = "greedy"

    async def __call__(self, search: Search) -> Node:
        beam, compute_priorities = [search.root], self.create_priority_function(search)
        while not search.solution and (candidates := await self.expand(search, beam)):
            if self.keeps_finished_nodes:
                candidates = [node for node in beam if node.finished] + candidates
            await self.evaluate(search, candidates)
            ranked = self.rank_nodes(search, compute_priorities(candidates))
            beam = ranked[: self.beam_width]
            search.prune(node for node in ranked[len(beam) :] if node.visit)
        answers = [node for node in beam if node.finished]
        if search.solution or not answers:
            return search.solution or search.leader
        return self.choose_answer(search, answers)

    @property
    def keeps_finished_nodes(self) -> bool:
        """Whether an early answer competes again at the next depth, as separate votes are not comparable."""
        return self.evaluator == "vote"

    @property
    def uses_score_magnitude(self) -> bool:
        return self.select == "sample"

    def create_priority_function(self, search: Search) -> PriorityFunction:
        return lambda candidates: {node: self.worth(node) for node in candidates}

    def rank_nodes(self, search: Search, priorities: dict[Node, float]) -> list[Node]:
        if self.select == "greedy":
            return sorted(priorities, key=lambda node: -priorities[node])
        # Ranking by exponential waiting times samples without replacement, in proportion to priority.
        times = {node: search.rng.expovariate(rate) if rate > 0 else math.inf for node, rate in priorities.items()}
        return sorted(times, key=times.__getitem__)

    def choose_answer(self, search: Search, answers: list[Node]) -> Node:
        """Return the node to submit, given the finished nodes of the last beam."""
        return best_first(answers)[0] if self.keeps_finished_nodes else search.leader
