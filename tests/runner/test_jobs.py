"""Results are pooled if, and only if, they come from the same model, samples and code."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from analysis.runs import run_and_load
from loopback import Loopback

from tot_bench.config.sweep import wrap_literal
from tot_bench.core import UserError
from tot_bench.report.results import load
from tot_bench.scorers.function import FunctionScorer

QUESTIONS = {"What is 6 * 7?": "42", "What is 40 + 2?": "42"}
RELEASE = Path(__file__).with_name("release_0_2_0")  # cot, seed 0, from the model "a" with cache_as=lab


@pytest.fixture
def run_served(tmp_path):
    file = tmp_path / "questions.csv"
    file.write_text("id,question,answer\n" + "".join(f"{len(text)},{text},{key}\n" for text, key in QUESTIONS.items()))

    def run_served(server, overrides="", out="out"):
        model = f"model=openai model.name=test model.base_url={server.url} cache_dir={tmp_path}/cache"
        return run_and_load(tmp_path / out, f"task=qa task.data={file} strategy=cot {model} {overrides}")

    return run_served


def serve_model(server, name, server_type="llama.cpp"):
    """Serve the model `name`: "a" always answers correctly, and "b" never does."""
    server.generate = lambda prompt, rng: "Answer: 42" if name == "a" else "Answer: 0"
    server.fields = {} if server_type == "vllm" else {"model": name}
    server.models = {"vllm": [{"id": "test", "root": name}], "llama.cpp": [{"id": name}]}.get(server_type)


def get_scores(results, column):
    return results.episodes.groupby(["config", column]).score.mean().droplevel("config").to_dict()


@pytest.mark.parametrize("server_type", ["vllm", "llama.cpp"])
def test_rerun_uses_the_listed_model_and_replays_without_a_server(run_served, server_type):
    with Loopback() as server:
        for name, score, is_cached in [("a", 1, False), ("b", 0, False), ("a", 1, True), ("b", 0, True)]:
            serve_model(server, name, server_type)
            request_count = server.requests
            results = run_served(server)
            assert results.episodes.score.tolist() == [score] * 2
            assert set(results.episodes["model.served_model"]) == {name}
            assert (server.requests == request_count) == is_cached
    assert run_served(server, out="replay").episodes.config.equals(results.episodes.config)


@pytest.mark.parametrize("server_type", ["vllm", "llama.cpp", "no model list"])
def test_seeds_of_different_served_models_are_not_pooled(run_served, server_type):
    with Loopback() as server:
        for seed, name in enumerate("ab"):
            serve_model(server, name, server_type)
            results = run_served(server, f"seed={seed}")
    assert results.summary.name.nunique() == 2
    assert get_scores(results, "model.served_model") == {"a": 1, "b": 0}


def test_cache_is_hit_when_the_server_no_longer_lists_the_name(run_served):
    with Loopback() as server:
        serve_model(server, "a", "vllm")
        run_served(server)
        server.models, server.error = [{"id": "other", "root": "b"}], "unknown_model"
        assert get_scores(run_served(server), "model.served_model") == {"a": 1}


def test_cache_as_identifies_the_server_instead_of_its_port(run_served, tmp_path):
    with Loopback() as first, Loopback() as second:
        for server, out in [(first, "out"), (second, "out"), (first, "other")]:
            run_served(server, "model.cache_as=lab", out)
        results = load(tmp_path / "out", tmp_path / "other")
        assert (len(results.summary), len(results.episodes), second.requests) == (1, 2, 0)
        assert run_served(second, "model.cache_as=retrained seed=1").summary.seeds.tolist() == [1, 1]


@pytest.mark.parametrize(("name", "expected_seeds"), [("a", [2]), ("b", [1, 1])])
def test_release_0_2_0_results_pool_only_with_the_same_served_model(run_served, tmp_path, name, expected_seeds):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    with Loopback() as server:
        serve_model(server, name)
        run_served(server, "model.cache_as=lab seed=1", out="new")
        assert load(tmp_path / "out", tmp_path / "new").summary.seeds.tolist() == expected_seeds
        assert run_served(server, "model.cache_as=lab seed=1").summary.seeds.tolist() == expected_seeds
        request_count = server.requests
        run_served(server, "model.cache_as=lab", out="rerun")
        assert (server.requests == request_count) == (name == "a")


def test_row_level_model_column_selects_the_samples(tmp_path):
    rows = [
        {"question": question, "answer": key, "model": model, "samples": [f"Answer: {answer}"] * 2}
        for question, key in QUESTIONS.items()
        for model, answer in [("big", key), ("small", 0)]
    ]
    file = tmp_path / "samples.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    overrides = f"task=qa task.data={file} model=pool strategy=cot"
    results = run_and_load(tmp_path / "out", f"{overrides} model.name=big,small")
    assert get_scores(results, "model") == {"big": 1, "small": 0}
    assert results.episodes.groupby("example_id").size().tolist() == [2, 2]
    with pytest.raises(UserError, match="one of: big; small"):
        run_and_load(tmp_path / "out", overrides)


PLUGIN = '''
from pathlib import Path
from tot_bench.core import Strategy
from tot_bench.tasks.qa.task import QA

COUNTS = {"attempts": 1}
DATA_PATH = Path(__file__).with_name("a.csv")
UNUSED = 1

def get_count():
    return COUNTS["attempts"]

def score_work(question, work):
    return 0.5

class Mine(Strategy):
    async def __call__(self, search):
        """Submit one attempt."""
        return (await search.attempt("cot", get_count()))[0]

class Questions(QA):
    def reference(self, example):
        return str(DATA_PATH)
'''


@pytest.mark.parametrize(
    ("old", "new", "expected_seeds"),
    [
        ("[0]", "[-1]", [1, 1]),
        ('return COUNTS["attempts"]', 'return COUNTS["attempts"] + 1', [1, 1]),
        ('"attempts": 1', '"attempts": 2', [1, 1]),
        ("a.csv", "b.csv", [1, 1]),
        ("0.5", "0.6", [1, 1]),
        ("UNUSED = 1", "UNUSED = 2\n# comment\n", [2]),
        ('"""Submit one attempt."""', "# comment", [2]),
    ],
    ids=["strategy", "helper", "constant", "task", "scorer", "unused global", "docstring"],
)
def test_edited_user_code_is_not_pooled(tmp_path, monkeypatch, old, new, expected_seeds):
    for seed, source in enumerate([PLUGIN, PLUGIN.replace(old, new)]):
        (tmp_path / str(seed)).mkdir()
        (tmp_path / str(seed) / "identity_plugin.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / str(seed))
        plugin = importlib.import_module("identity_plugin")
        settings = {
            "task": plugin.Questions(),
            "strategy": plugin.Mine(),
            "scorer": FunctionScorer(function=plugin.score_work),
        }
        grid = {name: [wrap_literal(name, value)] for name, value in settings.items()}
        results = run_and_load(tmp_path / "out", f"model=sim limit=1 seed={seed}", grid)
        del sys.modules["identity_plugin"]
    assert results.summary.seeds.tolist() == expected_seeds
    assert results.summary.name.is_unique


def test_built_in_code_has_no_source_hash(tmp_path):
    results = run_and_load(tmp_path, "task=qa,game24 model=sim strategy=cot,bfs limit=1")
    assert results.episodes.filter(like="source_hash").columns.empty
