_target_: tot_bench.tasks.reasoning_gym.task.ReasoningGym
name: reasoning_gym
dataset: null  # required, such as mini_sudoku; without it, the error lists the names
options: null  # fields of the dataset's config class, such as {min_terms: 4, max_terms: 8}
count: 100  # examples to generate
data_seed: 0  # the seed of the first example; each further example adds 1
cpu_seconds: 10.0  # for each grade, and for each generated example on average
executor:
  _target_: tot_bench.execution.Bubblewrap
  preload: [reasoning_gym]
max_steps: 16  # the last one finishes the solution
proposals: 3  # steps requested per completion
rubric: null  # weighted criteria for the evaluator, such as {correctness: 2, clarity: 1}
verify: true
prompts: null
instructions: null
system: null

# As for qa.
suggests:
  generator: sample
  samples: 3
  evaluator: value
  verdicts: 1
  beam_width: 2
  threshold: 0.25  # a rating of 3 or less
  temperature: 0.7
