"""Compose Hydra configs, resolve their interpolations, and instantiate the validated components."""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from threading import Lock
from typing import Any, NoReturn, TypeVar, cast

import yaml
from hydra import initialize_config_dir
from hydra.conf import HydraConf
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from yaml import YAMLError

from tot_bench.core import Backend, Scorer, Settings, Strategy, Task, UserError

from .overrides import Verbatim

Config = dict[str, Any]
T = TypeVar("T", bound=Settings)

CONFIG_GROUPS = ("experiment", "task", "strategy", "model")
LAUNCHER_GROUP = "hydra/launcher"
SWEEPER_GROUP = "hydra/sweeper"

_COMPONENT_BASE_CLASSES: dict[str, type[Settings]] = {"task": Task, "strategy": Strategy, "scorer": Scorer}
_COMPONENT_BASE_CLASSES |= dict.fromkeys(["model", "evaluator", "judge"], Backend)
_GLOBAL_HYDRA_LOCK = Lock()
_SEED_INTERPOLATION = re.compile(r"\$\{[^}]*\bseed\b")
# Removing these groups speeds up composition, and leaves hydra.run.dir unset unless the user sets it.
_UNUSED_HYDRA_GROUPS = [f"~hydra/{group}" for group in ("output", "help", "hydra_help", "hydra_logging", "job_logging")]
# The keys under `hydra` that take effect, or that Hydra sets itself.
_SUPPORTED_HYDRA_KEYS = re.compile(
    r"mode|(run|sweep)\.dir|sweeper\.(params|_target_)|launcher|overrides|runtime|searchpath"
    r"|job\.(name|override_dirname|config_name)"
)
# Values that match the runner's behavior: no change of directory, no .hydra directory and no log files.
_NO_OP_HYDRA_VALUES: dict[str, tuple[Any, ...]] = {
    "hydra.job.chdir": (False,),
    "hydra.output_subdir": (None,),
    "hydra/job_logging": ("disabled", "none"),
    "hydra/hydra_logging": ("disabled", "none"),
}
_UNKNOWN_OPTION_HINTS = {
    SWEEPER_GROUP: "The extra optuna adds one.",
    LAUNCHER_GROUP: "The extras ray and slurm add more.",
    "model": "Select a provider's model by name, as in model=openai model.name=gpt-4.1-mini.",
}


def register_primary_config(config_dir: str | Path | None, name: str) -> str:
    """Register the primary config, with the built-in one as a fallback for omitted keys. Return its name in Hydra."""
    name = name.removesuffix(".yaml")
    path = Path(config_dir or "", f"{name}.yaml")
    if config_dir is None or not path.is_file():
        if name != "config":
            raise UserError(f"Config file {name}.yaml not found in {config_dir or 'the --config-dir directory'}.")
        # Hydra looks for the primary config before it reads hydra.searchpath, so a stored config wraps it.
        ConfigStore.instance().store("tot_bench_default", {"defaults": [name, "_self_"]})
        return name if config_dir is None else "tot_bench_default"
    builtin = yaml.safe_load(files("tot_bench.conf").joinpath("config.yaml").read_bytes())
    chosen = _read_default_groups(path)
    groups = [entry for entry in builtin["defaults"] if isinstance(entry, dict) and not chosen & {"config", *entry}]
    experiment = [entry for entry in groups if "experiment" in entry]  # it must come last, to override the others
    defaults = ["_self_", *(entry for entry in groups if entry not in experiment), name, *experiment]
    stored_name = "_".join(["tot_bench", *Path(name).parts, "with", *(next(iter(entry)) for entry in groups)])
    ConfigStore.instance().store(stored_name, builtin | {"defaults": defaults})
    return stored_name


def _read_default_groups(path: Path) -> set[str]:
    """Return the groups and configs named in the file's defaults list."""
    try:
        config: Any = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} must contain a mapping of settings, such as limit: 5.")
    entries = [next(iter(entry)) if isinstance(entry, dict) else entry for entry in config.get("defaults") or ()]
    return {str(entry).lstrip("/") for entry in entries}


