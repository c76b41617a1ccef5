"""A majority vote that stops at a decreasing margin, and gives shorter samples more weight.

The decreasing margin is a triangular sequential test: in a close vote the answers are about equally likely to be
correct, so more samples gain little. For one question, shorter samples are more often correct. Only the ranks of the
lengths are used, so no setting depends on a model's verbosity. See results/aime_quorum/README.md.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt

from tot_bench.core import Node, Search, Strategy, UnitInterval

HORIZON_SCALE = 2.5  # the margin reaches 0 after HORIZON_SCALE × margin² samples; a random lead grows as √samples
ROUNDING_TOLERANCE = 1e-9


class Quorum(Strategy):
    samples: PositiveInt = 64  # the maximum
    margin: PositiveFloat = 3  # the initial required lead, in votes
    brevity: UnitInterval = 0.7  # weights range from about 1 + brevity (shortest sample) to 1 - brevity (longest)
    wave: PositiveInt = 1  # the minimum batch size

    async def __call__(self, search: Search) -> Node:
        horizon = min(HORIZON_SCALE * self.margin * self.margin, self.samples)
        margin_decay = self.margin / max(horizon, 1)  # per sample
        solutions: list[Node] = []
        deficit = self.margin
        while not solutions or (deficit > ROUNDING_TOLERANCE and not search.cut_by):
            # Request the fewest samples that could end the vote as one batch, which saves rounds.
            batch_size = max(math.ceil(deficit / (1 + margin_decay) - ROUNDING_TOLERANCE), self.wave)
            solutions = await search.attempt("cot", min(len(solutions) + batch_size, self.samples))
            search.enter(solutions)
            leader, lead = count_votes(solutions, self.brevity)
            search.prefer(leader)
            deficit = self.margin - margin_decay * len(solutions) - lead if len(solutions) < self.samples else 0
        return search.leader


def count_votes(solutions: Sequence[Node], brevity: float) -> tuple[Node, float]:
    """Return the first solution with the leading answer, and its lead. One with no answer has a length but no vote."""
    lengths = sorted(node.tokens for node in solutions)
    votes: dict[str, float] = {}
    for node in solutions:
        if node.answer_group is not None:
            num_shorter = bisect_left(lengths, node.tokens)
            num_longer = len(solutions) - bisect_right(lengths, node.tokens)
            weight = 1 + brevity * (num_longer - num_shorter) / len(solutions)
            node.record_vote_weight(weight)
            votes[node.answer_group] = votes.get(node.answer_group, 0) + weight
    if not votes:
        return solutions[0], 0
    answer = max(votes, key=lambda group: round(votes[group], 9))  # the first answer wins a tie
    max_votes = votes.pop(answer)
    return next(node for node in solutions if node.answer_group == answer), max_votes - max(votes.values(), default=0)
