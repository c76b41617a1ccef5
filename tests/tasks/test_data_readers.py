"""Variants of a file format give the same examples; invalid files are rejected with the file, row and cause."""

import gzip
import json
from datetime import datetime

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tot_bench.core import UserError
from tot_bench.tasks.common.data import loader, readers
from tot_bench.tasks.creative_writing.task import CreativeWriting
from tot_bench.tasks.crosswords.task import Crosswords
from tot_bench.tasks.game24.task import Game24
from tot_bench.tasks.keyword_count.task import KeywordCount
from tot_bench.tasks.qa.task import QA
from tot_bench.tasks.set_intersection.task import SetIntersection
from tot_bench.tasks.sorting.task import Sorting

PAIRS = [("Bond, James Bond?", "007"), ("Namibia's code?", "NA"), ("Prix du café?", "1.50")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
BODY = '"Bond, James Bond?",007\nNamibia\'s code?,NA\nPrix du café?,1.50\n'
CSV = "question,answer\n" + BODY
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def format_table(delimiter, header=("question", "answer")):
    return "".join(delimiter.join(row) + "\n" for row in [header, *PAIRS])


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(directory / name)


def load_pairs(source, **settings):
    return [(example.problem.statement, *example.key) for example in QA(data=str(source), **settings).examples()]


EQUIVALENT_FILES = {
    "clean.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "excel_ansi.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "excel_unicode.txt": format_table("\t").replace("\n", "\r\n").encode("utf-16"),
    "table.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl.GZ": gzip.compress(JSON_LINES.encode()),
    "no_header.tsv": format_table("\t").partition("\n")[2],
    "no_header.csv": BODY,
    "no_header_semicolons.csv": format_table(";").partition("\n")[2],
    "old_mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": format_table(";"),
    "sep_line.csv": "sep=;\n" + format_table(";"),
    "tabs.tsv": format_table("\t"),
    "tabs.txt": format_table("\t"),
    "headers.csv": format_table(";", (" QUESTION ", "Answer:")),
    "blank_rows.csv": "\n" + CSV.replace("\n", "\n,\n\n"),
    "title.csv": "My questions, 2024\nQuestion\n\n" + CSV,
    "empty_columns.csv": CSV.replace("\n", ",,\n"),
    "joined.csv": CSV.replace("NA\n", "NA\nquestion,answer\n"),
    "pandas.csv": pd.DataFrame(RECORDS).to_csv(),
    "list.json": json.dumps(RECORDS, indent=2),
    "numbers.json": json.dumps(RECORDS).replace('"1.50"', "1.50"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "lines.json": JSON_LINES,
    "lines.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "list.jsonl": json.dumps(RECORDS),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_format_gives_the_same_examples_with_verbatim_answers(tmp_path, name):
    assert load_pairs(write_file(tmp_path, name, EQUIVALENT_FILES[name])) == PAIRS


@pytest.mark.parametrize(
    ("question", "encoding"),
    [
        ("What is ½ of 5 × 3 in €?", "cp1252"),
        ("Ile wynosi połowa z dziesięciu?", "cp1250"),
        ("Сколько будет два плюс два?", "cp1251"),
        ("What is half of 8?", "utf-8"),
        ("二加二等于多少？", "gbk"),
        ("Is <meta charset='windows-1251'> right for é?", "utf-8"),
        pytest.param("word " * 50_000 + "é?", "utf-8", id="late-non-ascii"),
    ],
)
def test_text_is_decoded_from_windows_code_pages(tmp_path, caplog, question, encoding):
    source = write_file(tmp_path, "q.csv", f"question,answer\r\n{question},4\r\n".encode(encoding))
    assert load_pairs(source) == [(question, "4")]
    assert ("is not UTF-8" in caplog.text) == (encoding != "utf-8")


def test_utf8_with_an_invalid_byte_is_rejected_instead_of_read_as_a_code_page(tmp_path):
    data = "question,answer\nWhat is 5 × 3 in €?,15\n".encode() + b"Caf\xe9?,yes\n"
    with pytest.raises(UserError, match=r"byte 0xe9 in position 45.*Save it again as UTF-8"):
        load_pairs(write_file(tmp_path, "q.csv", data))


def test_headers_that_differ_only_in_a_combining_mark_are_distinct(tmp_path):
    source = write_file(tmp_path, "q.csv", "दिन,दान\nWhat is 2 + 2?,4\n")
    assert QA(data=source, question_column="दिन", answer_column="दान").examples()[0].key == ("4",)


def test_single_record_with_a_nested_reference_is_not_a_wrapper(tmp_path):
    record = {"prompt": [{"role": "user", "content": "2+2?"}], "reward_model": {"ground_truth": "4"}}
    assert load_pairs(write_file(tmp_path, "q.jsonl", json.dumps(record))) == [("2+2?", "4")]


def test_workbook_is_read_from_the_sheet_with_the_required_columns(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this quiz"])
    sheet = workbook.create_sheet("Quiz")
    cells = {"007": "007", 18: "18", 0.1 + 0.2: "0.3", datetime(2024, 2, 1): "2024-02-01", 0.07: "7%"}
    for row in [["My quiz"], [], ["Question", "Answer"], *(["Which\nvalue?", cell] for cell in cells)]:
        sheet.append(row)
    sheet["B8"].number_format = "0%"
    workbook.save(tmp_path / "q.xlsx")
    assert load_pairs(tmp_path / "q.xlsx") == [("Which\nvalue?", text) for text in cells.values()]
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "q.xlsx")
    with pytest.raises(UserError, match="several sheets: Quiz, Quiz Copy"):
        load_pairs(tmp_path / "q.xlsx")


def load_semicolon_answers(directory, answers):
    text = "question;answer\n" + "".join(f"How much?;{answer}\n" for answer in answers.split(";"))
    return ";".join(answer for _, answer in load_pairs(write_file(directory, "q.csv", text)))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("1.234,5;-0,5;3,142;1.000.000;1 234,50 €;12", "1234.5;-0.5;3.142;1000000;1234.50 €;12"),
        ("0.125;3.142", "0.125;3.142"),
        ("(1,2);Paris, France;01.02.2024", "(1,2);Paris, France;01.02.2024"),
    ],
)
def test_semicolon_file_has_decimal_commas(tmp_path, answers, expected):
    assert load_semicolon_answers(tmp_path, answers) == expected


@pytest.mark.parametrize("answers", ["7;12.500", "7;12,500", "1.234,5;12.500"])
def test_ambiguous_number_in_semicolon_file_is_rejected(tmp_path, answers):
    with pytest.raises(UserError, match=r"row 3: the answer '12.500' is ambiguous.*Write 12500 or 12,5000"):
        load_semicolon_answers(tmp_path, answers)


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BYTES", 1_000_000)
    with pytest.raises(UserError, match="decompresses to more than the limit of 1 MB"):
        load_pairs(write_file(tmp_path, "q.csv.gz", gzip.compress(b"a" * 2_000_000)))


def test_commas_in_a_single_column_are_preserved(tmp_path):
    source = write_file(tmp_path, "open.csv", 'question\nWhy, of 1,000?\n"Quoted, too?"\n')
    assert load_pairs(source, answer_column=None) == [("Why, of 1,000?",), ("Quoted, too?",)]


def test_ids_default_to_row_numbers(tmp_path):
    for text, ids in [("ID,question,answer\n007,a,b\n7,c,d", ["007", "7"]), (CSV, ["1", "2", "3"])]:
        assert [example.id for example in QA(data=write_file(tmp_path, "q.csv", text)).examples()] == ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "q.csv",
            "frage,answer\na,b",
            "row 1: there is no column 'question'. It has: frage, answer.*task.question_column",
        ),
        ("q.csv", "id,question,answer\n1,a,b\n\n1,c,d", "row 4: '1' is already at .*row 2"),
        ("q.csv", "question,answer\na,b\nc,", "row 3: 'answer' is empty"),
        ("q.csv", "question,answer\nWhy, oh why?,b", "row 2: it has 3 cells and the header has 2"),
        ("q.csv", 'question,answer\n"two\nlines",b\n"open,b\nc,d', "row 3: invalid quoting"),
        ("q.csv", "question,answer,Answer\na,b,c", "row 1: two columns are named 'answer'"),
        ("q.csv", bytes(range(256)), "not a valid text file"),
        ("q.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-20], "not a valid text file"),
        ("q.csv.gz", CSV, "Not a gzipped file"),
        ("q.csv", "Question Text,Final Answer\na,", "row 2: 'Final Answer' is empty"),
        ("q.json", '{"prompt": "a", "reward_model": {"gold_label": 1}}', "It has: reward_model.gold_label, prompt"),
        ("q.tsv", "question\tanswer\na\t1,5\nb\t3,142", "row 3: .*ambiguous in a file with decimal commas"),
        ("q.csv", "question,answer\na,1\nb,2\nc,(7)", "row 4: .*is not a plain number"),
        ("q.csv", "question,answer\na,1\nb,2\nc,#DIV/0!", "row 4: .*is not a plain number"),
        ("q.csv", "question,answer\n", "has no examples"),
        ("q.jsonl", JSON_LINES + "{oops}", "line 4: this is not valid JSON"),
        ("q.jsonl", JSON_LINES + '{"question": "a"}', "row 4: there is no column 'answer'"),
        ("q.json", '{"question": "a", "answer": "b", "answer": "c"}', "the key 'answer' twice"),
        ("q.json", '[{"question": {"a": 1}, "answer": "b"}]', "row 1: expected text"),
        ("q.json", '[{"question": "half an emoji \\ud83d", "answer": "b"}]', "row 1: .*not valid Unicode"),
        pytest.param("q.json", "[" * 100_000, "line 1", id="nesting"),
        ("q.parquet", CSV, "not a valid Parquet file"),
        ("q.xlsx", "PK", "not a valid Excel workbook"),
        ("q.xls", "PK", "Save it as one of .csv"),
    ],
)
def test_invalid_file_error_names_file_row_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_pairs(write_file(tmp_path, name, content))


