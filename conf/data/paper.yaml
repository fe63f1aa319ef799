defaults:
  - override /pool@_global_.pool: paper

_target_: dynens.data.builtin.paper
rows: 12000
seed: ${seed}
