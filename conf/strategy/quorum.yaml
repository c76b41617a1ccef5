_target_: tot_bench.strategies.quorum.Quorum
samples: 64  # the maximum number of samples
margin: 3  # initial margin in votes; higher values trade tokens for accuracy
brevity: 0.7  # extra weight of shorter samples, from 0 to 1
wave: 1  # minimum batch size; higher values trade tokens for latency