def test_row_and_size_limits_are_enforced(tmp_path, monkeypatch):
    source = write_file(tmp_path, "q.csv", CSV)
    monkeypatch.setattr(loader, "MAX_ROWS", 3)
    assert load_pairs(source) == PAIRS
    monkeypatch.setattr(loader, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="more than 2 rows"):
        load_pairs(source)
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(readers.MAX_BYTES + 1_000_000)
    with pytest.raises(UserError, match="is 257 MB; the limit is 256 MB"):
        load_pairs(tmp_path / "huge.csv")


def test_directory_files_are_read_in_sorted_order(tmp_path):
    for name, content in [("b.csv", "question,answer\nlast,z"), ("a.jsonl", JSON_LINES), ("README.txt", "Hello")]:
        write_file(tmp_path, name, content)
    assert load_pairs(tmp_path) == [*PAIRS, ("last", "z")]


def test_directory_defaults_to_test_split(tmp_path):
    write_file(tmp_path, "train.csv", "question,answer\nseen,z")
    write_file(tmp_path, "test-0001.csv", CSV)
    assert (load_pairs(tmp_path), load_pairs(tmp_path, split="train")) == (PAIRS, [("seen", "z")])
    with pytest.raises(UserError, match="no files of the split 'dev'"):
        load_pairs(tmp_path, split="dev")


