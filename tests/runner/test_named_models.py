"""`models.NAME`, and the FLOPs and seconds that a run stores."""

import json
import shutil
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from commands import get_server_overrides
from loopback import Loopback

import tot_bench
from tot_bench.core import CapReached, Completion, Strategy, UserError
from tot_bench.models.connection import Connection
from tot_bench.models.endpoint import Endpoint
from tot_bench.models.local.parameters import count_active_parameters, read_active_parameters
from tot_bench.results.loader import ResultTables
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.redaction import format_command_line

PRICES = ["model.price={input:1,output:1}", "models.large.price={input:10,output:10}"]


def generate_distinct_answer(prompt, rng):
    return f"Answer: {rng.randrange(10**9)}"


def get_cascade_overrides(small, large):
    named = [
        text.replace("model", "models.large", 1) for text in get_server_overrides(large) if text.startswith("model")
    ]
    return [*get_server_overrides(small), *named, *PRICES, "strategy=cascade"]


def build_job(*overrides):
    (job,) = ParsedArguments(["limit=1", *overrides]).run_config.jobs
    return job


def test_named_model_is_estimated_metered_and_cached():
    sizes = ["model.active_parameters=1e9", "models.large.active_parameters=5e9"]
    with Loopback(generate_distinct_answer) as small, Loopback(lambda prompt, rng: "Answer: 42") as large:
        overrides = get_cascade_overrides(small, large)
        alone = tot_bench.estimate(*overrides, "question=Why?", "strategy.models=[generator]").total.usd
        assert tot_bench.estimate(*overrides, "question=Why?").total.usd.high > 5 * alone.high
        first = tot_bench.solve("Why?", *overrides)
        num_requests = small.requests + large.requests
        second = tot_bench.solve("Why?", *overrides, *sizes)
        assert small.requests + large.requests == num_requests
    small_tokens, large_tokens = (second.usage_by_model[name].tokens for name in ("generator", "large"))
    assert (first.answer, first.submitted.model, first.usage.flops) == ("42", "large", None)
    assert first.row["config"] == second.row["config"]
    assert second.row["flops"] == 2e9 * small_tokens + 10e9 * large_tokens
    assert second.row["cost_usd"] == pytest.approx((small_tokens + 10 * large_tokens) / 1e6)
    assert second.row["models_large_completions"] == 2
    assert first.usage.latency_seconds == second.usage.latency_seconds > 0


def test_max_usd_applies_to_a_named_model():
    with Loopback(generate_distinct_answer) as small, Loopback() as large, pytest.raises(CapReached):
        try:
            expensive = ["models.large.price={input:1e6,output:1e6}", "max_usd=1"]
            tot_bench.solve("Why?", *get_cascade_overrides(small, large), *expensive)
        finally:
            assert small.completions >= 2 and not large.completions


class Escalate(Strategy):
    async def __call__(self, search):
        first, second = await search.attempt("cot", 2)
        if first.answer_group != second.answer_group:
            (first,) = await search.attempt("cot", model="larg")
        search.enter([first])
        return first


async def sample_large_model(search):
    return (await search.attempt("cot", model="larg"))[0]


class EscalateOnTie(Strategy):
    async def __call__(self, search):
        nodes = await search.attempt("cot", 4)
        is_tie = sorted(Counter(node.answer_group for node in nodes).values()) == [2, 2]
        return await sample_large_model(search) if is_tie else nodes[0]


@pytest.mark.parametrize(
    "settings",
    [{"strategy": Escalate()}, {"strategy": EscalateOnTie()}, {"strategy": "cascade", "strategy__models": [["larg"]]}],
)
def test_unknown_model_name_is_an_error_before_any_request(settings):
    prompts = []
    with pytest.raises(UserError, match="'larg', but the job has only: generator, evaluator, large"):
        tot_bench.solve("Why?", model=prompts.append, models={"large": prompts.append}, **settings)
    assert not prompts


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("models.judge=sim", "models.judge: a name must"),
        ("models.large=nope", "There is no model 'nope'"),
        ("models=sim", "models must map names"),
        ("models.large.temprature=0", "Did you mean models.large.temperature"),
        ("models.large.active_parameters=8B", "models.large.active_parameters cannot be 8B"),
        ("budget.flops=1e12", "that of model is unknown"),
    ],
)
def test_invalid_model_settings_are_rejected(override, message):
    with pytest.raises(UserError, match=message):
        tot_bench.solve(None, "model=sim", override, example=1)


