name: holdout
test: 0.2  # the fraction of rows in the test set
repeats: 1