def create_loader(config_dir: Path) -> ConfigLoader:
    """Create a config loader, then restore Hydra's global state for any Hydra app that calls tot_bench."""
    with _GLOBAL_HYDRA_LOCK:
        global_hydra, version = GlobalHydra.instance(), VersionBase.instance()
        previous_state = global_hydra.hydra, version.version_base
        global_hydra.clear()
        try:
            initialize_config_dir(str(config_dir), JobRuntime().get("name"), version_base="1.3")
            return global_hydra.config_loader()
        finally:
            global_hydra.hydra, version.version_base = previous_state


class ConfigComposer:
    """A caching composer that leaves Hydra's global state unchanged, so it works in notebooks and Hydra apps."""

    def __init__(self, config_dir: str | Path | None = None, name: str = "config", *, is_sweep: bool = False) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise UserError(f"--config-dir must be an existing directory, but got {config_dir}.")
        self.loader = create_loader(Path(str(files("tot_bench.conf")) if config_dir is None else config_dir).resolve())
        self._search_path = [] if config_dir is None else ["hydra.searchpath=[pkg://tot_bench.conf]"]
        self._primary_config_name = register_primary_config(config_dir, name)
        self._is_sweep = is_sweep
        self._resolver_cache: dict[str, Any] = {}  # shared, so that ${now:...} is the same in every job
        self._composed: dict[tuple[str, ...], Config] = {}
        self._resolved: dict[str, tuple[Config, Config]] = {}
        self._options: dict[str, list[str]] = {}

    def list_options(self, group: str) -> list[str]:
        if group not in self._options:
            names = self.loader.get_group_options(group, overrides=self._search_path)
            self._options[group] = [name for name in names if not name.startswith("_")]
        return self._options[group]

    def compose(self, choices: Mapping[str, Any]) -> Config:
        """Return the unresolved config for these group options. Its `choices` key names the option of every group."""
        overrides = _to_group_overrides(choices)
        if overrides not in self._composed:
            config = self._composed[overrides] = self._compose(overrides)
            if choices.keys() <= {*CONFIG_GROUPS} and not config["choices"]["experiment"]:
                explicit_choices = {group: config["choices"][group] for group in CONFIG_GROUPS}
                self._composed[_to_group_overrides(explicit_choices)] = config
        return deepcopy(self._composed[overrides])

    def resolve(self, config: Config) -> Config:
        """Resolve the interpolations. This is slow, so the seeds of one configuration share a cached result."""
        seed, key = config["seed"], repr(config | {"seed": None})
        if not isinstance(seed, int) or _SEED_INTERPOLATION.search(key):
            return self._resolve(config)
        if key not in self._resolved:
            self._resolved[key] = self._resolve(config), config  # keeps alive the objects whose ids are in key
        return cast(Config, _unwrap_verbatim(self._resolved[key][0] | {"seed": seed}))

    def load(self, overrides: Sequence[str]) -> DictConfig:
        """Return the config as Hydra composes it, including the `hydra` node."""
        try:
            return self.loader.load_configuration(
                self._primary_config_name, [*self._search_path, *overrides], RunMode.RUN, validate_sweep_overrides=False
            )
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            for group, _, name in (override.lstrip("+").partition("=") for override in overrides):
                if group in (*CONFIG_GROUPS, "scorer", LAUNCHER_GROUP, SWEEPER_GROUP) and name not in self.list_options(
                    group
                ):
                    options = ", ".join(self.list_options(group))
                    hint = _UNKNOWN_OPTION_HINTS.get(group, "To add your own, pass --config-dir.")
                    raise UserError(f"There is no {group} '{name}'. Choose from: {options}. {hint}") from error
            raise UserError(" ".join((str(error) or str(error.__cause__)).split("\n\n")[0].split())) from error

    def _compose(self, overrides: Sequence[str]) -> Config:
        config = cast(Config, OmegaConf.to_container(self.load([*overrides, *_UNUSED_HYDRA_GROUPS])))
        hydra = config.pop("hydra")
        if self._search_path:  # user configs: recompute the defaults list with _UNUSED_HYDRA_GROUPS included
            defaults_list = self.loader.compute_defaults_list(
                self._primary_config_name, [*self._search_path, *overrides], RunMode.RUN
            )
            _check_hydra_settings(hydra, defaults_list.overrides.known_choices)
        if self._is_sweep and hydra["mode"] is RunMode.RUN:
            raise UserError("hydra.mode=RUN conflicts with a sweep. Remove it, or set hydra.mode=MULTIRUN.")
        choices = hydra["runtime"]["choices"]
        config["choices"] = {group: choices.get(group) for group in (*CONFIG_GROUPS, LAUNCHER_GROUP, SWEEPER_GROUP)}
        mode = "sweep" if self._is_sweep or hydra["mode"] is RunMode.MULTIRUN else "run"
        if config["out"] is None and hydra[mode]["dir"] != MISSING:
            config["out"] = hydra[mode]["dir"]
        has_own_name = hydra["job"]["name"] != JobRuntime().get("name")
        config["hydra"] = {"job": {"name": hydra["job"]["name"] if has_own_name else "tot_bench"}}
        config["sweep_params"] = hydra["sweeper"].get("params") or {}
        return config

    def _resolve(self, config: Config) -> Config:
        hydra = config["hydra"] | {"runtime": {"cwd": str(Path.cwd()), "choices": config["choices"]}}
        unresolved = _rewrite_hydra_interpolations(config) | {"hydra": hydra}
        nodes = OmegaConf.create(unresolved, flags={"allow_objects": True})
        OmegaConf.get_cache(nodes).update(self._resolver_cache)
        try:
            resolved = cast(Config, OmegaConf.to_container(nodes, resolve=True))
        except OmegaConfBaseException as error:
            first_line = (str(error) or str(error.__cause__)).splitlines()[0]
            reason = first_line.rpartition("while resolving interpolation: ")[2].strip('"')
            raise UserError(f"{error.full_key}: {reason}") from error
        self._resolver_cache = OmegaConf.get_cache(nodes)
        del resolved["hydra"]
        return cast(Config, _unwrap_verbatim(resolved))


