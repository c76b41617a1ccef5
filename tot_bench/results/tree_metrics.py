"""Shape and probability metrics of one episode's search tree. Entropies are in nats, and None means undefined."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from statistics import fmean

from tot_bench.core import Node, Search
from tot_bench.core.graph import (
    PathLogProbs,
    compute_edit_distance,
    compute_logsumexp,
    group_by_answer,
    normalize_log_weights,
    sample_evenly,
)

from .schema import EPISODE_METRIC_COLUMNS, NODE_METRIC_COLUMNS

BOLTZMANN_TEMPERATURE = 0.5  # at 1, every tree would have Z = 1


def compute_tree_metrics(
    search: Search, submitted: Node
) -> tuple[dict[str, float | None], dict[str, list[float | None]]]:
    """Compute the episode's metric columns, and the node metric columns as lists indexed by node id."""
    episode = _compute_shape_metrics(search)
    by_node: dict[str, Mapping[Node, float]] = {}
    if paths := _build_paths(search):
        boltzmann = {leaf: log_p / BOLTZMANN_TEMPERATURE for leaf, log_p in paths.leaf_log_probs.items()}
        log_z = compute_logsumexp(boltzmann.values())
        episode["path_entropy"] = sum([-math.exp(log_p) * log_p for log_p in paths.leaf_log_probs.values()])
        episode["partition_function"] = math.exp(log_z)
        episode["free_energy"] = 0 - BOLTZMANN_TEMPERATURE * log_z
        by_node["path_probability"] = {node: math.exp(log_p) for node, log_p in paths.node_log_probs.items()}
        by_node["energy"] = {node: 0 - log_p for node, log_p in paths.node_log_probs.items()}
        by_node["boltzmann_weight"] = {leaf: math.exp(log_weight - log_z) for leaf, log_weight in boltzmann.items()}
        if distribution := _compute_answer_probabilities(search, paths):
            if answer := search.problem.answer(submitted.state):
                group = submitted.answer_group or search.problem.canonical(answer)
                episode["confidence"] = min(math.fsum(distribution.get(group, {}).values()), 1.0)
            entropy, gains, expected_gains = _compute_information_gains(paths, distribution)
            episode["answer_entropy"] = entropy
            by_node |= {"information_gain": gains, "expected_information_gain": expected_gains}
    return (
        {column: episode.get(column) for column in EPISODE_METRIC_COLUMNS},
        {column: list(map(by_node.get(column, {}).get, search.nodes)) for column in NODE_METRIC_COLUMNS},
    )


def compute_answer_distribution(search: Search) -> dict[str, float]:
    """Map each distinct answer to its path probability, in descending order. Return {} if that is undefined."""
    paths = _build_paths(search)
    distribution = _compute_answer_probabilities(search, paths).values() if paths else ()
    totals = {
        search.problem.answer(next(iter(leaves)).state) or "": math.fsum(leaves.values()) for leaves in distribution
    }
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _compute_shape_metrics(search: Search) -> dict[str, float]:
    nodes = search.nodes
    shape: dict[str, float] = {"tree_size": len(nodes), "tree_depth": max([node.depth for node in nodes])}
    if child_counts := [len(node.children) for node in nodes if node.children]:
        shape["branching_factor"] = fmean(child_counts)
    leaves = sample_evenly([node for node in nodes if not node.children])
    if len(leaves) > 1:
        # Identical texts, which are common in a vote, have distance 0.
        counts = Counter(search.problem.describe(leaf.state) for leaf in leaves)
        total = sum(counts[a] * counts[b] * compute_edit_distance(a, b) for a, b in combinations(counts, 2))
        shape["diversity"] = total / math.comb(len(leaves), 2)
    return shape


def _build_paths(search: Search) -> PathLogProbs | None:
    is_tree = all(len(node.parents) < 2 for node in search.nodes)
    has_scores = any(node.score is not None for node in search.nodes)
    return PathLogProbs.from_root(search.root) if is_tree and has_scores else None


def _compute_answer_probabilities(search: Search, paths: PathLogProbs) -> dict[str, dict[Node, float]]:
    """Map each answer to its leaves' probabilities, renormalized over the leaves that have an answer."""
    groups = group_by_answer(search.problem, paths.leaf_log_probs)
    log_p = normalize_log_weights({leaf: paths.leaf_log_probs[leaf] for leaves in groups.values() for leaf in leaves})
    return {answer: {leaf: math.exp(log_p[leaf]) for leaf in leaves} for answer, leaves in groups.items()}


def _compute_information_gains(
    paths: PathLogProbs, distribution: Mapping[str, Mapping[Node, float]]
) -> tuple[float, dict[Node, float], dict[Node, float]]:
    """Return H(answer), each node's gain H(answer) − H(answer | node), and the expected gain of its children."""
    subtree_masses = {
        leaf: _AnswerMasses(answer, p) for answer, leaves in distribution.items() for leaf, p in leaves.items() if p
    }
    mass: dict[Node, float] = {}
    entropy: dict[Node, float] = {}
    for node in reversed(paths.node_log_probs):
        if masses := subtree_masses.pop(node, None):
            mass[node], entropy[node] = masses.total, masses.entropy
            for parent in node.parents:
                subtree_masses[parent] = masses.merge(subtree_masses[parent]) if parent in subtree_masses else masses
    prior = entropy[next(iter(paths.node_log_probs))]
    gains = {node: prior - remaining for node, remaining in entropy.items()}
    expected = {
        node: fmean([gains[child] for child in children], [mass[child] for child in children])
        for node in gains
        if node.children and (children := [child for child in node.children if child in gains])
    }
    return prior, gains, expected


class _AnswerMasses:
    """Probability mass by answer. Small-to-large merging avoids a cost of depth × leaves in deep trees."""

    __slots__ = ("masses", "sum_p_log_p", "total")

    def __init__(self, answer: str, p: float) -> None:
        self.masses = {answer: p}
        self.total = p
        self.sum_p_log_p = p * math.log(p)

    @property
    def entropy(self) -> float:
        return max(math.log(self.total) - self.sum_p_log_p / self.total, 0.0) if len(self.masses) > 1 else 0.0

    def merge(self, other: "_AnswerMasses") -> "_AnswerMasses":
        if len(other.masses) > len(self.masses):
            return other.merge(self)
        for answer, p in other.masses.items():
            before = self.masses.get(answer, 0.0)
            after = self.masses[answer] = before + p
            self.sum_p_log_p += after * math.log(after) - (before * math.log(before) if before else 0.0)
        self.total += other.total
        return self
