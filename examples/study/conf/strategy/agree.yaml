_target_: agree.Agree
votes: 2
samples: 12
