"""Load results directories as one set of tables, and group and name their configurations."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tot_bench.core import UserError

from .reader import RunReader
from .schema import (
    EPISODE_SCHEMA,
    is_from_first_release,
    is_path_setting,
    migrate_job_records,
    recover_cache_as,
    redact_home_directory,
)

Record = dict[str, Any]
Config = Mapping[str, Any]

# Configurations that differ in any of these are never pooled, ranked together or drawn in one panel.
# The exception is the random baseline (`model=blind`), which joins the group of the model that it is compared with.
PROTOCOL_COLUMNS = ("task", "data_hash", "prompts_hash", "verify", "constrained", "source")
RANDOM_BASELINE, NO_EVALUATOR_BASELINE = "blind", "no verdicts"
PARTIAL_MARKER = "†"  # marks a replay that requested unrecorded completions

_REASONING_SETTINGS = (
    "model.max_tokens",
    "model.reasoning_effort",
    "model.thinking_tokens",
    "model.min_thinking_tokens",
)
# Settings that only scale the compute of a search. A sweep over them is one series.
COMPUTE_SETTINGS = (
    "strategy.beam_width",
    "strategy.samples",
    "strategy.verdicts",
    "strategy.rounds",
    "budget.nodes",
    "budget.tokens",
    "budget.usd",
    "budget.flops",
    *_REASONING_SETTINGS,
)
_REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
ROLES = ("model", "evaluator", "judge", "scorer")
# Display names of offline backends. The `source` column already identifies the simulator.
_MODEL_NAMES = {"sim": None, "replay": "GPT-4"}
_SETTING_ABBREVIATIONS = {"strategy.beam_width": "b", "data_hash": "data", "prompts_hash": "prompts"}
_LOW_PRIORITY_SUFFIXES = ("_hash", ".recorded_by")  # used in a name only if no other setting differs
_MAX_VALUE_CHARS = 40
_HOME_DIRECTORY = re.compile(r"(?<![\w.:/~-])(?:/home|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s'\",]+")
_MAX_OPEN_RUNS = 50  # stays below the limit on open file descriptors


def to_records(table: pd.DataFrame) -> list[Record]:
    """Convert a small table to dictionaries, which are much faster than pandas for row-wise work."""
    names = list(table.columns)
    return [dict(zip(names, row, strict=True)) for row in table.to_numpy(dtype=object).tolist()]


def list_setting_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if "." in name or name in ROLES]


def build_configuration_table(episodes: pd.DataFrame) -> pd.DataFrame:
    """Return one row per `config`, with its settings and its `group`, `series` and `name`.

    A group shares one protocol. Within it, a series is one line of a figure and a name is one configuration.
    """
    shared = ["config", "strategy", *PROTOCOL_COLUMNS, "perfect_verifier", "anytime", *list_setting_columns(episodes)]
    table = episodes[shared].drop_duplicates("config").set_index("config")
    table["label"] = episodes.groupby("config")["label"].first()
    settings = [name for name in list_setting_columns(table) if name != "task.group_by"]  # it does not affect scores
    configs = [
        {name: None if pd.isna(value) else value for name, value in record.items()}
        for record in to_records(table.reset_index())
    ]
    groups = _group_by_protocol(configs)
    titles = _build_group_titles(list(map(_exclude_random_baseline, groups)), settings)
    rows = [
        {"config": config, "group": title, "name": name, "series": series}
        for title, group in zip(titles, groups, strict=True)
        for config, name, series in _build_config_names(group, settings)
    ]
    return pd.DataFrame(rows).set_index("config").join(table)


def get_model_display_name(model: str) -> str | None:
    """Return the display name for a value of the `model` column, or None for the simulator."""
    return _MODEL_NAMES.get(model, model)


def mark_partial_names(names: "pd.Series[str]", is_partial: "pd.Series[bool]") -> "pd.Series[str]":
    """Append `PARTIAL_MARKER` to the names of replays that requested unrecorded completions."""
    return names.mask(is_partial, names.astype(str) + f" {PARTIAL_MARKER}")


def redact_all_home_directories(text: str) -> str:
    """Replace any user's home directory with ~, since the results may come from another machine."""
    return _HOME_DIRECTORY.sub("~", redact_home_directory(text))


def _group_by_protocol(configs: Sequence[Config]) -> list[list[Config]]:
    groups = _group_by_settings([config for config in configs if config["model"] != RANDOM_BASELINE], PROTOCOL_COLUMNS)
    shared = [name for name in PROTOCOL_COLUMNS if name not in ("constrained", "source")]
    for baselines in _group_by_settings([config for config in configs if config["model"] == RANDOM_BASELINE], shared):
        matching = [group for group in groups if all(group[0][name] == baselines[0][name] for name in shared)]
        if matching:
            matching[0] += baselines
        else:
            groups.append(baselines)
    return groups


