_target_: tot_bench.tasks.sorting.task.Sorting
name: sorting
data: null  # your own examples, instead of generated ones
size: 32  # digits in a list
count: 100  # examples to generate
data_seed: 0  # chooses the examples; `seed` does not
verify: true  # scores answers against the input: a perfect verifier
part_size: 16  # strategy=got halves the input until its parts are this short
steps: 3  # of a tree search: an answer, then improvements
proposals: 3  # answers requested per completion
prompts: null
instructions: null
system: null

# Defaults for strategies and models.
suggests:
  generator: sample
  samples: 10
  beam_width: 1
  evaluator: value
  verdicts: 3
  temperature: 1.0
