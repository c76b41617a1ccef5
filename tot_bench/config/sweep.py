"""Expand a grid of overrides, and an experiment's sweep lines, into one resolved config per job."""

import difflib
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from tot_bench.core import Settings, UserError

from .compose import CONFIG_GROUPS, Config, ConfigComposer, is_named_model, reject_hydra_setting, resolve_target_class
from .literals import convert_literals
from .overrides import Deleted, Grid, Interval, Verbatim, parse_sweep_line, parse_sweeper_params

# Settings that hold a config of another group, selectable by name: evaluator=openai, strategy.start=bfs.
NESTED_GROUPS = {"evaluator": "model", "judge": "model", "scorer": "scorer", "strategy.start": "strategy"}
MODEL_ROLES = ("model", "evaluator", "judge")
COMPONENTS = ("task", "strategy", *MODEL_ROLES, "scorer")
MAX_JOBS = 10_000
RESERVED_MODEL_NAMES = ("generator", "evaluator", "judge", "scorer")


def expand_sweep(grid: Grid, composer: ConfigComposer, *, is_trial: bool = False) -> list[Config]:
    """Return the distinct job configs of a sweep.

    An override applies only to the jobs that have its key, so `strategy=cot,bfs strategy.beam_width=1,5` is three jobs.
    An override that applies to no job is an error, unless the grid is one trial of a larger search space.
    """
    jobs: dict[str, Config] = {}
    unused: dict[str, set[str]] = {} if is_trial else {key: set() for key in grid}  # key -> valid alternatives
    for line_grid, entry in _iter_sweep_grids(grid, composer):
        if prod(map(len, line_grid.values())) > MAX_JOBS:
            raise UserError(f"This sweep has more than {MAX_JOBS:,} jobs. Split it into several commands.")
        for key, interval in line_grid.items():
            if isinstance(interval, Interval):
                raise UserError(
                    f"{key}: an interval needs a sweeper, such as hydra/sweeper=optuna. "
                    "Otherwise give a value, a list such as 1,2,3, or range(1,4)."
                )
        for values in product(*line_grid.values()):
            job, skipped = _build_job_config(dict(zip(line_grid, values, strict=True)), composer)
            if "only" in entry and (entry["only"] == "replayed") != _is_replayed(job):
                continue
            if baseline := entry.get("control"):
                job = _to_baseline_config(job, baseline, composer)
            jobs.setdefault(repr(job), job)
            unused = {key: valid_keys | skipped[key] for key, valid_keys in unused.items() if key in skipped}
    if not jobs:
        raise UserError("The experiment has no job with these choices.")
    for group in CONFIG_GROUPS:
        for name in grid.get(group, ()):
            if isinstance(name, str) and all(job["choices"][group] != name for job in jobs.values()):
                raise UserError(f"The experiment has no job with {group}={name}.")
    for key, valid_keys in unused.items():
        matches = [name for name in sorted(valid_keys) if name.endswith(f".{key}")]
        matches = matches or difflib.get_close_matches(key, valid_keys, n=1, cutoff=0.8)
        hint = (
            f"Did you mean {' or '.join(matches)}?" if matches else f"Valid settings: {', '.join(sorted(valid_keys))}."
        )
        raise UserError(f"No job has the setting {key}. {hint}")
    return list(jobs.values())


def build_default_config(choices: Mapping[str, str | None], composer: ConfigComposer) -> Config:
    """Return the default config of each component in `choices`, except those passed as Python objects."""
    groups = {key: _get_nested_group(key) or (key if key in COMPONENTS else None) for key in choices}
    named = {
        key: choices[key] for key, group in groups.items() if group and choices[key] in composer.list_options(group)
    }
    config, _ = _build_job_config(named, composer)
    return {component: config[component] for component in COMPONENTS if component in named} | {
        "models": config["models"]
    }


def wrap_literal(key: str, value: Any) -> Any:
    """Wrap a Python value for a grid, so that its strings are never interpolated."""
    if value is None or key in CONFIG_GROUPS or _get_nested_group(key):
        return value
    if isinstance(value, Settings | Mapping):  # unpacked, so that a dotted key can override one entry
        return {name: wrap_literal(f"{key}.{name}", item) for name, item in dict(value).items()}
    return Verbatim(str(value) if isinstance(value, Path) else value)


