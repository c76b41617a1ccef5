_target_: tot_bench.scorers.logprob.Logprob
top: 20  # number of top log-probabilities to request
