_target_: tot_bench.scorers.vllm_reward.VllmReward
name: ???  # the reward model, as named by its server
base_url: http://localhost:8001
api_key_env: VLLM_API_KEY  # needed only if the server was started with one
format: auto  # or chat, qwen_prm
template: null  # for any other format: a Jinja file that can use question, work and steps
step_token: null  # with a template: the server returns a reward at each of these
verdict_tokens: null  # with a template: [good, bad], in the order of the server's returned_token_ids
reduce: last  # of the rewards for the steps; or min, mean, product
scale: null  # logit, probability or any; by default, probability for steps and logit for a whole answer
extra_body: null  # further fields of each request, such as {task: token_classify}
cache_as: null  # names the server in the cache, if its address changes
concurrency: 256
timeout: 600  # seconds
retries: 10
price: null  # {input: ..., output: 0} in USD per million tokens
