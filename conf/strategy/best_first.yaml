defaults: [_tree, _self_]

_target_: tot_bench.strategies.best_first.BestFirst
accept: 1.0  # stop at a terminal state that the evaluator scores this high
