"""Tests of checksum-verified downloads, from a loopback server that mocks the authors' repository."""

import hashlib
import json
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tot_bench.core import UserError
from tot_bench.tasks.common import paper
from tot_bench.tasks.game24.task import Game24
from tot_bench.tasks.qa import autotts

FILE = "src/tot/data/24/24.csv"
CONTENT = b"Rank,Puzzles\n" + b"1,1 1 4 6\n" * 900 + b"901,10 4 5 6\n"
CHAINS_FILE = "Qwen3-4B/aime25.json"
CHAINS = json.dumps([{"question": "6 times 7?", "gold_answer": "42", "each_branch": [[["41"], 700, "42"]]}]).encode()


def write_file(directory, content, file=FILE):
    (directory / file).parent.mkdir(parents=True, exist_ok=True)
    (directory / file).write_bytes(content)


@pytest.fixture
def server(tmp_path, monkeypatch):
    write_file(tmp_path / "remote", CONTENT)
    write_file(tmp_path / "remote", CHAINS, CHAINS_FILE)
    checksums = [
        f"{file} {hashlib.sha256(data).hexdigest()}" for file, data in [(FILE, CONTENT), (CHAINS_FILE, CHAINS)]
    ]
    (tmp_path / "sums.txt").write_text("\n".join(checksums))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "remote")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        overrides = {"base_url": f"http://127.0.0.1:{server.server_port}/", "checksums": tmp_path / "sums.txt"}
        monkeypatch.setattr(paper, "REPOSITORY", replace(paper.REPOSITORY, **overrides))
        monkeypatch.setattr(autotts, "REPOSITORY", replace(autotts.REPOSITORY, **overrides))
        yield server
        server.shutdown()


def stop_server(server):
    server.shutdown()
    server.server_close()


def load_puzzle_ids(tmp_path, **settings):
    paper._fetch_cached_file.cache_clear()
    return [example.id for example in Game24(split="paper", cache_dir=str(tmp_path), **settings).examples()]


def test_a_file_is_downloaded_once(server, tmp_path):
    assert load_puzzle_ids(tmp_path) == ["4 5 6 10"]
    stop_server(server)
    assert load_puzzle_ids(tmp_path) == ["4 5 6 10"]


def test_a_file_with_the_wrong_hash_is_discarded(server, tmp_path):
    write_file(tmp_path / "remote", CONTENT + b"902,1 2 3 4\n")
    with pytest.raises(UserError, match="wrong SHA-256"):
        load_puzzle_ids(tmp_path)
    assert not [path for path in (tmp_path / "paper").rglob("*") if path.is_file()]


def test_download_error_names_a_working_manual_path(server, tmp_path):
    stop_server(server)
    with pytest.raises(UserError) as error:
        load_puzzle_ids(tmp_path)
    url = paper.REPOSITORY.base_url + FILE
    assert f"Could not download {url}. Save it as {tmp_path / 'paper' / FILE}," in str(error.value)
    write_file(tmp_path / "paper", CONTENT)
    assert load_puzzle_ids(tmp_path) == ["4 5 6 10"]


def test_a_checkout_is_checked_and_needs_no_network(server, tmp_path):
    stop_server(server)
    assert load_puzzle_ids(tmp_path, paper_dir=str(tmp_path / "remote")) == ["4 5 6 10"]
    write_file(tmp_path / "remote", b"edited")
    with pytest.raises(UserError, match="differs from the authors' file"):
        load_puzzle_ids(tmp_path, paper_dir=str(tmp_path / "remote"))
    with pytest.raises(UserError, match="must be an existing directory"):
        load_puzzle_ids(tmp_path, paper_dir=str(tmp_path / "absent"))


def load_questions(tmp_path, **settings):
    task = autotts.AutoTTS(cache_dir=str(tmp_path / "cache"), **settings)
    return [example.problem.statement for example in task.examples()]


def test_the_autotts_files_are_checked_and_downloaded_once(server, tmp_path):
    write_file(tmp_path / "remote", CHAINS + b" ", CHAINS_FILE)
    with pytest.raises(UserError, match="wrong SHA-256"):
        load_questions(tmp_path)
    write_file(tmp_path / "remote", CHAINS, CHAINS_FILE)
    assert load_questions(tmp_path) == ["6 times 7?"]
    stop_server(server)
    assert load_questions(tmp_path) == ["6 times 7?"]


@pytest.mark.parametrize("subdirectory", ["", "autotts", autotts.DATA_DIRECTORY])
def test_partial_autotts_directory_needs_no_network(server, tmp_path, subdirectory):
    stop_server(server)
    write_file(tmp_path / "copy" / subdirectory, CHAINS, CHAINS_FILE)
    assert load_questions(tmp_path, pool_dir=str(tmp_path / "copy")) == ["6 times 7?"]


def test_the_pinned_hashes_are_the_authors(paper_dir_with_prompts):
    for path, pinned in map(str.split, paper.REPOSITORY.checksums.read_text().splitlines()):
        assert hashlib.sha256(Path(paper_dir_with_prompts, path).read_bytes()).hexdigest() == pinned


def test_prompts_are_read_without_running_their_file(tmp_path):
    (tmp_path / "prompts.py").write_text("raise SystemExit\nfirst = '''Say {input}'''\nsecond = str(1)\nthird = 3\n")
    assert paper.read_string_constants(tmp_path / "prompts.py") == {"first": "Say {input}"}
