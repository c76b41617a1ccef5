"""Particle filtering (Puri et al. 2025, arXiv 2502.01618): extend, score, and resample by the softmax of the scores."""

import math

from pydantic import PositiveFloat, PositiveInt

from tot_bench.core import Node, Search, StepStrategy
from tot_bench.core.search import ExpansionMode

LOGIT_EPSILON = 1e-7  # keeps the logits of 0 and 1 finite


class Particles(StepStrategy):
    generator: ExpansionMode = "sample"
    particles: PositiveInt = 16
    temperature: PositiveFloat = 1.0  # of the softmax; lower is greedier

    async def __call__(self, search: Search) -> Node:
        particles = successors = [search.root] * self.particles
        for _ in range(search.problem.max_depth):
            successors = list(filter(None, await search.extend(particles, self.generator)))
            await self.evaluate(search, successors)
            if search.solution or not any(map(search.can_expand, successors)):
                break
            particles = search.rng.choices(successors, self.compute_weights(successors), k=self.particles)
            search.prune(node for node in set(successors) - set(particles) if not node.finished)
        answers = [node for node in successors if node.finished]
        return search.solution or max(answers, key=self.worth, default=search.leader)

    def compute_weights(self, particles: list[Node]) -> list[float]:
        """Return unnormalized softmax weights of the logits, as in the authors' code: raw scores are too flat."""
        logits = [compute_logit(self.worth(node)) / self.temperature for node in particles]
        max_logit = max(logits)
        return [math.exp(logit - max_logit) for logit in logits]


def compute_logit(score: float) -> float:
    score = min(max(score, LOGIT_EPSILON), 1 - LOGIT_EPSILON)
    return math.log(score / (1 - score))
