"""Base classes of strategies. A strategy consists of its settings and one async method."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveInt

from .errors import BudgetExceededError
from .graph import Node
from .search import EvaluationMode, ExpansionMode, Search
from .settings import Settings, UnitInterval


class Strategy(Settings):
    """The `strategy.*` settings. One instance serves concurrent episodes, so it must keep no state."""

    default_nodes: ClassVar[int | None] = None  # the node budget if the user sets none
    generates_public_tests: ClassVar[bool] = True  # whether `run` first generates the tests that the problem lacks

    @abstractmethod
    async def __call__(self, search: Search) -> Node:
        """Run the algorithm on one episode's `search`.

        Returns:
            The node to submit. If the budget ends the search first, `search.leader` is submitted instead.
        """

    @property
    def anytime(self) -> bool:
        """Whether a run with a smaller node budget is a prefix of this one, so that one run gives a whole curve."""
        return False

    @property
    def is_pruning_disabled(self) -> bool:
        """Whether it supports pruning and is configured not to prune. A task may have a separate replay for that."""
        return False

    @property
    def uses_score_magnitude(self) -> bool:
        """False if it only compares scores with each other, so that a scorer may use any scale."""
        return True

    async def run(self, search: Search) -> tuple[Node, str]:
        """Call the strategy on `search`, and submit the best node so far if the budget ends it.

        Returns:
            The submitted node and the stop reason: "solved", "finished", or the name of the limit reached.
        """
        outer_uses_magnitude = search._state.uses_score_magnitude  # of an enclosing strategy, such as refine
        search._state.uses_score_magnitude |= self.uses_score_magnitude
        try:
            if self.generates_public_tests and search.problem.verify and search.problem.num_test_samples:
                await search.generate_tests()
            submitted = await self(search)
        except BudgetExceededError as error:
            search.enter(_list_unvisited_answers(search)[: search.nodes_left])
            return search.leader, str(error)
        finally:
            search._state.uses_score_magnitude = outer_uses_magnitude
        if submitted.solved:
            return submitted, "solved"
        return submitted, search.cut_by or "finished"


def _list_unvisited_answers(search: Search) -> list[Node]:
    """Return the answers that were generated but not visited, solutions first."""
    unvisited = [node for node in search.nodes[1:] if node.visit is None]
    answers = [node for node in unvisited if node.whole]
    if not answers and search.leader is search.root:  # fall back to a partial answer
        return [node for node in unvisited if search.problem.answer(node.state)][:1]
    return sorted(answers, key=lambda node: not node.solved)


class StepStrategy(Strategy):
    """A strategy that generates and scores one step at a time. The task's config supplies its defaults."""

    generator: ExpansionMode = "propose"
    evaluator: EvaluationMode = "value"
    verdicts: PositiveInt = 3  # samples per evaluation

    @property
    def has_evaluator(self) -> bool:
        """False for the ablation `evaluator=none`, which uses only the verifier and the generator's order."""
        return self.evaluator != "none"

    async def evaluate(self, search: Search, nodes: Sequence[Node]) -> None:
        """Call `search.score` on `nodes` with the `evaluator` and `verdicts` settings."""
        await search.score(nodes, self.evaluator, self.verdicts)

    def worth(self, node: Node) -> float:
        """Return the value of `node`. With `evaluator=none`, a node that the verifier has not scored has value 1."""
        return 1.0 if node.score is None and not self.has_evaluator else node.value


class TreeStrategy(StepStrategy):
    """A strategy that expands a node into all the children in its samples."""

    samples: PositiveInt = 1  # samples per expansion
    max_children: PositiveInt | None = None

    async def expand(self, search: Search, nodes: Sequence[Node], reflections: Sequence[str] = ()) -> list[Node]:
        """Return the children of `nodes` from `search.generate`, called with this strategy's settings."""
        return await search.generate(
            nodes, self.generator, self.samples, max_children=self.max_children, reflections=reflections
        )


class OpenEnded(TreeStrategy):
    """A tree strategy that runs until it accepts an answer, or exhausts the budget or the tree."""

    default_nodes: ClassVar[int | None] = 100

    accept: UnitInterval = 1.0  # the evaluator score at which a finished state ends the search

    @property
    def anytime(self) -> bool:
        return self.evaluator != "vote"  # a vote on fewer candidates is a different prompt

    async def expand_new(self, search: Search, nodes: Sequence[Node], reflections: Sequence[str] = ()) -> list[Node]:
        """Return the children from `expand`, without duplicates of earlier states."""
        return [child for child in await self.expand(search, nodes, reflections) if child.solved or not child.repeat]

    def is_done(self, search: Search) -> bool:
        """Return whether `search` has a solution, or a finished leader with a score of at least `accept`."""
        return has_acceptable_answer(search, self.evaluator, self.accept)


def has_acceptable_answer(search: Search, evaluator: EvaluationMode, accept: float) -> bool:
    """Return whether `search` has a solution, or a finished leader with a score of at least `accept`."""
    leader = search.leader
    if search.solution:
        return True
    if not leader.finished:
        return False
    if evaluator == "none":  # accept the first answer that the verifier does not reject
        return leader.score != 0
    return leader.verdicts > 0 and leader.value >= accept
