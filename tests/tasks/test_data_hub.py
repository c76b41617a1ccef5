"""The dataset presets, on local mocks with the columns of the Hub datasets and rows written for these tests."""

import datasets
import pandas as pd
import pytest
from presets import COMPOSER

from tot_bench.config.compose import instantiate_component
from tot_bench.config.sweep import expand_sweep
from tot_bench.core import UserError

GSM8K = [
    {"question": "Kim buys 3 bikes at $400. The cost?", "answer": "3 * 400 = $<<3*400=1200>>1,200\n#### 1,200"},
    {"question": "It is 2 degrees and falls by 5. And now?", "answer": "2 - 5 = <<2-5=-3>>-3 degrees.\n#### -3"},
]
STRATEGYQA = [
    {
        "qid": "a1",
        "term": "Ice",
        "description": "solid",
        "question": "Can ice float?",
        "answer": True,
        "facts": "It can.",
    },
    {
        "qid": "b2",
        "term": "Cod",
        "description": "fish",
        "question": "Do cod knit?",
        "answer": False,
        "facts": "No hands.",
    },
]


MATH = [{"problem": "Halve pi.", "solution": r"It is $\boxed{\pi/2}$.", "answer": r"\frac{\pi}{2}", "unique_id": "t/1"}]
AIME = [{"id": 60, "problem": "Square five.", "solution": "Five times five is just that.", "answer": "025"}]
DISTRACTORS = {f"Incorrect Answer {n}": metal for n, metal in enumerate(["tin", "zinc", "lead"], 1)}
GPQA = [{"Question": "Which rusts?", "Correct Answer": "iron", **DISTRACTORS}]
MMLU_PRO = [
    {"question_id": 7, "question": "Which rusts?", "options": ["tin", "iron"], "answer": "B", "answer_index": 1}
]
HUB = {
    ("openai/gsm8k", "main"): GSM8K,
    ("ChilleD/StrategyQA", None): STRATEGYQA,
    ("HuggingFaceH4/MATH-500", None): MATH,
    ("HuggingFaceH4/aime_2024", None): AIME,
    ("yentinglin/aime_2025", None): AIME,
    ("Idavidrein/gpqa", "gpqa_diamond"): GPQA,
    ("TIGER-Lab/MMLU-Pro", None): MMLU_PRO,
}


@pytest.fixture
def load_preset(tmp_path, monkeypatch):
    """Make `datasets` build each dataset from local files instead of the Hub."""
    hub, load_builder = HUB, datasets.load_dataset_builder

    def load_mock_builder(name, subset):
        if name == "locked/away":
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' is a gated dataset on the Hub.")
        if (name, subset) not in hub:
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' doesn't exist\non the Hub")
        files = {split: str(tmp_path / f"{split}.parquet") for split in ("train", "test")}
        pd.DataFrame(hub[name, subset][:1]).to_parquet(files["train"])
        pd.DataFrame(hub[name, subset]).to_parquet(files["test"])
        return load_builder("parquet", data_files=files, cache_dir=str(tmp_path / "datasets"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset_builder", load_mock_builder)
    return lambda name, **settings: instantiate_component(
        expand_sweep({"task": [name], "model": ["sim"]}, COMPOSER)[0]["task"] | settings, "task"
    )


def test_gsm8k_is_graded_on_the_number_after_the_hashes(load_preset):
    task = load_preset("gsm8k")
    bikes, frost = task.examples()
    assert (bikes.problem.statement, bikes.key) == (GSM8K[0]["question"], ("1,200",))
    assert [task.grade(bikes, answer).solved for answer in ("$1200.00", "1,200 dollars", "400")] == [True, True, False]
    assert [task.grade(frost, answer).solved for answer in ("−3", "3")] == [True, False]


def test_strategyqa_has_boolean_answers_and_omits_facts_from_prompt(load_preset):
    task = load_preset("strategyqa")
    ice, cod = task.examples()
    assert (ice.id, ice.problem.statement) == ("a1", "Can ice float?")
    assert [task.grade(ice, answer).solved for answer in ("Yes.", "no", "")] == [True, False, False]
    assert [task.grade(cod, answer).solved for answer in ("Yes.", "**No**, never", "")] == [False, True, False]


@pytest.mark.parametrize(
    ("name", "correct"),
    [("math500", "π/2"), ("aime24", "25"), ("aime25", "25"), ("gpqa", "iron"), ("mmlu_pro", "iron")],
)
def test_each_preset_reads_its_columns(load_preset, name, correct):
    task = load_preset(name)
    (example,) = task.examples()
    assert [task.grade(example, answer).solved for answer in (correct, "tin")] == [True, False]


def test_gated_dataset_error_explains_access(load_preset):
    with pytest.raises(UserError, match=r"Accept its terms at https://huggingface.co/datasets/locked/away.*HF_TOKEN"):
        load_preset("qa", data="hf:locked/away").examples()


def test_fewshot_examples_use_train_split_without_calculator_annotations(load_preset):
    task = load_preset("gsm8k", shots=1, split="test")
    with pytest.raises(UserError, match="only 0 other examples"):  # the only training row is also a test row
        task.examples()
    (shot,) = task.pose("What now?").problem.fewshot_examples
    assert shot[0].startswith(GSM8K[0]["question"])
    assert shot[1] == "3 * 400 = $1,200\nAnswer: 1,200"


def test_a_split_is_chosen_by_name(load_preset):
    assert len(load_preset("gsm8k", split="train").examples()) == 1
    with pytest.raises(UserError, match=r"no split 'dev'\. It has: train, test"):
        load_preset("gsm8k", split="dev").examples()


def test_unavailable_dataset_error_is_one_line(load_preset):
    with pytest.raises(UserError, match=r"'nobody/nothing' is not a local path.* doesn't exist on the Hub"):
        load_preset("qa", data="nobody/nothing").examples()
