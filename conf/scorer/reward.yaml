_target_: tot_bench.scorers.reward.Reward
name: ???  # a reward model on the Hugging Face Hub or in a directory
revision: null  # a branch, tag or commit on the Hub
format: auto  # or chat, pair, qwen_prm, rlhflow
template: null  # for any other format: a Jinja file that can use question, work and steps
step_token: null  # with a template: a reward is read at each of these
verdict_tokens: null  # with a template: [good, bad], for a language model that predicts one of them
reduce: last  # of the rewards for the steps; or min, mean, product
scale: logit  # or probability, any
device: auto  # or cpu, cuda, cuda:1, mps
dtype: auto  # or float32, bfloat16, float16
concurrency: 8  # inputs in one batch
price: {input: 0, output: 0}  # USD per million tokens
