# @package _global_
# Strategies under the same node budgets. Those that draw a fixed number of samples get enough to reach the largest.
sweep:
  - strategy=io,cot
  - strategy=cot_sc,best_of_k strategy.samples=100 budget.nodes=10,30,100
  - strategy=quorum strategy.samples=100
  - strategy=refine strategy.rounds=99 budget.nodes=10,30,100
  - strategy=bfs,beam,quantum strategy.beam_width=1 budget.nodes=10,30
  - strategy=bfs,beam,quantum strategy.beam_width=5 budget.nodes=100
  - strategy=dfs,best_first,mcts,lats,ab_mcts,got,lean budget.nodes=10,30,100
  - strategy=dvts strategy.trees=2 strategy.samples=2 budget.nodes=10,30
  - strategy=dvts strategy.trees=8 budget.nodes=100
  - strategy=particles strategy.particles=3 budget.nodes=10
  - strategy=particles strategy.particles=10 budget.nodes=30
  - strategy=particles strategy.particles=32 budget.nodes=100
  # Baselines: no evaluator, no search, and no model.
  - strategy=bfs strategy.beam_width=5 strategy.evaluator=none budget.nodes=100
  - strategy=dfs,lean strategy.evaluator=none budget.nodes=100
  - strategy=best_of_k strategy.samples=100 strategy.sequential=true budget.nodes=100
  - {overrides: strategy=lean budget.nodes=100, control: blind}
