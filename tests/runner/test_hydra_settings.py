"""Every `hydra.*` setting takes effect or is rejected."""

import re

import pytest
from hydra import compose, initialize_config_dir

import tot_bench
from tot_bench.core import UserError
from tot_bench.runner.invocation import ParsedArguments


def load_run_config(config_dir, text, *overrides):
    (config_dir / "study.yaml").write_text(text)
    return ParsedArguments(["model=sim", *overrides], config_dir=config_dir, config_name="study").run_config


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("defaults: [{override hydra/job_logging: stdout}]", "hydra/job_logging"),
        ("hydra: {sweeper: {max_batch_size: 2}}", "hydra.sweeper.max_batch_size"),
        ("hydra: {sweeper: {_target_: my.Sweeper}}", "hydra.sweeper._target_"),
        ("hydra: {launcher: {_target_: my.Launcher}}", "hydra.launcher._target_"),
        ("hydra: {sweep: {subdir: x}}", "hydra.sweep.subdir"),
        ("hydra: {job: {chdir: true}}", "hydra.job.chdir"),
        ("hydra: {job: {env_set: {CUDA_VISIBLE_DEVICES: '1'}}}", "hydra.job.env_set.CUDA_VISIBLE_DEVICES"),
        ("hydra: {callbacks: {log: {_target_: my.Callback}}}", "hydra.callbacks.log._target_"),
        ("hydra: {job_logging: {root: {level: DEBUG}}}", "hydra.job_logging.root.level"),
        ("hydra: {searchpath: ['file://other']}", "In 'study': Overriding hydra.searchpath"),
        ("hydra: {verbose: true}", "hydra.verbose"),
        ("hydra: {mode: RUN}", "hydra.mode"),
    ],
)
def test_an_unsupported_setting_in_a_config_file_is_rejected(text, key, tmp_path):
    with pytest.raises(UserError, match=f"^{re.escape(key)}"):
        load_run_config(tmp_path, text, "seed=0,1")


def test_an_unsupported_setting_in_an_experiment_is_rejected(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nhydra: {verbose: true}")
    with pytest.raises(UserError, match=r"hydra\.verbose does not apply"):
        load_run_config(tmp_path, "", "experiment=mine")


@pytest.mark.parametrize("override", ["hydra.sweeper.max_batch_size=2", "+hydra.launcher.partition=gpu"])
def test_an_unsupported_override_is_rejected(override, tmp_path):
    with pytest.raises(UserError, match=r"max_batch_size needs a sweeper|partition needs a launcher"):
        load_run_config(tmp_path, "", override)


def test_a_calling_hydra_app_keeps_its_own_state(tmp_path):
    (tmp_path / "app.yaml").write_text("width: 3")
    with initialize_config_dir(str(tmp_path), job_name="my.app", version_base="1.2"):
        assert ParsedArguments(["model=sim", "label=${hydra:job.name}"]).job_configs[0]["label"] == "tot_bench"
        config = compose("app", return_hydra_config=True)
    assert (config.width, config.hydra.job.name, config.hydra.runtime.version_base) == (3, "my.app", "1.2")


def test_solve_rejects_a_launcher():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    with pytest.raises(UserError, match="hydra/launcher does not apply"):
        tot_bench.solve("4 5 6 10", "hydra/launcher=submitit_local", task="game24", model="sim")


def test_settings_that_match_the_runners_behaviour_are_accepted(tmp_path):
    text = "defaults: [{override hydra/hydra_logging: none}, _self_]\nhydra: {job: {chdir: false}, output_subdir: null}"
    assert len(load_run_config(tmp_path, text).jobs) == 1
