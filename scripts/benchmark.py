"""Measure speed and memory. docs/benchmarks.md has the current figures and the method of each subcommand."""

import argparse
import asyncio
import contextlib
import gc
import io
import json
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median
from string import ascii_lowercase
from tempfile import TemporaryDirectory, mkdtemp

import pandas as pd

import tot_bench
from tot_bench.core import Message, ModelBinding, Sampling, Search
from tot_bench.models.local import Local
from tot_bench.models.local.worker import ScoringJob
from tot_bench.models.sim import Blind
from tot_bench.runner.episode import run_episode
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import open_gateway
from tot_bench.strategies.bfs import BFS
from tot_bench.tasks.game24.task import Game24

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

import game24_chat  # noqa: E402
from loopback import Loopback, ReasoningCompletion  # noqa: E402

COMMAND = [sys.executable, "-m", "tot_bench"]
SERVER_LATENCY_SECONDS = 0.2
EMPTY_HYDRA_APP = "import hydra, tot_bench\nhydra.main('pkg://tot_bench.conf', 'config', None)(lambda config: None)()"


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    num_requests: int
    num_completions: int
    first_request_seconds: float
    search_seconds: float  # from the first request to the last response


def measure_command(server: Loopback, command: list[str], directory: str, **variables: str) -> Measurement:
    """Run `command` in `directory`, with an empty cache unless the command sets `cache_dir`."""
    arrival_times = []
    server.error = lambda request_number, body: arrival_times.append(time.perf_counter())
    server.completions = 0
    environment = os.environ | {"TOT_BENCH_CACHE_DIR": f"{directory}/cache"} | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    log_path, start = Path(directory, "log"), time.perf_counter()
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(log_path.read_text())
    first, last = (arrival_times[0], arrival_times[-1] + server.latency) if arrival_times else (start, start)
    return Measurement(
        seconds=seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_megabytes=usage.ru_maxrss * 1024 / 1e6,
        num_requests=len(arrival_times),
        num_completions=server.completions,
        first_request_seconds=first - start,
        search_seconds=last - first,
    )


