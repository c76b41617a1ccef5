"""Header values, and strings in the format of a key, reach no output file."""

import json

import pandas as pd
import pytest
from commands import get_server_overrides, run_cli
from loopback import Loopback

from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.redaction import flatten_settings, format_command_line, format_python_call

KEYS = [
    "sk-" + "or-v1-" + "0a1b" * 8,
    "hf_" + "aBcD" * 8,
    "AIza" + "Sy-x" * 9,
    "eyJ" + "hbGciOiJ9.cGF5bG9hZA.c2ln",
    "aB3d" * 8,
    "0a1b" * 8,
    "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f",
]


def serialize_record(*overrides):
    return json.dumps(
        [format_command_line(overrides), ParsedArguments(["model=vllm", *overrides]).run_config.job_records]
    )


@pytest.mark.parametrize(
    "override",
    [
        "model.extra_body.headers={X-Auth:987654}",
        "model.extra_body.headers={A:'}',X-Auth:'a, 987654'}",
        "model.extra_body.headers.X-Auth=a,987654",
        "+model.extra_body={top_k:3, extra_headers: {X-Auth: pw987654}}",
        "model.extra_body.headers=['X-Auth: 987654']",
        "model.extra_body.tools=[{headers:{X-Auth:pw987654}}]",
        "model.extra_body.sources=[{authentication:{key:pw987654}}]",
        "model.extra_body.api_key=987654",
        "model.extra_body={x_auth:pw987654}",
        "model.extra_body.auth=pw987654",
        f"model.base_url=http://localhost/{'aB3d' * 6}987654/v1",
        "model.extra_body.header.X-Route=pw987654",
        f"model.extra_body.user=987654{'a' * 34}",
        "model.base_url='http://localhost/v1?key=pw987654'",
        "model.base_url=http://pw987654@localhost/v1",
        "model.extra_body.proxy=http://ada:987654@localhost",
        "model.extra_body.auth='Bearer pw987654'",
    ],
)
def test_a_secret_is_redacted_in_each_override_syntax(override):
    assert "987654" not in serialize_record(override)


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_redacted_under_any_name(key):
    assert key not in serialize_record(f"model.extra_body.user={key}", f"label={key}")
    assert key not in format_python_call("run", [f"label={key}"], {"model__extra_body": {"user": [key]}})


def test_an_interpolated_environment_secret_is_redacted(monkeypatch):
    monkeypatch.setenv("PROXY_TOKEN", "plain-words")
    assert "plain-words" not in serialize_record("model.extra_body.user=${oc.env:PROXY_TOKEN}")


def test_settings_after_headers_stay_in_the_recorded_command():
    command_line = format_command_line(["model.extra_body={headers:{A:pw987654},top_k:5}"])
    assert "987654" not in command_line and ",top_k:5}" in command_line
    assert "987654" not in format_command_line(["model.extra_body.headers={A:b},{A:pw987654}"])


def test_header_values_in_a_python_call_are_redacted():
    keywords = {"model__extra_body": {"headers": {"X-Auth": "a"}, "top_k": 3}, "judge__extra_body__headers__X": "b"}
    expected = "tot_bench.run(model__extra_body={'headers': ***, 'top_k': 3}, judge__extra_body__headers__X=***)"
    assert format_python_call("run", [], keywords) == expected


@pytest.mark.parametrize(
    "text",
    [
        "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8",
        "ft:gpt-4.1-mini-2025-04-14:org::BTz2REMH",
        "hf_models/key-value-retrieval.csv",
        "accounts/x/models/Llama3p1Nemotron70BInstructHF",
        "sk-gpt-7b-instruct",
        "0a1b" * 10,
        f"/models/snapshots/{'0a1b' * 16}/model.gguf",
        "Name the key: C major or A minor. Ignore the headers: they are noise.",
    ],
)
def test_names_revisions_paths_and_prose_are_not_redacted(text):
    assert dict(flatten_settings("model.name", text)) == {"model.name": text}


def test_a_task_setting_named_header_is_not_redacted():
    assert dict(flatten_settings("task.header", "Solve this")) == {"task.header": "Solve this"}


def test_jobs_with_different_header_values_remain_distinct():
    jobs = ParsedArguments(["model=vllm", "model.extra_body.headers.X-Route=large,small"]).run_config.jobs
    assert len({job.columns["config"] for job in jobs}) == 2


def test_no_output_file_contains_a_header_value(tmp_path, capsys):
    with Loopback(lambda prompt, rng: "Answer: 1 + 1") as server:
        overrides = [
            *get_server_overrides(server),
            "strategy=io",
            "limit=1",
            "model.extra_body.headers={X-Auth:pw987654}",
        ]
        run_cli(tmp_path / "out", *overrides)
    assert server.bodies[0]["headers"] == {"X-Auth": "pw987654"}
    assert "pw987654" not in "".join(capsys.readouterr())
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        content = pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes()
        assert b"pw987654" not in content, path
