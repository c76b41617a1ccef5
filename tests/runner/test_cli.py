import json
import logging
import subprocess
import sys

import pandas as pd
import pytest
from commands import get_server_overrides, run_cli, run_without_report
from game24_chat import generate_completion
from loopback import Loopback, fail_every

from tot_bench.cli import main
from tot_bench.config.compose import ConfigComposer
from tot_bench.core import UserError
from tot_bench.runner.invocation import ParsedArguments


def get_job_settings(*overrides, key):
    return [(job.columns["strategy"], job.columns.get(key)) for job in ParsedArguments(overrides).run_config.jobs]


def test_setting_applies_only_to_strategies_that_define_it():
    swept = get_job_settings("strategy=cot,bfs", "strategy.beam_width=1,5", "model=sim", key="strategy.beam_width")
    assert swept == [("cot", None), ("bfs", 1), ("bfs", 5)]


def test_null_may_be_one_of_the_swept_values():
    assert get_job_settings("model=sim", "budget.nodes=10,null", key="budget.nodes") == [("bfs", 10), ("bfs", None)]


def test_equal_values_with_different_text_create_one_job():
    assert get_job_settings("model=sim", "model.temperature=1,1.0", key="model.temperature") == [("bfs", 1)]


def test_refine_can_start_from_any_strategy():
    overrides = ["strategy=refine", "strategy.start=bfs", "strategy.start.beam_width=1,2", "model=sim"]
    assert get_job_settings(*overrides, key="strategy.start.beam_width") == [("refine", 1), ("refine", 2)]


@pytest.mark.parametrize(
    "choice",
    [
        f"{group}={name}"
        for group in ("strategy", "model", "experiment")
        for name in ConfigComposer().list_options(group)
    ],
)
def test_every_config_builds(choice, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://example.invalid")
    assert ParsedArguments(
        [choice, "model=sim", "task.split=test"] if "experiment=paper" in choice else [choice]
    ).job_configs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("strategy=bsf", "There is no strategy 'bsf'. Choose from: ab_mcts, beam,"),
        ("strategy.beam_widht=2", "Did you mean strategy.beam_width?"),
        ("-m strategy=io,cot strategy.beam_width=1,5", "No job has the setting strategy.beam_width"),
        ("beam_width=2", "Did you mean strategy.beam_width?"),
        ("-m strategy=cot, bfs", "with no spaces"),
        ("model=gpt-4.1", "model=openai model.name="),
        ("strategy=mine", "--config-dir"),
        ("task=game24 question=Why?", "set task=qa"),
        ("strategy.beam_width=0", "strategy.beam_width cannot be 0"),
        ("strategy.beam_width=wide", "strategy.beam_width cannot be wide"),
        ("limit=-1", "limit cannot be -1"),
        ("budget.node=3", "no setting budget.node"),
        ("task.split=train", "task.split cannot be train"),
        ("seed=0,1", "Add -m"),
        ("bfs", "must be key=value"),
        ("-m max_usd=1,2", "cannot be swept"),
        ("model=openai", "needs model.name"),
        ("budget.usd=1", "needs a price"),
        ("example=0", "position from 1 to 100"),
        ("offset=100", "skips all 100 examples"),
        ("scorer=reword", "There is no scorer 'reword'"),
        ("scorer.reduce=min", "No job has the setting scorer.reduce"),
        ("~strategy.beam_widht", "Did you mean strategy.beam_width?"),
        ("--config-name mine", "--config-dir"),
        ("hydra.sweep.subdir=x", "hydra.sweep.subdir does not apply"),
        ("shards=2", "needs a launcher"),
        ("hydra/launcher=slurn", "There is no hydra/launcher 'slurn'"),
        ("task=", "There is no task"),
        ("evaluator=openai", "needs evaluator.name"),
        ("evaluator=openai dry_run=true", "needs evaluator.name"),
        ("evaluator=3", "There is no model '3'"),
        ("evaluator=[3] evaluator.name=x", "evaluator needs a _target_"),
        ("model=azure model.name=x", "model.base_url: Environment variable 'AZURE_OPENAI_ENDPOINT' not found"),
        ("-m strategy=glob(*)", "give a value, a list"),
        (f"seed={2**63}", "seed is too large"),
        ("-m experiment=strategies strategy=cot_sc,bsf limit=1", "The experiment has no job with strategy=bsf"),
        ("-m model=vllm model.name=x model.concurrency=1,2", "differ only in"),
    ],
)
def test_invalid_arguments_log_one_error_line_before_any_work(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    for target in ("socket.getaddrinfo", "socket.socket.connect"):
        monkeypatch.setattr(target, lambda *args, **kwargs: pytest.fail("sent"))
    assert main(["model=sim", f"out={tmp_path / 'out'}", *arguments.split()]) == 1
    (error,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("1 job")]
    assert error.startswith("error: ") and message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", ["--cfg model=sim", "model=sim --cfg", "--cfg job model=sim"])
def test_cfg_flag_is_accepted_in_any_position(arguments, capsys):
    assert main(arguments.split()) == 0
    assert "judge_error: 0.2" in capsys.readouterr().out


def test_output_directory_name_may_be_numeric():
    assert str(ParsedArguments(["model=sim", "out=20240131"]).run_config.output_directory) == "20240131"


def test_help_imports_nothing_heavy():
    script = "from tot_bench.cli import main\ntry: main(['--help'])\nfinally: import sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "tot-bench task=game24 strategy=bfs" in output
    assert not {"hydra", "pandas", "pydantic", "openai", "torch"} & set(output.splitlines()[-1].split())


def test_sweep_writes_one_directory_and_reports_the_limit(tmp_path, capsys):
    episodes = run_cli(tmp_path / "out", "strategy.beam_width=1,5", "seed=0,1", "model=sim")
    assert episodes.groupby(["strategy.beam_width", "seed"]).size().tolist() == [20] * 4
    assert len(pd.read_csv(tmp_path / "out/summary.csv")) == 2
    assert {"episodes.csv", "nodes.parquet", "report.html"} <= {path.name for path in (tmp_path / "out").iterdir()}
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["format_version"] == 1 and manifest["jobs"][3]["strategy.beam_width"] == 5
    output = capsys.readouterr()
    assert "the first 20 of 100 examples" in output.err and "simulated" in output.out


def test_progress_is_logged_without_a_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tot_bench.runner.progress.LOG_INTERVAL_SECONDS", 0)
    run_cli(tmp_path / "out", "model=sim", "limit=2")
    assert "1/2: accuracy" in capsys.readouterr().err


def test_command_runs_with_stderr_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["model=sim", "limit=1", "strategy=io", f"out={tmp_path}"]) == 0


