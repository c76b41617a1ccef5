# @package _global_
# race against its baselines, on the AutoTTS recordings of Qwen3. It was tuned on task.benchmark=aime24.
defaults:
  - override /task: autotts
  - override /model: pool

limit: null

hydra:
  sweeper:
    params:
      task.model_size: 0.6B,1.7B,4B,8B
      seed: range(0,20)

sweep:
  - strategy=race strategy.width=4,6,10 label=race
  - strategy=race strategy.brevity=0 label='race, equal votes'
  - strategy=race strategy.width=8,12,16 strategy.first=5 label=short-5@k
  - strategy=race strategy.width=10 strategy.first=5,7,9 label=short-m@10
  - strategy=quorum strategy.margin=1,2,3,4 label=quorum
  - strategy=cot_sc strategy.samples=64 label='fixed vote'
