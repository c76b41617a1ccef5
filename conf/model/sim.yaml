# For trying out a sweep. A simulator can reverse a ranking: see results/simulator/README.md.
defaults: [_sampling, _self_]

_target_: tot_bench.models.sim.Sim
propose_error: 0.3  # the probability of missing a good step
judge_error: 0.2  # the probability of an incorrect evaluation
rates: null  # for game24, in place of those two: gpt4, or a file from `python -m tot_bench.fit`