def test_one_file_has_no_splits(tmp_path):
    with pytest.raises(UserError, match="is one file"):
        load_pairs(write_file(tmp_path, "q.csv", CSV), split="dev")
    assert len(QA(split="test").examples()) == 40


def test_val_is_a_split_too(tmp_path):
    write_file(tmp_path, "val.csv", "question,answer\nseen,z")
    write_file(tmp_path, "test.csv", CSV)
    assert load_pairs(tmp_path) == PAIRS


@pytest.mark.parametrize(("path", "hint"), [("sets/question.csv", "sets/questions.csv"), ("set/questions", "'")])
def test_mistyped_path_is_not_treated_as_hub_id(tmp_path, monkeypatch, path, hint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loader, "_read_hub", lambda *_: pytest.fail("asked the Hub"))
    (tmp_path / "sets").mkdir()
    write_file(tmp_path, "sets/questions.csv", CSV)
    with pytest.raises(UserError, match=f"there is no file or directory.*{hint}"):
        load_pairs(path)


TASKS = [QA, Game24, Crosswords, CreativeWriting, Sorting, SetIntersection, KeywordCount]
HEADERS = ["", "question,answer,choices\n", "a,b,c,d\n", "clues,rows\n", "text;keywords\n", "s1,s2,s3,s4\n"]
CELLS = ["4", "5 6", "a", "A b.", "APPLE", "ß", "İ", '["', "['", "']", "\\", "-", "\0", *',;|\t\n\r"[] ']
NAMES = ["id", "question", "answer", "choices", "text", "label", "clues", "rows", "a", "b", "keywords", "context"]
VALUES = st.recursive(
    st.sampled_from([None, True, 4, 1.5, "", "A", "4 5 6 10", "A b. C d."]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=6),
)
FILES = st.tuples(
    st.sampled_from(["f.csv", "f.txt", "f.jsonl"]),
    st.tuples(st.sampled_from(HEADERS), st.lists(st.sampled_from(CELLS), max_size=30).map("".join)).map("".join),
) | st.tuples(st.just("f.json"), (VALUES | st.fixed_dictionaries(dict.fromkeys(NAMES[1:], VALUES))).map(json.dumps))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow], max_examples=60)
@given(FILES)
def test_arbitrary_file_loads_or_raises_error_with_its_path(tmp_path, file):
    source = write_file(tmp_path, *file)
    for task in TASKS:
        try:
            assert all(example.id and example.problem.statement for example in task(data=source).examples())
        except UserError as error:
            assert str(error).startswith(source)
