import json

import pytest

from tot_bench.tasks.qa.task import QA


@pytest.fixture
def load_task(tmp_path):
    def load_task(*targets, question="What is the result?", choices=None, **settings):
        rows = [{"question": question, "answer": target, "choices": choices} for target in targets]
        (tmp_path / "q.json").write_text(json.dumps(rows))
        task = QA(data=str(tmp_path / "q.json"), **settings)
        return task, task.examples()[0]

    return load_task
