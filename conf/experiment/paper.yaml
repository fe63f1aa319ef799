# @package _global_
# The paper's Table 1: 40% of the rows for the learners, 40% for the method, 20% for testing.
defaults:
  - override /data: paper
  - override /eval: holdout

cv: 0.5
also: [confidence, loss_predictor, neighbor_acc]
