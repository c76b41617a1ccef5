"""Accuracy of k out of n independent samples, averaged over subsets: votes, best-of-k and pass@k.

The `compute_*` functions map arrays of episodes x samples to arrays of episodes x `ks`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.special import gammaln

from tot_bench.results.loader import ResultTables

from .significance import FloatArray
from .units import DURATION_COLUMNS

IntArray = NDArray[np.int64]

MAJORITY, WEIGHTED, BEST_BY_SCORE, PASS_AT_K = "majority", "weighted vote", "best by score", "pass@k"
NO_ANSWER = -1

_PERMUTATION_COUNT = 20_000  # over all episodes; the standard error is at most 0.35 percentage points
_MAX_SAMPLES = 4_000_000
_SAMPLES_PER_BATCH = 1_000_000
_NODE_COLUMNS = ("visit", "oracle_score", "score", "proposer_confidence", "answer_group")
_ROUND_NUMBERS = {round(step * 10**power) for power in range(1, 6) for step in (1, 1.5, 2, 3, 4, 5, 6, 8)}
_POWERS_OF_TWO = {2**power for power in range(20)}
_MAX_SAMPLES_FOR_DENSE_K = 500_000
_ADAPTIVE_STRATEGIES = ("quorum", "race", "cascade")  # their samples depend on earlier ones
_PARALLEL_ROUNDS = 2  # one round of sampling and one of scoring
_MIN_AGREEMENT = 0.1  # voting is meaningless if answers rarely repeat, as with essays


def compute_pass_at_k(grades: FloatArray, ks: IntArray) -> FloatArray:
    """Compute the expected maximum grade of k samples. For binary grades this is the unbiased pass@k estimator."""
    return compute_expected_maximum(grades, ks).clip(0, 1)


def compute_expected_maximum(values: FloatArray, ks: IntArray) -> FloatArray:
    """Average the maximum of `values` over all subsets of size k."""
    return _compute_expected_top_value(np.sort(values, axis=1), ks)


def compute_best_of_k(grades: FloatArray, scores: FloatArray, ks: IntArray) -> FloatArray:
    """Compute the expected grade of the highest-scoring of k samples, with ties broken uniformly at random."""
    order = np.argsort(scores, axis=1)
    ties = _index_equal_runs(np.take_along_axis(scores, order, axis=1))
    ties = (ties + np.arange(len(ties))[:, None] * ties.shape[1]).ravel()  # unique across episodes
    totals = np.bincount(ties, np.take_along_axis(grades, order, axis=1).ravel())
    return _compute_expected_top_value((totals[ties] / np.bincount(ties)[ties]).reshape(grades.shape), ks).clip(0, 1)


def compute_vote_accuracy(grades: FloatArray, answers: IntArray, weights: FloatArray, ks: IntArray) -> FloatArray:
    """Compute the expected grade of a weighted vote among k samples. Ties go to the earliest answer.

    Samples with `NO_ANSWER` do not vote. Each subset is a prefix of a random permutation.
    """
    repeats = max(1, min(math.ceil(_PERMUTATION_COUNT / len(grades)), _MAX_SAMPLES // grades.size))
    rng = np.random.default_rng(0)
    step = max(1, _SAMPLES_PER_BATCH // (repeats * grades.shape[1]))
    batches = [slice(start, start + step) for start in range(0, len(grades), step)]
    means = [_average_votes(grades[rows], answers[rows], weights[rows], ks, repeats, rng) for rows in batches]
    return np.where(ks == 1, grades.mean(axis=1, keepdims=True), np.vstack(means))


def _average_votes(
    grades: FloatArray, answers: IntArray, weights: FloatArray, ks: IntArray, repeats: int, rng: np.random.Generator
) -> FloatArray:
    episodes, samples = grades.shape
    if math.lgamma(samples + 1) <= math.log(repeats):  # few enough permutations to enumerate
        orders = np.tile(list(permutations(range(samples))), (episodes, 1))
        repeats = math.factorial(samples)
    else:
        orders = rng.permuted(np.tile(np.arange(samples), (episodes * repeats, 1)), axis=1)
    indices = (orders + np.repeat(np.arange(episodes) * samples, repeats)[:, None]).T
    ballots = np.where(answers == NO_ANSWER, NO_ANSWER, _encode_rows(answers)).ravel()
    winners = _find_vote_winners(ballots[indices], weights.ravel()[indices], ks)
    winning_grades = grades.ravel()[np.take_along_axis(indices, winners, axis=0)]
    return np.asarray(winning_grades.reshape(len(ks), episodes, repeats).mean(axis=2).T)


def _find_vote_winners(ballots: IntArray, weights: FloatArray, ks: IntArray) -> IntArray:
    """Return the index of the first sample with the winning answer after k votes (`ks` x permutations)."""
    sample_count, permutation_count = ballots.shape
    width = ballots.max() + 2  # the last slot holds NO_ANSWER
    starts = np.arange(permutation_count) * width
    vote_totals, first_indices = np.zeros(permutation_count * width), np.full(permutation_count * width, sample_count)
    best_total, best_index = np.full(permutation_count, -np.inf), np.zeros(permutation_count, dtype=int)
    winners = {}
    for sample_index in range(ks.max()):
        indices = starts + ballots[sample_index] % width
        total = vote_totals[indices] = vote_totals[indices] + weights[sample_index]
        first = first_indices[indices] = np.minimum(first_indices[indices], sample_index)
        is_best = (ballots[sample_index] != NO_ANSWER) & (
            (total > best_total) | ((total == best_total) & (first < best_index))
        )
        best_total, best_index = np.where(is_best, total, best_total), np.where(is_best, first, best_index)
        winners[sample_index + 1] = best_index
    return np.array([winners[k] for k in ks])


def _encode_rows(values: IntArray) -> IntArray:
    """Replace the values of each row with their dense ranks."""
    order = np.argsort(values, axis=1)
    ranks = np.empty(values.shape, dtype=int)
    np.put_along_axis(ranks, order, _index_equal_runs(np.take_along_axis(values, order, axis=1)), axis=1)
    return ranks


def _index_equal_runs(ordered: FloatArray | IntArray) -> IntArray:
    """Return the dense ranks, from 0, of the values in each sorted row."""
    return np.cumsum(np.diff(ordered, axis=1, prepend=ordered[:, :1]) != 0, axis=1)


def _compute_expected_top_value(ranked: FloatArray, ks: IntArray) -> FloatArray:
    """Average, over all subsets of size k, the value with the highest column index."""
    below = np.arange(ranked.shape[1])[:, None]  # a sample is selected if the other k - 1 rank below it
    probabilities = np.exp(_compute_log_binomial(below, ks - 1) - _compute_log_binomial(np.array(ranked.shape[1]), ks))
    return np.asarray((ranked @ probabilities).round(12))


def _compute_log_binomial(n: IntArray, k: IntArray) -> FloatArray:
    """Compute log C(n, k), which is -inf where k > n."""
    return np.asarray(gammaln(n + 1.0) - gammaln(k + 1.0) - gammaln(np.maximum(n - k + 1.0, 0)))


@dataclass(frozen=True)
class SampleMatrix:
    """One configuration's samples, as arrays of episodes x samples."""

    grades: NDArray[np.float32]
    scores: FloatArray  # the evaluator's score, else the proposer's confidence, else NaN
    answers: NDArray[np.int32]  # equivalent answers have equal codes
    durations: dict[str, NDArray[np.float32]]  # by latency unit, for the units that are known

    def select_first_samples(self, count: int | None) -> "SampleMatrix":
        """Keep the first `count` samples for scoring. Like other usage, durations are still estimated from all."""
        first = np.s_[:, :count]
        return replace(self, grades=self.grades[first], scores=self.scores[first], answers=self.answers[first])

    def estimate_latency(self, episodes: pd.DataFrame, ks: IntArray, *, scored: bool) -> dict[str, FloatArray]:
        """Estimate the latency of k parallel samples: the expected longest, plus the time of scoring if `scored`."""
        latencies = {unit: np.full((len(episodes), len(ks)), np.nan) for unit in DURATION_COLUMNS}
        is_parallel = ~(episodes[["rounds"]].to_numpy(dtype=float) > _PARALLEL_ROUNDS)
        for unit, durations in self.durations.items():
            remainder = episodes[[unit]].to_numpy(dtype=float) - durations.max(axis=1, keepdims=True)
            scoring = remainder.clip(min=0) * np.where(is_parallel, 1, ks / durations.shape[1])
            latencies[unit] = compute_expected_maximum(durations.astype(float), ks) + scored * scoring
        return latencies

    def iter_curve_kinds(self, *, scored_independently: bool) -> Iterator[str]:
        """Yield the supported curve kinds. Score-based curves require that each sample was scored independently."""
        answered = self.answers != NO_ANSWER  # release 0.1.0 did not store answer groups
        has_scores = scored_independently and np.isfinite(self.scores).sum() > answered.sum() / 2
        if answered.any():
            yield MAJORITY
        if answered.any() and has_scores:
            yield WEIGHTED
        if has_scores:
            yield BEST_BY_SCORE
        yield PASS_AT_K

    def should_derive_curve(self, kind: str) -> bool:
        if kind == WEIGHTED and np.allclose(np.nan_to_num(self.scores), self.grades):
            return False  # with a perfect verifier, this curve equals best-of-k
        ordered = np.sort(self.answers, axis=1)
        repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != NO_ANSWER)
        return kind not in (MAJORITY, WEIGHTED) or repeats.mean() >= _MIN_AGREEMENT

    def compute_fingerprint(self, kind: str) -> int:
        """Compute a hash that is equal for runs with the same samples, such as `cot` and `cot_sc`."""
        scores = self.scores.tobytes() if kind in (WEIGHTED, BEST_BY_SCORE) else b""
        agreement = b"" if kind == PASS_AT_K else (self.answers == self.answers[:, :1]).tobytes()
        return hash((kind, self.grades.tobytes(), scores, agreement))

    def list_k_values(self, required: list[int]) -> IntArray:
        """List the k of a curve: `required`, round numbers, powers of two and, except in very large runs, 1 to 128."""
        small = range(1, 129 if self.grades.size <= _MAX_SAMPLES_FOR_DENSE_K else 10)
        samples = self.grades.shape[1]
        sizes = {*small, *_ROUND_NUMBERS, *_POWERS_OF_TWO, *required, samples}
        return np.array(sorted(k for k in sizes if k <= samples))

    def compute_curve(self, kind: str, ks: IntArray) -> FloatArray:
        """Compute the expected grades (episodes x `ks`), which are NaN for an episode with an ungraded sample."""
        grades = np.nan_to_num(self.grades).astype(float).round(6)
        if kind == PASS_AT_K:
            curve = compute_pass_at_k(grades, ks)
        elif kind == BEST_BY_SCORE:
            # As in a search, an unscored answer ranks above a score of 0, and a missing answer ranks last.
            unscored = np.where(self.answers == NO_ANSWER, -1, 1e-300)
            curve = compute_best_of_k(grades, np.where(np.isnan(self.scores), unscored, self.scores), ks)
        else:
            weights = np.nan_to_num(self.scores) if kind == WEIGHTED else np.ones_like(grades)
            curve = compute_vote_accuracy(grades, self.answers.astype(int), weights, ks)
        return np.where(np.isnan(self.grades).any(axis=1, keepdims=True), np.nan, curve)


