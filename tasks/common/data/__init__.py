"""Load `task.data` for any task: a file, a directory, the output of a run, or a Hugging Face Hub dataset."""

from .loader import add_error_location, load, read_rows, read_rows_by_id
from .rows import Layout, Row, is_mostly_words, parse_integers, parse_text_list, to_text

__all__ = [
    "Layout", "Row", "add_error_location", "is_mostly_words", "load", "parse_integers", "parse_text_list", "read_rows",
    "read_rows_by_id", "to_text",
]  # fmt: skip
