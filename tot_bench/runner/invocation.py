"""Turns command-line or Python arguments into a `RunConfig`. All settings are validated before data is loaded."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig

from tot_bench.config.compose import (
    CONFIG_GROUPS,
    LAUNCHER_GROUP,
    SWEEPER_GROUP,
    Config,
    ConfigComposer,
    instantiate_component,
    validate_settings,
)
from tot_bench.config.overrides import Grid, parse_overrides
from tot_bench.config.sweep import COMPONENTS, MODEL_ROLES, build_default_config, expand_sweep
from tot_bench.core import Backend, Budget, OfflineBackend, Settings, Strategy, Task, UserError

from .jobs import Dataset, Job, JobOptions, RunConfig, RunOptions, exclude_failing_examples, load_dataset
from .model_names import check_model_names
from .redaction import compute_hash, flatten_settings

LAUNCHER_PREFIXES = (f"{LAUNCHER_GROUP}=", "hydra.launcher.")
SWEEPER_PREFIXES = (f"{SWEEPER_GROUP}=", f"{SWEEPER_GROUP}/", "hydra.sweeper.")
MAX_VALIDATED_VALUES = 10  # of a setting in a search space; of more, only the first and last are validated


class ParsedArguments:
    """The arguments of a command or Python call, from which configs and jobs are built on first use."""

    def __init__(
        self,
        overrides: Sequence[str],
        settings: Grid | None = None,
        config_dir: str | Path | None = None,
        *,
        command_line: str = "",
        config_name: str = "config",
        multirun: bool | None = None,
    ) -> None:
        """Parse `overrides`, in Hydra's grammar, and merge `settings`. `command_line` is only recorded."""
        if config_dir is not None:
            # A user's config names modules in the working directory or beside the config directory.
            sys.path += sorted({str(Path.cwd()), str(Path(config_dir).resolve().parent)} - set(sys.path))
        overrides = [f"{LAUNCHER_GROUP}=basic" if text == f"~{LAUNCHER_GROUP}" else text for text in overrides]
        self._launcher_overrides = [text for text in overrides if text.lstrip("+").startswith(LAUNCHER_PREFIXES)]
        self._sweeper_overrides = [text for text in overrides if text.lstrip("+").startswith(SWEEPER_PREFIXES)]
        self._job_overrides = [
            text for text in overrides if text not in self._launcher_overrides + self._sweeper_overrides
        ]
        self.grid = parse_overrides(self._job_overrides) | (settings or {})
        has_question = self.grid.get("question", [None]) != [None]
        if has_question and "experiment" not in self.grid and config_name == "config":
            self.grid.setdefault("task", ["qa"])
        is_sweep = any(len(values) > 1 for values in self.grid.values()) if multirun is None else multirun
        out_keys = [f"hydra.{mode}.dir" for mode in (("sweep", "run") if is_sweep else ("run", "sweep"))]
        for key in out_keys:
            if key in self.grid:
                self.grid.setdefault("out", self.grid.pop(key))
        self.composer = ConfigComposer(config_dir, config_name, is_sweep=is_sweep)
        self._command_line = command_line
        self._defaults = DefaultSettings(self.composer if config_name == "config" else ConfigComposer(config_dir))

    @cached_property
    def job_configs(self) -> list[Config]:
        """The config of each job. With a sweeper these are the corners of the search space, to validate it."""
        corners = {
            key: list(values) if len(values) <= MAX_VALIDATED_VALUES else [values[0], values[-1]]
            for key, values in parse_overrides(list(self.search_space.values())).items()
        }
        return expand_sweep(self.grid | corners, self.composer)

    @cached_property
    def sweeper_config(self) -> DictConfig | None:
        """The config of the sweeper plugin, or None if the sweep is a full grid."""
        groups = {
            group: self.grid[group][0] for group in CONFIG_GROUPS if isinstance(self.grid.get(group, [0])[0], str)
        }
        groups = {"experiment": groups["experiment"]} if "experiment" in groups else groups
        if not self._sweeper_overrides and self.composer.compose(groups)["choices"][SWEEPER_GROUP] == "basic":
            return None
        hydra = self.composer.load(
            [*(f"{group}={name}" for group, name in groups.items()), *self._sweeper_overrides]
        ).hydra
        if hydra.runtime.choices[SWEEPER_GROUP] != "basic":
            return cast(DictConfig, hydra.sweeper)
        for text in self._sweeper_overrides:
            if text != f"{SWEEPER_GROUP}=basic":
                raise UserError(f"{text.partition('=')[0]} needs a sweeper, such as {SWEEPER_GROUP}=optuna.")
        return None

    @cached_property
    def search_space(self) -> dict[str, str]:
        """The override of each setting that the sweeper searches. Every trial runs all seeds."""
        if self.sweeper_config is None:
            return {}
        params = [f"{key}={value}" for key, value in (self.sweeper_config.get("params") or {}).items()]
        overrides = {
            key: (text.lstrip("+"), values)
            for text in [*params, *self._job_overrides]
            for key, values in parse_overrides([text]).items()
        }
        search_space = {key: text for key, (text, values) in overrides.items() if len(values) > 1 and key != "seed"}
        if not search_space:
            raise UserError(f"{SWEEPER_GROUP} needs a setting to search, such as 'strategy.margin=interval(1,5)'.")
        return search_space

    def build_trial(self, overrides: Sequence[str]) -> RunConfig:
        """Build the run for one point of the search space."""
        return self._build_run_config(
            expand_sweep(self.grid | parse_overrides(overrides), self.composer, is_trial=True)
        )

    @cached_property
    def run_config(self) -> RunConfig:
        run_config = self._build_run_config(self.job_configs)
        if self.sweeper_config is None and run_config.options.minimize:
            raise UserError(f"minimize needs a sweeper, such as {SWEEPER_GROUP}=optuna.")
        if self.sweeper_config is not None and self.launcher_config is not None:
            raise UserError(f"{SWEEPER_GROUP} runs its trials in this process, so {LAUNCHER_GROUP} does not apply.")
        if self.launcher_config is None and run_config.options.shards:
            raise UserError("shards needs a launcher, such as hydra/launcher=ray or hydra/launcher=submitit_slurm.")
        return run_config

    def _build_run_config(self, configs: Sequence[Config]) -> RunConfig:
        get_changed_settings = self._defaults.get_changed_settings
        return replace(
            build_run_config(configs), command_line=self._command_line, get_changed_settings=get_changed_settings
        )

    @cached_property
    def launcher_config(self) -> DictConfig | None:
        """Return the full Hydra config if a launcher is selected, and None otherwise."""
        choices = self.job_configs[0]["choices"]
        if any(job["choices"][LAUNCHER_GROUP] != choices[LAUNCHER_GROUP] for job in self.job_configs):
            raise UserError(f"{LAUNCHER_GROUP} applies to the whole run and cannot differ between jobs.")
        if not self._launcher_overrides and choices[LAUNCHER_GROUP] == "basic":
            return None
        experiment = [f"experiment={choices['experiment']}"] if choices["experiment"] else []
        config = self.composer.load([*experiment, *self._launcher_overrides])
        if config.hydra.runtime.choices[LAUNCHER_GROUP] != "basic":
            return config
        if choices[LAUNCHER_GROUP] != "basic" and not self._launcher_overrides:
            raise UserError(f"Set {LAUNCHER_GROUP} on the command line, in the top-level config or in an experiment.")
        for text in self._launcher_overrides:
            if text.lstrip("+").startswith("hydra.launcher."):
                raise UserError(f"{text.partition('=')[0]} needs a launcher, such as {LAUNCHER_GROUP}=submitit_slurm.")
        return None