def _exclude_random_baseline(group: Sequence[Config]) -> Sequence[Config]:
    return [config for config in group if config["model"] != RANDOM_BASELINE] or group


def _build_group_titles(groups: Sequence[Sequence[Config]], settings: Sequence[str]) -> list[str]:
    firsts = [group[0] for group in groups]
    dataset_settings = [name for name in settings if name.startswith(("task.", "examples."))]
    constant = [name for name in dataset_settings if all(_is_constant_setting(group, name) for group in groups)]
    candidates = ["verify", "constrained", *constant, "data_hash", "prompts_hash"]
    titles = []
    for group, first in zip(groups, firsts, strict=True):
        same_task = [other for other in firsts if (other["task"], other["source"]) == (first["task"], first["source"])]
        distinguishing = _select_distinguishing_settings(same_task, candidates)
        roles = ["model", *(name for name in settings if name.startswith("models.") and name.count(".") == 1)]
        labels = [get_model_display_name(first[role]) for role in roles]
        model = " + ".join(filter(None, labels)) if len(_group_by_settings(group, roles)) == 1 else None
        source = None if first["source"] == "live" else first["source"]
        flags = _format_settings({"model": model or None, "source": source}, ["model", "source"])
        if first["perfect_verifier"]:
            flags.append("perfect verifier")
        title = " ".join([first["task"], *_format_settings(first, distinguishing)])
        titles.append(f"{title} ({', '.join(flags)})" if flags else title)
    return _deduplicate_names(titles)


def _build_config_names(group: Sequence[Config], settings: Sequence[str]) -> list[tuple[str, str, str]]:
    """Return the hash, name and series of each configuration in `group`."""
    models = _exclude_random_baseline(group)
    candidates = [name for name in settings if name not in COMPUTE_SETTINGS and not is_path_setting(name)]
    ordered = sorted(candidates, key=lambda name: (name.endswith(_LOW_PRIORITY_SUFFIXES), name.count(".")))
    common = _select_distinguishing_settings(models, [name for name in ordered if not name.startswith("strategy.")])
    reasoning = [name for name in _REASONING_SETTINGS if name in settings]
    reasoning = [name for name in _select_distinguishing_settings(models, reasoning, common) if name not in common]
    compute_settings = [name for name in COMPUTE_SETTINGS if name in settings]
    named = [{**config, "base_name": _build_base_name(config, models[0])} for config in group]
    hashes, names, series = [], [], []
    for family in _group_by_settings(named, ["base_name"]):
        # A constant reasoning budget is part of the name if other families have a different one.
        inherited = common + [name for name in reasoning if _is_constant_setting(family, name)]
        if _is_random_baseline(family[0], models[0]):
            inherited = [name for name in inherited if not name.startswith(ROLES)]
        fixed = _select_distinguishing_settings(family, ["strategy", *ordered], [] if family[0]["label"] else inherited)
        swept = _find_swept_numeric_setting(family, fixed, compute_settings)
        fixed = [name for name in fixed if name not in swept]
        for variant in _group_by_settings(family, fixed):
            scaling = swept or [name for name in compute_settings if not _is_constant_setting(variant, name)]
            # In a grid over several compute settings, a series follows only the last one.
            series_settings = (
                fixed if _is_jointly_monotonic(variant, scaling) else fixed + _drop_last_compute_setting(scaling)
            )
            for config in variant:
                hashes.append(config["config"])
                names.append(" ".join([config["base_name"], *_format_settings(config, fixed + scaling)]))
                series.append(" ".join([config["base_name"], *_format_settings(config, series_settings)]))
    return list(zip(hashes, _deduplicate_names(names), series, strict=True))


def _build_base_name(config: Config, reference: Config) -> str:
    """Return the label or strategy name, followed by its baseline type if it has one."""
    baselines = {
        RANDOM_BASELINE: _is_random_baseline(config, reference),
        NO_EVALUATOR_BASELINE: config.get("strategy.evaluator") == "none",
    }
    base_name = config["label"] or config["strategy"]
    suffixes = [suffix for suffix, applies in baselines.items() if applies and suffix not in base_name.lower()]
    return ", ".join([base_name, *suffixes])


def _is_random_baseline(config: Config, reference: Config) -> bool:
    """Return whether `config` is a random baseline, which requires a real model in its group."""
    return bool(config["model"] == RANDOM_BASELINE and reference["model"] != RANDOM_BASELINE)


