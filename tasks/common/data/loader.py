"""Resolve `task.data` to a source of rows, and assign ids to the rows and their examples."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice, pairwise, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from tot_bench.core import Example, UserError
from tot_bench.core.request import ATTEMPT_KINDS, ContentId

from .readers import SUFFIXES, check_size, get_format_suffix, read_file, read_parquet
from .rows import Layout, Row, iter_record_rows

Record = dict[str, Any]
SampleKey = tuple[str, int, int]  # (model, seed, sample index)


MAX_ROWS = 500_000
HUB_PREFIX = "hf:"

_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(?::[\w.-]+)?")
_FILE_EXTENSION = re.compile(r"\.[a-z]\w*$", re.IGNORECASE)
_SPLITS = frozenset({"train", "validation", "valid", "val", "dev", "test"})
# Hidden files, Excel's lock files, documentation, and lm-eval's summary.
_METADATA_FILE = re.compile(r"\.|~\$|(?:readme|license|dataset_infos?)\.|results_\d{4}-.+T.+\.json$", re.IGNORECASE)


def load(data: str, layout: Layout, read: Callable[[Row], Example], *, split: str | None = None) -> list[Example]:
    """Load a dataset and convert each row to an example.

    Args:
        data: A file, a directory, the output directory of a run, or a Hugging Face Hub id.
        layout: The columns that the task requires.
        read: Converts a row to an example. Raises `ValueError` to reject the row.
        split: The split of a directory or a Hub dataset.

    Returns:
        The examples. Each id is the row's id, else the id set by `read`, else the 1-based row index.

    Raises:
        UserError: The data cannot be read or a row is invalid. The message names the file and the row.
    """
    examples: list[Example] = []
    rows_by_id: dict[str, Row] = {}
    digest_counts: Counter[str] = Counter()
    for row in read_rows(data, layout, split):
        with add_error_location(row.location):
            example = read(row)
            if not (row.has(layout.id) or example.id):
                example = add_content_id(example, digest_counts)
            examples.append(replace(example, id=_assign_id(row, layout, rows_by_id, example.id)))
    return examples


def read_rows_by_id(data: str, layout: Layout, split: str | None = None) -> dict[str, Row]:
    """Return the rows by id, for tasks that inspect whole columns before building examples."""
    rows: dict[str, Row] = {}
    for row in read_rows(data, layout, split):
        with add_error_location(row.location):
            _assign_id(row, layout, rows)
    return rows


def add_content_id(example: Example, digest_counts: Counter[str]) -> Example:
    """Identify an example without an id by its statement's hash and occurrence index. Updates `digest_counts`."""
    digest = hashlib.blake2b(example.problem.statement.encode(errors="replace"), digest_size=16).hexdigest()
    digest_counts[digest] += 1
    return replace(example, content_id=ContentId(digest, digest_counts[digest] - 1))


