"""Cached observations and scores are keyed by the function and the values bound to it."""

import importlib
import sys
from functools import partial
from pathlib import Path

import pytest

from tot_bench.models.function import Function, Toolbox, compute_code_hash, hash_user_code
from tot_bench.scorers.function import FunctionScorer


def look_up(query, corpus):
    return f"{query} in {corpus}"


class Index:
    def __init__(self, corpus):
        self.corpus, self.queries = corpus, []

    def __call__(self, query):
        return look_up(query, self.corpus)


BINDINGS = {
    "keyword": lambda corpus: partial(look_up, corpus=corpus),
    "position": lambda corpus: partial(look_up, corpus),
    "closure": lambda corpus: lambda query: look_up(query, corpus),
    "default": lambda corpus: lambda query, corpus=corpus: look_up(query, corpus),
    "object": Index,
    "method": lambda corpus: Index(corpus).__call__,
}


@pytest.mark.parametrize("bind", BINDINGS.values(), ids=BINDINGS)
def test_function_bound_to_another_corpus_has_its_own_cache(bind):
    model = Function(function=str)

    def get_identities(corpus):
        scorer = FunctionScorer(function=bind(corpus), version="1")
        return Toolbox({"search": bind(corpus)}).get_backend(model).identity(), scorer.backend(model).identity()

    for one, other in [("2023", "2024"), (Path("a"), Path("b")), (3, 5)]:
        assert get_identities(one) == get_identities(one)
        assert all(a != b for a, b in zip(get_identities(one), get_identities(other), strict=True))


def test_code_hash_excludes_run_time_state():
    index = Index("a")
    before = compute_code_hash(index)
    index.queries.append("query")
    assert compute_code_hash(index) == before
    assert compute_code_hash(len) != compute_code_hash(str.upper)


STRATEGY_SOURCE = """
import string, types
from dataclasses import dataclass
from typing import ClassVar
import numpy as np
from tot_bench.core import Strategy
{module_code}
class Custom(Strategy):
    {class_code}
    async def __call__(self, search):
        return config
"""


@pytest.mark.parametrize(
    ("module_code", "class_code", "is_referenced"),
    [
        ("config = {'count': VALUE}", "", True),
        ("config = {}\nconfig['count'] = VALUE", "", True),
        ("base = [VALUE]\nconfig = np.array(base)", "", True),
        ("def load(): return [VALUE]\nconfig = load()", "", True),
        ("config = string.Template('VALUE')", "", True),
        ("config = types.SimpleNamespace(count=VALUE)", "", True),
        ("@dataclass(slots=True)\nclass Config:\n    count: int\nconfig = Config(VALUE)", "", True),
        ("def config(weights=[VALUE]): pass", "", True),
        ("from user_data import weights as config", "", True),
        ("", "weights: ClassVar[list] = [VALUE]", True),
        ("", "_count: int = VALUE", True),
        ("unused = [VALUE]", "", False),
        ("config = []  # VALUE", "", False),
        ("", "count: int = VALUE", False),
    ],
)
def test_user_code_hash_covers_referenced_data(tmp_path, monkeypatch, module_code, class_code, is_referenced):
    source = STRATEGY_SOURCE.format(module_code=module_code, class_code=class_code)
    hashes = set()
    for value in "12":
        (directory := tmp_path / value).mkdir()
        (directory / "user_strategy.py").write_text(source.replace("VALUE", value))
        (directory / "user_data.py").write_text(f"weights = [{value}]")
        monkeypatch.syspath_prepend(directory)
        try:
            hashes.add(hash_user_code(importlib.import_module("user_strategy").Custom()))
        finally:
            for name in ("user_strategy", "user_data"):
                sys.modules.pop(name, None)
    assert len(hashes) == (2 if is_referenced else 1)
