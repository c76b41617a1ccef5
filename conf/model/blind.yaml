defaults: [_sampling, _self_]

_target_: tot_bench.models.sim.Blind
