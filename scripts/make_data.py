"""Generate the built-in datasets.

    python scripts/make_data.py game24
    python scripts/make_data.py crosswords /usr/share/dict/scowl/{english,american}-words.{10,20,35}

`game24` rewrites the list of solvable hands of four cards from 1 to 13. `crosswords` prints 5x5 grids, for which clues
must then be written. SCOWL (Kevin Atkinson, wordlist.aspell.net; Debian package `scowl`) ranks words by frequency, and
its sizes up to 35 are common words.
"""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations_with_replacement
from pathlib import Path
from random import Random

from tot_bench.tasks.game24.rules import TARGET, Numbers, format_numbers
from tot_bench.tasks.game24.solver import list_solvable_moves
from tot_bench.tasks.game24.task import PUZZLES_PATH

SIZE = 5
Grid = tuple[str, ...]  # the rows, then the columns


def count_solutions(numbers: Numbers) -> int:
    """Count the distinct sequences of remaining numbers that end in the target."""
    if len(numbers) == 1:
        return int(numbers[0] == TARGET)
    return sum(count_solutions(move.left) for move in list_solvable_moves(numbers))


def write_game24_puzzles() -> None:
    counts = {hand: count_solutions(hand) for hand in combinations_with_replacement(range(1, 14), 4)}
    rows = [f"{format_numbers(hand)},{count}" for hand, count in counts.items() if count]
    Random(24).shuffle(rows)
    PUZZLES_PATH.write_text("\n".join(["puzzle,solutions", *rows, ""]))
    print(f"{len(rows)} puzzles in {PUZZLES_PATH}")


def read_words(files: Iterable[Path]) -> list[str]:
    lines = {line for file in files for line in file.read_text(encoding="utf-8").splitlines()}
    return sorted(line for line in lines if re.fullmatch("[a-z]{5}", line))


def iter_grids(words: list[str]) -> Iterator[Grid]:
    """Yield every grid of ten distinct words, omitting transposes."""
    words_by_prefix: dict[str, list[str]] = defaultdict(list)
    for word in words:
        for length in range(SIZE + 1):
            words_by_prefix[word[:length]].append(word)
    words_by_prefix = dict(words_by_prefix)
    next_letters = {
        prefix: {word[len(prefix) :][:1] for word in matches} for prefix, matches in words_by_prefix.items()
    }

    def list_next_rows(columns: list[str]) -> list[str]:
        rows = [""]
        for column in columns:
            rows = [row + letter for row in rows for letter in next_letters[row] & next_letters[column]]
        return sorted(rows)

    def fill(rows: Grid, columns: list[str]) -> Iterator[Grid]:
        if len(rows) == SIZE:
            if rows[0] < columns[0] and len({*rows, *columns}) == 2 * SIZE:
                yield (*rows, *columns)
        elif not rows or rows[0][: len(rows)] <= columns[0]:
            for row in list_next_rows(columns):
                yield from fill((*rows, row), [column + letter for column, letter in zip(columns, row, strict=True)])

    return fill((), [""] * SIZE)


def select_diverse_grids(candidates: list[Grid], count: int) -> Iterator[Grid]:
    """Select grids greedily, minimising first the words repeated from earlier grids and then the plurals."""
    word_counts: Counter[str] = Counter()
    for _ in range(min(count, len(candidates))):
        best = min(
            candidates,
            key=lambda grid: (sum(word_counts[word] for word in grid), sum(word.endswith("s") for word in grid)),
        )
        candidates = [grid for grid in candidates if grid != best]
        word_counts.update(best)
        yield best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="dataset", required=True)
    subparsers.add_parser("game24")
    crosswords = subparsers.add_parser("crosswords")
    crosswords.add_argument("word_lists", type=Path, nargs="+", help="files with one word on each line")
    crosswords.add_argument("--count", type=int, default=30, help="number of grids to print")
    arguments = parser.parse_args()
    if arguments.dataset == "game24":
        write_game24_puzzles()
    else:
        for grid in select_diverse_grids(list(iter_grids(read_words(arguments.word_lists))), arguments.count):
            print(*grid)


if __name__ == "__main__":
    main()
