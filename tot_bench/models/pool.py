"""`model=pool`: reads recorded samples from a dataset in any supported layout, and replays them."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal, Protocol, Self

from pydantic import model_validator

from tot_bench.core import (
    Backend,
    Completion,
    Example,
    Kind,
    Model,
    ModelBinding,
    OfflineBackend,
    Request,
    Strategy,
    Task,
)
from tot_bench.core.errors import UserError
from tot_bench.core.usage import estimate_tokens
from tot_bench.core.usage_tracker import GENERATOR
from tot_bench.results.schema import AUTOTTS_ACTIVE_PARAMETERS

from .strategy_requirements import StrategyRequirements, find_unsupported_feature

AUTOTTS_COLUMN = "each_branch"
AUTOTTS_NO_ANSWER = "ERR"
AUTOTTS_PROBE_TOKENS = 500

# Default column names: ours, then those of AutoTTS, search-and-learn and Qwen2.5-Math. Qwen's `score` holds grades.
SAMPLE_COLUMNS = ("samples", AUTOTTS_COLUMN, "completions", "responses", "response")
TOKEN_COLUMNS = ("tokens", "completion_tokens")
REWARD_COLUMNS = ("rewards", "reward", "pred_score", "scores", "agg_scores")

RECORDED_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "thinking", "reasoning_effort")


class SourceRow(Protocol):
    """A dataset row, as the task parsed it."""

    @property
    def location(self) -> str: ...

    def has(self, column: str) -> bool: ...

    def get(self, column: str) -> Any: ...

    def get_list(self, column: str) -> list[Any] | None: ...


@dataclass(slots=True)
class RecordedSample:
    text: str
    tokens: int | None = None  # of the whole completion
    rewards: tuple[float, ...] = ()  # one for the whole text, or one for each step
    prompt_tokens: int | None = None
    is_truncated: bool = False
    model: str | None = None
    probes: Sequence[Any] | None = None  # the answer when stopped early, at each multiple of `probe_tokens`
    probe_tokens: int = AUTOTTS_PROBE_TOKENS


class Pool(OfflineBackend):
    """Replays the recorded samples of each question, in an order that the seed shuffles."""

    source: ClassVar[Literal["live", "simulated", "replayed"]] = "replayed"

    name: str | None = None  # the recorded model. It selects one if the samples have several
    recorded_by: str | None = None
    samples_column: str | None = None
    tokens_column: str | None = None
    rewards_column: str | None = None
    samples_hash: str | None = None  # set automatically, so that results from other samples are never pooled with these

    @model_validator(mode="after")
    def _validate_sampling_unchanged(self) -> Self:
        for name in RECORDED_SAMPLING_FIELDS:
            if getattr(self, name) != Backend.model_fields[name].default:
                raise ValueError(f"{name} cannot change samples that are already recorded. Leave it unset")
        return self

    @property
    def label(self) -> str:
        return self.name or "pool"

    def resolve_for_job(self, task: Task, strategy: Strategy) -> Self:
        """Return a copy with the samples' hash, and with unset names filled in from the data."""
        recording = self._get_recording(task)
        names = {"name": recording.model, "recorded_by": self.recorded_by or recording.recorded_by}
        size = recording.active_parameters if self.active_parameters is None else self.active_parameters
        return self.model_copy(update={**names, "samples_hash": recording.hash, "active_parameters": size})

    def check_role(self, role: str, task: Task, strategy: Strategy) -> None:
        recording = self._get_recording(task)
        if role.startswith("models.") and recording.model != recording.recorded_model:
            raise UserError(f"{role}.name is {self.name}, but the samples are all from {recording.recorded_model}.")
        requirements = recording.get_requirements(
            strategy, role.removeprefix("models.") if role.startswith("models.") else GENERATOR
        )
        if role.startswith("model") and requirements.unsupported_feature:
            raise _build_unsupported_error(requirements.unsupported_feature)
        if role in ("evaluator", "scorer") and requirements.requires_evaluator:
            raise UserError(
                "model=pool cannot judge its samples, and this strategy needs scores. "
                "Set scorer=recorded if the samples have rewards, or name another evaluator."
            )
        if role == "judge":
            raise UserError("model=pool cannot grade answers. Name a model for that, such as judge=openai.")

    def get_reward_range(self, task: Task) -> tuple[float, float] | None:
        """Return the minimum and maximum reward, or None if no sample has one."""
        return self._get_recording(task).reward_range

    def get_disclosures(self, task: Task) -> Sequence[str]:
        recording = self._get_recording(task)
        recorded_by = self.recorded_by or recording.recorded_by
        notes = [f"is replayed from samples recorded by {recorded_by}", *recording.estimation_notes]
        if self.thinking_tokens:
            notes.append("answered a probe at each thinking budget, and a probe's own tokens were not recorded")
        return notes

    def create_model(self, task: Task, example: Example) -> Model:
        prompt_tokens = estimate_tokens(example.problem.statement)
        solutions, tests = (
            [self._to_completion(sample, prompt_tokens) for sample in samples]
            for samples in (self._get_samples(task, example), self._get_recording(task).test_samples[example.id])
        )
        return ShuffledSamplesModel(solutions, tests)

    def bind_model(self, task: Task, example: Example) -> ModelBinding:
        recording = self._get_recording(task)
        if example.id not in recording.bindings:
            recording.bindings[example.id] = replace(
                super().bind_model(task, example),
                active_parameters=None if self.active_parameters is None else round(self.active_parameters),
                num_recorded_samples=len(self._get_samples(task, example)),
                num_recorded_test_samples=len(recording.test_samples[example.id]),
            )
        return recording.bindings[example.id]

    def _get_samples(self, task: Task, example: Example) -> list[RecordedSample]:
        if samples := self._get_recording(task).samples.get(example.id):
            return samples
        raise UserError("model=pool has no samples for a question outside the dataset. Choose one with example=ID.")

    def _to_completion(self, sample: RecordedSample, prompt_tokens: int) -> Completion:
        text, rewards, is_truncated = sample.text, sample.rewards, sample.is_truncated
        tokens = sample.tokens or estimate_tokens(text)
        if self.thinking_tokens and sample.probes and tokens > self.thinking_tokens:
            probes = min(self.thinking_tokens // sample.probe_tokens, len(sample.probes))
            text, tokens = format_answer_line(sample.probes[probes - 1]), probes * sample.probe_tokens
        if self.max_tokens and tokens > self.max_tokens:
            text, tokens, is_truncated = "", self.max_tokens, True
        finish: Literal["length", "stop"] = "length" if is_truncated else "stop"
        return Completion(text, sample.prompt_tokens or prompt_tokens, tokens, finish=finish, rewards=rewards)

    def _get_recording(self, task: Task) -> "RecordedSamples":
        if id(task) not in self._recordings:
            # A task that stores each model's samples in a separate file returns a copy of itself for that file.
            source = task.select_recorded_model(self.name) if hasattr(task, "select_recorded_model") else task
            recording = RecordedSamples(source, self.name, self.samples_column, self.tokens_column, self.rewards_column)
            if source is not task and _list_targets(source) != _list_targets(task):
                raise UserError(f"The samples of {self.name} are for other questions than those of task={task.name}.")
            if self.thinking_tokens:
                recording.check_probes(self.thinking_tokens)
            self._recordings[id(task)] = task, recording
        return self._recordings[id(task)][1]

    @cached_property
    def _recordings(self) -> dict[int, tuple[Task, "RecordedSamples"]]:
        """Each task and its samples, by task id. Copies made by `resolve_for_job` share this dict."""
        return {}


@dataclass(frozen=True)
class ShuffledSamplesModel:
    solutions: Sequence[Completion]
    tests: Sequence[Completion] = ()

    async def complete(self, request: Request) -> Sequence[Completion]:
        if feature := find_unsupported_feature(request):
            raise _build_unsupported_error(feature)
        completions = self.tests if request.kind == Kind.TESTS else self.solutions
        order = _get_permutation(request.seed, request.example, len(completions))
        return [completions[order[index]] for index in request.draws]


def _list_targets(task: Task) -> list[tuple[str, Any]]:
    return [(example.id, example.key) for example in task.examples()]


def _build_unsupported_error(feature: str) -> UserError:
    return UserError(
        f"model=pool holds only whole answers, and this strategy needs {feature}. "
        "Use cot, cot_sc, quorum, race or best_of_k, or a live model."
    )


@lru_cache(maxsize=1024)  # the jobs of a sweep run each example consecutively
def _get_permutation(seed: int, example: str, count: int) -> list[int]:
    return Random(f"pool|{seed}|{example}").sample(range(count), count)


def group_by_question(task: Task, examples: Sequence[Example]) -> list[list[Example]]:
    """Group the rows of each question if the `model` column has several values. Otherwise each row is a group."""
    get_source_row = getattr(task, "get_source_row", None)
    if get_source_row is None or len({read_row_model(get_source_row(example)) for example in examples} - {None}) < 2:
        return [[example] for example in examples]
    groups: dict[tuple[str, str], list[Example]] = {}
    for example in examples:
        groups.setdefault((example.problem.statement, repr(example.key)), []).append(example)
    return list(groups.values())


class RecordedSamples:
    """The validated samples of a task. The arguments `samples`, `tokens` and `rewards` are column names."""

    def __init__(self, task: Task, model: str | None, samples: str | None, tokens: str | None, rewards: str | None):
        get_source_row = getattr(task, "get_source_row", None)
        if get_source_row is None or getattr(task, "data_source", "") is None:
            raise UserError("model=pool replays the samples in a file of questions. Set task=qa and task.data=FILE.")
        self._task = task
        self._data_path = Path(getattr(task, "data_source", None) or task.name).expanduser().resolve()
        self._rows: dict[str, SourceRow] = {example.id: get_source_row(example) for example in task.examples()}
        self._first_row = next(iter(self._rows.values()))
        self._requirements: dict[tuple[int, str], tuple[Strategy, StrategyRequirements]] = {}
        self.bindings: dict[str, ModelBinding] = {}  # memoized by `Pool`, by example id
        self.samples: dict[str, list[RecordedSample]] = {}
        self.test_samples: dict[str, list[RecordedSample]] = {}  # completions that hold generated tests
        for example, row in self._rows.items():
            try:
                self.test_samples[example] = [_parse_sample(entry, row) for entry in row.get_list("test_samples") or ()]
                self.samples[example] = read_samples(row, samples, tokens, rewards)
            except ValueError as error:
                raise UserError(f"{row.location}: {error}.") from error
        self._merge_rows()
        self.recorded_model = self._select_model(model) or self._infer_model_name()
        self.model = model or self.recorded_model
        is_autotts = self._first_row.has(AUTOTTS_COLUMN)
        self.active_parameters = AUTOTTS_ACTIVE_PARAMETERS.get(self.recorded_model) if is_autotts else None

    def iter_samples(self) -> Iterator[RecordedSample]:
        return (sample for samples in self.samples.values() for sample in samples)

    @cached_property
    def hash(self) -> str:
        digest = hashlib.sha256()
        for sample in chain(self.iter_samples(), *self.test_samples.values()):
            digest.update(ascii((sample.text, sample.tokens, sample.rewards, sample.is_truncated)).encode())
        return digest.hexdigest()[:16]

    @cached_property
    def estimation_notes(self) -> list[str]:
        """A notice for each kind of token count that was not recorded."""
        notes = []
        if any(sample.text and not sample.tokens for sample in self.iter_samples()):
            notes.append("has samples with no token count, so their tokens are estimated from their length")
        if not all(sample.prompt_tokens for sample in self.iter_samples()):
            notes.append("has its prompt tokens estimated from the length of each question")
        return notes

    @cached_property
    def reward_range(self) -> tuple[float, float] | None:
        rewards = [reward for sample in self.iter_samples() for reward in sample.rewards]
        return (min(rewards), max(rewards)) if rewards else None

    @cached_property
    def recorded_by(self) -> str:
        if self._first_row.has(AUTOTTS_COLUMN):
            return "AutoTTS (Zheng et al. 2026)"
        return str(self._first_row.get("recorded_by") or f"the maker of {self._data_path.name}")

    def check_probes(self, thinking_tokens: int) -> None:
        for example, samples in self.samples.items():
            if any(sample.probes is None for sample in samples):
                raise UserError(
                    f"{self._rows[example].location}: model.thinking_tokens requires intermediate answers, "
                    "but these samples have no probes."
                )
            if thinking_tokens < (first := max(sample.probe_tokens for sample in samples)):
                raise UserError(
                    f"model.thinking_tokens must be at least {first} (the first probe), got {thinking_tokens}."
                )

    def get_requirements(self, strategy: Strategy, model: str) -> "StrategyRequirements":
        if (key := (id(strategy), model)) not in self._requirements:
            requirements = StrategyRequirements.from_strategy(strategy, self._task.examples()[0].problem, model)
            self._requirements[key] = strategy, requirements
        return self._requirements[key][1]

    def _merge_rows(self) -> None:
        """Give each example the samples of all rows of its question, attributed to the model of their row."""
        row_models = {example: read_row_model(row) for example, row in self._rows.items()}
        if len(set(row_models.values()) - {None}) < 2:
            return
        for example, samples in self.samples.items():
            for sample in samples:
                sample.model = sample.model or row_models[example]
        for group in group_by_question(self._task, self._task.examples()):
            merged = [sample for example in group for sample in self.samples[example.id]]
            self.samples |= {example.id: merged for example in group}

    def _select_model(self, name: str | None) -> str | None:
        """Keep only the samples of model `name`, so that no vote mixes models. Return the model's name, if known."""
        models = sorted({sample.model or "unnamed" for sample in self.iter_samples()})
        if len(models) == 1:
            return next(self.iter_samples()).model
        if name not in models:
            choices = "; ".join(models)
            raise UserError(f"{self._data_path} has samples of several models. Set model.name to one of: {choices}.")
        for example, samples in self.samples.items():
            samples[:] = [sample for sample in samples if (sample.model or "unnamed") == name]
            if not samples:
                raise UserError(f"{self._rows[example].location}: no samples of {name}.")
        return name

    def _infer_model_name(self) -> str:
        if model := read_row_model(self._first_row):
            return model
        # AutoTTS keeps each model's files in a directory named after it.
        return self._data_path.parent.name if self._first_row.has(AUTOTTS_COLUMN) else self._data_path.stem


def read_samples(row: SourceRow, samples: str | None, tokens: str | None, rewards: str | None) -> list[RecordedSample]:
    """Parse the samples of `row`, or raise `ValueError`. The other arguments name columns; None uses the defaults."""
    column, entries = _find_list_column(row, samples, SAMPLE_COLUMNS)
    if entries is None:
        raise ValueError("no list-valued samples column was found. Set model.samples_column")
    if not entries:
        raise ValueError(f"'{column}' has no samples")
    parsed = [_parse_sample(entry, row) for entry in entries]
    for sample, count in zip(parsed, _get_per_sample_values(entries, row, tokens, TOKEN_COLUMNS), strict=False):
        if tokens or sample.tokens is None:
            sample.tokens = _parse_token_count(count)
    for sample, reward in zip(parsed, _get_per_sample_values(entries, row, rewards, REWARD_COLUMNS), strict=False):
        if rewards or not sample.rewards:
            sample.rewards = _parse_rewards(reward)
    for sample, model in zip(parsed, _get_per_sample_values(entries, row, None, ("model",)), strict=False):
        sample.model = sample.model or _parse_text(model) or None
    return parsed


def read_row_model(row: SourceRow) -> str | None:
    """Return the `model` cell, unless it is blank or lists a model for each sample."""
    return None if row.get_list("model") is not None else str(row.get("model") or "").strip() or None


def format_answer_line(answer: Any) -> str:
    """Format an AutoTTS answer as a completion. AutoTTS recorded only the answer of each chain."""
    return "" if answer in (None, "", AUTOTTS_NO_ANSWER) else f"Answer: {answer}"


def _find_list_column(row: SourceRow, name: str | None, default_names: Sequence[str]) -> tuple[str, list[Any] | None]:
    for column in [name] if name else default_names:
        if (entries := row.get_list(column)) is not None:
            return column, entries
    if name:
        raise ValueError(f"'{name}' is not a list" if row.has(name) else f"there is no column '{name}'")
    return "", None


def _get_per_sample_values(
    entries: Sequence[Any], row: SourceRow, name: str | None, default_names: Sequence[str]
) -> list[Any]:
    """Return the values of a parallel list column, or of the field `name` in each sample, or an empty list."""
    if name and not row.has(name):
        fields = [_normalize_keys(entry) for entry in entries if isinstance(entry, Mapping)]
        if len(fields) == len(entries) and any(name.casefold() in entry_fields for entry_fields in fields):
            return [entry_fields.get(name.casefold()) for entry_fields in fields]
    column, values = _find_list_column(row, name, default_names)
    if not values or (not name and isinstance(values[0], bool)):  # booleans are grades, not rewards
        return []
    if len(values) != len(entries):
        raise ValueError(f"'{column}' must have {len(entries)} entries, one per sample, but has {len(values)}")
    return values


def _normalize_keys(entry: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().casefold(): value for name, value in entry.items()}


def _parse_sample(entry: Any, row: SourceRow) -> RecordedSample:
    if isinstance(entry, Mapping):
        fields = _normalize_keys(entry)
        if "text" not in fields:
            raise ValueError(f"a sample has no 'text' field. Its fields are: {', '.join(fields)[:200]}")
        return RecordedSample(
            _parse_text(fields["text"]),
            _parse_token_count(fields.get("tokens", fields.get("completion_tokens"))),
            _parse_rewards(fields.get("reward")),
            _parse_token_count(fields.get("prompt_tokens")),
            is_truncated="length" in (fields.get("finish"), fields.get("finish_reason")),
            model=_parse_text(fields.get("model")) or None,
        )
    if isinstance(entry, list) and len(entry) == 3 and isinstance(entry[0], list):
        probes, tokens, answer = entry
        interval = _parse_token_count(row.get("probe_freq")) or AUTOTTS_PROBE_TOKENS
        text = format_answer_line(answer)
        return RecordedSample(text, _parse_token_count(tokens), probes=probes, probe_tokens=interval)
    return RecordedSample(_parse_text(entry))


def _parse_text(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"a sample must be a string or an object with 'text', got {str(value)[:60]}")
    return "" if _is_missing(value) else str(value)


def _is_missing(value: Any) -> bool:
    return value in (None, "") or (
        isinstance(value, float) and math.isnan(value)
    )  # pandas writes a missing value as NaN


def _parse_token_count(value: Any) -> int | None:
    """Parse a token count. Return None if it is missing, which some tools write as 0 or -1."""
    if _is_missing(value):
        return None
    number = _parse_number(value, "a token count")
    if not number.is_integer() or number > 1e12:
        raise ValueError(f"a token count must be an integer, got {str(value)[:60]}")
    return int(number) if number > 0 else None


def _parse_rewards(value: Any) -> tuple[float, ...]:
    if _is_missing(value):
        return ()
    return tuple(_parse_number(reward, "a reward") for reward in (value if isinstance(value, list) else [value]))


def _parse_number(value: Any, description: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{description} must be a number, got {str(value)[:60]}")
    return number
