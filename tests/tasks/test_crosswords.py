import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from runpy import run_path

import pytest
from helpers import ScriptedModel, run_strategy
from hypothesis import given
from hypothesis import strategies as st
from presets import STRATEGIES, build_strategy

from tot_bench.core import UserError
from tot_bench.models.sim import Sim
from tot_bench.strategies.dfs import DFS
from tot_bench.tasks.crosswords.problem import SLOTS, Board, Move, parse_proposals, parse_solution, parse_value
from tot_bench.tasks.crosswords.task import Crosswords

ROWS = ["ABATE", "PALED", "PRONG", "LOUSE", "ENDED"]
CLUES = [f"Clue {number}" for number in range(10)]
ORACLE = Sim(propose_error=0, judge_error=0)


@cache
def build_puzzle(**settings):
    task = Crosswords(**settings)
    return task, task.build_example("test", CLUES, ROWS)


def build_board(*moves):
    state = Board()
    for move in moves:
        state = state.apply_move(Move(*move.split()))
    return state


def grade_node(task, example, node):
    return task.grade(example, example.problem.answer(node.state) or "")


def test_builtin_puzzles_have_distinct_words_absent_from_their_clues():
    examples = Crosswords(split="all").examples()
    assert len({example.key for example in examples}) == 30
    assert [e.id for split in ("test", "dev") for e in Crosswords(split=split).examples()] == [e.id for e in examples]
    for example in examples:
        assert len({example.key[slot] for slot in SLOTS}) == 10
        assert not [slot for slot, clue in example.problem.clues.items() if example.key[slot] in clue.upper()]


def test_the_script_finds_a_grid_once():
    iter_grids = run_path(str(Path(__file__).parents[2] / "scripts/make_data.py"))["iter_grids"]
    words = tuple(Board.from_rows(ROWS)[slot].lower() for slot in SLOTS)
    assert list(iter_grids(sorted([*words, "abort", "plant"]))) == [words]


@pytest.mark.parametrize(
    ("line", "move", "confidence"),
    [
        ("h1. apple (medium)", "h1. APPLE", 0.2),
        ("- **V2. Baron** (High) - a nobleman", "v2. BARON", 0.5),
        ("1. h3: p r o n g (certain)", "h3. PRONG", 1),
        ("h4. A wingless insect (of the hair): louse (confidence: high)", "h4. LOUSE", 0.5),
        ("| v5 | edged | medium |", "v5. EDGED", 0.2),
        ('2 Down: "baron", certain.', "v2. BARON", 1),
        ("h5. ended", "h5. ENDED", 0.1),
        ("h2. PALER\n**Confidence:** medium", "h2. PALER", 0.2),
        ("h1. cat (low)", "h1. CAT", 0.1),
    ],
)
def test_parse_proposals(line, move, confidence):
    assert [(str(m), c) for m, c in parse_proposals(f"Here you are:\n{line}\nGood luck!")] == [(move, confidence)]


@pytest.mark.parametrize(
    "completion", ["", "I give up.", "h6. apple (high)", "h1. Die down, as a storm does", "h1. a_a__"]
)
def test_completion_without_a_word_is_unparseable(completion):
    assert parse_proposals(completion) is None


def test_none_parses_as_an_empty_proposal():
    assert parse_proposals("None.") == []


@pytest.mark.parametrize(
    "completion",
    [
        "\n".join(ROWS),
        "Grid:\n```\n" + "\n".join(" ".join(row).lower() for row in ROWS) + "\n```\nDone!",
        "\n|---|---|\n".join(f"| {' | '.join(row)} |" for row in ROWS),
        "\n\n".join(f"Row {number}: **{row}**" for number, row in enumerate(ROWS, 1)),
        "\n".join(f"h{number}. Some clue: {row}" for number, row in enumerate(ROWS, 1)),
        "Draft:\n" + "X X X X X\n" * 5 + "\n" + "\n".join(ROWS),
        "Rows:\n" + "\n".join(ROWS) + "\nDown words:\nv1. APPLE\nv2. BARON\nv3. ALOUD\nv4. TENSE\nv5. EDGED",
    ],
)
def test_parse_solution(completion):
    assert parse_solution(completion).rows == ROWS


FRAGMENTS = st.sampled_from(["h1", "v5.", " ", "\n", "apple", "A B C", "(high)", ":", "|", "_", "sure", "ß", "İ", "*"])


