defaults: [_sampling, _self_]

_target_: tot_bench.models.local.Local
name: HuggingFaceTB/SmolLM2-360M-Instruct  # any causal language model, on the Hugging Face Hub or in a directory
revision: null  # a branch, tag or commit on the Hub
constrained: true  # constrained decoding, where the task lists the valid completions
device: auto  # or cpu, cuda, cuda:1, mps
dtype: auto  # or float32, bfloat16, float16
concurrency: null  # prompts in one batch: 512 on CUDA, else 32
