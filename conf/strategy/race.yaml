_target_: tot_bench.strategies.race.Race
samples: 64  # the maximum number of samples to start
width: 6  # samples started at once
growth: 3  # further samples for each finished one that does not have the leading answer
margin: 2  # initial margin in votes
horizon: 16  # finished samples at which the margin reaches 0
brevity: 0.7  # weights range from 1 + brevity (shortest sample) to 1 - brevity (longest)
first: null  # short-m@k: start only `width` samples, and vote among the first m answers
