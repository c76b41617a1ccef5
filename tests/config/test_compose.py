"""Example selection, recorded settings, primary configs and Hydra conventions."""

import json
import re
from datetime import datetime

import pytest
from analysis.runs import run_and_load

from tot_bench.cli import main
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.redaction import format_command_line, format_python_call
from tot_bench.strategies.bfs import BFS


def build_jobs(text, **options):
    return ParsedArguments(["model=sim", *text.split()], **options).run_config.jobs


def get_example_ids(job):
    return [example.id for example in job.examples]


def test_shuffle_and_offset_give_disjoint_development_and_test_splits():
    (full,), (test,) = build_jobs("limit=null"), build_jobs("shuffle=7 offset=30 limit=null")
    development, other_seed, other_shuffle, _ = build_jobs("shuffle=7,8 limit=30 seed=0,1")
    assert (
        sorted(get_example_ids(development) + get_example_ids(test)) == sorted(get_example_ids(full))
        and len(get_example_ids(development)) == 30
    )
    assert (
        get_example_ids(development)
        == get_example_ids(other_seed)
        not in (get_example_ids(other_shuffle), get_example_ids(full)[:30])
    )
    assert development.columns["data_hash"] != test.columns["data_hash"]
    assert get_example_ids(build_jobs("offset=98")[0]) == get_example_ids(full)[98:]


def test_manifest_records_non_default_settings(tmp_path):
    overrides = "model=sim limit=1 strategy=mcts,refine model.temperature=0.2 task.verify=false strategy.rounds=5"
    manifest = run_and_load(tmp_path, f"{overrides} strategy.start=bfs strategy.start.beam_width=1").manifests[0]
    shared = {"model.temperature": 0.2, "task.verify": False}
    start = {"strategy.start": "bfs", "strategy.start.beam_width": 1}
    assert [job["changed"] for job in manifest["jobs"]] == [shared, shared | start]


def test_experiment_settings_count_as_changed():
    run_config = ParsedArguments(["experiment=paper_game24", "model=sim", "task.split=test", "strategy=io"]).run_config
    assert run_config.job_records[0]["changed"] == {"task.verify": False, "strategy.samples": 100}


def test_recorded_command_redacts_keys_and_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("MY_API_KEY", "abcdef123456")
    arguments = ["task.data=/home/ada/q.csv", "out=/home/adam", "model.max_tokens=9", "task.choice_key=text"]
    secrets = ["label=abcdef123456", "model.api_key=hunter2", "model.extra_body={auth_token: hunter2, top_k: 3}"]
    assert format_command_line(arguments) == f"tot-bench 'task.data=~/q.csv' {' '.join(arguments[1:])}"
    assert not re.search("abcdef|hunter2", format_command_line(secrets)) and "top_k: 3" in format_command_line(secrets)
    call = format_python_call(
        "run", ["seed=0,1"], {"strategy": ["cot", BFS(beam_width=2)], "extra": {"api_key": "hunter2"}}
    )
    assert call == "tot_bench.run('seed=0,1', strategy=['cot', BFS(beam_width=2)], extra={'api_key': ***})"
    (job,) = ParsedArguments(["model=vllm", "model.name=/home/ada/m", secrets[2]]).run_config.job_records
    assert not re.search("/home/ada|hunter2", json.dumps(job))


def test_baseline_changes_only_the_model(tmp_path):
    (tmp_path / "experiment").mkdir()
    lines = ["# @package _global_", "sweep:", "- strategy=bfs", "- {overrides: strategy=bfs, control: blind}"]
    (tmp_path / "experiment/mine.yaml").write_text("\n".join(lines))
    main_job, baseline = build_jobs("experiment=mine strategy.beam_width=2", config_dir=tmp_path)
    assert (main_job.columns["model"], baseline.columns["model"]) == ("sim", "blind")
    assert (main_job.task, main_job.strategy) == (
        baseline.task,
        baseline.strategy,
    ) and baseline.evaluator is baseline.model


