# 427 sanitized MBPP problems (Austin et al. 2021, arXiv 2108.07732), with CodeT's function signatures.
defaults: [code, _self_]

_target_: tot_bench.tasks.code.presets.MBPP
name: mbpp
