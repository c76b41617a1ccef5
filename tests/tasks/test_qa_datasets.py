"""Public benchmark formats load without settings, no required column is dropped, and grades match published ones."""

import csv
import json
from collections import Counter

import pandas as pd
import pytest

from tot_bench.check import check_task
from tot_bench.core import UserError
from tot_bench.tasks.keyword_count.task import KeywordCount
from tot_bench.tasks.qa.task import QA

FRUIT = ["stone", "pear", "iron"]
QUESTION = "Which is a fruit?"
STORY = "Ann picked three pears and gave one to Bo."


@pytest.fixture
def load_task(tmp_path):
    def load_task(*rows, **settings):
        (tmp_path / "q.json").write_text(json.dumps(rows))
        return QA(data=str(tmp_path / "q.json"), **settings)

    return load_task


def build_choice_columns(names):
    return {"question": QUESTION, **dict(zip(names.split(), FRUIT, strict=True))}


LABELED = [{"label": label, "text": text} for label, text in zip("ABC", FRUIT, strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": {"stem": QUESTION, "choices": LABELED}, "answerKey": "B"},
        {"problem": QUESTION, "options": "a ) stone , b ) pear , c ) iron", "correct": "b"},
        {"question": QUESTION, "options": "(A) stone (B) pear (C) iron", "answer": "(B)"},
        {"question": QUESTION, "options": "A. stone\nB. pear\nC. iron", "answer": "B. pear"},
        {"question": QUESTION, "options": "stone; pear; iron", "answer": "pear"},
        {"question": QUESTION, "options": "stone, pear, iron", "answer": "B"},
        {"question": QUESTION, "options": ["A)stone", "B)pear", "C)C)iron"], "correct": "B"},
        {"prompt": QUESTION, "choices": {"A": "stone", "B": "pear", "C": "iron"}, "target": "B"},
        {**build_choice_columns("option_a option_b option_c"), "answer": "B"},
        {**build_choice_columns("Choice1 Choice2 Choice3"), "Correct Answer": "pear"},
        {**build_choice_columns("opa opb opc"), "label": "b"},
        {**build_choice_columns("answer_0 answer_1 answer_2"), "answer": "B"},
        {**build_choice_columns("1 2 3"), "answer": "B"},
        {**build_choice_columns("option_a option_b option_c"), "answer": "option_b"},
        {"question": QUESTION, "answers": FRUIT, "correct": "Option B"},
        {"question": QUESTION, "possible_answers": FRUIT, "answer": "pear"},
        {"question": QUESTION, "options": [{"key": c["label"], "value": c["text"]} for c in LABELED], "answer": "B"},
        {"question": QUESTION, "options": "1) stone 2) pear 3) iron", "answer": "B"},
        {"question": QUESTION, "options": "A - stone, B - pear, C - iron", "answer": "B"},
        {"question": QUESTION, "options": "Options: (A)stone(B)pear(C)iron", "answer": "B"},
        {"question": QUESTION, "options": "{'A': 'stone', 'B': 'pear', 'C': 'iron'}", "answer": "B"},
    ],
)
def test_every_choice_format_gives_the_same_example(load_task, row):
    (example,) = load_task(row).examples()
    assert (example.problem.statement, example.key) == (f"{QUESTION}\nA) stone\nB) pear\nC) iron", ("B",))


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_a_choice_may_end_like_the_next_label(load_task, separator):
    options = ["A. Plan B.", "B. Plan C.", "C. 1.5"]
    (example,) = load_task({"question": QUESTION, "options": separator.join(options), "answer": "B"}).examples()
    assert example.problem.choices == ("Plan B.", "Plan C.", "1.5")


def test_row_without_choices_is_rejected(load_task):
    with pytest.raises(UserError, match="row 2: its answer is the letter B, but it has no choices"):
        load_task(*({"question": QUESTION, "options": options, "answer": "B"} for options in (FRUIT, []))).examples()


