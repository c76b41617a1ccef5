_target_: tot_bench.strategies.cascade.Cascade
models: null  # the model of each stage, cheapest first; by default the main model, then each of models.NAME in order
samples: 2  # per stage
agreement: 1.0  # stop at a stage in which this fraction of the samples has one answer
