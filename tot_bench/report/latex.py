"""Escape text for LaTeX."""

import unicodedata
from functools import cache

from pylatexenc.latexencode import get_builtin_uni2latex_dict  # type: ignore[import-untyped]

_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "≤": r"$\leq$", "†": r"$\dagger$", "–": "--", "…": r"\ldots{}", "[": "{[}", "]": "{]}"}
    | {"*": "{*}", "‡": r"$\ddagger$", "−": "$-$"}
)
_SCRIPT_COMMANDS = {"<sub>": r"\textsubscript", "<super>": r"\textsuperscript"}  # by Unicode decomposition tag


def escape_latex(text: str) -> str:
    """Escape markup, and convert Greek letters and mathematical symbols, which pdfLaTeX rejects, to commands.

    Other characters are unchanged, because the document's engine and fonts determine how to typeset them.
    """
    return "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))


@cache
def _escape_character(character: str) -> str:
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    if script_command := _SCRIPT_COMMANDS.get(unicodedata.decomposition(character).partition(" ")[0]):
        return f"{script_command}{{{escape_latex(unicodedata.normalize('NFKC', character))}}}"
    command = get_builtin_uni2latex_dict().get(ord(character), "")
    if r"\mathscr" in command or r"\boldsymbol" in command:  # these alphabets require other packages
        return rf"\textit{{{escape_latex(unicodedata.normalize('NFKC', character))}}}"
    is_symbol = r"\ensuremath" in command or unicodedata.name(character, "").startswith("GREEK")
    return f"{{{command}}}" if command and is_symbol else character
