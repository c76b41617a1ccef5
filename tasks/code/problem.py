"""The public side of a programming problem. A state is a whole program, and the verifier runs its public tests."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Self

from tot_bench.core import Kind, Problem, Prompts, Question, Step
from tot_bench.core.problem import Steps, Style
from tot_bench.execution import ExecutionCache, ExecutionRequest, Limits, Outcome

from .programs import FunctionSpec, parse_source
from .public_tests import MAX_TESTS_PER_SAMPLE, extract_asserts

MAX_FEEDBACK_TESTS = 5


@dataclass(slots=True, unsafe_hash=True)
class Program:
    code: str
    # Set once, by `CodeProblem.check`: the distinct public tests, and the outcome of each.
    tests: Sequence[str] = field(default=(), compare=False, repr=False)
    outcomes: Sequence[Outcome] = field(default=(), compare=False, repr=False)


class CodeProblem(Problem[Program]):
    def __init__(
        self,
        statement: str,
        spec: FunctionSpec,
        prompts: Prompts,
        executor: ExecutionCache,
        limits: Limits,
        *,
        tests: Sequence[str],
        num_test_samples: int,
        verify: bool,
    ) -> None:
        super().__init__(statement, Program(""), prompts, max_depth=1, verify=verify)
        self.spec = spec
        self.num_test_samples = num_test_samples
        self._executor, self._limits = executor, limits
        self._set_tests(tests)

    def _set_tests(self, tests: Sequence[str]) -> None:
        """Store the distinct tests and their counts. Short tests go first, because long inputs time out more often."""
        counts = Counter(tests)
        self.tests = sorted(counts, key=lambda test: (len(test), test))
        self._test_counts = [counts[test] for test in self.tests]

    def with_tests(self, tests: Sequence[str]) -> Self:
        problem = copy(self)
        problem._set_tests(tests)
        return problem

    def describe(self, state: Program) -> str:
        return state.code

    def is_finished(self, state: Program) -> bool:
        return state is not self.root

    def answer(self, state: Program) -> str | None:
        return state.code or None

    def canonical(self, answer: str) -> str:
        return answer.strip()  # case and indentation are significant

    async def check(self, state: Program) -> float | None:
        """Return the fraction of the public tests that the program passes, or None if there are none."""
        if not self.tests:
            return None if parse_source(state.code) else 0.0
        execution = await self._executor.run(ExecutionRequest(state.code, self.tests, self._limits))
        state.tests, state.outcomes = self.tests, execution.tests
        pairs = zip(self._test_counts, state.outcomes, strict=True)
        return sum([count for count, outcome in pairs if outcome.status == "passed"]) / sum(self._test_counts)

    def feedback(self, state: Program) -> str | None:
        pairs = zip(state.tests, state.outcomes, strict=True)
        failures = [(test, outcome) for test, outcome in pairs if outcome.status != "passed"]
        if not failures:
            return None
        return self.prompts.fragment(
            "feedback", failures=failures[:MAX_FEEDBACK_TESTS], failure_count=len(failures), test_count=len(state.tests)
        )

    def get_passed_tests(self, state: Program) -> tuple[bool, ...]:
        return tuple([outcome.status == "passed" for outcome in state.outcomes])

    def get_behavior(self, state: Program) -> str | None:
        """Return a digest of the results on the public tests. Programs that only raise exceptions do not agree."""
        if not any(outcome.status in ("passed", "failed") for outcome in state.outcomes):
            return None
        results = "\n".join([detail if status == "failed" else status for status, detail in state.outcomes])
        return f"behavior {hashlib.sha256(results.encode(errors='replace')).hexdigest()[:12]}"

    def attempt(self, style: Style) -> Question[Program]:
        prompt = self._render_prompt("program", style=style)
        return Question(style, prompt, self._parse_program, (self.root,), parse_by_line=True)

    def sample(self, state: Program) -> Question[Steps[Program]]:
        prompt = self._render_prompt("program", style="io")
        return Question(Kind.SAMPLE, prompt, self._parse_step, (state,), parse_by_line=True)

    def refine(self, state: Program, feedback: str | None) -> Question[Program]:
        prompt = self._render_prompt("refine", work=state.code, feedback=feedback)
        return Question(Kind.REFINE, prompt, self._parse_program, (state,), parse_by_line=True)

    def reflect(self, state: Program, feedback: str | None) -> Question[str]:
        return replace(super().reflect(state, feedback), parse_by_line=True)

    def value(self, state: Program) -> Sequence[Question[float]]:
        """Return no prompt if `verify` is set: then only tests, or a scorer, rank programs."""
        return [] if self.verify else super().value(state)

    def write_tests(self) -> Question[Sequence[str]]:
        prompt = self._render_prompt("tests", test_count=MAX_TESTS_PER_SAMPLE)
        return Question(Kind.TESTS, prompt, partial(_parse_tests, self.spec.entry_point), parse_by_line=True)

    def _render_prompt(self, name: str, **variables: object) -> str:
        spec = self.spec
        return self.prompts.render(
            name, statement=self.statement, is_stub=bool(spec.stub), entry_point=spec.entry_point, **variables
        )

    def _parse_program(self, completion: str) -> Program | None:
        code = self.spec.extract_program(completion)
        return Program(code) if code else None

    def _parse_step(self, completion: str) -> Steps[Program] | None:
        program = self._parse_program(completion)
        return [Step(program, program.code)] if program else None


@lru_cache(maxsize=1024)  # the jobs of a sweep share their samples, and run each example consecutively
def _parse_tests(entry_point: str, completion: str) -> Sequence[str] | None:
    return tuple(extract_asserts(completion, entry_point)) or None
