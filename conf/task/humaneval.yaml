# 164 Python functions (Chen et al. 2021, arXiv 2107.03374).
defaults: [code, _self_]

_target_: tot_bench.tasks.code.presets.HumanEval
name: humaneval
