"""Beam search, then a vote by amplitudes. The method is classical: squaring a sum of square roots rewards agreement."""

import math
from typing import Literal

from tot_bench.core import Node, Search
from tot_bench.core.graph import PathLogProbs, compute_logsumexp, group_by_answer, normalize_log_weights

from .beam import Beam


class Quantum(Beam):
    measure: Literal["mode", "sample"] = "mode"

    def choose_answer(self, search: Search, answers: list[Node]) -> Node:
        weights = self.compute_answer_weights(search)
        if not weights:
            return search.leader
        for leaf, weight in weights.items():
            leaf.record_vote_weight(weight)
        if self.measure == "sample":
            return search.rng.choices(list(weights), list(weights.values()))[0]
        return max(weights, key=weights.__getitem__)

    def compute_answer_weights(self, search: Search) -> dict[Node, float]:
        """Map the most probable leaf of each answer to the normalized (Σ sqrt P(path))² over that answer's leaves."""
        log_probs = PathLogProbs.from_root(search.root, self.path_temperature).leaf_log_probs
        # A softmax gives weight to siblings even if all are incorrect, so exclude answers that the verifier rejects.
        leaves = [leaf for leaf in log_probs if leaf.finished and (leaf.verdicts or leaf.score != 0)]
        log_weights = {
            max(group, key=log_probs.__getitem__): 2 * compute_logsumexp([log_probs[leaf] / 2 for leaf in group])
            for group in group_by_answer(search.problem, leaves).values()
        }
        return {leaf: math.exp(log_weight) for leaf, log_weight in normalize_log_weights(log_weights).items()}
