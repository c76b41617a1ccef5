"""The stored format of a results directory: table schemas, the manifest, config hashes and migrations.

docs/results.md documents each column.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tot_bench.core import UserError

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
COMMIT_DIRECTORY_NAME = ".moving-in"  # stages a run's files while they replace the previous ones, manifest last

# Per-episode counts of each type of failed completion.
COMPLETION_FAILURE_COLUMNS = ("parse_failures", "truncations", "empty_replies", "filtered", "unanswered")

EPISODE_METRIC_COLUMNS = (
    "tree_size",
    "tree_depth",
    "branching_factor",
    "diversity",
    "path_entropy",
    "partition_function",
    "free_energy",
    "answer_entropy",
    "confidence",
)
NODE_METRIC_COLUMNS = (
    "path_probability",
    "energy",
    "boltzmann_weight",
    "information_gain",
    "expected_information_gain",
)

_USAGE_COLUMNS = {
    "requests": "int64",
    "completions": "int64",
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "cost_usd": "double",
}

AUTOTTS_ACTIVE_PARAMETERS = {"Qwen3-0.6B": 0.6e9, "Qwen3-1.7B": 1.7e9, "Qwen3-4B": 4.0e9, "Qwen3-8B": 8.2e9}

GROUP_PREFIX = "group_"  # prefix of the columns that hold an example's `task.group_by` values

# The table also has the job's settings, the example's groups and the task's metrics.
EPISODE_SCHEMA = {
    "episode": "int64",
    "job": "int64",
    "example_id": "string",
    "question": "string",
    "answer": "string",
    "reference": "string",
    "score": "double",
    "solved": "bool",
    "oracle_score": "double",
    "oracle_solved": "bool",
    "mean_sample_score": "double",
    "mean_sample_solved": "double",
    "chance_score": "double",
    "nodes_visited": "int64",
    "thoughts_proposed": "int64",
    "nodes_expanded": "int64",
    "rounds": "int64",
    **_USAGE_COLUMNS,
    "flops": "double",
    "sequential_tokens": "double",
    "latency_seconds": "double",
    "reasoning_tokens": "int64",
    "cached_tokens": "int64",
    "reread_tokens": "int64",
    "cancelled_samples": "int64",
    "billed_usd": "double",
    **{f"{role}_{name}": kind for role in ("evaluator", "scorer", "judge") for name, kind in _USAGE_COLUMNS.items()},
    **dict.fromkeys([*COMPLETION_FAILURE_COLUMNS, "illegal_steps", "judge_failures"], "int64"),
    "stop_reason": "string",
    "error": "string",
    **dict.fromkeys(EPISODE_METRIC_COLUMNS, "double"),
}

NODE_SCHEMA = {
    "episode": "int64",
    "node": "int32",
    "parents": "list<int32>",
    "operation": "string",
    "model": "string",
    "depth": "int32",
    "thought": "string",
    "drawing": "string",
    "answer": "string",
    "answer_group": "string",
    "proposer_confidence": "double",
    "completion_index": "int32",
    "vote_weight": "double",
    "score": "double",
    "raw_score": "double",
    "verdicts": "int32",
    "visit": "int32",
    "finished": "bool",
    "expanded": "bool",
    "pruned": "bool",
    "repeat": "bool",
    "rejected": "int32",
    "truncated": "int32",
    "submitted": "bool",
    "calls": "list<int32>",
    "tokens": "int64",
    "seconds": "double",
    "spent_completions": "int64",
    "spent_completion_tokens": "int64",
    "spent_tokens": "int64",
    "spent_usd": "double",
    "spent_flops": "double",
    "spent_sequential_tokens": "double",
    "spent_latency_seconds": "double",
    "leader": "int32",
    # The columns from here to the tree metrics are computed from the reference answer, after the search.
    "leader_score": "double",
    "leader_solved": "bool",
    "oracle_score": "double",
    "oracle_solved": "bool",
    "solvable": "bool",
    "good_moves": "int32",
    "dead_step": "int32",
    **dict.fromkeys(NODE_METRIC_COLUMNS, "double"),
}

CALL_SCHEMA = {
    "episode": "int64",
    "call": "int32",
    "role": "string",
    "kind": "string",
    "prompt": "string",
    "prompt_tokens": "int32",
    "first_draw": "int32",
    "replies": "list<string>",
    "reasoning": "list<string>",
    "tokens": "list<int32>",
    "seconds": "list<double>",
    "finishes": "list<string>",
}


JobRecord = Mapping[str, Any]  # an entry of a manifest's `jobs`

# Every other key of a job record is also an episode column.
MANIFEST_ONLY_KEYS = ("job", "examples", "limit", "changed", "legacy_configs")

_UNHASHED_KEYS = {*MANIFEST_ONLY_KEYS, "config", "label", "seed", "anytime", "perfect_verifier", "task.group_by"}
_OBSERVED_SUFFIXES = ("_hash", ".served_model")  # columns that are observed, not configured
_CACHE_AS = re.compile(r"""\bmodel\.cache_as=([^\s,'"]+)(?:[\s'"]|$)""")
_PATH_SETTING = re.compile(r"task\.(data|shots_data|prompts(\..*)?)")


def read_manifest(directory: Path) -> dict[str, Any]:
    if not directory.is_dir():
        raise UserError(f"The results directory {directory} does not exist.")
    try:
        manifest = dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
        version = int(manifest["format_version"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        subdirectory = next((path.parent for path in sorted(directory.glob("*/episodes.parquet"))), None)
        hint = f" Did you mean {subdirectory}?" if subdirectory else " Pass the out directory of a run."
        raise UserError(f"{directory} is not a results directory: it has no valid manifest.json.{hint}") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{directory} has format {version}; this release reads {FORMAT_VERSION}. Upgrade tot-bench.")
    return manifest


def is_path_setting(name: str) -> bool:
    """Return whether the setting is only a file path. `data_hash` and `prompts_hash` identify the file's content."""
    return bool(_PATH_SETTING.fullmatch(name))


def redact_home_directory(text: str) -> str:
    home = str(Path.home())
    if len(home) < 2 or home not in text:
        return text
    return re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w.-])", "~", text)


def remove_aliased_urls(job: JobRecord) -> dict[str, Any]:
    """Remove the `base_url` of each model that has a `cache_as`, which identifies its server instead."""
    aliased = {name.removesuffix("cache_as") + "base_url" for name in job if name.endswith(".cache_as")}
    return {name: value for name, value in job.items() if name not in aliased}


def recover_cache_as(manifest: Mapping[str, Any]) -> list[JobRecord]:
    """Return the manifest's jobs, with `cache_as` recovered from its commands if they all agree.

    Release 0.2.0 recorded `cache_as` only in the command line.
    """
    commands = [manifest.get("command") or "", *manifest.get("earlier_commands", ())]
    values = {match[1] if (match := _CACHE_AS.search(command)) else None for command in commands}
    if len(values) > 1 or None in values:
        return list(manifest["jobs"])
    (cache_as,) = values
    jobs: list[JobRecord] = []
    for job in manifest["jobs"]:
        names = [name for name, url in job.items() if name.endswith(".base_url") and url == job.get("model.base_url")]
        jobs.append(job | {name.removesuffix("base_url") + "cache_as": cache_as for name in names})
    return jobs


def compute_config_hash(job: JobRecord) -> str:
    """Compute a hash that is equal for jobs that differ only in seed, label, limit and file paths."""
    settings = {name: value for name, value in job.items() if not is_path_setting(name)}
    has_own_hash = any(name.startswith("model.") and name.endswith("_hash") for name in job)
    if job["source"] == "replayed" and not has_own_hash:  # data_hash excludes the file's recorded completions
        settings["task.data"] = job.get("task.data")
    return _hash_settings(settings)


def compute_settings_hash(job: JobRecord) -> str:
    """Compute a hash that is equal for jobs with the same settings, even if their files or served models changed."""
    return _hash_settings({name: value for name, value in job.items() if not name.endswith(_OBSERVED_SUFFIXES)})


def migrate_job_records(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Add the settings that the job records of earlier releases lack, and update their config hashes.

    Records of release 0.1.0 take the defaults seen in later records. Records of release 0.2.0 take `cache_as` and the
    served model from the record that lists them in `legacy_configs`.
    """
    successors = {config: job for job in jobs for config in job.get("legacy_configs", ())}
    defaults: defaultdict[tuple[Any, ...], dict[str, Any]] = defaultdict(dict)
    for job in jobs:
        if is_from_first_release(job):
            continue
        for name, value in job.items():
            if "." in name and name not in job["changed"] and not name.endswith((".source_hash", ".served_model")):
                defaults[_get_defaults_key(job, name.partition(".")[0])][name] = value

    def add_defaults(job: JobRecord) -> JobRecord:
        settings = dict(job)
        for component in dict.fromkeys(name.partition(".")[0] for name in job if "." in name):
            for name, value in defaults[_get_defaults_key(job, component)].items():
                settings.setdefault(name, value)
        return settings | {"config": compute_config_hash(settings)}

    def update_identity(job: JobRecord) -> JobRecord:
        if (stable := remove_aliased_urls(job)) != job:
            job = stable | {"config": compute_config_hash(stable)}
        if successor := successors.get(job.get("config")):
            identity = [name for name in successor if name.endswith((".cache_as", ".served_model"))]
            return remove_aliased_urls({**job, **{name: successor[name] for name in ["config", *identity]}})
        return job

    return [update_identity(add_defaults(job) if is_from_first_release(job) else job) for job in jobs]


def is_from_first_release(job: JobRecord) -> bool:
    return "changed" not in job


def _get_defaults_key(job: JobRecord, component: str) -> tuple[Any, ...]:
    """Return the values that determine the defaults of the component's settings."""
    return job["task"], component, job.get(component)


def _hash_settings(settings: Mapping[str, Any]) -> str:
    hashed = {name: value for name, value in settings.items() if value is not None and name not in _UNHASHED_KEYS}
    if "budget.flops" not in hashed:  # a model's size then changes no search
        hashed = {name: value for name, value in hashed.items() if not name.endswith(".active_parameters")}
    redacted = {
        name: redact_home_directory(value) if isinstance(value, str) else value for name, value in hashed.items()
    }
    return hashlib.sha256(json.dumps(redacted, sort_keys=True).encode()).hexdigest()[:16]
