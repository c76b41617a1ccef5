_target_: tot_bench.tasks.keyword_count.task.KeywordCount
name: keyword_count
data: null  # your own examples, instead of generated ones
size: 16  # sentences in a passage
count: 100  # examples to generate
data_seed: 0  # chooses the examples; `seed` does not
verify: true  # checks only that a merge adds up
part_size: 4  # strategy=got halves the input until its parts are this short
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
