"""Replay of GPT-4's logged plans, passages, votes and ratings. Logged selections and mean grades are never read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from tot_bench.core import Completion, Kind, Request
from tot_bench.core.usage import allocate_proportionally

from ..common.paper import LoggedCompletions, LoggedModel, get_token_usage
from .problem import Draft, extract_sections, parse_draft

LOG_PATHS = {
    "io": "logs/text/gpt-4_1.0_naive_standard_sample_10_start0_end100.json",
    "cot": "logs/text/gpt-4_1.0_naive_cot_sample_10_start0_end100.json",
    "tree": "logs/text/gpt-4_1.0_generate_sample_select_greedy_sample5_start0_end100.json",
}
SAMPLE_COUNT = 5  # per vote or judge request
UNPARSEABLE_COMPLETION = "(a reply that the authors' code could not read)"

# Characters in the authors' prompts, excluding substituted text.
PROMPT_CHARS = {"io": 94, "cot": 216, "vote": 213, "judge": 138}
# Typical prompt and completion tokens, charged for a request that was not logged.
TYPICAL_TOKENS = {"vote": (1300, 200), "value": (400, 100), "judge": (370, 100), "reflect": (450, 50)}
TYPICAL_WRITING_TOKENS = (180, 400)


@dataclass(frozen=True, slots=True)
class LoggedRequest:
    subject: Hashable
    prompt_chars: int
    texts: Sequence[str]
    verbatim: bool  # False for votes and ratings, whose text is not logged


@dataclass
class WritingReplay(LoggedModel):
    text: str

    def get_logged_completions(self, request: Request) -> LoggedCompletions:
        if completions := self._find_completions(request):
            return completions, (completions[0].prompt_tokens, completions[0].completion_tokens)
        return [], TYPICAL_TOKENS.get(request.kind, TYPICAL_WRITING_TOKENS)

    def _find_completions(self, request: Request) -> Sequence[Completion]:
        match request.kind:
            case Kind.IO | Kind.COT:
                return self._solution_completions[request.kind]
            case Kind.JUDGE:
                return self._solution_completions.get(request.states[0], [])
            case Kind.SAMPLE | Kind.CONCLUDE:
                return self._tree_completions.get(request.states[0], [])
            case Kind.VOTE:
                votes = self._tree_completions.get(request.states, [])
                return Random(f"{request.seed}|{request.example}|{len(request.prompt)}").sample(votes, len(votes))
        return []

    @cached_property
    def _solution_completions(self) -> dict[Hashable, list[Completion]]:
        """The solutions by style, and the ratings by passage."""
        return self._load_solution_completions("io") | self._load_solution_completions("cot")

    def _load_solution_completions(self, style: str) -> dict[Hashable, list[Completion]]:
        entry = self.read_log(LOG_PATHS[style])[self.log_index]
        requests = [LoggedRequest(style, PROMPT_CHARS[style] + len(self.text), entry["ys"], verbatim=True)]
        for text, info in zip(entry["ys"], entry["infos"], strict=True):
            passage = (parse_draft(text) or Draft()).passage
            ratings = _pad_completions([f"Score: {rating}" for rating in info["rs"]])
            prompt_chars = PROMPT_CHARS["judge"] + len(passage)
            requests.append(LoggedRequest(Draft(passage=passage), prompt_chars, ratings, verbatim=False))
        return self._allocate_tokens(style, requests)

    @cached_property
    def _tree_completions(self) -> dict[Hashable, list[Completion]]:
        """The samples by the draft that they continue, and the votes by the drafts that they compare."""
        requests = []
        for step in self.read_log(LOG_PATHS["tree"])[self.log_index]["steps"]:
            (prefix,) = step["ys"]
            texts = [text.removeprefix(prefix) for text in step["new_ys"]]
            if prefix:
                draft = Draft(extract_sections(prefix, "plan")[-1])
                candidates = tuple(Draft(draft.plan, extract_sections(text, "passage")[-1]) for text in texts)
            else:
                draft, candidates = Draft(), tuple(Draft(extract_sections(text, "plan")[-1]) for text in texts)
            votes = [f"Best choice: {number}" for number, count in enumerate(step["values"], 1) for _ in range(count)]
            sample_chars = PROMPT_CHARS["cot"] + len(self.text) + len(prefix)
            vote_chars = PROMPT_CHARS["vote"] + sum(map(len, step["new_ys"]))
            requests.append(LoggedRequest(draft, sample_chars, texts, verbatim=True))
            requests.append(LoggedRequest(candidates, vote_chars, _pad_completions(votes), verbatim=False))
        return self._allocate_tokens("tree", requests)

    def _allocate_tokens(self, log: str, requests: Sequence[LoggedRequest]) -> dict[Hashable, list[Completion]]:
        """Allocate prompt tokens by length. Verbatim completions use the same rate, and the others split the rest."""
        prompt_total, completion_total = get_token_usage(self.read_log(LOG_PATHS[log]), self.log_index)
        prompt_chars = [request.prompt_chars for request in requests]
        verbatim_chars = [len(text) for request in requests if request.verbatim for text in request.texts]
        verbatim_total = round(sum(verbatim_chars) * prompt_total / sum(prompt_chars))
        other_weights = [1 for request in requests if not request.verbatim for _ in request.texts]
        verbatim_tokens = iter(allocate_proportionally(verbatim_total, verbatim_chars))
        other_tokens = iter(allocate_proportionally(completion_total - verbatim_total, other_weights))
        by_subject = {}
        for request, prompt_tokens in zip(requests, allocate_proportionally(prompt_total, prompt_chars), strict=True):
            tokens = verbatim_tokens if request.verbatim else other_tokens
            by_subject[request.subject] = [Completion(text, prompt_tokens, next(tokens)) for text in request.texts]
        return by_subject


def _pad_completions(texts: list[str]) -> list[str]:
    return texts + [UNPARSEABLE_COMPLETION] * (SAMPLE_COUNT - len(texts))
