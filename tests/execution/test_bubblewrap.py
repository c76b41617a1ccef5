"""The sandbox's limits, tested with harmless programs against files and sockets that each test creates."""

import asyncio
import os
import socket

import pytest
from sandbox import requires_sandbox

from tot_bench.core import UserError
from tot_bench.execution import Bubblewrap, ExecutionCache, ExecutionRequest, ExecutorError, Limits, bubblewrap

LIMITS = Limits(cpu_seconds=0.1, wall_seconds=0.3, memory_mb=256, output_mb=1)


def execute(program, tests=(), limits=LIMITS, executor=None, **options):
    request = ExecutionRequest(program, tests, limits, capture_output=True, **options)
    return asyncio.run((executor or Bubblewrap()).run(request))


def test_missing_bubblewrap_raises_with_install_instructions(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"bwrap is not on PATH.*apt install bubblewrap"):
        Bubblewrap().check()


def test_failing_bubblewrap_raises_instead_of_returning_an_outcome(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ExecutorError, match="status 1: bwrap: No permissions"):
        execute("")
    with pytest.raises(UserError, match=r"No permissions.*user namespaces"):
        Bubblewrap().check()


@requires_sandbox
class TestSandbox:
    def test_each_test_has_its_own_outcome(self):
        program = "import os\ndef f(x):\n    while x == 2: pass\n    return os._exit(0) if x == 3 else x"
        tests = ["assert f(1) == 1", "f(2)", "f(3)", "assert f(4) == 5", "f()", "assert f(f) is None", "assert ("]
        outcomes = execute(program, tests).tests
        assert outcomes[:4] == [
            ("passed", ""),
            ("timeout", "CPU time limit exceeded"),
            ("error", "exited with status 0"),
            ("failed", "got 4"),
        ]
        assert outcomes[4].detail.startswith("TypeError: f() missing")
        assert outcomes[5].detail == "got <function f>"
        assert outcomes[6].detail.startswith("SyntaxError")

    @pytest.mark.parametrize(
        ("source", "detail"),
        [
            ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "CPU time limit"),
            ("sum(range(10**12))", "CPU time limit"),
            ("import time; time.sleep(60)", "wall time limit"),
            ("import sys; sys.exit(0)", "SystemExit"),
            ("exit()", "SystemExit"),
            ("import os; os.write(3, b'passed '); os._exit(0)", "exited with status 0"),
            ("while True: print('x' * 9999)", "output limit"),
            ("open('file', 'wb').write(bytes(2 << 20))", "output limit"),
            ("bytearray(300 << 20)", "MemoryError"),
            ("input()", "EOFError"),
            ("import os; os.fork() or os._exit(0)", "PermissionError"),
            ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ],
    )
    def test_limit_fails_the_test_and_not_the_next_program(self, source, detail):
        assert detail in execute("", [source]).tests[0].detail
        assert execute("x = 1", ["assert x == 1"]).passed

    def test_load_failure_applies_to_every_test(self):
        execution = execute("import os; os._exit(0)", ["pass", "pass"])
        assert [execution.load, *execution.tests] == [("error", "exited with status 0")] * 3

    def test_tests_after_max_timeouts_are_skipped(self):
        outcomes = execute("", ["pass", *["while True: pass"] * 2, "pass"], Limits(0.01, max_timeouts=2)).tests
        assert [outcome.status for outcome in outcomes] == ["passed", "timeout", "timeout", "skipped"]

    @pytest.mark.parametrize(
        "call", ["spin()", "thread = threading.Thread(target=spin); thread.start(); thread.join()"]
    )
    def test_running_time_does_not_count_toward_the_wall_limit(self, call):
        program = f"import threading, time\ndef spin():\n    while time.process_time() < 0.4: pass\n{call}"
        assert execute(program, limits=Limits(cpu_seconds=1, wall_seconds=0.1)).passed

    def test_threads_and_installed_packages_work(self):
        program = "import numpy, threading\nthread = threading.Thread(target=print, args=[numpy.sum([1, 2])])"
        assert execute(program, ["thread.start(); thread.join()"], Limits()).output == "3\n"

    def test_user_files_and_environment_are_invisible(self, tmp_path, monkeypatch):
        (path := tmp_path / "file.txt").write_text("private")
        monkeypatch.setenv("TEST_VARIABLE", "private")
        tests = [
            f"open({str(path)!r})",
            f"open({str(path)!r}, 'w')",
            f"open({__file__!r})",
            "os.environ['TEST_VARIABLE']",
        ]
        outcomes = execute("import os", tests, executor=Bubblewrap(preload=("string",))).tests  # starts a new server
        assert [outcome.detail.partition(":")[0] for outcome in outcomes] == [*["FileNotFoundError"] * 3, "KeyError"]
        assert path.read_text() == "private"

    def test_loopback_server_is_unreachable(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            execution = execute(f"import socket; socket.socket().connect({server.getsockname()!r})")
            assert execution.load.detail.startswith("ConnectionRefusedError")
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()

    def test_import_paths_are_importable_and_read_only(self, tmp_path):
        (module := tmp_path / "example_module.py").write_text("value = 7")
        executor = Bubblewrap(import_paths=(str(tmp_path),), preload=("example_module",))
        tests = ["print(example_module.value)", f"os.chmod({str(module)!r}, 0o600)", f"os.remove({str(module)!r})"]
        execution = execute("import os, example_module", tests, executor=executor)
        assert execution.output == "7\n"
        assert all("Read-only file system" in outcome.detail for outcome in execution.tests[1:])

    def test_programs_share_no_files_or_module_state(self):
        program = "import math, os, random\nprint(os.listdir('.'), math.pi, random.random(), hash('a'))\n"
        first_output = execute(program).output
        for _ in range(os.cpu_count() + 1):
            assert execute(program + "math.pi = 3; open('file', 'w').close()").output == first_output

    def test_search_and_grading_use_different_sandboxes(self):
        program = "import os; print(os.readlink('/proc/self/ns/pid'))"
        grading, search = ({execute(program, is_grading=flag).output for _ in range(5)} for flag in (True, False))
        assert not grading & search

    def test_server_is_replaced_after_it_dies(self):
        pool = bubblewrap.ServerPool(Bubblewrap()._build_command())
        assert pool.run(ExecutionRequest("")).passed
        pool._local.server.stdin.write(b"invalid\n")
        with pytest.raises(ExecutorError, match="JSONDecodeError"):
            pool.run(ExecutionRequest(""))
        assert pool.run(ExecutionRequest("")).passed
        pool._local.server.communicate()

    def test_duplicates_run_once_and_results_persist(self, tmp_path):
        request = ExecutionRequest("import os; print(os.urandom(8))", ["assert 1 == 2", "pass"], capture_output=True)

        async def run_duplicates(cache_dir):
            cache = ExecutionCache(Bubblewrap(), cache_dir)
            return await asyncio.gather(*(cache.run(request) for _ in range(4)))

        first, *others = asyncio.run(run_duplicates(str(tmp_path))) + asyncio.run(run_duplicates(str(tmp_path)))
        assert others == [first] * 7
        assert asyncio.run(run_duplicates(str(tmp_path / "other")))[0] != first

    def test_corrupt_cache_is_ignored(self, tmp_path):
        (tmp_path / "executions.sqlite").write_text("not a database" * 99)
        assert execute("", executor=ExecutionCache(Bubblewrap(), str(tmp_path))).passed
