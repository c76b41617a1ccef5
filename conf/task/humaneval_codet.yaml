# HumanEval without its examples, with CodeT's recorded programs and tests, for model=pool (arXiv 2207.10397).
defaults: [code, _self_]

_target_: tot_bench.tasks.code.presets.CodeTRecording
name: humaneval_codet
pool_dir: ${pool_dir}
