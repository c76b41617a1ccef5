_target_: tot_bench.strategies.ab_mcts.ABMCTS
style: cot  # or io, for new solutions
evaluator: value  # or none
verdicts: ${oc.select:task.suggests.verdicts,1}
accept: 1.0  # stop at an answer that the evaluator scores this high
models: null  # the models to choose from; by default the main model and each of models.NAME
