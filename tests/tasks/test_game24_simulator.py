import asyncio
from collections import Counter
from random import Random
from statistics import fmean

import pytest
from helpers import run_strategy

import tot_bench
from tot_bench import fit
from tot_bench.core import UserError
from tot_bench.models.replay import Replay
from tot_bench.models.sim import Sim
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import RunHooks, run_locally
from tot_bench.strategies.bfs import BFS
from tot_bench.tasks.crosswords.task import Crosswords
from tot_bench.tasks.game24 import fitting, simulator
from tot_bench.tasks.game24.task import Game24


def run_episodes(out, *overrides):
    """Run an experiment without writing a report, and return its episode table."""
    asyncio.run(run_locally(ParsedArguments([*overrides, f"out={out}"], {}, None).run_config, RunHooks()))
    return tot_bench.load(out).episodes


def test_proposal_rates_match_the_completions():
    correct_step = "4 * 6 = 24 (left: 24)"
    completions = [
        f"{correct_step}\n6 * 4 = 24 (left: 24)\n4 + 6 = 10 (left: 6 10)",
        "Let me see.\n4 + 5 = 9 (left: 9)",
    ]
    fitted = fitting.fit_proposals([((4, 6), completion) for completion in completions])
    assert (fitted.listed["* whole, good"], fitted.listed["+ whole, bad"]) == (0.5, 0.5)
    assert fitted.listed["- whole, bad"] == 0
    assert (fitted.repeated, fitted.illegal) == (0.5, 0.5)
    assert (fitted.good_slips.keeps, fitted.bad_slips.keeps, fitted.bad_slips.drops) == (0, 1, 0)


@pytest.mark.parametrize("agreement", [0.1, 0.5, 0.99])
def test_fit_recovers_the_correlation_between_samples(agreement):
    distribution, rng = simulator.DirichletMultinomial(shares={"yes": 0.3, "no": 0.7}, agreement=agreement), Random(0)
    subject_weights = [distribution.sample_probabilities(rng) for _ in range(4000)]
    subjects = [rng.choices(list(weights), list(weights.values()), k=3) for weights in subject_weights]
    both = fmean(samples[:2] == ["yes", "yes"] for samples in subjects)
    assert both == pytest.approx(0.3**2 + agreement * 0.3 * 0.7, abs=0.02)
    fitted = fitting.fit_dirichlet_multinomial(subjects)
    assert (fitted.shares["yes"], fitted.agreement) == pytest.approx((0.3, agreement), abs=0.03)


def test_fitting_a_simulated_pilot_recovers_its_rates(tmp_path):
    run_episodes(tmp_path, "model=sim", "model.rates=gpt4", "strategy=bfs", "strategy.samples=2", "limit=100")
    fitted, expected = (
        simulator.fill_missing_rates(fitting.fit_rates(fitting.load_observations(tmp_path))),
        simulator.load_rates("gpt4"),
    )
    for kind in ("3 left, solvable", "3 left, dead", "2 left, dead"):
        for label, probability in expected.verdicts[kind].shares.items():
            assert fitted.verdicts[kind].shares.get(label, 0) == pytest.approx(probability, abs=0.1)
        assert fitted.verdicts[kind].agreement == pytest.approx(expected.verdicts[kind].agreement, abs=0.1)
    for kind in ("- whole, bad", "* whole, bad", "/ fraction, bad"):
        assert fitted.proposals[3].listed[kind] == pytest.approx(expected.proposals[3].listed[kind], abs=0.05)
    assert fitted.proposal_agreement == pytest.approx(expected.proposal_agreement, abs=0.07)


def test_fit_command_reports_the_rates_copied_from_gpt4(tmp_path, capsys):
    run_episodes(tmp_path, "model=sim", "model.judge_error=0", "strategy=bfs", "strategy.beam_width=1,3", "limit=5")
    assert fit.main([str(tmp_path)]) == 0
    assert "attempts" in capsys.readouterr().out.partition("GPT-4's")[2]
    fitted = simulator.load_rates(str(tmp_path / "rates.yaml"))
    assert fitted.verdicts["3 left, solvable"].shares == {"sure": 1}
    assert fitted.attempts == simulator.load_rates("gpt4").attempts
    task = Game24()
    for example in task.examples()[:5]:
        search, _ = run_strategy(BFS(), task, example, Sim(rates=str(tmp_path / "rates.yaml")))
        assert all((node.score == 1) == task.solvable(example, node.state) for node in search.nodes if node.verdicts)


