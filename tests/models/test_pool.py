"""model=pool on small files in each layout, and on the output directory of an earlier run."""

import json
import math
import re
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from commands import run_cli
from helpers import run_strategy
from presets import STRATEGIES, build_strategy

from tot_bench.cli import main
from tot_bench.core import UserError
from tot_bench.models.pool import Pool
from tot_bench.strategies.sampling import Sample
from tot_bench.tasks.qa.task import QA

TEXTS, TOKENS, REWARDS = ["Answer: 41", "Answer: 42", "Answer: 41"], [700, 1200, 300], [-1.0, 3.0, -2.0]
OBJECTS = [{"text": t, "tokens": n, "reward": r} for t, n, r in zip(TEXTS, TOKENS, REWARDS, strict=True)]
QUESTION = {"question": "What is 6 times 7?", "answer": "42"}
BRANCHES = [[["7"], 700, "41"], [["ERR", "42"], 1200, "42"], [[], 300, "ERR"]]
WHOLE_ANSWERS = {"cascade", "io", "cot", "cot_sc", "quorum", "race", "best_of_k"}


def write_rows(directory, *rows, name="pool.jsonl"):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(directory / name)


def get_completions(task, pool, seed=0, example=0):
    """Return all samples, in replay order."""
    search, _ = run_strategy(Sample(samples=1000), task, task.examples()[example], pool, seed=seed)
    return [node.completion for node in search.nodes[1:]]


def summarize_completions(completions):
    return sorted((item.text, item.completion_tokens, item.rewards) for item in completions)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (QUESTION | {"samples": OBJECTS}, {}),
        (
            QUESTION
            | {"Response": TEXTS, "tokens": TOKENS, "pred_score": [[r] for r in REWARDS], "score": [False] * 3},
            {},
        ),
        ({"problem": "6 x 7?", "answer": 42, "completions": TEXTS, "completion_tokens": TOKENS, "scores": REWARDS}, {}),
        (
            QUESTION | {"outputs": TEXTS, "n": TOKENS, "rm": REWARDS, "samples": ["other"]},
            {"samples_column": "outputs", "tokens_column": "n", "rewards_column": "rm"},
        ),
        (
            QUESTION
            | {"samples": [{"text": o["text"], "completion_tokens": o["tokens"], "RM": o["reward"]} for o in OBJECTS]},
            {"rewards_column": "rm"},
        ),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_each_layout_gives_the_same_samples(tmp_path, row, settings, kind):
    data = write_rows(tmp_path, row)
    if kind != "jsonl":
        getattr(pd.DataFrame([row]), f"to_{kind}")(data := str(tmp_path / f"pool.{kind}"), index=False)
    expected = sorted((text, tokens, (reward,)) for text, tokens, reward in zip(TEXTS, TOKENS, REWARDS, strict=True))
    assert summarize_completions(get_completions(QA(data=data), Pool(**settings))) == expected


def test_missing_token_counts_are_estimated_and_disclosed(tmp_path):
    task = QA(data=write_rows(tmp_path, QUESTION | {"samples": ["x" * 700]}))
    assert get_completions(task, Pool())[0].completion_tokens == 200
    assert any("no token count" in note for note in Pool().get_disclosures(task))
    counted = QA(data=write_rows(tmp_path, QUESTION | {"samples": OBJECTS}, name="counted.jsonl"))
    assert not any("no token count" in note for note in Pool().get_disclosures(counted))


def test_missing_values_and_truncated_completions_are_parsed(tmp_path):
    samples = [{"text": "x" * 700}, {"text": math.nan}, {"text": "Answer: 4", "finish_reason": "length"}]
    task = QA(data=write_rows(tmp_path, QUESTION | {"samples": samples, "tokens": [math.nan, 5, 9]}))
    actual = sorted((item.completion_tokens, item.text[:1], item.finish) for item in get_completions(task, Pool()))
    assert actual == [(5, "", "stop"), (9, "A", "length"), (200, "x", "stop")]


def test_list_printed_by_numpy_is_parsed_as_a_list(tmp_path):
    pd.DataFrame([QUESTION | {"samples": np.array(TEXTS * 4)}]).to_csv(tmp_path / "pool.csv", index=False)
    assert sorted(item.text for item in get_completions(QA(data=str(tmp_path / "pool.csv")), Pool())) == sorted(
        TEXTS * 4
    )
    pd.DataFrame([QUESTION | {"samples": np.array(TEXTS * 400)}]).to_csv(tmp_path / "cut.csv", index=False)
    with pytest.raises(UserError, match="is not a valid list"):  # NumPy leaves out the middle of a long one
        get_completions(QA(data=str(tmp_path / "cut.csv")), Pool())


