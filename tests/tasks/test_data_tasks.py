"""Tests of each puzzle task's dataset row parser."""

import json
from pathlib import Path

import pytest

from tot_bench.core import UserError
from tot_bench.tasks.creative_writing.task import CreativeWriting
from tot_bench.tasks.crosswords.problem import SLOTS
from tot_bench.tasks.crosswords.task import Crosswords
from tot_bench.tasks.game24.task import Game24
from tot_bench.tasks.keyword_count.task import KeywordCount
from tot_bench.tasks.set_intersection.task import SetIntersection
from tot_bench.tasks.sorting.task import Sorting

CLUES = [f"Clue number {number}" for number in range(10)]
ROWS = ["ABATE", "PALED", "PRONG", "LOUSE", "ENDED"]
COLUMNS = ["APPLE", "BARON", "ALOUD", "TENSE", "EDGED"]
ENDINGS = ["It rained, so we ran.", "Dr. Oz didn’t mind.", "Why?", "We left the café."]


@pytest.fixture
def examples(tmp_path):
    def read_examples(task, extension, content):
        file = tmp_path / f"data.{extension}"
        file.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return task(data=str(file)).examples()

    return read_examples


@pytest.mark.parametrize(
    ("extension", "content"),
    [
        ("txt", "4 5 6 10\n8 3 8 3"),
        ("txt", "My 2 best puzzles\n\n4, 5, 6, 10\n[8, 3, 8, 3]\n"),
        ("csv", "4,5,6,10\n8,3,8,3\n"),
        ("csv", "4.0;5.0;6.0;10.0\n8;3;8;3\n"),
        ("csv", 'puzzle\n4,5,6,10\n"8,3,8,3"\n'),
        ("csv", "Rank,Puzzles,Solved rate\n1,4 5 6 10,99%\n2,8 3 8 3,5%\n"),
        ("csv", "first,second,third,fourth\n4,5,6,10\n8,3,8,3\n"),
        ("csv", "rank,A,B,C,D\n1,4,5,6,10\n2,8,3,8,3\n"),
        ("tsv", "Card 1\tCard 2\tCard 3\tCard 4\tNote\n4\t5\t6\t10\teasy\n8\t3\t8\t3\thard\n"),
        ("csv", "a,b,c,d\n-,-,-,-\n4,5,6,10\n8,3,8,3\n"),
        ("csv", "0,1,2,3\n4,5,6,10\n8,3,8,3\n"),
        ("csv", ",0,1,2,3\n0,4,5,6,10\n1,8,3,8,3\n"),
        ("json", [[4, 5, 6, 10], "8 3 8 3"]),
        ("jsonl", '{"numbers": [4, 5, 6, 10], "solvable": true}\n[8, 3, 8, 3]'),
    ],
)
def test_puzzle_formats_are_equivalent(examples, extension, content):
    parsed = [(example.id, example.key) for example in examples(Game24, extension, content)]
    assert parsed == [("4 5 6 10", (4, 5, 6, 10)), ("3 3 8 8", (3, 3, 8, 8))]


@pytest.mark.parametrize(
    ("extension", "content"),
    [
        ("jsonl", {"clues": CLUES, "rows": ROWS}),
        ("json", [[CLUES, list("".join(ROWS))]]),
        ("json", [{"Clues": CLUES, "grid": [list(row.lower()) for row in ROWS], "answers": ROWS + COLUMNS}]),
        ("json", [{"clues": [f"{s}. {c}" for s, c in zip(SLOTS, CLUES, strict=True)][::-1], "rows": "".join(ROWS)}]),
        ("csv", f"clues,rows\n{' | '.join(CLUES)},{'/'.join(ROWS)}"),
        ("csv", f"{','.join(SLOTS)},grid\n{','.join(CLUES)},{' '.join(ROWS)}"),
    ],
)
def test_crossword_formats_are_equivalent(examples, extension, content):
    (example,) = examples(Crosswords, extension, content)
    assert (list(example.problem.clues.values()), example.key.rows) == (CLUES, ROWS)


def test_a_crossword_without_a_grid_gets_no_grade(examples):
    (example,) = examples(Crosswords, "json", [{"clues": CLUES}])
    assert Crosswords().grade(example, " ".join(ROWS)).score is None


@pytest.mark.parametrize(
    ("extension", "content"),
    [
        ("txt", "My inputs\n" + " ".join(ENDINGS)),
        ("txt", " | ".join(ENDINGS)),
        ("csv", "sentences\n" + " ".join(ENDINGS)),
        ("csv", "note;s4;s3;s2;s1\nfun;" + ";".join(ENDINGS[::-1])),
        ("tsv", "\t".join(ENDINGS)),
        ("json", [ENDINGS]),
        ("jsonl", {"id": 3, "endings": ENDINGS}),
    ],
)
def test_four_sentences_may_be_in_one_cell_or_four(examples, extension, content):
    assert [list(example.problem.endings) for example in examples(CreativeWriting, extension, content)] == [ENDINGS]


