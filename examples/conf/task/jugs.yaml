_target_: jugs.task.Jugs
name: jugs
max_moves: 8
verify: true
prompts: null
instructions: null

# Defaults for tree strategies on this task.
suggests:
  generator: sample
  samples: 8
