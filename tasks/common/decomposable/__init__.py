"""Base classes for the Graph of Thoughts tasks, whose inputs are split in half and whose answers are merged."""

from .problem import DecomposableProblem, DecompositionState, Items
from .task import DecomposableSimulator, DecomposableTask

__all__ = ["DecomposableProblem", "DecomposableSimulator", "DecomposableTask", "DecompositionState", "Items"]
