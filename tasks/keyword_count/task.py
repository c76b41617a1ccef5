"""Counting keywords in a passage, as in Graph of Thoughts (Besta et al. 2023, arXiv 2308.09687)."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from random import Random
from typing import Any, ClassVar

from pydantic import PositiveInt

from tot_bench.core import Example

from ..common.data import Layout, Row, add_error_location, parse_text_list, read_rows_by_id
from ..common.decomposable import (
    DecomposableProblem,
    DecomposableSimulator,
    DecomposableTask,
    DecompositionState,
    Items,
)
from ..common.decomposable.problem import ANSWER_LABEL, strip_markup

COUNTRIES = (
    "Brazil", "Canada", "Chile", "Egypt", "Finland", "Ghana", "India", "Italy",
    "Japan", "Kenya", "Mexico", "Nepal", "New Zealand", "Norway", "Peru", "Vietnam",
)  # fmt: skip

# Distractors that resemble a keyword.
DEMONYMS = ("Brazilian", "Canadian", "Chilean", "Egyptian", "Indian", "Japanese", "Kenyan", "Peruvian", "Vietnamese")
OCCUPATIONS = ("baker", "botanist", "cartographer", "engineer", "harbour pilot", "librarian", "potter", "surveyor")
GOODS = ("barley", "coffee", "copper wire", "glassware", "paper", "rope", "salt", "timber", "wool")

SENTENCE_TEMPLATES = (  # model-written
    "The {trade} spent a wet spring in {0} and wrote home every week.",
    "No ship brought {goods} that month, to the dismay of the {people} {trade}.",
    "Prices for {goods} fell in {0} long before anyone in {1} noticed.",
    "A letter posted in {0} reached {1} only after a detour through {2}.",
    "One {people} {trade} swore that the best {goods} came from {0}.",
    "Between {0} and {1}, the {trade} lost two trunks and a notebook.",
    "Those who left {0} for {1} often said that they missed {0} most in winter.",
    "The fair drew buyers from {0}, {1} and {2}, all of them after {goods}.",
    "Customs officers in {0} held the {goods} for nine days.",
    "Nobody had told the {trade} that the crates marked {0} were meant for {1}.",
    "An old {people} map put {0} much too close to {1}.",
    "Orders from {0} doubled, orders from {1} dried up, and {2} sent no word at all.",
    "In {0} the {trade} learned to mend nets, a skill of little use in {1}.",
    "Although {0} sold {goods} to {1}, {1} sold hardly anything to {0}.",
)


def generate_passage(length: int, rng: Random) -> str:
    """Generate `length` sentences with about two country mentions each."""
    countries = rng.sample(COUNTRIES, min(3 + length // 3, len(COUNTRIES)))
    sentences = []
    for template in rng.choices(SENTENCE_TEMPLATES, k=length):
        mentions = rng.sample(countries, 3)
        trade, goods, people = map(rng.choice, (OCCUPATIONS, GOODS, DEMONYMS))
        sentences.append(template.format(*mentions, trade=trade, goods=goods, people=people))
    return " ".join(sentences)


CORRECT_SUM_SCORE = 0.99  # below 1 (solved), because a correct sum may add miscounted parts
MAX_MENTIONS = 100_000

_BRACES = re.compile(r"\{[^{}]*+\}")
_EMPTY_ANSWER = re.compile(r"\s*+(?:\{\s*+\}|none\b)", re.IGNORECASE)
_PART = re.compile(r"\b(?:part|half|paragraph) ?([12])\b\"?(?: ?\([^()\n]{0,40}\))? ?[:\n]", re.IGNORECASE)


def split_sentences(passage: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"(?<=[.!?]) ", " ".join(passage.split()))))


def build_keyword_pattern(keywords: Sequence[str]) -> str:
    """Build a regex for any whole keyword, longest first, so that "South Sudan" does not also match "Sudan"."""
    return rf"(?<!\w)({'|'.join(map(re.escape, sorted(keywords, key=len, reverse=True)))})(?!\w)"


class KeywordProblem(DecomposableProblem):
    """The verifier checks only that merged counts add up: counting the passage would reveal the target."""

    def __init__(self, passage: str, keywords: Sequence[str], **settings: Any) -> None:
        self.keywords = keywords
        self._canonical_keywords = {strip_markup(keyword).lower(): keyword for keyword in keywords}
        self._entry_pattern = re.compile(
            build_keyword_pattern(list(self._canonical_keywords)) + r"[\"'”’]? *+[-:=–—|(×→]>? *+\"?([0-9]{1,6})\b"
        )
        super().__init__(split_sentences(passage), **settings)

    def format_answer(self, answer: Items) -> str:
        return json.dumps(Counter(sorted(answer)), ensure_ascii=False)

    def format_input(self, items: Items) -> str:
        return " ".join(items)

    def get_template_variables(self, state: DecompositionState) -> dict[str, Any]:
        return super().get_template_variables(state) | {"keywords": ", ".join(self.keywords)}

    def parse_answer(self, completion: str, prompt_items: Sequence[Items] = ()) -> Items | None:
        """Return the last labeled counts, else the last in braces, else the last count given for each keyword."""
        text = strip_markup(completion).lower()
        for labeled in reversed(ANSWER_LABEL.split(text)[1:]):
            braces = _BRACES.search(labeled)
            if (counts := self._parse_counts(braces[0] if braces else labeled)) is not None:
                return counts
        candidates = map(self._parse_counts, [*reversed(_BRACES.findall(text)), text])
        return next((counts for counts in candidates if counts is not None), None)

    def _parse_counts(self, text: str) -> Items | None:
        entries = self._entry_pattern.findall(text)
        counts = Counter({self._canonical_keywords[word]: int(count) for word, count in entries})
        if not (counts or _EMPTY_ANSWER.match(text)) or counts.total() > MAX_MENTIONS:
            return None
        return tuple(sorted(counts.elements()))

    def parse_halves(self, completion: str, items: Items) -> Sequence[Items]:
        segments = _PART.split(strip_markup(completion))
        parts = dict(zip(segments[1::2], segments[2::2], strict=True))
        # A blank line ends a part, and the text after it is ignored.
        texts = [parts[side].strip().partition("\n\n")[0] for side in sorted(parts)]
        return [split_sentences(text.strip('"“”{},#> \n')) for text in texts]

    def get_expected_answer(self, state: DecompositionState) -> Items | None:
        return tuple(sorted(chain(*state.merged_from))) if state.merged_from else None

    def check(self, state: DecompositionState) -> float | None:
        score = super().check(state)
        return None if score is None else score * CORRECT_SUM_SCORE

    def build_task_prompt(self, state: DecompositionState) -> str:
        """Use the merge prompt for a verified merge, so that a rewrite adds the counts instead of recounting."""
        return self.build_merge_prompt(state) if self.verify and state.merged_from else super().build_task_prompt(state)


PASSAGE_COLUMNS, KEYWORD_COLUMNS = ("passage", "text"), ("keywords", "keyword", "words")
MENTIONS_COLUMN = "countries"  # in the authors' files: the target, with one entry per mention


def find_mentions(passage: str, keywords: Sequence[str]) -> Items:
    """Return one entry per whole-word, case-insensitive occurrence of a keyword."""
    canonical = {keyword.lower(): keyword for keyword in keywords}
    matches = re.findall(build_keyword_pattern(list(canonical)), passage.lower())
    return tuple(sorted(canonical[word] for word in matches))


def _parse_keywords(cell: Any) -> list[str]:
    """Parse a list, or text such as `Peru, Chile` or `[Peru, Chile]`."""
    words = parse_text_list(cell or [])
    if len(words) == 1:
        words = re.split("[,;]", inside) if (inside := words[0].strip("[] ")) else []
    return [word.strip() for word in words]


@dataclass(frozen=True)
class KeywordSimulator(DecomposableSimulator):
    problem: KeywordProblem

    def get_correct_answer(self, items: Items) -> Items:
        return find_mentions(" ".join(items), self.problem.keywords)


class KeywordCount(DecomposableTask):
    layout: ClassVar[Layout] = Layout((PASSAGE_COLUMNS, (*KEYWORD_COLUMNS, MENTIONS_COLUMN)))
    simulator_class: ClassVar[type[DecomposableSimulator]] = KeywordSimulator

    name: str = "keyword_count"
    size: PositiveInt = 16  # sentences
    part_size: PositiveInt = 4

    def build_example(self, name: str, passage: str, keywords: Sequence[str] = COUNTRIES) -> Example:
        normalized = [" ".join(keyword.split()) for keyword in keywords]
        words = list({word.lower(): word for word in normalized}.values())  # deduplicated, ignoring case
        problem = KeywordProblem(passage, words, **self.problem_settings)
        return Example(name, problem, find_mentions(" ".join(passage.split()), words))

    def examples(self) -> Sequence[Example]:
        if self.data is None:
            return super().examples()
        rows = read_rows_by_id(self.data, self.layout)
        # A passage's own list would reveal its target, so the keywords are all the countries in the file.
        countries: set[str] = set()
        for row in rows.values():
            with add_error_location(row.location):
                countries.update([] if row.has(KEYWORD_COLUMNS) else _parse_keywords(row.get(MENTIONS_COLUMN)))
        examples = []
        for name, row in rows.items():
            with add_error_location(row.location):
                if not row.has(KEYWORD_COLUMNS):
                    row = Row(row.location, {**row.cells, "keywords": sorted(countries)})
                examples.append(replace(self.parse_row(row), id=name))
        return examples

    def generate_example(self, name: str, rng: Random) -> Example:
        return self.build_example(name, generate_passage(self.size, rng))

    def parse_row(self, row: Row) -> Example:
        passage, keywords = row.text(PASSAGE_COLUMNS), _parse_keywords(row.get(KEYWORD_COLUMNS))
        if not keywords or not all(re.search(r"[^\W_]", word) for word in keywords):
            raise ValueError(f"the keywords must be one or more comma-separated words, got {keywords}")
        return self.build_example("", passage, keywords)

    def parse_question_cells(self, question: str) -> dict[str, str]:
        keywords, colon, passage = question.partition(":")
        if not colon:
            raise ValueError('expected the keywords, a colon and the passage, such as "cat, dog: A dog met a cat"')
        return {"keywords": keywords, "passage": passage}
