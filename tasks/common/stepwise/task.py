"""The base class and settings of free-form tasks."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints

from tot_bench.core import Example, Task, UserError
from tot_bench.grading.extraction import format_answer

from .problem import MAX_STEPS, StepwiseProblem

ToolName = Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,64}$")]
Criterion = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\w[^\n]{0,79}$")]


class StepwiseTask(Task):
    max_steps: PositiveInt = MAX_STEPS  # the last step completes the solution
    proposals: PositiveInt = 3  # candidate steps per proposal request
    rubric: dict[Criterion, PositiveFloat] | None = None  # criterion -> weight; replaces the single score
    tools: dict[ToolName, str] = Field(default_factory=dict)  # tool name -> description

    def problem(self, statement: str, kind: type[StepwiseProblem] = StepwiseProblem, **options: Any) -> StepwiseProblem:
        """Build the problem for one example.

        Args:
            statement: The problem text shown to the model.
            kind: The problem class.
            **options: Passed to `kind`, such as `answer_format="a date"`.
        """
        return kind(
            statement,
            self.templates,
            max_depth=self.max_steps,
            verify=self.verify,
            proposals=self.proposals,
            rubric=self.rubric,
            tools=self.tools,
            **options,
        )

    def format_reference(self, example: Example) -> str | None:
        """Return the completion that states the reference answer as the prompt asks, or None if there is none."""
        reference = self.reference(example)
        return None if reference is None else format_answer(reference)

    def pose(self, question: str) -> Example:
        if not question.strip():
            raise UserError("The question is empty.")
        return Example("question", self.problem(question.strip(), long_answer=True))
