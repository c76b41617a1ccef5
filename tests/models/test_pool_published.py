"""A replay must reproduce the figures computed from the recordings without tot_bench."""

import json
from collections import Counter
from statistics import fmean

import pandas as pd
import pytest
from commands import run_cli
from helpers import run_strategy

from tot_bench.models.pool import Pool
from tot_bench.strategies.cot_sc import SelfConsistency
from tot_bench.strategies.sampling import Sample
from tot_bench.tasks.qa import autotts

# Per cent and thousands of tokens: one chain; stopped at 4,000 tokens; a vote of 64; stop=beta.
FIGURES = {
    ("aime24", "0.6B"): (10.9, 15.7, 5.8, 21.4, 21.4, 805),
    ("aime24", "1.7B"): (45.9, 16.0, 23.7, 72.5, 72.3, 482),
    ("aime24", "4B"): (71.8, 13.9, 28.4, 80.0, 80.0, 214),
    ("aime24", "8B"): (75.7, 14.2, 29.1, 80.6, 80.6, 224),
    ("aime25", "0.6B"): (16.8, 13.9, 10.3, 28.9, 28.9, 654),
    ("aime25", "1.7B"): (35.4, 16.5, 20.8, 44.4, 44.4, 604),
    ("aime25", "4B"): (64.8, 17.0, 28.2, 76.8, 76.8, 333),
    ("aime25", "8B"): (67.1, 17.6, 26.2, 77.4, 77.4, 425),
}
# Those figures compare strings. At 4,000 tokens, one probe in each of these is the target written as a formula:
# 4 \cdot \sqrt{81^2 + 108^2} for 540, and 1 + 27 + 1 + 50 \cdot \frac{1}{2} + 300 \cdot \frac{1}{2} for 204.
CORRECT_AS_FORMULAS = {("aime24", "1.7B"): 1, ("aime25", "4B"): 1}


def replay_pool(task, strategy, pool, seeds=1):
    """Return the accuracy of all samples and of submitted answers (%), and thousands of tokens per episode."""
    chains, submitted, tokens = [], [], []
    for example in task.examples():
        for seed in range(seeds):
            search, answer = run_strategy(strategy, task, example, pool, seed=seed)
            grades = {node: task.grade(example, node.state.answer or "").score for node in search.nodes[1:]}
            chains += grades.values()
            submitted.append(grades[answer])
            tokens.append(search.meter.usage.completion_tokens)
    return 100 * fmean(chains), 100 * fmean(submitted), fmean(tokens) / 1000


@pytest.mark.parametrize(("benchmark_name", "size"), FIGURES)
def test_the_autotts_figures(shared_dir, benchmark_name, size):
    single_accuracy, length, stopped, vote, beta, beta_tokens = FIGURES[benchmark_name, size]
    task, pool = autotts.AutoTTS(benchmark=benchmark_name, model_size=size, pool_dir=str(shared_dir / "pools")), Pool()
    accuracy, _, tokens = replay_pool(task, Sample(samples=128), pool)
    assert (round(accuracy, 1), round(tokens / 128, 1)) == (single_accuracy, length)
    accuracy = replay_pool(task, Sample(samples=128), Pool(thinking_tokens=4000))[0]
    assert round(accuracy - 100 * CORRECT_AS_FORMULAS.get((benchmark_name, size), 0) / (30 * 128), 1) == stopped
    # Over three shuffles, the standard error of a vote is about 1.5 points, and that of beta's tokens 5%.
    assert replay_pool(task, SelfConsistency(samples=64), pool, seeds=3)[1] == pytest.approx(vote, abs=4)
    _, accuracy, tokens = replay_pool(task, SelfConsistency(samples=64, stop="beta"), pool, seeds=3)
    assert (accuracy, tokens) == (pytest.approx(beta, abs=4), pytest.approx(beta_tokens, rel=0.15))


def test_the_pinned_hashes_are_those_of_the_recordings(shared_dir):
    listed = (shared_dir / "pools" / "autotts" / "SHA256SUMS").read_text().split()
    pinned = autotts.REPOSITORY.checksums.read_text().split()
    assert dict(zip(pinned[::2], pinned[1::2], strict=True)) == dict(zip(listed[1::2], listed[::2], strict=True))


def test_the_qwen_figures_differ_from_the_publishers_only_by_nine_of_their_grades(shared_dir, tmp_path):
    file = shared_dir / "pools" / "qwen_math_rewards.jsonl"
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    jobs = ["strategy=cot_sc,best_of_k", "strategy.samples=8", "strategy.weight=none,score", "scorer=recorded"]
    episodes = run_cli(tmp_path, "task=qa", f"task.data={file}", "limit=null", "model=pool", *jobs)
    majority, weighted, best = (episodes[episodes["job"] == job].set_index("episode") for job in range(3))
    assert 100 * majority["mean_sample_score"].mean() == pytest.approx(92.125)
    assert [job["score"].sum() for job in (weighted, best)] == [96, 96]
    assert majority["oracle_score"].sum() == 98

    # The same choices under the publisher's grades give the publisher's figures.
    nodes, calls = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("nodes", "calls"))
    completions = calls[calls["role"] == "generator"].set_index("episode")["replies"]
    chains = nodes[nodes["episode"].isin(best.index) & (nodes["node"] > 0)].copy()
    chains["row"] = chains["episode"].map(best["example_id"]).astype(int) - 1
    chains["sample_index"] = [
        rows[c.row]["response"].index(completions[c.episode][c.node - 1]) for c in chains.itertuples()
    ]
    chains["publisher_score"] = [rows[c.row]["score"][c.sample_index] for c in chains.itertuples()]
    chains["votes"] = chains.groupby(["row", "answer_group"])["node"].transform("size")
    in_file_order = chains.sort_values(["votes", "sample_index"], ascending=[False, True])
    assert chains["publisher_score"].mean() == 0.91
    assert in_file_order.groupby("row")["publisher_score"].first().sum() == 93
    assert in_file_order.groupby("row")["oracle_solved"].first().sum() == 94
    assert chains[chains["submitted"]]["publisher_score"].sum() == 94
    assert chains.groupby("row")["publisher_score"].any().sum() == 96

    disputed = chains[chains["publisher_score"] != chains["oracle_solved"]]
    assert Counter((rows[c.row]["answer"], c.answer, c.publisher_score) for c in disputed.itertuples()) == {
        (r"\text{4:30 p.m.}", r"4:30 \text{ p.m.}", False): 8,
        ("10{,}000", "10000", False): 1,
    }
