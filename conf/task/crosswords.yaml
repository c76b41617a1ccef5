_target_: tot_bench.tasks.crosswords.task.Crosswords
name: crosswords
split: ${oc.select:model.suggests.split,test}  # test, dev, all or paper
data: null  # your own puzzles, instead of a split
verify: true
max_steps: 9  # words on one path; nine always fill the grid
overwrite: false  # whether a word may change letters on the board
prompts: null
instructions: null
system: null
paper_dir: ${paper_dir}
cache_dir: ${cache_dir}

# The paper's settings, as defaults for strategies and models.
suggests:
  generator: propose
  samples: 8
  max_children: 3
  evaluator: value
  verdicts: 1
  threshold: 0.0  # some clue was "impossible"
  temperature: 0.7