def _assign_id(row: Row, layout: Layout, rows_by_id: dict[str, Row], default: str = "") -> str:
    row_id = row.text(layout.id) if row.has(layout.id) else default or str(len(rows_by_id) + 1)
    if row_id in rows_by_id:
        raise ValueError(
            f"'{row_id}' is already at {rows_by_id[row_id].location}, and no two examples may have the same id"
        )
    rows_by_id[row_id] = row
    return row_id


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Convert a `ValueError` to a `UserError` prefixed with `location`."""
    try:
        yield
    except ValueError as cause:
        raise UserError(f"{location}: {cause}.") from cause


def read_rows(data: str, layout: Layout, split: str | None = None) -> list[Row]:
    try:
        rows = list(islice(_iter_source_rows(data, layout, split), MAX_ROWS + 1))
    except OSError as error:
        raise UserError(f"task.data: cannot read {error.filename or data}: {error.strerror or error}.") from error
    if not rows:
        raise UserError(f"{data} has no examples.")
    if len(rows) > MAX_ROWS:
        raise UserError(f"{data} has more than {MAX_ROWS:,} rows, which is the limit. Use a subset.")
    return rows


def _iter_source_rows(data: str, layout: Layout, split: str | None) -> Iterator[Row]:
    path = Path(data).expanduser()
    if data and is_run_directory(path):
        yield from iter_record_rows(path, enumerate(read_run(path), 1), layout)
    elif data and path.exists():
        if split and not path.is_dir():
            raise UserError(f"task.split={split}: {data} is one file, which has no splits. Unset task.split.")
        files = _list_data_files(path, split) if path.is_dir() else [path]
        check_size(data, sum(file.stat().st_size for file in files))
        for file in files:
            yield from read_file(file, layout)
    elif _is_hub_id(data):
        yield from _read_hub(data.removeprefix(HUB_PREFIX), split, layout)
    else:
        similar = get_close_matches(path.name, [file.name for file in path.parent.glob("*")], n=1)
        hint = f" Did you mean {path.parent / similar[0]}?" if similar else ""
        raise UserError(f"task.data: there is no file or directory '{data}'.{hint}")


def _is_hub_id(data: str) -> bool:
    """Return whether `data` is a Hub id. A file extension, or an owner similar to a local directory, implies a path."""
    if data.startswith(HUB_PREFIX):
        return True
    match = _HUB_ID.fullmatch(data)
    if not match or _FILE_EXTENSION.search(data):
        return False
    directories = [path.name for path in Path().iterdir() if path.is_dir()]
    return not get_close_matches(match["owner"], directories, cutoff=0.8)


def _read_hub(hub_id: str, split: str | None, layout: Layout) -> Iterator[Row]:
    """Read `owner/name[:subset]`; `split` defaults to the only split, else "test". `datasets` caches the download."""
    import datasets

    name, _, subset = hub_id.partition(":")
    try:
        builder = datasets.load_dataset_builder(name, subset or None)
        check_size(hub_id, builder.info.download_size or 0)
        builder.download_and_prepare()
        splits = builder.as_dataset()
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        if "gated" in str(error).lower():
            raise UserError(
                f"task.data: {name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, then run "
                "`hf auth login` or set HF_TOKEN. Or download its file, and set task.data to its path."
            ) from error
        raise UserError(
            f"task.data: '{hub_id}' is not a local path and could not be loaded from the Hugging Face Hub: "
            + " ".join(str(error).split())
        ) from error
    split = split or (next(iter(splits)) if len(splits) == 1 else "test")
    if split not in splits:
        raise UserError(f"{hub_id} has no split '{split}'. It has: {', '.join(splits)}.")
    check_size(hub_id, splits[split].data.nbytes)
    return iter_record_rows(f"{hub_id} ({split})", enumerate(splits[split], 1), layout)


def _list_data_files(directory: Path, split: str | None) -> list[Path]:
    """Return the sorted data files. If they are named after splits, return only those of `split` (default "test")."""
    words = {
        file: set(re.split(r"[\W_]+", file.stem.lower()))
        for file in sorted(directory.iterdir())
        if get_format_suffix(file) in SUFFIXES and not _METADATA_FILE.match(file.name)
    }
    if not words:
        raise UserError(f"task.data: {directory} has no file with an extension in {', '.join(SUFFIXES)}.")
    if split is None and len(_SPLITS & set().union(*words.values())) < 2:
        return list(words)
    split = split or "test"
    if files := [file for file in words if split in words[file]]:
        return files
    raise UserError(f"{directory} has no files of the split '{split}'. Set task.data to one of its files.")


def is_run_directory(path: Path) -> bool:
    return (path / "manifest.json").is_file() and (path / "episodes.parquet").is_file()


def read_run(directory: Path) -> Iterator[Record]:
    """Yield one record per example of a run, in the format of `model=pool`. Samples shared by jobs appear once."""
    try:
        jobs = {job["job"]: job for job in json.loads((directory / "manifest.json").read_bytes())["jobs"]}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{directory / 'manifest.json'} is corrupt or was not written by tot_bench.") from error
    episode_columns = ["episode", "job", "example_id", "reference", "requests", "completions", "prompt_tokens"]
    episodes = {row["episode"]: row for row in read_parquet(directory / "episodes.parquet", episode_columns)}
    questions, attempts = _read_nodes(directory, episodes)
    samples = _read_samples(directory, jobs, episodes, attempts)
    if not samples:
        raise UserError(f"{directory} has no complete solutions to replay. Run cot, cot_sc, quorum or best_of_k.")
    for example_id, (question, reference) in questions.items():
        if example_samples := samples.get(example_id):
            row = {"id": example_id, **_parse_question_and_target(question, reference), "samples": example_samples}
            yield row | {"recorded_by": f"the run {directory.resolve().name}"}


def _read_nodes(
    directory: Path, episodes: Mapping[int, Record]
) -> tuple[dict[str, tuple[str, str | None]], dict[int, list[Record]]]:
    """Return (question, reference) by example id, and the complete solutions of each episode in sample order."""
    questions: dict[str, tuple[str, str | None]] = {}
    attempts: defaultdict[int, list[Record]] = defaultdict(list)
    columns = ["episode", "operation", "thought", "raw_score", "spent_tokens", "model"]
    for node in read_parquet(directory / "nodes.parquet", columns):
        episode, thought = episodes[node["episode"]], node.pop("thought")
        if node["operation"] in ATTEMPT_KINDS and node.get("model") in ("generator", None):
            attempts[node["episode"]].append(node)
        elif node["operation"] == "root":
            first_seen = questions.setdefault(episode["example_id"], (thought, episode.get("reference")))
            if first_seen[0] != thought:
                raise UserError(f"{directory} contains several tasks or datasets. Replay a run of only one.")
    return questions, attempts


def _read_samples(
    directory: Path, jobs: Mapping[int, Record], episodes: Mapping[int, Record], attempts: Mapping[int, list[Record]]
) -> dict[str, list[Record]]:
    """Return the samples by example id. `io` samples are used only if the run has no `cot` samples."""
    models, scored_jobs = _build_model_names(jobs), _find_jobs_with_common_scorer(jobs)
    samples_by_kind: dict[str, defaultdict[str, dict[SampleKey, Record]]] = {
        kind: defaultdict(dict) for kind in ATTEMPT_KINDS
    }
    first_seed = min(job["seed"] for job in jobs.values())
    columns = ["episode", "role", "kind", "first_draw", "replies", "finishes", "tokens", "prompt_tokens"]
    for call in read_parquet(directory / "calls.parquet", columns):
        episode = episodes[call["episode"]]
        job, nodes = jobs[episode["job"]], attempts.get(call["episode"], [])
        is_reshuffle = job["source"] == "replayed" and job["seed"] != first_seed  # replays the same samples
        if call["role"] != "generator" or call["kind"] not in ATTEMPT_KINDS or is_reshuffle:
            continue
        model, first_index = models[job["job"]], call["first_draw"]
        tokens = call.get("tokens") or _infer_format_1_token_counts(episode, nodes)[first_index:]
        for offset, (text, finish_reason) in enumerate(zip(call["replies"], call["finishes"], strict=True)):
            sample = samples_by_kind[call["kind"]][episode["example_id"]].setdefault(
                (model, job["seed"], first_index + offset),
                {"text": text, "finish": finish_reason, "model": model, "prompt_tokens": call.get("prompt_tokens")},
            )
            if offset < len(tokens):
                sample["tokens"] = tokens[offset]
            if job["job"] in scored_jobs and first_index + offset < len(nodes) and sample.get("reward") is None:
                sample["reward"] = nodes[first_index + offset].get("raw_score")
    by_example = samples_by_kind["cot"] or samples_by_kind["io"]
    return {example: [samples[key] for key in sorted(samples)] for example, samples in by_example.items()}


def _infer_format_1_token_counts(episode: Record, attempts: Sequence[Record]) -> list[int]:
    """Derive completion lengths from results format 1's running total, if the episode only sampled solutions."""
    requests, count = episode["requests"], len(attempts)
    if episode["completions"] != count or requests not in (1, count):
        return []
    prompt_tokens = episode["prompt_tokens"] // requests
    totals = [0, *(node["spent_tokens"] for node in attempts)]
    increments = [after - before for before, after in pairwise(totals)]
    # The first completion of each request also counts the prompt.
    return [tokens - prompt_tokens for tokens in increments[:requests]] + increments[requests:]