@pytest.mark.parametrize("name", ["cot_sc", "quorum"])
def test_formulas_in_the_layout_of_autotts_are_voted_on_and_graded_by_value(tmp_path, name):
    cases = {
        r"\frac{9 \sqrt{23}}{23}": [r"\dfrac{9\sqrt{23}}{23}", r"\frac{9}{\sqrt{23}}", r"\frac{9}{23}\sqrt{23}", "2"],
        r"1-\frac{2}{\pi}": [r"1 - \dfrac{2}{\pi}", r"\frac{\pi - 2}{\pi}", r"1-2/\pi", r"\dfrac{2}{\pi}"],
        r"2^{25} \cdot 26!": [r"26! \times 2^{25}", r"2^{25} \cdot 26!", r"33554432 \cdot 26!", "26!"],
    }
    rows = [
        {
            "question": f"Q{n}",
            "gold_answer": target,
            "each_branch": [[[a], 600, a] for a in [*correct, incorrect, incorrect, "ERR"]],
        }
        for n, (target, (*correct, incorrect)) in enumerate(cases.items())
    ]
    task = QA(data=write_rows(tmp_path, *rows))
    for example in task.examples():
        strategy = build_strategy(name, "qa", **({"margin": 9} if name == "quorum" else {}))
        search, submitted = run_strategy(strategy, task, example, Pool())
        assert sorted(Counter(filter(None, (node.answer_group for node in search.nodes))).values()) == [2, 3]
        assert task.grade(example, submitted.state.answer).solved


def test_seed_shuffles_without_replacement_and_fewer_samples_are_a_prefix(tmp_path):
    texts = [f"Answer: {number}" for number in range(20)]
    task = QA(data=write_rows(tmp_path, QUESTION | {"samples": texts}))
    orders = [[item.text for item in get_completions(task, Pool(), seed)] for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[2]) == sorted(texts)
    search, _ = run_strategy(Sample(samples=3), task, task.examples()[0], Pool())
    assert [node.completion.text for node in search.nodes[1:]] == orders[0][:3]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [("", 300), ("Answer: 41", 700), ("Answer: 42", 1200)]),
        ({"thinking_tokens": 500}, [("", 300), ("", 500), ("Answer: 7", 500)]),
        ({"thinking_tokens": 1024}, [("", 300), ("Answer: 41", 700), ("Answer: 42", 1000)]),
        ({"max_tokens": 1000}, [("", 300), ("", 1000), ("Answer: 41", 700)]),
    ],
)
def test_thinking_tokens_selects_a_probe_and_max_tokens_truncates(tmp_path, settings, expected):
    task = QA(
        data=write_rows(tmp_path / "Tiny-1B", {"question": "6 x 7?", "gold_answer": "42", "each_branch": BRANCHES})
    )
    pool = Pool(**settings).resolve_for_job(task, Sample())
    assert [item[:2] for item in summarize_completions(get_completions(task, pool))] == expected
    assert (pool.label, pool.recorded_by) == ("Tiny-1B", "AutoTTS (Zheng et al. 2026)")
    assert any("probe's own tokens" in note for note in pool.get_disclosures(task)) == ("thinking_tokens" in settings)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({}, {}, "row 2: no list-valued samples column"),
        ({"samples": []}, {}, "row 2: 'samples' has no samples"),
        ({"samples": TEXTS, "tokens": [1]}, {}, "row 2: 'tokens' must have 3 entries, one per sample, but has 1"),
        ({"samples": [{"reply": "42"}]}, {}, "row 2: a sample has no 'text' field. Its fields are: reply"),
        ({"samples": [{"text": "42", "tokens": "many"}]}, {}, "a token count must be a number, got many"),
        ({"samples": [{"text": "42", "reward": True}]}, {}, "a reward must be a number, got True"),
        ({"samples": [{"text": "42", "model": "other"}]}, {}, "Set model.name to one of: other; unnamed"),
        ({"samples": TEXTS}, {"rewards_column": "rm"}, "row 1: there is no column 'rm'"),
        ({"samples": TEXTS}, {"thinking_tokens": 500}, "these samples have no probes"),
    ],
)
def test_invalid_row_is_reported_before_the_run(tmp_path, row, settings, message):
    task = QA(data=write_rows(tmp_path, QUESTION | {"samples": TEXTS}, QUESTION | row))
    with pytest.raises(UserError, match=re.escape(message)):
        Pool(**settings).resolve_for_job(task, Sample())


