_target_: tot_bench.tasks.game24.task.Game24
name: game24
split: ${oc.select:model.suggests.split,test}  # test, dev, hard, all or paper
data: null  # your own puzzles, instead of a split
verify: true
proposals: 8  # steps requested per completion
literal: ${oc.select:model.suggests.literal,false}  # without verify, keep the quirks of the authors' parser
prompts: null
instructions: null
system: null
paper_dir: ${paper_dir}
cache_dir: ${cache_dir}

# The paper's settings, as defaults for strategies and models.
suggests:
  generator: propose
  samples: 1
  evaluator: value
  verdicts: 3
  threshold: 0.001  # every value sample was "impossible"
  temperature: 0.7
