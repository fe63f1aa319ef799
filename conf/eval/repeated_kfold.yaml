name: repeated_kfold
folds: 5
repeats: 3
