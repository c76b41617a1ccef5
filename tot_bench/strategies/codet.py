"""CodeT (Chen et al. 2022, arXiv 2207.10397): select a program by its agreement with others on generated tests."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import ClassVar, Literal

from pydantic import PositiveInt

from tot_bench.core import Node, Search, Strategy, UserError
from tot_bench.core.problem import Style

GroupRank = Literal["agreement", "tests", "size"]


class CodeT(Strategy):
    generates_public_tests: ClassVar[bool] = False  # it generates its own, even if the statement has examples

    style: Style = "cot"
    samples: PositiveInt = 10
    test_samples: PositiveInt = 10
    rank: GroupRank = "agreement"  # the other two are the baselines: most tests passed, and largest group

    @property
    def anytime(self) -> bool:
        return True

    async def __call__(self, search: Search) -> Node:
        if not search.problem.verify:
            raise UserError("strategy=codet runs tests, so it requires task.verify=true.")
        await search.generate_tests(self.test_samples)
        search.select_by(AgreementSelector(search, self.rank))
        search.enter(await search.attempt(self.style, self.samples))
        return search.leader


class AgreementSelector:
    """Groups programs by the tests that they pass, and selects the first of the best group. Ties go to the earliest."""

    def __init__(self, search: Search, rank: GroupRank) -> None:
        self._problem, self._rank = search.problem, rank
        self._first_nodes: dict[Hashable, Node] = {}
        self._group_sizes: Counter[Node] = Counter()  # by the group's first node
        self._best_node: Node | None = None

    def __call__(self, node: Node) -> Node:
        group = self._problem.get_passed_tests(node.state) if node.score else node  # no pass is no agreement
        first = self._first_nodes.setdefault(group, node)
        self._group_sizes[first] += 1
        self._best_node = max(self._best_node or first, first, key=self._get_group_rank)
        return self._best_node

    def _get_group_rank(self, first: Node) -> tuple[float, bool, int]:
        passed_fraction, size = first.value, self._group_sizes[first]
        scores = {"agreement": passed_fraction * math.sqrt(size), "tests": passed_fraction, "size": size}
        return round(scores[self._rank], 12) if passed_fraction else 0, first.whole, -first.id
