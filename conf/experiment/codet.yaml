# @package _global_
# Do generated tests select better programs? Replays CodeT's recording of code-davinci-002 on HumanEval.
defaults:
  - override /task: humaneval_codet
  - override /model: pool

limit: null

task:
  cpu_seconds: 1.0

# One run of 100 programs gives the accuracy of every smaller number, and pass@k.
sweep:
  - strategy=cot strategy.samples=100 label='first sample'
  - strategy=codet strategy.samples=100 strategy.test_samples=100 label=CodeT
  - strategy=codet strategy.samples=100 strategy.test_samples=100 strategy.rank=tests label='most tests'
  - strategy=codet strategy.samples=100 strategy.test_samples=100 strategy.rank=size label='largest group'
