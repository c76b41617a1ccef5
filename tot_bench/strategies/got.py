"""Graph of Thoughts (Besta et al. 2023, arXiv 2308.09687): thoughts are also merged and rewritten."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tot_bench.core import Budget, Kind, Node, Search, Strategy
from tot_bench.core.graph import best_first
from tot_bench.core.problem import Style
from tot_bench.core.search import EvaluationMode

AnswersByProblem = dict[Node, Node]  # the best answer of each problem or subproblem


class GraphOfThoughts(Strategy):
    plan: Literal["decompose", "ensemble", "refine"] = "decompose"
    style: Style = "cot"
    samples: PositiveInt = 5
    keep: PositiveInt = 3
    merges: PositiveInt = 10
    refinements: NonNegativeInt = 10
    rounds: PositiveInt = 3
    evaluator: EvaluationMode = "value"
    verdicts: PositiveInt = 1

    @property
    def uses_score_magnitude(self) -> bool:
        return False

    async def __call__(self, search: Search) -> Node:
        plans = {"decompose": self.run_decomposition, "ensemble": self.run_ensemble, "refine": self.run_refinement}
        return await plans[self.plan](search)

    async def run_decomposition(self, search: Search) -> Node:
        root = search.root
        if not search.can_split(root):
            return await self.run_ensemble(search)
        # There is no complete answer until the last merge, which the budget may not reach.
        fallback = [] if search.budget == Budget() else await self.sample_ranked_solutions(search, 1)
        if search.solution:
            return search.solution
        merged = await self.split_and_merge(search, [root])
        if not merged:
            return await self.run_ensemble(search)
        if fallback:
            merged = await self.select_best(search, {root: [merged[root], *fallback]})
        return merged[root]

    async def run_ensemble(self, search: Search) -> Node:
        root = search.root
        top = (await self.sample_ranked_solutions(search, self.samples))[: self.keep]
        if search.solution or not top:
            return search.leader
        merges = (await search.aggregate([top], self.merges))[0] if len(top) > 1 else []
        best = await self.select_best(search, {root: [top[0], *merges]})
        return search.solution or (await self.refine_answers(search, best))[root]

    async def run_refinement(self, search: Search) -> Node:
        root = search.root
        solutions = await self.sample_ranked_solutions(search, self.samples)
        if not solutions:
            return search.leader
        best = solutions[0]
        for _ in range(self.rounds):
            if best.solved:
                break
            rewritten = (await self.refine_answers(search, {root: best}))[root]
            if rewritten is best:  # another round would return the same samples
                break
            best = rewritten
        return best

    async def split_and_merge(self, search: Search, problems: Sequence[Node]) -> AnswersByProblem:
        """Solve one level of `problems`, one batch per stage. Omit those that could not be split or merged."""
        all_parts = await search.split(problems)
        splits = {problem: parts for problem, parts in zip(problems, all_parts, strict=True) if parts}
        if not splits:
            return {}
        solved = await self.solve_parts(search, list(chain(*splits.values())))
        groups = {
            problem: [solved[part] for part in parts]
            for problem, parts in splits.items()
            if all(part in solved for part in parts)
        }
        merges = await search.aggregate(list(groups.values()), self.merges)
        best = await self.select_best(search, dict(zip(groups, merges, strict=True)))
        return await self.refine_answers(search, best)

    async def solve_parts(self, search: Search, parts: Sequence[Node]) -> AnswersByProblem:
        merged = await self.split_and_merge(search, parts)
        unsplit_parts = [part for part in parts if part not in merged]
        await search.generate(unsplit_parts, "sample", self.samples)
        samples = {part: [child for child in part.children if child.operation == Kind.SAMPLE] for part in unsplit_parts}
        return merged | await self.select_best(search, samples)

    async def sample_ranked_solutions(self, search: Search, samples: int) -> list[Node]:
        """Return the parseable solutions, best first."""
        solutions = await search.attempt(self.style, samples)
        await search.score(solutions, self.evaluator, self.verdicts)
        return best_first(node for node in solutions if node.state is not search.root.state)

    async def refine_answers(self, search: Search, answers: AnswersByProblem) -> AnswersByProblem:
        """Replace each answer with its best rewrite, if that has a higher score."""
        if not self.refinements:
            return answers
        rewrites = dict(zip(answers, await search.refine(list(answers.values()), self.refinements), strict=True))
        return await self.select_best(search, {part: [answers[part], *rewrites[part]] for part in answers})

    async def select_best(self, search: Search, candidates: Mapping[Node, Sequence[Node]]) -> AnswersByProblem:
        # A vote compares answers to one part; values are independent, so they make one batch.
        for batch in candidates.values() if self.evaluator == "vote" else [list(chain(*candidates.values()))]:
            await search.score(batch, self.evaluator, self.verdicts)
        return {part: best_first(nodes)[0] for part, nodes in candidates.items() if nodes}
