"""The process inside the sandbox. It reads one JSON request per line, and forks a child to run each.

It runs as a script, and imports only the standard library.
"""

import ast
import ctypes
import errno
import gc
import importlib
import json
import math
import os
import random
import re
import resource
import select
import signal
import site
import struct
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, NoReturn

Outcome = tuple[str, str]  # status, detail

COMMON_MODULES = ("bisect", "collections", "copy", "hashlib", "heapq", "itertools", "statistics", "string", "typing")
MIN_LOAD_SECONDS = 1.0
POLL_SECONDS = 0.05
MAX_DETAIL_CHARS = 200
MAX_DETAILED_FAILURES = 20
MAX_OPEN_FILES = 64
SETUP_FAILURE_STATUS = 125
LEFT_OPERAND = "__left_operand__"
MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # differs between runs, and would change the prompts that quote it

PR_SET_DUMPABLE, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 4, 22, 2
CLONE_THREAD = 0x10000
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column of the tables below, AUDIT_ARCH
CLONE, PRLIMIT = (56, 220), (302, 261)
# These create processes or namespaces, hold memory outside the address space, or reach the user's kernel keyring.
DENIED_SYSCALLS = {
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
}
FIRST_RECENT_SYSCALL = 424  # from here on, such as io_uring and clone3, libc falls back to an older call on ENOSYS


def build_seccomp_filter() -> bytes:
    """Assemble a BPF program that allows threads but no processes. RLIMIT_NPROC would not apply to root."""
    column, architecture = ARCHITECTURES[os.uname().machine]
    load, if_equal, if_at_least, if_any_bit, return_value = 0x20, 0x15, 0x35, 0x45, 0x06
    allow = (return_value, 0, 0, 0x7FFF0000)
    deny, not_implemented = ((return_value, 0, 0, 0x50000 | code) for code in (errno.EPERM, errno.ENOSYS))
    load_number, load_architecture, load_first_argument = ((load, 0, 0, offset) for offset in (0, 4, 16))
    # An instruction is (opcode, instructions to skip if true, instructions to skip if false, operand).
    instructions = [load_architecture, (if_equal, 1, 0, architecture), deny]
    instructions += [load_number, (if_at_least, 0, 1, FIRST_RECENT_SYSCALL), not_implemented]
    for numbers in DENIED_SYSCALLS.values():
        if (number := numbers[column]) is not None:
            instructions += [(if_equal, 0, 1, number), deny]
    instructions += [
        (if_equal, 0, 4, CLONE[column]),
        load_first_argument,
        (if_any_bit, 0, 1, CLONE_THREAD),
        allow,
        deny,
    ]
    instructions += [(if_equal, 0, 4, PRLIMIT[column]), load_first_argument, (if_equal, 0, 1, 0), allow, deny]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*instructions, allow])


class ForkServer:
    def __init__(self) -> None:
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(PR_SET_DUMPABLE, 0)  # children cannot open this process's memory or pipes
        instructions = build_seccomp_filter()
        self._instructions = ctypes.create_string_buffer(instructions)
        self._filter = struct.pack("HP", len(instructions) // 8, ctypes.addressof(self._instructions))
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._blocked_seconds = 0.0

    def execute(self, program: str, tests: Sequence[str], limits: dict[str, Any], capture: bool) -> list[Any]:
        """Return the outcomes of loading `program` and of each test, and its stdout if `capture` is set.

        A test that ends the child costs only itself: a new child loads the program again, and runs the rest.
        """
        compiled_tests = list(map(compile_test, tests))
        outcomes: list[Outcome] = []
        self._blocked_seconds = 0.0
        while True:
            (load, *new_outcomes), output = self._run_child(program, compiled_tests[len(outcomes) :], limits, capture)
            outcomes += new_outcomes
            timeout_count = sum(status == "timeout" for status, _ in outcomes)
            if load[0] != "passed":
                outcomes += [load] * (len(tests) - len(outcomes))
            elif self._blocked_seconds >= limits["wall_seconds"] or timeout_count == limits["max_timeouts"]:
                outcomes += [("skipped", "")] * (len(tests) - len(outcomes))
            if len(outcomes) == len(tests):
                return [[load, *outcomes], output]

    def _run_child(
        self, program: str, tests: Sequence[CodeType | str], limits: dict[str, Any], capture: bool
    ) -> tuple[list[Outcome], str]:
        """Fork once. Return the outcomes up to and including the step that ended the child, and its stdout."""
        stdout, stderr, results = descriptors = [os.memfd_create(name) for name in ("stdout", "stderr", "results")]
        token = os.urandom(8).hex()  # marks result records, so that a program's stray writes are not read as results
        if (pid := os.fork()) == 0:
            try:
                for target, source in enumerate((self._null, stdout, stderr, results)):
                    os.dup2(source, target)
                self._restrict_child(limits, len(tests))
                run_steps(program, tests, limits["cpu_seconds"], token)
            finally:
                os._exit(SETUP_FAILURE_STATUS)
        ending = self._wait_for_child(pid, limits["wall_seconds"])
        started, *records = read_file(results).split(token)[1:] or [""]
        output = read_file(stdout) if capture else ""
        for descriptor in descriptors:
            os.close(descriptor)
        if not started and ending == ("error", f"exited with status {SETUP_FAILURE_STATUS}"):
            raise RuntimeError("a child process could not apply its resource limits and seccomp filter")
        outcomes = [(status, detail) for status, _, detail in (record.partition(" ") for record in records)]
        has_load_failed = bool(outcomes) and outcomes[0][0] != "passed"
        return (outcomes if has_load_failed else [*outcomes, ending])[: len(tests) + 1], output

    def _restrict_child(self, limits: dict[str, Any], test_count: int) -> None:
        os.closerange(4, 1024)
        total_seconds = max(limits["cpu_seconds"], MIN_LOAD_SECONDS) + limits["cpu_seconds"] * test_count
        for name, limit in (
            (resource.RLIMIT_CPU, math.ceil(total_seconds) + 1),  # in case the program disables the timer
            (resource.RLIMIT_AS, limits["memory_mb"] << 20),
            (resource.RLIMIT_FSIZE, limits["output_mb"] << 20),
            (resource.RLIMIT_NOFILE, MAX_OPEN_FILES),
            (resource.RLIMIT_CORE, 0),
        ):
            resource.setrlimit(name, (limit, limit))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if self._prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, self._filter):
            raise OSError("seccomp is unavailable")

    def _wait_for_child(self, pid: int, wall_seconds: float) -> Outcome:
        """Wait until the child ends, and return the outcome of the step that it was running, if any."""
        descriptor = os.pidfd_open(pid)
        while not select.select([descriptor], [], [], POLL_SECONDS)[0]:
            self._blocked_seconds += POLL_SECONDS * is_process_blocked(pid)
            if self._blocked_seconds >= wall_seconds:
                os.kill(pid, signal.SIGKILL)
        os.close(descriptor)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if self._blocked_seconds >= wall_seconds:
            return "timeout", "wall time limit exceeded"
        if -exit_code in (signal.SIGPROF, signal.SIGXCPU):
            return "timeout", "CPU time limit exceeded"
        if -exit_code == signal.SIGXFSZ:
            return "error", "output limit exceeded"
        return "error", f"exited with status {exit_code}" if exit_code >= 0 else f"killed by signal {-exit_code}"