def _iter_sweep_grids(grid: Grid, composer: ConfigComposer) -> Iterator[tuple[Grid, dict[str, str]]]:
    """Yield a grid per sweep line. `grid` overrides a line, but can only narrow the line's choice of a group."""
    for experiment in grid.get("experiment", [None]):
        # A user's primary config may also define a sweep. Composing it as the first job does reuses the cache.
        first = {group: grid[group][0] for group in grid.keys() - {"experiment"}}
        config = composer.compose({"experiment": experiment} if experiment else _get_group_choices(first))
        shared = parse_sweeper_params(config["sweep_params"])
        for entry in config["sweep"] or [""]:
            entry = entry if isinstance(entry, dict) else {"overrides": entry}
            line_grid = parse_sweep_line(entry["overrides"])
            groups = [key for key in CONFIG_GROUPS if key in line_grid and key in grid]
            narrowed = {key: [name for name in line_grid[key] if name in grid[key]] for key in groups}
            yield shared | line_grid | grid | narrowed | {"experiment": [experiment]}, entry


def _build_job_config(values: dict[str, Any], composer: ConfigComposer) -> tuple[Config, dict[str, set[str]]]:
    """Apply one job's overrides. Return its config, and a mapping from each unknown key to the valid alternatives."""
    named = _get_group_choices(values)
    config = composer.compose(named)
    del config["sweep"], config["sweep_params"]
    skipped, copied_roles = {}, set()
    values = _declare_named_models(config, values)
    for key in sorted(values.keys() - named.keys(), key=_get_override_order):
        value = values[key]
        component, setting = _split_key(key)
        if setting and (component in COMPONENTS or is_named_model(component)):
            _expand_nested_groups(config, composer)
            parent, name = _locate_key(config, component)
            if component == "scorer" and not config[component]:
                skipped[key] = {"scorer"}
                continue
            if not parent[name]:
                parent[name] = deepcopy(config["model"])
                copied_roles.add(component)
            fields = resolve_target_class(parent[name], component).model_fields
            valid_keys = {*fields, *parent[name]} - {"_target_", "suggests"}
            if setting.partition(".")[0] not in valid_keys:
                skipped[key] = {f"{component}.{name}" for name in valid_keys}
                continue
        elif component.partition("/")[0] == "hydra" and key != "hydra.job.name":
            reject_hydra_setting(key)
        elif key.partition(".")[0] not in config or component == "choices":
            skipped[key] = _list_candidate_keys(config, key)
            continue
        if isinstance(value, Settings):
            config["choices"][key] = type(value).__name__.lower()
            attributes = {name: Verbatim(getattr(value, name)) for name in type(value).model_fields}
            value = {"_target_": Verbatim(type(value)), **attributes}
        _assign_setting(config, key, value)
    _expand_nested_groups(config, composer)
    config["models"] = {name: model for name, model in config["models"].items() if model is not None}
    config = composer.resolve(convert_literals(config))
    for role in sorted(copied_roles):
        overridden = {setting.partition(".")[0] for component, setting in map(_split_key, values) if component == role}
        _clear_inherited_settings(config, role, overridden)
    return config, skipped


