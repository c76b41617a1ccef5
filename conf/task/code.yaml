_target_: tot_bench.tasks.code.task.Code
name: code
data: null  # a file, directory or Hub dataset, in the layout of HumanEval or MBPP
split: null
public_tests: auto  # examples (from the statement), generated (by the model), or auto: generated if there are no examples
test_samples: 1  # completions that generate public tests, up to five each
cpu_seconds: 3.0  # for the hidden tests together
public_cpu_seconds: 0.1  # for each public test
max_timeouts: 5  # after this many public tests time out, the rest are skipped; null for no limit
wall_seconds: 10.0  # that a program may sleep or block
memory_mb: 1024
executor:
  _target_: tot_bench.execution.Bubblewrap
cache_dir: ${cache_dir}
verify: true  # runs the public tests, never the hidden ones
prompts: null
instructions: null
system: null

suggests:
  generator: sample
  samples: 3
  evaluator: value
  verdicts: 1
  temperature: 0.8
