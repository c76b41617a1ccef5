_target_: tot_bench.strategies.best_of_k.BestOfK
style: cot  # or io
samples: 10
sequential: false  # true samples one at a time, and stops at a verified solution
evaluator: ${oc.select:task.suggests.evaluator,value}
verdicts: ${oc.select:task.suggests.verdicts,1}