class SpeedBenchmark:
    """Times whole commands against one loopback server."""

    def __init__(self, server: Loopback, scratch_directory: str) -> None:
        self.server = server
        self.scratch_directory = scratch_directory
        self.overrides = ["model=openai", "model.name=bench", f"model.base_url={server.url}", "limit=50"]

    def measure(self, command: list[str], **variables: str) -> Measurement:
        return measure_command(self.server, command, mkdtemp(dir=self.scratch_directory), **variables)

    def measure_median(self, *arguments: str) -> Measurement:
        """Return the run with the median time of three."""
        return sorted((self.measure([*COMMAND, *arguments]) for _ in range(3)), key=lambda run: run.seconds)[1]

    def measure_server(self, reference_python: str | None) -> None:
        runs = {verify: self.measure_median(*self.overrides, f"task.verify={verify}") for verify in ("true", "false")}
        if reference_python:
            puzzles = [example.id for example in ParsedArguments(self.overrides).run_config.jobs[0].examples]
            command = [str(Path(reference_python).absolute()), str(ROOT / "scripts/reference_bfs.py"), *puzzles]
            runs["reference code"] = self.measure(command, OPENAI_API_BASE=self.server.url, OPENAI_API_KEY="unused")
        for name, run in runs.items():
            print(
                f"{name if name == 'reference code' else f'task.verify={name}'}: {run.seconds:.2f} s, of which "
                f"{run.search_seconds:.2f} s of search; first request at {run.first_request_seconds:.2f} s; "
                f"{run.num_requests} requests, {run.num_completions} completions"
            )
        sweep = [*COMMAND, "-m", *self.overrides, "strategy.beam_width=1,2,3,4,5"]
        cold, warm = (self.measure([*sweep, f"cache_dir={self.scratch_directory}/shared"]) for _ in range(2))
        print(f"b=1..5: {cold.num_completions / runs['true'].num_completions:.3f}x the completions of b=5")
        print(f"cold: {cold.seconds:.1f} s; cached: {warm.num_requests} requests, {warm.seconds:.1f} s")

    def compare_checkout(self, checkout: Path, num_rounds: int = 7) -> None:
        """Alternate between `checkout` and this one, so that both run under the same load."""
        runs = defaultdict(list)
        for _ in range(num_rounds):
            for tree in (checkout.resolve(), ROOT):
                runs[tree].append(self.measure([*COMMAND, *self.overrides], PYTHONPATH=str(tree)))
        for unit in ("seconds", "cpu_seconds"):
            baseline, current = (median(getattr(run, unit) for run in tree_runs) for tree_runs in runs.values())
            print(f"median {unit}: {baseline:.2f} there, {current:.2f} here, ratio {current / baseline:.2f}")

    def measure_overheads(self) -> None:
        print(f"--help: {self.measure_median('--help').seconds:.2f} s")
        sweep = ["-m", "model=sim", "limit=1", "strategy.beam_width=1,2,3,4,5", "seed=range(20)"]
        run, empty = self.measure_median(*sweep), self.measure([sys.executable, "-c", EMPTY_HYDRA_APP, *sweep])
        print(f"100 jobs: {run.seconds:.1f} s, {run.seconds / empty.seconds:.2f}x an empty Hydra app")

    def measure_scaling(self) -> None:
        for num_seeds in (1, 10):
            run = self.measure(
                [*COMMAND, "-m", "model=sim", "task.split=all", "limit=null", f"seed=range({num_seeds})"]
            )
            milliseconds = 1000 * run.seconds / (1362 * num_seeds)
            print(f"1,362 puzzles x {num_seeds} seeds: {milliseconds:.1f} ms an episode, {run.peak_megabytes:.0f} MB")


def run_speed(arguments: argparse.Namespace) -> None:
    """Time whole commands, beside the paper's reference code or another checkout."""
    server = Loopback(game24_chat.generate_completion, latency=SERVER_LATENCY_SECONDS)
    with server, TemporaryDirectory() as scratch_directory:
        benchmark = SpeedBenchmark(server, scratch_directory)
        if arguments.release:
            benchmark.compare_checkout(arguments.release)
            return
        if arguments.only in (None, "server"):
            benchmark.measure_server(arguments.reference)
        if arguments.only in (None, "overheads"):
            benchmark.measure_overheads()
        if arguments.only in (None, "scale"):
            benchmark.measure_scaling()


DATASET_SIZES = (30, 300)
SERVER_OVERRIDES = "model.name=bench model.base_url={url}"
FEATURES = {
    "thinking": f"model=vllm {SERVER_OVERRIDES} strategy=cot_sc strategy.samples=8 model.thinking_tokens=512",
    "logprob": f"model=openai {SERVER_OVERRIDES} strategy=best_of_k strategy.samples=4 scorer=logprob",
    "math": "model=pool strategy=cot_sc strategy.samples=32 task.match=math",
    "quorum": "model=pool strategy=quorum strategy.samples=32 seed=0,1,2,3",
    "race": f"model=vllm {SERVER_OVERRIDES} strategy=race",
    "cascade": "model=sim models.large=sim strategy=cascade,self_aggregation",
    "sweeper": "model=pool strategy=quorum hydra/sweeper=optuna hydra.sweeper.n_trials=5 strategy.margin=interval(1,5)",
    "gym": f"task=reasoning_gym task.dataset=chain_sum task.count=300 model=vllm {SERVER_OVERRIDES} strategy=cot_sc",
    "rewards": "model=pool strategy=best_of_k,cot_sc strategy.samples=32 scorer=recorded",
    "searches": "model=sim strategy=dvts,particles,ab_mcts",
    "countdown": "task=countdown task.count=300 model=sim strategy=lean",
    "dry run": "model=openai model.name=gpt-4.1-mini strategy=cot_sc,quorum,bfs dry_run=true",
}


