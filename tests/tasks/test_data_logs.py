"""The logs of Inspect and lm-eval load as questions with recorded samples."""

import json

import pytest
from backports.zstd import zipfile

from tot_bench.core import UserError
from tot_bench.models.pool import Pool
from tot_bench.tasks.qa.task import QA

HEADER = {"version": 2, "eval": {"task": "sums", "model": "acme/adder"}}
DATE = "2025-03-04T05-06-07.080910"


def load_samples(path):
    """Return the completions of each example, in recorded order, with the task."""
    task, pool = QA(data=str(path)), Pool()
    return task, {example.id: pool.create_model(task, example).solutions for example in task.examples()}


def build_inspect_entry(question_id, epoch, stop_reason="stop", usage=None, **fields):
    content = [{"type": "reasoning", "reasoning": "Answer: 0"}, {"type": "text", "text": f"Answer: {epoch}"}]
    output = {
        "choices": [{"message": {"role": "assistant", "content": content}, "stop_reason": stop_reason}],
        "usage": usage or {"input_tokens": 20, "output_tokens": 7, "total_tokens": 27},
    }
    messages = [{"role": "user", "content": f"What is {question_id} minus 0?"}]
    return {"id": question_id, "epoch": epoch, "input": messages, "target": str(question_id), "output": output} | fields


def write_inspect_log(path, entries):
    if path.suffix == ".json":
        path.write_text(json.dumps(HEADER | {"samples": entries}))
        return path
    with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", json.dumps(HEADER))
        for entry in entries:
            archive.writestr(f"samples/{entry['id']}_epoch_{entry['epoch']}.json", json.dumps(entry))
    return path


@pytest.mark.parametrize("name", ["log.eval", "log.json"])
def test_inspect_epochs_are_samples(tmp_path, caplog, name):
    entries = [
        build_inspect_entry(10, 2, "max_tokens"),
        build_inspect_entry(10, 1),
        build_inspect_entry(2, 1, error={"message": "timeout"}),
        build_inspect_entry(2, 2),
    ]
    task, samples = load_samples(write_inspect_log(tmp_path / name, entries))
    assert [(key, [(sample.text, sample.finish) for sample in samples[key]]) for key in samples] == [
        ("2", [("Answer: 2", "stop")]),
        ("10", [("Answer: 1", "stop"), ("Answer: 2", "length")]),
    ]
    assert (task.examples()[0].problem.statement, task.examples()[0].key) == ("What is 2 minus 0?", ("2",))
    assert Pool().resolve_for_job(task, None).label == "acme/adder"
    assert "skipped 1 samples" in caplog.text


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 30, "output_tokens": 50, "reasoning_tokens": 40},
        {"input_tokens": 30, "output_tokens": 10, "reasoning_tokens": 40},
        {"input_tokens": 5, "input_tokens_cache_read": 25, "output_tokens": 50},
    ],
)
def test_inspect_token_counts_include_reasoning_and_cached_tokens(tmp_path, usage):
    entry = build_inspect_entry(1, 1, usage=usage | {"total_tokens": 80})
    (sample,) = load_samples(write_inspect_log(tmp_path / "log.eval", [entry]))[1]["1"]
    assert (sample.prompt_tokens, sample.completion_tokens) == (30, 50)


def write_lm_eval_log(directory, task, responses, target="Add.\n#### 7"):
    arguments = {"gen_args_0": {"arg_0": [json.dumps([{"role": "user", "content": "Q: 3 plus 4?"}])], "arg_1": {}}}
    entry = {"doc_id": 0, "doc": {"level": 1}, "target": target, "arguments": arguments, "resps": responses}
    lines = [json.dumps(entry | {"filter": name, "filtered_resps": ["7"]}) for name in ("first", "majority")]
    (directory / f"samples_{task}_{DATE}.jsonl").write_text("\n".join(lines))
    (directory / f"results_{DATE}.json").write_text(json.dumps({"model_name": "acme/adder"}))


def test_lm_eval_repeats_are_samples_and_filters_are_not(tmp_path):
    for name in ("easy", "hard"):
        write_lm_eval_log(tmp_path, name, [["7", "8", "7"]])
    task, samples = load_samples(tmp_path)
    texts = {key: [sample.text for sample in samples[key]] for key in samples}
    assert texts == {"easy/0": ["7", "8", "7"], "hard/0": ["7", "8", "7"]}
    assert (task.examples()[0].problem.statement, task.examples()[0].key) == ("Q: 3 plus 4?", ("7",))
    assert Pool().resolve_for_job(task, None).label == "acme/adder"


@pytest.mark.parametrize("target", [["seven", "VII"], "['seven', 'VII']"])
def test_lm_eval_target_may_list_alternatives(tmp_path, target):
    write_lm_eval_log(tmp_path, "easy", [["seven"]], target)
    assert load_samples(tmp_path)[0].examples()[0].key == ("seven", "VII")


def test_unusable_logs_are_rejected(tmp_path):
    write_lm_eval_log(tmp_path, "choice", [[["-1.5", "False"]], [["-0.5", "True"]]])
    with pytest.raises(UserError, match="has log-likelihoods, not completions"):
        load_samples(tmp_path)
    with pytest.raises(UserError, match="has no completed samples"):
        load_samples(write_inspect_log(tmp_path / "log.eval", []))
    (tmp_path / "log.eval").write_text("not a zip")
    with pytest.raises(UserError, match="not a valid Inspect log"):
        load_samples(tmp_path / "log.eval")


@pytest.mark.parametrize(
    ("name", "sample_count", "published_accuracy"),
    [
        ("inspect_two_epochs.eval", 4, 0.75),
        ("inspect_zstandard.eval", 1, 0),  # by its `match` scorer
        ("inspect_arc.json", 5, 1),
        ("lm_eval_samples.jsonl", 10, 0),
    ],
)
def test_real_logs_reproduce_their_published_accuracy(shared_dir, name, sample_count, published_accuracy):
    task, samples = load_samples(shared_dir / "logs" / name)
    grades = []
    for example in task.examples():
        states = [example.problem.attempt("cot").read(sample.text) for sample in samples[example.id]]
        grades += [task.grade(example, state.answer or "" if state else "").solved for state in states]
    assert (len(grades), sum(grades) / len(grades)) == (sample_count, published_accuracy)
