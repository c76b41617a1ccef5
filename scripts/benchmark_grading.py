"""Compare the speed of grading with the human-eval package, on the same programs and the same number of CPUs.

python -m venv /tmp/human-eval && /tmp/human-eval/bin/pip install human-eval==1.0.3
python scripts/benchmark_grading.py HumanEval.jsonl.gz /tmp/human-eval

The programs are each problem's canonical solution and an incorrect one. No two are equal, so nothing is cached. The
human-eval package has no sandbox, so it runs inside bubblewrap too.
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from tot_bench.core import Example
from tot_bench.core.concurrency import map_concurrently
from tot_bench.execution.bubblewrap import LIBRARY_PATHS
from tot_bench.tasks.code.presets import HumanEval

# Prints the seconds of evaluation, without imports, and the CPU seconds of all its processes.
PEER_PROGRAM = """
import os, sys, time
from human_eval.evaluation import evaluate_functional_correctness
start, start_cpu = time.perf_counter(), sum(os.times()[:4])
evaluate_functional_correctness("samples.jsonl", [1], int(sys.argv[1]), 3.0, "problems.jsonl")
print(time.perf_counter() - start, sum(os.times()[:4]) - start_cpu)
"""

_program_ids = count()


def build_samples(task: HumanEval, copies: int) -> list[tuple[Example, str]]:
    samples = []
    for index in range(copies):
        for example in task.examples():
            body = "    return None\n" if index % 2 else task.get_source_row(example).get("canonical_solution")
            samples.append((example, f"    # {next(_program_ids)}\n{body}"))
    return samples


def read_process_tree_usage(pid: int) -> tuple[float, float]:
    """Return the CPU seconds and the resident MB of `pid` and its descendants, including those that have exited."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds, megabytes = (
        sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"),
        int(fields[21]) * resource.getpagesize() / 1e6,
    )
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child_seconds, child_megabytes in map(read_process_tree_usage, map(int, children.read_text().split())):
            seconds, megabytes = seconds + child_seconds, megabytes + child_megabytes
    return seconds, megabytes


def grade_with_tot_bench(task: HumanEval, samples: list[tuple[Example, str]]) -> tuple[list[bool], float, float]:
    async def grade_sample(sample: tuple[Example, str]) -> bool:
        example, completion = sample
        return bool((await task.grade(example, example.problem.spec.extract_program(completion))).solved)

    start, (start_cpu, _) = time.perf_counter(), read_process_tree_usage(os.getpid())
    grades = asyncio.run(map_concurrently(grade_sample, samples))
    return grades, time.perf_counter() - start, read_process_tree_usage(os.getpid())[0] - start_cpu


def grade_with_peer(task: HumanEval, samples: list[tuple[Example, str]], venv: Path) -> tuple[list[bool], float, float]:
    rows = {example.id: task.get_source_row(example) for example in task.examples()}
    problems = [{name: row.get(name) for name in ("task_id", "prompt", "entry_point", "test")} for row in rows.values()]
    completions = [{"task_id": example.id, "completion": completion} for example, completion in samples]
    python = venv.absolute() / "bin/python"
    with TemporaryDirectory() as directory:
        for name, records in (("problems", problems), ("samples", completions)):
            Path(directory, f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        command = [
            "bwrap",
            "--unshare-all",
            "--unshare-user",
            "--cap-drop",
            "ALL",
            "--die-with-parent",
            "--new-session",
        ]
        command += ["--clearenv", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        for path in map(str, (*LIBRARY_PATHS, venv.absolute(), python.resolve().parents[1])):
            command += ["--ro-bind-try", path, path]
        command += ["--bind", directory, "/data", "--chdir", "/data"]
        command += [str(python), "-c", PEER_PROGRAM, str(len(os.sched_getaffinity(0)))]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        results = Path(directory, "samples.jsonl_results.jsonl").read_text().splitlines()
    seconds, cpu_seconds = map(float, output.splitlines()[-1].split())
    return [json.loads(line)["passed"] for line in results], seconds, cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="HumanEval, with its canonical solutions")
    parser.add_argument("venv", type=Path, help="a virtual environment with the human-eval package")
    parser.add_argument("--copies", type=int, default=10, help="programs for each problem")
    parser.add_argument("--rounds", type=int, default=5, help="further batches, after each of which memory is measured")
    arguments = parser.parse_args()
    task = HumanEval(data=arguments.data)
    samples = build_samples(task, arguments.copies)
    grades, seconds, cpu_seconds = grade_with_tot_bench(task, samples)
    peer_grades, peer_seconds, peer_cpu_seconds = grade_with_peer(task, samples, arguments.venv)
    print(f"{len(samples)} programs, {sum(map(bool.__ne__, grades, peer_grades))} grades differ")
    print(f"tot_bench: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU")
    print(f"human-eval: {peer_seconds:.1f} s, {peer_cpu_seconds:.1f} s of CPU")
    print(f"ratio: {peer_seconds / seconds:.1f} in time, {peer_cpu_seconds / cpu_seconds:.1f} in CPU time")
    for index in range(arguments.rounds):
        grade_with_tot_bench(task, build_samples(task, arguments.copies))
        print(f"after {(index + 2) * len(samples)} programs: {read_process_tree_usage(os.getpid())[1]:.1f} MB")


if __name__ == "__main__":
    main()
