"""Best-of-N: sample independent solutions, and select one with the verifier or the evaluator."""

from pydantic import PositiveInt

from tot_bench.core import Node, Search, Strategy
from tot_bench.core.problem import Style
from tot_bench.core.search import EvaluationMode

from .sampling import get_affordable_sample_count


class BestOfK(Strategy):
    style: Style = "cot"
    samples: PositiveInt = 10
    evaluator: EvaluationMode = "value"
    verdicts: PositiveInt = 3
    sequential: bool = False  # sample one at a time, until the verifier accepts a solution

    @property
    def anytime(self) -> bool:
        return self.evaluator != "vote"

    @property
    def uses_score_magnitude(self) -> bool:
        return False

    async def __call__(self, search: Search) -> Node:
        count = 0
        while count < self.samples and not search.cut_by:
            num_scored, count = count, self.get_next_sample_count(search, count)
            solutions = await search.attempt(self.style, count)
            candidates = solutions if self.evaluator == "vote" else solutions[num_scored:]
            await search.score(candidates, self.evaluator, self.verdicts)
            if self.sequential and search.solution:
                break
        return search.leader

    def get_next_sample_count(self, search: Search, count: int) -> int:
        if self.sequential and self.evaluator != "vote":  # a vote needs all candidates at once
            return count + 1
        min_count = min(2, self.samples)  # two candidates are needed to measure the cost of a vote
        return max(get_affordable_sample_count(search, count, self.samples), min_count)
