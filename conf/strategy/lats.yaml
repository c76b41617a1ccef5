defaults: [mcts, _self_]

_target_: tot_bench.strategies.lats.LATS
parallel: 2
memory: 3  # number of recent reflections in a prompt
threshold: null  # prune at or below this score
depth_bonus: 0.0  # added to a reward for each step of depth
