import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from analysis.runs import FORMAT_1_DIRECTORY, copy_results, run_and_load
from scipy import stats

from tot_bench.analysis import diagnosis
from tot_bench.analysis.analysis import Analysis
from tot_bench.report.results import load
from tot_bench.results import reader

SOLVABLE, UNSOLVABLE = {"solvable": True}, {"solvable": False}
ROOT = {"parents": [], "depth": 0, "expanded": True, "calls": [0], **SOLVABLE}
SOLUTION = {"operation": "cot", "submitted": True}

# Nodes; finish reasons of the two generator calls and the evaluator call; stop reason; expected cause and step.
FAILURE_CASES = [
    ([ROOT, UNSOLVABLE, UNSOLVABLE], "stop stop", "finished", "good move never proposed", 1),
    ([ROOT | {"rejected": 1}, UNSOLVABLE, UNSOLVABLE], "stop stop", "finished", "good move never proposed", 1),
    ([ROOT | {"rejected": 2}, UNSOLVABLE], "stop stop", "finished", "unreadable or illegal", 1),
    ([ROOT, SOLVABLE | {"pruned": True}, UNSOLVABLE], "stop stop", "budget.nodes", "pruned or outranked", 1),
    ([ROOT, SOLVABLE, UNSOLVABLE], "stop stop", "finished", "pruned or outranked", 1),
    ([ROOT, SOLVABLE, UNSOLVABLE], "stop stop", "budget.tokens", "out of budget", 1),
    ([ROOT, SOLVABLE | {"expanded": True, "calls": [0, 1]}], "stop length", "finished", "truncated", 2),
    ([ROOT, SOLVABLE | {"expanded": True, "calls": [0, 1]}], "length stop", "finished", "good move never proposed", 2),
    ([ROOT, SOLVABLE | {"expanded": True, "calls": [0, 1]}], "stop unanswered", "finished", "not in the recording", 2),
    (
        [ROOT, SOLVABLE | {"pruned": True}, SOLVABLE | {"expanded": True}],
        "stop stop",
        "finished",
        "good move never proposed",
        2,
    ),
    ([ROOT, SOLVABLE | {"oracle_solved": True}], "stop stop", "finished", "found but not submitted", 1),
    ([ROOT | UNSOLVABLE, UNSOLVABLE], "stop stop", "finished", "no solution exists", None),
    (
        [ROOT, SOLUTION | UNSOLVABLE | {"answer": "1", "dead_step": 2}],
        "stop stop",
        "finished",
        "good move never proposed",
        2,
    ),
    ([ROOT, SOLUTION], "stop stop", "finished", "unreadable or illegal", None),
    ([ROOT, SOLUTION | SOLVABLE], "length stop", "finished", "truncated", None),
    ([ROOT, SOLUTION | {"truncated": 0}], "length stop", "finished", "unreadable or illegal", None),
    ([ROOT, SOLVABLE | {"expanded": True, "truncated": 1}], "stop stop", "finished", "truncated", 2),
    ([ROOT, SOLVABLE | {"pruned": True, "calls": [0, 2]}], "stop stop length", "finished", "truncated", 1),
]


@pytest.mark.parametrize(("nodes", "finishes", "stop_reason", "cause", "step"), FAILURE_CASES)
def test_failure_cause_and_step_are_classified(tmp_path, nodes, finishes, stop_reason, cause, step):
    directory = copy_results(FORMAT_1_DIRECTORY, tmp_path / "run", solved=False, stop_reason=stop_reason, truncations=1)
    defaults = {
        "episode": 0,
        "parents": [0],
        "depth": 1,
        "operation": "propose",
        "visit": 1,
        "rejected": 0,
        "calls": [0],
    }
    tables = {
        "nodes": [defaults | node | {"node": index} for index, node in enumerate(nodes)],
        "calls": [
            {"episode": 0, "call": index, "role": "generator" if index < 2 else "evaluator", "finishes": [finish]}
            for index, finish in enumerate(finishes.split())
        ],
    }
    for name, rows in tables.items():
        path = directory / f"{name}.parquet"
        schema = pq.read_schema(path)
        schema = schema.append(pa.field("truncated", pa.int32())) if name == "nodes" else schema
        pq.write_table(pa.Table.from_pylist(rows, schema), path)
    failures = diagnosis.diagnose_failures(load(directory)).failures.fillna({"step": 0})
    assert failures[["cause", "step"]].to_numpy().tolist() == [[cause, step or 0]]