def has_fixed_count(finished: pd.DataFrame, configurations: pd.DataFrame) -> "pd.Series[bool]":
    """Return, per configuration, whether its number of samples was independent of their content.

    Otherwise their mean is biased. Counts that vary between episodes reveal any early stopping, and the settings reveal
    a built-in stopping rule even if the counts are equal.
    """
    count, config = finished["thoughts_proposed"], finished["config"]
    is_full = (count == count.groupby(config).transform("max")) | (finished["stop_reason"] == "out of samples")
    stops = configurations.reindex(columns=["strategy.stop"])["strategy.stop"].map(_is_set).astype(bool)
    is_adaptive = stops | configurations["strategy"].isin(_ADAPTIVE_STRATEGIES)
    uses_named_model = (finished.filter(regex=r"^models_.+_completions$") > 0).any(axis=1)
    is_adaptive |= configurations.index.isin(config[uses_named_model])  # the samples may be of several models
    return is_full.groupby(config).all().reindex(configurations.index, fill_value=False).astype(bool) & ~is_adaptive


def get_fixed_sample_counts(finished: pd.DataFrame, configurations: pd.DataFrame) -> "pd.Series[int]":
    """Return the sample count of each configuration that samples a predetermined number of complete solutions."""
    count, config = finished["thoughts_proposed"], finished["config"]
    only_solutions = (finished["tree_depth"] == 1) & finished["mean_sample_score"].notna()
    is_fixed = config.map(has_fixed_count(finished, configurations)).astype(bool)
    is_usable = (is_fixed & only_solutions & (finished["nodes_visited"] == count)).groupby(config).all()
    return count.groupby(config).min()[is_usable].astype(int)