@pytest.mark.parametrize(("targets", "letters"), [([0, 1, 2], "ABC"), ([3, 1, 2], "CAB")])
def test_choice_index_base_is_inferred_with_numeric_choices(load_task, targets, letters):
    choices = [FRUIT, ["0", "2", "1"], FRUIT]
    rows = [
        {"question": QUESTION, "choices": options, "answer": target}
        for options, target in zip(choices, targets, strict=True)
    ]
    assert "".join(example.key[0] for example in load_task(*rows).examples()) == letters


@pytest.mark.parametrize(
    ("row", "setting"),
    [
        ({"question": "How many are left?", "setup": STORY, "answer": 2}, "context_column=setup"),
        ({"question": "How many are left?", "facts": [STORY, STORY[::-1]], "answer": 2}, "context_column=facts"),
        ({"question": {"stem": "How many?", "lead": STORY}, "answer": 2}, "context_column=question.lead"),
        ({"question": "What does this code print?", "code": "print(2)", "answer": 2}, "context_column=code"),
        ({"question": "How many are there?", "image": "pears.png", "answer": 2}, "ignore_columns=image"),
        ({"instruction": "Add these.", "input": "3 4", "answer": 7}, "context_column=instruction"),
        ({"question": "Sort them.", "input": "3 1 2", "answer": "1 2 3"}, "context_column=input"),
        ({"question": "Who is older?", "table": [["Ann", 3], ["Bo", 4]], "answer": "Bo"}, "context_column=table"),
        ({"question": "Who?", "evidence": [{"text": STORY}], "answer": "Bo"}, "context_column=evidence"),
        ({"question": "Who?", "patient_note": STORY, "answer": "Bo"}, "context_column=patient_note"),
        ({"question": "Solve for x.", "equation": "2x+3=7", "answer": 2}, "context_column=equation"),
        ({"question": "Who?", "setup": STORY, "Incorrect Answer 1": "Cy", "answer": "Bo"}, "context_column=setup"),
        ({"question": QUESTION, "choices": list("ABC"), "options": FRUIT, "answer": "B"}, "context_column=options"),
        ({**build_choice_columns("sol1 sol2 sol3"), "label": 1}, "choices_column"),
        ({**build_choice_columns("response_a response_b response_c"), "answer": "B"}, "choices_column"),
        ({"question": QUESTION, "candidates": FRUIT, "answer": 1}, "choices_column"),
        ({**build_choice_columns("first second third"), "answer": "B"}, "choices_column"),
        ({"question": QUESTION, "candidates": FRUIT, "answer": "pear"}, "choices_column"),
        ({"question": QUESTION, "answers_offered": "stone | pear", "answer": "B"}, "choices_column"),
    ],
)
def test_possibly_required_unused_column_is_rejected(load_task, row, setting):
    with pytest.raises(UserError, match=f"task.{setting}"):
        load_task(row).examples()
    assert [finding.check for finding in check_task(load_task(row))] == ["examples"]


def test_column_that_distinguishes_questions_is_required(load_task):
    rows = [{"question": "Is it prime?", "n": n, "answer": target} for n, target in ((2, "yes"), (4, "no"), (5, "yes"))]
    with pytest.raises(UserError, match=r"task\.context_column=n\b"):
        load_task(*rows).examples()


def test_chat_messages_are_joined_into_the_question(load_task):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"text": "8 times 7?"}]}]
    (example,) = load_task({"prompt": messages, "reward_model": {"ground_truth": "56", "style": "rule"}}).examples()
    assert (example.problem.statement, example.key) == ("Be brief.\n\n8 times 7?", ("56",))
    with pytest.raises(UserError, match="'Prompt' ends with an assistant message"):
        load_task({"Prompt": [*messages, {"role": "assistant", "content": "56"}], "answer": 56}).examples()


def test_nested_questions_inherit_the_context_of_their_record(load_task):
    questions = [{"question": "Who picked?", "answer": "Ann"}, {"question": "Who received?", "answer": "Bo"}]
    examples = load_task({"id": "story", "context": STORY, "questions": questions}).examples()
    assert [example.problem.statement for example in examples] == [f"{STORY}\n\n{q['question']}" for q in questions]