@given(st.text() | st.lists(FRAGMENTS, max_size=60).map("".join))
def test_any_text_gives_a_result_or_none(text):
    task, example = build_puzzle()
    solution = parse_solution(text)
    assert solution is None or len(solution.letters) == 25
    assert all(
        step is None or len(step.state.letters) == 25 for step in example.problem.propose(Board()).read(text) or []
    )
    assert parse_value(text) in (None, 0, 0.5, 1)
    assert 0 <= task.grade(example, text).score <= 1


@pytest.mark.parametrize(
    ("answer", "letter", "word"),
    [(" ".join(ROWS), 1, 1), ("ABATE PALED PRONG LOUSE ENDEX", 0.96, 0.8), ("ABATE _____", 0.2, 0.1), ("", 0, 0)],
)
def test_grades(answer, letter, word):
    task, example = build_puzzle()
    grade = task.grade(example, answer)
    assert (grade.score, grade.solved, grade.metrics) == (word, word == 1, {"letter": letter, "word": word})


def test_a_word_must_have_five_letters_and_keep_those_on_the_board_unless_it_may_overwrite():
    start, completion = build_board("h1 ABATE"), "v1. apple (high)\nv2. crown (high)\nv3. aim (high)"
    assert [bool(step) for step in build_puzzle()[1].problem.propose(start).read(completion)] == [True, False, False]
    _, overwritten, short = build_puzzle(overwrite=True)[1].problem.propose(start).read(completion)
    assert (overwritten.state["h1"], overwritten.state.filled, overwritten.state.changed) == ("ACATE", {"v2"}, {"h1"})
    assert short is None


@pytest.mark.parametrize(("verify", "nodes"), [(True, 3), (False, 4)])
def test_only_under_verify_is_a_board_reached_in_another_order_the_same(verify, nodes):
    def generate_completion(request, sample_index):
        words = {"h1": "abate", "h2": "paled"}
        return "\n".join(f"{s}. {words[s]} (high)" for s in words if s not in request.states[0].filled) or "none"

    search, _ = run_strategy(DFS(prune=False), *build_puzzle(verify=verify), ScriptedModel(generate_completion))
    assert search.nodes_visited == nodes


def test_clues_with_two_letters_are_judged_and_one_impossible_clue_is_enough():
    problem = build_puzzle()[1].problem
    assert [question.subject.slot for question in problem.value(build_board("h1 ABATE", "v1 APPLE"))] == ["h1", "v1"]
    assert problem.aggregate_values([[1], [1], [0]]) == 0
    assert problem.aggregate_values([[1], [None]]) == 1
    assert problem.aggregate_values([[None]]) is None
    assert 0 < problem.aggregate_values([[1], [0, 0.5]]) < problem.aggregate_values([[1], [0.5]]) < 1


def test_feedback_names_short_rows_and_words_that_the_grid_contradicts():
    problem = build_puzzle()[1].problem
    solution = parse_solution("v1. AMPLE\nGrid:\nA B A T E\nP A L\nP R O N G\nL O U S E\nE N D E D")
    assert (
        problem.feedback(solution) == "h2 has 3 letters, not 5. v1 was given as AMPLE, but the grid reads APPLE there."
    )
    assert problem.check(solution) == 0
    assert (problem.check(Board.from_rows(ROWS)), problem.feedback(Board.from_rows(ROWS))) == (None, None)


def load_example(directory, **row):
    (directory / "puzzles.jsonl").write_text(json.dumps(row))
    return Crosswords(data=str(directory / "puzzles.jsonl")).examples()[0]


def test_diagnosis():
    task, example = build_puzzle()
    diagnostics = (task.solvable, task.count_solvable_moves, task.find_first_unsolvable_step)
    assert [diagnose(example, build_board("h1 ABATE")) for diagnose in diagnostics] == [True, 9, None]
    assert [diagnose(example, build_board("h1 ABATE", "h2 POLAR")) for diagnose in diagnostics] == [False, 0, 2]


@pytest.mark.parametrize(
    ("clues", "rows"), [(CLUES[:9], ROWS), ([" ", *CLUES[1:]], ROWS), (CLUES, ROWS[:4]), (CLUES, ["AB_TE", *ROWS[1:]])]
)
def test_invalid_puzzles_are_rejected(clues, rows, tmp_path):
    with pytest.raises(UserError, match=r"puzzles\.jsonl, row 1: a crossword"):
        load_example(tmp_path, clues=clues, rows=rows)


