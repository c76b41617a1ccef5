"""Free-form step-by-step reasoning. A new task subclasses `StepwiseTask` and implements `examples` and `grade`."""

from .problem import SolutionState, StepwiseProblem
from .task import StepwiseTask

__all__ = ["SolutionState", "StepwiseProblem", "StepwiseTask"]
