# Shared by every tree strategy. A task sets its own defaults under `task.suggests`.
generator: ${oc.select:task.suggests.generator,sample}  # propose or sample
samples: ${oc.select:task.suggests.samples,3}  # samples per expansion
max_children: ${oc.select:task.suggests.max_children,null}
evaluator: ${oc.select:task.suggests.evaluator,value}  # value, vote, or none as an ablation
verdicts: ${oc.select:task.suggests.verdicts,1}  # samples per evaluation
