# @package _global_
# lean against the paper's DFS at 100 nodes. Replayed from the paper's GPT-4 logs unless you name a model.
defaults:
  - override /task: crosswords
  - override /model: replay

limit: null

sweep:
  - strategy=dfs,lean
  # Baselines: no evaluator, and no search. `blind` does not apply, since the possible words cannot be listed.
  - strategy=dfs strategy.evaluator=none
  - strategy=best_of_k strategy.samples=10 strategy.sequential=true strategy.evaluator=none
