"""A text setting keeps its source text, even where that parses as a number or a boolean."""

import pytest
from commands import run_without_report

from tot_bench.core import UserError
from tot_bench.runner.invocation import ParsedArguments

TEXTS = ["2025_01_10", "1.10", "1.1", "1e5", "+3", "-0", ".5", "True", "inf", "007"]


def resolve_jobs(*overrides, **options):
    return ParsedArguments(["model=vllm", *overrides], **options).job_configs


@pytest.mark.parametrize("template", ["{}", "choice({})"])
@pytest.mark.parametrize("quote", ["", "'"])
def test_each_value_of_a_sweep_keeps_its_source_text(template, quote):
    values = template.format(",".join(f"{quote}{text}{quote}" for text in TEXTS))
    assert [job["model"]["name"] for job in resolve_jobs(f"model.name={values}")] == TEXTS


def test_the_type_of_the_setting_decides_how_a_literal_is_converted():
    overrides = "label=1.10 out=2025_01_10 task=qa task.group_by=[1.10,2_0] judge.name=1e3 model.temperature=1.10"
    (job,) = resolve_jobs(*overrides.split(), "limit=1_0", "task.verify=False", "model.extra_body={a:1.10,b:[true]}")
    assert (job["label"], job["out"], job["judge"]["name"]) == ("1.10", "2025_01_10", "1e3")
    assert job["task"]["group_by"] == ["1.10", "2_0"]
    assert (job["model"]["temperature"], job["limit"], job["task"]["verify"]) == (1.1, 10, False)
    assert job["model"]["extra_body"] == {"a": 1.1, "b": [True]}


def test_results_record_the_source_text(tmp_path):
    assert list(run_without_report(tmp_path / "out", "model=sim", "strategy=io", "limit=1", "label=1.10")["label"]) == [
        "1.10"
    ]


def test_interpolation_copies_the_source_text():
    assert resolve_jobs("model.name=1.10", "label=v${model.name}")[0]["label"] == "v1.10"


def test_a_computed_number_is_accepted_for_a_text_setting():
    jobs = ParsedArguments(["model=sim", "seed=range(3,5)", "label=${seed}"]).run_config.jobs
    assert [job.label for job in jobs] == ["3", "4"]


def test_an_experiment_keeps_the_source_text(tmp_path):
    (tmp_path / "study.yaml").write_text("sweep: [model.name=1.10]\nhydra: {sweeper: {params: {label: '1.0,1.00'}}}")
    jobs = resolve_jobs(config_dir=tmp_path, config_name="study")
    assert [(job["model"]["name"], job["label"]) for job in jobs] == [("1.10", "1.0"), ("1.10", "1.00")]


@pytest.mark.parametrize(
    "text", ["label: 1.10", "out: 2025_01_10", "hydra: {sweeper: {params: {model.name: 2025_01_10}}}"]
)
def test_an_unquoted_yaml_number_is_rejected_for_a_text_setting(text, tmp_path):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(UserError, match=r"is text, but YAML parsed its value as .* Put the value in quotes"):
        resolve_jobs(config_dir=tmp_path, config_name="study")