def write_questions(path: Path, num_questions: int) -> None:
    """Write synthetic questions with 32 recorded samples each."""
    rng, reasoning = Random(num_questions), "I divide one by the other. " * 40
    with path.open("w") as file:
        for _ in range(num_questions):
            dividend, divisor = rng.randint(2, 999), rng.randint(2, 999)
            numerators = [dividend + rng.choice([0, 0, 0, 1, 2]) for _ in range(32)]
            texts = [rf"{reasoning}So it is \boxed{{\frac{{{numerator}}}{{{divisor}}}}}." for numerator in numerators]
            samples = [{"text": text, "tokens": rng.randint(200, 900), "reward": rng.random()} for text in texts]
            row = {"question": f"What is {dividend} divided by {divisor}?", "answer": f"{dividend}/{divisor}"}
            print(json.dumps(row | {"samples": samples}), file=file)


def generate_answer(prompt: str, rng: Random) -> object:
    if "yes or no" in prompt:
        return rng.choice(["yes", "no"])
    return ReasoningCompletion(16, f"Answer: {rng.randrange(3)}")


def run_command_line(overrides: list[str]) -> None:
    subprocess.run([*COMMAND, "-m", *overrides], check=True, capture_output=True)


def run_python_api(overrides: list[str]) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        (tot_bench.estimate if "dry_run=true" in overrides else tot_bench.run)(*overrides)


def run_features(arguments: argparse.Namespace) -> None:
    """Time each feature from the command line and from Python, on two dataset sizes."""

    def measure_seconds(interface: Callable[[list[str]], None], feature: str, size: int) -> float:
        directory, overrides = mkdtemp(dir=scratch_directory), FEATURES[feature].format(url=server.url).split()
        if not any(override.startswith("task=") for override in overrides):
            overrides += ["task=qa", f"task.data={scratch_directory}/{size}.jsonl"]
        start = time.perf_counter()
        interface([*overrides, f"limit={size}", f"out={directory}/out", f"cache_dir={directory}/cache"])
        return time.perf_counter() - start

    server = Loopback(generate_answer, quirks={"obeys_thinking", "shows_reasoning", "gives_logprobs"})
    with server, TemporaryDirectory() as scratch_directory:
        for size in DATASET_SIZES:
            write_questions(Path(scratch_directory, f"{size}.jsonl"), size)
        measure_seconds(run_python_api, "thinking", DATASET_SIZES[0])  # imports the libraries
        print("| Feature | Command line, {0} | {1} | Python, {0} | {1} |".format(*DATASET_SIZES))
        for feature in arguments.features:
            interfaces = (run_command_line, run_python_api)
            times = [measure_seconds(interface, feature, size) for interface in interfaces for size in DATASET_SIZES]
            print(f"| {feature} | {' | '.join(f'{seconds:.1f} s' for seconds in times)} |", flush=True)


MAX_PEAK_MEGABYTES = 800


