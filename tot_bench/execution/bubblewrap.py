"""The default executor: CPython inside bubblewrap, with one warm fork server for each CPU."""

import asyncio
import json
import os
import shutil
import site
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from tot_bench.core import UserError

from .executor import Execution, ExecutionRequest, Executor, ExecutorError, Outcome

SERVER_VERSION = 2  # increment when a change to the fork server can change a result
SERVER_PATH = Path(__file__).with_name("fork_server.py")
TMP_BYTES = 64 << 20
LIBRARY_PATHS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
ENVIRONMENT = {
    "HOME": "/tmp",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # each further arena reserves 64 MiB of the address space limit
}
INSTALL_HINT = (
    "It requires Linux with user namespaces, and bubblewrap 0.7 or later: `apt install bubblewrap`, "
    "`dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`. "
    "Or set task.executor to an executor of your own (docs/code.md)."
)


class Bubblewrap(Executor):
    """Runs programs without network access. Only Python and its installed packages are visible, read-only."""

    import_paths: tuple[str, ...] = ()  # further directories, mounted read-only and added to `sys.path`
    preload: tuple[str, ...] = ()  # modules imported once, before forking

    async def run(self, request: ExecutionRequest) -> Execution:
        pool = _get_pool(self._build_command(), request.is_grading)
        return await asyncio.wrap_future(pool.threads.submit(pool.run, request))

    def check(self) -> None:
        for path in self.import_paths:
            if not Path(path).expanduser().is_dir():
                raise UserError(f"task.executor.import_paths must list directories, got {path!r}.")
        try:
            pool = _get_pool(self._build_command(), False)
            outcome = pool.threads.submit(pool.run, ExecutionRequest("")).result().load
            if outcome.status != "passed":
                raise ExecutorError(f"an empty program failed: {outcome.detail}")
        except ExecutorError as error:
            raise UserError(
                f"Programs run only in a sandbox, which is unavailable ({error}). {INSTALL_HINT}"
            ) from error

    @property
    def environment_id(self) -> str | None:
        if self.import_paths or self.preload:  # their code may change between runs
            return None
        return f"{type(self).__qualname__} {SERVER_VERSION} {sys.version}"

    def _build_command(self) -> tuple[str, ...]:
        return _build_command(os.environ.get("PATH"), self.import_paths, self.preload)


@cache
def _build_command(search_path: str | None, import_paths: Sequence[str], preload: Sequence[str]) -> tuple[str, ...]:
    bwrap = shutil.which("bwrap", path=search_path)
    if bwrap is None:
        raise ExecutorError("bwrap is not on PATH")
    python = str(Path(sys.executable).resolve())
    python_paths = [str(Path(path).expanduser().resolve()) for path in (*import_paths, *site.getsitepackages())]
    libraries = [str(Path(sys.base_prefix).resolve() / name) for name in ("lib", sys.platlibdir)]
    mounts = dict.fromkeys([*LIBRARY_PATHS, *libraries, python, *python_paths])
    return (
        bwrap,
        *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--hostname", "sandbox"),
        *("--die-with-parent", "--new-session", "--as-pid-1"),  # a process cannot signal PID 1 of its own namespace
        *("--size", str(TMP_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(argument for path in mounts for argument in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(SERVER_PATH), "/fork_server.py", "--proc", "/proc", "--dev", "/dev"),
        *("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/"),
        *(python, "-S", "-B", "-P", "/fork_server.py", json.dumps([python_paths, preload])),
    )


class ServerPool:
    """One thread for each CPU, each of which owns a fork server."""

    def __init__(self, command: Sequence[str]) -> None:
        self.threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "sandbox")
        self._command = command
        self._local = threading.local()

    def run(self, request: ExecutionRequest) -> Execution:
        """Send `request` to the calling thread's server, and wait for the result."""
        server: subprocess.Popen[bytes] = vars(self._local).pop("server", None) or self._start_server()
        assert server.stdin and server.stdout
        message = [request.program, request.tests, request.limits._asdict(), request.capture_output]
        with suppress(BrokenPipeError):
            server.stdin.write(json.dumps(message).encode() + b"\n")
            server.stdin.flush()
        response = server.stdout.readline()
        if not response.endswith(b"\n"):
            cause = " ".join(server.communicate()[1].decode(errors="replace").split())[-300:]
            raise ExecutorError(f"the sandbox exited with status {server.returncode}: {cause or 'no message'}")
        outcomes, output, is_reusable = json.loads(response)
        if is_reusable:
            self._local.server = server
        else:
            server.communicate()
        load, *tests = map(Outcome._make, outcomes)
        return Execution(load, tests, output)

    def _start_server(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=pipe, env=ENVIRONMENT, process_group=0
            )
        except OSError as error:
            raise ExecutorError(f"the sandbox could not start: {error}") from error


@cache
def _get_pool(command: Sequence[str], is_grading: bool) -> ServerPool:
    """Return the pool for `command`. Grading has its own, because a fork inherits its server's memory."""
    return ServerPool(command)
