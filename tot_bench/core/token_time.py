"""Token time: the latency of an episode with unlimited parallelism, in sequential tokens and in seconds.

An episode is a sequence of rounds, and a round starts when the previous one ends. Each sample belongs to one round,
and starts at an offset in it: zero for a batch, or the finish of an earlier sample for a replacement.
"""

from typing import NamedTuple

from .request import Completion

SECONDS_DIGITS = 6  # rounding makes a sum independent of the order of its terms


class TokenTime(NamedTuple):
    """An offset from the start of a round."""

    tokens: int = 0
    seconds: float | None = 0.0  # None if a completion on the path has no measured duration

    def advance_by(self, completion: Completion) -> "TokenTime":
        """Return the finish of `completion` if it starts at this offset."""
        seconds = None if self.seconds is None or completion.seconds is None else self.seconds + completion.seconds
        return TokenTime(self.tokens + completion.completion_tokens, seconds)


ROUND_START = TokenTime()


class LatencyClock:
    """Sums the latest finish of each round, over the samples recorded so far. They may be recorded in any order."""

    def __init__(self) -> None:
        self.tokens = 0
        self.seconds: float | None = 0.0
        self._round_tokens: dict[int, int] = {}
        self._round_seconds: dict[int, float] = {}

    def record_finish(self, round_index: int, finish: TokenTime) -> None:
        tokens, seconds = finish
        if (extra_tokens := tokens - self._round_tokens.get(round_index, 0)) > 0:
            self._round_tokens[round_index] = tokens
            self.tokens += extra_tokens
        if seconds is None or self.seconds is None:
            self.seconds = None
        elif (extra_seconds := seconds - self._round_seconds.get(round_index, 0.0)) > 0:
            self._round_seconds[round_index] = seconds
            self.seconds = round(self.seconds + extra_seconds, SECONDS_DIGITS)
