"""Tests server-based scorers and the search-and-learn experiment against loopback imitations of vLLM."""

import json
import math
import re
from dataclasses import dataclass
from random import Random

import pytest
from aiohttp import web
from loopback import Loopback, make_error_response

import tot_bench
from tot_bench.core import Completion, RequestFailed, Token, UserError
from tot_bench.scorers.logprob import compute_expected_value

PRM = "Qwen/Qwen2.5-Math-PRM-7B"


@dataclass
class Pooling(Loopback):
    """Imitates vLLM's /pooling route. `output` maps a request's text to the response's `data`."""

    output: object = None

    async def _handle(self, request):
        body = await request.json()
        self.bodies.append(body)
        if request.path != "/pooling":
            return make_error_response(404, "Not Found")
        if self.error and len(self.bodies) == 1:
            return make_error_response(self.error, "Try again")
        text = body.get("input") or body["messages"][-1]["content"]
        self.prompt_tokens += (tokens := len(text.split()))
        output = {"index": 0, "object": "pooling", "data": self.output(text)}
        return web.json_response({"object": "list", "data": [output], "usage": {"prompt_tokens": tokens}})


def score_steps(text):
    """Imitate a process reward model that gives a low reward to every step from the first mistake on."""
    steps = text.split("<extra_0>")[:-1]
    return [[0.99, 0.01] if "mistake" in "".join(steps[: index + 1]) else [0.2, 0.8] for index in range(len(steps))]


def score_with(server, tmp_path, **settings):
    settings = {"name": "rm", "base_url": server.url} | settings
    solution = tot_bench.solve(
        "Why?",
        strategy="best_of_k",
        model=lambda prompt: "Sound.\n\nA mistake.\n\nAnswer: 7",
        scorer="vllm_reward",
        cache_dir=tmp_path,
        **{"strategy.samples": 2} | {f"scorer.{name}": value for name, value in settings.items()},
    )
    return solution.graph[1]


@pytest.mark.parametrize(
    ("output", "logit"), [([2.0], 2), ([[9.0], [-1.0], [2.0]], 2), ([0.2, 0.8], math.log(4)), ([[-1.0, 1.0]], 2)]
)
def test_outcome_reward_is_one_logit_and_is_cached(output, logit, tmp_path):
    with Pooling(output=lambda _: output, error=503) as server:
        node, _ = score_with(server, tmp_path), score_with(server, tmp_path)
    assert (node.raw_score, node.score) == pytest.approx((logit, 1 / (1 + math.exp(-logit))))
    failed, body = server.bodies
    assert failed == body and body["use_activation"] is False
    assert [message["content"] for message in body["messages"]] == ["Why?", "Sound.\n\nA mistake.\n\nAnswer: 7"]


@pytest.mark.parametrize(("reduce", "score"), [("last", 0.01), ("min", 0.01), ("product", 0.00008)])
def test_qwens_process_model_is_known_by_its_name(reduce, score, tmp_path):
    with Pooling(output=score_steps) as server:
        assert score_with(server, tmp_path, name=PRM, reduce=reduce).score == pytest.approx(score)
    system, _, work = server.bodies[0]["messages"]
    assert (
        "\\boxed{}" in system["content"] and work["content"] == "Sound.<extra_0>A mistake.<extra_0>Answer: 7<extra_0>"
    )


def test_a_template_is_sent_as_plain_input(tmp_path):
    template = "{{ question }} {{ steps | join(' ¶ ') }} ¶"
    with Pooling(output=lambda _: [[0.0, 0.0], [0.0, 1.0], [0.0, math.log(3)]]) as server:
        assert score_with(server, tmp_path, template=template, step_token="¶").score == pytest.approx(0.75)
    assert server.bodies[0]["input"] == "Why? Sound. ¶ A mistake. ¶ Answer: 7 ¶"


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [("rm", [], "format=qwen_prm"), ("rm", [0.1] * 9, "embedding model"), (PRM, [[0.5, 0.5]], "1 rewards for 3 steps")],
)
def test_response_that_does_not_match_the_format_names_the_cause(name, output, message, tmp_path):
    with Pooling(output=lambda _: output) as server, pytest.raises(UserError, match=message):
        score_with(server, tmp_path, name=name)


def test_a_failed_reward_is_an_error_and_never_a_score(tmp_path):
    with Pooling(output=lambda _: [math.nan]) as server, pytest.raises(RequestFailed, match="NaN"):
        score_with(server, tmp_path)


def make_completion(**probabilities):
    top_logprobs = tuple(
        (token.replace("_", " "), math.log(probability)) for token, probability in probabilities.items()
    )
    return Completion("x", finish="length", logprobs=(Token("x", -1.0, top_logprobs),))


