"""Hydra's Optuna sweeper plugin, run for real."""

import json
import threading

import pandas as pd
import pytest
from loopback import Loopback

import tot_bench
from tot_bench.cli import main
from tot_bench.core import UserError

pytest.importorskip("hydra_plugins.hydra_optuna_sweeper", reason="needs the extra optuna")

SEARCH = ["hydra/sweeper=optuna", "task=qa", "strategy=quorum", "strategy.margin=interval(1,5)", "limit=3"]


def test_trials_share_one_report_that_states_the_selection_bias(tmp_path):
    assert main(["-m", *SEARCH, "hydra.sweeper.n_trials=3", "model=sim", "seed=0,1", f"out={tmp_path}/out"]) == 0
    episodes = tot_bench.load(tmp_path / "out").episodes
    assert episodes["strategy.margin"].between(1, 5).all()
    assert episodes.groupby("strategy.margin", observed=True).size().tolist() == [6, 6, 6]
    assert "biased upward" in (tmp_path / "out/report.html").read_text()


def test_the_plugin_receives_the_score_and_the_compute_of_each_trial(tmp_path):
    from omegaconf import OmegaConf

    overrides = [*SEARCH, "hydra.sweeper.n_trials=4", "minimize=completions"]
    results = tot_bench.run(*overrides, model="sim", out=tmp_path / "out", report=False)
    means = results.episodes.groupby("strategy.margin", observed=True)[["score", "completions"]].mean()
    solutions = OmegaConf.load(tmp_path / "out/.sweeper/optimization_results.yaml").solutions
    for solution in solutions:
        assert solution["values"] == pytest.approx(means.loc[solution.params["++strategy.margin"]].tolist())
    assert max(solution["values"][0] for solution in solutions) == pytest.approx(means["score"].max())
    assert min(solution["values"][1] for solution in solutions) == pytest.approx(means["completions"].min())
    assert not (tmp_path / "out/report.html").exists()


def test_a_config_file_sets_the_sweeper_its_trial_count_and_its_search_space(tmp_path):
    sweeper = {"n_trials": 1, "params": {"strategy.beam_width": "range(1,100)"}}
    config = {"defaults": [{"override hydra/sweeper": "optuna"}, "_self_"], "hydra": {"sweeper": sweeper}}
    (tmp_path / "study.yaml").write_text(json.dumps(config))
    arguments = ["-m", "-cd", str(tmp_path), "-cn", "study", "model=sim", "limit=2", "report=false"]
    assert main([*arguments, f"out={tmp_path}/out"]) == 0
    assert len(pd.read_parquet(tmp_path / "out/episodes.parquet")) == 2


def test_trials_share_the_cost_limit_and_the_cache(tmp_path):
    with Loopback(lambda prompt, rng: "one two three four five six Answer: 1") as server:
        overrides = [*build_temperature_search(server, tmp_path / "out"), "model.price={input:0,output:100000}"]
        assert main([*overrides, "max_usd=3"]) == 3
        assert 1.5 < 0.1 * server.completion_tokens <= 3
        assert main([*overrides, "hydra.sweeper.n_trials=5"]) == 0
        assert server.completions == 5


def build_temperature_search(server, output_directory):
    overrides = ["hydra/sweeper=optuna", "task=qa", "strategy=cot", "model.temperature=interval(0.1,1)", "limit=1"]
    overrides += ["model=openai", "model.name=test", "model.max_tokens=10", f"model.base_url={server.url}"]
    return ["-m", *overrides, "report=false", f"out={output_directory}"]


def test_trials_share_the_token_limit_of_a_model_with_a_price(tmp_path, capsys):
    with Loopback(lambda prompt, rng: "Answer: 1") as server:
        overrides = [*build_temperature_search(server, tmp_path / "out"), "model.price={input:1,output:1}"]
        assert main([*overrides, "hydra.sweeper.n_trials=30", "max_total_tokens=700"]) == 3
        assert server.completions > 1
        assert server.prompt_tokens + server.completion_tokens <= 700
    for thread in threading.enumerate():
        if thread.name == "sweeper":
            thread.join()
    assert "Error executing job" not in capsys.readouterr().err  # Hydra's message for a failed trial


def test_search_of_an_ignored_setting_is_rejected(tmp_path, caplog):
    with Loopback(lambda prompt, rng: "Answer: 1") as server:
        assert main([*build_temperature_search(server, tmp_path / "out"), "model.dialect=deepseek"])
        assert "Cannot sweep model.temperature" in caplog.text
        assert server.completions == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["strategy.beam_width=interval(1,5)"], "an interval needs a sweeper"),
        (["minimize=tokens"], "minimize needs a sweeper"),
        (["hydra/sweeper=optuna"], "needs a setting to search"),
        ([*SEARCH, "minimize=watts"], "minimize must be one of tokens"),
        ([*SEARCH, "strategy.samples=int(interval(0,5))"], "strategy.samples"),
    ],
)
def test_an_invalid_search_is_rejected_before_any_trial(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tot_bench.run(*overrides, model="sim", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
