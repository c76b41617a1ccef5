"""Refuses a sweep of a sampling setting that the provider ignores: its jobs would differ only by sampling noise."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tot_bench.core import Backend, UserError
from tot_bench.models.openai import OpenAI

from .jobs import Job
from .redaction import compute_hash


def find_swept_backends(jobs: Sequence[Job], setting: str) -> Iterator[tuple[str, Backend]]:
    """Yield the role and backend wherever jobs that are otherwise equal differ in that role's `setting`."""
    if len({getattr(backend, setting) for job in jobs for backend in job.backends}) < 2:
        return
    groups: defaultdict[tuple[str, str], list[Backend]] = defaultdict(list)
    for job in jobs:
        columns = {name: value for name, value in job.columns.items() if name not in ("config", "label", "seed")}
        key = compute_hash({name: value for name, value in columns.items() if not name.endswith(f".{setting}")})
        for role, backend in job.backends_by_role.items():
            groups[key, role].append(backend)
    for (_, role), backends in groups.items():
        if len({getattr(backend, setting) for backend in backends}) > 1:
            yield from ((role, backend) for backend in backends)


def check_ignored_settings(jobs: Sequence[Job]) -> list[str]:
    """Raise `UserError` if `jobs` sweep a setting that is known to be ignored. Return a notice for each other one."""
    backends = {
        id(backend): backend for job in jobs for backend in job.backends if isinstance(backend, OpenAI)
    }.values()
    ignored = [(backend.label, *item) for backend in backends for item in backend.get_ignored_settings().items()]
    for setting in sorted({setting for _, setting, _ in ignored}):
        for role, backend in find_swept_backends(jobs, setting):
            if isinstance(backend, OpenAI) and (condition := backend.get_ignored_settings().get(setting)):
                raise UserError(
                    f"Cannot sweep {role}.{setting}: {backend.label} ignores it {condition}. Give it one value."
                )
    return [f"{label} ignores {setting} {condition}" for label, setting, condition in ignored]
