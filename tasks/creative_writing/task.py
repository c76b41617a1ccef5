"""The creative writing task and its simulator. A judge model grades coherence, and endings are checked exactly."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import PositiveInt

from tot_bench.core import ErrorRates, Example, Grade, Judge, Kind, Request, Simulator, UserError

from ..common.data import Layout, Row, add_error_location, load, parse_text_list, read_rows, to_text
from ..common.paper import PaperTask
from .problem import (
    MAX_RATING,
    MIN_RATING,
    PARAGRAPH_COUNT,
    Draft,
    WritingProblem,
    compute_ending_accuracy,
    has_ending,
    split_paragraphs,
    split_sentences,
)
from .replay import WritingReplay

_SENTENCE_COLUMNS = ("sentences", "endings", "input", "text")

LAYOUT = Layout((_SENTENCE_COLUMNS,), is_heading=lambda line: not re.search("[.!?。！？|]", line) and len(line) < 80)

SENTENCES_PATH = Path(__file__).with_name("sentences.txt")  # model-written
# Input i uses the sentences at i + offset. All differences are distinct, so inputs share at most one sentence.
OFFSETS = (0, 13, 41, 78)


class CreativeWriting(PaperTask):
    prompt_file: ClassVar[str] = "src/tot/prompts/text.py"

    name: str = "creative_writing"
    split: Literal["test", "paper"] = "test"
    data: str | None = None
    verify: bool = False
    proposals: PositiveInt = 3
    judge_draws: PositiveInt = 5

    def examples(self) -> Sequence[Example]:
        if self.data is not None:
            return self._load_examples(self.data)
        if self.split == "paper":
            return [self.build_example(f"paper-{index}", endings) for index, endings in enumerate(self._paper_inputs)]
        sentences = SENTENCES_PATH.read_text(encoding="utf-8").splitlines()
        return [
            self.build_example(f"writing-{index}", [sentences[(index + offset) % len(sentences)] for offset in OFFSETS])
            for index in range(len(sentences))
        ]

    def build_example(self, name: str, sentences: Sequence[str], corpus: Collection[str] = ()) -> Example:
        endings = parse_endings(sentences, corpus)
        return Example(name, WritingProblem(endings, self.templates, proposals=self.proposals, verify=self.verify))

    def pose(self, question: str) -> Example:
        with add_error_location("question"):
            return self.build_example("question", parse_sentences(question))

    @property
    def needs_judge(self) -> bool:
        return True

    def grade(self, example: Example, answer: str) -> Grade:
        return _build_grade(example, answer, None if answer.strip() else MIN_RATING)

    async def assess(self, example: Example, answer: str, judge: Judge) -> Grade:
        if not answer.strip():
            return self.grade(example, answer)
        samples = await judge(_get_problem(example).build_judge_question(answer), self.judge_draws)
        ratings = [rating for rating in samples if rating is not None]
        return _build_grade(example, answer, fmean(ratings) if ratings else None)

    def solvable(self, example: Example, state: Draft) -> bool | None:
        return self.grade(example, state.passage).solved if state.passage else True

    def player(self, example: Example, error_rates: ErrorRates) -> Simulator:
        return WritingSimulator(_get_problem(example), error_rates)

    def create_replay_model(self, example: Example, run: str | None) -> WritingReplay:
        if run is not None:
            raise UserError(f"model.run must be unset for creative writing, which has one set of logs, got {run!r}.")
        endings = list(_get_problem(example).endings)
        if endings not in self._paper_inputs:
            raise UserError(f"The paper's logs do not contain the input {example.id}. Use task.split=paper.")
        return WritingReplay(self.read_paper_log, self._paper_inputs.index(endings), " ".join(endings))

    def _load_examples(self, data: str) -> list[Example]:
        inputs = []
        for row in read_rows(data, LAYOUT):
            with add_error_location(row.location):
                inputs.append(parse_row_sentences(row))
        corpus = collect_sentences(inputs)
        return load(data, LAYOUT, lambda row: self.build_example("", parse_row_sentences(row), corpus))

    @cached_property
    def _paper_inputs(self) -> list[list[str]]:
        lines = self.read_paper_lines("src/tot/data/text/data_100_random_text.txt")
        inputs = [split_sentences(line) for line in lines]
        corpus = collect_sentences(inputs)
        return [parse_endings(sentences, corpus) for sentences in inputs]


def _get_problem(example: Example) -> WritingProblem:
    assert isinstance(example.problem, WritingProblem)
    return example.problem


def _build_grade(example: Example, answer: str, coherence: float | None) -> Grade:
    endings = compute_ending_accuracy(answer, _get_problem(example).endings)
    score = None if coherence is None else (coherence - MIN_RATING) / (MAX_RATING - MIN_RATING)
    return Grade(score, endings == 1, {"coherence": coherence, "endings": endings})


def parse_row_sentences(row: Row) -> list[str]:
    """Parse the sentences from one cell, or from one cell each."""
    cells = [cell for cell in row.get_numbered_cells(PARAGRAPH_COUNT) if cell] or row.values(_SENTENCE_COLUMNS)
    if len(cells) == 1:
        return parse_text_list(cells[0]) if isinstance(cells[0], list) else parse_sentences(to_text(cells[0]))
    texts = [to_text(cell) for cell in cells]
    if any(text[-1].isalnum() and len(split_sentences(text)) > 1 for text in texts):
        raise ValueError("its cells end in the middle of sentences. A cell with a comma in it needs quotes")
    return texts


def parse_sentences(text: str) -> list[str]:
    """Split `text` at newlines or "|" if that gives four parts, and otherwise at sentence boundaries."""
    parts = [part for part in parse_text_list(text) if part]
    return parts if len(parts) == PARAGRAPH_COUNT else split_sentences(text)


def collect_sentences(inputs: Iterable[Sequence[str]]) -> set[str]:
    return {sentence for sentences in inputs if len(sentences) == PARAGRAPH_COUNT for sentence in sentences}


def parse_endings(sentences: Sequence[str], corpus: Collection[str] = ()) -> list[str]:
    if len(sentences) < PARAGRAPH_COUNT:
        sentences = [part for sentence in sentences for part in _split_at_known_sentence(sentence, corpus)]
    endings = [" ".join(sentence.split()) for sentence in sentences if any(map(str.isalnum, sentence))]
    if len(endings) != PARAGRAPH_COUNT:
        raise ValueError(f"expected four sentences, one per paragraph, got {len(endings)}. Separate them with |")
    return endings


def _split_at_known_sentence(text: str, corpus: Collection[str]) -> list[str]:
    """Split a known sentence off the end of `text`: five of the authors' inputs lack a period before one."""
    suffixes = [] if text in corpus else [sentence for sentence in corpus if text.endswith(f" {sentence}")]
    return [text.removesuffix(f" {min(suffixes)}"), min(suffixes)] if suffixes else [text]


