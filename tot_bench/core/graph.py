"""The thought graph of one episode: nodes, their ranking, and the probabilities of paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .problem import Problem
from .request import Completion, Kind
from .usage import Usage

T = TypeVar("T")

DEFAULT_PATH_TEMPERATURE = 0.1  # at 1, a score of 1 would be only e times as probable as a score of 0
MAX_COMPARED_LEAVES = 12
MAX_COMPARED_CHARS = 1000


@dataclass(eq=False, slots=True)
class Node:
    """A state of the problem, with its origin and its score. Only `Search` changes what a search reads."""

    id: int  # creation order; the root is 0
    state: Any
    operation: str  # the `Kind`, or task-defined string, of the request that created it
    parents: tuple[Node, ...] = field(repr=False)
    thought: str
    depth: int
    finished: bool  # terminal: no step can follow
    whole: bool  # a complete answer, either terminal or open to refinement
    cumulative_usage: Usage  # the episode's usage when this node was visited or, if it was not, created
    confidence: float | None = None  # stated by the generator or, for a solution, from its token probabilities
    completion: Completion | None = field(default=None, repr=False)  # the source of this node
    answer_group: str | None = None  # equal for complete answers that a majority vote counts together
    score: float | None = None  # in [0, 1]; None until scored
    raw_score: float | None = None  # the scorer's output before it is mapped to [0, 1]
    verdicts: int = 0  # the number of value samples requested; 0 if the verifier set the score
    parsed_outputs: Sequence[Sequence[float | None]] = field(default=(), repr=False)  # value samples, by question
    critique: str | None = field(default=None, repr=False)  # the evaluator's lowest-scoring completion
    vote_weight: float | None = None  # its weight in a weighted vote on the answer, for the report
    voted: bool = False  # the score is a fraction of votes, and so relative to the other candidates
    solved: bool = False  # accepted by the verifier, which never sees the reference answer
    repeat: bool = False  # an earlier node has the same state
    visit: int | None = None  # 1-based position in the order of visits
    leader: Node | None = field(default=None, repr=False)  # the best node at the time of this visit
    expanded: bool = False
    pruned: bool = False
    rejected: int = 0  # illegal steps and unparseable completions in its expansions
    truncated: int = 0  # truncated completions: its own solution, or its expansions
    children: list[Node] = field(default_factory=list, repr=False)
    calls: list[int] = field(default_factory=list)  # indices of the transcript entries that created or scored it
    model: str | None = None  # the name of the model that created it; None for the root
    scored_by: str | None = None  # the name of the model whose verdicts set `score`
    reasoning_prefill_tokens: int = 0  # the length of its `CustomPrompt.reasoning_prefill`

    @property
    def tokens(self) -> int:
        """The number of tokens in `completion`."""
        return self.completion.completion_tokens if self.completion else 0

    @property
    def text(self) -> str:
        """The whole text of `completion`, without its reasoning."""
        return self.completion.text if self.completion else ""

    @property
    def reasoning(self) -> str:
        """The reasoning of `completion`. It is empty if the model has none or hides it."""
        return self.completion.reasoning if self.completion else ""

    @property
    def reasoning_tokens(self) -> int:
        """The length of `reasoning`. Unlike `tokens`, it includes the prefill."""
        return self.reasoning_prefill_tokens + (self.completion.reasoning_tokens if self.completion else 0)

    @property
    def value(self) -> float:
        """The score for ranking: 0 for an unscored node."""
        return self.score or 0.0

    @property
    def is_answer(self) -> bool:
        """Whether its score is comparable with answers at any depth. A draft's fraction of votes is not."""
        return self.finished or (self.whole and not self.voted)

    @property
    def is_drawn_answer(self) -> bool:
        """Whether it is a complete answer that took a completion of its own."""
        return self.whole and self.operation != Kind.PROPOSE

    def record_vote_weight(self, weight: float) -> None:
        """Set `vote_weight`, which the report shows and no search operation reads."""
        self.vote_weight = weight

    def path(self) -> list[Node]:
        """Return the nodes from the root to this one, following first parents."""
        path = [self]
        while path[-1].parents:
            path.append(path[-1].parents[0])
        return path[::-1]


