"""Jobs (one task, strategy, model and seed over a list of examples) and the run that contains them."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt

from tot_bench.core import Backend, Budget, Example, OfflineBackend, Scorer, Settings, Strategy, Task, UserError
from tot_bench.models.function import hash_user_code
from tot_bench.models.pool import group_by_question
from tot_bench.results.schema import compute_config_hash, redact_home_directory, remove_aliased_urls

from .redaction import compute_hash, flatten_settings, redact_keys
from .self_check import MAX_LISTED_ROWS, SelfCheck, format_rows, run_self_check

logger = logging.getLogger(__name__)

ROLE_COLUMNS = ("evaluator", "judge", "scorer")

# An index in `RunConfig.backends`, with the `served_model` and `is_legacy` of its `ModelCache`.
ServedModel = tuple[int, str | None, bool]

_DirectoryPath = Annotated[Path, BeforeValidator(lambda name: str(name) if type(name) is int else name)]  # out=20240131


def _parse_shuffle(value: object) -> object:
    if isinstance(value, bool):
        return 0 if value else None
    return value


class RunOptions(Settings):
    """Settings of the whole run."""

    max_usd: NonNegativeFloat | None
    max_total_tokens: PositiveInt | None
    dry_run: bool
    report: bool
    minimize: str | None
    shards: PositiveInt | None
    out: _DirectoryPath | None
    cache_dir: _DirectoryPath | None


class JobOptions(Settings):
    """Settings that a sweep may vary."""

    seed: NonNegativeInt
    limit: PositiveInt | None
    offset: NonNegativeInt
    shuffle: Annotated[NonNegativeInt | None, BeforeValidator(_parse_shuffle)]
    label: Annotated[str, AfterValidator(redact_keys)] | None
    question: str | None
    example: str | None
    budget: Budget


@dataclass(frozen=True)
class Dataset:
    """A task with its examples, loaded once for all the jobs that share them. A job takes the first `limit`."""

    task: Task
    examples: Sequence[Example]
    is_single_example: bool = False  # selected by `question` or `example`
    offset: int = 0
    shuffle: int | None = None
    self_check: SelfCheck | None = None  # of all the task's examples; None for a single example

    @cached_property
    def hashes(self) -> dict[str, str]:
        templates = self.task.templates
        prompts: list[object] = [templates.sources, templates.instructions, templates.constants]
        fewshot_examples = [example.problem.fewshot_examples for example in self.examples]
        if templates.system or any(fewshot_examples):
            prompts += [templates.system, fewshot_examples]
        data = [(example.id, example.problem.statement, example.key) for example in self.examples]
        return {"data_hash": compute_hash(data), "prompts_hash": compute_hash(prompts)}

    @property
    def settings(self) -> dict[str, int | str]:
        """Return the subset settings that are set. Results of different subsets are never pooled."""
        settings: dict[str, int | str | None] = {
            "examples.offset": self.offset or None,
            "examples.shuffle": self.shuffle,
            "examples.only": self.examples[0].id if self.is_single_example else None,
        }
        return {name: value for name, value in settings.items() if value is not None}


def load_dataset(task: Task, options: JobOptions) -> Dataset:
    if options.question is not None and not options.question.strip():
        raise UserError(f"question must not be empty, got {options.question!r}.")
    examples = list(task.examples()) if options.question is None else [task.pose(options.question)]
    if not examples:
        raise UserError(f"task={task.name} has no examples.")
    if len({example.id for example in examples}) < len(examples):
        raise UserError(f"task={task.name} has two examples with the same id. Example ids must be unique.")
    if options.example is not None:
        return Dataset(task, [_find_example(task, examples, options.example)], is_single_example=True)
    if options.question is not None:
        return Dataset(task, examples, is_single_example=True)
    examples = [group[0] for group in group_by_question(task, examples)]
    if options.offset >= len(examples):
        raise UserError(f"offset={options.offset} skips all {len(examples):,} examples of task={task.name}.")
    self_check = run_self_check(task, examples)
    if options.shuffle is not None:
        # Hashing the id makes the order independent of the Python version and of the order of rows.
        examples.sort(key=lambda example: compute_hash([options.shuffle, example.id]))
    return Dataset(
        task, examples[options.offset :], offset=options.offset, shuffle=options.shuffle, self_check=self_check
    )


def _find_example(task: Task, examples: Sequence[Example], name: str) -> Example:
    by_name = {str(index): example for index, example in enumerate(examples, 1)}
    by_name |= {example.id: example for example in examples}
    if name not in by_name:
        raise UserError(
            f"task={task.name} has no example '{name}'. "
            f"Set example to an id, such as '{examples[0].id}', or a position from 1 to {len(examples):,}."
        )
    return by_name[name]


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    strategy: Strategy
    model: Backend
    evaluator: Backend
    judge: Backend
    scorer: Scorer | None
    budget: Budget
    seed: int
    limit: int | None
    label: str | None
    choices: Mapping[str, str | None]
    derived_settings: frozenset[str] = frozenset()  # filled in from the data by a backend or scorer
    excluded_ids: frozenset[str] = frozenset()  # of the examples that fail the self-check
    models: Mapping[str, Backend] = field(default_factory=dict)  # `models.NAME`, by name

    @property
    def task(self) -> Task:
        return self.dataset.task

    @cached_property
    def examples(self) -> Sequence[Example]:
        return [example for example in self.dataset.examples[: self.limit] if example.id not in self.excluded_ids]

    @property
    def chance_score(self) -> float | None:
        return self.dataset.self_check.chance_score if self.dataset.self_check else None

    @cached_property
    def named_roles(self) -> dict[str, Backend]:
        return {f"models.{name}": backend for name, backend in self.models.items()}

    @cached_property
    def backends_by_role(self) -> dict[str, Backend]:
        """Return the backend of each role that the job uses."""
        roles = {"model": self.model, "evaluator": self.evaluator, **self.named_roles}
        if self.task.needs_judge:
            roles["judge"] = self.judge
        if self.scorer:
            roles["scorer"] = self.scorer.backend(self.evaluator)
        return roles

    @property
    def backends(self) -> list[Backend]:
        return list(self.backends_by_role.values())

    @cached_property
    def active_parameters(self) -> dict[str, int | None]:
        """Return the size of each model of the search, by role, or None where it is unknown."""
        backends = {role: backend for role, backend in self.backends_by_role.items() if role != "judge"}
        counts = {role: backend.get_active_parameters() for role, backend in backends.items()}
        if self.scorer and self.scorer.active_parameters is not None:
            counts["scorer"] = self.scorer.active_parameters
        return {role: None if count is None else round(count) for role, count in counts.items()}

    def check_backends(self, check: Callable[[Backend], None]) -> None:
        """Validate each backend with `check`, replacing `model.*` in error messages with the name of its role."""
        if self.scorer:
            self.scorer.check(self.model, self.evaluator)
        for role, backend in self.backends_by_role.items():
            is_replaced = role == "evaluator" and self.scorer is not None
            if isinstance(backend, OfflineBackend) and not is_replaced:
                backend.check_role(role, self.task, self.strategy)
            try:
                check(backend)
            except UserError as error:
                raise UserError(re.sub(r"\bmodel(?=\.\w|=)", role, str(error))) from error
        if self.budget.flops and (unknown := [role for role, size in self.active_parameters.items() if size is None]):
            raise UserError(
                f"budget.flops={self.budget.flops:g} needs the size of every model, but that of {unknown[0]} is "
                f"unknown. Set {unknown[0]}.active_parameters, such as 3.3e9."
            )

    @cached_property
    def components(self) -> dict[str, Settings]:
        """Return the job's settings objects by name, without the roles that use the main model."""
        roles = {"evaluator": self.evaluator, "judge": self.judge, "scorer": self.scorer}
        others = {name: component for name, component in roles.items() if component and component != self.model}
        others |= self.named_roles
        return {"task": self.task, "strategy": self.strategy, "model": self.model, "budget": self.budget, **others}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return every setting that can change a result, by dotted name."""
        settings = dict(pair for item in self.components.items() for pair in flatten_settings(*item))
        del settings["task.name"], settings["task.verify"]  # they have columns of their own
        nested = {key: name for key, name in self.choices.items() if "." in key}
        labels = {name: getattr(self, name).label for name in ROLE_COLUMNS if name in self.components}
        labels |= {role: backend.label for role, backend in self.named_roles.items()}
        if len(self.models) > 1:  # a strategy may depend on their order
            settings["models"] = ",".join(self.models)
        roles = {name: redact_home_directory(redact_keys(label)) for name, label in labels.items()}
        for name, component in self.components.items():
            if cache_as := getattr(component, "cache_as", None):
                settings |= flatten_settings(f"{name}.cache_as", cache_as)
        return remove_aliased_urls(settings) | self.dataset.settings | nested | roles

    @cached_property
    def source_hashes(self) -> dict[str, str]:
        """Return the source hash of each user-defined task, strategy or scorer."""
        names = [name for name in self.components if name in ("task", "strategy", "scorer")]
        return {f"{name}.source_hash": digest for name in names if (digest := hash_user_code(self.components[name]))}

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Return the columns that all of the job's episodes share."""
        columns = {
            "task": self.task.name,
            "strategy": self.choices["strategy"],
            "model": redact_home_directory(redact_keys(self.model.label)),
            "source": next((backend.source for backend in self.backends if backend.source != "live"), "live"),
            "verify": self.task.verify,
            "perfect_verifier": self.task.verify and self.task.perfect_verifier,
            "constrained": self.model.uses_constraints,
            "anytime": self.strategy.anytime and not getattr(self.task, "tools", None),  # a budget limits tool calls
            **self.settings,
            **self.source_hashes,
            **self.dataset.hashes,
        }
        return {"config": compute_config_hash(columns), "label": self.label, "seed": self.seed, **columns}

    @property
    def legacy_config(self) -> str:
        """Return the `config` hash of release 0.2.0, which used `base_url` even if `cache_as` was set."""
        urls = {
            f"{name}.base_url": component.base_url
            for name, component in self.components.items()
            if hasattr(component, "base_url")
        }
        columns = {name: value for name, value in self.columns.items() if ".cache_as" not in name}
        return compute_config_hash(columns | urls)


