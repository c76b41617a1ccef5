"""Self-consistency (Wang et al. 2022, arXiv 2203.11171): submit the most frequent answer of several samples.

Votes may be weighted by a score (Li et al. 2022, arXiv 2206.02336) or by the sample's token probabilities (after
DeepConf, arXiv 2508.15260). Sampling may stop early: by the beta rule of Adaptive-Consistency (arXiv 2305.11860),
after a unanimous window (ESC, arXiv 2401.10480), or at a fixed margin.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from heapq import nlargest
from math import comb
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from tot_bench.core import Node, Search, Strategy

from .sampling import get_affordable_sample_count

VoteWeight = Literal["none", "score", "confidence"]


class SelfConsistency(Strategy):
    samples: PositiveInt = 10  # with a stopping rule, the maximum
    weight: VoteWeight = "none"
    stop: Literal["none", "beta", "window", "lead"] = "none"
    beta_threshold: Annotated[float, Field(gt=0.5, lt=1)] = 0.95
    window: PositiveInt = 8
    lead: PositiveInt = 3

    @property
    def anytime(self) -> bool:
        return self.stop == "none"

    async def __call__(self, search: Search) -> Node:
        search.select_by(MajorityVoteSelector(self.weight))
        solutions: list[Node] = []
        while not search.cut_by:
            num_sampled = len(solutions)
            count = min(num_sampled + self.count_required_samples(solutions), self.samples)
            if count <= num_sampled:
                break
            if self.weight == "score":
                solutions = await search.attempt("cot", get_affordable_sample_count(search, num_sampled, count))
                await search.score(solutions[num_sampled:])
            else:
                solutions = await search.attempt("cot", count, confidence=self.weight == "confidence")
                search.enter(solutions[num_sampled:])
        if self.stop == "window" and not self.count_required_samples(solutions):
            search.prefer(solutions[-self.window])  # as in ESC's code, even if earlier windows disagree
        return search.leader

    def count_required_samples(self, solutions: Sequence[Node]) -> int:
        """Return the minimum number of further samples after which the rule could stop, to request as one batch."""
        if self.stop == "none":
            return self.samples
        if self.stop == "window":
            if remainder := len(solutions) % self.window:  # a budget may have split a window
                return self.window - remainder
            answers = {node.answer_group for node in solutions[-self.window :]}
            return 0 if len(answers) == 1 and None not in answers else self.window
        votes = Counter([node.answer_group for node in solutions if node.answer_group is not None])
        first, second = nlargest(2, [*votes.values(), 0, 0])
        required = second + self.lead if self.stop == "lead" else count_required_votes(second, self.beta_threshold)
        return max(required - first, 0)


@lru_cache(maxsize=4096)
def count_required_votes(runner_up_votes: int, threshold: float) -> int:
    votes = runner_up_votes + 1
    while compute_majority_probability(votes, runner_up_votes) < threshold:
        votes += 1
    return votes


def compute_majority_probability(votes: int, runner_up_votes: int) -> float:
    """Return P(Beta(votes + 1, runner_up_votes + 1) > ½), computed as a binomial tail."""
    trials = votes + runner_up_votes + 1
    tail: float = sum(comb(trials, k) for k in range(runner_up_votes + 1)) / 2**trials
    return 1 - tail


class MajorityVoteSelector:
    """Selects the answer with the highest total weight, then the most votes, then the first occurrence."""

    def __init__(self, weight: VoteWeight = "none") -> None:
        self._weight = weight
        self._first_node_by_answer: dict[str, Node] = {}
        self._vote_totals: dict[Node, tuple[float, int, int]] = {}  # by the first node of each answer
        self._best_node: Node | None = None

    def __call__(self, node: Node) -> Node:
        if node.answer_group is None:
            return self._best_node or node
        first = self._first_node_by_answer.setdefault(node.answer_group, node)
        weight, votes, _ = self._vote_totals.get(first, (0, 0, 0))
        node_weight = {"none": 1, "score": node.score, "confidence": node.confidence}[self._weight] or 0
        if self._weight != "none":
            node.record_vote_weight(node_weight)
        self._vote_totals[first] = (weight + node_weight, votes + 1, -first.id)
        if self._best_node is None or self._vote_totals[first] > self._vote_totals[self._best_node]:
            self._best_node = first
        return self._best_node
