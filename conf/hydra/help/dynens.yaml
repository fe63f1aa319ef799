app_name: dynens train
template: |
  usage: dynens train [-m] [KEY=VALUE ...]

  Fit a pool and a method, and evaluate them against the baselines.

    dynens train model=neighbor_acc
    dynens train data=file data.path=churn.csv data.target=left eval=kfold
    dynens train -m model=gate,stacking seed=0,1,2 hydra/launcher=joblib

  Config groups, as in model=gate. Each choice has its own keys, as in model.k=20 or data.drop=[id].

  $APP_CONFIG_GROUPS
  Config keys

    data.task      classification or regression (default: inferred from the target)
    data.positive  the positive class in binary classification
    cv             folds for the pool, or the fraction held out for the method (auto: 5 or 3)
    features       the method's input columns, as in [age,income] (all)
    also           additional methods to evaluate, as in [ola,knora_u]
    metric         decides the verdict (accuracy; average_precision with a rare class; rmse)
    segments       the columns by which the report breaks down the gain, as in [region,age]
    threshold      the decision threshold on the positive class's probability, or auto
    bounds         the minimum and maximum prediction, as in [0,null] (auto: non-negative for counts)
    refit          whether the saved model is refitted on all rows
    tune           true: exclude the test rows, and score on a validation split of the others
    seed           for the splits, the learners and the method (0)
    device         auto, cpu, cuda or cuda:1
    n_jobs         learners fitted in parallel (-1: one for each core)
    threads        torch's thread count; the last digits of the scores depend on it (1)
    cache_dir      the cache of fitted learners (auto: see dynens cache; null: no cache)
    hydra.run.dir  the run directory; for a sweep, set hydra.sweep.dir

  Options

    -m                 a sweep: one run for each combination of the comma-separated values
    hydra/launcher=    joblib runs a sweep's jobs in parallel; slurm submits them to a cluster
    --config-dir DIR   additional configs, as in DIR/pool/mine.yaml
    --cfg job          print the config and exit
    --hydra-help       Hydra's other options