def reject_hydra_setting(key: str) -> NoReturn:
    raise UserError(
        f"{key} does not apply: all jobs run in one process and write to one directory, out. Remove it. "
        "A config file may set hydra/launcher, hydra/sweeper, their settings, hydra.mode, "
        "hydra.run.dir, hydra.sweep.dir and hydra.job.name."
    )


def _check_hydra_settings(hydra: Config, choices: Mapping[str, str | None]) -> None:
    """Reject each choice of a `hydra/*` group, and each value under `hydra`, that would have no effect."""
    defaults = asdict(HydraConf())
    default_choices = {f"hydra/{group}": name for entry in defaults["defaults"] for group, name in entry.items()}
    del default_choices[LAUNCHER_GROUP], default_choices[SWEEPER_GROUP]
    changes = [(key, choices[key]) for key, name in default_choices.items() if choices.get(key, name) != name]
    for key, value in [*changes, *_find_changes(hydra, defaults, "hydra")]:
        is_plugin_setting = key.startswith("hydra.sweeper.") and choices.get(SWEEPER_GROUP, "basic") != "basic"
        is_supported = is_plugin_setting or _SUPPORTED_HYDRA_KEYS.fullmatch(key.removeprefix("hydra."))
        if not is_supported and value not in _NO_OP_HYDRA_VALUES.get(key, ()):
            reject_hydra_setting(key)
    for plugin in ("sweeper", "launcher"):
        if choices.get(f"hydra/{plugin}") == "basic" and not hydra[plugin]["_target_"].startswith("hydra."):
            reject_hydra_setting(f"hydra.{plugin}._target_")


