"""Extracts a runnable program from a completion. Source code is only parsed here, never executed."""

import ast
import re
import textwrap
import warnings
from dataclasses import dataclass
from functools import cached_property

_CODE_BLOCK = re.compile(r"^([ \t]*+)```[^\n`]*+\n(.*?)(?:^[ \t]*+```|```[ \t]*+$|\Z)", re.DOTALL | re.MULTILINE)
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`])[ \t]?(?=```py\w*\n)", re.IGNORECASE)
_CONTINUATION_END = re.compile(r"\n(?:class|def|#|if|print|```)")
_CODE_START = re.compile(r"^(?:def |class |import |from \S+ import |@|\w+ = )", re.MULTILINE)
_PROSE_LINE = re.compile(r"\n\n(?=[A-Z][a-z]*[ ,]+[`a-z])")
_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_INDENTED_START = re.compile(r"(?:[ \t]*+\r?\n)*+[ \t]++\S")


def parse_source(source: str) -> ast.Module | None:
    """Return the syntax tree of `source`, or None if it is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _strip_prose(text: str) -> str:
    """Return `text` if it is valid Python. Otherwise remove the unindented prose before and after the code."""
    if parse_source(text) or not (start := _CODE_START.search(text)):
        return text
    return _PROSE_LINE.split(text[start.start() :], maxsplit=1)[0]


@dataclass(frozen=True)
class FunctionSpec:
    """The function to write. `stub` is the code that a base model continues, or empty for a task in prose."""

    entry_point: str
    stub: str = ""

    def extract_program(self, completion: str) -> str | None:
        """Return the program in a code block, a whole function or a continuation of the stub, or None if none."""
        blocks = [
            textwrap.dedent(code) if indent else code
            for indent, code in _CODE_BLOCK.findall(_FENCE_AFTER_TEXT.sub("\n", completion))
            if code.strip()
        ]
        if definitions := [index for index, block in enumerate(blocks) if self._defines_entry_point(block)]:
            *earlier_blocks, block = blocks[: definitions[-1] + 1]
            return self._add_preamble("\n".join([*filter(self._is_helper_code, earlier_blocks), block]))
        for code in [*blocks[:1], completion]:
            # A tokenizer may put one space before a whole function, which is then not the body of the stub.
            if self.stub and _INDENTED_START.match(code) and not code.startswith(" def "):
                return self.stub + _CONTINUATION_END.split(code, maxsplit=1)[0]
        code = completion.lstrip()
        return self._add_preamble(_strip_prose(code)) if self._defines_entry_point(code) else None

    def _defines_entry_point(self, code: str) -> bool:
        name = re.escape(self.entry_point)
        return re.search(rf"^(?:(?:async )?def|class) +{name}\b|^{name} *=", code, re.MULTILINE) is not None

    def _is_helper_code(self, code: str) -> bool:
        """Return whether `code` has only imports and definitions, none of which is the entry point."""
        tree, kinds = parse_source(code), (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
        has_only_definitions = tree is not None and all(isinstance(node, kinds) for node in tree.body)
        return has_only_definitions and not self._defines_entry_point(code)

    def _add_preamble(self, code: str) -> str:
        """Prepend the imports and helper functions of the stub, unless `code` repeats them."""
        if f"\n{self._preamble}\n" in f"\n{code}" or not self._preamble:
            return code
        program = f"{self._preamble}\n\n\n{code}"
        return "".join(_FUTURE_IMPORT.findall(program)) + _FUTURE_IMPORT.sub("", program)

    @cached_property
    def _preamble(self) -> str:
        definition = re.search(rf"^(?:@.*\n)*(?:async )?def +{re.escape(self.entry_point)}\b", self.stub, re.MULTILINE)
        return self.stub[: definition.start() if definition else None].strip()
