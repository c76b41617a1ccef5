defaults: [_sampling, _self_]

_target_: tot_bench.models.replay.Replay
run: null  # which crosswords log, "pruned" or "unpruned"; by default, the one that fits the strategy

suggests:
  split: paper
  literal: true
