"""Read a table's column of numbers as a spreadsheet wrote it, and reject the cells that are ambiguous."""

import re
from collections.abc import Sequence

from .rows import Row

# One number, with an optional sign, currency or unit.
_QUANTITY = re.compile(r"(?P<prefix>[^\w(\[{]*)(?P<number>\d(?:[\d.,\s]*\d)?)(?P<suffix>(?:[eE][-+]?\d+)?[^\d,]*)")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_COMMA_NUMBER = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[.\s]\d{3})+),\d+|[1-9]\d{0,2}(?:\.\d{3}){2,}")
_POINT_NUMBER = re.compile(r"\d[\d,]*\.\d+|\d+(?:,\d+){2,}")  # or a list, in which commas are not decimal either
# An accounting negative, such as (7) or 7-, or the result of a failed formula.
_INVALID_NUMBER = re.compile(r"\(\d+(?:\.\d+)?\)|\d[\d.,]*-|#[A-Z/0]+[!?]|#N/A|NaN|nan")


class NumberFormat:
    """The number format of a column. Spreadsheets separate cells by semicolons where decimals have commas."""

    def __init__(self, rows: Sequence[Row], column: str) -> None:
        self._column = column
        cells = [row.get(column) or "" for row in rows if row.delimiter]
        numbers = [match["number"] for match in map(_QUANTITY.fullmatch, cells) if match]
        unambiguous = [number for number in numbers if not _AMBIGUOUS.fullmatch(number)]
        self._is_numeric = sum(cell[-1:].isdigit() for cell in cells) > len(cells) / 2
        self._has_commas = any(map(_COMMA_NUMBER.fullmatch, unambiguous))
        self._has_points = any(map(_POINT_NUMBER.fullmatch, unambiguous))

    def convert_cell(self, row: Row) -> str:
        """Return the cell, with `1.234,5` as `1234.5` in a semicolon-separated file. Raise `ValueError` if invalid."""
        cell = row.text(self._column)
        if self._is_numeric and _INVALID_NUMBER.fullmatch(cell):
            raise ValueError(f"the answer '{cell[:60]}' is not a plain number, as most others are. Write it like -7.5")
        match, has_semicolons = _QUANTITY.fullmatch(cell), row.delimiter == ";"
        if not match or (self._has_points and not self._has_commas):
            return cell
        number, ambiguous = match["number"], _AMBIGUOUS.fullmatch(match["number"])
        has_decimal_comma = self._has_commas and not self._has_points
        is_resolved = has_semicolons and has_decimal_comma and "," in number
        if ambiguous and (has_semicolons or has_decimal_comma) and not is_resolved:
            whole, fraction = number.split(ambiguous[1])
            cause = "semicolons between cells" if has_semicolons else "decimal commas"
            raise ValueError(
                f"the answer '{cell[:60]}' is ambiguous in a file with {cause}. "
                f"Write {whole}{fraction} or {whole},{fraction}0, or save it as numbers in an .xlsx file"
            )
        if not has_semicolons or not _COMMA_NUMBER.fullmatch(number):  # elsewhere, 2,3 may be a list
            return cell
        return match["prefix"] + re.sub(r"[.\s]", "", number).replace(",", ".") + match["suffix"]
