# @package _global_
# lean against the baselines that could explain its results. Replayed from the paper's GPT-4 logs unless you name a model.
defaults:
  - override /task: game24
  - override /model: replay

limit: null

sweep:
  - strategy=lean label=lean
  - strategy=lean strategy.redraws=0 label='lean, no redraws'
  - strategy=bfs strategy.verdicts=3 strategy.beam_width=1,3,5 label=bfs
  - strategy=bfs strategy.verdicts=1 strategy.beam_width=1,3,5 label='bfs, one verdict'
  # Baselines: no evaluator, no search, and no model.
  - strategy=lean,dfs strategy.evaluator=none
  - strategy=best_of_k strategy.samples=100 strategy.sequential=true strategy.evaluator=none
  - {overrides: strategy=lean, control: blind}