class LongCompletions:
    """Generates completions of random words, which compress less than English. Each starts with its seed."""

    def __init__(self, num_bytes: int, reasoning_fraction: float) -> None:
        rng = Random(0)
        words = ["".join(rng.choices(ascii_lowercase, k=rng.randint(2, 10))) for _ in range(20_000)]
        self._corpus = "\n".join(" ".join(rng.choices(words, k=40)) for _ in range(60_000))
        self._lengths = round(num_bytes * reasoning_fraction), round(num_bytes * (1 - reasoning_fraction))
        self.seeds: list[int] = []

    def generate(self, prompt: str, rng: Random) -> str:
        self.seeds.append(seed := rng.getrandbits(48))
        reasoning, text = self._build_parts(seed)
        return f"<think>{reasoning}</think>{text}" if reasoning else text

    def is_stored_intact(self, output_directory: Path) -> bool:
        """Return True if the stored completions are exactly those generated."""
        seeds = []
        for batch in tot_bench.load(output_directory).batches("calls", ["replies", "reasoning"]):
            for call in batch.to_pylist():
                for reasoning, text in zip(call["reasoning"], call["replies"], strict=True):
                    seed = int(text.partition(" ")[0])
                    if (reasoning, text) == self._build_parts(seed):
                        seeds.append(seed)
        return sorted(seeds) == sorted(self.seeds)

    def _build_parts(self, seed: int) -> tuple[str, str]:
        rng = Random(seed)
        reasoning, solution = (self._sample_passages(length, rng) for length in self._lengths)
        return reasoning, f"{seed} is where I start.\n{solution}\nAnswer: {rng.randrange(3)}"

    def _sample_passages(self, length: int, rng: Random, num_passages: int = 4) -> str:
        offsets = [rng.randrange(len(self._corpus) - length) for _ in range(num_passages)]
        return "\n\n".join(self._corpus[offset : offset + length // num_passages] for offset in offsets).strip()


def get_megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def run_memory(arguments: argparse.Namespace) -> None:
    """Measure peak memory over gigabytes of completions. Each size needs twice its value in temporary disk space."""
    for gigabytes in arguments.gigabytes:
        completions = LongCompletions(arguments.completion_bytes, arguments.reasoning_fraction)
        num_questions = max(1, round(gigabytes * 1e9 / arguments.completion_bytes / arguments.samples))
        rows = [f"What is {number} modulo 3?,{number % 3}" for number in range(num_questions)]
        with Loopback(completions.generate) as server, TemporaryDirectory() as directory:
            Path(directory, "questions.csv").write_text("\n".join(["question,answer", *rows]))
            command = [*COMMAND, "task=qa", "task.data=questions.csv", "limit=null", "out=out"]
            command += ["strategy=cot_sc", f"strategy.samples={arguments.samples}", "model.max_tokens=32000"]
            command += ["model=openai", "model.name=bench", f"model.base_url={server.url}"]
            run = measure_command(server, command, directory)
            sizes = [f"{name} {get_megabytes(Path(directory, name)):,.0f} MB" for name in ("out", "cache")]
            print(
                f"{gigabytes:g} GB: peak {run.peak_megabytes:,.0f} MB, {run.cpu_seconds:,.0f} s of CPU",
                *sizes,
                sep="; ",
            )
            if not completions.is_stored_intact(Path(directory, "out")):
                sys.exit("The stored completions differ from those that the server sent.")
            if run.peak_megabytes > MAX_PEAK_MEGABYTES:
                sys.exit(f"Peak memory exceeds {MAX_PEAK_MEGABYTES} MB.")


SEARCH_TASKS = {
    "game24": "task.split=hard task.verify=false",
    "countdown": "task.size=6 task.count=2 task.verify=false",
    "crosswords": "task.verify=false",
    "creative_writing": "",
    "sorting": "task.size=128 task.steps=12 task.data_seed=7",
    "set_intersection": "task.size=128 task.steps=12 task.data_seed=7",
    "keyword_count": "task.size=64 task.steps=12 task.data_seed=7",
    "qa": "task.max_steps=12",
}
# Settings as fractions of the node budget, so that each strategy uses all of it.
SCALED_SETTINGS = {
    **{name: {"samples": 1} for name in ("io", "cot", "cot_sc", "best_of_k")},
    **{name: {"beam_width": 0.02} for name in ("bfs", "beam", "quantum")},
    **{name: {} for name in ("dfs", "best_first", "mcts", "lats", "ab_mcts")},
    "refine": {"rounds": 1},
    "got": {"samples": 0.1, "merges": 0.1, "refinements": 0.1},
    "lean": {"patience": 1},
    "dvts": {"trees": 0.1},
    "particles": {"particles": 0.5},
    "quorum": {"samples": 1, "margin": 0.1},
}


async def measure_search(task: str, strategy: str, max_nodes: int) -> tuple[int, float]:
    """Return the number of nodes visited, and the CPU milliseconds for each node created."""
    overrides = [f"task={task}", *SEARCH_TASKS[task].split(), f"strategy={strategy}", f"budget.nodes={max_nodes}"]
    overrides += ["model=sim", "model.propose_error=0.97", "model.judge_error=0.5", "example=2"]
    for name, fraction in SCALED_SETTINGS[strategy].items():
        overrides.append(f"strategy.{name}={max(1, round(fraction * max_nodes))}")
    run_config = ParsedArguments(overrides).run_config
    (job,) = run_config.jobs
    gc.collect()
    async with await open_gateway(run_config) as gateway:
        start = time.process_time()
        row = (await run_episode(job, job.examples[0], gateway, None)).row
        return row["nodes_visited"], 1000 * (time.process_time() - start) / row["tree_size"]


def run_search(arguments: argparse.Namespace) -> None:
    """Measure CPU time for each node at two budgets, the simulator's included. A ratio near 1 means linear time."""
    gc.disable()  # one collection takes longer than a small search
    rows = []
    for task in arguments.task:
        asyncio.run(measure_search(task, "bfs", 10))  # loads modules and templates
        for strategy in arguments.strategy:
            small, large = (asyncio.run(measure_search(task, strategy, factor * arguments.nodes)) for factor in (1, 10))
            rows.append((task, strategy, *small, *large, large[1] / small[1]))
    columns = ["task", "strategy", "nodes", "ms", "nodes x10", "ms x10", "ratio"]
    print(pd.DataFrame(rows, columns=columns).round(2).to_string(index=False))


def run_scoring(arguments: argparse.Namespace) -> None:
    """Compare the local backend's packed scoring of choices with one prompt at a time, on the prompts of a BFS."""
    from tot_bench.models.local.engine import Engine  # imports torch

    def measure_engine(engine: Engine, batches: Sequence[Sequence[ScoringJob]]) -> tuple[float, list[float]]:
        start = time.perf_counter()
        scores = {job: result for batch in batches for job, result in engine.run(batch).items()}
        seconds = time.perf_counter() - start
        return seconds, [math.exp(value) for batch in batches for job in batch for value in scores[job].log_probs]

    backend = Local(name=arguments.name, device=arguments.device, dtype=arguments.dtype)
    engine, batch_size = backend.load_engine(), backend.batch_size
    engine.run([ScoringJob("Warm up.", "", ("yes", "no"))])
    jobs_by_kind = defaultdict(set)
    for example in Game24().examples()[: arguments.puzzles]:  # the random baseline gives every model the same prompts
        search = Search(example.problem, ModelBinding(Blind(), constrained=True), example=example.id)
        asyncio.run(BFS().run(search))
        for request in (call.request for call in search.meter.transcript):
            prompt = engine.template.render_prompt(request.messages, Sampling(thinking=False))
            jobs_by_kind[request.kind].add(ScoringJob(prompt.text, "", tuple(request.constraint.choices)))

    print(f"{backend.name} on {engine.model.device} in {engine.model.dtype}")
    for kind, job_set in jobs_by_kind.items():
        jobs = sorted(job_set, key=lambda job: job.prompt)
        batches = [jobs[start : start + batch_size] for start in range(0, len(jobs), batch_size)]
        plain_seconds, plain = measure_engine(
            Engine(engine.model, engine.tokenizer, pack=False), [[job] for job in jobs]
        )
        packed_seconds, packed = measure_engine(Engine(engine.model, engine.tokenizer), batches)  # empty prefix cache
        max_difference = max(abs(first - second) for first, second in zip(plain, packed, strict=True))
        print(
            f"{kind}: {len(jobs)} prompts, {plain_seconds:.2f} s plain, {packed_seconds:.2f} s packed, "
            f"ratio {plain_seconds / packed_seconds:.1f}; probabilities differ by at most {max_difference:.1e}"
        )


def run_generation(arguments: argparse.Namespace) -> None:
    """Time a vote and the main job on the local backend, beside transformers' `generate` on the same prompts."""
    import torch
    import transformers

    from tot_bench.models.local.engine import ATTENTION_KERNELS

    settings = {"name": arguments.name, "device": arguments.device, "dtype": arguments.dtype}
    engine = Local(**settings).load_engine()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.name, dtype=engine.model.dtype)
    model.to(engine.model.device)
    engine.tokenizer.padding_side = "left"

    def measure_generate(prompts: list[str], lengths: list[int]) -> float:
        start = time.perf_counter()
        for offset in range(0, len(prompts), arguments.batch_size):
            batch = slice(offset, offset + arguments.batch_size)
            inputs = engine.tokenizer(prompts[batch], return_tensors="pt", padding=True).to(model.device)
            with torch.nn.attention.sdpa_kernel(ATTENTION_KERNELS):
                model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=max(lengths[batch])).cpu()
        return time.perf_counter() - start

    measure_generate(["Warm up."], [8])
    workloads = {
        "vote": ["task=qa", "strategy=cot_sc", "strategy.samples=16", "model.max_tokens=256"],
        "main job": ["task=game24", "strategy=bfs"],
    }
    for name, overrides in workloads.items():
        with TemporaryDirectory() as directory:
            start = time.perf_counter()
            overrides += [f"model.{key}={value}" for key, value in settings.items()]
            results = tot_bench.run(*overrides, "model=local", out=f"{directory}/out", cache_dir=directory)
            seconds = time.perf_counter() - start
            calls = results.calls.explode("replies")
        calls["length"] = [len(tokens) for tokens in engine.tokenizer(list(calls["replies"]))["input_ids"]]
        calls = calls.sort_values("length")  # so that no batch of `generate` waits for one long completion
        prompts = [engine.template.render_prompt([Message("user", text)], Sampling()).text for text in calls["prompt"]]
        lengths = list(calls["length"].clip(1, 256))
        print(
            f"{name}: {len(prompts)} completions on {model.device}; {seconds:.1f} s with loading and the report; "
            f"generate alone {measure_generate(prompts, lengths):.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)

    def add_subcommand(run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(run.__name__.removeprefix("run_"), help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    speed = add_subcommand(run_speed)
    speed.add_argument("--reference", metavar="PYTHON", help="a Python with tree-of-thoughts-llm==0.1.0 installed")
    speed.add_argument("--release", type=Path, help="compare only with this checkout of another release")
    speed.add_argument("--only", choices=["server", "overheads", "scale"])
    add_subcommand(run_features).add_argument("features", nargs="*", default=list(FEATURES), help=", ".join(FEATURES))
    memory = add_subcommand(run_memory)
    memory.add_argument("gigabytes", nargs="*", type=float, default=[0.5, 5])
    memory.add_argument("--samples", type=int, default=32, help="completions for each question")
    memory.add_argument("--completion-bytes", type=int, default=60_000)
    memory.add_argument("--reasoning-fraction", type=float, default=0.95)
    search = add_subcommand(run_search)
    search.add_argument("--nodes", type=int, default=200, help="the smaller budget")
    search.add_argument("--strategy", nargs="+", default=SCALED_SETTINGS, choices=SCALED_SETTINGS)
    search.add_argument("--task", nargs="+", default=SEARCH_TASKS, choices=SEARCH_TASKS)
    scoring = add_subcommand(run_scoring)
    scoring.add_argument("--puzzles", type=int, default=3)
    generation = add_subcommand(run_generation)
    generation.add_argument("--batch-size", type=int, default=512, help="for `generate`")
    for subparser in (scoring, generation):
        for setting in ("name", "device", "dtype"):
            subparser.add_argument(f"--{setting}", default=Local.model_fields[setting].default)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
