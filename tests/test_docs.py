"""Run the docs' `bash` and `python` blocks, and check their links and numbers. `sh` blocks are not run."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("results/*/README.md")]
)
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
EXTENDING, EXAMPLES = ROOT / "docs/extending.md", ROOT / "examples/README.md"


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read_flat_text(page):
    """Return the page's text on one line, without bold markers."""
    return " ".join(page.read_text().replace("**", "").split())


def run_script(command, script, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    process = subprocess.run([*command, script], cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def parse_commands(script, directory):
    """Return the module and arguments of each command in `script`, with quoting parsed by bash."""
    shell_stubs = r"""python() { printf '%s\0' "$@"; echo; }; tot-bench() { python -m tot_bench.cli "$@"; }"""
    lines = [
        line.split("\0")[:-1]
        for line in run_script(["bash", "-ec"], f"{shell_stubs}\n{script}", directory).splitlines()
    ]
    return [(module, arguments) for _, module, *arguments in lines]


@parametrize_pages(
    [page for page in PAGES if get_code_blocks(page, "bash") and page not in (TUTORIAL, EXTENDING, EXAMPLES)]
)
def test_bash_blocks_succeed_on_three_examples(page, tmp_path, monkeypatch, request):
    script = "".join(get_code_blocks(page, "bash"))
    if re.search("paper|replay|experiment=lean", script):
        monkeypatch.setenv("TOT_BENCH_PAPER_DIR", request.getfixturevalue("paper_dir_with_prompts"))
    monkeypatch.chdir(tmp_path)
    commands = parse_commands(script, tmp_path)
    assert len(commands) == len(script.replace("\\\n", "").splitlines())
    for module, arguments in commands:
        if module == "tot_bench.cli" and arguments[0] not in ("report", "check"):
            arguments = [*(argument for argument in arguments if not argument.startswith("limit=")), "limit=3"]
        assert import_module(module).main(arguments) == 0, arguments


def test_bash_blocks_succeed_on_the_copied_examples(tmp_path):
    """Run in a subprocess, because the commands import modules from the directory that they create."""
    script = "".join(get_code_blocks(EXTENDING, "bash"))
    assert "report.html" in run_script(["bash", "-exc"], script, tmp_path)
    repeated = "".join(get_code_blocks(EXAMPLES, "bash")).replace("python -m tot_bench.", "tot-bench ")
    assert sorted(repeated.splitlines()) == sorted(script.splitlines())


@parametrize_pages([page for page in PAGES if get_code_blocks(page, "python") and page != TUTORIAL])
def test_python_blocks_succeed(page, tmp_path):
    run_script([sys.executable, "-c"], "".join(get_code_blocks(page, "python")), tmp_path)


def test_tutorial_output_matches_its_text_blocks(tmp_path):
    strategy, analysis = get_code_blocks(TUTORIAL, "python")
    study = tmp_path / "tutorial/examples/study"
    output = run_script(["bash", "-ec"], "".join(get_code_blocks(TUTORIAL, "bash")), tmp_path)
    output = " ".join((output + run_script([sys.executable, "-c"], analysis, study)).split())
    expected_lines = [" ".join(line.split()) for line in "".join(get_code_blocks(TUTORIAL, "text")).splitlines()]
    assert expected_lines
    assert [line for line in expected_lines if line not in output] == []
    assert (study / "agree.py").read_text().endswith(strategy)
    assert get_code_blocks(TUTORIAL, "yaml") == [(study / "conf/strategy/agree.yaml").read_text()]
    assert (study / "votes/figures/accuracy_tokens.png").exists()


def test_tutorial_recording_matches_its_dataset():
    recording = pd.read_json(ROOT / "examples/study/samples.jsonl", lines=True)
    questions = pd.read_csv(ROOT / "examples/study/questions.csv")
    assert recording[questions.columns].equals(questions)
    assert [len(samples) for samples in recording.samples] == [12] * 20


def test_links_and_anchors_resolve():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_flat_text(page))
    ]
    assert links
    for page, target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), (page, target)
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, page


def test_readme_lists_every_page():
    assert {page.name for page in ROOT.glob("docs/*.md")} == set(
        re.findall(r"\| \[.*?\]\(docs/(.*?)\)", read_flat_text(README))
    )


