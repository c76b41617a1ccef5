"""Find installed fonts for the characters of a figure that the bundled fonts lack."""

import re
from contextlib import suppress
from functools import cache

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

FONT_FAMILIES = ("Figure Sans", "DejaVu Sans")  # font/README.md says why
_PLACEHOLDER_FONT = re.compile(r"last.?resort", re.IGNORECASE)  # maps every character to a box


def apply_fallback_fonts(figure: Figure) -> set[str]:
    """Add an installed font to each text of `figure` that needs one. Return the characters that no font has."""
    missing_characters = set()
    for text in figure.findobj(Text):
        content = text.get_text()
        if content.isascii():
            continue
        families = {character: _find_font_family(character) for character in content if not character.isascii()}
        text.set_fontfamily(list(dict.fromkeys([*FONT_FAMILIES, *filter(None, families.values())])))
        missing_characters |= {character for character, family in families.items() if family is None}
    return missing_characters


def describe_missing_glyphs(characters: set[str]) -> str:
    names = [f"{character} (U+{ord(character):04X})" for character in sorted(characters)]
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} other characters" if len(names) > 5 else "")
    return (
        f"No installed font has a glyph for {listed}, so a box is drawn instead."
        " Install a font that has them, and run `tot-bench report`."
    )


@cache
def _find_font_family(character: str) -> str | None:
    if FT2Font(findfont(FontProperties(family=[FONT_FAMILIES[-1]]))).get_char_index(ord(character)):
        return FONT_FAMILIES[-1]
    for path in _list_system_fonts():
        font = FT2Font(path)
        if font.get_char_index(ord(character)):
            fontManager.addfont(path)  # matplotlib's font cache omits fonts that were installed after it was built
            return font.family_name
    return None


@cache
def _list_system_fonts() -> list[str]:
    """Return the paths of the installed outline fonts, regular styles first."""
    is_variant_by_path = {}
    for path in sorted(findSystemFonts()):
        with suppress(OSError, RuntimeError):  # FreeType cannot read the file
            font = FT2Font(path)
            if font.scalable and not font.num_fixed_sizes and not _PLACEHOLDER_FONT.search(font.family_name):
                is_variant_by_path[path] = font.style_name not in ("Regular", "Book")
    return sorted(is_variant_by_path, key=is_variant_by_path.__getitem__)
