"""Fit and check the Game of 24 simulator against the GPT-4 logs of the Tree of Thoughts paper.

`fit` rewrites tasks/game24/gpt4_rates.yaml from half of the puzzles. `check` rewrites results/simulator/.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import tot_bench
from tot_bench.tasks.game24.fitting import fit_rates, load_observations
from tot_bench.tasks.game24.simulator import GPT4_RATES_PATH, FittedRates, save_rates

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "results" / "simulator"
PUZZLES = ("task=game24", "task.split=paper", "task.literal=true", "limit=null")
REPLAYED = ("model=replay",)
DEFAULT_RATES = ("model=sim", "seed=0,1,2")
FITTED_RATES = (*DEFAULT_RATES, "model.rates=gpt4")


def select_training_puzzles(puzzles: list[str]) -> list[str]:
    """Return every second puzzle, since the paper's are sorted by difficulty."""
    return puzzles[::2]


def fit_simulator() -> None:
    with TemporaryDirectory() as directory:
        # Only the logged width: a narrower beam reuses other states' completions, which would look like agreement.
        results = tot_bench.run("experiment=paper_game24", "strategy.beam_width=5", out=directory)
        puzzles = select_training_puzzles(list(results.episodes["example_id"].unique()))
        rates = fit_rates(load_observations(results.folders[0], puzzles))
    source = f"GPT-4 on {len(puzzles)} puzzles, in the logs of Yao et al. 2023 (arXiv 2305.10601)"
    save_rates(FittedRates.model_validate(rates | {"fitted_to": source}), GPT4_RATES_PATH)


def run_episodes(*overrides: str) -> pd.DataFrame:
    with TemporaryDirectory() as directory:
        return tot_bench.run(*PUZZLES, *overrides, out=directory).episodes


def measure_beam_widths(model: tuple[str, ...]) -> pd.DataFrame:
    episodes = run_episodes(*model, "strategy=bfs", "strategy.beam_width=1,3,5", "task.verify=false,true")
    is_training = episodes["example_id"].isin(select_training_puzzles(list(episodes["example_id"].unique())))
    episodes["held_out_score"] = episodes["score"].mask(is_training)
    return episodes.groupby(["verify", "strategy.beam_width"])[["score", "held_out_score", "completions"]].mean()


def measure_ranking(model: tuple[str, ...]) -> pd.DataFrame:
    runs = [run_episodes(*model, "strategy=best_of_k", "strategy.samples=30"), run_episodes(*model, "strategy=lean")]
    return pd.concat(runs).groupby("strategy")[["score", "completions"]].mean()


def check_simulators() -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    tables = {
        "beams": {"replayed": measure_beam_widths(REPLAYED), "fitted": measure_beam_widths(FITTED_RATES)},
        "ranking": {
            "replayed": measure_ranking(REPLAYED),
            "fitted": measure_ranking(FITTED_RATES),
            "stated": measure_ranking(DEFAULT_RATES),
        },
    }
    for name, by_model in tables.items():
        pd.concat(by_model, names=["model"]).round(4).to_csv(OUTPUT_DIRECTORY / f"{name}.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["fit", "check"])
    {"fit": fit_simulator, "check": check_simulators}[parser.parse_args().action]()