def _build_model_names(jobs: Mapping[int, Record]) -> dict[int, str]:
    """Return each job's model name, extended with the settings that differ between jobs of the same model."""
    settings = {name for job in jobs.values() for name in job if name.startswith("model.") and ".price" not in name}
    settings.discard("model.active_parameters")
    values: defaultdict[tuple[str, str], set[Any]] = defaultdict(set)
    for job, setting in product(jobs.values(), [*settings, "prompts_hash"]):
        values[job["model"], setting].add(job.get(setting))
    names = {job_id: job["model"] for job_id, job in jobs.items()}
    for (model, setting), distinct_values in sorted(values.items()):
        for job_id, job in jobs.items():
            if job["model"] == model and len(distinct_values) > 1:
                names[job_id] += f" {setting.removeprefix('model.')} {job.get(setting)}"
    return names


def _find_jobs_with_common_scorer(jobs: Mapping[int, Record]) -> set[int]:
    """Return the ids of the jobs whose scores are usable as rewards: none if the run used several scorers."""
    scorers = {
        job_id: str([(name, value) for name, value in job.items() if name.startswith("scorer")])
        for job_id, job in jobs.items()
        if job.get("scorer")
    }
    return set(scorers) if len(set(scorers.values())) == 1 else set()


def _parse_question_and_target(statement: str, reference: str | None) -> Record:
    """Recover the question, its lettered choices and its "|"-separated targets from their stored text."""
    if not reference:
        return {"question": statement}
    answers = [reference] if re.search(r"[\\{]", reference) else reference.split(" | ")
    question, separator, rest = statement.rpartition("\nA) ")
    lines = f"A) {rest}".split("\n")
    letters = list(ascii_uppercase[: len(lines)])
    are_lettered = [line[:3] for line in lines] == [f"{letter}) " for letter in letters]
    if separator and len(lines) > 1 and are_lettered and set(answers) <= set(letters):
        return {"question": question, "answer": answers, "choices": [line[3:] for line in lines]}
    return {"question": statement, "answer": answers}
