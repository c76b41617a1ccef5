"""Cache keys, and the view of the cache for one model. Any change to a key invalidates users' caches."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tot_bench.core import Completion, Request, Sampling, UserError

from .cache_database import CacheDatabase

SamplesByIndex = dict[int, Completion]

OPTIONAL_SAMPLING_FIELDS = ("top_p", "top_k", "min_p", "thinking", "reasoning_effort", "thinking_tokens", "logprobs")
_JSON_ENCODER = json.JSONEncoder(sort_keys=True, default=str, check_circular=False)


class LengthBound(NamedTuple):
    """A lower bound on the length of a sample that has not finished."""

    num_tokens: int = 0
    num_chars: int = 0  # of reasoning and text


def compute_digest(value: Any) -> bytes:
    return hashlib.blake2b(_JSON_ENCODER.encode(value).encode(), digest_size=16).digest()


class RequestKeys(dict[tuple[bytes, Sampling], bytes]):
    """The memoized cache keys of one request, by model digest and sampling settings."""

    def __init__(self, request: Request) -> None:
        self.request = request

    def __missing__(self, variant: tuple[bytes, Sampling]) -> bytes:
        return self.setdefault(variant, _compute_cache_key(self.request, *variant))

    def get_row_number_key(self, row_number: str, model: bytes, sampling: Sampling) -> bytes:
        """Return the key under which releases up to 0.2.0 stored this request, with its example at `row_number`."""
        return _compute_cache_key(replace(self.request, example=row_number, content_id=None), model, sampling)


def _compute_cache_key(request: Request, model: bytes, sampling: Sampling) -> bytes:
    """Hash everything that determines a completion, except the sample index."""
    constraint = request.constraint
    is_chained = constraint and constraint.get_next_constraint is not None
    choices = constraint and [list(constraint.choices), constraint.num_choices, is_chained]
    base_settings = [float(sampling.temperature), sampling.max_tokens]
    example = request.content_id or request.example
    parts = [model.hex(), request.prompt, base_settings, request.seed, example, request.scope, choices]
    # Unset fields are omitted, so a request without them keeps its key from format 1.
    extras = dict(_get_optional_settings(sampling))
    if request.chat:
        extras["chat"] = request.chat
    if request.prefix:
        extras["prefix"] = request.prefix
    if request.reasoning_prefix:
        extras["reasoning prefix"] = request.reasoning_prefix
    return compute_digest([*parts, extras] if extras else parts)


@lru_cache
def _get_optional_settings(sampling: Sampling) -> dict[str, Any]:
    settings = {name: value for name in OPTIONAL_SAMPLING_FIELDS if (value := getattr(sampling, name)) is not None}
    settings |= {name: float(settings[name]) for name in ("top_p", "min_p") if name in settings}
    return settings | ({"stop": sampling.stop} if sampling.stop else {})


class ModelCache:
    """The samples and metadata of one model. A different model served under the same name gets separate entries."""

    def __init__(
        self,
        database: CacheDatabase,
        identity: bytes,
        label: str,
        on_notice: Callable[[str], None] = lambda notice: None,
    ) -> None:
        self.identity = identity
        self.is_temperature_swept = False  # if so, a request must not fall back to the server's default
        self.has_hit = False  # a cached sample has been used
        self.fatal_error: UserError | None = None  # once set, all requests of this run fail
        # Samples in flight. Each resolves to its completion, its sender's error, or None if its sender was cancelled.
        self.pending_futures: dict[tuple[bytes, int], asyncio.Future[Completion | Exception | None]] = {}
        self.open_samples: dict[bytes, dict[int, Any]] = {}  # each `StreamedSample` in use, by key and sample index
        self.database = database
        self._label = label
        self._on_notice = on_notice
        self._recorded_adaptations: set[str] = set()
        self._is_in_use = False  # a sample has been used, cached or new
        self._listings = database.get_metadata(identity)  # metadata from the server's `GET /models`
        self._open_listing(self._listings.get("latest listing"))

    @property
    def served_model(self) -> str | None:
        """The model of the samples in use, as listed and as reported by the server. None if it equals the label."""
        names = dict.fromkeys([self._listing, self._served_models.get("latest model")])
        return " as ".join(name for name in names if name and name != self._label) or None

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.2.0, whose results name no served model, cached samples of this model and of no other."""
        first = self._served_models.get("first model")
        is_only_model = first is not None and first == self._served_models.get("latest model")
        return is_only_model and not self._served_models.get("is recorded")

    def select_listed_model(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """Switch to the samples of the model listed by the server's `GET /models`. Call before any sample is used."""
        label, reported = self._label, self._served_models.get("latest model")
        matches = [entry for entry in entries if entry.get("id") in (label, f"{label}:latest")]
        # llama.cpp serves its only model under any name. A server that used to list this name no longer serves it.
        if not matches and (len(entries) != 1 or self._listings.get("lists name", reported == label)):
            return
        listing = _describe_entry((matches or entries)[0], label)
        is_other = not matches and reported is not None and reported not in listing
        first = self._listings.get("first listing", reported if is_other else listing)
        for name, value in {"first listing": first, "latest listing": listing, "lists name": bool(matches)}.items():
            if self._listings.get(name) != value:
                self._listings[name] = value
                self.database.set_metadata(self.identity, name, value)
        if listing != (previous := self._listing or first):
            self.log_notice(f"is now listed as the model {listing!r}, so cached samples of {previous!r} are ignored")
        self._open_listing(listing)

    def get_metadata(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(name, default)

    def set_metadata(self, name: str, value: Any) -> None:
        if self._metadata.get(name) != value:
            self._metadata[name] = value
            self.database.set_metadata(self._model_key, name, value)

    def record_adaptation(self, adaptation: str) -> None:
        """Log how requests differ from the configuration, now and whenever their samples are read from the cache."""
        if adaptation not in self._recorded_adaptations:
            self._recorded_adaptations.add(adaptation)
            self.log_notice(adaptation)
            self.database.add_adaptation(self._model_key, adaptation)

    def log_notice(self, notice: str) -> None:
        self._on_notice(f"{self._label} {notice}")

    def get_samples(self, keys: RequestKeys, sampling: Sampling, sample_indices: Collection[int]) -> SamplesByIndex:
        samples = self.database.get(keys[self._model_key, sampling], sample_indices)
        if len(samples) < len(sample_indices):
            samples |= self._find_samples_by_row_number(keys, sampling, set(sample_indices) - samples.keys())
        if samples and not self.has_hit:
            self.has_hit = self._is_in_use = True
            for adaptation in self.database.get_adaptations(self._model_key):
                self.log_notice(adaptation)
        return samples

    def get_length_bounds(self, keys: RequestKeys, sampling: Sampling) -> dict[int, LengthBound]:
        """Return the bounds of the cancelled samples of a request, by sample index."""
        bounds = self.database.get_metadata(keys[self._model_key, sampling])
        return {int(index): LengthBound(*bound) for index, bound in bounds.items()}

    def set_length_bound(self, keys: RequestKeys, sampling: Sampling, sample_index: int, bound: LengthBound) -> None:
        self.database.set_metadata(keys[self._model_key, sampling], str(sample_index), bound)

    async def store_samples(self, keys: RequestKeys, sampling: Sampling, samples: SamplesByIndex) -> SamplesByIndex:
        """Store the samples of one response, and return them as stored."""
        first = next(iter(samples.values()))
        self._check_served_model(first)
        self._is_in_use = True
        return await self.database.put(keys[self._get_model_key(first.model or self._served_model), sampling], samples)

    def _find_samples_by_row_number(
        self, keys: RequestKeys, sampling: Sampling, sample_indices: Collection[int]
    ) -> SamplesByIndex:
        """Return the samples that releases up to 0.2.0 cached for a row with no id.

        A hit binds the row number to the content id, so the samples follow the row, and no duplicate row shares them.
        """
        if not (content_id := keys.request.content_id):
            return {}
        name = f"row numbers of {content_id.digest}"
        duplicate_indices = dict(self.get_metadata(name, {}))  # by row number
        duplicate_indices.setdefault(keys.request.example, content_id.duplicate_index)
        for row_number, duplicate_index in duplicate_indices.items():
            key = keys.get_row_number_key(row_number, self._model_key, sampling)
            if duplicate_index == content_id.duplicate_index and (samples := self.database.get(key, sample_indices)):
                self.set_metadata(name, self.get_metadata(name, {}) | {row_number: duplicate_index})
                return samples
        return {}

    def _get_model_key(self, model: str | None) -> bytes:
        is_first = model is None or model == self._served_models.get("first model")
        return self._listing_key if is_first else compute_digest([self._listing_key.hex(), model])

    def _open_listing(self, listing: str | None) -> None:
        is_first = listing == self._listings.get("first listing")
        self._listing = listing
        self._listing_key = self.identity if is_first else compute_digest([self.identity.hex(), "listing", listing])
        self._served_models = self.database.get_metadata(self._listing_key)  # as reported in responses
        self._select_model(self._served_models.get("latest model"))

    def _select_model(self, model: str | None) -> None:
        self._served_model, self._model_key = model, self._get_model_key(model)
        self._metadata = self.database.get_metadata(self._model_key)

    def _check_served_model(self, completion: Completion) -> None:
        previous, current = self._served_model, completion.model
        if current and current != previous and not self.fatal_error:
            if previous is None:
                for name, value in {"first model": current, "is recorded": True}.items():
                    self._served_models[name] = value
                    self.database.set_metadata(self._listing_key, name, value)
            elif self._is_in_use:
                self.fatal_error = UserError(
                    f"{self._label} is now served by {current!r}, but earlier samples are from {previous!r}. "
                    f"Run the same command again to use only {current!r}. All cached samples are kept."
                )
            else:
                self.log_notice(f"is now served by {current!r}, so cached samples of {previous!r} are ignored")
            if not self.fatal_error:  # otherwise the finished episodes came from `previous`
                self._served_models["latest model"] = current
            self.database.set_metadata(self._listing_key, "latest model", current)
            self._select_model(current)
        if completion.fingerprint and not self.get_metadata("fingerprint"):
            self.set_metadata("fingerprint", completion.fingerprint)
        elif completion.fingerprint and completion.fingerprint != self.get_metadata("fingerprint"):
            self.record_adaptation("returned more than one fingerprint, so its server configuration may have changed")


def _describe_entry(entry: Mapping[str, Any], label: str) -> str:
    """Identify the weights behind an alias: vLLM and SGLang name them in `root`, llama.cpp gives `meta.size`."""
    name = str(entry.get("root") or entry.get("id")).replace(f"{label}:latest", label)
    match entry:
        case {"meta": {"size": size}}:
            return f"{name} ({size} bytes)"
    return name
