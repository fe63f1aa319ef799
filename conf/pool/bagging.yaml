# @package _global_
pool:
  learners: bagging  # 100 bagged trees
cv: 0.5  # holdout: bagged trees do not correspond across folds, so the method must be fitted on the final trees' outputs