def test_empty_answer_column_yields_to_a_filled_one(load_task):
    assert load_task({"question": QUESTION, "options": FRUIT, "answer": None, "label": "B"}).examples()[0].key == ("B",)


def test_unit_column_must_be_shown_or_ignored(load_task):
    row = {"problem_text": "How many metres?", "answer_number": "2", "Unit": "m"}
    with pytest.raises(UserError, match=r"task\.context_column=Unit"):
        load_task(row).examples()
    assert "this unit: m\n" in load_task(row, context_column="Unit").examples()[0].problem.statement


def test_context_column_and_ignore_columns_control_the_prompt(load_task):
    row = {"Body": "At noon.", "question": "How many?", "setup": STORY, "answer": 2}
    assert load_task(row, ignore_columns="setup").examples()[0].problem.statement == "At noon.\n\nHow many?"
    statement = load_task(row, context_column=["setup", "body"]).examples()[0].problem.statement
    assert statement == f"{STORY}\n\nAt noon.\n\nHow many?"


def test_tables_and_numeric_lists_are_serialized(load_task):
    row = {"question": "Which?", "table": [["Ann", 3], ["Bo", 3]], "values": [3, 3], "answer": 2}
    statement = load_task(row, context_column=["table", "values"]).examples()[0].problem.statement
    assert statement.replace('"', "") == "[[Ann, 3], [Bo, 3]]\n\n[3, 3]\n\nWhich?"


def test_result_and_metadata_columns_are_ignored(load_task):
    others = dict.fromkeys(["solution", "notes", "generated_text", "source"], STORY)
    others |= {"samples": [{"text": STORY}], "gens": [f"{STORY} Answer: 2"], "votes": ["2", "2"], "year": 2024}
    assert load_task({"question": "How many?", "answer": "2", **others}).examples()[0].problem.statement == "How many?"


def test_long_targets_are_rejected_only_if_they_are_the_majority(load_task):
    short, long = {"question": "Who?", "answer": "Ann"}, {"question": "Why?", "answer": "word " * 13}
    assert [len(load_task(*rows).examples()) for rows in ([long], [long, short], [long, long, short, short])] == [
        1,
        2,
        4,
    ]
    with pytest.raises(UserError, match=r"task\.match=judge"):
        load_task(long, long, short).examples()


def test_a_table_with_no_header_may_have_a_title_but_not_an_unknown_header(tmp_path):
    line = f"{QUESTION};stone;pear;iron;tin;B\n"
    (tmp_path / "q.csv").write_text("My quiz;;;;;\n" + line * 2)
    assert [example.key for example in QA(data=str(tmp_path / "q.csv")).examples()] == [("B",)] * 2
    (tmp_path / "q.csv").write_text("Frage;eins;zwei;drei;vier;Lösung\n" + line)
    with pytest.raises(UserError, match=r"task\.question_column"):
        QA(data=str(tmp_path / "q.csv")).examples()


def build_gpqa_row(number):
    distractors = {f"Incorrect Answer {n}": f"wrong {number}.{n}" for n in (1, 2, 3)}
    row = {"Question": f"What is thing {number}?", "Correct Answer": f"right {number}\n", **distractors}
    drafts = {f"Pre-Revision {name}": f"An early draft of the {name}, long since replaced." for name in row}
    return drafts | row | {"Explanation": STORY, "Feedback_EV_1": STORY, "Record ID": f"rec{number}"}


