# @package _global_
# Cascades of Qwen3 models against the same stopping rule on each model alone, on the AutoTTS recordings.
# The rules were chosen on task.benchmark=aime24.
defaults:
  - override /task: autotts
  - override /model: pool

limit: null

hydra:
  sweeper:
    params:
      seed: range(0,20)

sweep:
  - strategy=cot model.name=Qwen3-0.6B,Qwen3-1.7B,Qwen3-4B,Qwen3-8B label='one sample'
  - >-
    strategy=cascade strategy.samples=2,3 strategy.agreement=0.6 label='2 stages'
    model.name=Qwen3-0.6B,Qwen3-1.7B,Qwen3-4B,Qwen3-8B
    strategy.models=[generator,generator]
  - >-
    strategy=cascade strategy.samples=2,3 strategy.agreement=0.6 label='4 stages'
    model.name=Qwen3-0.6B,Qwen3-1.7B,Qwen3-4B,Qwen3-8B
    strategy.models=[generator,generator,generator,generator]
  - >-
    strategy=cascade strategy.samples=2,3 strategy.agreement=0.6 label='8 stages'
    model.name=Qwen3-0.6B,Qwen3-1.7B,Qwen3-4B,Qwen3-8B
    strategy.models=[generator,generator,generator,generator,generator,generator,generator,generator]
  - >-
    strategy=cascade strategy.samples=2,3 strategy.agreement=0.6 label='4B, 8B'
    model.name=Qwen3-4B models.large.name=Qwen3-8B
  - >-
    strategy=cascade strategy.samples=2,3 strategy.agreement=0.6 label='1.7B, 8B'
    model.name=Qwen3-1.7B models.large.name=Qwen3-8B
  - >-
    strategy=cascade strategy.samples=2,3 strategy.agreement=0.6 label='all four'
    model.name=Qwen3-0.6B models.small.name=Qwen3-1.7B models.medium.name=Qwen3-4B models.large.name=Qwen3-8B