def best_first(nodes: Iterable[Node]) -> list[Node]:
    """Return `nodes` in descending order of score. The sort is stable."""
    return sorted(nodes, key=lambda node: -node.value)


def get_submission_rank(node: Node) -> tuple[float, ...]:
    """Return the default sort key: solutions, then answers by score, then other nodes by depth and score.

    An unscored answer ranks above one with a score of 0.
    """
    if node.is_answer:
        return (node.solved, True, node.value, node.score is None, node.finished)
    return (False, False, node.depth, node.value)


# Receives each node as it is visited or rescored, and returns the best node so far.
Selector = Callable[[Node], Node]


class BestNodeSelector:
    """A `Selector` of the node with the highest `rank`. The first visited wins a tie."""

    def __init__(self, rank: Callable[[Node], Any] = get_submission_rank) -> None:
        self._rank = rank
        self._visited_nodes: dict[Node, None] = {}
        self._best_node: Node | None = None

    def __call__(self, node: Node) -> Node:
        self._visited_nodes[node] = None
        if node is self._best_node:  # its score may have fallen
            self._best_node = max(self._visited_nodes, key=self._rank)
        elif self._best_node is None or self._rank(node) > self._rank(self._best_node):
            self._best_node = node
        return self._best_node


@dataclass(frozen=True, slots=True)
class PathLogProbs:
    """Log-probabilities of paths. A step's probability is the softmax of the scores of its siblings."""

    node_log_probs: dict[Node, float]  # of passing through a node; parents come before their children
    leaf_log_probs: dict[Node, float]  # of ending at one

    @classmethod
    def from_root(cls, root: Node, temperature: float = DEFAULT_PATH_TEMPERATURE) -> PathLogProbs:
        node_log_probs, leaf_log_probs = {root: 0.0}, {}
        queue = [root]
        for node in queue:
            steps = compute_step_log_probs(node, temperature) if node.children else {node: 0.0}
            for successor, step_log_prob in steps.items():
                if successor is node:
                    leaf_log_probs[node] = node_log_probs[node] + step_log_prob
                else:
                    node_log_probs[successor] = node_log_probs[node] + step_log_prob
                    queue.append(successor)
        return cls(node_log_probs, leaf_log_probs)


def compute_step_log_probs(node: Node, temperature: float) -> dict[Node, float]:
    """Return the log-probability of each explored child of `node`. `node` itself stands for ending the path."""
    options = [child for child in node.children if child.score is not None or child.visit or child.children]
    if node.finished or not options:  # an answer competes with its rewrites
        options.append(node)
    return normalize_log_weights({option: option.value / temperature for option in options})


def normalize_log_weights(log_weights: Mapping[T, float]) -> dict[T, float]:
    total = compute_logsumexp(log_weights.values())
    return {item: log_weight - total for item, log_weight in log_weights.items()}


def compute_logsumexp(values: Collection[float]) -> float:
    """Return log Σ exp(x), without overflow or underflow."""
    if not values:
        return -math.inf
    maximum = max(values)
    return maximum + math.log(sum([math.exp(value - maximum) for value in values]))


def group_by_answer(problem: Problem[Any], nodes: Collection[Node]) -> dict[str, list[Node]]:
    """Group the nodes that have an answer as a majority vote counts them."""
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        if answer := problem.answer(node.state):
            groups.setdefault(node.answer_group or problem.canonical(answer), []).append(node)
    return groups


def sample_evenly(items: Sequence[T]) -> list[T]:
    """Return at most `MAX_COMPARED_LEAVES` evenly spaced items."""
    count = min(len(items), MAX_COMPARED_LEAVES)
    return [items[index * len(items) // count] for index in range(count)]


def compute_edit_distance(first: str, second: str) -> float:
    """Return the normalized edit distance of the last `MAX_COMPARED_CHARS` characters, as its cost is quadratic."""
    from rapidfuzz.distance import Levenshtein  # deferred to keep startup fast

    return Levenshtein.normalized_distance(first[-MAX_COMPARED_CHARS:], second[-MAX_COMPARED_CHARS:])
