"""The API that a strategy may use is documented in docs/extending.md, and built-in strategies use nothing else."""

import ast
import re
from pathlib import Path

import pytest
from toy import WordProblem, create_word_model

from tot_bench.core import ModelBinding, Node, Search

ROOT = Path(__file__).parents[2]
FILES = [*sorted(ROOT.glob("tot_bench/strategies/[a-z]*.py")), ROOT / "examples/funnel.py"]

OPERATIONS = {"attempt", "generate", "extend", "refine", "aggregate", "split", "conclude", "reflect", "score", "enter"}
OPERATIONS |= {"complete", "stream", "task_prompt", "generate_tests"}
DECISIONS = {"prefer", "select_by", "prune", "limited_to"}
STATE_ATTRIBUTES = {"root", "nodes", "solution", "leader", "can_expand", "can_split", "feedback", "problem", "rng"}
BUDGET = {"budget", "nodes_visited", "nodes_left", "share_spent", "budget_limits_spend", "cut_by"}
SEARCH_API = OPERATIONS | DECISIONS | STATE_ATTRIBUTES | BUDGET | {"model_names"}

GRAPH_FIELDS = {
    "id",
    "state",
    "thought",
    "operation",
    "depth",
    "parents",
    "children",
    "path",
    "repeat",
    "visit",
    "pruned",
}
ANSWER_FIELDS = {"finished", "solved", "whole", "is_answer", "is_drawn_answer", "answer_group", "tokens", "confidence"}
ANSWER_FIELDS |= {"text", "reasoning", "reasoning_tokens", "vote_weight", "record_vote_weight"}
NODE_API = GRAPH_FIELDS | ANSWER_FIELDS | {"score", "value", "raw_score", "verdicts", "model"}


def get_public_names(instance):
    return {name for name in dir(instance) if not name.startswith("_")}


def find_violations(source):
    """Return accesses outside the API. A node can have any name, so every object but the search is checked."""
    violations = []
    for access in ast.walk(ast.parse(source)):
        if not isinstance(access, ast.Attribute) or (owner := ast.unparse(access.value)) == "self":
            continue
        if owner in ("search", "self.search"):
            is_allowed = access.attr in SEARCH_API and isinstance(access.ctx, ast.Load)
        elif access.attr in get_public_names(Node):
            is_allowed = access.attr in NODE_API and isinstance(access.ctx, ast.Load)
        else:
            is_allowed = not re.match("_[a-z]", access.attr)
        if not is_allowed:
            violations.append(ast.unparse(access))
    return violations


def test_search_exposes_only_the_api_and_the_meter():
    assert get_public_names(Search(WordProblem(), ModelBinding(create_word_model({})))) == SEARCH_API | {"meter"}
    assert get_public_names(Node) >= NODE_API


def test_the_manual_documents_the_whole_api():
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    assert (SEARCH_API | NODE_API) - set(re.findall(r"`(?:search\.|node\.)?(\w+)", page)) == set()


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_built_in_strategies_use_only_the_api(file):
    assert find_violations(file.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    "source", ["search.meter", "search._add", "search.leader = a", "a.pruned = True", "a.cumulative_usage"]
)
def test_a_violation_is_detected(source):
    assert find_violations(source) == [source.partition(" ")[0]]