@pytest.mark.parametrize(
    ("task", "extension", "content", "targets"),
    [
        (Sorting, "txt", "3 1 2\n10, -4", [(1, 2, 3), (-4, 10)]),
        (Sorting, "csv", 'ID,Unsorted,Sorted\n0,"[3, 1]","[1, 3]"', [(1, 3)]),
        (SetIntersection, "csv", 'SET1,SET2\n"[1, 2, 3]",3 2 9', [(2, 3)]),
        (SetIntersection, "json", [[[1, 2], [2, 5]]], [(2,)]),
        (KeywordCount, "csv", 'Text,Keywords\nA dog met a Dog.,"cat, dog"', [("dog", "dog")]),
        (KeywordCount, "csv", "text,keywords\nA dog.,\"['cat', 'dog']\"", [("dog",)]),
        (Sorting, "txt", "1,250,300\n4, 100", [(1, 250, 300), (4, 100)]),
        (KeywordCount, "jsonl", {"passage": "Peru.", "keywords": ["Peru", "Chile"]}, [("Peru",)]),
    ],
)
def test_decomposable_targets_are_computed(examples, task, extension, content, targets):
    assert [example.key for example in examples(task, extension, content)] == targets


@pytest.mark.parametrize(
    ("task", "extension", "content", "message"),
    [
        (Game24, "txt", "4 5 6 10\n\n1 2 3", "row 3: a puzzle must have four integers.* got 3"),
        (Game24, "txt", "4 5 6 1O\n1 2 3 4", "row 1: '1O' is not an integer"),
        (Game24, "csv", "1,4,5,6,10", "row 1: .* got 5"),
        (Game24, "csv", "n1,n2,n3,n4,n5\n1,4,5,6,10", "row 2: .* got 5"),
        (Game24, "txt", "4 5 6 2.5", "row 1: '2.5' is not an integer"),
        (Game24, "txt", "4 5 6 -1", "row 1: a puzzle's numbers must be from 0"),
        (Game24, "txt", "4 5 6 10\n10 6 5 4", "row 2: '4 5 6 10' is already at .*row 1"),
        (Crosswords, "json", [[CLUES[:9], ROWS]], "row 1: a crossword must have ten clues.* got 9"),
        (Crosswords, "json", [[CLUES, ROWS], [CLUES, ROWS[:4]]], "row 2: .*five rows of five letters"),
        (Crosswords, "json", [[CLUES, list("".join(ROWS))[:24]]], "row 1: .*five rows of five letters"),
        (Crosswords, "json", [[CLUES, [*ROWS, "AMPLE", *COLUMNS[1:]]]], "row 1: .*v1 is AMPLE.* reads APPLE"),
        (Crosswords, "json", [{"clues": CLUES, "rows": ROWS, "answers": COLUMNS + ROWS}], "row 1: .* disagree"),
        (Crosswords, "json", [[["Fruit (6)", *CLUES[1:]], ROWS]], "row 1: the clue for h1 specifies 6 letters"),
        (Crosswords, "json", [[["h2. Twice", *CLUES[1:]], ROWS]], "row 1: .* needs a clue for h1"),
        (CreativeWriting, "txt", "One. Two. Three.", "row 1: expected four sentences.* got 3"),
        (CreativeWriting, "csv", "So, we ran. Oh, no. Yes, sir. Bye.", "row 1: .*comma in it needs quotes"),
        (Sorting, "txt", "3 1 2\n3 x 2", "row 2: 'x' is not an integer"),
        (Sorting, "csv", "size,data\n3,3 1 2", "row 2: its numbers must be all in one cell, or one in each"),
        (Game24, "csv", "rank,hand\n1,4 5 6", "row 2: its numbers must be all in one cell"),
        (Sorting, "txt", "1,250; 300", "row 1: '1,250' could be one number or several"),
        (SetIntersection, "csv", "first\n1 2", "row 1: there is no column 'second'"),
        (KeywordCount, "csv", "passage,keywords\nA cat.,", "row 2: the keywords must be"),
    ],
)
def test_invalid_row_is_rejected(examples, task, extension, content, message):
    with pytest.raises(UserError, match=rf"data\.{extension}, {message}"):
        examples(task, extension, content)


@pytest.mark.parametrize(
    ("task", "file", "count", "split"),
    [
        (Game24, "24/24.csv", 1362, slice(900, 1000)),
        (Crosswords, "crosswords/mini0505.json", 156, slice(0, 100, 5)),
        (CreativeWriting, "text/data_100_random_text.txt", 100, slice(None)),
    ],
)
def test_paper_data_files_contain_the_paper_splits(paper_dir, task, file, count, split):
    all_examples = task(data=str(Path(paper_dir, "src/tot/data", file))).examples()
    paper = task(split="paper", paper_dir=paper_dir).examples()
    assert len(all_examples) == count
    assert [(e.problem.statement, e.key) for e in all_examples[split]] == [(e.problem.statement, e.key) for e in paper]
