defaults:
  - _self_
  - task: game24
  - strategy: bfs
  - model: local
  - experiment: null

# Other models for scoring states and for grading; the main model unless set.
evaluator: null
judge: null

# Further generators that a strategy can name: models.large=openai models.large.name=gpt-4.1.
models: {}

# Scores states in place of the evaluator's written judgements: logprob, reward, vllm_reward or recorded.
scorer: null

# Limits for one episode.
budget:
  nodes: null
  tokens: null
  usd: null
  flops: null

limit: 20  # examples per job; null for all
offset: 0  # examples to skip first
shuffle: null  # a seed that puts the examples in a random order, before offset and limit
seed: 0  # the sampling seed; never changes the examples
question: null  # solve this one problem, and print its search tree
example: null  # the same for one of the task's examples, by its id or position
label: null  # names a configuration in tables and figures

# Grids of overrides, one per line, that make up an experiment.
sweep: []

max_usd: 5  # a hard cost limit for the whole command
max_total_tokens: null  # the same in tokens, for a remote model with no known price
dry_run: false
report: true  # false stores the results without tables, figures or report.html
minimize: null  # with hydra/sweeper, a unit of compute to minimise beside the score, such as tokens
shards: null  # with hydra/launcher, how many workers share the examples; 4 unless set

out: null  # by default, a directory under results/runs that is named for the jobs
cache_dir: ${oc.env:TOT_BENCH_CACHE_DIR,'~/.cache/tot_bench'}
paper_dir: ${oc.env:TOT_BENCH_PAPER_DIR,null}
pool_dir: ${oc.env:TOT_BENCH_POOL_DIR,null}  # a copy of the AutoTTS recordings, in place of the download
