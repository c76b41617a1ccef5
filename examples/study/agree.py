"""Sample one chain of thought at a time until `votes` of them agree. Used in the tutorial."""

from collections import Counter

from pydantic import PositiveInt

from tot_bench.core import Node, Search, Strategy


class Agree(Strategy):
    votes: PositiveInt = 2  # stop once this many chains give the same answer
    samples: PositiveInt = 12  # maximum number of samples

    async def __call__(self, search: Search) -> Node:
        for count in range(1, self.samples + 1):
            chains = await search.attempt("cot", count)  # the chains so far, and a new one
            search.enter(chains)
            counts = Counter(chain.answer_group for chain in chains if chain.answer_group is not None)
            best = max(chains, key=lambda chain: counts[chain.answer_group])
            search.prefer(best)
            if counts[best.answer_group] >= self.votes:
                break
        return search.leader
