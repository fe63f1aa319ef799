name: time  # each split trains on the rows before its test fold, ordered by data.time or else by position
folds: 5
