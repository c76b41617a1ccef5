# Shared by beam and quantum. A candidate's priority is alpha·value − beta·step_cost·depth + gamma·log P(path).
defaults: [_tree, _self_]

beam_width: ${oc.select:task.suggests.beam_width,5}
alpha: 1.0
beta: 1.0
step_cost: 0.01
gamma: 0.02
path_temperature: 0.1  # of the softmax among siblings
