# @package _global_
# Reason, vote or search? A small reasoning model on GSM8K, served by llama.cpp: see results/live/README.md.
defaults:
  - override /task: gsm8k
  - override /model: llamacpp

limit: 20
model:
  name: SmolLM3-3B
  cache_as: SmolLM3-3B-Q4_0
  temperature: 0.6  # with top_p, as the model's card recommends
  top_p: 0.95
  timeout: 3600  # CPU inference is slow

# max_tokens allows 768 tokens after the reasoning.
sweep:
  - strategy=cot model.thinking=false model.max_tokens=768 label=chain
  - strategy=cot model.thinking_tokens=128 model.max_tokens=896 label=think
  - strategy=cot model.thinking_tokens=512 model.max_tokens=1280 label=think
  - strategy=cot_sc strategy.samples=3 model.thinking=false model.max_tokens=768 label=vote
  - strategy=bfs strategy.samples=2 strategy.beam_width=1 scorer=logprob model.thinking=false model.max_tokens=768 label=search
  - strategy=bfs strategy.samples=2 strategy.beam_width=1 strategy.evaluator=none model.thinking=false model.max_tokens=768 label=search
