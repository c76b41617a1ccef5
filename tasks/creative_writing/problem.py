"""The creative writing problem (a plan, then a passage), its parsers, and the exact check of paragraph endings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tot_bench.core import ChoiceConstraint, Kind, Problem, Prompts, Question, Step
from tot_bench.core.parsing import parse_rating
from tot_bench.core.problem import Steps, Style

PARAGRAPH_COUNT = 4
MIN_RATING, MAX_RATING = 1, 10  # the judge's scale

_HEADING = re.compile(
    r"^[#*_ \t]{0,8}(?:(?:final|revised|improved|new) )?(plan|passage)(?: \d{1,2})?[*_ ]{0,4}(?::[*_]{0,2}|\r?$)",
    re.IGNORECASE | re.MULTILINE,
)
_NOT_PROSE = re.compile(r"#.*|\**title:.*|\*\*[^*.!?]*\*\*|\W*paragraph \d\W*|[-*_= ]*", re.IGNORECASE)
_GREETING = re.compile(
    r"(?:(?:sure|certainly|of course|okay)\b[,.!]? ?)?(?:(?:here|below)(?:['’]s| is| are) .*)?", re.I
)
_SIGN_OFF = re.compile(r"(?:let me know|i hope (?:this|that|you)|hope (?:this|that)|feel free|would you like)\b", re.I)
_SENTENCE_BREAK = re.compile(
    r"(?:(?<=[.!?])|(?<=[.!?][\"”’']))(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)\s+(?![a-z\s])"
)
_TYPOGRAPHY = str.maketrans("‘’", "''", '*_"“”')


@dataclass(frozen=True, slots=True)
class Draft:
    plan: str = ""
    passage: str = ""

    def __str__(self) -> str:
        parts = {"Plan": self.plan, "Passage": self.passage}
        return "\n\n".join(f"{heading}:\n{text}" for heading, text in parts.items() if text)


class WritingProblem(Problem[Draft]):
    def __init__(self, endings: Sequence[str], prompts: Prompts, *, proposals: int, verify: bool) -> None:
        self.endings = tuple(endings)
        self.proposals = proposals
        super().__init__(prompts.fragment("statement", endings=endings), Draft(), prompts, max_depth=2, verify=verify)

    def describe(self, state: Draft) -> str:
        return str(state)

    def is_finished(self, state: Draft) -> bool:
        return bool(state.passage)

    def answer(self, state: Draft) -> str | None:
        return state.passage or None

    def check(self, state: Draft) -> float | None:
        """Return 0 for a passage with an incorrect ending, else None: the evaluator scores coherence."""
        return 0.0 if self.feedback(state) else None

    def feedback(self, state: Draft) -> str | None:
        errors = describe_ending_errors(state.passage, self.endings) if state.passage else []
        return "\n".join(errors) or None

    def attempt(self, style: Style) -> Question[Draft]:
        return Question(Kind(style), self._render(style), parse_draft)

    def sample(self, state: Draft) -> Question[Steps[Draft]]:
        prompt = self._render("passage", plan=state.plan) if state.plan else self._render("plan")
        return Question(Kind.SAMPLE, prompt, partial(_parse_steps, state, 1), (state,))

    def propose(self, state: Draft) -> Question[Steps[Draft]]:
        prompt = self._render("propose", plan=state.plan, count=self.proposals)
        return Question(Kind.PROPOSE, prompt, partial(_parse_steps, state, self.proposals), (state,))

    def conclude(self, state: Draft) -> Question[Draft] | None:
        """Build the prompt that turns a plan into a passage, because a plan is not an answer."""
        if not state.plan:
            return None
        return Question(Kind.CONCLUDE, self.sample(state).prompt, partial(_parse_passage, state), (state,))

    def build_judge_question(self, passage: str) -> Question[float]:
        """Build the judge's prompt. It omits the user's instructions, which apply only to the generator."""
        constraint = partial(ChoiceConstraint, [f"Score: {rating}" for rating in range(MIN_RATING, MAX_RATING + 1)])
        prompt = self.prompts.fragment("judge", passage=passage)
        return Question(Kind.JUDGE, prompt, _parse_coherence, (Draft(passage=passage),), constraint=constraint)

    def _render(self, name: str, **variables: object) -> str:
        return self.prompts.render(name, statement=self.statement, endings=self.endings, **variables)


def _parse_steps(state: Draft, count: int, completion: str) -> Steps[Draft] | None:
    """Parse the last `count` plans or passages. A passage that follows a requested plan is dropped."""
    texts = extract_sections(completion, "passage" if state.plan else "plan")[-count:]
    return [Step(Draft(state.plan, text) if state.plan else Draft(text), text) for text in texts] or None


def _parse_passage(state: Draft, completion: str) -> Draft | None:
    draft = parse_draft(completion)
    return draft and Draft(state.plan, draft.passage)


def _parse_coherence(completion: str) -> float | None:
    rating = parse_rating(completion)
    return None if rating is None else max(rating, MIN_RATING)


def extract_sections(completion: str, name: str) -> list[str]:
    """Return the sections headed `name` ("plan" or "passage"), or else the text before any other heading."""
    preamble, *parts = _HEADING.split(completion)
    sections = [text for heading, text in zip(parts[::2], parts[1::2], strict=True) if heading.lower() == name]
    if not sections and name == "passage" and parts:  # only a plan, possibly with a preamble
        return []
    return [text.strip() for text in sections or [preamble] if text.strip()]


def parse_draft(completion: str) -> Draft | None:
    passages = extract_sections(completion, "passage")
    # Text above the passage is a preamble unless it has a plan heading.
    plans = extract_sections(completion, "plan") if "plan" in map(str.lower, _HEADING.findall(completion)) else []
    return Draft(plans[-1] if plans else "", passages[-1]) if passages else None


def split_sentences(text: str) -> list[str]:
    return _SENTENCE_BREAK.split(" ".join(text.split()))


def split_paragraphs(passage: str) -> list[str]:
    """Split at blank lines, or at newlines if there are none. Drop titles, greetings and sign-offs."""
    prose = "\n".join("" if _NOT_PROSE.fullmatch(line.strip()) else line for line in passage.splitlines()).strip()
    paragraphs = [text.strip() for text in prose.split("\n\n" if "\n\n" in prose else "\n") if text.strip()]
    # Only an extra paragraph can be a greeting, because a story may also start with "Here is".
    while len(paragraphs) > PARAGRAPH_COUNT and _GREETING.fullmatch(paragraphs[0]):
        del paragraphs[0]
    if len(paragraphs) > PARAGRAPH_COUNT and _SIGN_OFF.match(paragraphs[-1]):
        del paragraphs[-1]
    return paragraphs


def has_ending(paragraph: str, sentence: str) -> bool:
    """Return whether `sentence` is the last full sentence, ignoring quotes, emphasis and final punctuation."""
    text, ending = (" ".join(part.translate(_TYPOGRAPHY).split()).rstrip(".!?…' ") for part in (paragraph, sentence))
    character_before = text.removesuffix(ending).rstrip("' ")[-1:]
    return text.endswith(ending) and not character_before.isalnum()


def compute_ending_accuracy(passage: str, endings: Sequence[str]) -> float:
    """Return the fraction of paragraphs with the required ending. Missing and extra paragraphs are incorrect."""
    paragraphs = split_paragraphs(passage)
    return sum(map(has_ending, paragraphs, endings)) / max(len(paragraphs), len(endings))


def describe_ending_errors(passage: str, endings: Sequence[str]) -> Iterator[str]:
    paragraphs = split_paragraphs(passage)
    if len(paragraphs) != len(endings):
        yield f"There must be {len(endings)} paragraphs, not {len(paragraphs)}."
    for number, ending in enumerate(endings, 1):
        if number > len(paragraphs) or not has_ending(paragraphs[number - 1], ending):
            yield f"Paragraph {number} must end with exactly this sentence: {ending}"