def test_named_model_copies_the_main_model_but_not_its_size_and_is_redacted():
    secret = "models.b.extra_body.key=hunter2hunter2"
    main = ["model=openai", "model.name=small", "model.temperature=0.2", "model.active_parameters=1e9"]
    job = build_job(*main, "models.b.name=large", secret, "models.a.temperature=1")
    assert [(name, model.name, model.temperature) for name, model in job.models.items()] == [
        ("b", "large", 0.2),
        ("a", "small", 1),
    ]
    assert job.active_parameters == {"model": 10**9, "evaluator": 10**9, "models.b": None, "models.a": 10**9}
    assert "hunter2" not in json.dumps(job.columns) + format_command_line([secret])


def test_size_is_in_the_config_hash_only_under_a_flop_budget():
    jobs = [build_job("model=sim", "budget.flops=1e12", f"model.active_parameters={size}") for size in (1, 2)]
    assert jobs[0].columns["config"] != jobs[1].columns["config"]


def test_seconds_exclude_waiting_for_the_concurrency_limit():
    def generate_slowly(prompt):
        time.sleep(0.1)
        return "Answer: 1"

    vote = ["strategy=cot_sc", "strategy.samples=10"]
    assert 0.1 <= tot_bench.solve("Why?", *vote, model=generate_slowly).usage.latency_seconds < 0.9
    with Loopback(latency=0.1, quirks={"refuses_n"}) as server:
        solution = tot_bench.solve("Why?", *vote, *get_server_overrides(server), "model.concurrency=1")
    assert 0.1 <= solution.usage.latency_seconds < 0.9


class JsonEndpoint(Endpoint):
    async def complete(self, request):
        body = {"model": self.name, "messages": [{"role": "user", "content": request.prompt}]}
        await self.connection.post(f"{self.base_url}/chat/completions", body)
        return [Completion("Answer: 1", 1, 1) for _ in request.draws]


def test_seconds_exclude_creating_the_connection(monkeypatch):
    initialize = Connection.__init__

    def initialize_slowly(*args, **kwargs):
        time.sleep(1)
        initialize(*args, **kwargs)

    monkeypatch.setattr(Connection, "__init__", initialize_slowly)
    with Loopback() as server:
        solution = tot_bench.solve("Why?", strategy="cot", model=JsonEndpoint(name="test", base_url=server.url))
    assert 0 < solution.usage.latency_seconds < 1


def test_pool_with_several_models_serves_each_name(tmp_path):
    samples = [{"text": f"Answer: {answer}", "model": "small"} for answer in (1, 2)]
    samples += [{"text": "Answer: 42", "model": "big"}] * 2
    file = tmp_path / "samples.jsonl"
    file.write_text(json.dumps({"question": "What is 6 * 7?", "answer": "42", "samples": samples}))
    overrides = ["task=qa", f"task.data={file}", "model=pool", "model.name=small", "strategy=cascade"]
    assert tot_bench.solve(None, *overrides, "models.large.name=big", example=1).score == 1
    with pytest.raises(UserError, match="one of: big; small"):
        tot_bench.solve(None, *overrides, "models.large.name=huge", example=1)


