defaults:
  - _self_
  - pool: strong
  - data: paper
  - model: gate
  - eval: holdout
  - trainer: default
  - logger: csv
  - experiment: null
  - override hydra/help: dynens
  - override hydra/job_logging: none

data:
  task: null  # classification or regression; null: inferred from the target
  positive: null  # the positive class in binary classification; null: a class rarer than 10%, or else the second

cv: auto  # the number of folds for out-of-fold outputs, or the fraction of training rows held out for the method
features: null  # the method's input columns; null: all
also: []  # additional methods to evaluate in the same run
metric: null  # a name, or a scorer as module.name; null: accuracy, average_precision with a rare class, or rmse
segments: null  # the columns by which the report breaks down the gain; null: those over which it varies most
threshold: null  # a probability, or auto to optimize the metric or F1; null: auto with a rare class, or else the most probable class
bounds: auto  # in regression, the minimum and maximum prediction, as in [0,null]; auto: non-negative for counts; null: unbounded
refit: null  # whether the saved model is refitted on all rows; null: true if there are several splits
tune: false  # exclude the test rows, and score on a validation split of the others
seed: 0
device: auto  # auto, cpu, cuda or cuda:1
n_jobs: -1  # the number of learners fitted in parallel; -1: one for each core
threads: 1  # torch's thread count; more can be faster, and changes the last digits of the scores
cache_dir: auto  # auto: dynens in the user's cache directory; null: no cache

hydra:
  job:
    name: train
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    sweep:
      _target_: dynens.cli.sweep.SweepCallback
  hydra_logging:
    formatters:
      simple:
        format: "%(message)s"
    root:
      level: WARNING  # Hydra's default, INFO, would apply to every library
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
