"""A problem whose state is a list of free-form reasoning steps, ended by an "Answer:" line.

If the model supports assistant prefill, a step is the next paragraph of its chain-of-thought solution. Otherwise the
prompt asks for one step, and the first step of the completion is kept.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tot_bench.core import ChoiceConstraint, Kind, Problem, Prompts, Question, Step
from tot_bench.core.parsing import parse_score
from tot_bench.core.problem import Steps, Style
from tot_bench.grading.extraction import ToolCall, parse_list_items, split_answer, split_tool_call, strip_step

PROMPT_DIRECTORY = Path(__file__).parent / "prompts"
MAX_STEPS = 16  # 97% of a real model's solutions to MATH problems have no more paragraphs
BLANK_LINE = "\n\n"

_BLANK_LINES = re.compile(r"\n(?:[ \t\r]*\n)+")
_HEADING = re.compile(r"#{1,6} (?![-$]?[\d,.]+$).*|\*\*[^*]+\*\*|[-*_=]{3,}")  # not GSM8K's "#### 18"
_NUMBERING = r"[#*_ ]{0,8}(?:step \d{1,3}\b|\d{1,3}[.)][* ])"
_NUMBERED_LINE = re.compile(rf"^(?={_NUMBERING})", re.IGNORECASE | re.MULTILINE)
_SENTENCE_LINE = re.compile(r"(?<=[.!?])[ \t]*\n(?=[A-Z])")
_DISPLAY_BLOCK_PREFIXES = ("\\[", "$$", "```", "\\begin{")
SENTENCES_PER_STEP = 2  # matches the step prompts
MAX_STEP_SEGMENTS = 40  # headings, introductions and equations


_RUBRIC_MARKUP = re.compile(r"[*`\"#$\[\]{}]|\((?:1 ?[-–] ?10|out of 10)\)")
_RATING = r"(\d{1,2}(?:\.\d{1,6})?(?: ?(?:/|out of) ?\d{1,3})?)\b"


@dataclass(frozen=True, slots=True)
class SolutionState:
    steps: tuple[str, ...] = ()
    answer: str | None = None
    call: ToolCall | None = None  # the last step's pending tool call
    verbatim: bool = False  # the steps are the unmodified paragraphs of one completion


class StepwiseProblem(Problem[SolutionState]):
    def __init__(
        self,
        statement: str,
        prompts: Prompts,
        *,
        max_depth: int = MAX_STEPS,
        verify: bool = True,
        proposals: int = 3,
        rubric: Mapping[str, float] | None = None,
        tools: Mapping[str, str] | None = None,
        answer_format: str | None = None,
        long_answer: bool = False,
    ) -> None:
        """Create a problem. `answer_format` completes "The answer must be ..."; `long_answer` allows several lines."""
        super().__init__(statement, SolutionState(), prompts, max_depth=max_depth, verify=verify)
        self.proposals = proposals
        self.rubric = rubric or {}
        self.tools = tools or {}
        self.answer_format = answer_format
        self.long_answer = long_answer

    # States

    def describe(self, state: SolutionState) -> str:
        steps = [f"Step {number}: {step}" for number, step in enumerate(state.steps, 1)]
        answer = [] if state.answer is None else [f"Answer: {state.answer}"]
        return BLANK_LINE.join([*state.steps, *answer]) if state.verbatim else "\n".join([*steps, *answer])

    def steps(self, state: SolutionState) -> Sequence[str]:
        answer = [] if state.answer is None else [f"Answer: {state.answer}"]
        return split_paragraphs(BLANK_LINE.join([*_strip_incomplete_step(state).steps, *answer]))

    def is_finished(self, state: SolutionState) -> bool:
        return state.answer is not None

    def answer(self, state: SolutionState) -> str | None:
        return state.answer

    def is_well_formed(self, answer: str) -> bool:
        """Return whether `answer` has the requested format. Override this to enable format checks under `verify`."""
        return True

    def check(self, state: SolutionState) -> float | None:
        return 0.0 if self.feedback(state) else None  # a valid format does not imply a correct answer

    def feedback(self, state: SolutionState) -> str | None:
        if state.answer is None or self.is_well_formed(state.answer):
            return None
        return f"The answer must be {self.answer_format or 'in the format that was asked for'}."

    def tool_call(self, state: SolutionState) -> ToolCall | None:
        return state.call

    def observe(self, state: SolutionState, observation: str) -> SolutionState:
        return SolutionState((*state.steps[:-1], f"{state.steps[-1]}\nObservation: {observation}"))

    # Prompts

    def attempt(self, style: Style) -> Question[SolutionState]:
        prompt = self._render("attempt", self.root, style=style)
        return Question(Kind(style), prompt, partial(self._parse_conclusion, self.root), (self.root,))

    def go_on(self, state: SolutionState) -> Question[SolutionState]:
        if self._is_last_step(state):
            return self.conclude(state)
        return Question(Kind.COT, self._render("chain", state), partial(self._parse_trajectory, state), (state,))

    def sample(self, state: SolutionState) -> Question[Steps[SolutionState]]:
        if self._is_last_step(state):
            question = self._build_last_step_question(state)
        else:
            question = Question(
                Kind.SAMPLE, self._render("sample", state), partial(self._parse_sample, state), (state,)
            )
        if not self._can_prefill(state):
            return question
        return replace(question, prefill_variant=self._build_continuation_question(state))

    def propose(self, state: SolutionState) -> Question[Steps[SolutionState]]:
        if self._is_last_step(state):
            return self._build_last_step_question(state)
        prompt = self._render("propose", state, proposals=self.proposals)
        return Question(Kind.PROPOSE, prompt, partial(self._parse_proposal, state), (state,))

    def conclude(self, state: SolutionState) -> Question[SolutionState]:
        prompt = self._render("conclude", state)
        return Question(Kind.CONCLUDE, prompt, partial(self._parse_conclusion, state), (state,))

    def value(self, state: SolutionState) -> Sequence[Question[float]]:
        state = _strip_incomplete_step(state)
        if not self.rubric:
            return super().value(state)
        criteria = tuple(self.rubric)
        prompt = self._render("rubric", state, criteria=criteria)
        parse = partial(parse_rubric_score, weights=self.rubric)
        return [Question(Kind.VALUE, prompt, parse, (state,), constraint=partial(build_rubric_constraint, criteria))]

    def one_word_value(self, state: SolutionState) -> Sequence[Question[float]]:
        return super().one_word_value(_strip_incomplete_step(state))

    def _is_last_step(self, state: SolutionState) -> bool:
        return len(state.steps) + 1 >= self.max_depth

    def _can_prefill(self, state: SolutionState) -> bool:
        """Return whether steps can use prefill. Tools and a custom `sample` prompt require a prompt per step."""
        has_custom_prompt = self.prompts.paths.get("sample") != PROMPT_DIRECTORY / "sample.jinja"
        return (state.verbatim or not state.steps) and not self.tools and not has_custom_prompt

    def _build_continuation_question(self, state: SolutionState) -> Question[Steps[SolutionState]]:
        """Request the next paragraph of the `attempt("cot")` completion, or all of its remainder, by prefill."""
        # The prefill must end with the blank line: it is the stop sequence, so generating it would end the completion.
        solution = "".join(step + BLANK_LINE for step in state.steps)
        is_answering = self.long_answer and split_answer(solution, is_multiline=True)[1] is not None
        is_final = is_answering or self._is_last_step(state)
        return Question(
            Kind.SAMPLE,
            self.attempt("cot").prompt,
            partial(self._parse_remaining_solution if is_final else self._parse_paragraph, state),
            (state,),
            prefix=solution,
            sampling=None if is_final else {"stop": (BLANK_LINE,)},
            scope="rest" if is_final else "paragraph",  # keeps the first step's samples apart from complete solutions'
        )

    def _build_last_step_question(self, state: SolutionState) -> Question[Steps[SolutionState]]:
        conclusion = self.conclude(state)

        def parse(completion: str) -> Steps[SolutionState] | None:
            finished = conclusion.read(completion)
            return None if finished is None else [_build_step(finished, state)]

        return Question(conclusion.kind, conclusion.prompt, parse, conclusion.states, constraint=conclusion.constraint)

    def _render(self, name: str, state: SolutionState, **variables: Any) -> str:
        return self.prompts.render(
            name,
            statement=self.statement,
            work=self.describe(state),
            answer_format=self.answer_format,
            long_answer=self.long_answer,
            tools=self.tools,
            **variables,
        )

    # Parsers

    def _parse_conclusion(self, state: SolutionState, completion: str) -> SolutionState | None:
        reasoning, answer = split_answer(completion, expects_answer=True, is_multiline=self.long_answer)
        steps = _append_step(state, strip_step(reasoning, state.steps))
        return None if answer is None else SolutionState(steps, answer)

    def _parse_trajectory(self, state: SolutionState, completion: str) -> SolutionState | None:
        text, call = split_tool_call(strip_step(completion, state.steps), self.tools)
        return _append_tool_call(state, text, call) if call else self._parse_conclusion(state, completion)

    def _parse_paragraph(self, state: SolutionState, completion: str) -> Steps[SolutionState] | None:
        if not completion.strip():  # end of the solution
            return self._parse_remaining_solution(state, "")
        paragraph = split_paragraphs(completion)[0]
        steps = (*state.steps, paragraph)
        # A long answer may continue for further paragraphs, which the next step generates.
        if not self.long_answer and split_answer(BLANK_LINE.join(steps))[1] is not None:
            return self._parse_remaining_solution(state, paragraph)
        return [Step(SolutionState(steps, verbatim=True), paragraph)]

    def _parse_remaining_solution(self, state: SolutionState, completion: str) -> Steps[SolutionState] | None:
        """Parse the concatenated solution, so that the answer equals that of the same text in a single completion."""
        solution = BLANK_LINE.join([*state.steps, completion]).strip()
        reasoning, answer = split_answer(solution, expects_answer=True, is_multiline=self.long_answer)
        if answer is None:
            return None
        finished = SolutionState(split_paragraphs(reasoning), answer, verbatim=True)
        return [Step(finished, completion.strip() or f"Answer: {answer}")]

    def _parse_sample(self, state: SolutionState, completion: str) -> Steps[SolutionState] | None:
        step = self._parse_step(state, completion)
        return None if step is None else [step]

    def _parse_proposal(self, state: SolutionState, completion: str) -> Steps[SolutionState] | None:
        steps = [self._parse_step(state, option) for option in parse_list_items(completion)[: self.proposals]]
        return [step for step in steps if step] or None

    def _parse_step(self, state: SolutionState, completion: str) -> Step[SolutionState] | None:
        text = strip_step(completion, state.steps)
        if self.tools:
            text, call = split_tool_call(text, self.tools)
            if call:
                return _build_step(_append_tool_call(state, text, call), state)
        reasoning, answer = split_answer(extract_first_step(text), is_multiline=self.long_answer)
        child = SolutionState(_append_step(state, reasoning), answer)
        return _build_step(child, state) if reasoning or answer else None


def _strip_incomplete_step(state: SolutionState) -> SolutionState:
    """Drop trailing headings and introductions, so that the state shares the value samples of its prefix."""
    if not state.verbatim or state.answer is not None:
        return state
    steps = state.steps
    while steps and is_incomplete_step(BLANK_LINE.join(steps)):
        steps = steps[:-1]
    return replace(state, steps=steps or state.steps)


def _append_tool_call(state: SolutionState, text: str, call: ToolCall) -> SolutionState:
    return SolutionState(_append_step(state, f"{text}\nAction: {call[0]}[{call[1]}]".strip()), call=call)


def _append_step(state: SolutionState, step: str) -> tuple[str, ...]:
    return (*state.steps, step) if step else state.steps


def _build_step(state: SolutionState, parent: SolutionState) -> Step[SolutionState]:
    added = list(state.steps[len(parent.steps) :])
    return Step(state, "\n".join(added if state.answer is None else [*added, f"Answer: {state.answer}"]))


def split_paragraphs(text: str) -> tuple[str, ...]:
    """Split at blank lines. Indentation is kept, because the paragraphs are reused as assistant prefill."""
    return tuple(paragraph.lstrip("\n").rstrip() for paragraph in _BLANK_LINES.split(text) if paragraph.strip())


def is_incomplete_step(text: str) -> bool:
    """Return whether `text` ends in a heading or a colon, or inside an equation or a code block."""
    last_line = text.rstrip().rpartition("\n")[2].strip()
    if text.count("```") % 2 or text.count("$$") % 2 or text.rfind("\\[") > text.rfind("\\]"):
        return True
    is_title = bool(_HEADING.fullmatch(last_line)) and "=" not in last_line.strip("=")
    return is_title or last_line.rstrip("*_ ").endswith(":")


def extract_first_step(completion: str) -> str:
    """Return the first step of a completion with its heading and equations, and an answer that directly follows it."""
    segments = _split_segments(completion)
    for count in range(1, min(len(segments), MAX_STEP_SEGMENTS)):
        step, next_segment = "\n".join(segments[:count]), segments[count]
        if is_incomplete_step(step) or next_segment.startswith(_DISPLAY_BLOCK_PREFIXES):
            continue
        later_reasoning, answer = split_answer("\n".join(segments[count:]))
        is_last = answer is not None and not later_reasoning
        return completion if is_last or split_answer(step)[1] else step
    return completion


def _split_segments(completion: str) -> list[str]:
    """Split into paragraphs and numbered items, and into lines where one has over `SENTENCES_PER_STEP` sentences."""
    segments: list[str] = []
    for paragraph in split_paragraphs(completion):
        for item in filter(None, map(str.strip, _NUMBERED_LINE.split(paragraph))):
            lines = _SENTENCE_LINE.split(item)
            reasoning_lines = [line for line in lines if split_answer(line)[0]]
            segments += lines if len(reasoning_lines) > SENTENCES_PER_STEP else [item]
    return segments


def parse_rubric_score(completion: str, weights: Mapping[str, float]) -> float | None:
    """Return the weighted mean rating in [0, 1], or None if any criterion has no valid rating."""
    text = _normalize_rubric_text(completion)
    criteria = list(map(_normalize_rubric_text, weights))
    total = 0.0
    for criterion, weight in zip(criteria, weights.values(), strict=True):
        # Match longer names first, so that "logic" does not take the rating of "formal logic".
        names = "|".join(re.escape(name) for name in sorted(criteria, key=len, reverse=True) if criterion in name)
        pattern = rf"\b({names})(?: score| rating)? ?(?:[:=|(–—-]|is) ?(?:(?:score|rating):? )?{_RATING}"
        ratings = [rating for name, rating in re.findall(pattern, text) if name == criterion]
        if not ratings or (score := parse_score(f"Score: {ratings[-1]}")) is None:
            return None
        total += weight * score
    return min(total / math.fsum(weights.values()), 1.0)


def build_rubric_constraint(criteria: Sequence[str]) -> ChoiceConstraint | None:
    if not criteria:
        return None
    choices = [f"{criteria[0]}: {rating}" for rating in range(1, 11)]
    return ChoiceConstraint(choices, get_next_constraint=lambda _: build_rubric_constraint(criteria[1:]))


def _normalize_rubric_text(text: str) -> str:
    return re.sub(r"[ \t_]+", " ", _RUBRIC_MARKUP.sub("", text.casefold()))
