"""Describe how each run was made: its commands, the settings of each job, its models and library versions."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tot_bench.results.loader import ROLES, format_setting_value, get_model_display_name, redact_all_home_directories
from tot_bench.results.schema import JobRecord

_COMPONENTS = ("task", "strategy", "model")


def build_provenance(directory: Path, manifest: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Return the template context of one run. `names` maps each config hash to its display name.

    Release 0.1.0 stored no command or overrides, and release 0.2.0 no `limit`.
    """
    jobs = manifest["jobs"]
    overridden = {name for job in jobs for name in job.get("changed", ())}
    jobs_by_row: dict[tuple[Any, ...], list[JobRecord]] = {}  # the jobs of a row differ only in seed
    for job in jobs:
        jobs_by_row.setdefault((job["config"], job.get("label"), job.get("limit"), job["examples"]), []).append(job)
    return {
        "directory": directory.resolve().name,
        "written": manifest["written"][:16].replace("T", " ") + " UTC",
        "command": redact_all_home_directories(manifest.get("command") or ""),
        "earlier_commands": list(map(redact_all_home_directories, filter(None, manifest.get("earlier_commands", ())))),
        "jobs": [_describe_jobs(row, overridden, names) for row in jobs_by_row.values()],
        "models": list(dict.fromkeys(_describe_model(job, role) for job in jobs for role in _list_roles(job))),
        "versions": [f"{name} {version}" for name, version in manifest["versions"].items() if version],
    }


def _describe_jobs(jobs: Sequence[JobRecord], overridden: set[str], names: Mapping[str, str]) -> dict[str, Any]:
    """Describe jobs that differ only in seed. A setting that any job overrides is listed even at its default."""
    job = jobs[0]
    settings = {name: job[name] for name in job if "." in name or name in ROLES} | {"task.verify": job["verify"]}
    seeds = "seed=" + ",".join(dict.fromkeys(str(other["seed"]) for other in jobs))
    limit = _format_settings(job, ["limit"] if "limit" in job else [])
    overrides = _format_settings(settings, sorted(overridden.intersection(settings).difference(_COMPONENTS)))
    return {
        "name": names.get(job["config"], job["strategy"]),
        "example_count": job["examples"],
        "overrides": [*_format_settings(job, _COMPONENTS), seeds, *limit, *overrides],
        "settings": _format_settings(settings, sorted(settings)),
    }


def _format_settings(settings: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    return [f"{name}={format_setting_value(settings[name])}" for name in names]


def _list_roles(job: JobRecord) -> list[str]:
    """Return the keys of `job` that name a model: a role, or `models.NAME`."""
    named = [name for name in job if name.startswith("models.") and name.count(".") == 1]
    return [role for role in (*ROLES, *named) if job.get(role)]


def _describe_model(job: JobRecord, role: str) -> str:
    name = format_setting_value(get_model_display_name(job[role]) or "the simulator")
    return name if role == "model" else f"{name} as {role.removeprefix('models.')}"
