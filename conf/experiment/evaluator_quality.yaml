# @package _global_
# How much each strategy depends on its evaluator. Simulated: steps are proposed as GPT-4 proposes them.
# A simulator can reverse a ranking: see results/simulator/README.md.
defaults:
  - override /task: game24
  - override /model: sim

model:
  rates: gpt4
limit: null
budget:
  nodes: 100

sweep:
  # At an error of two thirds every label is equally likely whatever the truth: the evaluator is random.
  - >-
    strategy=bfs,beam,quantum,dfs,best_first,mcts,lats,lean
    evaluator=sim evaluator.judge_error=0.6667,0.5,0.3,0.15,0
  # The evaluator that was fitted to GPT-4.
  - strategy=bfs,beam,quantum,dfs,best_first,mcts,lats,lean
  # Baselines: no evaluator, no search, and no model.
  - strategy=bfs,beam,quantum,dfs,best_first,mcts,lats,lean strategy.evaluator=none
  - strategy=best_of_k strategy.samples=100 strategy.sequential=true
  - {overrides: "strategy=bfs,lean", control: blind}