def build_run_config(configs: Sequence[Config]) -> RunConfig:
    for name in RunOptions.model_fields:
        if any(config[name] != configs[0][name] for config in configs):
            raise UserError(f"{name} applies to the whole run and cannot be swept.")
    options = validate_settings(RunOptions, {name: configs[0][name] for name in RunOptions.model_fields})
    builder = _JobBuilder()
    validated = [builder.validate_config(config) for config in configs]
    jobs = [builder.build_job(config, *parts) for config, parts in zip(configs, validated, strict=True)]
    return RunConfig(exclude_failing_examples(_deduplicate_jobs(jobs)), options)


class _JobBuilder:
    """Builds jobs that share equal components, so that data and weights are loaded once."""

    def __init__(self) -> None:
        self._components: dict[str, Any] = {}
        self._datasets: dict[tuple[Any, ...], Dataset] = {}
        self._offline_backends: dict[tuple[int, int, int], Backend] = {}
        self._checked_model_names: set[tuple[Any, ...]] = set()

    def validate_config(self, config: Config) -> tuple[JobOptions, dict[str, Any]]:
        options = validate_settings(JobOptions, {name: config[name] for name in JobOptions.model_fields})
        settings = config | {role: config[role] or config["model"] for role in MODEL_ROLES}
        named = {f"models.{name}": model for name, model in config["models"].items()}
        settings = {name: settings[name] for name in COMPONENTS} | named
        return options, {name: self._get_component(value, name) for name, value in settings.items()}

    def build_job(self, config: Config, options: JobOptions, components: dict[str, Any]) -> Job:
        task, strategy = components["task"], components["strategy"]
        if not task.needs_judge:
            components = components | {"judge": components["model"]}
        named_roles = [f"models.{name}" for name in config["models"]]
        resolved = {
            role: self._resolve_backend(components[role], task, strategy) for role in (*MODEL_ROLES, *named_roles)
        }
        resolved["scorer"] = components["scorer"] and components["scorer"].resolve_for_job(task, components["model"])
        derived = [
            setting
            for role, component in resolved.items()
            if component is not components[role]
            for setting, _ in set(flatten_settings(role, component)) - set(flatten_settings(role, components[role]))
        ]
        models = {role.removeprefix("models."): resolved.pop(role) for role in named_roles}
        job = Job(
            dataset=self._load_dataset(task, options),
            strategy=strategy,
            **resolved,
            models=models,
            derived_settings=frozenset(derived),
            budget=options.budget if options.budget != Budget() else Budget(nodes=strategy.default_nodes),
            seed=options.seed,
            limit=options.limit,
            label=options.label,
            choices=config["choices"],
        )
        if (key := (id(strategy), id(task), *models)) not in self._checked_model_names:
            check_model_names(strategy, job.examples[0].problem, list(models))
            self._checked_model_names.add(key)
        for name, value in job.columns.items():
            if isinstance(value, int) and abs(value) >= 2**63:  # would otherwise fail when results are written
                raise UserError(f"{name} is too large: it must be less than 2**63, got {value}.")
        return job

    def _get_component(self, settings: Config | None, name: str) -> Any:
        if settings is None and name == "scorer":
            return None
        if not isinstance(settings, dict | None):
            raise UserError(f"{name} must be the name of a config, such as openai, got a {type(settings).__name__}.")
        if (key := repr(settings)) not in self._components:
            self._components[key] = instantiate_component(settings or {}, name)
        return self._components[key]

    def _load_dataset(self, task: Task, options: JobOptions) -> Dataset:
        key = (id(task), options.question, options.example, options.offset, options.shuffle)
        if key not in self._datasets:
            self._datasets[key] = load_dataset(task, options)
        return self._datasets[key]

    def _resolve_backend(self, backend: Backend, task: Task, strategy: Strategy) -> Any:
        if not isinstance(backend, OfflineBackend):
            return backend
        if (key := (id(backend), id(task), id(strategy))) not in self._offline_backends:
            self._offline_backends[key] = backend.resolve_for_job(task, strategy)
        return self._offline_backends[key]


