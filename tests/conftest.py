import importlib.metadata
import logging
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tot_bench.runner.progress import configure_logging

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

# Read at import, before each test's environment is cleaned.
PAPER_DIR = os.environ.get("TOT_BENCH_PAPER_DIR")
SHARED_DIR = os.environ.get("TOT_BENCH_SHARED_DIR") or Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    # A shell starts a background job with SIGINT ignored, and subprocesses that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    configure_logging()
    logging.getLogger("tot_bench").propagate = True  # for caplog
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OPENAI_", "TOT_BENCH_"))]:
            patch.delenv(name)
        patch.setenv("TOT_BENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOT_BENCH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def shared_dir():
    """Return the directory of public data files, which are not in the repository."""
    if not Path(SHARED_DIR, "benchmarks").is_dir():
        pytest.skip("set TOT_BENCH_SHARED_DIR to a directory with the public files that CONTRIBUTING.md lists")
    return Path(SHARED_DIR).resolve()


@pytest.fixture(scope="session")
def paper_dir():
    if not PAPER_DIR or not Path(PAPER_DIR, "logs").is_dir():
        pytest.skip("set TOT_BENCH_PAPER_DIR to a checkout of princeton-nlp/tree-of-thought-llm")
    return str(Path(PAPER_DIR).resolve())


@pytest.fixture(scope="session")
def paper_dir_with_prompts(paper_dir, tmp_path_factory):
    """Return a copy of `paper_dir` with the prompt files from the authors' package, if it lacks them."""
    if Path(paper_dir, "src/tot/prompts").is_dir():
        return paper_dir
    try:
        prompts = importlib.metadata.distribution("tree-of-thoughts-llm").locate_file("tot/prompts")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the authors' prompts: pip install --no-deps tree-of-thoughts-llm==0.1.0")
    directory = tmp_path_factory.mktemp("paper")
    for file in Path(paper_dir).rglob("*"):
        if file.is_file():
            destination = directory / file.relative_to(paper_dir)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
    shutil.copytree(prompts, directory / "src/tot/prompts")
    return str(directory)
