"""Tests local reward models. Each input format is compared with an unbatched forward pass of the same weights.

The weights are random, except for one real classifier; no real reward model is used.
"""

import asyncio
import json
import math

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import save_file  # noqa: E402
from sweeps import run_sweep  # noqa: E402
from tiny_models import create_tiny_model, create_tiny_tokenizer  # noqa: E402

from tot_bench.core import Message, Request, UserError  # noqa: E402
from tot_bench.scorers.reward import Reward  # noqa: E402

CHAT = (
    "{% for message in messages %}<{{ message.role }}>\n{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
SOLUTIONS = [["First, 2 + 2 = 4.", "Then twice that is 8.", "Answer: 8"], ["Answer: 7"]]


def save_tokenizer(directory):
    tokenizer = create_tiny_tokenizer()
    tokenizer.add_tokens(["<extra_0>"])
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(directory)
    return transformers.AutoTokenizer.from_pretrained(directory)


def save_model(directory, model_class, **settings):
    tokenizer = save_tokenizer(directory)
    model = model_class.from_config(create_tiny_model(vocab_size=len(tokenizer) + 1, **settings).config).eval()
    model.save_pretrained(directory)
    return lambda text: model(torch.tensor([tokenizer.encode(text)])).logits.detach()[0], tokenizer


def compute_rewards(name, solutions=SOLUTIONS, **settings):
    async def send_requests():
        backend = Reward(name=str(name), dtype="float32", **settings).backend(None)
        backend.check()
        requests = [
            Request("reward", "", [0], chat=(Message("user", "Q?"),), prefix="\n\n".join(steps)) for steps in solutions
        ]
        try:
            return [completion for (completion,) in await asyncio.gather(*map(backend.complete, requests))]
        finally:
            await backend.close()

    return asyncio.run(send_requests())


def assert_rewards(completions, expected):
    assert [list(completion.rewards) for completion in completions] == [
        pytest.approx(list(map(float, row)), abs=1e-4) for row in expected
    ]


@pytest.mark.parametrize("pad_token_id", [None, 0])
def test_a_classifier_of_conversations_scores_the_whole_answer(tmp_path, pad_token_id):
    model_class = transformers.AutoModelForSequenceClassification
    logits, tokenizer = save_model(tmp_path, model_class, num_labels=1, pad_token_id=pad_token_id)
    texts = ["<user>\nQ?<end><assistant>\n" + "\n\n".join(steps) + "<end>" for steps in SOLUTIONS]
    completions = compute_rewards(tmp_path)
    assert_rewards(completions, map(logits, texts))
    assert [completion.prompt_tokens for completion in completions] == [len(tokenizer.encode(text)) for text in texts]


def test_qwens_process_model_scores_each_step_without_its_code_being_run(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    body = create_tiny_model("qwen2", vocab_size=len(tokenizer) + 1).model
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    save_file(torch.nn.ModuleDict({"model": body, "score": head}).state_dict(), tmp_path / "model.safetensors")
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config = body.config.to_dict() | {"architectures": ["Qwen2ForProcessRewardModel"], "auto_map": code}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('the code was run')")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)

    def compute_expected(steps):
        system = "<system>\nPlease reason step by step, and put your final answer within \\boxed{}.<end>"
        text = f"{system}<user>\nQ?<end><assistant>\n{'<extra_0>'.join(steps)}<extra_0><end>"
        tokens = torch.tensor([tokenizer.encode(text)])
        positive = head(body(tokens).last_hidden_state).softmax(-1)[tokens == tokenizer.encode("<extra_0>")[0]][:, 1]
        return positive.logit().detach()

    *completions, injected = compute_rewards(tmp_path, [*SOLUTIONS, ["One <extra_0> step"]])
    assert_rewards(completions, map(compute_expected, SOLUTIONS))
    assert (len(completions[0].rewards), len(injected.rewards)) == (3, 1)


def test_rlhflow_rewards_are_read_before_each_label(tmp_path):
    logits, tokenizer = save_model(tmp_path, transformers.AutoModelForCausalLM)
    (plus,), (minus,) = tokenizer.encode("+"), tokenizer.encode("-")

    def compute_expected(steps):
        text = ""
        for step in [f"Q? {steps[0]}", *steps[1:]]:
            text += f"<user>\n{step}<end><assistant>\n"
            yield logits(text)[-1, plus] - logits(text)[-1, minus]
            text += "+<end>"

    assert_rewards(compute_rewards(tmp_path, format="rlhflow"), map(compute_expected, SOLUTIONS))
    with pytest.raises(UserError, match="no weights for score"):
        compute_rewards(tmp_path)


@pytest.mark.parametrize("predicts_labels", [False, True])
def test_a_template_covers_other_process_models(tmp_path, predicts_labels):
    model_class = transformers.AutoModelForCausalLM if predicts_labels else transformers.AutoModelForTokenClassification
    logits, tokenizer = save_model(tmp_path, model_class)
    positive, negative = tokenizer.encode("+-") if predicts_labels else (1, 0)
    template = tmp_path / "input.jinja"
    template.write_text("{{ question }} {% for step in steps %}{{ step }}<extra_0>\n{% endfor %}\n")

    def compute_expected(steps):
        ends = [logits("Q? " + "<extra_0>\n".join(steps[:n]) + "<extra_0>")[-1] for n in range(1, len(steps) + 1)]
        return [end[positive] - end[negative] for end in ends]

    labels = ("+", "-") if predicts_labels else None
    completions = compute_rewards(tmp_path, template=str(template), step_token="<extra_0>", verdict_tokens=labels)
    assert_rewards(completions, map(compute_expected, SOLUTIONS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "{{ question }}"}, "must render the solution"),
        ({"template": "{{ answer }}"}, "Available variables: question, work, steps"),
        ({"template": "{{ work"}, "scorer.template: unexpected end"),
        ({"template": "absent.jinja"}, "cannot read the file"),
        ({"template": "{{ work }}", "step_token": "<s>"}, "must render scorer.step_token"),
        ({"template": "{{ work }}", "format": "chat"}, "not both"),
        ({"step_token": "<s>"}, "requires scorer.template"),
    ],
)
def test_invalid_format_is_rejected_before_loading(settings, message):
    with pytest.raises(UserError, match=message):
        Reward(name="any", **settings).backend(None).check()


