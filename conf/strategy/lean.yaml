defaults: [_tree, _self_]

_target_: tot_bench.strategies.lean.Lean
verdicts: 1  # maximum evaluator samples per state; stops at a score of 0.5, or once a vote is decided
redraws: 2  # re-expansions of the root and of states scoring at least 0.5, after their children fail
patience: 10  # low-scoring states to expand before stopping
parallel: 1  # states per batch: fewer round trips, more completions
accept: 1.0  # stop at a terminal state that the evaluator scores this high
