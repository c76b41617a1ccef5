import json

import pytest
from analysis.runs import run_and_load

from tot_bench.analysis.analysis import Analysis
from tot_bench.core import Strategy


class StopAtRepeat(Strategy):
    async def __call__(self, search):
        for count in range(2, 9):
            attempts = await search.attempt("cot", count)
            search.enter(attempts)
            if attempts[-1].answer_group == attempts[-2].answer_group:
                break
        return attempts[-1]


@pytest.fixture
def pool(tmp_path):
    """Return overrides for recorded samples of which half are correct and no two incorrect ones agree."""
    samples = [f"Answer: {answer}" for answer in [1] * 8 + list(range(2, 10))]
    rows = [{"question": f"Question {index}", "answer": "1", "samples": samples} for index in range(40)]
    (tmp_path / "pool.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"task=qa task.data={tmp_path}/pool.jsonl model=pool limit=null"


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [
        ("strategy=cot_sc strategy.samples=16 strategy.stop=lead", {}),
        ("strategy=quorum strategy.samples=16", {}),
        ("", {"strategy": [StopAtRepeat()]}),
    ],
)
def test_early_stopping_gives_no_sample_mean_or_subset_curve(tmp_path, pool, overrides, settings):
    analysis = Analysis(run_and_load(tmp_path / "out", f"{pool} {overrides}", settings))
    assert analysis.results.episodes["thoughts_proposed"].nunique() > 1
    assert analysis.summary.filter(like="mean_sample_").isna().all(axis=None)
    assert set(analysis.curves["kind"]) == {"run", "oracle"}


def test_fixed_sample_count_gives_the_true_mean(tmp_path, pool):
    analysis = Analysis(
        run_and_load(tmp_path / "out", f"{pool} strategy=cot_sc strategy.samples=16 strategy.stop=none,lead")
    )
    assert analysis.summary["mean_sample_score"].dropna().tolist() == [0.5]
    assert analysis.curves.query("budget == 1")["score"].tolist() == pytest.approx([0.5, 0.5])