def test_a_sweep_is_batched_metered_and_cached(tmp_path, monkeypatch):
    from tot_bench.scorers.reward_engine import RewardEngine

    directory, batches, run = tmp_path / "model", [], RewardEngine.run
    save_model(directory, transformers.AutoModelForSequenceClassification, num_labels=1, max_position_embeddings=128)
    monkeypatch.setattr(RewardEngine, "run", lambda self, jobs: batches.append(len(jobs)) or run(self, jobs))
    settings = ["task=qa", "model=sim", "strategy=best_of_k", "strategy.samples=2", "limit=6", "scorer=reward"]
    settings += [f"scorer.name={directory}", f"cache_dir={tmp_path / 'cache'}"]
    episodes, nodes = run_sweep(tmp_path / "first", *settings)
    scored = nodes.query("verdicts > 0")
    assert max(batches) > 2 and sum(batches) == episodes.scorer_requests.sum()
    assert (episodes.scorer_prompt_tokens > 0).all() and not episodes.evaluator_requests.any()
    assert episodes.truncations.sum() > 0 and episodes.scorer_prompt_tokens.max() <= 2 * 128
    assert list(scored.score) == pytest.approx([1 / (1 + math.exp(-raw)) for raw in scored.raw_score])
    batches.clear()
    _, again = run_sweep(tmp_path / "again", *settings)
    assert batches == [] and again.raw_score.equals(nodes.raw_score)


def test_real_classifier_prefers_the_relevant_solution():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    solutions = [["Q is the seventeenth letter of the alphabet."], ["Bananas are yellow."], ["Bananas. " * 400]]
    *completions, long = compute_rewards(name, solutions)
    assert_rewards(
        completions,
        [model(**tokenizer("Q?", steps[0], return_tensors="pt")).logits.detach()[0] for steps in solutions[:2]],
    )
    assert completions[0].rewards > completions[1].rewards
    assert (long.prompt_tokens, long.finish) == (512, "length")
