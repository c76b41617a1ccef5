"""A cascade of models (Yue et al. 2023, arXiv 2310.03094; ModelSwitch, arXiv 2504.00762).

Each stage samples one model. If its samples agree, their answer is submitted, and the later models are not used.
Otherwise the next stage runs, and after the last one all samples vote.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveInt

from tot_bench.core import Node, Search, Strategy, UnitInterval


class Cascade(Strategy):
    models: Annotated[list[str], Field(min_length=1)] | None = None  # the stages; a repeated name takes new samples
    samples: PositiveInt = 2  # per stage
    agreement: UnitInterval = 1.0  # the fraction of a stage's samples with one answer that ends the cascade

    async def __call__(self, search: Search) -> Node:
        sample_counts = Counter[str]()
        solutions: list[Node] = []
        for model in self.models or ["generator", *search.model_names]:
            stage = await search.attempt("cot", sample_counts[model] + self.samples, model=model)
            stage = stage[sample_counts[model] :]
            sample_counts[model] += self.samples
            solutions += stage
            search.enter(stage)
            stage_leader, num_votes = find_majority(stage)
            if num_votes and num_votes / self.samples >= self.agreement:
                search.prefer(stage_leader)
                break
            search.prefer(find_majority(solutions)[0])
        return search.leader


def find_majority(solutions: Sequence[Node]) -> tuple[Node, int]:
    """Return a solution with the most frequent answer, and that answer's votes. The latest sample wins a tie."""
    votes = Counter(node.answer_group for node in solutions if node.answer_group is not None)
    leader = max(reversed(solutions), key=lambda node: votes[node.answer_group or ""])
    return leader, votes[leader.answer_group or ""]