@parametrize_pages(sorted(ROOT.glob("notebooks/*.ipynb")))
def test_notebooks_run(page, tmp_path):
    notebook = nbformat.read(page, as_version=4)
    nbclient.NotebookClient(notebook, timeout=180, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(cell.get("outputs") for cell in notebook.cells)


def test_readme_commands_create_a_virtual_environment_and_ci_runs_the_test_command():
    main_job, tests = get_code_blocks(README, "sh")[0].splitlines()
    for command in (main_job, tests):
        assert command.startswith("python3 -m venv .venv && . .venv/bin/activate && pip install ")
    assert tests in (ROOT / ".ci/run").read_text().splitlines()


def find_numbers(page, pattern):
    """Return the numbers in `page` at the positions marked # in `pattern`."""
    match = re.search(re.escape(pattern).replace(r"\#", r"(\d[\d,]*(?:\.\d+)?)"), read_flat_text(page))
    assert match, f"{page.name} does not contain the pattern: {pattern}"
    return [float(number.replace(",", "")) for number in match.groups()]


def test_readme_vote_numbers_match_results():
    table = pd.read_csv(ROOT / "results/aime_race/aime25.csv").query("model == 'all four'")
    table = table.set_index(["rule", "setting"])
    rows = {
        "Vote of 64": ("fixed vote", 64),
        "`race`": ("race", 6),
        "`quorum`": ("quorum", 3),
        "Baseline: a fixed vote of 10": ("fixed vote", 10),
        "Baseline: the first 9 of 10 to finish (short-m@k)": ("short-m@10", 9),
        "Baseline: the first 5 of 12 to finish": ("short-5@k", 12),
    }
    for name, rule in rows.items():
        row = table.loc[rule]
        score, tokens, latency = find_numbers(README, f"| {name} | # | #k | #k |")
        assert score == pytest.approx(row.score, abs=0.0501), name
        assert [tokens, latency] == [round(row.completion_tokens / 1000), round(row.sequential_tokens / 1000, 1)]
    race = table.loc["race", 6]
    interval = find_numbers(README, "between # points behind the full vote and # ahead")
    assert interval == [round(-race.low, 1), round(race.high, 1)]
    assert "a sixth of its tokens and two thirds of its latency" in read_flat_text(README)
    assert (round(100 / race.per_cent_of_tokens), round(race.per_cent_of_latency)) == (6, 67)
    published = find_numbers(ROOT / "results/aime_replay/README.md", "| AutoTTS, β = 0.5 | # at #k |")
    assert find_numbers(README, "| AutoTTS, as published | # | #k |") == published


def test_readme_flops_numbers_match_study():
    study = ROOT / "results/aime_replay/README.md"
    chain = find_numbers(study, "It is correct #% of the time for # TFLOPs")
    vote = find_numbers(study, "from the 1.7B gets #%, for # times the compute")
    assert find_numbers(README, "That chain scores #% for # TFLOPs") == chain
    assert find_numbers(README, "vote of 64 scores #% for # times as much") == vote


def test_readme_codet_numbers_match_study():
    study = ROOT / "results/codet/README.md"
    assert find_numbers(README, "CodeT scores #% (published: #%)") == find_numbers(study, "| CodeT | # | # |")
    assert find_numbers(README, "against #% for one sample") == find_numbers(study, "| One sample (pass@1) | # |")
    assert find_numbers(README, "for # times the tokens") == find_numbers(study, "for # times the tokens")
    assert find_numbers(README, "passes most tests scores #%") == find_numbers(study, "passes most tests | # |")


def test_manual_lists_every_strategy():
    names = {path.stem for path in ROOT.glob("conf/strategy/[!_]*.yaml")}
    first_column = "".join(re.findall(r"^\| (.*?) \|", (ROOT / "docs/strategies.md").read_text(), re.M))
    assert names <= set(re.findall(r"`(\w+)`", first_column))
    assert find_numbers(README, "All #: when to use each") == [len(names)]


def test_cited_test_and_script_paths_exist():
    paths = {path for page in PAGES for path in re.findall(r"\b(?:tests|scripts)/[\w/]+\.py", page.read_text())}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_version_is_consistent():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"version: {version}" in (ROOT / "CITATION.cff").read_text().splitlines()
    assert f"## {version}" in (ROOT / "CHANGELOG.md").read_text().splitlines()


def test_readme_paper_numbers_match_results():
    tot = pd.read_csv(ROOT / "results/paper/game24/summary.csv").set_index("name").loc["ToT b=5"]
    quoted = find_numbers(README, "They solve #% of its puzzles, or #% if the reference picks")
    assert quoted == [round(100 * tot.score), round(100 * tot.oracle_score)]
    assert find_numbers(README, "the paper's #%") == find_numbers(
        ROOT / "results/paper/README.md", "| ToT, b = 5 | # |"
    )


def test_readme_live_study_numbers_match_results():
    episodes = pd.read_csv(ROOT / "results/live/episodes.csv")
    chain = episodes[episodes.label == "chain"]
    assert find_numbers(README, "on # GSM8K questions") == [len(chain)]
    assert find_numbers(README, "better than one chain (#%)") == [round(100 * chain.score.mean())]
    budget, score = find_numbers(README, "A reasoning budget of # tokens scored only #%")
    assert score == round(100 * episodes[episodes["model.thinking_tokens"] == budget].score.mean())


def test_readme_grading_numbers_match_study():
    grading = ROOT / "results/grading/README.md"
    for benchmark, row in [("MATH", "| # completions for 100 MATH"), ("MMLU-Pro", "| # completions of Llama")]:
        percentage, completion_count = find_numbers(README, f"#% of # {benchmark} completions")
        assert find_numbers(grading, row) == [completion_count]
        assert (
            f"the publisher's grade for {round(percentage * completion_count / 100)} ({percentage}%)"
            in read_flat_text(grading)
        )


def test_readme_timings_match_manual():
    assert find_numbers(README, "takes # s on two cores") == find_numbers(
        ROOT / "docs/benchmarks.md", "takes # s on two cores"
    )
    # The first ratio in the first row for tot_bench is that of the whole command to the paper's code.
    measured = float(re.search(r"\| tot_bench \|.*?([\d.]+)×", read_flat_text(ROOT / "docs/benchmarks.md"))[1])
    (claimed,) = find_numbers(README, "Over # times as fast")
    assert 0.8 * measured <= claimed <= measured
