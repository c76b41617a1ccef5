# @package _global_
# The comparison of Beeching et al. 2024 (huggingface/search-and-learn), on a model and a reward model served by vLLM.
# Each method gets 4, 16 and 64 generations: complete solutions for the votes, next steps at a time for the searches.
defaults:
  - override /task: math500
  - override /model: vllm

task:
  max_steps: 40
model:
  temperature: 0.8
  thinking: false  # a step is then the next paragraph of the model's own solution
limit: null

sweep:
  - strategy=cot_sc strategy.samples=4,16,64
  - strategy=cot_sc strategy.samples=4,16,64 strategy.weight=score scorer=vllm_reward
  - strategy=bfs strategy.samples=4 strategy.beam_width=1,4,16 scorer=vllm_reward
  - strategy=dvts strategy.samples=4 strategy.trees=1,4,16 scorer=vllm_reward
