# @package _global_
# quorum against its baselines, on the AutoTTS recordings of Qwen3. It was designed on task.benchmark=aime24.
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
  - strategy=quorum strategy.margin=2,2.5,3,3.5,4,5 label=quorum
  - strategy=quorum strategy.margin=2,3,4 strategy.brevity=0 label='quorum, equal votes'
  - strategy=cot_sc strategy.samples=64 label='fixed vote'
  - strategy=cot_sc strategy.samples=64 strategy.stop=beta strategy.beta_threshold=0.7,0.8,0.9,0.95 label=beta
  - strategy=cot_sc strategy.samples=64 strategy.stop=lead strategy.lead=1,2,3,4 label=lead
  - strategy=cot_sc strategy.samples=16,32 strategy.stop=lead strategy.lead=2 label='lead of 2, capped'
  - strategy=cot_sc strategy.samples=10,14 strategy.stop=lead strategy.lead=3 label='lead of 3, capped'
