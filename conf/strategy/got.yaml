_target_: tot_bench.strategies.got.GraphOfThoughts
plan: decompose  # or ensemble, or refine; a task with no split runs the ensemble
style: cot  # or io, for complete solutions
samples: 5  # answers to each part, or complete solutions
keep: 3  # solutions that the ensemble aggregates
merges: 10  # samples per aggregation
refinements: 10  # samples per rewrite; 0 for none
rounds: 3  # of the refine plan, which also stops when a round gains nothing
evaluator: ${oc.select:task.suggests.evaluator,value}
verdicts: ${oc.select:task.suggests.verdicts,1}
