_target_: tot_bench.strategies.self_aggregation.SelfAggregation
samples: 16  # solutions in each round
subset: 4  # solutions from the previous round in each prompt
rounds: 3
vote: true  # over the last round; false submits a random member