def _find_changes(value: Any, default: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not _SUPPORTED_HYDRA_KEYS.fullmatch(key.removeprefix("hydra.")):
        for name, item in value.items():
            yield from _find_changes(item, default.get(name) if isinstance(default, dict) else None, f"{key}.{name}")
    elif value != default:
        yield key, value


def _to_group_overrides(choices: Mapping[str, Any]) -> tuple[str, ...]:
    chosen = {group: name for group, name in sorted(choices.items()) if name or group != "experiment"}
    return tuple(f"{'' if group in CONFIG_GROUPS else '+'}{group}={name}" for group, name in chosen.items())


def _rewrite_hydra_interpolations(value: Any) -> Any:
    """Rewrite `${hydra:key}` as `${hydra.key}`, because Hydra's resolver reads its global state."""
    if isinstance(value, dict):
        return {key: _rewrite_hydra_interpolations(item) for key, item in value.items()}
    return value.replace("${hydra:", "${hydra.") if isinstance(value, str) else value


def _unwrap_verbatim(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unwrap_verbatim(item) for key, item in value.items()}
    return value.value if isinstance(value, Verbatim) else value


def is_named_model(key: str) -> bool:
    """Return whether `key` has the form `models.NAME`."""
    return key.startswith("models.") and key.count(".") == 1


def resolve_target_class(config: Any, key: str) -> Any:
    target = config.get("_target_") if isinstance(config, Mapping) else None
    if isinstance(target, Verbatim):
        target = target.value
    elif isinstance(target, str):
        module, _, name = target.rpartition(".")
        try:
            target = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"{key}: cannot import {target}: {error}") from error
    base = Backend if is_named_model(key) else _COMPONENT_BASE_CLASSES.get(key, Settings)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise UserError(f"{key} needs a _target_ that is a subclass of tot_bench.core.{base.__name__}.")
    if missing := sorted(target.__abstractmethods__):
        signatures = " and ".join(_format_signature(target, name) for name in missing)
        raise UserError(f"{key}: {target.__name__} must define {signatures}.")
    return target


def _format_signature(cls: type, name: str) -> str:
    method = getattr(cls, name)
    if not callable(method):
        return name
    keyword = "async def" if inspect.iscoroutinefunction(method) else "def"
    return f"`{keyword} {name}({', '.join(inspect.signature(method).parameters)})`"


def instantiate_component(config: Mapping[str, Any], key: str) -> Any:
    """Instantiate the class that `_target_` names, and its nested targets first. `key` locates it in errors."""
    cls = resolve_target_class(config, key)
    settings = {name: value for name, value in config.items() if name not in ("_target_", "suggests")}
    for name, value in settings.items():
        if isinstance(value, Mapping) and "_target_" in value:
            settings[name] = instantiate_component(value, f"{key}.{name}")
    return validate_settings(cls, settings, key)


def validate_settings(cls: type[T], settings: Mapping[str, Any], prefix: str = "") -> T:
    """Validate `settings` against `cls`, and report the first error as a `UserError` that names the setting."""
    try:
        return cls.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        # After the setting's name, pydantic's error location also names the members of a union.
        names, parent = [prefix], settings
        for name in map(str, first["loc"]):
            if not isinstance(parent, Mapping) or (name not in parent and first["type"] != "missing"):
                break
            names.append(name)
            parent = parent.get(name, {})
        key = ".".join(filter(None, names))
        if first["type"] == "missing" or first["input"] == "???":
            raise UserError(f"{key} is required.") from error
        if first["type"] == "extra_forbidden":
            raise UserError(f"There is no setting {key}.") from error
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        # A custom validator's message is complete. Echoing the value could leak an API key entered by mistake.
        if first["type"] == "value_error" or not first["loc"]:
            raise UserError(f"{key}: {reason}.") from error
        raise UserError(f"{key} cannot be {'null' if first['input'] is None else first['input']}: {reason}.") from error
