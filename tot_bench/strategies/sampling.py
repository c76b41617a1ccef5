"""Input-output and chain-of-thought prompting: sample independent solutions, and submit the first."""

from typing import ClassVar

from pydantic import PositiveInt

from tot_bench.core import Node, Search, Strategy
from tot_bench.core.graph import BestNodeSelector
from tot_bench.core.problem import Style


class Sample(Strategy):
    generates_public_tests: ClassVar[bool] = False  # it submits the first sample, whatever its score

    style: Style = "cot"
    samples: PositiveInt = 1

    @property
    def anytime(self) -> bool:
        return True

    async def __call__(self, search: Search) -> Node:
        search.select_by(BestNodeSelector(lambda node: -node.id))
        search.enter(await search.attempt(self.style, self.samples))
        return search.leader


def get_affordable_sample_count(search: Search, num_scored: int, num_requested: int) -> int:
    """Return the total number of samples to request next, given that `num_scored` are sampled and scored.

    Under a token or USD budget, `num_requested` samples could leave no budget for scoring. The total is therefore
    extrapolated from the usage so far, and is at least `num_scored + 1`.
    """
    if not search.budget_limits_spend:
        return num_requested
    if not num_scored:
        return 1
    # With no usage so far, only double the count: the next samples may not be free.
    affordable = int(num_scored / search.share_spent) if search.share_spent else 2 * num_scored
    return min(max(affordable, num_scored + 1), num_requested)