COHERENT_TEXT, INCOHERENT_TEXT = "The story goes on", "Something unrelated happens"
INCORRECT_ENDING = "And that was that."
LOCATIONS = ("harbour", "market", "station", "orchard", "school", "bridge", "theatre", "farm", "tower", "beach")
TIMES = ("at dawn", "at noon", "at dusk", "at midnight", "in spring", "in winter")


@dataclass
class WritingSimulator:
    """A simulated writer whose paragraphs are coherent or incoherent, and a judge that counts the incoherent ones.

    A plan line, and so its paragraph, is incoherent with probability `propose_error`. Any paragraph may also be
    incoherent, or miss its ending, at half that rate. A rating or vote is random with probability `judge_error`.
    """

    problem: WritingProblem
    error_rates: ErrorRates

    def generate_completion(self, request: Request, rng: Random) -> str:
        draft: Draft = request.states[0] if request.states else Draft()
        match request.kind:
            case Kind.IO:
                return self._generate_passage("", rng)
            case Kind.COT:
                plan = self._generate_plan(rng)
                return str(Draft(plan, self._generate_passage(plan, rng)))
            case Kind.SAMPLE | Kind.CONCLUDE:
                return self._simulate_step(draft, rng)
            case Kind.PROPOSE:
                return "\n\n".join(self._simulate_step(draft, rng) for _ in range(self.problem.proposals))
            case Kind.VALUE | Kind.JUDGE:
                rating = rng.randint(MIN_RATING, MAX_RATING) if self._sample_judge_error(rng) else _score_draft(draft)
                return f"Score: {rating}"
            case Kind.VOTE:
                return f"Best choice: {self._choose_best_index(request.states, rng) + 1}"
            case Kind.REFLECT:
                return "Keep every paragraph to one story, and copy each ending word for word."
        best_draft = request.states[self._choose_best_index(request.states, rng)]
        return str(Draft(passage=self._rewrite_passage(best_draft, rng)))

    def _simulate_step(self, draft: Draft, rng: Random) -> str:
        step = Draft(passage=self._generate_passage(draft.plan, rng)) if draft.plan else Draft(self._generate_plan(rng))
        return str(step)

    def _generate_plan(self, rng: Random) -> str:
        lines = [_generate_sentence(self._sample_propose_error(rng), rng) for _ in range(PARAGRAPH_COUNT)]
        return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))

    def _generate_passage(self, plan: str, rng: Random) -> str:
        """Generate a passage that follows `plan`. Without a plan, the error rate is 1.5 times as high."""
        incoherent = [INCOHERENT_TEXT in line for line in plan.splitlines()]
        if len(incoherent) != PARAGRAPH_COUNT:
            incoherent = [self._sample_propose_error(rng, 1.5) for _ in range(PARAGRAPH_COUNT)]
        pairs = zip(self.problem.endings, incoherent, strict=True)
        return "\n\n".join(self._generate_paragraph(ending, is_incoherent, rng) for ending, is_incoherent in pairs)

    def _generate_paragraph(self, ending: str, is_incoherent: bool, rng: Random) -> str:
        sentence = _generate_sentence(is_incoherent or self._sample_propose_error(rng, 0.5), rng)
        return f"{sentence} {INCORRECT_ENDING if self._sample_propose_error(rng, 0.5) else ending}"

    def _rewrite_passage(self, draft: Draft, rng: Random) -> str:
        """Keep the paragraphs that are judged correct, and regenerate the others."""
        paragraphs = (split_paragraphs(draft.passage) + [""] * PARAGRAPH_COUNT)[:PARAGRAPH_COUNT]
        for index, (text, ending) in enumerate(zip(paragraphs, self.problem.endings, strict=True)):
            is_correct = INCOHERENT_TEXT not in text and has_ending(text, ending)
            if not text or is_correct == self._sample_judge_error(rng):
                paragraphs[index] = self._generate_paragraph(ending, self._sample_propose_error(rng), rng)
        return "\n\n".join(paragraphs)

    def _sample_propose_error(self, rng: Random, factor: float = 1) -> bool:
        return rng.random() < factor * self.error_rates.propose_error

    def _choose_best_index(self, drafts: Sequence[Draft], rng: Random) -> int:
        ratings = [_score_draft(draft) for draft in drafts]
        return rng.randrange(len(drafts)) if self._sample_judge_error(rng) else ratings.index(max(ratings))

    def _sample_judge_error(self, rng: Random) -> bool:
        return rng.random() < self.error_rates.judge_error


def _generate_sentence(is_incoherent: bool, rng: Random) -> str:
    text = INCOHERENT_TEXT if is_incoherent else COHERENT_TEXT
    return f"{text} near the {rng.choice(LOCATIONS)} {rng.choice(TIMES)}."


def _score_draft(draft: Draft) -> int:
    return max(MAX_RATING - 2 * (draft.passage or draft.plan).count(INCOHERENT_TEXT), MIN_RATING)
