"""Beam search: breadth-first search that ranks nodes by value, depth and path probability."""

from functools import partial
from statistics import fmean
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from tot_bench.core import Node, Search
from tot_bench.core.graph import DEFAULT_PATH_TEMPERATURE, compute_edit_distance, compute_step_log_probs, sample_evenly

from .bfs import BFS, PriorityFunction


class Beam(BFS):
    select: Literal["greedy"] = "greedy"  # a priority can be negative, so it cannot be a sampling weight

    alpha: NonNegativeFloat = 1.0
    beta: NonNegativeFloat = 1.0
    step_cost: NonNegativeFloat = 0.01  # λ
    gamma: NonNegativeFloat = 0.02
    path_temperature: PositiveFloat = DEFAULT_PATH_TEMPERATURE

    @property
    def keeps_finished_nodes(self) -> bool:
        return True

    @property
    def uses_score_magnitude(self) -> bool:
        return True

    def create_priority_function(self, search: Search) -> PriorityFunction:
        if not self.has_evaluator:  # without scores, path probabilities would only disturb the generator's order
            return super().create_priority_function(search)
        return partial(self._compute_priorities, {search.root: 0.0})

    def _compute_priorities(self, log_probs: dict[Node, float], candidates: list[Node]) -> dict[Node, float]:
        """Return the priority of each candidate. `log_probs` persists across depths, so each level is computed once."""
        for parent in dict.fromkeys(node.parents[0] for node in candidates):
            for child, step_log_prob in compute_step_log_probs(parent, self.path_temperature).items():
                if child is not parent:
                    log_probs[child] = log_probs.get(parent, 0) + step_log_prob
        depth_cost = self.beta * self.step_cost
        return {
            node: self.alpha * node.value - depth_cost * node.depth + self.gamma * log_probs.get(node, 0)
            for node in candidates
        }


class ScoredBeam(Beam):
    """Submits the answer with the highest weighted sum of score, shortness and distance from the other answers."""

    score_weight: NonNegativeFloat = 1.0
    shortness_weight: NonNegativeFloat = 0.05
    diversity_weight: NonNegativeFloat = 0.05

    def choose_answer(self, search: Search, answers: list[Node]) -> Node:
        texts = {node: search.problem.describe(node.state) for node in answers}
        others = sample_evenly(answers)

        def compute_objective(node: Node) -> float:
            shortness = 1 - node.depth / search.problem.max_depth
            distances = [compute_edit_distance(texts[node], texts[other]) for other in others if other is not node]
            diversity = fmean(distances) if distances else 0
            return (
                self.score_weight * node.value + self.shortness_weight * shortness + self.diversity_weight * diversity
            )

        return max(answers, key=compute_objective)
