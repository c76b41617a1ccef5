"""The algorithms behind the async methods of `Search`: expanding nodes and scoring them.

Each class keeps the results of earlier calls, so that a repeated call creates no request and no node. Each instance
serves one model.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from operator import itemgetter
from random import Random
from typing import Any, Literal, TypeVar

from .errors import BudgetExceededError
from .graph import Node
from .parsing import parse_text
from .problem import Question, Step, Steps
from .scorer import Scorer, ValueScorer, VoteScorer
from .search_state import SearchState
from .usage_tracker import MeteredCompletion, RequestBatch, TrackedModel

T = TypeVar("T")

ExpansionMode = Literal["propose", "sample"]
EvaluationMode = Literal["value", "vote", "none"]  # "none" is the ablation: the verifier and the generator's order

VALUE_SCORER, VOTE_SCORER = ValueScorer.model_construct(), VoteScorer.model_construct()


class NodeExpander:
    """Implements the `Search` methods that create nodes from other nodes."""

    def __init__(self, state: SearchState, model: TrackedModel) -> None:
        self._state, self._problem, self._model = state, state.problem, model
        self._consumed_samples: set[tuple[Node, MeteredCompletion]] = set()  # by `expand_nodes`
        self._num_samples_used: Counter[Hashable] = Counter()  # by `advance_nodes`, for each request key
        self._derived_nodes: dict[tuple[tuple[Node, ...], MeteredCompletion], list[Node]] = {}

    async def expand_nodes(
        self,
        parents: Sequence[Node],
        mode: ExpansionMode,
        num_samples: int,
        max_children: int | None,
        reflections: Sequence[str],
    ) -> list[Node]:
        """Add a child for each step in the unconsumed samples of each parent, and return the new nodes."""
        state, problem = self._state, self._problem
        questions = [self.add_reflections(await self._build_step_question(node, mode), reflections) for node in parents]
        await state.fetch_samples(self._model, questions, num_samples)
        new_nodes: list[Node] = []
        for parent, question in zip(parents, questions, strict=True):
            remaining_children = max_children or sys.maxsize
            for step, sample in self._collect_new_steps(parent, question, num_samples):
                is_duplicate = problem.verify and problem.identity(step.state) in state.node_by_state
                if remaining_children and not is_duplicate and state.try_reserve_tool_step(step.state, len(new_nodes)):
                    new_nodes.append(state.add_node(step, mode, (parent,), sample))
                    remaining_children -= 1
        await state.finalize_nodes(new_nodes)
        return new_nodes

    async def advance_nodes(self, nodes: Sequence[Node], mode: ExpansionMode, rng: Random) -> list[Node | None]:
        state = self._state
        open_nodes = filter(state.can_expand, dict.fromkeys(nodes))
        questions = {node: await self._build_step_question(node, mode) for node in open_nodes}
        samples = iter(await self._fetch_unused_samples([questions[node] for node in nodes if node in questions]))
        new_nodes: list[Node] = []

        def advance_node(node: Node, sample: MeteredCompletion) -> Node | None:
            if not (steps := self._parse_legal_steps(node, questions[node], sample)):
                return None
            step = rng.choice(steps)
            successor = state.node_by_state.get(self._problem.identity(step.state))
            if successor is None and state.try_reserve_tool_step(step.state, len(new_nodes)):
                successor = state.add_node(step, mode, (node,), sample)
                new_nodes.append(successor)
            return successor

        successors = [advance_node(node, next(samples)) if node in questions else node for node in nodes]
        await state.finalize_nodes(new_nodes)
        return successors

    async def derive_nodes(
        self,
        groups: Sequence[Sequence[Node]],
        questions: Sequence[Question[Any]],
        num_samples: int,
        *,
        multiple_states: bool = False,
        fresh: bool = False,
    ) -> list[list[Node]]:
        """Return, for each group of parents, a node for the state (or states) in each sample of its question."""
        samples_by_group = await self._state.take_samples(self._model, questions, num_samples, fresh=fresh)
        nodes_by_group: list[list[Node]] = []
        num_existing = len(self._state.nodes)
        for parents, question, samples in zip(map(tuple, groups), questions, samples_by_group, strict=True):
            nodes_by_group.append([])
            for parent in parents:
                parent.expanded = True
            for sample in samples:
                if (parents, sample) not in self._derived_nodes:
                    parsed = self._state.parse_sample(self._model, question, sample, *parents)
                    states = [] if parsed is None else parsed if multiple_states else [parsed]
                    steps = [Step(state, self._problem.describe(state)) for state in states]
                    nodes = [self._state.add_node(step, question.kind, parents, sample) for step in steps]
                    self._derived_nodes[parents, sample] = nodes
                    for parent in parents:
                        parent.truncated += sample.is_truncated
                nodes_by_group[-1] += self._derived_nodes[parents, sample]
        await self._state.group_answers(self._state.nodes[num_existing:])
        return nodes_by_group

    def add_reflections(self, question: Question[T], reflections: Sequence[str]) -> Question[T]:
        if not reflections:
            return question
        prompt = self._problem.prompts.fragment("lessons", lessons=reflections, prompt=question.prompt)
        return replace(question, prompt=prompt)

    async def _build_step_question(self, node: Node, mode: ExpansionMode) -> Question[Steps[Any]]:
        question = self._problem.propose(node.state) if mode == "propose" else self._problem.sample(node.state)
        supports_prefill = self._model.binding.can_continue
        if question.prefill_variant and supports_prefill and await supports_prefill():
            return question.prefill_variant
        return question

    async def _fetch_unused_samples(self, questions: Sequence[Question[Any]]) -> list[MeteredCompletion]:
        """Return the next unused sample for each entry of `questions`. Equal questions share one request."""
        counts: list[int] = []
        batch: RequestBatch = {}
        for question in questions:
            key = self._model.get_key(question)
            self._num_samples_used[key] += 1
            counts.append(self._num_samples_used[key])
            batch |= self._model.build_missing_requests([question], counts[-1])
        await self._state.send_batch(self._model, batch)
        pairs = zip(questions, counts, strict=True)
        return [self._model.get_samples(question, count, start=count - 1)[0] for question, count in pairs]

    def _parse_legal_steps(self, node: Node, question: Question[Any], sample: MeteredCompletion) -> list[Step[Any]]:
        """Return the legal steps in `sample`, and count its illegal steps and parse failures on `node`."""
        parsed_steps = self._state.parse_sample(self._model, question, sample, node)
        legal_steps = [step for step in parsed_steps or () if step is not None]
        num_illegal = len(parsed_steps or ()) - len(legal_steps)
        node.expanded = True
        node.truncated += sample.is_truncated
        node.rejected += num_illegal + (parsed_steps is None and sample.should_be_parseable)
        self._state.meter.illegal_steps += num_illegal
        return legal_steps

    def _collect_new_steps(
        self, node: Node, question: Question[Any], num_samples: int
    ) -> list[tuple[Step[Any], MeteredCompletion]]:
        """Return the steps in the samples that `node` has not consumed, in descending order of confidence.

        Steps that have a confidence and reach the same state are merged, and their confidences are summed.
        """
        steps: list[tuple[Step[Any], MeteredCompletion]] = []
        index_by_state: dict[Hashable, int] = {}
        for sample in self._model.get_samples(question, num_samples):
            if (node, sample) in self._consumed_samples:
                continue
            self._consumed_samples.add((node, sample))
            for step in self._parse_legal_steps(node, question, sample):
                index = len(steps)
                if step.confidence is not None:
                    index = index_by_state.setdefault(self._problem.identity(step.state), index)
                if index == len(steps):
                    steps.append((step, sample))
                else:
                    first_step, first_sample = steps[index]
                    total = (first_step.confidence or 0.0) + (step.confidence or 0.0)
                    steps[index] = replace(first_step, confidence=total), first_sample
        return sorted(steps, key=lambda pair: -(pair[0].confidence or 0))


class NodeEvaluator:
    """Implements `Search.score`. `job_scorer`, if set, replaces the value and vote scorers."""

    def __init__(self, state: SearchState, model: TrackedModel, job_scorer: Scorer | None = None) -> None:
        self._state, self._problem, self._model, self._job_scorer = state, state.problem, model, job_scorer

    async def score_nodes(self, nodes: Sequence[Node], mode: EvaluationMode, num_samples: int) -> None:
        scorer = self._job_scorer or (VOTE_SCORER if mode == "vote" else VALUE_SCORER)
        if mode == "none":
            scorer, num_samples = VALUE_SCORER, 0
        if solution := next((node for node in nodes if node.solved), None):
            sampled_solutions = self._state.solution_samples
            nodes = [node for node in nodes if node is solution or node.is_drawn_answer or node in sampled_solutions]
            if not scorer.is_comparative:  # so that a run with a smaller node budget is a prefix of this one
                await self._score_within_budget(nodes[: nodes.index(solution) + 1], scorer, num_samples)
            self._state.enter_nodes(nodes)
        else:
            await self._score_within_budget(nodes, scorer, num_samples)

    async def _score_within_budget(self, nodes: Sequence[Node], scorer: Scorer, num_samples: int) -> None:
        nodes = list(dict.fromkeys(nodes))
        excess_nodes = [node for node in nodes if node.visit is None][self._state.remaining_nodes :]
        if excess_nodes:
            nodes = nodes[: nodes.index(excess_nodes[0])]
        score = self._score_comparatively if scorer.is_comparative else self._score_independently
        await score(nodes, scorer, num_samples)
        if excess_nodes:
            raise BudgetExceededError("budget.nodes")

    async def _score_independently(self, nodes: Sequence[Node], scorer: Scorer, num_samples: int) -> None:
        pending = [node for node in nodes if num_samples and not self._has_verdicts(node, num_samples)]
        pending = [node for node in pending if self._needs_model(node) and not node.repeat]
        questions = await self._request_scores(scorer, pending, num_samples)
        for node in nodes:
            if node in questions:
                self._set_score(node, scorer, questions[node], num_samples)
            elif node.repeat and node.score is None:
                node.score = 0.0  # as in Yao et al. 2023, so that duplicates do not fill a beam
            if node in questions or node.visit is None:
                self._state.visit_node(node)

    async def _score_comparatively(self, nodes: Sequence[Node], scorer: Scorer, num_samples: int) -> None:
        candidates = list(filter(self._needs_model, nodes))
        if len(candidates) > 1:
            for node, questions in (await self._request_scores(scorer, candidates, num_samples)).items():
                self._set_score(node, scorer, questions, num_samples)
        for node in nodes:
            self._state.visit_node(node)

    def _needs_model(self, node: Node) -> bool:
        is_verified = node.score is not None and not node.verdicts
        is_empty = node.state is self._problem.root  # as for an unparseable solution
        return not (is_verified or is_empty)

    def _has_verdicts(self, node: Node, num_samples: int) -> bool:
        return node.verdicts >= num_samples and not node.voted and node.scored_by == self._model.name

    async def _request_scores(
        self, scorer: Scorer, nodes: Sequence[Node], num_samples: int
    ) -> dict[Node, Sequence[Question[Any]]]:
        questions_by_node = dict(zip(nodes, scorer.questions(self._problem, nodes), strict=True))
        questions = [question for group in questions_by_node.values() for question in group]
        await self._state.fetch_samples(self._model, questions, num_samples if scorer.is_sampled else 1)
        return questions_by_node

    def _set_score(self, node: Node, scorer: Scorer, questions: Sequence[Question[Any]], num_samples: int) -> None:
        model, count = self._model, num_samples if scorer.is_sampled else 1
        outputs = [self._state.parse_samples(model, question, count, node) for question in questions]
        if self._state.uses_score_magnitude:
            scorer.check_scale(outputs)
        node.score, node.raw_score, node.parsed_outputs = scorer.score(self._problem, outputs)
        node.verdicts, node.voted, node.scored_by = num_samples, scorer.is_comparative, model.name
        if scorer is VALUE_SCORER:
            scored_texts = [
                (value, sample.completion.text)
                for question, values in zip(questions, outputs, strict=True)
                for value, sample in zip(values, model.get_samples(question, count), strict=True)
                if value is not None
            ]
            node.critique = parse_text(min(scored_texts, key=itemgetter(0))[1]) if scored_texts else None