def is_process_blocked(pid: int) -> bool:
    """Return whether no thread of the process is running, or waiting for a CPU or a disk."""
    for thread_id in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
        # The thread may have exited since it was listed.
        with suppress(OSError), open(f"/proc/{pid}/task/{thread_id}/stat", "rb") as file:  # noqa: PTH123
            if file.read().rpartition(b")")[2].lstrip().startswith((b"R", b"D")):
                return False
    return True


def run_steps(program: str, tests: Sequence[CodeType | str], cpu_seconds: float, token: str) -> NoReturn:
    """Load `program` and run `tests`, writing a record to descriptor 3 after each. SIGPROF enforces `cpu_seconds`."""
    # Bound first, because the program may replace these attributes.
    write, set_timer, execute, flush, exit_process = os.write, signal.setitimer, exec, sys.stdout.flush, os._exit
    module = sys.modules["program"] = ModuleType("program")  # not "__main__", so a demonstration block does not run
    namespace, failure_count = vars(module), 0
    random.seed(0)
    write(3, f"{token}started".encode())
    for index, step in enumerate((program, *tests)):
        set_timer(signal.ITIMER_PROF, cpu_seconds if index else max(cpu_seconds, MIN_LOAD_SECONDS))
        status, detail = "passed", ""
        try:
            execute(step, namespace)
        except BaseException as error:
            failure_count += 1
            status = "failed" if isinstance(error, AssertionError) else "error"
            if failure_count <= MAX_DETAILED_FAILURES:
                detail = describe_failure(error, namespace)
        namespace.pop(LEFT_OPERAND, None)
        with suppress(OSError, ValueError):  # the program may have closed stdout
            flush()
        write(3, f"{token}{status} {detail}".encode(errors="replace"))
        if index == 0 and status != "passed":
            break
    exit_process(0)


def describe_failure(error: BaseException, namespace: dict[str, Any]) -> str:
    text = type(error).__name__
    with suppress(Exception):  # a `repr` can raise
        if isinstance(error, AssertionError) and LEFT_OPERAND in namespace:
            text = f"got {namespace[LEFT_OPERAND]!r}"
        elif message := str(error):
            text += f": {message}"
    return MEMORY_ADDRESS.sub("", text[: 2 * MAX_DETAIL_CHARS])[:MAX_DETAIL_CHARS]


@lru_cache(maxsize=2048)
def compile_test(source: str) -> CodeType | str:
    """Compile a test so that a final `assert a == b` stores `a`. Return invalid source as it is, to fail when run."""
    try:
        tree = ast.parse(source)
        match tree.body:
            case [*_, ast.Assert(test=ast.Compare(left=left) as comparison)]:
                target = ast.copy_location(ast.Name(LEFT_OPERAND, ast.Store()), left)
                comparison.left = ast.copy_location(ast.NamedExpr(target, left), left)
        return compile(tree, "<test>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source


def read_file(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def get_tmp_state() -> tuple[int, ...]:
    """Return values that change when a program modifies anything in /tmp."""
    return os.stat("/tmp").st_ctime_ns, os.statvfs("/tmp").f_ffree  # noqa: PTH116


def serve_requests() -> None:
    import_paths, preload = json.loads(sys.argv[1])
    sys.path += import_paths
    site.setquit()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 receives only the signals that it handles
    # Programs get the standard streams, so the protocol uses copies, which a child closes.
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb") as responses:
        os.dup2(2, 1)
        for name in (*COMMON_MODULES, *preload):
            importlib.import_module(name)
        sys.stdout.flush()
        server, initial_state = ForkServer(), get_tmp_state()
        gc.freeze()
        for line in requests:
            response = server.execute(*json.loads(line))
            is_reusable = get_tmp_state() == initial_state
            responses.write(json.dumps([*response, is_reusable]).encode() + b"\n")
            responses.flush()


if __name__ == "__main__":
    serve_requests()