def test_other_files_are_never_overwritten(tmp_path, capsys):
    for name, message in [("notes.txt", "holds other files"), ("manifest.json", "not a results directory")]:
        (tmp_path / name).write_text("{}")
        assert main(["model=sim", f"out={tmp_path}"]) == 1
        assert message in capsys.readouterr().err


def test_differing_results_of_the_same_jobs_are_backed_up(tmp_path):
    with Loopback(generate_completion) as server:
        before = run_without_report(tmp_path / "out", *get_server_overrides(server), "strategy=cot", "limit=2")
        server.generate = lambda prompt, rng: "Answer: 1 + 1"
        after = run_cli(tmp_path / "out", *get_server_overrides(server), "strategy=cot", "limit=2", "cache_dir=null")
    (backup,) = (tmp_path / "out").glob("earlier-*")
    pd.testing.assert_frame_equal(pd.read_parquet(backup / "episodes.parquet"), before)
    assert after.answer.tolist() == ["1 + 1"] * 2


def test_incomplete_run_does_not_replace_complete_results(tmp_path, capsys):
    with Loopback(generate_completion) as server:
        jobs = [*get_server_overrides(server), "strategy=cot", "limit=3", "cache_dir=null", "model.retries=0"]
        before = run_cli(tmp_path / "out", *jobs)
        server.error = fail_every(3, 500)
        pd.testing.assert_frame_equal(run_cli(tmp_path / "out", *jobs, expected_status=3), before)
    output = capsys.readouterr()
    assert "already holds" in output.err and not list((tmp_path / "out").glob("earlier-*"))
    assert output.out.rstrip().endswith("incomplete/report.html")
    assert pd.read_csv(tmp_path / "out/incomplete/episodes.csv").score.count() == 2


