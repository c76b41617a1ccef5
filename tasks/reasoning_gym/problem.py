"""A reasoning-gym question. Its graders compare text literally, so answers keep their case and their lines."""

import re

from ..common.stepwise import SolutionState, StepwiseProblem

LINE_FORMAT = "plain text in exactly the format that the question specifies"
BLOCK_FORMAT = "a fenced code block below that line, in exactly the format that the question specifies"

_FENCED_BLOCK = re.compile(r"```\w*[ \t]*\n(.*?)```", re.DOTALL)
_TRAILING_PROSE = re.compile(r"\n[ \t]*\n[*(]{0,3}[A-Za-z]{2}.*", re.DOTALL)  # a paragraph that starts with a word


class ReasoningGymProblem(StepwiseProblem):
    def answer(self, state: SolutionState) -> str | None:
        """Return the answer without its code fence, any prose around the block, and trailing spaces."""
        if state.answer is None:
            return None
        block = _FENCED_BLOCK.search(state.answer)
        text = block[1] if block else _TRAILING_PROSE.sub("", state.answer)
        return "\n".join(map(str.rstrip, text.strip().splitlines()))

    def canonical(self, answer: str) -> str:
        return answer