def _find_swept_numeric_setting(family: Sequence[Config], varied: list[str], compute_settings: list[str]) -> list[str]:
    """Return the last swept numeric strategy setting, as a list of at most one, unless a compute setting is swept.

    Only a full grid counts as a sweep. Settings changed one at a time are ablations and do not form a series.
    """
    variants = _group_by_settings(family, varied)
    if not all(_is_constant_setting(variant, name) for variant in variants for name in compute_settings):
        return []
    names = [name for name in varied if name.startswith("strategy.")]
    is_grid = len(_group_by_settings(family, names)) == math.prod(
        len(_group_by_settings(family, [name])) for name in names
    )
    numeric = [name for name in names if all(type(config[name]) in (int, float) for config in family)]
    return numeric[-1:] if is_grid else []


def _group_by_settings(configs: Sequence[Config], names: Sequence[str]) -> list[list[Config]]:
    parts: dict[tuple[Any, ...], list[Config]] = {}
    for config in configs:
        parts.setdefault(tuple(config[name] for name in names), []).append(config)
    return list(parts.values())


def _is_constant_setting(configs: Sequence[Config], name: str) -> bool:
    return len(_group_by_settings(configs, [name])) == 1


def _select_distinguishing_settings(
    configs: Sequence[Config], candidates: Sequence[str], initial: Sequence[str] = ()
) -> list[str]:
    """Return `initial`, plus each candidate that distinguishes configurations which the preceding settings do not."""
    chosen = list(initial)
    for name in candidates:
        if len(_group_by_settings(configs, [*chosen, name])) > len(_group_by_settings(configs, chosen)):
            chosen.append(name)
    return chosen


def _drop_last_compute_setting(scaling: Sequence[str]) -> list[str]:
    """Drop the last setting. Reasoning settings count as one, since `max_tokens` often grows with their budget."""
    search_settings = [name for name in scaling if name not in _REASONING_SETTINGS]
    return search_settings if 0 < len(search_settings) < len(scaling) else list(scaling[:-1])


def _is_jointly_monotonic(configs: Sequence[Config], names: Sequence[str]) -> bool:
    """Return whether the settings increase together. Reasoning and search settings are never combined."""
    if len({name in _REASONING_SETTINGS for name in names}) > 1:
        return False
    levels = sorted(tuple(_to_compute_level(config[name]) for name in names) for config in configs)
    return all(list(column) == sorted(column) for column in zip(*levels, strict=True))


def _to_compute_level(value: Any) -> float:
    """Convert a setting to a number that increases with compute. An unset limit is infinite."""
    if value in _REASONING_EFFORTS:
        return _REASONING_EFFORTS.index(value)
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.inf


def _format_settings(config: Config, names: Sequence[str]) -> list[str]:
    parts = []
    for name in names:
        value = config[name]
        if value is None and not name.startswith(("strategy.", "budget.", "task.")):
            continue  # a setting of another backend
        text = format_setting_value(value)
        text = text[:6] if name.endswith("_hash") else text
        text = text if len(text) <= _MAX_VALUE_CHARS else f"…{text[1 - _MAX_VALUE_CHARS :]}"
        keeps_prefix = name.startswith(ROLES) and not name.startswith("model")
        key = _SETTING_ABBREVIATIONS.get(name, name if keeps_prefix else name.split(".", 1)[-1])
        parts.append(text if name in ("model", "strategy", "source") else f"{key}={text}")
    return parts