def test_samples_shared_by_jobs_count_once(tmp_path):
    for name, widths in (("one", "3"), ("nested", "1,2,3")):
        run_episodes(tmp_path / name, "model=sim", "strategy=bfs", f"strategy.beam_width={widths}", "limit=3")
    one, nested = (fitting.load_observations(tmp_path / name) for name in ("one", "nested"))
    assert Counter(map(len, nested.value_labels.values())).keys() == {3}
    assert one.proposals.items() <= nested.proposals.items()


def test_puzzle_is_parsed_independently_of_its_id(tmp_path):
    (tmp_path / "puzzles.csv").write_text("id,puzzle\nq7,4 5 6 10\n")
    run_episodes(tmp_path / "out", "model=sim", f"task.data={tmp_path / 'puzzles.csv'}")
    assert (4, 5, 6, 10) in [numbers for _, numbers in fitting.load_observations(tmp_path / "out").proposals]


def test_fit_command_rejects_an_invalid_directory(tmp_path, capsys):
    run_episodes(tmp_path / "sorting", "task=sorting", "strategy=io", "model=sim", "limit=1")
    run_episodes(tmp_path / "mixed", "model=sim", "model.judge_error=0,0.5", "limit=1")
    run_episodes(tmp_path / "judged", "model=sim", "evaluator=blind", "limit=1")
    capsys.readouterr()
    for name, message in {
        "none": "not the output directory",
        "sorting": "task=game24",
        "mixed": "one",
        "judged": "one",
    }.items():
        assert fit.main([str(tmp_path / name)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "an existing file"),
        ("a: [", "is not YAML"),
        ("[1]", "valid dictionary"),
        ("{fitted_to: me, faithful_answers: 2}", "faithful_answers"),
        ("{fitted_to: me, attempts: {io: {shares: {right: 0.1}, agreement: 0.5}}}", "sum to 1"),
    ],
)
def test_invalid_rates_raise_user_error(tmp_path, text, message):
    if text:
        (tmp_path / "rates.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        Sim(rates=str(tmp_path / "rates.yaml")).create_model(Game24(), Game24().examples()[0])


def test_ineffective_setting_is_rejected():
    with pytest.raises(ValueError, match="judge_error has no effect"):
        Sim(rates="gpt4", judge_error=0)
    with pytest.raises(UserError, match="no fitted simulator"):
        Sim(rates="gpt4").create_model(Crosswords(), Crosswords().examples()[0])


@pytest.mark.parametrize("verify", [True, False])
def test_completions_are_parseable_for_unsolvable_puzzles(tmp_path, verify):
    (tmp_path / "puzzles.txt").write_text("4 5 6 10\n1 1 1 1\n0 0 0 24\n")
    episodes = run_episodes(
        tmp_path / "out",
        *("model=sim", "model.rates=gpt4", f"task.data={tmp_path / 'puzzles.txt'}", f"task.verify={verify}"),
        *("strategy=io,cot,refine,got,lats,lean", "strategy.generator=propose,sample", "strategy.evaluator=vote"),
        "budget.nodes=20",
    )
    assert episodes["score"].notna().all()
    assert not episodes.query("example_id == '1 1 1 1'")["solved"].any()
    assert not episodes.query("strategy in ('io', 'cot')")["parse_failures"].any()


def test_the_committed_rates_are_the_fit_to_every_other_logged_puzzle(tmp_path, paper_dir):
    episodes = run_episodes(tmp_path, "model=replay", f"paper_dir={paper_dir}", "task.verify=false", "limit=null")
    measured = fitting.fit_rates(fitting.load_observations(tmp_path, list(episodes["example_id"])[::2]))
    committed = simulator.load_rates("gpt4")
    assert (measured["proposals"], measured["verdicts"]) == (committed.proposals, committed.verdicts)


@pytest.mark.parametrize("verify", [True, False])
def test_simulator_predicts_usage_on_held_out_puzzles(paper_dir, verify):
    task = Game24(split="paper", paper_dir=paper_dir, verify=verify, literal=True)
    replayed, simulated = (
        fmean(run_strategy(BFS(), task, example, model)[0].meter.usage.completions for example in task.examples()[1::2])
        for model in (Replay(), Sim(rates="gpt4"))
    )
    assert simulated == pytest.approx(replayed, rel=0.15)
