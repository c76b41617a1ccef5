# @package _global_
# Sorting by list length, after Besta et al. 2023 (arXiv 2308.09687). ToT and GoT are scored by a perfect verifier.
sweep:
  - task=sorting task.size=32,64,128 strategy=io label=IO
  - task=sorting task.size=32,64,128 strategy=cot label=CoT
  - task=sorting task.size=32,64,128 strategy=bfs label=ToT
  - task=sorting task.size=32,64,128 strategy=got label=GoT
  # Baseline: the same verifier, and no search. The verifier scores every state, so no evaluator is used.
  - task=sorting task.size=32,64,128 strategy=best_of_k strategy.samples=31 strategy.sequential=true
