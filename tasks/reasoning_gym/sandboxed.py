"""Every call into reasoning-gym. This source runs only in the sandbox, because some graders `eval` the answer.

Generation runs there too: its fixed PYTHONHASHSEED makes examples equal across processes.
"""

import base64
import json
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import reasoning_gym  # type: ignore[import-untyped]

# Where a dataset with many correct answers stores one, instead of in the entry's "answer".
REFERENCE_KEYS = ("example_answer", "example_correct_answer", "possible_answer")


def generate_entries(dataset_name: str, config: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return the question, the reference answer and the pickle of each entry. Only `score_answers` loads a pickle."""
    set_global_seeds(config["seed"])
    dataset = reasoning_gym.create_dataset(dataset_name, **config)
    entries = []
    for index in range(config["size"]):
        set_global_seeds(config["seed"] + index)
        entry = dataset[index]
        entries.append((entry["question"], get_reference(entry), base64.b64encode(pickle.dumps(entry)).decode()))
    return entries


def set_global_seeds(seed: int) -> None:
    """Seed the generators that some datasets use in addition to their own."""
    random.seed(seed)
    np.random.seed(seed)


def get_reference(entry: dict[str, Any]) -> str:
    candidates = (entry["answer"], *map(entry["metadata"].get, REFERENCE_KEYS))
    reference = next((candidate for candidate in candidates if candidate is not None), "")
    return json.dumps(reference) if isinstance(reference, dict) else str(reference)


def score_answers(dataset_name: str, config: dict[str, Any], pairs: Sequence[tuple[str, str]]) -> list[float]:
    """Return the library's score for each pair of a pickled entry and an answer. A grader's exception scores 0."""
    dataset = reasoning_gym.create_dataset(dataset_name, **config)
    scores = []
    for pickled_entry, answer in pairs:
        entry = pickle.loads(base64.b64decode(pickled_entry))
        try:
            scores.append(float(dataset.score_answer(answer, entry)))
        except Exception:
            scores.append(0.0)
    return scores


def print_result(result: object) -> None:
    """Print `result` as the last line of stdout, after anything that the library printed."""
    print(f"\n{json.dumps(result)}")
