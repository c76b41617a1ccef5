_target_: tot_bench.tasks.countdown.task.Countdown
name: countdown
size: 5  # numbers in a puzzle, from 4 to 6
count: 100  # examples to generate
data_seed: 0  # chooses the examples; `seed` does not
verify: true
proposals: 8  # steps requested per completion
prompts: null
instructions: null
system: null

# As for the Game of 24.
suggests:
  generator: propose
  samples: 1
  evaluator: value
  verdicts: 3
  threshold: 0.001  # every value sample was "impossible"
  temperature: 0.7
