# Replays the samples that are stored with each question in task.data.
_target_: tot_bench.models.pool.Pool
name: null  # of the recorded model; by default, what the data or its path says
recorded_by: null
samples_column: null  # by default: samples, each_branch, completions, responses or response
tokens_column: null  # a list beside the samples; by default: tokens or completion_tokens
rewards_column: null  # likewise; by default: rewards, reward, pred_score, scores or agg_scores
thinking_tokens: null  # with probes, take the answer that a chain had at this budget
max_tokens: null  # a longer sample is truncated, and gives no answer
price: null  # {input: ..., output: ...} in USD per million tokens, to fill in cost_usd
