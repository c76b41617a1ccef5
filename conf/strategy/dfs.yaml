defaults: [_tree, _self_]

_target_: tot_bench.strategies.dfs.DFS
prune: true
threshold: ${oc.select:task.suggests.threshold,0.0}  # prune at or below this score
backtrack: true
accept: 1.0  # stop at a terminal state that the evaluator scores this high
