import os
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["tasks.qa.task", "tot_bench.tests", "tot_bench.scripts", "tot_bench.tot_bench"])
def test_checkout_modules_have_only_one_import_path(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    with pytest.raises(ImportError):
        import_module(name)


def test_wheel_contains_one_package_that_runs_from_any_directory(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith(".pyc")]
        archive.extractall(tmp_path / "site")
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"tot_bench"}
    script = (
        "import tot_bench.tasks; assert tot_bench.tasks.__path__ == [sys.argv[1]]\n"
        "tasks = ['game24', 'crosswords', 'creative_writing', 'sorting', 'set_intersection', 'keyword_count', 'qa']\n"
        "assert tot_bench.run(task=tasks, model='sim', limit=1, out='out').episodes.score.count() == 7"
    )
    command = [sys.executable, "-c", f"import sys; {script}", tmp_path / "site/tot_bench/tasks"]
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(command, cwd=tmp_path, env=installed, check=True)
    assert (tmp_path / "out/report.html").exists()
    subprocess.run([sys.executable, "-m", "tot_bench.examples"], cwd=tmp_path, env=installed, check=True)
    assert (tmp_path / "examples/conf/task/jugs.yaml").exists()