def test_label_variants_and_prefixes_are_summed_and_other_tokens_ignored():
    labels = {"sure": 1.0, "likely": 0.5, "impossible": 0.0}
    assert compute_expected_value(
        labels, make_completion(sure=0.1, _Sure=0.2, imp=0.1, I=0.3, The=0.2)
    ) == pytest.approx(0.75)
    assert compute_expected_value(labels, make_completion(The=0.9)) is None
    with pytest.raises(UserError, match="needs log-probabilities"):
        compute_expected_value(labels, Completion("sure"))


@pytest.mark.parametrize("model", ["sim", "blind", lambda prompt: "sure"])
def test_model_without_logprobs_fails_validation(model):
    with pytest.raises(UserError, match="needs log-probabilities"):
        tot_bench.solve(example=1, model=model, scorer="logprob")


@dataclass
class Policy(Loopback):
    """Imitates vLLM's chat API. Each of three steps has a mistake with probability 0.4, which makes the answer 0."""

    async def _handle(self, request):

        body = await request.json()
        self.bodies.append(body)
        last = body["messages"][-1]
        prefill = last["content"] if last["role"] == "assistant" else ""
        assert not prefill or (body["continue_final_message"] and not body["add_generation_prompt"])
        choices = []
        for index in range(body.get("n", 1)):
            rng, num_steps = Random(body.get("seed", 0) + index), len(re.findall("Line", prefill))
            steps = [
                f"Line {rng.randrange(10**6)} is {rng.choices(['sound', 'a mistake'], [6, 4])[0]}."
                for _ in range(num_steps, 3)
            ]
            text = "\n\n".join([*steps, f"Answer: {0 if 'mistake' in prefill + ''.join(steps) else 7}"])
            text = text.partition("\n\n")[0] if "\n\n" in body.get("stop", ()) else text
            choices.append({"index": index, "message": {"content": text}, "finish_reason": "stop"})
        completion_tokens = sum(len(choice["message"]["content"].split()) for choice in choices)
        usage = {"prompt_tokens": len(str(body["messages"]).split()), "completion_tokens": completion_tokens}
        return web.json_response({"choices": choices, "usage": usage})


def test_search_and_learns_comparison(tmp_path):
    questions = tmp_path / "questions.jsonl"
    questions.write_text(json.dumps({"problem": "What is 3 + 4?", "answer": "7"}))
    with Policy() as policy, Pooling(output=score_steps) as rewards:
        results = tot_bench.run(
            "experiment=search_and_learn",
            f"task.data={questions}",
            *(
                "model.name=policy",
                f"model.base_url={policy.url}",
                f"scorer.name={PRM}",
                f"scorer.base_url={rewards.url}",
            ),
            out=tmp_path / "out",
            cache_dir=tmp_path,
        )
    episodes = results.episodes
    assert len(episodes) == 12 and episodes.error.isna().all() and not episodes.evaluator_requests.any()
    generations = episodes["strategy.samples"] * episodes["strategy.beam_width"].fillna(
        episodes["strategy.trees"]
    ).fillna(1)
    largest = episodes[generations == 64].assign(scored=episodes.scorer.notna())
    # About 80% of solutions have a mistake, so the majority is incorrect and every method with rewards is correct.
    assert largest.groupby(["strategy", "scored"]).score.mean().to_dict() == {
        ("cot_sc", False): 0,
        ("cot_sc", True): 1,
        ("bfs", True): 1,
        ("dvts", True): 1,
    }
    assert (episodes.scorer_prompt_tokens > 0).sum() == 9
    assert len({json.dumps(body) for body in rewards.bodies}) == len(rewards.bodies)  # jobs share their rewards
    assert any(body["messages"][-1]["role"] == "assistant" for body in policy.bodies)


SHEPHERD = {"name": "math-shepherd-prm", "template": "{{ steps | join(' ки ') }} ки", "step_token": "ки"}


@pytest.mark.parametrize(
    "rows", [[[0.9, 0.1], [0.5, 0.5], [0.1, 0.9]], [[math.log(9), 0.0], [3.0, 3.0], [0.0, math.log(9)]]]
)
@pytest.mark.parametrize(("reduce", "score"), [("last", 0.1), ("mean", 0.5)])
def test_verdict_tokens_put_the_positive_column_first(rows, reduce, score, tmp_path):
    with Pooling(output=lambda _: rows) as server:
        node = score_with(server, tmp_path, **SHEPHERD, verdict_tokens=[["+", "-"]], reduce=reduce)
    assert node.score == pytest.approx(score)


def test_model_that_predicts_verdict_tokens_requires_them(tmp_path):
    with Pooling(output=lambda _: [[0.9]] * 3) as server:
        with pytest.raises(UserError, match=r"Set scorer\.verdict_tokens"):
            score_with(server, tmp_path, **SHEPHERD)
        with pytest.raises(UserError, match="expected 2"):
            score_with(server, tmp_path, **SHEPHERD, verdict_tokens=[["+", "-"]])