@dataclass(frozen=True)
class RunConfig:
    jobs: Sequence[Job]
    options: RunOptions
    command_line: str = ""  # the redacted command line or Python call
    is_trial: bool = False  # one of a sweeper's runs into one output directory
    search_space_jobs: Sequence[Job] = ()  # for a trial, the corners of the sweeper's search space
    get_changed_settings: Callable[[Job], dict[str, Any]] = field(default=lambda job: {}, compare=False)

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that is equal for runs that compute the same results."""
        return compute_hash([(job.columns, len(job.examples)) for job in self.jobs])

    @property
    def output_directory(self) -> Path:
        if self.options.out:
            return self.options.out.expanduser()
        choices = self.jobs[0].choices
        strategy = choices["strategy"] if len(self.jobs) == 1 else "sweep"
        name = choices["experiment"] or f"{choices['task']}-{strategy}"
        return Path("results", "runs", f"{name}-{self.fingerprint[:8]}")

    @cached_property
    def backends(self) -> list[Backend]:
        return list({id(backend): backend for job in self.jobs for backend in job.backends}.values())

    @property
    def has_live_backend(self) -> bool:
        return not all(isinstance(backend, OfflineBackend) for backend in self.backends)

    @cached_property
    def episodes(self) -> list[tuple[int, Example]]:
        """Return (job index, example) pairs in example order, so that an interrupted run has paired results."""
        return [
            (job_index, job.examples[index])
            for index in range(max(len(job.examples) for job in self.jobs))
            for job_index, job in enumerate(self.jobs)
            if index < len(job.examples)
        ]

    @cached_property
    def job_records(self) -> list[dict[str, Any]]:
        """Return the jobs as the manifest stores them."""
        return [
            {"job": index, "examples": len(job.examples), "limit": job.limit, **job.columns}
            | {"changed": self.get_changed_settings(job)}
            for index, job in enumerate(self.jobs)
        ]

    def build_job_records(self, served_models: Sequence[ServedModel]) -> list[dict[str, Any]]:
        """Return `job_records` with the sizes read from weights and the model names that servers reported."""
        records = []
        for job, record in zip(self.jobs, self.job_records, strict=True):
            reported: defaultdict[str, set[str]] = defaultdict(set)  # several only if shards disagree
            is_legacy = []
            for index, model, is_legacy_cache in served_models:
                for role in (role for role in job.components if job.backends_by_role.get(role) is self.backends[index]):
                    is_legacy.append(is_legacy_cache)
                    reported[f"{role}.served_model"].update([model] if model else [])
            served = {
                name: redact_home_directory(" + ".join(sorted(models))) for name, models in reported.items() if models
            }
            sizes = {role: size for role, size in job.active_parameters.items() if role in job.components}
            observed = served | {f"{role}.active_parameters": float(size) for role, size in sizes.items() if size}
            records.append(record | observed | {"config": compute_config_hash(record | observed)})
            if is_legacy and all(is_legacy):
                records[-1]["legacy_configs"] = [record["config"], job.legacy_config]
        return records


def exclude_failing_examples(jobs: Sequence[Job]) -> list[Job]:
    """Exclude each selected example that fails the self-check from all the jobs on its data, and log the causes."""
    failures: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for job in {(id(job.dataset), job.limit): job for job in jobs}.values():
        if job.dataset.self_check:
            failures[job.columns["data_hash"]] |= job.dataset.self_check.find_failures(job.examples)
    for causes in filter(None, failures.values()):
        rows = format_rows(causes, MAX_LISTED_ROWS)
        logger.warning("Left out of every score, after failing the self-check (tot-bench check lists all):%s", rows)
    excluded_ids = {data_hash: frozenset(causes) for data_hash, causes in failures.items()}
    jobs = [replace(job, excluded_ids=excluded_ids.get(job.columns["data_hash"], frozenset())) for job in jobs]
    if not all(job.examples for job in jobs):
        raise UserError("All the examples that limit and offset select fail the self-check. Raise limit.")
    return jobs


def format_job_names(jobs: Sequence[Job]) -> list[str]:
    """Name each job by its strategy and the settings that vary among that strategy's jobs."""
    values: defaultdict[tuple[str, str], set[Any]] = defaultdict(set)
    for job in jobs:
        for key, value in job.columns.items():
            if "." in key or key in ("task", "model", "verify", "seed"):
                values[job.columns["strategy"], key].add(value)
    names = []
    for job in jobs:
        strategy = job.columns["strategy"]
        varied = [f"{key}={value}" for key, value in job.columns.items() if len(values[strategy, key]) > 1]
        names.append(" ".join([job.label or strategy, *varied]))
    return names