@pytest.mark.parametrize("name", STRATEGIES)
def test_only_whole_answer_strategies_are_supported(tmp_path, name):
    task = QA(data=write_rows(tmp_path, QUESTION | {"samples": TEXTS}))
    if name in WHOLE_ANSWERS:
        Pool().check_role("model", task, build_strategy(name, "qa"))
    else:
        with pytest.raises(UserError, match="holds only whole answers"):
            Pool().check_role("model", task, build_strategy(name, "qa"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy=cot,bfs", "needs single steps"),
        ("strategy=cot,best_of_k", "Set scorer=recorded"),
        ("strategy.weight=none,confidence", "needs token probabilities"),
        ("model.temperature=0", "cannot change samples that are already recorded"),
        ("task.match=judge", "cannot grade answers"),
        ("scorer=recorded", "found no rewards"),
    ],
)
def test_unsupported_settings_are_rejected_before_the_run(tmp_path, capsys, override, message):
    data = write_rows(tmp_path, QUESTION | {"samples": TEXTS})
    strategy = [] if override.startswith("strategy=") else ["strategy=cot_sc"]
    assert main(["-m", "task=qa", f"task.data={data}", "model=pool", *strategy, override, f"out={tmp_path / 'out'}"])
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()


def test_run_is_marked_as_replayed_and_reports_running_out_of_samples(tmp_path):
    data = write_rows(tmp_path, QUESTION | {"samples": OBJECTS})
    jobs = ["strategy=cot_sc,quorum", "strategy.weight=none,score", "scorer=recorded"]
    named = ["model.name=Tiny", "model.recorded_by=a lab"]
    episodes = run_cli(tmp_path / "out", "task=qa", f"task.data={data}", "model=pool", *named, *jobs)
    assert list(episodes["answer"]) == ["41", "42", "41"]
    shared = episodes[["source", "model", "model.recorded_by", "stop_reason"]].drop_duplicates()
    assert shared.values.tolist() == [["replayed", "Tiny", "a lab", "out of samples"]]
    assert episodes["completion_tokens"][0] == sum(TOKENS)
    assert "recorded by a lab" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"evaluator": "none"} if name == "best_of_k" else {}) for name in sorted(WHOLE_ANSWERS)),
        *(("cot_sc", {"stop": stop, "samples": 30, "window": 2}) for stop in ("beta", "window", "lead")),
    ],
)
def test_targets_do_not_affect_samples_or_selection(tmp_path, name, settings):
    answers = ["0.5", r"\frac{1}{2}", "3", "3 cm", "3 kg", "x=4", "y=4", "1-2", "-1", "003"]
    samples = [{"text": f"Answer: {answers[n % len(answers)]}", "tokens": 100 + n * 37 % 50} for n in range(40)]

    def get_choices(target):
        task = QA(
            data=write_rows(tmp_path, *({"question": text, "answer": target, "samples": samples} for text in "XYZ"))
        )
        runs = [
            run_strategy(build_strategy(name, "qa", **settings), task, task.examples()[0], Pool(), seed=s)
            for s in range(3)
        ]
        return [([(n.completion, n.answer_group) for n in search.nodes], submitted.id) for search, submitted in runs]

    assert get_choices("3") == get_choices("1/2") == get_choices("yes") == get_choices(r"\frac{7}{1}")


def test_earlier_run_provides_each_sample_once(tmp_path):
    jobs = ["task=qa", "limit=40", "model=sim", "strategy=io,cot_sc,quorum", "strategy.samples=5", "seed=0,1"]
    first = run_cli(tmp_path / "first", *jobs).query("strategy == 'cot_sc'").groupby("example_id")
    replay = ["task=qa", f"task.data={tmp_path / 'first'}", "limit=null", "model=pool", "strategy=cot_sc"]
    again = run_cli(tmp_path / "again", *replay, "strategy.samples=64").set_index("example_id").sort_index()
    assert set(again["completions"]) == {10}
    assert again["completion_tokens"].equals(first["completion_tokens"].sum())
    assert again["mean_sample_score"].to_numpy() == pytest.approx(first["mean_sample_score"].mean().to_numpy())
    assert again[["model", "model.recorded_by"]].iloc[0].tolist() == ["sim", "the run first"]

    # As release 0.1.0 stored it, with no length for each completion.
    shutil.copytree(tmp_path / "first", tmp_path / "old")
    calls = pd.read_parquet(tmp_path / "old" / "calls.parquet")
    calls.drop(columns=["tokens", "prompt_tokens"]).to_parquet(tmp_path / "old" / "calls.parquet")
    old, new = (
        summarize_completions(get_completions(QA(data=str(tmp_path / name)), Pool())) for name in ("old", "first")
    )
    assert old == new


def test_run_with_two_models_requires_model_name(tmp_path):
    run_cli(tmp_path / "first", "task=qa", "limit=1", "model=sim", "model.propose_error=0,1", "strategy=cot")
    task = QA(data=str(tmp_path / "first"))
    with pytest.raises(UserError, match=r"one of: sim propose_error 0\.0; sim propose_error 1\.0"):
        get_completions(task, Pool())
    assert len(get_completions(task, Pool(name="sim propose_error 0.0"))) == 1