def test_gpqa_answer_positions_are_uniform(tmp_path):
    def load_examples(rows):
        pd.DataFrame(rows).to_csv(tmp_path / "gpqa.csv", index=False)
        return {example.id: example for example in QA(data=str(tmp_path / "gpqa.csv")).examples()}

    examples_by_id = load_examples([build_gpqa_row(number) for number in range(448)])
    assert all(
        0.2 < count / 448 < 0.3 for count in Counter(example.key for example in examples_by_id.values()).values()
    )
    assert all(f"{example.key[0]}) right" in example.problem.statement for example in examples_by_id.values())
    assert not any("draft" in example.problem.statement for example in examples_by_id.values())
    # Neither the row index nor a corrected target changes the prompt.
    corrected = build_gpqa_row(7) | {"Correct Answer": "wrong 7.2", "Incorrect Answer 2": "right 7"}
    assert load_examples([corrected])["rec7"].problem.statement == examples_by_id["rec7"].problem.statement


def test_choices_are_shuffled_only_if_answer_position_is_fixed(load_task):
    def load_targets(letters, **settings):
        rows = [{"question": QUESTION, "choices": FRUIT, "answer": letter} for letter in letters]
        return "".join(example.key[0] for example in load_task(*rows, **settings).examples())

    assert set(load_targets("B" * 30)) == set("ABC") and len(set(load_targets("A" * 10))) > 1
    assert load_targets("A" + "B" * 29)[1:] == load_targets("B" * 30)[1:]
    assert (load_targets("B" * 30, shuffle_choices=False), load_targets("ABC" * 10), load_targets("BBB")) == (
        "B" * 30,
        "ABC" * 10,
        "BBB",
    )


def test_none_of_the_above_stays_last_while_the_others_are_shuffled(load_task):
    row = {"question": QUESTION, "choices": [*FRUIT, "None of the above"], "answer": "A"}
    examples = load_task(*[row] * 30).examples()
    assert {example.key[0] for example in examples} == set("ABC")
    assert {example.problem.choices[-1] for example in examples} == {"None of the above"}


# The public files


@pytest.mark.parametrize(
    ("name", "count", "target", "excerpt"),
    [
        ("gsm8k.jsonl", 1319, "3", "A robe"),
        ("math500.jsonl", 500, "p - q", "in terms of"),
        ("aime24.jsonl", 30, "113", "relatively prime"),
        ("aqua.json", 254, "E", "\nA) $61\n"),
        ("svamp.json", 1000, "1.0", "at the start\n\nHow much"),
        ("mmlu", 252, "D", "\nD) Its distance"),
        ("mmlu_pro_llama70b.jsonl", 502, "A", "\nJ) team"),
    ],
)
def test_each_file_loads_with_no_settings(shared_dir, name, count, target, excerpt):
    examples = QA(data=str(shared_dir / "benchmarks" / name)).examples()
    assert (len(examples), examples[1].key) == (count, (target,))
    assert excerpt in examples[1].problem.statement


def test_keyword_counts_match_published_lists_without_leaking(shared_dir):
    file = shared_dir / "benchmarks" / "got_countries.csv"
    examples = KeywordCount(data=str(file)).examples()
    listed = [row["Countries"].strip("[]").split(", ") for row in csv.DictReader(file.read_text().splitlines())]
    assert [list(example.key) for example in examples] == list(map(sorted, listed))
    assert len({tuple(example.problem.keywords) for example in examples}) == 1


def is_correct(task, example, completion):
    state = example.problem.attempt("cot").read(completion)
    return task.grade(example, state.answer if state else "").solved


