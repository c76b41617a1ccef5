"""HumanEval, MBPP and CodeT's recorded samples, downloaded from pinned commits and verified by checksum."""

import gzip
import hashlib
import json
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from tot_bench.core import UserError

from ..common.data import Row
from ..common.data.rows import normalize_column_name
from ..common.paper import RemoteRepository
from .task import Code

CHECKSUMS_PATH = Path(__file__).with_name("checksums.txt")


def _build_repository(name: str, commit: str, directory: str) -> RemoteRepository:
    base_url = f"https://raw.githubusercontent.com/{name}/{commit}/{directory}/"
    return RemoteRepository(name.partition("/")[2].lower(), commit, base_url, CHECKSUMS_PATH, "task.data")


HUMANEVAL = _build_repository("openai/human-eval", "b9453e8f1865df0a0057a1383767caa400acfbcf", "data")
CODET_COMMIT = "35f54d60b152cc31d134b788e702878ad613d9f7"
CODET_PROBLEMS = _build_repository("microsoft/CodeT", CODET_COMMIT, "CodeT/data/dataset")
CODET_SAMPLES = _build_repository("microsoft/CodeT", CODET_COMMIT, "CodeT/data/generated_data")
RECORDING_NAME = "HumanEval_davinci002_temp0.8_topp0.95_num100_max300_{}.jsonl"


class HumanEval(Code):
    """HumanEval (Chen et al. 2021, arXiv 2107.03374)."""

    name: str = "humaneval"

    @cached_property
    def data_source(self) -> str:
        return _resolve_data(self, HUMANEVAL, "HumanEval.jsonl.gz")


class MBPP(Code):
    """Sanitized MBPP (Austin et al. 2021, arXiv 2108.07732), with the function signatures that CodeT added."""

    name: str = "mbpp"

    @cached_property
    def data_source(self) -> str:
        return _resolve_data(self, CODET_PROBLEMS, "mbpp_sanitized_for_code_generation.jsonl")


def _resolve_data(task: Code, repository: RemoteRepository, name: str) -> str:
    """Return the file `name` from a checkout in `task.data`, else `task.data` itself, else the download."""
    if task.data:
        return str(next(Path(task.data).expanduser().rglob(name), task.data))
    return str(repository.fetch(name, None, task.cache_dir))


class CodeTRecording(Code):
    """HumanEval without its examples, with code-davinci-002's programs and tests (Chen et al. 2022, 2207.10397)."""

    name: str = "humaneval_codet"
    pool_dir: str | None = None

    @cached_property
    def data_source(self) -> str:
        return str(self._fetch_file(CODET_PROBLEMS, "HumanEval_for_code_generation.jsonl"))

    def _read_rows(self) -> dict[str, Row]:
        test_problems = self._read_records(CODET_PROBLEMS, "HumanEval_for_test_case_generation.jsonl")
        test_prompts = {record["task_id"]: record["prompt"] for record in test_problems}
        programs, tests = self._read_samples("code_solution"), self._read_samples("test_case")
        rows = {}
        for row_id, row in super()._read_rows().items():
            cells = {
                "samples": programs[row.get("prompt")],
                "test_samples": tests[test_prompts[row_id]],
                "model": "code-davinci-002",
                "recorded_by": "CodeT (Chen et al. 2022)",
            }
            rows[row_id] = Row(row.location, {**row.cells, **{normalize_column_name(k): v for k, v in cells.items()}})
        return rows

    def _read_samples(self, kind: str) -> dict[str, list[dict[str, Any]]]:
        """Return the samples by prompt. A sample's token count is its total log-probability over its mean."""
        samples = defaultdict(list)
        for record in self._read_records(CODET_SAMPLES, RECORDING_NAME.format(kind)):
            for text, total, mean in zip(record["samples"], record["sum_logprob"], record["mean_logprob"], strict=True):
                samples[record["prompt"]].append({"text": text, "tokens": round(total / mean) if mean else None})
        return samples

    def _read_records(self, repository: RemoteRepository, name: str) -> list[dict[str, Any]]:
        path = self._fetch_file(repository, name)
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
            if f"{name} {hashlib.sha256(content).hexdigest()}" not in CHECKSUMS_PATH.read_text():
                raise UserError(f"{path} differs from the authors' file at commit {repository.commit[:7]}.")
        return list(map(json.loads, content.splitlines()))

    def _fetch_file(self, repository: RemoteRepository, name: str) -> Path:
        """Return the file `name`, plain or compressed, from below `task.data` or `pool_dir`, or else download it."""
        directory = self.data or self.pool_dir
        path = next(Path(directory).expanduser().rglob(f"{name}*"), None) if directory else None
        if path and path.suffix == ".gz":
            return path
        return repository.fetch(name, path.parent if path else directory, self.cache_dir)