def test_autotts_offers_its_models_with_their_sizes(shared_dir):
    overrides = ["task=autotts", "task.benchmark=aime24", f"pool_dir={shared_dir}/pools", "model=pool"]
    named = build_job(*overrides, "task.model_size=0.6B", "models.large.name=Qwen3-8B", "strategy=cascade")
    assert named.active_parameters["model"] == 0.6e9 and named.active_parameters["models.large"] == 8.2e9
    alone = build_job(*overrides, "task.model_size=8B", "strategy=cot")
    assert named.columns["models.large.samples_hash"] == alone.columns["model.samples_hash"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_size_of_a_local_model_is_read_from_its_weights(tmp_path, is_tied):
    transformers = pytest.importorskip("transformers")
    from tiny_models import save_tiny_model

    save_tiny_model(tmp_path, tie_word_embeddings=is_tied)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters()
    assert read_active_parameters(str(tmp_path), None) == expected
    assert build_job("model=local", f"model.name={tmp_path}").active_parameters["model"] == expected


def test_only_routed_experts_are_active():
    sizes = {"embed_tokens": 10, "lm_head.weight": 10, "mlp.experts.up": 800, "mlp.shared_expert.up": 5}
    config = {"num_experts": 8, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    assert count_active_parameters(sizes, config) == 10 + 200 + 5


@pytest.mark.parametrize(("release", "expected"), [("release_0_1_0", [-1] * 4), ("release_0_2_0", [2, 2])])
def test_released_results_derive_the_new_columns_where_possible(release, expected):
    tables = ResultTables([Path(__file__).with_name(release) / "out"])
    assert tables.episodes["sequential_tokens"].fillna(-1).tolist() == expected
    assert tables.episodes[["flops", "latency_seconds"]].isna().all(axis=None)
    assert set(tables.nodes.query("node > 0")["model"]) == {"generator"}


def test_release_0_2_0_cache_has_no_seconds(tmp_path):
    shutil.copytree(Path(__file__).with_name("release_0_2_0"), tmp_path, dirs_exist_ok=True)
    file = tmp_path / "questions.csv"
    file.write_text("id,question,answer\n14,What is 6 * 7?,42\n")
    with Loopback() as server:
        overrides = [*get_server_overrides(server), "model.cache_as=lab", f"cache_dir={tmp_path}/cache", "strategy=cot"]
        row = tot_bench.solve(None, *overrides, "task=qa", f"task.data={file}", example=1).row
    assert (server.completions, row["sequential_tokens"], row["latency_seconds"]) == (0, 2, None)


@pytest.mark.parametrize(
    "overrides", [["model=sim", "strategy=bfs,mcts,refine,cot_sc"], ["task=autotts", "model=pool"]]
)
def test_derived_columns_equal_recorded_ones(tmp_path, request, overrides):
    if is_replay := "model=pool" in overrides:
        pool_directory = request.getfixturevalue("shared_dir") / "pools"
        overrides = [*overrides, "task.benchmark=aime24", f"pool_dir={pool_directory}", "strategy=cot_sc,quorum"]
    recorded = tot_bench.run(*overrides, limit=3, out=tmp_path)
    columns = ["flops", "sequential_tokens"]
    node_columns = ["spent_flops", "spent_sequential_tokens"]
    expected, expected_nodes = recorded.episodes.set_index("strategy")[columns], recorded.nodes[node_columns]
    for table, names in (("episodes", columns), ("nodes", node_columns)):
        path = tmp_path / f"{table}.parquet"
        pq.write_table(pq.read_table(path).drop_columns(names), tmp_path / "new")
        (tmp_path / "new").replace(path)
    derived = ResultTables([tmp_path])
    episodes, nodes = derived.episodes.set_index("strategy")[columns], derived.nodes[node_columns]
    pd.testing.assert_frame_equal(episodes, expected.where(episodes.notna()))
    pd.testing.assert_frame_equal(nodes, expected_nodes.where(nodes.notna()))
    assert episodes.loc["quorum" if is_replay else "bfs", "sequential_tokens"].notna().all()
    assert episodes["flops"].notna().all() == nodes["spent_flops"].notna().all() == is_replay
    assert nodes["spent_sequential_tokens"].max() > 0
