# Yes-or-no questions whose steps are left implicit (Geva et al. 2021, arXiv 2101.02235).
defaults: [qa, _self_]

name: strategyqa
data: hf:ChilleD/StrategyQA
match: yes_no
answer_format: yes or no
ignore_columns: [description, facts]  # the facts leak the reasoning steps
