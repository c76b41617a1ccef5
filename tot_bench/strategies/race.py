"""A majority vote over samples as they finish, which cancels the rest once one answer leads.

It starts `width` samples, and `growth` more for each finished sample that does not have the leading answer. Votes are
weighted by length as in `quorum`, and the required lead falls linearly from `margin` to 0 at `horizon` finished
samples. See results/aime_race/README.md.

With `first=m` it is short-m@k (Hassid et al. 2025, arXiv 2505.17813): start k = `width` samples and no others, and take
an unweighted vote of the first m answers.
"""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tot_bench.core import Node, Search, Strategy, UnitInterval

from .quorum import ROUNDING_TOLERANCE, count_votes


class Race(Strategy):
    samples: PositiveInt = 64  # the maximum number to start
    width: PositiveInt = 6
    growth: NonNegativeInt = 3
    margin: PositiveFloat = 2
    horizon: PositiveInt = 16
    brevity: UnitInterval = 0.7
    first: PositiveInt | None = None

    async def __call__(self, search: Search) -> Node:
        async with search.stream("cot") as stream:
            stream.start(min(self.width, self.samples))
            async for node in stream:
                search.enter([node])
                leader, lead = count_votes(stream.finished, 0 if self.first else self.brevity)
                search.prefer(leader)
                answers = [sample.answer_group for sample in stream.finished if sample.answer_group is not None]
                if self.first:
                    if len(answers) >= self.first:
                        break
                    continue
                num_finished = len(stream.finished)
                if lead + ROUNDING_TOLERANCE >= self.margin * (1 - num_finished / self.horizon):
                    break
                num_disagreeing = num_finished - sum(answer == leader.answer_group for answer in answers)
                num_required = max(self.width + self.growth * num_disagreeing, num_finished + 1)
                stream.start(max(min(num_required, self.samples) - stream.num_started, 0))
        return search.leader