def _declare_named_models(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Add each name in `values` to `config["models"]`, in order. Return `values` with `models={...}` unpacked."""
    unpacked: dict[str, Any] = {}
    for key, value in values.items():
        if key == "models" and isinstance(value, Mapping):
            unpacked |= {f"models.{name}": model for name, model in value.items()}
        else:
            unpacked[key] = value
    models = unpacked.pop("models", config["models"]) or {}
    if not isinstance(models, dict):
        raise UserError("models must map names to models, as in models.large=openai.")
    names = [key.split(".")[1] for key in unpacked if key.startswith("models.")]
    config["models"] = dict.fromkeys([*models, *names]) | models
    for name in map(str, config["models"]):
        if name in RESERVED_MODEL_NAMES or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UserError(
                f"models.{name}: a name must be a letter followed by letters, digits or underscores, "
                f"and none of {', '.join(RESERVED_MODEL_NAMES)}."
            )
    return unpacked


def _split_key(key: str) -> tuple[str, str]:
    """Split `key` into its component, such as `task` or `models.large`, and the setting within it."""
    parts = key.split(".")
    length = 2 if parts[0] == "models" else 1
    return ".".join(parts[:length]), ".".join(parts[length:])


def _locate_key(config: Config, key: str) -> tuple[Config, str]:
    """Return the mapping that holds `key`, which has at most two parts, and its name in that mapping."""
    parent, _, name = key.rpartition(".")
    return config[parent] if parent else config, name


def _get_nested_group(key: str) -> str | None:
    return "model" if is_named_model(key) else NESTED_GROUPS.get(key)


def _get_group_choices(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in CONFIG_GROUPS and not isinstance(value, Settings)}


def _get_override_order(key: str) -> tuple[bool, int, str]:
    """Sort the main model before the roles that copy it, and a component before its settings."""
    return key.startswith(("evaluator", "judge", "models.")), key.count("."), key


def _list_candidate_keys(config: Config, key: str) -> set[str]:
    """Return the top-level keys, and each component setting named `key`."""
    nested = {
        f"{component}.{key}"
        for component in COMPONENTS
        if isinstance(config[component], dict) and key in config[component]
    }
    return ({*config, "experiment"} - {"choices", "hydra"}) | nested


def _is_replayed(config: Config) -> bool:
    return bool(resolve_target_class(config["model"], "model").source == "replayed")


def _to_baseline_config(config: Config, model: str, composer: ConfigComposer) -> Config:
    """Return the job with `model` as its search model, keeping its other settings and its judge."""
    unresolved = composer.compose({"model": model})
    unresolved["task"] = {"suggests": config["task"].get("suggests", {})}
    baseline = composer.resolve(unresolved)["model"]
    roles = {
        "model": baseline,
        "models": dict.fromkeys(config["models"], baseline),
        "evaluator": None,
        "scorer": None,
        "judge": config["judge"] or config["model"],
    }
    choices = {
        key: name for key, name in config["choices"].items() if not key.startswith(("evaluator", "scorer", "models."))
    }
    return config | roles | {"choices": choices | {"model": model}}


def _clear_inherited_settings(config: Config, role: str, overridden: set[str]) -> None:
    """Prevent a copy of the main model from inheriting another server's API key, or another model's price or size.

    `overridden` names the settings that the user set on `role` explicitly.
    """
    parent, name = _locate_key(config, role)
    main, copy = config["model"], parent[name]
    if "active_parameters" not in overridden and any(copy.get(key) != main.get(key) for key in ("name", "base_url")):
        copy.pop("active_parameters", None)
    is_other_server = copy.get("base_url") != main.get("base_url")
    if is_other_server:
        copy |= dict.fromkeys(({"api_key_env", "azure_ad", "cache_as", "dialect"} & copy.keys()) - overridden)
    if (is_other_server or copy.get("name") != main.get("name")) and main.get("price") and "price" not in overridden:
        raise UserError(
            f"model.price applies only to the main model, but the {role} is a different model. "
            f"Set '{role}.price={{input:1,output:4}}' too, or {role}.price=null for its listed price."
        )


def _expand_nested_groups(config: Config, composer: ConfigComposer) -> None:
    for key, group in (NESTED_GROUPS | {f"models.{name}": "model" for name in config["models"]}).items():
        parent_config, last = _locate_key(config, key)
        if isinstance(name := parent_config.get(last), str):
            parent_config[last] = composer.compose({group: name})[group]
            config["choices"][key] = name


def _assign_setting(config: Config, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        if config.get(parent) is None:
            config[parent] = {}
        config = config[parent]
        if not isinstance(config, dict):
            raise UserError(f"{key}: {parent} is not a mapping, so it has no nested settings.")
    if value is not Deleted:
        config[last] = deepcopy(value)
    elif last in config:
        del config[last]
    elif "." in _split_key(key)[1] or parents[0] not in (
        *COMPONENTS,
        "models",
    ):  # component settings were already checked
        raise UserError(f"Cannot delete {key}: there is no such setting.")
