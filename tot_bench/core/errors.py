"""Exceptions that stop work, ordered from the whole command down to one search."""

from collections.abc import Sequence


class UserError(Exception):
    """Invalid input or configuration. The command exits with this message and no traceback."""


class CapReached(Exception):  # noqa: N818
    """The next request could exceed the command's cost limit. Its episode is left unfinished."""


class RequestFailed(Exception):  # noqa: N818
    """A request failed after all retries. Its episode is recorded as an error, never as an incorrect answer."""


class BudgetExceededError(Exception):
    """An episode reached the limit that the message names. It submits its best node so far."""


class UnknownModelError(UserError):
    """A strategy named a model that the job does not have."""

    def __init__(self, name: str, valid_names: Sequence[str]) -> None:
        super().__init__(name, valid_names)

    def __str__(self) -> str:
        name, valid_names = self.args
        return (
            f"The strategy uses the model {name!r}, but the job has only: {', '.join(valid_names)}. "
            f"Add it, as in models.{name}=openai models.{name}.name=gpt-4.1."
        )