def test_every_failure_of_every_strategy_has_a_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("tot_bench.results.writer._ROW_GROUP_BYTES", 30_000)
    monkeypatch.setattr(reader, "_MAX_BATCH_ROWS", 700)
    strategies = "io,cot_sc,best_of_k,refine,bfs,dfs,mcts,got"
    results = run_and_load(
        tmp_path, f"model=sim limit=5 strategy={strategies} task.verify=true,false budget.nodes=4,40"
    )
    assert len(list(results.batches("nodes", []))) > 2
    analysis, episodes = Analysis(results), results.episodes
    assert list(analysis.diagnosis.failures.index) == sorted(episodes["episode"][~episodes["solved"]])
    assert set(analysis.causes.iloc[:, 3:].sum(axis=1)) == {5}
    responsible = (
        analysis.diagnosis.failures.reset_index().astype({"node": int}).merge(results.nodes, on=["episode", "node"])
    )
    unused = responsible[responsible["cause"].isin(["pruned or outranked", "out of budget"])]
    assert len(responsible) == len(analysis.diagnosis.failures) and len(unused)
    assert unused["solvable"].all() and not unused["expanded"].any()

    evaluated = results.nodes.query("verdicts > 0").dropna(subset="score").merge(episodes[["episode", "config"]])
    row = analysis.evaluator.query("depth == 1 and name.str.startswith('bfs nodes=40')").iloc[0]
    rows = evaluated[(evaluated["config"] == row["config"]) & (evaluated["depth"] == 1)]
    positives, negatives = (rows["score"][rows["solvable"] == truth] for truth in (True, False))
    assert row["auc"] == pytest.approx(
        stats.mannwhitneyu(positives, negatives).statistic / len(positives) / len(negatives)
    )
    assert (row["solvable_approved"], row["dead_doubted"]) == ((positives >= 0.5).sum(), (negatives < 0.5).sum())


def test_error_free_simulator_has_perfect_auc_and_hit_rate(tmp_path):
    analysis = Analysis(run_and_load(tmp_path, "model=sim limit=5 model.propose_error=0 model.judge_error=0"))
    assert set(analysis.evaluator["auc"].dropna()) == set(analysis.proposer["hit_rate"]) == {1}
    assert analysis.diagnosis.failures.empty


def test_paper_replay_reproduces_failure_counts(tmp_path, paper_dir):
    replay = f"model=replay task.verify=false limit=null paper_dir={paper_dir}"
    tree = Analysis(run_and_load(tmp_path / "tot", f"{replay} strategy=bfs strategy.beam_width=5"))
    failures = tree.diagnosis.failures
    assert len(failures) == 38
    assert 100 - len(failures.query("step == 1 and cause != 'pruned or outranked'")) == 96 == tree.proposer["hits"][0]
    assert tree.causes[["solved", "found but not submitted"]].iloc[0].tolist() == [62, 69 - 62]

    chains = Analysis(run_and_load(tmp_path / "cot", f"{replay} strategy=cot strategy.samples=100"))
    assert chains.steps.query("step == 1")["share"].sum() == pytest.approx(0.627, abs=0.0005)
    oracle = chains.curves.query("kind == 'pass@k'").set_index("budget")["score"]
    assert [oracle[1], oracle[100]] == pytest.approx([0.0403, 0.49])
    assert chains.summary["usd_per_solved"][0] == pytest.approx(0.34, abs=0.005)


def test_configuration_without_failures_keeps_its_row(tmp_path):
    causes = Analysis(run_and_load(tmp_path, "model=sim limit=6 strategy=cot,got")).causes
    assert dict(zip(causes["name"], causes["solved"], strict=True)) == {"cot": 0, "got": 6}


def test_task_without_solvability_labels_has_no_causes(tmp_path):
    assert Analysis(run_and_load(tmp_path, "model=sim limit=3 task=qa strategy=cot")).causes.empty
