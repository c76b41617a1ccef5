_target_: tot_bench.scorers.recorded.Recorded
scale: null  # logit, probability or any; by default, probability if every reward is in [0, 1], else logit
reduce: last  # of a sample's rewards for its steps; or min, product