def _deduplicate_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Remove duplicate jobs, which arise from equal values with different text, such as 1 and 1.0."""
    unique_jobs: dict[str, Job] = {}
    for job in jobs:
        first_job = unique_jobs.setdefault(compute_hash([job.columns, job.limit]), job)
        if first_job.components != job.components:
            raise UserError(
                "Two jobs differ only in what results do not record, such as concurrency or a function's body. "
                "Run them as separate commands."
            )
    return list(unique_jobs.values())


class DefaultSettings:
    """Compares jobs with the defaults of their classes and config groups."""

    def __init__(self, composer: ConfigComposer) -> None:
        self._composer = composer
        self._group_defaults: dict[str, dict[str, Any]] = {}

    def get_changed_settings(self, job: Job) -> dict[str, Any]:
        """Return the settings of `job` that differ from their defaults, by dotted name."""
        defaults: dict[str, Any] = {}
        for name, component in job.components.items():
            defaults |= _iter_class_defaults(name, component)
        defaults |= self._get_group_defaults(job)
        defaults |= {"budget.nodes": job.strategy.default_nodes}
        changed = {}
        for name, value in (job.settings | {"task.verify": job.task.verify}).items():
            if name not in job.derived_settings and value != defaults.get(name):
                changed[name] = value
        if job.budget.nodes is None:  # another budget replaces the default
            changed.pop("budget.nodes", None)
        return changed

    def _get_group_defaults(self, job: Job) -> dict[str, Any]:
        if (key := repr(job.choices)) not in self._group_defaults:
            try:
                config = build_default_config(job.choices, self._composer)
            except UserError:  # a default needs an environment variable, and the user has overridden it
                config = {}
            self._group_defaults[key] = dict(pair for item in config.items() for pair in flatten_settings(*item))
        return self._group_defaults[key]


def _iter_class_defaults(name: str, component: Settings) -> Iterator[tuple[str, Any]]:
    for field, info in type(component).model_fields.items():
        if isinstance(value := getattr(component, field), Settings):
            yield from _iter_class_defaults(f"{name}.{field}", value)
        elif not info.is_required():
            yield from flatten_settings(f"{name}.{field}", info.get_default(call_default_factory=True))
