"""The extension API: Task, Problem, Backend, Scorer, Strategy and Search. It imports no other tot_bench package."""

from .custom_prompt import CustomPrompt
from .errors import CapReached, RequestFailed, UserError
from .graph import Node
from .model import Backend, Model, ModelBinding
from .offline_backend import OfflineBackend
from .problem import Problem, Prompts, Question, Step
from .request import ChoiceConstraint, Completion, Kind, Message, Request, Sampling, Token
from .sample_stream import SampleStream
from .scorer import Score, Scorer
from .search import Search
from .settings import Settings, UnitInterval
from .strategy import OpenEnded, StepStrategy, Strategy, TreeStrategy
from .task import Drawing, ErrorRates, Example, Grade, Judge, Simulator, Task
from .usage import Budget, Price, Usage

__all__ = [
    "Backend",
    "Budget",
    "CapReached",
    "ChoiceConstraint",
    "Completion",
    "CustomPrompt",
    "Drawing",
    "ErrorRates",
    "Example",
    "Grade",
    "Judge",
    "Kind",
    "Message",
    "Model",
    "ModelBinding",
    "Node",
    "OfflineBackend",
    "OpenEnded",
    "Price",
    "Problem",
    "Prompts",
    "Question",
    "Request",
    "RequestFailed",
    "SampleStream",
    "Sampling",
    "Score",
    "Scorer",
    "Search",
    "Settings",
    "Simulator",
    "Step",
    "StepStrategy",
    "Strategy",
    "Task",
    "Token",
    "TreeStrategy",
    "UnitInterval",
    "Usage",
    "UserError",
]
