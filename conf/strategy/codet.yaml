_target_: tot_bench.strategies.codet.CodeT
style: cot  # or io
samples: 10  # programs
test_samples: 10  # completions of up to five tests each
rank: agreement  # tests passed × √(group size); or, as baselines, tests or size alone