def find_configs_with_fixed_cost(finished: pd.DataFrame, configurations: pd.DataFrame) -> set[str]:
    """Find the configurations that also generate something for all their samples, such as tests.

    Their usage is not proportional to k, so only their anytime curves can be ranked. A tool's turns belong to a sample.
    """
    scoring = finished[["evaluator_completions", "scorer_completions"]].sum(axis=1)
    configs = set(finished["config"][finished["completions"] - scoring > finished["thoughts_proposed"]])
    has_tools = configurations.filter(like="task.tools.").notna().any(axis=1)
    return configs - set(configurations.index[has_tools])


def get_strategy_curve_kind(configuration: "pd.Series[Any]") -> str | None:
    """Return the kind of curve that the configuration's own strategy follows, if any."""
    if configuration["strategy"] in ("cot_sc", "selfconsistency"):
        return WEIGHTED if _is_set(configuration.get("strategy.weight")) else MAJORITY
    return BEST_BY_SCORE if configuration["strategy"] in ("best_of_k", "bestofk") else None


def read_samples(
    results: ResultTables, finished: pd.DataFrame, counts: "pd.Series[int]"
) -> Iterator[tuple[str, SampleMatrix]]:
    """Yield each configuration's first `counts[config]` samples per episode, in the episode order of `finished`."""
    rows = pd.concat([finished[["episode", "config"]][finished["config"] == config] for config in counts.index])
    lengths = rows["config"].map(counts).to_numpy(dtype=int)
    starts, episode_ids = np.cumsum(lengths) - lengths, pd.Index(rows["episode"])
    # Narrow dtypes bound the memory of runs with ten million samples.
    grades, scores = np.full(lengths.sum(), np.nan, dtype=np.float32), np.full(lengths.sum(), np.nan)
    answers = np.full(lengths.sum(), NO_ANSWER, dtype=np.int32)
    timed = {unit: column for unit, column in DURATION_COLUMNS.items() if finished[unit].notna().any()}
    durations = {unit: np.full(lengths.sum(), np.nan, dtype=np.float32) for unit in timed}
    for batch in results.batches("nodes", [*_NODE_COLUMNS, *timed.values()], list(episode_ids)):
        row = episode_ids.get_indexer(pd.Index(batch["episode"].to_numpy()))
        visit = pc.fill_null(batch["visit"], 0).to_numpy().astype(int)
        mask = (visit > 0) & (visit <= lengths[row])
        indices = (starts[row] + visit - 1)[mask]
        grades[indices] = batch["oracle_score"].to_numpy()[mask]
        scores[indices] = pc.coalesce(batch["score"], batch["proposer_confidence"]).to_numpy()[mask]
        codes = pc.dictionary_encode(batch["answer_group"].combine_chunks()).indices
        answers[indices] = pc.fill_null(codes, NO_ANSWER).to_numpy()[mask]
        for unit, column in timed.items():
            durations[unit][indices] = batch[column].to_numpy()[mask]
    ends = np.cumsum(rows["config"].value_counts()[counts.index].to_numpy() * counts.to_numpy())
    for config, count, start, end in zip(counts.index, counts, [0, *ends], ends, strict=False):
        span, shape = slice(start, end), (-1, count)
        matrix = SampleMatrix(
            grades[span].reshape(shape),
            scores[span].reshape(shape),
            answers[span].reshape(shape),
            {unit: values[span].reshape(shape) for unit, values in durations.items()},
        )
        yield config, matrix


def _is_set(value: Any) -> bool:
    return isinstance(value, str) and value != "none"