def test_rerun_replaces_a_corrupt_table(tmp_path):
    before = run_without_report(tmp_path / "out", "model=sim", "limit=2")
    (tmp_path / "out/episodes.parquet").write_bytes(b"truncated")
    pd.testing.assert_frame_equal(run_cli(tmp_path / "out", "model=sim", "limit=2"), before)


def test_role_on_another_server_inherits_no_api_key_price_or_cache_name(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-test")
    with Loopback(generate_completion) as generator_server, Loopback(generate_completion) as evaluator_server:
        main_model = [*get_server_overrides(generator_server), "model.api_key_env=MY_KEY", "model.cache_as=a"]
        run_without_report(tmp_path / "out", *main_model, f"evaluator.base_url={evaluator_server.url}", "limit=1")
    assert "Authorization" in generator_server.headers[0] and "Authorization" not in evaluator_server.headers[0]

    def get_evaluator_settings(*overrides):
        backend = (
            ParsedArguments([*main_model, "model.price={input:1,output:1}", *overrides]).run_config.jobs[0].evaluator
        )
        return backend.price and backend.price.input, backend.api_key_env, backend.cache_as

    assert (
        get_evaluator_settings("evaluator.temperature=0")
        == get_evaluator_settings("evaluator.name=test")
        == (1, "MY_KEY", "a")
    )
    for override in ("evaluator.name=expensive", f"evaluator.base_url={evaluator_server.url}"):
        with pytest.raises(UserError, match=r"evaluator\.price"):
            get_evaluator_settings(override)
    assert get_evaluator_settings("evaluator.name=expensive", "evaluator.price=null") == (None, "MY_KEY", "a")
    assert (
        get_evaluator_settings("evaluator.name=expensive", "evaluator.price.input=9", "evaluator.price.output=9")[0]
        == 9
    )
    other_server = [f"evaluator.base_url={evaluator_server.url}", "evaluator.price=null"]
    assert get_evaluator_settings(*other_server) == (None, None, None)
    assert get_evaluator_settings(*other_server, "evaluator.api_key_env=MY_KEY")[1] == "MY_KEY"


def test_evaluator_usage_is_tracked_separately(tmp_path):
    with Loopback(generate_completion) as generator_server, Loopback(generate_completion) as evaluator_server:
        roles = ["evaluator=openai", "evaluator.name=cheap", f"evaluator.base_url={evaluator_server.url}"]
        episodes = run_cli(
            tmp_path / "out", *get_server_overrides(generator_server), *roles, "evaluator.temperature=0.2", "limit=2"
        )
    assert episodes.evaluator_completions.sum() == evaluator_server.completions
    assert episodes.completions.sum() == evaluator_server.completions + generator_server.completions
    assert {body["temperature"] for body in evaluator_server.bodies} == {0.2}


def test_a_question_prints_its_tree(tmp_path, capsys):
    assert main(["task=game24", "question=4, 5, 6, 10", "model=sim", "model.propose_error=0", f"out={tmp_path}/o"]) == 0
    output = capsys.readouterr().out
    assert "└─ * [1.00]" in output and "= 24 (left: 24)" in output and "score 1.00" in output


def test_question_and_answer_are_not_interpreted(tmp_path, capsys):
    question = "What are ${oc.env:HOME}, [red]a[/red] and 1,2?"
    with Loopback(lambda prompt, rng: "Answer: \x1b[2Jdone") as server:
        assert main([f"question={question}", *get_server_overrides(server), "strategy=cot", f"out={tmp_path}/o"]) == 0
    assert question in server.bodies[0]["messages"][0]["content"]
    output = capsys.readouterr().out
    assert question in output and "\x1b" not in output


def test_log_messages_are_not_parsed_as_markup_or_wrapped(capsys):
    message = "[red]100%[/red] :smile: " + "word " * 50 + "end"
    logging.getLogger("tot_bench.test").info(message + "\x1b")
    assert capsys.readouterr() == ("", message + "\n")
