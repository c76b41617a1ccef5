"""Checksum-verified access to third-party files that are not shipped, and replay of the Tree of Thoughts logs.

The paper's files are from github.com/princeton-nlp/tree-of-thought-llm (MIT, Shunyu Yao).
"""

import ast
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

from tot_bench.core import Completion, Prompts, Request, Task, UserError
from tot_bench.core.task import find_prompt_directories
from tot_bench.core.usage import allocate_proportionally

TokenCounts = tuple[int, int]  # prompt tokens, completion tokens
LoggedCompletions = tuple[Sequence[Completion], TokenCounts]  # the counts are charged for each unlogged sample


@dataclass(frozen=True)
class RemoteRepository:
    name: str  # subdirectory of the cache
    commit: str
    base_url: str
    checksums: Path  # one "path SHA-256" line per file
    setting: str  # the config key for a local copy

    def fetch(self, path: str, local_copy: str | Path | None, cache_dir: str | None) -> Path:
        """Return the verified file `path`, from `local_copy` if present, else from the cache, else by download."""
        import pooch

        download_directory = (Path(cache_dir).expanduser() if cache_dir else pooch.os_cache("tot_bench")) / self.name
        downloader = pooch.create(path=download_directory, base_url=self.base_url)
        downloader.load_registry(self.checksums)
        directory = Path(local_copy).expanduser() if local_copy else None
        if directory and not directory.is_dir():
            raise UserError(f"{self.setting} must be an existing directory, got {directory}.")
        if directory and (directory / path).is_file():
            if pooch.file_hash(directory / path) != downloader.registry[path]:
                raise UserError(f"{directory / path} differs from the authors' file at commit {self.commit[:7]}.")
            return directory / path
        pooch.get_logger().setLevel("WARNING")
        try:
            return Path(downloader.fetch(path))
        except ValueError as error:
            raise UserError(f"{self.base_url}{path} has the wrong SHA-256 and was discarded.") from error
        except OSError as error:
            raise UserError(
                f"Could not download {self.base_url}{path}. Save it as {(directory or download_directory) / path}, "
                f"or set {self.setting} to a checkout of that repository."
            ) from error


@dataclass
class LoggedModel(ABC):
    """A model that replays the completions logged for one example."""

    read_log: Callable[[str], Any]
    log_index: int  # the example's index in each log

    @abstractmethod
    def get_logged_completions(self, request: Request) -> LoggedCompletions: ...

    async def complete(self, request: Request) -> Sequence[Completion]:
        completions, tokens = self.get_logged_completions(request)
        unanswered = Completion("", *tokens, finish="unanswered")
        return [completions[index] if index < len(completions) else unanswered for index in request.draws]


def get_token_usage(log: Sequence[Mapping[str, Any]], index: int) -> TokenCounts:
    """Return one example's token counts, as the difference between the log's running totals."""
    get_totals = itemgetter("prompt_tokens", "completion_tokens")
    prompt_total, completion_total = get_totals(log[index]["usage_so_far"])
    previous_prompt, previous_completion = get_totals(log[index - 1]["usage_so_far"])
    if index == 0 or previous_prompt > prompt_total:  # a restart resets the totals
        return prompt_total, completion_total
    return prompt_total - previous_prompt, completion_total - previous_completion


def get_logged_solutions(log: Sequence[Mapping[str, Any]], index: int) -> LoggedCompletions:
    """Return one example's logged solutions, with its completion tokens allocated by text length."""
    texts = log[index]["ys"]
    prompt_tokens, completion_tokens = get_token_usage(log, index)
    token_counts = allocate_proportionally(completion_tokens, [len(text) for text in texts])
    completions = [Completion(text, prompt_tokens, count) for text, count in zip(texts, token_counts, strict=True)]
    return completions, (prompt_tokens, completion_tokens // len(texts))


COMMIT = "ab400345c5ea39d28ea6d7d3be0e417b11113c87"
REPOSITORY = RemoteRepository(
    name="paper",
    commit=COMMIT,
    base_url=f"https://raw.githubusercontent.com/princeton-nlp/tree-of-thought-llm/{COMMIT}/",
    checksums=Path(__file__).with_name("paper_checksums.txt"),
    setting="paper_dir",
)


class PaperTask(Task):
    """A task that can load the examples, prompts and logs of the Tree of Thoughts paper."""

    prompt_file: ClassVar[str]  # the authors' prompts, which the templates in prompts/paper/ wrap

    paper_dir: str | None = None
    cache_dir: str | None = None

    def fetch_paper_file(self, path: str) -> Path:
        """Return a verified local copy of `path` in the authors' repository."""
        return _fetch_cached_file(path, self.paper_dir, self.cache_dir)

    def read_paper_log(self, path: str) -> Any:
        """Return the parsed JSON file `path`. The result is cached and must not be mutated."""
        return _read_json(self.fetch_paper_file(path))

    def read_paper_lines(self, path: str) -> list[str]:
        return self.fetch_paper_file(path).read_text(encoding="utf-8").splitlines()

    @cached_property
    def templates(self) -> Prompts:
        if self.prompts != "paper":
            return super().templates
        directories = find_prompt_directories(type(self))
        directories = [*(directory / "paper" for directory in directories), *directories]
        constants = {"paper": read_string_constants(self.fetch_paper_file(self.prompt_file))}
        return Prompts(directories, instructions=self.instructions, system=self.system, constants=constants)


@cache
def _fetch_cached_file(path: str, paper_dir: str | None, cache_dir: str | None) -> Path:
    return REPOSITORY.fetch(path, paper_dir, cache_dir)


def read_string_constants(module: Path) -> dict[str, str]:
    """Return the top-level `name = "text"` assignments of a Python file without executing it."""
    constants = {}
    for statement in ast.parse(module.read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text))):
                constants[name] = text
    return constants


@cache
def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes())
