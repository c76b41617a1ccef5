# @package _global_
# Each search against its ablation with no evaluator, and against random legal moves.
defaults:
  - override /task: countdown

limit: null
budget:
  nodes: 100

sweep:
  - strategy=bfs,dfs,lean,dvts,particles strategy.evaluator=value,none
  - strategy=best_of_k strategy.samples=100 strategy.sequential=true
  - {overrides: "strategy=dfs,lean strategy.evaluator=none", control: blind}
