"""Language Agent Tree Search (Zhou et al. 2023, arXiv 2310.04406): MCTS with reflections on failed solutions."""

from collections.abc import Sequence

from pydantic import NonNegativeFloat, PositiveInt

from tot_bench.core import Node, Search, UnitInterval
from tot_bench.core.graph import BestNodeSelector, best_first, get_submission_rank

from .mcts import MCTS, UCTTree


class LATS(MCTS):
    parallel: PositiveInt = 2  # each selection scores all its children, and a reflection only affects later batches
    memory: PositiveInt = 3  # the number of most recent reflections in a prompt
    threshold: UnitInterval | None = None
    depth_bonus: NonNegativeFloat = 0.0

    async def __call__(self, search: Search) -> Node:
        search.select_by(BestNodeSelector(get_rank_with_parent))
        tree, best = UCTTree(search.root, self.exploration), search.root
        reflections: list[str] = []
        failures: list[Node] = []
        while not tree.is_exhausted and not self.is_done(search):
            new_reflections = await search.reflect(best_first(failures)[:1])
            reflections += [text for text in new_reflections if text not in reflections]
            evaluated = await self.run_iteration(search, tree, reflections[-self.memory :])
            answers = [node for node in evaluated if node.finished and search.problem.max_depth > 1]
            failures = [node for node in answers if node.score is not None and node.score < self.accept]
            # The budget can end at any point, so generate an answer from the best path until one is finished.
            best = max([best, *evaluated], key=get_submission_rank)
            await search.conclude(best)
        return search.leader

    async def rewrite_answers(self, search: Search, failures: Sequence[Node]) -> list[Node]:
        """Reflect on each failure, then rewrite it with its feedback and the latest reflections on its path."""
        await search.reflect(failures)  # one batch; the calls below reuse its samples
        rewrites: list[Node] = []
        for node in failures:
            reflections = list(dict.fromkeys(await search.reflect(node.path()[1:][-self.memory :])))
            (children,) = await search.refine([node], self.samples, reflections=reflections, critique=True)
            rewrites += children
        return rewrites

    @property
    def scores_every_child(self) -> bool:
        return True

    def compute_reward(self, node: Node) -> float | None:
        return None if node.score is None else node.score + self.depth_bonus * node.depth

    def should_prune(self, node: Node) -> bool:
        return self.threshold is not None and node.score is not None and node.score <= self.threshold


def get_rank_with_parent(node: Node) -> tuple[tuple[float, ...], ...]:
    return get_submission_rank(node), get_submission_rank(node.parents[0])
