_target_: tot_bench.tasks.creative_writing.task.CreativeWriting
name: creative_writing
split: ${oc.select:model.suggests.split,test}  # test or paper
data: null  # your own inputs, instead of a split
verify: false  # true rejects a passage with an incorrect ending before evaluation
proposals: 3  # plans or passages requested per completion
judge_draws: 5  # ratings behind each coherence score
prompts: null
instructions: null
system: null
paper_dir: ${paper_dir}
cache_dir: ${cache_dir}

# The paper's settings, as defaults for strategies and models.
suggests:
  generator: sample
  samples: 5
  evaluator: vote
  verdicts: 5
  beam_width: 1
  temperature: 1.0
