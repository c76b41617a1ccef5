"""Adaptive branching MCTS (Inoue et al. 2025, arXiv 2503.04412), variant AB-MCTS-A with Beta distributions.

Every node is a complete solution. At each node, Thompson sampling chooses between adding a child (wider) and
descending to an existing one (deeper). A child of the root is a new sample; any other child refines its parent.
With several models, Thompson sampling also chooses the one that writes the new node.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveInt

from tot_bench.core import Node, Search, Strategy, UnitInterval
from tot_bench.core.problem import Style
from tot_bench.core.strategy import has_acceptable_answer

MAX_CONSECUTIVE_PARSE_FAILURES = 10  # ends the search


@dataclass
class BetaPosterior:
    """The posterior over the scores of an action, starting from the Jeffreys prior."""

    alpha: float = 0.5
    beta: float = 0.5

    def update(self, score: float) -> None:
        self.alpha += score
        self.beta += 1 - score

    def sample(self, rng: Random) -> float:
        return rng.betavariate(self.alpha, self.beta)


def select_model(posteriors: dict[str, BetaPosterior], rng: Random) -> str:
    if len(posteriors) == 1:  # sampling would change the sequence of `rng`
        return next(iter(posteriors))
    return max(posteriors, key=lambda name: posteriors[name].sample(rng))


class ThompsonTree:
    def __init__(self, root: Node) -> None:
        self.root = root
        self.children: defaultdict[Node, list[Node]] = defaultdict(list)
        self.gen_posteriors = defaultdict[Node, BetaPosterior](BetaPosterior)  # GEN: scores of a node's children
        self.cont_posteriors = defaultdict[Node, BetaPosterior](BetaPosterior)  # CONT: scores of deeper descendants
        self.subtree_posteriors = defaultdict[Node, BetaPosterior](BetaPosterior)  # of a node and its descendants

    def select(self, rng: Random) -> Node:
        """Return the node that gets a new child."""
        node = self.root
        while self.children[node] and self.cont_posteriors[node].sample(rng) > self.gen_posteriors[node].sample(rng):
            node = max(self.children[node], key=lambda child: self.subtree_posteriors[child].sample(rng))
        return node

    def backpropagate(self, parent: Node, child: Node | None) -> None:
        """Update the posteriors with the score of `child`. None, an unparseable completion, has a score of 0."""
        score = child.value if child else 0.0
        self.gen_posteriors[parent].update(score)
        if child:
            self.children[parent].append(child)
            self.subtree_posteriors[child].update(score)
        for node in parent.path()[1:]:
            self.subtree_posteriors[node].update(score)
            self.cont_posteriors[node.parents[0]].update(score)


class ABMCTS(Strategy):
    default_nodes: ClassVar[int | None] = 100

    style: Style = "cot"
    evaluator: Literal["value", "none"] = "value"  # a vote cannot score a single answer
    verdicts: PositiveInt = 3
    accept: UnitInterval = 1.0
    models: Annotated[list[str], Field(min_length=1)] | None = None  # by default, the generator and all named models

    @property
    def anytime(self) -> bool:
        return True

    async def __call__(self, search: Search) -> Node:
        tree, sample_counts, num_failures = ThompsonTree(search.root), Counter[tuple[Node, str]](), 0
        model_posteriors = {name: BetaPosterior() for name in self.models or ["generator", *search.model_names]}
        while not has_acceptable_answer(search, self.evaluator, self.accept):
            parent, model = tree.select(search.rng), select_model(model_posteriors, search.rng)
            sample_counts[parent, model] += 1
            child = await self.generate_answer(search, parent, sample_counts[parent, model], model)
            model_posteriors[model].update(child.value if child else 0.0)
            tree.backpropagate(parent, child)
            num_failures = 0 if child else num_failures + 1
            if num_failures == MAX_CONSECUTIVE_PARSE_FAILURES:
                break
        return search.leader

    async def generate_answer(self, search: Search, parent: Node, num_samples: int, model: str) -> Node | None:
        """Return the scored answer in sample number `num_samples` of `parent`, or None if it is unparseable."""
        if parent is search.root:
            answers = await search.attempt(self.style, num_samples, model=model)
        else:
            (answers,) = await search.refine([parent], num_samples, critique=True, model=model)
        if not answers or answers[-1].visit:  # an unparseable rewrite creates no node
            return None
        answer = answers[-1]
        await search.score([answer], self.evaluator, self.verdicts)
        return None if answer.state is search.root.state else answer