def test_a_labelled_clue_may_start_like_a_label(tmp_path):
    clues = [f"{slot}. V2: a rocket" for slot in SLOTS]
    assert load_example(tmp_path, clues=clues).problem.clues == dict.fromkeys(SLOTS, "V2: a rocket")


def test_posed_puzzle_has_no_grade():
    task = Crosswords()
    example = task.pose(" | ".join(f"{slot}. {clue}" for slot, clue in zip(SLOTS, CLUES, strict=True)))
    assert list(example.problem.clues.values()) == CLUES
    assert task.grade(example, " ".join(ROWS)).score is None


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_solves_with_an_oracle(name, verify):
    task, example = build_puzzle(verify=verify)
    _, submitted = run_strategy(build_strategy(name, "crosswords"), task, example, ORACLE, nodes=150)
    assert grade_node(task, example, submitted).solved


@pytest.mark.parametrize("name", ["bfs", "dfs"])
@pytest.mark.parametrize(("generator", "evaluator"), [("sample", "value"), ("propose", "vote"), ("sample", "vote")])
def test_every_generator_and_evaluator_solves_with_an_oracle(name, generator, evaluator):
    task, example = build_puzzle()
    strategy = build_strategy(name, "crosswords", generator=generator, evaluator=evaluator)
    assert grade_node(task, example, run_strategy(strategy, task, example, ORACLE, nodes=150)[1]).solved


def test_overwrite_corrects_a_word_without_backtracking():
    def generate_completion(request, sample_index):
        state = request.states[0]
        return (
            f"{state.open_slots[0]}. {Board.from_rows(ROWS)[state.open_slots[0]]} (high)"
            if state.moves
            else "h1. abase"
        )

    task, example = build_puzzle(verify=False, overwrite=True, max_steps=20)
    search, submitted = run_strategy(
        DFS(prune=False, backtrack=False), task, example, ScriptedModel(generate_completion)
    )
    assert grade_node(task, example, submitted).solved
    assert search.nodes_visited == submitted.depth == 11


def test_deeper_terminal_node_is_not_preferred():
    def generate_completion(request, sample_index):
        state = request.states[0]
        if len(state.moves) < 4:
            return f"h{len(state.moves) + 1}. {ROWS[len(state.moves)]} (high)"
        return "h5. ended (high)\nv1. apply (low)" if len(state.moves) == 4 else "h5. yield (low)"

    task, example = build_puzzle()
    search, submitted = run_strategy(DFS(prune=False), task, example, ScriptedModel(generate_completion))
    assert [node.depth for node in search.nodes if node.finished] == [5, 6]
    assert submitted.depth == 5


def test_pruning_and_backtracking_improve_the_simulated_score():
    task = Crosswords(split="dev")

    def compute_mean_score(name, **settings):
        strategy = build_strategy(name, "crosswords", **settings)
        return (
            sum(grade_node(task, e, run_strategy(strategy, task, e, Sim(), nodes=40)[1]).score for e in task.examples())
            / 10
        )

    assert compute_mean_score("io") < compute_mean_score("dfs", backtrack=False) < compute_mean_score("dfs") < 1


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", STRATEGIES)
def test_trace_is_independent_of_the_target(name, verify):
    task, example = build_puzzle(verify=verify)
    strategy = build_strategy(name, "crosswords")
    completions = {}

    def trace(rows, model):
        search, submitted = run_strategy(strategy, task, task.build_example("test", CLUES, rows), model, nodes=40)
        for call in search.meter.transcript:
            for sample_index, completion in zip(call.request.draws, call.completions, strict=True):
                completions[call.request.draw_key(sample_index)] = completion.text
        nodes = [(n.state, n.score, n.visit, n.pruned, n.solved) for n in search.nodes]
        return [call.request.prompt for call in search.meter.transcript], nodes, submitted.id

    trace(example.key.rows, Sim())
    # With equal lengths, a race starts samples that it did not start on the simulator.
    fixed = ScriptedModel(lambda request, sample_index: completions.get(request.draw_key(sample_index), ""))
    first = trace(ROWS, fixed)
    assert len(first[1]) > 1
    assert trace(["ZZZZZ"] * 5, fixed) == first


def test_target_keeps_the_field_names_in_released_data_hashes():
    assert list(asdict(build_puzzle()[1].key)) == ["letters", "moves", "filled", "changed", "attempt"]
