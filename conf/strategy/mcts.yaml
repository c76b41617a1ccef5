defaults: [_tree, _self_]

_target_: tot_bench.strategies.mcts.MCTS
exploration: 1.4142135623730951  # c in UCB1: √2
parallel: 4  # selections in one batch of requests
rollout: true  # follow each selection greedily, until it ends or scores 0
accept: 1.0  # stop at a terminal state that the evaluator scores this high