def format_setting_value(value: Any) -> str:
    """Format a setting's value on one line, in command-line syntax."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else redact_all_home_directories(" ".join(str(value).split()))


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    return [
        f"{name} #{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def is_finished(episodes: pd.DataFrame) -> "pd.Series[bool]":
    return ~episodes["stop_reason"].isin(["error", "unfinished"])


class ResultTables:
    """The tables of one or more results directories. Each directory's `episode` ids are offset to be unique."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self.folders = list(directories)
        self._runs = [RunReader(directory, keep_open=len(directories) <= _MAX_OPEN_RUNS) for directory in directories]
        self.manifests = [run.manifest for run in self._runs]
        self._offsets = [0]
        names = [run.resolved_directory.name for run in self._runs]
        frames = []
        for run, name in zip(self._runs, names, strict=True):
            distinct_name = name if names.count(name) == 1 else str(run.directory)
            frames.append(_read_episodes(run, distinct_name, self._offsets[-1]))
            self._offsets.append(int(frames[-1]["episode"].max()) + 1)
        if len(frames) > 1:
            frames = _migrate_config_hashes(frames, self._runs)
        stored = pd.concat(frames, ignore_index=True)
        kept = _deduplicate_episodes(stored)
        self.duplicate_count = len(stored) - len(kept)  # episodes stored more than once count once
        self.configurations = build_configuration_table(stored)
        self.episodes = kept.join(self.configurations[["group", "name"]], on="config")

    @cached_property
    def nodes(self) -> pd.DataFrame:
        return self.read("nodes")

    @cached_property
    def calls(self) -> pd.DataFrame:
        return self.read("calls")

    def nodes_of(self, *episodes: int) -> pd.DataFrame:
        return self.read("nodes", episodes)

    def calls_of(self, *episodes: int) -> pd.DataFrame:
        return self.read("calls", episodes)

    def read(
        self, table: str, episodes: Sequence[int] | None = None, columns: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Read "nodes" or "calls", optionally restricted to `episodes` and `columns`. `episode` is always included."""
        batches = self.batches(table, columns, episodes)
        frame: pd.DataFrame = pa.concat_tables(batches, promote_options="default").to_pandas()
        return frame

    def batches(
        self, table: str, columns: Sequence[str] | None, episodes: Sequence[int] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the same rows as `read`, in bounded batches of complete episodes."""
        episode_ids = self.episodes["episode"] if episodes is None else self.check_episodes(episodes)
        for run, offset in zip(self._runs, self._offsets, strict=False):
            for batch in run.iter_batches(table, columns, np.asarray(episode_ids - offset, dtype=np.int64)):
                yield batch.set_column(0, "episode", pc.add(batch["episode"], offset))

    def check_episodes(self, episodes: Sequence[int]) -> "pd.Series[int]":
        episode_ids = pd.Series(episodes)
        if (unknown := episode_ids[~episode_ids.isin(self.episodes["episode"])]).size:
            note = ", without duplicates" if self.duplicate_count else ""
            raise UserError(f"There is no episode {unknown.iloc[0]}. Valid ids: 0 to {self._offsets[-1] - 1}{note}.")
        return episode_ids.astype("int64")


def _read_episodes(run: RunReader, name: str, offset: int) -> pd.DataFrame:
    frame: pd.DataFrame = run.read_episodes().to_pandas()
    flags = {name: frame[name].astype("boolean") for name, dtype in EPISODE_SCHEMA.items() if dtype == "bool"}
    tokens = frame["prompt_tokens"] + frame["completion_tokens"]
    return frame.assign(**flags, episode=frame["episode"] + offset, tokens=tokens, run=name)


def _migrate_config_hashes(frames: Sequence[pd.DataFrame], runs: Sequence[RunReader]) -> list[pd.DataFrame]:
    """Give jobs from earlier releases, which hashed different settings, the hash of their current equivalents."""
    stored = [job for run in runs for job in run.manifest["jobs"]]
    # Maps each current hash to the displayed one: that of a current job, or else of the first matching old job.
    displayed = {job["config"]: job["config"] for job in stored if not is_from_first_release(job)}
    changes = {}
    recovered = [job for run in runs for job in recover_cache_as(run.manifest)]
    for job, updated in zip(stored, migrate_job_records(recovered), strict=True):
        if updated != job:
            differences = {name: updated.get(name) for name in [*job, *updated] if (name in job) != (name in updated)}
            changes[job["config"]] = differences | {"config": displayed.setdefault(updated["config"], job["config"])}
    return [_apply_config_changes(frame, changes) for frame in frames]


def _apply_config_changes(frame: pd.DataFrame, changes: dict[str, dict[str, object]]) -> pd.DataFrame:
    """Overwrite the columns of each `config` with its values in `changes`."""
    configs = frame["config"]
    applicable = {config: changes[config] for config in configs.unique() if config in changes}
    columns = {}
    for name in dict.fromkeys(name for values in applicable.values() for name in values):
        new_values = configs.map({config: values.get(name) for config, values in applicable.items()})
        is_changed = configs.isin([config for config, values in applicable.items() if name in values])
        columns[name] = new_values.where(is_changed, frame[name]) if name in frame else new_values
    return frame.assign(**columns)


def _deduplicate_episodes(episodes: pd.DataFrame) -> pd.DataFrame:
    """Keep one copy of each episode: the first finished one, or else the first."""
    finished_first = (~is_finished(episodes)).argsort(kind="stable")
    is_copy = episodes[["config", "seed", "example_id"]].iloc[finished_first].duplicated().sort_index()
    return episodes[~is_copy].reset_index(drop=True) if is_copy.any() else episodes
