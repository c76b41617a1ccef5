# @package _global_
# For a number of tokens: reason longer, vote more, or take a larger model? Replays the AutoTTS recordings of Qwen3.
defaults:
  - override /task: autotts
  - override /model: pool

limit: null

hydra:
  sweeper:
    params:
      task.benchmark: aime24,aime25
      task.model_size: 0.6B,1.7B,4B,8B
      seed: range(0,20)

# A vote of n also gives one chain, and every vote of fewer than n.
sweep:
  - strategy=cot_sc strategy.samples=64 label=vote
  - strategy=cot_sc strategy.samples=8 model.thinking_tokens=2000 label='vote, thinking 2k'
  - strategy=cot_sc strategy.samples=8 model.thinking_tokens=4000 label='vote, thinking 4k'
  - strategy=cot_sc strategy.samples=8 model.thinking_tokens=8000 label='vote, thinking 8k'
  - strategy=cot_sc strategy.samples=64 strategy.stop=beta label=beta
  - strategy=cot_sc strategy.samples=64 strategy.stop=window label=window
