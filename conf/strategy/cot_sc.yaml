_target_: tot_bench.strategies.cot_sc.SelfConsistency
samples: 10  # with a stopping rule, the maximum number of samples
weight: none  # or score, from the scorer or evaluator; or confidence, from a chain's token probabilities
stop: none  # or beta, window or lead
beta_threshold: 0.95  # stop=beta: the required probability that the leading answer is the most frequent
window: 8  # stop=window: samples per batch; stops at a unanimous batch
lead: 3  # stop=lead: the votes by which the leading answer must be ahead
