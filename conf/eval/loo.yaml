name: loo  # leave one row, or one group, out
