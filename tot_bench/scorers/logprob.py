"""A scorer that computes the expected label value from the evaluator's first-token log-probabilities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from tot_bench.core import Backend, Completion, Node, OfflineBackend, Problem, Question, Score, Scorer, UserError
from tot_bench.core.request import Kind, Labels, Sampling
from tot_bench.models.function import Function

MISSING_LOGPROBS_MESSAGE = (
    "scorer=logprob needs log-probabilities, but {} returns none. Use model=local, llamacpp, vllm or openai."
)

# One token from the model's unmodified distribution, regardless of the job's sampling parameters.
SINGLE_TOKEN_SAMPLING = asdict(Sampling(temperature=1.0, max_tokens=1, thinking=False))


class Logprob(Scorer):
    top: Annotated[int, Field(ge=2)] = 20  # the number of top log-probabilities to request

    def check(self, model: Backend, evaluator: Backend) -> None:
        if isinstance(evaluator, OfflineBackend | Function):
            raise UserError(MISSING_LOGPROBS_MESSAGE.format(evaluator.label))

    def questions(self, problem: Problem[Any], nodes: Sequence[Node]) -> Sequence[Sequence[Question[float]]]:
        return [list(map(self._convert_to_single_token, problem.one_word_value(node.state))) for node in nodes]

    def score(self, problem: Problem[Any], readings: Sequence[Sequence[float | None]]) -> Score:
        score = problem.aggregate_values(readings)
        return Score(score, score, readings)

    def _convert_to_single_token(self, question: Question[float]) -> Question[float]:
        labels = get_label_values(question)
        sampling = {**SINGLE_TOKEN_SAMPLING, "logprobs": self.top}
        label_question = replace(
            question, kind=Kind.LABEL, subject=Labels(tuple(labels)), constraint=None, sampling=sampling
        )
        return replace(
            label_question, read_numbers=partial(compute_expected_value, labels), requires_full_completion=False
        )


def get_label_values(question: Question[float]) -> dict[str, float]:
    """Map each label to its value. Models often answer yes or no instead, so these map to the maximum and minimum."""
    constraint = question.constraint() if question.constraint else None
    if constraint is None:
        raise UserError(
            "scorer=logprob requires `one_word_value` to return a question whose constraint lists the labels."
        )
    labels = {line.lower(): value for line in constraint.choices if (value := question.read(line)) is not None}
    return {"yes": max(labels.values()), "no": min(labels.values())} | labels


def compute_expected_value(labels: Mapping[str, float], completion: Completion) -> float | None:
    """Return the probability-weighted mean of the label values, or None if no top token starts a label."""
    if not completion.logprobs or not completion.logprobs[0].top:
        if completion.finish == "filtered" or (completion.finish == "stop" and not completion.text):
            return None  # no token was generated
        raise UserError(MISSING_LOGPROBS_MESSAGE.format("the evaluator's server"))
    weighted = [
        (math.exp(logprob), labels[label])
        for token, logprob in completion.logprobs[0].top
        if (label := match_label_prefix(token, labels))
    ]
    total = math.fsum(probability for probability, _ in weighted)
    if not total:
        return None
    mean = math.fsum(probability * value for probability, value in weighted) / total
    return min(mean, 1.0)


def match_label_prefix(token: str, labels: Mapping[str, float]) -> str | None:
    """Return the only label that starts with `token`, or None. A single letter is ambiguous and must match exactly."""
    prefix = token.strip(" \n*\"'.▁Ġ").lower()
    matches = [label for label in labels if label == prefix or (len(prefix) > 1 and label.startswith(prefix))]
    return matches[0] if len(matches) == 1 else None