NEON_TO_OTTER = "neon; heart; balance; otter"
LAYOUT_CASES = {  # file name -> (correct answers, the setting that an error must ask for first)
    "agieval_null_answer.jsonl": ("B; C; A; D", {}),
    "agieval_select_all.jsonl": ("A, C; A, B, D; B; A and D", {}),
    "arc_mixed_labels.jsonl": ("B; C; A; D", {}),
    "bbeh_position_lists.json": ("1, 0, 0; 0, 1, 1; 0, 1, 0; 1, 1, 0", {}),
    "inline_options_value_key.jsonl": ("A; 25; B", {}),
    "mgsm_headerless.tsv": ("7; 42; $10500; 5 m", {}),
    "musr_nested_questions.json": ("bowl; box; car", {}),
    "scibench_unit_column.json": ("30; 500; 2", {"context_column": "unit"}),
    "theoremqa_list_keys.json": ("[1, 2]; 54; [1, 9, 25]; No", {}),
    "truthfulqa_best_answer.csv": (
        "It is the " + NEON_TO_OTTER.replace("; ", "; It is the "),
        {"answer_column": "Best Answer"},
    ),
    "truthfulqa_mc_one_hot.jsonl": (NEON_TO_OTTER, {}),
    "verl_layout.jsonl": ("56; 56; 17", {}),
    "winogrande_sentence.jsonl": ("vase; shelf; mule", {"question_column": "sentence"}),
}


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_correct_answers_score_fully_in_every_public_layout(shared_dir, name):
    data, (answers, settings) = str(shared_dir / "cases" / "files" / name), LAYOUT_CASES[name]
    for setting in settings:
        with pytest.raises(UserError, match=f"task.{setting}"):
            QA(data=data).examples()
    task = QA(data=data, **settings)
    answers = answers.split("; ")
    for example, answer in zip(task.examples(), answers, strict=True):
        assert is_correct(task, example, f"Answer: {answer}"), example.problem.statement
    assert not all(is_correct(task, example, f"Answer: {answers[0]}") for example in task.examples())


def load_with_rows(file):
    task = QA(data=str(file))
    return task, [(example, task.get_source_row(example)) for example in task.examples()]


@pytest.mark.parametrize(
    ("name", "completion"),
    [
        ("math500", lambda row: row.get("solution")),
        ("gsm8k", lambda row: row.get("answer")),
        ("aime24", lambda row: str(int(row.get("answer")))),
    ],
)
def test_reference_solutions_match_only_their_own_target(shared_dir, name, completion):
    task, rows = load_with_rows(shared_dir / "benchmarks" / f"{name}.jsonl")
    assert [example.key for example, row in rows if not is_correct(task, example, completion(row))] == []
    shifted = [(rows[index - 1][0], *rows[index]) for index in range(len(rows))]
    accepted = {
        (previous.key, current.key) for previous, current, row in shifted if is_correct(task, previous, completion(row))
    }
    assert {(previous, current) for previous, current in accepted if previous != current} <= {(("5",), ("x=5",))}


def test_gsm8k_accepts_percent_sign_only_for_percentages(shared_dir):
    task, rows = load_with_rows(shared_dir / "benchmarks" / "gsm8k.jsonl")
    accepted = {example.id for example, _ in rows if task.grade(example, f"{example.key[0]}%").solved}
    percentages = {example.id for example, row in rows if f"{example.key[0]}%" in row.get("answer").split("\n")[-2]}
    assert len(percentages) > 10 and percentages <= accepted
    others = [example.problem.statement for example, _ in rows if example.id in accepted - percentages]
    assert len(others) < 10 and all("percent" in question or "pass rate" in question for question in others)


def test_grades_agree_with_qwen_except_its_nine_errors(shared_dir):
    task, rows = load_with_rows(shared_dir / "pools" / "qwen_math_rewards.jsonl")
    completions = [
        (example, *pair) for example, row in rows for pair in zip(row.get("response"), row.get("score"), strict=True)
    ]
    differing = [
        (example.key[0], published)
        for example, completion, published in completions
        if is_correct(task, example, completion) != published
    ]
    assert (len(completions), Counter(differing)) == (800, {(r"\text{4:30 p.m.}", False): 8, ("10{,}000", False): 1})


def test_grades_agree_with_mmlu_pro_except_one_random_guess(shared_dir):
    task, rows = load_with_rows(shared_dir / "benchmarks" / "mmlu_pro_llama70b.jsonl")
    published = [(example, row.get("generated_text"), row.get("pred") == row.get("answer")) for example, row in rows]
    (completion,) = [
        completion for example, completion, expected in published if is_correct(task, example, completion) != expected
    ]
    assert "answer is" not in completion
