"""Tests that batching and packing change only speed, for every architecture."""

from functools import cache

import pytest

torch = pytest.importorskip("torch")

from tiny_models import create_tiny_model, create_tiny_tokenizer  # noqa: E402

from tot_bench.core import Sampling, UserError  # noqa: E402
from tot_bench.models.local import resolve_device, runners  # noqa: E402
from tot_bench.models.local.engine import Engine  # noqa: E402
from tot_bench.models.local.worker import GenerationJob, ScoringJob  # noqa: E402

CHOICES = ("Score: 1", "Score: 10", "Score: 2", "4 + 5 = 9", "4 + 6 = 10", "4 * 5 = 20", "sure")
PROMPTS = [f"Can these make 24? Numbers: {numbers}\n" for numbers in ("4 5", "4 6", "4 5 10", "13")] + ["Other\n"]
SCORING_JOBS = [ScoringJob(prompt, prefill, CHOICES) for prompt in PROMPTS for prefill in ("", "sure\n")]
GENERATION_JOBS = [
    GenerationJob(prompt, f"{prompt}{index}", Sampling(0.7 * index), max_tokens)
    for prompt in PROMPTS
    for index, max_tokens in enumerate([8, 5, 1])
]

PACKABLE = [
    (name, {"sliding_window": None} if name == "mistral" else {}) for name in sorted(runners.PACKABLE_MODEL_TYPES)
]
UNPACKABLE = [
    ("mistral", {"sliding_window": 6}),
    ("gemma2", {"sliding_window": 6}),
    ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 6}),
    ("bloom", {}),
    ("mamba", {}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
]


@pytest.fixture(params=PACKABLE + UNPACKABLE, ids=lambda param: "-".join([param[0], *param[1]]))
def engine(request):
    model_type, settings = request.param
    engine = Engine(create_tiny_model(model_type, **settings).to(resolve_device("auto")), create_tiny_tokenizer())
    assert isinstance(engine.runner, runners.PackedRunner) == (request.param in PACKABLE)
    return engine


@cache
@torch.inference_mode()
def compute_next_logits(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0, -1]


def decode_constrained(engine, job):
    """Yield each choice's reference log-probability, with one forward pass per branching token."""
    tokenizer = engine.tokenizer
    start = job.prompt + job.prefill
    lines = [tokenizer.encode(start + line + "\n") for line in job.choices]
    for line in lines:
        total = 0.0
        for position, token in enumerate(line):
            allowed = {other[position] for other in lines if other[:position] == line[:position]}
            if len(allowed) > 1:
                weights = compute_next_logits(engine.model, tuple(line[:position])).softmax(0)
                weights[line[-1]] += weights[tokenizer.eos_token_id]
                total += (weights[token] / weights[list(allowed)].sum()).log().item()
        yield total


def test_scores_equal_plain_constrained_decoding(engine):
    # The second batch starts from what the first left in the trie.
    results = engine.run(SCORING_JOBS[1::2]) | engine.run(SCORING_JOBS[::2])
    for job in SCORING_JOBS[::3]:
        assert results[job].log_probs == pytest.approx(list(decode_constrained(engine, job)), abs=1e-3)


def test_completion_does_not_depend_on_its_batch(engine):
    batched = engine.run(GENERATION_JOBS)
    unpacked = Engine(engine.model, engine.tokenizer, pack=False)
    assert batched == {job: unpacked.run([job])[job] for job in GENERATION_JOBS}
    assert len({completion.text for completion in batched.values()}) > len(PROMPTS)


def test_a_batch_that_exceeds_memory_is_split_with_equal_results():
    engine = Engine(create_tiny_model(), create_tiny_tokenizer())
    expected, max_rows = engine.run(GENERATION_JOBS), 2

    def limit_memory(_, inputs):
        if len(inputs[0]) > max_rows:
            raise torch.OutOfMemoryError

    engine.model.get_input_embeddings().register_forward_pre_hook(limit_memory)
    assert engine.run(GENERATION_JOBS) == expected
    max_rows = 0
    with pytest.raises(UserError, match="out of memory on one prompt"):
        engine.run(GENERATION_JOBS)


def test_small_passes_and_eviction_do_not_change_results(monkeypatch):
    model, tokenizer = create_tiny_model(), create_tiny_tokenizer()
    expected = Engine(model, tokenizer, pack=False).run(SCORING_JOBS + GENERATION_JOBS)
    monkeypatch.setattr(runners, "MAX_TOKENS_PER_PASS", 3)
    monkeypatch.setattr(runners, "MAX_CACHED_TOKENS", 10)
    monkeypatch.setattr(runners, "KV_CACHE_GROWTH_TOKENS", 1)
    engine = Engine(model, tokenizer)
    for job in SCORING_JOBS[::2] + SCORING_JOBS[1::2]:
        assert engine.run([job])[job].log_probs == pytest.approx(expected[job].log_probs, abs=1e-3)
    assert engine.run(GENERATION_JOBS) == {job: expected[job] for job in GENERATION_JOBS}


def test_only_new_tokens_go_through_the_model():
    engine, counts = Engine(create_tiny_model(), create_tiny_tokenizer()), []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    first, second = (
        ScoringJob(f"A long shared start. Numbers: {number}\n", "", ("sure", "likely")) for number in (1, 2)
    )
    for job in (first, second, first):
        engine.run([job])
    assert counts[1:] == [len(engine.tokenizer.encode("2\n"))]


def test_samples_share_their_prefill_and_finished_ones_leave_the_batch():
    engine, counts = Engine(create_tiny_model(), create_tiny_tokenizer()), []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    engine.run([GenerationJob(PROMPTS[0], "", Sampling(0), max_tokens) for max_tokens in (1, 2, 4)])
    assert counts == [len(engine.tokenizer.encode(PROMPTS[0])), 2, 1, 1]


def test_failed_batch_does_not_corrupt_later_batches():
    model, tokenizer = create_tiny_model(), create_tiny_tokenizer()
    expected = Engine(model, tokenizer, pack=False).run(GENERATION_JOBS)
    engine = Engine(model, tokenizer)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        engine.run(SCORING_JOBS)
    assert engine.run(GENERATION_JOBS) == expected


@pytest.mark.parametrize("pack", [True, False])
def test_temperature_zero_is_greedy_whatever_the_checkpoint_prefers(pack):
    model, tokenizer = create_tiny_model(), create_tiny_tokenizer()
    model.generation_config.update(repetition_penalty=50.0, num_beams=3)
    tokens = tokenizer.encode("Numbers")
    for _ in range(30):
        tokens.append(compute_next_logits(model, tuple(tokens)).argmax().item())
    job = GenerationJob("Numbers", "", Sampling(0), 30)
    assert Engine(model, tokenizer, pack=pack).run([job])[job].text == tokenizer.decode(tokens[-30:])


def test_at_temperature_zero_a_tie_goes_to_the_first_token_whatever_the_seed():
    model = create_tiny_model()
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    jobs = [GenerationJob("Numbers", seed, Sampling(0), 3) for seed in "abc"]
    completions = Engine(model, create_tiny_tokenizer()).run(jobs).values()
    assert [(completion.text, completion.finish) for completion in completions] == [
        ("", "stop")
    ] * 3  # token 0 is the EOS token