@pytest.mark.parametrize(
    "text",
    [
        "limit: 3\nstrategy: {beam_width: 2}",
        "defaults: [config, _self_]\nlimit: 3\nstrategy: {beam_width: 2}",
        "defaults: [{task: game24}, {strategy: bfs}, _self_]\nlimit: 3\nstrategy: {beam_width: 2}",
        "defaults: [{override /strategy: bfs}, _self_]\nlimit: 3\nstrategy: {beam_width: 2}",
    ],
)
def test_config_name_accepts_a_partial_config(text, tmp_path):
    (tmp_path / "study.yaml").write_text(text)
    run_config = ParsedArguments(["model=sim", "seed=4"], config_dir=tmp_path, config_name="study.yaml").run_config
    (job,) = run_config.jobs
    assert run_config.job_records[0]["changed"] == {"strategy.beam_width": 2}
    assert (len(job.examples), job.strategy.beam_width, job.seed) == (3, 2, 4)


def test_primary_config_sets_sweep_job_name_and_output_directory(tmp_path):
    lines = [
        "defaults: [_self_, {override hydra/job_logging: disabled}]",
        "hydra:",
        "  mode: MULTIRUN",
        "  job: {name: mine}",
        "  sweep: {dir: 'multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}'}",
        "  sweeper: {params: {seed: '3,4'}}",
        "label: ${hydra:job.name}",
    ]
    (tmp_path / "study.yaml").write_text("\n".join(lines))
    run_config = ParsedArguments(["model=sim"], config_dir=tmp_path, config_name="study").run_config
    assert [(job.label, job.seed) for job in run_config.jobs] == [("mine", 3), ("mine", 4)]
    assert run_config.output_directory.parts[0] == "multirun"
    assert [job.seed for job in build_jobs("seed=7", config_dir=tmp_path, config_name="study")] == [7]


def test_experiment_selected_by_primary_config_runs_all_jobs(tmp_path):
    (tmp_path / "study.yaml").write_text("defaults: [{experiment: strategies}]")
    chosen = ParsedArguments([], config_dir=tmp_path, config_name="study").job_configs
    assert len(chosen) > 1 and chosen == ParsedArguments(["experiment=strategies"]).job_configs


def test_tilde_deletes_a_setting():
    assert build_jobs("seed=3 ~seed ~offset ~dry_run ~budget")[0].seed == 0
    (job,) = build_jobs(
        "budget.nodes=5 ~budget.nodes ~limit ~evaluator ~strategy.beam_width ~experiment ~hydra/launcher"
    )
    assert (job.budget.nodes, len(job.examples), job.strategy.beam_width) == (None, 100, BFS().beam_width)


def test_hydra_directories_set_out_and_now_is_constant_across_jobs(tmp_path):
    def get_output_directory(*overrides, **options):
        return str(ParsedArguments(["model=sim", *overrides], **options).run_config.output_directory)

    both = ["hydra.run.dir=one", "hydra.sweep.dir=many"]
    assert [
        get_output_directory(*both),
        get_output_directory(*both, multirun=True),
        get_output_directory(*both, "out=mine"),
    ] == ["one", "many", "mine"]
    stamped = get_output_directory("strategy=io,cot", "hydra.sweep.dir=${hydra:job.name}/${now:%Y_%f}")
    assert re.fullmatch(rf"tot_bench/{datetime.now():%Y}_\d{{6}}", stamped)
    (tmp_path / "study.yaml").write_text("hydra: {run: {dir: 'runs/${task.name}'}}")
    assert get_output_directory(config_dir=tmp_path, config_name="study") == "runs/game24"


def test_help_lists_subcommands(capsys, tmp_path, monkeypatch):
    for arguments in (["--help"], ["report", "--help"], ["check", "--help"], ["examples", "--help"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    printed = capsys.readouterr().out
    assert all(f"tot-bench {name} " in printed for name in ("report", "check", "examples")) and "--reply" in printed
    monkeypatch.chdir(tmp_path)
    assert main(["examples"]) == 0 and (tmp_path / "examples/README.md").exists()
