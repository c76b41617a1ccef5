"""Convert the logs of Inspect and lm-eval to one record per question, with its samples as `model=pool` reads them."""

import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tot_bench.core import UserError

from .rows import format_messages, get_message_text, is_list_literal, parse_literal, to_list

logger = logging.getLogger(__name__)

Record = dict[str, Any]

INSPECT_SUFFIX = ".eval"
MAX_ARCHIVE_BYTES = 2_000_000_000  # decompressed. Most of it is transcripts, which are discarded while reading

_LM_EVAL_FILE = re.compile(r"samples_(?P<task>.+)_(?P<date>\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl(?:\.gz)?")


def convert_json_log(file: Path, documents: Sequence[Any]) -> list[Record] | None:
    """Return the records of the JSON `documents` of a file, or None if they are not a log."""
    match documents:
        case [{"eval": {"model": _, "task": _}} as log]:
            with _report_invalid_log(file, "Inspect"):
                return _convert_inspect_log(file, log["eval"]["model"], log.get("samples") or ())
        case [{"doc_id": _, "resps": _}, *_]:
            with _report_invalid_log(file, "lm-eval"):
                return _convert_lm_eval_log(file, documents)
    return None


def read_inspect_archive(file: Path) -> list[Record]:
    """Return the records of an `.eval` file: a Zstandard zip with one JSON member per question and epoch."""
    from backports.zstd import ZstdError, zipfile

    with _report_invalid_log(file, "Inspect", zipfile.BadZipFile, ZstdError), zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
            raise UserError(f"{file} decompresses to more than the limit of {MAX_ARCHIVE_BYTES / 1e6:,.0f} MB.")
        names = dict.fromkeys(archive.namelist())  # a retried sample is appended under the same name
        header = json.loads(archive.read("header.json" if "header.json" in names else "_journal/start.json"))
        samples = (json.loads(archive.read(name)) for name in names if re.fullmatch(r"samples/.+\.json", name))
        return _convert_inspect_log(file, header["eval"]["model"], samples)


@contextmanager
def _report_invalid_log(file: Path, harness: str, *error_types: type[Exception]) -> Iterator[None]:
    error_types += (LookupError, TypeError, ValueError, AttributeError, RecursionError, zlib.error)
    try:
        yield
    except error_types as error:
        raise UserError(f"{file}: this is not a valid {harness} log ({type(error).__name__}: {error}).") from error


def _convert_inspect_log(file: Path, model: str, entries: Iterable[Record]) -> list[Record]:
    """Group the entries by id, with the samples in epoch order. An entry whose request failed has no sample."""
    records: dict[str, Record] = {}
    failure_count = 0
    for entry in entries:
        if entry.get("error"):
            failure_count += 1
            continue
        record: Record = {
            "id": str(entry["id"]),
            "question": entry["input"] if isinstance(entry["input"], str) else format_messages(entry["input"]),
            "answers": to_list(entry["target"]),
            "choices": entry.get("choices"),
            "metadata": entry.get("metadata"),
            "model": model,
            "recorded_by": "Inspect",
            "samples": [],
        }
        records.setdefault(record["id"], record)["samples"].append(_convert_inspect_sample(entry, model))
    if not records:
        raise UserError(f"{file} has no completed samples. Run Inspect without --no-log-samples.")
    if failure_count:
        logger.warning("%s: skipped %d samples that ended in an error.", file, failure_count)
    for record in records.values():
        record["samples"].sort(key=lambda sample: sample["epoch"])
    return sorted(records.values(), key=lambda record: record["id"].zfill(20))  # archives are in completion order


def _convert_inspect_sample(entry: Record, model: str) -> Record:
    output = entry["output"]
    choice = next(iter(output.get("choices") or ()), {"message": {"content": ""}})  # Inspect scores only the first
    turn_count = sum(message.get("source") == "generate" for message in entry.get("messages") or ())
    # `model_usage` covers every turn, but also the requests of a grader that uses the same model.
    usage = entry.get("model_usage", {}).get(model) if turn_count > 1 else output.get("usage")
    return {
        "epoch": int(entry["epoch"]),
        "text": get_message_text(choice["message"]),
        "finish": "length" if choice.get("stop_reason") in ("max_tokens", "model_length") else "stop",
        **_convert_inspect_usage(usage or {}),
    }


def _convert_inspect_usage(usage: Mapping[str, Any]) -> Record:
    """Return the token counts. Providers differ in whether cached and reasoning tokens are in their subtotals."""
    names = ("total_tokens", "input_tokens", "output_tokens", "reasoning_tokens", "input_tokens_cache_read")
    total, uncached, output, reasoning, cached = (int(usage.get(name) or 0) for name in names)
    tokens = output + reasoning if total == uncached + cached + output + reasoning else output
    return {"tokens": tokens, "prompt_tokens": max(uncached, total - tokens)}


def _convert_lm_eval_log(file: Path, entries: Sequence[Record]) -> list[Record]:
    """Keep one entry per document: lm-eval writes one for each filter, all with the same completions."""
    name = _LM_EVAL_FILE.fullmatch(file.name)
    model = None
    if name:
        with suppress(OSError, ValueError, KeyError):
            model = json.loads(file.with_name(f"results_{name['date']}.json").read_bytes())["model_name"]
    records = []
    for entry in {(entry["doc_id"], entry.get("doc_hash")): entry for entry in entries}.values():
        completions = entry["resps"][0]
        if len(entry["resps"]) > 1 or not all(isinstance(completion, str | None) for completion in completions):
            raise UserError(f"{file} has log-likelihoods, not completions. Use a task of type generate_until.")
        target = entry["target"]
        record = {
            "id": f"{name['task']}/{entry['doc_id']}" if name else entry["doc_id"],
            "question": _get_lm_eval_prompt(entry["arguments"]),
            "answers": parse_literal(target)
            if isinstance(target, str) and is_list_literal(target)
            else to_list(target),
            "metadata": entry["doc"],
            "model": model,
            "recorded_by": "lm-eval",
            "samples": completions,
        }
        records.append(record)
    return records


def _get_lm_eval_prompt(arguments: Any) -> str:
    prompt = arguments["gen_args_0"]["arg_0"] if isinstance(arguments, dict) else arguments[0][0]
    return prompt if isinstance(prompt, str) else format_messages(json.loads(prompt[0]))  # a chat, as JSON in a list
